//! Feeds a stream from history and then from the tip, until it can join the live feed.
//!
//! A replay goes at its client's pace, and holds nothing of the store while it waits. Its work is
//! done off the live graph, which only takes the subscription over once it is exactly at the head.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use slotflow_chain::{Block, Commitment, Slot, describe};
use slotflow_dataflow::live::{ConnectionId, Outgoing, Outlet, Subscription};
use slotflow_operators::live::{OffChain, Recent, Replay, Span};
use slotflow_query::{Engine, MOST_ADDRESSES, QueryError};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout_at};

use super::outbox::Outbox;
use super::replays::Request;
use crate::Services;

/// How long it keeps trying a history that cannot be read, or that lacks what the tip has let go.
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(200);
const MESSAGES_AT_ONCE: usize = 1000;

/// Half of the cores at most are replaying history, whatever the number of clients.
static WORKERS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2)))
});

/// Why a subscription ends early.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    OffChain(#[from] OffChain),
    #[error(transparent)]
    History(#[from] QueryError),
    #[error("history has not been readable for {} seconds: see /health, and resume later", PATIENCE.as_secs())]
    Unavailable,
    #[error("the chain is past `toSlot`: give `fromSlot` to replay history")]
    Passed,
}

/// How a replay ended well.
pub(super) enum Outcome {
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

/// What a replay is given next.
enum Round {
    History(Vec<Arc<Block>>, SemaphorePermit<'static>),
    Tip,
    /// History has no more blocks, and should have up to this slot.
    Gap(Slot),
}

impl Client {
    pub(super) async fn replay(&self, request: Request) -> Result<Outcome, Failure> {
        let Request { subscription, commitment, query, mut span, has_start } = request;
        let Services { live, engine, filter, decoders, watchlists, .. } = &*self.services;
        self.find_start(&mut span, has_start, commitment).await?;
        let is_partial = has_start && engine.is_some() && !filter.keep.is_complete();
        let mut replay = Replay::new(
            query.clone(),
            commitment,
            span,
            is_partial,
            decoders.clone(),
            watchlists.clone(),
        );
        let mut tips = live.recent();
        // The subscription's id must reach the client before anything that is sent under it.
        live.flush(self.connection).await;
        loop {
            let turn = self.turn.lock().await;
            self.send(subscription, &mut replay).await;
            let (wanted, tip) = (replay.wants(), tips.borrow_and_update().clone());
            let round = match engine {
                Some(engine) if !tip.has_all_from(wanted) => {
                    let addresses = query.addresses(&watchlists.current(), MOST_ADDRESSES);
                    read(engine, &tip, wanted, &addresses.map(Arc::from)).await?
                }
                _ => Round::Tip,
            };
            let is_tip = matches!(round, Round::Tip);
            let (blocks, finalized, worker) = match round {
                Round::History(blocks, worker) => {
                    let last = blocks.last().map(|last| last.slot());
                    (blocks, last, Some(worker))
                }
                Round::Tip => {
                    let blocks = tip.blocks(commitment).filter(|block| block.slot() >= wanted);
                    (blocks.cloned().collect(), tip.head(Commitment::Finalized), None)
                }
                Round::Gap(last) => {
                    replay.take_gap(last);
                    Default::default()
                }
            };
            drop(tip);
            let is_from_history = worker.is_some();
            let work =
                tokio::task::spawn_blocking(move || (replay.take(&blocks, finalized), replay));
            let took_all;
            (took_all, replay) = work.await.map_err(|_| QueryError::Crashed)?;
            drop(worker);
            let has_moved = self.send(subscription, &mut replay).await;
            drop(turn);

            if took_all?
                && let Some(joint) = replay.joint(finalized).filter(|_| is_tip)
                && live.join(self.connection, subscription, query.clone(), joint).await
            {
                return Ok(Outcome::Joined);
            }
            if replay.is_over() {
                return Ok(Outcome::Over);
            }
            if !(is_from_history || has_moved) && tips.changed().await.is_err() {
                // The server is stopping, and will say so.
                std::future::pending().await
            }
        }
    }

    /// Moves the span's first slot up to its time, or to the head if it has no start.
    async fn find_start(
        &self,
        span: &mut Span,
        has_start: bool,
        commitment: Commitment,
    ) -> Result<(), Failure> {
        let engine = self.services.engine.as_ref();
        let after = |slot: Option<Slot>| slot.map_or(0, |slot| slot.saturating_add(1));
        if let Some((engine, time)) = engine.zip(span.from_time).filter(|_| span.after.is_none()) {
            let _worker = WORKERS.acquire().await;
            let found = timeout_at(Instant::now() + PATIENCE, engine.last_slot_before(time)).await;
            span.from_slot = after(found.map_err(|_| Failure::Unavailable)??);
        } else if !has_start {
            let mut tips = self.services.live.recent();
            let head = tips
                .borrow()
                .head(commitment)
                .max(engine.and_then(|engine| engine.catalog().heads().finalized));
            if head >= span.to_slot {
                return Err(Failure::Passed);
            }
            let first = |tip: &Arc<Recent>| {
                tip.blocks(Commitment::Processed).next().map(|block| block.slot())
            };
            let first = match head {
                None => {
                    tips.wait_for(|tip| first(tip).is_some()).await.ok().and_then(|tip| first(&tip))
                }
                Some(_) => None,
            };
            span.from_slot = first.unwrap_or(after(head));
        }
        Ok(())
    }

    /// Returns whether there was anything to send.
    async fn send(&self, subscription: Subscription, replay: &mut Replay) -> bool {
        let mut messages = replay.messages().into_iter();
        let any = messages.len() > 0;
        while messages.len() > 0 {
            self.outbox.room().await;
            let address =
                |(payload, cause)| Outgoing { subscription: Some(subscription), payload, cause };
            self.outbox
                .deliver(&mut messages.by_ref().take(MESSAGES_AT_ONCE).map(address).collect());
        }
        any
    }
}

/// What follows from the slot `wanted` on, which is not all in `tip`.
async fn read(
    engine: &Engine,
    tip: &Recent,
    wanted: Slot,
    addresses: &Option<Arc<[String]>>,
) -> Result<Round, Failure> {
    let mut deadline = None;
    loop {
        let worker = WORKERS.acquire().await.expect("it is never closed");
        let deadline = *deadline.get_or_insert(Instant::now() + PATIENCE);
        let read = timeout_at(deadline, engine.blocks(wanted, addresses.clone())).await;
        match read.map_err(|_| Failure::Unavailable)? {
            Ok((blocks, _)) if !blocks.is_empty() => return Ok(Round::History(blocks, worker)),
            // The tip has let go of blocks that are still on their way to history.
            Ok((_, reach)) if tip.dropped_to() >= Some(wanted) && tip.dropped_to() > reach => {}
            Ok((_, Some(reach)))
                if reach >= wanted && tip.head(Commitment::Processed) < Some(wanted) =>
            {
                return Ok(Round::Gap(reach));
            }
            Ok(_) => return Ok(Round::Tip),
            Err(error @ QueryError::Store(_)) => {
                tracing::debug!("a replay is waiting: {}", describe(&error))
            }
            Err(error) => return Err(error.into()),
        }
        drop(worker);
        sleep(RETRY).await;
        if Instant::now() >= deadline {
            return Err(Failure::Unavailable);
        }
    }
}
