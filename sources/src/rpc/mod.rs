//! The RPC source: finalized blocks by `getBlock`.
//!
//! Two loops share one rate limit. `follow` keeps up with the finalized tip while no Geyser source
//! does, and `backfill` fetches whatever history lacks.

mod accounts;
mod archive;
mod backfill;
mod client;
mod fetch;
mod follow;
mod start;

use std::num::{NonZeroU16, NonZeroU32};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use slotflow_chain::{BlockHash, Slot};
use tokio::time::sleep;

pub use self::accounts::Accounts;
pub use self::archive::{Archive, Unfetched};
use self::client::{CallError, Client, Meaning};
pub use self::start::Start;
use crate::geyser::EndpointError;
use crate::outlet::{Outlet, Stopped};
use crate::secrets::Secrets;
use crate::{Backfill, Message, SourceState};

const POLL: Duration = Duration::from_millis(200);
const REFUSED_PAUSE: Duration = Duration::from_secs(2);
const SHORT_HISTORY: &str = "the node's history does not go back as far as `start`";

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
    /// Whether it is asked for the supply and the names of tokens.
    pub token_lookups: bool,
}

impl Default for RpcSettings {
    fn default() -> Self {
        Self {
            start: None,
            end: None,
            requests_per_second: const { NonZeroU32::new(50).unwrap() },
            concurrency: const { NonZeroU16::new(8).unwrap() },
            wait_for_backfill: true,
            token_lookups: true,
        }
    }
}

/// A JSON-RPC endpoint.
pub struct RpcSource {
    client: Arc<Client>,
    /// For token lookups, unless they are off.
    pub accounts: Option<Accounts>,
    settings: RpcSettings,
    /// The finalized head has been near the tip, so all that is still missing shows as gaps.
    has_reached_tip: AtomicBool,
}

fn slot_options() -> Value {
    json!([{"commitment": "finalized"}])
}

impl RpcSource {
    /// Checks the settings, without connecting.
    pub fn new(url: &str, settings: RpcSettings) -> Result<Self, EndpointError> {
        let client = Arc::new(Client::new(url, settings.requests_per_second.get())?);
        let own = settings.token_lookups.then(|| Client::new(url, u32::MAX)).transpose()?;
        Ok(Self {
            accounts: own.map(|own| Accounts { source: client.clone(), own: own.into() }),
            client,
            settings,
            has_reached_tip: false.into(),
        })
    }

    /// Has it fetch what history lacks of these slots, and nothing else.
    pub fn confine(&mut self, slots: RangeInclusive<Slot>) {
        (self.settings.start, self.settings.end) =
            (Some(Start::Slot(*slots.start())), Some(*slots.end()));
    }

    /// Whether the node says that its history goes back to `slot`.
    pub async fn reaches(&self, slot: Slot) -> bool {
        let oldest = Start::Slot(slot).resolve(&self.client).await;
        oldest.is_ok_and(|(_, is_short)| !is_short)
    }

    /// The hash of the node's block in `slot`, if it gives one.
    pub async fn block_hash(&self, slot: Slot) -> Option<BlockHash> {
        Some(self.client.block(slot).await.ok()?.header.hash.clone())
    }

    pub(crate) fn secrets(&self) -> Secrets {
        self.client.secrets.clone()
    }

    pub(crate) fn backfill_at_start(&self) -> Backfill {
        Backfill { awaited: self.settings.wait_for_backfill, ..Backfill::default() }
    }

    /// Fetches the newest block, and says what a backfill would take.
    pub(crate) async fn check(&self) -> Result<String, CallError> {
        let tip = self.tip().await?;
        self.client.block(tip).await?;
        let Some(start) = self.settings.start else {
            return Ok(format!("finalized at slot {tip}"));
        };
        let (bytes, (first, is_short)) = (self.bytes(), start.resolve(&self.client).await?);
        let slots =
            tip.min(self.settings.end.unwrap_or(tip)).saturating_add(1).saturating_sub(first);
        let warning = if is_short { format!("; {SHORT_HISTORY}") } else { String::new() };
        Ok(format!(
            "finalized at slot {tip}; all from slot {first} is {}{warning}",
            self.estimate(slots, bytes)
        ))
    }

    pub(crate) async fn run(&self, outlet: &Outlet) -> Result<(), Stopped> {
        let mut first = None;
        while let Some(start) = self.settings.start.filter(|_| first.is_none()) {
            let Some((slot, is_short)) = reported(start.resolve(&self.client).await, outlet).await
            else {
                continue;
            };
            if is_short {
                tracing::warn!(
                    source = outlet.monitor.status().name,
                    first = slot,
                    "{SHORT_HISTORY}"
                );
            }
            outlet.send(vec![Message::Wanted { first: slot, last: None }]).await?;
            first = Some(slot);
        }
        futures::try_join!(self.follow(first, outlet), self.backfill(first.unwrap_or(0), outlet))
            .map(drop)
    }

    async fn tip(&self) -> Result<Slot, CallError> {
        self.client.tip().await
    }

    fn bytes(&self) -> u64 {
        self.client.bytes.load(Ordering::Relaxed)
    }
}

/// The answer, or `None` once the error is reported and it is time to try again.
async fn reported<T>(answer: Result<T, CallError>, outlet: &Outlet) -> Option<T> {
    let error = match answer {
        Ok(answer) => return Some(answer),
        Err(error) => error,
    };
    outlet.monitor.set_state(SourceState::Connecting);
    outlet.monitor.failed(&error);
    // The client already pauses for a provider that cannot be reached.
    if error.meaning() != Meaning::Unreachable {
        sleep(REFUSED_PAUSE).await;
    }
    None
}
