//! The Geyser source: one subscription to a Yellowstone endpoint, kept up for ever.
//!
//! After a break it asks for replay from the first slot that the sequencer needs. If the server
//! refuses, it asks for as much as the server has, and then goes live. What is missed is a gap.

pub(crate) mod codec;
mod connection;
pub(crate) mod endpoint;
mod request;
mod update;

use std::ops::ControlFlow;
use std::time::Duration;

use bytes::Bytes;
use slotflow_chain::{Filter, Slot, describe};
use tokio::time::{Instant, sleep};
use tonic::Code;

pub use self::connection::Break;
use self::connection::Connection;
pub use self::endpoint::{EndpointError, GeyserSource};
pub use self::update::{Update, UpdateError};
use crate::outlet::{Outlet, Stopped};
use crate::{Message, Sealing, SourceState};

/// The pauses before successive reconnects, in milliseconds. The last repeats.
const PAUSES: [u64; 6] = [0, 200, 500, 1000, 2000, 5000];
/// A connection that lasts this long was healthy, and the pauses start over. It is also how long a
/// standby keeps on after it is no longer needed.
const HEALTHY: Duration = Duration::from_secs(10);
const STANDBY_POLL: Duration = Duration::from_millis(100);
/// The oldest slot on offer may have left the server's window by the time that we ask for it.
const REPLAY_MARGIN: Slot = 4;

/// What a subscription asks for. Each is tried when the server refuses the one before.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ask {
    /// Replay of all that the sequencer needs.
    Replay,
    /// Replay of as much as the server has.
    OfferedReplay,
    Live,
    /// Only what the filter takes, without the statuses of the rest. A replay can lose the start of
    /// a running bank, and with nothing to count that could not be noticed, so this asks for none.
    FilteredOnly,
}

impl Ask {
    fn sealing(self) -> Sealing {
        if self == Self::FilteredOnly { Sealing::ByOrder } else { Sealing::ByCount }
    }

    /// What to ask for next, if the connection ended because this was refused.
    fn fallback(self, ended: &Break, asked_for_replay: bool, filter: &Filter) -> Option<Self> {
        let code = match ended {
            Break::Status(status) => status.code(),
            Break::Ended | Break::Silent => Code::Unknown,
            Break::Connect(_) | Break::Transport(_) => return None,
        };
        match code {
            // These say nothing of what was asked, and giving up replay for them would make a gap.
            Code::Unavailable
            | Code::Unauthenticated
            | Code::ResourceExhausted
            | Code::Cancelled => None,
            _ if asked_for_replay => {
                Some(if self == Self::Replay { Self::OfferedReplay } else { Self::Live })
            }
            Code::InvalidArgument | Code::PermissionDenied
                if !filter.is_everything() && self != Self::FilteredOnly =>
            {
                Some(Self::FilteredOnly)
            }
            _ => None,
        }
    }
}

impl GeyserSource {
    pub(crate) async fn run(&self, outlet: &Outlet) -> Result<(), Stopped> {
        let (mut ask, mut failures) = (Ask::Replay, 0);
        loop {
            while !outlet.is_needed() {
                outlet.monitor.set_state(SourceState::Standby);
                sleep(STANDBY_POLL).await;
            }
            outlet.monitor.set_state(SourceState::Connecting);
            let needed = outlet.progress.borrow().resume_slot;
            let from_slot = match ask {
                Ask::Replay => needed,
                Ask::OfferedReplay => {
                    let first = self.first_replayable().await;
                    if first.is_some() && first <= needed {
                        needed
                    } else {
                        first.and_then(|first| first.checked_add(REPLAY_MARGIN))
                    }
                }
                Ask::Live | Ask::FilteredOnly => None,
            };
            let started = Instant::now();
            let (ended, has_delivered) = match Connection::open(
                self,
                request::subscription(&outlet.filter, ask.sealing(), from_slot),
            )
            .await
            {
                Ok(mut connection) => match relay(&mut connection, ask.sealing(), outlet).await? {
                    Some(ended) => (ended, connection.has_delivered),
                    None => continue,
                },
                Err(refused) => (refused, false),
            };
            outlet.monitor.set_state(SourceState::Connecting);
            outlet.monitor.failed(&ended);
            if let Some(fallback) =
                ask.fallback(&ended, from_slot.is_some(), &outlet.filter).filter(|_| !has_delivered)
            {
                ask = fallback;
                continue;
            }
            if !(ask == Ask::FilteredOnly && has_delivered) {
                ask = Ask::Replay;
            }
            if has_delivered && started.elapsed() > HEALTHY {
                failures = 0;
            }
            sleep(Duration::from_millis(PAUSES[failures])).await;
            failures = (failures + 1).min(PAUSES.len() - 1);
        }
    }

    /// Subscribes, and waits to hear of the chain.
    pub(crate) async fn check(&self, filter: &Filter) -> Result<String, Break> {
        let first_slot = async |ask: Ask| {
            let mut connection =
                Connection::open(self, request::subscription(filter, ask.sealing(), None)).await?;
            let mut slot = None;
            loop {
                connection
                    .read(|_, update| {
                        if let Ok(Update::Message(message)) = update {
                            slot = message.slot()
                        }
                    })
                    .await?;
                if let Some(slot) = slot {
                    return Ok::<_, Break>(slot);
                }
            }
        };
        let slot = match first_slot(Ask::Live).await {
            Err(ended) if Ask::Live.fallback(&ended, false, filter).is_some() => {
                let slot = first_slot(Ask::FilteredOnly).await?;
                return Ok(format!(
                    "streaming slot {slot}; it refuses the statuses of all transactions, so replay is off"
                ));
            }
            slot => slot?,
        };
        Ok(match self.first_replayable().await.and_then(|first| slot.checked_sub(first)) {
            Some(slots) => format!("streaming slot {slot}, with {slots} slots of replay"),
            None => format!("streaming slot {slot}, with no replay on offer"),
        })
    }

    /// Gives `take` every update, unfiltered, and whether it is a block meta, until it breaks off.
    pub async fn record(
        &self,
        mut take: impl FnMut(&Bytes, bool) -> ControlFlow<()>,
    ) -> Result<(), String> {
        let record = async {
            let subscription = request::subscription(&Filter::default(), Sealing::ByCount, None);
            let (mut connection, mut flow) =
                (Connection::open(self, subscription).await?, ControlFlow::Continue(()));
            while flow.is_continue() {
                let read = connection.read(|bytes, update| {
                    if flow.is_continue() {
                        flow = take(
                            bytes,
                            matches!(update, Ok(Update::Message(Message::BlockMeta { .. }))),
                        );
                    }
                });
                read.await.or_else(|ended| if flow.is_break() { Ok(()) } else { Err(ended) })?;
            }
            Ok::<_, Break>(())
        };
        record.await.map_err(|ended| self.secrets.scrub(describe(&ended)))
    }
}

/// Passes a connection's messages on until it breaks, or until it has long not been needed.
async fn relay(
    connection: &mut Connection,
    sealing: Sealing,
    outlet: &Outlet,
) -> Result<Option<Break>, Stopped> {
    outlet.monitor.set_state(SourceState::Streaming);
    outlet.send(vec![Message::Connected(sealing)]).await?;
    let mut last_needed = Instant::now();
    loop {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        let read = connection.read(|raw, update| {
            bytes += raw.len() as u64;
            match update {
                Ok(Update::Message(message)) => messages.push(message),
                Ok(Update::Ping | Update::Other) => {}
                Err(error) => outlet.monitor.unreadable(&error),
            }
        });
        let read = read.await;
        outlet.monitor.update(|status| status.bytes += bytes);
        if !messages.is_empty() {
            outlet.send(messages).await?;
        }
        if let Err(ended) = read {
            return Ok(Some(ended));
        } else if outlet.is_needed() {
            last_needed = Instant::now();
        } else if last_needed.elapsed() > HEALTHY {
            return Ok(None);
        }
    }
}
