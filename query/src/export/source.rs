//! An export's rows, in an order that is the same each time, and in flat memory.
//!
//! A query that only picks rows of one table is read in [windows](super::windows) of slots, in the
//! chain's order. Any other is sorted as a whole, on disk if need be.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::common::DataFusionError;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, SortExpr};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;
use slotflow_chain::{Commitment, Slot, SlotSet};

use super::windows::{self, Windows};
use super::{ExportError, Progress, Request, refuse};
use crate::engine::{for_clients, views_read};
use crate::pull::{confined, held, only_scan};
use crate::scan::{Bounds, Reading};
use crate::{Engine, QueryError};

/// For a query that is sorted as a whole.
pub(super) const MEMORY: usize = 512 << 20;
const MOST_RANGES: usize = 10_000;

pub(super) struct Source {
    engine: Arc<Engine>,
    plan: LogicalPlan,
    schema: SchemaRef,
    /// The table, and what the query's filters imply, while it can be read in windows.
    scan: Option<(Table, Bounds)>,
    /// The column that the rows must be in the order of.
    time: Option<usize>,
    asked: Option<SlotSet>,
    has_views: bool,
}

/// A source that is being read.
pub(super) struct Opened {
    /// The query's columns, and after them any that it does not know of.
    pub(super) schema: SchemaRef,
    pub(super) rows: BoxStream<'static, Result<RecordBatch, QueryError>>,
    pub(super) slot: Option<Slot>,
    pub(super) gaps: Vec<(Slot, Slot)>,
    /// Those that it reads. A view has no past to go back to.
    pub(super) slots: Option<SlotSet>,
    pub(super) is_in_windows: bool,
}

impl Source {
    pub(super) async fn new(engine: Arc<Engine>, request: &Request) -> Result<Self, ExportError> {
        let ([plan, optimized], schema, _) = engine.prepared(&request.sql, Some(&[])).await?;
        let has_views = !views_read(&plan)?.is_empty();
        match &request.slots {
            _ if matches!(plan, LogicalPlan::Explain(_)) => return refuse("EXPLAIN has no export"),
            _ if schema.fields().is_empty() => return refuse("the query has no columns"),
            Some(_) if has_views => return refuse("slots: a view can be read only as it is now"),
            Some(all) if all.len() > MOST_RANGES || all.iter().any(|it| it.1 < it.0) => {
                return refuse(format!("slots: expected up to {MOST_RANGES} of [first, last]"));
            }
            _ => {}
        }
        let scan = only_scan(&plan).map(|(scan, table)| {
            (table, Bounds::of(table, &only_scan(&optimized).map_or(scan, |it| it.0).filters))
        });
        let asked = request.slots.clone().map(SlotSet::from);
        Ok(Self { engine, plan, schema, scan, time: None, asked, has_views })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.schema.fields().iter().map(|field| field.name())
    }

    /// A column that the request names in `part`.
    pub(super) fn field(&self, part: &str, name: &str) -> Result<&Field, ExportError> {
        self.schema.field_with_name(name).or_else(|_| {
            refuse(format!(
                "{part}: there is no column {name:?}: there are {}",
                self.names().join(", ")
            ))
        })
    }

    /// The columns that the rows of one transaction share, if they are known.
    pub(super) fn transaction_key(&self) -> Vec<String> {
        self.scan.iter().flat_map(|(table, _)| windows::key(*table).take(2)).collect()
    }

    /// Makes the rows come in the order of a column, by default their blocks' time, and names it.
    pub(super) fn order_by_time(&mut self, name: Option<&str>) -> Result<String, ExportError> {
        if name.is_none() && self.scan.is_some() {
            return Ok(windows::TIME.into());
        }
        let part = "splits: a split by time needs a `column` of times or integers";
        let field = self.field(part, name.unwrap_or("block_time"))?.clone();
        let kind = field.data_type();
        if !(kind.is_integer() || matches!(kind, DataType::Timestamp(..) | DataType::Date32)) {
            return refuse(format!("{part}, and {:?} is {kind}: try `by: hash`", field.name()));
        }
        (self.scan, self.time) = (None, Some(self.schema.index_of(field.name())?));
        Ok(field.name().clone())
    }

    /// Begins to read what is finalized now.
    pub(super) async fn open(
        self,
        scratch: (&Path, u64),
        progress: Arc<Progress>,
    ) -> Result<Opened, ExportError> {
        let reading =
            self.engine.reading(&self.plan, Commitment::Finalized, Duration::ZERO).await?;
        let (extent, held) = (&reading.snapshot.extent, held(&reading.snapshot));
        for (first, last) in self.asked.iter().flat_map(SlotSet::intervals) {
            if extent.last() < Some(last) {
                return Err(QueryError::Behind(last).into());
            } else if let Some((first, last)) = held.missing(first..=last).first() {
                return refuse(format!("slots: history lacks those from {first} to {last}"));
            }
        }
        let (slots, is_in_windows) = (self.asked.clone().unwrap_or(held), self.scan.is_some());
        let (schema, rows) = match &self.scan {
            Some((table, bounds)) => {
                let plan = windows::with_key(self.plan, *table)?;
                let types = self.engine.planner.context.state().optimize(&plan)?;
                let schema = Arc::new(for_clients(plan.schema(), types.schema().as_arrow()));
                reading.bounds.lock().push(bounds.clone());
                let (engine, reading, left) =
                    (self.engine, reading.clone(), within(&slots, bounds));
                let windows =
                    Windows { engine, plan, reading, table: *table, schema: schema.clone() };
                (schema, windows.read(left, progress))
            }
            None => (self.schema.clone(), self.sorted(&reading, scratch).await?),
        };
        let (slot, gaps) = match &self.asked {
            Some(asked) => (asked.last(), asked.holes()),
            None => (extent.last(), reading.snapshot.gaps_within(&reading.bounds.lock())),
        };
        let read =
            reading.bounds.lock().iter().flat_map(|it| Vec::from(within(&slots, it))).collect_vec();
        let slots = (!self.has_views).then(|| self.asked.unwrap_or(read.into()));
        Ok(Opened { schema, rows, slot, gaps, slots, is_in_windows })
    }

    async fn sorted(
        &self,
        reading: &Arc<Reading>,
        scratch: (&Path, u64),
    ) -> Result<BoxStream<'static, Result<RecordBatch, QueryError>>, DataFusionError> {
        let mut plan = self.plan.clone();
        // A gap can have some rows, if the store once kept less, and a repeat would not read them.
        let mut whole = SlotSet::from(vec![(0, Slot::MAX)]);
        for (first, last) in reading.snapshot.extent.gaps() {
            // Without slot 0 it would be a lower bound, and so hide the gap.
            whole.remove(first.max(1)..=last);
        }
        if !self.has_views {
            plan = confined(plan, self.asked.as_ref().unwrap_or(&whole))?;
        }
        let plan = fully_ordered(plan, self.time)?;
        let rows = self.engine.planner.execute_spilling(plan, reading, MEMORY, scratch).await?;
        let schema = self.schema.clone();
        Ok(rows
            .map(move |rows| Ok::<_, DataFusionError>(conform(&rows?, &schema)?))
            .err_into()
            .boxed())
    }
}

fn each_column(plan: &LogicalPlan) -> Vec<SortExpr> {
    plan.schema().columns().into_iter().map(|it| Expr::Column(it).sort(true, false)).collect()
}

/// The same rows in an order that has no ties: by a column, or else as they are, and then by all.
fn fully_ordered(plan: LogicalPlan, first: Option<usize>) -> Result<LogicalPlan, DataFusionError> {
    let break_ties = |mut node: LogicalPlan| {
        let (mut is_sort, mut next) = (false, TreeNodeRecursion::Stop);
        match &mut node {
            LogicalPlan::Projection(_) | LogicalPlan::Limit(_) => {
                next = TreeNodeRecursion::Continue
            }
            LogicalPlan::Sort(sort) => {
                sort.expr.extend(each_column(&sort.input));
                is_sort = true;
            }
            _ => {}
        }
        Ok(Transformed::new(node, is_sort, next))
    };
    let found = plan.transform_down(break_ties)?;
    if found.transformed && first.is_none() {
        return Ok(found.data);
    }
    let mut order = each_column(&found.data);
    order[..=first.unwrap_or(0)].rotate_right(1);
    LogicalPlanBuilder::from(found.data).sort(order)?.build()
}

fn within(slots: &SlotSet, bounds: &Bounds) -> SlotSet {
    let cut = |(first, last): (Slot, Slot)| {
        Some((first.max(*bounds.slots.start()), last.min(*bounds.slots.end())))
            .filter(|(first, last)| first <= last)
    };
    slots.intervals().filter_map(cut).collect_vec().into()
}
