//! The watchlists in a store's folder: a file for each, with an address on each line.

use std::fs;
use std::io::Write;
use std::path::Path;

use crate::copy::if_present;
use crate::durable::{self, At, DiskError};

pub(crate) const FOLDER: &str = "watchlists";
const EXTENSION: &str = ".txt";

/// The name and the text of each.
pub fn load(folder: &Path) -> Result<Vec<(String, String)>, DiskError> {
    let (folder, mut lists) = (folder.join(FOLDER), Vec::new());
    for entry in if_present(folder.read_dir(), &folder)?.into_iter().flatten() {
        let entry = entry.at(&folder)?;
        if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(EXTENSION) {
            lists.push((name.into(), fs::read_to_string(entry.path()).at(&entry.path())?));
        }
    }
    Ok(lists)
}

/// Replaces one, or without a text deletes it.
pub fn save(folder: &Path, name: &str, text: Option<&str>) -> Result<(), DiskError> {
    let folder = folder.join(FOLDER);
    let path = folder.join(format!("{name}{EXTENSION}"));
    fs::create_dir_all(&folder).at(&folder)?;
    match text {
        Some(text) => durable::replace(&path, |file| file.write_all(text.as_bytes())),
        None => durable::remove_if_present(&path).and_then(|()| durable::sync_folder(&folder)),
    }
}
