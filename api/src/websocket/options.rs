//! The second parameter of `streamSubscribe`.

use serde::Deserialize;
use serde_json::Value;
use slotflow_chain::{Commitment, Slot};
use slotflow_operators::live::Span;

use crate::time::seconds;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub(super) struct StreamOptions {
    pub(super) commitment: Commitment,
    to_slot: Option<Slot>,
    from_slot: Option<Slot>,
    from_time: Option<Value>,
    after: Option<String>,
}

impl StreamOptions {
    /// What to send, unless the subscription simply follows the live feed.
    pub(super) fn span(&self) -> Result<Option<Span>, String> {
        let Self { from_slot, to_slot, .. } = *self;
        if from_slot.is_some() && self.from_time.is_some() {
            return Err("give `fromSlot` or `fromTime`, not both".into());
        }
        if to_slot.is_some() && to_slot < from_slot {
            return Err("`toSlot` is below `fromSlot`".into());
        }
        let expected =
            "fromTime: expected Unix seconds, or a time such as \"2026-03-01T12:00:00Z\"";
        let from_time =
            self.from_time.as_ref().map(|time| seconds(time).ok_or(expected)).transpose()?;
        let after = self
            .after
            .as_deref()
            .map(str::parse)
            .transpose()
            .map_err(|why| format!("after: {why}"))?;
        let span = Span { from_slot: from_slot.unwrap_or(0), from_time, after, to_slot };
        Ok((self.has_start() || to_slot.is_some()).then_some(span))
    }

    pub(super) fn has_start(&self) -> bool {
        self.from_slot.is_some() || self.from_time.is_some() || self.after.is_some()
    }
}
