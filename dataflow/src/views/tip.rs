//! The blocks that are not finalized.

use std::collections::VecDeque;
use std::sync::Arc;

use slotflow_chain::tables::BlockRows;
use slotflow_chain::{Commitment, Slot};
use slotflow_query::Change;

#[derive(Clone, Default)]
pub(super) struct Tip {
    pub(super) recent: VecDeque<(Slot, Arc<BlockRows>)>,
    pub(super) confirmed: usize,
    pub(super) finalized: Option<Slot>,
    has_undone_confirmed: bool,
}

impl Tip {
    pub(super) fn above(finalized: Option<Slot>) -> Self {
        Self { finalized, ..Self::default() }
    }

    pub(super) fn count(&self, level: Commitment) -> usize {
        [self.recent.len(), self.confirmed, 0][level as usize]
    }

    pub(super) fn slot(&self, level: Commitment) -> Option<Slot> {
        self.recent
            .iter()
            .take(self.count(level))
            .next_back()
            .map(|(slot, _)| *slot)
            .max(self.finalized)
    }

    /// The commitments that the latest undo was of.
    pub(super) fn undone_at(&self) -> &'static [Commitment] {
        &Commitment::ALL[..1 + usize::from(self.has_undone_confirmed)]
    }

    /// Returns the block's rows, the commitments that they come to or go from, and 1 or -1 for which.
    pub(super) fn take(
        &mut self,
        change: &Change,
    ) -> Option<(Arc<BlockRows>, &'static [Commitment], i64)> {
        let all = &Commitment::ALL;
        Some(match change {
            Change::Apply(header, rows) => {
                self.recent.push_back((header.slot, rows.clone()));
                (rows.clone(), &all[..1], 1)
            }
            Change::Undo => {
                let (_, rows) = self.recent.pop_back()?;
                self.has_undone_confirmed = self.confirmed > self.recent.len();
                self.confirmed = self.confirmed.min(self.recent.len());
                (rows, self.undone_at(), -1)
            }
            Change::Confirm => {
                self.confirmed += 1;
                (self.recent.get(self.confirmed - 1)?.1.clone(), &all[1..2], 1)
            }
            Change::Finalize(entry) => {
                (self.confirmed, self.finalized) =
                    (self.confirmed - 1, self.finalized.max(Some(entry.header.slot)));
                (self.recent.pop_front()?.1, &all[2..], 1)
            }
            Change::Lose => {
                self.confirmed -= 1;
                (self.recent.pop_front()?.1, &all[..2], -1)
            }
            Change::Backfill(entry, rows) => {
                self.finalized = self.finalized.max(Some(entry.header.slot));
                (rows.clone(), all, 1)
            }
        })
    }
}
