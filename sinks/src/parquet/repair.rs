//! Takes damaged segments out of the Parquet store, and builds damaged runs of the index again.

use std::fs;
use std::io;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use itertools::Itertools;
use slotflow_chain::mentions::Mentions;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, SlotSet, rows};

use super::index::Run;
use super::manifest::slots_of;
use super::{Manifest, ParquetStore, run_name};
use crate::durable::{At, DiskError};

/// Where the files of discarded segments are left, in case the blocks cannot be had again.
const DAMAGED: &str = "damaged";
/// How many row groups of transactions go into one new run.
const GROUPS_IN_RUN: usize = 8;

impl Manifest {
    /// The slots that go when these are discarded, because segments go whole.
    pub(crate) fn discarded_with(&self, slots: &SlotSet) -> SlotSet {
        let mut all = slots.clone();
        let clusters =
            self.clusters().map(slots_of).filter(|cluster| slots.overlaps(cluster.clone()));
        clusters.for_each(|cluster| all.insert(cluster));
        all
    }
}

impl ParquetStore {
    pub(crate) fn discard(&mut self, slots: &SlotSet) -> Result<(), DiskError> {
        let slots = self.manifest.discarded_with(slots);
        let is_hit = |first: Slot, last: Slot| slots.overlaps(first..=last);
        let segments = self.manifest.segments.iter().filter(|s| is_hit(s.first_slot, s.last_slot));
        for file in segments.flat_map(|segment| segment.files.values()) {
            let aside = self.folder.join(DAMAGED).join(&file.path);
            fs::create_dir_all(aside.parent().unwrap_or(&aside)).at(&aside)?;
            match fs::hard_link(self.folder.join(&file.path), &aside) {
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::NotFound | io::ErrorKind::AlreadyExists
                    ) => {}
                linked => linked.at(&aside)?,
            }
        }
        self.publish(|manifest| {
            manifest.segments.retain(|segment| !is_hit(segment.first_slot, segment.last_slot));
            slots.intervals().for_each(|(first, last)| manifest.coverage.discard(first..=last));
        })
    }

    /// Replaces the runs with these paths by ones that are made from the tables.
    pub fn reindex(&mut self, paths: &[PathBuf]) -> Result<(), DiskError> {
        if paths.is_empty() {
            return Ok(());
        }
        let manifest = self.manifest.clone();
        let is_damaged = |run: &Arc<Run>| paths.contains(&run.file.path);
        let mut runs = Vec::new();
        for damaged in manifest.index.iter().filter(|run| is_damaged(run)) {
            let (mut left, mut blocks, mut groups) = (Some(damaged.first_slot), Vec::new(), 0);
            while let Some(first) = left {
                let group = manifest.nearest_group(
                    Table::Transactions,
                    first..=damaged.last_slot,
                    false,
                )?;
                left = group
                    .as_ref()
                    .map(|slots| *slots.end())
                    .filter(|&end| end < damaged.last_slot)
                    .map(|end| end + 1);
                if let Some(slots) = group {
                    blocks.extend(self.mentions(slots)?);
                    groups += 1;
                }
                if !blocks.is_empty() && (left.is_none() || groups % GROUPS_IN_RUN == 0) {
                    let (taken, name) = (std::mem::take(&mut blocks), run_name(self.take_number()));
                    let taken =
                        taken.iter().map(|(slot, mentions)| (*slot, mentions)).collect_vec();
                    runs.push(Run::of_blocks(&self.folder, name, &taken)?);
                }
            }
        }
        self.publish(|manifest| {
            manifest.index.retain(|run| !is_damaged(run));
            manifest.index.extend(runs);
        })
    }

    fn mentions(&self, slots: RangeInclusive<Slot>) -> Result<Vec<(Slot, Mentions)>, DiskError> {
        let mut tables: Vec<RecordBatch> = Vec::new();
        for table in Table::ALL {
            let columns = (0..table.schema().fields().len()).collect_vec();
            let parts = self.manifest.read_slots(table, slots.clone(), &columns)?;
            tables.push(rows::merge(table, parts).map_err(io::Error::other).at(&self.folder)?);
        }
        let of_block = |&slot: &Slot| {
            let block = tables.iter().map(|rows| rows::in_slots(rows, slot..=slot)).collect_vec();
            (slot, Mentions::of(|table| &block[table as usize]))
        };
        Ok(rows::slots(&tables[Table::Transactions as usize])
            .iter()
            .dedup()
            .map(of_block)
            .collect())
    }
}
