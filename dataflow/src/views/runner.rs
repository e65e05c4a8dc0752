//! The thread of one view, as the keeper sees it: the tasks that it has yet to do, and its last report.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slotflow_chain::{Slot, describe};
use slotflow_query::Change;
use slotflow_query::views::{Feed, Published, Status, View};

use super::maintained::{Maintained, Start};
use super::record::Saved;
use super::tip::Tip;
use super::{Fault, Found, Keeper, Order, STACK};
use crate::AbortOnPanic;

/// A view that has more than this to do is opened again, and reads what it lacks from history.
const MOST_QUEUED: usize = 256 << 20;
/// What any task counts for at the least.
const TASK_BYTES: usize = 64 << 10;
/// Retention waits for a view that is catching up, and cannot do so for ever.
const LONGEST_LAG: Duration = Duration::from_secs(3600);
const LONGEST_TURN: Duration = Duration::from_secs(5);
const FEED_BYTES: usize = 12 << 20;

pub(super) enum Task {
    Steps(Arc<[Change]>),
    /// The slots that it wants are being read, as they are after the steps so far.
    Reading,
    Filled(Found),
    Flush,
    End,
}

/// What a view says when it has opened, and after each task.
pub(crate) enum Report {
    /// With the slots to read for it next.
    Done(Arc<Published>, Option<RangeInclusive<Slot>>),
    Stopped(String),
}

/// A task that has not been reported on.
#[derive(Default)]
struct Queued {
    blocks: u64,
    bytes: usize,
    ends_read: bool,
}

pub(super) struct Runner {
    pub(super) id: u64,
    pub(super) view: Arc<View>,
    /// When it was waited for in vain, or had much to do, if it has not caught up since.
    pub(super) late: Option<Instant>,
    tasks: Sender<Task>,
    queued: VecDeque<Queued>,
    published: Arc<Published>,
    wanted: Option<RangeInclusive<Slot>>,
    is_opening: bool,
    /// Since when slots are being read for it, or worked out.
    reading: Option<Instant>,
    /// Since when it has not kept up, if it has had to be opened again.
    lagging: Option<Instant>,
    /// Has the thread pass over the tasks that are left.
    is_ending: Arc<AtomicBool>,
    may_write: Arc<Mutex<bool>>,
}

impl Runner {
    pub(super) fn start(view: Arc<View>, keeper: &Keeper, tip: &Tip) -> Self {
        let history = keeper.engine.catalog().coverage();
        let ((tasks, queue), feed) = (mpsc::channel(), Feed::new(FEED_BYTES));
        let status = Status::Filling { slots_done: 0, slots_left: 0 };
        let mut runner = Self {
            id: feed.id,
            view: view.clone(),
            late: None,
            tasks,
            queued: [Queued::default()].into(),
            published: Published::empty(view.clone(), status, feed.clone()).into(),
            wanted: None,
            is_opening: true,
            reading: None,
            lagging: None,
            is_ending: Arc::default(),
            may_write: Mutex::new(true).into(),
        };
        let (id, orders, is_ending) =
            (runner.id, keeper.own_orders.clone(), runner.is_ending.clone());
        let spawn = || -> Result<_, Fault> {
            let start = Start {
                saved: Saved::find(&view, &keeper.shelves, &history)?,
                view,
                feed,
                history,
                tip: tip.clone(),
                shelves: keeper.shelves.clone(),
                may_write: runner.may_write.clone(),
                most_bytes: keeper.most_bytes,
            };
            let run = move || {
                let _abort = AbortOnPanic;
                let report = |report| _ = orders.send(Order::Reported(id, report));
                if let Err(fault) = work(start, &queue, &is_ending, report) {
                    report(Report::Stopped(describe(&fault)));
                }
            };
            Ok(std::thread::Builder::new().name("views".into()).stack_size(STACK).spawn(run)?)
        };
        if let Err(fault) = spawn() {
            runner.hear(Report::Stopped(describe(&fault)));
        }
        runner
    }

    pub(super) fn send(&mut self, task: Task) {
        let mut queued = Queued { bytes: TASK_BYTES, ..Queued::default() };
        match &task {
            Task::Steps(changes) => {
                for rows in changes.iter().filter_map(Change::rows) {
                    (queued.blocks, queued.bytes) = (queued.blocks + 1, queued.bytes + rows.size());
                }
            }
            Task::Reading => self.reading = Some(Instant::now()),
            Task::Filled(_) => queued.ends_read = true,
            Task::Flush | Task::End => {}
        }
        let bytes: usize = self.queued.iter().map(|task| task.bytes).sum();
        if bytes > MOST_QUEUED / 4 {
            self.late.get_or_insert_with(Instant::now);
        }
        if bytes > MOST_QUEUED && !self.is_ending() {
            tracing::warn!("the view {} cannot keep up, so it will read history", self.view.name);
            self.lagging.get_or_insert_with(Instant::now);
            self.end();
        }
        if !self.is_ending() {
            self.queued.push_back(queued);
            _ = self.tasks.send(task);
        } else if let Some(end) = self.queued.back_mut() {
            end.blocks += queued.blocks;
        }
    }

    /// Has it put on disk what it has worked out so far, and do no more.
    pub(super) fn end(&mut self) {
        if !self.is_ending.swap(true, Ordering::Relaxed) {
            self.queued.push_back(Queued::default());
            _ = self.tasks.send(Task::End);
        }
    }

    pub(super) fn hear(&mut self, report: Report) {
        if self.has_stopped() {
            return;
        }
        if self.queued.pop_front().is_some_and(|task| task.ends_read) {
            self.reading = None;
        }
        match report {
            Report::Done(published, wanted) => (self.published, self.wanted) = (published, wanted),
            Report::Stopped(why) => {
                tracing::error!("the view {} has stopped: {why}", self.view.name);
                let feed = self.published.feed.clone();
                feed.end();
                self.published =
                    Published::empty(self.view.clone(), Status::Stopped(why), feed).into();
                // That ends its thread, if it is still there.
                self.tasks = mpsc::channel().0;
                self.queued.clear();
                (self.wanted, self.reading) = (None, None);
                self.is_ending.store(true, Ordering::Relaxed);
            }
        }
        self.is_opening = false;
        self.late = self.late.filter(|_| self.is_busy());
        if self.published().status == Status::Live {
            self.lagging = None;
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.queued.is_empty()
    }

    pub(super) fn is_opening(&self) -> bool {
        self.is_opening
    }

    pub(super) fn is_live(&self) -> bool {
        self.published.status == Status::Live
    }

    pub(super) fn has_stopped(&self) -> bool {
        matches!(self.published.status, Status::Stopped(_))
    }

    fn is_ending(&self) -> bool {
        self.is_ending.load(Ordering::Relaxed)
    }

    /// Opens it again if it was given up on and has ended, and returns whether it did. If that has
    /// not helped, stops it.
    pub(super) fn recover(&mut self, keeper: &Keeper, tip: &Tip) -> bool {
        let Some(since) = self.lagging.filter(|_| !self.has_stopped()) else { return false };
        if since.elapsed() > LONGEST_LAG {
            self.hear(Report::Stopped(Fault::Slow.to_string()));
        } else if self.is_ending() && !self.is_busy() {
            *self = Self::start(self.view.clone(), keeper, tip);
            self.lagging = Some(since);
            return true;
        }
        false
    }

    /// Whether it counts among the few views that are read for at once.
    pub(super) fn takes_a_turn(&self) -> bool {
        self.reading.is_some_and(|since| since.elapsed() < LONGEST_TURN)
    }

    /// The slots to read for it next.
    pub(super) fn wanted(&self) -> Option<RangeInclusive<Slot>> {
        self.wanted.clone().filter(|_| self.reading.is_none() && !self.is_ending())
    }

    /// The view after all the steps that there have been.
    pub(super) fn published(&self) -> Arc<Published> {
        if !self.is_live() || !(self.is_busy() || self.is_ending()) {
            return self.published.clone();
        }
        let blocks = self.queued.iter().map(|task| task.blocks).sum();
        Published { status: Status::Behind { blocks }, ..Published::clone(&self.published) }.into()
    }

    /// Lets its subscribers take what it has reported.
    pub(super) fn announce(&self) {
        self.published.feed.announce(self.published.deltas);
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        // The thread may go on for long, and the shelf may by then be another's.
        *self.may_write.lock() = false;
        self.is_ending.store(true, Ordering::Relaxed);
        self.published.feed.end();
    }
}

fn work(
    start: Start,
    tasks: &Receiver<Task>,
    is_ending: &AtomicBool,
    report: impl Fn(Report),
) -> Result<(), Fault> {
    let mut view = Maintained::open(start)?;
    let done = |view: &mut Maintained| report(Report::Done(view.published().into(), view.wanted()));
    done(&mut view);
    for task in tasks {
        match task {
            Task::End => view.flush()?,
            _ if is_ending.load(Ordering::Relaxed) => {}
            Task::Steps(changes) => view.take(&changes)?,
            Task::Reading => view.is_read_whole = true,
            Task::Filled(found) => view.fill(found)?,
            Task::Flush => view.flush()?,
        }
        done(&mut view);
        if !is_ending.load(Ordering::Relaxed) && view.has_much_to_flush() {
            view.flush()?;
        }
    }
    Ok(())
}
