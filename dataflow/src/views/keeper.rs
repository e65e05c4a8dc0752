//! The thread that takes each step of the chain through every view, and then gives both to the catalog.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use slotflow_chain::tables::BlockRows;
use slotflow_chain::{Commitment, Slot, describe};
use slotflow_query::views::{Changes, Delta, View};
use slotflow_query::{Change, Engine, QueryError};
use slotflow_sinks::views::Shelves;
use tokio::runtime::Handle;

use super::maintained::Maintained;
use super::{Fault, Order, Partial};
use crate::AbortOnPanic;

/// After a crash, a view reads at most this much of history again.
const FLUSH_EVERY: Duration = Duration::from_secs(30);
const FLUSH_BYTES: usize = 8 << 20;
/// How long blocks are kept for a follower of a table to come back.
const LINGER: Duration = Duration::from_secs(60);
/// A view that joins tables is filled again when no block has been added to for this long.
const TOP_UPS_END: Duration = Duration::from_secs(5);
const MOST_READS: usize = 2;
const RETRY: Duration = Duration::from_secs(2);

/// The blocks that are not finalized.
#[derive(Default)]
pub(super) struct Tip {
    pub(super) recent: VecDeque<(Slot, Arc<BlockRows>)>,
    pub(super) confirmed: usize,
    finalized: Option<Slot>,
    has_undone_confirmed: bool,
}

impl Tip {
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
    fn take(&mut self, change: &Change) -> Option<(Arc<BlockRows>, &'static [Commitment], i64)> {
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

/// What the thread is made from.
pub(crate) struct Keeper {
    pub(super) engine: Arc<Engine>,
    pub(super) shelves: Shelves,
    pub(super) most_bytes: usize,
    pub(super) orders: Receiver<Order>,
    pub(super) own_orders: Sender<Order>,
    pub(super) runtime: Handle,
}

struct Running {
    keeper: Keeper,
    views: BTreeMap<String, Maintained>,
    tip: Tip,
    tickets: u64,
    reads: usize,
    flushed: Instant,
    followed: Option<Instant>,
    topped_up: Option<Instant>,
}

impl Keeper {
    /// Runs until it is told to stop, and leaves all that is finalized on disk.
    pub(crate) fn run(self) {
        let _abort = AbortOnPanic;
        let tip = Tip { finalized: self.engine.catalog().coverage().last(), ..Tip::default() };
        let mut running = Running {
            keeper: self,
            views: BTreeMap::new(),
            tip,
            tickets: 0,
            reads: 0,
            flushed: Instant::now(),
            followed: None,
            topped_up: None,
        };
        loop {
            match running.keeper.orders.recv_timeout(RETRY) {
                Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    return running.flush(true);
                }
                Ok(order) => running.obey(order),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if running.topped_up.take_if(|at| at.elapsed() > TOP_UPS_END).is_some() {
                running.refill(|view| view.joins_tables);
            }
            running.flush(running.flushed.elapsed() >= FLUSH_EVERY);
            running.read_history();
        }
    }
}

impl Running {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Steps(steps) => {
                let (changes, _in_flight): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
                if self.follow(&changes) {
                    self.topped_up = Some(Instant::now());
                    self.doubt(|view| view.joins_tables);
                }
                self.publish(changes);
            }
            Order::Define(views, done) => {
                self.views.retain(|name, own| {
                    own.stopped.is_none()
                        && views.get(name).is_some_and(|it| it.identity == own.view.identity)
                });
                self.discard(|name| !views.contains_key(name));
                self.open(views.into_values());
                _ = done.send(());
            }
            Order::Filled { ticket, found } => {
                self.reads -= 1;
                let Some(view) = self.views.values_mut().find(|view| view.ticket == Some(ticket))
                else {
                    return;
                };
                view.ticket = None;
                view.attempt(|view| match found {
                    Err(Fault::Query(QueryError::Store(_))) => Ok(()),
                    found => found.and_then(|(slots, partial)| view.fill(slots, &partial)),
                });
                self.publish(Vec::new());
            }
            Order::Flush(done) => {
                self.flush(true);
                _ = done.send(());
            }
            Order::Redecoding(done) => {
                self.doubt(reads_decoded);
                self.flush(true);
                _ = done.send(());
            }
            Order::Redecoded(done) => {
                self.refill(reads_decoded);
                _ = done.send(());
            }
            Order::Stop => {}
        }
    }

    /// Returns whether a block came that adds to an earlier copy of itself.
    fn follow(&mut self, changes: &[Change]) -> bool {
        let (tables, mut is_topped_up) = (self.keeper.engine.catalog().table_feed(), false);
        self.followed.take_if(|at| at.elapsed() > LINGER);
        if Arc::strong_count(tables) > 1 {
            self.followed = Some(Instant::now());
        }
        let is_backfill = |change: &Change| matches!(change, Change::Backfill(..));
        // The recent blocks are worked out again for a backfill, so those that come together go in together.
        for run in changes.chunk_by(|a, b| is_backfill(a) && is_backfill(b)) {
            let mut backfills = Vec::new();
            for change in run {
                if let Change::Backfill(entry, rows) = change {
                    backfills.push((entry.header.slot, rows.clone()));
                    is_topped_up |= !rows.is_whole();
                }
                match self.tip.take(change).filter(|_| self.followed.is_some()) {
                    Some((rows, levels, sign)) => {
                        let delta = |&level: &Commitment| {
                            Delta::new(
                                level,
                                self.tip.slot(level),
                                Changes::Block(rows.clone(), sign),
                            )
                        };
                        levels.iter().map(delta).for_each(|delta| tables.push(delta));
                    }
                    None => tables.skip(),
                }
            }
            for view in self.views.values_mut() {
                view.attempt(|view| {
                    if backfills.is_empty() {
                        view.follow(&run[0], &self.tip)
                    } else {
                        view.insert(&backfills, &self.tip)
                    }
                });
            }
        }
        is_topped_up
    }

    fn publish(&mut self, changes: Vec<Change>) {
        for view in self.views.values_mut() {
            view.attempt(|view| {
                view.start(&self.keeper, || self.keeper.engine.catalog().coverage())
            });
        }
        let published =
            self.views.iter().map(|(name, view)| (name.clone(), view.published().into()));
        self.keeper.engine.catalog().apply(changes, published.collect());
        self.views
            .values()
            .filter(|view| view.stopped.is_none())
            .for_each(|view| view.feed.announce());
    }

    /// Opens those that are not running.
    fn open(&mut self, views: impl Iterator<Item = Arc<View>>) {
        let history = self.keeper.engine.catalog().coverage();
        for view in views {
            let name = view.name.clone();
            if !self.views.contains_key(&name) {
                match Maintained::open(view, &self.keeper.shelves, &history, &self.tip) {
                    Ok(opened) => _ = self.views.insert(name, opened),
                    Err(fault) => {
                        tracing::error!("cannot open the view {name}: {}", describe(&fault))
                    }
                }
            }
        }
        self.publish(Vec::new());
    }

    fn discard(&self, is_meant: impl Fn(&str) -> bool) {
        if let Err(error) = self.keeper.shelves.retain(|name| !is_meant(name)) {
            tracing::warn!("cannot delete the groups of a view: {error}");
        }
    }

    /// Has some views begin again at the next start, unless they have by then.
    fn doubt(&mut self, is_meant: impl Fn(&View) -> bool) {
        for own in self.views.values_mut().filter(|own| is_meant(&own.view)) {
            (own.is_doubted, own.is_dirty) = (true, true);
        }
    }

    /// Has some views begin again from history.
    fn refill(&mut self, is_meant: impl Fn(&View) -> bool) {
        let meant = self.views.extract_if(.., |_, own| is_meant(&own.view));
        let meant: Vec<_> = meant.map(|(_, own)| own.view.clone()).collect();
        self.discard(|name| meant.iter().any(|view| view.name == name));
        self.open(meant.into_iter());
    }

    fn flush(&mut self, all: bool) {
        let is_due = |view: &&mut Maintained| {
            view.is_dirty && (all || view.writer.unflushed() > FLUSH_BYTES)
        };
        let mut has_written = false;
        for view in self.views.values_mut().filter(is_due) {
            has_written = true;
            view.attempt(|view| {
                view.flush(&self.keeper.shelves, &self.keeper.engine.catalog().coverage())
            });
        }
        if all {
            self.flushed = Instant::now();
        }
        if has_written {
            for view in self.views.values_mut() {
                self.keeper.shelves.renew(&mut view.writer.finalized.shelf);
            }
            self.publish(Vec::new());
        }
    }

    /// Has the next slots read for the views that lack some. Those with the newest go first.
    fn read_history(&mut self) {
        while self.reads < MOST_READS {
            let wanting = self.views.values_mut().filter_map(|view| Some((view.wanted()?, view)));
            let Some((slots, own)) = wanting.max_by_key(|(slots, _)| *slots.end()) else { return };
            (self.tickets, self.reads) = (self.tickets + 1, self.reads + 1);
            own.ticket = Some(self.tickets);
            let (ticket, view, orders) =
                (self.tickets, own.view.clone(), self.keeper.own_orders.clone());
            let name = view.name.clone();
            let read = self.keeper.engine.read_tables(view, slots, Partial::new);
            self.keeper.runtime.spawn(async move {
                let found =
                    read.await.map_err(Fault::from).and_then(|(slots, it)| Ok((slots, it?)));
                if let Err(Fault::Query(error @ QueryError::Store(_))) = &found {
                    tracing::warn!("cannot fill the view {name} yet: {}", describe(error));
                    tokio::time::sleep(RETRY).await;
                }
                _ = orders.send(Order::Filled { ticket, found });
            });
        }
    }
}

fn reads_decoded(view: &View) -> bool {
    view.reads
        .iter()
        .any(|(table, read)| table.is_decoded() || read.last() >= Some(&table.raw_columns()))
}
