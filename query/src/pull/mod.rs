//! Results of any size, as a stream that is worked out no faster than it is read.
//!
//! A query that only picks rows of one table can be read in parts. A part names its slots and the
//! chain that they are on, so the server keeps nothing for it, and any replica can give it.

mod parameters;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan, lit};
use datafusion::prelude::Expr;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use slotflow_chain::rows::{Row, conform};
use slotflow_chain::tables::Table;
use slotflow_chain::{Commitment, Slot};
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use self::parameters::Parameter;
use crate::dialect::{check_length, plan_statement};
use crate::engine::{TIME_LIMIT, for_clients};
use crate::planner::{CATALOG, TABLES, VIEWS};
use crate::scan::{Bounds, TableAt};
use crate::{Answer, Engine, QueryError, Running, Snapshot, derived};

const MOST_PARTS: u64 = 8;
const SLOTS_IN_A_PART: u64 = 1000;
const BATCHES_AHEAD: usize = 4;
/// A reader who takes nothing for this long no longer holds the query's memory and files.
const PATIENCE: Duration = Duration::from_secs(300);

/// The catalog of SQL, and its schemas of tables and of views.
pub const NAMES: (&str, [&str; 2]) = (CATALOG, [TABLES, VIEWS]);

/// A query, or a part of one.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Pull {
    pub sql: String,
    #[serde(default)]
    pub parameters: Vec<Parameter>,
    #[serde(default)]
    pub commitment: Commitment,
    pub part: Option<Part>,
}

/// Some slots, and what history must still be for their rows to go with those of the other parts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    slots: RangeInclusive<Slot>,
    missing: Vec<(Slot, Slot)>,
    head: (Slot, Option<String>),
}

/// The rows of a pull. Dropping it stops the query.
pub type Batches = BoxStream<'static, Result<RecordBatch, QueryError>>;

/// The scan of a plan that only picks rows of one table.
fn only_scan(plan: &LogicalPlan) -> Option<(&TableScan, Table)> {
    let mut has_subquery = false;
    _ = plan.apply_subqueries(|_| {
        has_subquery = true;
        Ok(TreeNodeRecursion::Stop)
    });
    match plan {
        _ if has_subquery => None,
        LogicalPlan::TableScan(scan) => Some((scan, TableAt::of(scan)?.table)),
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            only_scan(plan.inputs()[0])
        }
        _ => None,
    }
}

fn confined(plan: LogicalPlan, slots: &RangeInclusive<Slot>) -> Result<LogicalPlan> {
    let confine = |node: LogicalPlan| {
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        let slot = Expr::Column(Column::new(Some(scan.table_name.clone()), "slot"));
        let within = slot.clone().gt_eq(lit(*slots.start())).and(slot.lt_eq(lit(*slots.end())));
        LogicalPlanBuilder::from(node).filter(within)?.build().map(Transformed::yes)
    };
    Ok(plan.transform_up(confine)?.data)
}

fn heading(snapshot: &Snapshot, schema: SchemaRef, bounds: &[Bounds]) -> Answer {
    let (slot, first, gaps) =
        (snapshot.extent.last(), snapshot.extent.first(), snapshot.gaps_within(bounds));
    Answer { slot, first, gaps, schema, batches: Vec::new(), cursor: None }
}

impl Engine {
    /// The schema and the name of all that SQL can read.
    pub fn tables(&self) -> Vec<(&'static str, String)> {
        let keep = &self.catalog().keep;
        let stored = Table::ALL.into_iter().filter(|&table| keep.has(table)).map(Table::name);
        let tables =
            stored.chain(derived::all(keep).map(|it| it.0)).map(|name| (TABLES, name.into()));
        tables.chain(self.catalog().views().keys().map(|name| (VIEWS, name.clone()))).collect()
    }

    /// A query's plan, the same optimized, its columns, and the number of its parameters.
    async fn prepared(
        &self,
        sql: &str,
        values: Option<&[Parameter]>,
    ) -> Result<([LogicalPlan; 2], SchemaRef, usize)> {
        check_length(sql)?;
        let state = self.planner.context.state();
        let mut statement = state.sql_to_statement(sql, &Default::default())?;
        let count = parameters::bind(&mut statement, values)?;
        let plan = plan_statement(&state, statement).await?;
        let optimized = state.optimize(&plan)?;
        let schema = for_clients(plan.schema(), optimized.schema().as_arrow());
        Ok(([plan, optimized], schema.into(), count))
    }

    /// The columns of a query while its parameters are null, and their number.
    pub fn prepare(self: &Arc<Self>, sql: String) -> Running<(SchemaRef, usize)> {
        let engine = self.clone();
        self.limited(async move {
            let (_, schema, count) = engine.prepared(&sql, None).await?;
            Ok((schema, count))
        })
    }

    async fn head(
        &self,
        snapshot: &Arc<Snapshot>,
        slot: Slot,
    ) -> Result<(Slot, Option<String>), QueryError> {
        let rows = self
            .run_internal(
                format!("SELECT blockhash FROM blocks WHERE slot = {slot}"),
                snapshot.clone(),
            )
            .await?;
        Ok((
            slot,
            rows.iter().flat_map(Row::all).find_map(|row| row.text("blockhash")).map(Into::into),
        ))
    }

    /// What a query would give but for its rows, and its parts. Without any, it is read whole.
    pub fn split(self: &Arc<Self>, pull: Pull) -> Running<(Answer, Vec<Part>)> {
        let engine = self.clone();
        self.limited(async move {
            let ([plan, optimized], schema, _) =
                engine.prepared(&pull.sql, Some(&pull.parameters)).await?;
            let snapshot = Arc::new(engine.catalog().snapshot(pull.commitment));
            let scan = only_scan(&plan).and(only_scan(&optimized));
            let bounds = scan.map_or(Bounds::of(Table::Blocks, &[]), |(scan, table)| {
                Bounds::of(table, &scan.filters)
            });
            let answer = heading(&snapshot, schema, std::slice::from_ref(&bounds));
            let (Some(_), Some(first), Some(head)) = (scan, answer.first, answer.slot) else {
                return Ok((answer, Vec::new()));
            };
            let (first, last) = (first.max(*bounds.slots.start()), head.min(*bounds.slots.end()));
            let size = (last.saturating_sub(first) / MOST_PARTS + 1).max(SLOTS_IN_A_PART);
            let head = engine.head(&snapshot, head).await?;
            let part = |start: Slot| {
                let slots = start..=last.min(start.saturating_add(size - 1));
                Part { missing: missing(&snapshot, &slots), slots, head: head.clone() }
            };
            Ok((answer, (first..=last).step_by(size as usize).map(part).collect()))
        })
    }

    /// What a query gives but for its rows, and those. Each batch has the time that a query has.
    pub fn pull(self: &Arc<Self>, pull: Pull) -> Running<(Answer, Batches)> {
        let engine = self.clone();
        self.limited(async move {
            let ([mut plan, _], schema, _) =
                engine.prepared(&pull.sql, Some(&pull.parameters)).await?;
            let reading = engine.reading(&plan, pull.commitment, Duration::ZERO).await?;
            let snapshot = &reading.snapshot;
            if let Some(part) = &pull.part {
                let is_there = only_scan(&plan).is_some()
                    && missing(snapshot, &part.slots) == part.missing
                    && engine.head(snapshot, part.head.0).await? == part.head;
                is_there.then_some(()).ok_or(QueryError::Moved)?;
                plan = confined(plan, &part.slots)?;
            }
            let mut rows = engine.planner.execute(plan, &reading).await?;
            let mut answer = heading(snapshot, schema.clone(), &reading.bounds.lock());
            answer.slot = pull.part.map(|part| part.head.0).or(answer.slot);

            let (sender, mut batches) = mpsc::channel(BATCHES_AHEAD);
            let work = engine.spawn(async move {
                while let Some(batch) = timeout(TIME_LIMIT, rows.try_next())
                    .await
                    .map_err(|_| QueryError::TimedOut)??
                {
                    let sent = timeout(PATIENCE, sender.send(conform(&batch, &schema)?)).await;
                    sent.ok().and_then(Result::ok).ok_or(QueryError::TimedOut)?;
                }
                Ok(())
            });
            // The work starts when this is first read, and a failure ends it.
            let batches = stream::poll_fn(move |context| batches.poll_recv(context)).map(Ok);
            let outcome = stream::once(work).filter_map(async |outcome| outcome.err().map(Err));
            Ok((answer, stream::select(batches, outcome).boxed()))
        })
    }
}

/// Those of some slots that a snapshot has no rows of, because they are missing or deleted.
fn missing(snapshot: &Snapshot, slots: &RangeInclusive<Slot>) -> Vec<(Slot, Slot)> {
    let mut held = snapshot.extent.covered().clone();
    snapshot
        .extent
        .first()
        .and_then(|first| first.checked_sub(1))
        .into_iter()
        .for_each(|last| held.remove(0..=last));
    held.missing(slots.clone())
}
