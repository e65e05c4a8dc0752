//! The second parameter of `streamSubscribe`.

use serde::Deserialize;
use serde_json::Value;
use slotflow_chain::{Commitment, Slot};

use super::replay::Origin;

/// A larger number is in milliseconds or finer: in seconds it would be past the year 2286.
const LATEST_SECOND: i64 = 10_000_000_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub(super) struct StreamOptions {
    pub(super) commitment: Commitment,
    pub(super) to_slot: Option<Slot>,
    from_slot: Option<Slot>,
    from_time: Option<Value>,
    after: Option<String>,
}

impl StreamOptions {
    /// Where to begin, unless the subscription simply follows the live feed.
    pub(super) fn origin(&self) -> Result<Option<Origin>, String> {
        Ok(match (self.from_slot, &self.from_time, &self.after) {
            // A client that reconnects sends its first options again, with its cursor added.
            (.., Some(cursor)) => {
                Some(Origin::Cursor(cursor.parse().map_err(|why| format!("after: {why}"))?))
            }
            (Some(_), Some(_), _) => return Err("give `fromSlot` or `fromTime`, not both".into()),
            (Some(slot), ..) if self.to_slot.is_some_and(|last| last < slot) => {
                return Err("`toSlot` is below `fromSlot`".into());
            }
            (Some(slot), ..) => Some(Origin::Slot(slot)),
            (_, Some(time), _) => Some(Origin::Time(seconds(time).ok_or(
                "fromTime: expected Unix seconds, or a time such as \"2026-03-01T12:00:00Z\"",
            )?)),
            _ => self.to_slot.map(|_| Origin::Now),
        })
    }
}

fn seconds(time: &Value) -> Option<i64> {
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
