//! Expressions in ClickHouse's dialect. One that could give another result there has no translation.
//!
//! A decimal without a fraction is an `Int128`, and a boolean may be any 0 or 1. Text is written in
//! escapes, so nothing in a query can be read as SQL.

use arrow::array::Array;
use arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use datafusion::common::{DFSchemaRef, ScalarValue};
use datafusion::logical_expr::expr::{InList, Like};
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, SortExpr};
use itertools::Itertools;

use crate::scan::is_utc;
use crate::types::of_values;

/// Translates expressions over some columns.
pub(crate) struct Translator {
    schema: DFSchemaRef,
    names: Vec<String>,
}

impl Translator {
    /// `names` are those of the schema's columns in ClickHouse.
    pub(crate) fn new(schema: DFSchemaRef, names: Vec<String>) -> Self {
        Self { schema, names }
    }

    pub(super) fn kind(&self, expr: &Expr) -> Option<DataType> {
        expr.get_type(&self.schema).ok().map(|kind| of_values(&kind).clone())
    }

    /// The clauses that leave the first `rows` rows.
    pub(crate) fn first_rows(&self, order: &[SortExpr], rows: usize) -> Option<String> {
        let key = |SortExpr { expr, asc, nulls_first }: &SortExpr| {
            // Saying where nulls go keeps ClickHouse from reading in the order of its key.
            let nulls = match (expr.nullable(&self.schema).ok()?, nulls_first) {
                (true, true) => " NULLS FIRST",
                _ => "",
            };
            Some(format!("{} {}{nulls}", self.key(expr)?, if *asc { "ASC" } else { "DESC" }))
        };
        let keys: Vec<String> = order.iter().map(key).collect::<Option<_>>()?;
        let order_by = if keys.is_empty() { "" } else { " ORDER BY " };
        Some(format!("{order_by}{} LIMIT {rows}", keys.join(", ")))
    }

    /// An expression that is compared, sorted or grouped by.
    pub(super) fn key(&self, expr: &Expr) -> Option<String> {
        (!self.kind(expr)?.is_nested()).then(|| self.expr(expr))?
    }

    pub(crate) fn expr(&self, expr: &Expr) -> Option<String> {
        let is =
            |value: &Expr, truth: &str| Some(format!("ifNull({} = {truth}, 0)", self.expr(value)?));
        Some(match expr {
            Expr::Alias(alias) => self.expr(&alias.expr)?,
            Expr::Column(column) => self.names[self.schema.maybe_index_of_column(column)?].clone(),
            Expr::Literal(value, _) => literal(value)?,
            Expr::BinaryExpr(binary) => self.binary(binary, &self.kind(expr)?)?,
            Expr::Not(value) => format!("not({})", self.expr(value)?),
            Expr::IsNull(value) | Expr::IsUnknown(value) => format!("isNull({})", self.key(value)?),
            Expr::IsNotNull(value) | Expr::IsNotUnknown(value) => {
                format!("isNotNull({})", self.key(value)?)
            }
            Expr::IsTrue(value) => is(value, "1")?,
            Expr::IsFalse(value) => is(value, "0")?,
            Expr::IsNotTrue(value) => format!("not({})", is(value, "1")?),
            Expr::IsNotFalse(value) => format!("not({})", is(value, "0")?),
            Expr::InList(InList { expr, list, negated }) => {
                let item =
                    |item: &Expr| literal(item.as_literal().filter(|value| !value.is_null())?);
                let items: Vec<String> = list.iter().map(item).collect::<Option<_>>()?;
                // A set rounds its times to the unit of the column.
                (!items.is_empty() && !self.kind(expr)?.is_temporal()).then_some(())?;
                format!(
                    "({} {}IN ({}))",
                    self.key(expr)?,
                    if *negated { "NOT " } else { "" },
                    items.join(", ")
                )
            }
            Expr::Like(Like {
                negated,
                expr,
                pattern,
                escape_char: None,
                case_insensitive: false,
            }) => {
                let pattern = text_of(pattern).filter(|pattern| !pattern.contains('\\'))?;
                let function = if *negated { "notLike" } else { "like" };
                format!("{function}({}, {})", self.expr(expr)?, quote(pattern.as_bytes()))
            }
            Expr::Case(case) if !self.kind(expr)?.is_nested() => self.case(case)?,
            Expr::Cast(cast) => self.cast(&cast.expr, of_values(cast.field.data_type()))?,
            Expr::ScalarFunction(call) => self.function(call.name(), &call.args)?,
            _ => return None,
        })
    }

    fn binary(
        &self,
        BinaryExpr { left, op, right }: &BinaryExpr,
        result: &DataType,
    ) -> Option<String> {
        use Operator::{
            And, BitwiseAnd, Divide, Eq, Gt, GtEq, Lt, LtEq, Minus, Modulo, Multiply, NotEq, Or,
            Plus,
        };
        let (a, b) = (self.key(left)?, self.key(right)?);
        let digits = |side: &Expr| match (side.as_literal(), self.kind(side)?) {
            (Some(ScalarValue::Decimal128(Some(value), ..)), _) => {
                Some(value.unsigned_abs().max(1).ilog10() + 1)
            }
            (_, DataType::Decimal128(digits, 0)) => Some(digits.into()),
            _ => None,
        };
        let is_positive = || {
            let value = right.as_literal().and_then(|value| value.cast_to(&DataType::Float64).ok());
            matches!(value, Some(ScalarValue::Float64(Some(1e-30..1e30))))
        };
        let function = match (op, result) {
            (Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or, _) => {
                return Some(format!("({a} {op} {b})"));
            }
            (BitwiseAnd, whole) if whole.is_integer() => "bitAnd",
            (Plus, DataType::Decimal128(_, 0)) => "plus",
            (Minus, DataType::Decimal128(_, 0)) => "minus",
            (Multiply, DataType::Decimal128(_, 0)) if digits(left)? + digits(right)? <= 38 => {
                "multiply"
            }
            (Modulo, DataType::Decimal128(_, 0)) if is_positive() => "modulo",
            (Modulo, whole) if whole.is_integer() && is_positive() => "modulo",
            (Divide, whole) if whole.is_integer() && is_positive() => "intDiv",
            // These cannot make a NaN or a negative zero, which the engines order differently.
            (Multiply, DataType::Float64) if is_positive() => "multiply",
            (Divide, DataType::Float64) if is_positive() => "divide",
            _ => return None,
        };
        Some(format!("{function}({a}, {b})"))
    }

    fn case(&self, Case { expr, when_then_expr, else_expr }: &Case) -> Option<String> {
        let subject = expr.as_ref().map_or(Some(None), |subject| self.key(subject).map(Some))?;
        let kind = self.kind(&when_then_expr.first()?.1)?;
        // The branches must have one type, and ClickHouse has none that holds both signs of 64 bits.
        let branch = |value: &Expr| match self.expr(value)? {
            text if kind.is_integer() && text != "NULL" => Some(format!("to{kind}({text})")),
            text => Some(text),
        };
        let mut arguments = Vec::new();
        for (when, then) in when_then_expr {
            let when = self.key(when)?;
            arguments.push(
                subject.as_ref().map_or(when.clone(), |subject| format!("({subject} = {when})")),
            );
            arguments.push(branch(then)?);
        }
        arguments.push(else_expr.as_deref().map_or(Some("NULL".into()), branch)?);
        Some(format!("multiIf({})", arguments.join(", ")))
    }

    fn cast(&self, value: &Expr, to: &DataType) -> Option<String> {
        use DataType::{Boolean, Date32, Decimal128, Float64, Int64, List, Timestamp, UInt64};
        let (from, text) = (self.kind(value)?, self.expr(value)?);
        let holds = |to: &DataType| {
            to.primitive_width() > from.primitive_width()
                && (to.is_signed_integer() || from.is_unsigned_integer())
        };
        Some(match (&from, to) {
            (from, to) if from == to || (from.is_string() && to.is_string()) => text,
            (List(from), List(to))
                if from.data_type().is_string() && to.data_type().is_string() =>
            {
                text
            }
            (Timestamp(from_unit, _), Timestamp(unit, _))
                if is_utc(&from) && is_utc(to) && unit >= from_unit =>
            {
                text
            }
            (Timestamp(..), Date32) if is_utc(&from) => format!("toDate32({text})"),
            (Decimal128(from, 0), Decimal128(to, 0)) if to >= from => text,
            (Decimal128(from, 0), DataType::Decimal256(to, 0)) if to >= from => {
                format!("toInt256({text})")
            }
            (whole, Decimal128(20.., 0)) if whole.is_integer() => format!("toInt128({text})"),
            (whole, Float64) if whole.is_integer() => format!("toFloat64({text})"),
            (whole, to)
                if to.is_integer() && (*whole == Boolean || (whole.is_integer() && holds(to))) =>
            {
                format!("to{to}({text})")
            }
            // Both engines fail the query on a value that does not fit.
            (Decimal128(_, 0) | UInt64, Int64) => {
                format!("accurateCast({text}, 'Nullable(Int64)')")
            }
            _ => return None,
        })
    }

    fn function(&self, name: &str, arguments: &[Expr]) -> Option<String> {
        let time = |value: &Expr| is_utc(&self.kind(value)?).then(|| self.expr(value))?;
        let is_texts = |list: &Expr| matches!(self.kind(list), Some(DataType::List(item)) if item.data_type().is_string());
        let call = |function: &str| {
            let arguments: Vec<String> =
                arguments.iter().map(|value| self.expr(value)).collect::<Option<_>>()?;
            Some(format!("{function}({})", arguments.join(", ")))
        };
        let is_constant = |value: &Expr| value.as_literal().is_some_and(|value| !value.is_null());
        let every = |seconds: i64, value: &Expr| {
            let millis = seconds.checked_mul(1000).filter(|&millis| millis > 0)?;
            let since_1970 =
                format!("toUnixTimestamp64Milli(toDateTime64({}, 3, 'UTC'))", time(value)?);
            Some(format!(
                "fromUnixTimestamp64Milli(intDiv({since_1970}, {millis}) * {millis}, 'UTC')"
            ))
        };
        match (name, arguments) {
            ("array_has", [list, item]) if is_texts(list) && is_constant(item) => call("has"),
            ("array_has_any", [list, items]) if is_texts(list) && is_constant(items) => {
                call("hasAny")
            }
            ("array_has_all", [list, items]) if is_texts(list) && is_constant(items) => {
                call("hasAll")
            }
            ("array_element", [_, place]) if is_constant(place) => call("arrayElementOrNull"),
            ("array_length" | "cardinality" | "octet_length", [_]) => call("length"),
            ("character_length", [_]) => call("lengthUTF8"),
            ("starts_with", [_, _]) => call("startsWith"),
            ("encode", [bytes, how]) if text_of(how)? == "hex" => {
                Some(format!("lower(hex({}))", self.expr(bytes)?))
            }
            ("to_unixtime", [value]) => {
                Some(format!("toUnixTimestamp64Second(toDateTime64({}, 3, 'UTC'))", time(value)?))
            }
            ("date_trunc", [unit, value]) => match text_of(unit)?.to_lowercase().as_str() {
                "second" => every(1, value),
                "minute" => every(60, value),
                "hour" => every(3600, value),
                "day" => every(86_400, value),
                "month" => {
                    Some(format!("toDateTime64(toStartOfMonth({}), 3, 'UTC')", time(value)?))
                }
                _ => None,
            },
            ("date_bin", [stride, value]) => match stride.as_literal()? {
                &ScalarValue::IntervalMonthDayNano(Some(IntervalMonthDayNano {
                    months: 0,
                    days,
                    nanoseconds,
                })) if nanoseconds % 1_000_000_000 == 0 => {
                    every(i64::from(days) * 86_400 + nanoseconds / 1_000_000_000, value)
                }
                _ => None,
            },
            ("date_part", [part, value]) if text_of(part)?.eq_ignore_ascii_case("dow") => {
                Some(format!("toInt32(toDayOfWeek({}) % 7)", time(value)?))
            }
            ("date_part", [part, value]) => {
                let function = match text_of(part)?.to_lowercase().as_str() {
                    "year" => "toYear",
                    "month" => "toMonth",
                    "day" => "toDayOfMonth",
                    "hour" => "toHour",
                    "minute" => "toMinute",
                    _ => return None,
                };
                Some(format!("toInt32({function}({}))", time(value)?))
            }
            _ => None,
        }
    }
}

fn text_of(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

fn literal(value: &ScalarValue) -> Option<String> {
    let kind = of_values(&value.data_type()).clone();
    Some(match value {
        _ if value.is_null() => (!kind.is_nested()).then(|| "NULL".into())?,
        _ if kind.is_integer() => format!("to{kind}({value})"),
        _ if kind.is_string() => quote(value.try_as_str()??.as_bytes()),
        ScalarValue::Boolean(Some(flag)) => flag.to_string(),
        ScalarValue::Binary(Some(bytes)) => quote(bytes),
        ScalarValue::Decimal128(Some(whole), _, 0) => format!("toInt128('{whole}')"),
        // By its bits, because ClickHouse does not read every decimal to the nearest float.
        ScalarValue::Float64(Some(number)) if number.is_normal() || number.to_bits() == 0 => {
            format!("reinterpretAsFloat64(toUInt64({}))", number.to_bits())
        }
        ScalarValue::Date32(Some(days @ 0..100_000)) => {
            format!("addDays(toDate32('1970-01-01'), {days})")
        }
        ScalarValue::List(list) if !list.values().is_empty() && list.values().null_count() == 0 => {
            let item = |at: usize| literal(&ScalarValue::try_from_array(list.values(), at).ok()?);
            format!(
                "[{}]",
                (0..list.values().len()).map(item).collect::<Option<Vec<_>>>()?.join(", ")
            )
        }
        _ if is_utc(&kind) => match value
            .cast_to(&DataType::Timestamp(TimeUnit::Nanosecond, Some("UTC".into())))
            .ok()?
        {
            ScalarValue::TimestampNanosecond(Some(time @ 0..), _) if time % 1_000_000 == 0 => {
                format!("fromUnixTimestamp64Milli(toInt64({}), 'UTC')", time / 1_000_000)
            }
            ScalarValue::TimestampNanosecond(Some(time @ 0..), _) => {
                format!("fromUnixTimestamp64Nano(toInt64({time}), 'UTC')")
            }
            _ => return None,
        },
        _ => return None,
    })
}

pub(crate) fn quote(bytes: &[u8]) -> String {
    let escaped = bytes.iter().format_with("", |&byte, write| match byte.is_ascii_alphanumeric() {
        true => write(&char::from(byte)),
        false => write(&format_args!("\\x{byte:02x}")),
    });
    format!("'{escaped}'")
}
