//! Makes the decoded tables of stored blocks again, from their raw rows.
//!
//! Where a block was stored without a table that a decoded one is made from, that one keeps the
//! rows that it has, since new ones would be fewer.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::DataFusionError;
use slotflow_chain::tables::Table;
use slotflow_chain::{Filter, Keep, Slot, rows};
use slotflow_operators::decode::Registry;
use slotflow_operators::rows::{RowBuilder, rebuild};

use crate::history::SLOTS;
use crate::{QueryError, Snapshot};

/// New rows for some slots.
#[derive(Debug, Default)]
pub struct Redecoded {
    /// The last of the slots.
    pub last: Slot,
    /// How many blocks they have.
    pub blocks: u64,
    /// All the rows in them of each decoded table.
    pub tables: Vec<(Table, RecordBatch)>,
    /// The tables that are as they were in some of the blocks.
    pub left: BTreeSet<Table>,
}

impl Snapshot {
    /// For the first few of `slots`, of a snapshot of a store alone.
    pub(crate) async fn redecode(
        &self,
        slots: RangeInclusive<Slot>,
        registry: &Registry,
    ) -> Result<Redecoded, QueryError> {
        let (coverage, (from, to)) = (&self.committed.coverage, slots.into_inner());
        let first = coverage
            .slots()
            .intervals()
            .find(|&(_, last)| last >= from)
            .map(|(first, _)| first.max(from));
        let Some(first) = first.filter(|&first| first <= to) else {
            return Ok(Redecoded { last: to, ..Redecoded::default() });
        };
        let (last, raw) = self.read_raw(first..=to.min(first.saturating_add(SLOTS)), None).await?;
        let (mut blocks, mut builder) = (rebuild(&raw)?, RowBuilder::default());
        let everything =
            Arc::new(Filter { keep: Keep { votes: true, ..Keep::default() }, ..Filter::default() });
        blocks.iter_mut().for_each(|block| block.omitted.filter = everything.clone());
        let built: Vec<_> =
            blocks.iter().map(|block| (block.slot(), builder.build(block, registry))).collect();

        let mut done = Redecoded { last, blocks: blocks.len() as u64, ..Redecoded::default() };
        for (table, sources) in Table::DECODED {
            let is_kept =
                |slot: Slot| coverage.filters_at(slot).any(|filter| filter.keep.has(table));
            let can_be_made = |slot: Slot| {
                coverage
                    .filters_at(slot)
                    .all(|filter| sources.iter().chain([&table]).all(|&t| filter.keep.has(t)))
            };
            let mut stored = RecordBatch::new_empty(table.schema());
            if built.iter().any(|(slot, _)| is_kept(*slot) && !can_be_made(*slot)) {
                let columns: Vec<_> = (0..table.schema().fields().len()).collect();
                let parts = self.read_stored(table, first..=last, None, &columns).await?;
                stored = rows::merge(table, parts).map_err(DataFusionError::from)?;
                done.left.insert(table);
            }
            let part = |(slot, built): &(Slot, slotflow_chain::tables::BlockRows)| {
                if !can_be_made(*slot) {
                    return Ok(rows::in_slots(&stored, *slot..=*slot));
                }
                // What an instruction's row took from the log stays, in case that was not kept.
                let (mut columns, own) = (built[table].columns().to_vec(), table.raw_columns());
                if let Some(raw) = raw.get(table as usize) {
                    columns[..own]
                        .clone_from_slice(&rows::in_slots(raw, *slot..=*slot).columns()[..own]);
                }
                RecordBatch::try_new(table.schema(), columns)
            };
            let merged = built
                .iter()
                .map(part)
                .collect::<Result<_, _>>()
                .and_then(|parts| rows::merge(table, parts));
            done.tables.push((table, merged.map_err(DataFusionError::from)?));
        }
        Ok(done)
    }
}
