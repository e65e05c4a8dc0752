//! One connection's banks, each gathered until it is provably a whole block.
//!
//! A bank is whole when it has its block meta and every index below the meta's count. The two can
//! come in any order. Servers without bank ids give every bank the id 0, and there a second bank
//! in a slot shows itself by a notice, or by contradicting the first. If that was sealed without a
//! notice between them, it may be a mixture of the two, and is withdrawn.
//!
//! A connection that leaves transactions out has nothing to count. There a bank is whole if the
//! connection was open before it began, and it has ended. Servers with bank ids send the meta
//! last. On older ones the meta can overtake, so the bank or a descendant must be confirmed.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use slotflow_chain::{Block, BlockHeader, Filter, Omitted, RawTransaction, Slot};

use super::trail::Trail;
use super::{Fault, Fingerprint, Ticks};
use crate::{Notice, Role, Sealing};

/// A bank that has been silent for this long is forgotten.
const LIFETIME: Ticks = 600;
/// Past this many slots the lowest is forgotten.
const MOST_SLOTS: usize = 512;
/// Past this many banks in a slot the oldest is forgotten.
const MOST_BANKS: usize = 8;

#[derive(Default)]
pub(super) struct Bank {
    id: u64,
    sealing: Sealing,
    /// The connection was open before the bank began.
    watched: bool,
    /// The connection has had the notice of its creation.
    announced: bool,
    /// It showed itself by contradicting another bank, which may have taken its start.
    split: bool,
    votes: u32,
    /// How many banks this connection had in the slot before it.
    pub(super) ordinal: usize,
    pub(super) header: Option<Arc<BlockHeader>>,
    /// The strongest commitment that the connection has reported.
    pub(super) notice: Option<Notice>,
    fingerprints: HashMap<u32, Fingerprint>,
    transactions: Vec<RawTransaction>,
    /// One past the highest index.
    end: u64,
    /// Transactions that came twice. If another bank with this id follows, they were its first.
    repeats: HashMap<u32, (Fingerprint, RawTransaction, Role)>,
    sealed: bool,
    /// The validator has moved on, and more under this id is another bank.
    ended: bool,
    touched: Ticks,
}

impl Bank {
    /// Records a transaction, and keeps it if it is content.
    pub(super) fn add(
        &mut self,
        fingerprint: Fingerprint,
        transaction: RawTransaction,
        role: Role,
    ) {
        let index = transaction.index;
        if self.fingerprints.insert(index, fingerprint).is_none() {
            self.transactions.extend((role == Role::Content).then_some(transaction));
            self.votes += u32::from(matches!(role, Role::Vote | Role::OmittedVote));
            self.end = self.end.max(u64::from(index) + 1);
        } else if self.id == 0 {
            self.repeats.insert(index, (fingerprint, transaction, role));
        }
    }

    /// Whether it is whole and not yet sealed.
    pub(super) fn is_ready(&self) -> bool {
        let Some(header) = self.header.as_ref().filter(|_| !self.sealed) else { return false };
        let count = u64::from(header.transaction_count);
        let is_counted = self.end == count && self.fingerprints.len() as u64 == count;
        let has_ended = self.id != 0 || self.notice.is_some();
        is_counted
            || (self.sealing == Sealing::ByOrder && self.watched && has_ended && self.end <= count)
    }

    /// The block, the first time that this is called after it is whole.
    pub(super) fn seal(&mut self, filter: &Arc<Filter>) -> Option<Block> {
        let header = self.header.clone().filter(|_| self.is_ready())?;
        self.sealed = true;
        let mut transactions = std::mem::take(&mut self.transactions);
        transactions.sort_unstable_by_key(|transaction| transaction.index);
        let votes = (self.sealing == Sealing::ByCount).then_some(self.votes);
        Some(Block {
            header,
            transactions,
            omitted: Omitted { votes, filter: filter.clone(), already_stored: Vec::new() },
        })
    }

    fn admits(&self, index: u32, fingerprint: Fingerprint) -> bool {
        self.fingerprints.get(&index).map_or(!self.sealed, |&known| known == fingerprint)
    }
}

#[derive(Default)]
struct SlotBanks {
    banks: Vec<Bank>,
    /// A notice that came before anything else of its bank.
    early: Option<(Option<u64>, Notice)>,
    /// The ids of the banks that the connection saw created.
    created: Vec<u64>,
    sealing: Sealing,
}

impl SlotBanks {
    /// The newest bank with this id, or a new one if `fits` refuses that.
    fn bank(&mut self, id: u64, now: Ticks, fits: impl FnOnce(&Bank) -> bool) -> &mut Bank {
        let newest = self.banks.iter().rposition(|bank| bank.id == id && !bank.ended);
        let position = newest.filter(|&at| fits(&self.banks[at])).unwrap_or_else(|| {
            let ordinal = self.banks.last().map_or(0, |last| last.ordinal + 1);
            let early = self.early.take_if(|(bank, _)| bank.is_none_or(|bank| bank == id));
            let mut bank =
                Bank { id, ordinal, notice: early.map(|early| early.1), ..Bank::default() };
            bank.sealing = self.sealing;
            bank.announced = self.created.extract_if(.., |created| *created == id).count() > 0;
            (bank.watched, bank.split) = (bank.announced, newest.is_some());
            let repeats = newest.map(|at| std::mem::take(&mut self.banks[at].repeats));
            for (fingerprint, transaction, role) in repeats.unwrap_or_default().into_values() {
                bank.add(fingerprint, transaction, role);
            }
            if self.banks.len() == MOST_BANKS {
                self.banks.remove(0);
            }
            self.banks.push(bank);
            self.banks.len() - 1
        });
        let bank = &mut self.banks[position];
        bank.touched = now;
        bank
    }
}

#[derive(Default)]
pub(super) struct Connection {
    slots: BTreeMap<Slot, SlotBanks>,
    sealing: Sealing,
    pub(super) trail: Trail,
}

impl Connection {
    pub(super) fn new(sealing: Sealing) -> Self {
        Self { sealing, ..Self::default() }
    }

    /// The finalized banks that it watched from their start and never got all of, each once.
    pub(super) fn short_blocks(&mut self, now: Ticks) -> impl Iterator<Item = Fault> {
        let banks = self.slots.values_mut().flat_map(|slot| &mut slot.banks);
        let overdue = banks.filter(move |bank| now - bank.touched > super::gate::PATIENCE);
        overdue.filter(|bank| !bank.sealed && bank.notice == Some(Notice::Finalized)).filter_map(
            |bank| {
                let header = bank.header.as_ref().filter(|_| std::mem::take(&mut bank.watched))?;
                Some(Fault::Short {
                    slot: header.slot,
                    got: bank.fingerprints.len(),
                    of: header.transaction_count,
                })
            },
        )
    }

    /// The sealed block that this transaction shows to have been a mixture of two banks, perhaps.
    pub(super) fn contradicted(
        &self,
        slot: Slot,
        index: u32,
        fingerprint: Fingerprint,
    ) -> Option<&BlockHeader> {
        let bank = self.slots.get(&slot)?.banks.last()?;
        let is_suspect =
            bank.id == 0 && bank.sealed && !bank.ended && !bank.admits(index, fingerprint);
        bank.header.as_deref().filter(|_| is_suspect)
    }

    /// Seals the banks that lack only a notice to be whole, and can do without: the block is proven,
    /// and this connection has gone on to its child.
    pub(super) fn seal_overtaken(
        &mut self,
        is_proven: impl Fn(&BlockHeader) -> bool,
        filter: &Arc<Filter>,
    ) -> Vec<Block> {
        let is_overtaken = |bank: &&mut Bank| {
            let is_waiting =
                bank.sealing == Sealing::ByOrder && bank.notice.is_none() && !bank.sealed;
            is_waiting
                && bank
                    .header
                    .as_deref()
                    .is_some_and(|own| is_proven(own) && self.trail.has_child_of(own))
        };
        let seal = |bank: &mut Bank| {
            bank.notice = Some(Notice::Confirmed);
            bank.seal(filter)
        };
        self.slots
            .values_mut()
            .flat_map(|slot| &mut slot.banks)
            .filter(is_overtaken)
            .filter_map(seal)
            .collect()
    }

    pub(super) fn bank_for_transaction(
        &mut self,
        slot: Slot,
        id: u64,
        index: u32,
        fingerprint: Fingerprint,
        now: Ticks,
    ) -> &mut Bank {
        self.slot(slot).bank(id, now, |bank| bank.admits(index, fingerprint))
    }

    pub(super) fn bank_for_header(
        &mut self,
        id: u64,
        header: &Arc<BlockHeader>,
        now: Ticks,
    ) -> &mut Bank {
        let same_block =
            |bank: &Bank| bank.header.as_ref().is_none_or(|known| known.hash == header.hash);
        // A bank begins after its parent ends.
        let saw_parent = self.trail.has_parent_of(header);
        let bank = self.slot(header.slot).bank(id, now, same_block);
        bank.watched |= saw_parent && !bank.split;
        bank.header = Some(header.clone());
        bank
    }

    /// Records a commitment, and returns the bank that it is about if there is one yet.
    pub(super) fn notice(
        &mut self,
        slot: Slot,
        id: Option<u64>,
        notice: Notice,
    ) -> Option<&mut Bank> {
        let SlotBanks { banks, early, .. } = self.slot(slot);
        // Banks with ids run side by side, so a notice without one could be for any of them.
        if id.is_none() && banks.iter().filter(|bank| bank.id != 0).count() > 1 {
            return None;
        }
        let Some(bank) = banks.iter_mut().rfind(|bank| id.is_none_or(|id| id == bank.id)) else {
            *early = (*early).max(Some((id, notice)));
            return None;
        };
        bank.notice = bank.notice.max(Some(notice));
        (!bank.ended).then_some(bank)
    }

    pub(super) fn created(&mut self, slot: Slot, id: Option<u64>) {
        // The notice may trail its own bank's first transactions. So it ends only a bank that has
        // its meta, that had a notice of its own, or whose notice came before the connection did.
        let is_new = self.trail.is_empty();
        let is_over =
            |bank: &&mut Bank| bank.id == 0 && (bank.header.is_some() || bank.announced || is_new);
        let SlotBanks { banks, created, .. } = self.slot(slot);
        let id = id.unwrap_or(0);
        banks.iter_mut().filter(is_over).for_each(|bank| bank.ended = true);
        match banks.iter_mut().rfind(|bank| bank.id == id && !bank.ended) {
            Some(own) => own.announced = true,
            None => created.push(id),
        }
        created.truncate(MOST_BANKS);
    }

    pub(super) fn dead(&mut self, slot: Slot) {
        // A bank with an id needs no help to be told from the next.
        let banks = self.slot(slot).banks.iter_mut();
        banks.filter(|bank| bank.id == 0).for_each(|bank| bank.ended = true);
    }

    pub(super) fn prune(&mut self, is_settled: impl Fn(Slot) -> bool, now: Ticks) {
        self.slots.retain(|&slot, SlotBanks { banks, early, created, .. }| {
            banks.retain(|bank| now - bank.touched < LIFETIME);
            !is_settled(slot) && (early.is_some() || !banks.is_empty() || !created.is_empty())
        });
    }

    fn slot(&mut self, slot: Slot) -> &mut SlotBanks {
        if self.slots.len() > MOST_SLOTS {
            self.slots.pop_first();
        }
        self.slots
            .entry(slot)
            .or_insert_with(|| SlotBanks { sealing: self.sealing, ..SlotBanks::default() })
    }
}
