//! A block between the journal and the store.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Instant;

use slotflow_chain::tables::{BlockRows, Table};
use slotflow_operators::decode::Decoders;
use slotflow_operators::rows::RowBuilder;
use slotflow_sinks::DiskError;
use slotflow_sinks::journal::Entry;

/// A finalized block that the store does not hold yet.
#[derive(Debug)]
pub struct Unstored {
    /// Where it is in the journal.
    pub entry: Entry,
    /// When it was finalized.
    pub since: Instant,
    rows: Option<Arc<BlockRows>>,
    /// The version of the decoders that it came under, if that was in this run.
    pub(crate) decoding: Option<u64>,
    decoders: Decoders,
}

impl Unstored {
    /// It keeps its rows only if `has_room`.
    pub(crate) fn new(
        entry: Entry,
        rows: Option<Arc<BlockRows>>,
        has_room: bool,
        decoders: &Decoders,
    ) -> Self {
        let (decoding, rows) = (rows.as_ref().map(|rows| rows.decoding), rows.filter(|_| has_room));
        Self { entry, since: Instant::now(), rows, decoding, decoders: decoders.clone() }
    }

    pub(crate) fn is_in_memory(&self) -> bool {
        self.rows.is_some()
    }

    /// Its rows, which may have to be built again from the journal.
    pub fn rows(&self) -> Result<Arc<BlockRows>, DiskError> {
        self.rows.clone().map_or_else(|| self.build(), Ok)
    }

    /// The same, as today's decoders make them.
    pub fn rows_to_store(&self) -> Result<Arc<BlockRows>, DiskError> {
        let version = self.decoders.current().version;
        self.rows.clone().filter(|rows| rows.decoding == version).map_or_else(|| self.build(), Ok)
    }

    /// Whether the rows that it came as may differ from these.
    pub fn came_as_other_than(&self, rows: &BlockRows) -> bool {
        let differs = |own: &Arc<BlockRows>| Table::OF_IDLS.iter().any(|&it| own[it] != rows[it]);
        self.decoding.is_some_and(|own| own != rows.decoding)
            && self.rows.as_ref().is_none_or(differs)
    }

    fn build(&self) -> Result<Arc<BlockRows>, DiskError> {
        thread_local!(static BUILDER: RefCell<RowBuilder> = RefCell::default());
        let (block, registry) = (self.entry.read()?, self.decoders.current());
        Ok(BUILDER.with_borrow_mut(|builder| builder.build(&block, &registry)).into())
    }

    pub(crate) fn memory(&self) -> usize {
        self.rows.as_ref().map_or(0, |rows| rows.size())
    }
}
