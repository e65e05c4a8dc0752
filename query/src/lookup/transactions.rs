//! The rows of chosen transactions, wherever they are, and the blocks that they are in.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::Result;
use futures::future::try_join_all;
use itertools::Itertools;
use slotflow_chain::addresses::SYSTEM_TEXT;
use slotflow_chain::mentions::Position;
use slotflow_chain::receivers::Owners;
use slotflow_chain::rows::{self, Row, of_transaction, span};
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::{BlockHash, BlockHeader, Slot};

use super::Lookup;
use crate::scan::external;
use crate::{QueryError, Snapshot};

const CACHED_HEADINGS: usize = 16 << 10;

/// Tables, each with the columns that are wanted besides its key.
pub type Columns = &'static [(Table, &'static [&'static str])];

/// What is said of a block with each of its transactions.
#[derive(Debug, Clone, Default)]
#[allow(missing_docs)]
pub struct Heading {
    /// Unix seconds.
    pub time: Option<i64>,
    pub hash: Option<BlockHash>,
    pub leader: Option<Arc<str>>,
}

/// Those of stored blocks, which never change.
pub(crate) struct Headings(quick_cache::sync::Cache<Slot, Heading>);

/// See the module's documentation.
pub struct Transactions {
    tables: BTreeMap<Table, RecordBatch>,
    headings: BTreeMap<Slot, Heading>,
}

/// One of them.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    all: &'a Transactions,
    /// Where it is on the chain.
    pub position: Position,
}

impl Default for Headings {
    fn default() -> Self {
        Self(quick_cache::sync::Cache::new(CACHED_HEADINGS))
    }
}

impl From<&BlockHeader> for Heading {
    fn from(header: &BlockHeader) -> Self {
        let hash = Some(header.hash.clone()).filter(|hash| !hash.is_empty());
        Self { time: header.time, hash, leader: header.leader().map(Into::into) }
    }
}

impl Transactions {
    /// Those of one block.
    pub fn of_block(header: &BlockHeader, rows: &BlockRows) -> Self {
        let tables = Table::ALL.map(|table| (table, rows[table].clone())).into();
        Self { tables, headings: [(header.slot, header.into())].into() }
    }

    /// The one at a position, which has no rows if it was not read.
    pub fn at(&self, position: Position) -> Stored<'_> {
        Stored { all: self, position }
    }
}

impl<'a> Stored<'a> {
    /// Its rows of a table, in order.
    pub fn rows(self, table: Table) -> impl DoubleEndedIterator<Item = Row<'a>> + Clone {
        let rows = self.all.tables.get(&table).into_iter();
        rows.flat_map(move |rows| of_transaction(rows, self.position).map(move |at| Row(rows, at)))
    }

    /// Its row of `transactions`.
    pub fn own(self) -> Option<Row<'a>> {
        self.rows(Table::Transactions).next()
    }

    /// Its block, if `blocks` was read.
    pub fn heading(self) -> &'a Heading {
        const UNKNOWN: &Heading = &Heading { time: None, hash: None, leader: None };
        self.all.headings.get(&self.position.0).unwrap_or(UNKNOWN)
    }

    /// The owners of its token accounts.
    pub fn owners(self) -> Owners<'a> {
        let rows = self.all.tables.get(&Table::TokenBalances);
        rows.map(|rows| Owners::new(rows, of_transaction(rows, self.position))).unwrap_or_default()
    }

    /// The accounts that it had the System program create, each after the one that paid.
    pub fn creations(self) -> impl Iterator<Item = [&'a str; 2]> {
        let is_system = |row: &Row<'a>| {
            row.text("program_id") == Some(SYSTEM_TEXT) && row.flag("success") == Some(true)
        };
        self.rows(Table::Instructions).filter(is_system).filter_map(|row| {
            let [first, second] = row.texts("accounts").next_array()?;
            match u32::from_le_bytes(*row.bytes("data")?.first_chunk()?) {
                0 | 3 => Some([first, second]),
                // `create_account_allow_prefund` has them the other way round.
                13 => Some([second, first]),
                _ => None,
            }
        })
    }
}

impl Lookup {
    /// Reads the transactions at some positions. A table that is not kept has no rows.
    pub async fn read(
        &self,
        positions: impl Iterator<Item = Position>,
        columns: Columns,
    ) -> Result<Transactions, QueryError> {
        let positions: Arc<[Position]> = positions.sorted_unstable().collect();
        let wanted = columns.iter().filter(|(table, _)| self.snapshot.keep.has(*table));
        let (blocks, tables): (Vec<_>, Vec<_>) = wanted.partition(|it| it.0 == Table::Blocks);
        let read = |&(table, names): &(Table, &'static [&'static str])| {
            let (snapshot, positions) = (self.snapshot.clone(), positions.clone());
            self.engine.spawn(async move {
                Ok((table, snapshot.rows_at(table, names, &positions).await?))
            })
        };
        let tables = try_join_all(tables.into_iter().map(read).collect_vec());
        let slots =
            positions.iter().map(|it| it.0).dedup().filter(|_| !blocks.is_empty()).collect_vec();
        let (tables, headings) = futures::try_join!(tables, self.headings(&slots))?;
        Ok(Transactions { tables: tables.into_iter().collect(), headings })
    }

    /// Those of the blocks in some slots, which are in order.
    pub async fn headings(&self, slots: &[Slot]) -> Result<BTreeMap<Slot, Heading>, QueryError> {
        let (snapshot, cache) = (&self.snapshot, &self.engine.headings.0);
        let held =
            snapshot.held().filter(|block| slots.binary_search(&block.header().slot).is_ok());
        let mut found: BTreeMap<_, Heading> =
            held.map(|it| (it.header().slot, it.header().into())).collect();
        let mut missing = Vec::new();
        for &slot in slots.iter().filter(|&&slot| snapshot.is_stored(&(slot..=slot))) {
            match found.get(&slot).cloned().or_else(|| cache.get(&slot)) {
                Some(heading) => _ = found.insert(slot, heading),
                None => missing.push((slot, 0)),
            }
        }
        if let Some((first, last)) = missing.first().zip(missing.last()) {
            let columns = columns_of(Table::Blocks, &["block_time", "blockhash", "leader"])?;
            let rows = snapshot
                .read_stored(Table::Blocks, first.0..=last.0, Some(&missing), &columns)
                .await?;
            for row in rows.iter().flat_map(Row::all) {
                let [hash, leader] =
                    ["blockhash", "leader"].map(|name| row.text(name).map(Into::into));
                let (slot, heading) = (
                    rows::slots(row.0)[row.1],
                    Heading { time: row.seconds("block_time"), hash, leader },
                );
                cache.insert(slot, heading.clone());
                found.insert(slot, heading);
            }
        }
        Ok(found)
    }
}

fn columns_of(table: Table, names: &[&str]) -> Result<Vec<usize>> {
    let (schema, names) = (table.schema(), table.key().iter().chain(names));
    let positions: Vec<_> = names.map(|name| schema.index_of(name)).try_collect()?;
    Ok(positions.into_iter().sorted_unstable().dedup().collect())
}

impl Snapshot {
    async fn rows_at(
        &self,
        table: Table,
        names: &[&str],
        positions: &[Position],
    ) -> Result<RecordBatch> {
        let (columns, mut parts, mut stored) =
            (columns_of(table, names)?, Vec::new(), positions.to_vec());
        for block in self.held() {
            let slot = block.header().slot;
            let own = &positions[span(positions, (slot, 0)..=(slot, u32::MAX))];
            if own.is_empty() {
                continue;
            }
            let all = block.rows().map_err(external)?;
            let rows = own.iter().flat_map(|&position| of_transaction(&all[table], position));
            let rows = UInt32Array::from(rows.map(|row| row as u32).collect_vec());
            parts.push(take_record_batch(&all[table].project(&columns)?, &rows)?);
            stored.retain(|position| position.0 != slot || !all.is_whole());
        }
        if let Some((first, last)) = stored.first().zip(stored.last()) {
            parts.extend(self.read_stored(table, first.0..=last.0, Some(&stored), &columns).await?);
        }
        Ok(rows::merge(table, parts)?)
    }
}
