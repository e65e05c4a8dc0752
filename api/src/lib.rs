//! HTTP and WebSocket, on one port.
//!
//! Each protocol is a thin adapter over the live graph or the query engine. None holds logic about
//! the chain or about a particular store.

mod analytics;
mod exports;
mod flight;
mod follow;
mod guard;
mod history;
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
use slotflow_operators::live::{Sightings, Watchlists};
use slotflow_query::Engine;
use slotflow_query::analytics::Analytics;
use slotflow_sinks::idls::UsedIdls;
use slotflow_sinks::redis::Redis;
use slotflow_sinks::{Disk, Retention};
use slotflow_sources::{SourceMonitor, ingest::Progress};
use tokio::sync::watch;

pub use exports::{ExportSettings, Exports};
pub use guard::{Access, Limits};
pub use server::{BUCKETS, serve};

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
    /// The analytics API's planner, if there is a store.
    pub analytics: Option<Analytics>,
    /// Export jobs, if there is a store.
    pub exports: Option<Arc<Exports>>,
    /// Who may ask.
    pub access: Access,
    /// How much.
    pub limits: Limits,
    /// What replicas share, if there is one.
    pub redis: Option<Arc<Redis>>,
    /// The disk of the store, if there is one.
    pub disk: Option<Disk>,
    /// How much history is kept.
    pub retention: Retention,
    /// Which IDLs decoded the stored blocks, if there is a store.
    pub used_idls: Option<Arc<UsedIdls>>,
    /// The transactions that history does not show.
    pub sightings: Arc<Sightings>,
    /// The lists of addresses that subscribers can follow.
    pub watchlists: Watchlists,
}
