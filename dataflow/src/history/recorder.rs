//! Journals finalized blocks, and gives each event its epoch and its worker.
//!
//! While the disk is full, finalized blocks wait in memory and count only as confirmed. Past a
//! limit the oldest are given up as a gap, because waiting for room would stall the live feed.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use slotflow_chain::{ChainEvent, Slot, describe};
use slotflow_operators::rows::kept_part;
use slotflow_query::Catalog;
use slotflow_sinks::Disk;
use slotflow_sinks::journal::{Entry, Journal};
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};

use super::committer::BATCH_BYTES;
use super::graph::{Graph, Work};
use super::publisher::{Publisher, Step};
use super::{BYTES_IN_FLIGHT, EVENT_BYTES, HistoryError, Job};
use crate::AbortOnPanic;
use crate::views::Order;

/// The most events that share one flush of the journal.
const GROUP: usize = 48;
/// More than can be on its way when the sources are told to wait, so that they lose nothing.
const MOST_WAITING: usize = 2 * BYTES_IN_FLIGHT;
/// Files and backfills wait for the store past this, since they could otherwise fill the disk.
const MOST_AHEAD: usize = BATCH_BYTES * 3 / 2;
const LOOK_AT_DISK: Duration = Duration::from_millis(100);

pub(super) struct Recorder {
    pub(super) journal: Journal,
    pub(super) disk: Disk,
    pub(super) catalog: Arc<Catalog>,
    pub(super) views_need_time: Arc<AtomicBool>,
    pub(super) must_wait: watch::Sender<bool>,
    pub(super) lost: mpsc::UnboundedSender<RangeInclusive<Slot>>,
}

/// A `Finalize` or a `Backfill` that is not in the journal yet.
struct Waiting {
    event: ChainEvent,
    bytes: usize,
    in_flight: Option<OwnedSemaphorePermit>,
}

impl Recorder {
    /// Runs until the input ends and the views have been sent all of it.
    pub(super) fn run(
        &mut self,
        jobs: &Receiver<Job>,
        workers: usize,
        views: Sender<Order>,
    ) -> Result<(), HistoryError> {
        let _abort = AbortOnPanic;
        let publisher = Arc::new(Publisher::new(self.catalog.clone(), workers, views));
        let graph = Graph::start(workers, publisher.clone()).map_err(HistoryError::Start)?;
        let submit = |steps: Vec<Step>| {
            graph.submit(steps.into_iter().map(|step| publisher.expect(step)).collect())
        };
        let (mut waiting, mut ended) = (VecDeque::new(), false);
        while !ended {
            let first = match jobs.recv_timeout(LOOK_AT_DISK) {
                Err(RecvTimeoutError::Timeout) => None,
                job => Some(job.ok().flatten()),
            };
            let mut steps = Vec::new();
            for job in first.into_iter().chain(jobs.try_iter().take(GROUP)) {
                match job {
                    Some((
                        Work::Chain(event @ (ChainEvent::Finalize(_) | ChainEvent::Backfill(_))),
                        in_flight,
                    )) => {
                        let bytes = event.block().map_or(0, |block| block.size()).max(EVENT_BYTES);
                        waiting.push_back(Waiting { event, bytes, in_flight });
                    }
                    Some((work, in_flight)) => steps.push(Step::new(work, None, in_flight)),
                    None => ended = true,
                }
            }
            // Nothing else depends on a block's being finalized, so the rest need not wait for the disk.
            submit(steps);
            submit(self.record(&mut waiting));
        }
        drop(graph);
        self.journal.end_segment();
        if waiting.is_empty() { Ok(()) } else { Err(HistoryError::Unwritten(waiting.len())) }
    }

    /// Journals the blocks that wait or, if it cannot, gives up those past the limit.
    fn record(&mut self, waiting: &mut VecDeque<Waiting>) -> Vec<Step> {
        let written = self.write(waiting);
        let error = written.as_ref().err();
        let is_ahead = self.catalog.unstored_bytes() > MOST_AHEAD
            || self.views_need_time.load(Ordering::Relaxed);
        self.must_wait.send_replace(error.is_some() || is_ahead);
        if self.catalog.set_journal_error(error.cloned()).is_some() != error.is_some() {
            match error {
                Some(error) => tracing::error!("history is not being written: {error}"),
                None => tracing::info!("history is being written again"),
            }
        }
        if let Ok(entries) = written {
            let step = |(block, entry): (Waiting, Entry)| {
                Step::new(Work::Chain(block.event), Some(entry), block.in_flight)
            };
            return waiting.drain(..).zip(entries).map(step).collect();
        }
        // The store can then take what the segment holds, and free it.
        self.journal.end_segment();
        waiting.iter_mut().for_each(|block| block.in_flight = None);
        let (mut bytes, mut steps) =
            (waiting.iter().map(|block| block.bytes).sum::<usize>(), Vec::new());
        while let Some(oldest) = waiting.pop_front_if(|_| bytes > MOST_WAITING) {
            bytes -= oldest.bytes;
            oldest.event.block().inspect(|block| _ = self.lost.send(block.header.covers()));
            metrics::counter!("slotflow_blocks_given_up_total").increment(1);
            if let ChainEvent::Finalize(block) = oldest.event {
                steps.push(Step::new(Work::Lose(block), None, None));
            }
        }
        steps
    }

    fn write(&mut self, waiting: &VecDeque<Waiting>) -> Result<Vec<Entry>, String> {
        if let Some((_, reserve)) =
            self.disk.free_and_reserve().filter(|(free, reserve)| free <= reserve)
        {
            return Err(format!(
                "the disk is nearly full: under {} MB are free",
                reserve.div_ceil(1_000_000)
            ));
        }
        let blocks: Vec<_> =
            waiting.iter().filter_map(|block| block.event.block()).map(kept_part).collect();
        if blocks.is_empty() {
            return Ok(Vec::new());
        }
        self.journal.append(&blocks).map_err(|error| {
            tracing::debug!("{}", describe(&error));
            format!("the journal cannot be written: {}", error.cause())
        })
    }
}
