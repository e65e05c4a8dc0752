//! Times as clients give them.

use serde_json::Value;

/// A larger number is in milliseconds or finer: in seconds it would be past the year 2286.
const LATEST_SECOND: i64 = 10_000_000_000;

/// Unix seconds, from those or from text.
pub(crate) fn seconds(time: &Value) -> Option<i64> {
    match time {
        Value::String(text) => rounded(text, f64::ceil),
        number => checked(number.as_f64()?.ceil()),
    }
}

/// Unix seconds, from a date or a time. Without a zone it is in UTC.
pub(crate) fn rounded(text: &str, round: fn(f64) -> f64) -> Option<i64> {
    let nanoseconds = arrow::compute::kernels::cast_utils::string_to_timestamp_nanos(text).ok()?;
    checked(round((nanoseconds / 1000) as f64 / 1e6))
}

fn checked(seconds: f64) -> Option<i64> {
    Some(seconds as i64).filter(|seconds| (0..LATEST_SECOND).contains(seconds))
}
