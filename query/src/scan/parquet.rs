//! The part of a scan that is in Parquet files.
//!
//! It goes by the index when that leads to few transactions, from one end of history when only the
//! first rows are needed, and otherwise through DataFusion's own reader.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::FieldRef;
use bytes::Bytes;
use datafusion::catalog::Session;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::stats::Precision;
use datafusion::common::{Result, Statistics, internal_datafusion_err};
use datafusion::config::TableParquetOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{
    FileGroup, FileScanConfigBuilder, ParquetFileReaderFactory, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::Expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::future::{BoxFuture, FutureExt, ready, try_join_all};
use futures::stream::{self, StreamExt, TryStreamExt};
use itertools::Itertools;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::ChunkReader;
use slotflow_chain::mentions::{Key, Position};
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;
use slotflow_sinks::DiskError;
use slotflow_sinks::parquet::{Manifest, OpenFile, StoredFile};

use super::{Parts, Scan, Top, external};
use crate::types;

/// The index is used if it leads to at most one transaction in this many, within these limits.
const SELECTIVITY: u64 = 100;
const LEADS: Range<u64> = 2000..2_000_000;
/// Up to this many transactions are read while the query is planned, and more this many at a time.
const CHUNK: usize = 256;
/// Reading transactions from fewer blocks than this is not worth another thread.
const FEW_BLOCKS: usize = 4;

pub(super) async fn add(
    scan: &Arc<Scan>,
    manifest: &Arc<Manifest>,
    session: &dyn Session,
    parts: &mut Parts,
) -> Result<()> {
    let segments = manifest.files_of(scan.table, scan.bounds.slots.clone());
    let (segments, files): (Vec<_>, Vec<_>) =
        segments.filter(|(segment, _)| scan.bounds.allows_times(segment.times)).unzip();
    let Some(first) = segments.first().map(|segment| segment.first_slot) else { return Ok(()) };
    let last = segments.iter().map(|segment| segment.last_slot).fold(first, u64::max);
    let reader = Reader {
        scan: scan.clone(),
        manifest: manifest.clone(),
        slots: first.max(*scan.bounds.slots.start())..=last.min(*scan.bounds.slots.end()),
        threads: session.config().target_partitions(),
    };

    let keys = &scan.bounds.keys;
    let top = scan.top.as_ref().filter(|top| !(top.order.is_empty() && keys.is_empty()));
    if let Some((top, descending)) = top.and_then(|top| Some((top, top.by_slot()?))) {
        parts.rows.extend(match &keys[..] {
            [] => reader.first_of_all(top, descending, session).await?,
            [only] => reader.first_of(only, top, descending, session).await?,
            [first, ..] => {
                let keys =
                    reader.rarest(LEADS.start as usize)?.map_or(&first[..], |(keys, _)| keys);
                reader.first_of(keys, top, descending, session).await?
            }
        });
        return Ok(());
    }
    let transactions =
        segments.iter().filter_map(|segment| segment.files.get(&Table::Transactions));
    let most = transactions.map(|file| file.rows).sum::<u64>() / SELECTIVITY;
    match reader.rarest(most.clamp(LEADS.start, LEADS.end) as usize)? {
        Some((_, found)) if found.len() <= CHUNK => {
            parts.rows.extend(reader.read_in_parallel(found).await?)
        }
        Some((_, found)) => found.chunks(found.len().div_ceil(reader.threads)).for_each(|share| {
            let (reader, chunks) =
                (reader.clone(), share.chunks(CHUNK).map(<[_]>::to_vec).collect_vec());
            parts.add_stream(move || {
                let reader = reader.clone();
                let rows = stream::iter(chunks.clone()).then(move |chunk| {
                    let rows = reader.read(&chunk).map(|rows| stream::iter(rows).map(Ok));
                    tokio::task::yield_now().map(|()| rows)
                });
                rows.try_flatten().boxed()
            });
        }),
        None => parts.plans.push(scan_files(scan, files, reader.threads)?),
    }
    Ok(())
}

#[derive(Clone)]
struct Reader {
    scan: Arc<Scan>,
    manifest: Arc<Manifest>,
    slots: std::ops::RangeInclusive<u64>,
    threads: usize,
}

impl Reader {
    /// The scan's list of keys that leads to the fewest transactions, if that is at most `most`.
    fn rarest(&self, mut most: usize) -> Result<Option<(&[Key], Vec<Position>)>> {
        let mut best = None;
        for keys in &self.scan.bounds.keys {
            let found =
                self.manifest.positions(keys, self.slots.clone(), false).map_err(external)?;
            let found: Vec<Position> = found.take(most + 1).try_collect().map_err(external)?;
            if found.len() <= most {
                (most, best) = (found.len(), Some((&keys[..], found)));
            }
        }
        Ok(best)
    }

    /// Reads the scan's columns, which files give in the order of their schema.
    fn read_with(
        &self,
        read: impl FnOnce(&[usize]) -> Result<Vec<RecordBatch>, DiskError>,
    ) -> Result<Vec<RecordBatch>> {
        // Rows cannot be counted without a column.
        let columns =
            self.scan.projection.iter().copied().pad_using(1, |_| 0).sorted().dedup().collect_vec();
        let order = self
            .scan
            .projection
            .iter()
            .map(|column| columns.partition_point(|other| other < column));
        let order = order.collect_vec();
        let conform = |rows: RecordBatch| Ok(conform(&rows.project(&order)?, &self.scan.columns)?);
        read(&columns).map_err(external)?.into_iter().map(conform).collect()
    }

    fn read(&self, positions: &[Position]) -> Result<Vec<RecordBatch>> {
        self.read_with(|columns| self.manifest.read_positions(self.scan.table, positions, columns))
    }

    async fn read_in_parallel(&self, positions: Vec<Position>) -> Result<Vec<RecordBatch>> {
        let blocks = positions.iter().map(|(slot, _)| slot).dedup().count();
        let threads = (blocks / FEW_BLOCKS).clamp(1, self.threads);
        let mut shares = positions.chunks(positions.len().div_ceil(threads).max(1));
        let own = shares.next().unwrap_or_default();
        let others = shares.map(|share| {
            let (reader, share) = (self.clone(), share.to_vec());
            SpawnedTask::spawn_blocking(move || reader.read(&share)).join_unwind()
        });
        let others = try_join_all(others.collect_vec());
        let mut rows = self.read(own)?;
        for other in others.await.map_err(external)? {
            rows.extend(other?);
        }
        Ok(rows)
    }

    /// The first rows among the transactions that mention `keys`.
    async fn first_of(
        &self,
        keys: &[Key],
        top: &Top,
        descending: bool,
        session: &dyn Session,
    ) -> Result<Vec<RecordBatch>> {
        let mut found = self
            .manifest
            .positions(keys, self.slots.clone(), descending)
            .map_err(external)?
            .peekable();
        let mut read = 0;
        let next = |missing: usize| {
            let mut take = || {
                // As many as should be enough, by how many rows those before them gave.
                let count = (missing * (read + 1) * 5 / 4 / (top.rows - missing + 1)).max(read / 8);
                let count = if read == 0 { missing } else { count }.clamp(1, CHUNK * self.threads);
                let mut chunk: Vec<Position> = found.by_ref().take(count).try_collect()?;
                read += chunk.len();
                let last = chunk.last().map(|(slot, _)| *slot).filter(|_| !top.by_transaction());
                while let Some(next) =
                    found.next_if(|next| next.as_ref().is_ok_and(|next| Some(next.0) == last))
                {
                    chunk.push(next?);
                }
                chunk.sort_unstable();
                Ok::<_, DiskError>(chunk)
            };
            let chunk = take().map_err(external);
            async move {
                let chunk = chunk?;
                if chunk.is_empty() {
                    Ok(None)
                } else {
                    self.read_in_parallel(chunk).await.map(Some)
                }
            }
        };
        top.take(&self.scan.predicate(session)?, next).await
    }

    /// The first rows of all, read a row group at a time.
    async fn first_of_all(
        &self,
        top: &Top,
        descending: bool,
        session: &dyn Session,
    ) -> Result<Vec<RecordBatch>> {
        let (table, mut left) = (self.scan.table, Some(self.slots.clone()));
        let mut read = || {
            let Some(slots) = left.take() else { return Ok(None) };
            let group =
                self.manifest.nearest_group(table, slots.clone(), descending).map_err(external)?;
            let Some(group) = group else { return Ok(None) };
            left = (group != slots).then(|| match descending {
                true => *slots.start()..=group.start() - 1,
                false => group.end() + 1..=*slots.end(),
            });
            self.read_with(|columns| self.manifest.read_slots(table, group, columns)).map(Some)
        };
        top.take(&self.scan.predicate(session)?, |_| ready(read())).await
    }
}

fn scan_files(
    scan: &Scan,
    files: Vec<&Arc<StoredFile>>,
    threads: usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let schema = types::schema(scan.table);
    let rows = Precision::Exact(files.iter().map(|file| file.rows as usize).sum());
    let locate = |file: &Arc<StoredFile>| {
        PartitionedFile::new(file.path.to_string_lossy(), file.bytes).with_extension(file.clone())
    };
    // Filtering while reading pays when it spares the decoding of text or lists.
    let is_filtered = |name: &str| {
        scan.filters.iter().flat_map(Expr::column_refs).any(|column| column.name == name)
    };
    let is_spared =
        |field: &FieldRef| !field.data_type().is_primitive() && !is_filtered(field.name());
    let mut options = TableParquetOptions::default();
    options.global.pushdown_filters =
        !scan.filters.is_empty() && scan.columns.fields().iter().any(is_spared);
    options.global.reorder_filters = true;
    options.global.enable_rle_to_dictionary = true;
    options.global.enable_page_index = false;
    let source = ParquetSource::new(schema.clone()).with_table_parquet_options(options);
    let source = source.with_parquet_file_reader_factory(Arc::new(Files));
    let config = FileScanConfigBuilder::new(ObjectStoreUrl::local_filesystem(), Arc::new(source))
        .with_file_groups(
            FileGroup::new(files.into_iter().map(locate).collect()).split_files(threads),
        )
        .with_statistics(Statistics::new_unknown(&schema).with_num_rows(rows))
        .with_projection_indices(Some(scan.projection.clone()))?;
    Ok(DataSourceExec::from_data_source(config.build()))
}

/// Reads through the store, which has the footers at hand and follows files that are replaced.
#[derive(Debug)]
struct Files;

struct FileReader(Arc<StoredFile>, OpenFile);

impl ParquetFileReaderFactory for Files {
    fn create_reader(
        &self,
        _: usize,
        file: PartitionedFile,
        _: Option<usize>,
        _: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let stored = file
            .extensions
            .get::<Arc<StoredFile>>()
            .ok_or(internal_datafusion_err!("not our file"))?;
        Ok(Box::new(FileReader(stored.clone(), stored.open().map_err(external)?)))
    }
}

impl AsyncFileReader for FileReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        ready(self.1.get_bytes(range.start, range.end.saturating_sub(range.start) as usize)).boxed()
    }

    fn get_metadata(
        &mut self,
        _: Option<&ArrowReaderOptions>,
    ) -> BoxFuture<'_, Result<Arc<ParquetMetaData>, ParquetError>> {
        let footer = self.0.footer().map_err(|error| ParquetError::External(error.into()));
        ready(footer.map(|footer| footer.parquet().clone())).boxed()
    }
}
