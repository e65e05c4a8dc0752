//! The layers of one view: makes them from partials, takes them back, and puts the finalized on disk.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;
use slotflow_operators::groups::{Accumulator, Bytes, State, pack, take_values, unpack};
use slotflow_query::views::{Change, Failures, Groups, Layer, Part, Totals, View};
use slotflow_sinks::views::{LONGEST_KEY, Shelf, Shelves};

use super::graph::Graph;
use super::{Fault, Partial};

/// With a leaf's position, begins the key that says a group has seen a distinct value.
const SEEN: u8 = 128;
/// Past this, the cache is cleared when the layers go to disk.
const MOST_CACHED: usize = 20_000;

/// A block's layer, and the totals after it.
pub(super) type Step = (Arc<Layer>, Totals);

pub(super) struct Writer {
    view: Arc<View>,
    pub(super) finalized: Groups,
    pub(super) totals: Totals,
    pub(super) recent: VecDeque<Step>,
    /// The latest state of every key in a layer, and of some others.
    cache: HashMap<Bytes, Option<Bytes>>,
    /// There is none until the view has all of history.
    graph: Option<Graph>,
}

impl Writer {
    pub(super) fn new(view: Arc<View>, shelf: Shelf, totals: Totals) -> Self {
        let finalized = Groups { shelf, layers: Vec::new() };
        Self {
            view,
            finalized,
            totals,
            recent: VecDeque::new(),
            cache: HashMap::default(),
            graph: None,
        }
    }

    pub(super) fn has_graph(&self) -> bool {
        self.graph.is_some()
    }

    /// Starts the parts above the leaves. There must be no recent blocks yet.
    pub(super) fn load_graph(
        &mut self,
        most_bytes: usize,
        has_all_parts: bool,
    ) -> Result<(), Fault> {
        let (graph, changes) = Graph::load(&self.view, &self.finalized, most_bytes, has_all_parts)?;
        self.graph = Some(graph);
        self.add_layer(Layer::new(changes), self.totals.clone())?;
        self.finalize();
        Ok(())
    }

    /// The totals at `processed`.
    fn latest(&self) -> &Totals {
        self.recent.back().map_or(&self.totals, |(_, totals)| totals)
    }

    fn processed(finalized: &Groups, recent: &VecDeque<Step>) -> Groups {
        finalized.with(recent.iter().map(|(layer, _)| layer.clone()))
    }

    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        match self.cache.get(key) {
            Some(state) => Ok(state.clone()),
            None => Ok(self.finalized.shelf.get(key)?.map(|state| state[..].into())),
        }
    }

    /// Whether finalized blocks can change anything. Those from before a window cannot.
    pub(super) fn would_take(&self, partial: &Partial) -> Result<bool, Fault> {
        let mut takes = partial.time > self.totals.time;
        for (part, groups, failures) in &partial.groups {
            let first = match (&self.view.parts[*part], self.totals.time) {
                (Part::Leaf { cutoff: Some(cutoff), .. }, Some(time)) => cutoff.first_key(time)?,
                _ => Vec::new(),
            };
            takes |= failures.rows > 0 || groups.iter().any(|(key, _)| **key >= *first);
        }
        Ok(takes)
    }

    /// Adds a block on top.
    pub(super) fn push(&mut self, partial: &Partial) -> Result<(), Fault> {
        let (mut totals, mut changes) = (self.latest().clone(), Vec::new());
        totals.revisions += u64::from(partial.earliest.is_some_and(|it| Some(it) < totals.time));
        totals.time = totals.time.max(partial.time);
        for (part, groups, failures) in &partial.groups {
            self.merge(*part, groups, &mut totals, &mut changes)?;
            let Part::Leaf { cutoff: Some(cutoff), .. } = &self.view.parts[*part] else {
                totals.failures.add(failures.rows, &failures.cause);
                continue;
            };
            if let Some(time) = partial.time.filter(|_| failures.rows > 0) {
                let (newest, all) = totals.window_failures.entry(*part).or_default();
                *newest = time.max(*newest);
                all.add(failures.rows, &failures.cause);
            }
            if let Some(((newest, _), now)) = totals.window_failures.get(part).zip(totals.time)
                && !cutoff.contains(*newest, now)?
            {
                totals.window_failures.remove(part);
            }
        }
        let mut layer = Layer::new(changes);
        if let Some(graph) = &mut self.graph {
            let groups = || {
                Self::processed(&self.finalized, &self.recent)
                    .with([Layer::new(layer.changes().into()).into()])
            };
            let more = graph.advance(&layer, 1, &groups)?;
            if !more.is_empty() {
                layer = Layer::new([layer.changes(), &more].concat());
            }
        }
        self.add_layer(layer, totals)
    }

    fn add_layer(&mut self, layer: Layer, mut totals: Totals) -> Result<(), Fault> {
        for (output, part) in self.view.outputs.iter().filter_map(|it| Some((it, it.part()?))) {
            let groups =
                layer.of_part(part).iter().flat_map(|change| change.sides(1)).collect_vec();
            totals.rows += self.view.count(output, &groups, &mut totals.failures)?;
        }
        totals.inner_failures =
            self.graph.as_ref().map(|graph| graph.failures.clone()).unwrap_or_default();
        self.cache.extend(layer.changes().iter().map(|it| (it.key.clone(), it.new.clone())));
        self.recent.push_back((layer.into(), totals));
        Ok(())
    }

    /// The changes of one leaf, with the groups that leave its window.
    fn merge(
        &self,
        part: usize,
        groups: &[(Bytes, State)],
        totals: &mut Totals,
        changes: &mut Vec<Change>,
    ) -> Result<(), Fault> {
        let Part::Leaf { reducer, cutoff, .. } = &self.view.parts[part] else { return Ok(()) };
        let in_part = |key: &[u8]| [&[part as u8], key].concat();
        let mut first = Vec::new();
        if let Some(cutoff) = cutoff {
            let Some(time) = totals.time else { return Ok(()) };
            first = cutoff.first_key(time)?;
            if let Some(earlier) = self.latest().time.filter(|earlier| *earlier < time) {
                let expired = in_part(&cutoff.first_key(earlier)?)..in_part(&first);
                for group in Self::processed(&self.finalized, &self.recent).range(expired) {
                    let (key, state) = group?;
                    changes.push(Change { key, old: Some(state), new: None });
                }
            }
        }
        for (key, more) in groups.iter().filter(|(key, _)| **key >= *first) {
            if key.len() > LONGEST_KEY {
                totals.failures.add(1, Failures::TOO_LONG);
                continue;
            }
            let key: Bytes = in_part(key).into();
            let old = self.get(&key)?;
            // A window needs the values themselves, to merge its times.
            let has_values = cutoff.is_none() && more.iter().any(Accumulator::has_values);
            let new = Some(if old.is_none() && !has_values {
                pack(more)
            } else {
                let mut state = old.as_deref().map_or_else(|| reducer.empty(), unpack);
                reducer.merge(&mut state, more, 1);
                if has_values {
                    self.set_values_apart(&key, &mut state, totals, changes)?;
                }
                pack(&state)
            });
            if new != old {
                changes.push(Change { key, old, new });
            }
        }
        Ok(())
    }

    /// Gives each distinct value a key of its own, so that a group's state stays small.
    fn set_values_apart(
        &self,
        key: &[u8],
        state: &mut State,
        totals: &mut Totals,
        changes: &mut Vec<Change>,
    ) -> Result<(), Fault> {
        for (function, value) in take_values(state) {
            let seen =
                [&[SEEN + key[0]], &key[1..], &(function as u16).to_be_bytes(), &value].concat();
            if seen.len() > LONGEST_KEY {
                totals.failures.add(1, Failures::TOO_LONG);
            } else if let Accumulator::Distinct { elsewhere, .. } = &mut state[function]
                && self.get(&seen)?.is_none()
            {
                *elsewhere += 1;
                changes.push(Change { key: seen.into(), old: None, new: Some(Bytes::default()) });
            }
        }
        Ok(())
    }

    /// Takes the top block back.
    pub(super) fn pop(&mut self) -> Result<(), Fault> {
        let Some((layer, _)) = self.recent.pop_back() else { return Ok(()) };
        self.cache.extend(layer.changes().iter().map(|it| (it.key.clone(), it.old.clone())));
        if let Some(graph) = &mut self.graph {
            graph.advance(&layer, -1, &|| Self::processed(&self.finalized, &self.recent))?;
        }
        Ok(())
    }

    /// Finalizes the lowest block. Layers of like size are merged, so that a read meets few.
    pub(super) fn finalize(&mut self) {
        let Some((mut layer, totals)) = self.recent.pop_front() else { return };
        let layers = &mut self.finalized.layers;
        while let Some(below) = layers.pop_if(|below| below.bytes() <= 2 * layer.bytes()) {
            layer = below.under(&layer).into();
        }
        layers.push(layer);
        self.totals = totals;
    }

    /// The size of what is finalized and not on disk.
    pub(super) fn unflushed(&self) -> usize {
        self.finalized.layers.iter().map(|layer| layer.bytes()).sum()
    }

    /// Writes all that is finalized, and with it one more key and value.
    pub(super) fn flush(
        &mut self,
        shelves: &Shelves,
        (key, value): (&[u8], &[u8]),
    ) -> Result<(), Fault> {
        let Groups { shelf, layers } = &mut self.finalized;
        let all = layers
            .iter()
            .cloned()
            .rev()
            .reduce(|later, layer| layer.under(&later).into())
            .unwrap_or_default();
        let changes = all.changes().iter().map(|change| (&*change.key, change.new.as_deref()));
        shelves.write(shelf, changes.chain([(key, Some(value))]))?;
        layers.clear();
        if self.cache.len() > MOST_CACHED {
            let recent = self.recent.iter().flat_map(|(layer, _)| layer.changes());
            self.cache.clear();
            self.cache.extend(recent.map(|change| (change.key.clone(), change.new.clone())));
        }
        Ok(())
    }

    /// Roughly the memory that it holds.
    pub(super) fn bytes(&self) -> usize {
        let recent: usize = self.recent.iter().map(|(layer, _)| layer.bytes()).sum();
        let cache = self.cache.capacity() * size_of::<(Bytes, Bytes)>();
        self.unflushed() + recent + cache + self.graph.as_ref().map_or(0, Graph::bytes)
    }
}
