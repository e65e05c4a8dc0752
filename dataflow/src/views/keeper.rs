//! Gives each step of the chain to every view, and then gives the step and the views to the catalog.
//!
//! It waits only so long for a view. One that is late is shown as behind until it has caught up.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use slotflow_chain::{Commitment, describe};
use slotflow_query::views::{Changes, Delta, View};
use slotflow_query::{Change, Engine, QueryError};
use slotflow_sinks::views::Shelves;
use tokio::runtime::Handle;

use super::backfills::Backfills;
use super::runner::{Report, Runner, Task};
use super::tip::Tip;
use super::{Cause, Order, record};
use crate::AbortOnPanic;

/// How long a step waits for a view. The sources can be some seconds ahead before they wait.
const PATIENCE: Duration = Duration::from_secs(1);
/// The same where no live feed is waiting, and how long files and backfills wait for one that is late.
const LONG_PATIENCE: Duration = Duration::from_secs(10);
/// After a crash, a view reads at most this much of history again.
const FLUSH_EVERY: Duration = Duration::from_secs(30);
/// How long blocks are kept for a follower of a table to come back.
const LINGER: Duration = Duration::from_secs(60);
/// A view that joins tables is filled again when no block has been added to for this long.
const TOP_UPS_END: Duration = Duration::from_secs(5);
const MOST_READS: usize = 2;
const TICK: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(2);

/// What the thread is made from.
pub(crate) struct Keeper {
    pub(super) engine: Arc<Engine>,
    pub(super) shelves: Shelves,
    pub(super) most_bytes: usize,
    pub(super) needs_time: Arc<AtomicBool>,
    pub(super) orders: Receiver<Order>,
    pub(super) own_orders: Sender<Order>,
    pub(super) runtime: Handle,
}

struct Running {
    keeper: Keeper,
    /// Orders that have come, and are yet to be carried out.
    waiting: VecDeque<Order>,
    backfills: Backfills,
    views: BTreeMap<String, Runner>,
    tip: Tip,
    /// Those that are under way.
    causes: BTreeSet<Cause>,
    stepped: Instant,
    flushed: Instant,
    applied: Option<Instant>,
    followed: Option<Instant>,
    topped_up: Option<Instant>,
}

impl Keeper {
    /// Runs until it is told to stop, and leaves all that is finalized on disk.
    pub(crate) fn run(self) {
        let _abort = AbortOnPanic;
        let mut running = Running {
            tip: Tip::above(self.engine.catalog().coverage().last()),
            keeper: self,
            waiting: VecDeque::new(),
            backfills: Backfills::default(),
            views: BTreeMap::new(),
            causes: BTreeSet::new(),
            stepped: Instant::now(),
            flushed: Instant::now(),
            applied: None,
            followed: None,
            topped_up: None,
        };
        loop {
            let wait = running.backfills.time_left(&running.tip).unwrap_or(TICK);
            let next = || running.keeper.orders.recv_timeout(wait).ok();
            match running.waiting.pop_front().or_else(next) {
                Some(Order::Stop) => return running.stop(),
                Some(order) => running.obey(order),
                None => {}
            }
            running.do_what_is_due();
        }
    }
}

impl Running {
    fn obey(&mut self, order: Order) {
        match order {
            Order::Steps(mut steps) => {
                self.waiting.extend(self.keeper.orders.try_iter());
                let is_steps = |order: &mut Order| matches!(order, Order::Steps(_));
                while let Some(Order::Steps(more)) = self.waiting.pop_front_if(is_steps) {
                    steps.extend(more);
                }
                let (changes, _in_flight): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
                let changes = self.backfills.sift(changes, &self.tip);
                if !changes.is_empty() {
                    self.step(changes);
                }
            }
            Order::Define(views, done) => {
                self.views.retain(|name, own| {
                    !own.has_stopped()
                        && views.get(name).is_some_and(|it| it.identity == own.view.identity)
                });
                self.discard(|name| !views.contains_key(name));
                self.open(views.into_values());
                _ = done.send(());
            }
            Order::Reported(id, report) => {
                self.hear(id, report);
                self.publish(Vec::new());
            }
            Order::Filled(id, found) => {
                if let Some(view) = self.views.values_mut().find(|view| view.id == id) {
                    view.send(Task::Filled(found));
                }
                // A view that is given no task holds an old shelf, and so all that the others write.
                if self.stepped.elapsed() > TICK {
                    self.step(Vec::new());
                }
            }
            Order::Flush(done) => {
                self.flush();
                _ = done.send(());
            }
            Order::Doubt(cause, done) => {
                self.causes.insert(cause);
                self.doubt();
                self.publish(Vec::new());
                _ = done.send(());
            }
            Order::Refill(cause, done) => {
                self.refill(cause);
                _ = done.send(());
            }
            Order::Stop => {}
        }
    }

    fn do_what_is_due(&mut self) {
        if self.backfills.time_left(&self.tip) == Some(Duration::ZERO) {
            let changes = self.backfills.take();
            self.step(changes);
        }
        if self.topped_up.take_if(|at| at.elapsed() > TOP_UPS_END).is_some() {
            self.refill(Cause::TopUps);
        }
        if self.flushed.elapsed() >= FLUSH_EVERY {
            self.flush();
        }
        let views = self.views.values_mut();
        if views.fold(false, |any, view| view.recover(&self.keeper, &self.tip) | any) {
            self.doubt();
        }
        self.read_history();
        let is_newly_late =
            |view: &Runner| view.late.is_some_and(|at| at.elapsed() < LONG_PATIENCE);
        self.keeper.needs_time.store(self.views.values().any(is_newly_late), Ordering::Relaxed);
    }

    fn step(&mut self, changes: Vec<Change>) {
        self.stepped = Instant::now();
        if changes.iter().any(|change| matches!(change, Change::Apply(..))) {
            self.applied = Some(self.stepped);
        }
        let backfills = changes.iter().filter(|change| matches!(change, Change::Backfill(..)));
        if backfills.filter_map(Change::rows).any(|rows| !rows.is_whole()) {
            self.topped_up = Some(self.stepped);
            self.causes.insert(Cause::TopUps);
            self.doubt();
        }
        let shared = Arc::<[Change]>::from(&changes[..]);
        self.views.values_mut().for_each(|view| view.send(Task::Steps(shared.clone())));
        self.wait_for(Runner::is_live);
        self.feed_tables(&changes);
        self.publish(changes);
    }

    fn feed_tables(&mut self, changes: &[Change]) {
        let tables = self.keeper.engine.catalog().table_feed();
        self.followed.take_if(|at| at.elapsed() > LINGER);
        if Arc::strong_count(tables) > 1 {
            self.followed = Some(Instant::now());
        }
        for change in changes {
            let Some((rows, levels, sign)) =
                self.tip.take(change).filter(|_| self.followed.is_some())
            else {
                tables.skip();
                continue;
            };
            let delta = |&level: &Commitment| {
                Delta::new(level, self.tip.slot(level), Changes::Block(rows.clone(), sign))
            };
            levels.iter().map(delta).for_each(|delta| tables.push(delta));
        }
    }

    /// Waits for some views to finish their tasks, except those that are late already.
    fn wait_for(&mut self, is_meant: impl Fn(&Runner) -> bool) {
        let has_feed = self.applied.is_some_and(|at| at.elapsed() < LONG_PATIENCE);
        let deadline = Instant::now() + if has_feed { PATIENCE } else { LONG_PATIENCE };
        let is_awaited = |view: &Runner| view.is_busy() && view.late.is_none() && is_meant(view);
        let is_report = |order: &Order| matches!(order, Order::Reported(..));
        let (reports, others) = self.waiting.drain(..).partition::<VecDeque<_>, _>(is_report);
        let mut reports = reports.into_iter();
        self.waiting = others;
        while reports.len() > 0 || self.views.values().any(is_awaited) {
            let left = deadline.saturating_duration_since(Instant::now());
            match reports.next().or_else(|| self.keeper.orders.recv_timeout(left).ok()) {
                Some(Order::Reported(id, report)) => self.hear(id, report),
                Some(order) => self.waiting.push_back(order),
                None => {
                    let late = self.views.values_mut().filter(|view| is_awaited(view));
                    late.for_each(|view| view.late = Some(deadline));
                }
            }
        }
    }

    fn hear(&mut self, id: u64, report: Report) {
        if let Some(view) = self.views.values_mut().find(|view| view.id == id) {
            view.hear(report);
        }
    }

    fn publish(&mut self, changes: Vec<Change>) {
        let published = self.views.iter().map(|(name, own)| {
            let mut published = own.published();
            if self.causes.iter().any(|cause| cause.affects(&own.view)) {
                Arc::make_mut(&mut published).is_doubted = true;
            }
            (name.clone(), published)
        });
        self.keeper.engine.catalog().apply(changes, published.collect());
        self.views.values().for_each(Runner::announce);
    }

    /// Opens those that are not running.
    fn open(&mut self, views: impl Iterator<Item = Arc<View>>) {
        for view in views {
            let start = || Runner::start(view.clone(), &self.keeper, &self.tip);
            self.views.entry(view.name.clone()).or_insert_with(start);
        }
        self.doubt();
        self.wait_for(Runner::is_opening);
        self.publish(Vec::new());
    }

    fn discard(&self, is_meant: impl Fn(&str) -> bool) {
        if let Err(error) = self.keeper.shelves.retain(|name| !is_meant(name)) {
            tracing::warn!("cannot delete the groups of a view: {error}");
        }
    }

    /// Has the views that history is changing under begin again at the next start, unless they have by then.
    fn doubt(&self) {
        let is_meant = |view: &View| self.causes.iter().any(|cause| cause.affects(view));
        for (name, _) in self.views.iter().filter(|(_, own)| is_meant(&own.view)) {
            if let Err(error) = record::doubt(name, &self.keeper.shelves) {
                tracing::error!("cannot mark the view {name} to be filled again: {error}");
            }
        }
    }

    /// Has the views that history has changed under begin again.
    fn refill(&mut self, cause: Cause) {
        self.causes.remove(&cause);
        let meant = self.views.extract_if(.., |_, own| cause.affects(&own.view));
        let meant: Vec<_> = meant.map(|(_, own)| own.view.clone()).collect();
        self.discard(|name| meant.iter().any(|view| view.name == name));
        self.open(meant.into_iter());
    }

    fn flush(&mut self) {
        self.flushed = Instant::now();
        self.views.values_mut().for_each(|view| view.send(Task::Flush));
        self.wait_for(Runner::is_live);
        self.publish(Vec::new());
    }

    fn stop(mut self) {
        let changes = self.backfills.take();
        self.applied = None;
        self.step(changes);
        for view in self.views.values_mut() {
            view.end();
            view.late = None;
        }
        self.wait_for(|_| true);
    }

    /// Has the next slots read for the views that lack some. Those with the newest go first.
    ///
    /// The catalog has just the steps that the views have been sent, so a read does too.
    fn read_history(&mut self) {
        while self.views.values().filter(|view| view.takes_a_turn()).count() < MOST_READS {
            let wanting = self.views.values_mut().filter_map(|view| Some((view.wanted()?, view)));
            let Some((slots, own)) = wanting.max_by_key(|(slots, _)| *slots.end()) else { return };
            own.send(Task::Reading);
            let (id, name, orders) =
                (own.id, own.view.name.clone(), self.keeper.own_orders.clone());
            let read = self.keeper.engine.read_tables(own.view.clone(), slots);
            self.keeper.runtime.spawn(async move {
                let found = read.await;
                if let Err(error @ QueryError::Store(_)) = &found {
                    tracing::warn!("cannot fill the view {name} yet: {}", describe(error));
                    tokio::time::sleep(RETRY).await;
                }
                _ = orders.send(Order::Filled(id, found));
            });
        }
    }
}
