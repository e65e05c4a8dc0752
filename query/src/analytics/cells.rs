//! Reads the groups of a rollup view, here called cells, with their states as they are kept.
//!
//! All rollups have the aggregates of `records_by_day`, in its order, and keys that begin as its do.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, TimestampMillisecondArray};
use arrow::datatypes::{TimestampMillisecondType, UInt8Type, UInt64Type};
use itertools::Itertools;
use slotflow_operators::groups::{Accumulator, Bytes, Codec, Reducer, Sketch, State, unpack};

use super::{Filters, Measure, Span, plain_type};
use crate::scan::external;
use crate::views::{ViewAt, after, keys_of};
use crate::{QueryError, Snapshot};

const AT_ONCE: usize = 1024;
/// Positions among the aggregates. A sum of transactions is followed by a least, a most and a sketch.
const RECORDS: usize = 0;
const ACCOUNTS: usize = 1;
const SLOTS: usize = 2;
const SUMS: [usize; 3] = [4, 8, ACCOUNTS];
const ERROR: usize = 12;

/// A rollup at one slot.
pub(super) struct Cells(pub(super) ViewAt);

/// The programs that filters let through, with their protocols, and the keys of their cells.
#[derive(Default)]
pub(super) struct Programs {
    pub(super) names: Vec<[String; 2]>,
    keys: Vec<Range<Vec<u8>>>,
}

pub(super) struct Cell<'c> {
    /// Its protocol, its program, and its type if the rollup has those.
    pub(super) texts: [Option<&'c str>; 3],
    pub(super) time: Option<i64>,
    pub(super) firsts: u8,
    /// Its slots, its fees and its compute units.
    pub(super) spans: [Span; 3],
    pub(super) error: Option<&'c str>,
    state: &'c mut State,
}

impl Cell<'_> {
    pub(super) fn records(&self) -> u64 {
        if let Accumulator::Count(count) = self.state[RECORDS] { count } else { 0 }
    }

    pub(super) fn sum(&self, measure: Measure) -> u128 {
        if let Accumulator::Exact { sum, .. } = self.state[SUMS[measure as usize]] {
            sum.0
        } else {
            0
        }
    }

    pub(super) fn take_sketch(&mut self, measure: Measure) -> Option<Sketch> {
        match &mut self.state[SUMS[measure as usize] + 3] {
            Accumulator::Percentile(sketch) => Some(std::mem::take(sketch)),
            _ => None,
        }
    }
}

impl Cells {
    /// The view with this SQL, if there is one and it agrees with history.
    pub(super) fn of(snapshot: &Snapshot, sql: &str) -> Option<Self> {
        let same = snapshot.views.values().filter(|it| it.view.sql.trim() == sql && !it.is_doubted);
        same.filter_map(|it| snapshot.view(&it.view.name).ok()).next().map(Self)
    }

    fn reducer(&self) -> &Reducer {
        self.0.view.parts[0].reducer().expect("a rollup is one aggregate")
    }

    /// What the keys begin with that have these first values.
    fn prefix(&self, values: &[ArrayRef]) -> Result<Vec<u8>, QueryError> {
        let codec = Codec::new(self.reducer().key.columns()[..values.len()].to_vec())?;
        Ok([&[0], codec.encode(values)?.row(0)].concat())
    }

    fn first_key(&self, keys: Range<Vec<u8>>) -> Result<Option<Bytes>, QueryError> {
        Ok(self.0.groups.range(keys).next().transpose().map_err(external)?.map(|(key, _)| key))
    }

    /// It seeks from each program to the next.
    pub(super) fn programs(&self, filters: &Filters) -> Result<Programs, QueryError> {
        let mut ranges = Vec::from_iter(filters.protocols.is_empty().then(|| keys_of(0)));
        for protocol in &filters.protocols {
            let prefix = self.prefix(&[Arc::new(StringArray::from(vec![&**protocol]))])?;
            ranges.push(prefix.clone()..after(prefix));
        }
        let mut programs = Programs::default();
        for mut left in ranges {
            while let Some(key) = self.first_key(left.clone())? {
                let values = self.reducer().key.decode([&key[1..]])?;
                let names = [0, 1].map(|at| values[at].as_string::<i32>().value(0).to_owned());
                let prefix = self.prefix(&values[..2])?;
                left.start = after(prefix.clone());
                let mut keys = prefix..left.start.clone();
                if filters.days.is_some() {
                    let (times, [protocol, program]) =
                        (filters.bounds().times, [&values[0], &values[1]]);
                    let at = |second: i64| {
                        let time = TimestampMillisecondArray::from(vec![second * 1000]);
                        self.prefix(&[
                            protocol.clone(),
                            program.clone(),
                            Arc::new(time.with_timezone("UTC")),
                        ])
                    };
                    keys = at(*times.start())?..at(times.end() + 1)?;
                }
                if filters.programs.is_empty() || filters.programs.contains(&names[1]) {
                    programs.names.push(names);
                    programs.keys.push(keys);
                }
            }
        }
        Ok(programs)
    }

    /// Gives `take` each cell whose key the filters let through, until it returns `false`.
    /// Returns how many it read.
    pub(super) async fn scan(
        &self,
        (filters, programs): (&Filters, &Programs),
        with_error: bool,
        mut take: impl FnMut(Cell<'_>) -> bool,
    ) -> Result<u64, QueryError> {
        let mut cells = programs.keys.iter().flat_map(|keys| self.0.groups.range(keys.clone()));
        let mut read = 0;
        loop {
            let chunk: Vec<_> = cells.by_ref().take(AT_ONCE).try_collect().map_err(external)?;
            read += chunk.len() as u64;
            if !self.decode(&chunk, filters, with_error, &mut take)? || chunk.len() < AT_ONCE {
                return Ok(read);
            }
            tokio::task::yield_now().await;
        }
    }

    fn decode(
        &self,
        chunk: &[(Bytes, Bytes)],
        filters: &Filters,
        with_error: bool,
        take: &mut impl FnMut(Cell<'_>) -> bool,
    ) -> Result<bool, QueryError> {
        let reducer = self.reducer();
        let keys = reducer.key.decode(chunk.iter().map(|(key, _)| &key[1..]))?;
        let [protocols, programs, types] = [0, 1, 6].map(|at| keys[at].as_string_opt::<i32>());
        let [successes, top_levels] = [3, 4].map(|at| keys[at].as_boolean());
        let (times, firsts) = (
            keys[2].as_primitive::<TimestampMillisecondType>(),
            keys[5].as_primitive::<UInt8Type>(),
        );
        let passes = |&row: &usize| {
            let has_type =
                |types: &StringArray| filters.types.contains(&plain_type(types.value(row)));
            filters
                .success
                .is_none_or(|wanted| successes.is_valid(row) && successes.value(row) == wanted)
                && (!filters.top_level_only || top_levels.value(row))
                && (filters.types.is_empty() || types.is_some_and(has_type))
        };
        let rows = (0..chunk.len()).filter(passes).collect_vec();
        let mut states = rows.iter().map(|&row| unpack(&chunk[row].1)).collect_vec();
        let results =
            |at: usize| reducer.functions[at].finish(states.iter().map(|state| &state[at]));
        let leasts = [SLOTS, SUMS[0] + 1, SUMS[1] + 1];
        let ends: Vec<_> = leasts.iter().flat_map(|&at| [at, at + 1]).map(results).try_collect()?;
        let ends = ends.iter().map(|ends| ends.as_primitive::<UInt64Type>().values()).collect_vec();
        let errors = with_error.then(|| results(ERROR)).transpose()?;
        let errors = errors.as_ref().map(|errors| errors.as_string::<i32>());
        let mut each = rows.into_iter().zip(&mut states).enumerate();
        Ok(each.all(|(at, (row, state))| {
            take(Cell {
                texts: [protocols, programs, types].map(|texts| Some(texts?.value(row))),
                time: times.is_valid(row).then(|| times.value(row) / 1000),
                firsts: firsts.value(row),
                spans: [0, 2, 4].map(|least| (ends[least][at], ends[least + 1][at])),
                error: errors.filter(|errors| errors.is_valid(at)).map(|errors| errors.value(at)),
                state,
            })
        }))
    }
}
