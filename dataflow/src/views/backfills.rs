//! Gathers backfills into lots. A group that many blocks add to is then written once, and so are the
//! recent blocks, which each lot goes under.

use std::time::{Duration, Instant};

use slotflow_query::Change;

use super::tip::Tip;

/// The least time between lots, unless they have this many bytes.
const LOTS: (Duration, usize) = (Duration::from_millis(300), 16 << 20);
const LOTS_UNDER_RECENT_BLOCKS: (Duration, usize) = (Duration::from_secs(2), 96 << 20);

#[derive(Default)]
pub(super) struct Backfills {
    held: Vec<Change>,
    bytes: usize,
    /// One of them is above the finalized head, so no other step can pass it.
    is_in_the_way: bool,
    /// When the last lot went.
    taken: Option<Instant>,
}

impl Backfills {
    /// Keeps the backfills among `changes` that can wait, and returns the rest.
    pub(super) fn sift(&mut self, changes: Vec<Change>, tip: &Tip) -> Vec<Change> {
        let mut rest = Vec::new();
        for change in changes {
            if let Change::Backfill(entry, rows) = &change {
                self.is_in_the_way |= Some(entry.header.slot) > tip.finalized;
                self.bytes += rows.size();
                self.held.push(change);
                continue;
            }
            if self.is_in_the_way {
                rest.extend(self.take());
            }
            rest.push(change);
        }
        rest
    }

    /// How long the next lot can still wait, if there is one.
    pub(super) fn time_left(&self, tip: &Tip) -> Option<Duration> {
        let (pause, bytes) = if tip.recent.is_empty() { LOTS } else { LOTS_UNDER_RECENT_BLOCKS };
        let since = self.taken.filter(|_| self.bytes < bytes).map_or(pause, |at| at.elapsed());
        (!self.held.is_empty()).then(|| pause.saturating_sub(since))
    }

    pub(super) fn take(&mut self) -> Vec<Change> {
        std::mem::replace(self, Self { taken: Some(Instant::now()), ..Self::default() }).held
    }
}
