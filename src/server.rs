//! Wires sources, graphs, store and API together, and takes them down in order.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, ensure};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder};
use slotflow_api::{BUCKETS, Exports, Services};
use slotflow_dataflow::history::History;
use slotflow_dataflow::live::Live;
use slotflow_operators::live::{Edit, Watchlists, read_addresses};
use slotflow_query::analytics::Analytics;
use slotflow_sinks::redis::Redis;
use slotflow_sources::ingest::{Ingest, Source};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Serving, StoreConfig};
use crate::idls::Idls;
use crate::storage::{Extensions, Storage};
use crate::{Plugins, tokens};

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
    lookups: Option<JoinHandle<()>>,
    stop: CancellationToken,
}

impl Server {
    pub async fn start(config: Config, mode: Mode, plugins: Plugins) -> anyhow::Result<Self> {
        let stop = stop_on_signal()?;
        let with_buckets = |metrics: PrometheusBuilder, (end, bounds): (&str, _)| {
            metrics.set_buckets_for_metric(Matcher::Suffix(end.into()), bounds)
        };
        let metrics = BUCKETS.into_iter().try_fold(PrometheusBuilder::new(), with_buckets)?;
        let metrics = metrics.install_recorder()?;
        let relay_only = mode == Mode::Relay;
        let default_host = if relay_only { Ipv4Addr::UNSPECIFIED } else { Ipv4Addr::LOCALHOST };
        let listener =
            listen(SocketAddr::new(config.bind.unwrap_or(default_host.into()), config.port))
                .await?;
        let address = listener.local_addr()?;
        let stores = config.store.as_ref().map_or("nothing".into(), StoreConfig::description);
        let mut extensions = Extensions::new(plugins);
        let decoders = extensions.decoders.clone();
        let idls = Idls::read(config.idls).serve(decoders.clone());
        let (mut storage, mut lookups, watchlists) = (None, None, Watchlists::default());
        let retention = config.store.as_ref().map(|store| store.retention).unwrap_or_default();
        if let Some(store) = config.store.filter(|_| !relay_only) {
            let (folder, opened) = (store.path.clone(), store.open().await?);
            for (name, text) in slotflow_sinks::watchlists::load(&folder)? {
                read_addresses(&text)
                    .and_then(|all| watchlists.edit(&name, Edit::Replace(all), |_| Ok(())))
                    .with_context(|| format!("the watchlist {name} in {}", folder.display()))?;
            }
            extensions.directory = tokens::directory(config.tokens, &folder);
            let accounts = config.sources.iter().find_map(|(_, source)| match source {
                Source::Rpc(rpc) => rpc.accounts.clone(),
                _ => None,
            });
            let directory = extensions.directory.clone();
            lookups = accounts.map(|accounts| {
                tokio::spawn(tokens::look_up(directory, accounts, folder, stop.clone()))
            });
            storage =
                Some(opened.start(&config.filter, config.workers, config.views, extensions).await?);
        } else {
            ensure!(
                extensions.sinks.is_empty(),
                "a sink is fed from the journal, so it needs a store"
            );
        }
        if relay_only {
            tracing::info!("listening on ws://{address}, storing nothing");
        } else {
            say(&format!("listening on http://{address}, storing {stores}"));
        }

        let live = Live::start(
            config.sources.iter().map(|(name, _)| name.clone()).collect(),
            &decoders,
            &watchlists,
        )?;
        let stored = storage.as_ref().map(|storage| storage.coverage.clone()).unwrap_or_default();
        let ingest = Ingest::new(config.sources, config.filter.clone(), stored);
        let Serving { access, limits, cache, redis: address_of_redis } = config.serving;
        let mut redis = None;
        if let Some(address) = address_of_redis.filter(|_| !relay_only) {
            redis = Some(Redis::start(address).await);
        }
        let analytics = storage.as_ref().map(|storage| {
            Analytics::new(storage.engine.clone(), &config.filter, cache, redis.clone())
        });
        let exports = storage.as_ref().map(|storage| {
            Exports::new(storage.engine.clone(), config.exports, &storage.disk, redis.clone())
                .into()
        });
        let services = Services {
            live,
            engine: storage.as_ref().map(|storage| storage.engine.clone()),
            decoders,
            idls,
            redecoding: storage.as_ref().map(|storage| storage.redecoding.clone()),
            views: storage.as_ref().map(|storage| storage.views.clone()),
            sources: ingest.monitors(),
            progress: ingest.progress(),
            filter: config.filter,
            metrics,
            relay_only,
            analytics,
            exports,
            access,
            limits,
            redis,
            disk: storage.as_ref().map(|storage| storage.disk.clone()),
            retention,
            used_idls: storage.as_ref().map(|storage| storage.used_idls.clone()),
            sightings: Default::default(),
            watchlists,
        };
        Ok(Self { address, listener, services, ingest, storage, lookups, stop })
    }

    /// Runs until a signal or a fatal error. All that is finalized is committed before it returns.
    pub async fn run(self) -> anyhow::Result<()> {
        let Self { listener, services, ingest, storage, lookups, stop, .. } = self;
        let (live, stop_serving) = (services.live.clone(), CancellationToken::new());
        let sightings = services.sightings.clone();
        let api = tokio::spawn(slotflow_api::serve(listener, services, stop_serving.clone()));
        let (history, shortage, keeper, _queries) = match storage {
            Some(Storage { history, shortage, keeper, queries, .. }) => {
                (Some(history), shortage, Some(keeper), Some(queries))
            }
            None => Default::default(),
        };

        // Sources and the sequencer share a thread, so that a transaction is not handed between them.
        let (graph, stopped) = (live.clone(), stop.clone().cancelled_owned());
        let consume = async move |events: Vec<_>| {
            let blocks = history.as_ref().map(|history| (history, History::select(&events)));
            // Whoever is sent a transaction must be able to look it up.
            history.iter().for_each(|_| sightings.note(&events));
            graph.feed(events).await;
            if let Some((history, blocks)) = blocks {
                history.feed(blocks).await;
            }
        };
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let ingest = tokio::task::spawn_blocking(move || {
            let ingested = runtime.block_on(ingest.run(stopped, shortage, consume));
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
        if let Some(lookups) = lookups {
            lookups.await?;
        }
        kept.and(served)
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
