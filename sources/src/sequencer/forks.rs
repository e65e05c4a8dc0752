//! The exact view of the chain: one fork of whole blocks, confirmed and finalized from the bottom.
//!
//! Blocks are known by slot and hash. A confirmed or finalized block proves its ancestors through
//! parent links, so missing notices cost nothing, and a fork needs no notice to die. After each
//! change the best chain is worked out afresh: the proven blocks, and then the highest descendant
//! that contradicts no proof. Its difference from the applied chain is the events.
//!
//! A proven block whose parent is missing waits a little for it and is then applied anyway. The
//! slots that it leaves out are a gap, which a late block can still fill.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::RangeInclusive;
use std::sync::Arc;

use slotflow_chain::{Block, BlockHash, BlockHeader, ChainEvent, Extent, Heads, Slot, SourceId};

use super::{Assume, Ticks, fingerprint};
use crate::Notice;

/// How long a proven block waits for a missing ancestor.
pub(super) const PATIENCE: Ticks = 20;
/// How long what is known of a slot in a gap waits for the rest.
const GAP_LIFETIME: Ticks = 600;
/// With more unfinalized blocks than this, finality is not coming, and all are given up.
const MOST_BLOCKS: usize = 1024;
/// With more blocks than this waiting, nothing waits for a missing ancestor.
const MOST_WAITING: usize = 256;

/// How many finalized blocks are remembered, to tell whether a source is on their fork.
const MOST_ROOTS: usize = 64;

struct Known {
    header: Arc<BlockHeader>,
    /// Its contents, from each source that has delivered them. The first copy is the one in use.
    copies: Vec<(SourceId, Arc<Block>)>,
    /// When it stops waiting for its parent.
    deadline: Ticks,
}

impl Known {
    fn whole(&self) -> Option<&Arc<Block>> {
        self.copies.first().map(|(_, block)| block)
    }

    /// Adds a copy. One that agrees with the first shares it, so that falling back changes nothing.
    fn add(&mut self, source: SourceId, block: Arc<Block>) {
        let prints = |block: &Block| block.transactions.iter().map(fingerprint).collect::<Vec<_>>();
        let same = self.whole().filter(|first| prints(first) == prints(&block)).cloned();
        self.copies.push((source, same.unwrap_or(block)));
    }
}

pub(super) struct Forks {
    /// The slots that are finalized, as blocks or as proven skips.
    extent: Extent,
    /// The hash of the highest of them.
    root_hash: Option<BlockHash>,
    /// The latest blocks that were finalized in this run, lowest first.
    roots: VecDeque<Arc<BlockHeader>>,
    known: BTreeMap<Slot, Vec<Known>>,
    /// The blocks that are confirmed, and when that was learned.
    proven: BTreeMap<Slot, (BlockHash, Ticks)>,
    /// Proven blocks up to this slot are finalized.
    finalized_to: Option<Slot>,
    applied: Vec<Arc<Block>>,
    /// How many of the applied blocks have been announced as confirmed.
    confirmed: usize,
}

impl Forks {
    pub(super) fn new(extent: Extent, root_hash: Option<BlockHash>) -> Self {
        Self {
            finalized_to: extent.last(),
            extent,
            root_hash,
            roots: VecDeque::new(),
            known: BTreeMap::new(),
            proven: BTreeMap::new(),
            applied: Vec::new(),
            confirmed: 0,
        }
    }

    pub(super) fn covers(&self, slot: Slot) -> bool {
        self.extent.covered().contains(slot)
    }

    pub(super) fn heads(&self) -> Heads {
        Heads::new(&self.extent, self.confirmed, self.applied.iter().map(|block| block.slot()))
    }

    /// Whether the block claims to skip a slot that is finalized.
    pub(super) fn skips_history(&self, header: &BlockHeader) -> bool {
        self.extent.covered().overlaps(header.covers())
    }

    /// Whether the block is confirmed, or is among the latest finalized.
    pub(super) fn is_lasting(&self, header: &BlockHeader) -> bool {
        self.is_proven(header) || self.roots.iter().any(|root| root.hash == header.hash)
    }

    pub(super) fn want(&mut self, first: Slot, last: Option<Slot>) {
        self.extent.want(first, last);
    }

    pub(super) fn forget(&mut self, slots: RangeInclusive<Slot>) {
        self.extent.remove(slots);
    }

    /// The slots that the lowest proven block above the chain is waiting for.
    pub(super) fn hole(&self) -> Option<(Slot, Slot)> {
        let next = self.after_confirmed()?;
        let mut proven =
            self.proven.range(next..).filter_map(|(&slot, (hash, _))| self.find(slot, hash));
        let parent = proven.find(|known| known.whole().is_some())?.header.parent_slot;
        (next <= parent).then_some((next, parent))
    }

    /// Whether this block is known not to be on the lasting chain.
    pub(super) fn is_dead(&self, header: &BlockHeader) -> bool {
        let contradicts = |root: &Arc<BlockHeader>| {
            let overlaps =
                root.covers().start() <= &header.slot && header.covers().start() <= &root.slot;
            (overlaps && root.hash != header.hash)
                || (root.slot == header.parent_slot && root.hash != header.parent_hash)
        };
        self.is_disproven(header) || self.roots.iter().any(contradicts)
    }

    pub(super) fn resume_slot(&self) -> Option<Slot> {
        self.after_confirmed().or(self.known.keys().next().copied())
    }

    fn after_confirmed(&self) -> Option<Slot> {
        let confirmed = self.applied[..self.confirmed].last().map(|block| block.slot());
        confirmed.or(self.extent.last()).map(|slot| slot.saturating_add(1))
    }

    /// Takes what one bank knows of its block.
    pub(super) fn learn(
        &mut self,
        header: &Arc<BlockHeader>,
        whole: Option<(SourceId, Arc<Block>)>,
        notice: Option<Notice>,
        now: Ticks,
    ) {
        let known = self.entry(header, now + PATIENCE);
        whole.into_iter().for_each(|(source, block)| known.add(source, block));
        if notice.is_some() || self.is_proven(header) {
            self.prove(header, notice == Some(Notice::Finalized), now);
        }
    }

    /// Takes a block from a source that gives only finalized blocks, and so has no more to wait for.
    pub(super) fn finalized_block(&mut self, source: SourceId, block: Arc<Block>, now: Ticks) {
        let header = block.header.clone();
        let known = self.entry(&header, now);
        known.add(source, block);
        known.copies.rotate_right(1);
        known.deadline = now;
        self.prove(&header, true, now);
    }

    /// Forgets a source's copy of a block, which may hold transactions of another bank.
    pub(super) fn withdraw(&mut self, source: SourceId, header: &BlockHeader) {
        let rivals = self.known.get_mut(&header.slot).into_iter().flatten();
        for known in rivals.filter(|known| known.header.hash == header.hash) {
            known.copies.retain(|(owner, _)| *owner != source);
        }
    }

    /// Takes a notice that names no block. It can only mean the one that is confirmed there.
    pub(super) fn finalized_slot(&mut self, slot: Slot) {
        if self.proven.contains_key(&slot) {
            self.finalized_to = self.finalized_to.max(Some(slot));
        }
    }

    pub(super) fn stop_waiting(&mut self, now: Ticks) {
        self.known.values_mut().flatten().for_each(|known| known.deadline = now);
    }

    pub(super) fn assume_finalized(&mut self, which: Assume, now: Ticks) {
        self.stop_waiting(now);
        let Assume::Buried(depth) = which else {
            self.finalized_to = self.finalized_to.max(self.proven.keys().next_back().copied());
            return;
        };
        // From the top down, so that where forks disagree the highest block decides.
        let whole = self.known.values().rev().flatten().filter(|known| known.whole().is_some());
        let headers: Vec<_> = whole.map(|known| known.header.clone()).collect();
        let mut ancestor: Option<(Slot, &BlockHash)> = None;
        for (above, header) in headers.iter().enumerate() {
            if ancestor.is_none_or(|(slot, hash)| {
                header.slot < slot || (header.slot == slot && header.hash == *hash)
            }) {
                ancestor = Some((header.parent_slot, &header.parent_hash));
                if above >= depth {
                    self.prove(header, true, now);
                }
            }
        }
    }

    /// Appends the events that bring the applied chain up to date.
    pub(super) fn settle(&mut self, now: Ticks, events: &mut Vec<ChainEvent>) {
        if self.known.values().map(Vec::len).sum::<usize>() > MOST_BLOCKS {
            tracing::error!(
                blocks = MOST_BLOCKS,
                "nothing is being finalized: giving up the blocks held"
            );
            self.known.clear();
        }
        let best = self.best_chain(now);
        let shared = best.iter().zip(&self.applied).take_while(|(a, b)| Arc::ptr_eq(a, b)).count();
        events.extend(self.applied.drain(shared..).rev().map(ChainEvent::Undo));
        events.extend(best[shared..].iter().cloned().map(ChainEvent::Apply));
        (self.applied, self.confirmed) = (best, self.confirmed.min(shared));

        while let Some(block) =
            self.applied.get(self.confirmed).filter(|b| self.is_proven(&b.header))
        {
            events.push(ChainEvent::Confirm(block.clone()));
            self.confirmed += 1;
        }
        while self.confirmed > 0 && Some(self.applied[0].slot()) <= self.finalized_to {
            let block = self.applied.remove(0);
            self.confirmed -= 1;
            if self.roots.len() == MOST_ROOTS {
                self.roots.pop_front();
            }
            self.roots.push_back(block.header.clone());
            self.root_hash = Some(block.header.hash.clone());
            if let Some(first) = self
                .extent
                .last()
                .map(|last| last + 1)
                .filter(|&first| first <= block.header.parent_slot)
            {
                tracing::warn!(
                    first,
                    last = block.header.parent_slot,
                    "no source has delivered these slots, so they are a gap"
                );
            }
            self.extent.insert(block.header.covers());
            events.push(ChainEvent::Finalize(block));
        }
        self.backfill(events);
        self.prune(now);
    }

    fn entry(&mut self, header: &Arc<BlockHeader>, deadline: Ticks) -> &mut Known {
        let rivals = self.known.entry(header.slot).or_default();
        let position = rivals.iter().position(|known| known.header.hash == header.hash);
        let position = position.unwrap_or_else(|| {
            rivals.push(Known { header: header.clone(), copies: Vec::new(), deadline });
            rivals.len() - 1
        });
        &mut rivals[position]
    }

    fn find(&self, slot: Slot, hash: &BlockHash) -> Option<&Known> {
        self.known.get(&slot)?.iter().find(|known| known.header.hash == *hash)
    }

    fn is_proven(&self, header: &BlockHeader) -> bool {
        self.proven.get(&header.slot).is_some_and(|(hash, _)| *hash == header.hash)
    }

    /// Marks a block and its ancestors as confirmed, over any proof that disagrees.
    fn prove(&mut self, header: &Arc<BlockHeader>, finalized: bool, now: Ticks) {
        if finalized {
            self.finalized_to = self.finalized_to.max(Some(header.slot));
        }
        self.proven.insert(header.slot, (header.hash.clone(), now));
        let mut child = Some(header.clone());
        while let Some(header) = child.take().filter(|header| header.parent_slot < header.slot) {
            let (slot, hash) = (header.parent_slot, &header.parent_hash);
            self.proven.extract_if(slot + 1..header.slot, |_, _| true).for_each(drop);
            if !self.covers(slot)
                && self.proven.insert(slot, (hash.clone(), now)).is_none_or(|(old, _)| old != *hash)
            {
                child = self.find(slot, hash).map(|known| known.header.clone());
            }
        }
    }

    /// Whether a proof shows that this block is on a dead fork.
    fn is_disproven(&self, header: &BlockHeader) -> bool {
        let rival = self
            .proven
            .range(header.covers())
            .any(|(&slot, (hash, _))| slot != header.slot || *hash != header.hash);
        let next = self.proven.range((Excluded(header.slot), Unbounded)).next();
        let next = next.and_then(|(&slot, (hash, _))| self.find(slot, hash));
        rival || next.is_some_and(|next| next.header.parent_slot < header.slot)
    }

    fn best_chain(&self, now: Ticks) -> Vec<Arc<Block>> {
        let above = |tip: Option<Slot>| (tip.map_or(Unbounded, Excluded), Unbounded);
        let still_proven =
            self.applied[..self.confirmed].iter().rfind(|block| self.is_proven(&block.header));
        let passed = still_proven.map(|block| block.slot());
        let (mut chain, mut tip) = (Vec::new(), self.extent.last());
        for (&slot, (hash, _)) in self.proven.range(above(tip)) {
            let Some(known) = self.find(slot, hash) else { continue };
            let (Some(block), deadline) = (known.whole(), &known.deadline) else { continue };
            // One that comes after the chain has gone on without it waits to be backfilled.
            if Some(slot) < passed
                && self.applied.binary_search_by_key(&slot, |applied| applied.slot()).is_err()
            {
                continue;
            }
            let parent = block.header.parent_slot;
            if tip.is_some_and(|tip| parent > tip)
                && now < *deadline
                && self.known.len() <= MOST_WAITING
            {
                break;
            }
            if tip.is_none_or(|tip| parent >= tip) {
                chain.push(block.clone());
                tip = Some(slot);
            }
        }

        // Each block that descends from the tip, with the position of its parent in this list.
        let tip_hash = chain.last().map(|block| &block.header.hash).or(self.root_hash.as_ref());
        let mut descendants: Vec<(&Arc<Block>, Option<usize>)> = Vec::new();
        // Rivals go in reverse, so that of the highest the first to arrive ends up last.
        let rivals = self.known.range(above(tip)).flat_map(|(_, rivals)| rivals.iter().rev());
        for block in rivals.filter_map(|known| known.whole()) {
            let BlockHeader { parent_slot, parent_hash, .. } = &*block.header;
            let is_parent = |(other, _): &(&Arc<Block>, _)| {
                other.slot() == *parent_slot && other.header.hash == *parent_hash
            };
            let parent = descendants.iter().rposition(is_parent);
            let is_first = match tip {
                Some(tip) => *parent_slot == tip && tip_hash.is_none_or(|hash| hash == parent_hash),
                None => descendants.first().is_none_or(|(lowest, _)| *parent_slot < lowest.slot()),
            };
            if (parent.is_some() || is_first) && !self.is_disproven(&block.header) {
                descendants.push((block, parent));
            }
        }
        let lineage =
            std::iter::successors(descendants.last(), |(_, parent)| descendants.get((*parent)?));
        let proven = chain.len();
        chain.extend(lineage.map(|&(block, _)| block.clone()));
        chain[proven..].reverse();
        chain
    }

    fn backfill(&mut self, events: &mut Vec<ChainEvent>) {
        let Some(root) = self.extent.last() else { return };
        for (&slot, (hash, _)) in self.proven.range(..=root) {
            if let Some(block) = self.find(slot, hash).and_then(|known| known.whole().cloned())
                && !self.extent.covered().overlaps(block.header.covers())
            {
                self.extent.insert(block.header.covers());
                events.push(ChainEvent::Backfill(block));
            }
        }
    }

    fn prune(&mut self, now: Ticks) {
        let root = self.extent.last();
        let is_wanted = |slot: Slot, since: Ticks| {
            Some(slot) > root
                || (!self.extent.covered().contains(slot) && now < since + GAP_LIFETIME)
        };
        self.known
            .retain(|&slot, rivals| rivals.iter().any(|known| is_wanted(slot, known.deadline)));
        self.proven.retain(|&slot, (_, since)| is_wanted(slot, *since));
        while self.proven.len() > 2 * MOST_BLOCKS {
            self.proven.pop_first();
        }
    }
}
