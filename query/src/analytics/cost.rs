//! The complexity score of a question.

use std::time::Duration;

use super::{Question, Shape};

const ROWS_FOR_A_POINT: f64 = 10_000.0;
const MANY_ROWS: u64 = 5_000_000;
const MANY_DIMENSIONS: usize = 3;

/// See the module's documentation.
#[derive(Debug, Clone, Copy, Default)]
pub struct Cost {
    /// Those of a rollup or of the store that the answer is made from.
    pub rows: u64,
    /// The work was done to learn this.
    pub is_spent: bool,
    dimensions: usize,
    metrics: usize,
}

impl Cost {
    pub(super) fn new(question: &Question, rows: u64, is_spent: bool) -> Self {
        let (dimensions, metrics) = match &question.shape {
            Shape::Groups(grouping) => (grouping.by.len(), grouping.metrics.len()),
            Shape::Rows(_) => (0, 0),
        };
        Self { rows, is_spent, dimensions, metrics }
    }

    /// What the rows cost.
    pub fn base(&self) -> f64 {
        self.rows as f64 / ROWS_FOR_A_POINT
    }

    /// By how much the dimensions multiply that.
    pub fn multiplier(&self) -> f64 {
        2f64.powi(self.dimensions as i32)
    }

    /// What the metrics add.
    pub fn aggregation(&self) -> f64 {
        self.base() * 0.1 * self.metrics as f64
    }

    /// All of it.
    pub fn score(&self) -> f64 {
        self.base() * self.multiplier() + self.aggregation()
    }

    /// How to make it cheaper, where a score over `most` is refused.
    pub fn recommendations(&self, most: f64) -> Vec<&'static str> {
        let all = [
            (self.rows > MANY_ROWS, "Narrow it by dateRange, slotRange, protocols or signatures."),
            (
                self.score() > most,
                "Ask what a rollup can answer, or add a view from /admin/suggest-materialized-views.",
            ),
            (
                self.dimensions > MANY_DIMENSIONS,
                "Group by fewer dimensions: each doubles the score.",
            ),
        ];
        all.into_iter().filter_map(|(applies, advice)| applies.then_some(advice)).collect()
    }

    pub(super) fn time_limit(&self) -> Duration {
        Duration::from_secs(match self.score() {
            ..100.0 => 10,
            ..500.0 => 30,
            _ => 90,
        })
    }
}
