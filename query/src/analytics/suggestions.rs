//! The aggregates that the store has had to answer, and the views that would answer them instead.

use std::time::Duration;

use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::Mutex;
use serde::Serialize;

use super::cache::{Digest, digest_of};
use super::{Dimension, Filters, Grouping, rollups};

const MOST_KEPT: usize = 200;
const MOST_GIVEN: usize = 20;

/// Questions that differ only in the values of filters that are keys of a rollup.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Suggestion {
    group_by: Vec<Dimension>,
    /// The names of those that were set.
    filters: Vec<&'static str>,
    metrics: Vec<String>,
    count: u64,
    total_ms: f64,
    /// How many of `count` were not let run.
    refused: u64,
    /// These two are null where no view can help.
    name: Option<String>,
    sql: Option<String>,
}

#[derive(Default)]
pub(super) struct Suggestions(Mutex<HashMap<Digest, Suggestion>>);

impl Suggestion {
    fn weight(&self) -> (u64, u64) {
        (self.refused, (self.total_ms * 1e3) as u64)
    }
}

impl Suggestions {
    /// `has_first_bit` says whether `firsts` can take each transaction once. One that was refused took no time.
    pub(super) fn note(
        &self,
        filters: &Filters,
        grouping: &Grouping,
        has_first_bit: bool,
        took: Option<Duration>,
    ) {
        let sql = rollups::tailored(filters, grouping)
            .filter(|_| has_first_bit || !grouping.counts_transactions());
        let names = [
            ("protocols", !filters.protocols.is_empty()),
            ("programIds", !filters.programs.is_empty()),
            ("instructionTypes", !filters.types.is_empty()),
            ("signatures", !filters.signatures.is_empty()),
            ("dateRange", filters.days.is_some()),
            ("slotRange", filters.slots.is_some()),
            ("feeRange", filters.fees.is_some()),
            ("computeRange", filters.compute_units.is_some()),
            ("accountsCount", filters.accounts.is_some()),
            ("success", filters.success.is_some()),
            ("topLevelOnly", filters.top_level_only),
            ("errorPattern", filters.error_pattern.is_some()),
            ("logMessage", filters.log_pattern.is_some()),
        ];
        let new = Suggestion {
            group_by: grouping.by.clone(),
            filters: names
                .into_iter()
                .filter_map(|(name, is_set)| is_set.then_some(name))
                .collect(),
            metrics: grouping.metrics.iter().map(ToString::to_string).collect(),
            count: 0,
            total_ms: 0.0,
            refused: 0,
            name: sql.as_ref().map(|sql| format!("records_{}", hex::encode(&digest_of(sql)[..4]))),
            sql,
        };
        let (key, mut seen) = (digest_of(&new), self.0.lock());
        if seen.len() == MOST_KEPT && !seen.contains_key(&key) {
            let cheapest = seen.iter().min_by_key(|(_, it)| it.weight());
            cheapest.map(|(key, _)| *key).and_then(|key| seen.remove(&key));
        }
        let own = seen.entry(key).or_insert(new);
        own.count += 1;
        own.total_ms += took.unwrap_or_default().as_secs_f64() * 1e3;
        own.refused += u64::from(took.is_none());
    }

    /// The costliest, but for those whose SQL a view has by now.
    pub(super) fn list(&self, has_view: impl Fn(&str) -> bool) -> Vec<Suggestion> {
        let seen = self.0.lock();
        let wanted = seen.values().filter(|it| !it.sql.as_deref().is_some_and(&has_view));
        wanted.k_largest_by_key(MOST_GIVEN, |it| it.weight()).cloned().collect()
    }
}
