//! Times and amounts, as Hyperion writes them.

use chrono::DateTime;
use serde::Serialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

pub(super) const SLOTS_IN_EPOCH: u64 = 432_000;
pub(super) const HOUR: i64 = 3600;
pub(super) const DAY: i64 = 24 * HOUR;

/// In Unix seconds.
pub(super) fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64
}

/// In UTC, with no zone.
pub(super) fn timestamp(seconds: Option<i64>) -> Option<String> {
    Some(format!("{:?}.000", DateTime::from_timestamp_secs(seconds?)?.naive_utc()))
}

/// A number, or a string where JavaScript would lose digits of it.
pub(super) fn exact(value: impl Into<i128>) -> Value {
    match value.into() {
        small if small.unsigned_abs() < 1 << 53 => (small as i64).into(),
        large => large.to_string().into(),
    }
}

/// An amount in whole tokens: as exact text, and as the nearest float.
pub(super) fn whole(amount: u128, decimals: Option<u32>) -> Option<(String, f64)> {
    let decimals = usize::from(u8::try_from(decimals?).ok()?);
    let mut text = format!("{amount:0digits$}", digits = decimals + 1);
    if decimals > 0 {
        text.insert(text.len() - decimals, '.');
    }
    text.parse().ok().map(|float| (text, float))
}

pub(super) fn raw(record: &impl Serialize) -> Box<RawValue> {
    to_raw_value(record).expect("its keys are text")
}
