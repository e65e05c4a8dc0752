//! History as Parquet files, one for each table and commit, sorted in chain order.
//!
//! A commit writes its files and then replaces `manifest.json`, which lists every file. Only what
//! the manifest lists exists. Files that a crash left behind are removed at the next start.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, ZstdLevel};
use parquet::file::properties::WriterProperties;
use serde::{Deserialize, Serialize};
use slotflow_chain::tables::Table;
use slotflow_chain::{Coverage, Slot};

use crate::durable::{self, At, DiskError};
use crate::{Batch, Committed, Contents, FORMAT};

const MANIFEST: &str = "manifest.json";
const ROW_GROUP_ROWS: usize = 128 << 10;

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
}

/// One file of one table.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct DataFile {
    pub table: Table,
    /// In the manifest, relative to the store's folder.
    pub path: PathBuf,
    pub first_slot: Slot,
    pub last_slot: Slot,
    pub rows: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    commits: u64,
    coverage: Coverage,
    files: Vec<DataFile>,
}

/// All that can be assumed of a manifest of any format.
#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

/// See the module's documentation.
#[derive(Debug)]
pub struct ParquetStore {
    folder: PathBuf,
    manifest: Manifest,
}

impl ParquetStore {
    /// Opens or creates the store. The caller must hold the folder's journal, which is its lock.
    pub fn open(folder: &Path) -> Result<Self, ParquetError> {
        let folder = std::path::absolute(folder).at(folder)?;
        let mut store =
            Self { folder, manifest: Manifest { format: FORMAT, ..Manifest::default() } };
        match read_manifest(&store.folder)? {
            Some(manifest) => store.manifest = manifest,
            None => store.publish(store.manifest.clone())?,
        }
        for table in Table::ALL {
            let table_folder = store.folder.join(table.name());
            fs::create_dir_all(&table_folder).at(&table_folder)?;
            let uncommitted = store.folder.join(file_name(table, store.manifest.commits + 1));
            durable::remove_if_present(&uncommitted)?;
            durable::remove_if_present(&durable::draft_of(&uncommitted))?;
        }
        durable::sync_parent(&store.folder.join(MANIFEST))?;
        Ok(store)
    }

    /// Sees whether the store could be opened, and changes nothing.
    pub fn check(folder: &Path) -> Result<(), ParquetError> {
        read_manifest(folder).map(drop)
    }

    pub(crate) fn committed(&self) -> Committed {
        let Manifest { commits, coverage, mut files, .. } = self.manifest.clone();
        files.iter_mut().for_each(|file| file.path = self.folder.join(&file.path));
        Committed { commits, coverage, contents: Contents::Parquet(files) }
    }

    pub(crate) fn commit(&mut self, batch: &Batch) -> Result<(), ParquetError> {
        let mut manifest = self.manifest.clone();
        manifest.commits += 1;
        manifest.coverage.merge(&batch.coverage());
        for table in Table::ALL {
            let slots = || batch.rows(table).map(|(slot, _)| slot);
            let Some((first_slot, last_slot)) = slots().min().zip(slots().max()) else { continue };
            let path = file_name(table, manifest.commits);
            let bytes =
                durable::replace(&self.folder.join(&path), |file| Ok(write(table, batch, file)?))?;
            let rows = batch.rows(table).map(|(_, rows)| rows.num_rows() as u64).sum();
            manifest.files.push(DataFile { table, path, first_slot, last_slot, rows, bytes });
        }
        Ok(self.publish(manifest)?)
    }

    fn publish(&mut self, manifest: Manifest) -> Result<(), DiskError> {
        let write = |file: &mut fs::File| file.write_all(&serde_json::to_vec(&manifest)?);
        durable::replace(&self.folder.join(MANIFEST), write)?;
        self.manifest = manifest;
        Ok(())
    }
}

/// The manifest, or `None` if the folder holds no store.
fn read_manifest(folder: &Path) -> Result<Option<Manifest>, ParquetError> {
    let path = folder.join(MANIFEST);
    let text = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let has_files = folder.join(file_name(Table::Blocks, 1)).exists();
            return if has_files { Err(ParquetError::NoManifest(folder.into())) } else { Ok(None) };
        }
        text => text.at(&path)?,
    };
    let Versioned { format } = serde_json::from_slice(&text).at(&path)?;
    if format > FORMAT {
        return Err(ParquetError::Newer { folder: folder.into(), format });
    }
    Ok(Some(serde_json::from_slice(&text).at(&path)?))
}

fn file_name(table: Table, commit: u64) -> PathBuf {
    Path::new(table.name()).join(format!("{commit:010}.parquet"))
}

fn write(table: Table, batch: &Batch, file: &mut fs::File) -> parquet::errors::Result<()> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(1)?))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .build();
    let mut writer = ArrowWriter::try_new(file, table.schema(), Some(properties))?;
    batch.rows(table).try_for_each(|(_, rows)| writer.write(rows))?;
    writer.close().map(drop)
}
