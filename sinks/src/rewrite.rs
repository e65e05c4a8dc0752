//! Replaces the decoded tables of stored blocks, a few blocks at a time, between commits.
//!
//! A reader sees either all of a block's old rows or all of its new ones.

use std::ops::RangeInclusive;

use arrow::array::RecordBatch;
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;
use tokio::task::block_in_place;

use crate::parquet::Rewriting;
use crate::{Committed, Store, StoreError};

/// How far a rewrite has got. Dropping it leaves the rest as it was.
pub struct Rewrite {
    /// The lowest slot that has not been done.
    pub(crate) next: Slot,
    pub(crate) last: Slot,
    /// For Parquet, the segments that are being replaced.
    pub(crate) segments: Option<Rewriting>,
    /// For ClickHouse, the number that the new rows carry.
    pub(crate) decoding: Option<u32>,
}

/// What a rewrite needs next.
pub enum Next {
    /// New rows for the first few of these slots, made from what this part of the store has.
    Rows(Committed, RangeInclusive<Slot>),
    /// To be asked again in a moment.
    Wait,
    /// Nothing.
    Done,
}

impl Rewrite {
    /// Of these slots, and any that the store cannot part from them.
    pub fn new(slots: RangeInclusive<Slot>) -> Self {
        let (next, last) = slots.into_inner();
        Self { next, last, segments: None, decoding: None }
    }

    /// The lowest slot whose new rows readers do not see yet.
    pub fn reached(&self) -> Slot {
        self.next
    }

    /// Whether the store must not be [maintained](Store::maintain) just now.
    pub fn holds_files(&self) -> bool {
        self.segments.is_some()
    }
}

impl Store {
    /// What `rewrite` needs next.
    pub async fn next_rewrite(&mut self, rewrite: &mut Rewrite) -> Result<Next, StoreError> {
        match self {
            Self::Parquet(store) => Ok(store.next_rewrite(rewrite)),
            Self::ClickHouse(store) => Ok(store.next_rewrite(rewrite).await?),
        }
    }

    /// Takes the rows that were asked for, up to the slot `last`, for each decoded table.
    pub async fn rewrite(
        &mut self,
        rewrite: &mut Rewrite,
        last: Slot,
        rows: &[(Table, RecordBatch)],
    ) -> Result<(), StoreError> {
        match self {
            Self::Parquet(store) => Ok(block_in_place(|| store.rewrite(rewrite, last, rows))?),
            Self::ClickHouse(store) => Ok(store.rewrite(rewrite, last, rows).await?),
        }
    }
}
