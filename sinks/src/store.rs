//! What the two stores have in common: they take batches of blocks, each whole or not at all.

use std::sync::Arc;

use arrow::array::RecordBatch;
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::{Coverage, Slot};

use crate::clickhouse::{self, ClickHouseError, ClickHouseStore};
use crate::journal::Entry;
use crate::parquet::{DataFile, ParquetError, ParquetStore};

/// Why a store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StoreError {
    #[error(transparent)]
    Parquet(#[from] ParquetError),
    #[error(transparent)]
    ClickHouse(#[from] ClickHouseError),
}

/// Blocks to be committed together, in the order of their slots.
#[derive(Debug)]
pub struct Batch(Vec<(Entry, BlockRows)>);

impl Batch {
    /// A batch of blocks that the store does not hold.
    pub fn new(mut blocks: Vec<(Entry, BlockRows)>) -> Self {
        blocks.sort_by_key(|(entry, _)| entry.header.slot);
        Self(blocks)
    }

    pub(crate) fn coverage(&self) -> Coverage {
        let mut coverage = Coverage::default();
        self.0.iter().for_each(|(entry, _)| coverage.add(&entry.filter, &entry.header));
        coverage
    }

    /// The rows of one table, block by block, leaving out blocks that have none.
    pub(crate) fn rows(&self, table: Table) -> impl Iterator<Item = (Slot, &RecordBatch)> {
        let rows = self.0.iter().map(move |(entry, rows)| (entry.header.slot, &rows[table]));
        rows.filter(|(_, rows)| rows.num_rows() > 0)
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
pub enum Contents {
    /// These files, by their full paths.
    Parquet(Vec<DataFile>),
    /// Through this reader.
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
}

/// Where history is kept.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Store {
    Parquet(ParquetStore),
    ClickHouse(Box<ClickHouseStore>),
}

impl Store {
    /// The store as of the latest commit that this process knows of.
    pub fn committed(&self) -> Committed {
        match self {
            Self::Parquet(store) => store.committed(),
            Self::ClickHouse(store) => store.committed(),
        }
    }

    /// Tries to commit a batch. Whatever the result, only [`Store::committed`] says which blocks
    /// the store now holds, and the rest can safely be offered again.
    pub async fn commit(&mut self, batch: &Batch) -> Result<(), StoreError> {
        match self {
            Self::Parquet(store) => Ok(tokio::task::block_in_place(|| store.commit(batch))?),
            Self::ClickHouse(store) => Ok(store.commit(batch).await?),
        }
    }
}
