//! Runs the sources and the sequencer together.
//!
//! Sources hand over messages in batches, through a short queue. When the consumer is busy the
//! queue fills and the sources stop reading: nothing is ever dropped to keep up.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use slotflow_chain::{ChainEvent, Coverage, Filter, Heads, Slot, describe};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use crate::geyser::GeyserSource;
use crate::outlet::{Batch, Outlet, Stopped};
use crate::rpc::RpcSource;
use crate::secrets::Secrets;
use crate::sequencer::{Sequencer, TICK};
use crate::{SourceMonitor, SourceState, files};

const QUEUED_BATCHES: usize = 2;

/// Somewhere to read the chain from.
pub enum Source {
    /// A Geyser endpoint.
    Geyser(Box<GeyserSource>),
    /// A JSON-RPC endpoint.
    Rpc(Box<RpcSource>),
    /// Files of finalized blocks, in the order to read them.
    Files(Vec<PathBuf>),
}

impl Source {
    /// Tries the source, and says what it found or what is wrong.
    pub async fn check(&self, filter: &Filter) -> Result<String, String> {
        let outcome = match self {
            Self::Geyser(geyser) => geyser.check(filter).await.map_err(|error| describe(&error)),
            Self::Rpc(rpc) => rpc.check().await.map_err(|error| describe(&error)),
            Self::Files(paths) => files::check(paths).map_err(|error| describe(&error)),
        };
        outcome.map_err(|error| self.secrets().scrub(error))
    }

    fn secrets(&self) -> Secrets {
        match self {
            Self::Geyser(geyser) => geyser.secrets.clone(),
            Self::Rpc(rpc) => rpc.secrets(),
            Self::Files(_) => Secrets::default(),
        }
    }

    /// A source follows the tip only while none of a lower rank can be depended on.
    fn rank(&self) -> Option<u8> {
        match self {
            Self::Geyser(geyser) => Some(geyser.standby.into()),
            Self::Rpc(_) => Some(2),
            Self::Files(_) => None,
        }
    }
}

/// How far the sequencer has got.
#[derive(Debug, Clone, Default)]
pub struct Progress {
    /// Its heads.
    pub heads: Heads,
    /// The first slot that it still needs.
    pub(crate) resume_slot: Option<Slot>,
    /// The slots that it is waiting for, and will soon give up as a gap.
    pub(crate) hole: Option<(Slot, Slot)>,
}

/// Every source has ended without giving anything but errors.
#[derive(Debug, thiserror::Error)]
#[error("no source could be read: {0}")]
pub struct NothingRead(String);

/// What a history that is short of room says back to the sources.
pub struct Shortage {
    /// While this is set, files and backfills wait.
    pub must_wait: watch::Receiver<bool>,
    /// Finalized slots that it had to give up.
    pub lost: mpsc::UnboundedReceiver<RangeInclusive<Slot>>,
}

/// Of a history that always has room.
impl Default for Shortage {
    fn default() -> Self {
        Self { must_wait: watch::channel(false).1, lost: mpsc::unbounded_channel().1 }
    }
}

/// Sources that have not started.
pub struct Ingest {
    sources: Vec<Source>,
    monitors: Vec<SourceMonitor>,
    filter: Arc<Filter>,
    sequencer: Sequencer,
    progress: watch::Sender<Progress>,
    /// For each source, the latest confirmed block that it has been credited with.
    credited: Vec<Option<Slot>>,
}

impl Ingest {
    /// Named sources, to add what `filter` takes to a history that has `stored`.
    pub fn new(sources: Vec<(String, Source)>, filter: Arc<Filter>, stored: Coverage) -> Self {
        let monitor = |(name, source): &(String, Source)| {
            let backfill =
                if let Source::Rpc(rpc) = source { Some(rpc.backfill_at_start()) } else { None };
            SourceMonitor::new(name.clone(), source.secrets(), backfill)
        };
        let mut ingest = Self {
            credited: vec![None; sources.len()],
            monitors: sources.iter().map(monitor).collect(),
            sequencer: Sequencer::new(sources.len(), filter.clone(), stored),
            sources: sources.into_iter().map(|(_, source)| source).collect(),
            filter,
            progress: watch::Sender::default(),
        };
        ingest.report();
        ingest
    }

    /// The status of each source.
    pub fn monitors(&self) -> Vec<SourceMonitor> {
        self.monitors.clone()
    }

    /// How far the sequencer has got.
    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.progress.subscribe()
    }

    /// Gives `consume` the chain's events until `stop` completes.
    pub async fn run(
        mut self,
        stop: impl Future<Output = ()>,
        Shortage { must_wait, mut lost }: Shortage,
        mut consume: impl AsyncFnMut(Vec<ChainEvent>),
    ) -> Result<(), NothingRead> {
        let (batches, mut arrivals) = mpsc::channel(QUEUED_BATCHES);
        let mut tasks = self.start_sources(&batches, &must_wait);
        let mut ticks = tokio::time::interval(TICK);
        // Time spent waiting for the consumer must not count against a slot that is still arriving.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut stop = std::pin::pin!(stop);
        loop {
            let mut events = Vec::new();
            tokio::select! {
                () = &mut stop => break,
                _ = ticks.tick() => {
                    while let Ok(slots) = lost.try_recv() {
                        self.sequencer.forget(slots);
                    }
                    self.sequencer.tick(&mut events);
                    self.report();
                }
                Some(batch) = arrivals.recv() => self.take(batch, &mut events),
                Some(ended) = tasks.join_next() => {
                    ended.expect("a source does not panic");
                    let statuses = || self.monitors.iter().map(SourceMonitor::status);
                    if tasks.is_empty()
                        && statuses().all(|status| status.slot.is_none())
                        && let Some(error) = statuses().find_map(|status| status.last_error)
                    {
                        return Err(NothingRead(error));
                    }
                }
            }
            if !events.is_empty() {
                self.credit_sources(&events);
                consume(events).await;
            }
        }

        let mut events = Vec::new();
        while let Ok(batch) = arrivals.try_recv() {
            self.take(batch, &mut events);
        }
        self.sequencer.flush(&mut events);
        consume(events).await;
        Ok(())
    }

    fn start_sources(
        &mut self,
        batches: &mpsc::Sender<Batch>,
        must_wait: &watch::Receiver<bool>,
    ) -> JoinSet<()> {
        let ranks: Vec<_> = self.sources.iter().map(Source::rank).collect();
        let mut tasks = JoinSet::new();
        for (id, source) in self.sources.drain(..).enumerate() {
            let followers = self.monitors.iter().zip(&ranks).filter(|(_, rank)| rank.is_some());
            let preferred = followers.clone().filter(|(_, rank)| **rank < ranks[id]);
            let outlet = Outlet {
                source: id,
                batches: batches.clone(),
                progress: self.progress.subscribe(),
                filter: self.filter.clone(),
                must_wait: must_wait.clone(),
                monitor: self.monitors[id].clone(),
                all: followers.clone().map(|(monitor, _)| monitor.clone()).collect(),
                preferred: preferred.map(|(monitor, _)| monitor.clone()).collect(),
            };
            tasks.spawn(async move {
                let (Ok(()) | Err(Stopped)) = match source {
                    Source::Geyser(geyser) => geyser.run(&outlet).await,
                    Source::Rpc(rpc) => rpc.run(&outlet).await,
                    Source::Files(paths) => files::run(paths, &outlet).await,
                };
                outlet.monitor.set_state(SourceState::Finished);
            });
        }
        tasks
    }

    fn take(&mut self, mut batch: Batch, events: &mut Vec<ChainEvent>) {
        events.reserve(batch.messages.len() + 8);
        batch
            .messages
            .drain(..)
            .for_each(|message| self.sequencer.push(batch.source, message, events));
        self.report();
    }

    fn report(&mut self) {
        let Self { sequencer, progress, monitors, .. } = self;
        sequencer.faults().for_each(|(source, fault)| monitors[source].failed(&fault));
        progress.send_replace(Progress {
            heads: sequencer.heads(),
            resume_slot: sequencer.resume_slot(),
            hole: sequencer.hole(),
        });
    }

    /// A source makes progress only when the chain does, and it has the chain's new blocks too.
    fn credit_sources(&mut self, events: &[ChainEvent]) {
        let has_advanced = events.iter().any(|event| matches!(event, ChainEvent::Confirm(_)));
        for (id, monitor) in self.monitors.iter().enumerate() {
            let is_own = |event: &&ChainEvent| matches!(event, ChainEvent::Seen { source, .. } if *source == id);
            let count = events.iter().filter(is_own).count() as u64;
            monitor.update(|status| status.first_arrivals += count);
            let lasting = has_advanced.then(|| self.sequencer.highest_lasting(id)).flatten();
            if lasting > self.credited[id] {
                self.credited[id] = lasting;
                monitor.progressed();
            }
        }
    }
}
