//! Gathers backfills while a live feed runs, since each lot has the recent blocks worked out again.

use std::time::{Duration, Instant};

use slotflow_query::Change;

use super::tip::Tip;

const PAUSE: Duration = Duration::from_secs(2);
const MOST_BYTES: usize = 96 << 20;

#[derive(Default)]
pub(super) struct Backfills {
    held: Vec<Change>,
    bytes: usize,
    /// When the last lot went.
    taken: Option<Instant>,
}

impl Backfills {
    /// Keeps the backfills among `changes` that can wait, and returns the rest.
    pub(super) fn sift(&mut self, changes: Vec<Change>, tip: &Tip) -> Vec<Change> {
        let mut rest = Vec::new();
        for change in changes {
            match &change {
                Change::Backfill(entry, rows)
                    if !tip.recent.is_empty() && Some(entry.header.slot) < tip.finalized =>
                {
                    self.bytes += rows.size();
                    self.held.push(change);
                }
                // It may add to one that is held.
                Change::Backfill(..) => rest.extend(self.take().into_iter().chain([change])),
                _ => rest.push(change),
            }
        }
        rest
    }

    pub(super) fn are_due(&self) -> bool {
        !self.held.is_empty()
            && (self.bytes > MOST_BYTES || self.taken.is_none_or(|at| at.elapsed() > PAUSE))
    }

    pub(super) fn take(&mut self) -> Vec<Change> {
        std::mem::replace(self, Self { taken: Some(Instant::now()), ..Self::default() }).held
    }
}
