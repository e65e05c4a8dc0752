//! The early view of the chain: each transaction once, as soon as slots can stay in order.
//!
//! The lowest open slot streams at once. Later slots are held until it is complete, dies, is
//! skipped by a confirmed block, or has been silent for too long. What would break the order, a
//! late lower slot or a second bank, is dropped and counted. The exact view still has it.
//!
//! Streaming a slot gives up those below it, so one that leaves some out is held while they may
//! yet come from another source, and one that is very far ahead is held until its meta arrives.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use slotflow_chain::{Block, BlockHeader, ChainEvent, RawTransaction, Slot, SourceId};

use super::{Fingerprint, Ticks, fingerprint};

/// How long a silent, incomplete slot may keep others waiting.
pub(super) const PATIENCE: Ticks = 10;
/// With more slots than this waiting, the lowest is closed at once.
const MOST_OPEN: usize = 64;
/// How many closed slots are remembered, to tell a late transaction from a duplicate.
const MOST_CLOSED: usize = 16;

/// A slot this far above the last is more likely a fault than the chain.
const IMPLAUSIBLE_JUMP: Slot = 10_000;

/// Where and when something arrived.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub(super) source: SourceId,
    /// Which of the connection's banks in this slot.
    pub(super) bank: usize,
    pub(super) slot: Slot,
    pub(super) now: Ticks,
    /// Another source is on the lasting chain, and has not got to the slot before this one.
    pub(super) is_ahead: bool,
}

#[derive(Default)]
struct Lane {
    seen: HashMap<u32, Fingerprint>,
    /// For each source, its bank that is taken to be this one, or `None` if it proved to be another.
    banks: Vec<(SourceId, Option<usize>)>,
    held: Vec<(RawTransaction, SourceId)>,
    header: Option<(Arc<BlockHeader>, SourceId)>,
    known_whole: bool,
    /// Until when it waits for the slots that it would leave out.
    yields_until: Ticks,
    touched: Ticks,
}

impl Lane {
    fn bank_of(&mut self, Arrival { source, bank, .. }: Arrival) -> &mut Option<usize> {
        let position = self.banks.iter().position(|entry| entry.0 == source).unwrap_or_else(|| {
            self.banks.push((source, Some(bank)));
            self.banks.len() - 1
        });
        &mut self.banks[position].1
    }

    /// Whether it should wait for lower slots, though none is open.
    fn yields(&self, slot: Slot, floor: Slot, now: Ticks) -> bool {
        let lowest_covered =
            self.header.as_ref().map_or(slot, |(header, _)| *header.covers().start());
        let is_stray = self.header.is_none() && slot - floor > IMPLAUSIBLE_JUMP;
        floor > 0
            && lowest_covered > floor
            && (is_stray || (self.banks.len() < 2 && now < self.yields_until))
    }

    fn is_complete(&self) -> bool {
        let expected = self.header.as_ref().map(|(header, _)| header.transaction_count as usize);
        self.known_whole || expected.is_some_and(|count| self.seen.len() >= count)
    }
}

#[derive(Default)]
pub(super) struct Gate {
    open: BTreeMap<Slot, Lane>,
    closed: BTreeMap<Slot, HashMap<u32, Fingerprint>>,
    /// Nothing below this slot may be passed on.
    floor: Slot,
}

impl Gate {
    /// Takes a transaction, which is `None` if it is only to be counted.
    pub(super) fn transaction(
        &mut self,
        arrival: Arrival,
        index: u32,
        fingerprint: Fingerprint,
        transaction: Option<&RawTransaction>,
        events: &mut Vec<ChainEvent>,
    ) {
        let Arrival { source, slot, now, .. } = arrival;
        let drop_as = |reason: &'static str| count_dropped(reason, transaction.iter().len());
        if slot < self.floor {
            let remembered = self.closed.keys().next().is_some_and(|&oldest| oldest <= slot);
            if (remembered || self.closed.len() < MOST_CLOSED)
                && self.closed.entry(slot).or_default().insert(index, fingerprint)
                    != Some(fingerprint)
            {
                drop_as("late");
            }
            return;
        }
        let is_lowest = self.open.keys().next().is_none_or(|&lowest| slot <= lowest);
        let (floor, lane) = (self.floor, self.lane(arrival));
        if *lane.bank_of(arrival) != Some(arrival.bank) {
            return drop_as("second_bank");
        }
        match lane.seen.entry(index) {
            Entry::Vacant(entry) => entry.insert(fingerprint),
            Entry::Occupied(entry) if *entry.get() == fingerprint => return,
            Entry::Occupied(_) => {
                *lane.bank_of(arrival) = None;
                return drop_as("second_bank");
            }
        };
        lane.touched = now;
        let is_streaming = is_lowest && lane.held.is_empty() && !lane.yields(slot, floor, now);
        let may_advance = lane.is_complete() || (is_lowest && !is_streaming);
        match transaction.cloned() {
            Some(transaction) if is_streaming => {
                self.floor = slot;
                events.push(ChainEvent::Seen { slot, transaction, source });
            }
            held => lane.held.extend(held.map(|transaction| (transaction, source))),
        }
        if may_advance || self.open.len() > MOST_OPEN {
            self.advance(now, events);
        }
    }

    pub(super) fn header(
        &mut self,
        arrival: Arrival,
        header: Arc<BlockHeader>,
        events: &mut Vec<ChainEvent>,
    ) {
        if arrival.slot < self.floor {
            return;
        }
        let lane = self.lane(arrival);
        if *lane.bank_of(arrival) == Some(arrival.bank) && lane.header.is_none() {
            (lane.header, lane.touched) = (Some((header, arrival.source)), arrival.now);
        }
        self.advance(arrival.now, events);
    }

    /// Takes a whole block, of which any part may have been passed on already.
    pub(super) fn whole_block(
        &mut self,
        arrival: Arrival,
        block: &Block,
        events: &mut Vec<ChainEvent>,
    ) {
        for transaction in &block.transactions {
            if arrival.slot >= self.floor {
                self.transaction(
                    arrival,
                    transaction.index,
                    fingerprint(transaction),
                    Some(transaction),
                    events,
                );
            }
        }
        if arrival.slot >= self.floor {
            let lane = self.lane(arrival);
            lane.known_whole |= *lane.bank_of(arrival) == Some(arrival.bank);
            self.header(arrival, block.header.clone(), events);
        }
    }

    /// One source gave up on a slot. That closes it, unless another is still delivering it.
    pub(super) fn dead(
        &mut self,
        source: SourceId,
        slot: Slot,
        now: Ticks,
        events: &mut Vec<ChainEvent>,
    ) {
        let Some(lane) = self.open.get_mut(&slot) else { return };
        lane.banks.iter_mut().filter(|entry| entry.0 == source).for_each(|entry| entry.1 = None);
        if lane.banks.iter().all(|entry| entry.1.is_none()) {
            self.abandon(slot);
            self.advance(now, events);
        }
    }

    /// A confirmed block proves that the slots between it and its parent are dead.
    pub(super) fn skipped(
        &mut self,
        header: &BlockHeader,
        now: Ticks,
        events: &mut Vec<ChainEvent>,
    ) {
        while let Some((&slot, _)) = self.open.range(*header.covers().start()..header.slot).next() {
            self.abandon(slot);
        }
        self.advance(now, events);
    }

    /// The source has a new connection, whose banks are numbered afresh.
    pub(super) fn forget(&mut self, source: SourceId) {
        self.open.values_mut().for_each(|lane| lane.banks.retain(|entry| entry.0 != source));
    }

    pub(super) fn lowest_open(&self) -> Option<Slot> {
        self.open.keys().next().copied()
    }

    /// Releases the lowest slot's transactions, and closes it if it is done, and so on upwards.
    pub(super) fn advance(&mut self, now: Ticks, events: &mut Vec<ChainEvent>) {
        while let (waiting, Some(mut entry)) = (self.open.len(), self.open.first_entry()) {
            let slot = *entry.key();
            let lane = entry.get_mut();
            if waiting <= MOST_OPEN && lane.yields(slot, self.floor, now) {
                return;
            }
            for (transaction, source) in lane.held.drain(..) {
                self.floor = slot;
                events.push(ChainEvent::Seen { slot, transaction, source });
            }
            let timed_out = (waiting > 1 || lane.header.is_some()) && now - lane.touched > PATIENCE;
            if !(lane.is_complete() || timed_out || waiting > MOST_OPEN) {
                return;
            }
            let Lane { header, seen, .. } = entry.remove();
            events.extend(header.map(|(header, source)| ChainEvent::Closed { header, source }));
            self.close(slot, seen);
        }
    }

    fn lane(&mut self, Arrival { slot, now, is_ahead, .. }: Arrival) -> &mut Lane {
        // Silence counts from when it first keeps another slot waiting: the whole feed may have paused.
        if self.open.len() == 1 && !self.open.contains_key(&slot) {
            self.open.values_mut().for_each(|alone| alone.touched = now);
        }
        let yields_until = if is_ahead { now + PATIENCE } else { 0 };
        self.open.entry(slot).or_insert_with(|| Lane { yields_until, ..Lane::default() })
    }

    fn abandon(&mut self, slot: Slot) {
        let Some(lane) = self.open.remove(&slot) else { return };
        count_dropped("dead_slot", lane.held.len());
        if slot == self.floor {
            self.close(slot, lane.seen);
        }
    }

    fn close(&mut self, slot: Slot, seen: HashMap<u32, Fingerprint>) {
        self.floor = slot.saturating_add(1);
        self.closed.insert(slot, seen);
        while self.closed.len() > MOST_CLOSED {
            self.closed.pop_first();
        }
    }
}

fn count_dropped(reason: &'static str, transactions: usize) {
    metrics::counter!("slotflow_live_transactions_dropped_total", "reason" => reason)
        .increment(transactions as u64);
}
