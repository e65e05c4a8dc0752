//! Compares a view with what DataFusion makes of its plan over history.
//!
//! Where SQL leaves the answer open, the plan is made to choose as a view does: between rows that tie,
//! and for percentiles.

use std::cmp::Ordering;
use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, SortExpr, TableScan,
    Volatility, create_udaf,
};
use futures::TryStreamExt;
use itertools::{EitherOrBoth, Itertools};
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;
use slotflow_operators::groups::{Codec, Form, Kind, Reducer, State, pack, unpack};

use super::compile::{columns_of, types_of};
use super::read::ViewAt;
use super::steps::batch;
use super::{Part, cutoff, functions};
use crate::planner::Planner;
use crate::scan::{Reading, TableAt};
use crate::{QueryError, Snapshot};

/// Floats that are added in another order differ by less than this share.
const TOLERANCE: f64 = 1e-9;

/// How a view compares with its SQL.
#[derive(Debug, Default)]
pub struct Finding {
    /// The rows that both have.
    pub equal: u64,
    /// Those that only the view has.
    pub extra: u64,
    /// Those that only its SQL gives.
    pub lacking: u64,
    /// Of the equal ones, those whose sums of floats differ, as they can where the terms cancel.
    pub rounded: u64,
}

/// A hash of a row's exact columns, and its floats.
type Print = (u64, Box<[f64]>);

impl ViewAt {
    /// `snapshot` is the one that it is from.
    pub(crate) async fn check(
        self,
        planner: &Planner,
        snapshot: Snapshot,
    ) -> Result<Finding, QueryError> {
        let (mut own, mut expected) = (Vec::new(), Vec::new());
        for output in 0..self.view.outputs.len() {
            for rows in self.batches(output, Vec::new())? {
                own.extend(prints(&rows?)?);
            }
        }
        let time = snapshot.views[&self.view.name].totals(snapshot.recent_count()).time;
        let plan = self.view.plan.clone().transform_up(|node| as_batch(node, time))?.data;
        let reading =
            Reading { snapshot: snapshot.into(), budget: None, bounds: Default::default() };
        let mut rows = planner.execute(plan, &reading.into()).await?;
        while let Some(rows) = rows.try_next().await? {
            expected.extend(prints(&conform(&rows, &self.view.schema)?)?);
        }

        let order = |a: &Print, b: &Print, tolerance: f64| {
            let is_near =
                |(a, b): &(&f64, &f64)| (*a - *b).abs() <= tolerance * b.abs().min(f64::MAX);
            let unlike = a.1.iter().zip(&b.1).filter(|pair| !is_near(pair));
            let mut floats = unlike.filter(|(a, b)| !(a.is_nan() && b.is_nan()));
            a.0.cmp(&b.0)
                .then_with(|| floats.next().map_or(Ordering::Equal, |(a, b)| a.total_cmp(b)))
        };
        for all in [&mut own, &mut expected] {
            all.sort_unstable_by(|a, b| order(a, b, 0.0));
        }
        let shared = |order: &dyn Fn(&Print, &Print) -> Ordering| {
            let pairs = own.iter().merge_join_by(&expected, |a, b| order(a, b));
            pairs.filter(EitherOrBoth::is_both).count() as u64
        };
        let near = shared(&|a, b| order(a, b, TOLERANCE));
        let mut functions =
            self.view.parts.iter().filter_map(Part::reducer).flat_map(|it| &it.functions);
        let adds_floats = functions.any(|it| matches!(it.kind, Kind::Sum { scale: None, .. }));
        let equal = if adds_floats { shared(&|a, b| a.0.cmp(&b.0)) } else { near };
        let (extra, lacking) = (own.len() as u64 - equal, expected.len() as u64 - equal);
        Ok(Finding { equal, extra, lacking, rounded: equal - near })
    }
}

fn prints(rows: &RecordBatch) -> Result<Vec<Print>> {
    let (floats, exact): (Vec<_>, Vec<_>) =
        rows.columns().iter().cloned().partition(|column| column.data_type().is_floating());
    let floats: Vec<_> = floats.iter().map(|it| cast(it, &DataType::Float64)).try_collect()?;
    let exact = Codec::ascending(exact.iter().map(|it| it.data_type().clone()))?.encode(&exact)?;
    let print = |row: usize| {
        let float = |column: &ArrayRef| match column.is_null(row) {
            true => f64::MIN,
            false => column.as_primitive::<Float64Type>().value(row),
        };
        let hash = foldhash::quality::FixedState::default().hash_one(exact.row(row));
        (hash, floats.iter().map(float).map(|it| if it.is_nan() { f64::NAN } else { it }).collect())
    };
    Ok((0..rows.num_rows()).map(print).collect())
}

fn as_batch(mut node: LogicalPlan, time: Option<i64>) -> Result<Transformed<LogicalPlan>> {
    let input = match &mut node {
        LogicalPlan::TableScan(scan) => return over_history(scan).map(Transformed::yes),
        LogicalPlan::Sort(sort) => {
            sort.expr.extend(ties(&columns_of(sort.input.schema())));
            sort.input.schema().clone()
        }
        other => other.inputs().first().map_or(other.schema(), |input| input.schema()).clone(),
    };
    let names = NamePreserver::new(&node);
    let settle = |expr: Expr| {
        Ok(Transformed::yes(match expr {
            _ if expr == cutoff::now() => {
                Expr::Literal(ScalarValue::TimestampMillisecond(time, Some("UTC".into())), None)
            }
            Expr::WindowFunction(mut call) => {
                call.params.order_by.extend(ties(&columns_of(&input)));
                Expr::WindowFunction(call)
            }
            Expr::AggregateFunction(call) => settled_call(call, &input)?,
            other => other,
        }))
    };
    node.map_expressions(|expr| {
        let name = names.save(&expr);
        Ok(expr.transform_up(settle)?.update_data(|expr| name.restore(expr)))
    })
}

fn ties(values: &[Expr]) -> Vec<SortExpr> {
    values.iter().map(|value| value.clone().sort(true, false)).collect()
}

/// The same columns, in the same types, from the table that queries read.
fn over_history(scan: &TableScan) -> Result<LogicalPlan> {
    let table = Table::ALL.into_iter().find(|table| table.name() == scan.table_name.table());
    let source = provider_as_source(Arc::new(TableAt::unbound(table.expect("it has compiled"))));
    let rows = LogicalPlanBuilder::scan(scan.table_name.clone(), source, None)?;
    let typed = scan.projected_schema.iter().map(|(table, field)| {
        let column = Expr::from((table, field)).cast_to(field.data_type(), rows.schema())?;
        Ok(column.alias_qualified(table.cloned(), field.name()))
    });
    let typed = typed.collect::<Result<Vec<_>>>()?;
    rows.project(typed)?.build()
}

fn settled_call(mut call: AggregateFunction, schema: &DFSchema) -> Result<Expr> {
    let mut inputs = Vec::new();
    let function = functions::compile(&Expr::AggregateFunction(call.clone()), schema, &mut inputs)?;
    let ties = ties(&call.params.args);
    match (call.func.name(), &function.kind) {
        ("first_value", _) => call.params.order_by.extend(ties),
        ("last_value", _) => call.params.order_by.extend(ties.iter().map(SortExpr::reverse)),
        ("approx_distinct", _) | (_, Kind::Percentile(_)) => {
            let (types, result) = (types_of(&inputs, schema)?, function.result.clone());
            let name = format!("as_in_a_view_{}", Expr::AggregateFunction(call).schema_name());
            let key = Codec::ascending([])?;
            let reducer = Arc::new(Reducer { key, functions: vec![function], form: Form::Single });
            let begin = move |_: AccumulatorArgs<'_>| {
                Ok(Box::new(AsInAView { state: reducer.empty(), reducer: reducer.clone() }) as _)
            };
            let (begin, state) = (Arc::new(begin), vec![DataType::Binary].into());
            let own = create_udaf(&name, types, result.into(), Volatility::Immutable, begin, state);
            return Ok(own.call(inputs));
        }
        _ => {}
    }
    Ok(Expr::AggregateFunction(call))
}

/// A function whose answer DataFusion only comes near to, worked out by a view's accumulator.
#[derive(Debug)]
struct AsInAView {
    reducer: Arc<Reducer>,
    state: State,
}

impl Accumulator for AsInAView {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for (_, more) in self.reducer.reduce(&batch(values.into(), values[0].len())?)? {
            self.reducer.merge(&mut self.state, &more, 1);
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for more in states[0].as_binary::<i32>().iter().flatten() {
            self.reducer.merge(&mut self.state, &unpack(more), 1);
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![ScalarValue::Binary(Some(pack(&self.state).to_vec()))])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let (columns, _) = self.reducer.rows([(&[][..], &*pack(&self.state))].into_iter())?;
        ScalarValue::try_from_array(&columns[0], 0)
    }

    fn size(&self) -> usize {
        size_of::<Self>()
    }
}
