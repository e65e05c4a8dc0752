//! The files source: getBlock answers and Geyser captures, plain or gzipped, read as finalized.
//!
//! A file that cannot be read is reported and the rest go on. Its slots show as a gap.

mod capture;
mod either;
pub(crate) mod get_block;
mod json_transaction;
mod parsed;
mod wire;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use slotflow_chain::{Block, Slot};
use tokio::sync::mpsc;

pub use self::capture::updates;
pub use self::get_block::GetBlockError;
use crate::outlet::{Outlet, Stopped};
use crate::{Message, SourceState};

const EXTENSIONS: [&str; 4] = [".json", ".json.gz", ".geyser", ".geyser.gz"];
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The most JSON for one block. The largest on mainnet are under a fifth of this.
pub(crate) const LARGEST_BLOCK: u64 = 1 << 30;
/// Room that is not used costs nothing, and growing would copy all that came before.
const USUAL_BLOCK: usize = 24 << 20;

/// A file that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}", path.display())]
pub struct FileError {
    path: PathBuf,
    #[source]
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    GetBlock(#[from] GetBlockError),
    #[error(transparent)]
    Capture(#[from] capture::CaptureError),
    #[error("it holds more than {} MiB of JSON", LARGEST_BLOCK >> 20)]
    TooLarge,
    #[error("the folder has no {} files", EXTENSIONS.join(", "))]
    NoFiles,
}

/// The file at `path`, or the block files in and below that folder, in the order of their slots.
pub fn list(path: &Path) -> Result<Vec<PathBuf>, FileError> {
    let fail = |cause: Cause| FileError { path: path.to_owned(), cause };
    if !path.metadata().map_err(|error| fail(error.into()))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    collect(path, &mut files).map_err(|error| fail(error.into()))?;
    files.sort_by_cached_key(|file| (numbers_in_name(file).into_iter().max(), file.clone()));
    if files.is_empty() { Err(fail(Cause::NoFiles)) } else { Ok(files) }
}

fn collect(folder: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let path = entry?.path();
        let name = name_of(&path);
        if name.starts_with('.') {
            continue;
        } else if path.is_dir() {
            // Reading it then fails with the cause, as for a file, and the rest go on.
            if collect(&path, files).is_err() {
                files.push(path);
            }
        } else if EXTENSIONS.iter().any(|extension| name.ends_with(extension)) {
            files.push(path);
        } else {
            tracing::info!(file = %path.display(), "not named as a block file, so not read");
        }
    }
    Ok(())
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn numbers_in_name(path: &Path) -> Vec<Slot> {
    let name = name_of(path);
    let numbers: BTreeSet<Slot> =
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|run| run.parse().ok()).collect();
    numbers.into_iter().collect()
}

/// Opens a file for reading, through gzip if it is gzipped.
pub fn open(path: &Path) -> io::Result<Box<dyn BufRead + Send>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    Ok(if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        Box::new(BufReader::with_capacity(1 << 16, MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    })
}

/// Gives `take` each block of a file, for as long as it returns true.
pub fn read(path: &Path, mut take: impl FnMut(Block) -> bool) -> Result<(), FileError> {
    let mut read = || {
        let reader = open(path)?;
        if name_of(path).contains(".geyser") {
            return Ok(capture::read(reader, &mut take)?);
        }
        let mut bytes = Vec::with_capacity(USUAL_BLOCK);
        if reader.take(LARGEST_BLOCK + 1).read_to_end(&mut bytes)? as u64 > LARGEST_BLOCK {
            return Err(Cause::TooLarge);
        }
        let block = get_block::parse(&encoding_rs::UTF_8.decode(&bytes).0, &numbers_in_name(path))?;
        drop(bytes);
        take(block);
        Ok(())
    };
    read().map_err(|cause| FileError { path: path.to_owned(), cause })
}

/// Reads the first block.
pub(crate) fn check(paths: &[PathBuf]) -> Result<String, FileError> {
    let mut first = 0;
    let note = |block: Block| {
        first = block.slot();
        false
    };
    paths.first().map_or(Ok(()), |path| read(path, note))?;
    Ok(format!(
        "{} to read, from slot {first}",
        if paths.len() == 1 { "1 file".into() } else { format!("{} files", paths.len()) }
    ))
}

pub(crate) async fn run(paths: Vec<PathBuf>, outlet: &Outlet) -> Result<(), Stopped> {
    outlet.monitor.set_state(SourceState::Streaming);
    let (sender, mut blocks) = mpsc::channel(1);
    std::thread::spawn(move || {
        for path in paths.iter().take_while(|_| !sender.is_closed()) {
            if let Err(error) = read(path, |block| sender.blocking_send(Ok(block)).is_ok()) {
                _ = sender.blocking_send(Err(error));
            }
        }
    });
    while let Some(block) = blocks.recv().await {
        outlet.wait_for_room().await;
        match block {
            Ok(block) => outlet.send(vec![Message::Finalized(block)]).await?,
            Err(error) => outlet.monitor.failed(&error),
        }
    }
    Ok(())
}
