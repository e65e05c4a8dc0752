//! Runs queries against snapshots, read-only, within limits, on threads of their own.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{
    CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
    MemorySchemaProvider, SchemaProvider,
};
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{DataFusionError, TableReference};
use datafusion::datasource::MemTable;
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext, ident, lit};
use futures::TryStreamExt;
use slotflow_chain::tables::Table;
use slotflow_chain::{Commitment, Slot};
use slotflow_operators::activity;
use tokio::runtime::Handle;

use crate::dialect::{self, plan};
use crate::provider::{SlotsRead, TableAt};
use crate::{Catalog, Snapshot};

const CATALOG: &str = "slotflow";
const TABLES: &str = "public";
const VIEWS: &str = "views";
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// For all queries together.
const MEMORY_LIMIT: usize = 2 << 30;
const RESULT_ROWS: usize = 100_000;
const RESULT_BYTES: usize = 256 << 20;

/// Why a query has no answer.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum QueryError {
    #[error("{}", .0.strip_backtrace())]
    Invalid(DataFusionError),
    #[error("there is no view named {0:?}")]
    NoSuchView(String),
    #[error("the result has more than {RESULT_ROWS} rows or {} MiB: add a LIMIT, or narrow it by slot", RESULT_BYTES >> 20)]
    TooLarge,
    #[error("the query needs more than the {} GiB of memory that queries share", MEMORY_LIMIT >> 30)]
    OutOfMemory,
    #[error("the query took more than {} seconds", TIME_LIMIT.as_secs())]
    TimedOut,
    #[error("the view is still being filled from history")]
    Filling,
    #[error("cannot read history")]
    Store(#[source] DataFusionError),
    #[error("the query engine failed on this query")]
    Crashed,
}

impl From<DataFusionError> for QueryError {
    fn from(error: DataFusionError) -> Self {
        use DataFusionError::{External, IoError, ObjectStore, ParquetError, ResourcesExhausted};
        match error.find_root() {
            ResourcesExhausted(_) => Self::OutOfMemory,
            External(_) | IoError(_) | ObjectStore(_) | ParquetError(_) => Self::Store(error),
            _ => Self::Invalid(error),
        }
    }
}

/// The result of a query.
#[derive(Debug)]
pub struct Answer {
    /// The slot that it is right for, if there are any blocks.
    pub slot: Option<Slot>,
    /// The gaps in the slots that it read.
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
    pub fn catalog(&self) -> &Catalog {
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
        sql: &'static str,
        snapshot: Arc<Snapshot>,
    ) -> Result<Vec<RecordBatch>, QueryError> {
        let context = self.context(&snapshot, &SlotsRead::default())?;
        self.spawn(async move { Ok(plan(context, sql).await?.collect().await?) }).await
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
            let (snapshot, slots_read) =
                (Arc::new(self.catalog.snapshot(commitment)), SlotsRead::default());
            let frame = plan(self.context(&snapshot, &slots_read)?).await?;
            if reads_view(&frame)? {
                if !snapshot.view_is_filled {
                    let filled = tokio::time::timeout(TIME_LIMIT / 2, self.catalog.view_filled());
                    filled.await.map_err(|_| QueryError::Filling)?;
                    continue;
                }
                slots_read.lock().push(0..=Slot::MAX);
            }
            let (schema, batches) = collect(frame).await?;
            let mut gaps = snapshot.extent.gaps();
            let slots_read = slots_read.lock();
            gaps.retain(|(first, last)| {
                slots_read.iter().any(|read| first.max(read.start()) <= last.min(read.end()))
            });
            return Ok(Answer { slot: snapshot.extent.last(), gaps, schema, batches });
        }
    }

    fn context(
        &self,
        snapshot: &Arc<Snapshot>,
        slots_read: &SlotsRead,
    ) -> Result<SessionContext, DataFusionError> {
        let (tables, views) = (MemorySchemaProvider::new(), MemorySchemaProvider::new());
        for table in Table::ALL {
            let provider =
                TableAt { table, snapshot: snapshot.clone(), slots_read: slots_read.clone() };
            tables.register_table(table.name().into(), Arc::new(provider))?;
        }
        let rows = vec![vec![activity::to_batch(snapshot.activity.iter())]];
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
    use datafusion::logical_expr::LogicalPlan::TableScan;
    let walk = frame.logical_plan().apply_with_subqueries(|node| match node {
        TableScan(scan) if scan.table_name.schema() == Some(VIEWS) => Ok(TreeNodeRecursion::Stop),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(walk == TreeNodeRecursion::Stop)
}

async fn collect(frame: DataFrame) -> Result<(SchemaRef, Vec<RecordBatch>), QueryError> {
    // A join can give two columns one name, and a JSON object would keep only one of them.
    let logical = frame.schema().clone();
    let mut stream = frame.execute_stream().await?;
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
        bytes += batch
            .columns()
            .iter()
            .filter_map(|column| column.to_data().get_slice_memory_size().ok())
            .sum::<usize>();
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
