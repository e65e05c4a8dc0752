//! Reads a view at one slot, with no planning. Conditions on the start of a key become a seek.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use datafusion::common::{DataFusionError, Result};
use itertools::Itertools;
use slotflow_chain::rows::conform;
use slotflow_operators::groups::{Bytes, Codec};

use super::branch::Original;
use super::conditions::select;
use super::groups::after;
use super::steps::{Step, carried};
use super::{Branch, Comparison, Condition, Failures, Groups, Status, View, keys_of};
use crate::scan::external;
use crate::{QueryError, Snapshot};

/// A scan takes few groups at first, since it may need no more, and then up to this many at a time.
pub(super) const MOST_GROUPS: usize = 4096;
const FEW_BYTES: usize = 4096;

/// A view at one slot.
#[derive(Clone)]
pub(crate) struct ViewAt {
    pub(crate) view: Arc<View>,
    pub(crate) groups: Groups,
}

/// Some rows, without their copies.
pub(super) struct Chunk {
    pub(super) rows: RecordBatch,
    /// For each, the key of its group.
    pub(super) keys: Vec<Bytes>,
    /// For each, the numbers of its copies among the rows of its group.
    pub(super) copies: Vec<Range<u64>>,
}

impl Chunk {
    /// With the copies, of which there can be any number.
    fn batches(self) -> Box<dyn Iterator<Item = Result<RecordBatch>> + Send> {
        let Self { rows, copies, .. } = self;
        if copies.iter().all(|it| it.end - it.start == 1) {
            return Box::new([Ok(rows)].into_iter());
        }
        let each = copies.into_iter().zip(0..).flat_map(|(copies, row)| copies.map(move |_| row));
        Box::new(each.batching(move |each| {
            let taken = UInt32Array::from_iter_values(each.take(MOST_GROUPS).collect_vec());
            (!taken.is_empty()).then(|| Ok(take_record_batch(&rows, &taken)?))
        }))
    }
}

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

    /// Whether few groups can meet the conditions, and their rows are quick to make.
    pub(super) fn has_few_groups(&self, conditions: &[Condition]) -> bool {
        let [output] = &self.view.outputs[..] else { return false };
        let Ok(keys) = self.keys(output, conditions) else { return false };
        let mut bytes = 0;
        output.steps.iter().all(Step::is_quick)
            && self.groups.range(keys).all(|group| {
                group.is_ok_and(|(key, state)| {
                    bytes += key.len() + state.len();
                    bytes <= FEW_BYTES && self.view.copies(output, &state) == 1
                })
            })
    }

    /// All rows of one output that meet the conditions.
    pub(crate) fn batches(
        &self,
        output: usize,
        conditions: Vec<Condition>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        Ok(self
            .scan(output, conditions, &[])?
            .map_ok(Chunk::batches)
            .flatten_ok()
            .map(Result::flatten))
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
                &Int64Array::from(carried(&rows).to_vec()),
            )?;
            let mut chunk = Chunk { rows, keys: Vec::new(), copies: Vec::new() };
            for (rows, &at) in positions.values().iter().dedup_with_count() {
                let copies = view.copies(&view.outputs[output], &states[at as usize]) as u64;
                chunk.keys.extend(std::iter::repeat_n(keys[at as usize].clone(), rows));
                chunk.copies.extend((0..rows as u64).map(|row| row..row + copies));
            }
            Ok::<_, DataFusionError>(Some(chunk))
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}
