//! A row of `commits`: all that is committed, so that a reader needs only the latest.
//!
//! A writer numbers its attempts upward from a random start, and starts afresh after any failure.
//! So the committed attempts are a few ranges, however many commits there have been.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use slotflow_chain::{Coverage, Slot};

use super::schema::{ATTEMPT, DECODING, current_decoding};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) number: u64,
    /// The attempt that wrote it.
    pub(super) attempt: u64,
    pub(super) accepted: Vec<Range<u64>>,
    pub(super) coverage: Coverage,
    pub(super) decodings: Decodings,
    /// Each set of decoders that blocks have been committed under.
    pub(super) decoders: BTreeSet<u64>,
}

/// The slots at which the decoding that counts changes, in order, and to what. It begins as 0.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Decodings(Vec<(Slot, u32)>);

impl Decodings {
    pub(super) fn at(&self, slot: Slot) -> u32 {
        self.0.iter().rfind(|(from, _)| *from <= slot).map_or(0, |(_, decoding)| *decoding)
    }

    pub(super) fn highest(&self) -> u32 {
        self.0.iter().map(|(_, decoding)| *decoding).max().unwrap_or(0)
    }

    pub(super) fn set(&mut self, slots: RangeInclusive<Slot>, decoding: u32) {
        let (first, after) = (*slots.start(), slots.end() + 1);
        let resumed = self.at(after);
        self.0.retain(|(from, _)| !(first..=after).contains(from));
        self.0.extend([(first, decoding), (after, resumed)]);
        self.0.sort_unstable();
        self.0.dedup_by_key(|(_, decoding)| *decoding);
    }

    pub(super) fn condition(&self) -> String {
        match self.0.is_empty() {
            true => String::new(),
            false => format!(" AND {DECODING} = {}", self.current()),
        }
    }

    /// SQL for the decoding that counts in a row's slot.
    pub(super) fn current(&self) -> String {
        let (edges, numbers) = self.lists();
        current_decoding(&format!("{edges:?}"), &format!("{numbers:?}"))
    }

    fn lists(&self) -> (Vec<Slot>, Vec<u32>) {
        self.0.iter().copied().unzip()
    }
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
    decoded_from: Vec<u64>,
    decodings: Vec<u32>,
    decoders: Vec<u64>,
}

/// The start of a range of attempts that no other writer will come near.
pub(super) fn fresh_attempt() -> u64 {
    rand::random_range(1..1 << 63)
}

impl Record {
    /// The record that follows, if `attempt` commits.
    pub(super) fn next(mut self, attempt: u64) -> Self {
        match self.accepted.last_mut() {
            Some(range) if range.end == attempt => range.end += 1,
            _ => self.accepted.push(attempt..attempt + 1),
        }
        Self { number: self.number + 1, attempt, ..self }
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

    /// Tells this store's rows from those of another, unless both have only had one set of decoders.
    pub(super) fn lineage(&self) -> (Option<u64>, String) {
        let only = self.decoders.iter().exactly_one().ok().filter(|_| self.decodings.0.is_empty());
        let store = self.accepted.first().map_or(0, |range| range.start);
        (only.copied(), format!("{store}{}", self.decodings.condition()))
    }

    pub(super) fn to_row(&self) -> serde_json::Result<Row> {
        let (starts, ends) = self.accepted.iter().map(|range| (range.start, range.end)).unzip();
        let (kept_from, coverage) =
            (self.coverage.kept_from(), serde_json::to_string(&self.coverage)?);
        let (&Self { number, attempt, .. }, (decoded_from, decodings)) =
            (self, self.decodings.lists());
        let decoders = self.decoders.iter().copied().collect();
        Ok(Row {
            number,
            attempt,
            starts,
            ends,
            kept_from,
            coverage,
            decoded_from,
            decodings,
            decoders,
        })
    }

    pub(super) fn from_row(
        Row { number, attempt, starts, ends, coverage, decoded_from, decodings, decoders, .. }: Row,
    ) -> serde_json::Result<Self> {
        let accepted = starts.into_iter().zip(ends).map(|(start, end)| start..end).collect();
        let decodings = Decodings(decoded_from.into_iter().zip(decodings).collect());
        Ok(Self {
            number,
            attempt,
            accepted,
            coverage: serde_json::from_str(&coverage)?,
            decodings,
            decoders: decoders.into_iter().collect(),
        })
    }
}
