//! Merges small segments into large ones, and short runs of the index into long ones.
//!
//! A merge takes neighbours of like size, so each byte is rewritten only a few times. It runs on a
//! thread of its own and touches nothing: the store swaps its result in with one commit.

use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use itertools::Itertools;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, rows};

use super::index::Run;
use super::manifest::{slots_of, time_span};
use super::read::Footer;
use super::write::{TableWriter, group_rows};
use super::{JUMP, Manifest, Segment, StoredFile, run_name, table_file_name};
use crate::{DiskError, Retention};

const SEGMENT_BYTES: u64 = 1 << 30;
const RUN_BYTES: u64 = 16 << 30;
const FEWEST_MERGED: usize = 8;
const MOST_MERGED: usize = 64;
/// Retention deletes whole segments, so none may be more than this part of what it keeps.
const RETENTION_STEPS: u64 = 8;

pub(super) enum Merge {
    Segments(Vec<Arc<Segment>>),
    Runs(Vec<Arc<Run>>, Slot),
}

pub(super) enum Merged {
    Segments(Vec<Arc<Segment>>, Arc<Segment>),
    Runs(Vec<Arc<Run>>, Arc<Run>),
}

impl Merge {
    /// The merge that is most due, of those that write at most `room` bytes.
    pub(super) fn choose(manifest: &Manifest, retention: &Retention, room: u64) -> Option<Self> {
        let Manifest { segments, index, coverage, .. } = manifest;
        let step = retention.size.map_or(u64::MAX, |size| size / RETENTION_STEPS).min(room);
        let is_mostly_expired = |run: &&Arc<Run>| {
            run.first_slot.midpoint(run.last_slot) < coverage.kept_from() && run.file.bytes <= room
        };
        let sizes = index.iter().map(|run| run.file.bytes).collect_vec();
        let runs = window(&sizes, RUN_BYTES.min(step), |_| true).map(|runs| index[runs].to_vec());
        let expired = || index.iter().find(is_mostly_expired).map(|run| vec![run.clone()]);
        if let Some(runs) = runs.or_else(expired) {
            return Some(Self::Runs(runs, coverage.kept_from()));
        }
        let allows = |chosen: Range<usize>| {
            let chosen = &segments[chosen];
            // A segment across a wide gap would tie all that later fills it into one cluster.
            let is_close = |pair: &[Arc<Segment>]| {
                pair[1].first_slot.saturating_sub(pair[0].last_slot) <= JUMP
            };
            let is_brief = |age: Duration| {
                let times = time_span(chosen.iter().filter_map(|segment| segment.times));
                times.is_none_or(|(first, last)| {
                    last.abs_diff(first) <= age.as_secs() / RETENTION_STEPS
                })
            };
            chosen.windows(2).all(is_close) && retention.age.is_none_or(is_brief)
        };
        let sizes = segments.iter().map(|segment| segment.bytes()).collect_vec();
        let chosen = window(&sizes, SEGMENT_BYTES.min(step), allows)?;
        Some(Self::Segments(segments[chosen].to_vec()))
    }

    /// Writes the drafts of the file number `number`. It gives up when `stop` is set.
    pub(super) fn run(
        self,
        folder: &Path,
        number: u64,
        stop: &AtomicBool,
    ) -> Result<Merged, DiskError> {
        let go_on = || match stop.load(Ordering::Relaxed) {
            true => Err(io::Error::other("the store is closing")),
            false => Ok(()),
        };
        let segments = match self {
            Self::Segments(segments) => segments,
            Self::Runs(runs, kept_from) => {
                let merged = Run::merge(folder, run_name(number), &runs, kept_from, go_on)?;
                return Ok(Merged::Runs(runs, merged));
            }
        };
        let (first_slot, last_slot) = slots_of(&segments).into_inner();
        let times = time_span(segments.iter().filter_map(|segment| segment.times));
        let mut merged = Segment { first_slot, last_slot, times, files: Default::default() };
        for table in Table::ALL {
            let files =
                segments.iter().filter_map(|segment| segment.files.get(&table)).collect_vec();
            // Damage must not be copied under a new checksum.
            files.iter().try_for_each(|file| file.copy_checked(io::sink()))?;
            if !files.is_empty() {
                let path: PathBuf = table_file_name(table, number);
                let write = |out: &mut (dyn Write + Send)| merge_files(table, &files, out, go_on);
                merged.files.insert(table, StoredFile::create(folder, path, write)?);
            }
        }
        Ok(Merged::Segments(segments, Arc::new(merged)))
    }
}

/// The highest and then longest run of neighbours that is worth merging, within `limit` bytes.
fn window(
    sizes: &[u64],
    limit: u64,
    allows: impl Fn(Range<usize>) -> bool,
) -> Option<Range<usize>> {
    (2..=sizes.len()).rev().find_map(|end| {
        let (mut total, mut largest, mut best) = (0, 0, None);
        for start in (end.saturating_sub(MOST_MERGED)..end).rev() {
            (total, largest) = (total + sizes[start], sizes[start].max(largest));
            if total > limit || !allows(start..end) {
                break;
            }
            let is_step_up = end - start >= FEWEST_MERGED && largest * 4 <= total;
            let is_last_step = largest < limit / 2 && total >= limit / 2 && end - start > 1;
            best = (is_step_up || is_last_step).then_some(start..end).or(best);
        }
        best
    })
}

/// Copies each row group that is full and shares its slots with no other, and rewrites the rest.
pub(super) fn merge_files(
    table: Table,
    files: &[&Arc<StoredFile>],
    out: impl Write + Send,
    go_on: impl Fn() -> io::Result<()>,
) -> io::Result<u64> {
    let mut inputs = Vec::new();
    for file in files {
        let open = file.open().map_err(io::Error::other)?;
        inputs.push((Footer::load(&open)?, open));
    }
    let groups = inputs.iter().flat_map(|input| {
        let rows = input.0.parquet().row_groups().iter().map(|group| group.num_rows() as usize);
        input
            .0
            .groups
            .iter()
            .zip(rows)
            .enumerate()
            .map(move |(at, (slots, rows))| (slots, rows, input, at))
    });
    let mut groups = groups.sorted_by_key(|(slots, ..)| slots.start()).peekable();
    let columns = (0..table.schema().fields().len()).collect_vec();
    let (mut writer, mut from, mut reach) = (TableWriter::new(table, out)?, 0, None);
    while let Some((slots, mut rows, (footer, file), number)) = groups.next() {
        go_on()?;
        let mut is_alone = reach < Some(from);
        let mut last = slots;
        reach = reach.max(Some(*slots.end()));
        while let Some((next, more, ..)) = groups
            .next_if(|(next, ..)| rows < group_rows(table) / 2 || next.start() == last.start())
        {
            (rows, last, is_alone, reach) =
                (rows + more, next, false, reach.max(Some(*next.end())));
        }
        let to = groups.peek().map_or(Slot::MAX, |(next, ..)| next.start() - 1);
        if is_alone && *slots.end() <= to {
            writer.copy(file, footer.parquet(), number)?;
        } else {
            let read =
                |(footer, file): &(Footer, _)| footer.read_slots(file, &(from..=to), &columns);
            let parts = inputs.iter().map(read).flatten_ok().try_collect()?;
            writer.encode(&[&rows::merge(table, parts).map_err(io::Error::other)?])?;
        }
        from = to.saturating_add(1);
    }
    Ok(writer.finish()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_stay_few_and_each_byte_is_rewritten_a_few_times() {
        let (mut sizes, mut rewritten, commits) = (Vec::new(), 0, 20_000);
        for commit in 0..commits {
            sizes.push(8 + commit % 5);
            while let Some(chosen) = window(&sizes, u64::MAX, |_| true) {
                let total: u64 = sizes[chosen.clone()].iter().sum();
                sizes.splice(chosen, [total]);
                rewritten += total;
            }
            assert!(sizes.len() <= 32, "{sizes:?}");
        }
        assert!(rewritten < 8 * sizes.iter().sum::<u64>());
    }
}
