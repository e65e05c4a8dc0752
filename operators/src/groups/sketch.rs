//! Percentiles from counts in buckets whose bounds grow by a fixed factor.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The middle of a bucket is then within 0.4% of all in it.
const GROWTH: f64 = 1.008;
/// Keeps the bucket of the least positive float above that of zero.
const OFFSET: i32 = 100_000;

/// How many values are in each bucket. Buckets are numbered and listed in the order of their values.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Sketch(Vec<(i32, u64)>);

impl Sketch {
    pub(super) fn add(&mut self, value: f64) {
        let step = (value.abs().min(f64::MAX).ln() / GROWTH.ln()).round() as i32;
        let bucket = if value == 0.0 { 0 } else { (step + OFFSET) * 1f64.copysign(value) as i32 };
        match self.0.binary_search_by_key(&bucket, |(bucket, _)| *bucket) {
            Ok(at) => self.0[at].1 += 1,
            Err(at) => self.0.insert(at, (bucket, 1)),
        }
    }

    pub(super) fn merge(&mut self, other: &Self, times: u64) {
        let more = other.0.iter().map(|&(bucket, count)| (bucket, count * times));
        let both = self.0.iter().copied().merge_join_by(more, |a, b| a.0.cmp(&b.0));
        self.0 = both.map(|pair| pair.reduce(|a, b| (a.0, a.1 + b.1))).collect();
    }

    /// Between two values, it is interpolated, as by `percentile_cont`.
    pub(super) fn percentile(&self, share: f64) -> Option<f64> {
        let rank =
            share * self.0.iter().map(|(_, count)| count).sum::<u64>().checked_sub(1)? as f64;
        let value_at = |rank: f64| {
            let mut seen = 0;
            let (bucket, _) = self.0.iter().find(|(_, count)| {
                seen += *count;
                seen as f64 > rank
            })?;
            Some(f64::from(bucket.signum()) * GROWTH.powi(bucket.abs() - OFFSET))
        };
        let (below, above) = (value_at(rank.floor())?, value_at(rank.ceil())?);
        Some(below + (above - below) * rank.fract())
    }
}
