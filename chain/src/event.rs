//! The one ordered stream that the sequencer makes of all sources.
//!
//! Two views of the chain are interleaved in it. `Seen` and `Closed` are the early view: they do
//! not wait for a block to be whole, their slots never decrease, and they are never taken back.
//! The other events are the exact view: a stack of whole blocks, all on one fork, which is
//! confirmed and finalized from the bottom.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Block, BlockHeader, Extent, RawTransaction, Slot};

/// A source's position in the config. Past the sequencer it only labels metrics.
pub type SourceId = usize;

/// One step of the chain.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ChainEvent {
    /// A transaction of the lowest open slot, each once, in order of arrival.
    Seen {
        /// The slot that it was executed in.
        slot: Slot,
        /// The transaction.
        transaction: RawTransaction,
        /// Who delivered it first.
        source: SourceId,
    },
    /// No more of this slot will be `Seen`.
    Closed {
        /// The header of the slot's block.
        header: Arc<BlockHeader>,
        /// Who delivered it first.
        source: SourceId,
    },
    /// The block is the new head.
    Apply(Arc<Block>),
    /// The block was the head, and its fork is abandoned.
    Undo(Arc<Block>),
    /// The lowest applied block that was not yet confirmed now is.
    Confirm(Arc<Block>),
    /// The lowest confirmed block that was not yet finalized now is.
    Finalize(Arc<Block>),
    /// A finalized block below the finalized head. It joins every commitment at once.
    Backfill(Arc<Block>),
    /// What history lacks of these slots is a gap.
    Wanted {
        /// The first of them.
        first: Slot,
        /// They go up to the finalized head, or to here if that is higher.
        last: Option<Slot>,
    },
}

impl ChainEvent {
    /// The whole block that an event of the exact view is about.
    pub fn block(&self) -> Option<&Arc<Block>> {
        match self {
            Self::Seen { .. } | Self::Closed { .. } | Self::Wanted { .. } => None,
            Self::Apply(block)
            | Self::Undo(block)
            | Self::Confirm(block)
            | Self::Finalize(block)
            | Self::Backfill(block) => Some(block),
        }
    }
}

/// How sure the cluster is of a block.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Commitment {
    /// Executed by a validator. It can still vanish.
    Processed,
    /// Voted for by a supermajority.
    #[default]
    Confirmed,
    /// Permanent.
    Finalized,
}

impl Commitment {
    /// Every level, weakest first.
    pub const ALL: [Self; 3] = [Self::Processed, Self::Confirmed, Self::Finalized];
}

/// The highest slot at each commitment, and the extent of finalized history.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Heads {
    pub processed: Option<Slot>,
    pub confirmed: Option<Slot>,
    pub finalized: Option<Slot>,
    pub first: Option<Slot>,
    pub gaps: Vec<(Slot, Slot)>,
}

impl Heads {
    /// From the finalized slots and the applied blocks above them, the lowest `confirmed` of which are.
    pub fn new(
        finalized: &Extent,
        confirmed: usize,
        applied: impl Iterator<Item = Slot> + Clone,
    ) -> Self {
        Self {
            processed: applied.clone().last().or(finalized.last()),
            confirmed: applied.take(confirmed).last().or(finalized.last()),
            finalized: finalized.last(),
            first: finalized.first(),
            gaps: finalized.gaps(),
        }
    }
}
