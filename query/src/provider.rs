//! A table of a snapshot, for DataFusion: the store, the unstored blocks and the recent ones.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{
    BinaryExpr, Expr, Operator, TableProviderFilterPushDown, TableType,
};
use datafusion::object_store::path::Path;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::union::UnionExec;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;
use slotflow_sinks::Contents;
use slotflow_sinks::parquet::DataFile;

use crate::Snapshot;

/// The ranges of slots that a query's scans read.
pub(crate) type SlotsRead = Arc<Mutex<Vec<RangeInclusive<Slot>>>>;

#[derive(Debug)]
pub(crate) struct TableAt {
    pub(crate) table: Table,
    pub(crate) snapshot: Arc<Snapshot>,
    pub(crate) slots_read: SlotsRead,
}

#[async_trait]
impl TableProvider for TableAt {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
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
        let (table, schema) = (self.table, self.schema());
        let projection =
            projection.map_or_else(|| (0..schema.fields().len()).collect(), <[usize]>::to_vec);
        let columns = Arc::new(schema.project(&projection)?);
        let slots = slot_range(filters);
        self.slots_read.lock().push(slots.clone());

        let recent = self.snapshot.recent.iter().filter(|(header, _)| slots.contains(&header.slot));
        let recent: Vec<RecordBatch> = recent.map(|(_, rows)| rows[table].clone()).collect();
        let mut parts: Vec<Arc<dyn ExecutionPlan>> = Vec::new();
        match &self.snapshot.committed.contents {
            Contents::Parquet(files) => {
                let wanted = |file: &&DataFile| {
                    file.table == table
                        && file.first_slot <= *slots.end()
                        && file.last_slot >= *slots.start()
                };
                parts.extend(parquet(session, table, files.iter().filter(wanted), &projection)?);
            }
            Contents::ClickHouse(reader)
                if self.snapshot.committed.coverage.last() >= Some(*slots.start()) =>
            {
                let (reader, schema, slots) = (reader.clone(), columns.clone(), slots.clone());
                parts.push(streaming(columns.clone(), move || {
                    let rows =
                        stream::iter([reader.scan(table, schema.clone(), &slots)]).try_flatten();
                    rows.map_err(external).boxed()
                })?);
            }
            Contents::ClickHouse(_) => {}
        }
        let mut unstored = self.snapshot.unstored.clone();
        unstored.retain(|block| slots.contains(&block.entry.header.slot));
        if !unstored.is_empty() {
            let projection = projection.clone();
            parts.push(streaming(columns, move || {
                let projection = projection.clone();
                let rows =
                    stream::iter(unstored.clone()).map(|block| block.rows().map_err(external));
                rows.map(move |rows| Ok(rows?[table].project(&projection)?)).boxed()
            })?);
        }
        if parts.is_empty() || !recent.is_empty() {
            parts.push(MemorySourceConfig::try_new_exec(&[recent], schema, Some(projection))?);
        }
        UnionExec::try_new(parts)
    }
}

fn external(error: impl std::error::Error + Send + Sync + 'static) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// The slots outside which the filters let no row through.
fn slot_range(filters: &[Expr]) -> RangeInclusive<Slot> {
    let (mut first, mut last) = (0, Slot::MAX);
    for filter in filters {
        // The optimizer has put the column on the left and given the literal its type.
        if let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter
            && left.try_as_col().is_some_and(|column| column.name == "slot")
            && let Some(&ScalarValue::UInt64(Some(slot))) = right.as_literal()
        {
            let (from, to) = match op {
                Operator::Eq => (slot, slot),
                Operator::Gt => (slot.saturating_add(1), Slot::MAX),
                Operator::GtEq => (slot, Slot::MAX),
                Operator::Lt => (0, slot.saturating_sub(1)),
                Operator::LtEq => (0, slot),
                _ => continue,
            };
            (first, last) = (first.max(from), last.min(to));
        }
    }
    first..=last
}

fn parquet<'a>(
    session: &dyn Session,
    table: Table,
    files: impl Iterator<Item = &'a DataFile>,
    projection: &[usize],
) -> Result<Option<Arc<dyn ExecutionPlan>>> {
    let locate = |file: &DataFile| {
        let mut located = PartitionedFile::new("", file.bytes);
        located.object_meta.location = Path::from_absolute_path(&file.path)?;
        Ok(located)
    };
    let files = FileGroup::new(files.map(locate).collect::<Result<_>>()?);
    if files.is_empty() {
        return Ok(None);
    }
    let source = Arc::new(ParquetSource::new(table.schema()));
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), source)
        .with_file_groups(files.split_files(session.config().target_partitions()))
        .with_projection_indices(Some(projection.to_vec()))?;
    Ok(Some(DataSourceExec::from_data_source(config.build())))
}

type Batches = BoxStream<'static, Result<RecordBatch>>;

fn streaming(
    schema: SchemaRef,
    start: impl Fn() -> Batches + Send + Sync + 'static,
) -> Result<Arc<dyn ExecutionPlan>> {
    let partition = Arc::new(Partition { schema: schema.clone(), start: Box::new(start) });
    Ok(Arc::new(StreamingTableExec::try_new(schema, vec![partition], None, [], false, None)?))
}

struct Partition {
    schema: SchemaRef,
    start: Box<dyn Fn() -> Batches + Send + Sync>,
}

impl fmt::Debug for Partition {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Partition")
    }
}

impl PartitionStream for Partition {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), (self.start)()))
    }
}
