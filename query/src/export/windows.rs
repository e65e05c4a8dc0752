//! Reads a scan in the chain's order: a window of slots at a time, each sorted in memory.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, col};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use slotflow_chain::rows::{Cells, conform};
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, SlotSet};

use super::{BATCH_ROWS, Progress};
use crate::pull::confined;
use crate::scan::Reading;
use crate::{Engine, QueryError, types};

/// The column that is added for the time of a row's block.
pub(super) const TIME: &str = "__block_time";
/// A window is sized to hold this much. One with thrice as much is given up for a narrower one.
const BYTES: usize = 32 << 20;
const FIRST_WIDTH: u64 = 32;
const MOST_GROWTH: f64 = 8.0;

pub(super) struct Windows {
    pub(super) engine: Arc<Engine>,
    /// As [`with_key`] gives it.
    pub(super) plan: LogicalPlan,
    pub(super) reading: Arc<Reading>,
    pub(super) table: Table,
    pub(super) schema: SchemaRef,
}

/// The columns that are added for the key of a row.
pub(super) fn key(table: Table) -> impl Iterator<Item = String> {
    table.key().iter().map(|name| format!("__{name}"))
}

/// The plan of a scan, with each row's key and time after its own columns.
pub(super) fn with_key(plan: LogicalPlan, table: Table) -> Result<LogicalPlan> {
    let added = || key(table).chain([TIME.into()]);
    let below = |plan: Arc<LogicalPlan>| {
        with_key(Arc::unwrap_or_clone(plan), table).map(LogicalPlanBuilder::from)
    };
    match plan {
        LogicalPlan::TableScan(_) => {
            let own = plan.schema().columns().into_iter().map(Expr::Column);
            let all = own.chain(added().map(|name| col(&name[2..]).alias(name))).collect_vec();
            LogicalPlanBuilder::from(plan).project(all)
        }
        LogicalPlan::Projection(node) => {
            below(node.input)?.project(node.expr.into_iter().chain(added().map(col)))
        }
        LogicalPlan::Filter(node) => below(node.input)?.filter(node.predicate),
        LogicalPlan::SubqueryAlias(node) => below(node.input)?.alias(node.alias),
        _ => internal_err!("the query is more than a scan"),
    }?
    .build()
}

impl Windows {
    pub(super) fn read(
        self,
        left: SlotSet,
        progress: Arc<Progress>,
    ) -> BoxStream<'static, Result<RecordBatch, QueryError>> {
        let count =
            |slots: &SlotSet| slots.intervals().map(|it| it.1 - it.0 + 1).sum::<u64>() as f64;
        let all = count(&left);
        let next = move |(own, mut left, mut width): (Self, SlotSet, u64)| {
            let progress = progress.clone();
            async move {
                let Some((first, last)) = left.intervals().next() else { return Ok(None) };
                let (window, rows) = loop {
                    let window = (first, last.min(first.saturating_add(width - 1)));
                    match own.rows_of(window).await? {
                        Some(rows) => break (window, rows),
                        None => width = ((window.1 - first) / 4).max(1),
                    }
                };
                let room = BYTES as f64 / rows.iter().map(types::size_of).sum::<usize>() as f64;
                width = (((window.1 - first + 1) as f64 * room.min(MOST_GROWTH)) as u64).max(1);
                left.remove(first..=window.1);
                progress.state.lock().read = 1.0 - count(&left) / all;
                let sorted = own.sorted(rows, &progress)?;
                Ok::<_, QueryError>(Some((stream::iter(sorted), (own, left, width))))
            }
        };
        stream::try_unfold((self, left, FIRST_WIDTH), next).try_flatten().boxed()
    }

    /// `None` if they are too many, and fewer slots can be asked for.
    async fn rows_of(&self, window: (Slot, Slot)) -> Result<Option<Vec<RecordBatch>>> {
        let (snapshot, budget) = (self.reading.snapshot.clone(), self.reading.budget);
        let reading = Arc::new(Reading { snapshot, budget, bounds: Default::default() });
        let plan = confined(self.plan.clone(), &vec![window].into())?;
        let mut stream = self.engine.planner.execute(plan, &reading).await?;
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(rows) = stream.try_next().await? {
            let rows = conform(&rows, &self.schema)?;
            bytes += types::size_of(&rows);
            if bytes > 3 * BYTES && window.0 < window.1 {
                return Ok(None);
            }
            batches.push(rows);
        }
        Ok(Some(batches))
    }

    fn sorted(
        &self,
        batches: Vec<RecordBatch>,
        progress: &Progress,
    ) -> Result<impl Iterator<Item = Result<RecordBatch, QueryError>> + use<>> {
        let key: Vec<_> = key(self.table).map(|name| self.schema.index_of(&name)).try_collect()?;
        let kinds = key.iter().map(|&at| SortField::new(self.schema.field(at).data_type().clone()));
        let converter = RowConverter::new(kinds.collect())?;
        let (mut keys, mut places) = (converter.empty_rows(0, 0), Vec::new());
        for (at, rows) in batches.iter().enumerate() {
            let columns: Vec<ArrayRef> = key.iter().map(|&at| rows.column(at).clone()).collect();
            converter.append(&mut keys, &columns)?;
            places.extend((0..rows.num_rows() as u32).map(|row| (at as u32, row)));
        }
        // They come as a few runs that are each in order, which a stable sort only merges.
        let mut order = (0..places.len() as u32).collect_vec();
        order.sort_by_key(|&row| keys.row(row as usize));
        let place =
            move |row: &u32| (places[*row as usize].0 as usize, places[*row as usize].1 as usize);
        for (at, row) in order.first().into_iter().chain(order.last()).map(&place) {
            Cells(batches[at].column(key[0])).u64(row).inspect(|&slot| progress.saw(slot));
        }
        Ok((0..order.len()).step_by(BATCH_ROWS).map(move |start| {
            let places = order[start..].iter().take(BATCH_ROWS).map(&place).collect_vec();
            Ok(interleave_record_batch(&batches.iter().collect_vec(), &places)?)
        }))
    }
}
