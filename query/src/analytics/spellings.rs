//! The SQL of `/api/v1/query`: one query with a limit, in which ClickHouse's common spellings work.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::{DataFusionError, Result, plan_datafusion_err, plan_err};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident,
    LimitClause, Select, SelectItem, TableFactor, UnaryOperator, Value, VisitMut, VisitorMut,
    visit_expressions_mut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use itertools::Itertools;
use slotflow_chain::Commitment;

use crate::{Answer, Engine, Running, dialect};

const MOST_ROWS: u64 = 10_000;

/// Names, and what they stand for. A parameter, as in `quantile(0.9)(fee)`, follows the arguments.
/// Each argument is used once, so that nesting cannot make a query grow.
const SPELLINGS: [(&str, &str); 36] = [
    ("uniq uniqExact uniqCombined countDistinct", "count(DISTINCT $1)"),
    ("uniq uniqExact uniqCombined countDistinct", "count(DISTINCT struct($1, $2))"),
    ("countIf", "count(*) FILTER (WHERE CAST($1 AS BOOLEAN))"),
    ("sumIf", "coalesce(sum($1) FILTER (WHERE CAST($2 AS BOOLEAN)), 0)"),
    ("avgIf", "avg($1) FILTER (WHERE CAST($2 AS BOOLEAN))"),
    ("minIf", "min($1) FILTER (WHERE CAST($2 AS BOOLEAN))"),
    ("maxIf", "max($1) FILTER (WHERE CAST($2 AS BOOLEAN))"),
    ("uniqIf uniqExactIf", "count(DISTINCT $1) FILTER (WHERE CAST($2 AS BOOLEAN))"),
    ("quantile quantileExact quantileTDigest", "percentile_cont(CAST($1 AS DOUBLE), $2)"),
    ("median quantile", "percentile_cont(CAST($1 AS DOUBLE), 0.5)"),
    ("any", "min($1)"),
    ("argMin", "first_value($1 ORDER BY $2)"),
    ("argMax", "first_value($1 ORDER BY $2 DESC NULLS LAST)"),
    ("groupArray", "array_agg($1)"),
    ("if", "CASE WHEN CAST($1 AS BOOLEAN) THEN $2 ELSE $3 END"),
    ("intDiv", "CAST($1 AS BIGINT) / CAST($2 AS BIGINT)"),
    ("has", "array_has($1, $2)"),
    ("toString", "CAST($1 AS TEXT)"),
    ("toFloat64", "CAST($1 AS DOUBLE)"),
    ("toInt64", "CAST($1 AS BIGINT)"),
    ("toUInt64", "CAST($1 AS BIGINT UNSIGNED)"),
    ("today", "current_date()"),
    ("yesterday", "current_date() - INTERVAL '1 day'"),
    ("toDateTime fromUnixTimestamp", "to_timestamp_seconds(to_unixtime($1))"),
    ("toUnixTimestamp", "to_unixtime($1)"),
    ("toDate", "CAST(to_timestamp_seconds(to_unixtime($1)) AS DATE)"),
    ("toStartOfMinute", "date_trunc('minute', to_timestamp_seconds(to_unixtime($1)))"),
    ("toStartOfHour", "date_trunc('hour', to_timestamp_seconds(to_unixtime($1)))"),
    ("toStartOfDay", "date_trunc('day', to_timestamp_seconds(to_unixtime($1)))"),
    (
        "toStartOfWeek",
        "CAST(date_bin('7 days', to_timestamp_seconds(to_unixtime($1)), '1970-01-04') AS DATE)",
    ),
    ("toStartOfMonth", "CAST(date_trunc('month', to_timestamp_seconds(to_unixtime($1))) AS DATE)"),
    ("toHour", "date_part('hour', to_timestamp_seconds(to_unixtime($1)))"),
    ("toDayOfWeek", "(date_part('dow', to_timestamp_seconds(to_unixtime($1))) + 6) % 7 + 1"),
    ("toDayOfMonth", "date_part('day', to_timestamp_seconds(to_unixtime($1)))"),
    ("toMonth", "date_part('month', to_timestamp_seconds(to_unixtime($1)))"),
    ("toYear", "date_part('year', to_timestamp_seconds(to_unixtime($1)))"),
];

impl Engine {
    /// Answers one query of the analytics API's SQL.
    pub fn analytics_sql(self: &Arc<Self>, sql: String, commitment: Commitment) -> Running<Answer> {
        let engine = self.clone();
        self.limited(async move {
            let mut state = engine.planner.for_analytics.clone();
            state.mark_start_execution();
            engine.answer(dialect::plan_statement(&state, parse(&sql)?).await?, commitment).await
        })
    }
}

/// A query on one line, with single spaces in place of its comments and other spaces.
pub fn without_comments(sql: &str) -> String {
    let tokens = Tokenizer::new(&GenericDialect, sql).with_unescape(false).tokenize();
    let is_space = |token: &Token| matches!(token, Token::Whitespace(_));
    let tokens = tokens.unwrap_or_default();
    tokens.split(is_space).filter(|run| !run.is_empty()).map(|run| run.iter().join("")).join(" ")
}

fn parse(sql: &str) -> Result<Statement> {
    dialect::check_length(sql)?;
    let statements = Parser::parse_sql(&GenericDialect, sql)?.into_iter().exactly_one();
    let Ok(ast::Statement::Query(mut query)) = statements else {
        return plan_err!("there must be one statement, which begins with SELECT or WITH");
    };
    let limit = match &query.limit_clause {
        Some(LimitClause::LimitOffset { limit, .. }) => limit.as_ref(),
        Some(LimitClause::OffsetCommaLimit { limit, .. }) => Some(limit),
        None => None,
    };
    if !matches!(limit.map(|limit| limit.to_string().parse()), Some(Ok(..=MOST_ROWS))) {
        return plan_err!("the query must end with a LIMIT of at most {MOST_ROWS}");
    }
    match query.visit(&mut Respelling) {
        ControlFlow::Break(error) => Err(error),
        _ => Ok(Statement::Statement(ast::Statement::Query(query).into())),
    }
}

struct Respelling;

impl VisitorMut for Respelling {
    type Break = DataFusionError;

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Self::Break> {
        match table {
            TableFactor::Table { args: Some(_), .. } | TableFactor::Function { .. } => {
                ControlFlow::Break(plan_datafusion_err!("table functions are not allowed"))
            }
            _ => ControlFlow::Continue(()),
        }
    }

    /// A column without a name is named as it was written.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Self::Break> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && !matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_))
            {
                let alias = Ident::with_quote('"', expr.to_string());
                *item = SelectItem::ExprWithAlias { expr: take(expr), alias };
            }
        }
        select.selection.iter_mut().try_for_each(as_truth)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Self::Break> {
        use BinaryOperator::{And, Divide, Eq, NotEq, Or};
        match expr {
            Expr::Function(function) => {
                if let Some((template, arguments)) = spelling(function) {
                    *expr = fill(template, arguments.into_iter().map(take).collect())?;
                }
            }
            Expr::BinaryOp { left, op: Divide, .. } => {
                **left = fill("CAST($1 AS DOUBLE)", vec![take(left)])?;
            }
            Expr::BinaryOp { left, op: And | Or, right } => {
                [&mut **left, right].into_iter().try_for_each(as_truth)?;
            }
            Expr::BinaryOp { left, op: Eq | NotEq, right } => {
                if matches!(&**right, Expr::Value(it) if matches!(it.value, Value::Boolean(_))) {
                    as_truth(left)?;
                }
            }
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => as_truth(expr)?,
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

fn take(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, Expr::value(Value::Null))
}

/// Lets a column of 0 and 1, as `success` is, stand as a condition.
fn as_truth(expr: &mut Expr) -> ControlFlow<DataFusionError> {
    if let Expr::Identifier(_) | Expr::CompoundIdentifier(_) = expr {
        *expr = fill("CAST($1 AS BOOLEAN)", vec![take(expr)])?;
    }
    ControlFlow::Continue(())
}

/// The template for a plain call of one of ClickHouse's functions, and its arguments.
fn spelling(function: &mut Function) -> Option<(&'static str, Vec<&mut Expr>)> {
    let Function { name, args, parameters, filter: None, over: None, null_treatment: None, .. } =
        function
    else {
        return None;
    };
    let (name, mut arguments) = (name.to_string(), Vec::new());
    for list in [args, parameters] {
        let FunctionArguments::List(list) = list else { continue };
        (list.duplicate_treatment.is_none() && list.clauses.is_empty()).then_some(())?;
        for argument in &mut list.args {
            let FunctionArg::Unnamed(FunctionArgExpr::Expr(argument)) = argument else {
                return None;
            };
            arguments.push(argument);
        }
    }
    let (_, template) = SPELLINGS.iter().find(|(names, template)| {
        names.split(' ').any(|own| own.eq_ignore_ascii_case(&name))
            && template.matches('$').count() == arguments.len()
    })?;
    Some((template, arguments))
}

fn fill(template: &str, mut arguments: Vec<Expr>) -> ControlFlow<DataFusionError, Expr> {
    let parser = Parser::new(&GenericDialect).try_with_sql(template);
    let mut filled = match parser.and_then(|mut parser| parser.parse_expr()) {
        Ok(filled) => filled,
        Err(error) => return ControlFlow::Break(error.into()),
    };
    visit_expressions_mut(&mut filled, |expr| {
        if let Expr::Value(value) = expr
            && let Value::Placeholder(name) = &value.value
            && let Ok(position @ 1..) = name[1..].parse::<usize>()
        {
            *expr = take(&mut arguments[position - 1]);
        }
        ControlFlow::Continue(())
    })?;
    ControlFlow::Continue(filled)
}
