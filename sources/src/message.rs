//! What a source tells the sequencer.

use std::sync::Arc;

use slotflow_chain::{Block, BlockHeader, RawTransaction, Slot};

/// One fact from a source. Bank ids mean something only within one connection, and are 0 from
/// servers that predate them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Message {
    /// A new connection begins.
    Connected(Sealing),
    /// A bank executed a transaction.
    Transaction { slot: Slot, bank: u64, transaction: RawTransaction, role: Role },
    /// A bank is complete, though its transactions may still be on their way.
    BlockMeta { bank: u64, header: Arc<BlockHeader> },
    /// A slot changed state.
    Status { slot: Slot, bank: Option<u64>, notice: Notice },
    /// A whole block that the source knows to be finalized.
    Finalized(Block),
    /// The source was asked for the slots from `first` on, and has tried those up to `last`.
    Wanted { first: Slot, last: Option<Slot> },
}

/// How a connection's blocks are proven whole.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Sealing {
    /// It speaks of every transaction, so they can be counted against the block's meta.
    #[default]
    ByCount,
    /// It leaves some out, so a bank must be watched from its start to its end.
    ByOrder,
}

/// Why a source speaks of a transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// To deliver it.
    Content,
    /// It is a vote, which is only counted unless history keeps votes.
    Vote,
    /// It is a vote that is only counted, and its bytes hold only its signature.
    OmittedVote,
    /// The filter leaves it out. It is only counted, and its bytes hold only its signature.
    Omitted,
}

/// The changes of a slot's state that matter to us.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notice {
    /// The validator began a bank.
    Created,
    /// The validator gave up on the slot, which can still return in another bank.
    Dead,
    /// A supermajority voted for it.
    Confirmed,
    /// It is permanent.
    Finalized,
}

impl Message {
    /// The slot that it is about.
    pub fn slot(&self) -> Option<Slot> {
        match self {
            Self::Connected(_) | Self::Wanted { .. } => None,
            Self::Transaction { slot, .. } | Self::Status { slot, .. } => Some(*slot),
            Self::BlockMeta { header, .. } => Some(header.slot),
            Self::Finalized(block) => Some(block.slot()),
        }
    }
}
