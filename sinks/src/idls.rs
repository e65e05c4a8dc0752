//! Which IDL files each stored block was decoded by, with a copy of each.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slotflow_chain::{Slot, SlotSet};

use crate::durable::{self, At, DiskError};

pub(crate) const FOLDER: &str = "used-idls";
const USES: &str = "slots.json";

/// The slots in which one file decoded one program.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Use {
    program: String,
    digest: u64,
    slots: SlotSet,
}

/// See the module's documentation.
#[derive(Debug)]
pub struct UsedIdls {
    folder: PathBuf,
    uses: Mutex<Vec<Use>>,
}

impl UsedIdls {
    /// Those of the store in `folder`.
    pub fn open(folder: &Path) -> Result<Self, DiskError> {
        let folder = folder.join(FOLDER);
        let uses = durable::read_json(&folder.join(USES))?.unwrap_or_default();
        Ok(Self { folder, uses: Mutex::new(uses) })
    }

    fn path(&self, digest: u64) -> PathBuf {
        self.folder.join(format!("{digest:012x}.json"))
    }

    /// Says that these slots are decoded by just these files, each a program, a digest and a text.
    pub fn note(
        &self,
        slots: &SlotSet,
        files: &[(String, u64, Arc<str>)],
    ) -> Result<(), DiskError> {
        let before = self.uses.lock().clone();
        let mut uses = before.clone();
        let ranges = || slots.intervals().map(|(first, last)| RangeInclusive::new(first, last));
        uses.iter_mut().for_each(|it| ranges().for_each(|range| it.slots.remove(range)));
        let known: BTreeSet<u64> = uses.iter().map(|it| it.digest).collect();
        for &(ref program, digest, ref text) in files {
            if !known.contains(&digest) {
                fs::create_dir_all(&self.folder).at(&self.folder)?;
                durable::replace(&self.path(digest), |file| file.write_all(text.as_bytes()))?;
            }
            match uses.iter_mut().find(|it| (&it.program, it.digest) == (program, digest)) {
                Some(earlier) => earlier.slots.extend(slots.intervals()),
                None => uses.push(Use { program: program.clone(), digest, slots: slots.clone() }),
            }
        }
        if uses != before {
            durable::write_json(&self.folder.join(USES), &uses)?;
            *self.uses.lock() = uses;
        }
        Ok(())
    }

    /// The texts that decoded a program in a stored slot, each with the slot from which it had.
    pub fn at(&self, program: &str, slot: Slot) -> Result<Vec<(Slot, String)>, DiskError> {
        let uses = self.uses.lock().clone();
        let found = uses.iter().filter(|it| it.program == program).filter_map(|it| {
            let (first, _) =
                it.slots.intervals().find(|&(first, last)| (first..=last).contains(&slot))?;
            let path = self.path(it.digest);
            Some(fs::read_to_string(&path).at(&path).map(|text| (first, text)))
        });
        found.collect()
    }
}
