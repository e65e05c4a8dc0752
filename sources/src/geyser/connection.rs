//! One subscription, from its request to its end.

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use prost::Message as _;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tonic::{Status, Streaming};
use yellowstone_grpc_proto::prelude::SubscribeRequest;

use super::{GeyserSource, Update, UpdateError, request};

/// A connection that says nothing of the chain for this long is dropped, even if it pings.
const SILENCE: Duration = Duration::from_secs(30);
/// A read ends at this many bytes, or when no more has arrived.
const READ_BYTES: usize = 512 << 10;

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Break {
    #[error("cannot connect")]
    Connect(#[from] tonic::transport::Error),
    #[error("the server answered {:?}: {}", .0.code(), .0.message())]
    Status(Status),
    #[error("the connection failed: {0}")]
    Transport(String),
    #[error("the server ended the stream")]
    Ended,
    #[error("no progress for {} seconds", SILENCE.as_secs())]
    Silent,
}

impl From<Status> for Break {
    fn from(status: Status) -> Self {
        // A status with a cause was made here, and is no answer from the server.
        let cause = std::error::Error::source(&status).map(slotflow_chain::describe);
        cause.map_or(Self::Status(status), Self::Transport)
    }
}

pub(super) struct Connection {
    updates: Streaming<Bytes>,
    requests: mpsc::Sender<Bytes>,
    /// How much longer it may be silent. Only time spent reading counts.
    patience: Duration,
    /// Whether it has said anything of the chain.
    pub(super) has_delivered: bool,
}

impl Connection {
    pub(super) async fn open(
        source: &GeyserSource,
        subscription: SubscribeRequest,
    ) -> Result<Self, Break> {
        let (requests, outgoing) = mpsc::channel(2);
        _ = requests.try_send(subscription.encode_to_vec().into());
        let updates = tokio::time::timeout(SILENCE, source.subscribe(outgoing))
            .await
            .map_err(|_| Break::Silent)??;
        Ok(Self { updates, requests, patience: SILENCE, has_delivered: false })
    }

    /// Waits for one update, and gives `take` that and those that have already arrived.
    pub(super) async fn read(
        &mut self,
        mut take: impl FnMut(&Bytes, Result<Update, UpdateError>),
    ) -> Result<(), Break> {
        let deadline = Instant::now() + self.patience;
        let mut next =
            Some(timeout_at(deadline, self.updates.message()).await.map_err(|_| Break::Silent)?);
        self.patience = deadline.saturating_duration_since(Instant::now());
        let mut size = 0;
        while let Some(bytes) = next {
            let bytes = bytes?.ok_or(Break::Ended)?;
            let update = Update::decode(&bytes);
            match update {
                Ok(Update::Message(_)) => (self.patience, self.has_delivered) = (SILENCE, true),
                // A full queue already holds a reply, and one is enough.
                Ok(Update::Ping) => {
                    _ = self.requests.try_send(request::pong().encode_to_vec().into())
                }
                _ => {}
            }
            take(&bytes, update);
            size += bytes.len() + 1;
            next = (size < READ_BYTES).then(|| self.updates.message().now_or_never()).flatten();
        }
        Ok(())
    }
}
