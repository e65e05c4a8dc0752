//! A query's rows as one file: sampled, split, and scaled or encoded to fit the training split.
//!
//! The query runs once. If the rows must be counted or fitted before they are written, they wait on
//! disk. Nothing depends on threads or on the store, so a manifest's request gives the same bytes.

mod features;
mod request;
mod sample;
mod source;
mod splits;
mod windows;
mod writing;

use std::sync::Arc;

use datafusion::common::DataFusionError;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;
use slotflow_chain::{Slot, describe};
use slotflow_sinks::{Disk, DiskError};

use self::features::Features;
pub use self::request::{Preprocessing, Request, Sampling, SplitBy, Splits, Strategy};
use self::sample::Sampler;
use self::source::{MEMORY, Source};
use self::splits::Splitter;
use crate::{Engine, QueryError};

/// Rows are written this many at a time, however they were read.
const BATCH_ROWS: usize = 4096;

/// Why there is no file. No message names a path.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ExportError {
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Query(QueryError),
    #[error("cannot write the export: {}", .0.cause())]
    Disk(#[from] DiskError),
    #[error("the file would be over {0} bytes: narrow the export, or sample it")]
    TooLarge(u64),
    #[error("the disk has no room for exports")]
    NoRoom,
}

/// Where an export is made.
#[derive(Debug, Clone)]
pub struct Workspace {
    /// A folder that it has to itself.
    pub disk: Disk,
    /// The most bytes that its file may have.
    pub largest: u64,
}

/// How far an export is.
#[derive(Debug, Default)]
pub struct Progress {
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The share of the slots.
    read: f64,
    /// The first slot and the last that had rows, where that is known.
    slots: Option<(Slot, Slot)>,
    has_two_passes: bool,
    /// How many rows there are, once all are on disk.
    total: Option<u64>,
    written: u64,
}

/// What is in a file, and how to make it again.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Manifest {
    request: Request,
    /// The version of slotflow.
    version: &'static str,
    pub slot: Option<Slot>,
    pub gaps: Vec<(Slot, Slot)>,
    pub row_count: u64,
    pub file_size: u64,
    sha256: String,
    columns: Vec<String>,
    splits: Option<serde_json::Value>,
    fitted: Features,
}

/// The steps that a request's rows go through.
struct Steps {
    sampler: Option<Sampler>,
    splitter: Option<Splitter>,
    features: Features,
}

fn refuse<T>(why: impl Into<String>) -> Result<T, ExportError> {
    Err(ExportError::Refused(why.into()))
}

impl From<QueryError> for ExportError {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::OutOfMemory => Self::Refused(format!(
                "the query needs over {} MiB of memory, or more disk than is free",
                MEMORY >> 20
            )),
            QueryError::Store(_) => {
                tracing::warn!("{}", describe(&error));
                Self::Query(error)
            }
            error => Self::Query(error),
        }
    }
}

impl From<DataFusionError> for ExportError {
    fn from(error: DataFusionError) -> Self {
        QueryError::from(error).into()
    }
}

impl From<arrow::error::ArrowError> for ExportError {
    fn from(error: arrow::error::ArrowError) -> Self {
        QueryError::from(error).into()
    }
}

impl ExportError {
    /// Whether the same request may work in a while.
    pub fn is_passing(&self) -> bool {
        use QueryError::{Behind, Filling, Store};
        matches!(self, Self::Query(Store(_) | Filling | Behind(_)))
    }
}

impl Progress {
    /// From 0 to 100, and the rows that have been dealt with.
    pub fn get(&self) -> (f64, u64) {
        let State { read, has_two_passes, total, written, .. } = *self.state.lock();
        let share = match total {
            Some(total) => 0.5 + 0.5 * written as f64 / total.max(1) as f64,
            None => read * if has_two_passes { 0.5 } else { 1.0 },
        };
        ((share * 99.0).floor(), written)
    }

    fn saw(&self, slot: Slot) {
        self.state.lock().slots.get_or_insert((slot, slot)).1 = slot;
    }
}

impl Steps {
    async fn new(engine: Arc<Engine>, request: &Request) -> Result<(Source, Self), ExportError> {
        let mut source = Source::new(engine, request).await?;
        let features = Features::new(request, &source)?;
        let splitter =
            request.splits.as_ref().map(|it| Splitter::new(it, request.seed, &mut source));
        let sampler = request.sampling.as_ref().map(|it| Sampler::new(it, request.seed, &source));
        Ok((
            source,
            Self { splitter: splitter.transpose()?, sampler: sampler.transpose()?, features },
        ))
    }
}

/// Work that stops when it is dropped.
type Exporting<T> = BoxFuture<'static, Result<T, ExportError>>;

impl Engine {
    /// Finds what is wrong with a request, as far as that needs no rows.
    pub fn check_export(self: &Arc<Self>, request: Request) -> Exporting<()> {
        let engine = self.clone();
        let checked = self.limited(async move { Ok(Steps::new(engine, &request).await.map(drop)) });
        async { checked.await? }.boxed()
    }

    /// Makes a request's file in a workspace, under the name that its format has.
    pub fn export(
        self: &Arc<Self>,
        request: Request,
        workspace: Workspace,
        progress: Arc<Progress>,
    ) -> Exporting<Manifest> {
        let work = writing::export(self.clone(), request, workspace, progress);
        let done = self.spawn(work.map(Ok));
        async { done.await? }.boxed()
    }
}
