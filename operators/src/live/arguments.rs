//! Conditions on the decoded arguments of an instruction or an event.

use std::cmp::Ordering;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::decode::path::{self, Found};

/// The most steps in a path.
const LONGEST_PATH: usize = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operator {
    #[default]
    Eq,
    Ne,
    Gt,
    Gte,
    Lt,
    Lte,
    Contains,
    #[serde(alias = "startsWith")]
    StartsWith,
    #[serde(alias = "endsWith")]
    EndsWith,
}

/// How the conditions of one request are joined.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Join {
    #[default]
    And,
    Or,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `field`, `value` and `operator`")]
pub(super) struct Condition {
    #[serde(deserialize_with = "dotted")]
    field: String,
    #[serde(default)]
    operator: Operator,
    /// As text, so that a long integer keeps its digits, in quotes or not.
    #[serde(deserialize_with = "scalar")]
    value: String,
}

fn dotted<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let path = String::deserialize(deserializer)?;
    if path.split('.').any(str::is_empty) || path.split('.').count() > LONGEST_PATH {
        return Err(D::Error::custom(format!(
            "expected 1 to {LONGEST_PATH} names with dots between"
        )));
    }
    Ok(path)
}

fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let json = Box::<RawValue>::deserialize(deserializer)?;
    let value = path::first(json.get(), "").filter(|_| !json.get().starts_with(['[', '{']));
    Ok(value.ok_or(D::Error::custom("expected a string, a number or a boolean"))?.text().into())
}

impl Join {
    pub(super) fn holds(self, conditions: &[Condition], args: &str) -> bool {
        let holds = |condition: &Condition| {
            path::find(args, &condition.field, &mut |found| condition.accepts(found)).is_some()
        };
        match self {
            Self::And => conditions.iter().all(holds),
            Self::Or => conditions.iter().any(holds),
        }
    }
}

impl Condition {
    fn accepts(&self, found: Found<'_>) -> bool {
        match found.items() {
            Some(mut items) => items.any(|item| self.accepts(item)),
            None => self.accepts_text(&found.text()),
        }
    }

    fn accepts_text(&self, text: &str) -> bool {
        let (value, order) = (&*self.value, || compare(text, &self.value));
        match self.operator {
            Operator::Eq => order() == Some(Ordering::Equal),
            Operator::Ne => order() != Some(Ordering::Equal),
            Operator::Gt => order().is_some_and(Ordering::is_gt),
            Operator::Gte => order().is_some_and(Ordering::is_ge),
            Operator::Lt => order().is_some_and(Ordering::is_lt),
            Operator::Lte => order().is_some_and(Ordering::is_le),
            Operator::Contains => text.contains(value),
            Operator::StartsWith => text.starts_with(value),
            Operator::EndsWith => text.ends_with(value),
        }
    }
}

/// Numbers by their values, exactly where both are integers, and text by its bytes.
pub fn compare(a: &str, b: &str) -> Option<Ordering> {
    let integer = |text: &str| arrow::datatypes::i256::from_string(text);
    let float = |text: &str| text.parse::<f64>().ok().filter(|number| number.is_finite());
    match (float(a), float(b)) {
        (None, None) => Some(a.cmp(b)),
        (Some(x), Some(y)) if x == y => {
            integer(a).zip(integer(b)).map_or(Some(Ordering::Equal), |(a, b)| Some(a.cmp(&b)))
        }
        (x, y) => x?.partial_cmp(&y?),
    }
}
