//! The part of a scan that is not in the store yet: the recent blocks, and those in the journal.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::catalog::Session;
use datafusion::common::Result;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use slotflow_chain::rows::{conform, span, tx_indexes};

use super::{Parts, Scan, external};
use crate::catalog::Held;
use crate::types;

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
    // A lookup takes next to nothing from each block.
    for block in blocks.extract_if(.., |block| block.is_in_memory() && !scan.bounds.keys.is_empty())
    {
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
        let spans = match found.filter(|found| found.len() <= MOST_SLICES) {
            Some(found) => {
                found.into_iter().map(|(index, _)| span(tx_indexes(table), index..=index)).collect()
            }
            None => vec![0..table.num_rows(); 1],
        };
        let cut = |rows: std::ops::Range<usize>| {
            // A slice of a list keeps all of its items, which would then all be converted.
            let (columns, places) =
                (table.project(&self.projection)?, rows.start as u32..rows.end as u32);
            let is_all = rows.len() == table.num_rows();
            let rows = if is_all {
                columns
            } else {
                take_record_batch(&columns, &UInt32Array::from_iter_values(places))?
            };
            Ok(conform(&rows, &self.columns)?)
        };
        spans.into_iter().map(cut).collect()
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
                let batch = conform(&predicate.apply(batch)?, &types::plain(&self.columns))?;
                bytes += types::size_of(&batch);
                rows.extend((batch.num_rows() > 0).then_some(batch));
            }
            if bytes > limit {
                return Ok(None);
            }
        }
        Ok(Some(rows))
    }
}
