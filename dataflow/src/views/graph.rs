//! The parts of a view above its leaves. They hold the state at `processed`, and only in memory.

use std::sync::Arc;

use differential_dataflow::consolidation::consolidate;
use itertools::Itertools;
use slotflow_operators::groups::{Bytes, Form, Kind, pack};
use slotflow_query::views::{
    Branch, Change, Cutoff, Failures, Groups, Layer, Part, Update, View, keys_of,
};

use super::Fault;
use super::gate::Gate;
use super::stage::Stage;

const GROUPS_AT_ONCE: usize = 4096;

struct Node {
    part: usize,
    stage: Stage,
    gate: Option<Gate>,
}

pub(super) struct Graph {
    view: Arc<View>,
    nodes: Vec<Node>,
    most_bytes: usize,
    pub(super) failures: Failures,
}

/// What feeds a part: the position of another, the branch from that if there is one, and the side.
fn inputs(part: &Part) -> Vec<(usize, Option<&Branch>, usize)> {
    let sides = match part {
        Part::Leaf { .. } => &[],
        Part::Window { leaf, .. } => return vec![(*leaf, None, 0)],
        Part::Merge { inputs, .. } => std::slice::from_ref(inputs),
        Part::Join { sides, .. } => &sides[..],
    };
    let each = sides
        .iter()
        .enumerate()
        .flat_map(|(side, branches)| branches.iter().map(move |it| (it, side)));
    each.filter_map(|(branch, side)| Some((branch.part()?, Some(branch), side))).collect()
}

/// The changes of a part's groups that its updates amount to.
fn as_changes(part: usize, updates: &[Update]) -> impl Iterator<Item = Change> {
    updates.chunk_by(|a, b| a.0.0 == b.0.0).map(move |own| {
        let state =
            |comes: bool| own.iter().find(|it| (it.1 > 0) == comes).map(|it| it.0.1.clone());
        Change {
            key: [&[part as u8], &*own[0].0.0].concat().into(),
            old: state(false),
            new: state(true),
        }
    })
}

impl Graph {
    /// Works all parts out from the leaves in `groups`. Also gives how their groups differ from those there.
    ///
    /// If `groups` has all parts, a top-k begins from its own, and so need not read all of its input.
    pub(super) fn load(
        view: &Arc<View>,
        groups: &Groups,
        most_bytes: usize,
        has_all_parts: bool,
    ) -> Result<(Self, Vec<Change>), Fault> {
        let mut graph = Self {
            view: view.clone(),
            nodes: Vec::new(),
            most_bytes,
            failures: Failures::default(),
        };
        let (mut changes, mut joined) = (Vec::new(), vec![Vec::new(); view.parts.len()]);
        for (part, kind) in
            view.parts.iter().enumerate().filter(|(_, it)| !matches!(it, Part::Leaf { .. }))
        {
            let mut node = Node::new(view, part)?;
            if let Some(reducer) = kind.reducer().filter(|reducer| reducer.is_total()) {
                node.stage.add(0, vec![((Bytes::default(), pack(&reducer.empty())), 1)]);
            }
            let current = groups.with([Layer::new(changes.clone()).into()]);
            let room = most_bytes.saturating_sub(graph.bytes());
            let loaded = match node.gate.as_mut().filter(|_| has_all_parts) {
                Some(gate) => groups.range(keys_of(part)).try_for_each(|group| {
                    let (key, top) = group?;
                    node.stage.add(0, gate.resume(key[1..].into(), &top));
                    Ok(())
                }),
                None => node.load(view, &current, &joined, &mut graph.failures, room),
            };
            loaded.map_err(|fault| match fault {
                Fault::Memory(_) => Fault::Memory(most_bytes / 1_000_000),
                other => other,
            })?;
            let mut updates = node.stage.run();
            graph.nodes.push(node);
            if kind.reducer().is_none() {
                joined[part] = updates;
                continue;
            }
            for group in groups.range(keys_of(part)) {
                let (key, state) = group?;
                updates.push(((key[1..].into(), state), -1));
            }
            consolidate(&mut updates);
            changes.extend(as_changes(part, &updates));
        }
        Ok((graph, changes))
    }

    /// Takes the changes of the leaves, times `sign`, and returns those of the other parts. `groups`
    /// gives all groups with the leaves changed.
    pub(super) fn advance(
        &mut self,
        leaves: &Layer,
        sign: i64,
        groups: &dyn Fn() -> Groups,
    ) -> Result<Vec<Change>, Fault> {
        let Self { view, nodes, failures, .. } = self;
        let (mut changes, mut updates) = (Vec::new(), vec![Vec::<Update>::new(); view.parts.len()]);
        for node in nodes {
            let mut is_touched = false;
            for input @ (from, ..) in inputs(&view.parts[node.part]) {
                if let Part::Leaf { .. } = view.parts[from] {
                    let sides = leaves.of_part(from).iter().flat_map(|change| change.sides(sign));
                    updates[from] = sides
                        .map(|(key, state, copies)| ((key.into(), state.into()), copies))
                        .collect();
                }
                if !updates[from].is_empty() {
                    node.add(view, input, &updates[from], failures)?;
                    is_touched = true;
                }
            }
            if let Some(gate) = node.gate.as_mut().filter(|gate| gate.is_short) {
                node.stage.add(0, gate.clear());
                let current = groups().with([Layer::new(changes.clone()).into()]);
                node.load(view, &current, &[], &mut Failures::default(), usize::MAX)?;
            }
            if is_touched {
                updates[node.part] = node.stage.run();
            }
            if view.parts[node.part].reducer().is_some() {
                changes.extend(as_changes(node.part, &updates[node.part]));
            }
        }
        if self.bytes() > self.most_bytes {
            Err(Fault::Memory(self.most_bytes / 1_000_000))
        } else {
            Ok(changes)
        }
    }

    /// Roughly the memory that it holds.
    pub(super) fn bytes(&self) -> usize {
        self.nodes.iter().map(|node| node.stage.bytes.max(0) as usize).sum()
    }
}

impl Node {
    fn new(view: &Arc<View>, part: usize) -> Result<Self, Fault> {
        let own = &view.parts[part];
        let can_be_read_again =
            inputs(own).iter().all(|(from, ..)| view.parts[*from].reducer().is_some());
        let ranked = own
            .reducer()
            .filter(|reducer| reducer.form == Form::Ranked)
            .map(|it| &it.functions[0].kind);
        let (gate, buckets): (_, &[u64]) = match (own, ranked) {
            (Part::Merge { .. }, Some(&Kind::Least { most, .. })) if can_be_read_again => {
                (Some(Gate::new(most)), &[])
            }
            (Part::Merge { .. }, _) => (None, &[4096, 64]),
            (&Part::Window { leaf, .. }, _) => match &view.parts[leaf] {
                Part::Leaf { cutoff: Some(Cutoff { has_few_times: true, .. }), .. } => (None, &[]),
                _ => (None, &[32]),
            },
            _ => (None, &[]),
        };
        Ok(Self { part, stage: Stage::new(view, part, buckets)?, gate })
    }

    fn add(
        &mut self,
        view: &View,
        (_, branch, side): (usize, Option<&Branch>, usize),
        updates: &[Update],
        failures: &mut Failures,
    ) -> Result<(), Fault> {
        let without_time = |((key, state), copies): &Update| {
            ((key[Cutoff::TIME_BYTES..].into(), state.clone()), *copies)
        };
        let updates = match branch {
            Some(branch) => view.link(branch, (self.part, side), updates, failures)?,
            None => updates.iter().map(without_time).collect(),
        };
        let updates = match &mut self.gate {
            Some(gate) => gate.pass(updates),
            None => updates,
        };
        self.stage.add(side, updates);
        Ok(())
    }

    /// Adds all of its input, from `groups` or, for a join, from `joined`.
    fn load(
        &mut self,
        view: &View,
        groups: &Groups,
        joined: &[Vec<Update>],
        failures: &mut Failures,
        room: usize,
    ) -> Result<(), Fault> {
        for input @ (from, ..) in inputs(&view.parts[self.part]) {
            let stored =
                groups.range(keys_of(from)).map_ok(|(key, state)| ((key[1..].into(), state), 1));
            let all = stored.chain(joined.get(from).into_iter().flatten().cloned().map(Ok));
            for chunk in &all.chunks(GROUPS_AT_ONCE) {
                self.add(view, input, &chunk.collect::<Result<Vec<_>, _>>()?, failures)?;
                if self.stage.bytes.max(0) as usize > room {
                    return Err(Fault::Memory(room));
                }
            }
        }
        Ok(())
    }
}
