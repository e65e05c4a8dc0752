//! One view as it follows the chain: what it still lacks of history, and what its subscribers are told.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use parking_lot::Mutex;
use slotflow_chain::{Commitment, Coverage, Slot, SlotSet};
use slotflow_query::views::{Changes, Delta, Feed, Layer, Published, Status, View};
use slotflow_query::{Change, QueryError};
use slotflow_sinks::views::Shelves;

use super::record::{RECORD, Record, Saved};
use super::tip::Tip;
use super::writer::Writer;
use super::{Fault, Found, Partial};

const FLUSH_BYTES: usize = 4 << 20;
const BACKFILLS_AT_ONCE: usize = 32;

/// What a view is opened with.
pub(super) struct Start {
    pub(super) view: Arc<View>,
    pub(super) saved: Saved,
    pub(super) feed: Arc<Feed>,
    pub(super) history: Coverage,
    pub(super) tip: Tip,
    pub(super) shelves: Shelves,
    pub(super) may_write: Arc<Mutex<bool>>,
    pub(super) most_bytes: usize,
}

pub(super) struct Maintained {
    view: Arc<View>,
    writer: Writer,
    feed: Arc<Feed>,
    shelves: Shelves,
    may_write: Arc<Mutex<bool>>,
    most_bytes: usize,
    tip: Tip,
    /// One for each recent block.
    partials: VecDeque<Partial>,
    /// All that it has been given or is `missing`.
    history: Coverage,
    missing: SlotSet,
    slots_done: Slot,
    /// No slot that is being read for it has been added to since.
    pub(super) is_read_whole: bool,
    /// It has all of history, and the recent blocks over that.
    is_live: bool,
    /// What is on disk is behind.
    is_dirty: bool,
}

impl Maintained {
    pub(super) fn open(start: Start) -> Result<Self, Fault> {
        let Start { view, saved, feed, history, tip, shelves, may_write, most_bytes } = start;
        let Saved { shelf, record } = saved;
        let is_new = record.is_none();
        let Record { missing, totals, has_all_parts, .. } =
            record.unwrap_or_else(|| Record { missing: history.slots(), ..Record::default() });
        let partials = tip.recent.iter().map(|(_, rows)| Partial::of_blocks(&view, &[rows]));
        let mut opened = Self {
            partials: partials.collect::<Result<_, _>>()?,
            writer: Writer::new(view.clone(), shelf, totals),
            view,
            feed,
            shelves,
            may_write,
            most_bytes,
            tip,
            history,
            missing,
            slots_done: 0,
            is_read_whole: false,
            is_live: false,
            is_dirty: false,
        };
        if is_new {
            opened.add_finalized(&Partial::first(&opened.view))?;
        } else if has_all_parts {
            opened.writer.load_graph(most_bytes, true)?;
        }
        opened.go_live()?;
        Ok(opened)
    }

    pub(super) fn take(&mut self, changes: &[Change]) -> Result<(), Fault> {
        let is_backfill = |change: &Change| matches!(change, Change::Backfill(..));
        for run in changes.chunk_by(|a, b| is_backfill(a) && is_backfill(b)) {
            for change in run {
                self.tip.take(change);
                if let Change::Finalize(entry) | Change::Backfill(entry, _) = change {
                    self.history.add(&entry.filter, &entry.header);
                    self.is_dirty = true;
                }
            }
            self.follow(run)?;
        }
        Ok(())
    }

    /// Takes a step of the chain, or some backfills. The tip is as they leave it.
    fn follow(&mut self, run: &[Change]) -> Result<(), Fault> {
        let (count, confirmed) = (self.tip.recent.len(), self.tip.confirmed);
        match &run[0] {
            Change::Apply(_, rows) => {
                let partial = self.partials.push_back_mut(Partial::of_blocks(&self.view, &[rows])?);
                if self.is_live {
                    self.writer.push(partial)?;
                    self.tell(Commitment::Processed, self.layers(count - 1..count, 1));
                }
            }
            Change::Undo => {
                let layers = self.layers(count..count + 1, -1);
                self.partials.pop_back();
                self.writer.pop()?;
                self.tip.undone_at().iter().for_each(|&level| self.tell(level, layers.clone()));
            }
            Change::Confirm => {
                self.tell(Commitment::Confirmed, self.layers(confirmed - 1..confirmed, 1))
            }
            Change::Finalize(_) => {
                let (layers, partial) =
                    (self.layers(0..1, 1), self.partials.pop_front().unwrap_or_default());
                if !self.is_live {
                    self.writer.push(&partial)?;
                }
                self.writer.finalize();
                self.tell(Commitment::Finalized, layers);
            }
            Change::Lose => {
                self.partials.pop_front();
                self.rebase(&[], 1)?;
            }
            Change::Backfill(..) => self.insert(run)?,
        }
        Ok(())
    }

    /// Takes finalized blocks that are not above the recent ones.
    fn insert(&mut self, backfills: &[Change]) -> Result<(), Fault> {
        let mut blocks = Vec::new();
        for change in backfills {
            let Change::Backfill(entry, rows) = change else { continue };
            // It will be read with the rest of its slot.
            match self.missing.contains(entry.header.slot) {
                true => self.is_read_whole = false,
                false => blocks.push(rows),
            }
        }
        let mut partials = Vec::new();
        for blocks in blocks.chunks(BACKFILLS_AT_ONCE) {
            let partial = Partial::of_blocks(&self.view, blocks)?;
            if self.writer.would_take(&partial)? {
                partials.push(partial);
            }
        }
        if partials.is_empty() {
            Commitment::ALL.into_iter().for_each(|level| self.tell(level, Vec::new()));
            return Ok(());
        }
        self.rebase(&partials, 0)
    }

    /// Takes the recent blocks off, of which the lowest `lost` are gone, and puts them back over `partials`.
    fn rebase(&mut self, partials: &[Partial], lost: usize) -> Result<(), Fault> {
        let before = self.layers(0..self.writer.recent.len(), -1);
        before.iter().try_for_each(|_| self.writer.pop())?;
        let mut added = Vec::new();
        for partial in partials {
            self.writer.push(partial)?;
            added.extend(self.layers(0..1, 1));
            self.writer.finalize();
        }
        if self.is_live {
            self.partials.iter().try_for_each(|partial| self.writer.push(partial))?;
            for level in Commitment::ALL {
                let count = self.tip.count(level);
                let gone = &before[..if level == Commitment::Finalized { 0 } else { count + lost }];
                self.tell(level, [gone, &added, &self.layers(0..count, 1)].concat());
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

    fn layers(&self, blocks: Range<usize>, sign: i64) -> Vec<(Arc<Layer>, i64)> {
        let steps = self.writer.recent.iter().take(blocks.end).skip(blocks.start);
        steps.map(|(layer, _)| (layer.clone(), sign)).collect()
    }

    fn tell(&self, level: Commitment, layers: Vec<(Arc<Layer>, i64)>) {
        if self.is_live {
            let top = self.writer.recent.iter().take(self.tip.count(level)).next_back();
            let error = top.map_or(&self.writer.totals, |(_, totals)| totals).error();
            let changes = error.map_or(Changes::Groups(layers), Changes::Failure);
            self.feed.push(Delta::new(level, self.tip.slot(level), changes));
        }
    }

    /// The slots to read for it next. The newest come first, so that a window drops the rest at once.
    pub(super) fn wanted(&self) -> Option<RangeInclusive<Slot>> {
        self.missing.intervals().last().map(|(first, last)| first..=last)
    }

    pub(super) fn fill(&mut self, found: Found) -> Result<(), Fault> {
        let is_read_whole = std::mem::take(&mut self.is_read_whole);
        let (slots, tables) = match found {
            Err(QueryError::Store(_)) => return Ok(()),
            found => found?,
        };
        if !is_read_whole {
            return Ok(());
        }
        let count = slots.end() - slots.start() + 1;
        metrics::counter!("slotflow_view_slots_filled_total").increment(count);
        self.slots_done += count;
        self.missing.remove(slots);
        self.add_finalized(&Partial::new(&self.view, &tables)?)?;
        self.go_live()
    }

    /// Does so if it has all of history. Retention may then delete what it has read.
    fn go_live(&mut self) -> Result<(), Fault> {
        if self.missing.first().is_some() {
            return Ok(());
        }
        if !self.writer.has_graph() {
            self.writer.load_graph(self.most_bytes, false)?;
        }
        if self.slots_done > 0 {
            self.flush()?;
        }
        self.is_live = true;
        self.partials.iter().try_for_each(|partial| self.writer.push(partial))
    }

    pub(super) fn has_much_to_flush(&self) -> bool {
        self.writer.unflushed() > FLUSH_BYTES
    }

    pub(super) fn flush(&mut self) -> Result<(), Fault> {
        let may_write = self.may_write.lock();
        if !*may_write || !std::mem::take(&mut self.is_dirty) {
            return Ok(());
        }
        let totals = self.writer.totals.clone();
        let record = Record {
            identity: self.view.identity.clone(),
            coverage: self.history.clone(),
            missing: self.missing.clone(),
            has_all_parts: self.writer.has_graph() && totals.inner_failures.rows == 0,
            totals,
        };
        let record = serde_json::to_vec(&record).expect("its keys are text or numbers");
        self.writer.flush(&self.shelves, (RECORD, &record))
    }

    pub(super) fn published(&mut self) -> Published {
        self.shelves.renew(&mut self.writer.finalized.shelf);
        let slots_left = self.missing.intervals().map(|(first, last)| last - first + 1).sum();
        let filling = Status::Filling { slots_done: self.slots_done, slots_left };
        Published {
            view: self.view.clone(),
            status: if self.is_live { Status::Live } else { filling },
            groups: self.is_live.then(|| self.writer.finalized.clone()),
            finalized: self.writer.totals.clone(),
            recent: self.writer.recent.iter().cloned().collect(),
            memory: self.writer.bytes() + self.feed.bytes(),
            feed: self.feed.clone(),
            deltas: self.feed.count(),
            is_doubted: false,
        }
    }
}
