//! What a source tells the sequencer.

use std::sync::Arc;

use slotflow_chain::{Block, BlockHeader, RawTransaction, Slot};

/// One fact from a source. Bank ids mean something only within one connection, and are 0 from
/// servers that predate them.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Message {
    /// A new connection begins.
    Connected,
    /// A bank executed a transaction.
    Transaction { slot: Slot, bank: u64, transaction: RawTransaction, is_vote: bool },
    /// A bank is complete, though its transactions may still be on their way.
    BlockMeta { bank: u64, header: Arc<BlockHeader> },
    /// A slot changed state.
    Status { slot: Slot, bank: Option<u64>, notice: Notice },
    /// A whole block that the source knows to be finalized.
    Finalized(Arc<Block>),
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
            Self::Connected => None,
            Self::Transaction { slot, .. } | Self::Status { slot, .. } => Some(*slot),
            Self::BlockMeta { header, .. } => Some(header.slot),
            Self::Finalized(block) => Some(block.slot()),
        }
    }
}
