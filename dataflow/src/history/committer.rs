//! Moves finalized blocks from the journal to the store, in batches, trying until it succeeds.
//! Between batches it has the store compact itself, apply retention and take what is decoded again.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotflow_chain::{Slot, SlotSet, describe};
use slotflow_query::{Engine, Unstored};
use slotflow_sinks::clickhouse::ClickHouseError::Request;
use slotflow_sinks::idls::UsedIdls;
use slotflow_sinks::{Batch, Disk, DiskError, Retention, Rewrite, Store, StoreError};
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use super::outputs::Outputs;
use super::{HistoryError, Redecoding};
use crate::AbortOnPanic;
use crate::views::{Cause, Order, ViewControl};

/// A batch is committed when its blocks take this much of the journal.
pub(super) const BATCH_BYTES: usize = 40 << 20;
/// Or when no block has come for this long, as after a finite source.
const QUIET: Duration = Duration::from_secs(2);
/// How long each commit may take once the server is stopping.
const LAST_COMMIT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

pub(super) struct Committer {
    pub(super) store: Store,
    pub(super) engine: Arc<Engine>,
    pub(super) disk: Disk,
    pub(super) retention: Retention,
    pub(super) outputs: Outputs,
    pub(super) redecoding: Redecoding,
    pub(super) used_idls: Arc<UsedIdls>,
    pub(super) views: ViewControl,
    /// The views have taken blocks as other IDLs decoded them than the store is to have.
    pub(super) has_misled_views: bool,
    /// Cancelled when no more blocks will come.
    pub(super) drained: CancellationToken,
}

impl Committer {
    /// Commits until nothing is left.
    pub(super) async fn run(mut self) -> Result<(), HistoryError> {
        let _abort = AbortOnPanic;
        let (mut retry, mut upkeep) =
            (POLL, Upkeep { next: Instant::now(), error: None, is_cut_off: false });
        let mut rewrite: Option<Rewrite> = None;
        loop {
            let (stopping, is_asked) = (self.drained.is_cancelled(), self.redecoding.is_waiting());
            let blocks = self.due_batch(stopping || is_asked);
            if blocks.is_empty() && stopping {
                return Ok(());
            }
            let drained = self.drained.clone();
            let result = patiently(drained.clone(), self.commit(&blocks)).await?;
            let mut is_busy = !blocks.is_empty();
            if is_busy && result.is_ok() && std::mem::take(&mut upkeep.is_cut_off) {
                upkeep.next = Instant::now();
            }
            if result.is_ok() && !rewrite.as_ref().is_some_and(Rewrite::holds_files) {
                drained.run_until_cancelled(self.maintain(&mut upkeep)).await;
            }
            if result.is_ok() && is_asked {
                self.views.ask(|done| Order::Doubt(Cause::Redecoding, done)).await;
                rewrite = self.redecoding.begin(&self.store);
            } else if result.is_ok() && !is_busy {
                let step = self.redecoding.step(
                    &mut rewrite,
                    (&mut self.store, &self.used_idls),
                    &self.engine,
                    &self.views,
                );
                is_busy = drained.run_until_cancelled(step).await == Some(true);
            }
            let error = result.as_ref().err().map(|error| describe(error));
            self.engine
                .catalog()
                .stored(self.store.committed(), error.clone().or(upkeep.error.clone()))?;
            if error.is_none() && std::mem::take(&mut self.has_misled_views) {
                self.views.ask(|done| Order::Refill(Cause::Idls, done)).await;
            }
            let pause = match error {
                Some(_) if stopping => return Ok(result?),
                Some(error) => {
                    metrics::counter!("slotflow_store_errors_total").increment(1);
                    tracing::warn!("cannot commit, so blocks wait in the journal: {error}");
                    LONGEST_RETRY.min(retry * 2)
                }
                None => POLL,
            };
            retry = pause;
            if !is_busy || result.is_err() {
                drained.run_until_cancelled(tokio::time::sleep(pause)).await;
            }
        }
    }

    /// The blocks to commit now, if any.
    fn due_batch(&self, is_urgent: bool) -> Vec<Arc<Unstored>> {
        // Parquet files should be large. ClickHouse merges its own, and is also read directly.
        let longest_wait = Duration::from_secs(match self.store {
            Store::Parquet(_) => 60,
            Store::ClickHouse(_) => 2,
        });
        let mut blocks = self.engine.catalog().unstored();
        let (mut bytes, mut slots) = (0, HashSet::new());
        // A block that tops up another goes in a later batch.
        let end = blocks.iter().position(|block| {
            let is_full = bytes >= BATCH_BYTES;
            bytes += block.entry.size();
            is_full || !slots.insert(block.entry.header.slot)
        });
        let is_due = blocks.first().zip(blocks.last()).is_some_and(|(oldest, newest)| {
            is_urgent
                || end.is_some()
                || oldest.since.elapsed() >= longest_wait
                || newest.since.elapsed() >= QUIET
        });
        blocks.truncate(if is_due { end.unwrap_or(usize::MAX) } else { 0 });
        blocks
    }

    async fn commit(&mut self, blocks: &[Arc<Unstored>]) -> Result<(), StoreError> {
        if blocks.is_empty() {
            return Ok(());
        }
        let batch = block_in_place(|| {
            let rows = blocks.iter().map(|block| {
                let rows = block.rows_to_store()?;
                self.has_misled_views |= block.came_as_other_than(&rows);
                Ok((block.entry.clone(), rows))
            });
            rows.collect::<Result<_, DiskError>>().map(Batch::new)
        })?;
        if self.has_misled_views {
            self.views.ask(|done| Order::Doubt(Cause::Idls, done)).await;
        }
        // After a crash a view reads the last blocks again, which retention must not have deleted.
        if self.retention != Retention::default() {
            self.views.ask(Order::Flush).await;
        }
        block_in_place(|| self.note_idls(blocks))?;
        block_in_place(|| self.outputs.write(&batch)).map_err(StoreError::Sink)?;
        self.store.commit(&batch).await
    }

    fn note_idls(&self, blocks: &[Arc<Unstored>]) -> Result<(), DiskError> {
        let mut slots = SlotSet::default();
        blocks.iter().for_each(|block| slots.insert(block.entry.header.covers()));
        // Then nothing is written for the blocks that follow, until the IDLs change.
        if let Some(last) =
            slots.last().filter(|&it| Some(it) > self.store.committed().coverage.last())
        {
            slots.insert(last..=Slot::MAX);
        }
        self.used_idls.note(&slots, &self.engine.catalog().decoders.current().files)
    }

    async fn maintain(&mut self, upkeep: &mut Upkeep) {
        if upkeep.next > Instant::now() {
            return;
        }
        let commits = self.store.committed().commits;
        // A view that is catching up may still need what retention would delete.
        if self.retention != Retention::default()
            && self.engine.catalog().views().values().any(|view| view.status.is_catching_up())
        {
            return;
        }
        match self.store.maintain(&self.retention, &self.disk).await {
            // An error stands until something has worked, since a merge fails only when it ends.
            Ok(())
                if commits == self.store.committed().commits
                    && matches!(self.store, Store::Parquet(_)) => {}
            Ok(()) => upkeep.error = None,
            Err(error) => {
                let is_cut_off = matches!(&error, StoreError::ClickHouse(it @ Request(_)) if it.code().is_none());
                let error = describe(&error);
                tracing::warn!("cannot compact the store or apply retention: {error}");
                *upkeep =
                    Upkeep { next: Instant::now() + LONGEST_RETRY, error: Some(error), is_cut_off };
            }
        }
    }
}

struct Upkeep {
    next: Instant,
    error: Option<String>,
    /// It failed for want of ClickHouse, so it need not wait once a commit has worked.
    is_cut_off: bool,
}

/// Gives up on `work` if it goes on long after the input has ended.
async fn patiently<T>(
    drained: CancellationToken,
    work: impl Future<Output = T>,
) -> Result<T, HistoryError> {
    let patience = async move {
        drained.cancelled().await;
        tokio::time::sleep(LAST_COMMIT).await;
    };
    tokio::select! {
        biased;
        result = work => Ok(result),
        () = patience => Err(HistoryError::GaveUp),
    }
}
