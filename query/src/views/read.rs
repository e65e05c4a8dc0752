//! Reads a view at one slot, with no planning. Conditions on the start of a key become a seek.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, AsArray, Int64Array, PrimitiveArray, RecordBatch, Scalar,
    StringArray, UInt32Array,
};
use arrow::compute::kernels::cmp;
use arrow::compute::{
    CastOptions, SortOptions, and, cast_with_options, concat_batches, filter, filter_record_batch,
    take_record_batch,
};
use arrow::datatypes::Schema;
use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use itertools::Itertools;
use slotflow_chain::rows::conform;
use slotflow_operators::groups::{Bytes, Codec};

use super::branch::Original;
use super::groups::after;
use super::steps::carried;
use super::{Branch, Failures, Groups, Status, View, keys_of};
use crate::engine::{RESULT_BYTES, RESULT_ROWS};
use crate::scan::external;
use crate::{QueryError, Snapshot, types};

/// A scan takes few groups at first, since it may need no more, and then up to this many at a time.
const MOST_GROUPS: usize = 4096;

/// How a column must compare with a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Comparison {
    Eq,
    Gt,
    Gte,
    Lt,
    Lte,
}

/// A condition on the column at a position. The value is of the column's type.
#[derive(Debug, Clone)]
pub struct Condition {
    pub(super) column: usize,
    pub(super) comparison: Comparison,
    pub(super) value: ArrayRef,
}

/// Which rows of a view to read.
#[derive(Debug, Default)]
pub struct ViewRead {
    /// As [`Condition::parse`] takes them.
    pub filters: Vec<(String, String)>,
    /// Columns to sort by, and whether each is ascending.
    pub order: Vec<(String, bool)>,
    /// The most rows.
    pub limit: Option<usize>,
    /// Only the rows after this, which an earlier read in the same order gave.
    pub cursor: Option<Vec<u8>>,
}

fn position(schema: &Schema, name: &str) -> Result<usize> {
    let names = || schema.fields().iter().map(|field| field.name()).join(", ");
    schema
        .index_of(name)
        .map_err(|_| plan_datafusion_err!("there is no column {name:?}, only {}", names()))
}

impl Condition {
    /// From a column's name, with `.gt`, `.gte`, `.lt` or `.lte` after it unless it must be equal, and a value.
    pub fn parse(schema: &Schema, key: &str, text: &str) -> Result<Self> {
        use Comparison::{Eq, Gt, Gte, Lt, Lte};
        let mut suffixes = [(".gt", Gt), (".gte", Gte), (".lt", Lt), (".lte", Lte)].into_iter();
        let found =
            suffixes.find_map(|(suffix, comparison)| Some((key.strip_suffix(suffix)?, comparison)));
        let (name, comparison) = found.unwrap_or((key, Eq));
        let (column, exact) =
            (position(schema, name)?, CastOptions { safe: false, ..CastOptions::default() });
        let value = cast_with_options(
            &StringArray::from(vec![text]),
            schema.field(column).data_type(),
            &exact,
        );
        let value =
            value.map_err(|_| plan_datafusion_err!("{text:?} is not a value of `{name}`"))?;
        Ok(Self { column, comparison, value })
    }
}

/// The rows that meet all conditions, and their part of a column that goes with them.
pub(super) fn select<T: ArrowPrimitiveType>(
    conditions: &[Condition],
    rows: &RecordBatch,
    beside: &PrimitiveArray<T>,
) -> Result<(RecordBatch, PrimitiveArray<T>)> {
    let test = |Condition { column, comparison, value }: &Condition| {
        let compare = match comparison {
            Comparison::Eq => cmp::eq,
            Comparison::Gt => cmp::gt,
            Comparison::Gte => cmp::gt_eq,
            Comparison::Lt => cmp::lt,
            Comparison::Lte => cmp::lt_eq,
        };
        compare(rows.column(*column), &Scalar::new(value))
    };
    match conditions.iter().map(test).reduce(|a, b| and(&a?, &b?)).transpose()? {
        Some(passes) => Ok((
            filter_record_batch(rows, &passes)?,
            filter(beside, &passes)?.as_primitive().clone(),
        )),
        None => Ok((rows.clone(), beside.clone())),
    }
}

/// A view at one slot.
#[derive(Clone)]
pub(crate) struct ViewAt {
    pub(crate) view: Arc<View>,
    groups: Groups,
}

/// Some rows, the keys of the groups that were read, and for each row the position of its own.
type Chunk = (RecordBatch, Vec<Bytes>, Int64Array);

impl Snapshot {
    pub(crate) fn view(&self, name: &str) -> Result<ViewAt, QueryError> {
        let published = self.views.get(name).ok_or_else(|| QueryError::NoSuchView(name.into()))?;
        let finalized = match (&published.status, &published.groups) {
            (Status::Live, Some(groups)) => groups,
            (Status::Stopped(why), _) => return Err(QueryError::ViewFailed(why.clone())),
            _ => return Err(QueryError::Filling),
        };
        if let Some(why) = published.totals(self.recent_count()).error() {
            return Err(QueryError::ViewFailed(why));
        }
        let recent =
            published.recent.iter().take(self.recent_count()).map(|(layer, _)| layer.clone());
        Ok(ViewAt { view: published.view.clone(), groups: finalized.with(recent) })
    }
}

impl ViewAt {
    /// The keys of an output's part that can meet the conditions.
    fn keys(&self, output: &Branch, conditions: &[Condition]) -> Result<Range<Vec<u8>>> {
        let part = output.part().expect("an output reads a part");
        let (mut keys, mut prefix) = (keys_of(part), vec![part as u8]);
        let columns =
            self.view.parts[part].reducer().map_or(&[][..], |reducer| reducer.key.columns());
        for (at, column) in columns.iter().enumerate() {
            let mut equal = None;
            for condition in
                conditions.iter().filter(|it| output.copies[it.column] == Some(Original::Key(at)))
            {
                let value = Codec::new(vec![column.clone()])?
                    .encode(std::slice::from_ref(&condition.value))?;
                let key = [&prefix, value.row(0)].concat();
                if !matches!(condition.comparison, Comparison::Lt | Comparison::Lte) {
                    keys.start = keys.start.max(key.clone());
                }
                if !matches!(condition.comparison, Comparison::Gt | Comparison::Gte) {
                    keys.end = keys.end.min(after(key.clone()));
                }
                equal = equal.or((condition.comparison == Comparison::Eq).then_some(key));
            }
            let Some(longer) = equal else { break };
            prefix = longer;
        }
        Ok(keys)
    }

    /// The rows of one output that meet the conditions, in the order of their keys, from a key on.
    pub(super) fn scan(
        &self,
        output: usize,
        conditions: Vec<Condition>,
        from: &[u8],
    ) -> Result<impl Iterator<Item = Result<Chunk>> + Send + use<>> {
        let keys = self.keys(&self.view.outputs[output], &conditions)?;
        let mut groups = self.groups.range(keys.start.max(from.into())..keys.end);
        let (view, mut size) = (self.view.clone(), MOST_GROUPS / 32);
        let mut next = move || {
            size = MOST_GROUPS.min(size * 2);
            let (keys, states): (Vec<_>, Vec<_>) =
                groups.by_ref().take(size).process_results(|all| all.unzip()).map_err(external)?;
            if keys.is_empty() {
                return Ok(None);
            }
            let numbered = keys
                .iter()
                .zip(&states)
                .zip(0..)
                .map(|((key, state), at)| (&key[1..], &**state, at));
            // A view with a row that fails is not read at all.
            let rows = view.rows_of_groups(
                &view.outputs[output],
                &numbered.collect_vec(),
                &mut Failures::default(),
            )?;
            let (rows, positions) = select(
                &conditions,
                &conform(&rows, &view.schema)?,
                &carried(&rows).to_vec().into(),
            )?;
            Ok::<_, DataFusionError>(Some((rows, keys, positions)))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }

    /// A page of rows, and the cursor of the next if there is one.
    pub(crate) async fn read(
        &self,
        read: &ViewRead,
    ) -> Result<(RecordBatch, Option<Vec<u8>>), QueryError> {
        let schema = &self.view.schema;
        let conditions = read.filters.iter().map(|(key, text)| Condition::parse(schema, key, text));
        let conditions: Vec<_> = conditions.try_collect()?;
        let asked = |(name, ascends): &(String, bool)| {
            Ok::<_, DataFusionError>((
                position(schema, name)?,
                SortOptions { descending: !ascends, nulls_first: false },
            ))
        };
        let order = if read.order.is_empty() {
            self.view.order.clone()
        } else {
            read.order.iter().map(asked).try_collect()?
        };
        let columns =
            order.iter().map(|&(at, options)| (schema.field(at).data_type().clone(), options));
        let codec = Codec::new(columns.collect()).map_err(DataFusionError::from)?;

        let limit = read.limit.unwrap_or(usize::MAX).min(RESULT_ROWS);
        let (cursor, mut page) = (read.cursor.as_deref().unwrap_or_default(), Page::default());
        for output in 0..self.view.outputs.len() {
            let from = match cursor {
                [own, key @ .., _, _, _, _] if order.is_empty() && usize::from(*own) == output => {
                    key
                }
                _ => &[],
            };
            for chunk in self.scan(output, conditions.clone(), from)? {
                let (rows, keys, positions) = chunk?;
                let sorted_by = codec
                    .encode(&order.iter().map(|(at, _)| rows.column(*at).clone()).collect_vec());
                let sorted_by = sorted_by.map_err(DataFusionError::from)?;
                let runs = positions.values().iter().dedup_with_count();
                let each = runs.flat_map(|(copies, &at)| {
                    (0..copies as u32).map(move |copy| (at as usize, copy))
                });
                let places = each.enumerate().map(|(row, (at, copy))| {
                    [sorted_by.row(row), &[output as u8], &keys[at], &copy.to_be_bytes()].concat()
                });
                page.add(rows, places, cursor, limit + 1)?;
                if page.places.len() > limit
                    && (order.is_empty() || read.limit.is_none_or(|asked| asked > limit))
                {
                    break;
                }
                tokio::task::coop::consume_budget().await;
            }
        }
        page.trim(limit + 1)?;
        let has_more = page.places.len() > limit;
        page.trim(limit)?;
        let rows = page.batches.pop().unwrap_or_else(|| RecordBatch::new_empty(schema.clone()));
        if (has_more && read.limit != Some(limit)) || types::size_of(&rows) > RESULT_BYTES {
            return Err(QueryError::TooLarge);
        }
        Ok((rows, page.places.pop().filter(|_| has_more).map(|(place, _)| place)))
    }
}

/// The first rows so far.
#[derive(Default)]
struct Page {
    batches: Vec<RecordBatch>,
    /// Bytes that sort as a row does, and its position among all rows of the batches.
    places: Vec<(Vec<u8>, u32)>,
    rows: u32,
}

impl Page {
    fn add(
        &mut self,
        rows: RecordBatch,
        places: impl Iterator<Item = Vec<u8>>,
        cursor: &[u8],
        most: usize,
    ) -> Result<()> {
        self.places.extend(places.zip(self.rows..).filter(|(place, _)| **place > *cursor));
        self.rows += rows.num_rows() as u32;
        self.batches.push(rows);
        if self.rows as usize > 2 * most + MOST_GROUPS {
            self.trim(most)?;
        }
        match self.batches.iter().map(types::size_of).sum::<usize>() {
            size if size > 4 * RESULT_BYTES => {
                plan_err!("the rows are too large: give a lower limit")
            }
            _ => Ok(()),
        }
    }

    /// Leaves one batch, in order.
    fn trim(&mut self, most: usize) -> Result<()> {
        let Some(first) = self.batches.first() else { return Ok(()) };
        if self.places.len() > most {
            self.places.select_nth_unstable(most);
            self.places.truncate(most);
        }
        self.places.sort_unstable();
        let rows =
            self.places.iter_mut().zip(0..).map(|((_, row), new)| std::mem::replace(row, new));
        let taken = UInt32Array::from_iter_values(rows.collect_vec());
        self.batches =
            vec![take_record_batch(&concat_batches(&first.schema(), &self.batches)?, &taken)?];
        self.rows = taken.len() as u32;
        Ok(())
    }
}
