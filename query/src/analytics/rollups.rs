//! Answers from rollups, and says what they know of a question that they cannot answer.
//!
//! A range is no key of a rollup. But a cell has its least and greatest slot, fee and compute units,
//! so it can be wholly inside a range or wholly outside. One that is neither spoils the answer.

use std::collections::BTreeSet;

use foldhash::HashMap;
use slotflow_chain::Slot;
use slotflow_operators::groups::{Histogram, Sketch};

use super::cell::{Cell, keep_first};
use super::cells::{Cells, Days, Program};
use super::question::{DAY, HOUR, PERCENTS};
use super::{Dimension, Filters, Group, Grouping, Key, MOST_GROUPS, Measure, Metric, Span, sql};
use crate::{QueryError, Snapshot};

const BY_DAY: &str = include_str!("../../../configs/views/records_by_day.sql").trim_ascii();
const BY_HOUR: &str = include_str!("../../../configs/views/records_by_hour.sql").trim_ascii();
const OF_TRANSACTIONS: [Measure; 2] = [Measure::Fee, Measure::ComputeUnits];
/// A group adds up its sketches when it has this many.
const MOST_SKETCHES: usize = 256;

pub(super) struct Rolled {
    pub(super) view: String,
    pub(super) groups: Vec<Group>,
    pub(super) cells: u64,
    /// The lowest slot of their records.
    pub(super) first: Option<Slot>,
}

/// What the records that may meet some filters are.
pub(super) struct Survey {
    pub(super) programs: Vec<[String; 2]>,
    /// These two are left out of a quick survey.
    pub(super) types: Option<BTreeSet<String>>,
    pub(super) records: u64,
}

/// A group that is being added up.
#[derive(Default)]
struct Sum {
    group: Group,
    sketches: [Vec<Sketch>; 2],
}

/// The SQL of a rollup that has only the records which meet the filters that are no keys.
pub(super) fn tailored(filters: &Filters, grouping: &Grouping) -> Option<String> {
    let period = if grouping.needs_hours() { "'hour'" } else { "'day'" };
    let rows = format!("FROM {}", sql::narrowed(filters, ""));
    (filters.signatures.is_empty() && filters.slots.is_none())
        .then(|| BY_DAY.replace("'day'", period).replace(&format!("FROM {}", sql::RECORDS), &rows))
}

pub(super) async fn answer(
    (snapshot, days): (&Snapshot, &Days),
    filters: &Filters,
    grouping: &Grouping,
) -> Result<Option<Rolled>, QueryError> {
    let Filters { signatures, accounts, error_pattern, log_pattern, .. } = filters;
    let is_plain = signatures.is_empty()
        && accounts.is_none()
        && error_pattern.as_ref().or(log_pattern.as_ref()).is_none();
    let needs_types = grouping.has(Dimension::InstructionType) || !filters.types.is_empty();
    let tailored = tailored(filters, grouping).filter(|sql| sql != BY_DAY);
    let by_day = (is_plain && !grouping.needs_hours()).then_some((BY_DAY, DAY));
    let by_hour = (is_plain && !needs_types).then_some((BY_HOUR, HOUR));
    let tailored =
        tailored.as_deref().map(|sql| (sql, if grouping.needs_hours() { HOUR } else { DAY }));
    for rollup in [by_day, by_hour, tailored].into_iter().flatten() {
        if let Some(cells) = Cells::of(snapshot, rollup, days)
            && let Some(rolled) = add_up(&cells, filters, grouping).await?
        {
            return Ok(Some(rolled));
        }
    }
    Ok(None)
}

fn names(programs: &[Program]) -> Vec<[String; 2]> {
    programs.iter().map(|program| program.names.clone()).collect()
}

/// Whether all of a cell's records are within the filters' ranges, unless only some may be.
fn is_within(cell: &Cell, filters: &Filters) -> Option<bool> {
    let both = [filters.slots, filters.fees, filters.compute_units].into_iter().zip(cell.spans);
    let mut both = both.filter_map(|(wanted, own): (_, Span)| Some((wanted?, own)));
    if both.clone().any(|(wanted, own)| wanted.0.max(own.0) > wanted.1.min(own.1)) {
        return Some(false);
    }
    both.all(|(wanted, own)| wanted.0 <= own.0 && own.1 <= wanted.1).then_some(true)
}

async fn add_up(
    cells: &Cells<'_>,
    filters: &Filters,
    grouping: &Grouping,
) -> Result<Option<Rolled>, QueryError> {
    let programs = cells.programs(filters)?;
    let first_bit = grouping.first_bit(filters, Some(&names(&programs)));
    if first_bit.is_none() && grouping.counts_transactions() {
        return Ok(None);
    }
    let wants = |percent, measure| grouping.metrics.contains(&Metric::Percentile(percent, measure));
    let has_percentiles =
        OF_TRANSACTIONS.map(|measure| PERCENTS.iter().any(|&it| wants(it, measure)));
    let is_of_one_type = filters.types.len() == 1 && !grouping.has(Dimension::InstructionType);
    let (mut sums, mut histogram) = (Vec::<Sum>::new(), Histogram::default());
    let mut positions = HashMap::<Vec<Key>, usize>::default();
    let (mut is_right, mut spelling, mut first) = (true, None::<String>, None::<Slot>);
    // Cells that follow each other are mostly of one group.
    let mut latest = None;
    let take = |program: usize, cell: &Cell| {
        // Two types that differ only in case would each count a transaction.
        if let Some(kind) = cell.kind.as_deref().filter(|_| is_of_one_type) {
            is_right &= spelling.get_or_insert_with(|| kind.into()) == kind;
        }
        let is_within = is_within(cell, filters);
        is_right &= is_within.is_some();
        if is_within != Some(true) {
            return is_right;
        }
        let (run, names) = ((program, cell.time), &programs[program].names);
        latest.take_if(|(own, _)| *own != run || grouping.has(Dimension::InstructionType));
        let (_, position) = *latest.get_or_insert_with(|| {
            let texts = [Some(&*names[0]), Some(&*names[1]), cell.kind.as_deref()];
            let keys = grouping.by.iter().map(|by| by.key(texts, cell.time)).collect();
            (run, *positions.entry(keys).or_insert(sums.len()))
        });
        sums.resize_with(positions.len(), Sum::default);
        let Sum { group, sketches } = &mut sums[position];
        group.add(cell);
        keep_first(&mut group.error, cell.error.as_deref().filter(|_| grouping.with_error));
        first = first.into_iter().chain([cell.spans[0].0]).min();
        for (at, own) in sketches.iter_mut().enumerate().filter(|it| has_percentiles[it.0]) {
            own.push(cell.sketches[at].clone());
            if own.len() == MOST_SKETCHES {
                *own = vec![histogram.sum(own.iter())];
            }
        }
        is_right && sums.len() <= MOST_GROUPS
    };
    let read = cells.scan(filters, &programs, first_bit, take).await?;
    if grouping.by.is_empty() && sums.is_empty() {
        (positions, sums) = ([Default::default()].into_iter().collect(), vec![Sum::default()]);
    }
    let finish = |(keys, position): (Vec<Key>, usize)| {
        let Sum { mut group, sketches } = std::mem::take(&mut sums[position]);
        for ((spread, own), measure) in group.spreads.iter_mut().zip(sketches).zip(OF_TRANSACTIONS)
        {
            let (all, ends) = (histogram.sum(own.iter()), spread.least.zip(spread.most));
            spread.percentiles = PERCENTS.map(|percent| {
                let (least, most) = ends.filter(|_| wants(percent, measure))?;
                Some(all.percentile(f64::from(percent) / 100.0)?.clamp(least as f64, most as f64))
            });
        }
        Group { keys, ..group }
    };
    let view = cells.at.view.name.clone();
    Ok(is_right.then(|| Rolled {
        view,
        groups: positions.into_iter().map(finish).collect(),
        cells: read,
        first,
    }))
}

impl Group {
    fn add(&mut self, cell: &Cell) {
        self.records += cell.records;
        self.transactions += cell.transactions;
        self.spreads.iter_mut().zip(cell.sums).for_each(|(spread, sum)| spread.sum += sum);
        for (spread, &(least, most)) in self.spreads.iter_mut().zip(&cell.spans[1..]) {
            spread.least = Some(spread.least.map_or(least, |own| own.min(least)));
            spread.most = spread.most.max(Some(most));
        }
    }
}

/// A quick one costs the same however long history is.
pub(super) async fn survey(
    (snapshot, days): (&Snapshot, &Days),
    filters: &Filters,
    is_quick: bool,
) -> Result<Option<Survey>, QueryError> {
    let Some(cells) = Cells::of(snapshot, (BY_DAY, DAY), days) else { return Ok(None) };
    let filters = &filters.stored_in(snapshot);
    let programs = cells.programs(filters)?;
    let (mut types, mut records) = (BTreeSet::new(), 0.0);
    let take = |_, cell: &Cell| {
        if is_within(cell, filters) != Some(false) {
            let (own, wanted) = (cell.spans[0], filters.slots.unwrap_or(cell.spans[0]));
            let share = (wanted.1.min(own.1) - wanted.0.max(own.0)) as f64 + 1.0;
            records += cell.records as f64 * share / ((own.1 - own.0) as f64 + 1.0);
            types.extend(cell.kind.as_deref().filter(|&it| !types.contains(it)).map(str::to_owned));
        }
        true
    };
    if !is_quick {
        cells.scan(filters, &programs, None, take).await?;
    }
    let (types, records) = ((!is_quick).then_some(types), records.ceil() as u64);
    Ok(Some(Survey { programs: names(&programs), types, records }))
}
