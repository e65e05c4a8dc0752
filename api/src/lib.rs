//! HTTP and WebSocket, on one port.
//!
//! Each protocol is a thin adapter over the live graph or the query engine. None holds logic about
//! the chain or about a particular store.

mod http;
mod server;
mod time;
mod websocket;

use std::sync::Arc;

use metrics_exporter_prometheus::PrometheusHandle;
use slotflow_chain::Filter;
use slotflow_dataflow::history::Redecoding;
use slotflow_dataflow::live::Live;
use slotflow_dataflow::views::ViewControl;
use slotflow_operators::decode::Decoders;
use slotflow_query::Engine;
use slotflow_sources::{SourceMonitor, ingest::Progress};
use tokio::sync::watch;

pub use server::serve;

/// What the API serves from.
pub struct Services {
    /// Live subscriptions.
    pub live: Live,
    /// Queries and views, if there is a store.
    pub engine: Option<Arc<Engine>>,
    /// What decodes instructions.
    pub decoders: Decoders,
    /// The IDL files, each with its programs or why it is not used.
    pub idls: watch::Receiver<serde_json::Value>,
    /// Decoding history again, if there is a store.
    pub redecoding: Option<Redecoding>,
    /// Adding and dropping views, if there is a store.
    pub views: Option<ViewControl>,
    /// The sources.
    pub sources: Vec<SourceMonitor>,
    /// How far the sequencer has got.
    pub progress: watch::Receiver<Progress>,
    /// Which transactions are taken in.
    pub filter: Arc<Filter>,
    /// The metrics.
    pub metrics: PrometheusHandle,
    /// Serve only subscriptions and metrics, as spray does.
    pub relay_only: bool,
    /// Limit the queries that one address can have running.
    pub rate_limit: bool,
    /// A bearer of this key is not limited, and may change things.
    pub admin_key: Option<String>,
}
