//! DataFusion's aggregate functions as accumulators.

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::{AggregateFunction, NullTreatment};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, ExprSchemable, SortExpr};
use datafusion::prelude::{cast, when};
use slotflow_operators::groups::{Codec, Function, Kind};

use super::compile::refuse;

pub(super) fn options(key: &SortExpr) -> SortOptions {
    SortOptions { descending: !key.asc, nulls_first: key.nulls_first }
}

/// The first `most` rows in an order. Rows that tie are in the order of `values`.
pub(super) fn least(
    order: &[SortExpr],
    values: &[Expr],
    most: usize,
    schema: &DFSchema,
) -> Result<(Kind, Vec<Expr>)> {
    let keys: Vec<_> =
        order.iter().cloned().chain(values.iter().map(|it| it.clone().sort(true, false))).collect();
    let column = |key: &SortExpr| Ok((key.expr.get_type(schema)?, options(key)));
    let codec = Codec::new(keys.iter().map(column).collect::<Result<_>>()?)?;
    Ok((Kind::Least { codec, most }, keys.into_iter().map(|key| key.expr).collect()))
}

/// Compiles a call, and adds the columns that it needs to `inputs`.
pub(super) fn compile(call: &Expr, schema: &DFSchema, inputs: &mut Vec<Expr>) -> Result<Function> {
    let Expr::AggregateFunction(AggregateFunction { func, params }) =
        call.clone().unalias_nested().data
    else {
        return refuse(format!("the aggregate {call}"));
    };
    let (name, args) = (func.name(), &params.args[..]);
    let mut required = args;
    let (kind, arguments) = match (name, args) {
        ("count" | "approx_distinct", _) if params.distinct || name != "count" => {
            let types = args.iter().map(|arg| arg.get_type(schema)).collect::<Result<Vec<_>>>()?;
            (Kind::Distinct(Codec::ascending(types)?), args.to_vec())
        }
        ("min" | "max" | "bool_and" | "bool_or", [value]) => least(
            &[value.clone().sort(["min", "bool_and"].contains(&name), false)],
            &[],
            1,
            schema,
        )?,
        _ if params.distinct => return refuse(format!("{name}(DISTINCT …)")),
        ("count", _) => (Kind::Count, Vec::new()),
        ("sum" | "avg", [value]) => {
            let (scale, value) = match value.get_type(schema)? {
                DataType::Decimal128(_, scale) | DataType::Decimal256(_, scale) => {
                    (Some(scale), value.clone())
                }
                kind if kind.is_numeric() => (None, cast(value.clone(), DataType::Float64)),
                kind => return refuse(format!("{name} of {kind}")),
            };
            (Kind::Sum { scale, is_mean: name == "avg" }, vec![value])
        }
        ("first_value" | "last_value", _) if params.order_by.is_empty() => {
            return refuse(format!(
                "{name} without an order, as in {name}(x ORDER BY slot, tx_index)"
            ));
        }
        ("first_value" | "last_value", _) => {
            if params.null_treatment != Some(NullTreatment::IgnoreNulls) {
                required = &[];
            }
            let turn =
                |key: &SortExpr| if name == "last_value" { key.reverse() } else { key.clone() };
            least(&params.order_by.iter().map(turn).collect::<Vec<_>>(), args, 1, schema)?
        }
        (
            "median" | "approx_median" | "percentile_cont" | "approx_percentile_cont",
            [value, rest @ ..],
        ) => {
            let share = rest.first().map_or(Some(0.5), |share| {
                match share.as_literal()?.cast_to(&DataType::Float64) {
                    Ok(ScalarValue::Float64(share @ Some(0.0..=1.0))) => share,
                    _ => None,
                }
            });
            let Some(share) = share else { return refuse("a percentile that is not from 0 to 1") };
            let is_descending = params.order_by.first().is_some_and(|key| !key.asc);
            let share = if is_descending { 1.0 - share } else { share };
            (Kind::Percentile(share), vec![cast(value.clone(), DataType::Float64)])
        }
        _ => return refuse(format!("the aggregate function {name}")),
    };
    // A row that the filter leaves out must not fail.
    let guard = |arg: &Expr| match &params.filter {
        Some(filter) if arg.try_as_col().is_none() => when(*filter.clone(), arg.clone()).end(),
        _ => Ok(arg.clone()),
    };
    let may_be_null = required.iter().filter(|arg| arg.nullable(schema).unwrap_or(true));
    let conditions = may_be_null.map(|arg| guard(arg).map(Expr::is_not_null));
    let conditions = params.filter.as_deref().cloned().map(Ok).into_iter().chain(conditions);
    let filter = conjunction(conditions.collect::<Result<Vec<_>>>()?);

    let first = inputs.len();
    inputs.extend(arguments.iter().map(guard).collect::<Result<Vec<_>>>()?);
    let arguments = first..inputs.len();
    inputs.extend(filter);
    let filter = Some(arguments.end).filter(|&position| position < inputs.len());
    Ok(Function { kind, arguments, filter, result: call.get_type(schema)? })
}
