//! Lowers `ORDER BY … LIMIT` and `row_number()` to top-ks.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    BinaryExpr, Expr, FetchType, Limit, LogicalPlan, Operator, SkipType, SortExpr,
};
use datafusion::physical_expr::expressions::{self, lit};
use itertools::Itertools;
use slotflow_operators::groups::{Codec, Form, Function, Reducer};

use super::compile::{Compiler, Relation, column, columns_of, refuse, types_of};
use super::functions;

/// The rows of a top-k are one state, which is written again when any of them changes.
const MOST_RANKED: usize = 10_000;

/// The rows that it skips, and the last that it takes.
fn bounds(limit: &Limit) -> Result<(usize, usize)> {
    match (limit.get_skip_type()?, limit.get_fetch_type()?) {
        (SkipType::Literal(skip), FetchType::Literal(Some(fetch))) => {
            Ok((skip, skip.saturating_add(fetch)))
        }
        _ => refuse("OFFSET without a LIMIT that is a number"),
    }
}

impl Compiler<'_> {
    /// The input of a filter, whose conditions may make a top-k of a `row_number()`.
    pub(super) fn ranked(&mut self, plan: &LogicalPlan, conditions: &[&Expr]) -> Result<Relation> {
        match plan {
            LogicalPlan::Projection(node)
                if node.expr.iter().all(|it| it.try_as_col().is_some()) =>
            {
                let input = self.ranked(&node.input, conditions)?;
                self.project(input, &node.expr, node.input.schema())
            }
            LogicalPlan::Window(node) => {
                let rank = columns_of(&node.schema).pop();
                let bound = |condition: &&Expr| {
                    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = condition else {
                        return None;
                    };
                    let (is_bound, limit) = (
                        matches!(op, Operator::Lt | Operator::LtEq | Operator::Eq),
                        right.as_literal()?,
                    );
                    limit
                        .to_string()
                        .parse()
                        .ok()
                        .filter(|_| is_bound && rank.as_ref() == Some(left))
                };
                let calls = node
                    .window_expr
                    .iter()
                    .map(|call| call.clone().unalias_nested().data)
                    .collect_vec();
                match (&calls[..], conditions.iter().filter_map(bound).min()) {
                    ([Expr::WindowFunction(call)], Some(most))
                        if call.fun.name() == "row_number" =>
                    {
                        self.top(
                            &node.input,
                            &call.params.partition_by,
                            &call.params.order_by,
                            most,
                        )
                    }
                    _ => self.relation(plan),
                }
            }
            _ => self.relation(plan),
        }
    }

    /// The rows of a sort after the first `skip`, up to the `last`.
    pub(super) fn sorted(
        &mut self,
        plan: &LogicalPlan,
        skip: usize,
        last: Option<usize>,
    ) -> Result<Relation> {
        let sort = match plan {
            LogicalPlan::Sort(sort) => sort,
            LogicalPlan::SubqueryAlias(alias) => return self.sorted(&alias.input, skip, last),
            LogicalPlan::Projection(node) => {
                let input = self.sorted(&node.input, skip, last)?;
                return self.project(input, &node.expr, node.input.schema());
            }
            LogicalPlan::Limit(limit) => {
                let (before, end) = bounds(limit)?;
                let last = last.map_or(end, |last| end.min(last.saturating_add(before)));
                return self.sorted(&limit.input, skip.saturating_add(before), Some(last));
            }
            _ => return refuse("LIMIT without ORDER BY"),
        };
        let (schema, width) = (plan.schema(), plan.schema().fields().len());
        let rows = match last.into_iter().chain(sort.fetch).min() {
            None => self.relation(&sort.input)?,
            Some(last) => {
                let mut rows = self.top(&sort.input, &[], &sort.expr, last)?;
                let is_past =
                    expressions::BinaryExpr::new(column(width), Operator::Gt, lit(skip as u64));
                rows = rows.filter(Arc::new(is_past));
                rows.project((0..width).map(column).collect())
            }
        };
        let place = |key: &SortExpr| {
            Some((schema.index_of_column(key.expr.try_as_col()?).ok()?, functions::options(key)))
        };
        Ok(Relation { order: sort.expr.iter().map_while(place).collect(), ..rows })
    }

    /// The first rows of each group, and after their columns their rank.
    fn top(
        &mut self,
        plan: &LogicalPlan,
        keys: &[Expr],
        order: &[SortExpr],
        most: usize,
    ) -> Result<Relation> {
        if most > MOST_RANKED {
            return refuse(format!("a top-k of over {MOST_RANKED} rows"));
        }
        let (input, schema) = (self.relation(plan)?, plan.schema());
        let (kind, arguments) = functions::least(order, &columns_of(schema), most, schema)?;
        let (key, inputs) =
            (Codec::ascending(types_of(keys, schema)?)?, [keys, &arguments].concat());
        let function = Function {
            kind,
            arguments: keys.len()..inputs.len(),
            filter: None,
            result: DataType::Null,
        };
        let reducer = Reducer { key, functions: vec![function], form: Form::Ranked };
        let rows = self.reduce(input, &inputs, schema, reducer)?;
        // A column that is also in the key is taken from there, so that a read can seek by it.
        let own = columns_of(schema).into_iter().zip(keys.len() + order.len()..);
        let own = own.map(|(own, at)| keys.iter().position(|key| *key == own).unwrap_or(at));
        Ok(rows.project(own.chain([inputs.len()]).map(column).collect()))
    }
}
