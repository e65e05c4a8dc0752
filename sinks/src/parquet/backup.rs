//! Copies the Parquet store while it is in use.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use super::manifest::MANIFEST;
use super::{Manifest, ParquetError, tidy};
use crate::Committed;
use crate::durable::{self, At, DiskError};
use crate::views::DEFINITIONS;

/// Makes `to` a store that holds all that the one in `from` has committed, and returns that.
///
/// Files never change, so only those that an earlier backup in `to` lacks are copied. That backup
/// stays whole until the new manifest replaces its own.
pub fn backup(from: &Path, to: &Path) -> Result<Committed, ParquetError> {
    let read = || Manifest::read(from)?.ok_or_else(|| ParquetError::NoStore(from.into()));
    let mut manifest = read()?;
    fs::create_dir_all(to).at(to)?;
    let is_empty = to.read_dir().at(to)?.next().is_none();
    let earlier = match Manifest::read(to)? {
        // A folder with a journal has been run as a store of its own.
        Some(earlier) if earlier.id == manifest.id && !to.join(crate::journal::FOLDER).exists() => {
            earlier
        }
        None if is_empty => write_manifest(to, Manifest { id: manifest.id, ..Manifest::new() })?,
        _ => return Err(ParquetError::NotABackup(to.into())),
    };
    tidy(to, &earlier)?;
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
    if let Ok(views) = fs::read(from.join(DEFINITIONS)) {
        durable::replace(&to.join(DEFINITIONS), |file| file.write_all(&views))?;
    }
    let manifest = write_manifest(to, manifest)?;
    tidy(to, &manifest)?;
    Ok(super::committed(&manifest.into()))
}

fn write_manifest(to: &Path, manifest: Manifest) -> Result<Manifest, DiskError> {
    durable::write_json(&to.join(MANIFEST), &manifest)?;
    Ok(manifest)
}
