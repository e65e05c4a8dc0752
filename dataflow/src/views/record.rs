//! What a view's groups on disk stand for, and whether it can go on from them.

use serde::{Deserialize, Serialize};
use slotflow_chain::{Coverage, SlotSet};
use slotflow_query::views::{Totals, View};
use slotflow_sinks::views::{Shelf, ShelfError, Shelves};

/// These two are above the keys of all groups.
pub(super) const RECORD: &[u8] = &[255];
/// It is there if history has changed under the groups.
const DOUBT: &[u8] = &[254];

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) identity: String,
    /// They have all of this that is not `missing`.
    pub(super) coverage: Coverage,
    pub(super) missing: SlotSet,
    pub(super) totals: Totals,
    /// Whether the groups of the parts above the leaves follow from those of the leaves.
    pub(super) has_all_parts: bool,
}

/// What a view begins from.
pub(super) struct Saved {
    pub(super) shelf: Shelf,
    /// Its `missing` has all of history that the groups lack. A new shelf has none.
    pub(super) record: Option<Record>,
}

impl Saved {
    /// Deletes groups that are of no use.
    pub(super) fn find(
        view: &View,
        shelves: &Shelves,
        history: &Coverage,
    ) -> Result<Self, ShelfError> {
        let mut record = None;
        if shelves.has(&view.name) {
            let shelf = shelves.get(&view.name)?;
            let is_trusted = shelf.get(DOUBT)?.is_none();
            record = (shelf.get(RECORD)?)
                .and_then(|text| serde_json::from_slice::<Record>(&text).ok())
                .filter(|record| is_trusted && record.identity == view.identity)
                .and_then(|record| {
                    let name = &view.name;
                    record.beside(history).or_else(|| {
                        tracing::warn!(
                            "history has changed under the view {name}, so it begins again"
                        );
                        None
                    })
                });
        }
        if record.is_none() {
            shelves.retain(|name| name != view.name)?;
        }
        Ok(Self { shelf: shelves.get(&view.name)?, record })
    }
}

/// Has a view begin afresh when it is next opened.
pub(super) fn doubt(name: &str, shelves: &Shelves) -> Result<(), ShelfError> {
    let mut shelf = shelves.get(name)?;
    match shelf.get(DOUBT)? {
        Some(_) => Ok(()),
        None => shelves.write(&mut shelf, [(DOUBT, Some(&[][..]))].into_iter()),
    }
}

impl Record {
    /// Adds to `missing` the rest of `history`, unless the groups cannot be brought up to that.
    fn beside(mut self, history: &Coverage) -> Option<Self> {
        // Retention does not wait for a view that has stopped.
        let next = self.coverage.last().map_or(0, |last| last + 1);
        if self.missing.first().unwrap_or(next) < history.kept_from() {
            return None;
        }
        let mut held = self.coverage.slots();
        self.missing.intervals().for_each(|(first, last)| held.remove(first..=last));
        for part in history.parts() {
            let extent = self.coverage.extent(&part.filter);
            for (first, last) in part
                .slots
                .intervals()
                .flat_map(|(first, last)| extent.covered().missing(first..=last))
            {
                // Nothing says which of a slot's rows were added later.
                if held.overlaps(first..=last) {
                    return None;
                }
                self.missing.insert(first..=last);
            }
        }
        history.includes(&self.coverage).then_some(self)
    }
}
