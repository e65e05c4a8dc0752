//! What every request passes through: keys, limits, the headers that all replies have, and the log.
//!
//! A route is limited unless it is listed here as free, so a new one is limited too.

mod access;
mod budgets;
mod meter;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{self, HeaderName};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::json;
use tracing::Instrument;
use warp::Reply;
use warp::reply::Response;

pub use self::access::Access;
pub(crate) use self::access::Client;
use self::budgets::Budgets;
pub use self::meter::Limits;
pub(crate) use self::meter::{Meter, rounded, tier_name};
use crate::Services;
use crate::http::Failure;

const FREE: [&str; 7] =
    ["", "/status", "/health", "/v2/health", "/metrics", "/views", "/swagger.json"];
const PRIVATE: [&str; 4] = ["/admin", "/watchlists", "/v2/get_filters", "/v2/stats/get_api_usage"];
const CORRELATION: HeaderName = HeaderName::from_static("x-correlation-id");
const LONGEST_CORRELATION: usize = 128;
const SLOW: Duration = Duration::from_secs(2);
const MEMORY_READ_EVERY: Duration = Duration::from_millis(100);

const SECURITY: [(HeaderName, &str); 5] = [
    (header::CONTENT_SECURITY_POLICY, "default-src 'none'; frame-ancestors 'none'"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];
const CROSS_ORIGIN: [(HeaderName, &str); 2] =
    [(header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"), (header::ACCESS_CONTROL_EXPOSE_HEADERS, "*")];
const PREFLIGHT: [(HeaderName, &str); 3] = [
    (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
    (
        header::ACCESS_CONTROL_ALLOW_HEADERS,
        "*, authorization, content-type, x-api-key, x-correlation-id",
    ),
    (header::ACCESS_CONTROL_MAX_AGE, "86400"),
];

pub(crate) struct Guard {
    pub(crate) services: Arc<Services>,
    budgets: Budgets,
    export_budgets: Budgets,
    /// The process's, and when that was read.
    memory: Mutex<Option<(u64, Instant)>>,
}

/// The memory that the process has resident.
pub(crate) fn memory_used() -> u64 {
    memory_stats::memory_stats().map_or(0, |memory| memory.physical_mem as u64)
}

/// Routes take a path with a slash at its end, too.
fn route(uri: &Uri) -> &str {
    uri.path().trim_end_matches('/')
}

impl Guard {
    pub(crate) fn new(services: Arc<Services>) -> Self {
        let [budgets, export_budgets] =
            [60, 3600].map(|window| Budgets::new(window, services.redis.clone()));
        Self { budgets, export_budgets, services, memory: Mutex::default() }
    }

    /// The reply of `handle`, or a refusal.
    pub(crate) async fn pass<B, F: Future<Output = Response>>(
        self: Arc<Self>,
        request: Request<B>,
        peer: IpAddr,
        handle: impl FnOnce(Request<B>) -> F,
    ) -> Response {
        let given = request.headers().get(CORRELATION).and_then(|id| id.to_str().ok());
        let id = given.filter(|id| (1..=LONGEST_CORRELATION).contains(&id.len()));
        let id = id.map_or_else(
            || uuid::Builder::from_random_bytes(rand::random()).into_uuid().to_string(),
            Into::into,
        );
        let (path, is_preflight) = (route(request.uri()), request.method() == Method::OPTIONS);
        // Pages of other sites may read the chain's data, and not how the server is set up.
        let is_shared = !PRIVATE.iter().any(|start| path.starts_with(start))
            && (!FREE.contains(&path) || ["/health", "/swagger.json"].contains(&path));
        let mut response = match is_preflight {
            true => StatusCode::NO_CONTENT.into_response(),
            false => {
                let span = tracing::info_span!("request", correlation_id = id);
                self.admit(request, peer, handle).instrument(span).await
            }
        };
        let shared = CROSS_ORIGIN.iter().chain(PREFLIGHT.iter().filter(|_| is_preflight));
        let fixed = SECURITY.iter().chain(shared.filter(|_| is_shared));
        let headers = response.headers_mut();
        headers.extend(fixed.map(|(name, value)| (name.clone(), HeaderValue::from_static(value))));
        headers.insert(CORRELATION, id.try_into().expect("it is printable"));
        response
    }

    async fn admit<B, F: Future<Output = Response>>(
        self: Arc<Self>,
        mut request: Request<B>,
        peer: IpAddr,
        handle: impl FnOnce(Request<B>) -> F,
    ) -> Response {
        let Some(client) = self.services.access.identify(&request, peer) else {
            let why = "this server needs a key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`";
            let refusal = Failure::new(StatusCode::UNAUTHORIZED, why);
            return warp::reply::with_header(refusal, header::WWW_AUTHENTICATE, "Bearer")
                .into_response();
        };
        request.extensions_mut().insert(client);
        let (method, uri, start) =
            (request.method().clone(), request.uri().clone(), Instant::now());
        let is_free = FREE.contains(&route(&uri)) || crate::exports::is_download(route(&uri));
        if is_free || crate::websocket::is_asked_for(&request) {
            return handle(request).await;
        }
        let meter = Arc::new(Meter::new(self.clone(), client, uri.path().starts_with("/v2/")));
        request.extensions_mut().insert(meter.clone());
        let response = if self.is_short_of_memory() && !client.is_admin {
            let why = "the server is short of memory: try again later";
            too_many_requests(why, json!({"code": "MEMORY_LIMIT_EXCEEDED"}), 10)
        } else {
            meter.around(handle(request)).await
        };
        let (status, took) = (response.status().as_u16(), start.elapsed());
        let (path, milliseconds, score) = (uri.path(), took.as_millis() as u64, meter.score());
        if took > SLOW {
            tracing::warn!(%method, path, status, milliseconds, score, query = meter.query(), "slow query");
        } else if path == "/graphql" || path.starts_with("/api/") {
            tracing::info!(%method, path, status, milliseconds, score, "answered");
        }
        response
    }

    fn is_short_of_memory(&self) -> bool {
        let mut read = self.memory.lock();
        read.take_if(|(_, at)| at.elapsed() > MEMORY_READ_EVERY);
        let (used, _) = *read.get_or_insert_with(|| (memory_used(), Instant::now()));
        let Limits { memory, memory_percent, .. } = self.services.limits;
        used as f64 > memory as f64 * memory_percent / 100.0
    }
}

fn too_many_requests(why: &str, mut extensions: serde_json::Value, seconds: u64) -> Response {
    extensions["retryAfter"] = seconds.into();
    let body = json!({"error": "Too Many Requests", "message": why, "extensions": extensions});
    let reply = warp::reply::with_header(warp::reply::json(&body), header::RETRY_AFTER, seconds);
    warp::reply::with_status(reply, StatusCode::TOO_MANY_REQUESTS).into_response()
}
