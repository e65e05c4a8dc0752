//! Who is sent what: the subscriptions, and spray's rules for block notices.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;
use slotflow_chain::transaction::{Malformed, Outline};
use slotflow_chain::{BlockHeader, RawTransaction, Slot, Transaction};

use super::cursor::Stamp;
use super::index::Index;
use super::query::{Fields, Query};
use super::render;
use super::select::Selection;
use super::subject::Subject;
use super::watchlists::Watchlists;
use crate::address_book::AddressBook;
use crate::decode::Decoders;
use crate::json::Json;

/// A subscriber with no matches is still sent a block this often, as a sign of life.
const HEARTBEAT_SLOTS: Slot = 5;

/// The JSON of one notification's result, shared by all who receive it.
pub type Payload = Arc<[u8]>;

/// Takes a payload for a subscription, and a number that is equal for all that one transaction or
/// one block gives rise to.
pub trait Post<K>: FnMut(K, &Payload, u64) {}

impl<K, F: FnMut(K, &Payload, u64)> Post<K> for F {}

fn cause(slot: Slot, index: u32) -> u64 {
    slot.rotate_left(32) ^ u64::from(index)
}

struct Subscriber<K> {
    key: K,
    last_block: Option<Slot>,
    last_match: Option<Slot>,
}

/// The subscribers who asked the same query.
struct Group<K> {
    query: Arc<Query>,
    subscribers: Vec<Subscriber<K>>,
}

impl<K: Copy> Group<K> {
    fn send_match(&mut self, slot: Slot, index: u32, payload: &Payload, post: &mut impl Post<K>) {
        for subscriber in &mut self.subscribers {
            subscriber.last_match = Some(slot);
            post(subscriber.key, payload, cause(slot, index));
        }
    }
}

/// The subscriptions to one feed.
pub(super) struct Router<K> {
    /// By id. A group without subscribers is vacant.
    groups: Vec<Group<K>>,
    vacant: Vec<usize>,
    by_query: HashMap<Arc<Query>, usize>,
    by_subscriber: HashMap<K, usize>,
    index: Index,
    decoders: Decoders,
    watchlists: Watchlists,
    book: AddressBook,
    json: Json,
    candidates: Vec<usize>,
    rendered: HashMap<(Fields, Selection), Payload>,
    /// The finalized slot that cursors name, if what is sent above it is only processed.
    pub(super) base: Option<Slot>,
}

impl<K: Copy + Eq + Hash> Router<K> {
    pub(super) fn new(decoders: Decoders, watchlists: Watchlists) -> Self {
        Self {
            decoders,
            watchlists,
            groups: Vec::new(),
            vacant: Vec::new(),
            by_query: HashMap::default(),
            by_subscriber: HashMap::default(),
            index: Index::default(),
            book: AddressBook::default(),
            json: Json::default(),
            candidates: Vec::new(),
            rendered: HashMap::default(),
            base: None,
        }
    }

    /// One without subscriptions that writes the same cursors.
    pub(super) fn sibling(&self) -> Self {
        Self { base: self.base, ..Self::new(self.decoders.clone(), self.watchlists.clone()) }
    }

    pub(super) fn free_caches(&mut self) {
        (self.book, self.json) = Default::default();
    }

    /// Starts a subscription under a key that is not in use.
    pub(super) fn subscribe(&mut self, key: K, query: Arc<Query>) {
        let id = *self.by_query.entry(query.clone()).or_insert_with(|| {
            let id = self.vacant.pop().unwrap_or(self.groups.len());
            self.index.insert(id, &query);
            match self.groups.get_mut(id) {
                Some(vacant) => vacant.query = query,
                None => self.groups.push(Group { query, subscribers: Vec::new() }),
            }
            id
        });
        self.groups[id].subscribers.push(Subscriber { key, last_block: None, last_match: None });
        self.by_subscriber.insert(key, id);
    }

    /// Ends a subscription, if there is one.
    pub(super) fn unsubscribe(&mut self, key: K) {
        let Some(id) = self.by_subscriber.remove(&key) else { return };
        let group = &mut self.groups[id];
        group.subscribers.retain(|subscriber| subscriber.key != key);
        if group.subscribers.is_empty() {
            let query = std::mem::take(&mut group.query);
            self.index.remove(id, &query);
            self.by_query.remove(&query);
            self.vacant.push(id);
        }
    }

    /// How many subscriptions there are.
    pub(super) fn subscriptions(&self) -> usize {
        self.by_subscriber.len()
    }

    /// Posts to each subscription that selects anything of the transaction.
    ///
    /// If it is malformed, those that it may have matched are sent a payload that says so.
    pub(super) fn transaction(
        &mut self,
        slot: Slot,
        raw: &RawTransaction,
        stamp: Option<Stamp<'_>>,
        post: &mut impl Post<K>,
    ) -> Result<(), Malformed> {
        if self.index.is_empty() {
            return Ok(());
        }
        self.candidates.clear();
        let outline = Outline::parse(&raw.bytes)
            .and_then(|outline| outline.has_meta.then_some(outline).ok_or(Malformed::NO_META));
        let mut candidates_known = false;
        if let Ok(outline) = &outline {
            self.index.find_by_accounts(outline, &mut self.candidates);
            candidates_known = self.index.needs_only_accounts();
            if candidates_known && self.candidates.is_empty() {
                return Ok(());
            }
        }
        match outline.and_then(Transaction::from_outline) {
            Ok(transaction) if transaction.is_vote() => {}
            Ok(transaction) => self.send_matches(slot, raw.index, &transaction, stamp, post),
            Err(why) => {
                if !candidates_known {
                    let wants_any = |&id: &usize| self.groups[id].query.transaction_requests() > 0;
                    self.candidates = (0..self.groups.len()).filter(wants_any).collect();
                }
                let payload = self
                    .json
                    .payload(stamp, self.base, |json| render::malformed(json, slot, raw, why));
                for &id in distinct(&mut self.candidates) {
                    self.groups[id].send_match(slot, raw.index, &payload, post);
                }
                return Err(why);
            }
        }
        Ok(())
    }

    fn send_matches(
        &mut self,
        slot: Slot,
        index: u32,
        transaction: &Transaction<'_>,
        stamp: Option<Stamp<'_>>,
        post: &mut impl Post<K>,
    ) {
        let (registry, lists) = (self.decoders.current(), self.watchlists.current());
        let mut subject = Subject::new(transaction, &mut self.book, &registry, &lists);
        self.index.find_by_contents(&mut subject, &mut self.candidates);
        for &id in distinct(&mut self.candidates) {
            let group = &mut self.groups[id];
            let Some(selection) = Selection::new(&group.query, &mut subject) else { continue };
            let entry = self.rendered.entry((group.query.fields, selection));
            let payload = entry.or_insert_with_key(|(fields, selection)| {
                self.json.payload(stamp, self.base, |json| {
                    render::transaction(json, slot, index, &mut subject, fields, selection);
                })
            });
            group.send_match(slot, index, payload, post);
        }
        self.rendered.clear();
    }

    /// Posts to each subscription that is due a notice of the block.
    pub(super) fn block(
        &mut self,
        header: &BlockHeader,
        stamp: Option<Stamp<'_>>,
        post: &mut impl Post<K>,
    ) {
        let mut rendered = HashMap::default();
        for Group { query, subscribers } in &mut self.groups {
            let rewards = matching_rewards(query, header);
            let wanted = query.include_all_blocks || !rewards.is_empty();
            let is_due = |subscriber: &&mut Subscriber<K>| {
                wanted
                    || subscriber.last_match == Some(header.slot)
                    || subscriber
                        .last_block
                        .is_none_or(|last| header.slot.abs_diff(last) >= HEARTBEAT_SLOTS)
            };
            let mut due = subscribers.iter_mut().filter(is_due).peekable();
            if due.peek().is_none() {
                continue;
            }
            let entry = rendered.entry((query.fields.block, query.fields.reward, rewards));
            let payload = entry.or_insert_with_key(|(fields, reward_fields, rewards)| {
                self.json.payload(stamp, self.base, |json| {
                    render::block(json, header, *fields, *reward_fields, rewards)
                })
            });
            for subscriber in due {
                subscriber.last_block = Some(header.slot);
                post(subscriber.key, payload, cause(header.slot, u32::MAX));
            }
        }
    }

    /// Posts a message about the chain to every subscription.
    pub(super) fn announce(
        &mut self,
        kind: &str,
        slots: &[(&str, Slot)],
        stamp: Stamp<'_>,
        post: &mut impl Post<K>,
    ) {
        let payload = self
            .json
            .payload(Some(stamp), self.base, |json| render::announcement(json, kind, slots));
        for subscriber in self.groups.iter().flat_map(|group| &group.subscribers) {
            post(subscriber.key, &payload, cause(stamp.position.slot, u32::MAX));
        }
    }
}

impl Json {
    /// `write` leaves the object open.
    fn payload(
        &mut self,
        stamp: Option<Stamp<'_>>,
        base: Option<Slot>,
        write: impl FnOnce(&mut Self),
    ) -> Payload {
        self.0.clear();
        write(self);
        stamp.inspect(|stamp| stamp.write(base, self));
        self.raw("}").0[..].into()
    }
}

fn distinct(ids: &mut Vec<usize>) -> &[usize] {
    ids.sort_unstable();
    ids.dedup();
    ids
}

fn matching_rewards(query: &Query, header: &BlockHeader) -> Vec<usize> {
    if query.rewards.is_empty() {
        return Vec::new();
    }
    let matches = |&position: &usize| {
        let pubkey = header.rewards[position].pubkey.as_bytes();
        query.rewards.iter().any(|request| request.pubkey.allows(pubkey))
    };
    (0..header.rewards.len()).filter(matches).collect()
}
