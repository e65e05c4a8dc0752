//! Reads chosen slots or chosen transactions of a table, decoding as little else as it can.

use std::ops::{Range, RangeInclusive};
use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use itertools::Itertools;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelection,
    RowSelectionPolicy,
};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, RowGroupMetaData};
use parquet::file::statistics::Statistics;
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use slotflow_chain::Slot;
use slotflow_chain::mentions::Position;
use slotflow_chain::rows::{conform, of_transaction, slots, span};
use slotflow_chain::tables::{Table, with_text};

use super::{Manifest, OpenFile, StoredFile};
use crate::DiskError;

const CACHED_FOOTERS: u64 = 512 << 20;
const GROUPS_AT_ONCE: usize = 16;
const BATCH_ROWS: usize = 1 << 16;
/// Every table has `slot` here, and those that belong to a transaction have `tx_index`.
const SLOT: usize = 0;
const TX_INDEX: usize = 2;

/// A file's metadata.
pub struct Footer {
    metadata: ArrowReaderMetadata,
    /// The same, for reading text as views, which spares copying a dictionary to read a few rows.
    as_views: ArrowReaderMetadata,
    /// The slots of each row group, in order and without overlap.
    pub(super) groups: Vec<RangeInclusive<Slot>>,
}

#[derive(Clone)]
struct ByMemory;

impl Weighter<u64, Arc<Footer>> for ByMemory {
    fn weight(&self, _: &u64, footer: &Arc<Footer>) -> u64 {
        footer.parquet().memory_size() as u64
    }
}

static FOOTERS: LazyLock<Cache<u64, Arc<Footer>, ByMemory>> = LazyLock::new(|| {
    // One shard, because an item can weigh no more than a shard does.
    let mut options = quick_cache::OptionsBuilder::new();
    options.shards(1).estimated_items_capacity(1024).weight_capacity(CACHED_FOOTERS);
    let options = options.build().expect("valid options");
    Cache::with_options(options, ByMemory, Default::default(), Default::default())
});

impl Footer {
    pub(super) fn load(file: &OpenFile) -> Result<Self> {
        let options = ArrowReaderOptions::new().with_offset_index_policy(PageIndexPolicy::Required);
        let metadata = ArrowReaderMetadata::load(file, options)?;
        let slots = |group: &RowGroupMetaData| match group.column(SLOT).statistics()? {
            Statistics::Int64(slots) => Some(*slots.min_opt()? as Slot..=*slots.max_opt()? as Slot),
            _ => None,
        };
        let groups: Option<_> = metadata.metadata().row_groups().iter().map(slots).collect();
        let groups = groups.ok_or(ParquetError::General("a row group has no slots".into()))?;
        let views =
            ArrowReaderOptions::new().with_schema(with_text(metadata.schema(), DataType::Utf8View));
        let as_views = ArrowReaderMetadata::try_new(metadata.metadata().clone(), views)?;
        Ok(Self { metadata, as_views, groups })
    }

    /// As Parquet has it.
    pub fn parquet(&self) -> &Arc<ParquetMetaData> {
        self.metadata.metadata()
    }

    /// The row groups that may have rows in `wanted`.
    fn groups_in(&self, wanted: &RangeInclusive<Slot>) -> Range<usize> {
        let start = self.groups.partition_point(|group| group.end() < wanted.start());
        start..start + self.groups[start..].partition_point(|group| group.start() <= wanted.end())
    }

    pub(super) fn read_slots(
        &self,
        file: &OpenFile,
        wanted: &RangeInclusive<Slot>,
        columns: &[usize],
    ) -> Result<Vec<RecordBatch>> {
        let choose = |keys: &RecordBatch| vec![span(slots(keys), wanted.clone())];
        read_chosen(
            file,
            &self.metadata,
            self.groups_in(wanted).collect(),
            [&[SLOT], columns],
            choose,
        )
    }

    fn read_positions(
        &self,
        file: &OpenFile,
        wanted: &[Position],
        columns: &[usize],
    ) -> Result<Vec<RecordBatch>> {
        let is_of_blocks = self.metadata.schema().field(TX_INDEX).name() != "tx_index";
        let key = if is_of_blocks { &[SLOT][..] } else { &[SLOT, TX_INDEX] };
        let groups = wanted.iter().flat_map(|&(slot, _)| self.groups_in(&(slot..=slot))).dedup();
        let choose = |keys: &RecordBatch| {
            let slots = slots(keys);
            let within = slots.first().zip(slots.last()).map(|(&a, &b)| (a, 0)..=(b, u32::MAX));
            let rows_of = |&position: &Position| match is_of_blocks {
                true => span(slots, position.0..=position.0),
                false => of_transaction(keys, position),
            };
            within
                .into_iter()
                .flat_map(|within| &wanted[span(wanted, within)])
                .map(rows_of)
                .collect()
        };
        // A view keeps its whole dictionary in memory, so the rows are copied out as they come.
        let (schema, mut batches) =
            (Arc::new(self.metadata.schema().project(columns)?), Vec::new());
        for groups in groups.collect_vec().chunks(GROUPS_AT_ONCE) {
            for views in read_chosen(file, &self.as_views, groups.to_vec(), [key, columns], choose)?
            {
                batches.push(conform(&views, &schema)?);
            }
        }
        Ok(batches)
    }
}

fn read(
    file: &OpenFile,
    metadata: &ArrowReaderMetadata,
    groups: Vec<usize>,
    columns: &[usize],
    selection: Option<RowSelection>,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let rows = selection.as_ref().map_or(BATCH_ROWS, RowSelection::row_count);
    let mask = ProjectionMask::roots(metadata.parquet_schema(), columns.iter().copied());
    let builder =
        ParquetRecordBatchReaderBuilder::new_with_metadata(file.clone(), metadata.clone())
            .with_row_groups(groups)
            .with_projection(mask)
            .with_batch_size(rows.clamp(1, BATCH_ROWS))
            .with_row_selection_policy(RowSelectionPolicy::Selectors);
    let builder = selection.into_iter().fold(builder, |b, rows| b.with_row_selection(rows));
    Ok(builder.build()?.map(|batch| Ok(batch?)))
}

/// Reads the `key` columns of some row groups, and then the rows that `choose` finds by them.
fn read_chosen(
    file: &OpenFile,
    metadata: &ArrowReaderMetadata,
    groups: Vec<usize>,
    [key, columns]: [&[usize]; 2],
    choose: impl Fn(&RecordBatch) -> Vec<Range<usize>>,
) -> Result<Vec<RecordBatch>> {
    let (mut chosen, mut offset) = (Vec::new(), 0);
    for keys in read(file, metadata, groups.clone(), key, None)? {
        let keys = keys?;
        chosen.extend(choose(&keys).into_iter().map(|rows| offset + rows.start..offset + rows.end));
        offset += keys.num_rows();
    }
    chosen.retain(|rows| !rows.is_empty());
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    let selection = RowSelection::from_consecutive_ranges(chosen.into_iter(), offset);
    read(file, metadata, groups, columns, Some(selection))?.collect()
}

impl StoredFile {
    /// Its metadata, from a cache that all files share.
    pub fn footer(&self) -> Result<Arc<Footer>, DiskError> {
        let load = || Footer::load(&self.open()?).map(Arc::new).map_err(|error| self.fault(error));
        FOOTERS.get_or_insert_with(&self.id, load)
    }

    pub(super) fn forget_footer(&self) {
        FOOTERS.remove(&self.id);
    }
}

/// `columns` are positions in the table's schema, in order. Each batch is in chain order.
impl Manifest {
    /// The rows of `table` in some slots.
    pub fn read_slots(
        &self,
        table: Table,
        wanted: RangeInclusive<Slot>,
        columns: &[usize],
    ) -> Result<Vec<RecordBatch>, DiskError> {
        let read = |(_, file): (_, &Arc<StoredFile>)| {
            let rows = file.footer()?.read_slots(&file.open()?, &wanted, columns);
            rows.map_err(|error| file.fault(error))
        };
        self.files_of(table, wanted.clone()).map(read).flatten_ok().collect()
    }

    /// The rows of `table` that belong to some transactions, which are in order. For a table of
    /// blocks, they must be of different slots.
    pub fn read_positions(
        &self,
        table: Table,
        wanted: &[Position],
        columns: &[usize],
    ) -> Result<Vec<RecordBatch>, DiskError> {
        let mut batches = Vec::new();
        let Some((first, last)) = wanted.first().zip(wanted.last()) else { return Ok(batches) };
        for (segment, file) in self.files_of(table, first.0..=last.0) {
            let own =
                &wanted[span(wanted, (segment.first_slot, 0)..=(segment.last_slot, u32::MAX))];
            if !own.is_empty() {
                let rows = file.footer()?.read_positions(&file.open()?, own, columns);
                batches.extend(rows.map_err(|error| file.fault(error))?);
            }
        }
        Ok(batches)
    }

    /// The part of `wanted` that the table's lowest or highest row group in it spans.
    pub fn nearest_group(
        &self,
        table: Table,
        wanted: RangeInclusive<Slot>,
        descending: bool,
    ) -> Result<Option<RangeInclusive<Slot>>, DiskError> {
        // The far end of a window is measured from the end of `wanted` that it is taken from.
        let mut files = self.files_of(table, wanted.clone()).collect_vec();
        files.sort_by_key(
            |(segment, _)| if descending { !segment.last_slot } else { segment.first_slot },
        );
        let mut window: Option<RangeInclusive<Slot>> = None;
        for (segment, file) in files {
            let open = window.as_ref().unwrap_or(&wanted);
            if !segment.overlaps(open) {
                continue;
            }
            let footer = file.footer()?;
            let groups = &footer.groups[footer.groups_in(open)];
            window = match (descending, groups) {
                (true, [.., group]) => Some(*group.start().max(open.start())..=*open.end()),
                (false, [group, ..]) => Some(*open.start()..=*group.end().min(open.end())),
                _ => window,
            };
        }
        Ok(window)
    }
}
