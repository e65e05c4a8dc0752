//! Reads finalized blocks back out of the tables, for replay.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use futures::TryStreamExt;
use futures::future::try_join_all;
use itertools::Itertools;
use slotflow_chain::mentions::{MALFORMED, Position};
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, Slot, rows};
use slotflow_operators::rows::rebuild;
use slotflow_sinks::Contents;
use slotflow_sinks::clickhouse::Reader;

use crate::lookup::Walk;
use crate::scan::external;
use crate::{QueryError, Snapshot};

/// One read takes about this many transactions at most, from at most this many slots.
const TRANSACTIONS: usize = 4096;
pub(crate) const SLOTS: Slot = 512;
const SLOTS_BY_INDEX: Slot = 8192;
/// Each address costs a search of the index in every read.
pub const MOST_ADDRESSES: usize = 2000;

/// The columns that every table of transactions begins with.
const PLACE: [usize; 2] = [0, 2];

impl Snapshot {
    /// Its next few blocks from the slot `from` on, or none if it has no more. They may lack the
    /// transactions that mention none of `addresses`.
    pub(crate) async fn blocks(
        &self,
        mut from: Slot,
        addresses: Option<&[String]>,
    ) -> Result<Vec<Arc<Block>>, QueryError> {
        // Where a table was added to stored blocks, its part of the index is not with the others'.
        let is_indexed =
            self.committed.coverage.filters().all(|filter| filter.keep.has(Table::TokenBalances));
        let addresses = addresses.filter(|list| {
            list.len() <= MOST_ADDRESSES && (is_indexed || !self.keep.has(Table::TokenBalances))
        });
        from = from.max(self.extent.first().unwrap_or(0));
        while let Some((first, last)) =
            self.extent.covered().intervals().find(|&(_, last)| last >= from)
        {
            let first = first.max(from);
            let last = last.min(first.saturating_add(if addresses.is_some() {
                SLOTS_BY_INDEX
            } else {
                SLOTS
            }));
            let (last, tables) = self.read_raw(first..=last, addresses).await?;
            let blocks = rebuild(&tables)?;
            match last.checked_add(1) {
                Some(next) if blocks.is_empty() => from = next,
                _ => return Ok(blocks.into_iter().map(Arc::new).collect()),
            }
        }
        Ok(Vec::new())
    }

    /// The raw rows of the first few of `slots`, and the last of those.
    pub(crate) async fn read_raw(
        &self,
        slots: RangeInclusive<Slot>,
        addresses: Option<&[String]>,
    ) -> Result<(Slot, [RecordBatch; Table::RAW.len()])> {
        let mut stored = self.stored_transactions(slots.clone(), addresses).await?;
        let (first, (last, is_all_listed)) = (*slots.start(), self.end_of_read(slots, &stored));
        stored.retain(|(slot, _)| *slot <= last);
        let only = addresses.filter(|_| is_all_listed).map(|_| &stored[..]);

        let held = self.held().filter(|block| (first..=last).contains(&block.header().slot));
        let held: Vec<_> = held.map(|block| block.rows()).try_collect().map_err(external)?;
        let read = async |table: Table| -> Result<RecordBatch> {
            let columns = (0..table.raw_columns()).collect_vec();
            let only = only.filter(|_| !table.indexed().is_empty());
            let mut parts = self.read_stored(table, first..=last, only, &columns).await?;
            for rows in &held {
                parts.push(rows[table].project(&columns)?);
            }
            Ok(rows::merge(table, parts)?)
        };
        let tables = try_join_all(Table::RAW.map(read)).await?;
        Ok((last, tables.try_into().expect("one batch for each table")))
    }

    /// The last of `slots` to read, and whether `stored` has all that it should up to there.
    fn end_of_read(&self, slots: RangeInclusive<Slot>, stored: &[Position]) -> (Slot, bool) {
        let held = self
            .held()
            .map(|block| (block.header().slot, block.header().transaction_count as usize));
        let counts = held.filter(|(slot, _)| slots.contains(slot)).sorted();
        let mut total = 0;
        let one_too_many =
            counts.merge(stored.iter().map(|&(slot, _)| (slot, 1))).find(|(_, count)| {
                total += count;
                total > TRANSACTIONS
            });
        match one_too_many {
            None => (*slots.end(), true),
            Some((slot, _)) if slot > *slots.start() => (slot - 1, true),
            Some((slot, _)) => (slot, false),
        }
    }

    /// The store's first transactions in `slots`, and one more than a read takes if it has so many.
    async fn stored_transactions(
        &self,
        slots: RangeInclusive<Slot>,
        addresses: Option<&[String]>,
    ) -> Result<Vec<Position>> {
        if let Some(addresses) = addresses {
            let texts = addresses.iter().map(String::as_str).chain([MALFORMED]);
            let walk = Walk::new(texts, (*slots.start(), 0)..=(*slots.end(), u32::MAX), false);
            let leads = self.stored_leads(&walk, TRANSACTIONS + 1).await?;
            return Ok(leads.into_iter().map(|(position, _)| position).collect());
        }
        let places = self.read_stored(Table::Transactions, slots, None, &PLACE).await?;
        let positions = places.iter().flat_map(|rows| {
            rows::slots(rows).iter().copied().zip(rows::tx_indexes(rows).iter().copied())
        });
        Ok(positions.k_smallest(TRANSACTIONS + 1).collect())
    }

    pub(crate) fn is_stored(&self, slots: &RangeInclusive<Slot>) -> bool {
        self.committed.coverage.last() >= Some(*slots.start())
    }

    /// The store's rows in some slots, or those of `only` these transactions. Each batch is in order.
    pub(crate) async fn read_stored(
        &self,
        table: Table,
        slots: RangeInclusive<Slot>,
        only: Option<&[Position]>,
        columns: &[usize],
    ) -> Result<Vec<RecordBatch>> {
        match (&self.committed.contents, only) {
            _ if !self.is_stored(&slots) || only.is_some_and(<[_]>::is_empty) => Ok(Vec::new()),
            (Contents::Parquet(manifest), None) => {
                manifest.read_slots(table, slots, columns).map_err(external)
            }
            (Contents::Parquet(manifest), Some(only)) => {
                manifest.read_positions(table, only, columns).map_err(external)
            }
            (Contents::ClickHouse(reader), _) => {
                let mut sql = select(reader, table, &slots, columns);
                sql.extend(only.map(|only| {
                    if table == Table::Blocks {
                        return format!(
                            " AND slot IN [{}]",
                            only.iter().map(|it| it.0).format(", ")
                        );
                    }
                    let pairs = only.iter().map(|(slot, index)| format!("({slot}, {index})"));
                    format!(" AND (slot, tx_index) IN [{}]", pairs.format(", "))
                }));
                fetch(reader, &format!("{sql} ORDER BY {}", table.key().join(", ")), table, columns)
                    .await
            }
        }
    }
}

fn select(
    reader: &Reader,
    table: Table,
    slots: &RangeInclusive<Slot>,
    columns: &[usize],
) -> String {
    let schema = table.schema();
    let names = columns.iter().map(|&column| schema.field(column).name()).join("`, `");
    format!(
        "SELECT `{names}` {} AND slot BETWEEN {} AND {}",
        reader.from(table),
        slots.start(),
        slots.end()
    )
}

async fn fetch(
    reader: &Arc<Reader>,
    sql: &str,
    table: Table,
    columns: &[usize],
) -> Result<Vec<RecordBatch>> {
    let rows = reader.clone().select(sql, table.schema().project(columns)?.into(), None);
    rows.map_err(external)?.try_collect().await.map_err(external)
}
