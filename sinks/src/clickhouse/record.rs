//! A row of `commits`: all that is committed, so that a reader needs only the latest.
//!
//! A writer numbers its attempts upward from a random start, and starts afresh after any failure.
//! So the committed attempts are a few ranges, however many commits there have been.

use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use slotflow_chain::Coverage;

use super::schema::ATTEMPT;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) number: u64,
    /// The attempt that wrote it.
    pub(super) attempt: u64,
    pub(super) accepted: Vec<Range<u64>>,
    pub(super) coverage: Coverage,
}

/// A [`Record`] as ClickHouse holds it.
#[derive(clickhouse::Row, Serialize, Deserialize)]
pub(super) struct Row {
    number: u64,
    attempt: u64,
    starts: Vec<u64>,
    ends: Vec<u64>,
    kept_from: u64,
    coverage: String,
}

/// The start of a range of attempts that no other writer will come near.
pub(super) fn fresh_attempt() -> u64 {
    rand::random_range(1..1 << 63)
}

impl Record {
    /// The record that follows, if `attempt` commits.
    pub(super) fn next(&self, attempt: u64, coverage: Coverage) -> Self {
        let mut accepted = self.accepted.clone();
        match accepted.last_mut() {
            Some(range) if range.end == attempt => range.end += 1,
            _ => accepted.push(attempt..attempt + 1),
        }
        Self { number: self.number + 1, attempt, accepted, coverage }
    }

    /// The condition that holds for just the rows that it commits.
    pub(super) fn condition(&self) -> String {
        const FEW: usize = 4;
        let attempts = if self.accepted.len() <= FEW {
            let within = |range: &Range<u64>| {
                format!("{ATTEMPT} BETWEEN {} AND {}", range.start, range.end - 1)
            };
            self.accepted.iter().map(within).chain(["false".into()]).join(" OR ")
        } else {
            let starts = self.accepted.iter().map(|range| range.start);
            let edges = starts.clone().chain(self.accepted.iter().map(|range| range.end));
            let (edges, starts) = (edges.sorted().join(", "), starts.format(", "));
            format!("roundDown({ATTEMPT}, [0, {edges}]) IN ({starts})")
        };
        match self.coverage.kept_from() {
            0 => attempts,
            kept_from => format!("({attempts}) AND slot >= {kept_from}"),
        }
    }

    pub(super) fn to_row(&self) -> serde_json::Result<Row> {
        let (starts, ends) = self.accepted.iter().map(|range| (range.start, range.end)).unzip();
        let (kept_from, coverage) =
            (self.coverage.kept_from(), serde_json::to_string(&self.coverage)?);
        Ok(Row { number: self.number, attempt: self.attempt, starts, ends, kept_from, coverage })
    }

    pub(super) fn from_row(
        Row { number, attempt, starts, ends, coverage, .. }: Row,
    ) -> serde_json::Result<Self> {
        let accepted = starts.into_iter().zip(ends).map(|(start, end)| start..end).collect();
        Ok(Self { number, attempt, accepted, coverage: serde_json::from_str(&coverage)? })
    }
}
