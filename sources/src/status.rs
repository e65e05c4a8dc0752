//! How each source is doing, for `/status` and the metrics.

use std::error::Error;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use slotflow_chain::Slot;

/// What a source is doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceState {
    /// Trying to reach its endpoint.
    Connecting,
    /// Delivering.
    Streaming,
    /// A finite source has no more to give.
    Finished,
}

/// A report on one source. It never holds the source's address, which can contain a key.
#[derive(Debug, Clone, Serialize)]
pub struct SourceStatus {
    /// Its name in the config.
    pub name: String,
    /// What it is doing.
    pub state: SourceState,
    /// The highest slot that it has spoken of.
    pub slot: Option<Slot>,
    /// How many errors it has had.
    pub errors: u64,
    /// The latest of them.
    pub last_error: Option<String>,
}

/// A shared handle on a source's status.
#[derive(Debug, Clone)]
pub struct SourceMonitor(Arc<Mutex<SourceStatus>>);

impl SourceMonitor {
    const CONNECTION_ERRORS: &str = "spray_data_source_errors_total";
    const MESSAGE_ERRORS: &str = "spray_mapping_errors_total";

    /// A monitor for a source that has not started.
    pub fn new(name: String) -> Self {
        for metric in [Self::CONNECTION_ERRORS, Self::MESSAGE_ERRORS] {
            metrics::counter!(metric, "source" => name.clone()).increment(0);
        }
        let state = SourceState::Connecting;
        let status = SourceStatus { name, state, slot: None, errors: 0, last_error: None };
        Self(Arc::new(Mutex::new(status)))
    }

    /// The status now.
    pub fn status(&self) -> SourceStatus {
        self.0.lock().clone()
    }

    pub(crate) fn set_state(&self, state: SourceState) {
        self.0.lock().state = state;
    }

    pub(crate) fn reached(&self, slot: Option<Slot>) {
        let mut status = self.0.lock();
        status.slot = status.slot.max(slot);
    }

    /// Reports a connection or a file that failed.
    pub(crate) fn failed(&self, error: &dyn Error) {
        self.report(Self::CONNECTION_ERRORS, error);
    }

    /// Reports one message that could not be read.
    pub(crate) fn unreadable(&self, error: &dyn Error) {
        self.report(Self::MESSAGE_ERRORS, error);
    }

    fn report(&self, metric: &'static str, error: &dyn Error) {
        let error = slotflow_chain::describe(error);
        let mut status = self.0.lock();
        metrics::counter!(metric, "source" => status.name.clone()).increment(1);
        tracing::warn!(source = status.name, "{error}");
        status.errors += 1;
        status.last_error = Some(error);
    }
}
