//! The functions that reach into `args`: `arg`, `arg_int`, `arg_float`, `arg_bool` and `->>`.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array, StringViewArray,
};
use arrow::datatypes::{DataType, Decimal128Type, DecimalType};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use datafusion::prelude::cast;
use datafusion::sql::sqlparser::ast::BinaryOperator;
use slotflow_operators::decode::path::{self, Found};

const INTEGER: DataType = DataType::Decimal128(Decimal128Type::MAX_PRECISION, 0);

type Values<'v, 'j> = &'v mut dyn Iterator<Item = Option<Found<'j>>>;

pub(crate) fn install(state: &mut SessionState) -> Result<()> {
    let text = function("arg", DataType::Utf8View, |values| {
        Ok(Arc::new(values.map(|value| value.map(Found::text)).collect::<StringViewArray>()))
    });
    let others = [
        function("arg_int", INTEGER, integers),
        function("arg_float", DataType::Float64, |values| {
            Ok(Arc::new(values.map(|value| value?.parse()).collect::<Float64Array>()))
        }),
        function("arg_bool", DataType::Boolean, |values| {
            Ok(Arc::new(values.map(|value| value?.parse()).collect::<BooleanArray>()))
        }),
    ];
    for function in others.into_iter().chain([text.clone()]) {
        state.register_udf(function)?;
    }
    state.register_expr_planner(Arc::new(Arrows(text)))
}

fn function(
    name: &str,
    kind: DataType,
    build: fn(Values<'_, '_>) -> Result<ArrayRef>,
) -> Arc<ScalarUDF> {
    let run = move |arguments: &[ColumnarValue]| {
        let arrays = ColumnarValue::values_to_arrays(arguments)?;
        let pairs = arrays[0].as_string_view().iter().zip(arrays[1].as_string_view());
        build(&mut pairs.map(|(json, path)| path::first(json?, path?))).map(ColumnarValue::Array)
    };
    create_udf(name, vec![DataType::Utf8View; 2], kind, Volatility::Immutable, Arc::new(run)).into()
}

/// What is not an integer is null, and one that is too long is an error.
fn integers(values: Values<'_, '_>) -> Result<ArrayRef> {
    use std::num::IntErrorKind::{NegOverflow, PosOverflow};
    let integer = |value: Found<'_>| match value.text().parse::<i128>() {
        Err(error) if matches!(error.kind(), PosOverflow | NegOverflow) => Some(i128::MAX),
        parsed => parsed.ok(),
    };
    let integers = values.map(|value| integer(value?)).collect::<Decimal128Array>();
    if integers.validate_decimal_precision(Decimal128Type::MAX_PRECISION).is_err() {
        return datafusion::common::exec_err!(
            "an argument has over 38 digits: use arg_float or arg"
        );
    }
    Ok(Arc::new(integers.with_data_type(INTEGER)))
}

/// `->` and `->>` are both `arg`, since a nested value comes as JSON text.
#[derive(Debug)]
struct Arrows(Arc<ScalarUDF>);

impl ExprPlanner for Arrows {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        _: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        Ok(match expr.op {
            BinaryOperator::Arrow | BinaryOperator::LongArrow => PlannerResult::Planned(
                self.0.call(vec![expr.left, cast(expr.right, DataType::Utf8View)]),
            ),
            _ => PlannerResult::Original(expr),
        })
    }
}
