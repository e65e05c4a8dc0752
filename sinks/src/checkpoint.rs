//! The finalized state of the views, kept beside the journal.
//!
//! It is written before each commit, so it has all that the store has. A start then need not scan
//! history, and retention takes nothing out of a view.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::durable::{self, DiskError};

pub(crate) const FILE: &str = "views.json";

/// What was last saved in the store's folder, if anything.
pub fn load<T: DeserializeOwned>(folder: &Path) -> Result<Option<T>, DiskError> {
    durable::read_json(&folder.join(FILE))
}

/// Replaces it.
pub fn save(folder: &Path, views: &impl Serialize) -> Result<(), DiskError> {
    durable::write_json(&folder.join(FILE), views)
}
