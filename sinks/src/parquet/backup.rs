//! Copies the Parquet store while it is in use.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use super::manifest::MANIFEST;
use super::{Manifest, ParquetError, tidy};
use crate::durable::{self, At, DiskError};
use crate::{Committed, copy, journal};

/// Where the views and the journal wait for the manifest that they need.
const DRAFTS: &str = "drafts";

/// Makes `to` a store that holds all that the one in `from` does, and returns what that has committed.
///
/// Files never change, so only those that an earlier backup in `to` lacks are copied. That backup
/// stays whole until the new manifest replaces its own.
pub fn backup(from: &Path, to: &Path) -> Result<Committed, ParquetError> {
    let read = || Manifest::read(from)?.ok_or_else(|| ParquetError::NoStore(from.into()));
    let mut manifest = read()?;
    fs::create_dir_all(to).at(to)?;
    let is_empty = to.read_dir().at(to)?.next().is_none();
    let has_been_run = to.join(journal::FOLDER).join(journal::LOCK).exists();
    let earlier = match Manifest::read(to)? {
        Some(earlier) if earlier.id == manifest.id && !has_been_run => earlier,
        None if is_empty => write_manifest(to, Manifest { id: manifest.id, ..Manifest::new() })?,
        _ => return Err(ParquetError::NotABackup(to.into())),
    };
    tidy(to, &earlier)?;
    let drafts = to.join(DRAFTS);
    copy::if_present(fs::remove_dir_all(&drafts), &drafts)?;
    fs::create_dir(&drafts).at(&drafts)?;
    copy::views_and_journal(from, &drafts)?;
    copy::sync(&drafts)?;
    manifest = read()?;
    // A store that was restored numbers its new files as the ones that it lost.
    let intact = earlier.files().filter(|file| file.copy_checked(std::io::sink()).is_ok());
    let mut present: HashSet<_> = intact.map(|file| (file.path.clone(), file.crc32)).collect();
    loop {
        let copied = manifest.files().try_for_each(|file| {
            if !present.contains(&(file.path.clone(), file.crc32)) {
                let (path, draft) = (to.join(&file.path), durable::draft_of(&to.join(&file.path)));
                let out = File::create(&draft).at(&draft)?;
                file.copy_checked(&out)?;
                out.sync_all().at(&draft)?;
                durable::promote_draft(&path)?;
                present.insert((file.path.clone(), file.crc32));
            }
            Ok::<_, DiskError>(())
        });
        // Compaction or retention may have taken a file away.
        let latest = read()?;
        match copied {
            _ if latest.commits != manifest.commits => manifest = latest,
            copied => break copied?,
        }
    }
    let manifest = write_manifest(to, manifest)?;
    for name in copy::NAMES {
        let (own, draft) = (to.join(name), drafts.join(name));
        copy::if_present(fs::rename(&own, draft.with_added_extension("old")), &own)?;
        copy::if_present(fs::rename(&draft, &own), &draft)?;
    }
    fs::remove_dir_all(&drafts).at(&drafts)?;
    tidy(to, &manifest)?;
    Ok(super::committed(&manifest.into()))
}

fn write_manifest(to: &Path, manifest: Manifest) -> Result<Manifest, DiskError> {
    durable::write_json(&to.join(MANIFEST), &manifest)?;
    Ok(manifest)
}
