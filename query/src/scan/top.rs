//! Tells scans what the rest of a plan needs of them, which DataFusion does not.
//!
//! Under `ORDER BY slot DESC LIMIT 100` a scan can start at the newest block and stop early. In a
//! join by transaction, a signature or an account that narrows one table narrows the other too.

use arrow::array::RecordBatch;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{
    Expr, FetchType, Join, JoinType, LogicalPlan, SkipType, SortExpr, TableScan,
};

use super::{Predicate, TableAt};

/// These rows are held outside the memory limit, so there are no more than a result may have.
const MOST_ROWS: usize = 100_001;

/// Only the first `rows` rows that pass the scan's filters are needed.
#[derive(Debug, Clone)]
pub(crate) struct Top {
    pub(super) rows: usize,
    /// In terms of the table's columns. If it is empty, any rows will do.
    pub(super) order: Vec<SortExpr>,
}

impl Top {
    /// If the order begins with the slot, whether that is descending.
    pub(super) fn by_slot(&self) -> Option<bool> {
        self.order
            .first()
            .map_or(Some(false), |first| is_column(&first.expr, "slot").then_some(!first.asc))
    }

    /// Whether it then goes by transaction, in the same direction.
    pub(super) fn by_transaction(&self) -> bool {
        match &self.order[..] {
            [] | [_] => true,
            [first, second, ..] => is_column(&second.expr, "tx_index") && second.asc == first.asc,
        }
    }

    /// Takes chunks until enough rows have passed. No later chunk may sort before an earlier one.
    pub(super) async fn take<F: Future<Output = Result<Option<Vec<RecordBatch>>>>>(
        &self,
        predicate: &Predicate,
        mut next: impl FnMut(usize) -> F,
    ) -> Result<Vec<RecordBatch>> {
        let (mut taken, mut rows) = (Vec::new(), 0);
        while rows < self.rows
            && let Some(chunk) = next(self.rows - rows).await?
        {
            for batch in chunk {
                let passed = predicate.apply(batch)?;
                rows += passed.num_rows();
                taken.extend((passed.num_rows() > 0).then_some(passed));
            }
            tokio::task::yield_now().await;
        }
        Ok(taken)
    }
}

fn is_column(expr: &Expr, name: &str) -> bool {
    expr.try_as_col().is_some_and(|column| column.name == name)
}

pub(crate) fn add_hints(plan: LogicalPlan) -> Result<LogicalPlan> {
    let hint = |node: LogicalPlan| {
        let top = match &node {
            LogicalPlan::Sort(sort) => {
                sort.fetch.and_then(|rows| top(&sort.input, &sort.expr, rows))
            }
            LogicalPlan::Limit(limit) => match (limit.get_skip_type()?, limit.get_fetch_type()?) {
                (SkipType::Literal(skip), FetchType::Literal(Some(rows))) => {
                    top(&limit.input, &[], skip.saturating_add(rows))
                }
                _ => None,
            },
            LogicalPlan::Join(join) => {
                let mut others = joined_filters(join).into_iter();
                return node.map_children(|side| {
                    let joined = others.next().flatten();
                    change_table(side, joined.is_some(), |table| table.joined = joined.clone())
                });
            }
            _ => None,
        };
        change_table(node, top.is_some(), |table| table.top = top.clone())
    };
    Ok(plan.transform_down_with_subqueries(hint)?.data)
}

/// Changes the one table under `plan`.
fn change_table(
    plan: LogicalPlan,
    is_due: bool,
    change: impl Fn(&mut TableAt),
) -> Result<Transformed<LogicalPlan>> {
    if !is_due {
        return Ok(Transformed::no(plan));
    }
    plan.transform_down(|mut node| {
        if let LogicalPlan::TableScan(scan) = &mut node
            && let Some(mut table) = TableAt::of(scan).cloned()
        {
            change(&mut table);
            table.install(scan);
        }
        Ok(Transformed::yes(node))
    })
}

fn top(input: &LogicalPlan, order: &[SortExpr], rows: usize) -> Option<Top> {
    let (_, keys, is_exact) =
        down_to_scan(input, order.iter().map(|key| key.expr.clone()).collect())?;
    let order = order.iter().zip(keys).map(|(key, expr)| key.with_expr(expr)).collect();
    (is_exact && rows <= MOST_ROWS).then_some(Top { rows, order })
}

/// For each side, the table and filters of the other, if it needs only rows that match that one.
fn joined_filters(join: &Join) -> [Option<(slotflow_chain::tables::Table, Vec<Expr>)>; 2] {
    let (left_keys, right_keys) = join.on.iter().cloned().unzip();
    let sides = down_to_scan(&join.left, left_keys).zip(down_to_scan(&join.right, right_keys));
    let Some(((left, left_keys, _), (right, right_keys, _))) = sides else { return [None, None] };
    let is_on = |name: &str| {
        left_keys.iter().zip(&right_keys).any(|(a, b)| is_column(a, name) && is_column(b, name))
    };
    let filters = |scan: &TableScan, is_due: bool| {
        let is_due = is_due && is_on("slot") && is_on("tx_index");
        Some((TableAt::of(scan).filter(|_| is_due)?.table, scan.filters.clone()))
    };
    let is_matched_only =
        matches!(join.join_type, JoinType::Inner | JoinType::LeftSemi | JoinType::RightSemi);
    [
        filters(right, is_matched_only || join.join_type == JoinType::Right),
        filters(left, is_matched_only || join.join_type == JoinType::Left),
    ]
}

/// If a plan only filters and projects one of our tables: its scan, `exprs` in terms of the table's
/// columns, and whether the scan's own filters are all that there are.
fn down_to_scan(
    mut plan: &LogicalPlan,
    mut exprs: Vec<Expr>,
) -> Option<(&TableScan, Vec<Expr>, bool)> {
    let (wanted, mut is_exact) = (exprs.len(), true);
    loop {
        let (inner, input): (Vec<Expr>, _) = match plan {
            LogicalPlan::Filter(filter) => {
                exprs.extend(split_conjunction(&filter.predicate).into_iter().cloned());
                plan = &filter.input;
                continue;
            }
            LogicalPlan::Projection(projection) => {
                is_exact &= !projection.expr.iter().any(Expr::is_volatile);
                (projection.expr.iter().cloned().map(Expr::unalias).collect(), &projection.input)
            }
            LogicalPlan::SubqueryAlias(alias) => (
                alias.input.schema().columns().into_iter().map(Expr::Column).collect(),
                &alias.input,
            ),
            LogicalPlan::TableScan(scan) => {
                TableAt::of(scan)?;
                let bare = |expr: Expr| unnormalize_col(expr.unalias_nested().data);
                let own: Vec<Expr> = scan.filters.iter().cloned().map(bare).collect();
                is_exact &= exprs.drain(wanted..).map(bare).all(|filter| own.contains(&filter));
                return Some((scan, exprs.into_iter().map(bare).collect(), is_exact));
            }
            _ => return None,
        };
        let substitute =
            |column: &Column| Ok(inner[plan.schema().index_of_column(column)?].clone());
        for expr in &mut exprs {
            let rewritten = std::mem::take(expr).transform_up(|expr| match &expr {
                Expr::Column(column) => substitute(column).map(Transformed::yes),
                _ => Ok(Transformed::no(expr)),
            });
            *expr = rewritten.ok()?.data;
        }
        plan = input;
    }
}
