//! Sliding windows: a condition such as `block_time > now() - INTERVAL '5 minutes'`, in which the
//! time is that of the newest block.

use std::sync::Arc;

use arrow::array::{ArrayRef, TimestampMillisecondArray};
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::prelude::ident;
use itertools::Itertools;
use slotflow_operators::groups::Codec;

use super::compile::refuse;
use super::groups::after;
use super::steps::batch;

const NOW: &str = "$now";
const FEW_TIMES: usize = 40;
const SAMPLES: i64 = 64;

/// Where a window begins.
#[derive(Debug, Clone)]
pub struct Cutoff {
    start: Arc<dyn PhysicalExpr>,
    is_inclusive: bool,
    pub(super) kind: DataType,
    /// Whether the window is known to hold few different times.
    pub has_few_times: bool,
}

impl PartialEq for Cutoff {
    fn eq(&self, other: &Self) -> bool {
        (&*self.start, self.is_inclusive, &self.kind)
            == (&*other.start, other.is_inclusive, &other.kind)
    }
}

fn now_field() -> Field {
    Field::new(NOW, DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into())), true)
}

/// Stands for the time while a plan is optimized, which would put in the clock's for `now()`.
pub(super) fn now() -> Expr {
    Expr::Placeholder(Placeholder::new_with_field(NOW.into(), Some(now_field().into())))
}

pub(super) fn has_now(expr: &Expr) -> bool {
    expr.exists(|part| Ok(*part == now())).unwrap_or(true)
}

/// Whether it is `block_time <= now()`, as in a `BETWEEN`, which holds for every row that has a time.
pub(super) fn is_up_to_now(condition: &Expr) -> bool {
    fn bare(expr: &Expr) -> &Expr {
        match expr {
            Expr::Cast(cast) if matches!(cast.field.data_type(), DataType::Timestamp(..)) => {
                bare(&cast.expr)
            }
            _ => expr,
        }
    }
    matches!(condition, Expr::BinaryExpr(BinaryExpr { left, op: Operator::LtEq, right })
        if *bare(right) == now() && bare(left).try_as_col().is_some_and(|it| it.name == "block_time"))
}

/// Whether it is a function of the time alone, which never goes back as the time goes on.
fn only_advances(expr: &Expr) -> bool {
    match expr {
        Expr::Placeholder(_) => true,
        Expr::Alias(alias) => only_advances(&alias.expr),
        Expr::Cast(cast) => cast.field.data_type().is_temporal() && only_advances(&cast.expr),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
            only_advances(left) && right.as_literal().is_some()
        }
        Expr::ScalarFunction(call) if ["date_trunc", "date_bin"].contains(&call.name()) => {
            let is_fit = |(at, arg): (usize, &Expr)| {
                if at == 1 { only_advances(arg) } else { arg.as_literal().is_some() }
            };
            call.args.iter().enumerate().all(is_fit)
        }
        _ => false,
    }
}

/// Compiles an expression of `now()` or of `block_time`, to take that as its only column.
fn of_the_time(expr: &Expr, state: &SessionState) -> Result<Arc<dyn PhysicalExpr>> {
    let as_column = |part: Expr| {
        let is_time = part == now() || part.try_as_col().is_some_and(|it| it.name == "block_time");
        Ok(if is_time { Transformed::yes(ident(NOW)) } else { Transformed::no(part) })
    };
    let schema = Schema::new([Arc::new(now_field())]).try_into()?;
    state.create_physical_expr(expr.clone().transform(as_column)?.data, &schema)
}

impl Cutoff {
    /// The bytes that a time takes at the start of a key.
    pub const TIME_BYTES: usize = 9;

    /// A condition's cutoff, and the time of a row.
    pub(super) fn of(
        condition: &Expr,
        schema: &DFSchema,
        state: &SessionState,
    ) -> Result<(Self, Expr)> {
        use Operator::{Gt, GtEq, Lt, LtEq};
        let (time, start, is_inclusive) = match condition {
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Gt | GtEq), right }) => {
                (left, right, *op == GtEq)
            }
            Expr::BinaryExpr(BinaryExpr { left, op: op @ (Lt | LtEq), right }) => {
                (right, left, *op == LtEq)
            }
            _ => return Self::refuse(),
        };
        let kind = time.get_type(schema)?;
        if has_now(time) || !only_advances(start) || !matches!(kind, DataType::Timestamp(..)) {
            return Self::refuse();
        }
        let start = of_the_time(start, state)?;
        let mut cutoff = Self { start, is_inclusive, kind, has_few_times: false };
        let times = of_the_time(time, state).and_then(|time| cutoff.count_times(&*time));
        cutoff.has_few_times = times.is_ok_and(|count| count <= FEW_TIMES);
        Ok((cutoff, Expr::clone(time)))
    }

    /// How many values `time` has in a sample of the window's seconds.
    fn count_times(&self, time: &dyn PhysicalExpr) -> Result<usize> {
        let now = 1 << 40;
        let mut lengths = (0..30).map(|power| 1 << power);
        let length =
            lengths.find(|length| !self.contains(now - length * 1000, now).unwrap_or(false));
        let seconds = (0..SAMPLES).map(|at| now - length.unwrap_or(1 << 30) * at / SAMPLES * 1000);
        let key =
            |second| self.key(time.evaluate(&batch(vec![column(second)], 1)?)?.into_array(1)?);
        seconds.map(key).process_results(|keys| keys.dedup().count())
    }

    pub(super) fn refuse<T>() -> Result<T> {
        refuse(
            "now(), except as in `WHERE block_time > now() - INTERVAL '5 minutes'` on a table's rows",
        )
    }

    /// The lowest key that is in the window, when the newest block has this time in milliseconds.
    pub fn first_key(&self, time: i64) -> Result<Vec<u8>> {
        let key = self.key(self.start.evaluate(&batch(vec![column(time)], 1)?)?.into_array(1)?)?;
        Ok(if self.is_inclusive { key } else { after(key) })
    }

    /// Whether the window has a time, when the newest block's is `now`.
    pub fn contains(&self, time: i64, now: i64) -> Result<bool> {
        Ok(self.key(column(time))? >= self.first_key(now)?)
    }

    fn key(&self, time: ArrayRef) -> Result<Vec<u8>> {
        Ok(Codec::ascending([self.kind.clone()])?.encode(&[time])?.row(0).to_vec())
    }
}

fn column(time: i64) -> ArrayRef {
    Arc::new(TimestampMillisecondArray::from(vec![time]).with_timezone("UTC"))
}
