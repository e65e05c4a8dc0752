//! One stream that is behind the live feed, fed with blocks from history and then from the tip.
//!
//! It uses the live feed's matcher and renderer. Until the last block that the subscriber holds is
//! known to be finalized, each round begins at that block, to see that it is still on the chain. A
//! cursor is just such a block, from another connection.

use std::sync::Arc;

use slotflow_chain::{Block, BlockHeader, Commitment, Slot};

use super::cursor::{Cursor, Position, Progress, Stamp};
use super::query::Query;
use super::router::{Payload, Router};
use super::stream::send_block;
use super::watchlists::Watchlists;
use crate::decode::Decoders;

/// The part of the chain that a stream is of.
#[derive(Debug, Clone, Default)]
pub struct Span {
    /// Nothing below this slot is sent.
    pub from_slot: Slot,
    /// Nor anything before the first block that is not older than this, in Unix seconds.
    pub from_time: Option<i64>,
    /// Nor what an earlier stream delivered.
    pub after: Option<Cursor>,
    /// It ends with this slot.
    pub to_slot: Option<Slot>,
}

/// A cursor names a confirmed block that this chain does not have.
#[derive(Debug, thiserror::Error)]
#[error("the cursor is not on this chain: subscribe with `fromSlot`")]
pub struct OffChain;

/// The place at which a replay can be handed to the live feed.
#[derive(Debug, Clone)]
pub struct Joint {
    pub(super) head: Position,
    pub(super) finalized: Option<Slot>,
}

/// The last block that the subscriber holds any of.
struct Held {
    position: Position,
    /// The last of its transactions that the subscriber has, unless it has all.
    through: Option<u32>,
}

/// See the module's documentation.
pub struct Replay {
    router: Router<()>,
    messages: Vec<(Payload, u64)>,
    /// The first slot that the subscriber has been told nothing of.
    next: Slot,
    from_slot: Slot,
    not_before: Option<i64>,
    to_slot: Option<Slot>,
    held: Option<Held>,
    /// All that the subscriber holds up to this slot is finalized.
    base: Option<Slot>,
    /// The blocks that it holds above that are only processed.
    is_doubtful: bool,
    is_processed: bool,
    is_over: bool,
}

impl Replay {
    /// A stream of `query`. It is partial if history has less than the live feed.
    pub fn new(
        query: Arc<Query>,
        commitment: Commitment,
        span: Span,
        is_partial: bool,
        decoders: Decoders,
        watchlists: Watchlists,
    ) -> Self {
        let Span { from_slot, from_time, after, to_slot } = span;
        let mut replay = Self {
            router: Router::new(decoders, watchlists),
            messages: Vec::new(),
            next: 0,
            from_slot,
            not_before: from_time,
            to_slot,
            held: None,
            base: None,
            is_doubtful: false,
            is_processed: commitment == Commitment::Processed,
            is_over: false,
        };
        replay.router.subscribe((), query);
        replay.begin_at(from_slot);
        let mut unfinished = None;
        if let Some(Cursor { position, progress, base }) = after {
            let through = if let Progress::Through(index) = progress { Some(index) } else { None };
            unfinished = matches!(progress, Progress::Open).then_some(position.slot);
            if position.slot >= from_slot {
                (replay.next, replay.base) = (position.slot.saturating_add(1), base);
                (replay.is_doubtful, replay.held) =
                    (base.is_some(), Some(Held { position, through }));
            }
        }
        if is_partial {
            let progress = unfinished.map_or(replay.progress(), |_| Progress::Open);
            replay.announce_at("partial", &[], progress);
        }
        unfinished.inspect(|&slot| replay.announce("rollback", &[("slot", slot)]));
        replay
    }

    fn begin_at(&mut self, slot: Slot) {
        let slot = slot.max(self.from_slot);
        (self.next, self.base, self.held) = (slot, Some(slot.saturating_sub(1)), None);
    }

    /// The slot from which it wants blocks next.
    pub fn wants(&self) -> Slot {
        self.unproven().map_or(self.next, |held| held.position.slot)
    }

    fn unproven(&self) -> Option<&Held> {
        self.held
            .as_ref()
            .filter(|held| self.base < Some(held.position.slot) || held.through.is_some())
    }

    /// Takes the chain's next blocks from [`Replay::wants`] on. Those up to `finalized` are that.
    /// Returns whether they were all taken, which they are not after a rollback or past the end.
    pub fn take(
        &mut self,
        blocks: &[Arc<Block>],
        finalized: Option<Slot>,
    ) -> Result<bool, OffChain> {
        if self.unproven().is_some()
            && !blocks.first().map_or(Ok(false), |first| self.verify(first))?
        {
            return Ok(false);
        }
        self.finalize(finalized);
        let to_slot = self.to_slot.unwrap_or(Slot::MAX);
        for block in blocks {
            let header = &block.header;
            if header.slot < self.next || self.is_over {
                continue;
            }
            if self.not_before.zip(header.time).is_some_and(|(start, time)| time < start)
                && header.slot <= to_slot
            {
                self.begin_at(header.slot + 1);
                continue;
            }
            // Until this block is finalized, another fork could still have one within the range.
            if header.slot > to_slot && Some(header.slot) > finalized {
                return Ok(false);
            }
            self.not_before = None;
            let last_missing = header.parent_slot.min(to_slot);
            if self.next <= last_missing && header.parent_slot < header.slot {
                let before = Position::before(header);
                let position = if before.slot == last_missing {
                    before
                } else {
                    Position::unknown(last_missing)
                };
                self.held = Some(Held { position, through: None });
                self.announce("gap", &[("first", self.next), ("last", last_missing)]);
            }
            if header.slot > to_slot {
                self.end();
                break;
            }
            self.is_doubtful = self.is_processed;
            self.send(block, None, finalized);
            self.finalize(finalized);
        }
        if self.next > to_slot && self.unproven().is_none() {
            self.end();
        }
        Ok(!self.is_over)
    }

    /// Takes the news that history has no block from [`Replay::wants`] up to `last`, nor any above.
    pub fn take_gap(&mut self, last: Slot) {
        if let Some(Held { position, through }) = self.unproven() {
            let below = position.slot.saturating_sub(1);
            match self.base.filter(|_| self.is_doubtful).or(through.map(|_| below)) {
                _ if position.slot > last => return,
                Some(slot) => self.roll_back(slot.min(below)),
                None => {}
            }
        }
        let last = last.min(self.to_slot.unwrap_or(Slot::MAX));
        if self.next <= last {
            let first = self.next;
            self.begin_at(last.saturating_add(1));
            self.announce("gap", &[("first", first), ("last", last)]);
        }
        if self.to_slot == Some(last) {
            self.end();
        }
    }

    /// Compares the last block held with the chain's first at or after it. Returns false if that
    /// took the subscriber back, so that it wants other blocks.
    fn verify(&mut self, block: &Block) -> Result<bool, OffChain> {
        let Some(Held { position, through }) = &self.held else { return Ok(true) };
        let (slot, through, header): (_, _, &BlockHeader) =
            (position.slot, *through, &block.header);
        let is_held = |other: Position| other.slot == slot && position.has_hash(&other.hash);
        let is_same = is_held(Position::of(header));
        let is_in_gap = header.slot > slot && header.parent_slot > slot;
        // A position without a hash only says how far the subscriber has got.
        let is_on_chain = is_same || is_held(Position::before(header)) || position.hash.is_empty();
        if !is_on_chain && (self.is_doubtful || !is_in_gap) {
            self.roll_back(self.base.ok_or(OffChain)?.min(slot.saturating_sub(1)));
            return Ok(false);
        }
        match through {
            Some(index) if is_same => self.send(block, Some(index), None),
            // The rest of the block cannot be had, and the gap that follows includes it.
            Some(_) => self.roll_back(slot.saturating_sub(1)),
            None => {}
        }
        Ok(true)
    }

    fn roll_back(&mut self, slot: Slot) {
        self.begin_at(slot + 1);
        self.announce("rollback", &[("slot", slot)]);
    }

    fn send(&mut self, block: &Block, after: Option<u32>, finalized: Option<Slot>) {
        let Self { router, messages, .. } = self;
        router.base = self.base.filter(|_| self.is_doubtful && Some(block.slot()) > finalized);
        let has = |index: u32| Some(index) <= after;
        let rest = Block {
            transactions: block.transactions.iter().filter(|t| !has(t.index)).cloned().collect(),
            header: block.header.clone(),
            omitted: Default::default(),
        };
        send_block(router, &rest, None, &mut |(), payload, cause| {
            messages.push((payload.clone(), cause))
        });
        self.next = block.slot().saturating_add(1);
        self.held = Some(Held { position: Position::of(&block.header), through: None });
    }

    /// Says how much of what the subscriber holds is finalized, if that has grown.
    fn finalize(&mut self, finalized: Option<Slot>) {
        let held = self.held.as_ref().map(|held| held.position.slot);
        if let Some(slot) = finalized.min(held).filter(|&slot| Some(slot) > self.base) {
            self.base = Some(slot);
            self.announce("finalized", &[("slot", slot)]);
        }
    }

    fn end(&mut self) {
        if let Some(slot) = self.to_slot.filter(|_| !std::mem::replace(&mut self.is_over, true)) {
            self.announce("end", &[("slot", slot)]);
        }
    }

    fn progress(&self) -> Progress {
        self.held.as_ref().and_then(|held| held.through).map_or(Progress::Whole, Progress::Through)
    }

    fn announce(&mut self, kind: &str, slots: &[(&str, Slot)]) {
        self.announce_at(kind, slots, self.progress());
    }

    fn announce_at(&mut self, kind: &str, slots: &[(&str, Slot)], progress: Progress) {
        let Self { router, messages, held, .. } = self;
        let before = Position::unknown(self.next.saturating_sub(1));
        let position = held.as_ref().map_or(&before, |held| &held.position);
        router.base = self.base.filter(|_| self.is_doubtful);
        let mut post = |(), payload: &Payload, cause| messages.push((payload.clone(), cause));
        router.announce(kind, slots, Stamp::at(position, progress), &mut post);
    }

    /// Takes out the messages so far, each with the number of what gave rise to it.
    pub fn messages(&mut self) -> Vec<(Payload, u64)> {
        // It may now wait for long, and there may be thousands like it.
        self.router.free_caches();
        std::mem::take(&mut self.messages)
    }

    /// Whether it has sent all up to its last slot.
    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Where it can join the live feed, having taken all of a tip whose last finalized slot is this.
    pub fn joint(&self, finalized: Option<Slot>) -> Option<Joint> {
        let held =
            self.held.as_ref().filter(|held| held.through.is_none() && self.to_slot.is_none())?;
        Some(Joint { head: held.position.clone(), finalized })
    }
}
