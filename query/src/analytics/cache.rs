//! Remembers answers under their questions and the versions of the records that those reach.
//!
//! A version is made from block hashes, so it means the same on every replica and no entry is ever
//! wrong. A rollback or a backfill makes a new version, and the old entries are left to age.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use quick_cache::Weighter;
use ring::digest::{SHA256, digest};
use serde::Serialize;
use slotflow_chain::{BlockHash, Slot};
use slotflow_operators::decode::Registry;
use slotflow_sinks::redis::{Redis, cmd};

use super::{Filters, Group, Outcome, Record};
use crate::Snapshot;

const LOCAL_BYTES: u64 = 128 << 20;
const LARGEST_SHARED: usize = 4 << 20;
/// What an entry takes without its groups or rows.
const EMPTY: usize = 400;
const QUESTIONS: usize = 10_000;

/// Half of a SHA-256.
pub type Digest = [u8; 16];

/// How answers are cached.
#[derive(Debug, Clone)]
pub struct CacheSettings {
    /// Without it, only what a cursor needs is kept.
    pub is_on: bool,
    /// How long Redis keeps an answer that new blocks can change.
    pub recent: Duration,
    /// How long it keeps any other.
    pub historical: Duration,
}

#[derive(Clone, Copy)]
pub(super) struct Entry<'s> {
    pub(super) question: Digest,
    pub(super) version: Digest,
    /// No new block can change it.
    pub(super) is_historical: bool,
    /// Such a version has no hash of a block, so this keeps chains apart in Redis.
    pub(super) chain: Option<&'s BlockHash>,
}

pub(super) struct Cache {
    settings: CacheSettings,
    local: quick_cache::sync::Cache<[Digest; 2], Arc<Outcome>, Size>,
    /// The version that each question was last asked at.
    versions: quick_cache::sync::Cache<Digest, Digest>,
    redis: Option<Arc<Redis>>,
    asked: AtomicU64,
    missed: AtomicU64,
}

#[derive(Clone)]
struct Size;

impl Weighter<[Digest; 2], Arc<Outcome>> for Size {
    fn weight(&self, _: &[Digest; 2], outcome: &Arc<Outcome>) -> u64 {
        let groups = outcome.groups().iter().map(Group::bytes);
        (EMPTY + groups.chain(outcome.rows().iter().map(Record::bytes)).sum::<usize>()) as u64
    }
}

pub(super) fn digest_of(value: &impl Serialize) -> Digest {
    let hash = digest(&SHA256, &serde_json::to_vec(value).expect("its keys are text"));
    *hash.as_ref().first_chunk().expect("it is longer")
}

/// The version of the records that filters can reach, and whether no new block can change it.
pub(super) fn version(
    snapshot: &Snapshot,
    filters: &Filters,
    registry: &Registry,
) -> (Digest, bool) {
    let (bounds, stored) = (filters.bounds(), &snapshot.committed.coverage);
    let (first, last) = bounds.slots.clone().into_inner();
    let final_time = snapshot.views.values().filter_map(|view| view.finalized.time).max();
    let is_past = stored.last() >= Some(last)
        || final_time.is_some_and(|time| time / 1000 > *bounds.times.end());
    let is_historical = is_past && !snapshot.held().any(|block| bounds.allows(block.header()));

    let head = snapshot.extent.last();
    let reached = snapshot.extent.covered().intervals().filter(|it| it.0 <= last && first <= it.1);
    let end = |slot: Slot| if Some(slot) == head && is_historical { last } else { slot.min(last) };
    let slots: Vec<_> = reached.map(|(from, to)| (from.max(first), end(to))).collect();
    let newest = snapshot.held().find(|block| Some(block.header().slot) == head);
    let hash = match &newest {
        _ if is_historical => None,
        Some(block) => Some(&block.header().hash),
        None => stored.head_hash(),
    };
    // These are decoded again as they are stored.
    let outdated =
        snapshot.held().filter(|it| it.decoding().is_some_and(|it| it != registry.version));
    let decoding = (
        registry.version,
        snapshot.committed.contents.decoding(registry.version),
        outdated.count(),
    );
    (digest_of(&(slots, stored.kept_from().max(first), hash, decoding)), is_historical)
}

impl Entry<'_> {
    fn name(&self) -> String {
        let chain = self.chain.filter(|_| self.is_historical).map_or("", |hash| hash);
        format!(
            "slotflow:answer:{}{chain}",
            hex::encode([self.question, self.version].as_flattened())
        )
    }
}

impl Cache {
    pub(super) fn new(settings: CacheSettings, redis: Option<Arc<Redis>>) -> Self {
        metrics::counter!("cache_misses_total").increment(0);
        metrics::counter!("cache_invalidations_total").increment(0);
        metrics::gauge!("cache_hit_rate").set(0);
        let options = quick_cache::OptionsBuilder::new()
            .estimated_items_capacity(QUESTIONS)
            .weight_capacity(LOCAL_BYTES)
            // An answer must fit in one.
            .shards(4)
            // Outdated answers stay until they are pushed out, and must leave room for new ones.
            .hot_allocation(0.5)
            .build()
            .expect("both capacities are given");
        Self {
            settings,
            local: quick_cache::sync::Cache::with_options(
                options,
                Size,
                Default::default(),
                Default::default(),
            ),
            versions: quick_cache::sync::Cache::new(QUESTIONS),
            redis,
            asked: AtomicU64::new(0),
            missed: AtomicU64::new(0),
        }
    }

    /// The answer, and whether it was there or on its way. Only one of those who ask runs `work`.
    pub(super) async fn get_or<E>(
        &self,
        entry: Entry<'_>,
        work: impl Future<Output = Result<Outcome, E>>,
    ) -> Result<(Arc<Outcome>, bool), E> {
        if !self.settings.is_on {
            return Ok((work.await?.into(), false));
        }
        let mut is_hit = true;
        let find = async {
            if let Some(shared) = self.shared(entry).await {
                return Ok(shared);
            }
            is_hit = false;
            let outcome = Arc::new(work.await?);
            self.share(entry, &outcome).await;
            Ok(outcome)
        };
        let outcome =
            self.local.get_or_insert_async(&[entry.question, entry.version], find).await?;
        self.count(entry, is_hit);
        Ok((outcome, is_hit))
    }

    /// The answer at an earlier version, if it is still there.
    pub(super) async fn get(&self, entry: Entry<'_>) -> Option<Arc<Outcome>> {
        match self.local.get(&[entry.question, entry.version]) {
            None => self.shared(entry).await,
            found => found,
        }
    }

    /// Keeps an answer that a cursor leads to, as it would anyway if it were on.
    pub(super) async fn keep(&self, entry: Entry<'_>, outcome: &Arc<Outcome>) {
        if !self.settings.is_on {
            self.local.insert([entry.question, entry.version], outcome.clone());
            self.share(entry, outcome).await;
        }
    }

    async fn shared(&self, entry: Entry<'_>) -> Option<Arc<Outcome>> {
        let text: Option<Vec<u8>> =
            self.redis.as_ref()?.run("get", cmd("GET").arg(entry.name())).await?;
        serde_json::from_slice(&text?).ok()
    }

    async fn share(&self, entry: Entry<'_>, outcome: &Outcome) -> Option<()> {
        let redis = self.redis.as_ref()?;
        let text = serde_json::to_vec(outcome).ok().filter(|text| text.len() <= LARGEST_SHARED)?;
        let life =
            if entry.is_historical { self.settings.historical } else { self.settings.recent };
        redis.run("set", cmd("SETEX").arg(entry.name()).arg(life.as_secs()).arg(text)).await
    }

    fn count(&self, entry: Entry<'_>, is_hit: bool) {
        if !is_hit {
            let was_outdated =
                self.versions.get(&entry.question).is_some_and(|it| it != entry.version);
            self.versions.insert(entry.question, entry.version);
            metrics::counter!("cache_misses_total").increment(1);
            metrics::counter!("cache_invalidations_total").increment(was_outdated.into());
        }
        let missed = self.missed.fetch_add((!is_hit).into(), Relaxed) + u64::from(!is_hit);
        let asked = self.asked.fetch_add(1, Relaxed) + 1;
        metrics::gauge!("cache_hit_rate").set(asked.saturating_sub(missed) as f64 / asked as f64);
    }
}
