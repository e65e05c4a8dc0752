//! Replaces the files of the decoded tables, one segment at a time.
//!
//! A transaction's decoded rows are in the segment that has the rows they were made from, so each
//! segment is read alone. One that tops up others borrows only their `blocks`.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use arrow::array::RecordBatch;
use itertools::Itertools;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, rows};

use super::compaction::merge_files;
use super::manifest::slots_of;
use super::{Manifest, ParquetStore, Segment, StoredFile, committed, table_file_name, write};
use crate::{DiskError, Next, Rewrite};

/// Segments that share slots, which are done before any of them may be merged or expire.
pub(crate) struct Rewriting {
    /// The last is under way.
    left: Vec<Arc<Segment>>,
    last_slot: Slot,
    /// The lowest of its slots that has no draft.
    from: Option<Slot>,
    drafts: BTreeMap<Table, Vec<Arc<StoredFile>>>,
}

impl Segment {
    fn with_files(&self, files: BTreeMap<Table, Arc<StoredFile>>) -> Arc<Self> {
        Arc::new(Self { files, ..*self })
    }
}

impl ParquetStore {
    pub(crate) fn next_rewrite(&self, rewrite: &mut Rewrite) -> Next {
        if rewrite.segments.is_none() {
            let is_due = |cluster: &&[Arc<Segment>]| {
                let slots = slots_of(cluster);
                *slots.end() >= rewrite.next && *slots.start() <= rewrite.last
            };
            let Some(cluster) = self.manifest.clusters().find(is_due) else { return Next::Done };
            if self.merging.is_some() {
                return Next::Wait;
            }
            rewrite.next = rewrite.next.min(*slots_of(cluster).start());
            let (left, last_slot) = (cluster.to_vec(), *slots_of(cluster).end());
            rewrite.segments =
                Some(Rewriting { left, last_slot, from: None, drafts: BTreeMap::new() });
        }
        let Some((own, from)) =
            rewrite.segments.as_ref().and_then(|r| Some((r.left.last()?, r.from)))
        else {
            return Next::Done;
        };
        let slots = from.unwrap_or(own.first_slot)..=own.last_slot;
        let part = |segment: &Arc<Segment>| {
            let is_read = |table: Table| Arc::ptr_eq(segment, own) || table == Table::Blocks;
            let files = segment.files.iter().filter(|(table, _)| is_read(**table));
            segment.with_files(files.map(|(table, file)| (*table, file.clone())).collect())
        };
        let segments =
            self.manifest.segments.iter().filter(|s| s.overlaps(&slots)).map(part).collect();
        let source =
            Manifest { segments, coverage: self.manifest.coverage.clone(), ..Manifest::default() };
        Next::Rows(committed(&source.into()), slots)
    }

    pub(crate) fn rewrite(
        &mut self,
        rewrite: &mut Rewrite,
        last: Slot,
        tables: &[(Table, RecordBatch)],
    ) -> Result<(), DiskError> {
        let Some(Rewriting { left, last_slot, from, drafts }) = &mut rewrite.segments else {
            return Ok(());
        };
        let number = self.take_number();
        for (table, rows) in tables.iter().filter(|(_, rows)| rows.num_rows() > 0) {
            let blocks =
                rows::slots(rows).iter().dedup().map(|&slot| rows::in_slots(rows, slot..=slot));
            let blocks = blocks.collect_vec();
            let write = |out: &mut (dyn Write + Send)| {
                Ok(write::write_blocks(*table, &blocks.iter().collect_vec(), out)?)
            };
            let draft = StoredFile::create(&self.folder, table_file_name(*table, number), write)?;
            drafts.entry(*table).or_default().push(draft);
        }
        *from = Some(last + 1);
        let Some(old) = left.pop_if(|segment| segment.last_slot <= last) else { return Ok(()) };

        let (mut files, number) = (old.files.clone(), self.take_number());
        files.retain(|table, _| !table.is_decoded());
        for (table, drafts) in std::mem::take(drafts) {
            let write = |out: &mut (dyn Write + Send)| {
                merge_files(table, &drafts.iter().collect_vec(), out, || Ok(()))
            };
            files.insert(
                table,
                StoredFile::create(&self.folder, table_file_name(table, number), write)?,
            );
        }
        self.publish(|manifest| {
            manifest.segments.retain(|segment| !Arc::ptr_eq(segment, &old));
            manifest.segments.push(old.with_files(files));
            manifest.rewrites += 1;
        })?;
        *from = None;
        if left.is_empty() {
            (rewrite.next, rewrite.segments) = (*last_slot + 1, None);
        }
        Ok(())
    }
}
