//! The stateless stretches of a view: from a block's tables or a part's groups, to rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::kernels::{cmp, zip::zip};
use arrow::compute::{concat_batches, is_null, or_kleene, take_arrays};
use datafusion::common::{Result, internal_err, plan_err};
use foldhash::HashMap;
use itertools::Itertools;
use slotflow_chain::tables::Table;
use slotflow_operators::groups::{Bytes, Codec, Form, Reducer, pack};
use slotflow_sinks::views::LONGEST_KEY;

use super::steps::{Failures, Step, batch, carried};
use super::{Cutoff, Part, View};

/// A join on `slot` alone can pair every row of a block with every other.
const MOST_PAIRS: usize = 4_000_000;

/// Some whole blocks, as the columns that a view [reads](View::reads).
pub type Tables = BTreeMap<Table, RecordBatch>;
/// A key and a state, and how many copies of them come or go.
pub type Update = ((Bytes, Bytes), i64);

/// Rows from one origin. A list of branches is their union.
#[derive(Debug, Clone)]
pub struct Branch {
    /// Where they come from.
    pub origin: Origin,
    pub(super) steps: Vec<Step>,
    /// For each column, what it is a plain copy of.
    pub(super) copies: Vec<Option<Original>>,
    /// Its rows are in a sliding window, and carry their time as a last column.
    pub(super) cutoff: Option<Cutoff>,
}

/// See [`Branch`].
#[derive(Debug, Clone)]
pub enum Origin {
    /// These columns of a table.
    Table(Table, Vec<usize>),
    /// A join within each block.
    Pairs(Arc<Pairing>),
    /// The groups of the part at this position.
    Part(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Original {
    Slot,
    Signature,
    /// This column of its part's key.
    Key(usize),
}

/// Each side gives the key and then `widths` columns.
#[derive(Debug)]
pub struct Pairing {
    pub(super) sides: [Vec<Branch>; 2],
    pub(super) key: Codec,
    pub(super) widths: [usize; 2],
    pub(super) keeps_left: bool,
}

impl Branch {
    /// The position of the part that it reads, if it reads one.
    pub fn part(&self) -> Option<usize> {
        if let Origin::Part(part) = self.origin { Some(part) } else { None }
    }

    fn finish(
        &self,
        rows: RecordBatch,
        failed: &mut dyn FnMut(&RecordBatch, String),
    ) -> Result<RecordBatch> {
        self.steps.iter().try_fold(rows, |rows, step| step.apply(&rows, failed))
    }
}

impl View {
    /// The rows that the inputs of a leaf give for some blocks.
    pub fn rows_of_blocks(
        &self,
        branches: &[Branch],
        tables: &Tables,
        failures: &mut Failures,
    ) -> Result<RecordBatch> {
        let rows = |branch: &Branch| {
            let rows = match &branch.origin {
                Origin::Table(table, columns) => {
                    let place = |column| self.reads[table].partition_point(|read| read < column);
                    tables[table].project(&columns.iter().map(place).collect_vec())?
                }
                Origin::Pairs(pairing) => {
                    let mut side =
                        |at: usize| self.rows_of_blocks(&pairing.sides[at], tables, failures);
                    pairing.join(&side(0)?, &side(1)?)?
                }
                Origin::Part(_) => return internal_err!("a leaf reads only tables"),
            };
            branch.finish(rows, &mut |_, cause| failures.add(1, &cause))
        };
        match &branches.iter().map(rows).collect::<Result<Vec<_>>>()?[..] {
            [only] => Ok(only.clone()),
            all => Ok(concat_batches(&all[0].schema(), all)?),
        }
    }

    /// The rows that a branch gives for groups that come or go. A last column says how many copies of
    /// each do.
    pub(super) fn changed_rows(
        &self,
        branch: &Branch,
        groups: &[(&[u8], &[u8], i64)],
        failures: &mut Failures,
    ) -> Result<RecordBatch> {
        let each =
            groups.iter().map(|&(key, state, n)| (key, state, n * self.copies(branch, state)));
        self.rows_of_groups(branch, &each.collect_vec(), failures)
    }

    /// How many times each row is there, of a group of the branch's part.
    pub(super) fn copies(&self, branch: &Branch, state: &[u8]) -> i64 {
        let reducer = branch.part().and_then(|part| self.parts[part].reducer());
        reducer.map_or(1, |reducer| reducer.copies(state))
    }

    /// The rows that a branch gives for some of its part's groups, each of which has a number. Every
    /// row has its group's as a last column, and one that fails counts for that many.
    pub(super) fn rows_of_groups(
        &self,
        branch: &Branch,
        groups: &[(&[u8], &[u8], i64)],
        failures: &mut Failures,
    ) -> Result<RecordBatch> {
        let (mut columns, positions) = match branch.part().map(|part| &self.parts[part]) {
            Some(Part::Join { rows: [left, right], .. }) => {
                let mut columns = left.decode(groups.iter().map(|group| group.0))?;
                columns.extend(right.decode(groups.iter().map(|group| group.1))?);
                (columns, UInt32Array::from_iter_values(0..groups.len() as u32))
            }
            Some(
                Part::Leaf { reducer, .. }
                | Part::Window { reducer, .. }
                | Part::Merge { reducer, .. },
            ) => reducer.rows(groups.iter().map(|group| (group.0, group.1)))?,
            None => return internal_err!("only a leaf reads tables"),
        };
        let numbers = positions.values().iter().map(|&position| groups[position as usize].2);
        columns.push(Arc::new(Int64Array::from_iter_values(numbers)));
        let mut failed = |row: &RecordBatch, cause: String| failures.add(carried(row)[0], &cause);
        branch.finish(batch(columns, positions.len())?, &mut failed)
    }

    /// By how much these groups, which come or go, change the number of an output's rows.
    pub fn count(
        &self,
        output: &Branch,
        groups: &[(&[u8], &[u8], i64)],
        failures: &mut Failures,
    ) -> Result<i64> {
        let reducer = output.part().and_then(|part| self.parts[part].reducer());
        if reducer.is_some_and(|it| it.form == Form::Single)
            && output.steps.iter().all(Step::only_picks)
        {
            return Ok(groups.iter().map(|group| group.2).sum());
        }
        Ok(carried(&self.changed_rows(output, groups, failures)?).iter().sum())
    }

    /// Turns updates of a branch's part into those of the part that it feeds, on this `side` of a join.
    pub fn link(
        &self,
        branch: &Branch,
        (part, side): (usize, usize),
        updates: &[Update],
        failures: &mut Failures,
    ) -> Result<Vec<Update>> {
        let groups = updates.iter().map(|((key, state), copies)| (&**key, &**state, *copies));
        let rows = self.changed_rows(branch, &groups.collect_vec(), failures)?;
        let pairs: Vec<(Bytes, Bytes)> = match &self.parts[part] {
            Part::Join { key, rows: codecs, .. } => {
                let keys = key.encode(rows.columns())?;
                let own = codecs[side].encode(&rows.columns()[key.width()..])?;
                (0..rows.num_rows())
                    .map(|row| (keys.row(row).into(), own.row(row).into()))
                    .collect()
            }
            Part::Leaf { reducer, .. }
            | Part::Window { reducer, .. }
            | Part::Merge { reducer, .. } => reducer
                .reduce_each(&rows)?
                .into_iter()
                .map(|(key, state)| (key, pack(&state)))
                .collect(),
        };
        let mut updates = pairs.into_iter().zip(carried(&rows).iter().copied()).collect_vec();
        for (_, copies) in updates.extract_if(.., |((key, _), _)| key.len() > LONGEST_KEY) {
            failures.add(copies, Failures::TOO_LONG);
        }
        Ok(updates)
    }
}

impl Part {
    /// What makes its groups, unless it is a join.
    pub fn reducer(&self) -> Option<&Reducer> {
        match self {
            Self::Leaf { reducer, .. }
            | Self::Window { reducer, .. }
            | Self::Merge { reducer, .. } => Some(reducer),
            Self::Join { .. } => None,
        }
    }

    /// For a join that keeps its left rows, the right row of those that have no match.
    pub fn no_match(&self) -> Result<Option<Bytes>> {
        let Self::Join { rows: [_, right], keeps_left: true, .. } = self else { return Ok(None) };
        let nulls = right.columns().iter().map(|(kind, _)| new_null_array(kind, 1)).collect_vec();
        Ok(Some(right.encode(&nulls)?.row(0).into()))
    }
}

impl Pairing {
    fn join(&self, left: &RecordBatch, right: &RecordBatch) -> Result<RecordBatch> {
        let keys = [self.key.encode(left.columns())?, self.key.encode(right.columns())?];
        let mut matches = HashMap::<&[u8], Vec<Option<u32>>>::default();
        for row in 0..right.num_rows() {
            matches.entry(keys[1].row(row)).or_default().push(Some(row as u32));
        }
        let no_match: &[Option<u32>] = if self.keeps_left { &[None] } else { &[] };
        let pairs = (0..left.num_rows()).flat_map(|row| {
            let found = matches.get(keys[0].row(row)).map_or(no_match, Vec::as_slice);
            found.iter().map(move |other| (Some(row as u32), *other))
        });
        let (lefts, rights): (Vec<_>, Vec<_>) = pairs.take(MOST_PAIRS + 1).unzip();
        if lefts.len() > MOST_PAIRS {
            return plan_err!(
                "its join makes over {MOST_PAIRS} pairs at once: join on `tx_index` too"
            );
        }
        let (count, mut columns, mut times) = (lefts.len(), Vec::<ArrayRef>::new(), Vec::new());
        for ((rows, taken), width) in [(left, lefts), (right, rights)].into_iter().zip(self.widths)
        {
            let mut own =
                take_arrays(&rows.columns()[self.key.width()..], &UInt32Array::from(taken), None)?;
            times.extend(own.drain(width..));
            columns.extend(own);
        }
        // A pair is in a window for as long as both of its rows are.
        if let [left, right] = &times[..] {
            times = vec![zip(&or_kleene(&cmp::lt(left, right)?, &is_null(left)?)?, left, right)?];
        }
        batch([columns, times].concat(), count)
    }
}
