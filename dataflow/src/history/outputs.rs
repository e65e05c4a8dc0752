//! Gives each batch to the sinks that were built in, before the store has it.

use slotflow_chain::Coverage;
use slotflow_sinks::{Batch, Sink, SinkError};

/// Each sink, with what it has been given since the start.
pub(super) struct Outputs(Vec<(Box<dyn Sink>, Coverage)>);

impl Outputs {
    pub(super) fn new(sinks: Vec<Box<dyn Sink>>) -> Self {
        Self(sinks.into_iter().map(|sink| (sink, Coverage::default())).collect())
    }

    /// A batch that is offered again, because something failed, goes on from where it had got to.
    pub(super) fn write(&mut self, batch: &Batch) -> Result<(), SinkError> {
        for (sink, given) in &mut self.0 {
            for (entry, rows) in batch.blocks() {
                if !given.holds(&entry.filter, entry.header.slot) {
                    sink.write(&entry.header, rows)?;
                    given.add(&entry.filter, &entry.header);
                }
            }
        }
        Ok(())
    }
}
