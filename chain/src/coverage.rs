//! What history accounts for, and what is therefore missing.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{BlockHash, BlockHeader, Filter, Slot, SlotSet};

/// The slots that were taken in under one filter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Part {
    pub filter: Arc<Filter>,
    pub slots: SlotSet,
}

/// The slots that history accounts for, as blocks or as proven skips, each with the filter that it
/// was taken in under. A slot that was topped up under a wider filter is listed under both.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    parts: Vec<Part>,
    /// The hashes of the blocks on either side of each gap, and at the two ends.
    edges: BTreeMap<Slot, BlockHash>,
    /// Retention has deleted all below this slot, and none of it is wanted again.
    kept_from: Slot,
    /// The slot and time of the lowest block that has a time.
    earliest: Option<(Slot, i64)>,
    /// What repairs have taken out. Until it is back it is a gap, also at either end.
    discarded: Option<(Slot, Slot)>,
}

impl Coverage {
    /// Adds a block that was taken in under `filter`.
    pub fn add(&mut self, filter: &Arc<Filter>, header: &BlockHeader) {
        self.insert(filter, header.covers());
        self.note_time(header.time.map(|time| (header.slot, time)));
        self.note_edges([
            (header.parent_slot, header.parent_hash.clone()),
            (header.slot, header.hash.clone()),
        ]);
    }

    /// Takes the slot and time of one of its blocks.
    pub fn note_time(&mut self, block: Option<(Slot, i64)>) {
        let known = self.earliest.into_iter().chain(block);
        self.earliest = known.filter(|&(slot, _)| slot >= self.kept_from).min();
    }

    /// When it begins, in Unix seconds.
    pub fn first_time(&self) -> Option<i64> {
        self.earliest.map(|(_, time)| time)
    }

    fn note_edges(&mut self, hashes: impl IntoIterator<Item = (Slot, BlockHash)>) {
        let is_inside = |slot: Slot| {
            self.parts.iter().any(|part| {
                part.slots.contains(slot) && part.slots.contains(slot.saturating_add(1))
            })
        };
        for (slot, hash) in hashes {
            if is_inside(slot) {
                self.edges.remove(&slot)
            } else {
                self.edges.insert(slot, hash)
            };
        }
    }

    /// Whether a block that borders on it cannot be on the same chain.
    pub fn contradicts(&self, header: &BlockHeader) -> bool {
        self.edges.range(header.parent_slot.min(header.slot)..=header.slot).any(|(&slot, hash)| {
            (slot, hash) != (header.slot, &header.hash)
                && (slot, hash) != (header.parent_slot, &header.parent_hash)
        })
    }

    fn insert(&mut self, filter: &Arc<Filter>, slots: RangeInclusive<Slot>) {
        let position =
            self.parts.iter().position(|part| part.filter == *filter).unwrap_or_else(|| {
                self.parts.push(Part { filter: filter.clone(), slots: SlotSet::default() });
                self.parts.len() - 1
            });
        self.parts[position].slots.insert(slots);
    }

    /// Adds all of `other`.
    pub fn merge(&mut self, other: &Self) {
        for Part { filter, slots } in &other.parts {
            slots.intervals().for_each(|(first, last)| self.insert(filter, first..=last));
        }
        self.note_edges(other.edges.clone());
        self.expire_below(other.kept_from);
        self.note_time(other.earliest);
        other.discarded.into_iter().for_each(|ends| self.note_discarded(ends));
    }

    fn note_discarded(&mut self, (first, last): (Slot, Slot)) {
        let (low, high) = self.discarded.unwrap_or((first, last));
        self.discarded = Some((low.min(first), high.max(last)));
    }

    /// Takes out slots that are damaged.
    pub fn discard(&mut self, slots: RangeInclusive<Slot>) {
        let first = self.first().unwrap_or(Slot::MAX).max(*slots.start());
        let last = self.last().unwrap_or(0).min(*slots.end());
        if first <= last {
            self.note_discarded((first, last));
        }
        self.remove(None, slots);
    }

    /// Takes out slots that were taken in under `filter`, or with `None` under any.
    pub fn remove(&mut self, filter: Option<&Filter>, slots: RangeInclusive<Slot>) {
        let is_meant = |part: &&mut Part| filter.is_none_or(|filter| *filter == *part.filter);
        self.parts.iter_mut().filter(is_meant).for_each(|part| part.slots.remove(slots.clone()));
        self.parts.retain(|part| part.slots.first().is_some());
    }

    /// Gives up all below `slot`, for good.
    pub fn expire_below(&mut self, slot: Slot) {
        self.kept_from = self.kept_from.max(slot);
        if let Some(last) = self.kept_from.checked_sub(1) {
            self.remove(None, 0..=last);
            self.edges = self.edges.split_off(&last);
            self.note_time(None);
        }
    }

    /// The slot below which retention has deleted everything.
    pub fn kept_from(&self) -> Slot {
        self.kept_from
    }

    /// The filters that `slot` was taken in under.
    pub fn filters_at(&self, slot: Slot) -> impl Iterator<Item = &Arc<Filter>> {
        self.parts.iter().filter(move |part| part.slots.contains(slot)).map(|part| &part.filter)
    }

    /// Whether it needs nothing more of what `filter` takes of `slot`.
    pub fn holds(&self, filter: &Filter, slot: Slot) -> bool {
        slot < self.kept_from || self.filters_at(slot).any(|held| held.includes(filter))
    }

    /// Whether it has all that `other` has.
    pub fn includes(&self, other: &Self) -> bool {
        other.parts.iter().all(|Part { filter, slots }| {
            let held = self.extent(filter).covered;
            slots.intervals().all(|(first, last)| held.missing(first..=last).is_empty())
        })
    }

    /// Every filter that any slot was taken in under.
    pub fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.parts.iter().map(|part| &*part.filter)
    }

    /// The slots under each filter.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The hash of the block in the highest slot.
    pub fn head_hash(&self) -> Option<&BlockHash> {
        self.edges.get(&self.last()?)
    }

    /// A hash from its lower end, which tells its chain from others.
    pub fn first_hash(&self) -> Option<&BlockHash> {
        self.edges.values().next()
    }

    /// The lowest slot.
    pub fn first(&self) -> Option<Slot> {
        self.parts.iter().filter_map(|part| part.slots.first()).min()
    }

    /// Every slot, whatever its filter.
    pub fn slots(&self) -> SlotSet {
        self.parts.iter().flat_map(|part| part.slots.intervals()).collect::<Vec<_>>().into()
    }

    /// The highest slot.
    pub fn last(&self) -> Option<Slot> {
        self.parts.iter().filter_map(|part| part.slots.last()).max()
    }

    /// How it looks to someone who wants all that `filter` takes.
    pub fn extent(&self, filter: &Filter) -> Extent {
        let mut covered = SlotSet::default();
        for part in self.parts.iter().filter(|part| part.filter.includes(filter)) {
            covered.extend(part.slots.intervals());
        }
        let first = self.first().filter(|_| self.kept_from == 0);
        let mut extent = Extent { covered, first, last: self.last(), ..Extent::default() };
        extent.expire_below(self.kept_from);
        self.discarded.into_iter().for_each(|(first, last)| extent.want(first, Some(last)));
        extent
    }
}

/// The range of slots that history should account for, and those in it that it does.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Extent {
    covered: SlotSet,
    first: Option<Slot>,
    last: Option<Slot>,
    wanted_to: Option<Slot>,
    kept_from: Slot,
}

impl Extent {
    /// Adds slots that are accounted for.
    pub fn insert(&mut self, slots: RangeInclusive<Slot>) {
        self.want(*slots.start(), None);
        self.last = self.last.max(Some(*slots.end()));
        self.covered.insert(slots);
    }

    /// Makes a gap of slots that were accounted for.
    pub fn remove(&mut self, slots: RangeInclusive<Slot>) {
        self.covered.remove(self.kept_from.max(*slots.start())..=*slots.end());
    }

    /// Ends history's responsibility for all below `slot`, which then counts as accounted for.
    pub fn expire_below(&mut self, slot: Slot) {
        if slot > self.kept_from {
            (self.kept_from, self.first) = (slot, self.first.max(Some(slot)));
            self.covered.insert(0..=slot - 1);
        }
    }

    /// Makes history responsible for the slots from `first` on, at least up to `last`.
    pub fn want(&mut self, first: Slot, last: Option<Slot>) {
        self.wanted_to = self.wanted_to.max(last);
        self.first = Some(self.first.map_or(first, |known| known.min(first)).max(self.kept_from));
    }

    /// The slots that are accounted for.
    pub fn covered(&self) -> &SlotSet {
        &self.covered
    }

    /// The lowest slot that is held or asked for.
    pub fn first(&self) -> Option<Slot> {
        self.first
    }

    /// The highest slot that is held.
    pub fn last(&self) -> Option<Slot> {
        self.last
    }

    /// The highest slot that is held or known to be missing.
    pub fn reach(&self) -> Option<Slot> {
        self.last.max(self.wanted_to)
    }

    /// The first and last slot of each run of slots in its range that is not accounted for.
    pub fn gaps(&self) -> Vec<(Slot, Slot)> {
        let range = self.first.zip(self.reach());
        range.map_or_else(Vec::new, |(first, last)| self.covered.missing(first..=last))
    }
}
