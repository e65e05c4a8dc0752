//! What can be read right now, and snapshots of it.
//!
//! A block is in exactly one place: among the recent blocks, which can still be undone; among the
//! unstored ones, which are finalized and in the journal; or in the store. One lock covers every
//! move and is held only to copy pointers, so a snapshot has each block once and readers never
//! hold up the dataflow.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use slotflow_chain::tables::BlockRows;
use slotflow_chain::{BlockHeader, Commitment, Coverage, Extent, Filter, Heads, Keep, Slot};
use slotflow_operators::decode::Decoders;
use slotflow_sinks::journal::Entry;
use slotflow_sinks::{Committed, DiskError};
use tokio::sync::watch;

use crate::views::{Feed, Views};
use crate::{Directory, Unstored};

/// Past this, unstored blocks keep no rows in memory and are read from the journal when needed.
const UNSTORED_MEMORY: usize = 192 << 20;
/// A block counts at each commitment.
const TABLE_FEED_BYTES: usize = 192 << 20;

/// One step of the chain, with the rows that it brings.
#[derive(Debug, Clone)]
pub enum Change {
    /// A new head.
    Apply(Arc<BlockHeader>, Arc<BlockRows>),
    /// The head is abandoned.
    Undo,
    /// The lowest unconfirmed block is confirmed.
    Confirm,
    /// The lowest recent block is finalized, and this is it in the journal.
    Finalize(Entry),
    /// The lowest recent block is finalized and there is no room for it, so it is a gap.
    Lose,
    /// A finalized block below the finalized head.
    Backfill(Entry, Arc<BlockRows>),
}

impl Change {
    /// The rows of the block, if it is new.
    pub fn rows(&self) -> Option<&Arc<BlockRows>> {
        if let Self::Apply(_, rows) | Self::Backfill(_, rows) = self { Some(rows) } else { None }
    }
}

/// The store has blocks that this process has not finalized, so its answers would be wrong.
#[derive(Debug, thiserror::Error)]
#[error("another slotflow is writing to this store, so this one is stopping")]
pub struct OtherWriter;

/// How the store is keeping up.
#[derive(Debug, Clone)]
pub struct StoreStatus {
    /// The store as of its latest commit.
    pub committed: Arc<Committed>,
    /// The finalized blocks that are only in the journal.
    pub unstored_blocks: usize,
    /// Why the latest commit, or else the latest upkeep, failed.
    pub error: Option<String>,
    /// Why the journal takes no blocks, if it does not.
    pub journal_error: Option<String>,
}

/// A block that is not in the store.
#[derive(Clone)]
pub(crate) enum Held {
    Recent(Arc<BlockHeader>, Arc<BlockRows>),
    Unstored(Arc<Unstored>),
}

impl Held {
    pub(crate) fn header(&self) -> &BlockHeader {
        match self {
            Self::Recent(header, _) => header,
            Self::Unstored(block) => &block.entry.header,
        }
    }

    /// The version of the decoders that it came under.
    pub(crate) fn decoding(&self) -> Option<u64> {
        match self {
            Self::Recent(_, rows) => Some(rows.decoding),
            Self::Unstored(block) => block.decoding,
        }
    }

    pub(crate) fn is_in_memory(&self) -> bool {
        !matches!(self, Self::Unstored(block) if !block.is_in_memory())
    }

    pub(crate) fn rows(&self) -> Result<Arc<BlockRows>, DiskError> {
        match self {
            Self::Recent(_, rows) => Ok(rows.clone()),
            Self::Unstored(block) => block.rows(),
        }
    }
}

/// Everything that can be read at one slot of one fork. It never changes.
#[derive(Debug)]
pub struct Snapshot {
    /// The slots that it accounts for, and those that it should.
    pub extent: Extent,
    /// The highest slots that were finalized, and confirmed, when it was taken.
    pub settled: [Option<Slot>; 2],
    /// When its first block was, in Unix seconds.
    pub(crate) first_time: Option<i64>,
    pub(crate) keep: Arc<Keep>,
    pub(crate) committed: Arc<Committed>,
    pub(crate) unstored: Vec<Arc<Unstored>>,
    recent: Vec<(Arc<BlockHeader>, Arc<BlockRows>)>,
    pub(crate) views: Arc<Views>,
    /// How many of the table feed's deltas it reflects.
    pub(crate) table_deltas: u64,
    pub(crate) directory: Arc<Directory>,
}

impl Snapshot {
    /// A snapshot of a store alone, with every table.
    pub fn of_store(committed: Arc<Committed>) -> Self {
        Self {
            extent: Extent::default(),
            settled: [None; 2],
            first_time: None,
            keep: Arc::default(),
            committed,
            unstored: Vec::new(),
            recent: Vec::new(),
            views: Arc::default(),
            table_deltas: 0,
            directory: Arc::default(),
        }
    }

    pub(crate) fn recent_count(&self) -> usize {
        self.recent.len()
    }

    /// Its blocks that are not in the store.
    pub(crate) fn held(&self) -> impl Iterator<Item = Held> {
        let recent = self.recent.iter().cloned().map(|(header, rows)| Held::Recent(header, rows));
        self.unstored.iter().cloned().map(Held::Unstored).chain(recent)
    }
}

struct State {
    committed: Arc<Committed>,
    store_error: Option<String>,
    journal_error: Option<String>,
    /// What the store and the unstored blocks account for.
    coverage: Coverage,
    /// The same, under this run's filter.
    finalized: Extent,
    unstored: Vec<Arc<Unstored>>,
    unstored_memory: usize,
    recent: VecDeque<(Arc<BlockHeader>, Arc<BlockRows>)>,
    confirmed: usize,
    views: Arc<Views>,
    table_deltas: u64,
}

impl State {
    fn recent_count(&self, commitment: Commitment) -> usize {
        match commitment {
            Commitment::Processed => self.recent.len(),
            Commitment::Confirmed => self.confirmed,
            Commitment::Finalized => 0,
        }
    }

    fn add_finalized(&mut self, entry: Entry, rows: Option<Arc<BlockRows>>, decoders: &Decoders) {
        self.coverage.add(&entry.filter, &entry.header);
        self.finalized.insert(entry.header.covers());
        if self.committed.coverage.holds(&entry.filter, entry.header.slot) {
            return entry.release();
        }
        let block = Unstored::new(entry, rows, self.unstored_memory < UNSTORED_MEMORY, decoders);
        self.unstored_memory += block.memory();
        self.unstored.push(Arc::new(block));
    }
}

/// See the module's documentation.
pub struct Catalog {
    state: Mutex<State>,
    pub(crate) keep: Arc<Keep>,
    /// What makes the decoded rows.
    pub decoders: Decoders,
    /// What `tokens` has from outside history.
    pub directory: Arc<Directory>,
    table_feed: Arc<Feed>,
    pub(crate) changed: watch::Sender<()>,
}

impl Catalog {
    /// A catalog of a store and of the blocks recovered from its journal, for a run that takes in
    /// what `filter` takes. Also what the two account for together.
    pub fn new(
        committed: Committed,
        recovered: Vec<Entry>,
        filter: &Filter,
        decoders: Decoders,
        directory: Arc<Directory>,
    ) -> (Self, Coverage) {
        let mut state = State {
            coverage: committed.coverage.clone(),
            finalized: Extent::default(),
            committed: Arc::new(committed),
            store_error: None,
            journal_error: None,
            unstored: Vec::new(),
            unstored_memory: 0,
            recent: VecDeque::new(),
            confirmed: 0,
            views: Arc::default(),
            table_deltas: 0,
        };
        recovered.into_iter().for_each(|entry| state.add_finalized(entry, None, &decoders));
        let coverage = state.coverage.clone();
        state.finalized = coverage.extent(filter);
        let (state, keep) = (Mutex::new(state), filter.keep.clone().into());
        let (table_feed, changed) = (Feed::new(TABLE_FEED_BYTES), watch::Sender::new(()));
        (Self { state, keep, decoders, directory, table_feed, changed }, coverage)
    }

    /// Makes history responsible for the slots from `first` on, at least up to `last`.
    pub fn want(&self, first: Slot, last: Option<Slot>) {
        self.state.lock().finalized.want(first, last);
    }

    /// Takes steps of the chain, and the views as they are after them, as one change.
    pub fn apply(&self, steps: Vec<Change>, views: Views) {
        let mut state = self.state.lock();
        for change in steps {
            match change {
                Change::Apply(header, rows) => state.recent.push_back((header, rows)),
                Change::Undo => {
                    state.recent.pop_back();
                    state.confirmed = state.confirmed.min(state.recent.len());
                }
                Change::Confirm => state.confirmed += 1,
                Change::Finalize(entry) => {
                    let rows = state.recent.pop_front().map(|(_, rows)| rows);
                    state.confirmed -= 1;
                    state.add_finalized(entry, rows, &self.decoders);
                }
                Change::Lose => {
                    state.confirmed -= 1;
                    if let Some((header, _)) = state.recent.pop_front() {
                        state.finalized.want(*header.covers().start(), Some(header.slot));
                    }
                }
                Change::Backfill(entry, rows) => {
                    state.add_finalized(entry, Some(rows), &self.decoders)
                }
            }
        }
        let deltas = self.table_feed.count();
        state.table_deltas = deltas;
        let _before = std::mem::replace(&mut state.views, views.into());
        drop(state);
        self.table_feed.announce(deltas);
        self.changed.send_replace(());
    }

    /// What the store and the journal account for.
    pub fn coverage(&self) -> Coverage {
        self.state.lock().coverage.clone()
    }

    /// The views as they are now.
    pub fn views(&self) -> Arc<Views> {
        self.state.lock().views.clone()
    }

    /// The blocks that come and go, for those who follow a table. Each of them holds it.
    pub fn table_feed(&self) -> &Arc<Feed> {
        &self.table_feed
    }

    /// Takes the outcome of an attempt to commit, and releases the blocks that the store now has.
    pub fn stored(&self, committed: Committed, error: Option<String>) -> Result<(), OtherWriter> {
        let mut state = self.state.lock();
        if !state.coverage.includes(&committed.coverage) {
            return Err(OtherWriter);
        }
        let is_stored = |block: &mut Arc<Unstored>| {
            committed.coverage.holds(&block.entry.filter, block.entry.header.slot)
        };
        let stored: Vec<_> = state.unstored.extract_if(.., is_stored).collect();
        state.unstored_memory -= stored.iter().map(|block| block.memory()).sum::<usize>();
        state.coverage.merge(&committed.coverage);
        state.finalized.expire_below(committed.coverage.kept_from());
        state.store_error = error;
        // Dropping it can delete files, which must not hold up the dataflow.
        let _before = std::mem::replace(&mut state.committed, Arc::new(committed));
        drop(state);
        stored.iter().for_each(|block| block.entry.release());
        Ok(())
    }

    /// Says why the journal takes no blocks, or that it does again. Returns what was said before.
    pub fn set_journal_error(&self, error: Option<String>) -> Option<String> {
        std::mem::replace(&mut self.state.lock().journal_error, error)
    }

    /// How much of the journal the store does not hold yet.
    pub fn unstored_bytes(&self) -> usize {
        self.state.lock().unstored.iter().map(|block| block.entry.size()).sum()
    }

    /// The finalized blocks that the store does not hold yet, oldest first.
    pub fn unstored(&self) -> Vec<Arc<Unstored>> {
        self.state.lock().unstored.clone()
    }

    /// How far queries and views have got.
    pub fn heads(&self) -> Heads {
        let state = self.state.lock();
        Heads::new(
            &state.finalized,
            state.confirmed,
            state.recent.iter().map(|(header, _)| header.slot),
        )
    }

    /// How the store is keeping up.
    pub fn store_status(&self) -> StoreStatus {
        let state = self.state.lock();
        let (committed, error) = (state.committed.clone(), state.store_error.clone());
        let journal_error = state.journal_error.clone();
        StoreStatus { committed, unstored_blocks: state.unstored.len(), error, journal_error }
    }

    /// What can be read at `commitment` now.
    pub fn snapshot(&self, commitment: Commitment) -> Snapshot {
        let state = self.state.lock();
        let recent: Vec<_> =
            state.recent.range(..state.recent_count(commitment)).cloned().collect();
        let mut extent = state.finalized.clone();
        recent.iter().for_each(|(header, _)| extent.insert(header.covers()));
        let confirmed = state.recent.range(..state.confirmed).next_back().map(|it| it.0.slot);
        Snapshot {
            extent,
            settled: [state.finalized.last(), confirmed.or(state.finalized.last())],
            first_time: state
                .coverage
                .first_time()
                .or(recent.iter().find_map(|(header, _)| header.time)),
            keep: self.keep.clone(),
            committed: state.committed.clone(),
            unstored: state.unstored.clone(),
            recent,
            views: state.views.clone(),
            table_deltas: state.table_deltas,
            directory: self.directory.clone(),
        }
    }
}
