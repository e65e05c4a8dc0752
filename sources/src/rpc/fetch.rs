//! Fetches a range of slots, and decides what each failure means for it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use futures::StreamExt;
use serde_json::json;
use slotflow_chain::{Block, Slot};
use tokio::time::sleep;

use super::client::{CallError, Client, Meaning};
use super::{POLL, RpcSource};
use crate::Message;
use crate::outlet::{Outlet, Stopped};

/// The pauses before asking again for a block that is not available yet, in milliseconds.
const NOT_YET: [u64; 5] = [200, 400, 800, 1600, 3200];

#[derive(Debug, thiserror::Error)]
#[error("slot {slot}")]
struct SlotError {
    slot: Slot,
    source: CallError,
}

impl RpcSource {
    /// Fetches slots in parallel and delivers them in order, and returns the last that was dealt
    /// with. Where the node has no history it stops, and writes off all that it lacks up to `limit`.
    pub(super) async fn fetch_all(
        &self,
        slots: RangeInclusive<Slot>,
        limit: Slot,
        outlet: &Outlet,
    ) -> Result<Slot, Stopped> {
        let fetches = futures::stream::iter(slots.clone()).map(|slot| self.fetch(slot, outlet));
        let mut fetches = fetches.buffered(self.settings.concurrency.get().into());
        let mut absent = BTreeSet::new();
        while let Some(fetched) = fetches.next().await {
            outlet.monitor.update(|status| status.bytes = self.bytes());
            let error = match fetched {
                Ok(block) => {
                    outlet.send(self.with_ancestors(block, &mut absent, outlet).await).await?;
                    continue;
                }
                Err(error) if error.source.meaning() == Meaning::Absent => {
                    absent.insert(error.slot);
                    continue;
                }
                Err(error) => error,
            };
            outlet.monitor.failed(&error);
            match error.source.meaning() {
                Meaning::NoHistory => return Ok(limit),
                Meaning::Pruned => {
                    drop(fetches);
                    let oldest = self.client.call("getFirstAvailableBlock", json!([])).await;
                    return Ok(oldest.map_or(error.slot, |oldest: Slot| {
                        oldest.saturating_sub(1).clamp(error.slot, limit)
                    }));
                }
                _ => {}
            }
        }
        Ok(*slots.end())
    }

    /// The block, after any ancestors that the node had called absent and now has. Once the block is
    /// delivered, they would be a gap to subscribers.
    async fn with_ancestors(
        &self,
        block: Block,
        absent: &mut BTreeSet<Slot>,
        outlet: &Outlet,
    ) -> Vec<Message> {
        let mut parent = block.header.parent_slot;
        let mut blocks = vec![Message::Finalized(block)];
        while absent.remove(&parent) {
            sleep(POLL).await;
            match self.fetch(parent, outlet).await {
                Ok(block) => {
                    parent = block.header.parent_slot;
                    blocks.insert(0, Message::Finalized(block));
                }
                Err(error) => outlet.monitor.failed(&error),
            }
        }
        blocks
    }

    async fn fetch(&self, slot: Slot, outlet: &Outlet) -> Result<Block, SlotError> {
        let report = |source| outlet.monitor.failed(&SlotError { slot, source });
        let block = self.client.persist(|| self.client.block(slot), report).await;
        block.map_err(|source| SlotError { slot, source })
    }
}

impl Client {
    /// Makes a call about a slot until its answer will not change. It waits out an outage, which it reports.
    pub(super) async fn persist<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        call: impl Fn() -> F,
        report: impl Fn(CallError),
    ) -> Result<T, CallError> {
        let mut pauses = NOT_YET.into_iter();
        loop {
            let error = match call().await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            match error.meaning() {
                // If the node answers other calls, the trouble is with this slot, which must not
                // hold up the rest for ever.
                Meaning::Unreachable if error.is_throttling() || self.tip().await.is_err() => {
                    report(error)
                }
                Meaning::Unreachable | Meaning::NotYet => {
                    sleep(Duration::from_millis(pauses.next().ok_or(error)?)).await
                }
                _ => return Err(error),
            }
        }
    }
}
