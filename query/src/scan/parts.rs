//! The pieces that a scan is made of, and their union as a plan.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::union::UnionExec;
use futures::stream::BoxStream;

pub(crate) type Batches = BoxStream<'static, Result<RecordBatch>>;

pub(crate) struct Parts {
    schema: SchemaRef,
    /// Rows that are at hand. DataFusion sees how few they are, and plans no threads for them.
    pub(super) rows: Vec<RecordBatch>,
    streams: Vec<Arc<dyn PartitionStream>>,
    pub(super) plans: Vec<Arc<dyn ExecutionPlan>>,
}

impl Parts {
    pub(crate) fn new(schema: SchemaRef) -> Self {
        Self { schema, rows: Vec::new(), streams: Vec::new(), plans: Vec::new() }
    }

    /// Adds rows that are read when the plan runs.
    pub(crate) fn add_stream(&mut self, start: impl Fn() -> Batches + Send + Sync + 'static) {
        self.streams
            .push(Arc::new(Partition { schema: self.schema.clone(), start: Box::new(start) }));
    }

    pub(crate) fn into_plan(self) -> Result<Arc<dyn ExecutionPlan>> {
        let Self { schema, mut rows, streams, mut plans } = self;
        if !streams.is_empty() {
            plans.push(Arc::new(StreamingTableExec::try_new(
                schema.clone(),
                streams,
                None,
                [],
                false,
                None,
            )?));
        }
        rows.retain(|batch| batch.num_rows() > 0);
        if plans.is_empty() || !rows.is_empty() {
            plans.push(MemorySourceConfig::try_new_exec(&[rows], schema, None)?);
        }
        UnionExec::try_new(plans)
    }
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
