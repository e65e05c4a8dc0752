//! Reads the groups of a rollup view, here called cells, with their states as they are kept.
//!
//! All rollups have the aggregates of `records_by_day`, in its order, and keys that begin as its do.
//! Decoding a cell costs ten times what adding it up does, so days that have ended stay decoded.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, TimestampMillisecondArray};
use arrow::datatypes::{TimestampMillisecondType, UInt8Type, UInt64Type};
use itertools::Itertools;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use slotflow_operators::groups::{Accumulator, Bytes, Codec, Reducer, Sketch, State, unpack};

use super::question::DAY;
use super::{Filters, Span, plain_type};
use crate::scan::external;
use crate::views::{ViewAt, after, keys_of};
use crate::{QueryError, Snapshot};

const AT_ONCE: usize = 1024;
const DECODED_BYTES: u64 = 128 << 20;
/// Positions among the aggregates. A sum of transactions is followed by a least, a most and a sketch.
const RECORDS: usize = 0;
const SLOTS: usize = 2;
const SUMS: [usize; 3] = [4, 8, 1];
const ERROR: usize = 12;

/// One run of a view, and how many blocks have come out of order in it.
type Edition = (u64, u64);

/// A rollup at one slot.
pub(super) struct Cells<'c> {
    pub(super) at: ViewAt,
    days: &'c Days,
    edition: Edition,
    /// Only such a block can change a day before this Unix second.
    open_from: i64,
}

/// The cells of one program on one day, by the edition, the start of their keys, and the day's.
pub(super) struct Days(Cache<(Edition, Bytes, i64), Arc<Day>, Size>);

struct Day {
    cells: Vec<Cell>,
    /// The program has no cell after these that is before this Unix second.
    next: i64,
}

#[derive(Clone)]
struct Size;

pub(super) struct Program {
    /// Its protocol and its address.
    pub(super) names: [String; 2],
    /// What the keys of its cells begin with.
    prefix: Bytes,
}

pub(super) struct Cell {
    /// If the rollup has types.
    pub(super) kind: Option<Box<str>>,
    pub(super) time: Option<i64>,
    success: Option<bool>,
    is_top_level: bool,
    pub(super) firsts: u8,
    pub(super) records: u64,
    /// Its slots, its fees and its compute units.
    pub(super) spans: [Span; 3],
    /// These two are by the measure.
    pub(super) sums: [u128; 3],
    pub(super) sketches: [Sketch; 2],
    pub(super) error: Option<Box<str>>,
}

impl Default for Days {
    fn default() -> Self {
        Self(Cache::with_weighter(10_000, DECODED_BYTES, Size))
    }
}

impl<K> Weighter<K, Arc<Day>> for Size {
    fn weight(&self, _: &K, day: &Arc<Day>) -> u64 {
        let size = |cell: &Cell| {
            let texts = [&cell.kind, &cell.error].into_iter().flatten().map(|text| text.len());
            size_of::<Cell>() + texts.chain(cell.sketches.iter().map(Sketch::bytes)).sum::<usize>()
        };
        (size_of::<Cell>() + day.cells.iter().map(size).sum::<usize>()) as u64
    }
}

impl Cell {
    fn meets(&self, filters: &Filters) -> bool {
        let has_type = |kind: &str| filters.types.contains(&plain_type(kind));
        (filters.success.is_none() || filters.success == self.success)
            && (!filters.top_level_only || self.is_top_level)
            && (filters.types.is_empty() || self.kind.as_deref().is_some_and(has_type))
    }
}

impl<'c> Cells<'c> {
    /// The view with this SQL, if there is one and it agrees with history.
    pub(super) fn of(snapshot: &Snapshot, sql: &str, days: &'c Days) -> Option<Self> {
        let mut same =
            snapshot.views.values().filter(|it| it.view.sql.trim() == sql && !it.is_doubted);
        let (view, at) = same.find_map(|it| Some((it, snapshot.view(&it.view.name).ok()?)))?;
        let revisions = view.finalized.revisions;
        let is_in_order = view.totals(snapshot.recent_count()).revisions == revisions;
        let open_from =
            view.finalized.time.filter(|_| is_in_order).map_or(0, |it| it / 1000 / DAY * DAY);
        Some(Self { at, days, edition: (view.feed.id, revisions), open_from })
    }

    fn reducer(&self) -> &Reducer {
        self.at.view.parts[0].reducer().expect("a rollup is one aggregate")
    }

    /// The bytes of the values of some of the key's columns.
    fn encode(&self, columns: Range<usize>, values: &[ArrayRef]) -> Result<Vec<u8>, QueryError> {
        let codec = Codec::new(self.reducer().key.columns()[columns].to_vec())?;
        Ok(codec.encode(values)?.row(0).into())
    }

    /// Where a program's cells from this Unix second on begin.
    fn key_at(&self, program: &Program, second: i64) -> Result<Vec<u8>, QueryError> {
        let time = TimestampMillisecondArray::from(vec![second * 1000]).with_timezone("UTC");
        Ok([&program.prefix[..], &self.encode(2..3, &[Arc::new(time)])?].concat())
    }

    /// The values of the first key in a range.
    fn first(&self, keys: Range<Vec<u8>>) -> Result<Option<Vec<ArrayRef>>, QueryError> {
        let found = self.at.groups.range(keys).next().transpose().map_err(external)?;
        Ok(found.map(|(key, _)| self.reducer().key.decode([&key[1..]])).transpose()?)
    }

    /// Those that the filters let through. It seeks from each to the next.
    pub(super) fn programs(&self, filters: &Filters) -> Result<Vec<Program>, QueryError> {
        let prefix = |values: &[ArrayRef]| {
            self.encode(0..values.len(), values).map(|bytes| [vec![0], bytes].concat())
        };
        let mut ranges = Vec::from_iter(filters.protocols.is_empty().then(|| keys_of(0)));
        for protocol in &filters.protocols {
            let start = prefix(&[Arc::new(StringArray::from(vec![&**protocol]))])?;
            ranges.push(start.clone()..after(start));
        }
        let mut programs = Vec::new();
        for mut left in ranges {
            while let Some(values) = self.first(left.clone())? {
                let names = [0, 1].map(|at| values[at].as_string::<i32>().value(0).to_owned());
                let program = Program { names, prefix: prefix(&values[..2])?.into() };
                left.start = after(program.prefix.to_vec());
                if filters.programs.is_empty() || filters.programs.contains(&program.names[1]) {
                    programs.push(program);
                }
            }
        }
        Ok(programs)
    }

    /// Gives `take` each cell whose key the filters let through, until it returns `false`.
    /// Returns how many it read.
    pub(super) async fn scan(
        &self,
        filters: &Filters,
        programs: &[Program],
        mut take: impl FnMut(&Program, &Cell) -> bool,
    ) -> Result<u64, QueryError> {
        let (first, last) = filters.bounds().times.into_inner();
        let (end, mut read) = (last.min(i64::MAX / 2000) + 1, 0);
        for program in programs {
            let mut give = async |cells: &[Cell]| {
                read += cells.len() as u64;
                tokio::task::consume_budget().await;
                cells.iter().filter(|cell| cell.meets(filters)).all(|cell| take(program, cell))
            };
            let (mut from, mut goes_on) = (first.max(0), true);
            while goes_on && from < end.min(self.open_from) {
                let (day, was_decoded) = self.day(program, from)?;
                (from, goes_on) = (day.next, give(&day.cells).await);
                if was_decoded {
                    tokio::task::yield_now().await;
                }
            }
            let (mut others, start) = (Vec::new(), program.prefix.to_vec());
            if filters.days.is_none() {
                others.push(start..self.key_at(program, 0)?);
            }
            if from < end {
                others.push(self.key_at(program, from)?..self.key_at(program, end)?);
            }
            let mut others =
                others.into_iter().flat_map(|keys| self.at.groups.range(keys)).peekable();
            while goes_on && others.peek().is_some() {
                goes_on = give(&self.decode(others.by_ref().take(AT_ONCE))?).await;
            }
            if !goes_on {
                break;
            }
        }
        Ok(read)
    }

    /// Also whether it had to be decoded.
    fn day(&self, program: &Program, start: i64) -> Result<(Arc<Day>, bool), QueryError> {
        let key = (self.edition, program.prefix.clone(), start);
        if let Some(day) = self.days.0.get(&key) {
            return Ok((day, false));
        }
        let [from, to, open] =
            [start, start + DAY, self.open_from].map(|it| self.key_at(program, it));
        let (from, to) = (from?, to?);
        let cells = self.decode(self.at.groups.range(from..to.clone()))?;
        let time = |key: Vec<ArrayRef>| key[2].as_primitive::<TimestampMillisecondType>().value(0);
        let next =
            self.first(to..open?)?.map_or(self.open_from, |key| time(key) / 1000 / DAY * DAY);
        let day = Arc::new(Day { cells, next });
        self.days.0.insert(key, day.clone());
        Ok((day, true))
    }

    fn decode<E: std::error::Error + Send + Sync + 'static>(
        &self,
        groups: impl Iterator<Item = Result<(Bytes, Bytes), E>>,
    ) -> Result<Vec<Cell>, QueryError> {
        let (reducer, groups) =
            (self.reducer(), groups.collect::<Result<Vec<_>, _>>().map_err(external)?);
        let keys = reducer.key.decode(groups.iter().map(|(key, _)| &key[1..]))?;
        let states = groups.iter().map(|(_, state)| unpack(state)).collect_vec();
        let results =
            |at: usize| reducer.functions[at].finish(states.iter().map(|state| &state[at]));
        let leasts = [SLOTS, SUMS[0] + 1, SUMS[1] + 1];
        let ends: Vec<_> = leasts.iter().flat_map(|&at| [at, at + 1]).map(results).try_collect()?;
        let ends = ends.iter().map(|ends| ends.as_primitive::<UInt64Type>().values()).collect_vec();
        let errors = results(ERROR)?;
        let [types, errors] = [&keys[6], &errors].map(|texts| texts.as_string_opt::<i32>());
        let [successes, top_levels] = [3, 4].map(|at| keys[at].as_boolean());
        let times = keys[2].as_primitive::<TimestampMillisecondType>();
        let firsts = keys[5].as_primitive::<UInt8Type>();
        let cell = |(row, mut state): (usize, State)| {
            let text = |texts: Option<&StringArray>| {
                Some(texts.filter(|it| it.is_valid(row))?.value(row).into())
            };
            Cell {
                kind: text(types),
                time: times.is_valid(row).then(|| times.value(row) / 1000),
                success: successes.is_valid(row).then(|| successes.value(row)),
                is_top_level: top_levels.value(row),
                firsts: firsts.value(row),
                records: if let Accumulator::Count(count) = state[RECORDS] { count } else { 0 },
                spans: [0, 2, 4].map(|least| (ends[least][row], ends[least + 1][row])),
                sums: SUMS.map(|at| {
                    if let Accumulator::Exact { sum, .. } = state[at] { sum.0 } else { 0 }
                }),
                sketches: [0, 1].map(|measure| match &mut state[SUMS[measure] + 3] {
                    Accumulator::Percentile(sketch) => std::mem::take(sketch),
                    _ => Sketch::default(),
                }),
                error: text(errors),
            }
        };
        Ok(states.into_iter().enumerate().map(cell).collect())
    }
}
