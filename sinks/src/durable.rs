//! File operations that survive a power cut, and errors that name their file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A file or folder that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {}", path.display())]
pub struct DiskError {
    path: PathBuf,
    source: io::Error,
}

impl DiskError {
    pub(crate) fn new(path: &Path, source: io::Error) -> Self {
        Self { path: path.to_owned(), source }
    }

    /// What went wrong, without the path.
    pub fn cause(&self) -> &io::Error {
        &self.source
    }
}

/// Adds the path to an I/O error.
pub trait At<T> {
    /// The same result, with the file that it is about.
    fn at(self, path: &Path) -> Result<T, DiskError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, DiskError> {
        self.map_err(|error| DiskError::new(path, error.into()))
    }
}

/// Where a file is written until it is whole.
pub(crate) fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}

pub(crate) fn write_draft(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), DiskError> {
    let draft = draft_of(path);
    let mut file = File::create(&draft).at(&draft)?;
    write(&mut file).and_then(|()| file.sync_all()).at(&draft)
}

pub(crate) fn promote_draft(path: &Path) -> Result<(), DiskError> {
    fs::rename(draft_of(path), path).at(path)?;
    sync_parent(path)
}

/// Writes a file so that it appears whole or not at all.
pub fn replace(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), DiskError> {
    write_draft(path, write)?;
    promote_draft(path)
}

/// Replaces a file with JSON, whole or not at all.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), DiskError> {
    replace(path, |file| file.write_all(&serde_json::to_vec(value)?))
}

/// What is in a JSON file, if there is one.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, DiskError> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        text => serde_json::from_slice(&text.at(path)?).map(Some).at(path),
    }
}

/// Makes a new name in a folder durable.
pub(crate) fn sync_parent(path: &Path) -> Result<(), DiskError> {
    sync_folder(Path::new(".").join(path).parent().unwrap_or(path))
}

pub(crate) fn sync_folder(folder: &Path) -> Result<(), DiskError> {
    File::open(folder).and_then(|folder| folder.sync_all()).at(folder)
}

pub(crate) fn remove_if_present(path: &Path) -> Result<(), DiskError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.at(path),
    }
}
