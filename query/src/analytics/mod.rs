//! Questions about records, which are the instructions of known programs, and their one planner.
//!
//! A question goes to the cache, then to a rollup view if that gives the right answer, and otherwise
//! to the store. Fees and compute units are a transaction's, so a group must take each of those once.
//! Mostly a bit of `instructions.firsts` says which record stands for it.

mod cache;
mod cells;
mod cost;
mod question;
mod rollups;
mod spellings;
mod sql;
mod store;
mod suggestions;
mod tables;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use slotflow_chain::{Filter, Slot};
use slotflow_sinks::redis::Redis;
use tokio::sync::Semaphore;

use self::cache::{Cache, Entry, digest_of};
pub use self::cache::{CacheSettings, Digest};
pub use self::cost::Cost;
pub use self::question::{
    Column, Dimension, Figure, Filters, Group, Grouping, Key, Measure, Metric, Place, Question,
    Record, Rows, Shape, Span, plain_type,
};
use self::rollups::{Rolled, Survey};
pub use self::spellings::without_comments;
use self::store::Store;
pub use self::suggestions::Suggestion;
use self::suggestions::Suggestions;
pub(crate) use self::tables::add_tables;
use crate::{Engine, QueryError, Snapshot};

/// A question with more is refused.
pub const MOST_GROUPS: usize = 10_000;
/// How long records are counted for, and how many there are taken to be if that is not enough.
const COUNTING: Duration = Duration::from_secs(1);
const UNCOUNTED: u64 = 1_000_000;
/// Solana runs no more in one transaction.
const MOST_INSTRUCTIONS: u64 = 64;
/// More questions than this for each core wait their turn at the store.
const AT_ONCE: usize = 8;

/// The groups in no order, or the rows in theirs.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Found {
    Groups(Vec<Group>),
    Rows(Vec<Record>),
}

/// What is cached.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The answer.
    pub found: Found,
    /// The rollup that gave it, unless the store did.
    pub view: Option<String>,
}

/// An answer, and what it is right for.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Reply {
    pub outcome: Arc<Outcome>,
    pub is_cached: bool,
    pub slot: Option<Slot>,
    pub first: Option<Slot>,
    pub gaps: Vec<(Slot, Slot)>,
    /// Of the records that it was made from.
    pub version: Digest,
}

/// Decides whether a question may run.
#[async_trait]
pub trait Gate: Sync {
    /// Why one may not, or has failed.
    type Refusal: From<QueryError> + Send;

    /// It is not asked about an answer from the cache.
    async fn admit(&self, cost: Cost) -> Result<(), Self::Refusal>;
}

/// See the module's documentation.
pub struct Analytics {
    engine: Arc<Engine>,
    cache: Cache,
    /// Tells this server's answers from those of one that would give others.
    identity: Digest,
    suggestions: Suggestions,
    turns: Semaphore,
}

enum Plan {
    Rolled(Rolled),
    Store(Option<Survey>),
}

impl Outcome {
    /// None, if it has rows.
    pub fn groups(&self) -> &[Group] {
        if let Found::Groups(groups) = &self.found { groups } else { &[] }
    }

    /// None, if it has groups.
    pub fn rows(&self) -> &[Record] {
        if let Found::Rows(rows) = &self.found { rows } else { &[] }
    }
}

impl Analytics {
    /// For a server that takes in what `filter` takes.
    pub fn new(
        engine: Arc<Engine>,
        filter: &Filter,
        cache: CacheSettings,
        redis: Option<Arc<Redis>>,
    ) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            engine,
            cache: Cache::new(cache, redis),
            identity: digest_of(&(env!("CARGO_PKG_VERSION"), filter)),
            suggestions: Suggestions::default(),
            turns: Semaphore::new(AT_ONCE * cores),
        }
    }

    /// Answers a question at a snapshot.
    pub async fn ask<G: Gate>(
        &self,
        snapshot: &Arc<Snapshot>,
        question: &Question,
        gate: &G,
    ) -> Result<Reply, G::Refusal> {
        let registry = self.engine.catalog().decoders.current();
        let (version, is_historical) = cache::version(snapshot, &question.filters, &registry);
        let work = async {
            let (plan, cost) = self.plan(snapshot, question).await?;
            gate.admit(cost).await?;
            Ok::<_, G::Refusal>(self.run(snapshot, question, plan, cost).await?)
        };
        let chain = snapshot.committed.coverage.first_hash();
        let entry = Entry { is_historical, chain, ..self.entry(question, version) };
        let (outcome, is_cached) = self.cache.get_or(entry, work).await?;
        let (slot, first) = (snapshot.extent.last(), snapshot.extent.first());
        let gaps = snapshot.gaps_within(&[question.filters.bounds()]);
        Ok(Reply { outcome, is_cached, slot, first, gaps, version })
    }

    /// Keeps a reply for a while, so that [`Analytics::ask_again`] need not work it out.
    pub async fn keep(&self, question: &Question, reply: &Reply) {
        self.cache.keep(self.entry(question, reply.version), &reply.outcome).await;
    }

    /// The answer that a question had at an earlier version and slot.
    pub async fn ask_again<G: Gate>(
        &self,
        snapshot: &Arc<Snapshot>,
        question: &Question,
        (version, slot): (Digest, Slot),
        gate: &G,
    ) -> Result<Reply, G::Refusal> {
        let mut earlier = question.clone();
        let (first, last) = question.filters.slots.unwrap_or((0, slot));
        earlier.filters.slots = Some((first, last.min(slot)));
        let (outcome, is_cached) = match self.cache.get(self.entry(question, version)).await {
            Some(outcome) => (outcome, true),
            None => {
                self.ask(snapshot, &earlier, gate).await.map(|it| (it.outcome, it.is_cached))?
            }
        };
        let mut gaps = snapshot.gaps_within(&[question.filters.bounds()]);
        gaps.retain(|gap| gap.0 <= slot);
        let (slot, first) = (snapshot.extent.last().min(Some(slot)), snapshot.extent.first());
        Ok(Reply { outcome, is_cached, slot, first, gaps, version })
    }

    /// What a question would cost if it were not cached.
    pub async fn price(
        &self,
        snapshot: &Arc<Snapshot>,
        question: &Question,
    ) -> Result<Cost, QueryError> {
        Ok(self.plan(snapshot, question).await?.1)
    }

    /// How many records meet the filters. It is a guess if they are many and slow to count.
    pub async fn matching(
        &self,
        snapshot: &Arc<Snapshot>,
        filters: &Filters,
    ) -> Result<u64, QueryError> {
        let count =
            Question { filters: filters.clone(), shape: Shape::Groups(Grouping::default()) };
        Ok(match self.plan(snapshot, &count).await? {
            (Plan::Rolled(rolled), _) => rolled.groups.iter().map(|group| group.records).sum(),
            (Plan::Store(None), cost) if filters.signatures.is_empty() => cost.rows,
            (Plan::Store(survey), cost) => {
                self.count(snapshot, filters, survey.as_ref()).await?.unwrap_or(cost.rows)
            }
        })
    }

    /// The costliest aggregates that the store has answered, each with a view that would.
    pub fn suggestions(&self) -> Vec<Suggestion> {
        let views = self.engine.catalog().views();
        self.suggestions.list(|sql| views.values().any(|it| it.view.sql.trim() == sql))
    }

    fn entry(&self, question: &Question, version: Digest) -> Entry<'_> {
        Entry {
            question: digest_of(&(self.identity, question)),
            version,
            is_historical: false,
            chain: None,
        }
    }

    async fn plan(
        &self,
        snapshot: &Arc<Snapshot>,
        question: &Question,
    ) -> Result<(Plan, Cost), QueryError> {
        let filters = &question.filters;
        let known = match &question.shape {
            Shape::Rows(rows) if rows.by.is_none() => Some((rows.skip + rows.take) as u64),
            _ => Some(filters.signatures.len() as u64 * MOST_INSTRUCTIONS).filter(|&rows| rows > 0),
        };
        let (own, asked) = (snapshot.clone(), question.clone());
        let from_views = async move {
            if let Shape::Groups(grouping) = &asked.shape
                && let Some(rolled) = rollups::answer(&own, &asked.filters, grouping).await?
            {
                return Ok(Plan::Rolled(rolled));
            }
            Ok(Plan::Store(rollups::survey(&own, &asked.filters, known.is_some()).await?))
        };
        let plan = match known {
            Some(_) if filters.protocols.is_empty() => Plan::Store(None),
            _ => self.engine.limited(from_views).await?,
        };
        let rows = match (&plan, known) {
            (Plan::Rolled(rolled), _) => rolled.cells,
            (_, Some(rows)) => rows,
            (Plan::Store(Some(survey)), _) => survey.records,
            (Plan::Store(None), _) => {
                self.count(snapshot, filters, None).await?.unwrap_or(UNCOUNTED)
            }
        };
        let is_spent = matches!(plan, Plan::Rolled(_));
        Ok((plan, Cost::new(question, rows, is_spent)))
    }

    async fn count(
        &self,
        snapshot: &Arc<Snapshot>,
        filters: &Filters,
        survey: Option<&Survey>,
    ) -> Result<Option<u64>, QueryError> {
        let (engine, _turn) = (&*self.engine, self.turns.acquire().await);
        let store = Store {
            engine,
            snapshot,
            filters,
            survey,
            time_limit: COUNTING,
            purpose: "count_estimate",
        };
        match store.groups(&Grouping::default()).await {
            Err(QueryError::TimedOut) => Ok(None),
            groups => Ok(groups?.first().map(|all| all.records)),
        }
    }

    async fn run(
        &self,
        snapshot: &Arc<Snapshot>,
        Question { filters, shape }: &Question,
        plan: Plan,
        cost: Cost,
    ) -> Result<Outcome, QueryError> {
        let (found, view) = match plan {
            Plan::Rolled(Rolled { view, groups, .. }) => (Found::Groups(groups), Some(view)),
            Plan::Store(survey) => {
                let (engine, survey, time_limit) =
                    (&*self.engine, survey.as_ref(), cost.time_limit());
                let store =
                    Store { engine, snapshot, filters, survey, time_limit, purpose: "select" };
                let (_turn, start) = (self.turns.acquire().await, Instant::now());
                match shape {
                    Shape::Rows(rows) => (Found::Rows(store.rows(rows).await?), None),
                    Shape::Groups(grouping) => {
                        let groups = store.groups(grouping).await;
                        let has_first_bit = sql::first_bit(filters, grouping, survey).is_some();
                        self.suggestions.note(filters, grouping, has_first_bit, start.elapsed());
                        (Found::Groups(groups?), None)
                    }
                }
            }
        };
        let outcome = Outcome { found, view };
        (outcome.groups().len() <= MOST_GROUPS).then_some(outcome).ok_or(QueryError::TooManyGroups)
    }
}
