//! Raw finalized blocks on local disk, from when they are finalized until the store has them.
//!
//! The journal is a folder of numbered segments. Each starts with a mark and the format, and holds
//! records: a length, a CRC-32, the block's description as JSON, and each transaction with its index and length.
//! A run never appends to an earlier run's segment, so a torn tail is simply where a segment ends.
//! A segment is deleted when all of its entries have been released.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::{Buf, BufMut, Bytes};
use slotflow_chain::{Block, BlockHeader, Filter, RawTransaction};

use crate::durable::{At, DiskError, remove_if_present, sync_parent};

pub(crate) const FOLDER: &str = "journal";
pub(crate) const LOCK: &str = "lock";
const MARK: [u8; 8] = *b"slotflow";
const SEGMENT_HEAD: u64 = 12;
const RECORD_HEAD: usize = 12;
const SEGMENT_BYTES: u64 = 64 << 20;

/// Why a journal cannot be opened.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum OpenError {
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("another slotflow is using {}", .0.display())]
    InUse(PathBuf),
    #[error("{} is in format {format}, which needs a newer slotflow", path.display())]
    Newer { path: PathBuf, format: u32 },
}

#[derive(Debug)]
struct Segment {
    path: PathBuf,
    file: File,
    /// The entries not yet released, and one more while the segment is being read or written.
    holds: AtomicUsize,
}

impl Segment {
    fn new(path: PathBuf, file: File) -> Arc<Self> {
        Arc::new(Self { path, file, holds: AtomicUsize::new(1) })
    }

    fn entry(self: &Arc<Self>, block: &Block, offset: u64, len: usize) -> Entry {
        self.holds.fetch_add(1, Ordering::Relaxed);
        Entry {
            header: block.header.clone(),
            filter: block.omitted.filter.clone(),
            segment: self.clone(),
            offset,
            len,
        }
    }

    fn release(&self) {
        if self.holds.fetch_sub(1, Ordering::AcqRel) == 1
            && let Err(error) = remove_if_present(&self.path)
        {
            tracing::warn!("{}", slotflow_chain::describe(&error));
        }
    }

    /// The block at `offset`, and the length of its record.
    fn read(&self, offset: u64) -> io::Result<(Block, usize)> {
        let mut head = [0; RECORD_HEAD];
        self.file.read_exact_at(&mut head, offset)?;
        let mut head = &head[..];
        let (len, checksum) = (head.get_u64_le(), head.get_u32_le());
        let corrupt = || io::Error::new(io::ErrorKind::InvalidData, "a record is torn or corrupt");
        if len > self.file.metadata()?.len() {
            return Err(corrupt());
        }
        let mut body = vec![0; len as usize];
        self.file.read_exact_at(&mut body, offset + RECORD_HEAD as u64)?;
        let intact = Some(body).filter(|body| crc32fast::hash(body) == checksum);
        let block = intact.and_then(|body| decode(body.into())).ok_or_else(corrupt)?;
        Ok((block, RECORD_HEAD + len as usize))
    }
}

/// A block in the journal. It can be read for as long as it is held, even after its release.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The block's header.
    pub header: Arc<BlockHeader>,
    /// The filter that it was taken in under.
    pub filter: Arc<Filter>,
    segment: Arc<Segment>,
    offset: u64,
    len: usize,
}

impl Entry {
    /// Reads the block back.
    pub fn read(&self) -> Result<Block, DiskError> {
        self.segment.read(self.offset).map(|(block, _)| block).at(&self.segment.path)
    }

    /// Its size on disk.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Says that the store has the block. Call it once for each block.
    pub fn release(&self) {
        self.segment.release();
    }
}

/// See the module's documentation.
#[derive(Debug)]
pub struct Journal {
    folder: PathBuf,
    next_number: u64,
    /// The segment being written, and its length.
    active: Option<(Arc<Segment>, u64)>,
    record: Vec<u8>,
    _lock: File,
}

impl Journal {
    /// Takes the store's folder for this process, and returns the blocks that its journal holds.
    pub fn open(store_folder: &Path) -> Result<(Self, Vec<Entry>), OpenError> {
        let folder = store_folder.join(FOLDER);
        fs::create_dir_all(&folder).at(&folder)?;
        sync_parent(&folder)?;
        let lock = File::create(folder.join(LOCK)).at(&folder)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(OpenError::InUse(store_folder.to_owned())),
            result => result.at(&folder)?,
        }
        let mut numbers: Vec<u64> = Vec::new();
        for file in folder.read_dir().at(&folder)? {
            let name = file.at(&folder)?.file_name();
            numbers.extend(
                name.to_str().and_then(|name| name.strip_suffix(".segment")?.parse::<u64>().ok()),
            );
        }
        numbers.sort_unstable();
        let next_number = numbers.last().map_or(1, |last| last + 1);
        let journal = Self { folder, next_number, active: None, record: Vec::new(), _lock: lock };
        let mut entries = Vec::new();
        for number in numbers {
            recover(journal.path(number), &mut entries)?;
        }
        Ok((journal, entries))
    }

    /// Writes blocks, and waits until they are on disk. If it fails, none of them counts.
    pub fn append(&mut self, blocks: &[Arc<Block>]) -> Result<Vec<Entry>, DiskError> {
        if self.active.as_ref().is_none_or(|(_, len)| *len >= SEGMENT_BYTES) {
            self.start_segment()?;
        }
        let (segment, len) = self.active.as_mut().expect("a segment was just started");
        let (mut end, mut records) = (*len, Vec::new());
        let written = blocks.iter().try_for_each(|block| {
            encode(block, &mut self.record);
            records.push((block, end, self.record.len()));
            segment.file.write_all_at(&self.record, end)?;
            end += self.record.len() as u64;
            Ok(())
        });
        if let Err(error) = written.and_then(|()| segment.file.sync_data()).at(&segment.path) {
            // What a failed flush left behind cannot be trusted, so nothing more goes after it.
            _ = segment.file.set_len(*len);
            self.end_segment();
            return Err(error);
        }
        *len = end;
        Ok(records
            .into_iter()
            .map(|(block, offset, len)| segment.entry(block, offset, len))
            .collect())
    }

    /// Ends the segment being written, so that it is deleted once the store has its blocks.
    pub fn end_segment(&mut self) {
        self.active.take().inspect(|(segment, _)| segment.release());
    }

    fn start_segment(&mut self) -> Result<(), DiskError> {
        self.end_segment();
        let path = self.path(self.next_number);
        self.next_number += 1;
        let segment = Segment::new(path.clone(), File::create_new(&path).at(&path)?);
        let head = [&MARK[..], &crate::FORMAT.to_le_bytes()].concat();
        let started =
            segment.file.write_all_at(&head, 0).at(&path).and_then(|()| sync_parent(&path));
        started.inspect_err(|_| segment.release())?;
        self.active = Some((segment, SEGMENT_HEAD));
        Ok(())
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number:010}.segment"))
    }
}

fn recover(path: PathBuf, entries: &mut Vec<Entry>) -> Result<(), OpenError> {
    let file = File::open(&path).at(&path)?;
    let end = file.metadata().at(&path)?.len();
    let mut format = [0; 4];
    if end >= SEGMENT_HEAD {
        file.read_exact_at(&mut format, MARK.len() as u64).at(&path)?;
    }
    let format = u32::from_le_bytes(format);
    if format > crate::FORMAT {
        return Err(OpenError::Newer { path, format });
    }
    let (segment, mut offset) = (Segment::new(path, file), SEGMENT_HEAD);
    while offset < end {
        match segment.read(offset) {
            Ok((block, len)) => {
                entries.push(segment.entry(&block, offset, len));
                offset += len as u64;
            }
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof
                ) =>
            {
                let (file, bytes) = (segment.path.display(), end - offset);
                tracing::warn!(%file, bytes, "leaving out the torn end of a journal segment");
                break;
            }
            Err(error) => Err(error).at(&segment.path)?,
        }
    }
    segment.release();
    Ok(())
}

fn encode(block: &Block, record: &mut Vec<u8>) {
    record.clear();
    record.resize(RECORD_HEAD, 0);
    let header =
        serde_json::to_vec(&(&block.header, &block.omitted)).expect("a header is plain data");
    record.put_u32_le(header.len() as u32);
    record.put_slice(&header);
    for RawTransaction { index, bytes } in &block.transactions {
        record.put_u32_le(*index);
        record.put_u32_le(bytes.len() as u32);
        record.put_slice(bytes);
    }
    let (mut head, body) = record.split_at_mut(RECORD_HEAD);
    head.put_u64_le(body.len() as u64);
    head.put_u32_le(crc32fast::hash(body));
}

fn decode(mut body: Bytes) -> Option<Block> {
    let part = |body: &mut Bytes| {
        let len = body.try_get_u32_le().ok()? as usize;
        (len <= body.len()).then(|| body.split_to(len))
    };
    let (header, omitted) = serde_json::from_slice(&part(&mut body)?).ok()?;
    let mut transactions = Vec::new();
    while !body.is_empty() {
        let index = body.try_get_u32_le().ok()?;
        transactions.push(RawTransaction { index, bytes: part(&mut body)? });
    }
    Some(Block { header, transactions, omitted })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(slot: u64) -> Block {
        let header = BlockHeader {
            slot,
            hash: slot.to_string().into(),
            parent_slot: slot - 1,
            parent_hash: (slot - 1).to_string().into(),
            height: None,
            time: Some(7),
            transaction_count: 3,
            rewards: Vec::new(),
        };
        let transaction = |index| RawTransaction { index, bytes: vec![slot as u8; 20].into() };
        Block {
            header: header.into(),
            transactions: vec![transaction(0), transaction(2)],
            omitted: Default::default(),
        }
    }

    #[test]
    fn a_segment_cut_anywhere_gives_back_its_whole_blocks() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(folder.path()).unwrap();
        let sizes = [1, 2].map(|slot| journal.append(&[block(slot).into()]).unwrap()[0].size());
        let path = journal.path(1);
        drop(journal);
        let bytes = fs::read(&path).unwrap();
        for len in 0..=bytes.len() {
            fs::write(&path, &bytes[..len]).unwrap();
            let (_, entries) = Journal::open(folder.path()).unwrap();
            let whole = u64::from(len >= bytes.len() - sizes[1]) + u64::from(len == bytes.len());
            let blocks: Vec<_> = entries.iter().map(|entry| entry.read().unwrap()).collect();
            assert_eq!(blocks, (1..=whole).map(block).collect::<Vec<_>>(), "cut at {len}");
        }
    }

    #[test]
    fn a_segment_goes_with_its_last_entry_and_readers_keep_reading() {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, _) = Journal::open(folder.path()).unwrap();
        assert!(matches!(Journal::open(folder.path()), Err(OpenError::InUse(_))));
        let entries = journal.append(&[1, 2].map(|slot| block(slot).into())).unwrap();
        journal.end_segment();
        entries[0].release();
        assert!(journal.path(1).exists());
        entries[1].release();
        assert!(!journal.path(1).exists());
        assert_eq!(entries[0].read().unwrap(), block(1));
    }
}
