//! `.geyser` captures: `SubscribeUpdate` messages, each after its length as a varint.
//!
//! A capture is played through a sequencer of its own, so its dead forks stay out. Nothing follows
//! its end, so there its confirmed blocks count as finalized. If it has no notices at all, so does
//! its best chain.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use bytes::Bytes;
use slotflow_chain::{Block, ChainEvent};

use crate::geyser::{Update, UpdateError};
use crate::sequencer::{Assume, Sequencer};
use crate::{Message, Notice};

/// In a capture without notices, a block with this many above it is taken as finalized.
const DEPTH_OF_FINALITY: usize = 64;

#[derive(Debug, thiserror::Error)]
pub(super) enum CaptureError {
    #[error("message {number} is cut short or unreadable")]
    Io { number: usize, source: io::Error },
    #[error("message {number}")]
    Update { number: usize, source: UpdateError },
    #[error("it holds no whole block")]
    NoBlocks,
}

/// The messages of a capture.
pub fn updates(mut reader: impl BufRead) -> impl Iterator<Item = io::Result<Bytes>> {
    let mut next = move || {
        if reader.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut prefix = Vec::new();
        while prefix.last().is_none_or(|byte| byte & 0x80 != 0) && prefix.len() < 4 {
            reader.read_exact(std::slice::from_mut(prefix.push_mut(0)))?;
        }
        let len = prost::decode_length_delimiter(&prefix[..]).map_err(io::Error::other)?;
        let mut message = Vec::with_capacity(len.min(1 << 16));
        if reader.by_ref().take(len as u64).read_to_end(&mut message)? < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Some(message.into()))
    };
    std::iter::from_fn(move || next().transpose())
}

pub(super) fn read(
    reader: impl BufRead,
    take: &mut impl FnMut(Block) -> bool,
) -> Result<(), CaptureError> {
    let (mut sequencer, mut events) = (Sequencer::for_recording(), Vec::new());
    let (mut has_notices, mut has_blocks, mut fault) = (false, false, None);
    let mut pass_on = |events: &mut Vec<ChainEvent>| {
        events.drain(..).all(|event| match event {
            ChainEvent::Finalize(block) | ChainEvent::Backfill(block) => {
                has_blocks = true;
                take(Arc::unwrap_or_clone(block))
            }
            _ => true,
        })
    };
    for (update, number) in updates(reader).zip(1..) {
        match update.map(|update| Update::decode(&update)) {
            Ok(Ok(Update::Message(message))) => {
                has_notices |= matches!(message, Message::Status { notice, .. } if notice >= Notice::Confirmed);
                let ends_block = matches!(message, Message::BlockMeta { .. });
                sequencer.push(0, message, &mut events);
                if ends_block && !has_notices {
                    sequencer.assume_finalized(Assume::Buried(DEPTH_OF_FINALITY), &mut events);
                }
            }
            Ok(Ok(Update::Ping | Update::Other)) => {}
            Ok(Err(source)) => _ = fault.get_or_insert(CaptureError::Update { number, source }),
            Err(source) => {
                fault.get_or_insert(CaptureError::Io { number, source });
                break;
            }
        }
        if !pass_on(&mut events) {
            return Ok(());
        }
    }
    let assume = if has_notices { Assume::Confirmed } else { Assume::Buried(0) };
    sequencer.assume_finalized(assume, &mut events);
    pass_on(&mut events);
    fault.or((!has_blocks).then_some(CaptureError::NoBlocks)).map_or(Ok(()), Err)
}
