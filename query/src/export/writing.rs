//! Takes an export's rows from its source to its file.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::BatchCoalescer;
use arrow::datatypes::SchemaRef;
use datafusion::common::runtime::SpawnedTask;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use ring::digest::{Context, SHA256};
use serde_json::json;
use slotflow_chain::SlotSet;
use slotflow_sinks::export::{ExportFile, Format, Spool};
use slotflow_sinks::{At, DiskError};
use tokio::sync::mpsc;
use tokio::task::{block_in_place, yield_now};
use tokio::time::timeout;

use super::features::Features;
use super::sample::Sampler;
use super::source::Opened;
use super::splits::{NAMES, Splitter};
use super::{BATCH_ROWS, ExportError, Manifest, Progress, Request, State, Steps, Workspace};
use crate::{Engine, QueryError};

/// How long a query may take over its next rows.
const PATIENCE: Duration = Duration::from_secs(3600);
const BATCHES_AHEAD: usize = 16;
/// No more batches are turned into text at once, so that queries have threads left.
const MOST_THREADS: usize = 4;

type Rows = BoxStream<'static, Result<RecordBatch, ExportError>>;

pub(super) async fn export(
    engine: Arc<Engine>,
    mut request: Request,
    workspace: Workspace,
    progress: Arc<Progress>,
) -> Result<Manifest, ExportError> {
    let (source, steps) = Steps::new(engine, &request).await?;
    let (Steps { sampler, mut splitter, mut features }, disk) = (steps, &workspace.disk);
    let Opened { schema, rows, slot, gaps, slots, is_in_windows } =
        source.open((&disk.folder, disk.room()), progress.clone()).await?;
    let mut rows = sampled(rows, schema.clone(), sampler);
    // A query that is sorted as a whole tells nothing of how far it is, and its count then does.
    if !is_in_windows || features.needs_fitting() || splitter.iter().any(Splitter::needs_total) {
        progress.state.lock().has_two_passes = true;
        let (mut spool, total) = spool(rows, &schema, &disk.folder).await?;
        progress.state.lock().total = Some(total);
        splitter.iter_mut().for_each(|splitter| splitter.total = total);
        fit(&mut features, &mut spool, splitter.clone()).await?;
        rows = stream::iter(spool.read()?).err_into().boxed();
    }

    let path = disk.folder.join(request.format.file_name());
    let no_splits = splitter.as_ref().map(|_| &[][..]);
    let schema = features.apply(&RecordBatch::new_empty(schema), no_splits)?.schema();
    let mut file = ExportFile::create(&path, request.format, &schema)?;
    let mut batches = prepared(rows, &mut splitter, features.clone().into(), request.format);
    while let Some((count, rows)) = batches.try_next().await? {
        block_in_place(|| file.write(&rows))?;
        workspace.check(&path)?;
        progress.state.lock().written += count;
    }
    drop(batches);
    block_in_place(|| file.finish())?;

    let file_size = workspace.check(&path)?;
    let State { slots: seen, written: mut row_count, .. } = *progress.state.lock();
    request.slots = slots.map(|slots| narrowed(slots, seen).into());
    let splits = splitter.map(|splitter| {
        let kept = splitter.tallies.iter().map(|tally| tally.rows).sum();
        let embargoed = std::mem::replace(&mut row_count, kept) - kept;
        let each = NAMES.into_iter().zip(splitter.tallies.map(|tally| json!(tally)));
        each.chain([("embargoed", embargoed.into())]).collect()
    });
    Ok(Manifest {
        request,
        version: env!("CARGO_PKG_VERSION"),
        slot,
        gaps,
        row_count,
        file_size,
        sha256: block_in_place(|| sha256(&path))?,
        columns: schema.fields().iter().map(|field| field.name().clone()).collect(),
        splits,
        fitted: features,
    })
}

/// The rows of the sample, in batches of one size, worked out by a task of their own.
fn sampled(
    mut rows: BoxStream<'static, Result<RecordBatch, QueryError>>,
    schema: SchemaRef,
    mut sampler: Option<Sampler>,
) -> Rows {
    let (sender, mut batches) = mpsc::channel(BATCHES_AHEAD);
    let task = SpawnedTask::spawn(async move {
        let (mut even, mut has_more) = (BatchCoalescer::new(schema, BATCH_ROWS), true);
        while has_more {
            let next =
                timeout(PATIENCE, rows.try_next()).await.map_err(|_| QueryError::TimedOut)??;
            has_more = next.is_some();
            match (next, &mut sampler) {
                (Some(rows), Some(sampler)) => even.push_batch(sampler.take(&rows)?)?,
                (Some(rows), None) => even.push_batch(rows)?,
                (None, _) => even.finish_buffered_batch()?,
            }
            while let Some(rows) = even.next_completed_batch() {
                sender.send(rows).await.map_err(|_| QueryError::Crashed)?;
            }
        }
        Ok::<_, ExportError>(())
    });
    let outcome = stream::once(async { task.await.map_err(|_| QueryError::Crashed)? });
    let failure = outcome.filter_map(async |outcome| outcome.err().map(Err));
    stream::poll_fn(move |context| batches.poll_recv(context)).map(Ok).chain(failure).boxed()
}

/// Also how many rows it has.
async fn spool(
    mut rows: Rows,
    schema: &SchemaRef,
    folder: &Path,
) -> Result<(Spool, u64), ExportError> {
    let (mut spool, mut total) = (Spool::create(&folder.join("rows"), schema)?, 0);
    while let Some(rows) = rows.try_next().await? {
        block_in_place(|| spool.write(&rows))?;
        total += rows.num_rows() as u64;
    }
    Ok((spool, total))
}

async fn fit(
    features: &mut Features,
    spool: &mut Spool,
    mut splitter: Option<Splitter>,
) -> Result<(), ExportError> {
    for rows in features.needs_fitting().then(|| spool.read()).transpose()?.into_iter().flatten() {
        let rows = rows?;
        let splits = splitter.as_mut().map(|splitter| splitter.assign(&rows)).transpose()?;
        features.fit(&rows, splits.as_deref())?;
        yield_now().await;
    }
    Ok(())
}

/// Each batch as it is written, with how many rows it had.
fn prepared(
    rows: Rows,
    splitter: &mut Option<Splitter>,
    features: Arc<Features>,
    format: Format,
) -> BoxStream<'_, Result<(u64, slotflow_sinks::files::Prepared), ExportError>> {
    let start = move |rows: Result<RecordBatch, ExportError>| {
        let (rows, features) = (rows?, features.clone());
        let splits = splitter.as_mut().map(|splitter| splitter.assign(&rows)).transpose()?;
        let task = SpawnedTask::spawn_blocking(move || {
            Ok((rows.num_rows() as u64, format.prepare(features.apply(&rows, splits.as_deref())?)?))
        });
        Ok(async { task.await.map_err(|_| QueryError::Crashed)? })
    };
    rows.map(start).try_buffered(MOST_THREADS).boxed()
}

/// Without the slots around those that had rows, which retention may then delete.
fn narrowed(mut slots: SlotSet, seen: Option<(u64, u64)>) -> SlotSet {
    if let Some((first, last)) = seen {
        first.checked_sub(1).into_iter().for_each(|before| slots.remove(0..=before));
        last.checked_add(1).into_iter().for_each(|after| slots.remove(after..=u64::MAX));
    }
    slots
}

fn sha256(path: &Path) -> Result<String, DiskError> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path).at(path)?);
    let mut digest = Context::new(&SHA256);
    while let bytes @ [_, ..] = file.fill_buf().at(path)? {
        let count = bytes.len();
        digest.update(bytes);
        file.consume(count);
    }
    Ok(hex::encode(digest.finish()))
}

impl Workspace {
    /// Whether its disk has more free than it must leave so.
    pub fn check_room(&self) -> Result<(), ExportError> {
        if self.disk.room() == 0 { Err(ExportError::NoRoom) } else { Ok(()) }
    }

    /// The size of the file, if that is allowed.
    fn check(&self, path: &Path) -> Result<u64, ExportError> {
        let size = path.metadata().at(path)?.len();
        if size > self.largest { Err(ExportError::TooLarge(self.largest)) } else { Ok(size) }
    }
}
