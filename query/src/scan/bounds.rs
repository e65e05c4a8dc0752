//! What a scan's filters imply: the slots, the times and the accounts that its rows must have.

use std::ops::RangeInclusive;

use arrow::array::AsArray;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::InList;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use slotflow_chain::mentions::{Key, key_of};
use slotflow_chain::tables::Table;
use slotflow_chain::{BlockHeader, Slot};

/// Past this, searching for each costs more than a scan of a small store.
const MOST_KEYS: usize = 2000;

/// The least and the greatest that a column can be.
type Range = (i128, i128);
const ANY: Range = (i128::MIN, i128::MAX);
const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * SECOND;

#[derive(Debug, Clone)]
pub(crate) struct Bounds {
    pub(crate) slots: RangeInclusive<Slot>,
    /// Whether a filter gave the first of them.
    pub(crate) has_first_slot: bool,
    /// In Unix seconds.
    pub(crate) times: RangeInclusive<i64>,
    /// Each row's transaction mentions one key of every list. The likeliest to be rare come first.
    pub(crate) keys: Vec<Vec<Key>>,
}

impl Bounds {
    pub(crate) fn of(table: Table, filters: &[Expr]) -> Self {
        let filters: Vec<&Expr> = filters.iter().flat_map(split_conjunction).collect();
        let range =
            |column: &str| filters.iter().map(|filter| range(filter, column)).fold(ANY, both);
        let (slots, nanoseconds) = (range("slot"), range("block_time"));
        let slot = |slot: i128| slot.clamp(0, Slot::MAX.into()) as Slot;
        let second =
            |time: i128| time.div_euclid(SECOND).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        let mut keys: Vec<_> = filters.iter().filter_map(|filter| keys(filter, table)).collect();
        keys.retain(|(_, keys)| keys.len() <= MOST_KEYS);
        keys.sort_by_key(|(column, _)| (*column != "signature", *column == "program_id"));
        Self {
            slots: slot(slots.0)..=slot(slots.1),
            has_first_slot: slots.0 > ANY.0,
            times: second(nanoseconds.0.saturating_add(SECOND - 1))..=second(nanoseconds.1),
            keys: keys.into_iter().map(|(_, keys)| keys).collect(),
        }
    }

    /// Whether blocks with times in this span may have rows.
    pub(super) fn allows_times(&self, span: Option<(i64, i64)>) -> bool {
        span.is_none_or(|(first, last)| first <= *self.times.end() && *self.times.start() <= last)
    }

    pub(crate) fn allows(&self, header: &BlockHeader) -> bool {
        self.slots.contains(&header.slot) && self.allows_times(header.time.zip(header.time))
    }
}

fn both(a: Range, b: Range) -> Range {
    (a.0.max(b.0), a.1.min(b.1))
}

fn either(a: Range, b: Range) -> Range {
    (a.0.min(b.0), a.1.max(b.1))
}

/// The optimizer has put columns on the left, and given literals their types.
fn range(filter: &Expr, column: &str) -> Range {
    // The values of the column that make `subject` equal to `literal`.
    let equal = |subject: &Expr, literal: &Expr| {
        let value = literal.as_literal()?;
        let (inner, range) = match (subject, value) {
            (Expr::Cast(cast), ScalarValue::Date32(day)) => {
                (&*cast.expr, span((*day)?.into(), DAY))
            }
            (Expr::ScalarFunction(call), ScalarValue::Int64(second))
                if call.name() == "to_unixtime" =>
            {
                (call.args.first()?, span((*second)?, SECOND))
            }
            _ => (subject, number(value).map(|value| (value, value))?),
        };
        let inner = match inner {
            // A time is compared in the unit of the literal, and only seconds would lose anything.
            Expr::Cast(cast) if column == "block_time" && is_utc(cast.field.data_type()) => {
                &cast.expr
            }
            inner => inner,
        };
        let is_plain = column == "block_time" || inner == subject;
        inner.try_as_col().filter(|own| is_plain && own.name == column).map(|_| range)
    };
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (op, equal(left, right)) {
            (Operator::And, _) => both(range(left, column), range(right, column)),
            (Operator::Or, _) => either(range(left, column), range(right, column)),
            (Operator::Eq, Some(equal)) => equal,
            (Operator::Gt, Some((_, most))) => (most + 1, ANY.1),
            (Operator::GtEq, Some((least, _))) => (least, ANY.1),
            (Operator::Lt, Some((least, _))) => (ANY.0, least - 1),
            (Operator::LtEq, Some((_, most))) => (ANY.0, most),
            _ => ANY,
        },
        Expr::InList(InList { expr, list, negated: false }) => {
            list.iter().map(|item| equal(expr, item).unwrap_or(ANY)).reduce(either).unwrap_or(ANY)
        }
        _ => ANY,
    }
}

/// The nanoseconds of the day or the second with this number.
fn span(number: i64, length: i128) -> Range {
    (i128::from(number) * length, (i128::from(number) + 1) * length - 1)
}

pub(crate) fn is_utc(kind: &DataType) -> bool {
    matches!(kind, DataType::Timestamp(_, zone) if matches!(zone.as_deref(), None | Some("UTC" | "+00:00")))
}

/// A slot, or a time in nanoseconds.
fn number(value: &ScalarValue) -> Option<i128> {
    Some(match *value {
        ScalarValue::UInt64(slot) => slot?.into(),
        ScalarValue::TimestampSecond(time, _) => i128::from(time?) * SECOND,
        ScalarValue::TimestampMillisecond(time, _) => i128::from(time?) * 1_000_000,
        ScalarValue::TimestampMicrosecond(time, _) => i128::from(time?) * 1000,
        ScalarValue::TimestampNanosecond(time, _) => time?.into(),
        _ => return None,
    })
}

/// Keys of which the transaction of a row that passes the filter has one, and a column that has it.
fn keys(filter: &Expr, table: Table) -> Option<(&'static str, Vec<Key>)> {
    let (subject, values) = match filter {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::Eq => (&**left, std::slice::from_ref(&**right)),
            Operator::And => return keys(left, table).or_else(|| keys(right, table)),
            Operator::Or => {
                let ((column, left), (_, right)) = (keys(left, table)?, keys(right, table)?);
                return Some((column, [left, right].concat()));
            }
            _ => return None,
        },
        Expr::InList(InList { expr, list, negated: false }) => (&**expr, &list[..]),
        Expr::ScalarFunction(call)
            if matches!(call.name(), "array_has" | "array_has_any" | "array_has_all") =>
        {
            call.args.split_first()?
        }
        _ => return None,
    };
    let mut found = Vec::new();
    for value in values {
        match value.as_literal()? {
            ScalarValue::List(list) if !list.values().is_empty() => {
                let texts = cast(list.values(), &DataType::Utf8).ok()?;
                for text in texts.as_string::<i32>() {
                    found.push(key_of(text?));
                }
            }
            text => found.push(key_of(text.try_as_str()??)),
        }
    }
    Some((indexed_column(subject, table)?, found))
}

fn indexed_column(expr: &Expr, table: Table) -> Option<&'static str> {
    let is_text = |kind: &DataType| match kind {
        DataType::List(item) => item.data_type().is_string(),
        kind => crate::types::of_values(kind).is_string(),
    };
    match expr {
        Expr::Column(column) => table.indexed().iter().copied().find(|name| *name == column.name),
        Expr::Cast(cast) if is_text(cast.field.data_type()) => {
            // A list that is cast to text is no longer an address.
            let name = indexed_column(&cast.expr, table)?;
            let was_list = table.schema().field_with_name(name).ok()?.data_type().is_nested();
            (!was_list || matches!(cast.field.data_type(), DataType::List(_))).then_some(name)
        }
        Expr::ScalarFunction(call) if call.name() == "array_element" => {
            indexed_column(call.args.first()?, table)
        }
        _ => None,
    }
}
