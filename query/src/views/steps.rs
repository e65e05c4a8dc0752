//! Filters and projections, compiled once. A row that cannot be worked out holds up no other.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{Field, Int64Type, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal};
use datafusion::physical_plan::PhysicalExpr;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone)]
pub(super) enum Step {
    Filter(Arc<dyn PhysicalExpr>),
    /// Columns after the first `inputs` are carried along.
    Project {
        columns: Vec<Arc<dyn PhysicalExpr>>,
        inputs: usize,
    },
}

/// The rows that could not be worked out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Failures {
    /// How many.
    pub rows: i64,
    /// Why the latest failed.
    pub cause: String,
}

impl Failures {
    /// The cause for what the key-value store cannot hold.
    pub const TOO_LONG: &str =
        "a group's key, a distinct value or a row of a view without groups is over 65 kB";

    /// Adds some, or with a negative number takes them back.
    pub fn add(&mut self, rows: i64, cause: &str) {
        self.rows += rows;
        if rows > 0 {
            self.cause = cause.into();
        }
    }
}

/// Columns without names, of which there may be none.
pub(super) fn batch(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields = columns.iter().map(|column| Field::new("", column.data_type().clone(), true));
    let schema = Schema::new(fields.collect::<Vec<_>>()).into();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema, columns, &options)?)
}

/// The last column, where that has a number for each row.
pub(super) fn carried(rows: &RecordBatch) -> &[i64] {
    rows.column(rows.num_columns() - 1).as_primitive::<Int64Type>().values()
}

impl Step {
    /// Whether every row comes out of it, without fail.
    pub(super) fn only_picks(&self) -> bool {
        matches!(self, Self::Project { columns, .. } if columns.iter().all(|column| column.is::<Column>()))
    }

    /// Whether it does no more than pick columns, or compare one with a value.
    pub(super) fn is_quick(&self) -> bool {
        let Self::Filter(condition) = self else { return self.only_picks() };
        let comparison = condition.downcast_ref::<BinaryExpr>();
        comparison.is_some_and(|it| {
            it.op().supports_propagation() && it.left().is::<Column>() && it.right().is::<Literal>()
        })
    }

    /// Gives `failed` each row that is left out because of an error.
    pub(super) fn apply(
        &self,
        rows: &RecordBatch,
        failed: &mut dyn FnMut(&RecordBatch, String),
    ) -> Result<RecordBatch> {
        let half = rows.num_rows() / 2;
        match self.apply_to_all(rows) {
            Err(error) if rows.num_rows() == 1 => {
                failed(rows, error.strip_backtrace());
                self.apply_to_all(&rows.slice(0, 0))
            }
            Err(_) if half > 0 => {
                let first = self.apply(&rows.slice(0, half), failed)?;
                let second = self.apply(&rows.slice(half, rows.num_rows() - half), failed)?;
                Ok(concat_batches(&first.schema(), [&first, &second])?)
            }
            result => result,
        }
    }

    fn apply_to_all(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let evaluate =
            |expr: &Arc<dyn PhysicalExpr>| expr.evaluate(rows)?.into_array(rows.num_rows());
        match self {
            Self::Filter(condition) => {
                Ok(filter_record_batch(rows, evaluate(condition)?.as_boolean())?)
            }
            Self::Project { columns, inputs } => {
                let carried = rows.columns()[*inputs..].iter().cloned().map(Ok);
                batch(
                    columns.iter().map(evaluate).chain(carried).collect::<Result<_>>()?,
                    rows.num_rows(),
                )
            }
        }
    }
}
