//! Checks that the rows of a store fit together, a window of slots at a time.
//!
//! Blocks must link to their parents and match the commit record, and each table must have the
//! rows that `blocks` and `transactions` count for it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt64Type};
use datafusion::common::DataFusionError;
use itertools::Itertools;
use slotflow_chain::tables::Table;
use slotflow_chain::{Coverage, Slot, SlotSet, rows};
use slotflow_sinks::{Committed, Contents};

use crate::scan::external;
use crate::{Engine, QueryError, Snapshot};

const WINDOW: Slot = 20_000;

/// Something wrong with some blocks. Its slots include those that they prove skipped.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Fault {
    pub slots: RangeInclusive<Slot>,
    pub what: String,
}

/// Ranges that together are every slot, each with a bounded number of stored ones.
pub fn windows(coverage: &Coverage) -> Vec<RangeInclusive<Slot>> {
    let (mut starts, mut stored) = (vec![0], 0);
    for (mut first, last) in coverage.slots().intervals() {
        while last - first >= WINDOW - stored {
            first += WINDOW - std::mem::take(&mut stored);
            starts.push(first);
        }
        stored += last - first + 1;
    }
    let ends = starts.iter().skip(1).map(|start| start - 1).chain([Slot::MAX]);
    starts.iter().zip(ends).map(|(&first, last)| first..=last).collect()
}

/// What has been found so far. Windows must be checked in order.
#[derive(Debug, Clone, Default)]
pub struct Audit {
    /// The faults.
    pub faults: Vec<Fault>,
    /// The blocks.
    pub blocks: u64,
    /// The rows of all tables.
    pub rows: u64,
    /// The slots that the blocks account for.
    linked: SlotSet,
    /// The last block: the first slot that it accounts for, its own, and its hash.
    previous: Option<(Slot, Slot, String)>,
}

/// For each slot, some numbers.
type Figures = BTreeMap<Slot, Vec<Option<u64>>>;

impl Audit {
    /// Checks one window. If it fails, nothing has been noted.
    pub async fn check(
        &mut self,
        engine: &Engine,
        store: &Arc<Committed>,
        window: &RangeInclusive<Slot>,
    ) -> Result<(), QueryError> {
        let within = format!("slot BETWEEN {} AND {}", window.start(), window.end());
        let run = async |sql: String| {
            engine.run_internal(sql, Snapshot::of_store(store.clone()).into()).await
        };
        let links = format!(
            "SELECT slot, parent_slot, blockhash, parent_hash FROM blocks WHERE {within} ORDER BY slot"
        );
        let links = run(links).await?;
        // Each table's rows, then what it says of transactions, then what it says of each other table.
        let mut figures: BTreeMap<Table, Figures> = BTreeMap::new();
        for table in Table::ALL {
            let own = match table {
                Table::Blocks => ", max(transaction_count), max(vote_count)",
                Table::Transactions => {
                    ", count(DISTINCT tx_index), count(*) FILTER (WHERE NOT is_vote)"
                }
                _ => "",
            };
            let sums: String =
                counted_in(table).map(|(_, column)| format!(", sum({column})")).collect();
            let sql = format!(
                "SELECT slot, count(*){own}{sums} FROM {} WHERE {within} GROUP BY slot",
                table.name()
            );
            figures.insert(table, by_slot(&run(sql).await?)?);
        }
        // Parquet's index has checksums.
        let indexed = match &store.contents {
            Contents::ClickHouse(reader) => {
                Some(by_slot(&reader.indexed(window).await.map_err(external)?)?)
            }
            Contents::Parquet(_) => None,
        };
        let starts: BTreeMap<Slot, Slot> =
            links.iter().flat_map(|blocks| self.check_links(blocks)).collect();
        for &slot in figures.values().flat_map(BTreeMap::keys).sorted().dedup() {
            let figure = |table: Table, column: usize| *figures[&table].get(&slot)?.get(column)?;
            self.rows += Table::ALL.into_iter().filter_map(|table| figure(table, 0)).sum::<u64>();
            let what = miscount(&store.coverage, slot, figure).or_else(|| {
                let found = indexed.as_ref()?.get(&slot).and_then(|it| it[0]).unwrap_or(0);
                let stored = figure(Table::Transactions, 1).filter(|&stored| stored != found)?;
                Some(format!("the index has {found} of its {stored} transactions"))
            });
            self.faults.extend(
                what.map(|what| Fault { slots: *starts.get(&slot).unwrap_or(&slot)..=slot, what }),
            );
        }
        Ok(())
    }

    /// Returns each block's slot, and the first that it accounts for.
    fn check_links(&mut self, blocks: &RecordBatch) -> Vec<(Slot, Slot)> {
        let mut starts = Vec::new();
        let parents = blocks["parent_slot"].as_primitive::<UInt64Type>().values();
        let [hashes, parent_hashes] =
            ["blockhash", "parent_hash"].map(|name| blocks[name].as_string::<i32>());
        for (row, (&slot, &parent)) in rows::slots(blocks).iter().zip(parents).enumerate() {
            self.blocks += 1;
            let start = parent.saturating_add(1).min(slot);
            starts.push((slot, start));
            self.linked.insert(start..=slot);
            let previous = self.previous.replace((start, slot, hashes.value(row).into()));
            if let Some((first, below, hash)) =
                previous.filter(|(_, below, _)| parent <= *below && *below < slot)
                && (below, hash.as_str()) != (parent, parent_hashes.value(row))
            {
                let what = format!("the block in {slot} is not a child of the one in {below}");
                self.faults.push(Fault { slots: first..=slot, what });
            }
        }
        starts
    }

    /// Ends the audit of a store that had this coverage when it began, and now starts at `kept_from`.
    pub fn finish(&mut self, coverage: &Coverage, kept_from: Slot) {
        for (first, last) in coverage.slots().intervals() {
            let what = "these slots are committed, and no block accounts for them";
            let missing = self.linked.missing(first.max(kept_from)..=last).into_iter();
            self.faults.extend(
                missing.map(|(first, last)| Fault { slots: first..=last, what: what.into() }),
            );
        }
    }
}

fn counted_in(counter: Table) -> impl Iterator<Item = (Table, &'static str)> {
    Table::ALL
        .into_iter()
        .filter_map(move |table| Some((table, table.counted_by().filter(|by| by.0 == counter)?.1)))
}

/// What is wrong with the counts of one slot, if anything.
fn miscount(
    coverage: &Coverage,
    slot: Slot,
    figure: impl Fn(Table, usize) -> Option<u64>,
) -> Option<String> {
    let count = |table: Table, column: usize| figure(table, column).unwrap_or(0);
    let filters = coverage.filters_at(slot).collect_vec();
    if filters.is_empty() {
        return Some("it has rows, and is not committed".into());
    }
    let has_all =
        filters.iter().any(|filter| filter.is_everything() && filter.keep.takes_any_account());
    let others =
        figure(Table::Blocks, 2).map(|votes| count(Table::Blocks, 1).saturating_sub(votes));
    let stored_votes = count(Table::Transactions, 0) - count(Table::Transactions, 2);
    let mut expected = vec![
        (Table::Blocks, Some(1)),
        (Table::Transactions, Some(count(Table::Transactions, 1))),
        (Table::Transactions, others.filter(|_| has_all).map(|others| others + stored_votes)),
    ];
    for counter in [Table::Blocks, Table::Transactions] {
        expected.extend(counted_in(counter).zip(3..).map(|((table, _), column)| {
            // The widest filter has the table for every transaction that any of them kept.
            let has_table = |filter: &&Arc<slotflow_chain::Filter>| filter.keep.has(table);
            let widest = filters
                .iter()
                .copied()
                .filter(|one| filters.iter().all(|other| one.includes(other)));
            let is_kept =
                filters.iter().all(has_table) || widest.clone().any(|filter| has_table(&filter));
            (table, is_kept.then(|| count(counter, column)))
        }));
    }
    expected.into_iter().find_map(|(table, expected)| {
        let (name, rows) = (table.name(), count(table, 0));
        expected
            .filter(|&expected| expected != rows)
            .map(|expected| format!("`{name}` has {rows} rows and should have {expected}"))
    })
}

fn by_slot(batches: &[RecordBatch]) -> Result<Figures, DataFusionError> {
    let mut figures = Figures::new();
    for batch in batches {
        for column in &batch.columns()[1..] {
            let numbers = cast(column, &DataType::UInt64)?;
            for (&slot, number) in
                rows::slots(batch).iter().zip(numbers.as_primitive::<UInt64Type>())
            {
                figures.entry(slot).or_default().push(number);
            }
        }
    }
    Ok(figures)
}
