//! Wires sources, graphs, store and API together, and takes them down in order.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use metrics_exporter_prometheus::PrometheusBuilder;
use slotflow_api::Services;
use slotflow_chain::{Coverage, Filter};
use slotflow_dataflow::history::{History, HistoryError};
use slotflow_dataflow::live::Live;
use slotflow_query::{Catalog, Engine};
use slotflow_sinks::Store;
use slotflow_sinks::clickhouse::ClickHouseStore;
use slotflow_sinks::journal::Journal;
use slotflow_sinks::parquet::ParquetStore;
use slotflow_sources::ingest::Ingest;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, StoreConfig};

/// DataFusion walks a query's expressions recursively. Only the pages that it touches are used.
const QUERY_STACK: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Full,
    /// As spray: all interfaces, no store, only subscriptions and metrics.
    Relay,
}

/// A server that is listening, and whose sources have not started.
pub struct Server {
    pub address: SocketAddr,
    listener: TcpListener,
    services: Services,
    ingest: Ingest,
    storage: Option<Storage>,
    stop: CancellationToken,
}

impl Server {
    pub async fn start(config: Config, mode: Mode) -> anyhow::Result<Self> {
        let stop = stop_on_signal()?;
        let metrics = PrometheusBuilder::new().install_recorder()?;
        let relay_only = mode == Mode::Relay;
        let default_host = if relay_only { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
        let listener =
            listen(SocketAddr::new(config.bind.unwrap_or(default_host.into()), config.port))
                .await?;
        let address = listener.local_addr()?;
        let storage = match config.store.filter(|_| !relay_only) {
            Some(store) => Some(Storage::open(store, &config.filter, config.workers).await?),
            None => None,
        };
        if relay_only {
            tracing::info!("listening on ws://{address}, storing nothing");
        } else {
            let stores = storage.as_ref().map_or("nothing", |storage| &storage.description);
            say(&format!("listening on http://{address}, storing {stores}"));
        }

        let live = Live::start(config.sources.iter().map(|(name, _)| name.clone()).collect())?;
        let stored = storage.as_ref().map(|storage| storage.coverage.clone()).unwrap_or_default();
        let ingest = Ingest::new(config.sources, config.filter.clone(), stored);
        let services = Services {
            live,
            engine: storage.as_ref().map(|storage| storage.engine.clone()),
            sources: ingest.monitors(),
            progress: ingest.progress(),
            filter: config.filter,
            metrics,
            relay_only,
            rate_limit: config.rate_limit,
            admin_key: config.admin_key,
        };
        Ok(Self { address, listener, services, ingest, storage, stop })
    }

    /// Runs until a signal or a fatal error. All that is finalized is committed before it returns.
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { listener, services, ingest, storage, stop, .. } = self;
        let (live, stop_serving) = (services.live.clone(), CancellationToken::new());
        let api = tokio::spawn(slotflow_api::serve(listener, services, stop_serving.clone()));
        let (history, keeper, _queries) = match storage {
            Some(Storage { history, keeper, queries, .. }) => {
                (Some(history), Some(keeper), Some(queries))
            }
            None => Default::default(),
        };

        // Sources and the sequencer share a thread, so that a transaction is not handed between them.
        let (graph, stopped) = (live.clone(), stop.clone().cancelled_owned());
        let consume = async move |events: Vec<_>| {
            let blocks = history.as_ref().map(|history| (history, History::select(&events)));
            graph.feed(events).await;
            if let Some((history, blocks)) = blocks {
                history.feed(blocks).await;
            }
        };
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let ingest = tokio::task::spawn_blocking(move || {
            let ingested = runtime.block_on(ingest.run(stopped, consume));
            runtime.shutdown_background();
            ingested
        });
        let serve = async {
            let ingested = ingest.await;
            live.stop().await;
            stop_serving.cancel();
            api.await?;
            anyhow::Ok(ingested??)
        };
        let keep = async {
            let Some(keeper) = keeper else { return Ok(()) };
            let _stop_if_it_fails = stop.drop_guard_ref();
            anyhow::Ok(keeper.await??)
        };
        let (served, kept) = tokio::join!(serve, keep);
        kept.and(served)
    }
}

/// History, and the means to read it.
struct Storage {
    description: String,
    coverage: Coverage,
    engine: Arc<Engine>,
    history: History,
    keeper: JoinHandle<Result<(), HistoryError>>,
    queries: Background,
}

impl Storage {
    async fn open(
        StoreConfig { path, clickhouse }: StoreConfig,
        filter: &Filter,
        workers: usize,
    ) -> anyhow::Result<Self> {
        let (journal, recovered) = Journal::open(&path)?;
        let (description, store) = match clickhouse {
            Some(settings) => (
                format!(
                    "in the ClickHouse database {}, through a journal in {}",
                    settings.database,
                    path.display()
                ),
                Store::ClickHouse(
                    ClickHouseStore::open(settings).await.context("store.clickhouse")?.into(),
                ),
            ),
            None => (
                format!("Parquet in {}", path.display()),
                Store::Parquet(ParquetStore::open(&path)?),
            ),
        };
        let queries = Builder::new_multi_thread()
            .thread_name("query")
            .thread_stack_size(QUERY_STACK)
            .enable_all()
            .build()?;
        let (handle, queries) = (queries.handle().clone(), Background(Some(queries)));
        let (catalog, coverage) = Catalog::new(store.committed(), recovered, filter);
        let catalog = Arc::new(catalog);
        let engine = Arc::new(Engine::new(catalog.clone(), handle)?);
        let (history, keeper) = History::new(journal, store, engine.clone(), catalog, workers);
        Ok(Self { description, coverage, engine, history, keeper: tokio::spawn(keeper), queries })
    }
}

/// A runtime whose tasks are not waited for when it is dropped.
struct Background(Option<Runtime>);

impl Drop for Background {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// Prints for whoever started the process. A closed output is no reason to stop serving.
pub fn say(text: &str) {
    _ = writeln!(std::io::stdout(), "{text}");
}

/// A token that SIGTERM or SIGINT cancels. A second signal ends the process at once.
pub fn stop_on_signal() -> std::io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let trigger = stop.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if trigger.is_cancelled() {
                std::process::exit(1);
            }
            trigger.cancel();
        }
    });
    Ok(stop)
}
