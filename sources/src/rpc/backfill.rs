//! Fetches whatever slots history lacks, newest gap first.
//!
//! The sequencer's gaps are the only record of what is left to do. A slot that a node calls skipped
//! stays in them until a later block's parent link covers it. Slots that could not be had are
//! tried again, ever more rarely.

use std::sync::atomic::Ordering;
use std::time::Duration;

use slotflow_chain::{Slot, SlotSet};
use tokio::time::{Instant, sleep};

use super::{POLL, RpcSource};
use crate::ingest::Progress;
use crate::outlet::{Outlet, Stopped};

/// A new gap waits for at most this many slots of an old one.
const ROUND: Slot = 64;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(900);
const REPORT_EVERY: Duration = Duration::from_secs(10);
/// About what a block of today's mainnet weighs, for an estimate before any has been fetched.
const TYPICAL_BLOCK_BYTES: u64 = 3_000_000;

/// What fetching `slots` slots will take.
pub(super) struct Estimate {
    pub(super) slots: u64,
    pub(super) bytes_per_slot: u64,
    pub(super) slots_per_second: f64,
}

impl Estimate {
    fn bytes(&self) -> u64 {
        self.slots.saturating_mul(self.bytes_per_slot)
    }

    fn seconds(&self) -> u64 {
        (self.slots as f64 / self.slots_per_second).ceil() as u64
    }
}

impl std::fmt::Display for Estimate {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (megabytes, seconds) = (self.bytes().div_ceil(1_000_000), self.seconds());
        let size = if megabytes < 10_000 {
            format!("{megabytes} MB")
        } else {
            format!("{} GB", megabytes / 1000)
        };
        let time = match seconds {
            ..120 => format!("{seconds} s"),
            120..7200 => format!("{} min", seconds / 60),
            _ => format!("{} h", seconds / 3600),
        };
        write!(formatter, "about {} calls, {size} and {time}", self.slots)
    }
}

/// One stretch of work, from finding slots missing to having tried them all.
struct Pass {
    began: Instant,
    reported: Instant,
    bytes_before: u64,
    slots_done: u64,
}

impl RpcSource {
    pub(super) async fn backfill(&self, first: Slot, outlet: &Outlet) -> Result<(), Stopped> {
        let (mut tried, mut pass) = (SlotSet::default(), None::<Pass>);
        let (mut retry, mut retry_at) = (FIRST_RETRY, None);
        let finalized_at_start = outlet.settled_progress().await?.heads.finalized;
        loop {
            outlet.wait_for_room().await;
            let has_reached_tip = self.has_reached_tip.load(Ordering::Relaxed);
            let progress = outlet.settled_progress().await?;
            let missing = self.missing(first, &progress);
            let left: Vec<_> =
                missing.iter().flat_map(|&(first, last)| tried.missing(first..=last)).collect();
            self.report(&mut pass, left.iter().map(|(first, last)| last - first + 1).sum(), outlet);

            let newest = missing
                .iter()
                .rev()
                .find_map(|&(first, last)| tried.missing(first..=last).first().copied());
            let Some((first, last)) = newest else {
                // A head that another source has moved is at the tip as well.
                if has_reached_tip
                    || (progress.heads.finalized > finalized_at_start && !outlet.is_needed())
                {
                    outlet.monitor.update(|status| {
                        status
                            .backfill
                            .get_or_insert_default()
                            .caught_up
                            .get_or_insert(progress.heads);
                    });
                }
                if missing.is_empty() {
                    (tried, retry, retry_at) = (SlotSet::default(), FIRST_RETRY, None);
                } else if *retry_at.get_or_insert(Instant::now() + retry) <= Instant::now() {
                    (tried, retry, retry_at) =
                        (SlotSet::default(), LONGEST_RETRY.min(retry * 2), None);
                }
                sleep(POLL).await;
                continue;
            };
            let end = last.min(first.saturating_add(ROUND - 1));
            let tried_to = self.fetch_all(first..=end, last, outlet).await?;
            tried.insert(first..=tried_to);
            pass.iter_mut().for_each(|pass| pass.slots_done += tried_to - first + 1);
        }
    }

    /// The slots that history lacks and this source is to supply, lowest first.
    fn missing(&self, first: Slot, progress: &Progress) -> Vec<(Slot, Slot)> {
        let last = self.settings.end.unwrap_or(Slot::MAX);
        let wanted = progress.heads.gaps.iter().chain(&progress.hole);
        wanted
            .map(|&(from, to)| (from.max(first), to.min(last)))
            .filter(|(from, to)| from <= to)
            .collect()
    }

    fn report(&self, pass: &mut Option<Pass>, slots: u64, outlet: &Outlet) {
        let (now, bytes, source) = (Instant::now(), self.bytes(), outlet.monitor.status().name);
        let is_new = pass.is_none();
        let current = pass.get_or_insert(Pass {
            began: now,
            reported: now,
            bytes_before: bytes,
            slots_done: 0,
        });
        let estimate = match current.slots_done {
            0 => self.estimate(slots, TYPICAL_BLOCK_BYTES),
            done => Estimate {
                slots,
                bytes_per_slot: (bytes - current.bytes_before) / done,
                slots_per_second: done as f64 / current.began.elapsed().as_secs_f64(),
            },
        };
        let slots_done = current.slots_done;
        if slots > 0 && is_new {
            self.announce(slots, outlet);
        } else if slots > 0 && now - current.reported >= REPORT_EVERY {
            tracing::info!(source, "backfilled {slots_done} slots, with {estimate} to go");
            current.reported = now;
        }
        if slots > 0 || !is_new {
            outlet.monitor.update(|status| {
                let backfill = status.backfill.get_or_insert_default();
                (backfill.slots_done, backfill.slots_left) = (slots_done, slots);
                (backfill.bytes_left, backfill.eta_seconds) =
                    (estimate.bytes(), estimate.seconds());
            });
        }
        pass.take_if(|_| slots == 0);
    }

    pub(super) fn announce(&self, slots: u64, outlet: &Outlet) {
        let (source, estimate) =
            (outlet.monitor.status().name, self.estimate(slots, TYPICAL_BLOCK_BYTES));
        tracing::info!(source, "backfilling {slots} slots: {estimate}");
    }

    pub(super) fn estimate(&self, slots: u64, bytes_per_slot: u64) -> Estimate {
        Estimate {
            slots,
            bytes_per_slot,
            slots_per_second: self.settings.requests_per_second.get().into(),
        }
    }
}
