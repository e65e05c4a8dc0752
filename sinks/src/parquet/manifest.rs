//! The commit record of the Parquet store. Only what it lists exists.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use slotflow_chain::tables::Table;
use slotflow_chain::{Coverage, Slot};

use super::index::Run;
use super::{ParquetError, StoredFile};
use crate::FORMAT;
use crate::durable::At;

pub(super) const MANIFEST: &str = "manifest.json";

/// Whole blocks, in one file for each table that has rows of them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    /// The slots that its blocks account for lie within these. Segments can overlap.
    pub first_slot: Slot,
    /// The slot of its last block.
    pub last_slot: Slot,
    /// The earliest and latest of its blocks' times, in Unix seconds, if any has one.
    pub times: Option<(i64, i64)>,
    /// Its files.
    pub files: BTreeMap<Table, Arc<StoredFile>>,
}

impl Segment {
    /// Whether it may have rows in `slots`.
    pub fn overlaps(&self, slots: &RangeInclusive<Slot>) -> bool {
        self.first_slot <= *slots.end() && *slots.start() <= self.last_slot
    }

    pub(super) fn bytes(&self) -> u64 {
        self.files.values().map(|file| file.bytes).sum()
    }
}

/// The Parquet store as of one commit. Its files stay readable for as long as it is held.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub(super) format: u32,
    /// Tells this store and its copies from others.
    pub(super) id: u32,
    pub(super) commits: u64,
    /// Each set of decoders that blocks have been committed under.
    pub(super) decoders: BTreeSet<u64>,
    /// How often a segment has been decoded again.
    pub(super) rewrites: u64,
    /// No file has this number or a higher one.
    pub(super) next_number: u64,
    pub(super) coverage: Coverage,
    /// In the order of their first slots.
    pub segments: Vec<Arc<Segment>>,
    /// Likewise.
    pub(super) index: Vec<Arc<Run>>,
}

/// All that can be assumed of a manifest of any format.
#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

impl Manifest {
    /// The manifest in `folder`, or `None` if that holds no store.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>, ParquetError> {
        let path = folder.join(MANIFEST);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let mut files = folder.join(Table::Blocks.name()).read_dir().into_iter().flatten();
                return files
                    .next()
                    .map_or(Ok(None), |_| Err(ParquetError::NoManifest(folder.into())));
            }
            text => text.at(&path)?,
        };
        let Versioned { format } = serde_json::from_slice(&text).at(&path)?;
        if format > FORMAT {
            return Err(ParquetError::Newer { folder: folder.into(), format });
        }
        let manifest: Self = serde_json::from_slice(&text).at(&path)?;
        manifest.files().for_each(|file| file.locate(folder));
        Ok(Some(manifest))
    }

    /// Stores that have only ever had the `current` decoders have the same rows of a block.
    pub(crate) fn decoding(&self, current: u64) -> String {
        let is_uniform = self.rewrites == 0 && self.decoders.iter().all(|&it| it == current);
        if is_uniform { String::new() } else { format!("{} {}", self.id, self.rewrites) }
    }

    /// Every file, those of the index too.
    pub fn files(&self) -> impl Iterator<Item = &Arc<StoredFile>> {
        let tables = self.segments.iter().flat_map(|segment| segment.files.values());
        tables.chain(self.index.iter().map(|run| &run.file))
    }

    /// The size of them all.
    pub fn bytes(&self) -> u64 {
        self.files().map(|file| file.bytes).sum()
    }

    /// The files of a table that may have rows in `slots`.
    pub fn files_of(
        &self,
        table: Table,
        slots: RangeInclusive<Slot>,
    ) -> impl Iterator<Item = (&Segment, &Arc<StoredFile>)> {
        let segments = self.segments.iter().filter(move |segment| segment.overlaps(&slots));
        segments.filter_map(move |segment| Some((&**segment, segment.files.get(&table)?)))
    }

    /// The segments, in groups that share no slot with any other.
    pub(super) fn clusters(&self) -> impl Iterator<Item = &[Arc<Segment>]> {
        let mut reach = 0;
        self.segments.chunk_by(move |below, above| {
            reach = below.last_slot.max(reach);
            above.first_slot <= reach
        })
    }
}

/// The slots from the first of some segments to the last.
pub(super) fn slots_of(segments: &[Arc<Segment>]) -> RangeInclusive<Slot> {
    let first = segments.iter().map(|segment| segment.first_slot).min();
    first.unwrap_or(1)..=segments.iter().map(|segment| segment.last_slot).max().unwrap_or(0)
}

/// The earliest and latest of some times.
pub(super) fn time_span(spans: impl Iterator<Item = (i64, i64)>) -> Option<(i64, i64)> {
    spans.reduce(|(first, last), (from, to)| (first.min(from), last.max(to)))
}
