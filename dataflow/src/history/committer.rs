//! Moves finalized blocks from the journal to the store, in batches, trying until it succeeds.

use std::sync::Arc;
use std::time::Duration;

use slotflow_chain::describe;
use slotflow_query::{Catalog, Unstored};
use slotflow_sinks::{Batch, Store};
use tokio_util::sync::CancellationToken;

use super::HistoryError;
use crate::AbortOnPanic;

/// A batch is committed when its blocks take this much of the journal.
const BATCH_BYTES: usize = 128 << 20;
/// Or when no block has come for this long, as after a finite source.
const QUIET: Duration = Duration::from_secs(2);
/// How long each commit may take once the server is stopping.
const LAST_COMMIT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(200);
const LONGEST_RETRY: Duration = Duration::from_secs(10);

/// Commits until `drained` is cancelled and nothing is left.
pub(super) async fn run(
    mut store: Store,
    catalog: Arc<Catalog>,
    drained: CancellationToken,
) -> Result<(), HistoryError> {
    let _abort = AbortOnPanic;
    // Parquet files should be large. ClickHouse merges its own, and is also read directly.
    let longest_wait = Duration::from_secs(match store {
        Store::Parquet(_) => 60,
        Store::ClickHouse(_) => 2,
    });
    let mut retry = POLL;
    loop {
        let stopping = drained.is_cancelled();
        let mut blocks = catalog.unstored();
        let mut bytes = 0;
        let full = blocks.iter().position(|block| {
            bytes += block.entry.size();
            bytes >= BATCH_BYTES
        });
        let is_due = blocks.first().zip(blocks.last()).is_some_and(|(oldest, newest)| {
            stopping
                || full.is_some()
                || oldest.since.elapsed() >= longest_wait
                || newest.since.elapsed() >= QUIET
        });
        if !is_due {
            if stopping {
                return Ok(());
            }
            drained.run_until_cancelled(tokio::time::sleep(POLL)).await;
            continue;
        }
        blocks.truncate(full.map_or(usize::MAX, |last| last + 1));
        let patience = async {
            drained.cancelled().await;
            tokio::time::sleep(LAST_COMMIT).await;
        };
        let result = tokio::select! {
            result = commit(&mut store, &blocks) => result,
            () = patience => return Err(HistoryError::GaveUp),
        };
        let error = result.as_ref().err().map(|error| match error {
            HistoryError::Store(error) => describe(error),
            other => describe(other),
        });
        catalog.stored(store.committed(), error.clone())?;
        match error {
            None => retry = POLL,
            Some(_) if stopping => return result,
            Some(error) => {
                metrics::counter!("slotflow_store_errors_total").increment(1);
                tracing::warn!("cannot commit, so blocks wait in the journal: {error}");
                drained.run_until_cancelled(tokio::time::sleep(retry)).await;
                retry = LONGEST_RETRY.min(retry * 2);
            }
        }
    }
}

async fn commit(store: &mut Store, blocks: &[Arc<Unstored>]) -> Result<(), HistoryError> {
    let rows = blocks.iter().map(|block| Ok((block.entry.clone(), block.rows()?)));
    let rows = tokio::task::block_in_place(|| rows.collect::<Result<_, HistoryError>>())?;
    Ok(store.commit(&Batch::new(rows)).await?)
}
