//! Opens the journal and the store, and starts keeping history in them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use slotflow_chain::{Coverage, Filter, Keep};
use slotflow_dataflow::history::{History, HistoryError, Redecoding, Setup};
use slotflow_dataflow::views::{ViewControl, ViewSetup};
use slotflow_operators::decode::Decoders;
use slotflow_query::views::{Defined, define};
use slotflow_query::{Catalog, Directory, Engine};
use slotflow_sinks::clickhouse::ClickHouseStore;
use slotflow_sinks::idls::UsedIdls;
use slotflow_sinks::journal::{Entry, Journal};
use slotflow_sinks::parquet::{self, ParquetError, ParquetStore};
use slotflow_sinks::{Committed, Disk, Sink, Store};
use slotflow_sources::ingest::Shortage;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use crate::Plugins;
use crate::config::StoreConfig;
use crate::server::say;
use crate::verify::span;

/// DataFusion walks a query's expressions recursively. Only the pages that it touches are used.
const QUERY_STACK: usize = 256 << 20;

/// A store that this process has to itself, and has not started to write.
pub struct Opened {
    pub store: Store,
    config: StoreConfig,
    journal: Journal,
    recovered: Vec<Entry>,
}

/// History, and the means to read it.
pub struct Storage {
    pub coverage: Coverage,
    pub engine: Arc<Engine>,
    pub history: History,
    pub redecoding: Redecoding,
    pub used_idls: Arc<UsedIdls>,
    pub views: ViewControl,
    pub shortage: Shortage,
    pub keeper: JoinHandle<Result<(), HistoryError>>,
    pub queries: QueryThreads,
    pub disk: Disk,
}

/// What history is decoded by, and is given to besides the store.
pub struct Extensions {
    pub decoders: Decoders,
    pub directory: Arc<Directory>,
    pub sinks: Vec<Box<dyn Sink>>,
}

impl Extensions {
    pub fn new(Plugins { decoders, sinks }: Plugins) -> Self {
        Self { decoders: Decoders::new(decoders), directory: Arc::default(), sinks }
    }
}

impl StoreConfig {
    pub fn description(&self) -> String {
        let path = self.path.display();
        match &self.clickhouse {
            Some(settings) => format!(
                "in the ClickHouse database {}, through a journal in {path}",
                settings.database
            ),
            None => format!("Parquet in {path}"),
        }
    }

    pub async fn open(self) -> anyhow::Result<Opened> {
        let (journal, recovered) = Journal::open(&self.path)?;
        let store = match self.clickhouse.clone() {
            Some(settings) => Store::ClickHouse(
                ClickHouseStore::open(settings, &self.path)
                    .await
                    .context("store.clickhouse")?
                    .into(),
            ),
            None => Store::Parquet(ParquetStore::open(&self.path)?),
        };
        Ok(Opened { store, config: self, journal, recovered })
    }

    /// `slotflow backup`.
    pub fn back_up(&self, to: &Path) -> anyhow::Result<()> {
        ensure!(
            self.clickhouse.is_none(),
            "this store is in ClickHouse: use its BACKUP statement, as docs/storage.md shows"
        );
        let copy = parquet::backup(&self.path, to)?;
        let slots = copy.coverage.first().zip(copy.coverage.last()).map_or("no slots".into(), span);
        say(&format!(
            "{} holds the views, the journal, and tables of {slots} in {} MB",
            to.display(),
            copy.contents.bytes().unwrap_or(0).div_ceil(1_000_000)
        ));
        Ok(())
    }

    /// What the store has committed. A server may be running on it.
    pub async fn inspect(&self) -> anyhow::Result<Committed> {
        Ok(match self.clickhouse.clone() {
            Some(settings) => {
                ClickHouseStore::inspect(settings).await.context("store.clickhouse")?
            }
            None => ParquetStore::inspect(&self.path)?
                .ok_or_else(|| ParquetError::NoStore(self.path.clone()))?,
        })
    }
}

impl Opened {
    pub async fn start(
        self,
        filter: &Filter,
        workers: usize,
        views: ViewSetup,
        extensions: Extensions,
    ) -> anyhow::Result<Storage> {
        let (Extensions { decoders, directory, sinks }, redecoding) =
            (extensions, Redecoding::default());
        let Self {
            store,
            config: StoreConfig { path, retention, min_free, .. },
            journal,
            recovered,
        } = self;
        let (catalog, coverage) =
            Catalog::new(store.committed(), recovered, filter, decoders, directory);
        let queries = QueryThreads::new()?;
        let engine = queries.engine(catalog)?;
        let ((must_wait, when_waiting), (lost, when_lost)) =
            (watch::channel(false), mpsc::unbounded_channel());
        let (views, thread) = ViewControl::start(engine.clone(), &path, views).await?;
        let used_idls = Arc::new(UsedIdls::open(&path)?);
        let disk = Disk { folder: path, reserve: min_free };
        let (history, keeper) = History::new(Setup {
            journal,
            store,
            sinks,
            redecoding: redecoding.clone(),
            used_idls: used_idls.clone(),
            disk: disk.clone(),
            retention,
            views: (views.clone(), thread),
            engine: engine.clone(),
            workers,
            must_wait,
            lost,
        });
        let shortage = Shortage { must_wait: when_waiting, lost: when_lost };
        Ok(Storage {
            coverage,
            engine,
            history,
            redecoding,
            used_idls,
            views,
            shortage,
            keeper: tokio::spawn(keeper),
            queries,
            disk,
        })
    }
}

/// The runtime that queries run on. Its tasks are not waited for when it is dropped.
pub struct QueryThreads(Option<Runtime>);

impl QueryThreads {
    pub fn new() -> std::io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        Ok(Self(Some(
            builder.thread_name("query").thread_stack_size(QUERY_STACK).enable_all().build()?,
        )))
    }

    /// Compiles views, with no store.
    pub async fn define(
        &self,
        views: BTreeMap<String, String>,
        keep: Keep,
    ) -> anyhow::Result<Defined> {
        let runtime = self.0.as_ref().expect("it is taken only when dropped");
        Ok(runtime.spawn(define(views, keep.into())).await?)
    }

    pub fn engine(&self, catalog: Catalog) -> anyhow::Result<Arc<Engine>> {
        let runtime = self.0.as_ref().expect("it is taken only when dropped");
        Ok(Arc::new(Engine::new(Arc::new(catalog), runtime.handle().clone())?))
    }
}

impl Drop for QueryThreads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
