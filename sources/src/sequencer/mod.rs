//! Makes one ordered stream of chain events from the messages of all sources.
//!
//! It is a state machine without I/O or a clock: time is the number of calls to
//! [`Sequencer::tick`]. It has three parts:
//!
//! - `banks` gathers each connection's transactions by bank, until a block is provably whole.
//! - `forks` takes whole blocks and notices, follows one head, and finalizes.
//! - `gate` passes transactions on at once, without duplicates, one slot at a time.

mod banks;
mod forks;
mod gate;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use slotflow_chain::transaction::signature_of;
use slotflow_chain::{ChainEvent, Heads, RawTransaction, Slot, SlotSet, SourceId};

use self::banks::Connection;
use self::forks::Forks;
use self::gate::Gate;
use crate::{Message, Notice};

/// How often [`Sequencer::tick`] is to be called.
pub const TICK: Duration = Duration::from_millis(100);

/// A time, or a length of time, in ticks.
type Ticks = u64;

/// Tells the transactions at one position of a slot apart.
type Fingerprint = u64;

fn fingerprint(transaction: &RawTransaction) -> Fingerprint {
    FixedState::default().hash_one(signature_of(&transaction.bytes))
}

/// Which blocks to take as finalized.
pub(crate) enum Assume {
    /// Those that are confirmed.
    Confirmed,
    /// Those with at least this many whole blocks above them, unless one of those skips them.
    Buried(usize),
}

/// See the module's documentation.
pub struct Sequencer {
    connections: Vec<Connection>,
    gate: Gate,
    forks: Forks,
    now: Ticks,
}

impl Sequencer {
    /// A sequencer for `sources` sources, to follow a history that already accounts for `covered`.
    pub fn new(sources: usize, covered: SlotSet) -> Self {
        Self {
            connections: (0..sources).map(|_| Connection::default()).collect(),
            gate: Gate::default(),
            forks: Forks::new(covered),
            now: 0,
        }
    }

    /// Takes one message, and appends the events that follow from it.
    pub fn push(&mut self, source: SourceId, message: Message, events: &mut Vec<ChainEvent>) {
        if message.slot().is_some_and(|slot| self.forks.covers(slot)) {
            return;
        }
        let (connection, now) = (&mut self.connections[source], self.now);
        let mut bank = match message {
            Message::Connected => {
                *connection = Connection::default();
                return self.gate.forget(source);
            }
            Message::Finalized(block) => {
                self.gate.whole_block(source, &block, now, events);
                self.forks.finalized_block(block, now);
                return self.settle(events);
            }
            Message::Transaction { slot, bank, transaction, is_vote } => {
                let fingerprint = fingerprint(&transaction);
                let index = transaction.index;
                let kept = (!is_vote).then_some(transaction);
                let bank = connection.bank_for_transaction(slot, bank, index, fingerprint, now);
                let arrival = gate::Arrival { source, bank: bank.ordinal, slot, now };
                self.gate.transaction(arrival, index, fingerprint, kept.as_ref(), events);
                bank.add(index, fingerprint, kept);
                if !bank.is_ready() {
                    return;
                }
                Some(bank)
            }
            Message::BlockMeta { bank, header } => {
                let bank = connection.bank_for_header(bank, &header, now);
                let arrival = gate::Arrival { source, bank: bank.ordinal, slot: header.slot, now };
                self.gate.header(arrival, header, events);
                Some(bank)
            }
            Message::Status { slot, bank, notice: Notice::Created } => {
                return connection.created(slot, bank);
            }
            Message::Status { slot, notice: Notice::Dead, .. } => {
                connection.dead(slot);
                return self.gate.dead(source, slot, now, events);
            }
            Message::Status { slot, bank, notice } => {
                let bank = connection.notice(slot, bank, notice);
                if bank.is_none() && notice == Notice::Finalized {
                    self.forks.finalized_slot(slot);
                }
                bank
            }
        };
        if let Some(bank) = &mut bank
            && let Some(header) = bank.header.clone()
        {
            self.forks.learn(&header, bank.seal().map(Arc::new), bank.notice, now);
        }
        self.settle(events);
    }

    /// Lets one [`TICK`] pass.
    pub fn tick(&mut self, events: &mut Vec<ChainEvent>) {
        self.now += 1;
        self.gate.advance(self.now, events);
        self.settle(events);
        for connection in &mut self.connections {
            connection.prune(|slot| self.forks.covers(slot), self.now);
        }
    }

    /// Stops waiting for anything that is late, because no more will come.
    pub fn flush(&mut self, events: &mut Vec<ChainEvent>) {
        self.now += gate::PATIENCE.max(forks::PATIENCE);
        self.tick(events);
    }

    /// Where the events so far have left the exact view.
    pub fn heads(&self) -> Heads {
        self.forks.heads()
    }

    /// The slot from which a new connection should ask for replay.
    pub fn resume_slot(&self) -> Option<Slot> {
        self.forks.resume_slot().or(self.gate.lowest_open())
    }

    /// Finalizes blocks whose notices will never come, because the input is a recording.
    pub(crate) fn assume_finalized(&mut self, which: Assume, events: &mut Vec<ChainEvent>) {
        self.forks.assume_finalized(which, self.now);
        self.settle(events);
    }

    fn settle(&mut self, events: &mut Vec<ChainEvent>) {
        let start = events.len();
        self.forks.settle(self.now, events);
        for position in start..events.len() {
            if let ChainEvent::Confirm(block) = &events[position] {
                let header = block.header.clone();
                self.gate.skipped(&header, self.now, events);
            }
        }
    }
}
