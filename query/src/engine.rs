//! Runs queries against snapshots, read-only, within limits, on threads of their own.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef, UInt64Type};
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    MemorySchemaProvider, SchemaProvider,
};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, TableReference};
use datafusion::datasource::MemTable;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext, ident, lit};
use futures::TryStreamExt;
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, Commitment, Slot};
use slotflow_operators::activity;
use slotflow_sinks::Contents;
use slotflow_sinks::clickhouse::Budget;
use tokio::runtime::Handle;

use crate::dialect::{self, plan};
use crate::pushdown::push_down;
use crate::scan::{Bounds, Reading, TableAt, add_hints};
use crate::{Catalog, QueryError, Snapshot};

const CATALOG: &str = "slotflow";
const TABLES: &str = "public";
const VIEWS: &str = "views";
pub(crate) const TIME_LIMIT: Duration = Duration::from_secs(30);
/// For all queries together.
pub(crate) const MEMORY_LIMIT: usize = 2 << 30;
pub(crate) const RESULT_ROWS: usize = 100_000;
pub(crate) const RESULT_BYTES: usize = 256 << 20;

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
}

/// Which rows of a view to read.
#[derive(Debug, Default)]
pub struct ViewRead {
    /// Columns, and the values that they must equal.
    pub filters: Vec<(String, String)>,
    /// Columns to sort by, and whether each is ascending.
    pub order: Vec<(String, bool)>,
    /// The most rows.
    pub limit: Option<usize>,
}

/// See the module's documentation.
pub struct Engine {
    catalog: Arc<Catalog>,
    template: SessionState,
    runtime: Handle,
}

impl Engine {
    /// The name of each view, and the query that it equals.
    pub const VIEWS: [(&str, &str); 1] = [(activity::NAME, activity::SQL)];

    /// An engine that runs its queries on `runtime`.
    pub fn new(catalog: Arc<Catalog>, runtime: Handle) -> Result<Self, QueryError> {
        let environment = RuntimeEnvBuilder::new()
            .with_memory_limit(MEMORY_LIMIT, 1.0)
            .with_disk_manager_builder(
                DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled),
            )
            .build_arc()?;
        let config = SessionConfig::new()
            .with_default_catalog_and_schema(CATALOG, TABLES)
            .with_create_default_catalog_and_schema(false)
            .with_information_schema(true);
        let builder = SessionStateBuilder::new().with_config(config).with_runtime_env(environment);
        let mut template = builder.with_default_features().build();
        dialect::install(&mut template)?;
        Ok(Self { catalog, template, runtime })
    }

    /// The catalog that it reads.
    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    /// Answers one SQL query. Dropping the future cancels it.
    pub async fn sql(
        self: &Arc<Self>,
        sql: String,
        commitment: Commitment,
    ) -> Result<Answer, QueryError> {
        let engine = self.clone();
        self.limited(async move { engine.answer(commitment, |context| plan(context, &sql)).await })
            .await
    }

    /// Reads a view.
    pub async fn view(
        self: &Arc<Self>,
        name: String,
        read: ViewRead,
        commitment: Commitment,
    ) -> Result<Answer, QueryError> {
        if Self::VIEWS.iter().all(|(known, _)| *known != name) {
            return Err(QueryError::NoSuchView(name));
        }
        let engine = self.clone();
        self.limited(
            async move { engine.answer(commitment, |context| read.plan(context, &name)).await },
        )
        .await
    }

    /// Runs one of our own queries on a given snapshot, for as long as it takes.
    pub async fn run_internal(
        &self,
        sql: String,
        snapshot: Arc<Snapshot>,
    ) -> Result<Vec<RecordBatch>, QueryError> {
        let reading = Arc::new(Reading { snapshot, budget: None, bounds: Default::default() });
        let context = self.context(&reading)?;
        let run =
            async move { execute(plan(context, &sql).await?, &reading).await?.try_collect().await };
        self.spawn(async { Ok(run.await?) }).await
    }

    /// The next few finalized blocks from the slot `from` on, rebuilt from their rows, and the slot
    /// up to which history has had its say. There are none only if it has no more.
    pub async fn blocks(&self, from: Slot) -> Result<(Vec<Arc<Block>>, Option<Slot>), QueryError> {
        let snapshot = self.catalog.snapshot(Commitment::Finalized);
        self.spawn(async move { Ok((snapshot.blocks(from).await?, snapshot.extent.reach())) }).await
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

    async fn limited<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, QueryError>> + Send + 'static,
    ) -> Result<T, QueryError> {
        tokio::time::timeout(TIME_LIMIT, self.spawn(work))
            .await
            .unwrap_or(Err(QueryError::TimedOut))
    }

    async fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, QueryError>> + Send + 'static,
    ) -> Result<T, QueryError> {
        let task = {
            let _inside = self.runtime.enter();
            SpawnedTask::spawn(work)
        };
        task.await.unwrap_or(Err(QueryError::Crashed))
    }

    async fn answer<F: Future<Output = Result<DataFrame, DataFusionError>>>(
        &self,
        commitment: Commitment,
        plan: impl Fn(SessionContext) -> F,
    ) -> Result<Answer, QueryError> {
        loop {
            let snapshot = Arc::new(self.catalog.snapshot(commitment));
            let budget = Some(Budget { time: TIME_LIMIT, memory: MEMORY_LIMIT });
            let reading = Arc::new(Reading {
                snapshot: snapshot.clone(),
                budget,
                bounds: Default::default(),
            });
            let frame = plan(self.context(&reading)?).await?;
            if reads_view(&frame)? {
                if !snapshot.view_is_filled {
                    let filled = tokio::time::timeout(TIME_LIMIT / 2, self.catalog.view_filled());
                    filled.await.map_err(|_| QueryError::Filling)?;
                    continue;
                }
                reading.bounds.lock().push(Bounds::of(Table::Blocks, &[]));
            }
            let (schema, batches) = collect(frame, &reading).await?;
            let (slot, first, gaps) =
                (snapshot.extent.last(), snapshot.extent.first(), reading.gaps());
            return Ok(Answer { slot, first, gaps, schema, batches });
        }
    }

    fn context(&self, reading: &Arc<Reading>) -> Result<SessionContext, DataFusionError> {
        let (tables, views) = (MemorySchemaProvider::new(), MemorySchemaProvider::new());
        for table in Table::ALL {
            let provider = TableAt::new(table, reading.clone());
            tables.register_table(table.name().into(), Arc::new(provider))?;
        }
        let rows = vec![vec![activity::to_batch(reading.snapshot.activity.iter())]];
        views.register_table(
            activity::NAME.into(),
            Arc::new(MemTable::try_new(activity::schema(), rows)?),
        )?;
        let (catalog, catalogs) = (MemoryCatalogProvider::new(), MemoryCatalogProviderList::new());
        catalog.register_schema(TABLES, Arc::new(tables))?;
        catalog.register_schema(VIEWS, Arc::new(views))?;
        catalogs.register_catalog(CATALOG.into(), Arc::new(catalog));
        let mut state = self.template.clone();
        state.register_catalog_list(Arc::new(catalogs));
        Ok(SessionContext::new_with_state(state))
    }
}

impl ViewRead {
    async fn plan(
        &self,
        context: SessionContext,
        name: &str,
    ) -> Result<DataFrame, DataFusionError> {
        let mut frame = context.table(TableReference::partial(VIEWS, name)).await?;
        for (column, value) in &self.filters {
            frame = frame.filter(ident(column).eq(lit(value)))?;
        }
        if !self.order.is_empty() {
            let order =
                self.order.iter().map(|(column, ascending)| ident(column).sort(*ascending, false));
            frame = frame.sort(order.collect())?;
        }
        frame.limit(0, self.limit.map(|limit| limit.min(RESULT_ROWS + 1)))
    }
}

fn reads_view(frame: &DataFrame) -> Result<bool, DataFusionError> {
    use datafusion::common::tree_node::TreeNodeRecursion;
    let walk = frame.logical_plan().apply_with_subqueries(|node| match node {
        LogicalPlan::TableScan(scan) if scan.table_name.schema() == Some(VIEWS) => {
            Ok(TreeNodeRecursion::Stop)
        }
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(walk == TreeNodeRecursion::Stop)
}

/// Plans the query for the store at hand, and starts it.
async fn execute(
    frame: DataFrame,
    reading: &Reading,
) -> Result<SendableRecordBatchStream, DataFusionError> {
    let (state, plan) = frame.into_parts();
    let mut plan = state.optimize(&plan)?;
    if !matches!(plan, LogicalPlan::Explain(_)) {
        if let Contents::ClickHouse(reader) = &reading.snapshot.committed.contents {
            plan = push_down(plan, reader, reading.budget, &state)?;
        }
        plan = add_hints(plan)?;
    }
    execute_stream(
        state.query_planner().create_physical_plan(&plan, &state).await?,
        state.task_ctx(),
    )
}

/// The memory that these rows take, leaving out any that they only share.
pub(crate) fn size_of(rows: &RecordBatch) -> usize {
    rows.columns().iter().filter_map(|column| column.to_data().get_slice_memory_size().ok()).sum()
}

async fn collect(
    frame: DataFrame,
    reading: &Reading,
) -> Result<(SchemaRef, Vec<RecordBatch>), QueryError> {
    // A join can give two columns one name, and a JSON object would keep only one of them.
    let logical = frame.schema().clone();
    let mut stream = execute(frame, reading).await?;
    let physical = stream.schema();
    let fields = logical.columns().into_iter().zip(physical.fields()).map(|(column, field)| {
        let is_shared = logical.fields_with_unqualified_name(&column.name).len() > 1;
        let name = if is_shared { column.flat_name() } else { column.name };
        field.as_ref().clone().with_name(name).with_nullable(true)
    });
    let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));

    let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
    while let Some(batch) = stream.try_next().await? {
        rows += batch.num_rows();
        bytes += size_of(&batch);
        if rows > RESULT_ROWS || bytes > RESULT_BYTES {
            return Err(QueryError::TooLarge);
        }
        batches.push(
            RecordBatch::try_new(schema.clone(), batch.columns().to_vec())
                .map_err(DataFusionError::from)?,
        );
    }
    Ok((schema, batches))
}
