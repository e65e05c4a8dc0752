//! One part of a view as a differential dataflow, which is run an epoch at a time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::VecCollection;
use differential_dataflow::consolidation::consolidate;
use differential_dataflow::input::InputSession;
use slotflow_operators::groups::{Bytes, Reducer, pack, take_values, unpack};
use slotflow_query::views::{Part, Update, View};
use timely::communication::Allocator;
use timely::communication::allocator::Thread;
use timely::dataflow::ProbeHandle;
use timely::progress::ChangeBatch;
use timely::worker::Worker;

use super::Fault;

/// What differential keeps for an update besides its bytes, in an operator's input and its output.
const OVERHEAD: i64 = 200;
/// Distinct values that are kept one by one take about so many times their size in a state.
const VALUE_LEVELS: i64 = 3;

type Groups<'scope> = VecCollection<'scope, u64, (Bytes, Bytes), i64>;

pub(super) struct Stage {
    /// The second is the right side of a join.
    inputs: [InputSession<u64, (Bytes, Bytes), i64>; 2],
    /// What they are given when the epoch ends. Updates that cancel take no room until then.
    pending: [ChangeBatch<(Bytes, Bytes)>; 2],
    output: Rc<RefCell<Vec<Update>>>,
    probe: ProbeHandle<u64>,
    worker: Worker,
    levels: i64,
    /// Roughly what it holds.
    pub(super) bytes: i64,
}

impl Stage {
    /// Groups are merged within each number of `buckets` in turn, and then whole, so that an update
    /// costs a bucket and not all that has its key.
    pub(super) fn new(view: &Arc<View>, part: usize, buckets: &[u64]) -> Result<Self, Fault> {
        let mut worker =
            Worker::new(crate::worker_config(), Allocator::Thread(Thread::default()), None);
        let (mut inputs, probe) = ([InputSession::new(), InputSession::new()], ProbeHandle::new());
        let (output, no_match) = (Rc::new(RefCell::new(Vec::new())), view.parts[part].no_match()?);
        let found = output.clone();
        let ones = view.parts[part].reducer().map(Reducer::distinct_ones).unwrap_or_default();
        worker.dataflow_named(&view.name, |scope| {
            let [left, right] = inputs.each_mut().map(|input| input.to_collection(scope));
            let groups = match view.parts[part] {
                Part::Join { .. } => join(left, right, no_match),
                _ => {
                    buckets.iter().chain([&1]).fold(count_values(left, &ones), |groups, &count| {
                        merge(groups, view, part, count)
                    })
                }
            };
            groups
                .inspect(move |(group, _, copies)| {
                    found.borrow_mut().push((group.clone(), *copies))
                })
                .probe_with(&probe);
        });
        let levels = 1 + buckets.len() as i64 + if ones.is_empty() { 0 } else { VALUE_LEVELS };
        Ok(Self { inputs, pending: Default::default(), output, probe, worker, levels, bytes: 0 })
    }

    pub(super) fn add(&mut self, side: usize, updates: Vec<Update>) {
        for ((key, state), copies) in updates {
            self.bytes += copies * self.levels * (OVERHEAD + (key.len() + state.len()) as i64);
            self.pending[side].update((key, state), copies);
        }
    }

    /// Ends the epoch, and returns what it changed, in order.
    pub(super) fn run(&mut self) -> Vec<Update> {
        let next = self.inputs[0].time() + 1;
        for (input, pending) in self.inputs.iter_mut().zip(std::mem::take(&mut self.pending)) {
            pending
                .into_inner()
                .into_iter()
                .for_each(|(group, copies)| input.update(group, copies));
            input.advance_to(next);
            input.flush();
        }
        self.worker.step_while(|| self.probe.less_than(&next));
        let mut updates = self.output.take();
        consolidate(&mut updates);
        updates
    }
}

fn join<'scope>(
    left: Groups<'scope>,
    right: Groups<'scope>,
    no_match: Option<Bytes>,
) -> Groups<'scope> {
    let pairs =
        left.clone().join_map(right.clone(), |_, left, right| (left.clone(), right.clone()));
    let Some(no_match) = no_match else { return pairs };
    let alone = left.antijoin(right.map(|(key, _)| key).distinct_core::<i64>());
    pairs.concat(alone.map(move |(_, row)| (row, no_match.clone())))
}

/// Takes the distinct values out of the states, and has each count once, so that a state stays small.
fn count_values<'scope>(groups: Groups<'scope>, ones: &BTreeMap<usize, Bytes>) -> Groups<'scope> {
    if ones.is_empty() {
        return groups;
    }
    let ones = ones.clone();
    let values = groups.clone().flat_map(|(key, state)| {
        let values = take_values(&mut unpack(&state)).into_iter();
        values.map(move |(function, value)| (key.clone(), function, value))
    });
    let rest = groups.map(|(key, state)| {
        let mut state = unpack(&state);
        take_values(&mut state);
        (key, pack(&state))
    });
    let counted =
        values.distinct_core().map(move |(key, function, _)| (key, ones[&function].clone()));
    rest.concat(counted)
}

fn merge<'scope>(
    groups: Groups<'scope>,
    view: &Arc<View>,
    part: usize,
    buckets: u64,
) -> Groups<'scope> {
    let (view, hasher) = (view.clone(), foldhash::fast::FixedState::default());
    groups
        .map(move |(key, state)| ((key, hasher.hash_one(&state) % buckets), state))
        .reduce(move |_, states, merged| {
            let reducer = view.parts[part].reducer().expect("all but a join have one");
            merged.push((merged_state(reducer, states), 1i64));
        })
        .map(|((key, _), state)| (key, state))
}

fn merged_state(reducer: &Reducer, states: &[(&Bytes, i64)]) -> Bytes {
    if let [(only, 1)] = states {
        return Bytes::clone(only);
    }
    let mut merged = reducer.empty();
    for (state, copies) in states {
        reducer.merge(&mut merged, &unpack(state), *copies as u64);
    }
    pack(&merged)
}
