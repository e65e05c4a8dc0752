//! The path of whole blocks: through the journal and the table graph to the catalog and the store.
//!
//! ```text
//! events ─▶ recorder ─▶ table graph ─▶ publisher ─▶ catalog ─▶ committer ─▶ store
//!           (journal)   (N workers)
//! ```
//!
//! Each event is one epoch of the graph. The recorder makes a finalized block durable before the
//! graph sees it, so nothing is shown as finalized that a crash could lose. The committer works
//! behind the catalog, so a slow or absent store holds up nothing: the journal grows.

mod committer;
mod graph;
mod publisher;
mod recorder;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use slotflow_chain::{ChainEvent, Commitment, describe};
use slotflow_operators::activity;
use slotflow_query::{Catalog, Engine, OtherWriter, Snapshot};
use slotflow_sinks::journal::Journal;
use slotflow_sinks::{DiskError, Store, StoreError};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::graph::Work;

/// The most bytes of blocks between the sequencer and the catalog. At the limit, sources wait.
const BYTES_IN_FLIGHT: usize = 256 << 20;
/// What any event counts for at the least.
const EVENT_BYTES: usize = 16 << 10;
const FILL_RETRY: Duration = Duration::from_secs(2);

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

impl History {
    /// An input, and the future that keeps history until the input ends and all is committed.
    pub fn new(
        journal: Journal,
        store: Store,
        engine: Arc<Engine>,
        catalog: Arc<Catalog>,
        workers: usize,
    ) -> (Self, impl Future<Output = Result<(), HistoryError>>) {
        let (jobs, queue) = mpsc::channel();
        let fill =
            fill_view(engine, Arc::new(catalog.snapshot(Commitment::Finalized)), jobs.clone());
        let input = Self {
            jobs,
            in_flight: Arc::new(Semaphore::new(BYTES_IN_FLIGHT)),
            catalog: catalog.clone(),
        };
        let run = async move {
            let _fill = AbortOnDropHandle::new(tokio::spawn(fill));
            let drained = CancellationToken::new();
            let committer = tokio::spawn(committer::run(store, catalog.clone(), drained.clone()));
            let committer = async { committer.await.expect("a panic aborts the process") };
            let recorder = async {
                let _drained = drained.drop_guard_ref();
                let record = move || recorder::run(journal, &queue, catalog, workers);
                tokio::task::spawn_blocking(record).await.expect("a panic aborts the process")
            };
            // The journal is held to the end, because it is the lock on the store.
            tokio::try_join!(recorder, committer).map(drop)
        };
        (input, run)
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

/// Adds to the view what history held at the start, while the feed runs.
async fn fill_view(engine: Arc<Engine>, start: Arc<Snapshot>, jobs: mpsc::Sender<Job>) {
    let batches = loop {
        match engine.run_internal(activity::SQL, start.clone()).await {
            Ok(batches) => break batches,
            Err(error) => tracing::warn!(
                view = activity::NAME,
                "cannot fill the view yet: {}",
                describe(&error)
            ),
        }
        tokio::time::sleep(FILL_RETRY).await;
    };
    let counts = batches.iter().flat_map(activity::from_batch).collect();
    _ = jobs.send(Some((Work::Fill(counts), None)));
}
