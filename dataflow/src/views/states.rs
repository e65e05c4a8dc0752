//! The latest state of every key in a view's layers, and of the others that were used lately.
//!
//! A read from disk costs more as a view grows, and a block's keys are mostly those of earlier ones.

use foldhash::HashMap;
use slotflow_operators::groups::Bytes;

/// Past this, the newer generation becomes the older when the layers go to disk.
const GENERATION_BYTES: usize = 8 << 20;
/// What an entry takes besides its key and its state.
const OVERHEAD: usize = 96;

type Generation = HashMap<Bytes, Option<Bytes>>;

#[derive(Default)]
pub(super) struct States {
    newer: Generation,
    older: Generation,
    /// Of each.
    bytes: [usize; 2],
}

impl States {
    /// The state of a key, which is `stored` if it is in no layer.
    pub(super) fn get<E>(
        &mut self,
        key: &Bytes,
        stored: impl FnOnce() -> Result<Option<Bytes>, E>,
    ) -> Result<Option<Bytes>, E> {
        if let Some(state) = self.newer.get(key) {
            return Ok(state.clone());
        }
        let state = self.older.get(key).cloned().map_or_else(stored, Ok)?;
        if self.bytes[0] < GENERATION_BYTES {
            self.set(key, &state);
        }
        Ok(state)
    }

    pub(super) fn set(&mut self, key: &Bytes, state: &Option<Bytes>) {
        let size =
            |state: &Option<Bytes>| OVERHEAD + key.len() + state.as_deref().map_or(0, <[u8]>::len);
        let before = self.newer.insert(key.clone(), state.clone());
        self.bytes[0] = self.bytes[0] + size(state) - before.as_ref().map_or(0, size);
    }

    /// Forgets the least used, if there are many. `unstored` are all that the disk lacks, in order.
    pub(super) fn trim<'s>(
        &mut self,
        unstored: impl Iterator<Item = (&'s Bytes, &'s Option<Bytes>)>,
    ) {
        if self.bytes[0] >= GENERATION_BYTES {
            std::mem::swap(&mut self.newer, &mut self.older);
            self.newer.clear();
            self.bytes = [0, self.bytes[0]];
            unstored.for_each(|(key, state)| self.set(key, state));
        }
    }

    /// Roughly the memory that it holds.
    pub(super) fn bytes(&self) -> usize {
        self.bytes.iter().sum()
    }
}
