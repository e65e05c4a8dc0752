//! Why a query has no answer.

use datafusion::common::DataFusionError;
use slotflow_operators::rows::Damaged;
use slotflow_sinks::clickhouse::ClickHouseError;

use crate::analytics::MOST_GROUPS;
use crate::engine::{MEMORY_LIMIT, RESULT_BYTES, RESULT_ROWS};

/// See the module's documentation.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum QueryError {
    #[error("{}", .0.strip_backtrace())]
    Invalid(DataFusionError),
    #[error("a value does not fit its type")]
    Overflow,
    #[error("there is no view named {0:?}")]
    NoSuchView(String),
    #[error("the result has more than {RESULT_ROWS} rows or {} MiB: add a LIMIT, or narrow it by slot", RESULT_BYTES >> 20)]
    TooLarge,
    #[error("the query needs too much memory: queries share {} GiB, and one value can take only a part", MEMORY_LIMIT >> 30)]
    OutOfMemory,
    #[error("the query ran out of time: narrow it")]
    TimedOut,
    #[error("the view is still being filled from history, or is behind the chain: see GET /views")]
    Filling,
    #[error("the view has no answer: {0}")]
    ViewFailed(String),
    #[error("there are more than {MOST_GROUPS} groups: narrow the filters, or group by less")]
    TooManyGroups,
    #[error(
        "a fork, a backfill, retention or an IDL has changed these slots since the query was described: begin again"
    )]
    Moved,
    #[error("this server has not reached slot {0}: try again")]
    Behind(slotflow_chain::Slot),
    #[error("history has no trades of it")]
    NoTrades,
    #[error("cannot read history")]
    Store(#[source] DataFusionError),
    #[error(transparent)]
    Damaged(#[from] Damaged),
    #[error("the query engine failed on this query")]
    Crashed,
}

impl From<arrow::error::ArrowError> for QueryError {
    fn from(error: arrow::error::ArrowError) -> Self {
        DataFusionError::from(error).into()
    }
}

impl From<DataFusionError> for QueryError {
    fn from(error: DataFusionError) -> Self {
        use DataFusionError::{External, IoError, ObjectStore, ParquetError, ResourcesExhausted};
        const CANNOT_CONVERT_TYPE: u32 = 70;
        const TIMEOUT_EXCEEDED: u32 = 159;
        const TOO_SLOW: u32 = 160;
        const MEMORY_LIMIT_EXCEEDED: u32 = 241;
        const DECIMAL_OVERFLOW: u32 = 407;
        match error.find_root() {
            ResourcesExhausted(_) => Self::OutOfMemory,
            External(cause) => match cause.downcast_ref().and_then(ClickHouseError::code) {
                Some(CANNOT_CONVERT_TYPE | DECIMAL_OVERFLOW) => Self::Overflow,
                Some(TIMEOUT_EXCEEDED | TOO_SLOW) => Self::TimedOut,
                Some(MEMORY_LIMIT_EXCEEDED) => Self::OutOfMemory,
                _ => Self::Store(error),
            },
            IoError(_) | ObjectStore(_) | ParquetError(_) => Self::Store(error),
            _ => Self::Invalid(error),
        }
    }
}
