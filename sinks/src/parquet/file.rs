//! One immutable file of the store, from its draft to its deletion.
//!
//! A file has its listed name only while the manifest lists it, so that a program that reads a whole
//! folder sees neither drafts nor files that compaction has replaced. Readers that still hold a
//! replaced file follow it to its new name, and the last of them deletes it.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;
use parquet::file::reader::{ChunkReader, Length};
use serde::{Deserialize, Serialize};

use crate::durable::{self, At, DiskError};

const BUFFER: usize = 1 << 20;

#[derive(Debug, Default)]
struct Place {
    path: PathBuf,
    is_listed: bool,
}

/// See the module's documentation.
#[derive(Debug, Serialize, Deserialize)]
pub struct StoredFile {
    /// Relative to the store's folder.
    pub path: PathBuf,
    /// Its rows, or the entries of an index.
    pub rows: u64,
    /// Its size.
    pub bytes: u64,
    pub(super) crc32: u32,
    #[serde(skip)]
    place: RwLock<Place>,
    /// Never the same for two files of one process.
    #[serde(skip, default = "next_id")]
    pub(super) id: u64,
}

fn next_id() -> u64 {
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
}

impl StoredFile {
    /// Writes a draft. `write` returns how many rows it wrote.
    pub(super) fn create(
        folder: &Path,
        path: PathBuf,
        write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<u64>,
    ) -> Result<Arc<Self>, DiskError> {
        let draft = durable::draft_of(&folder.join(&path));
        let place = RwLock::new(Place { path: draft.clone(), is_listed: false });
        let mut stored = Self { path, rows: 0, bytes: 0, crc32: 0, place, id: next_id() };
        let file = File::create(&draft).at(&draft)?;
        let mut out = BufWriter::with_capacity(BUFFER, Summed::new(&file));
        stored.rows = write(&mut out).at(&draft)?;
        (stored.bytes, stored.crc32) = out.into_inner().at(&draft)?.finish();
        file.sync_all().at(&draft)?;
        Ok(Arc::new(stored))
    }

    /// Says where a file that was read from a manifest is.
    pub(super) fn locate(&self, folder: &Path) {
        *self.place.write() = Place { path: folder.join(&self.path), is_listed: true };
    }

    /// Gives a draft its listed name.
    pub(super) fn list(&self, folder: &Path) -> Result<(), DiskError> {
        self.rename(folder.join(&self.path), true)
    }

    /// Has it deleted once nobody reads it.
    pub(super) fn retire(&self, folder: &Path) -> Result<(), DiskError> {
        match self.rename(durable::draft_of(&folder.join(&self.path)), false) {
            Err(error) if error.cause().kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }

    fn rename(&self, path: PathBuf, is_listed: bool) -> Result<(), DiskError> {
        let mut place = self.place.write();
        fs::rename(&place.path, &path).at(&path)?;
        *place = Place { path, is_listed };
        Ok(())
    }

    /// Adds its name to an error.
    pub(super) fn fault(&self, error: impl Into<io::Error>) -> DiskError {
        DiskError::new(&self.place.read().path, error.into())
    }

    /// Opens it for reading.
    pub fn open(&self) -> Result<OpenFile, DiskError> {
        let place = self.place.read();
        Ok(OpenFile { file: File::open(&place.path).at(&place.path)?.into(), len: self.bytes })
    }

    /// Copies all of it to `out`, and fails if that is not what was written.
    pub fn copy_checked(&self, out: impl Write) -> Result<(), DiskError> {
        let (file, mut out) = (self.open()?.file, Summed::new(out));
        let copied = io::copy(&mut BufReader::with_capacity(BUFFER, &*file), &mut out);
        copied.map_err(|error| self.fault(error))?;
        let why = match out.finish() {
            (bytes, _) if bytes != self.bytes => format!("it has {bytes} bytes of {}", self.bytes),
            (_, crc32) if crc32 != self.crc32 => "its checksum is wrong".into(),
            _ => return Ok(()),
        };
        Err(self.fault(io::Error::new(io::ErrorKind::InvalidData, why)))
    }
}

impl Drop for StoredFile {
    fn drop(&mut self) {
        self.forget_footer();
        let Place { path, is_listed } = self.place.get_mut();
        let is_draft = !*is_listed && !path.as_os_str().is_empty();
        if is_draft && let Err(error) = durable::remove_if_present(path) {
            tracing::warn!("{}", slotflow_chain::describe(&error));
        }
    }
}

/// Counts and checksums what passes through it.
struct Summed<W> {
    inner: W,
    bytes: u64,
    hasher: crc32fast::Hasher,
}

impl<W> Summed<W> {
    fn new(inner: W) -> Self {
        Self { inner, bytes: 0, hasher: crc32fast::Hasher::new() }
    }

    fn finish(self) -> (u64, u32) {
        (self.bytes, self.hasher.finalize())
    }
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

/// A file that is read by position, in one system call where Parquet's own reader takes four.
#[derive(Debug, Clone)]
pub struct OpenFile {
    pub(super) file: Arc<File>,
    len: u64,
}

impl Length for OpenFile {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for OpenFile {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        self.file.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        if start.saturating_add(length as u64) > self.len {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        metrics::counter!("slotflow_parquet_bytes_read_total").increment(length as u64);
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, start)?;
        Ok(bytes.into())
    }
}
