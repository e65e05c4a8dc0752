//! Conditions on the columns of a view or a table, as readers and subscribers give them.

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, RecordBatch, Scalar, StringArray,
};
use arrow::compute::kernels::cmp;
use arrow::compute::{CastOptions, and, cast_with_options, filter, filter_record_batch};
use arrow::datatypes::Schema;
use datafusion::common::{Result, plan_datafusion_err};
use itertools::Itertools;

/// How a column must compare with a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Comparison {
    Eq,
    Gt,
    Gte,
    Lt,
    Lte,
}

/// A condition on the column at a position. The value is of the column's type.
#[derive(Debug, Clone)]
pub struct Condition {
    pub(super) column: usize,
    pub(super) comparison: Comparison,
    pub(super) value: ArrayRef,
}

pub(super) fn position(schema: &Schema, name: &str) -> Result<usize> {
    let names = || schema.fields().iter().map(|field| field.name()).join(", ");
    schema
        .index_of(name)
        .map_err(|_| plan_datafusion_err!("there is no column {name:?}, only {}", names()))
}

impl Condition {
    /// From a column's name, with `.gt`, `.gte`, `.lt` or `.lte` after it unless it must be equal, and a value.
    pub fn parse(schema: &Schema, key: &str, text: &str) -> Result<Self> {
        use Comparison::{Eq, Gt, Gte, Lt, Lte};
        let mut suffixes = [(".gt", Gt), (".gte", Gte), (".lt", Lt), (".lte", Lte)].into_iter();
        let found =
            suffixes.find_map(|(suffix, comparison)| Some((key.strip_suffix(suffix)?, comparison)));
        let (name, comparison) = found.unwrap_or((key, Eq));
        let (column, exact) =
            (position(schema, name)?, CastOptions { safe: false, ..CastOptions::default() });
        let value = cast_with_options(
            &StringArray::from(vec![text]),
            schema.field(column).data_type(),
            &exact,
        );
        let value =
            value.map_err(|_| plan_datafusion_err!("{text:?} is not a value of `{name}`"))?;
        Ok(Self { column, comparison, value })
    }
}

/// The rows that meet all conditions, and their part of a column that goes with them.
pub(super) fn select<T: ArrowPrimitiveType>(
    conditions: &[Condition],
    rows: &RecordBatch,
    beside: &PrimitiveArray<T>,
) -> Result<(RecordBatch, PrimitiveArray<T>)> {
    let test = |Condition { column, comparison, value }: &Condition| {
        let compare = match comparison {
            Comparison::Eq => cmp::eq,
            Comparison::Gt => cmp::gt,
            Comparison::Gte => cmp::gt_eq,
            Comparison::Lt => cmp::lt,
            Comparison::Lte => cmp::lt_eq,
        };
        compare(rows.column(*column), &Scalar::new(value))
    };
    match conditions.iter().map(test).reduce(|a, b| and(&a?, &b?)).transpose()? {
        Some(passes) => Ok((
            filter_record_batch(rows, &passes)?,
            filter(beside, &passes)?.as_primitive().clone(),
        )),
        None => Ok((rows.clone(), beside.clone())),
    }
}
