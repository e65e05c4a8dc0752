//! Single slots by `getBlock`, for those who want files and not a feed. A slot counts as skipped
//! only if a later block's parent link proves it.

use slotflow_chain::{Block, Slot, SlotSet, describe};
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::POLL;
use super::client::{CallError, Client, Meaning};
use crate::files::get_block;
use crate::geyser::EndpointError;

/// How far to look for the block that proves a skip.
const LONGEST_SKIP: Slot = 1000;
/// Rounds of asking for a block that is not available yet, which come to over a minute.
const ROUNDS: usize = 12;

/// Why there is no answer, without the keys of the URL.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfetched(String);

/// See the module's documentation.
pub struct Archive {
    client: Client,
    /// The highest slot that is known to be finalized.
    reached: Mutex<Slot>,
    /// The slots in which a search for a later block found none.
    searched: parking_lot::Mutex<SlotSet>,
}

impl Archive {
    /// Checks the URL, without connecting.
    pub fn new(url: &str, calls_per_second: u32) -> Result<Self, EndpointError> {
        Ok(Self {
            client: Client::new(url, calls_per_second)?,
            reached: Mutex::default(),
            searched: Default::default(),
        })
    }

    fn unfetched(&self, error: &CallError) -> Unfetched {
        Unfetched(self.client.secrets.scrub(describe(error)))
    }

    fn report(&self, error: CallError) {
        tracing::warn!("waiting for the endpoint: {}", self.unfetched(&error));
    }

    /// The highest finalized slot.
    pub async fn tip(&self) -> Result<Slot, Unfetched> {
        self.client.tip().await.map_err(|error| self.unfetched(&error))
    }

    /// The block of a slot once that is finalized, unless it was skipped.
    pub async fn block(&self, slot: Slot) -> Result<Option<Block>, Unfetched> {
        self.unless_skipped(slot, || self.client.block(slot)).await
    }

    /// The same, as the node's whole answer in an encoding.
    pub async fn answer(&self, slot: Slot, encoding: &str) -> Result<Option<Vec<u8>>, Unfetched> {
        let read = |body: Vec<u8>| get_block::parent(&String::from_utf8_lossy(&body)).map(|_| body);
        self.unless_skipped(slot, || self.client.get_block(slot, [encoding, "full"], read)).await
    }

    async fn finalized<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        slot: Slot,
        call: impl Fn() -> F,
    ) -> Result<T, CallError> {
        let mut reached = self.reached.lock().await;
        while *reached < slot {
            *reached = self.client.tip().await.map_err(|error| self.report(error)).unwrap_or(0);
            if *reached < slot {
                // A lower slot must not wait behind this one.
                drop(reached);
                sleep(8 * POLL).await;
                reached = self.reached.lock().await;
            }
        }
        drop(reached);
        let mut rounds = 1..ROUNDS;
        loop {
            match self.client.persist(&call, |error| self.report(error)).await {
                Err(error) if error.meaning() == Meaning::NotYet && rounds.next().is_some() => {}
                answer => return answer,
            }
        }
    }

    async fn unless_skipped<T, F: Future<Output = Result<T, CallError>>>(
        &self,
        slot: Slot,
        call: impl Fn() -> F,
    ) -> Result<Option<T>, Unfetched> {
        let is_absent = |error: &CallError| error.meaning() == Meaning::Absent;
        let answer = match self.finalized(slot, &call).await {
            Err(error) if is_absent(&error) => {
                let read = |body: Vec<u8>| get_block::parent(&String::from_utf8_lossy(&body));
                for later in slot.saturating_add(1)..=slot.saturating_add(LONGEST_SKIP) {
                    if self.searched.lock().contains(later) {
                        continue;
                    }
                    match self
                        .finalized(later, || self.client.get_block(later, ["base64", "none"], read))
                        .await
                    {
                        Ok(parent) if parent < slot => return Ok(None),
                        Err(error) if is_absent(&error) => {
                            self.searched.lock().insert(later..=later)
                        }
                        _ => break,
                    }
                }
                // Behind a load balancer, another node may have it.
                self.finalized(slot, &call).await
            }
            answer => answer,
        };
        answer.map(Some).map_err(|error| match self.unfetched(&error) {
            why if is_absent(&error) => {
                Unfetched(format!("no later block shows that it was skipped, though {why}"))
            }
            why => why,
        })
    }
}
