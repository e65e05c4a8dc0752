//! `GET /status`, `GET /health` and `GET /metrics`.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use http::StatusCode;
use metrics::{counter, gauge};
use serde_json::{Value, json};
use slotflow_chain::{Heads, Slot};
use slotflow_dataflow::history::{Progress, Redecoding};
use slotflow_query::StoreStatus;
use slotflow_query::views::Views;
use slotflow_sinks::{Contents, Disk};
use slotflow_sources::{Backfill, SourceState, SourceStatus};
use tokio::sync::Mutex;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use crate::Services;
use crate::guard::memory_used;

/// How long `/health` waits for ClickHouse, and then for how long it goes by that answer.
const PROBING: Duration = Duration::from_millis(800);
const PROBE_EVERY: Duration = Duration::from_secs(2);

/// Whether ClickHouse answered, and when.
type Probe = Mutex<Option<(bool, Instant)>>;

pub(super) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let (get, probe) = (warp::get().map(move || services.clone()), Arc::new(Probe::default()));
    let health = warp::path!("health").and(get.clone()).then(move |it| health(it, probe.clone()));
    warp::path!("status").and(get).map(status).or(health).unify().boxed()
}

pub(super) fn metrics(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    warp::path!("metrics").and(warp::get()).map(move || render(&services)).boxed()
}

/// The slots that queries reflect, the gaps, the sources and the store
#[utoipa::path(get, path = "/status", responses((status = 200, body = Object)))]
fn status(services: Arc<Services>) -> Response {
    Report::new(&services).status()
}

/// Whether it can serve, and what is wrong
#[utoipa::path(get, path = "/health", responses((status = 200, body = Object), (status = 503, body = Object)))]
async fn health(services: Arc<Services>, probe: Arc<Probe>) -> Response {
    let (report, mut are_up) = (Report::new(&services), Vec::new());
    if let Some(Contents::ClickHouse(reader)) =
        report.store.as_ref().map(|it| &it.committed.contents)
    {
        let reader = reader.clone();
        // A task, so that one who gives up waiting still leaves the answer for the next.
        let is_up = tokio::spawn(async move {
            let mut probe = probe.lock().await;
            if probe.is_none_or(|(_, at)| at.elapsed() > PROBE_EVERY) {
                let is_up = tokio::time::timeout(PROBING, reader.is_up()).await == Ok(true);
                *probe = Some((is_up, Instant::now()));
            }
            probe.is_some_and(|(is_up, _)| is_up)
        });
        are_up.push(("clickhouse", is_up.await.unwrap_or(false)));
    }
    are_up.extend(services.redis.as_ref().map(|redis| ("redis", redis.is_up())));
    report.health(&are_up)
}

/// Metrics, in Prometheus's format
#[utoipa::path(get, path = "/metrics", operation_id = "metrics", responses((status = 200, body = String)))]
fn render(services: &Services) -> Response {
    Report::new(services).record_metrics();
    gauge!("memory_heap_used_bytes").set(memory_used() as f64);
    gauge!("memory_heap_total_bytes").set(services.limits.memory as f64);
    if let Some((free, _)) = services.disk.as_ref().and_then(Disk::free_and_reserve) {
        gauge!("disk_space_available_bytes", "path" => "store").set(free as f64);
    }
    services.metrics.render().into_response()
}

pub(crate) fn is_down(source: &&SourceStatus) -> bool {
    matches!(source.state, SourceState::Connecting | SourceState::Stalled)
}

/// The state of the server at one moment.
struct Report {
    /// What queries and views reflect.
    heads: Heads,
    sources: Vec<SourceStatus>,
    store: Option<StoreStatus>,
    filter: Arc<slotflow_chain::Filter>,
    idls: Value,
    redecode: Option<Progress>,
    views: Arc<Views>,
}

impl Report {
    fn new(services: &Services) -> Self {
        let sources = services.sources.iter().map(|source| source.status()).collect();
        let catalog = services.engine.as_ref().map(|engine| engine.catalog());
        let heads = catalog
            .map_or_else(|| services.progress.borrow().heads.clone(), |catalog| catalog.heads());
        Self {
            heads,
            sources,
            store: catalog.map(|catalog| catalog.store_status()),
            filter: services.filter.clone(),
            idls: services.idls.borrow().clone(),
            redecode: services.redecoding.as_ref().and_then(Redecoding::progress),
            views: catalog.map(|catalog| catalog.views()).unwrap_or_default(),
        }
    }

    /// How far `slot` is behind the highest that any source has spoken of.
    fn lag(&self, slot: Option<Slot>) -> Option<u64> {
        Some(self.sources.iter().filter_map(|source| source.slot).max()?.saturating_sub(slot?))
    }

    fn first_arrival_share(&self, source: &SourceStatus) -> f64 {
        let all: u64 = self.sources.iter().map(|source| source.first_arrivals).sum();
        source.first_arrivals as f64 / all.max(1) as f64
    }

    fn missing_slots(&self) -> u64 {
        self.heads.gaps.iter().map(|(first, last)| last - first + 1).sum()
    }

    fn status(self) -> Response {
        let sources = self.sources.iter().map(|source| {
            let mut entry = json!(source);
            entry["lag"] = self.lag(source.slot).into();
            entry["first_arrival_share"] = self.first_arrival_share(source).into();
            entry
        });
        let store = self.store.as_ref().map(
            |StoreStatus { committed, unstored_blocks, error, journal_error }| {
                json!({
                    "kind": committed.contents.kind(),
                    "committed": committed.coverage.last(),
                    "commits": committed.commits,
                    "blocks_in_journal": unstored_blocks,
                    "ranges": committed.coverage.parts(),
                    "bytes": committed.contents.bytes(),
                    "error": journal_error.as_ref().or(error.as_ref()),
                })
            },
        );
        let status = json!({
            "processed": self.heads.processed,
            "confirmed": self.heads.confirmed,
            "finalized": self.heads.finalized,
            "first": self.heads.first,
            "gaps": self.heads.gaps,
            "lag": self.lag(self.heads.processed),
            "filter": self.filter,
            "sources": sources.collect::<Value>(),
            "store": store,
            "idls": self.idls,
            "redecode": self.redecode,
        });
        warp::reply::json(&status).into_response()
    }

    /// Whether queries reflect all that a backfill had fetched when it caught up.
    fn reflects(&self, backfill: &Backfill) -> bool {
        let Some(Heads { finalized: reached, gaps, .. }) = &backfill.caught_up else {
            return false;
        };
        let was_a_gap = |(first, last): &(Slot, Slot)| {
            gaps.iter().any(|(from, to)| from <= first && last <= to)
        };
        self.heads.finalized >= *reached
            && self.heads.gaps.iter().all(|gap| Some(gap.0) > *reached || was_a_gap(gap))
    }

    fn health(self, are_up: &[(&str, bool)]) -> Response {
        let mut backfills = self.sources.iter().filter_map(|source| source.backfill.as_ref());
        let is_backfilling = backfills.any(|backfill| backfill.awaited && !self.reflects(backfill));
        let mut problems: Vec<String> = Vec::new();
        problems.extend(is_backfilling.then(|| "the first backfill has not caught up".into()));
        problems.extend(
            self.sources
                .iter()
                .filter(is_down)
                .map(|source| format!("source {} is not delivering", source.name)),
        );
        problems.extend(
            (!self.heads.gaps.is_empty()).then(|| {
                format!("history has gaps, with a total length of {}", self.missing_slots())
            }),
        );
        problems.extend(
            self.store
                .iter()
                .filter(|store| store.error.is_some())
                .map(|_| "the store cannot be written".into()),
        );
        problems.extend(self.store.iter().filter_map(|store| store.journal_error.clone()));
        let unused =
            self.idls.as_array().into_iter().flatten().filter(|idl| idl["error"].is_string());
        problems.extend(unused.map(|idl| format!("the IDL {} cannot be used", idl["file"])));
        let views = self.views.values().map(|view| super::reads::describe(view));
        let failed = views.filter(|view| view["error"].is_string());
        problems.extend(failed.map(|view| format!("the view {} has no answer", view["name"])));
        problems
            .extend(are_up.iter().filter(|it| !it.1).map(|(name, _)| format!("{name} is down")));
        let services =
            are_up.iter().map(|&(name, is_up)| (name, if is_up { "up" } else { "down" }));

        let is_fed = !self.sources.iter().any(|source| is_down(&source))
            || self.sources.iter().any(|source| source.state == SourceState::Streaming);
        let ready = is_fed && !is_backfilling;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let health = json!({
            "status": if !ready { "unhealthy" } else if problems.is_empty() { "healthy" } else { "degraded" },
            "ready": ready,
            "timestamp": arrow::temporal_conversions::timestamp_s_to_datetime(now as i64).map(|now| format!("{now:?}Z")),
            "services": services.collect::<Value>(),
            "problems": problems,
            "gaps": self.heads.gaps,
        });
        let code = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        warp::reply::with_status(warp::reply::json(&health), code).into_response()
    }

    fn record_metrics(&self) {
        gauge!("slotflow_gaps").set(self.heads.gaps.len() as f64);
        gauge!("slotflow_gap_slots").set(self.missing_slots() as f64);
        for source in &self.sources {
            let labels = [("source", source.name.clone())];
            counter!("slotflow_source_bytes_total", &labels).absolute(source.bytes);
            gauge!("slotflow_source_first_arrival_share", &labels)
                .set(self.first_arrival_share(source));
            if let Some(lag) = self.lag(source.slot) {
                gauge!("slotflow_source_lag_slots", &labels).set(lag as f64);
            }
            if let Some(backfill) = &source.backfill {
                gauge!("slotflow_backfill_slots_left", &labels).set(backfill.slots_left as f64);
            }
        }
    }
}
