//! Keeps the finalized head at the node's, or at `end`, whenever no other source does.

use std::sync::atomic::Ordering;
use std::time::Duration;

use slotflow_chain::Slot;
use tokio::time::{Instant, sleep};

use super::{POLL, RpcSource, reported};
use crate::outlet::{Outlet, Stopped};
use crate::{Message, SourceState};

/// From this close behind the tip, it catches up in order. From further, it leaves a gap to backfill.
const CATCH_UP: Slot = 300;
/// How many slots below the tip it leaps to, and how far it looks for a block after a skipped `end`.
const FEW_SLOTS: Slot = 16;
/// How often it asks for the tip while it is not needed, to notice a Geyser source that lags.
const IDLE_POLL: Duration = Duration::from_secs(5);

impl RpcSource {
    pub(super) async fn follow(&self, first: Option<Slot>, outlet: &Outlet) -> Result<(), Stopped> {
        let (mut end, mut tried_to, mut next_look) = (self.settings.end, None, Instant::now());
        loop {
            let finalized = outlet.settled_progress().await?.heads.finalized;
            if end.is_some_and(|end| finalized.max(tried_to) >= Some(end)) {
                self.has_reached_tip.store(true, Ordering::Relaxed);
                outlet.monitor.set_state(SourceState::Finished);
                return Ok(());
            }
            // Before there is a finalized head, there are no gaps below it to fill.
            let is_needed = outlet.is_needed() || (finalized.is_none() && first.is_some());
            if is_needed || next_look <= Instant::now() {
                next_look = Instant::now() + IDLE_POLL;
                let Some(tip) = reported(self.tip().await, outlet).await else { continue };
                outlet.monitor.update(|status| status.slot = Some(tip));
                outlet.monitor.set_state(if is_needed {
                    SourceState::Streaming
                } else {
                    SourceState::Standby
                });
                let last = end.map_or(tip, |end| end.min(tip));
                if is_needed && Some(last) > tried_to.max(finalized) {
                    // The last slots of the round before may have been missing only for a moment.
                    let done =
                        finalized.max(tried_to.map(|slot: Slot| slot.saturating_sub(FEW_SLOTS)));
                    let next = done.map(|slot| slot + 1).max(first).unwrap_or(last);
                    if let Some(proven) =
                        self.catch_up(next, last, tip, Some(next) == first, outlet).await?
                    {
                        end = Some(proven);
                    }
                    tried_to = Some(last);
                }
                self.has_reached_tip.fetch_or(is_needed, Ordering::Relaxed);
            }
            sleep(POLL).await;
        }
    }

    /// Fetches up to `last`, and makes a gap of what that leaves. If `last` is below the tip and
    /// turns out to be skipped, it returns the slot of the block before it.
    async fn catch_up(
        &self,
        first: Slot,
        last: Slot,
        tip: Slot,
        is_start: bool,
        outlet: &Outlet,
    ) -> Result<Option<Slot>, Stopped> {
        let is_far = last.saturating_sub(first) > CATCH_UP;
        if is_start && !is_far && first <= last {
            self.announce(last - first + 1, outlet);
        }
        let mut next = if is_far { last - FEW_SLOTS } else { first };
        while next <= last {
            next = self.fetch_all(next..=last, last, outlet).await?.saturating_add(1);
        }
        if outlet.settled_progress().await?.heads.finalized >= Some(last) {
            return Ok(None);
        }
        let mut proven = None;
        for after in last + 1..=tip.min(last + FEW_SLOTS) {
            if let Ok(block) = self.client.block(after).await {
                proven = Some(block.header.parent_slot.min(last));
                break;
            }
        }
        outlet.send(vec![Message::Wanted { first, last: proven.or(Some(last)) }]).await?;
        Ok(proven)
    }
}
