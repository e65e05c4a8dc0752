//! One request's dealings with the planner: its snapshots, its cost, and where its answers came from.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use slotflow_chain::{Commitment, Slot, SlotSet};
use slotflow_query::analytics::{
    Analytics, Cost, Digest, Dimension, Figure, Filters, Gate, Group, Grouping, MOST_GROUPS,
    Measure, Metric, Outcome, Question, Reply, Shape,
};
use slotflow_query::{QueryError, Snapshot};
use utoipa::ToSchema;

use crate::Services;
use crate::guard::{Meter, rounded};
use crate::http::Failure;

const LARGEST_REPLY: usize = 32 << 20;

pub(super) struct Session {
    pub(super) services: Arc<Services>,
    pub(super) meter: Arc<Meter>,
    /// One for each commitment, so that all parts of a reply are of one slot.
    snapshots: [OnceLock<Arc<Snapshot>>; 3],
    pub(super) notes: Mutex<Vec<Note>>,
    /// Roughly the size of the reply so far.
    bytes: AtomicUsize,
}

/// One field or route, which may ask several questions.
#[derive(Clone, Copy)]
pub(super) struct Asker<'s> {
    pub(super) session: &'s Session,
    pub(super) commitment: Commitment,
    /// In the reply.
    pub(super) name: &'s str,
}

/// What an answer is right for, and where it came from.
#[derive(Debug, Clone, Default, Serialize, ToSchema)]
pub(super) struct Note {
    #[serde(skip)]
    pub(super) name: String,
    #[serde(skip)]
    pub(super) is_answered: bool,
    pub(super) slot: Option<Slot>,
    /// Where history begins
    first: Option<Slot>,
    /// The missing slots that the filters reach
    gaps: Vec<[Slot; 2]>,
    /// `rollup`, or `store` if any of it needed that
    source: &'static str,
    /// The rollups that were read
    views: BTreeSet<String>,
    pub(super) cached: bool,
    pub(super) complexity: f64,
    #[serde(skip)]
    pub(super) rows: u64,
}

/// Why a request has no answer.
pub(super) enum Refusal {
    /// The name of an argument, and what is wrong with it.
    Input(&'static str, String),
    /// A code, a message and more about it.
    Limit(&'static str, String, Value),
    Failed(Failure),
}

/// The figures of some protocols.
pub(super) struct Stats {
    pub(super) total: Group,
    pub(super) programs: usize,
}

impl From<QueryError> for Refusal {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::TooManyGroups => Self::Limit(
                "TOO_MANY_GROUPS",
                error.to_string(),
                json!({"estimatedGroups": MOST_GROUPS + 1}),
            ),
            error => Self::Failed(error.into()),
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// The protocols that names stand for.
pub(super) fn protocols(names: impl IntoIterator<Item = String>) -> BTreeSet<String> {
    let mut all: BTreeSet<_> = names.into_iter().map(|name| name.trim().to_owned()).collect();
    if all.contains("jupiter") {
        all.extend(["jupiter_v4", "jupiter_v6"].map(Into::into));
    }
    all
}

impl Session {
    pub(super) fn new(services: Arc<Services>, meter: Arc<Meter>) -> Arc<Self> {
        Arc::new(Self {
            services,
            meter,
            snapshots: Default::default(),
            notes: Mutex::default(),
            bytes: 0.into(),
        })
    }

    /// Makes room in the reply.
    pub(super) fn reserve(&self, bytes: usize) -> Result<(), Refusal> {
        let why =
            || format!("the reply would be over {} MiB: ask for less at once", LARGEST_REPLY >> 20);
        let fits = self.bytes.fetch_add(bytes, Ordering::Relaxed) + bytes <= LARGEST_REPLY;
        fits.then_some(()).ok_or_else(|| Refusal::Limit("RESULT_TOO_LARGE", why(), json!({})))
    }
}

impl Asker<'_> {
    pub(super) fn planner(&self) -> Result<(&Analytics, &Arc<Snapshot>), Refusal> {
        let Services { analytics, engine, .. } = &*self.session.services;
        let (analytics, engine) =
            analytics.as_ref().zip(engine.as_ref()).ok_or_else(Failure::no_store)?;
        let take = || engine.catalog().snapshot(self.commitment).into();
        Ok((analytics, self.session.snapshots[self.commitment as usize].get_or_init(take)))
    }

    /// With a version and a slot, the answer that it had then.
    pub(super) async fn ask(
        &self,
        question: &Question,
        earlier: Option<(Digest, Slot)>,
    ) -> Result<Reply, Refusal> {
        let (analytics, snapshot) = self.planner()?;
        let reply = match earlier {
            Some((_, slot)) if snapshot.extent.last() < Some(slot) => {
                let why = format!(
                    "the cursor is of slot {slot}, which this commitment has not reached here"
                );
                return Err(Refusal::Input("pagination", why));
            }
            Some(earlier) => analytics.ask_again(snapshot, question, earlier, self).await?,
            None => analytics.ask(snapshot, question, self).await?,
        };
        self.note(|note| {
            (note.is_answered, note.slot, note.first) =
                (true, reply.slot, note.first.max(reply.first));
            let known = note.gaps.iter().map(|&gap| gap.into()).chain(reply.gaps.iter().copied());
            let gaps = SlotSet::from(known.collect::<Vec<_>>());
            note.gaps = gaps.intervals().map(Into::into).collect();
            note.cached &= reply.is_cached;
            match &reply.outcome.view {
                Some(view) => _ = note.views.insert(view.clone()),
                None => note.source = "store",
            }
        });
        Ok(reply)
    }

    pub(super) async fn groups(
        &self,
        filters: &Filters,
        grouping: Grouping,
    ) -> Result<Arc<Outcome>, Refusal> {
        let question = Question { filters: filters.clone(), shape: Shape::Groups(grouping) };
        Ok(self.ask(&question, None).await?.outcome)
    }

    /// All the records as one group.
    pub(super) async fn total(
        &self,
        filters: &Filters,
        metrics: &[Metric],
    ) -> Result<Group, Refusal> {
        let outcome = self.groups(filters, Grouping::total(metrics.iter().copied())).await?;
        Ok(outcome.groups().first().cloned().unwrap_or_default())
    }

    /// The records in each group.
    pub(super) async fn counts(
        &self,
        filters: &Filters,
        by: Dimension,
    ) -> Result<Arc<Outcome>, Refusal> {
        self.groups(filters, Grouping { by: vec![by], ..Grouping::total([Metric::Count]) }).await
    }

    pub(super) async fn stats(&self, filters: &Filters) -> Result<Stats, Refusal> {
        let metrics = [
            Metric::TransactionCount,
            Metric::Avg(Measure::Fee),
            Metric::Avg(Measure::ComputeUnits),
        ];
        let total = self.total(filters, &metrics).await?;
        Ok(Stats {
            total,
            programs: self.counts(filters, Dimension::ProgramId).await?.groups().len(),
        })
    }

    pub(super) fn note<T>(&self, change: impl FnOnce(&mut Note) -> T) -> T {
        let mut notes = self.session.notes.lock();
        let position = notes.iter().position(|note| note.name == self.name).unwrap_or_else(|| {
            notes.push(Note {
                name: self.name.into(),
                source: "rollup",
                cached: true,
                ..Note::default()
            });
            notes.len() - 1
        });
        change(&mut notes[position])
    }
}

/// A figure, or 0 where there are no records.
pub(super) fn figure(group: &Group, metric: Metric) -> Figure {
    group.figure(metric).unwrap_or(Figure::Whole(0))
}

#[async_trait]
impl Gate for Asker<'_> {
    type Refusal = Refusal;

    async fn admit(&self, cost: Cost) -> Result<(), Refusal> {
        let (meter, most) = (&self.session.meter, self.session.services.limits.complexity);
        self.note(|note| {
            (note.complexity, note.rows) =
                (rounded(note.complexity + cost.score()), note.rows + cost.rows)
        });
        let score = meter.add(cost.score());
        let is_paid = (score <= most || cost.is_spent) && meter.pay(cost.is_spent).await;
        if score > most {
            meter.add(if cost.is_spent { 0.0 } else { -cost.score() });
            let why =
                format!("Query complexity too high: {}, where the most is {most}", rounded(score));
            let details = json!({"complexity": rounded(score), "recommendations": cost.recommendations(most)});
            return Err(Refusal::Limit("QUERY_COMPLEXITY_TOO_HIGH", why, details));
        }
        // The meter replaces the whole reply.
        is_paid.then_some(()).ok_or(Refusal::Limit("RATE_LIMIT_EXCEEDED", String::new(), json!({})))
    }
}
