//! The index from a signature or an account to the transactions that mention it.
//!
//! It is a few sorted runs of (key, slot, transaction, count). Each commit adds one, and compaction
//! merges them, so their number grows with the logarithm of history. Entries name positions on the chain
//! and not in files, which lets the tables be compacted without touching the index.
//!
//! A run is pages of 4 KiB. Each has a CRC-32, a count and its first entry in full, so a search
//! reads nothing else and keeps nothing in memory. The other entries are differences, as varints.

use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::{Buf, BufMut};
use itertools::{Either, Itertools};
use serde::{Deserialize, Serialize};
use slotflow_chain::Slot;
use slotflow_chain::mentions::{Key, Lead, Mentions, Position};
use slotflow_chain::protobuf::{Corrupt, Fields, Writer};

use super::{Manifest, OpenFile, StoredFile};
use crate::DiskError;

const PAGE: usize = 4096;
/// The checksum and the count, which the first entry follows.
const PAGE_HEAD: usize = 6;
const FULL_ENTRY: usize = 24;
const LONGEST_ENTRY: usize = 29;

/// The low two bits of an entry's first varint say what has changed.
const TRANSACTION: u64 = 0;
const SLOT: u64 = 1;
const KEY: u64 = 2;

type Entry = (Key, Lead);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) first_slot: Slot,
    pub(super) last_slot: Slot,
    #[serde(flatten)]
    pub(super) file: Arc<StoredFile>,
    #[serde(skip)]
    open: OnceLock<OpenFile>,
}

impl Run {
    /// A run of some blocks, which are in the order of their slots.
    pub(super) fn of_blocks(
        folder: &Path,
        path: PathBuf,
        blocks: &[(Slot, &Mentions)],
    ) -> Result<Arc<Self>, DiskError> {
        let mut packed: Vec<u128> = Vec::new();
        for (&(_, mentions), block) in blocks.iter().zip(0u128..) {
            let pack = |(&(key, ..), at): (&(Key, u32, u32), u128)| {
                u128::from(key) << 64 | block << 32 | at
            };
            packed.extend(mentions.all().iter().zip(0..).map(pack));
        }
        // The stable sort merges what is already in order.
        packed.sort();
        let unpack = |packed: u128| {
            let (slot, mentions) = blocks[(packed >> 32) as u32 as usize];
            let (key, transaction, count) = mentions.all()[packed as u32 as usize];
            Ok((key, ((slot, transaction), count)))
        };
        let slot = |block: Option<&(Slot, &Mentions)>| block.map_or(0, |(slot, _)| *slot);
        let slots = slot(blocks.first())..=slot(blocks.last());
        Self::create(folder, path, slots, packed.into_iter().map(unpack))
    }

    /// One run of all that some others have from `kept_from` on.
    pub(super) fn merge(
        folder: &Path,
        path: PathBuf,
        runs: &[Arc<Self>],
        kept_from: Slot,
        go_on: impl Fn() -> io::Result<()>,
    ) -> Result<Arc<Self>, DiskError> {
        let first = runs.iter().map(|run| run.first_slot).min().unwrap_or(0).max(kept_from);
        let last = runs.iter().map(|run| run.last_slot).max().unwrap_or(0);
        // The entries are merged bare, which is twice as fast, and a failure ends its run early.
        let failure = std::cell::Cell::new(None);
        let entries = runs.iter().map(|run| {
            let read = |number: u64| {
                let page =
                    go_on().and_then(|()| run.page(number, Key::MAX).map_err(io::Error::other));
                page.map_err(|error| failure.set(Some(error))).ok()
            };
            (0..run.pages()).map_while(read).flatten()
        });
        let kept = entries.kmerge().filter(|(_, ((slot, _), _))| *slot >= kept_from).map(Ok);
        Self::create(
            folder,
            path,
            first..=last,
            kept.chain(std::iter::from_fn(|| failure.take().map(Err))),
        )
    }

    fn create(
        folder: &Path,
        path: PathBuf,
        slots: RangeInclusive<Slot>,
        entries: impl Iterator<Item = io::Result<Entry>>,
    ) -> Result<Arc<Self>, DiskError> {
        let file = StoredFile::create(folder, path, |out| write(entries, out))?;
        let (first_slot, last_slot) = slots.into_inner();
        Ok(Arc::new(Self { first_slot, last_slot, file, open: OnceLock::new() }))
    }

    fn pages(&self) -> u64 {
        self.file.bytes / PAGE as u64
    }

    fn read(&self, page: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        let open = match self.open.get() {
            Some(open) => open,
            None => self.file.open().map(|open| self.open.get_or_init(|| open))?,
        };
        open.file.read_exact_at(buffer, page * PAGE as u64).map_err(|error| self.file.fault(error))
    }

    /// Its entries, up to the first that is past `last`.
    fn page(&self, number: u64, last: Key) -> Result<Vec<Entry>, DiskError> {
        let mut page = [0; PAGE];
        self.read(number, &mut page)?;
        let corrupt = |_| io::Error::new(io::ErrorKind::InvalidData, "a page is corrupt");
        decode(&page, last).map_err(|error| self.file.fault(corrupt(error)))
    }

    /// The last page that begins at or below `entry`, or else the first.
    fn page_of(&self, entry: Entry) -> Result<u64, DiskError> {
        let (mut low, mut high, mut head) = (0, self.pages(), [0; PAGE_HEAD + FULL_ENTRY]);
        while high - low > 1 {
            let middle = low.midpoint(high);
            self.read(middle, &mut head)?;
            *(if first_entry(&head) <= entry { &mut low } else { &mut high }) = middle;
        }
        Ok(low)
    }

    /// The leads of `key` among some positions, read as they are asked for.
    fn find(
        self: Arc<Self>,
        key: Key,
        within: &RangeInclusive<Position>,
        descending: bool,
    ) -> Result<impl Iterator<Item = Result<Lead, DiskError>> + use<>, DiskError> {
        let wanted = (key, (*within.start(), 0))..=(key, (*within.end(), u32::MAX));
        let start = self.page_of(*(if descending { wanted.end() } else { wanted.start() }))?;
        let mut next = Some(start).filter(|&page| page < self.pages());
        let pages = std::iter::from_fn(move || {
            let number = next.take()?;
            Some(self.page(number, key).map(|mut entries| {
                next = if descending {
                    number.checked_sub(1).filter(|_| entries.first() >= Some(wanted.start()))
                } else {
                    let goes_on = entries.last() <= Some(wanted.end());
                    Some(number + 1).filter(|&page| goes_on && page < self.pages())
                };
                entries.retain(|entry| wanted.contains(entry));
                let leads = entries.into_iter().map(|(_, lead)| lead);
                if descending { Either::Left(leads.rev()) } else { Either::Right(leads) }
            }))
        });
        Ok(pages.flatten_ok())
    }
}

impl Manifest {
    /// The transactions in `slots` that may mention any of `keys`, each once, in order.
    pub fn positions(
        &self,
        keys: &[Key],
        slots: RangeInclusive<Slot>,
        descending: bool,
    ) -> Result<impl Iterator<Item = Result<Position, DiskError>> + Send + use<>, DiskError> {
        let leads = self.leads(keys, (*slots.start(), 0)..=(*slots.end(), u32::MAX), descending)?;
        Ok(leads.map_ok(|(position, _)| position))
    }

    /// The same among some positions, each with the most instructions that one of the keys receives.
    pub fn leads(
        &self,
        keys: &[Key],
        within: RangeInclusive<Position>,
        descending: bool,
    ) -> Result<impl Iterator<Item = Result<Lead, DiskError>> + Send + use<>, DiskError> {
        let within = (self.coverage.kept_from(), 0).max(*within.start())..=*within.end();
        let overlaps =
            |run: &&Arc<Run>| run.first_slot <= within.end().0 && within.start().0 <= run.last_slot;
        let lists = self.index.iter().filter(overlaps).cartesian_product(keys);
        let lists: Vec<_> =
            lists.map(|(run, &key)| run.clone().find(key, &within, descending)).try_collect()?;
        type Found = Result<Lead, DiskError>;
        let merged = lists.into_iter().kmerge_by(move |a: &Found, b: &Found| match (a, b) {
            (Ok(a), Ok(b)) => (a < b) != descending,
            (a, _) => a.is_err(),
        });
        // Runs keep their entries for the slots that a repair has taken out.
        let stored = self.coverage.slots();
        let merged = merged.filter_ok(move |lead| stored.contains(lead.0.0));
        Ok(merged.coalesce(|a, b| match (a, b) {
            (Ok(a), Ok(b)) if a.0 == b.0 => Ok(Ok(a.max(b))),
            others => Err(others),
        }))
    }
}

fn write(entries: impl Iterator<Item = io::Result<Entry>>, out: &mut dyn Write) -> io::Result<u64> {
    let (mut page, mut count, mut total) = (Writer(Vec::with_capacity(PAGE)), 0u16, 0);
    let mut flush = |page: &mut Vec<u8>, count: u16| {
        page.resize(PAGE, 0);
        page[4..PAGE_HEAD].copy_from_slice(&count.to_le_bytes());
        let checksum = crc32fast::hash(&page[4..]);
        page[..4].copy_from_slice(&checksum.to_le_bytes());
        out.write_all(page).map(|()| page.clear())
    };
    let mut previous = Entry::default();
    for entry in entries {
        let entry @ (key, ((slot, transaction), received)) = entry?;
        let (last_key, ((last_slot, last_transaction), _)) =
            std::mem::replace(&mut previous, entry);
        if page.0.len() + LONGEST_ENTRY > PAGE {
            flush(&mut page.0, std::mem::take(&mut count))?;
        }
        if count == 0 {
            page.0.put_bytes(0, PAGE_HEAD);
            page.0.put_u64_le(key);
            page.0.put_u64_le(slot);
            page.0.put_u32_le(transaction);
            page.0.put_u32_le(received);
        } else if (key, slot) == (last_key, last_slot) {
            page.varint(u64::from(transaction - last_transaction) << 2 | TRANSACTION);
        } else if key == last_key && slot - last_slot < 1 << 62 {
            page.varint((slot - last_slot) << 2 | SLOT);
            page.varint(transaction.into());
        } else {
            let step = slot.wrapping_sub(last_slot) as i64;
            page.varint((key - last_key) << 2 | KEY);
            page.varint((step << 1 ^ step >> 63) as u64);
            page.varint(transaction.into());
        }
        if count > 0 {
            page.varint(received.into());
        }
        (count, total) = (count + 1, total + 1);
    }
    if count > 0 {
        flush(&mut page.0, count)?;
    }
    Ok(total)
}

fn first_entry(page: &[u8]) -> Entry {
    let mut entry = &page[PAGE_HEAD..];
    (entry.get_u64_le(), ((entry.get_u64_le(), entry.get_u32_le()), entry.get_u32_le()))
}

fn decode(page: &[u8; PAGE], last: Key) -> Result<Vec<Entry>, Corrupt> {
    let mut head = &page[..];
    if head.get_u32_le() != crc32fast::hash(head) {
        return Err(Corrupt);
    }
    let (count, mut varints) = (head.get_u16_le(), Fields(&page[PAGE_HEAD + FULL_ENTRY..]));
    let mut entries = Vec::with_capacity(count.into());
    entries.push(first_entry(page));
    let (mut key, ((mut slot, mut transaction), _)) = entries[0];
    for _ in 1..count {
        if key > last {
            break;
        }
        let first = varints.varint()?;
        match first & 3 {
            TRANSACTION => transaction = transaction.wrapping_add((first >> 2) as u32),
            SLOT => (slot, transaction) = (slot.wrapping_add(first >> 2), varints.varint()? as u32),
            _ => {
                let step = varints.varint()?;
                slot = slot.wrapping_add(step >> 1 ^ (step & 1).wrapping_neg());
                (key, transaction) = (key.wrapping_add(first >> 2), varints.varint()? as u32);
            }
        }
        entries.push((key, ((slot, transaction), varints.varint()? as u32)));
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use rand::{RngExt, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    #[test]
    fn runs_merged_or_not_agree_with_a_plain_set() {
        let folder = tempfile::tempdir().unwrap();
        for seed in 0..4 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let (mut all, mut index) = (BTreeSet::new(), Vec::new());
            for (number, len) in [0, 1, 3000, 9000].into_iter().enumerate() {
                let mut entry = |_| {
                    let key = (random.random_range(0..40u64).pow(2) / 40) << 40;
                    let slot = [0, 5, Slot::MAX - 60][random.random_range(0..3)];
                    let slot = slot + random.random_range(0..=60);
                    let [index, count] =
                        [(); 2].map(|()| random.random::<u32>() >> random.random_range(0..32));
                    (key, ((slot, index), count))
                };
                let entries: BTreeSet<Entry> = (0..len).map(&mut entry).collect();
                let (path, sorted) = (format!("{seed}-{number}").into(), entries.iter().copied());
                index
                    .push(Run::create(folder.path(), path, 0..=Slot::MAX, sorted.map(Ok)).unwrap());
                all.extend(entries);
            }
            let merged = Run::merge(folder.path(), "merged".into(), &index, 0, || Ok(())).unwrap();
            for index in [index, vec![merged]] {
                let mut manifest = Manifest { index, ..Manifest::default() };
                for slot in [0, Slot::MAX] {
                    let header = slotflow_chain::BlockHeader { slot, ..Default::default() };
                    manifest.coverage.add(&Arc::default(), &header);
                }
                for _ in 0..40 {
                    let keys = [(); 2].map(|()| random.random_range(0..41) << 40);
                    let slots =
                        random.random_range(0..70)..=[40, Slot::MAX][random.random_range(0..2)];
                    let is_wanted =
                        |(key, ((slot, _), _)): &&Entry| keys.contains(key) && slots.contains(slot);
                    let expected = all.iter().filter(is_wanted).map(|entry| entry.1).sorted();
                    let mut expected = BTreeMap::from_iter(expected).into_iter().collect_vec();
                    let within = (*slots.start(), 0)..=(*slots.end(), u32::MAX);
                    for descending in [false, true] {
                        let found = manifest.leads(&keys, within.clone(), descending).unwrap();
                        assert!(found.map(Result::unwrap).eq(expected.clone()), "seed {seed}");
                        expected.reverse();
                    }
                }
            }
        }
    }
}
