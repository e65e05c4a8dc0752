//! One request: its parameters, what is added to its reply, and what is said when it has none.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use slotflow_chain::tables::Table;
use slotflow_chain::{Commitment, Slot, base58};
use slotflow_query::lookup::Lookup;
use slotflow_query::{Directory, QueryError};
use utoipa::openapi::{ContentBuilder, RefOr, Response as Described, ResponseBuilder};
use utoipa::{IntoParams, IntoResponses, PartialSchema, ToSchema};
use warp::Reply;
use warp::reply::Response;

use super::service::Usage;
use super::values::timestamp;
use crate::Services;
use crate::http::{Failure, Parameters, rows_as_json};
use crate::time::rounded;

/// A reply that needs nothing else of the store waits this long for it.
pub(super) const BRIEFLY: Duration = Duration::from_millis(800);

pub(super) struct Call {
    pub(super) lookup: Lookup,
    pub(super) services: Arc<Services>,
    pub(super) usage: Arc<Usage>,
    pub(super) parameters: Parameters,
    pub(super) commitment: Commitment,
    /// Those that it asks about.
    pub(super) slots: RangeInclusive<Slot>,
    start: Instant,
}

/// Why a route has no answer.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Problem {
    status_code: u16,
    error: &'static str,
    message: String,
}

/// What every reply has.
#[derive(Serialize, ToSchema)]
pub(super) struct Envelope<T> {
    query_time_ms: f64,
    cached: bool,
    /// Where history begins
    first_indexed_block: Option<Slot>,
    /// The slot that the reply is right for
    last_indexed_block: Option<Slot>,
    last_indexed_block_time: Option<String>,
    /// The missing slots among those that were asked about
    gaps: Vec<[Slot; 2]>,
    /// Whether the config leaves some transactions or tables out of history
    partial: bool,
    #[serde(flatten)]
    body: T,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Period {
    /// The first slot, or an ISO 8601 time
    pub(super) after: Option<String>,
    /// The last
    pub(super) before: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct OfAccount {
    /// An address
    account: String,
}

impl Call {
    pub(super) fn new(
        lookup: Lookup,
        services: Arc<Services>,
        usage: Arc<Usage>,
        parameters: Parameters,
        commitment: Commitment,
        start: Instant,
    ) -> Self {
        Self { lookup, services, usage, parameters, commitment, slots: 0..=Slot::MAX, start }
    }

    pub(super) fn take<T: DeserializeOwned + IntoParams>(&mut self) -> Result<T, Problem> {
        Ok(self.parameters.take()?)
    }

    /// The same, for those that must be all that is left. A misspelt filter would widen the answer.
    pub(super) fn take_last<T: DeserializeOwned + IntoParams>(&mut self) -> Result<T, Problem> {
        let taken = self.take()?;
        self.end().map(|()| taken)
    }

    pub(super) fn end(&self) -> Result<(), Problem> {
        self.parameters.0.first().map_or(Ok(()), |(name, _)| Err(Problem::unknown(name)))
    }

    pub(super) fn take_account(&mut self) -> Result<String, Problem> {
        address("account", self.take::<OfAccount>()?.account)
    }

    pub(super) fn narrow(&mut self, slots: RangeInclusive<Slot>) {
        self.slots = *self.slots.start().max(slots.start())..=*self.slots.end().min(slots.end());
    }

    /// Narrows its slots by `after` and `before`.
    pub(super) async fn take_period(&mut self) -> Result<(), Problem> {
        let Period { after, before } = self.take()?;
        let read = |name: &str, text: Option<String>, round| match text {
            None => Ok((None, None)),
            Some(text) => match (text.parse().ok(), rounded(&text, round)) {
                (None, None) => Err(Problem::invalid(
                    name,
                    "expected a slot, or a time such as 2026-03-01T12:00:00Z",
                )),
                (slot, time) => Ok((slot, time.filter(|_| slot.is_none()))),
            },
        };
        // A date alone is all of that day.
        let before = before.map(|text| match text.as_bytes() {
            [_, _, _, _, b'-', _, _, b'-', _, _] => text + "T23:59:59",
            _ => text,
        });
        let ((first, from), (last, to)) =
            (read("after", after, f64::ceil)?, read("before", before, f64::floor)?);
        self.narrow(first.unwrap_or(0)..=last.unwrap_or(Slot::MAX));
        let slots = self.lookup.slots_between(from, to).await?;
        self.narrow(slots);
        Ok(())
    }

    /// Its slots, as a condition of SQL.
    pub(super) fn in_slots(&self) -> String {
        format!("slot BETWEEN {} AND {}", self.slots.start(), self.slots.end())
    }

    pub(super) async fn rows(&self, sql: String) -> Result<Vec<Value>, Problem> {
        Ok(rows_as_json(&self.lookup.sql(sql).await?)?)
    }

    pub(super) fn needs(&self, table: Table) -> Result<(), Problem> {
        let why = || format!("`{}` is not kept: the config's `store` drops it", table.name());
        self.services.filter.keep.has(table).then_some(()).ok_or_else(|| Problem::not_found(why()))
    }

    pub(super) fn directory(&self) -> &Directory {
        self.lookup.directory()
    }

    /// The highest finalized slot.
    pub(super) fn lib(&self) -> Option<Slot> {
        self.lookup.snapshot.settled[0]
    }

    /// That history does not have something, and which slots it does.
    pub(super) fn lacks(&self, what: impl Display) -> Problem {
        let extent = &self.lookup.snapshot.extent;
        let range = extent.first().zip(extent.last());
        let range = range
            .map_or("is empty".into(), |(first, last)| format!("is of slots {first} to {last}"));
        Problem::not_found(format!("{what} is not in history, which {range}"))
    }

    /// When the last block was.
    pub(super) async fn last_time(&self) -> Option<i64> {
        let last = [self.lookup.snapshot.extent.last()?];
        let headings = tokio::time::timeout(BRIEFLY, self.lookup.headings(&last)).await;
        headings.ok()?.ok()?.get(&last[0])?.time
    }

    pub(super) async fn reply(&self, body: impl Serialize) -> Result<Response, Problem> {
        let (extent, filter) = (&self.lookup.snapshot.extent, &self.services.filter);
        let is_asked =
            |gap: &(Slot, Slot)| gap.0.max(*self.slots.start()) <= gap.1.min(*self.slots.end());
        let envelope = Envelope {
            last_indexed_block_time: timestamp(self.last_time().await),
            query_time_ms: self.start.elapsed().as_micros() as f64 / 1000.0,
            cached: false,
            first_indexed_block: extent.first(),
            last_indexed_block: extent.last(),
            gaps: extent.gaps().into_iter().filter(is_asked).map(Into::into).collect(),
            partial: !(filter.is_everything() && filter.keep.is_complete()),
            body,
        };
        Ok(warp::reply::json(&envelope).into_response())
    }
}

/// The text, if it is the base58 of so many bytes.
fn base58_of(bytes: usize, what: &str, name: &str, text: String) -> Result<String, Problem> {
    let why = match Some(&text).filter(|text| text.len() <= 2 * bytes).map(|it| base58::decode(it))
    {
        Some(Some(decoded)) if decoded.len() == bytes => return Ok(text),
        Some(Some(decoded)) => format!("it has {} bytes, and should have {bytes}", decoded.len()),
        Some(None) => {
            "it is not base58, which has only letters and digits, without 0, O, I and l".into()
        }
        None => "it is too long".into(),
    };
    let shown: String = text.chars().take(2 * bytes).collect();
    Err(Problem::invalid(name, format!("{shown:?} is not {what}: {why}")))
}

pub(super) fn address(name: &str, text: String) -> Result<String, Problem> {
    base58_of(32, "an address", name, text)
}

pub(super) fn blockhash(name: &str, text: String) -> Result<String, Problem> {
    base58_of(32, "a blockhash", name, text)
}

pub(super) fn signature(name: &str, text: String) -> Result<String, Problem> {
    base58_of(64, "a signature", name, text)
}

impl Problem {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let error = status.canonical_reason().unwrap_or_default();
        Self { status_code: status.as_u16(), error, message: message.into() }
    }

    pub(super) fn invalid(name: &str, why: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{name}: {why}"))
    }

    pub(super) fn unknown(name: &str) -> Self {
        Self::invalid(name, "this route has no such parameter")
    }

    pub(super) fn not_found(why: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, why)
    }
}

impl From<Failure> for Problem {
    fn from(failure: Failure) -> Self {
        Self::new(failure.status, failure.why)
    }
}

impl From<QueryError> for Problem {
    fn from(error: QueryError) -> Self {
        Failure::from(error).into()
    }
}

impl<E: std::error::Error> From<serde_path_to_error::Error<E>> for Problem {
    fn from(error: serde_path_to_error::Error<E>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error.to_string())
    }
}

impl Reply for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status_code).expect("it was a status");
        warp::reply::with_status(warp::reply::json(&self), status).into_response()
    }
}

impl IntoResponses for Problem {
    fn responses() -> BTreeMap<String, RefOr<Described>> {
        let content = ContentBuilder::new().schema(Some(Self::schema())).build();
        let described = ResponseBuilder::new().description("Why it was refused, or failed");
        [("default".into(), described.content("application/json", content).into())].into()
    }
}
