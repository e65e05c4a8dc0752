//! Finds the cells of a rollup view.
//!
//! Decoding a cell costs far more than adding it up does, so the periods that have ended stay decoded.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray, TimestampMillisecondArray};
use arrow::datatypes::TimestampMillisecondType;
use itertools::Itertools;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use slotflow_operators::groups::{Bytes, Codec, Reducer};
use slotflow_sinks::views::ShelfError;

use super::Filters;
use super::cell::{Cell, Lens};
use super::question::DAY;
use crate::scan::external;
use crate::views::{ViewAt, after, keys_of};
use crate::{QueryError, Snapshot};

const AT_ONCE: usize = 1024;
const DECODED_BYTES: u64 = 128 << 20;

/// One run of a view, and how many blocks have come out of order in it.
type Edition = (u64, u64);

/// A rollup at one slot.
pub(super) struct Cells<'c> {
    pub(super) at: ViewAt,
    days: &'c Days,
    edition: Edition,
    /// Only such a block can change a period before this Unix second.
    open_from: i64,
}

pub(super) struct Days(Cache<DayKey, Arc<Day>, Size>);

/// The start of a program's keys, and the seconds of a day, or those of it that are in ended periods.
type DayKey = (Edition, Lens, Bytes, Range<i64>);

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

impl Default for Days {
    fn default() -> Self {
        Self(Cache::with_weighter(10_000, DECODED_BYTES, Size))
    }
}

impl<K> Weighter<K, Arc<Day>> for Size {
    fn weight(&self, _: &K, day: &Arc<Day>) -> u64 {
        (size_of::<Cell>() + day.cells.iter().map(Cell::bytes).sum::<usize>()) as u64
    }
}

impl<'c> Cells<'c> {
    /// The view with this SQL, and periods of so many seconds, if there is one and it agrees with history.
    pub(super) fn of(
        snapshot: &Snapshot,
        (sql, period): (&str, i64),
        days: &'c Days,
    ) -> Option<Self> {
        let mut same =
            snapshot.views.values().filter(|it| it.view.sql.trim() == sql && !it.is_doubted);
        let (view, at) = same.find_map(|it| Some((it, snapshot.view(&it.view.name).ok()?)))?;
        let revisions = view.finalized.revisions;
        let is_in_order = view.totals(snapshot.recent_count()).revisions == revisions;
        let open_from =
            view.finalized.time.filter(|_| is_in_order).map_or(0, |it| it / 1000 / period * period);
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

    /// Gives `take` each cell whose key the filters let through, with the position of its program,
    /// until it returns `false`. Returns how many it read.
    pub(super) async fn scan(
        &self,
        filters: &Filters,
        programs: &[Program],
        first_bit: Option<u8>,
        mut take: impl FnMut(usize, &Cell) -> bool,
    ) -> Result<u64, QueryError> {
        let (first, last) = filters.bounds().times.into_inner();
        let lens =
            Lens { top_level_only: filters.top_level_only, first_bit: first_bit.unwrap_or(0) };
        let (end, mut read) = (last.min(i64::MAX / 2000) + 1, 0);
        for (position, program) in programs.iter().enumerate() {
            let mut give = async |cells: &[Cell]| {
                read += cells.len() as u64;
                tokio::task::consume_budget().await;
                cells.iter().filter(|cell| cell.meets(filters)).all(|cell| take(position, cell))
            };
            let (mut from, mut goes_on) = (first.max(0), true);
            while goes_on && from < end.min(self.open_from) {
                let (day, was_decoded) = self.day(program, from, lens)?;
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
                goes_on = give(&self.decode(others.by_ref().take(AT_ONCE), lens)?).await;
            }
            if !goes_on {
                break;
            }
        }
        Ok(read)
    }

    /// Also whether it had to be decoded.
    fn day(
        &self,
        program: &Program,
        start: i64,
        lens: Lens,
    ) -> Result<(Arc<Day>, bool), QueryError> {
        let end = self.open_from.min((start / DAY + 1) * DAY);
        let key = (self.edition, lens, program.prefix.clone(), start..end);
        if let Some(day) = self.days.0.get(&key) {
            return Ok((day, false));
        }
        let [from, to, open] = [start, end, self.open_from].map(|it| self.key_at(program, it));
        let (from, to) = (from?, to?);
        let cells = self.decode(self.at.groups.range(from..to.clone()), lens)?;
        let time = |key: Vec<ArrayRef>| key[2].as_primitive::<TimestampMillisecondType>().value(0);
        let next = self.first(to..open?)?.map_or(self.open_from, |key| time(key) / 1000);
        let day = Arc::new(Day { cells, next: end.max(next / DAY * DAY) });
        self.days.0.insert(key, day.clone());
        Ok((day, true))
    }

    fn decode(
        &self,
        groups: impl Iterator<Item = Result<(Bytes, Bytes), ShelfError>>,
        lens: Lens,
    ) -> Result<Vec<Cell>, QueryError> {
        let groups: Vec<_> = groups.try_collect().map_err(external)?;
        Ok(Cell::all_of(self.reducer(), &groups, lens)?)
    }
}
