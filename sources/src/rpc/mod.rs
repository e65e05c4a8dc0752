//! The RPC source: finalized blocks by `getBlock`.
//!
//! Two loops share one rate limit. One follows the finalized tip while no Geyser source does. The
//! other, in `backfill`, fetches whatever history lacks below it.

mod backfill;
mod client;
mod start;

use std::num::{NonZeroU16, NonZeroU32};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use slotflow_chain::{Block, Slot};
use tokio::time::{Instant, sleep};

use self::client::{CallError, Client, Meaning};
pub use self::start::Start;
use crate::geyser::EndpointError;
use crate::outlet::{Outlet, Stopped};
use crate::secrets::Secrets;
use crate::{Backfill, Message, SourceMonitor, SourceState};

const POLL: Duration = Duration::from_millis(200);
/// From this close behind the tip, it catches up in order. From further, it leaves a gap to backfill.
const CATCH_UP: Slot = 300;
/// How many slots below the tip it leaps to.
const LEAP_SLOTS: Slot = 16;
const ASK_AGAIN: Duration = Duration::from_secs(5);
const REFUSED_PAUSE: Duration = Duration::from_secs(2);
/// The pauses before asking again for a block that is not available yet, in milliseconds.
const NOT_YET: [u64; 5] = [200, 400, 800, 1600, 3200];

/// What to fetch, and how fast.
#[derive(Debug, Clone)]
pub struct RpcSettings {
    /// The first slot of history. Without it, only the tip and the gaps are fetched.
    pub start: Option<Start>,
    /// The last slot that this source fetches.
    pub end: Option<Slot>,
    /// The most calls in a second.
    pub requests_per_second: NonZeroU32,
    /// The most blocks in flight.
    pub concurrency: NonZeroU16,
    /// Whether the server is not ready until the first backfill has caught up.
    pub wait_for_backfill: bool,
}

impl Default for RpcSettings {
    fn default() -> Self {
        Self {
            start: None,
            end: None,
            requests_per_second: const { NonZeroU32::new(50).unwrap() },
            concurrency: const { NonZeroU16::new(8).unwrap() },
            wait_for_backfill: true,
        }
    }
}

/// A JSON-RPC endpoint.
pub struct RpcSource {
    client: Client,
    settings: RpcSettings,
    /// The finalized head has been near the tip, so all that is still missing shows as gaps.
    has_reached_tip: AtomicBool,
}

#[derive(Debug, thiserror::Error)]
#[error("slot {slot}")]
struct SlotError {
    slot: Slot,
    source: CallError,
}

fn slot_options() -> Value {
    json!([{"commitment": "finalized"}])
}

impl RpcSource {
    /// Checks the settings, without connecting.
    pub fn new(url: &str, settings: RpcSettings) -> Result<Self, EndpointError> {
        Ok(Self {
            client: Client::new(url, settings.requests_per_second.get())?,
            settings,
            has_reached_tip: false.into(),
        })
    }

    pub(crate) fn secrets(&self) -> Secrets {
        Secrets::new(&self.client.url, std::iter::empty())
    }

    pub(crate) fn backfill_at_start(&self) -> Backfill {
        Backfill { awaited: self.settings.wait_for_backfill, ..Backfill::default() }
    }

    /// Fetches the newest block, and says what a backfill would take.
    pub(crate) async fn check(&self) -> Result<String, CallError> {
        let tip: Slot = self.client.call("getSlot", slot_options()).await?;
        self.client.block(tip).await?;
        let Some(start) = self.settings.start else {
            return Ok(format!("finalized at slot {tip}"));
        };
        let (bytes, first) = (self.bytes(), start.resolve(&self.client).await?);
        let slots =
            tip.min(self.settings.end.unwrap_or(tip)).saturating_add(1).saturating_sub(first);
        Ok(format!(
            "finalized at slot {tip}; all from slot {first} is {}",
            self.estimate(slots, bytes)
        ))
    }

    pub(crate) async fn run(&self, outlet: &Outlet) -> Result<(), Stopped> {
        let first = match self.settings.start {
            Some(start) => Some(self.insist(outlet, || start.resolve(&self.client)).await),
            None => None,
        };
        outlet.send(first.map(Message::Begin).into_iter().collect()).await?;
        futures::try_join!(self.follow(first, outlet), self.backfill(first.unwrap_or(0), outlet))
            .map(drop)
    }

    /// Keeps the finalized head at the node's, or at `end`, whenever no other source does.
    async fn follow(&self, first: Option<Slot>, outlet: &Outlet) -> Result<(), Stopped> {
        let mut tried: Option<(Slot, Instant)> = None;
        loop {
            let finalized = outlet.settled_progress().await?.heads.finalized;
            if self.settings.end.is_some_and(|end| finalized >= Some(end)) {
                self.has_reached_tip.store(true, Ordering::Relaxed);
                outlet.monitor.set_state(SourceState::Finished);
                return Ok(());
            }
            // Before there is a finalized head, there are no gaps below it to fill.
            if outlet.is_needed() || (finalized.is_none() && first.is_some()) {
                let tip: Slot =
                    self.insist(outlet, || self.client.call("getSlot", slot_options())).await;
                outlet.monitor.reached(tip);
                let last = self.settings.end.map_or(tip, |end| end.min(tip));
                // Slots above the head are in no gap, so those that gave nothing are asked for again.
                tried.take_if(|(_, when)| when.elapsed() > ASK_AGAIN);
                let next =
                    finalized.max(tried.map(|(slot, _)| slot)).map(|slot| slot.saturating_add(1));
                let mut next = next.max(first).unwrap_or(last);
                if last.saturating_sub(next) > CATCH_UP {
                    next = last - LEAP_SLOTS;
                } else if Some(next) == first && next <= last {
                    self.announce(last - next + 1, outlet);
                }
                while next <= last {
                    let tried_to = self.fetch_all(next..=last, last, outlet).await?;
                    (tried, next) = (Some((tried_to, Instant::now())), tried_to.saturating_add(1));
                }
                self.has_reached_tip.store(true, Ordering::Relaxed);
            } else {
                outlet.monitor.set_state(SourceState::Standby);
                let head = |other: &SourceMonitor| {
                    other.status().slot.map(|slot| slot.saturating_sub(CATCH_UP))
                };
                if outlet.preferred.iter().filter_map(head).any(|head| finalized >= Some(head)) {
                    self.has_reached_tip.store(true, Ordering::Relaxed);
                }
            }
            sleep(POLL).await;
        }
    }

    /// Fetches slots in parallel and delivers them in order, and returns the last that was dealt
    /// with. Where the node has no history it stops, and writes off all that it lacks up to `limit`.
    async fn fetch_all(
        &self,
        slots: RangeInclusive<Slot>,
        limit: Slot,
        outlet: &Outlet,
    ) -> Result<Slot, Stopped> {
        let fetches = futures::stream::iter(slots.clone()).map(|slot| self.fetch(slot, outlet));
        let mut fetches = fetches.buffered(self.settings.concurrency.get().into());
        while let Some(fetched) = fetches.next().await {
            outlet.monitor.update(|status| status.bytes = self.bytes());
            let error = match fetched {
                Ok(block) => {
                    outlet.send(vec![Message::Finalized(block)]).await?;
                    continue;
                }
                Err(error) if error.source.meaning() == Meaning::Absent => continue,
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

    async fn fetch(&self, slot: Slot, outlet: &Outlet) -> Result<Block, SlotError> {
        let mut pauses = NOT_YET.into_iter();
        loop {
            let error = match self.client.block(slot).await {
                Ok(block) => return Ok(block),
                Err(source) => SlotError { slot, source },
            };
            match error.source.meaning() {
                Meaning::Unreachable => outlet.monitor.failed(&error),
                Meaning::NotYet => sleep(Duration::from_millis(pauses.next().ok_or(error)?)).await,
                _ => return Err(error),
            }
        }
    }

    /// Repeats a call until it succeeds.
    async fn insist<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        outlet: &Outlet,
        call: impl Fn() -> F,
    ) -> T {
        loop {
            match call().await {
                Ok(answer) => return answer,
                Err(error) => {
                    outlet.monitor.set_state(SourceState::Connecting);
                    outlet.monitor.failed(&error);
                    // The client already pauses for a provider that cannot be reached.
                    if error.meaning() != Meaning::Unreachable {
                        sleep(REFUSED_PAUSE).await;
                    }
                }
            }
        }
    }

    fn bytes(&self) -> u64 {
        self.client.bytes.load(Ordering::Relaxed)
    }
}
