//! How each source is doing, for `/status`, `/health` and the metrics.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use slotflow_chain::{Heads, Slot};

use crate::secrets::Secrets;

/// A connected source that has not moved the chain on for this long is stalled.
const STALL: Duration = Duration::from_secs(10);
/// How long a source gets to reconnect before others take over.
const RECONNECT: Duration = Duration::from_secs(1);

/// After this many errors, a source logs at most one in each interval.
const ERRORS_LOGGED: u64 = 100;
const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// What a source is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceState {
    /// Trying to reach its endpoint.
    Connecting,
    /// Connected, or reading.
    Streaming,
    /// Connected, and delivering no blocks that last.
    Stalled,
    /// Waiting until it is needed.
    Standby,
    /// A finite source has no more to give.
    Finished,
}

/// How far an RPC source is with the slots that history lacks.
#[derive(Debug, Clone, Default, Serialize)]
#[allow(missing_docs)]
pub struct Backfill {
    pub slots_done: u64,
    pub slots_left: u64,
    /// An estimate.
    pub bytes_left: u64,
    pub eta_seconds: u64,
    /// The sequencer's heads when every slot that was asked for had been tried once.
    #[serde(skip)]
    pub caught_up: Option<Heads>,
    /// Whether the server is not ready until then.
    #[serde(skip)]
    pub awaited: bool,
}

/// A report on one source. It never holds the source's address, which can contain a key.
#[derive(Debug, Clone, Serialize)]
pub struct SourceStatus {
    /// Its name in the config.
    pub name: String,
    /// What it is doing.
    pub state: SourceState,
    /// The slot of its latest block or, for RPC, of the node's tip.
    pub slot: Option<Slot>,
    /// How many transactions it delivered before any other source.
    pub first_arrivals: u64,
    /// The size of what it has sent, before compression.
    pub bytes: u64,
    /// How many errors it has had.
    pub errors: u64,
    /// The latest of them.
    pub last_error: Option<String>,
    /// For an RPC source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backfill: Option<Backfill>,
}

#[derive(Debug)]
struct Shared {
    status: SourceStatus,
    secrets: Secrets,
    /// When it last moved the chain on, connected or lost its connection.
    since: Instant,
    last_logged: Option<Instant>,
}

/// A shared handle on a source's status.
#[derive(Debug, Clone)]
pub struct SourceMonitor(Arc<Mutex<Shared>>);

impl SourceMonitor {
    const CONNECTION_ERRORS: &str = "spray_data_source_errors_total";
    const MESSAGE_ERRORS: &str = "spray_mapping_errors_total";

    pub(crate) fn new(name: String, secrets: Secrets, backfill: Option<Backfill>) -> Self {
        for metric in [Self::CONNECTION_ERRORS, Self::MESSAGE_ERRORS] {
            metrics::counter!(metric, "source" => name.clone()).increment(0);
        }
        let status = SourceStatus {
            name,
            state: SourceState::Connecting,
            slot: None,
            first_arrivals: 0,
            bytes: 0,
            errors: 0,
            last_error: None,
            backfill,
        };
        Self(Arc::new(Mutex::new(Shared {
            status,
            secrets,
            since: Instant::now(),
            last_logged: None,
        })))
    }

    /// The status now.
    pub fn status(&self) -> SourceStatus {
        let shared = self.0.lock();
        let mut status = shared.status.clone();
        if status.state == SourceState::Streaming && shared.since.elapsed() > STALL {
            status.state = SourceState::Stalled;
        }
        status
    }

    /// Whether it is delivering, or may be again in a moment.
    pub(crate) fn is_dependable(&self) -> bool {
        let shared = self.0.lock();
        match shared.status.state {
            SourceState::Streaming => shared.since.elapsed() <= STALL,
            SourceState::Connecting => shared.since.elapsed() <= RECONNECT,
            _ => false,
        }
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut SourceStatus)) {
        change(&mut self.0.lock().status);
    }

    pub(crate) fn set_state(&self, state: SourceState) {
        let mut shared = self.0.lock();
        if std::mem::replace(&mut shared.status.state, state) != state {
            shared.since = Instant::now();
        }
    }

    /// Notes that it delivered a block of the lasting chain.
    pub(crate) fn progressed(&self) {
        self.0.lock().since = Instant::now();
    }

    /// Reports a connection, a call or a file that failed.
    pub(crate) fn failed(&self, error: &dyn Error) {
        self.report(Self::CONNECTION_ERRORS, error);
    }

    /// Reports one message that could not be read.
    pub(crate) fn unreadable(&self, error: &dyn Error) {
        self.report(Self::MESSAGE_ERRORS, error);
    }

    fn report(&self, metric: &'static str, error: &dyn Error) {
        let Shared { status, secrets, last_logged, .. } = &mut *self.0.lock();
        let error = secrets.scrub(slotflow_chain::describe(error));
        metrics::counter!(metric, "source" => status.name.clone()).increment(1);
        // A refusal can come for every slot of a long range. All are counted.
        if status.errors < ERRORS_LOGGED
            || last_logged.is_none_or(|last| last.elapsed() >= LOG_INTERVAL)
        {
            tracing::warn!(source = status.name, "{error}");
            *last_logged = Some(Instant::now());
        }
        status.errors += 1;
        status.last_error = Some(error);
    }
}
