//! File operations that survive a power cut, and errors that name their file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// A file or folder that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {}", path.display())]
pub struct DiskError {
    path: PathBuf,
    source: io::Error,
}

/// Adds the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, DiskError>;
}

impl<T, E: Into<io::Error>> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, DiskError> {
        self.map_err(|error| DiskError { path: path.to_owned(), source: error.into() })
    }
}

/// Where a file is written until it is whole.
pub(crate) fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}

/// Writes a file so that it appears whole or not at all.
pub(crate) fn replace(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<u64, DiskError> {
    let draft = draft_of(path);
    let mut file = File::create(&draft).at(&draft)?;
    write(&mut file).and_then(|()| file.sync_all()).at(&draft)?;
    fs::rename(&draft, path).at(path)?;
    sync_parent(path)?;
    Ok(file.metadata().at(path)?.len())
}

/// Makes a new name in a folder durable.
pub(crate) fn sync_parent(path: &Path) -> Result<(), DiskError> {
    let folder = path.parent().unwrap_or(path);
    File::open(folder).and_then(|folder| folder.sync_all()).at(folder)
}

pub(crate) fn remove_if_present(path: &Path) -> Result<(), DiskError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.at(path),
    }
}
