//! Writes one table's Parquet file.
//!
//! The layout serves lookups as well as scans. Reading one row costs its row group's dictionaries
//! and one page of each column. So row groups hold only a few blocks, pages are small, and most
//! dictionaries are not compressed, which would save a quarter of their size and triple the time of
//! a lookup. A block is never split between row groups, so compaction can copy them as they are.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::bloom_filter::Sbbf;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::{ParquetMetaData, SortingColumn};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::ColumnPath;
use slotflow_chain::tables::Table;

use super::OpenFile;

const PAGE_BYTES: usize = 32 << 10;
const PAGE_ROWS: usize = 20_000;
/// Enough for any row group but that of a record block.
const DICTIONARY_BYTES: usize = 8 << 20;

/// The rows of a row group: those of a few blocks.
pub(super) fn group_rows(table: Table) -> usize {
    match table {
        Table::Transactions | Table::Events | Table::Swaps => 4 << 10,
        Table::TokenChanges | Table::PoolCreations => 4 << 10,
        Table::Blocks | Table::TokenBalances | Table::Rewards | Table::Transfers => 8 << 10,
        Table::Instructions | Table::Balances => 12 << 10,
        Table::Logs => 24 << 10,
    }
}

/// A column's encoding, unless it has a dictionary, and its compression.
fn layout(table: Table, column: &str) -> (Option<Encoding>, Compression) {
    let zstd = Compression::ZSTD(ZstdLevel::default());
    match (table, column) {
        (Table::Instructions | Table::Transfers, "signature") => {
            (Some(Encoding::DELTA_BYTE_ARRAY), zstd)
        }
        (Table::Transactions, "accounts" | "recent_blockhash")
        | (Table::TokenBalances, "account") => (None, zstd),
        (_, "tx_index" | "transaction_index") => {
            (Some(Encoding::DELTA_BINARY_PACKED), Compression::UNCOMPRESSED)
        }
        (_, "pre" | "post" | "amount" | "price") => (Some(Encoding::PLAIN), Compression::LZ4_RAW),
        (_, "signature" | "cosignatures" | "blockhash" | "parent_hash" | "lookups")
        | (_, "data" | "message" | "frames" | "raw" | "return_data" | "args" | "uri")
        | (_, "failure_log" | "pre_amount" | "post_amount" | "pre_balances" | "post_balance") => {
            (Some(Encoding::PLAIN), zstd)
        }
        _ => (None, Compression::UNCOMPRESSED),
    }
}

fn properties(table: Table) -> Result<WriterProperties> {
    let schema = table.schema();
    let sorted = table.key().iter().map(|&name| {
        let column_idx = schema.index_of(name)? as i32;
        Ok(SortingColumn { column_idx, descending: false, nulls_first: false })
    });
    let mut properties = WriterProperties::builder()
        .set_data_page_size_limit(PAGE_BYTES)
        .set_data_page_row_count_limit(PAGE_ROWS)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_sorting_columns(Some(sorted.collect::<Result<_>>()?));
    for field in schema.fields() {
        let (name, kind) = (field.name().as_str(), field.data_type());
        let leaf = if let DataType::List(_) = kind { &["list", "item"][..] } else { &[] };
        let path =
            || ColumnPath::new([&[name], leaf].concat().into_iter().map(Into::into).collect());
        // The least and greatest of random text would rule nothing out.
        if kind.is_primitive() {
            properties = properties.set_column_statistics_enabled(path(), EnabledStatistics::Chunk);
        }
        if name == "program_id" {
            properties = properties.set_column_bloom_filter_max_ndv(path(), 512);
        }
        let (encoding, compression) = layout(table, name);
        properties = properties.set_column_compression(path(), compression);
        if let Some(encoding) = encoding {
            properties = properties.set_column_dictionary_enabled(path(), false);
            properties = properties.set_column_encoding(path(), encoding);
        }
    }
    Ok(properties.build())
}

pub(super) struct TableWriter<W: Write + Send> {
    file: SerializedFileWriter<W>,
    factory: ArrowRowGroupWriterFactory,
    schema: SchemaRef,
}

impl<W: Write + Send> TableWriter<W> {
    pub(super) fn new(table: Table, out: W) -> Result<Self> {
        let writer = ArrowWriter::try_new(out, table.schema(), Some(properties(table)?))?;
        let (file, factory) = writer.into_serialized_writer()?;
        Ok(Self { file, factory, schema: table.schema() })
    }

    /// Adds one row group.
    pub(super) fn encode(&mut self, batches: &[&RecordBatch]) -> Result<()> {
        let writers = self.factory.create_column_writers(self.file.flushed_row_groups().len())?;
        let mut group = self.file.next_row_group()?;
        // No column has more than one leaf.
        for ((position, field), mut writer) in self.schema.fields().iter().enumerate().zip(writers)
        {
            for batch in batches {
                writer.write(&compute_leaves(field, batch.column(position))?[0])?;
            }
            writer.close()?.append_to_row_group(&mut group)?;
        }
        group.close().map(drop)
    }

    /// Adds a row group of another file, byte for byte.
    pub(super) fn copy(
        &mut self,
        from: &OpenFile,
        footer: &ParquetMetaData,
        number: usize,
    ) -> Result<()> {
        let (source, pages) = (footer.row_group(number), footer.page_index_for_row_group(number));
        let mut group = self.file.next_row_group()?;
        for (position, column) in source.columns().iter().enumerate() {
            let chunk = ColumnCloseResult {
                bytes_written: column.compressed_size() as u64,
                rows_written: source.num_rows() as u64,
                metadata: column.clone(),
                bloom_filter: Sbbf::read_from_column_chunk(column, from)?,
                column_index: None,
                offset_index: pages.offset_index(position).cloned(),
            };
            group.append_column(from, chunk)?;
        }
        group.close().map(drop)
    }

    /// Returns how many rows the file has.
    pub(super) fn finish(self) -> Result<u64> {
        Ok(self.file.close()?.file_metadata().num_rows() as u64)
    }
}

/// Writes the rows of some blocks, in row groups of even size.
pub(super) fn write_blocks(
    table: Table,
    blocks: &[&RecordBatch],
    out: impl Write + Send,
) -> Result<u64> {
    let total: usize = blocks.iter().map(|rows| rows.num_rows()).sum();
    let share = total.div_ceil((total / group_rows(table)).max(1));
    let (mut writer, mut written) = (TableWriter::new(table, out)?, 0);
    let ends_group = |rows: &&RecordBatch| {
        written += rows.num_rows();
        written / share > (written - rows.num_rows()) / share
    };
    blocks.split_inclusive(ends_group).try_for_each(|group| writer.encode(group))?;
    writer.finish()
}
