//! JSON-RPC calls within a provider's limits.
//!
//! Calls are spaced evenly. When the provider pushes back or cannot be reached, every call waits,
//! for as long as it asks or for a pause that doubles, so that a refusal never causes a storm.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER, USER_AGENT,
};
use http::{HeaderMap, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use parking_lot::Mutex;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use slotflow_chain::{Block, Slot};
use tokio::time::{Instant, sleep_until, timeout};

use crate::files::{GetBlockError, LARGEST_BLOCK, get_block};
use crate::geyser::EndpointError;
use crate::secrets::{Secrets, basic_credentials};

const TIMEOUT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

/// Why a call gave nothing.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error("cannot reach the server")]
    Transport(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("the server answered {status}")]
    Http { status: StatusCode, retry_after: Option<Duration> },
    #[error("the server answered {code}: {message}")]
    Rpc { code: i64, message: String },
    #[error("the server's answer is null")]
    Null,
    #[error("the server's answer cannot be read")]
    Answer(#[source] Box<dyn std::error::Error + Send + Sync>),
}

/// What an error means for the slot that was asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Meaning {
    /// Nothing: the provider is throttling, down, or refusing us. Every call waits.
    Unreachable,
    /// It may be there in a moment.
    NotYet,
    /// It was skipped, or the node lacks it. Only a parent link can tell which.
    Absent,
    /// The node no longer has it, nor any below it.
    Pruned,
    /// The node keeps no history, or will not serve it.
    NoHistory,
    /// It exists and cannot be read.
    Unusable,
}

impl CallError {
    pub(super) fn meaning(&self) -> Meaning {
        match self {
            Self::Transport(_) | Self::Http { .. } => Meaning::Unreachable,
            Self::Null | Self::Rpc { code: -32007 | -32009, .. } => Meaning::Absent,
            Self::Rpc { code: -32001, .. } => Meaning::Pruned,
            Self::Rpc { code: -32011 | -32601 | -32602, .. } => Meaning::NoHistory,
            Self::Rpc { code: -32015, .. } => Meaning::Unusable,
            Self::Rpc { code: -32004 | -32014 | -32016 | -32019, .. } | Self::Answer(_) => {
                Meaning::NotYet
            }
            // -32005 is a node that is behind, and for some providers a rate limit, as are these.
            Self::Rpc { code: -32005 | -32429 | -32029 | 429, .. } => Meaning::Unreachable,
            Self::Rpc { .. } => Meaning::NotYet,
        }
    }

    /// Whether the provider asked us to slow down, which says nothing about the slot.
    pub(super) fn is_throttling(&self) -> bool {
        matches!(
            self,
            Self::Rpc { .. }
                | Self::Http { status: StatusCode::TOO_MANY_REQUESTS, .. }
                | Self::Http { retry_after: Some(_), .. }
        )
    }

    fn from_reply(error: &Value) -> Self {
        let message = error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned);
        Self::Rpc { code: error["code"].as_i64().unwrap_or_default(), message }
    }
}

struct Pace {
    next_call: Instant,
    paused_until: Instant,
    pause: Duration,
}

pub(super) struct Client {
    http: hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    /// Without its user and password, which the HTTP client would log.
    url: Uri,
    credentials: Option<String>,
    pub(super) secrets: Secrets,
    interval: Duration,
    pace: Mutex<Pace>,
    pub(super) bytes: AtomicU64,
}

impl Client {
    pub(super) fn new(url: &str, calls_per_second: u32) -> Result<Self, EndpointError> {
        let url: Uri = url.parse().map_err(|_| EndpointError::Url)?;
        #[allow(deprecated, reason = "gRPC and ClickHouse use ring, and one provider is enough")]
        let tls =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let tls = tls
            .with_safe_default_protocol_versions()
            .map_err(|error| EndpointError::Tls(error.into()))?;
        let tls = match url.scheme_str() {
            Some("https") => {
                tls.with_native_roots().map_err(|error| EndpointError::Tls(error.into()))?
            }
            Some("http") => tls.with_root_certificates(RootCertStore::empty()),
            _ => return Err(EndpointError::Url),
        };
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls.with_no_client_auth());
        let connector = connector.https_or_http().enable_http1().build();
        let http =
            hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector);
        let pace = Mutex::new(Pace {
            next_call: Instant::now(),
            paused_until: Instant::now(),
            pause: FIRST_PAUSE,
        });
        let (credentials, secrets) =
            (basic_credentials(&url), Secrets::new(&url, std::iter::empty()));
        let mut parts = url.into_parts();
        parts.authority = parts
            .authority
            .and_then(|authority| authority.as_str().rsplit('@').next()?.parse().ok());
        Ok(Self {
            http,
            url: Uri::from_parts(parts).map_err(|_| EndpointError::Url)?,
            credentials,
            secrets,
            interval: Duration::from_secs(1) / calls_per_second,
            pace,
            bytes: AtomicU64::new(0),
        })
    }

    /// A call with a small answer.
    pub(super) async fn call<T: DeserializeOwned>(
        &self,
        method: &str,
        params: Value,
    ) -> Result<T, CallError> {
        let read = |body: Vec<u8>| {
            let mut reply: Value =
                serde_json::from_slice(&body).map_err(|error| CallError::Answer(error.into()))?;
            match (reply.get("error").filter(|error| !error.is_null()), reply.get("result")) {
                (Some(error), _) => Err(CallError::from_reply(error)),
                (_, None | Some(Value::Null)) => Err(CallError::Null),
                _ => serde_json::from_value(reply["result"].take())
                    .map_err(|error| CallError::Answer(error.into())),
            }
        };
        self.note(self.post(method, params).await.and_then(read))
    }

    /// The highest finalized slot.
    pub(super) async fn tip(&self) -> Result<Slot, CallError> {
        self.call("getSlot", super::slot_options()).await
    }

    /// The finalized block in `slot`.
    pub(super) async fn block(&self, slot: Slot) -> Result<Block, CallError> {
        self.get_block(slot, ["base64", "full"], move |body| {
            get_block::parse(&String::from_utf8_lossy(&body), &[slot])
        })
        .await
    }

    /// Asks for a block in an encoding and a level of detail, and has another thread read the answer.
    pub(super) async fn get_block<T: Send + 'static>(
        &self,
        slot: Slot,
        [encoding, details]: [&str; 2],
        read: impl FnOnce(Vec<u8>) -> Result<T, GetBlockError> + Send + 'static,
    ) -> Result<T, CallError> {
        // With a lower version, one v1 transaction fails the whole block.
        let options = json!({
            "encoding": encoding, "transactionDetails": details, "rewards": true,
            "commitment": "finalized", "maxSupportedTransactionVersion": 1,
        });
        let explain = |error| match error {
            GetBlockError::Rpc(error) => CallError::from_reply(&error),
            GetBlockError::Missing("blockhash") => CallError::Null,
            other => CallError::Answer(other.into()),
        };
        let block = async {
            let body = self.post("getBlock", json!([slot, options])).await?;
            let read = tokio::task::spawn_blocking(move || read(body)).await;
            read.map_err(|error| CallError::Answer(error.into()))?.map_err(explain)
        };
        self.note(block.await)
    }

    /// Pauses every call if the provider cannot be reached.
    fn note<T>(&self, result: Result<T, CallError>) -> Result<T, CallError> {
        let (mut pace, now) = (self.pace.lock(), Instant::now());
        match result.as_ref().err().filter(|error| error.meaning() == Meaning::Unreachable) {
            Some(CallError::Http { retry_after: Some(wait), .. }) => {
                pace.paused_until = pace.paused_until.max(now + FIRST_PAUSE.max(*wait));
            }
            // Calls that were already under way fail together, and count once.
            _ if pace.paused_until > now => {}
            Some(_) => {
                (pace.paused_until, pace.pause) =
                    (now + pace.pause, LONGEST_PAUSE.min(pace.pause * 2))
            }
            None => pace.pause = FIRST_PAUSE,
        }
        result
    }

    pub(super) async fn wait_turn(&self) {
        loop {
            let turn = {
                let mut pace = self.pace.lock();
                let turn = pace.next_call.max(pace.paused_until).max(Instant::now());
                pace.next_call = turn + self.interval;
                turn
            };
            sleep_until(turn).await;
            if self.pace.lock().paused_until <= turn {
                return;
            }
        }
    }

    async fn post(&self, method: &str, params: Value) -> Result<Vec<u8>, CallError> {
        self.wait_turn().await;
        let mut request = Request::post(&self.url)
            .header(CONTENT_TYPE, "application/json")
            .header(ACCEPT_ENCODING, "gzip")
            .header(USER_AGENT, concat!("slotflow/", env!("CARGO_PKG_VERSION")));
        if let Some(credentials) = &self.credentials {
            request = request.header(AUTHORIZATION, format!("Basic {credentials}"));
        }
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        let exchange = async {
            let (head, body) =
                self.http.request(request.body(call.to_string().into())?).await?.into_parts();
            Ok((head, Limited::new(body, LARGEST_BLOCK as usize).collect().await?.to_bytes()))
        };
        let exchanged =
            timeout(TIMEOUT, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let (head, body) = exchanged.map_err(CallError::Transport)?;
        if !head.status.is_success() {
            return Err(CallError::Http {
                status: head.status,
                retry_after: retry_after(&head.headers),
            });
        }
        let body = if head.headers.contains_key(CONTENT_ENCODING) {
            let unzipped = tokio::task::spawn_blocking(move || gunzip(&body))
                .await
                .map_err(std::io::Error::from);
            unzipped.flatten().map_err(|error| CallError::Answer(error.into()))?
        } else {
            body.into()
        };
        self.bytes.fetch_add(body.len() as u64, Ordering::Relaxed);
        Ok(body)
    }
}

fn gunzip(body: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut text = Vec::new();
    flate2::read::MultiGzDecoder::new(body).take(LARGEST_BLOCK).read_to_end(&mut text)?;
    Ok(text)
}

/// Seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let wait = seconds
        .or_else(|| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok())?;
    Some(wait.min(LONGEST_RETRY_AFTER))
}
