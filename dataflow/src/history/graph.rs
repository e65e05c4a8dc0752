//! The table graph. Each block has one worker, which builds its rows.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use arrow::array::Array;
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::{Block, ChainEvent};
use slotflow_operators::rows::RowBuilder;
use slotflow_query::Catalog;
use timely::communication::WorkerGuards;
use timely::dataflow::operators::{Inspect, Probe};
use timely::dataflow::{InputHandleVec, ProbeHandle};
use timely::worker::Worker;

use super::publisher::Publisher;
use crate::AbortOnPanic;

/// The graph's time. It advances with each block event.
pub(super) type Epoch = u64;

/// The input of one epoch.
#[derive(Clone)]
pub(super) enum Work {
    Chain(ChainEvent),
    /// In place of its `Finalize`, for a block that history has no room for.
    Lose(Arc<Block>),
}

/// A worker's share of some epochs, and the epoch that follows them.
type Assignment = (Vec<(Epoch, Work)>, Epoch);

/// The running graph. Dropping it waits for it to finish what it was given.
pub(super) struct Graph {
    queues: Vec<Sender<Assignment>>,
    workers: WorkerGuards<()>,
}

impl Graph {
    pub(super) fn start(workers: usize, publisher: Arc<Publisher>) -> Result<Self, String> {
        let (queues, receivers): (Vec<_>, Vec<_>) = (0..workers).map(|_| mpsc::channel()).unzip();
        let receivers =
            parking_lot::Mutex::new(receivers.into_iter().map(Some).collect::<Vec<_>>());
        let config =
            timely::Config { worker: crate::worker_config(), ..timely::Config::process(workers) };
        let workers = timely::execute(config, move |worker| {
            let queue = receivers.lock()[worker.index()].take().expect("one queue for each worker");
            run(worker, &queue, &publisher);
        })?;
        Ok(Self { queues, workers })
    }

    /// Takes consecutive epochs.
    pub(super) fn submit(&self, epochs: Vec<(Epoch, Work)>) {
        let Some(next) = epochs.last().map(|(epoch, _)| epoch + 1) else { return };
        let mut shares = vec![Vec::new(); self.queues.len()];
        for (epoch, work) in epochs {
            let owner = match &work {
                Work::Chain(event) => event.block().map_or(0, |block| block.slot()),
                Work::Lose(block) => block.slot(),
            };
            shares[(owner % self.queues.len() as u64) as usize].push((epoch, work));
        }
        for (queue, share) in self.queues.iter().zip(shares) {
            queue.send((share, next)).expect("workers run until their queues close");
        }
        self.wake();
    }

    fn wake(&self) {
        self.workers.guards().iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.queues.clear();
        self.wake();
    }
}

fn run(worker: &mut Worker, queue: &Receiver<Assignment>, publisher: &Arc<Publisher>) {
    let _abort = AbortOnPanic;
    let (mut input, probe) = (InputHandleVec::<Epoch, (Epoch, Work)>::new(), ProbeHandle::new());
    worker.dataflow_named("Tables", |scope| {
        let (mut builder, publisher) = (RowBuilder::default(), publisher.clone());
        let build = move |(epoch, work): &(Epoch, Work)| {
            if let Work::Chain(ChainEvent::Apply(block) | ChainEvent::Backfill(block)) = work {
                publisher
                    .rows_built(*epoch, build_rows(&mut builder, block, &publisher.catalog).into());
            }
        };
        input.to_stream(scope).inspect(build).probe_with(&probe);
    });

    loop {
        match queue.try_recv() {
            Ok((mut works, next)) => {
                input.send_batch(&mut works);
                input.advance_to(next);
                worker.step();
            }
            Err(TryRecvError::Disconnected) if !probe.less_than(input.time()) => return,
            Err(_) => _ = worker.step_or_park(None),
        }
        let frontier = probe.with_frontier(|frontier| frontier.first().copied());
        publisher.worker_reached(worker.index(), frontier.unwrap_or(Epoch::MAX));
    }
}

fn build_rows(builder: &mut RowBuilder, block: &Block, catalog: &Catalog) -> BlockRows {
    let rows = builder.build(block, &catalog.decoders.current());
    catalog.directory.notice(&rows);
    let names = &rows[Table::Instructions]["name"];
    metrics::counter!("slotflow_instructions_total").increment(names.len() as u64);
    metrics::counter!("slotflow_undecoded_instructions_total").increment(names.null_count() as u64);
    let causes = &rows[Table::Transactions]["malformed"];
    let malformed = causes.len() - causes.null_count();
    metrics::counter!("slotflow_malformed_transactions_total").increment(malformed as u64);
    rows
}
