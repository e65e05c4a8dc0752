//! Where a backfill starts: a slot, or a time back from the tip.

use std::str::FromStr;

use serde_json::json;
use slotflow_chain::Slot;

use super::client::{CallError, Client, Meaning};
use super::slot_options;

/// Where to look for a block after a slot that has none. A leader skips four at a time.
const PROBES: [Slot; 7] = [0, 1, 2, 4, 8, 32, 128];
const CLOSE_ENOUGH_SECONDS: i64 = 60;

/// The first slot wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// This one.
    Slot(Slot),
    /// The first with a block at most this many seconds older than the finalized tip.
    SecondsBack(u32),
}

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "expected a slot, or a time back such as 90s, 30m, 12h or 7d";
        let text = text.replace(['_', ' '], "").to_lowercase();
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let seconds = match unit {
            "" => return number.parse().map(Self::Slot).map_err(|_| EXPECTED),
            "s" | "second" | "seconds" => 1,
            "m" | "min" | "minute" | "minutes" => 60,
            "h" | "hour" | "hours" => 3600,
            "d" | "day" | "days" => 86_400,
            "w" | "week" | "weeks" => 7 * 86_400,
            _ => return Err(EXPECTED),
        };
        number
            .parse()
            .ok()
            .and_then(|count: u32| count.checked_mul(seconds))
            .map(Self::SecondsBack)
            .ok_or(EXPECTED)
    }
}

impl Start {
    /// The first slot, and whether the node's history begins later than was asked. Slot times have
    /// changed over the years, so a time is found by search, mostly in under 50 calls.
    pub(super) async fn resolve(self, client: &Client) -> Result<(Slot, bool), CallError> {
        let oldest = match client.call("getFirstAvailableBlock", json!([])).await {
            Err(error) if error.meaning() == Meaning::Unreachable => return Err(error),
            oldest => oldest.unwrap_or(0),
        };
        let back = match self {
            Self::Slot(slot) => return Ok((slot, slot < oldest)),
            Self::SecondsBack(back) => back,
        };
        let tip: Slot = client.call("getSlot", slot_options()).await?;
        let wanted = time_from(client, tip, tip).await?.ok_or(CallError::Null)? - i64::from(back);
        let is_recent = async |slot: Slot| {
            Ok::<_, CallError>(time_from(client, slot, tip).await? >= Some(wanted))
        };
        let (mut low, mut high) =
            (tip.saturating_sub(u64::from(back) + 1).max(oldest.min(tip)), tip);
        while low > oldest && is_recent(low).await? {
            (low, high) = (low.saturating_sub(tip - low).max(oldest), low);
        }
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if is_recent(middle).await? { (low, middle) } else { (middle + 1, high) };
        }
        Ok((high, time_from(client, high, tip).await? > Some(wanted + CLOSE_ENOUGH_SECONDS)))
    }
}

/// The time of a block at or a little after `slot`, unless the node has none there.
async fn time_from(client: &Client, slot: Slot, tip: Slot) -> Result<Option<i64>, CallError> {
    for slot in
        PROBES.map(|ahead| slot.saturating_add(ahead)).into_iter().filter(|&slot| slot <= tip)
    {
        match client.call("getBlockTime", json!([slot])).await {
            Err(error) if error.meaning() == Meaning::Unreachable => return Err(error),
            Err(error) if matches!(error.meaning(), Meaning::Absent | Meaning::NotYet) => {}
            time => return Ok(time.ok()),
        }
    }
    Ok(None)
}
