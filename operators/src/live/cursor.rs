//! A stream's place on the chain, which every one of its messages carries.
//!
//! | Cursor | The subscriber has |
//! |---|---|
//! | `SLOT.HASH` | all up to and including this block |
//! | `SLOT.HASH.INDEX` | this block up to and including this transaction |
//! | `SLOT.HASH.open` | all up to this block, and some transactions that are not yet in a block |
//!
//! The hash is empty where it is not known, as before the first block.

use slotflow_chain::{BlockHash, BlockHeader, Slot};

use super::json::{Json, key};

/// The end of a block.
#[derive(Debug, Clone)]
pub(super) struct Position {
    pub(super) slot: Slot,
    pub(super) hash: BlockHash,
}

impl Position {
    pub(super) fn of(header: &BlockHeader) -> Self {
        Self { slot: header.slot, hash: header.hash.clone() }
    }

    pub(super) fn before(header: &BlockHeader) -> Self {
        Self { slot: header.parent_slot, hash: header.parent_hash.clone() }
    }
}

/// What a stream adds to a payload.
#[derive(Clone, Copy)]
pub(super) struct Stamp<'a> {
    pub(super) position: &'a Position,
    pub(super) progress: Progress,
    /// The block, if the data is sealed.
    pub(super) sealed: Option<&'a BlockHeader>,
}

#[derive(Clone, Copy)]
pub(super) enum Progress {
    Whole,
    Through(u32),
    Open,
}

impl<'a> Stamp<'a> {
    pub(super) fn at(position: &'a Position, progress: Progress) -> Self {
        Self { position, progress, sealed: None }
    }

    pub(super) fn write(&self, json: &mut Json) {
        if let Some(header) = self.sealed {
            key!(json, "blockTime").or_null(header.time, Json::int);
        }
        key!(json, "cursor").raw("\"").int(self.position.slot);
        json.raw(".").0.extend(self.position.hash.bytes().filter(u8::is_ascii_alphanumeric));
        match self.progress {
            Progress::Whole => {}
            Progress::Through(index) => json.raw(".").int(index),
            Progress::Open => _ = json.raw(".open"),
        }
        json.raw("\"");
    }
}
