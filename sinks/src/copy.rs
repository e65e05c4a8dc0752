//! Copies what is in a store's folder besides its tables, while a server may be writing to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::durable::{At, DiskError, remove_if_present, sync_folder};
use crate::{idls, journal, views, watchlists};

/// In the order that they must be put in place, if that can be cut short.
pub(crate) const NAMES: [&str; 5] =
    [journal::FOLDER, idls::FOLDER, watchlists::FOLDER, views::DEFINITIONS, views::FOLDER];
const MOST_ROUNDS: usize = 1000;

/// Each folder, and each file with its size and when it was last written.
type Listing = BTreeMap<PathBuf, Option<(u64, SystemTime)>>;

/// Copies all else as it is at one moment, and then the journal, to an empty folder. With what
/// the store has committed after that, those are a store as a crash would leave it.
pub fn views_and_journal(from: &Path, to: &Path) -> Result<(), DiskError> {
    let mut copied = Listing::new();
    for round in 1.. {
        let now = list(from, &NAMES[1..])?;
        if now == copied {
            break;
        } else if round == MOST_ROUNDS {
            return Err(io::Error::other("it changes faster than it can be copied")).at(from);
        }
        for (name, stamp) in copied.iter().rev().filter(|(name, _)| !now.contains_key(*name)) {
            let path = to.join(name);
            if stamp.is_some() {
                remove_if_present(&path)?
            } else {
                fs::remove_dir(&path).at(&path)?
            }
        }
        copy(from, to, now.iter().filter(|(name, stamp)| copied.get(*name) != Some(stamp)))?;
        copied = now;
    }
    let mut segments = list(from, &[journal::FOLDER])?;
    segments.remove(&Path::new(journal::FOLDER).join(journal::LOCK));
    copy(from, to, segments.iter())
}

/// Makes such a copy durable.
pub(crate) fn sync(folder: &Path) -> Result<(), DiskError> {
    for path in list(folder, &NAMES)?.keys().map(|name| folder.join(name)) {
        File::open(&path).and_then(|file| file.sync_all()).at(&path)?;
    }
    sync_folder(folder)
}

/// `None` if the file has been deleted meanwhile.
pub(crate) fn if_present<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>, DiskError> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some).at(path),
    }
}

fn list(folder: &Path, names: &[&str]) -> Result<Listing, DiskError> {
    let (mut listing, mut left) = (Listing::new(), Vec::from_iter(names.iter().map(PathBuf::from)));
    while let Some(name) = left.pop() {
        let path = folder.join(&name);
        let Some(found) = if_present(path.metadata(), &path)? else { continue };
        if found.is_dir() {
            for entry in if_present(path.read_dir(), &path)?.into_iter().flatten() {
                left.push(name.join(entry.at(&path)?.file_name()));
            }
        }
        let stamp = (found.len(), found.modified().at(&path)?);
        listing.insert(name, found.is_file().then_some(stamp));
    }
    Ok(listing)
}

fn copy<'l>(
    from: &Path,
    to: &Path,
    listed: impl Iterator<Item = (&'l PathBuf, &'l Option<(u64, SystemTime)>)>,
) -> Result<(), DiskError> {
    for (name, stamp) in listed {
        let target = to.join(name);
        match stamp {
            Some(_) => _ = if_present(fs::copy(from.join(name), &target), &target)?,
            None => fs::create_dir_all(&target).at(&target)?,
        }
    }
    Ok(())
}
