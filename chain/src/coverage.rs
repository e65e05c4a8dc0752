//! What history accounts for, and what is therefore missing.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{BlockHash, BlockHeader, Filter, Slot, SlotSet};

/// The slots that were taken in under one filter.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    filter: Arc<Filter>,
    slots: SlotSet,
}

/// The slots that history accounts for, as blocks or as proven skips, each with the filter that it
/// was taken in under. A slot that was topped up under a wider filter is listed under both.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    parts: Vec<Part>,
    /// The hashes of the blocks on either side of each gap, and at the two ends.
    edges: BTreeMap<Slot, BlockHash>,
}

impl Coverage {
    /// Adds a block that was taken in under `filter`.
    pub fn add(&mut self, filter: &Arc<Filter>, header: &BlockHeader) {
        self.insert(filter, header.covers());
        self.note_edges([
            (header.parent_slot, header.parent_hash.clone()),
            (header.slot, header.hash.clone()),
        ]);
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
    }

    /// The filters that `slot` was taken in under.
    pub fn filters_at(&self, slot: Slot) -> impl Iterator<Item = &Filter> {
        self.parts.iter().filter(move |part| part.slots.contains(slot)).map(|part| &*part.filter)
    }

    /// Whether it has all that `filter` takes of `slot`.
    pub fn holds(&self, filter: &Filter, slot: Slot) -> bool {
        self.filters_at(slot).any(|held| held.includes(filter))
    }

    /// Whether it has all that `other` has.
    pub fn includes(&self, other: &Self) -> bool {
        other.parts.iter().all(|Part { filter, slots }| {
            let held = self.extent(filter).covered;
            slots.intervals().all(|(first, last)| held.missing(first..=last).is_empty())
        })
    }

    /// The slots under each filter.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// The hash of the block in the highest slot.
    pub fn head_hash(&self) -> Option<&BlockHash> {
        self.edges.get(&self.last()?)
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
        let first = self.parts.iter().filter_map(|part| part.slots.first()).min();
        Extent { covered, first, last: self.last(), wanted_to: None }
    }
}

/// The range of slots that history should account for, and those in it that it does.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Extent {
    covered: SlotSet,
    first: Option<Slot>,
    last: Option<Slot>,
    wanted_to: Option<Slot>,
}

impl Extent {
    /// Adds slots that are accounted for.
    pub fn insert(&mut self, slots: RangeInclusive<Slot>) {
        self.want(*slots.start(), None);
        self.last = self.last.max(Some(*slots.end()));
        self.covered.insert(slots);
    }

    /// Makes history responsible for the slots from `first` on, at least up to `last`.
    pub fn want(&mut self, first: Slot, last: Option<Slot>) {
        self.wanted_to = self.wanted_to.max(last);
        self.first = Some(self.first.map_or(first, |known| known.min(first)));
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

    /// The first and last slot of each run of slots in its range that is not accounted for.
    pub fn gaps(&self) -> Vec<(Slot, Slot)> {
        let range = self.first.zip(self.last.max(self.wanted_to));
        range.map_or_else(Vec::new, |(first, last)| self.covered.missing(first..=last))
    }
}
