//! How much of the disk may still be used.

use std::path::PathBuf;

/// Without a setting, this much is left free, or on a small disk one part in this many.
const RESERVE: u64 = 1 << 30;
const RESERVE_PARTS: u64 = 20;

/// The disk that the store's folder is on.
#[derive(Debug, Clone)]
pub struct Disk {
    /// The store's folder.
    pub folder: PathBuf,
    /// How many bytes to leave free.
    pub reserve: Option<u64>,
}

impl Disk {
    /// The bytes that are free, and those of them to leave so. `None` if the system will not say.
    pub fn free_and_reserve(&self) -> Option<(u64, u64)> {
        let [free, size] = self.free_and_size()?;
        Some((free, self.reserve.unwrap_or(RESERVE.min(size / RESERVE_PARTS))))
    }

    /// The bytes that are free, and all of them.
    pub fn free_and_size(&self) -> Option<[u64; 2]> {
        let disk = rustix::fs::statvfs(&self.folder).ok().filter(|disk| disk.f_blocks > 0)?;
        Some([disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize)))
    }

    /// The bytes that can be written before only the reserve is left.
    pub fn room(&self) -> u64 {
        self.free_and_reserve().map_or(u64::MAX, |(free, reserve)| free.saturating_sub(reserve))
    }
}
