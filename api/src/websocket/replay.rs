//! Feeds a stream from history and then from the tip, until it can join the live feed.
//!
//! A replay goes at its client's pace, and holds nothing of the store while it waits. Its work is
//! done off the live graph, which only takes the subscription over once it is exactly at the head.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use slotflow_chain::{Block, Commitment, Slot, describe};
use slotflow_dataflow::live::{Change, ConnectionId, Outgoing, Outlet, Subscription};
use slotflow_operators::live::{Cursor, OffChain, Query, Recent, Replay, Start};
use slotflow_query::QueryError;
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::outbox::Outbox;
use crate::Services;

/// How often it looks whether history has caught up with the tip.
const POLL: Duration = Duration::from_millis(20);
/// How long it keeps trying a store that cannot be read.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);
const MESSAGES_AT_ONCE: usize = 1000;

/// Half of the cores at most are replaying, whatever the number of clients.
static WORKERS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});

/// Where a subscriber asks to begin.
#[derive(Debug)]
pub(super) enum Origin {
    Now,
    Slot(Slot),
    Time(i64),
    Cursor(Cursor),
}

/// A subscription that does not simply follow the live feed.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) subscription: Subscription,
    pub(super) commitment: Commitment,
    pub(super) query: Arc<Query>,
    pub(super) from: Origin,
    pub(super) to_slot: Option<Slot>,
}

/// Why a subscription ends early.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    OffChain(#[from] OffChain),
    #[error(transparent)]
    History(#[from] QueryError),
    #[error("the chain is past `toSlot`: give `fromSlot` to replay history")]
    Passed,
}

/// How a replay ended well.
enum Outcome {
    Joined,
    Over,
}

/// The connection that replays are for.
pub(super) struct Client {
    pub(super) services: Arc<Services>,
    pub(super) connection: ConnectionId,
    pub(super) outbox: Arc<Outbox>,
    /// Its replays take turns, so that a client that stops reading holds one round of messages.
    pub(super) turn: Mutex<()>,
}

/// A connection's replays, each a task.
pub(super) struct Replays {
    client: Arc<Client>,
    tasks: HashMap<u64, AbortOnDropHandle<()>>,
    report: mpsc::UnboundedSender<(u64, Result<Outcome, Failure>)>,
    reports: mpsc::UnboundedReceiver<(u64, Result<Outcome, Failure>)>,
}

impl Replays {
    pub(super) fn new(client: Client) -> Self {
        let (report, reports) = mpsc::unbounded_channel();
        Self { client: Arc::new(client), tasks: HashMap::new(), report, reports }
    }

    pub(super) fn start(&mut self, request: Request) {
        let (id, client, report) =
            (request.subscription.id, self.client.clone(), self.report.clone());
        let task = tokio::spawn(async move { _ = report.send((id, client.replay(request).await)) });
        self.tasks.insert(id, AbortOnDropHandle::new(task));
    }

    /// The next subscription to end by itself, with the reason if it failed.
    pub(super) async fn next_end(&mut self) -> (u64, Option<String>) {
        loop {
            let (id, outcome) = self.reports.recv().await.expect("it holds a sender");
            self.tasks.remove(&id);
            match outcome {
                Ok(Outcome::Joined) => {}
                Ok(Outcome::Over) => return (id, None),
                Err(failure) => {
                    tracing::warn!("a replay failed: {}", describe(&failure));
                    return (id, Some(failure.to_string()));
                }
            }
        }
    }

    /// Stops the replays that `changes` end. They then neither send nor join the live feed.
    pub(super) async fn stop(&mut self, changes: &[Change]) {
        for change in changes {
            if let Change::Unsubscribe(Subscription { id, .. }) = change
                && let Some(task) = self.tasks.remove(id)
            {
                task.abort();
                _ = task.await;
            }
        }
    }

    pub(super) async fn stop_all(&mut self) {
        self.tasks.values().for_each(AbortOnDropHandle::abort);
        futures::future::join_all(self.tasks.drain().map(|(_, task)| task)).await;
    }
}

impl Client {
    async fn replay(&self, request: Request) -> Result<Outcome, Failure> {
        let Request { subscription, commitment, query, from, to_slot } = request;
        let live = &self.services.live;
        let mut tips = live.recent();
        let start = self.start(from, commitment, to_slot).await?;
        let mut replay =
            Replay::new(query.clone(), commitment == Commitment::Processed, start, to_slot);
        if self.services.engine.is_some() && !self.services.filter.keep.is_complete() {
            replay.announce_partial();
        }
        // The subscription's id must reach the client before anything that is sent under it.
        live.flush(self.connection).await;
        let mut failing_since = None;
        loop {
            let turn = self.turn.lock().await;
            self.send(subscription, &mut replay).await;
            let worker = WORKERS.acquire().await;
            let (wanted, tip) = (replay.wants(), tips.borrow_and_update().clone());
            let (stored, reach) = match self.history(wanted).await {
                Err(error @ QueryError::Store(_))
                    if failing_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE =>
                {
                    tracing::debug!("a replay is waiting: {}", describe(&error));
                    drop((worker, turn));
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
                read => read?,
            };
            failing_since = None;
            let is_tip = stored.is_empty();
            if is_tip
                && self.services.engine.is_some()
                && tip.dropped_to() >= Some(wanted)
                && tip.dropped_to() > reach
            {
                drop((worker, turn, tip));
                tokio::time::sleep(POLL).await;
                continue;
            }
            let (blocks, finalized) = match stored.last().map(|block| block.slot()) {
                None => (from_tip(&tip, commitment, wanted), tip.head(Commitment::Finalized)),
                last => (stored, last),
            };
            drop(tip);
            let round =
                tokio::task::spawn_blocking(move || (replay.take(&blocks, finalized), replay));
            let took_all;
            (took_all, replay) = round.await.map_err(|_| QueryError::Crashed)?;
            drop(worker);
            self.send(subscription, &mut replay).await;
            drop(turn);

            let joint = replay.joint(finalized).filter(|_| is_tip && matches!(took_all, Ok(true)));
            took_all?;
            if replay.is_over() {
                return Ok(Outcome::Over);
            }
            if let Some(joint) = joint
                && live.join(self.connection, subscription, query.clone(), joint).await
            {
                return Ok(Outcome::Joined);
            }
            if is_tip && replay.wants() >= wanted && tips.changed().await.is_err() {
                // The server is stopping, and will say so.
                std::future::pending().await
            }
        }
    }

    async fn start(
        &self,
        from: Origin,
        commitment: Commitment,
        to_slot: Option<Slot>,
    ) -> Result<Start, Failure> {
        let engine = self.services.engine.as_ref();
        let after = |slot: Option<Slot>| slot.map_or(0, |slot| slot.saturating_add(1));
        Ok(match from {
            Origin::Slot(slot) => Start::Slot(slot),
            Origin::Cursor(cursor) => Start::After(cursor),
            Origin::Time(time) => match engine {
                Some(engine) => Start::Time(after(engine.last_slot_before(time).await?), time),
                None => Start::Time(0, time),
            },
            Origin::Now => {
                let stored = engine.and_then(|engine| engine.catalog().heads().finalized);
                let mut tips = self.services.live.recent();
                let head = tips.borrow().head(commitment).max(stored);
                if head >= to_slot {
                    return Err(Failure::Passed);
                }
                let first = |tip: &Arc<Recent>| {
                    tip.blocks(Commitment::Processed).next().map(|block| block.slot())
                };
                let first = match head {
                    None => tips
                        .wait_for(|tip| first(tip).is_some())
                        .await
                        .ok()
                        .and_then(|tip| first(&tip)),
                    Some(_) => None,
                };
                Start::Slot(first.unwrap_or(after(head)))
            }
        })
    }

    async fn history(&self, from: Slot) -> Result<(Vec<Arc<Block>>, Option<Slot>), QueryError> {
        match &self.services.engine {
            Some(engine) => engine.blocks(from).await,
            None => Ok(Default::default()),
        }
    }

    async fn send(&self, subscription: Subscription, replay: &mut Replay) {
        let mut messages = replay.messages().into_iter();
        while messages.len() > 0 {
            self.outbox.room().await;
            let address =
                |(payload, cause)| Outgoing { subscription: Some(subscription), payload, cause };
            self.outbox
                .deliver(&mut messages.by_ref().take(MESSAGES_AT_ONCE).map(address).collect());
        }
    }
}

fn from_tip(tip: &Recent, commitment: Commitment, from: Slot) -> Vec<Arc<Block>> {
    tip.blocks(commitment).filter(|block| block.slot() >= from).cloned().collect()
}
