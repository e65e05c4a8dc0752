//! From the SQL of a set of views to the views. One that reads another has that one's plan in its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, TableReference, plan_err};
use datafusion::datasource::ViewTable;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Volatility};
use datafusion::prelude::{SessionContext, cast};
use futures::future::BoxFuture;
use itertools::Itertools;
use slotflow_chain::Keep;
use slotflow_chain::tables::Table;
use slotflow_operators::groups::Codec;

use super::compile::{Compiler, refuse};
use super::{View, cutoff};
use crate::planner::{VIEWS, plain_session};
use crate::{derived, dialect, types};

const MOST_VIEWS: usize = 200;
const LONGEST_NAME: usize = 63;
/// The others would make plans that keep more, or that the compiler does not know.
const RULES: [&str; 7] = [
    "optimize_unions",
    "simplify_expressions",
    "replace_distinct_aggregate",
    "extract_equijoin_predicate",
    "eliminate_cross_join",
    "push_down_filter",
    "optimize_projections",
];

/// Why a view is refused.
#[derive(Debug, thiserror::Error)]
#[error("view {name}: {why}")]
#[allow(missing_docs)]
pub struct DefinitionError {
    pub name: String,
    pub why: String,
}

macro_rules! built_in {
    ($($name:literal: $table:ident),* $(,)?) => {
        [$(($name, Table::$table, include_str!(concat!("../../../configs/views/", $name, ".sql")))),*]
    };
}

/// The name and the SQL of each built-in view whose table is kept.
pub fn built_in(keep: &Keep) -> BTreeMap<String, String> {
    let all = built_in! {
        "program_activity": Instructions,
        "records_by_day": Instructions,
        "records_by_hour": Instructions,
        "fees_by_minute": Transactions,
        "latest_balances": Balances,
        "latest_token_balances": TokenBalances,
        "token_holders": TokenBalances,
        "pool_volumes": Swaps,
        "top_pools": Swaps,
        "top_tokens": Swaps,
        "candles": Swaps,
        "sol_usd": Swaps,
    };
    let kept = all.into_iter().filter(|(_, table, _)| keep.has(*table));
    kept.map(|(name, _, sql)| (name.into(), sql.trim().into())).collect()
}

/// Each view by its name, or why one of them is refused.
pub type Defined = Result<BTreeMap<String, Arc<View>>, DefinitionError>;

/// Compiles a set of views from their names and SQL. It needs a thread with a large stack.
pub fn define(views: BTreeMap<String, String>, keep: Arc<Keep>) -> BoxFuture<'static, Defined> {
    Box::pin(async move { Definer::all(&views, &keep).await })
}

struct Definer<'d> {
    context: SessionContext,
    optimizer: SessionState,
    keep: &'d Keep,
    /// The plan of a subquery that stands for `now()`.
    newest_time: String,
}

impl<'d> Definer<'d> {
    async fn all(definitions: &BTreeMap<String, String>, keep: &'d Keep) -> Defined {
        let named = |name: &str| {
            let name = name.to_owned();
            move |error: DataFusionError| DefinitionError { name, why: error.message().into() }
        };
        let definer = Self::new(keep).await.map_err(named(""))?;
        let mut waiting = Vec::new();
        for (name, sql) in definitions {
            waiting.push((name, sql, definer.views_in(sql).map_err(named(name))?));
        }
        let mut views = BTreeMap::<String, Arc<View>>::new();
        while !waiting.is_empty() {
            let is_ready = |used: &[String]| {
                used.iter().all(|it| views.contains_key(it) || !definitions.contains_key(it))
            };
            let Some(next) = waiting.iter().position(|(.., used)| is_ready(used)) else {
                return refuse("a circle of views that read each other")
                    .map_err(named(waiting[0].0));
            };
            let (name, sql, used) = waiting.remove(next);
            let used = used
                .iter()
                .filter_map(|name| views.get(name))
                .map(|view| &view.identity)
                .join("\n");
            let view = match definitions.len() {
                ..=MOST_VIEWS => definer.define(name, sql, used).await,
                _ => plan_err!("there can be at most {MOST_VIEWS} views"),
            };
            views.insert(name.clone(), view.map_err(named(name))?.into());
        }
        Ok(views)
    }

    async fn new(keep: &'d Keep) -> Result<Self> {
        let context = plain_session()?;
        let state = context.state();
        let rules = state
            .optimizers()
            .iter()
            .filter(|rule| RULES.contains(&rule.name()))
            .cloned()
            .collect();
        let optimizer =
            SessionStateBuilder::new_from_existing(state).with_optimizer_rules(rules).build();
        let newest_time =
            dialect::plan(&context, "SELECT max(block_time) FROM blocks").await?.to_string();
        Ok(Self { context, optimizer, keep, newest_time })
    }

    fn views_in(&self, sql: &str) -> Result<Vec<String>> {
        dialect::check_length(sql)?;
        let statement = self.optimizer.sql_to_statement(sql, &Default::default())?;
        let tables = self.optimizer.resolve_table_references(&statement)?;
        let derived = derived::all(self.keep).map(|(name, _)| TableReference::bare(name));
        if let Some(name) = tables.iter().find(|table| derived.contains(table)) {
            return refuse(format!("`{name}`, which is a query over all of history"));
        }
        Ok(tables
            .iter()
            .filter(|it| it.schema() == Some(VIEWS))
            .map(|it| it.table().into())
            .collect())
    }

    /// `used` has the identities of the views that it reads.
    async fn define(&self, name: &str, sql: &str, used: String) -> Result<View> {
        let is_plain =
            |letter: char| letter.is_ascii_lowercase() || letter.is_ascii_digit() || letter == '_';
        if !name.starts_with(char::is_lowercase)
            || !name.chars().all(is_plain)
            || name.len() > LONGEST_NAME
        {
            return plan_err!(
                "a name is a lower-case letter, and up to 62 more of those, digits and `_`"
            );
        } else if Table::ALL.iter().any(|table| table.name() == name) {
            return plan_err!("that is the name of a table");
        }
        let plan = dialect::plan(&self.context, sql).await?;
        let table = Arc::new(ViewTable::new(plan.clone(), None));
        self.context.register_table(TableReference::partial(VIEWS, name), table)?;
        let plan = self.optimizer.optimize(&self.check_expressions(plan)?)?;

        let fields = types::plain(plan.schema().as_arrow()).fields().clone();
        let schema = Schema::new(
            fields.iter().map(|field| Field::clone(field).with_nullable(true)).collect_vec(),
        );
        if let Some(twice) = fields.iter().map(|field| field.name()).duplicates().next() {
            return refuse(format!("two columns named `{twice}`"));
        }
        Codec::ascending(fields.iter().map(|field| field.data_type().clone()))?;
        let mut compiler = Compiler {
            state: &self.optimizer,
            keep: self.keep,
            parts: Vec::new(),
            // For the time.
            reads: [(Table::Blocks, vec![0, 1])].into(),
            joins_tables: false,
        };
        let outputs = compiler.outputs(&plan)?;
        let Compiler { parts, reads, joins_tables, .. } = compiler;
        let layout = parts
            .iter()
            .filter_map(|part| part.reducer())
            .map(|reducer| reducer.layout())
            .join("\n");
        Ok(View {
            name: name.into(),
            sql: sql.into(),
            identity: format!(
                "{:016x}",
                slotflow_chain::mentions::key_of(&format!("{sql}\n{layout}\n{used}"))
            ),
            schema: schema.into(),
            parts,
            outputs: outputs.branches,
            reads,
            joins_tables,
            order: outputs.order,
            plan,
        })
    }

    /// Marks the uses of the time, and refuses all else that does not follow from a row.
    fn check_expressions(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let check = |expr: Expr| {
            let is_now = match &expr {
                Expr::ScalarFunction(call) if call.name() == "now" => true,
                Expr::ScalarSubquery(inner) if inner.subquery.to_string() == self.newest_time => {
                    true
                }
                Expr::ScalarFunction(call)
                    if call.func.signature().volatility == Volatility::Volatile
                        || call.name().starts_with("current_") =>
                {
                    return refuse(format!("{}(), whose value changes", call.name()));
                }
                Expr::ScalarSubquery(_)
                | Expr::Exists(_)
                | Expr::InSubquery(_)
                | Expr::SetComparison(_) => {
                    return refuse("a subquery in an expression: write it as a join");
                }
                Expr::Placeholder(_) => return refuse("a parameter"),
                _ => false,
            };
            Ok(match is_now {
                true => {
                    let kind = expr.get_type(&datafusion::common::DFSchema::empty())?;
                    Transformed::new(cast(cutoff::now(), kind), true, TreeNodeRecursion::Jump)
                }
                false => Transformed::no(expr),
            })
        };
        let check_node = |node: LogicalPlan| {
            let names = NamePreserver::new(&node);
            node.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_down(check)?.update_data(|expr| name.restore(expr)))
            })
        };
        Ok(plan.transform_down(check_node)?.data)
    }
}
