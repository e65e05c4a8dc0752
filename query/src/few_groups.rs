//! Groups by a dictionary column, as `program_id` is, by looking up each value of a dictionary once.
//!
//! DataFusion probes its hash table for every row, which is most of the time of such a query. This
//! takes the place of its partial aggregation, with the same accumulators and the same output.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int32Type};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{EmitTo, GroupsAccumulator};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::{ExecutionPlan, Partitioning, PhysicalExpr};
use foldhash::HashMap;
use futures::{TryStreamExt, stream};
use itertools::Itertools;

type Plan = Arc<dyn ExecutionPlan>;

/// Takes a plan that is ready to run.
pub(crate) fn install(plan: Plan) -> Result<Plan> {
    // A recursive query resets the nodes below it, and the replacement shows none.
    if plan.exists(|node| Ok(node.is::<RecursiveQueryExec>()))? {
        return Ok(plan);
    }
    let replace = |node: Plan| {
        let Some(aggregate) = node.downcast_ref::<AggregateExec>().filter(|node| is_suited(node))
        else {
            return Ok(Transformed::no(node));
        };
        let partition = |partition| -> Arc<dyn PartitionStream> {
            Arc::new(Partition { aggregate: aggregate.clone(), partition })
        };
        let partitions =
            (0..node.properties().partitioning.partition_count()).map(partition).collect();
        let streams =
            StreamingTableExec::try_new(node.schema(), partitions, None, [], false, None)?;
        Ok(Transformed::yes(Arc::new(streams) as Plan))
    };
    Ok(plan.transform_up(replace)?.data)
}

/// Its state must be of a fixed size for each group, since its memory is not counted.
fn is_suited(aggregate: &AggregateExec) -> bool {
    let (schema, properties) = (aggregate.schema(), aggregate.properties());
    let by_program = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    let is_small = |kind: &DataType| kind.is_primitive() || *kind == DataType::Boolean;
    *aggregate.mode() == AggregateMode::Partial
        && aggregate.group_expr().is_single()
        && aggregate.group_expr().expr().len() == 1
        && *schema.field(0).data_type() == by_program
        && schema.fields().iter().skip(1).all(|state| is_small(state.data_type()))
        && aggregate
            .aggr_expr()
            .iter()
            .all(|f| f.groups_accumulator_supported() && f.order_bys().is_empty())
        && properties.output_ordering().is_none()
        && matches!(
            properties.partitioning,
            Partitioning::UnknownPartitioning(_) | Partitioning::RoundRobinBatch(_)
        )
}

#[derive(Debug)]
struct Partition {
    aggregate: AggregateExec,
    partition: usize,
}

impl PartitionStream for Partition {
    fn schema(&self) -> &arrow::datatypes::SchemaRef {
        self.aggregate.properties().eq_properties.schema()
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (aggregate, partition) = (self.aggregate.clone(), self.partition);
        let rows = async move {
            let mut input = aggregate.input().execute(partition, context)?;
            let accumulators = aggregate.aggr_expr().iter().map(|f| f.create_groups_accumulator());
            let mut groups = Groups {
                keys: Vec::new(),
                numbers: HashMap::default(),
                accumulators: accumulators.try_collect()?,
            };
            while let Some(rows) = input.try_next().await? {
                groups.add(&aggregate, &rows)?;
            }
            groups.finish(&aggregate)
        };
        Box::pin(RecordBatchStreamAdapter::new(self.schema().clone(), stream::once(rows)))
    }
}

struct Groups {
    keys: Vec<Option<String>>,
    /// Positions in `keys`.
    numbers: HashMap<String, usize>,
    accumulators: Vec<Box<dyn GroupsAccumulator>>,
}

impl Groups {
    fn number(&mut self, key: Option<&str>) -> usize {
        let known = match key {
            Some(key) => self.numbers.get(key).copied(),
            None => self.keys.iter().position(Option::is_none),
        };
        known.unwrap_or_else(|| {
            self.numbers.extend(key.map(|key| (key.into(), self.keys.len())));
            self.keys.push(key.map(Into::into));
            self.keys.len() - 1
        })
    }

    fn add(&mut self, aggregate: &AggregateExec, rows: &RecordBatch) -> Result<()> {
        let evaluate =
            |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(rows)?.into_array(rows.num_rows());
        let keys = evaluate(&aggregate.group_expr().expr()[0].0)?;
        let keys = keys.as_dictionary::<Int32Type>();
        let values = keys.values().as_string::<i32>();
        let mut known = vec![usize::MAX; values.offsets().len()];
        let mut number = |key: Option<i32>| {
            let known = &mut known[key.map_or(0, |key| key as usize + 1)];
            if *known == usize::MAX {
                let key = key.map(|key| key as usize).filter(|&key| values.is_valid(key));
                *known = self.number(key.map(|key| values.value(key)));
            }
            *known
        };
        let numbers: Vec<usize> = match keys.keys().nulls() {
            None => keys.keys().values().iter().map(|&key| number(Some(key))).collect(),
            Some(_) => keys.keys().iter().map(number).collect(),
        };
        let functions = aggregate.aggr_expr().iter().zip(aggregate.filter_expr());
        for ((function, filter), accumulator) in functions.zip(&mut self.accumulators) {
            let arguments: Vec<ArrayRef> =
                function.expressions().iter().map(evaluate).try_collect()?;
            let filter = filter.as_ref().map(evaluate).transpose()?;
            let filter = filter.as_ref().map(|passes| passes.as_boolean());
            accumulator.update_batch(&arguments, &numbers, filter, self.keys.len())?;
        }
        Ok(())
    }

    fn finish(mut self, aggregate: &AggregateExec) -> Result<RecordBatch> {
        let schema = aggregate.schema();
        let mut columns = vec![cast(&StringArray::from(self.keys), schema.field(0).data_type())?];
        for accumulator in &mut self.accumulators {
            columns.extend(accumulator.state(EmitTo::All)?);
        }
        Ok(RecordBatch::try_new(schema, columns)?)
    }
}
