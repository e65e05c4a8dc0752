//! Runs the sources and the sequencer together.
//!
//! Sources hand over messages in batches, through a short queue. When the consumer is busy the
//! queue fills and the sources stop reading: nothing is ever dropped to keep up.

use std::path::PathBuf;

use slotflow_chain::{ChainEvent, Heads, Slot, SlotSet, SourceId};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use crate::geyser::GeyserSource;
use crate::sequencer::{Sequencer, TICK};
use crate::{Message, SourceMonitor, SourceState, files};

const QUEUED_BATCHES: usize = 2;

/// Somewhere to read the chain from.
#[derive(Debug)]
pub enum Source {
    /// A Geyser endpoint.
    Geyser(Box<GeyserSource>),
    /// Files of finalized blocks, in the order to read them.
    Files(Vec<PathBuf>),
}

/// How far the sequencer has got.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    /// Its heads.
    pub heads: Heads,
    resume_slot: Option<Slot>,
}

/// The consumer has gone, and the source should end.
#[derive(Debug)]
pub(crate) struct Stopped;

/// A source's line to the sequencer.
pub(crate) struct Outlet {
    id: SourceId,
    batches: mpsc::Sender<(SourceId, Vec<Message>)>,
    progress: watch::Receiver<Progress>,
    pub(crate) monitor: SourceMonitor,
}

impl Outlet {
    pub(crate) async fn send(&self, batch: Vec<Message>) -> Result<(), Stopped> {
        self.monitor.reached(batch.iter().filter_map(Message::slot).max());
        self.batches.send((self.id, batch)).await.map_err(|_| Stopped)
    }

    /// The first slot that the sequencer still needs.
    pub(crate) fn resume_slot(&self) -> Option<Slot> {
        self.progress.borrow().resume_slot
    }
}

/// Every source has ended without giving anything but errors.
#[derive(Debug, thiserror::Error)]
#[error("no source could be read: {0}")]
pub struct NothingRead(String);

/// Gives `consume` the chain's events until `stop` completes. History accounts for `covered`.
pub async fn run(
    sources: Vec<(Source, SourceMonitor)>,
    covered: SlotSet,
    progress: watch::Sender<Progress>,
    stop: impl Future<Output = ()>,
    mut consume: impl AsyncFnMut(Vec<ChainEvent>),
) -> Result<(), NothingRead> {
    let mut sequencer = Sequencer::new(sources.len(), covered);
    let (batches, mut arrivals) = mpsc::channel(QUEUED_BATCHES);
    let report = |sequencer: &Sequencer| {
        progress.send_replace(Progress {
            heads: sequencer.heads(),
            resume_slot: sequencer.resume_slot(),
        });
    };
    report(&sequencer);
    let monitors: Vec<SourceMonitor> = sources.iter().map(|source| source.1.clone()).collect();
    let mut tasks = JoinSet::new();
    for (id, (source, monitor)) in sources.into_iter().enumerate() {
        let outlet =
            Outlet { id, batches: batches.clone(), progress: progress.subscribe(), monitor };
        tasks.spawn(async move {
            let (Ok(()) | Err(Stopped)) = match source {
                Source::Geyser(geyser) => geyser.run(&outlet).await,
                Source::Files(paths) => files::run(paths, &outlet).await,
            };
            outlet.monitor.set_state(SourceState::Finished);
        });
    }

    let mut ticks = tokio::time::interval(TICK);
    // Time spent waiting for the consumer must not count against a slot that is still arriving.
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut stop = std::pin::pin!(stop);
    loop {
        let mut events = Vec::new();
        tokio::select! {
            () = &mut stop => break,
            _ = ticks.tick() => sequencer.tick(&mut events),
            Some((source, batch)) = arrivals.recv() => {
                events.reserve(batch.len() + 8);
                batch.into_iter().for_each(|message| sequencer.push(source, message, &mut events));
            }
            Some(ended) = tasks.join_next() => {
                ended.expect("a source does not panic");
                let statuses = || monitors.iter().map(SourceMonitor::status);
                if tasks.is_empty()
                    && statuses().all(|status| status.slot.is_none())
                    && let Some(error) = statuses().find_map(|status| status.last_error)
                {
                    return Err(NothingRead(error));
                }
            }
        }
        report(&sequencer);
        if !events.is_empty() {
            consume(events).await;
        }
    }

    let mut events = Vec::new();
    while let Ok((source, batch)) = arrivals.try_recv() {
        batch.into_iter().for_each(|message| sequencer.push(source, message, &mut events));
    }
    sequencer.flush(&mut events);
    consume(events).await;
    Ok(())
}
