//! History as Parquet files in chain order, with an index of signatures and accounts.
//!
//! Every change writes new files and then replaces `manifest.json`, which lists them all. Files
//! that a crash left behind are removed at the next start.

mod backup;
mod compaction;
mod file;
mod index;
mod manifest;
mod read;
mod repair;
mod rewrite;
mod write;

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use itertools::Itertools;
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;

pub use self::backup::backup;
use self::compaction::{Merge, Merged};
pub use self::file::{OpenFile, StoredFile};
use self::index::Run;
use self::manifest::{MANIFEST, slots_of, time_span};
pub use self::manifest::{Manifest, Segment};
pub use self::read::Footer;
pub(crate) use self::rewrite::Rewriting;
use crate::durable::{self, At, DiskError};
use crate::store::Blocks;
use crate::{Batch, Committed, Contents, FORMAT, Retention};

const INDEX: &str = "index";
/// A batch that has both the tip and a backfill is split where its slots jump by more than this.
const JUMP: Slot = 256;
const MOST_SPLITS: usize = 3;

/// Why the Parquet store cannot be opened or written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ParquetError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("the store in {} is in format {format}, which needs a newer slotflow", folder.display())]
    Newer { folder: PathBuf, format: u32 },
    #[error("{} has Parquet files and no {MANIFEST}: restore it, or choose another folder", .0.display())]
    NoManifest(PathBuf),
    #[error("there is no Parquet store in {}", .0.display())]
    NoStore(PathBuf),
    #[error("{} is not empty, and is not a backup of this store: choose another folder", .0.display())]
    NotABackup(PathBuf),
}

/// See the module's documentation.
pub struct ParquetStore {
    folder: PathBuf,
    manifest: Arc<Manifest>,
    next_number: u64,
    merging: Option<JoinHandle<Result<Merged, DiskError>>>,
    closing: Arc<AtomicBool>,
}

impl ParquetStore {
    /// Opens or creates the store. The caller must hold the folder's journal, which is its lock.
    pub fn open(folder: &Path) -> Result<Self, ParquetError> {
        let folder = std::path::absolute(folder).at(folder)?;
        let found = Manifest::read(&folder)?;
        let is_new = found.is_none();
        let manifest = found.unwrap_or_else(Manifest::new);
        let (next_number, manifest) = (manifest.next_number, Arc::new(manifest));
        let mut store =
            Self { folder, manifest, next_number, merging: None, closing: Arc::default() };
        if is_new {
            store.publish(|_| {})?;
        }
        tidy(&store.folder, &store.manifest)?;
        Ok(store)
    }

    /// The store in `folder` as it is now, if there is one. It needs no lock and changes nothing.
    pub fn inspect(folder: &Path) -> Result<Option<Committed>, ParquetError> {
        let folder = std::path::absolute(folder).at(folder)?;
        Ok(Manifest::read(&folder)?.map(|manifest| committed(&Arc::new(manifest))))
    }

    pub(crate) fn committed(&self) -> Committed {
        committed(&self.manifest)
    }

    pub(crate) fn commit(&mut self, batch: &Batch) -> Result<(), DiskError> {
        let blocks = batch.blocks();
        let jump = |at: &usize| blocks[*at].0.header.slot - blocks[at - 1].0.header.slot;
        let splits =
            (1..blocks.len()).filter(|at| jump(at) > JUMP).k_largest_by_key(MOST_SPLITS, jump);
        let (mut segments, mut runs) = (Vec::new(), Vec::new());
        for (start, end) in splits.chain([0, blocks.len()]).sorted().tuple_windows() {
            let (blocks, number) = (&blocks[start..end], self.take_number());
            segments.push(Arc::new(write_segment(&self.folder, number, blocks)?));
            let mentions = blocks.iter().map(|(entry, rows)| (entry.header.slot, rows.mentions()));
            runs.push(Run::of_blocks(&self.folder, run_name(number), &mentions.collect_vec())?);
        }
        self.publish(|manifest| {
            manifest.coverage.merge(&batch.coverage());
            manifest.decoders.extend(batch.blocks().iter().map(|(_, rows)| rows.decoding));
            manifest.segments.extend(segments);
            manifest.index.extend(runs);
        })
    }

    /// Applies retention, takes the result of a merge that has ended, and starts the next.
    pub(crate) fn maintain(&mut self, retention: &Retention, room: u64) -> Result<(), DiskError> {
        if let Some(ended) = self.merging.take_if(|thread| thread.is_finished()) {
            self.install(ended.join().expect("a merge does not panic")?)?;
        }
        if self.merging.is_some() {
            return Ok(());
        }
        self.expire(retention)?;
        if let Some(merge) = Merge::choose(&self.manifest, retention, room) {
            let (folder, number, closing) =
                (self.folder.clone(), self.take_number(), self.closing.clone());
            let thread = std::thread::Builder::new().name("compaction".into());
            let thread = thread.spawn(move || merge.run(&folder, number, &closing));
            self.merging = Some(thread.at(&self.folder)?);
        }
        Ok(())
    }

    fn install(&mut self, merged: Merged) -> Result<(), DiskError> {
        fn replace<T>(list: &mut Vec<Arc<T>>, old: &[Arc<T>], new: Arc<T>) {
            list.retain(|item| !old.iter().any(|old| Arc::ptr_eq(old, item)));
            list.push(new);
        }
        self.publish(|manifest| match merged {
            Merged::Segments(old, new) => replace(&mut manifest.segments, &old, new),
            Merged::Runs(old, new) => replace(&mut manifest.index, &old, new),
        })
    }

    /// Deletes the oldest segments until the rest are within `retention`, and never the newest.
    fn expire(&mut self, retention: &Retention) -> Result<(), DiskError> {
        let times = |segments: &[Arc<Segment>]| time_span(segments.iter().filter_map(|s| s.times));
        let bytes = |segments: &[Arc<Segment>]| {
            segments.iter().map(|s| u128::from(s.bytes())).sum::<u128>()
        };
        let manifest = &self.manifest;
        let (newest, tables) =
            (times(&manifest.segments).map(|times| times.1), bytes(&manifest.segments));
        let (mut left, mut cut) = (tables, None);
        for (oldest, next) in manifest.clusters().tuple_windows() {
            // The index shrinks in proportion, a little later.
            let is_over =
                |size: u64| left * u128::from(manifest.bytes()) > u128::from(size) * tables;
            let age = times(oldest)
                .or(times(next))
                .zip(newest)
                .map(|((_, last), now)| now.abs_diff(last));
            let is_old = age.zip(retention.age).is_some_and(|(age, limit)| age > limit.as_secs());
            if !(is_old || retention.size.is_some_and(is_over)) {
                break;
            }
            // A gap that follows is not known to be old, and goes only with a block above it.
            (left, cut) = (left - bytes(oldest), Some((slots_of(oldest).end() + 1, next)));
        }
        let Some((kept_from, next)) = cut else { return Ok(()) };
        let first_time = times(next).map(|(time, _)| (*slots_of(next).start(), time));
        tracing::info!(kept_from, "retention is deleting the oldest blocks");
        self.publish(|manifest| {
            manifest.coverage.expire_below(kept_from);
            manifest.coverage.note_time(first_time);
            manifest.segments.retain(|segment| segment.last_slot >= kept_from);
            manifest.index.retain(|run| run.last_slot >= kept_from);
        })
    }

    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number - 1
    }

    /// Commits a change to the manifest. The files that it adds must be drafts.
    fn publish(&mut self, change: impl FnOnce(&mut Manifest)) -> Result<(), DiskError> {
        let (folder, mut new) = (&self.folder, Manifest::clone(&self.manifest));
        change(&mut new);
        (new.commits, new.next_number) = (new.commits + 1, self.next_number);
        new.segments.sort_by_key(|segment| segment.first_slot);
        new.index.sort_by_key(|run| run.first_slot);
        let only_in = |one: &Manifest, other: &Manifest| {
            let others: HashSet<u64> = other.files().map(|file| file.id).collect();
            one.files().filter(|file| !others.contains(&file.id)).cloned().collect_vec()
        };
        let (added, removed) = (only_in(&new, &self.manifest), only_in(&self.manifest, &new));

        // All that takes time or room comes first, so that old and new files are together only briefly.
        let path = folder.join(MANIFEST);
        durable::write_draft(&path, |file| file.write_all(&serde_json::to_vec(&new)?))?;
        added.iter().try_for_each(|file| file.list(folder))?;
        let folders: BTreeSet<_> = added.iter().filter_map(|file| file.path.parent()).collect();
        folders.into_iter().try_for_each(|name| durable::sync_folder(&folder.join(name)))?;
        durable::promote_draft(&path)?;
        self.manifest = Arc::new(new);
        removed.iter().try_for_each(|file| file.retire(folder))
    }
}

impl Drop for ParquetStore {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Relaxed);
        self.merging.take().map(JoinHandle::join);
    }
}

impl Manifest {
    fn new() -> Self {
        Self { format: FORMAT, id: rand::random(), next_number: 1, ..Self::default() }
    }
}

fn committed(manifest: &Arc<Manifest>) -> Committed {
    let contents = Contents::Parquet(manifest.clone());
    Committed { commits: manifest.commits, coverage: manifest.coverage.clone(), contents }
}

fn table_file_name(table: Table, number: u64) -> PathBuf {
    Path::new(table.name()).join(format!("{number:010}.parquet"))
}

fn run_name(number: u64) -> PathBuf {
    Path::new(INDEX).join(format!("{number:010}.run"))
}

fn write_segment(folder: &Path, number: u64, blocks: &Blocks) -> Result<Segment, DiskError> {
    let headers = || blocks.iter().map(|(entry, _)| &entry.header);
    let mut segment = Segment {
        first_slot: headers().map(|header| *header.covers().start()).min().unwrap_or(0),
        last_slot: headers().map(|header| header.slot).max().unwrap_or(0),
        times: time_span(headers().filter_map(|header| header.time.zip(header.time))),
        files: Default::default(),
    };
    for table in Table::ALL {
        let rows = crate::store::rows(blocks, table).collect_vec();
        if !rows.is_empty() {
            let write = |out: &mut (dyn Write + Send)| Ok(write::write_blocks(table, &rows, out)?);
            segment
                .files
                .insert(table, StoredFile::create(folder, table_file_name(table, number), write)?);
        }
    }
    Ok(segment)
}

/// Makes the store's folders, and removes the files of ours that the manifest does not list.
fn tidy(folder: &Path, manifest: &Manifest) -> Result<(), DiskError> {
    let listed: HashSet<PathBuf> = manifest.files().map(|file| folder.join(&file.path)).collect();
    for name in Table::ALL.map(Table::name).into_iter().chain([INDEX]) {
        let inner = folder.join(name);
        fs::create_dir_all(&inner).at(&inner)?;
        for entry in inner.read_dir().at(&inner)? {
            let path = entry.at(&inner)?.path();
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            let is_ours = name.split_once('.').is_some_and(|(number, kind)| {
                number.len() == 10
                    && number.parse::<u64>().is_ok()
                    && matches!(kind, "parquet" | "parquet.tmp" | "run" | "run.tmp")
            });
            if is_ours && !listed.contains(&path) {
                durable::remove_if_present(&path)?;
            }
        }
    }
    durable::sync_folder(folder)
}
