//! Journals finalized blocks, and gives each event its epoch and its worker.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use slotflow_chain::ChainEvent;
use slotflow_query::Catalog;
use slotflow_sinks::journal::Journal;

use super::graph::{Graph, Work};
use super::publisher::{Publisher, Step};
use super::{HistoryError, Job};
use crate::AbortOnPanic;

/// The most events that share one flush of the journal.
const GROUP: usize = 48;

/// Runs until the input ends and the catalog has all of it.
pub(super) fn run(
    mut journal: Journal,
    jobs: &Receiver<Job>,
    catalog: Arc<Catalog>,
    workers: usize,
) -> Result<Journal, HistoryError> {
    let _abort = AbortOnPanic;
    let publisher = Arc::new(Publisher::new(catalog, workers));
    let graph = Graph::start(workers, publisher.clone()).map_err(HistoryError::Start)?;
    let mut ended = false;
    while !ended {
        let mut group = Vec::new();
        for job in [jobs.recv().ok().flatten()].into_iter().chain(jobs.try_iter().take(GROUP)) {
            let Some((work, permit)) = job else {
                ended = true;
                break;
            };
            let entry = match &work {
                Work::Chain(ChainEvent::Finalize(block) | ChainEvent::Backfill(block)) => {
                    Some(journal.append(block)?)
                }
                _ => None,
            };
            group.push(Step::new(work, entry, permit));
        }
        if group.iter().any(Step::is_journaled) {
            journal.sync()?;
        }
        graph.submit(group.into_iter().map(|step| publisher.expect(step)).collect());
    }
    drop(graph);
    journal.end_segment()?;
    Ok(journal)
}
