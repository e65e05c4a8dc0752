//! Keeps the views current, each on a thread of its own, between the table graph and the catalog.
//!
//! Each block is worked out once, when it is applied, as a layer over the view's groups. The
//! commitments are prefixes of one chain, so they share those layers. Finalized layers go to disk.
//! Windows, top-ks, joins and aggregates of aggregates are differential dataflows, in which an undo
//! is a retraction at a later epoch.

mod backfills;
mod control;
mod gate;
mod graph;
mod keeper;
mod maintained;
mod partial;
mod record;
mod runner;
mod stage;
mod tip;
mod writer;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use slotflow_chain::Slot;
use slotflow_chain::tables::Table;
use slotflow_query::views::{Tables, View};
use slotflow_query::{Change, QueryError};
use slotflow_sinks::views::ShelfError;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

pub use self::control::{ControlError, ViewControl, ViewSetup};
pub(crate) use self::keeper::Keeper;
use self::partial::Partial;
use self::runner::Report;

/// DataFusion walks an expression recursively. Only the pages that it touches are used.
const STACK: usize = 256 << 20;

/// Some slots of history, and what a view reads of them.
type Found = Result<(RangeInclusive<Slot>, Tables), QueryError>;

/// What the keeper is told.
pub(crate) enum Order {
    /// Steps of the chain, with their share of the bytes in flight.
    Steps(Vec<(Change, Option<OwnedSemaphorePermit>)>),
    /// These are all the views now.
    Define(BTreeMap<String, Arc<View>>, oneshot::Sender<()>),
    /// From the view with this id.
    Reported(u64, Report),
    /// For the view with this id.
    Filled(u64, Found),
    /// Put all that is finalized on disk.
    Flush(oneshot::Sender<()>),
    /// History is about to change under some views.
    Doubt(Cause, oneshot::Sender<()>),
    /// That has ended.
    Refill(Cause, oneshot::Sender<()>),
    Stop,
}

/// A change to rows that views have taken already, so that some of those must be filled again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cause {
    Redecoding,
    /// Blocks are stored as other IDLs decode them than those that they came under.
    Idls,
    /// Transactions are added to blocks.
    TopUps,
}

impl Cause {
    fn affects(self, view: &View) -> bool {
        let mut decoded = view.reads.iter().filter(|(table, columns)| {
            table.is_decoded() || columns.last() >= Some(&table.raw_columns())
        });
        match self {
            Self::Redecoding => decoded.next().is_some(),
            Self::Idls => decoded.any(|(table, _)| Table::OF_IDLS.contains(table)),
            Self::TopUps => view.joins_tables,
        }
    }
}

/// Why a view cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(transparent)]
    Query(#[from] QueryError),
    #[error("its groups cannot be read from disk, or written")]
    Shelf(#[from] ShelfError),
    #[error("it needs more than its {0} MB of memory: narrow it, or raise `view_memory`")]
    Memory(usize),
    #[error("it has not kept up with the chain for an hour: make it simpler")]
    Slow,
    #[error("its thread cannot be started")]
    Thread(#[from] std::io::Error),
}

impl From<arrow::error::ArrowError> for Fault {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Query(QueryError::Invalid(error.into()))
    }
}

impl From<slotflow_query::PlanError> for Fault {
    fn from(error: slotflow_query::PlanError) -> Self {
        Self::Query(error.into())
    }
}
