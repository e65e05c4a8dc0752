//! Questions about records, which are the instructions of known programs, and their one planner.
//!
//! A question goes to the cache, then to a rollup view if that gives the right answer, and otherwise
//! to the store. Fees and compute units are a transaction's, so a group must take each of those once.
//! Mostly a bit of `instructions.firsts` says which record stands for it.

mod cache;
mod cell;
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
use self::cells::Days;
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
pub use self::tables::dataset;
use crate::{Engine, QueryError, Snapshot};

/// A question with more is refused.
pub const MOST_GROUPS: usize = 10_000;
/// How long records are counted for, and how many there are taken to be if that is not enough.
const COUNTING: Duration = Duration::from_secs(1);
const UNCOUNTED: u64 = 1_000_000;
/// Solana runs no more in one transaction.
const MOST_INSTRUCTIONS: u64 = 64;
/// More questions than this for each core wait their turn.
const AT_ONCE: usize = 8;
/// Past its own time limit, this is for waiting: for a turn, or for another who asked the same.
const LONGEST: Duration = Duration::from_secs(100);

/// The groups in no order, or the rows in theirs.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Found {
    Groups(Vec<Group>),
    Rows(Vec<Record>),
    /// This is cached too, and then given as an error.
    TooManyGroups,
}

/// What is cached.
#[derive(Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The answer.
    pub found: Found,
    /// The rollup that gave it, unless the store did.
    pub view: Option<String>,
    /// The lowest slot that the rollup had of it, which retention may have deleted from the store.
    first: Option<Slot>,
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
    days: Arc<Days>,
    /// At the store, and at the rollups.
    turns: Semaphore,
    rollup_turns: Semaphore,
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

impl Reply {
    fn new(
        snapshot: &Snapshot,
        question: &Question,
        (outcome, is_cached): (Arc<Outcome>, bool),
        version: Digest,
    ) -> Result<Self, QueryError> {
        if let Found::TooManyGroups = outcome.found {
            return Err(QueryError::TooManyGroups);
        }
        let (slot, mut first) = (snapshot.extent.last(), snapshot.extent.first());
        let mut gaps = snapshot.gaps_within(&[question.filters.bounds()]);
        if let Some(earlier) = outcome.first.filter(|&own| Some(own) < first) {
            gaps.iter_mut()
                .filter(|gap| Some(gap.1) < first)
                .for_each(|gap| gap.1 = earlier.saturating_sub(1));
            gaps.retain(|gap| gap.0 <= gap.1);
            first = Some(earlier);
        }
        Ok(Self { outcome, is_cached, slot, first, gaps, version })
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
            days: Arc::default(),
            turns: Semaphore::new(AT_ONCE * cores),
            rollup_turns: Semaphore::new(AT_ONCE * cores),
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
            let admitted = gate.admit(cost).await;
            if let (Err(_), Plan::Store(survey)) = (&admitted, &plan) {
                self.suggest(question, survey.as_ref(), None);
            }
            admitted?;
            Ok::<_, G::Refusal>(self.run(snapshot, question, plan, cost).await?)
        };
        let chain = snapshot.committed.coverage.first_hash();
        let entry = Entry { is_historical, chain, ..self.entry(question, version) };
        let found = tokio::time::timeout(LONGEST, self.cache.get_or(entry, work)).await;
        let found = found.map_err(|_| QueryError::TimedOut)??;
        Ok(Reply::new(snapshot, question, found, version)?)
    }

    /// Keeps a reply for a while, so that [`Analytics::ask_again`] need not work it out.
    pub async fn keep(&self, question: &Question, reply: &Reply) {
        self.cache.keep(self.entry(question, reply.version), &reply.outcome).await;
    }

    /// The answer that a question had at an earlier version and slot, which the snapshot has reached.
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
        let found = match self.cache.get(self.entry(question, version)).await {
            Some(outcome) => (outcome, true),
            None => {
                self.ask(snapshot, &earlier, gate).await.map(|it| (it.outcome, it.is_cached))?
            }
        };
        let mut reply = Reply::new(snapshot, question, found, version)?;
        reply.gaps.retain(|gap| gap.0 <= slot);
        Ok(Reply { slot: Some(slot), ..reply })
    }

    /// What a question would cost if it were not cached.
    pub async fn price(
        &self,
        snapshot: &Arc<Snapshot>,
        question: &Question,
    ) -> Result<Cost, QueryError> {
        Ok(self.plan(snapshot, question).await?.1)
    }

    /// How many records of the store meet the filters. It is a guess if they are many and slow to count.
    pub async fn matching(
        &self,
        snapshot: &Arc<Snapshot>,
        filters: &Filters,
    ) -> Result<u64, QueryError> {
        let count = Question {
            filters: filters.stored_in(snapshot),
            shape: Shape::Groups(Grouping::default()),
        };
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
            Shape::Rows(rows) if rows.by.is_none() && filters.log_pattern.is_none() => {
                Some((rows.skip + rows.take) as u64)
            }
            _ => Some(filters.signatures.len() as u64 * MOST_INSTRUCTIONS).filter(|&rows| rows > 0),
        };
        let is_quick = known.is_some() && filters.types.is_empty();
        let (own, days, asked) = (snapshot.clone(), self.days.clone(), question.clone());
        let from_views = async move {
            if let Shape::Groups(grouping) = &asked.shape
                && let Some(rolled) =
                    rollups::answer((&own, &days), &asked.filters, grouping).await?
            {
                return Ok(Plan::Rolled(rolled));
            }
            Ok(Plan::Store(rollups::survey((&own, &days), &asked.filters, is_quick).await?))
        };
        let plan = match is_quick && filters.protocols.is_empty() {
            true => Plan::Store(None),
            false => {
                let _turn = self.rollup_turns.acquire().await;
                self.engine.limited(from_views).await?
            }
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
        question: &Question,
        plan: Plan,
        cost: Cost,
    ) -> Result<Outcome, QueryError> {
        let mut outcome = match plan {
            Plan::Rolled(Rolled { view, groups, first, .. }) => {
                Outcome { found: Found::Groups(groups), view: Some(view), first }
            }
            Plan::Store(survey) => {
                let (engine, filters, survey) = (&*self.engine, &question.filters, survey.as_ref());
                let (time_limit, purpose) = (cost.time_limit(), "select");
                let store = Store { engine, snapshot, filters, survey, time_limit, purpose };
                let (_turn, start) = (self.turns.acquire().await, Instant::now());
                let found = match &question.shape {
                    Shape::Rows(rows) => store.rows(rows).await.map(Found::Rows),
                    Shape::Groups(grouping) => store.groups(grouping).await.map(Found::Groups),
                };
                self.suggest(question, survey, Some(start.elapsed()));
                Outcome { found: found?, view: None, first: None }
            }
        };
        if outcome.groups().len() > MOST_GROUPS {
            outcome.found = Found::TooManyGroups;
        }
        Ok(outcome)
    }

    fn suggest(&self, question: &Question, survey: Option<&Survey>, took: Option<Duration>) {
        if let Question { filters, shape: Shape::Groups(grouping) } = question {
            let has_first_bit = sql::first_bit(filters, grouping, survey).is_some();
            self.suggestions.note(filters, grouping, has_first_bit, took);
        }
    }
}
