//! Lets into a top-k only the rows that come near its top, so that its memory does not grow with its input.

use std::collections::BTreeMap;

use foldhash::HashMap;
use slotflow_operators::groups::{Accumulator, Bytes, pack, unpack};
use slotflow_query::views::Update;

/// So many rows can fall out of a top before its input has to be read again.
const SPARE: usize = 64;

#[derive(Default)]
struct Top {
    /// Each row, with its state and its copies.
    admitted: BTreeMap<Box<[u8]>, (Bytes, i64)>,
    /// Exactly the rows below this are admitted, though the last of them may have more copies.
    bar: Option<Box<[u8]>>,
}

pub(super) struct Gate {
    wanted: usize,
    tops: HashMap<Bytes, Top>,
    /// A top may lack rows that were kept out.
    pub(super) is_short: bool,
}

impl Gate {
    pub(super) fn new(wanted: usize) -> Self {
        Self { wanted, tops: HashMap::default(), is_short: false }
    }

    /// Takes the state of a top that was worked out before, and gives its rows.
    pub(super) fn resume(&mut self, key: Bytes, top: &[u8]) -> Vec<Update> {
        let top = unpack(top);
        let single = |row: &[u8]| pack(&vec![Accumulator::Least(vec![row.into()])]);
        let passed = self.pass(top[0].kept().map(|row| ((key.clone(), single(row)), 1)).collect());
        if let Some(last) = top[0].kept().nth(self.wanted.saturating_sub(1)) {
            self.tops.entry(key).or_default().bar = Some([last, &[0]].concat().into());
        }
        passed
    }

    /// Takes updates of single rows, and gives those that the top-k needs.
    pub(super) fn pass(&mut self, updates: Vec<Update>) -> Vec<Update> {
        let mut passed = Vec::new();
        for ((key, state), copies) in updates {
            let top = self.tops.entry(key.clone()).or_default();
            let row: Option<Box<[u8]>> = unpack(&state)[0].kept().next().map(Into::into);
            let Some(row) = row.filter(|row| top.bar.as_ref().is_none_or(|bar| row < bar)) else {
                continue;
            };
            let total = &mut top.admitted.entry(row.clone()).or_insert((state.clone(), 0)).1;
            *total += copies;
            if *total == 0 {
                top.admitted.remove(&row);
            }
            passed.push(((key.clone(), state), copies));
            while top.admitted.len() > 2 * self.wanted + SPARE
                && let Some((row, (state, copies))) = top.admitted.pop_last()
            {
                top.bar = Some(row);
                passed.push(((key.clone(), state), -copies));
            }
        }
        for ((key, _), _) in &passed {
            match self.tops.get(key) {
                Some(Top { admitted, bar: Some(_) }) => {
                    let lacks_copies = admitted.last_key_value().is_some_and(|(_, it)| it.1 < 0);
                    self.is_short |= lacks_copies || admitted.len() < self.wanted
                }
                Some(Top { admitted, .. }) if admitted.is_empty() => _ = self.tops.remove(key),
                _ => {}
            }
        }
        passed
    }

    /// Takes back all that has passed.
    pub(super) fn clear(&mut self) -> Vec<Update> {
        self.is_short = false;
        let each = self.tops.drain().flat_map(|(key, top)| {
            top.admitted.into_values().map(move |(state, copies)| ((key.clone(), state), -copies))
        });
        each.collect()
    }
}
