//! Gathers what the workers make of each epoch, and hands whole epochs to the views in order.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;
use slotflow_chain::ChainEvent;
use slotflow_chain::tables::BlockRows;
use slotflow_query::{Catalog, Change};
use slotflow_sinks::journal::Entry;
use tokio::sync::OwnedSemaphorePermit;

use super::graph::{Epoch, Work};
use crate::views::Order;

/// One epoch on its way through the graph.
pub(super) struct Step {
    work: Work,
    entry: Option<Entry>,
    rows: Option<Arc<BlockRows>>,
    in_flight: Option<OwnedSemaphorePermit>,
}

impl Step {
    pub(super) fn new(
        work: Work,
        entry: Option<Entry>,
        in_flight: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self { work, entry, rows: None, in_flight }
    }

    fn finish(self) -> (Change, Option<OwnedSemaphorePermit>) {
        let change = match (self.work, self.entry, self.rows) {
            (Work::Lose(_), ..) => Change::Lose,
            (Work::Chain(ChainEvent::Apply(block)), _, Some(rows)) => {
                Change::Apply(block.header.clone(), rows)
            }
            (Work::Chain(ChainEvent::Undo(_)), ..) => Change::Undo,
            (Work::Chain(ChainEvent::Confirm(_)), ..) => Change::Confirm,
            (Work::Chain(ChainEvent::Finalize(_)), Some(entry), _) => Change::Finalize(entry),
            (Work::Chain(ChainEvent::Backfill(_)), Some(entry), Some(rows)) => {
                Change::Backfill(entry, rows)
            }
            _ => unreachable!("a complete epoch has its rows and its journal entry"),
        };
        (change, self.in_flight)
    }
}

struct State {
    steps: BTreeMap<Epoch, Step>,
    next_epoch: Epoch,
    /// For each worker, the first epoch that it has not finished.
    frontiers: Vec<Epoch>,
}

pub(super) struct Publisher {
    state: Mutex<State>,
    pub(super) catalog: Arc<Catalog>,
    views: mpsc::Sender<Order>,
}

impl Publisher {
    pub(super) fn new(catalog: Arc<Catalog>, workers: usize, views: mpsc::Sender<Order>) -> Self {
        let state = State { steps: BTreeMap::new(), next_epoch: 0, frontiers: vec![0; workers] };
        Self { state: Mutex::new(state), catalog, views }
    }

    /// Gives a step the next epoch, and returns its input for the graph.
    pub(super) fn expect(&self, step: Step) -> (Epoch, Work) {
        let mut state = self.state.lock();
        let (epoch, work) = (state.next_epoch, step.work.clone());
        state.next_epoch += 1;
        state.steps.insert(epoch, step);
        (epoch, work)
    }

    pub(super) fn rows_built(&self, epoch: Epoch, rows: Arc<BlockRows>) {
        let mut state = self.state.lock();
        state.steps.get_mut(&epoch).expect("an epoch is published only when complete").rows =
            Some(rows);
    }

    /// Notes a worker's progress, and publishes the epochs that every worker has finished.
    pub(super) fn worker_reached(&self, worker: usize, frontier: Epoch) {
        let mut state = self.state.lock();
        state.frontiers[worker] = frontier;
        let complete = ..state.frontiers.iter().copied().fold(frontier, Epoch::min);
        let steps: Vec<_> =
            state.steps.extract_if(complete, |_, _| true).map(|(_, step)| step.finish()).collect();
        if !steps.is_empty() {
            _ = self.views.send(Order::Steps(steps));
        }
    }
}
