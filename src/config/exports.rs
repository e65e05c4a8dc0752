//! The `exports` section. The environment fills in what it does not say.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;
use slotflow_api::ExportSettings;

use super::file::Setting;
use super::serving::variable;
use super::store::{Age, Size};
use super::{locate, value};

const GIB: u64 = 1 << 30;
const LONGEST_LIFE: Duration = Duration::from_hours(100 * 365 * 24);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Exports {
    path: Option<Setting<PathBuf>>,
    secret: Option<Setting<String>>,
    expiry: Option<Setting<Age>>,
    min_free: Option<Setting<Size>>,
    max_total: Option<Setting<Size>>,
    max_file: Option<Setting<Size>>,
}

/// A variable that counts in some unit, and may have a fraction.
fn amount(name: &str, unit: u64) -> anyhow::Result<Option<u64>> {
    let count = variable::<f64>(name)?;
    ensure!(count.is_none_or(|count| count >= 0.0), "{name} must be 0 or more");
    Ok(count.map(|count| (count * unit as f64).ceil() as u64))
}

impl Exports {
    pub(super) fn resolve(self, folder: &Path) -> anyhow::Result<ExportSettings> {
        let size = |own: Option<Setting<Size>>, name: &str| {
            anyhow::Ok(value(own).map(|size| size.0).or(amount(name, GIB)?))
        };
        let life = amount("EXPORT_EXPIRATION_HOURS", 3600)?.map(Duration::from_secs);
        let settings = ExportSettings {
            folder: value(self.path).map(|path| locate(folder, &path)).or(variable("EXPORT_DIR")?),
            secret: value(self.secret).or(variable("JWT_SECRET")?),
            life: value(self.expiry).map(|age| age.0).or(life).unwrap_or(Duration::from_hours(24)),
            min_free: size(self.min_free, "EXPORT_MIN_FREE_SPACE_GB")?,
            max_total: size(self.max_total, "EXPORT_MAX_TOTAL_SIZE_GB")?.unwrap_or(100 * GIB),
            max_file: size(self.max_file, "EXPORT_MAX_FILE_SIZE_GB")?.unwrap_or(5 * GIB),
        };
        ensure!(settings.secret.as_deref() != Some(""), "the secret is empty");
        ensure!(settings.max_total.min(settings.max_file) > 0, "the most bytes must be above 0");
        Some(settings)
            .filter(|it| !it.life.is_zero() && it.life <= LONGEST_LIFE)
            .context("the expiry must be above 0, and at most 100 years")
    }
}
