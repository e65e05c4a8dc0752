//! A destination of your own for finalized blocks, beside the store.

use slotflow_chain::BlockHeader;
use slotflow_chain::tables::BlockRows;

/// Why a sink did not take a block.
pub type SinkError = Box<dyn std::error::Error + Send + Sync>;

/// Is given each finalized block before the store is, so it never misses one.
///
/// After a crash it may be given the last few again, so write in a way that replaces. A block
/// that a wider filter adds to comes a second time with only the added rows, and is then not
/// [whole](BlockRows::is_whole). Backfilled blocks come out of order.
pub trait Sink: Send {
    /// Makes the block's rows durable. It may block. If it fails, it is called again, and meanwhile
    /// blocks wait in the journal while queries and subscriptions go on.
    fn write(&mut self, header: &BlockHeader, rows: &BlockRows) -> Result<(), SinkError>;
}
