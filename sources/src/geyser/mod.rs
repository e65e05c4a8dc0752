//! The Geyser source: one subscription to a Yellowstone endpoint, kept up for ever.
//!
//! After a break it asks for replay from the first slot that the sequencer needs. If the server
//! refuses, it asks for as much as the server has, and then goes live. What is missed is a gap.

pub(crate) mod codec;
pub(crate) mod endpoint;
mod update;

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use prost::Message as _;
use slotflow_chain::Slot;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status, Streaming};
use yellowstone_grpc_proto::prelude as proto;

pub use self::endpoint::{EndpointError, GeyserSource};
pub use self::update::{Update, UpdateError};
use crate::ingest::{Outlet, Stopped};
use crate::{Message, SourceState};

/// The pauses before successive reconnects, in milliseconds. The last repeats.
const PAUSES: [u64; 6] = [0, 200, 500, 1000, 2000, 5000];
/// A connection that says nothing of the chain for this long is dropped, even if it pings.
const STALL: Duration = Duration::from_secs(30);
/// A connection that lasts this long was healthy, and the pauses start over.
const HEALTHY: Duration = Duration::from_secs(10);
/// A batch is handed over when it has this many bytes, or when no more has arrived.
const BATCH_BYTES: usize = 512 << 10;
/// The oldest slot on offer may have left the server's window by the time that we ask for it.
const REPLAY_MARGIN: Slot = 4;

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
enum Break {
    #[error("cannot connect")]
    Connect(#[from] tonic::transport::Error),
    #[error("the server answered {:?}: {}", .0.code(), .0.message())]
    Status(Status),
    #[error("the server ended the stream")]
    Ended,
    #[error("no progress for {} seconds", STALL.as_secs())]
    Stalled,
    #[error("stopped")]
    Stopped,
}

/// How much replay to ask for.
#[derive(Clone, Copy)]
enum Replay {
    Needed,
    Offered,
    None,
}

impl GeyserSource {
    pub(crate) async fn run(&self, outlet: &Outlet) -> Result<(), Stopped> {
        let (mut replay, mut failures) = (Replay::Needed, 0);
        loop {
            let from_slot = match replay {
                Replay::Needed => outlet.resume_slot(),
                Replay::Offered => {
                    let first = self
                        .first_replayable()
                        .await
                        .filter(|&first| Some(first) > outlet.resume_slot());
                    first.and_then(|first| first.checked_add(REPLAY_MARGIN))
                }
                Replay::None => None,
            };
            let (started, mut delivered) = (Instant::now(), false);
            let Err(ended) = self.stream(from_slot, outlet, &mut delivered).await;
            let replay_refused = match &ended {
                Break::Stopped => return Err(Stopped),
                Break::Status(status) if from_slot.is_some() && !delivered => matches!(
                    status.code(),
                    Code::OutOfRange | Code::Internal | Code::InvalidArgument | Code::Unimplemented
                ),
                _ => false,
            };
            outlet.monitor.set_state(SourceState::Connecting);
            outlet.monitor.failed(&ended);
            replay = match replay {
                Replay::Needed if replay_refused => Replay::Offered,
                Replay::Offered if replay_refused => Replay::None,
                _ => Replay::Needed,
            };
            if delivered && started.elapsed() > HEALTHY {
                failures = 0;
            }
            if !replay_refused {
                tokio::time::sleep(Duration::from_millis(PAUSES[failures])).await;
                failures = (failures + 1).min(PAUSES.len() - 1);
            }
        }
    }

    /// Runs one connection until it breaks.
    async fn stream(
        &self,
        from_slot: Option<Slot>,
        outlet: &Outlet,
        delivered: &mut bool,
    ) -> Result<std::convert::Infallible, Break> {
        let (requests, outgoing) = mpsc::channel(2);
        let send = |request: proto::SubscribeRequest| {
            // A full queue already holds a reply to a ping, and one is enough.
            _ = requests.try_send(Bytes::from(request.encode_to_vec()));
        };
        send(subscription(from_slot));
        let mut deadline = Instant::now() + STALL;
        let subscribe = timeout_at(deadline, self.subscribe(outgoing));
        let mut updates = subscribe.await.map_err(|_| Break::Stalled)??;
        outlet.monitor.set_state(SourceState::Streaming);
        outlet.send(vec![Message::Connected]).await.map_err(|Stopped| Break::Stopped)?;
        loop {
            let mut batch = Vec::new();
            let take = |update: Bytes| match Update::decode(&update) {
                Ok(Update::Message(message)) => batch.push(message),
                Ok(Update::Ping) => send(pong()),
                Ok(Update::Other) => {}
                Err(error) => outlet.monitor.unreadable(&error),
            };
            let read = timeout_at(deadline, read_available(&mut updates, take)).await;
            if !batch.is_empty() {
                outlet.send(batch).await.map_err(|Stopped| Break::Stopped)?;
                (*delivered, deadline) = (true, Instant::now() + STALL);
            }
            read.map_err(|_| Break::Stalled)??;
        }
    }
}

/// Waits for one update, and then takes those that have already arrived.
async fn read_available(
    updates: &mut Streaming<Bytes>,
    mut take: impl FnMut(Bytes),
) -> Result<(), Break> {
    let (mut next, mut size) = (Some(updates.message().await), 0);
    while let Some(update) = next {
        let update = update.map_err(Break::Status)?.ok_or(Break::Ended)?;
        size += update.len() + 1;
        take(update);
        next = (size < BATCH_BYTES).then(|| updates.message().now_or_never()).flatten();
    }
    Ok(())
}

/// Votes are asked for too, because a block is proven whole by counting all that it has.
fn subscription(from_slot: Option<Slot>) -> proto::SubscribeRequest {
    let name = || "slotflow".to_owned();
    let slots =
        proto::SubscribeRequestFilterSlots { interslot_updates: Some(true), ..Default::default() };
    proto::SubscribeRequest {
        transactions: [(name(), Default::default())].into(),
        blocks_meta: [(name(), Default::default())].into(),
        slots: [(name(), slots)].into(),
        commitment: Some(proto::CommitmentLevel::Processed.into()),
        from_slot,
        ..Default::default()
    }
}

/// Some proxies cut a client that never speaks. A request with a ping leaves the filters alone.
fn pong() -> proto::SubscribeRequest {
    proto::SubscribeRequest {
        ping: Some(proto::SubscribeRequestPing { id: 1 }),
        ..Default::default()
    }
}
