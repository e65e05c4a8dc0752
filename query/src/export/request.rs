//! What an export is asked to hold.

use serde::{Deserialize, Serialize};
use slotflow_chain::Slot;
use slotflow_sinks::export::Format;

/// The same request gives the same file, once it has `slots`.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `sql`")]
#[allow(missing_docs)]
pub struct Request {
    pub sql: String,
    #[serde(default)]
    pub format: Format,
    /// Those of the query's columns that are written. The others can still be sampled or split by.
    pub columns: Option<Vec<String>>,
    pub sampling: Option<Sampling>,
    pub splits: Option<Splits>,
    pub preprocessing: Option<Preprocessing>,
    #[serde(default)]
    pub seed: u32,
    /// Ranges that history must have, and outside which nothing is read.
    pub slots: Option<Vec<(Slot, Slot)>>,
}

/// Which rows are taken.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Sampling {
    #[serde(default)]
    pub strategy: Strategy,
    pub rate: f64,
    pub column: Option<String>,
}

/// See the variants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// All the rows of a value of the column are taken, or none.
    #[default]
    #[serde(alias = "RANDOM")]
    Random,
    /// Each value of the column keeps the same share of its rows.
    #[serde(alias = "STRATIFIED")]
    Stratified,
}

/// Which rows are for what. The first of `train`, `test` and `val` that is left out has the rest.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Splits {
    pub train: Option<f64>,
    pub test: Option<f64>,
    pub val: Option<f64>,
    #[serde(default)]
    pub by: SplitBy,
    pub column: Option<String>,
    /// How long after the end of a split rows are left out: seconds, or units of an integer column.
    #[serde(default)]
    pub embargo: u32,
}

/// See the variants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SplitBy {
    /// Training comes first, then validation, and the test last.
    #[default]
    #[serde(alias = "TIME")]
    Time,
    /// All the rows of a value of the column are in one split.
    #[serde(alias = "HASH")]
    Hash,
}

/// The columns that are changed to fit the training split.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Preprocessing {
    pub normalize: Vec<String>,
    pub one_hot_encode: Vec<String>,
}
