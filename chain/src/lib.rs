//! Solana's types, the events that describe a chain, and the tables' schemas.
//!
//! This crate does no I/O and never knows where data came from or where it goes.

pub mod addresses;
pub mod base58;
mod block;
mod coverage;
mod event;
mod filter;
mod keep;
pub mod mentions;
pub mod protobuf;
pub mod receivers;
pub mod rows;
mod slots;
pub mod tables;
pub mod transaction;

pub use block::{Block, BlockHash, BlockHeader, Omitted, Reward, RewardKind};
pub use coverage::{Coverage, Extent};
pub use event::{ChainEvent, Commitment, Heads, SourceId};
pub use filter::Filter;
pub use keep::Keep;
pub use slots::SlotSet;
pub use transaction::{RawTransaction, Transaction};

/// A position in the chain's schedule. Not every slot has a block.
pub type Slot = u64;

/// An account's public key.
pub type Address = [u8; 32];

/// An error and its causes, on one line.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()) {
        let cause = cause.to_string();
        // Some libraries repeat their cause in their own message.
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}
