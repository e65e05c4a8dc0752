//! What is kept of views beside the journal: the SQL of those that were made at run time, and each
//! one's finalized groups, in a key-value store.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use fjall::compaction::Leveled;
use fjall::config::PartitioningPolicy;
use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode, Readable, Snapshot};
pub use fjall::{Error as ShelfError, Slice};

use crate::durable::{self, DiskError};

pub(crate) const DEFINITIONS: &str = "views.json";
/// The store takes no longer key.
pub const LONGEST_KEY: usize = 65_000;
pub(crate) const FOLDER: &str = "views";
const CACHE_BYTES: u64 = 32 << 20;
/// The least that the store allows. A start reads all of it.
const JOURNAL_BYTES: u64 = 64 << 20;
const MEMTABLE_BYTES: u64 = 4 << 20;
/// The store compacts one step for each memtable that it writes, and halts writes for good if those
/// steps fall behind. So a step must move several memtables' worth: at one, a 1.4 GB view hangs.
const TABLE_BYTES: u64 = 4 * MEMTABLE_BYTES;

/// The SQL of each view that was made at run time.
pub fn load_definitions(folder: &Path) -> Result<BTreeMap<String, String>, DiskError> {
    durable::read_json(&folder.join(DEFINITIONS)).map(Option::unwrap_or_default)
}

/// Replaces it.
pub fn save_definitions(folder: &Path, views: &BTreeMap<String, String>) -> Result<(), DiskError> {
    durable::write_json(&folder.join(DEFINITIONS), views)
}

/// The groups of all views.
#[derive(Clone)]
pub struct Shelves(Database);

/// The groups of one view, as they were at one moment.
#[derive(Clone)]
pub struct Shelf {
    keyspace: Keyspace,
    snapshot: Snapshot,
}

impl Shelves {
    /// Opens them in a store's folder, or begins them.
    pub fn open(folder: &Path) -> Result<Self, ShelfError> {
        let builder = Database::builder(folder.join(FOLDER)).worker_threads(1);
        builder.cache_size(CACHE_BYTES).max_journaling_size(JOURNAL_BYTES).open().map(Self)
    }

    /// Whether a view has a shelf.
    pub fn has(&self, name: &str) -> bool {
        self.0.keyspace_exists(name)
    }

    /// The shelf of a view, which is empty if it had none.
    pub fn get(&self, name: &str) -> Result<Shelf, ShelfError> {
        // A whole table's filter can be too large for the cache, and is then read again for each key.
        let in_pieces = || PartitioningPolicy::new([false, true]);
        let levels = Leveled::default().with_l0_threshold(8).with_table_target_size(TABLE_BYTES);
        let options = || {
            KeyspaceCreateOptions::default()
                .max_memtable_size(MEMTABLE_BYTES)
                .filter_block_partitioning_policy(in_pieces())
                .index_block_partitioning_policy(in_pieces())
                .compaction_strategy(Arc::new(levels))
        };
        Ok(Shelf { keyspace: self.0.keyspace(name, options)?, snapshot: self.0.snapshot() })
    }

    /// Deletes the shelves whose names are not `wanted`. Those who hold one can still read it.
    pub fn retain(&self, wanted: impl Fn(&str) -> bool) -> Result<(), ShelfError> {
        let names = self.0.list_keyspace_names();
        let mut unwanted = names.iter().filter(|name| !wanted(name));
        unwanted.try_for_each(|name| self.0.delete_keyspace(self.get(name)?.keyspace))
    }

    /// Sets or removes some values, durably and all or none, and moves `shelf` on to the result.
    pub fn write<'c>(
        &self,
        shelf: &mut Shelf,
        changes: impl Iterator<Item = (&'c [u8], Option<&'c [u8]>)>,
    ) -> Result<(), ShelfError> {
        let mut batch = self.0.batch().durability(Some(PersistMode::SyncData));
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(&shelf.keyspace, key, value),
                None => batch.remove(&shelf.keyspace, key),
            }
        }
        batch.commit()?;
        self.renew(shelf);
        Ok(())
    }

    /// Moves a shelf on to now. An old one keeps in memory all that any shelf was given since.
    pub fn renew(&self, shelf: &mut Shelf) {
        shelf.snapshot = self.0.snapshot();
    }
}

impl Shelf {
    /// The value of a key.
    pub fn get(&self, key: &[u8]) -> Result<Option<Slice>, ShelfError> {
        self.snapshot.get(&self.keyspace, key)
    }

    /// Keys and values, in order.
    pub fn range(
        &self,
        keys: Range<Vec<u8>>,
    ) -> impl Iterator<Item = Result<(Slice, Slice), ShelfError>> + Send + use<> {
        self.snapshot.range(&self.keyspace, keys).map(fjall::Guard::into_inner)
    }
}
