//! Aggregate functions in ClickHouse's dialect.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr::{AggregateFunction, AggregateFunctionParams};

use super::Translator;

impl Translator {
    pub(super) fn aggregate(&self, call: &Expr, has_keys: bool) -> Option<String> {
        let (name, params) = match call {
            Expr::Alias(alias) => return self.aggregate(&alias.expr, has_keys),
            Expr::AggregateFunction(AggregateFunction { func, params }) => (func.name(), params),
            _ => return None,
        };
        let AggregateFunctionParams { args, distinct, filter, order_by, null_treatment: None } =
            params
        else {
            return None;
        };
        let (argument, percentile) = match (name, &args[..], &order_by[..]) {
            ("percentile_cont", [argument, share], []) => match share.as_literal()? {
                ScalarValue::Float64(Some(share @ 0.0..=1.0)) => (argument, format!("({share})")),
                _ => return None,
            },
            (_, [argument], []) => (argument, String::new()),
            _ => return None,
        };
        let kind = self.kind(argument)?;
        let (function, can_be_null) = match (name, distinct, &kind) {
            ("count", false, _) => ("count", false),
            ("count", true, _) => ("uniqExact", false),
            (
                "sum",
                false,
                DataType::Decimal128(..) | DataType::Decimal256(..) | DataType::Float64,
            ) => ("sum", true),
            ("percentile_cont", false, DataType::Float64) => ("quantileExactInclusive", true),
            ("avg", false, DataType::Float64) => ("avg", true),
            ("min" | "bool_and", ..) => ("min", true),
            ("max" | "bool_or", ..) => ("max", true),
            _ => return None,
        };
        // ClickHouse gives zero for no rows, and every group has a row unless it is filtered.
        let or_null = if can_be_null && (!has_keys || filter.is_some()) { "OrNull" } else { "" };
        let value = self.key(argument)?;
        Some(match filter {
            None => format!("{function}{or_null}{percentile}({value})"),
            Some(filter) => {
                format!(
                    "{function}{or_null}If{percentile}({value}, ifNull({}, 0))",
                    self.expr(filter)?
                )
            }
        })
    }
}
