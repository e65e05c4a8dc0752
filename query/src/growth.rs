//! Keeps functions from making huge values, which DataFusion's memory limit does not see.
//!
//! Each function that can return much more than it is given is asked first how much that could be.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, max};
use arrow::datatypes::{DataType, FieldRef, Int64Type};
use datafusion::common::{DFSchema, Result, resources_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, Operator, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility, binary_expr,
};
use datafusion::sql::sqlparser::ast::BinaryOperator;

/// The most that one call may return for a batch of rows.
const MOST_BYTES: u128 = 256 << 20;
/// A constant is later copied for each row of a batch, so it counts as this many.
const ROWS_FOR_CONSTANT: usize = 1024;

/// How a function's result grows with its arguments.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Growth {
    /// At most twice all of them.
    Sum,
    /// The first, times the length of this one.
    TimesLength(usize),
    /// The first, times the second's value.
    TimesCount,
    /// The second's value, in characters.
    ToCount,
}

const FUNCTIONS: [(&str, Growth); 11] = [
    ("concat", Growth::Sum),
    ("concat_ws", Growth::Sum),
    ("encode", Growth::Sum),
    ("array_concat", Growth::Sum),
    ("overlay", Growth::Sum),
    ("replace", Growth::TimesLength(2)),
    ("regexp_replace", Growth::TimesLength(2)),
    ("array_to_string", Growth::TimesLength(1)),
    ("repeat", Growth::TimesCount),
    ("lpad", Growth::ToCount),
    ("rpad", Growth::ToCount),
];
/// Each makes a list of any length that it is asked for.
const WITHDRAWN: [&str; 4] = ["array_repeat", "array_resize", "range", "generate_series"];

pub(crate) fn install(state: &mut SessionState) -> Result<()> {
    for (name, growth) in FUNCTIONS {
        state.register_udf(Arc::new(Guarded { original: state.udf(name)?, growth }.into()))?;
    }
    WITHDRAWN.into_iter().try_for_each(|name| state.deregister_udf(name).map(drop))?;
    state.register_expr_planner(Arc::new(Joined(Signature::any(1, Volatility::Immutable))))
}

fn check(growth: Growth, call: &ScalarFunctionArgs) -> Result<()> {
    let is_constant = |value: &ColumnarValue| matches!(value, ColumnarValue::Scalar(_));
    let rows = if call.args.iter().all(is_constant) { ROWS_FOR_CONSTANT } else { call.number_rows }
        as u128;
    let greatest = |value: &ColumnarValue, is_length: bool| -> Result<u128> {
        let values = value.to_array(1)?;
        let numbers = cast(&if is_length { length(&values)? } else { values }, &DataType::Int64)?;
        Ok(max(numbers.as_primitive::<Int64Type>()).unwrap_or(0).max(1) as u128)
    };
    let bytes = |value: &ColumnarValue| match value {
        ColumnarValue::Scalar(value) => rows * value.size() as u128,
        // Views can all point at the same text.
        ColumnarValue::Array(values) => match values.as_string_view_opt() {
            Some(views) => rows + views.total_bytes_len() as u128,
            None => rows + values.to_data().get_slice_memory_size().unwrap_or(0) as u128,
        },
    };
    let most = match (growth, &call.args[..]) {
        (Growth::TimesLength(at), all @ [first, ..]) if at < all.len() => {
            bytes(first) * greatest(&all[at], true).unwrap_or(1)
        }
        (Growth::TimesCount, [first, count]) => {
            bytes(first).saturating_mul(greatest(count, false)?)
        }
        (Growth::ToCount, [_, count, ..]) => rows * 4 * greatest(count, false)?,
        (_, all) => 2 * all.iter().map(bytes).sum::<u128>(),
    };
    if most > MOST_BYTES { resources_err!("a function would return too much") } else { Ok(()) }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Guarded {
    original: Arc<ScalarUDF>,
    growth: Growth,
}

impl ScalarUDFImpl for Guarded {
    fn name(&self) -> &str {
        self.original.name()
    }

    fn aliases(&self) -> &[String] {
        self.original.aliases()
    }

    fn signature(&self) -> &Signature {
        self.original.signature()
    }

    fn coerce_types(&self, arguments: &[DataType]) -> Result<Vec<DataType>> {
        self.original.coerce_types(arguments)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        self.original.return_type(arguments)
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        self.original.return_field_from_args(arguments)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check(self.growth, &call)?;
        self.original.invoke_with_args(call)
    }
}

/// Plans `a || b` on text as itself, inside a function that only looks at the size of the result.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Joined(Signature);

impl ExprPlanner for Joined {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        let is_list = |side: &Expr| side.get_type(schema).is_ok_and(|kind| kind.is_nested());
        if expr.op != BinaryOperator::StringConcat || is_list(&expr.right) {
            return Ok(PlannerResult::Original(expr));
        }
        let joined = binary_expr(expr.left, Operator::StringConcat, expr.right);
        Ok(PlannerResult::Planned(ScalarUDF::from(self.clone()).call(vec![joined])))
    }
}

impl ScalarUDFImpl for Joined {
    fn name(&self) -> &str {
        "joined"
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        Ok(arguments[0].schema_name().to_string())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(arguments[0].clone())
    }

    fn invoke_with_args(&self, mut call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        check(Growth::Sum, &call).map(|()| call.args.remove(0))
    }
}
