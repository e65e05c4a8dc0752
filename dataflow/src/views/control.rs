//! Starts the keeper, and adds and drops views while it runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use slotflow_query::views::DefinitionError;
use slotflow_query::{Engine, QueryError};
use slotflow_sinks::DiskError;
use slotflow_sinks::views::{ShelfError, Shelves, load_definitions, save_definitions};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, oneshot};

use super::{Keeper, Order, STACK};

/// What the config says of views.
#[derive(Debug, Clone, Default)]
pub struct ViewSetup {
    /// The SQL of the built-in ones and its own.
    pub fixed: BTreeMap<String, String>,
    /// The most bytes for the windows, top-ks and joins of each.
    pub memory: usize,
}

/// Why the views cannot be started or changed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ControlError {
    #[error(transparent)]
    Refused(#[from] DefinitionError),
    #[error(
        "{0}. It was made at run time: put back what it reads, or take it out of `views.json` in the store's folder"
    )]
    Outdated(DefinitionError),
    #[error("that would break {0}")]
    Needed(DefinitionError),
    #[error("the view {0} is built in or is from the config, so only the config can change it")]
    Fixed(String),
    #[error(transparent)]
    Query(#[from] QueryError),
    #[error("cannot keep the SQL of the views")]
    Disk(#[from] DiskError),
    #[error(
        "cannot open the groups of the views. If they are damaged, delete the folder `views` in the store's, and they are filled again"
    )]
    Shelf(#[from] ShelfError),
    #[error("cannot start the thread of the views")]
    Thread(#[from] std::io::Error),
}

/// See the module's documentation.
#[derive(Clone)]
pub struct ViewControl {
    engine: Arc<Engine>,
    pub(crate) orders: mpsc::Sender<Order>,
    /// Is set while files and backfills should wait, for a view to catch up.
    pub(crate) needs_time: Arc<AtomicBool>,
    folder: PathBuf,
    fixed: Arc<BTreeMap<String, String>>,
    /// The SQL of those that were made at run time.
    made: Arc<Mutex<BTreeMap<String, String>>>,
}

impl ViewControl {
    /// Returns when the catalog has the views. The thread ends when history does.
    pub async fn start(
        engine: Arc<Engine>,
        folder: &Path,
        setup: ViewSetup,
    ) -> Result<(Self, std::thread::JoinHandle<()>), ControlError> {
        let ((own_orders, orders), made) = (mpsc::channel(), load_definitions(folder)?);
        let control = Self {
            engine: engine.clone(),
            orders: own_orders.clone(),
            needs_time: Arc::default(),
            folder: folder.into(),
            fixed: setup.fixed.into(),
            made: Mutex::new(made.clone()).into(),
        };
        let views = control.compile(&made).await.map_err(|error| match error {
            ControlError::Refused(view) if !control.fixed.contains_key(&view.name) => {
                ControlError::Outdated(view)
            }
            error => error,
        })?;
        let shelves = Shelves::open(folder)?;
        let keeper = Keeper {
            engine,
            shelves,
            most_bytes: setup.memory,
            needs_time: control.needs_time.clone(),
            orders,
            own_orders,
            runtime: Handle::current(),
        };
        let thread = std::thread::Builder::new()
            .name("views".into())
            .stack_size(STACK)
            .spawn(|| keeper.run())?;
        control.ask(|done| Order::Define(views, done)).await;
        Ok((control, thread))
    }

    /// Adds or replaces a view, or without SQL drops it. Returns whether there was one of that name.
    pub async fn set(&self, name: String, sql: Option<String>) -> Result<bool, ControlError> {
        if self.fixed.contains_key(&name) {
            return Err(ControlError::Fixed(name));
        }
        let mut made = self.made.lock().await;
        let mut wanted = made.clone();
        let before = match sql {
            Some(sql) => wanted.insert(name.clone(), sql),
            None => Some(wanted.remove(&name).ok_or_else(|| QueryError::NoSuchView(name.clone()))?),
        };
        let views = self.compile(&wanted).await.map_err(|error| match error {
            ControlError::Refused(other) if other.name != name && before.is_some() => {
                ControlError::Needed(other)
            }
            error => error,
        })?;
        tokio::task::block_in_place(|| save_definitions(&self.folder, &wanted))?;
        *made = wanted;
        self.ask(|done| Order::Define(views, done)).await;
        Ok(before.is_some())
    }

    /// Has the thread end, where there is no history to do so.
    pub fn stop(&self) {
        _ = self.orders.send(Order::Stop);
    }

    async fn compile(
        &self,
        made: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, Arc<slotflow_query::views::View>>, ControlError> {
        let all = made.iter().chain(&*self.fixed).map(|(name, sql)| (name.clone(), sql.clone()));
        Ok(self.engine.define(all.collect()).await??)
    }

    /// Returns when the order has been carried out, or the keeper has stopped.
    pub(crate) async fn ask(&self, order: impl FnOnce(oneshot::Sender<()>) -> Order) {
        let (done, is_done) = oneshot::channel();
        _ = self.orders.send(order(done));
        _ = is_done.await;
    }
}
