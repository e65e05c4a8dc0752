//! Where our SQL differs from DataFusion's: it cannot wrap an integer, write, or exhaust the process.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, binary_expr};
use datafusion::prelude::{SQLOptions, SessionContext, cast};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Select, TableFactor, Visit, Visitor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::wide_sum::WideSum;

/// Planning recurses over each operator and cannot be interrupted. Lists of values are cheap.
const MOST_TOKENS: usize = 5000;

pub(crate) fn install(state: &mut SessionState) -> Result<()> {
    state.register_udaf(WideSum::function())?;
    state.register_expr_planner(Arc::new(WideArithmetic))?;
    crate::growth::install(state)?;
    crate::arguments::install(state)?;
    // A physical plan names the server's files.
    state.config_mut().options_mut().explain.logical_plan_only = true;
    Ok(())
}

pub(crate) fn check_length(sql: &str) -> Result<()> {
    let is_structure = |token: &&Token| {
        !matches!(
            token,
            Token::Whitespace(_) | Token::Comma | Token::Number(..) | Token::SingleQuotedString(_)
        )
    };
    // The parser reports what the tokenizer refuses.
    let tokens = || Tokenizer::new(&GenericDialect, sql).tokenize().unwrap_or_default();
    if sql.len() > MOST_TOKENS && tokens().iter().filter(is_structure).count() > MOST_TOKENS {
        return plan_err!(
            "the query has over {MOST_TOKENS} names and operators: use IN (…) for a long list"
        );
    }
    Ok(())
}

pub(crate) async fn plan(context: &SessionContext, sql: &str) -> Result<LogicalPlan> {
    check_length(sql)?;
    let state = context.state();
    plan_statement(&state, state.sql_to_statement(sql, &Default::default())?).await
}

pub(crate) async fn plan_statement(
    state: &SessionState,
    statement: Statement,
) -> Result<LogicalPlan> {
    let mut inner = &statement;
    while let Statement::Explain(explain) = inner {
        inner = &explain.statement;
    }
    if let Statement::Statement(inner) = inner
        && let ControlFlow::Break(clause) = inner.visit(&mut Unheeded)
    {
        return plan_err!("{clause} is not supported");
    }
    let read_only =
        SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).with_allow_statements(false);
    let plan = state.statement_to_plan(statement).await?;
    read_only.verify_plan(&plan)?;
    match plan {
        LogicalPlan::Analyze(_) => plan_err!("EXPLAIN ANALYZE is not supported"),
        _ => Ok(plan),
    }
}

/// Finds the clauses that DataFusion parses and then leaves out.
struct Unheeded;

impl Visitor for Unheeded {
    type Break = &'static str;

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Self::Break> {
        select
            .prewhere
            .as_ref()
            .map_or(ControlFlow::Continue(()), |_| ControlFlow::Break("PREWHERE"))
    }

    fn pre_visit_table_factor(&mut self, table: &TableFactor) -> ControlFlow<Self::Break> {
        match table {
            TableFactor::Table { sample: Some(_), .. } => ControlFlow::Break("SAMPLE"),
            _ => ControlFlow::Continue(()),
        }
    }
}

/// Integers would wrap in their own type. So they are added and multiplied as decimals, which they
/// stay if both are unsigned, as in `post - pre`. Otherwise the result is a `BIGINT` or an error.
#[derive(Debug)]
struct WideArithmetic;

impl ExprPlanner for WideArithmetic {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        let op = match expr.op {
            BinaryOperator::Plus => Operator::Plus,
            BinaryOperator::Minus => Operator::Minus,
            BinaryOperator::Multiply => Operator::Multiply,
            BinaryOperator::Divide => Operator::Divide,
            _ => return Ok(PlannerResult::Original(expr)),
        };
        let integer = |side: &Expr| side.get_type(schema).ok().filter(DataType::is_integer);
        // The right side first: in a long sum the left is all that came before.
        let Some(kinds) =
            integer(&expr.right).and_then(|right| Some([integer(&expr.left)?, right]))
        else {
            return Ok(PlannerResult::Original(expr));
        };
        if op == Operator::Divide {
            // With one side signed and one of 64 unsigned bits, the quotient would have a fraction.
            let is_natural = |(side, kind): (&Expr, &DataType)| {
                kind.is_unsigned_integer()
                    || matches!(side.as_literal(), Some(ScalarValue::Int64(Some(0..))))
            };
            let is_unsigned = kinds.contains(&DataType::UInt64)
                && [&expr.left, &expr.right].into_iter().zip(&kinds).all(is_natural);
            let kind = if is_unsigned { DataType::UInt64 } else { DataType::Int64 };
            return Ok(PlannerResult::Planned(
                cast(expr.left, kind.clone()) / cast(expr.right, kind),
            ));
        }
        let [left, right] =
            [expr.left, expr.right].map(|side| cast(side, DataType::Decimal128(20, 0)));
        let wide = binary_expr(left, op, right);
        let stays_wide =
            kinds.iter().all(DataType::is_unsigned_integer) || kinds.contains(&DataType::UInt64);
        Ok(PlannerResult::Planned(if stays_wide { wide } else { cast(wide, DataType::Int64) }))
    }
}
