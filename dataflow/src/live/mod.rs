//! The live graph: match and render each transaction, and deliver it to subscribers.
//!
//! Chain events and subscribers' requests share one queue, so a reply and the notifications around
//! it are always in order. The queue is bounded, and a full one makes its senders wait. The graph
//! never waits for a subscriber: an [`Outlet`] must take what it is given at once.

mod delivery;
mod matching;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use slotflow_chain::ChainEvent;
use slotflow_operators::decode::Decoders;
use slotflow_operators::live::{Feed, Joint, Payload, Query, Recent, Watchlists};
use timely::communication::Allocator;
use timely::dataflow::InputHandleVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::Operator;
use timely::worker::Worker;
use tokio::sync::{mpsc, watch};

use self::delivery::Deliveries;
use self::matching::Matcher;
use crate::AbortOnPanic;

const QUEUED_INPUTS: usize = 16;

/// Names a connection, for as long as the process runs.
pub type ConnectionId = u64;

/// Names a subscription within its connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Subscription {
    pub id: u64,
    pub feed: Feed,
}

/// Something to be written to a client.
#[derive(Debug, Clone)]
pub struct Outgoing {
    /// The subscription that it is a notification of, or `None` if it is a whole reply.
    pub subscription: Option<Subscription>,
    /// Its JSON.
    pub payload: Payload,
    /// Equal for everything that one transaction or block gave rise to.
    pub cause: u64,
}

/// A client's connection.
pub trait Outlet: Send + Sync {
    /// Takes everything out of `messages`, without waiting for the client.
    fn deliver(&self, messages: &mut Vec<Outgoing>);
}

/// A change to a connection's subscriptions.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Change {
    Subscribe(Subscription, Arc<Query>),
    Unsubscribe(Subscription),
}

#[derive(Clone)]
enum Input {
    Chain(Vec<ChainEvent>),
    Connect(ConnectionId, Arc<dyn Outlet>),
    Request { connection: ConnectionId, changes: Vec<Change>, reply: Option<Payload> },
    Flush(ConnectionId, Receipt),
    Join { key: (ConnectionId, Subscription), query: Arc<Query>, joint: Joint, receipt: Receipt },
    Disconnect(ConnectionId),
    Stop,
}

/// Told when an input has been carried out, and dropped if it was not. Timely's data must be `Clone`.
type Receipt = mpsc::Sender<()>;

/// A handle on the live graph.
#[derive(Clone)]
pub struct Live {
    inputs: mpsc::Sender<Input>,
    connections: Arc<AtomicU64>,
    recent: watch::Receiver<Arc<Recent>>,
}

impl Live {
    /// Starts the graph. `sources` are the names that label its metrics.
    pub fn start(
        sources: Vec<String>,
        decoders: &Decoders,
        watchlists: &Watchlists,
    ) -> std::io::Result<Self> {
        let (inputs, queue) = mpsc::channel(QUEUED_INPUTS);
        let (tip, recent) = watch::channel(Arc::default());
        let matcher = Matcher::new(sources, decoders, watchlists, tip);
        thread::Builder::new().name("live".into()).spawn(move || run(matcher, queue))?;
        Ok(Self { inputs, connections: Arc::default(), recent })
    }

    /// Takes events of the chain.
    pub async fn feed(&self, events: Vec<ChainEvent>) {
        self.send(Input::Chain(events)).await;
    }

    /// Adds a connection.
    pub async fn connect(&self, outlet: Arc<dyn Outlet>) -> ConnectionId {
        let connection = self.connections.fetch_add(1, Ordering::Relaxed);
        self.send(Input::Connect(connection, outlet)).await;
        connection
    }

    /// Changes a connection's subscriptions, and sends the reply at the moment that they change.
    pub async fn request(
        &self,
        connection: ConnectionId,
        changes: Vec<Change>,
        reply: Option<Payload>,
    ) {
        self.send(Input::Request { connection, changes, reply }).await;
    }

    /// The tip of the chain, as the graph has it.
    pub fn recent(&self) -> watch::Receiver<Arc<Recent>> {
        self.recent.clone()
    }

    /// Waits until the connection's outlet has all that was asked for before.
    pub async fn flush(&self, connection: ConnectionId) {
        self.ask(|receipt| Input::Flush(connection, receipt)).await;
    }

    /// Takes over a stream from its replay, unless the feed has moved on. Returns whether it did.
    pub async fn join(
        &self,
        connection: ConnectionId,
        subscription: Subscription,
        query: Arc<Query>,
        joint: Joint,
    ) -> bool {
        self.ask(|receipt| Input::Join { key: (connection, subscription), query, joint, receipt })
            .await
    }

    async fn ask(&self, input: impl FnOnce(Receipt) -> Input) -> bool {
        let (receipt, mut answer) = mpsc::channel(1);
        self.send(input(receipt)).await;
        answer.recv().await.is_some()
    }

    /// Removes a connection, whose subscriptions must have been ended.
    pub async fn disconnect(&self, connection: ConnectionId) {
        self.send(Input::Disconnect(connection)).await;
    }

    /// Delivers all that has been fed, and stops the graph.
    pub async fn stop(&self) {
        self.send(Input::Stop).await;
        self.inputs.closed().await;
    }

    async fn send(&self, input: Input) {
        // Once the graph has stopped, the process is on its way out.
        _ = self.inputs.send(input).await;
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn run(mut matcher: Matcher, mut queue: mpsc::Receiver<Input>) {
    let _abort = AbortOnPanic;
    let allocator = Allocator::Thread(Default::default());
    let mut worker = Worker::new(crate::worker_config(), allocator, Some(Instant::now()));
    let deliveries = Rc::new(RefCell::new(Deliveries::default()));
    let mut input = InputHandleVec::<u64, Input>::new();
    worker.dataflow_named("Live", |scope| {
        let deliveries = deliveries.clone();
        input
            .to_stream(scope)
            .unary(Pipeline, "Match", |_, _| {
                move |inputs, output| {
                    inputs.for_each(|time, inputs| {
                        let mut routed = Vec::with_capacity(256);
                        inputs.drain(..).for_each(|input| matcher.take(input, &mut routed));
                        output.session(&time).give_container(&mut routed);
                    });
                }
            })
            .container::<Vec<_>>()
            .sink(Pipeline, "Deliver", move |(routed, _)| {
                routed.for_each(|_, routed| deliveries.borrow_mut().take(routed));
            });
    });

    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        let wait = deliveries.borrow_mut().flush_if_due();
        match queue.poll_recv(&mut Context::from_waker(&waker)) {
            Poll::Ready(None | Some(Input::Stop)) => break,
            Poll::Ready(Some(next)) => {
                let ends_block = |event: &ChainEvent| matches!(event, ChainEvent::Closed { .. });
                let advances =
                    matches!(&next, Input::Chain(events) if events.iter().any(ends_block));
                input.send_batch(&mut vec![next]);
                if advances {
                    input.advance_to(input.time() + 1);
                }
                // Operators run in order within a step, so one takes the input all the way through.
                worker.step();
            }
            Poll::Pending => _ = worker.step_or_park(wait),
        }
    }
    input.close();
    while worker.step() {}
    deliveries.borrow_mut().flush();
}
