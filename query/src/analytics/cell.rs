//! A cell: the groups of a rollup that differ only in `is_top_level` and `firsts`, as one.
//!
//! All rollups have the aggregates of `records_by_day`, in its order, and keys that begin as its do.

use arrow::array::{Array, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimestampMillisecondType, UInt8Type, UInt64Type};
use arrow::error::ArrowError;
use foldhash::HashMap;
use itertools::Itertools;
use slotflow_operators::groups::{Accumulator, Bytes, Reducer, Sketch, unpack};

use super::{Filters, Span, plain_type};

/// Positions among the aggregates. A sum of transactions is followed by a least, a most and a sketch.
const RECORDS: usize = 0;
const SLOTS: usize = 2;
const SUMS: [usize; 3] = [4, 8, 1];
const ERROR: usize = 12;

/// Which records count, and which of them stand for their transactions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Lens {
    pub(super) top_level_only: bool,
    pub(super) first_bit: u8,
}

#[derive(Default)]
pub(super) struct Cell {
    /// If the rollup has types.
    pub(super) kind: Option<Box<str>>,
    pub(super) time: Option<i64>,
    success: Option<bool>,
    pub(super) records: u64,
    pub(super) transactions: u64,
    /// Its slots, its fees and its compute units.
    pub(super) spans: [Span; 3],
    /// These two are by the measure.
    pub(super) sums: [u128; 3],
    pub(super) sketches: [Sketch; 2],
    pub(super) error: Option<Box<str>>,
}

impl Cell {
    pub(super) fn all_of(
        reducer: &Reducer,
        groups: &[(Bytes, Bytes)],
        lens: Lens,
    ) -> Result<Vec<Self>, ArrowError> {
        let keys = reducer.key.decode(groups.iter().map(|(key, _)| &key[1..]))?;
        let states = groups.iter().map(|(_, state)| unpack(state)).collect_vec();
        let results =
            |at: usize| reducer.functions[at].finish(states.iter().map(|state| &state[at]));
        let leasts = [SLOTS, SUMS[0] + 1, SUMS[1] + 1];
        let ends: Vec<_> = leasts.iter().flat_map(|&at| [at, at + 1]).map(results).try_collect()?;
        let ends = ends.iter().map(|ends| ends.as_primitive::<UInt64Type>().values()).collect_vec();
        let (errors, lasts) = (results(ERROR)?, cast(&keys[6], &DataType::Utf8)?);
        let [types, errors] = [&keys[6], &errors].map(|texts| texts.as_string_opt::<i32>());
        let [successes, top_levels] = [3, 4].map(|at| keys[at].as_boolean());
        let times = keys[2].as_primitive::<TimestampMillisecondType>();
        let firsts = keys[5].as_primitive::<UInt8Type>();

        let (mut cells, mut positions) = (Vec::new(), HashMap::default());
        let counts = |(row, _): &(usize, _)| !lens.top_level_only || top_levels.value(*row);
        for (row, state) in states.iter().enumerate().filter(counts) {
            let time = times.is_valid(row).then(|| times.value(row) / 1000);
            let success = successes.is_valid(row).then(|| successes.value(row));
            let spans = [0, 2, 4].map(|least| (ends[least][row], ends[least + 1][row]));
            let key = (time, success, lasts.as_string::<i32>().value(row));
            let position = *positions.entry(key).or_insert_with(|| {
                let kind = text(types, row).map(Into::into);
                cells.push(Self { kind, time, success, spans, ..Self::default() });
                cells.len() - 1
            });
            cells[position].add(state, spans, firsts.value(row) & lens.first_bit > 0);
            keep_first(&mut cells[position].error, text(errors, row));
        }
        cells.iter_mut().flat_map(|cell| &mut cell.sketches).for_each(Sketch::pack);
        Ok(cells)
    }

    /// `is_first` says that each of the group's records stands for a transaction.
    fn add(&mut self, state: &[Accumulator], spans: [Span; 3], is_first: bool) {
        if let Accumulator::Count(count) = state[RECORDS] {
            self.records += count;
            self.transactions += u64::from(is_first) * count;
        }
        for (own, more) in self.spans.iter_mut().zip(spans) {
            *own = (own.0.min(more.0), own.1.max(more.1));
        }
        for (measure, at) in SUMS.into_iter().enumerate() {
            let sketch = self.sketches.get_mut(measure);
            if let Accumulator::Exact { sum, .. } = state[at]
                && (is_first || sketch.is_none())
            {
                self.sums[measure] += sum.0;
                if let (Some(own), Accumulator::Percentile(more)) = (sketch, &state[at + 3]) {
                    own.merge(more, 1);
                }
            }
        }
    }

    pub(super) fn meets(&self, filters: &Filters) -> bool {
        let has_type = |kind: &str| filters.types.contains(&plain_type(kind));
        (filters.success.is_none() || filters.success == self.success)
            && (filters.types.is_empty() || self.kind.as_deref().is_some_and(has_type))
    }

    pub(super) fn bytes(&self) -> usize {
        let texts = [&self.kind, &self.error].into_iter().flatten().map(|text| text.len());
        size_of::<Self>() + texts.chain(self.sketches.iter().map(Sketch::bytes)).sum::<usize>()
    }
}

fn text(texts: Option<&StringArray>, row: usize) -> Option<&str> {
    Some(texts.filter(|texts| texts.is_valid(row))?.value(row))
}

/// Leaves in `own` the one that sorts first.
pub(super) fn keep_first(own: &mut Option<Box<str>>, other: Option<&str>) {
    if other.is_some_and(|other| own.as_deref().is_none_or(|own| other < own)) {
        *own = other.map(Into::into);
    }
}
