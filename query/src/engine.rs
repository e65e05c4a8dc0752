//! Runs queries against snapshots, read-only, within limits, on threads of their own.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef, UInt64Type};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DFSchema, DataFusionError};
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, Commitment, Slot};
use slotflow_sinks::Committed;
use slotflow_sinks::clickhouse::Budget;
use tokio::runtime::Handle;

use crate::dialect::plan;
use crate::lookup::Headings;
use crate::planner::Planner;
use crate::scan::{Bounds, Reading};
use crate::views::{Folds, ViewTable};
use crate::{Catalog, QueryError, Redecoded, Snapshot, types};

pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(30);
/// For all queries together.
pub(crate) const MEMORY_LIMIT: usize = 2 << 30;
pub(crate) const RESULT_ROWS: usize = 100_000;
pub(crate) const RESULT_BYTES: usize = 256 << 20;
/// The metric has this name whatever the store.
pub(crate) const QUERY_SECONDS: &str = "clickhouse_query_duration_seconds";

/// Work on the engine's threads, which starts when this is awaited and stops when it is dropped.
/// It is boxed so that DataFusion's futures are not compiled again in each crate that awaits one.
pub type Running<T> = BoxFuture<'static, Result<T, QueryError>>;

/// The result of a query.
#[derive(Debug)]
pub struct Answer {
    /// The slot that it is right for, if there are any blocks.
    pub slot: Option<Slot>,
    /// The lowest slot that history is responsible for.
    pub first: Option<Slot>,
    /// The gaps in the slots that it read, and any that it asked for below `first`.
    pub gaps: Vec<(Slot, Slot)>,
    /// Its columns, each with a name of its own.
    pub schema: SchemaRef,
    /// Its rows.
    pub batches: Vec<RecordBatch>,
    /// Where the next page begins, if it is one of several.
    pub cursor: Option<String>,
}

/// See the module's documentation.
pub struct Engine {
    catalog: Arc<Catalog>,
    pub(crate) planner: Arc<Planner>,
    pub(crate) folds: Folds,
    pub(crate) headings: Headings,
    runtime: Handle,
}

impl Engine {
    /// An engine that runs its queries on `runtime`.
    pub fn new(catalog: Arc<Catalog>, runtime: Handle) -> Result<Self, QueryError> {
        let (planner, folds) = (Arc::new(Planner::new(&catalog)?), Folds::default());
        Ok(Self { planner, folds, headings: Headings::default(), catalog, runtime })
    }

    /// The catalog that it reads.
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    /// Answers one SQL query.
    pub fn sql(self: &Arc<Self>, sql: String, commitment: Commitment) -> Running<Answer> {
        let engine = self.clone();
        self.limited(async move {
            engine.answer(plan(&engine.planner.context, &sql).await?, commitment).await
        })
    }

    /// Runs one of our own queries on a given snapshot, for as long as it takes.
    pub fn run_internal(&self, sql: String, snapshot: Arc<Snapshot>) -> Running<Vec<RecordBatch>> {
        let reading = Arc::new(Reading { snapshot, budget: None, bounds: Default::default() });
        let planner = self.planner.clone();
        self.spawn(async move {
            Ok(collect(&planner, plan(&planner.context, &sql).await?, &reading).await?.1)
        })
    }

    /// The next few finalized blocks from the slot `from` on, rebuilt from their rows, and the slot
    /// up to which history has had its say. There are none only if it has no more. They may lack the
    /// transactions that mention none of `addresses`.
    pub fn blocks(
        &self,
        from: Slot,
        addresses: Option<Arc<[String]>>,
    ) -> Running<(Vec<Arc<Block>>, Option<Slot>)> {
        let snapshot = self.catalog.snapshot(Commitment::Finalized);
        self.spawn(async move {
            Ok((snapshot.blocks(from, addresses.as_deref()).await?, snapshot.extent.reach()))
        })
    }

    /// New rows of the decoded tables for the first few of `slots` in a store.
    pub fn redecode(&self, store: Committed, slots: RangeInclusive<Slot>) -> Running<Redecoded> {
        let (snapshot, registry) =
            (Snapshot::of_store(store.into()), self.catalog.decoders.current());
        self.spawn(async move { snapshot.redecode(slots, &registry).await })
    }

    /// The highest finalized block that is older than `time`, in Unix seconds.
    pub async fn last_slot_before(&self, time: i64) -> Result<Option<Slot>, QueryError> {
        let sql =
            format!("SELECT max(slot) FROM blocks WHERE block_time < to_timestamp_seconds({time})");
        let rows =
            self.run_internal(sql, self.catalog.snapshot(Commitment::Finalized).into()).await?;
        Ok(rows
            .iter()
            .find_map(|rows| rows.column(0).as_primitive::<UInt64Type>().iter().next()?))
    }

    pub(crate) fn limited<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, QueryError>> + Send + 'static,
    ) -> Running<T> {
        self.within(TIME_LIMIT, work)
    }

    pub(crate) fn within<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, QueryError>> + Send + 'static,
    ) -> Running<T> {
        let running = self.spawn(work);
        async move { tokio::time::timeout(limit, running).await.unwrap_or(Err(QueryError::TimedOut)) }
            .boxed()
    }

    /// Runs a query that was written for a user, on a given snapshot.
    pub(crate) fn rows_within(
        &self,
        time: Duration,
        sql: String,
        snapshot: Arc<Snapshot>,
    ) -> Running<Vec<RecordBatch>> {
        let (budget, planner) = (Some(Budget { time, memory: MEMORY_LIMIT }), self.planner.clone());
        let reading = Arc::new(Reading { snapshot, budget, bounds: Default::default() });
        self.within(time, async move {
            Ok(collect(&planner, plan(&planner.context, &sql).await?, &reading).await?.1)
        })
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, QueryError>> + Send + 'static,
    ) -> Running<T> {
        let (runtime, work) = (self.runtime.clone(), work.boxed());
        let start = move || {
            let _inside = runtime.enter();
            SpawnedTask::spawn(work)
        };
        async { start().await.unwrap_or(Err(QueryError::Crashed)) }.boxed()
    }

    /// A snapshot for a plan. `time` is what ClickHouse gets, where 0 is no limit.
    pub(crate) async fn reading(
        &self,
        plan: &LogicalPlan,
        commitment: Commitment,
        time: Duration,
    ) -> Result<Arc<Reading>, QueryError> {
        let views = views_read(plan)?;
        let mut snapshot = self.filled(&views, commitment).await;
        views.iter().try_for_each(|name| snapshot.view(name).map(drop))?;
        if views.is_empty() {
            // For as long as views are held, all that is written to them stays in memory.
            snapshot.views = Arc::default();
        }
        let bounds = Vec::from_iter(views.first().map(|_| Bounds::of(Table::Blocks, &[])));
        let budget = Some(Budget { time, memory: MEMORY_LIMIT });
        Ok(Arc::new(Reading { snapshot: snapshot.into(), budget, bounds: bounds.into() }))
    }

    pub(crate) async fn answer(
        &self,
        plan: LogicalPlan,
        commitment: Commitment,
    ) -> Result<Answer, QueryError> {
        let reading = self.reading(&plan, commitment, TIME_LIMIT).await?;
        let (slot, first) = (reading.snapshot.extent.last(), reading.snapshot.extent.first());
        let start = Instant::now();
        let (schema, batches) = collect(&self.planner, plan, &reading).await?;
        metrics::histogram!(QUERY_SECONDS, "query_type" => "select").record(start.elapsed());
        let gaps = reading.snapshot.gaps_within(&reading.bounds.lock());
        Ok(Answer { slot, first, gaps, schema, batches, cursor: None })
    }
}

pub(crate) fn views_read(plan: &LogicalPlan) -> Result<Vec<String>, DataFusionError> {
    let mut names = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            names.extend(ViewTable::of(scan).map(|view| view.name.clone()));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(names)
}

/// The columns of a plan, with the types that it gives them in the end.
pub(crate) fn for_clients(logical: &DFSchema, typed: &Schema) -> Schema {
    let typed = types::plain(typed);
    let fields = logical.columns().into_iter().zip(typed.fields()).map(|(column, field)| {
        // A join can give two columns one name, and a JSON object would keep only one of them.
        let is_shared = logical.fields_with_unqualified_name(&column.name).len() > 1;
        let name = if is_shared { column.flat_name() } else { column.name };
        field.as_ref().clone().with_name(name).with_nullable(true)
    });
    Schema::new(fields.collect::<Vec<_>>())
}

/// Runs a plan to its end. With a budget, the result is limited too.
async fn collect(
    planner: &Planner,
    plan: LogicalPlan,
    reading: &Arc<Reading>,
) -> Result<(SchemaRef, Vec<RecordBatch>), QueryError> {
    let logical = plan.schema().clone();
    let mut stream = planner.execute(plan, reading).await?;
    let schema = Arc::new(for_clients(&logical, &stream.schema()));

    let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
    while let Some(batch) = stream.try_next().await? {
        let batch = conform(&batch, &schema).map_err(DataFusionError::from)?;
        (rows, bytes) = (rows + batch.num_rows(), bytes + types::size_of(&batch));
        if reading.budget.is_some() && (rows > RESULT_ROWS || bytes > RESULT_BYTES) {
            return Err(QueryError::TooLarge);
        }
        batches.push(batch);
    }
    Ok((schema, batches))
}
