//! Moves aggregation into ClickHouse, with the filters below it and the sorts and limits above.
//!
//! The rows that ClickHouse does not have yet are sent along with the query, so that it computes
//! the whole answer and returns only that. A plan is moved only if every part of it is one that the
//! tests have shown to be equal on both engines. What is left runs here, over filtered scans.

mod aggregate;
mod expr;

use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, FetchType, LogicalPlan, SkipType, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;
use slotflow_sinks::clickhouse::{Budget, Reader};

pub(crate) use self::expr::Translator;
use crate::scan::{Parts, TableAt, fetch};

/// With more unstored rows than this to send, fetching the stored ones is the lesser cost.
const MOST_SENT: usize = 64 << 20;

/// Replaces the largest parts of `plan` that ClickHouse can run by scans of their results.
pub(crate) fn push_down(
    plan: LogicalPlan,
    reader: &Arc<Reader>,
    budget: Option<Budget>,
    session: &dyn Session,
) -> Result<LogicalPlan> {
    let mut scans = 0;
    let push = |node: LogicalPlan| {
        // Without the rows to send, this is cheap enough to try on every node.
        let translate = |session| Planner { reader, session, levels: 0 }.plan(&node);
        let Some(query) = is_reduced(&node)
            .then(|| translate(None).and_then(|_| translate(Some(session))))
            .flatten()
        else {
            return Ok(Transformed::no(node));
        };
        let columns: SchemaRef = node.schema().inner().clone();
        let outputs =
            query.names.iter().zip(columns.fields()).map(|(name, field)| match field.data_type() {
                DataType::Decimal128(..) => format!("toDecimal128({name}, 0) AS out_{name}"),
                DataType::Decimal256(..) => format!("toDecimal256({name}, 0) AS out_{name}"),
                _ => name.clone(),
            });
        let sql = format!(
            "SELECT {} FROM ({})",
            outputs.pad_using(1, |_| "0".into()).join(", "),
            query.sql
        );
        let source =
            provider_as_source(Arc::new(Remote { reader: reader.clone(), sql, columns, budget }));
        // Scans are compared by name and columns, and equal subqueries share one result.
        scans += 1;
        let mut result = LogicalPlan::TableScan(TableScan {
            table_name: format!("clickhouse_{scans}").into(),
            source,
            projection: None,
            projected_schema: node.schema().clone(),
            filters: Vec::new(),
            fetch: None,
            skip: None,
            statistics_requests: Box::default(),
        });
        // The rows come back in no order, and a limit still has its offset to skip.
        if let LogicalPlan::Sort(_) | LogicalPlan::Limit(_) = node {
            result = node.map_children(|_| Ok(Transformed::yes(result.clone())))?.data;
        }
        Ok(Transformed::new(result, true, TreeNodeRecursion::Jump))
    };
    Ok(plan.transform_down_with_subqueries(push)?.data)
}

/// Whether an aggregate lies under `plan`, with no more between them than can be moved as a whole.
fn is_reduced(plan: &LogicalPlan) -> bool {
    fn is_grouped(plan: &LogicalPlan) -> bool {
        match plan {
            LogicalPlan::Aggregate(_) => true,
            LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
                is_grouped(plan.inputs()[0])
            }
            _ => false,
        }
    }
    match plan {
        LogicalPlan::Sort(_) | LogicalPlan::Limit(_) => is_grouped(plan.inputs()[0]),
        _ => is_grouped(plan),
    }
}

/// A `SELECT`, and what it calls each column of its plan.
struct Query {
    sql: String,
    names: Vec<String>,
}

struct Planner<'a> {
    reader: &'a Reader,
    /// Without one, the rows to send are left out.
    session: Option<&'a dyn Session>,
    levels: usize,
}

impl Planner<'_> {
    fn plan(&mut self, plan: &LogicalPlan) -> Option<Query> {
        if let LogicalPlan::TableScan(scan) = plan {
            return self.scan(scan);
        }
        let [input] = plan.inputs()[..] else { return None };
        let inner = self.plan(input)?;
        let translator = Translator::new(input.schema().clone(), inner.names.clone());
        let each = |exprs: &[Expr]| {
            exprs.iter().map(|expr| translator.expr(expr)).collect::<Option<Vec<_>>>()
        };
        let (values, keys, rest) = match plan {
            LogicalPlan::SubqueryAlias(_) => return Some(inner),
            LogicalPlan::Filter(filter) => {
                let conditions = split_conjunction(&filter.predicate);
                if matches!(input, LogicalPlan::TableScan(scan) if conditions.iter().all(|c| scan.filters.contains(c)))
                {
                    return Some(inner);
                }
                (inner.names, 0, format!(" WHERE {}", translator.expr(&filter.predicate)?))
            }
            LogicalPlan::Projection(projection) => (each(&projection.expr)?, 0, String::new()),
            LogicalPlan::Aggregate(aggregate) => {
                let keys = aggregate.group_expr.iter().map(|key| translator.key(key));
                let has_keys = !aggregate.group_expr.is_empty();
                let calls =
                    aggregate.aggr_expr.iter().map(|call| translator.aggregate(call, has_keys));
                (
                    keys.chain(calls).collect::<Option<_>>()?,
                    aggregate.group_expr.len(),
                    String::new(),
                )
            }
            LogicalPlan::Sort(sort) => {
                (inner.names, 0, translator.first_rows(&sort.expr, sort.fetch?)?)
            }
            LogicalPlan::Limit(limit) => {
                match (limit.get_skip_type().ok()?, limit.get_fetch_type().ok()?) {
                    // Only the top of a moved plan is run again here, so only that can have an offset.
                    (SkipType::Literal(0), FetchType::Literal(Some(rows))) => {
                        (inner.names, 0, translator.first_rows(&[], rows)?)
                    }
                    _ => return None,
                }
            }
            LogicalPlan::Unnest(unnest) => {
                let [(list, how)] = &unnest.list_type_columns[..] else { return None };
                (how.depth == 1 && unnest.struct_type_columns.is_empty()).then_some(())?;
                let value = |&column: &usize| match column == *list {
                    true => format!("arrayJoin({})", inner.names[column]),
                    false => inner.names[column].clone(),
                };
                (unnest.dependency_indices.iter().map(value).collect(), 0, String::new())
            }
            _ => return None,
        };
        (values.len() == plan.schema().fields().len()).then_some(())?;
        // An alias is seen by the whole of its `SELECT`, so each level has names of its own.
        self.levels += 1;
        let names =
            (0..values.len()).map(|column| format!("c{}_{column}", self.levels)).collect_vec();
        let list = values.iter().zip(&names).map(|(value, name)| format!("{value} AS {name}"));
        let grouping =
            if keys > 0 { format!(" GROUP BY {}", names[..keys].join(", ")) } else { rest };
        let sql = format!(
            "SELECT {} FROM ({}){grouping}",
            list.pad_using(1, |_| "0".into()).join(", "),
            inner.sql
        );
        Some(Query { sql, names })
    }

    fn scan(&self, node: &TableScan) -> Option<Query> {
        let filters = unnormalize_cols(node.filters.iter().cloned());
        let scan = TableAt::of(node)?.begin(node.projection.as_deref(), &filters).ok()?;
        let (mut sql, is_exact) = scan.select(self.reader);
        (is_exact && scan.reads_store() && node.fetch.is_none()).then_some(())?;
        let rows = self
            .session
            .map_or(Some(Vec::new()), |session| scan.unstored_rows(session, MOST_SENT).ok()?)?;
        if !rows.is_empty() {
            let table = match scan.columns.fields().is_empty() {
                true => {
                    format!("numbers({})", rows.iter().map(|rows| rows.num_rows()).sum::<usize>())
                }
                false => Reader::literal(&rows[0].schema(), &rows).ok()?,
            };
            sql += &format!(" UNION ALL SELECT {} FROM {table}", scan.select_list());
        }
        Some(Query {
            sql,
            names: scan
                .columns
                .fields()
                .iter()
                .map(|field| format!("`{}`", field.name()))
                .collect(),
        })
    }
}

/// The result of a query that ClickHouse runs.
#[derive(Debug)]
struct Remote {
    reader: Arc<Reader>,
    sql: String,
    columns: SchemaRef,
    budget: Option<Budget>,
}

#[async_trait]
impl TableProvider for Remote {
    fn schema(&self) -> SchemaRef {
        self.columns.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut parts = Parts::new(self.columns.clone());
        fetch(&self.reader, self.sql.clone(), self.columns.clone(), self.budget, &mut parts);
        parts.into_plan()
    }
}
