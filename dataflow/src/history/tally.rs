//! The view's counts over finalized blocks, as they are saved with each commit.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::{Coverage, describe};
use slotflow_operators::activity::{self, Counts};
use slotflow_query::{Engine, QueryError, Snapshot};
use slotflow_sinks::journal::Entry;
use slotflow_sinks::{Committed, checkpoint};

/// See the module's documentation.
#[derive(Serialize, Deserialize)]
pub struct Tally {
    coverage: Coverage,
    counts: BTreeMap<String, Counts>,
}

impl Tally {
    /// The saved one, if it has all that the store has and nothing that is not also in the journal.
    pub fn load(folder: &Path, store: &Coverage, journal: &[Entry]) -> Option<Self> {
        let loaded = checkpoint::load::<Self>(folder);
        let tally = loaded.inspect_err(|error| tracing::warn!("{}", describe(error))).ok()??;
        let mut both = store.clone();
        journal.iter().for_each(|entry| both.add(&entry.filter, &entry.header));
        (tally.coverage.includes(store) && both.includes(&tally.coverage)).then_some(tally)
    }

    /// Counts by scanning the store.
    pub(super) async fn scan(engine: &Engine, store: Committed) -> Result<Self, QueryError> {
        let coverage = store.coverage.clone();
        let rows = engine
            .run_internal(activity::SQL.into(), Snapshot::of_store(Arc::new(store)).into())
            .await?;
        Ok(Self { coverage, counts: rows.iter().flat_map(activity::from_batch).collect() })
    }

    pub(super) fn has(&self, entry: &Entry) -> bool {
        self.coverage.holds(&entry.filter, entry.header.slot)
    }

    /// Adds a block, unless it has that already.
    pub(super) fn add(&mut self, entry: &Entry, rows: &BlockRows) {
        if self.has(entry) {
            return;
        }
        self.coverage.add(&entry.filter, &entry.header);
        for (program, (instructions, transactions, failed)) in
            activity::count(&rows[Table::Instructions])
        {
            let sums = self.counts.entry(program).or_default();
            *sums = (sums.0 + instructions, sums.1 + transactions, sums.2 + failed);
        }
    }

    pub(super) fn counts(&self) -> Vec<(String, Counts)> {
        self.counts.clone().into_iter().collect()
    }
}
