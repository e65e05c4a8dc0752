//! The `Deliver` operator: gathers each connection's messages, and decides when to write them.
//!
//! A write costs far more than the bytes in it. So after a round of writes the next one waits, in
//! proportion to how many there were. With few subscribers that is next to nothing, and with many
//! it holds writing to about an eighth of the thread. The writes are counted and not timed, because
//! a thread that was descheduled in one would then add to the delay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::matching::Routed;
use super::{ConnectionId, Outgoing, Outlet};

const PAUSE_PER_WRITE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// A connection with this much waiting gains nothing by waiting longer.
const FULL_WRITE: usize = 192 << 10;

struct Connection {
    outlet: Arc<dyn Outlet>,
    messages: Vec<Outgoing>,
    bytes: usize,
    is_listed: bool,
}

impl Connection {
    fn flush(&mut self) {
        if !self.messages.is_empty() {
            self.outlet.deliver(&mut self.messages);
            self.bytes = 0;
        }
    }
}

#[derive(Default)]
pub(super) struct Deliveries {
    connections: HashMap<ConnectionId, Connection>,
    /// The connections that have had a message since the last round.
    waiting: Vec<ConnectionId>,
    next_round: Option<Instant>,
}

impl Deliveries {
    pub(super) fn take(&mut self, routed: &mut Vec<Routed>) {
        for routed in routed.drain(..) {
            match routed {
                Routed::Connect(id, outlet) => {
                    let connection =
                        Connection { outlet, messages: Vec::new(), bytes: 0, is_listed: false };
                    self.connections.insert(id, connection);
                }
                Routed::Send(id, message) => {
                    let Some(connection) = self.connections.get_mut(&id) else { continue };
                    connection.bytes += message.payload.len();
                    connection.messages.push(message);
                    if !std::mem::replace(&mut connection.is_listed, true) {
                        self.waiting.push(id);
                    }
                    if connection.bytes >= FULL_WRITE {
                        connection.flush();
                    }
                }
                Routed::Flush(id, receipt) => {
                    self.connections.entry(id).and_modify(Connection::flush);
                    _ = receipt.try_send(());
                }
                Routed::Disconnect(id) => _ = self.connections.remove(&id),
            }
        }
    }

    /// Writes what is waiting if it is time to, or else says how long it is until then.
    pub(super) fn flush_if_due(&mut self) -> Option<Duration> {
        if self.waiting.is_empty() {
            return None;
        }
        let now = Instant::now();
        if let Some(next_round) = self.next_round.filter(|&next_round| next_round > now) {
            return Some(next_round - now);
        }
        let pause = LONGEST_PAUSE.min(PAUSE_PER_WRITE * self.waiting.len() as u32);
        self.flush();
        self.next_round = Some(Instant::now() + pause);
        None
    }

    pub(super) fn flush(&mut self) {
        for id in self.waiting.drain(..) {
            if let Some(connection) = self.connections.get_mut(&id) {
                connection.is_listed = false;
                connection.flush();
            }
        }
    }
}
