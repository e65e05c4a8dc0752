//! The transactions that history does not show: those of blocks that are not whole yet or have yet
//! to reach it, and for a while those of forks that died.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use slotflow_chain::transaction::signature_of;
use slotflow_chain::{Block, BlockHeader, ChainEvent, RawTransaction, Slot};

/// Past this many, the oldest block that died is forgotten.
const MOST_DEAD: usize = 200_000;
/// Past this many, the lowest slot without a whole block is.
const MOST_OPEN: usize = 64;

type Signature = [u8; 64];

/// Where a transaction was seen.
pub enum Sighting {
    /// In a slot that may yet be confirmed, with its block's header if that is whole.
    Processed(Slot, Option<Arc<BlockHeader>>, RawTransaction),
    /// Only in a slot whose block was abandoned.
    Forked(Slot),
}

/// See the module's documentation.
#[derive(Default)]
pub struct Sightings(Mutex<State>);

#[derive(Clone, Default)]
struct State {
    /// Each slot's transactions, in the lots that they came in.
    open: BTreeMap<Slot, Vec<Arc<[RawTransaction]>>>,
    applied: VecDeque<Arc<Block>>,
    dead: VecDeque<(Slot, Arc<[Signature]>)>,
}

impl State {
    fn bury<'t>(&mut self, slot: Slot, transactions: impl Iterator<Item = &'t RawTransaction>) {
        let signatures: Arc<[_]> =
            transactions.filter_map(|it| signature_of(&it.bytes)).copied().collect();
        if !signatures.is_empty() {
            self.dead.push_back((slot, signatures));
            while self.dead.iter().map(|(_, all)| all.len()).sum::<usize>() > MOST_DEAD {
                self.dead.pop_front();
            }
        }
    }

    /// Closes the open slots up to a block's. Those below a gap may be on the chain or not.
    fn confirm(&mut self, block: &Block) {
        let later = self.open.split_off(&block.slot().saturating_add(1));
        for (slot, lots) in std::mem::replace(&mut self.open, later) {
            let is_kept = |seen: &RawTransaction| {
                let own = block.transactions.binary_search_by_key(&seen.index, |it| it.index);
                let own =
                    own.ok().filter(|_| slot == block.slot()).map(|at| &block.transactions[at]);
                own.is_some_and(|own| {
                    own.bytes.as_ptr() == seen.bytes.as_ptr()
                        || signature_of(&own.bytes) == signature_of(&seen.bytes)
                })
            };
            if block.header.covers().contains(&slot) {
                self.bury(slot, lots.iter().flat_map(|lot| &**lot).filter(|seen| !is_kept(seen)));
            }
        }
    }
}

impl Sightings {
    /// Takes events of the chain.
    pub fn note(&self, events: &[ChainEvent]) {
        let open_slot = |event: &ChainEvent| {
            if let ChainEvent::Seen { slot, .. } = event { Some(*slot) } else { None }
        };
        let seen = |event: &ChainEvent| match event {
            ChainEvent::Seen { transaction, .. } => Some(transaction.clone()),
            _ => None,
        };
        let state = &mut *self.0.lock();
        for run in events.chunk_by(|a, b| open_slot(a).is_some() && open_slot(a) == open_slot(b)) {
            match &run[0] {
                ChainEvent::Seen { slot, .. } => {
                    state
                        .open
                        .entry(*slot)
                        .or_default()
                        .push(run.iter().filter_map(seen).collect());
                    if state.open.len() > MOST_OPEN {
                        state.open.pop_first();
                    }
                }
                ChainEvent::Apply(block) => state.applied.push_back(block.clone()),
                ChainEvent::Undo(block) => {
                    state.applied.pop_back();
                    state.bury(block.slot(), block.transactions.iter());
                }
                ChainEvent::Confirm(block) => state.confirm(block),
                ChainEvent::Finalize(_) => _ = state.applied.pop_front(),
                _ => {}
            }
        }
    }

    /// Looks for a transaction that history does not have up to the slot `confirmed`.
    pub fn find(&self, signature: &Signature, confirmed: Option<Slot>) -> Option<Sighting> {
        // The search is long, and must not hold up the feed.
        let State { open, applied, dead } = self.0.lock().clone();
        let is_it = |it: &&RawTransaction| signature_of(&it.bytes) == Some(signature);
        let whole =
            applied.iter().filter(|block| Some(block.slot()) > confirmed).find_map(|block| {
                let found = block.transactions.iter().find(is_it)?.clone();
                Some(Sighting::Processed(block.slot(), Some(block.header.clone()), found))
            });
        whole.or_else(|| {
            let died = dead.iter().filter(|(_, all)| all.contains(signature));
            let died: Vec<Slot> = died.map(|(slot, _)| *slot).collect();
            let early =
                open.iter().filter(|(slot, _)| !died.contains(slot)).find_map(|(&slot, lots)| {
                    let found = lots.iter().flat_map(|lot| &**lot).find(is_it)?;
                    Some(Sighting::Processed(slot, None, found.clone()))
                });
            early.or(died.last().map(|&slot| Sighting::Forked(slot)))
        })
    }
}
