//! The table graph.
//!
//! Each block has one worker, which builds its rows and reduces them to a partial aggregate. That
//! is added to a commitment's collection when the block reaches the commitment, and subtracted if
//! the block is undone. Only partial aggregates are exchanged between workers.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use arrow::array::Array;
use differential_dataflow::AsCollection;
use differential_dataflow::operators::CountTotal;
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, ChainEvent, Commitment, Slot};
use slotflow_operators::activity::{self, Counts};
use slotflow_operators::rows::RowBuilder;
use slotflow_query::ViewChange;
use timely::communication::WorkerGuards;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::Operator;
use timely::dataflow::{InputHandleVec, ProbeHandle};
use timely::worker::Worker;

use super::publisher::Publisher;
use crate::AbortOnPanic;

/// The graph's time. It advances with each block event, so an undo is a later retraction.
pub(super) type Epoch = u64;

type Partial = Vec<(String, Counts)>;

/// The input of one epoch.
#[derive(Clone)]
pub(super) enum Work {
    Chain(ChainEvent),
    /// In place of its `Finalize`, for a block that history has no room for.
    Lose(Arc<Block>),
    /// The counts of the history that was there at the start.
    Fill(Partial),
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
                Work::Fill(_) => 0,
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
        let (mut blocks, publisher) = (Blocks::new(publisher.clone()), publisher.clone());
        input
            .to_stream(scope)
            .unary(Pipeline, "BuildRows", |_, _| {
                move |input, output| {
                    input.for_each(|time, works| {
                        let mut updates = Vec::new();
                        works
                            .drain(..)
                            .for_each(|(epoch, work)| blocks.take(epoch, work, &mut updates));
                        output.session(&time).give_container(&mut updates);
                    });
                }
            })
            .container::<Vec<_>>()
            .as_collection()
            .count_total()
            .inspect(move |(((commitment, program), counts), epoch, diff)| {
                let (commitment, program, counts) = (*commitment, String::clone(program), *counts);
                publisher.view_changed(
                    *epoch,
                    ViewChange { commitment, program, counts, enters: *diff > 0 },
                );
            })
            .probe_with(&probe);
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

/// The `BuildRows` operator.
struct Blocks {
    builder: RowBuilder,
    /// For each of this worker's applied blocks, its partial aggregate and its commitment.
    applied: HashMap<Slot, (Partial, Commitment)>,
    publisher: Arc<Publisher>,
}

type Update = ((Commitment, String), Epoch, Counts);

impl Blocks {
    fn new(publisher: Arc<Publisher>) -> Self {
        Self { builder: RowBuilder::default(), applied: HashMap::new(), publisher }
    }

    fn take(&mut self, epoch: Epoch, work: Work, updates: &mut Vec<Update>) {
        let mut add = |partial: &Partial, commitments: &[Commitment], sign: i64| {
            for (program, (instructions, transactions, failed)) in partial {
                let counts = (sign * instructions, sign * transactions, sign * failed);
                updates.extend(
                    commitments.iter().map(|&level| ((level, program.clone()), epoch, counts)),
                );
            }
        };
        const APPLIED: &str = "the sequencer applies a block before anything else";
        match work {
            Work::Fill(partial) => add(&partial, &Commitment::ALL, 1),
            Work::Chain(ChainEvent::Backfill(block)) => {
                add(&self.build(epoch, &block), &Commitment::ALL, 1)
            }
            Work::Chain(ChainEvent::Apply(block)) => {
                let partial = self.build(epoch, &block);
                add(&partial, &[Commitment::Processed], 1);
                self.applied.insert(block.slot(), (partial, Commitment::Processed));
            }
            Work::Chain(ChainEvent::Confirm(block)) => {
                let (partial, level) = self.applied.get_mut(&block.slot()).expect(APPLIED);
                *level = Commitment::Confirmed;
                add(partial, &[Commitment::Confirmed], 1);
            }
            Work::Chain(ChainEvent::Finalize(block)) => {
                let (partial, _) = self.applied.remove(&block.slot()).expect(APPLIED);
                add(&partial, &[Commitment::Finalized], 1);
            }
            Work::Chain(ChainEvent::Undo(block)) | Work::Lose(block) => {
                let (partial, level) = self.applied.remove(&block.slot()).expect(APPLIED);
                add(&partial, &Commitment::ALL[..=level as usize], -1);
            }
            Work::Chain(
                ChainEvent::Seen { .. } | ChainEvent::Closed { .. } | ChainEvent::Wanted { .. },
            ) => {}
        }
    }

    fn build(&mut self, epoch: Epoch, block: &Block) -> Partial {
        let catalog = &self.publisher.catalog;
        let rows = self.builder.build(block, &catalog.decoders.current());
        catalog.directory.notice(&rows);
        let names = &rows[Table::Instructions]["name"];
        metrics::counter!("slotflow_instructions_total").increment(names.len() as u64);
        metrics::counter!("slotflow_undecoded_instructions_total")
            .increment(names.null_count() as u64);
        let causes = &rows[Table::Transactions]["malformed"];
        let malformed = causes.len() - causes.null_count();
        metrics::counter!("slotflow_malformed_transactions_total").increment(malformed as u64);
        let partial = activity::count(&rows[Table::Instructions]);
        self.publisher.rows_built(epoch, rows.into());
        partial
    }
}
