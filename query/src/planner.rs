//! Turns a query into a running plan over one snapshot.
//!
//! DataFusion's session is built once, over tables that are only names and columns. A plan is bound
//! to its snapshot after it is optimized. For a lookup, optimizing costs more than reading does, so
//! that gets only the rules that it needs.

use std::path::Path;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::{
    CatalogProvider, MemoryCatalogProvider, MemorySchemaProvider, SchemaProvider,
};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::empty::EmptyTable;
use datafusion::datasource::{MemTable, ViewTable, provider_as_source};
use datafusion::execution::disk_manager::{DiskManagerBuilder, DiskManagerMode};
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{
    SendableRecordBatchStream, SessionState, SessionStateBuilder, TaskContext,
};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use slotflow_chain::tables::Table;
use slotflow_sinks::Contents;

use crate::derived::{self, DIRECTORY};
use crate::engine::MEMORY_LIMIT;
use crate::pushdown::push_down;
use crate::scan::{Reading, TableAt, add_hints};
use crate::views::{self, Listing};
use crate::{Catalog, Directory, analytics, dialect, few_groups};

pub(crate) const CATALOG: &str = "slotflow";
pub(crate) const TABLES: &str = "public";
pub(crate) const VIEWS: &str = "views";

const LOOKUP_RULES: [&str; 5] = [
    "simplify_expressions",
    "eliminate_filter",
    "push_down_limit",
    "push_down_filter",
    "optimize_projections",
];
const LOOKUP_PHYSICAL_RULES: [&str; 5] = [
    "OutputRequirements",
    "FilterPushdown",
    "EnsureRequirements",
    "EnsureCooperative",
    "SanityCheckPlan",
];

pub(crate) struct Planner {
    /// Makes logical plans.
    pub(crate) context: SessionContext,
    /// Makes those of the analytics API's SQL.
    pub(crate) for_analytics: SessionState,
    for_lookups: SessionState,
    tasks: Arc<TaskContext>,
}

/// Our dialect, over no tables yet.
pub(crate) fn session(
    views: Arc<dyn SchemaProvider>,
) -> Result<(SessionState, Arc<MemorySchemaProvider>)> {
    let no_spilling = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
    let environment = RuntimeEnvBuilder::new()
        .with_memory_limit(MEMORY_LIMIT, 1.0)
        .with_disk_manager_builder(no_spilling);
    let config = SessionConfig::new()
        .with_default_catalog_and_schema(CATALOG, TABLES)
        .with_create_default_catalog_and_schema(false)
        .with_information_schema(true);
    let builder =
        SessionStateBuilder::new().with_config(config).with_runtime_env(environment.build_arc()?);
    let mut state = builder.with_default_features().build();
    dialect::install(&mut state)?;

    let (catalog, tables) = (MemoryCatalogProvider::new(), Arc::new(MemorySchemaProvider::new()));
    catalog.register_schema(TABLES, tables.clone())?;
    catalog.register_schema(VIEWS, views)?;
    state.catalog_list().register_catalog(CATALOG.into(), Arc::new(catalog));
    Ok((state, tables))
}

/// A session for planning views, whose tables have the types that a block's rows are built in.
pub(crate) fn plain_session() -> Result<SessionContext> {
    let (state, tables) = session(Arc::new(MemorySchemaProvider::new()))?;
    for table in Table::ALL {
        tables.register_table(table.name().into(), Arc::new(EmptyTable::new(table.schema())))?;
    }
    Ok(SessionContext::new_with_state(state))
}

impl Planner {
    pub(crate) fn new(catalog: &Arc<Catalog>) -> Result<Self> {
        let (state, tables) = session(Arc::new(Listing(catalog.clone())))?;
        for table in Table::ALL {
            tables.register_table(table.name().into(), Arc::new(TableAt::unbound(table)))?;
        }
        tables.register_table(DIRECTORY.into(), in_memory(Directory::default().rows())?)?;
        for (name, sql) in derived::all(&catalog.keep) {
            let plan = futures::executor::block_on(state.create_logical_plan(&sql))?;
            tables.register_table(name.into(), Arc::new(ViewTable::new(plan, None)))?;
        }
        tables.deregister_table(DIRECTORY)?;

        let for_analytics = analytics::add_tables(&state, &tables)?;

        let logical = state.optimizers().iter().filter(|rule| LOOKUP_RULES.contains(&rule.name()));
        let physical = state
            .physical_optimizers()
            .iter()
            .filter(|rule| LOOKUP_PHYSICAL_RULES.contains(&rule.name()));
        let mut for_lookups = SessionStateBuilder::new_from_existing(state.clone())
            .with_optimizer_rules(logical.cloned().collect())
            .with_physical_optimizer_rules(physical.cloned().collect())
            .build();
        for_lookups.config_mut().options_mut().optimizer.max_passes = 1;
        Ok(Self {
            tasks: state.task_ctx(),
            context: SessionContext::new_with_state(state),
            for_analytics,
            for_lookups,
        })
    }

    pub(crate) async fn execute(
        &self,
        plan: LogicalPlan,
        reading: &Arc<Reading>,
    ) -> Result<SendableRecordBatchStream> {
        let mut state = self.context.state();
        if is_lookup(&plan) {
            state = self.for_lookups.clone();
            state.mark_start_execution();
        }
        execute_stream(physical(plan, reading, &state).await?, self.tasks.clone())
    }

    /// The same within `memory` of its own, past which it sorts, groups and joins in `folder`.
    pub(crate) async fn execute_spilling(
        &self,
        plan: LogicalPlan,
        reading: &Arc<Reading>,
        memory: usize,
        (folder, room): (&Path, u64),
    ) -> Result<SendableRecordBatchStream> {
        let disk = DiskManagerBuilder::default()
            .with_mode(DiskManagerMode::Directories(vec![folder.into()]))
            .with_max_temp_directory_size(room);
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(Arc::new(FairSpillPool::new(memory)))
            .with_disk_manager_builder(disk);
        let mut state = self.context.state();
        let options = state.config_mut().options_mut();
        // A hash join holds all of one side, and is the only kind on one thread.
        options.optimizer.prefer_hash_join = false;
        // Each sort sets memory aside for each thread.
        options.execution.target_partitions = options.execution.target_partitions.clamp(2, 4);
        let tasks = TaskContext::from(&state).with_runtime(environment.build_arc()?);
        execute_stream(physical(plan, reading, &state).await?, tasks.into())
    }
}

async fn physical(
    plan: LogicalPlan,
    reading: &Arc<Reading>,
    state: &SessionState,
) -> Result<Arc<dyn ExecutionPlan>> {
    let mut plan = state.optimize(&plan)?;
    if !matches!(plan, LogicalPlan::Explain(_)) {
        plan = bind(plan, reading)?;
        if let Contents::ClickHouse(reader) = &reading.snapshot.committed.contents {
            plan = push_down(plan, reader, reading.budget, state)?;
        }
        plan = add_hints(plan)?;
    }
    few_groups::install(state.query_planner().create_physical_plan(&plan, state).await?)
}

/// Whether it only picks and orders some rows of one table, by a filter on an indexed column.
fn is_lookup(mut plan: &LogicalPlan) -> bool {
    let is_plain = |expr: &Expr| matches!(expr, Expr::Column(_));
    loop {
        plan = match plan {
            LogicalPlan::Limit(limit) => &limit.input,
            LogicalPlan::Sort(sort) if sort.expr.iter().all(|key| is_plain(&key.expr)) => {
                &sort.input
            }
            LogicalPlan::Projection(projection) if projection.expr.iter().all(is_plain) => {
                &projection.input
            }
            LogicalPlan::Filter(filter) => {
                let LogicalPlan::TableScan(scan) = &*filter.input else { return false };
                let indexed = TableAt::of(scan).map_or(&[][..], |table| table.table.indexed());
                let is_subquery = |expr: &Expr| {
                    Ok(matches!(
                        expr,
                        Expr::Exists(_)
                            | Expr::InSubquery(_)
                            | Expr::ScalarSubquery(_)
                            | Expr::SetComparison(_)
                    ))
                };
                return filter
                    .predicate
                    .column_refs()
                    .iter()
                    .any(|column| indexed.contains(&&*column.name))
                    && filter.predicate.exists(is_subquery).is_ok_and(|found| !found);
            }
            _ => return false,
        }
    }
}

fn bind(plan: LogicalPlan, reading: &Arc<Reading>) -> Result<LogicalPlan> {
    let bind = |mut node: LogicalPlan| {
        let LogicalPlan::TableScan(scan) = &mut node else { return Ok(Transformed::no(node)) };
        if let Some(table) = TableAt::of(scan) {
            scan.source = provider_as_source(Arc::new(table.bound_to(reading)));
        } else if let Some(view) = views::ViewTable::of(scan) {
            views::ViewTable::bind(view.clone(), scan, &reading.snapshot)?;
        } else if scan.table_name.table() == DIRECTORY {
            scan.source = provider_as_source(in_memory(reading.snapshot.directory.rows())?);
        }
        Ok(Transformed::yes(node))
    };
    Ok(plan.transform_down_with_subqueries(bind)?.data)
}

fn in_memory(rows: RecordBatch) -> Result<Arc<MemTable>> {
    MemTable::try_new(rows.schema(), vec![vec![rows]]).map(Arc::new)
}
