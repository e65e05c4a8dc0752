//! The part of a scan that is not in the store yet: the recent blocks, and those in the journal.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::Session;
use datafusion::common::Result;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use slotflow_chain::rows::{span, tx_indexes};

use super::{Parts, Scan, external};
use crate::catalog::Held;

/// With more of a block's transactions than this, filtering all of it is as quick as cutting it up.
const MOST_SLICES: usize = 16;

pub(super) async fn add(scan: &Arc<Scan>, session: &dyn Session, parts: &mut Parts) -> Result<()> {
    let mut blocks = scan.blocks();
    if let Some((top, descending)) = scan.top.as_ref().and_then(|top| Some((top, top.by_slot()?))) {
        blocks.sort_by_key(
            |block| if descending { !block.header().slot } else { block.header().slot },
        );
        let mut slots = blocks.chunk_by(|a, b| a.header().slot == b.header().slot);
        let next = |_| {
            let rows = slots.next().map(|slot| {
                slot.iter().map(|block| scan.rows_of(block)).collect::<Result<Vec<_>>>()
            });
            std::future::ready(rows.transpose().map(|rows| rows.map(|rows| rows.concat())))
        };
        parts.rows.extend(top.take(&scan.predicate(session)?, next).await?);
        return Ok(());
    }
    for block in blocks.extract_if(.., |block| block.is_in_memory()) {
        parts.rows.extend(scan.rows_of(&block)?);
    }
    if !blocks.is_empty() {
        let scan = scan.clone();
        parts.add_stream(move || {
            let scan = scan.clone();
            let rows = stream::iter(blocks.clone()).then(move |block| {
                let rows = scan.rows_of(&block).map(|rows| stream::iter(rows).map(Ok));
                tokio::task::yield_now().map(|()| rows)
            });
            rows.try_flatten().boxed()
        });
    }
    Ok(())
}

impl Scan {
    fn blocks(&self) -> Vec<Held> {
        self.reading.snapshot.held().filter(|block| self.bounds.allows(block.header())).collect()
    }

    fn rows_of(&self, block: &Held) -> Result<Vec<RecordBatch>> {
        let all = block.rows().map_err(external)?;
        let (table, keys) = (&all[self.table], &self.bounds.keys);
        // A block that tops up an earlier copy leaves the index of its transactions to that one.
        let keys = keys.iter().filter(|_| all.is_whole());
        let found = keys.map(|keys| all.mentions().find(keys)).min_by_key(Vec::len);
        let Some(found) = found.filter(|found| found.len() <= MOST_SLICES) else {
            return Ok(vec![table.project(&self.projection)?]);
        };
        let rows = found.into_iter().map(|index| span(tx_indexes(table), index..=index));
        rows.map(|rows| Ok(table.project(&self.projection)?.slice(rows.start, rows.len())))
            .collect()
    }

    /// Its rows that are not in the store and that pass its filters, unless they are over `limit` bytes.
    pub(crate) fn unstored_rows(
        &self,
        session: &dyn Session,
        limit: usize,
    ) -> Result<Option<Vec<RecordBatch>>> {
        let (blocks, mut rows, mut bytes) = (self.blocks(), Vec::new(), 0);
        if !blocks.iter().all(Held::is_in_memory) {
            return Ok(None);
        }
        let predicate = self.predicate(session)?;
        for block in blocks {
            for batch in self.rows_of(&block)? {
                let batch = predicate.apply(batch)?;
                bytes += crate::engine::size_of(&batch);
                rows.extend((batch.num_rows() > 0).then_some(batch));
            }
            if bytes > limit {
                return Ok(None);
            }
        }
        Ok(Some(rows))
    }
}
