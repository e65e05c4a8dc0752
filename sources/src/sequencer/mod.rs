//! Makes one ordered stream of chain events from the messages of all sources.
//!
//! It is a state machine without I/O or a clock: time is the number of calls to
//! [`Sequencer::tick`]. Its parts are:
//!
//! - `banks` gathers each connection's transactions by bank, until a block is provably whole.
//! - `trail` tells from a connection's latest blocks whether it is on the lasting fork.
//! - `forks` takes whole blocks and notices, follows one head, and finalizes.
//! - `history` keeps out what history already has, and what contradicts it.
//! - `gate` passes transactions on at once, without duplicates, one slot at a time.

mod banks;
mod forks;
mod gate;
mod history;
#[cfg(test)]
mod tests;
mod trail;

use std::hash::BuildHasher;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use slotflow_chain::transaction::signature_of;
use slotflow_chain::{ChainEvent, Coverage, Filter, Heads, Keep, RawTransaction, Slot, SourceId};

use self::banks::Connection;
use self::forks::Forks;
use self::gate::{Arrival, Gate};
use self::history::History;
use crate::{Message, Notice, Role};

/// How often [`Sequencer::tick`] is to be called.
pub const TICK: Duration = Duration::from_millis(100);

/// A time, or a length of time, in ticks.
type Ticks = u64;

/// Tells the transactions at one position of a slot apart.
type Fingerprint = u64;

fn fingerprint(transaction: &RawTransaction) -> Fingerprint {
    FixedState::default().hash_one(signature_of(&transaction.bytes))
}

#[inline]
fn takes(filter: &Filter, transaction: &RawTransaction, is_vote: bool) -> bool {
    (filter.keep.votes || !is_vote) && filter.takes(transaction)
}

/// Something wrong with what a source sends.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Fault {
    #[error(
        "slot {slot} is finalized with {of} transactions and this source sent {got}: does it leave some out?"
    )]
    Short { slot: Slot, got: usize, of: u32 },
    #[error(
        "the block in slot {slot} contradicts history, so it and its descendants are left out: is it from another cluster?"
    )]
    OtherChain { slot: Slot },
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
    filter: Arc<Filter>,
    history: History,
    faults: Vec<(SourceId, Fault)>,
    now: Ticks,
}

impl Sequencer {
    /// A sequencer for `sources` sources, to add what `filter` takes to a history that has `stored`.
    pub fn new(sources: usize, filter: Arc<Filter>, stored: Coverage) -> Self {
        Self {
            connections: (0..sources).map(|_| Connection::default()).collect(),
            gate: Gate::default(),
            forks: Forks::new(stored.extent(&filter), stored.head_hash().cloned()),
            filter,
            history: History::new(stored, sources),
            faults: Vec::new(),
            now: 0,
        }
    }

    /// A sequencer for one source, which gives its blocks with all that they have.
    pub(crate) fn for_recording() -> Self {
        let filter = Filter { keep: Keep { votes: true, ..Keep::default() }, ..Filter::default() };
        Self::new(1, filter.into(), Coverage::default())
    }

    /// Takes one message, and appends the events that follow from it.
    pub fn push(&mut self, source: SourceId, message: Message, events: &mut Vec<ChainEvent>) {
        let now = self.now;
        if let Message::BlockMeta { header, .. } = &message {
            self.connections[source].trail.follow(header, |header| self.forks.is_dead(header), now);
        }
        if message.slot().is_some_and(|slot| self.forks.covers(slot)) {
            return;
        }
        // A source on a minority fork would take the early view's slots from those on the right one.
        let is_heard = !self.connections[source].trail.is_astray()
            || !self.connections.iter().any(|other| other.trail.is_following(now));
        let previous = message.slot().unwrap_or(0).saturating_sub(1);
        let mut others = self.connections.iter().enumerate().filter(|(other, _)| *other != source);
        let is_ahead = others.any(|(_, other)| other.trail.is_following_below(previous, now));
        let connection = &mut self.connections[source];
        let arrival = |slot: Slot, bank: usize| Arrival { source, bank, slot, now, is_ahead };
        let bank = match message {
            Message::Connected(sealing) => {
                *connection = Connection::new(sealing);
                return self.gate.forget(source);
            }
            Message::Wanted { first, last } => {
                self.forks.want(first, last);
                return events.push(ChainEvent::Wanted { first, last });
            }
            Message::Finalized(mut block) => {
                if self.history.refuses(source, &block.header, &self.forks, &mut self.faults) {
                    return;
                }
                block.transactions.retain(|transaction| {
                    let is_vote = transaction.is_marked_vote();
                    let is_taken = takes(&self.filter, transaction, is_vote);
                    let votes = block.omitted.votes.iter_mut();
                    votes.for_each(|votes| *votes += u32::from(is_vote && !is_taken));
                    is_taken
                });
                block.omitted.filter = self.filter.clone();
                self.gate.whole_block(arrival(block.slot(), 0), &block, events);
                self.forks.finalized_block(source, self.history.note_stored(block), now);
                return self.settle(events);
            }
            Message::Transaction { slot, bank, transaction, mut role } => {
                // A provider may ignore the filter, and history must hold just what it says it does.
                let takes = |is_vote: bool| takes(&self.filter, &transaction, is_vote);
                role = match role {
                    Role::Content if !takes(false) => Role::Omitted,
                    Role::Vote if takes(true) => Role::Content,
                    role => role,
                };
                let (index, fingerprint) = (transaction.index, fingerprint(&transaction));
                if let Some(suspect) = connection.contradicted(slot, index, fingerprint) {
                    self.forks.withdraw(source, suspect);
                }
                let bank = connection.bank_for_transaction(slot, bank, index, fingerprint, now);
                if is_heard {
                    let content = (role == Role::Content).then_some(&transaction);
                    self.gate.transaction(
                        arrival(slot, bank.ordinal),
                        index,
                        fingerprint,
                        content,
                        events,
                    );
                }
                bank.add(fingerprint, transaction, role);
                if !bank.is_ready() {
                    return;
                }
                Some(bank)
            }
            Message::BlockMeta { bank, header } => {
                let bank = connection.bank_for_header(bank, &header, now);
                if is_heard {
                    self.gate.header(arrival(header.slot, bank.ordinal), header, events);
                }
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
        if let Some(current) = bank
            && let Some(header) = current.header.clone()
        {
            let notice = current.notice;
            if notice.is_some()
                && self.history.refuses(source, &header, &self.forks, &mut self.faults)
            {
                return;
            }
            let whole = current.seal(&self.filter);
            if let Some(block) = whole.as_ref().filter(|_| is_heard && current.ordinal == 0) {
                self.gate.whole_block(arrival(header.slot, 0), block, events);
            }
            self.forks.learn(
                &header,
                whole.map(|block| (source, self.history.note_stored(block))),
                notice,
                now,
            );
        }
        self.settle(events);
    }

    /// Lets one [`TICK`] pass.
    pub fn tick(&mut self, events: &mut Vec<ChainEvent>) {
        self.now += 1;
        self.gate.advance(self.now, events);
        self.settle(events);
        for (source, connection) in self.connections.iter_mut().enumerate() {
            connection.prune(|slot| self.forks.covers(slot), self.now);
            self.faults.extend(connection.short_blocks(self.now).map(|fault| (source, fault)));
        }
    }

    /// Makes a gap of finalized slots that history could not keep, so that they are fetched again.
    pub fn forget(&mut self, slots: RangeInclusive<Slot>) {
        self.forks.forget(slots.clone());
        self.history.forget(&self.filter, slots);
    }

    /// The latest confirmed block that the source has spoken of.
    pub fn highest_lasting(&self, source: SourceId) -> Option<Slot> {
        self.connections[source].trail.highest(|header| self.forks.is_lasting(header))
    }

    /// What has been found wrong with the sources since this was last called.
    pub fn faults(&mut self) -> impl Iterator<Item = (SourceId, Fault)> {
        self.faults.drain(..)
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

    /// The slots that the exact view is waiting for, and will soon give up as a gap.
    pub fn hole(&self) -> Option<(Slot, Slot)> {
        self.forks.hole()
    }

    /// The slot from which a new connection should ask for replay.
    pub fn resume_slot(&self) -> Option<Slot> {
        self.forks.resume_slot().or(self.gate.lowest_open())
    }

    /// Gives up on missing ancestors at once, because the input is a recording.
    pub(crate) fn stop_waiting(&mut self, events: &mut Vec<ChainEvent>) {
        self.forks.stop_waiting(self.now);
        self.settle(events);
    }

    /// Finalizes blocks whose notices will never come, because the input is a recording.
    pub(crate) fn assume_finalized(&mut self, which: Assume, events: &mut Vec<ChainEvent>) {
        self.forks.assume_finalized(which, self.now);
        self.settle(events);
    }

    fn settle(&mut self, events: &mut Vec<ChainEvent>) {
        for (source, connection) in self.connections.iter_mut().enumerate() {
            for block in
                connection.seal_overtaken(|header| self.forks.is_lasting(header), &self.filter)
            {
                let block = self.history.note_stored(block);
                self.forks.learn(&block.header.clone(), Some((source, block)), None, self.now);
            }
        }
        let start = events.len();
        self.forks.settle(self.now, events);
        for position in start..events.len() {
            match &events[position] {
                ChainEvent::Confirm(block) => {
                    self.gate.skipped(&block.header.clone(), self.now, events)
                }
                ChainEvent::Finalize(block) | ChainEvent::Backfill(block) => {
                    self.history.add(block)
                }
                _ => {}
            }
        }
    }
}
