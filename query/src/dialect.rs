//! Where our SQL differs from DataFusion's: it cannot wrap an integer, write, or exhaust the process.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{ExprSchemable, LogicalPlan};
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext, cast};
use datafusion::sql::sqlparser::ast::BinaryOperator;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::wide_sum::WideSum;

/// Planning recurses over each operator and cannot be interrupted. Lists of values are cheap.
const MOST_TOKENS: usize = 5000;
/// Each makes a value of any size that it is asked for, outside the memory limit.
const UNBOUNDED_FUNCTIONS: [&str; 7] =
    ["lpad", "rpad", "repeat", "array_repeat", "array_resize", "range", "generate_series"];

pub(crate) fn install(state: &mut SessionState) -> Result<()> {
    state.register_udaf(WideSum::function())?;
    state.register_expr_planner(Arc::new(WideArithmetic))?;
    for name in UNBOUNDED_FUNCTIONS {
        state.deregister_udf(name)?;
    }
    // A physical plan names the server's files.
    state.config_mut().options_mut().explain.logical_plan_only = true;
    Ok(())
}

pub(crate) async fn plan(context: SessionContext, sql: &str) -> Result<DataFrame> {
    let is_structure = |token: &&Token| {
        !matches!(
            token,
            Token::Whitespace(_) | Token::Comma | Token::Number(..) | Token::SingleQuotedString(_)
        )
    };
    // The parser reports what the tokenizer refuses.
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize().unwrap_or_default();
    if tokens.iter().filter(is_structure).count() > MOST_TOKENS {
        return plan_err!(
            "the query has over {MOST_TOKENS} names and operators: use IN (…) for a long list"
        );
    }
    let read_only =
        SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let frame = context.sql_with_options(sql, read_only).await?;
    match frame.logical_plan() {
        LogicalPlan::Analyze(_) => plan_err!("EXPLAIN ANALYZE is not supported"),
        _ => Ok(frame),
    }
}

/// Arithmetic on two unsigned columns, such as `fee - compute_units`, would wrap in their type.
#[derive(Debug)]
struct WideArithmetic;

impl ExprPlanner for WideArithmetic {
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        if matches!(
            expr.op,
            BinaryOperator::Plus | BinaryOperator::Minus | BinaryOperator::Multiply
        ) && [&expr.left, &expr.right]
            .iter()
            .all(|side| side.get_type(schema).is_ok_and(|kind| kind.is_unsigned_integer()))
        {
            [expr.left, expr.right] =
                [expr.left, expr.right].map(|side| cast(side, DataType::Decimal128(20, 0)));
        }
        Ok(PlannerResult::Original(expr))
    }
}
