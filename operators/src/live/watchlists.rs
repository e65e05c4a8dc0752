//! Named lists of addresses, which can be edited while subscribers follow them.
//!
//! All lists are one map from an address to the lists that have it, so a transaction costs a lookup
//! for each of its accounts however long or many they are. An edit copies the shards that it
//! touches and then swaps the whole, so matching never waits for one or sees half of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use slotflow_chain::{Address, base58};
use smallvec::SmallVec;

use super::filter::Account;

const SHARDS: usize = 256;
const WORDS: usize = 64;
const MOST_LISTS: usize = 10_000;
/// In all lists together.
const MOST_ADDRESSES: usize = 2_000_000;
const LONGEST_NAME: usize = 63;

#[derive(Clone)]
struct Shard {
    /// A Bloom filter. Those of all shards stay in the processor's cache, where long lists do not.
    marks: [u64; WORDS],
    names: HashMap<Account, SmallVec<Arc<str>, 1>>,
}

/// Why an edit is refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum WatchlistError {
    #[error("a watchlist's name is 1 to {LONGEST_NAME} lower-case letters, digits, `_` and `-`")]
    Name,
    #[error("there can be {MOST_LISTS} watchlists, with {MOST_ADDRESSES} addresses in all")]
    TooMany,
    #[error("line {line}: {word:?} is not an address")]
    Address { line: usize, word: String },
    #[error("there is no watchlist named {0:?}")]
    Unknown(String),
    #[error("the watchlist cannot be saved")]
    Save(#[source] Box<dyn std::error::Error + Send + Sync>),
}

/// A change to one list.
#[allow(missing_docs)]
pub enum Edit {
    Replace(Vec<Address>),
    /// An address that is in both is added.
    Amend {
        add: Vec<Address>,
        remove: Vec<Address>,
    },
    Delete,
}

/// The lists at one moment.
#[derive(Clone)]
pub struct Lists {
    /// The addresses of each, in order.
    members: BTreeMap<Arc<str>, Arc<[Address]>>,
    shards: [Arc<Shard>; SHARDS],
}

/// The lists that are in use. Its copies all see a change.
#[derive(Clone, Default)]
pub struct Watchlists(Arc<(RwLock<Arc<Lists>>, Mutex<()>)>);

/// The addresses in a JSON list, or in text with spaces, commas or line breaks between them.
pub fn read_addresses(text: &str) -> Result<Vec<Address>, WatchlistError> {
    let is_between = |letter: char| letter.is_whitespace() || ",;\"'[]\u{feff}".contains(letter);
    let lines = text.lines().flat_map(|line| line.split('\r')).zip(1..);
    let words = lines.flat_map(|(text, line)| text.split(is_between).map(move |word| (word, line)));
    let address = |(word, line): (&str, usize)| {
        let refusal = || WatchlistError::Address { line, word: word.chars().take(60).collect() };
        base58::decode_address(word).ok_or_else(refusal)
    };
    words.filter(|(word, _)| !word.is_empty()).map(address).collect()
}

impl Default for Lists {
    fn default() -> Self {
        let empty = Arc::new(Shard { marks: [0; WORDS], names: HashMap::default() });
        Self { members: BTreeMap::new(), shards: std::array::repeat(empty) }
    }
}

/// Vanity addresses share their first or last bytes.
fn shard_of(address: &Address) -> usize {
    usize::from(address[16])
}

/// A word of its shard's filter, and the bits that it sets there.
#[inline]
fn mark_of(address: &Address) -> (usize, u64) {
    let bit = |at: usize| 1 << (address[at] % 64);
    (usize::from(address[17]) % WORDS, bit(18) | bit(19) | bit(20))
}

impl Shard {
    fn mark(&mut self) {
        self.marks = [0; WORDS];
        for (word, bits) in self.names.keys().map(|account| mark_of(&account.address())) {
            self.marks[word] |= bits;
        }
    }
}

impl Lists {
    /// Each list's name and addresses.
    pub fn all(&self) -> &BTreeMap<Arc<str>, Arc<[Address]>> {
        &self.members
    }

    /// The lists that have an address.
    #[inline]
    pub(super) fn having(&self, address: &Address) -> &[Arc<str>] {
        let (shard, (word, bits)) = (&self.shards[shard_of(address)], mark_of(address));
        if shard.marks[word] & bits != bits {
            return &[];
        }
        shard.names.get(&address.into()).map_or(&[], |names| names)
    }

    fn set(&mut self, name: &str, new: Option<Vec<Address>>) {
        let (name, old) = self.members.remove_entry(name).unwrap_or((name.into(), [].into()));
        for change in itertools::merge_join_by(&*old, new.iter().flatten(), Ord::cmp) {
            let (gone, come) = change.left_and_right();
            let Some(address) = gone.xor(come) else { continue };
            let shard = &mut Arc::make_mut(&mut self.shards[shard_of(address)]).names;
            let names = shard.entry(address.into()).or_default();
            names.retain(|other| *other != name);
            names.extend(come.map(|_| name.clone()));
            if names.is_empty() {
                shard.remove(&address.into());
            }
        }
        // Those that were not touched are still shared with the lists as they were.
        self.shards.iter_mut().filter_map(Arc::get_mut).for_each(Shard::mark);
        self.members.extend(new.map(|new| (name, new.into())));
    }
}

impl Watchlists {
    /// The lists as they are now.
    pub fn current(&self) -> Arc<Lists> {
        self.0.0.read().clone()
    }

    /// Changes a list once `save` has taken its new addresses, and says how many it had and has.
    pub fn edit(
        &self,
        name: &str,
        edit: Edit,
        save: impl FnOnce(Option<&[Address]>) -> Result<(), WatchlistError>,
    ) -> Result<[Option<usize>; 2], WatchlistError> {
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        if !((1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_plain)) {
            return Err(WatchlistError::Name);
        }
        let _one_at_a_time = self.0.1.lock();
        let mut lists = Lists::clone(&self.current());
        let old = lists.members.get(name);
        let mut new = match (edit, old) {
            (Edit::Replace(addresses), _) => Some(addresses),
            (_, None) => return Err(WatchlistError::Unknown(name.into())),
            (Edit::Delete, _) => None,
            (Edit::Amend { add, mut remove }, Some(old)) => {
                remove.sort_unstable();
                let kept = old.iter().filter(|address| remove.binary_search(address).is_err());
                Some(kept.copied().chain(add).collect())
            }
        };
        if let Some(new) = &mut new {
            new.sort();
            new.dedup();
        }
        let sizes = [old.map(|old| old.len()), new.as_ref().map(Vec::len)];
        let others = lists.members.iter().filter(|(other, _)| ***other != *name);
        let (count, total) =
            others.fold((0, 0), |(count, total), it| (count + 1, total + it.1.len()));
        if count >= MOST_LISTS || total + sizes[1].unwrap_or(0) > MOST_ADDRESSES {
            return Err(WatchlistError::TooMany);
        }
        save(new.as_deref())?;
        lists.set(name, new);
        // The old ones are freed after the lock is.
        let lists = Arc::new(lists);
        let _before = std::mem::replace(&mut *self.0.0.write(), lists);
        Ok(sizes)
    }
}
