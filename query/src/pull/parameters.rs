//! The values of a query's placeholders. They become literals before it is planned, so that they
//! follow the same rules, and never pass through its text.

use std::ops::ControlFlow;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{Expr, Value, visit_expressions, visit_expressions_mut};
use serde::{Deserialize, Serialize};

use crate::types;

/// Of all values together, each as often as it is used.
const MOST_BYTES: usize = 1 << 20;

/// See the module's documentation.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Parameter {
    Null,
    Flag(bool),
    Number(String),
    Text(String),
    /// In hex.
    Bytes(String),
}

impl Parameter {
    /// From the first row of a column. A time becomes text, which SQL compares with times.
    pub fn of(column: &ArrayRef) -> Result<Self> {
        let kind = types::of_values(column.data_type());
        if kind.is_nested() {
            return plan_err!("a parameter cannot be a {kind}");
        }
        let text = array_value_to_string(column, 0)?;
        Ok(match kind {
            _ if column.logical_nulls().is_some_and(|nulls| nulls.is_null(0)) => Self::Null,
            DataType::Boolean => Self::Flag(text == "true"),
            DataType::Binary | DataType::LargeBinary | DataType::BinaryView => Self::Bytes(text),
            kind if kind.is_numeric() => Self::Number(text),
            _ => Self::Text(text),
        })
    }

    fn literal(&self) -> Value {
        match self.clone() {
            Self::Null => Value::Null,
            Self::Flag(flag) => Value::Boolean(flag),
            Self::Number(digits) => Value::Number(digits, false),
            Self::Text(text) => Value::SingleQuotedString(text),
            Self::Bytes(digits) => Value::HexStringLiteral(digits),
        }
    }
}

/// Puts values in for `$1` or `?`, or nulls without any, and says how many it takes.
pub(super) fn bind(statement: &mut Statement, values: Option<&[Parameter]>) -> Result<usize> {
    let (Statement::Statement(statement), mut count) = (statement, 0) else { return Ok(0) };
    // A statement is not visited in the order of its text.
    let (mut marks, mut bytes) = (Vec::new(), 0);
    _ = visit_expressions(statement, |expr| {
        if let Expr::Value(it) = expr
            && it.value == Value::Placeholder("?".into())
        {
            marks.push(it.span.start);
        }
        ControlFlow::<()>::Continue(())
    });
    let flow = visit_expressions_mut(statement, |expr| {
        let Expr::Value(literal) = expr else { return ControlFlow::Continue(()) };
        let Value::Placeholder(name) = &literal.value else { return ControlFlow::Continue(()) };
        let number = if name == "?" {
            Some(marks.iter().filter(|&&mark| mark <= literal.span.start).count())
        } else {
            name.get(1..).and_then(|it| it.parse::<u16>().ok()).map(usize::from)
        };
        let value = number.and_then(|number| {
            values.map_or(Some(&Parameter::Null), |all| all.get(number.checked_sub(1)?))
        });
        let Some((number, value)) = number.zip(value) else {
            return ControlFlow::Break(plan_datafusion_err!(
                "there is no value for the parameter {name}"
            ));
        };
        if let Parameter::Number(text) | Parameter::Text(text) | Parameter::Bytes(text) = value {
            bytes += text.len();
        }
        if bytes > MOST_BYTES {
            return ControlFlow::Break(plan_datafusion_err!("the parameters come to over 1 MiB"));
        }
        (count, literal.value) = (count.max(number), value.literal());
        ControlFlow::Continue(())
    });
    flow.break_value().map_or(Ok(count), Err)
}
