//! A table of a snapshot, for DataFusion: the store, the unstored blocks and the recent ones.
//!
//! Each part is narrowed by what the query's filters imply. A part may still give rows that the
//! filters reject, because DataFusion applies them again.

mod bounds;
mod clickhouse;
mod memory;
mod parquet;
mod parts;
mod top;

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Constraint, Constraints, DFSchema, DataFusionError, Result, plan_err};
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};
use parking_lot::Mutex;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, SlotSet};
use slotflow_sinks::Contents;
use slotflow_sinks::clickhouse::Budget;

pub(crate) use self::bounds::{Bounds, is_utc};
pub(crate) use self::clickhouse::fetch;
pub(crate) use self::parts::Parts;
pub(crate) use self::top::{Top, add_hints};
use crate::{Snapshot, types};

/// What the scans of one query share.
#[derive(Debug)]
pub(crate) struct Reading {
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) budget: Option<Budget>,
    /// What each scan was asked for.
    pub(crate) bounds: Mutex<Vec<Bounds>>,
}

impl Snapshot {
    /// The missing slots that these reach into, those before history's first too.
    pub(crate) fn gaps_within(&self, bounds: &[Bounds]) -> Vec<(Slot, Slot)> {
        let (Self { extent, first_time, .. }, mut gaps) = (self, SlotSet::default());
        let (known, before) =
            (extent.gaps(), extent.first().and_then(|first| first.checked_sub(1)));
        for Bounds { slots, has_first_slot, times, .. } in bounds {
            let (first, last) = slots.clone().into_inner();
            gaps.extend(known.iter().copied().filter(|gap| gap.0.max(first) <= gap.1.min(last)));
            // A query that names no start asks for all that there is.
            let is_early = |time: i64| first_time.is_some_and(|first| time < first);
            let asks_early = *has_first_slot
                || Some(last) <= before
                || is_early(*times.end())
                || (*times.start() > i64::MIN && is_early(*times.start()));
            gaps.extend(
                before
                    .map(|before| (first, last.min(before)))
                    .filter(|(first, last)| asks_early && first <= last),
            );
        }
        gaps.into()
    }
}

#[derive(Debug, Clone)]
pub(crate) struct TableAt {
    pub(crate) table: Table,
    reading: Option<Arc<Reading>>,
    /// The query needs only the first rows in some order.
    top: Option<Top>,
    /// It is joined by transaction to another table, which has these filters.
    joined: Option<(Table, Vec<Expr>)>,
    key: Option<Constraints>,
}

/// One scan of a table.
pub(crate) struct Scan {
    pub(crate) table: Table,
    pub(crate) reading: Arc<Reading>,
    /// Positions in the table's schema.
    projection: Vec<usize>,
    pub(crate) columns: SchemaRef,
    pub(crate) filters: Vec<Expr>,
    bounds: Bounds,
    top: Option<Top>,
}

impl TableAt {
    /// A table that can be planned with, and not yet read.
    pub(crate) fn unbound(table: Table) -> Self {
        Self { table, reading: None, top: None, joined: None, key: None }
    }

    /// Tells DataFusion its key, so that a left join to it is dropped when no column of it is read.
    pub(crate) fn with_key(self) -> Result<Self> {
        let columns = self.table.key().iter().map(|name| self.table.schema().index_of(name));
        let key = Constraint::PrimaryKey(columns.collect::<Result<_, _>>()?);
        Ok(Self { key: Some(Constraints::new_unverified(vec![key])), ..self })
    }

    pub(crate) fn bound_to(&self, reading: &Arc<Reading>) -> Self {
        Self { reading: Some(reading.clone()), ..self.clone() }
    }

    /// The table that a node of a plan reads, if it is one of ours.
    pub(crate) fn of(node: &TableScan) -> Option<&Self> {
        node.source.downcast_ref::<DefaultTableSource>()?.table_provider.downcast_ref()
    }

    fn install(self, node: &mut TableScan) {
        node.source = provider_as_source(Arc::new(self));
    }

    pub(crate) fn begin(&self, projection: Option<&[usize]>, filters: &[Expr]) -> Result<Scan> {
        let Self { table, reading: Some(reading), top, joined, .. } = self.clone() else {
            return plan_err!("a table cannot be read in this part of a query");
        };
        if !reading.snapshot.keep.has(table) {
            return plan_err!("`{}` is not kept: the config's `store` drops it", table.name());
        }
        let schema = types::schema(table);
        let projection =
            projection.map_or_else(|| (0..schema.fields().len()).collect(), <[usize]>::to_vec);
        let mut bounds = Bounds::of(table, filters);
        // Where a table was added to stored blocks, its part of the index is not with the others'.
        let is_indexed =
            |table: Table| reading.snapshot.committed.coverage.filters().all(|f| f.keep.has(table));
        let joined = joined.filter(|(table, _)| is_indexed(*table));
        bounds.keys.extend(
            joined.into_iter().flat_map(|(table, filters)| Bounds::of(table, &filters).keys),
        );
        reading.bounds.lock().push(bounds.clone());
        let columns = Arc::new(schema.project(&projection)?);
        Ok(Scan { table, reading, projection, columns, filters: filters.to_vec(), bounds, top })
    }
}

#[async_trait]
impl TableProvider for TableAt {
    fn schema(&self) -> SchemaRef {
        types::schema(self.table)
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.key.as_ref()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let scan = Arc::new(self.begin(projection, filters)?);
        let mut parts = Parts::new(scan.columns.clone());
        memory::add(&scan, session, &mut parts).await?;
        match &scan.reading.snapshot.committed.contents {
            _ if !scan.reads_store() => {}
            Contents::Parquet(manifest) => {
                parquet::add(&scan, manifest, session, &mut parts).await?
            }
            Contents::ClickHouse(reader) => clickhouse::add(&scan, reader, &mut parts),
        }
        parts.into_plan()
    }
}

impl Scan {
    /// Whether the store may have any of its rows.
    pub(crate) fn reads_store(&self) -> bool {
        let (coverage, slots) = (&self.reading.snapshot.committed.coverage, &self.bounds.slots);
        coverage
            .first()
            .zip(coverage.last())
            .is_some_and(|(first, last)| first.max(*slots.start()) <= last.min(*slots.end()))
    }

    /// Its filters, ready to be applied to its columns.
    fn predicate(&self, session: &dyn Session) -> Result<Predicate> {
        let compile = |filter| {
            session.create_physical_expr(filter, &DFSchema::try_from(self.columns.clone())?)
        };
        Ok(Predicate(conjunction(self.filters.clone()).map(compile).transpose()?))
    }
}

#[derive(Clone)]
struct Predicate(Option<Arc<dyn PhysicalExpr>>);

impl Predicate {
    fn apply(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let Some(filter) = &self.0 else { return Ok(rows) };
        let passes = filter.evaluate(&rows)?.into_array(rows.num_rows())?;
        Ok(filter_record_batch(&rows, passes.as_boolean())?)
    }
}

pub(crate) fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}
