//! A stream's place on the chain, which every one of its messages carries.
//!
//! | Cursor | The subscriber has |
//! |---|---|
//! | `SLOT.HASH` | all up to and including this block |
//! | `SLOT.HASH.INDEX` | this block up to and including this transaction |
//! | `SLOT.HASH.open` | all up to this block, and some transactions that are not yet in a block |
//!
//! The hash is empty where it is not known, as before the first block. At `processed` a cursor ends
//! in `~N`: all up to N slots below it is finalized. If its block turns out to be on a dead fork,
//! which a server need never have seen, that is how far to roll back.

use std::str::FromStr;

use slotflow_chain::{BlockHash, BlockHeader, Slot};

use crate::json::{Json, key};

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

    pub(super) fn unknown(slot: Slot) -> Self {
        Self { slot, hash: "".into() }
    }

    /// Whether a cursor would show its hash and `other` alike.
    pub(super) fn has_hash(&self, other: &str) -> bool {
        shown(&self.hash).eq(shown(other))
    }
}

fn shown(hash: &str) -> impl Iterator<Item = u8> {
    hash.bytes().filter(u8::is_ascii_alphanumeric)
}

/// A cursor that a client has sent back.
#[derive(Debug, Clone)]
pub struct Cursor {
    pub(super) position: Position,
    pub(super) progress: Progress,
    pub(super) base: Option<Slot>,
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (place, depth) = text.split_once('~').map_or((text, None), |(a, b)| (a, Some(b)));
            let mut parts = place.splitn(3, '.');
            let (slot, hash): (Slot, &str) = (parts.next()?.parse().ok()?, parts.next()?);
            let progress = match parts.next() {
                None => Progress::Whole,
                Some("open") => Progress::Open,
                Some(index) => Progress::Through(index.parse().ok()?),
            };
            let base = depth
                .map_or(Some(None), |depth| slot.checked_sub(depth.parse().ok()?).map(Some))?;
            let position = Position { slot, hash: hash.into() };
            (shown(hash).count() == hash.len()).then_some(Self { position, progress, base })
        };
        parse().ok_or("it is not the `cursor` of a message")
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

#[derive(Debug, Clone, Copy)]
pub(super) enum Progress {
    Whole,
    Through(u32),
    Open,
}

impl<'a> Stamp<'a> {
    pub(super) fn at(position: &'a Position, progress: Progress) -> Self {
        Self { position, progress, sealed: None }
    }

    pub(super) fn write(&self, base: Option<Slot>, json: &mut Json) {
        if let Some(header) = self.sealed {
            key!(json, "blockTime").or_null(header.time, Json::int);
        }
        key!(json, "cursor").raw("\"").int(self.position.slot);
        json.raw(".").0.extend(shown(&self.position.hash));
        match self.progress {
            Progress::Whole => {}
            Progress::Through(index) => json.raw(".").int(index),
            Progress::Open => _ = json.raw(".open"),
        }
        if let Some(base) = base.filter(|&base| base < self.position.slot) {
            json.raw("~").int(self.position.slot - base);
        }
        json.raw("\"");
    }
}
