//! Times as clients give them.

use serde_json::Value;

/// A larger number is in milliseconds or finer: in seconds it would be past the year 2286.
const LATEST_SECOND: i64 = 10_000_000_000;

/// Unix seconds, from those or from text.
pub(crate) fn seconds(time: &Value) -> Option<i64> {
    let seconds = match time {
        Value::String(text) => {
            let nanoseconds =
                arrow::compute::kernels::cast_utils::string_to_timestamp_nanos(text).ok()?;
            (nanoseconds as f64 / 1e9).ceil()
        }
        number => number.as_f64()?.ceil(),
    };
    Some(seconds as i64).filter(|seconds| (0..LATEST_SECOND).contains(seconds))
}
