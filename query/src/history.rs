//! Reads finalized blocks back out of the tables, for replay.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use futures::TryStreamExt;
use futures::future::try_join_all;
use itertools::Itertools;
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, Slot, rows};
use slotflow_operators::rows::rebuild;
use slotflow_sinks::Contents;

use crate::scan::external;
use crate::{QueryError, Snapshot};

/// One read ends with the block that takes it past this many transactions, or after this many slots.
const TRANSACTIONS: usize = 4096;
const SLOTS: Slot = 512;

impl Snapshot {
    /// Its next few blocks from the slot `from` on, or none if it has no more.
    pub(crate) async fn blocks(&self, mut from: Slot) -> Result<Vec<Arc<Block>>, QueryError> {
        from = from.max(self.extent.first().unwrap_or(0));
        while let Some((first, last)) =
            self.extent.covered().intervals().find(|&(_, last)| last >= from)
        {
            let first = first.max(from);
            let last = last.min(first.saturating_add(SLOTS));
            let counted = self.read(Table::Transactions, first..=last, &[0]).await?;
            let slots = counted.iter().flat_map(rows::slots).sorted();
            let last = slots.copied().nth(TRANSACTIONS).unwrap_or(last);

            let read = async |table: Table| {
                let columns = (0..table.schema().fields().len()).collect_vec();
                Result::Ok(rows::merge(table, self.read(table, first..=last, &columns).await?)?)
            };
            let tables: Vec<RecordBatch> = try_join_all(Table::ALL.map(read))
                .await
                .map_err(|error: datafusion::common::DataFusionError| error)?;
            let blocks = rebuild(&tables.try_into().expect("one batch for each table"))?;
            match last.checked_add(1) {
                Some(next) if blocks.is_empty() => from = next,
                _ => return Ok(blocks.into_iter().map(Arc::new).collect()),
            }
        }
        Ok(Vec::new())
    }

    /// Some columns of a table's rows in some slots. Each batch is in chain order.
    async fn read(
        &self,
        table: Table,
        slots: RangeInclusive<Slot>,
        columns: &[usize],
    ) -> Result<Vec<RecordBatch>> {
        let mut batches = match &self.committed.contents {
            _ if self.committed.coverage.last() < Some(*slots.start()) => Vec::new(),
            Contents::Parquet(manifest) => {
                manifest.read_slots(table, slots.clone(), columns).map_err(external)?
            }
            Contents::ClickHouse(reader) => {
                let schema = Arc::new(table.schema().project(columns)?);
                let sql = format!(
                    "SELECT `{}` {} AND slot BETWEEN {} AND {} ORDER BY {}",
                    schema.fields().iter().map(|field| field.name()).join("`, `"),
                    reader.from(table),
                    slots.start(),
                    slots.end(),
                    table.key().join(", "),
                );
                let rows = reader.clone().select(&sql, schema, None).map_err(external)?;
                rows.try_collect().await.map_err(external)?
            }
        };
        for block in self.held().filter(|block| slots.contains(&block.header().slot)) {
            batches.push(block.rows().map_err(external)?[table].project(columns)?);
        }
        Ok(batches)
    }
}
