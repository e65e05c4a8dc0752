//! Lowers an optimized plan to a view's parts, or refuses it by naming the construct.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, ExprSchemable, Filter, LogicalPlan, TableScan};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::PhysicalExpr;
use itertools::Itertools;
use slotflow_chain::Keep;
use slotflow_chain::tables::Table;
use slotflow_operators::groups::{Codec, Form, Function, Kind, Reducer};

use super::branch::Original;
use super::cutoff::{has_now, is_up_to_now};
use super::steps::Step;
use super::{Branch, Cutoff, Origin, Part, functions};

/// A part's position takes seven bits of its keys.
const MOST_PARTS: usize = 100;

pub(super) fn refuse<T>(construct: impl Display) -> Result<T> {
    plan_err!("a view cannot have {construct}")
}

/// A union of branches, and the order that the query gives its rows.
#[derive(Default)]
pub(super) struct Relation {
    pub(super) branches: Vec<Branch>,
    pub(super) order: Vec<(usize, SortOptions)>,
}

pub(super) struct Compiler<'c> {
    pub(super) state: &'c SessionState,
    pub(super) keep: &'c Keep,
    pub(super) parts: Vec<Part>,
    pub(super) reads: BTreeMap<Table, Vec<usize>>,
    pub(super) joins_tables: bool,
}

pub(super) fn columns_of(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().map(Expr::Column).collect()
}

pub(super) fn types_of(exprs: &[Expr], schema: &DFSchema) -> Result<Vec<DataType>> {
    exprs.iter().map(|expr| expr.get_type(schema)).collect()
}

pub(super) fn column(position: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new("", position))
}

impl Relation {
    pub(super) fn of(
        origin: Origin,
        copies: Vec<Option<Original>>,
        cutoff: Option<Cutoff>,
    ) -> Self {
        let branches = vec![Branch { origin, steps: Vec::new(), copies, cutoff }];
        Self { branches, order: Vec::new() }
    }

    fn is_of_blocks(&self) -> bool {
        self.branches.iter().all(|branch| branch.part().is_none())
    }

    pub(super) fn cutoff(&self) -> Result<Option<Cutoff>> {
        let cutoffs = self.branches.iter().map(|branch| &branch.cutoff);
        cutoffs.dedup().exactly_one().cloned().or_else(|_| refuse("a union of different windows"))
    }

    pub(super) fn filter(mut self, condition: Arc<dyn PhysicalExpr>) -> Self {
        self.branches.iter_mut().for_each(|it| it.steps.push(Step::Filter(condition.clone())));
        self
    }

    pub(super) fn project(mut self, columns: Vec<Arc<dyn PhysicalExpr>>) -> Self {
        let picked = columns.iter().map(|it| it.downcast_ref().map(Column::index)).collect_vec();
        for branch in &mut self.branches {
            branch
                .steps
                .push(Step::Project { columns: columns.clone(), inputs: branch.copies.len() });
            branch.copies = picked.iter().map(|from| branch.copies[(*from)?]).collect();
        }
        let moved = |&(from, order)| Some((picked.iter().position(|&it| it == Some(from))?, order));
        self.order = self.order.iter().map_while(moved).collect();
        self
    }
}

impl Compiler<'_> {
    /// The rows of a whole query, from parts whose groups can be kept.
    pub(super) fn outputs(&mut self, plan: &LogicalPlan) -> Result<Relation> {
        let Relation { branches, order } = self.relation(plan)?;
        let mut kept = Vec::new();
        for branch in branches {
            match branch.part().and_then(|part| self.parts[part].reducer()) {
                Some(_) => kept.push(branch),
                None => kept.extend(self.keep_rows(branch, plan.schema())?.branches),
            }
        }
        Ok(Relation { branches: kept, order })
    }

    pub(super) fn relation(&mut self, plan: &LogicalPlan) -> Result<Relation> {
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::SubqueryAlias(alias) => self.relation(&alias.input),
            LogicalPlan::Projection(node) => {
                let input = self.relation(&node.input)?;
                self.project(input, &node.expr, node.input.schema())
            }
            LogicalPlan::Filter(filter) => self.filter(filter),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Union(union) => {
                let branches =
                    union.inputs.iter().map(|input| self.relation(input).map(|it| it.branches));
                Ok(Relation { branches: branches.flatten_ok().try_collect()?, order: Vec::new() })
            }
            LogicalPlan::Aggregate(node) => {
                if node.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
                    return refuse("GROUPING SETS, ROLLUP or CUBE");
                }
                let (schema, mut inputs) = (node.input.schema(), node.group_expr.clone());
                let calls =
                    node.aggr_expr.iter().map(|call| functions::compile(call, schema, &mut inputs));
                let (functions, input) = (calls.try_collect()?, self.relation(&node.input)?);
                let key = Codec::ascending(types_of(&node.group_expr, schema)?)?;
                self.reduce(input, &inputs, schema, Reducer { key, functions, form: Form::Single })
            }
            LogicalPlan::Sort(sort) => self.sorted(plan, 0, sort.fetch),
            LogicalPlan::Limit(_) => self.sorted(plan, 0, None),
            LogicalPlan::Window(_) => refuse(
                "a window function, except for row_number() under a condition such as `rank <= 10`",
            ),
            LogicalPlan::EmptyRelation(_) | LogicalPlan::Values(_) => {
                refuse("rows that are from no table")
            }
            LogicalPlan::Unnest(_) => refuse("unnest"),
            LogicalPlan::RecursiveQuery(_) => refuse("a recursive query"),
            other => refuse(other.display()),
        }
    }

    fn scan(&mut self, scan: &TableScan) -> Result<Relation> {
        let name = scan.table_name.table();
        let Some(table) = Table::ALL.into_iter().find(|table| table.name() == name) else {
            return refuse(format!("`{name}`, which is not a table of the chain"));
        };
        if !self.keep.has(table) {
            return plan_err!("`{name}` is not kept: the config's `store` drops it");
        }
        let all = || (0..table.schema().fields().len()).collect();
        let columns = scan.projection.as_ref().map_or_else(all, |columns| columns.to_vec());
        let reads = self.reads.entry(table).or_insert(vec![0]);
        *reads = reads.iter().chain(&columns).copied().sorted().dedup().collect();
        let copies = scan.projected_schema.fields().iter().map(|field| match &field.name()[..] {
            "slot" => Some(Original::Slot),
            "signature" => Some(Original::Signature),
            _ => None,
        });
        Ok(Relation::of(Origin::Table(table, columns), copies.collect(), None))
    }

    pub(super) fn physical(&self, expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
        if has_now(expr) {
            return Cutoff::refuse();
        }
        self.state.create_physical_expr(expr.clone(), schema)
    }

    pub(super) fn project(
        &self,
        input: Relation,
        exprs: &[Expr],
        schema: &DFSchema,
    ) -> Result<Relation> {
        Ok(input.project(exprs.iter().map(|expr| self.physical(expr, schema)).try_collect()?))
    }

    fn filter(&mut self, filter: &Filter) -> Result<Relation> {
        let (conditions, schema) = (split_conjunction(&filter.predicate), filter.input.schema());
        let mut rows = self.ranked(&filter.input, &conditions)?;
        let (windows, others): (Vec<_>, Vec<_>) =
            conditions.into_iter().partition(|it| has_now(it));
        if let Some(others) = conjunction(others.into_iter().cloned()) {
            rows = rows.filter(self.physical(&others, schema)?);
        }
        let has_start = !windows.iter().all(|it| is_up_to_now(it));
        for window in windows.into_iter().filter(|it| !(has_start && is_up_to_now(it))) {
            let (cutoff, time) = Cutoff::of(window, schema, self.state)?;
            if !rows.is_of_blocks() {
                return Cutoff::refuse();
            } else if rows.cutoff()?.is_some() {
                return refuse("two windows on the same rows");
            }
            rows = self.project(rows, &[columns_of(schema), vec![time]].concat(), schema)?;
            for branch in &mut rows.branches {
                branch.copies.pop();
                branch.cutoff = Some(cutoff.clone());
            }
        }
        Ok(rows)
    }

    /// Groups that count the copies of each row.
    fn keep_rows(&mut self, branch: Branch, schema: &DFSchema) -> Result<Relation> {
        let (input, columns) =
            (Relation { branches: vec![branch], order: Vec::new() }, columns_of(schema));
        let count =
            Function { kind: Kind::Count, arguments: 0..0, filter: None, result: DataType::Int64 };
        let key = Codec::ascending(types_of(&columns, schema)?)?;
        self.reduce(
            input,
            &columns,
            schema,
            Reducer { key, functions: vec![count], form: Form::Repeated },
        )
    }

    /// `inputs` are the reducer's key, and then the columns of its functions.
    pub(super) fn reduce(
        &mut self,
        input: Relation,
        inputs: &[Expr],
        schema: &DFSchema,
        reducer: Reducer,
    ) -> Result<Relation> {
        let keys = reducer.key.width();
        let width = match reducer.form {
            Form::Single => keys + reducer.functions.len(),
            Form::Repeated => keys,
            Form::Ranked => inputs.len() + 1,
        };
        let part = if !input.is_of_blocks() {
            let mut branches = Vec::new();
            for branch in input.branches {
                match branch.part() {
                    Some(_) => branches.push(branch),
                    None => branches.extend(self.keep_rows(branch, schema)?.branches),
                }
            }
            let inputs =
                self.project(Relation { branches, order: Vec::new() }, inputs, schema)?.branches;
            Part::Merge { inputs, reducer }
        } else if let Some(cutoff) = input.cutoff()? {
            let mut rows = self.project(input, inputs, schema)?;
            rows.branches.iter_mut().for_each(|branch| branch.copies.push(None));
            let rows = rows
                .project([inputs.len()].into_iter().chain(0..inputs.len()).map(column).collect());
            let panes = reducer.with_first_key(cutoff.kind.clone())?;
            let leaf = self.add(Part::Leaf {
                inputs: rows.branches,
                reducer: panes,
                cutoff: Some(cutoff),
            })?;
            Part::Window { leaf, reducer }
        } else {
            Part::Leaf {
                inputs: self.project(input, inputs, schema)?.branches,
                reducer,
                cutoff: None,
            }
        };
        let copies = (0..width).map(|at| (at < keys).then_some(Original::Key(at))).collect();
        Ok(Relation::of(Origin::Part(self.add(part)?), copies, None))
    }

    pub(super) fn add(&mut self, part: Part) -> Result<usize> {
        self.parts.push(part);
        match self.parts.len() {
            count @ ..=MOST_PARTS => Ok(count - 1),
            _ => refuse(format!("over {MOST_PARTS} aggregates, joins and top-ks")),
        }
    }
}
