//! One connection's banks, each gathered until it is provably a whole block.
//!
//! A bank is whole when it has its block meta and every index below the meta's count. The two can
//! come in any order. Servers without bank ids give every bank the id 0, and there a second bank
//! in a slot shows itself by a notice, or by contradicting the first.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use slotflow_chain::{Block, BlockHeader, RawTransaction, Slot};

use super::{Fingerprint, Ticks};
use crate::Notice;

/// A bank that has been silent for this long is forgotten.
const LIFETIME: Ticks = 600;
/// Past this many slots the lowest is forgotten.
const MOST_SLOTS: usize = 512;
/// Past this many banks in a slot the oldest is forgotten.
const MOST_BANKS: usize = 8;

#[derive(Default)]
pub(super) struct Bank {
    id: u64,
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
    repeats: HashMap<u32, (Fingerprint, Option<RawTransaction>)>,
    sealed: bool,
    /// The validator has moved on, and more under this id is another bank.
    ended: bool,
    touched: Ticks,
}

impl Bank {
    /// Records a transaction. A vote is counted and not kept.
    pub(super) fn add(
        &mut self,
        index: u32,
        fingerprint: Fingerprint,
        kept: Option<RawTransaction>,
    ) {
        if self.fingerprints.insert(index, fingerprint).is_none() {
            self.transactions.extend(kept);
            self.end = self.end.max(u64::from(index) + 1);
        } else if self.id == 0 {
            self.repeats.insert(index, (fingerprint, kept));
        }
    }

    /// Whether it is whole and not yet sealed.
    pub(super) fn is_ready(&self) -> bool {
        self.header.as_ref().is_some_and(|header| {
            let count = u64::from(header.transaction_count);
            !self.sealed && self.end == count && self.fingerprints.len() as u64 == count
        })
    }

    /// The block, the first time that this is called after it is whole.
    pub(super) fn seal(&mut self) -> Option<Block> {
        let header = self.header.clone().filter(|_| self.is_ready())?;
        self.sealed = true;
        let mut transactions = std::mem::take(&mut self.transactions);
        transactions.sort_unstable_by_key(|transaction| transaction.index);
        Some(Block { header, transactions })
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
            let repeats = newest.map(|at| std::mem::take(&mut self.banks[at].repeats));
            for (index, (fingerprint, kept)) in repeats.unwrap_or_default() {
                bank.add(index, fingerprint, kept);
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
}

impl Connection {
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
        let bank = self.slot(header.slot).bank(id, now, same_block);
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
        let SlotBanks { banks, early } = self.slot(slot);
        let Some(bank) = banks.iter_mut().rfind(|bank| id.is_none_or(|id| id == bank.id)) else {
            *early = (*early).max(Some((id, notice)));
            return None;
        };
        bank.notice = bank.notice.max(Some(notice));
        (!bank.ended).then_some(bank)
    }

    pub(super) fn created(&mut self, slot: Slot, id: Option<u64>) {
        // The notice can trail its bank's first transactions, so it ends only a finished bank.
        let is_over = |bank: &&mut Bank| id.unwrap_or(0) == 0 && bank.sealed;
        self.slot(slot).banks.iter_mut().filter(is_over).for_each(|bank| bank.ended = true);
    }

    pub(super) fn dead(&mut self, slot: Slot) {
        // A bank with an id needs no help to be told from the next.
        let banks = self.slot(slot).banks.iter_mut();
        banks.filter(|bank| bank.id == 0).for_each(|bank| bank.ended = true);
    }

    pub(super) fn prune(&mut self, is_settled: impl Fn(Slot) -> bool, now: Ticks) {
        self.slots.retain(|&slot, SlotBanks { banks, early }| {
            banks.retain(|bank| now - bank.touched < LIFETIME);
            !is_settled(slot) && (early.is_some() || !banks.is_empty())
        });
    }

    fn slot(&mut self, slot: Slot) -> &mut SlotBanks {
        if self.slots.len() > MOST_SLOTS {
            self.slots.pop_first();
        }
        self.slots.entry(slot).or_default()
    }
}
