//! What the two stores have in common: they take batches of blocks, each whole or not at all.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::{Coverage, SlotSet};
use tokio::task::block_in_place;

use crate::clickhouse::{self, ClickHouseError, ClickHouseStore};
use crate::journal::Entry;
use crate::parquet::{Manifest, ParquetError, ParquetStore};
use crate::{Disk, DiskError};

/// Why a store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StoreError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error(transparent)]
    Parquet(#[from] ParquetError),
    #[error(transparent)]
    ClickHouse(#[from] ClickHouseError),
    #[error("a sink failed")]
    Sink(#[source] crate::SinkError),
}

/// How much history is kept. The default is all of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Retention {
    /// Blocks that are this much older than the newest are deleted.
    pub age: Option<Duration>,
    /// The oldest blocks are deleted while the store takes more bytes than this.
    pub size: Option<u64>,
}

pub(crate) type Blocks = [(Entry, Arc<BlockRows>)];

/// The rows of one table, block by block, leaving out blocks that have none.
pub(crate) fn rows(blocks: &Blocks, table: Table) -> impl Iterator<Item = &RecordBatch> {
    blocks.iter().map(move |(_, rows)| &rows[table]).filter(|rows| rows.num_rows() > 0)
}

/// Blocks to be committed together.
#[derive(Debug)]
pub struct Batch(Vec<(Entry, Arc<BlockRows>)>);

impl Batch {
    /// A batch of blocks that the store does not hold, each of a different slot.
    pub fn new(mut blocks: Vec<(Entry, Arc<BlockRows>)>) -> Self {
        blocks.sort_by_key(|(entry, _)| entry.header.slot);
        Self(blocks)
    }

    /// The blocks, in the order of their slots.
    pub fn blocks(&self) -> &Blocks {
        &self.0
    }

    pub(crate) fn coverage(&self) -> Coverage {
        let mut coverage = Coverage::default();
        self.0.iter().for_each(|(entry, _)| coverage.add(&entry.filter, &entry.header));
        coverage
    }
}

/// A store as of one commit. Later commits do not change what is read through it.
#[derive(Debug, Clone)]
pub struct Committed {
    /// How many commits there have been.
    pub commits: u64,
    /// What it accounts for.
    pub coverage: Coverage,
    /// How to read it.
    pub contents: Contents,
}

/// How to read a store.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Contents {
    Parquet(Arc<Manifest>),
    ClickHouse(Arc<clickhouse::Reader>),
}

impl Contents {
    /// The kind of store, as users name it.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Parquet(_) => "parquet",
            Self::ClickHouse(_) => "clickhouse",
        }
    }

    /// The slots that go if these are discarded.
    pub fn discarded_with(&self, slots: &SlotSet) -> SlotSet {
        match self {
            Self::Parquet(manifest) => manifest.discarded_with(slots),
            Self::ClickHouse(_) => slots.clone(),
        }
    }

    /// Text that differs where stores may have other rows of a block, with the same `current` decoders.
    pub fn decoding(&self, current: u64) -> String {
        match self {
            Self::Parquet(manifest) => manifest.decoding(current),
            Self::ClickHouse(reader) if reader.lineage.0 == Some(current) => String::new(),
            Self::ClickHouse(reader) => reader.lineage.1.clone(),
        }
    }

    /// The size of the files, where they are ours.
    pub fn bytes(&self) -> Option<u64> {
        match self {
            Self::Parquet(manifest) => Some(manifest.bytes()),
            Self::ClickHouse(_) => None,
        }
    }
}

/// Where history is kept.
#[allow(missing_docs)]
pub enum Store {
    Parquet(ParquetStore),
    ClickHouse(Box<ClickHouseStore>),
}

/// Whatever the result of a change, only [`Store::committed`] says what the store now holds.
impl Store {
    /// The store as of the latest commit that this process knows of.
    pub fn committed(&self) -> Committed {
        match self {
            Self::Parquet(store) => store.committed(),
            Self::ClickHouse(store) => store.committed(),
        }
    }

    /// Tries to commit a batch. The blocks that it did not take can safely be offered again.
    pub async fn commit(&mut self, batch: &Batch) -> Result<(), StoreError> {
        match self {
            Self::Parquet(store) => Ok(block_in_place(|| store.commit(batch))?),
            Self::ClickHouse(store) => Ok(store.commit(batch).await?),
        }
    }

    /// Does what is due of retention and compaction. Call it often.
    pub async fn maintain(&mut self, retention: &Retention, disk: &Disk) -> Result<(), StoreError> {
        match self {
            // A merge must leave room for the blocks that come meanwhile.
            Self::Parquet(store) => {
                Ok(block_in_place(|| store.maintain(retention, disk.room() / 2))?)
            }
            Self::ClickHouse(store) => Ok(store.maintain(retention).await?),
        }
    }

    /// Takes out all rows of these slots, and of any that cannot be parted from them.
    pub async fn discard(&mut self, slots: &SlotSet) -> Result<(), StoreError> {
        match self {
            Self::Parquet(store) => Ok(block_in_place(|| store.discard(slots))?),
            Self::ClickHouse(store) => Ok(store.discard(slots).await?),
        }
    }
}
