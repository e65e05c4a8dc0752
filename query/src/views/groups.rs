//! A view's groups as of one block: those on disk, under layers of later changes.
//!
//! Layers never change, so a reader holds up nobody, and undoing a block is dropping its layer.

use std::ops::Range;
use std::sync::Arc;

use itertools::{EitherOrBoth, Itertools};
use slotflow_operators::groups::Bytes;
use slotflow_sinks::views::{Shelf, ShelfError};

/// One group before and after. Its key begins with the position of its part.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Change {
    pub key: Bytes,
    pub old: Option<Bytes>,
    pub new: Option<Bytes>,
}

/// Changes of different keys, in their order.
#[derive(Debug, Default)]
pub struct Layer {
    changes: Vec<Change>,
    bytes: usize,
}

/// See the module's documentation.
#[derive(Clone)]
pub struct Groups {
    /// What is on disk.
    pub shelf: Shelf,
    /// From the oldest.
    pub layers: Vec<Arc<Layer>>,
}

/// The least bytes that are above all which begin with `prefix`.
pub(crate) fn after(mut prefix: Vec<u8>) -> Vec<u8> {
    while prefix.pop_if(|last| *last == u8::MAX).is_some() {}
    prefix.last_mut().into_iter().for_each(|last| *last += 1);
    prefix
}

/// All the keys of a part.
pub fn keys_of(part: usize) -> Range<Vec<u8>> {
    vec![part as u8]..vec![part as u8 + 1]
}

impl Change {
    /// What goes and what comes, each as a key without its part, a state, and -1 or 1 times `sign`.
    pub fn sides(&self, sign: i64) -> impl Iterator<Item = (&[u8], &[u8], i64)> {
        let sides = [(&self.old, -sign), (&self.new, sign)].into_iter();
        sides.filter_map(|(state, copies)| Some((&self.key[1..], &**state.as_ref()?, copies)))
    }
}

impl Layer {
    /// From changes in any order.
    pub fn new(mut changes: Vec<Change>) -> Self {
        const OVERHEAD: usize = size_of::<Change>() + 48;
        changes.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        let size =
            |it: &Change| OVERHEAD + it.key.len() + it.new.as_ref().map_or(0, |new| new.len());
        Self { bytes: changes.iter().map(size).sum(), changes }
    }

    /// One layer in place of this and a later one. It does not say what was before them.
    pub fn under(&self, later: &Self) -> Self {
        let both = self.changes.iter().merge_join_by(&later.changes, |a, b| a.key.cmp(&b.key));
        let latest = |either: EitherOrBoth<&Change>| {
            let Change { key, new, .. } = either.into_right();
            Change { key: key.clone(), old: None, new: new.clone() }
        };
        Self::new(both.map(latest).collect())
    }

    /// All of them.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// Those of one part.
    pub fn of_part(&self, part: usize) -> &[Change] {
        &self.changes[self.span(&keys_of(part))]
    }

    /// Roughly the memory that it holds.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn span(&self, keys: &Range<Vec<u8>>) -> Range<usize> {
        let place = |key: &[u8]| self.changes.partition_point(|change| *change.key < *key);
        place(&keys.start)..place(&keys.end)
    }
}

/// A key, how many layers are above it, and its state or its removal.
type Version = Result<(Bytes, usize, Option<Bytes>), ShelfError>;

impl Groups {
    /// The same with more layers.
    pub fn with(&self, layers: impl IntoIterator<Item = Arc<Layer>>) -> Self {
        Self {
            shelf: self.shelf.clone(),
            layers: self.layers.iter().cloned().chain(layers).collect(),
        }
    }

    /// Keys and states, in order.
    pub fn range(
        &self,
        mut keys: Range<Vec<u8>>,
    ) -> impl Iterator<Item = Result<(Bytes, Bytes), ShelfError>> + Send + use<> {
        keys.end = keys.end.max(keys.start.clone());
        let mut sources = Vec::<Box<dyn Iterator<Item = Version> + Send>>::new();
        for (age, layer) in self.layers.iter().rev().cloned().enumerate() {
            let version = move |layer: &Layer, at: usize| {
                Ok((layer.changes[at].key.clone(), age, layer.changes[at].new.clone()))
            };
            sources.push(Box::new(layer.span(&keys).map(move |at| version(&layer, at))));
        }
        let stored = self.shelf.range(keys);
        sources.push(Box::new(
            stored.map_ok(|(key, state)| (key[..].into(), usize::MAX, Some(state[..].into()))),
        ));
        let is_first = |a: &Version, b: &Version| match (a, b) {
            (Ok(a), Ok(b)) => (&a.0, a.1) < (&b.0, b.1),
            _ => a.is_err(),
        };
        let is_same = |a: &Version, b: &Version| matches!((a, b), (Ok(a), Ok(b)) if a.0 == b.0);
        let latest = sources.into_iter().kmerge_by(is_first).dedup_by(is_same);
        latest.filter_map_ok(|(key, _, state)| Some((key, state?)))
    }
}
