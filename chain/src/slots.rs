//! Sets of slots, held as intervals.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Slot;

/// A set of slots. It costs memory for each hole, not for each slot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(Slot, Slot)>", into = "Vec<(Slot, Slot)>")]
pub struct SlotSet {
    /// First slot to last slot, for intervals that neither overlap nor touch.
    intervals: BTreeMap<Slot, Slot>,
}

impl SlotSet {
    /// Adds a range of slots.
    pub fn insert(&mut self, slots: RangeInclusive<Slot>) {
        let (mut first, mut last) = slots.into_inner();
        while let Some((&start, &end)) = self.intervals.range(..=last.saturating_add(1)).next_back()
            && end.saturating_add(1) >= first
        {
            self.intervals.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.intervals.insert(first, last);
    }

    /// Takes out a range of slots.
    pub fn remove(&mut self, slots: RangeInclusive<Slot>) {
        let (first, last) = slots.into_inner();
        while first <= last
            && let Some((&start, &end)) = self.intervals.range(..=last).next_back()
            && end >= first
        {
            self.intervals.remove(&start);
            self.intervals.extend((start < first).then(|| (start, first - 1)));
            self.intervals.extend((end > last).then(|| (last + 1, end)));
        }
    }

    /// Whether `slot` is in the set.
    pub fn contains(&self, slot: Slot) -> bool {
        self.overlaps(slot..=slot)
    }

    /// Whether any of `slots` is in the set.
    pub fn overlaps(&self, slots: RangeInclusive<Slot>) -> bool {
        let below = self.intervals.range(..=slots.end()).next_back();
        below.is_some_and(|(_, last)| last >= slots.start())
    }

    /// The lowest slot.
    pub fn first(&self) -> Option<Slot> {
        self.intervals.keys().next().copied()
    }

    /// The highest slot.
    pub fn last(&self) -> Option<Slot> {
        self.intervals.values().next_back().copied()
    }

    /// The first and last slot of each run of slots.
    pub fn intervals(&self) -> impl Iterator<Item = (Slot, Slot)> {
        self.intervals.iter().map(|(&first, &last)| (first, last))
    }

    /// The first and last slot of each run of `slots` that is not in the set.
    pub fn missing(&self, slots: RangeInclusive<Slot>) -> Vec<(Slot, Slot)> {
        let (mut next, end) = (Some(*slots.start()), *slots.end());
        let mut missing = Vec::new();
        for (first, last) in self.intervals().take_while(|&(first, _)| first <= end) {
            missing.extend(next.filter(|&next| next < first).map(|next| (next, first - 1)));
            next = last.checked_add(1).map(|after| after.max(*slots.start()));
        }
        missing.extend(next.filter(|&next| next <= end).map(|next| (next, end)));
        missing
    }

    /// The ranges that it lacks between its first slot and its last.
    pub fn holes(&self) -> Vec<(Slot, Slot)> {
        self.first()
            .zip(self.last())
            .map_or_else(Vec::new, |(first, last)| self.missing(first..=last))
    }
}

impl Extend<(Slot, Slot)> for SlotSet {
    fn extend<I: IntoIterator<Item = (Slot, Slot)>>(&mut self, intervals: I) {
        intervals.into_iter().for_each(|(first, last)| self.insert(first..=last));
    }
}

impl From<Vec<(Slot, Slot)>> for SlotSet {
    fn from(intervals: Vec<(Slot, Slot)>) -> Self {
        let mut set = Self::default();
        set.extend(intervals);
        set
    }
}

impl From<SlotSet> for Vec<(Slot, Slot)> {
    fn from(set: SlotSet) -> Self {
        set.intervals().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    #[test]
    fn agrees_with_a_plain_set() {
        for seed in 0..200 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let (mut set, mut plain) = (SlotSet::default(), BTreeSet::new());
            for _ in 0..12 {
                let first = random.random_range(0..60);
                let slots = first..=first + random.random_range(0..6);
                assert_eq!(set.overlaps(slots.clone()), plain.range(slots.clone()).count() > 0);
                set.insert(slots.clone());
                plain.extend(slots);
                let first = random.random_range(0..60);
                let slots = first..=first + random.random_range(0..3);
                set.remove(slots.clone());
                plain.retain(|slot| !slots.contains(slot));
            }
            let range = random.random_range(0..70)..=random.random_range(0..70);
            let holes: Vec<_> = range.clone().filter(|slot| !plain.contains(slot)).collect();
            let missing = set.missing(range);
            assert_eq!(
                missing.iter().flat_map(|&(a, b)| a..=b).collect::<Vec<_>>(),
                holes,
                "seed {seed}"
            );
            assert!(missing.iter().all(|(first, last)| first <= last), "seed {seed}");
            assert_eq!((set.first(), set.last()), (plain.first().copied(), plain.last().copied()));
        }
    }
}
