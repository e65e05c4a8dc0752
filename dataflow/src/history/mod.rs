//! The path of whole blocks: through the journal and the table graph to the catalog and the store.
//!
//! ```text
//! events ─▶ recorder ─▶ table graph ─▶ publisher ─▶ views ─▶ catalog ─▶ committer ─▶ store
//!           (journal)   (N workers)
//! ```
//!
//! Each event is one epoch of the graph. The recorder makes a finalized block durable before the
//! graph sees it, so nothing is shown as finalized that a crash could lose. The committer works
//! behind the catalog, so a slow or absent store holds up nothing: the journal grows.

mod committer;
mod graph;
mod outputs;
mod publisher;
mod recorder;
mod redecoding;

use std::ops::RangeInclusive;
use std::sync::{Arc, mpsc};

use slotflow_chain::{ChainEvent, Slot};
use slotflow_query::{Catalog, Engine, OtherWriter};
use slotflow_sinks::idls::UsedIdls;
use slotflow_sinks::journal::Journal;
use slotflow_sinks::{Disk, DiskError, Retention, Sink, Store, StoreError};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use self::committer::Committer;
use self::graph::Work;
use self::outputs::Outputs;
use self::recorder::Recorder;
pub use self::redecoding::{Progress, Redecoding, Stage};
use crate::views::{Order, ViewControl};

/// The most bytes of blocks between the sequencer and the catalog. At the limit, sources wait.
const BYTES_IN_FLIGHT: usize = 32 << 20;
/// What any event counts for at the least.
const EVENT_BYTES: usize = 16 << 10;

/// Why history has stopped being kept.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum HistoryError {
    #[error("cannot start the table graph: {0}")]
    Start(String),
    #[error("the journal failed")]
    Journal(#[from] DiskError),
    #[error("the last blocks are in the journal, and will be stored at the next start")]
    Store(#[from] StoreError),
    #[error("the store did not answer, so the last blocks are in the journal until the next start")]
    GaveUp,
    #[error("the disk is full, so the last {0} finalized blocks were not written")]
    Unwritten(usize),
    #[error(transparent)]
    OtherWriter(#[from] OtherWriter),
}

/// Work for the graph, with its share of the bytes in flight. `None` ends the input.
type Job = Option<(Work, Option<OwnedSemaphorePermit>)>;

/// The input of history. Dropping it ends the input.
pub struct History {
    jobs: mpsc::Sender<Job>,
    in_flight: Arc<Semaphore>,
    catalog: Arc<Catalog>,
}

/// What history is kept in and by.
#[allow(missing_docs)]
pub struct Setup {
    pub journal: Journal,
    pub store: Store,
    pub sinks: Vec<Box<dyn Sink>>,
    pub redecoding: Redecoding,
    pub used_idls: Arc<UsedIdls>,
    pub disk: Disk,
    pub retention: Retention,
    pub views: (ViewControl, std::thread::JoinHandle<()>),
    pub engine: Arc<Engine>,
    pub workers: usize,
    /// Is set while the journal takes no blocks, or the store or a view is far behind it.
    pub must_wait: watch::Sender<bool>,
    /// Is told of the finalized slots that were given up for lack of room.
    pub lost: UnboundedSender<RangeInclusive<Slot>>,
}

impl History {
    /// An input, and the future that keeps history until the input ends and all is committed.
    pub fn new(setup: Setup) -> (Self, impl Future<Output = Result<(), HistoryError>>) {
        let Setup {
            journal,
            store,
            sinks,
            redecoding,
            used_idls,
            disk,
            retention,
            views: (views, keeper),
            engine,
            workers,
            must_wait,
            lost,
        } = setup;
        let ((jobs, queue), catalog) = (mpsc::channel(), engine.catalog().clone());
        let drained = CancellationToken::new();
        let committer = Committer {
            store,
            engine,
            disk: disk.clone(),
            retention,
            outputs: Outputs::new(sinks),
            redecoding,
            used_idls,
            views: views.clone(),
            has_misled_views: false,
            drained: drained.clone(),
        };
        let committer = committer.run();
        let views_need_time = views.needs_time.clone();
        let mut recorder =
            Recorder { journal, disk, catalog: catalog.clone(), views_need_time, must_wait, lost };
        let run = async move {
            let (sender, mut recorded) = tokio::sync::oneshot::channel();
            tokio::task::spawn_blocking(move || {
                let _drained = drained.drop_guard();
                let result = recorder.run(&queue, workers, views.orders.clone());
                _ = views.orders.send(Order::Stop);
                _ = keeper.join();
                _ = sender.send((recorder, result));
            });
            tokio::spawn(committer).await.expect("a panic aborts the process")?;
            // The journal is held to the end, because it is the lock on the store.
            recorded.try_recv().expect("the committer ends after the recorder").1
        };
        (Self { jobs, in_flight: Arc::new(Semaphore::new(BYTES_IN_FLIGHT)), catalog }, run)
    }

    /// The events among `events` that history needs.
    pub fn select(events: &[ChainEvent]) -> Vec<ChainEvent> {
        events
            .iter()
            .filter(|event| event.block().is_some() || matches!(event, ChainEvent::Wanted { .. }))
            .cloned()
            .collect()
    }

    /// Takes events from [`History::select`].
    pub async fn feed(&self, events: Vec<ChainEvent>) {
        for event in events {
            let bytes = match &event {
                ChainEvent::Apply(block) | ChainEvent::Backfill(block) => block.size(),
                ChainEvent::Wanted { first, last } => {
                    self.catalog.want(*first, *last);
                    continue;
                }
                _ => 0,
            };
            let bytes = bytes.clamp(EVENT_BYTES, BYTES_IN_FLIGHT) as u32;
            let permit = self.in_flight.clone().acquire_many_owned(bytes).await.ok();
            // If the recorder has failed, its error is already stopping the process.
            _ = self.jobs.send(Some((Work::Chain(event), permit)));
        }
    }
}

impl Drop for History {
    fn drop(&mut self) {
        _ = self.jobs.send(None);
    }
}
