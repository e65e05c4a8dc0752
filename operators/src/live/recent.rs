//! The tip of the chain as the live graph has it, which bridges history and the live feed.
//!
//! History reaches the catalog a little after subscribers get it. So a few finalized blocks are
//! kept here, with all that are not finalized yet.

use std::collections::VecDeque;
use std::sync::Arc;

use slotflow_chain::{Block, ChainEvent, Commitment, Slot};

/// The most finalized blocks that are kept, and the most bytes of them besides the newest.
const MOST_FINALIZED: usize = 32;
const MOST_BYTES: usize = 16 << 20;

/// See the module's documentation.
#[derive(Debug, Clone, Default)]
pub struct Recent {
    /// Lowest first, each with its size.
    blocks: VecDeque<(Arc<Block>, usize)>,
    /// How many of them are finalized, and how many are at least confirmed.
    finalized: usize,
    confirmed: usize,
    dropped_to: Option<Slot>,
}

impl Recent {
    /// Takes an event, and says whether it changed anything.
    pub fn event(&mut self, event: &ChainEvent) -> bool {
        match event {
            ChainEvent::Apply(block) => self.blocks.push_back((block.clone(), block.size())),
            ChainEvent::Undo(_) => {
                self.blocks.pop_back();
                self.confirmed = self.confirmed.min(self.blocks.len());
            }
            ChainEvent::Confirm(_) => self.confirmed += 1,
            ChainEvent::Finalize(_) => {
                self.finalized += 1;
                while self.finalized > MOST_FINALIZED
                    || self.blocks.range(..self.finalized - 1).map(|(_, size)| size).sum::<usize>()
                        > MOST_BYTES
                {
                    self.dropped_to = self.blocks.pop_front().map(|(block, _)| block.slot());
                    (self.finalized, self.confirmed) = (self.finalized - 1, self.confirmed - 1);
                }
            }
            _ => return false,
        }
        true
    }

    /// Its blocks at a commitment, lowest first.
    pub fn blocks(&self, commitment: Commitment) -> impl DoubleEndedIterator<Item = &Arc<Block>> {
        let count = match commitment {
            Commitment::Processed => self.blocks.len(),
            Commitment::Confirmed => self.confirmed,
            Commitment::Finalized => self.finalized,
        };
        self.blocks.range(..count).map(|(block, _)| block)
    }

    /// Whether it has all that the chain has from `slot` on, with no gap for history to fill.
    pub fn has_all_from(&self, slot: Slot) -> bool {
        let mut next = slot;
        let mut rest = self.blocks(Commitment::Processed).filter(|block| block.slot() >= slot);
        !self.blocks.is_empty()
            && rest.all(|block| {
                block.header.covers().contains(&std::mem::replace(&mut next, block.slot() + 1))
            })
    }

    /// The highest slot at a commitment.
    pub fn head(&self, commitment: Commitment) -> Option<Slot> {
        self.blocks(commitment).next_back().map(|block| block.slot())
    }

    /// The highest block that it has let go of.
    pub fn dropped_to(&self) -> Option<Slot> {
        self.dropped_to
    }
}
