//! One view as it follows the chain: what it still lacks of history, and what its subscribers are told.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use slotflow_chain::tables::BlockRows;
use slotflow_chain::{Commitment, Coverage, Slot, SlotSet, describe};
use slotflow_query::Change;
use slotflow_query::views::{Changes, Delta, Feed, Layer, Published, Status, Totals, View};
use slotflow_sinks::views::Shelves;

use super::keeper::{Keeper, Tip};
use super::writer::Writer;
use super::{Fault, Partial};

/// Above the keys of all groups.
const RECORD: &[u8] = &[255];
const FEED_BYTES: usize = 12 << 20;

/// What the groups on disk stand for.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    identity: String,
    /// They have all of this that is not `missing`.
    coverage: Coverage,
    missing: SlotSet,
    totals: Totals,
}

pub(super) struct Maintained {
    pub(super) view: Arc<View>,
    pub(super) writer: Writer,
    pub(super) feed: Arc<Feed>,
    /// One for each recent block.
    partials: VecDeque<Partial>,
    missing: SlotSet,
    slots_done: Slot,
    /// That of the slots which are being read for it.
    pub(super) ticket: Option<u64>,
    pub(super) stopped: Option<String>,
    /// Whether what is on disk is behind.
    pub(super) is_dirty: bool,
    /// History has changed under it, so its groups are of no use after a restart.
    pub(super) is_doubted: bool,
}

impl Record {
    /// The slots of `history` that are not in the groups, unless those cannot be brought up to it.
    fn lacks(mut self, history: &Coverage) -> Option<(SlotSet, Totals)> {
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
        history.includes(&self.coverage).then_some((self.missing, self.totals))
    }
}

impl Maintained {
    /// Goes on from what is on disk, if that is of use, and otherwise begins afresh.
    pub(super) fn open(
        view: Arc<View>,
        shelves: &Shelves,
        history: &Coverage,
        tip: &Tip,
    ) -> Result<Self, Fault> {
        let saved = shelves.get(&view.name)?.get(RECORD)?;
        let saved = saved.and_then(|text| serde_json::from_slice::<Record>(&text).ok());
        let saved = saved
            .filter(|record| record.identity == view.identity)
            .and_then(|it| it.lacks(history));
        let is_new = saved.is_none();
        if is_new {
            shelves.retain(|name| name != view.name)?;
        }
        let (missing, totals) = saved.unwrap_or_else(|| (history.slots(), Totals::default()));
        let mut opened = Self {
            writer: Writer::new(view.clone(), shelves.get(&view.name)?, totals),
            view,
            feed: Feed::new(FEED_BYTES),
            partials: VecDeque::new(),
            missing,
            slots_done: 0,
            ticket: None,
            stopped: None,
            is_dirty: is_new,
            is_doubted: false,
        };
        opened.attempt(|own| {
            own.partials = tip
                .recent
                .iter()
                .map(|(_, rows)| Partial::of_block(&own.view, rows))
                .collect::<Result<_, _>>()?;
            if is_new { own.add_finalized(&Partial::first(&own.view)) } else { Ok(()) }
        });
        Ok(opened)
    }

    /// Does some work, unless it has stopped. If that fails, it stops, and frees its memory.
    pub(super) fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Fault>) {
        if self.stopped.is_none()
            && let Err(fault) = work(self)
        {
            tracing::error!("the view {} has stopped: {}", self.view.name, describe(&fault));
            self.writer = Writer::new(
                self.view.clone(),
                self.writer.finalized.shelf.clone(),
                Totals::default(),
            );
            (self.stopped, self.ticket, self.is_dirty) = (Some(fault.to_string()), None, false);
            self.partials.clear();
            self.feed.end();
        }
    }

    /// Takes a step of the chain, which has brought it to `tip`. Backfills are for [`Self::insert`].
    pub(super) fn follow(&mut self, change: &Change, tip: &Tip) -> Result<(), Fault> {
        let (is_live, count) = (self.writer.is_live(), tip.recent.len());
        match change {
            Change::Apply(_, rows) => {
                let partial = self.partials.push_back_mut(Partial::of_block(&self.view, rows)?);
                if is_live {
                    self.writer.push(partial)?;
                    self.tell(Commitment::Processed, tip, self.layers(count - 1..count, 1));
                }
            }
            Change::Undo => {
                let layers = self.layers(count..count + 1, -1);
                self.partials.pop_back();
                self.writer.pop()?;
                tip.undone_at().iter().for_each(|&level| self.tell(level, tip, layers.clone()));
            }
            Change::Confirm => {
                self.tell(
                    Commitment::Confirmed,
                    tip,
                    self.layers(tip.confirmed - 1..tip.confirmed, 1),
                );
            }
            Change::Finalize(_) => {
                let (layers, partial) =
                    (self.layers(0..1, 1), self.partials.pop_front().unwrap_or_default());
                if !is_live {
                    self.writer.push(&partial)?;
                }
                self.writer.finalize();
                self.is_dirty = true;
                self.tell(Commitment::Finalized, tip, layers);
            }
            Change::Lose => {
                self.partials.pop_front();
                self.rebase(&[], 1, tip)?;
            }
            Change::Backfill(..) => {}
        }
        Ok(())
    }

    /// Takes finalized blocks that are not above the recent ones.
    pub(super) fn insert(
        &mut self,
        blocks: &[(Slot, Arc<BlockRows>)],
        tip: &Tip,
    ) -> Result<(), Fault> {
        let mut partials = Vec::new();
        for (slot, rows) in blocks {
            // It will be read with the rest of its slot. What is being read now may be without it.
            match self.missing.contains(*slot) {
                true => self.ticket = None,
                false => partials.push(Partial::of_block(&self.view, rows)?),
            }
        }
        self.rebase(&partials, 0, tip)
    }

    /// Takes the recent blocks off, of which the lowest `lost` are gone, and puts them back over `partials`.
    fn rebase(&mut self, partials: &[Partial], lost: usize, tip: &Tip) -> Result<(), Fault> {
        let before = self.layers(0..self.writer.recent.len(), -1);
        before.iter().try_for_each(|_| self.writer.pop())?;
        let mut added = Vec::new();
        for partial in partials {
            self.writer.push(partial)?;
            added.extend(self.layers(0..1, 1));
            self.writer.finalize();
        }
        self.is_dirty = true;
        if self.writer.is_live() {
            self.partials.iter().try_for_each(|partial| self.writer.push(partial))?;
            for level in Commitment::ALL {
                let count = tip.count(level);
                let gone = &before[..if level == Commitment::Finalized { 0 } else { count + lost }];
                self.tell(level, tip, [gone, &added, &self.layers(0..count, 1)].concat());
            }
        }
        Ok(())
    }

    fn add_finalized(&mut self, partial: &Partial) -> Result<(), Fault> {
        self.writer.push(partial)?;
        self.writer.finalize();
        self.is_dirty = true;
        Ok(())
    }

    fn layers(&self, blocks: std::ops::Range<usize>, sign: i64) -> Vec<(Arc<Layer>, i64)> {
        let steps = self.writer.recent.iter().take(blocks.end).skip(blocks.start);
        steps.map(|(layer, _)| (layer.clone(), sign)).collect()
    }

    fn tell(&self, level: Commitment, tip: &Tip, layers: Vec<(Arc<Layer>, i64)>) {
        if self.writer.is_live() {
            let top = self.writer.recent.iter().take(tip.count(level)).next_back();
            let error = top.map_or(&self.writer.totals, |(_, totals)| totals).error();
            self.feed.push(Delta::new(
                level,
                tip.slot(level),
                error.map_or(Changes::Groups(layers), Changes::Failure),
            ));
        }
    }

    /// The slots to read for it next. The newest come first, so that a window drops the rest at once.
    pub(super) fn wanted(&self) -> Option<RangeInclusive<Slot>> {
        let (first, last) = self.missing.intervals().last()?;
        (self.ticket.is_none() && self.stopped.is_none()).then_some(first..=last)
    }

    pub(super) fn fill(
        &mut self,
        slots: RangeInclusive<Slot>,
        partial: &Partial,
    ) -> Result<(), Fault> {
        self.slots_done += slots.end() - slots.start() + 1;
        self.missing.remove(slots);
        self.add_finalized(partial)
    }

    /// Goes live, if it has just got all of history. Retention may then delete what it has read.
    pub(super) fn start(
        &mut self,
        keeper: &Keeper,
        history: impl FnOnce() -> Coverage,
    ) -> Result<(), Fault> {
        if self.writer.is_live() || self.missing.first().is_some() {
            return Ok(());
        }
        self.writer.go_live(keeper.most_bytes)?;
        if self.slots_done > 0 {
            self.flush(&keeper.shelves, &history())?;
        }
        self.partials.iter().try_for_each(|partial| self.writer.push(partial))
    }

    /// `history` is all that it has been given or has asked for.
    pub(super) fn flush(&mut self, shelves: &Shelves, history: &Coverage) -> Result<(), Fault> {
        let record = Record {
            identity: if self.is_doubted { String::new() } else { self.view.identity.clone() },
            coverage: history.clone(),
            missing: self.missing.clone(),
            totals: self.writer.totals.clone(),
        };
        self.is_dirty = false;
        self.writer.flush(
            shelves,
            (RECORD, &serde_json::to_vec(&record).expect("its keys are text or numbers")),
        )
    }

    pub(super) fn published(&self) -> Published {
        let slots_left = self.missing.intervals().map(|(first, last)| last - first + 1).sum();
        let status = match &self.stopped {
            Some(why) => Status::Stopped(why.clone()),
            None if self.writer.is_live() => Status::Live,
            None => Status::Filling { slots_done: self.slots_done, slots_left },
        };
        Published {
            view: self.view.clone(),
            status,
            finalized: (self.writer.finalized.clone(), self.writer.totals.clone()),
            recent: self.writer.recent.iter().cloned().collect(),
            memory: self.writer.bytes() + self.feed.bytes(),
            feed: self.feed.clone(),
            deltas: self.feed.count(),
        }
    }
}

impl Drop for Maintained {
    fn drop(&mut self) {
        self.feed.end();
    }
}
