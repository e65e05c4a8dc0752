//! Finding, ordering and converting the rows of any table.

mod cells;

use std::ops::{Range, RangeInclusive};

use arrow::array::{AsArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{
    CastOptions, SortColumn, cast_with_options, concat_batches, lexsort_to_indices,
    take_record_batch,
};
use arrow::datatypes::{SchemaRef, UInt32Type, UInt64Type};
use arrow::error::ArrowError;

pub use self::cells::{Cells, Row};
use crate::Slot;
use crate::mentions::Position;
use crate::tables::Table;

/// The `slot` of each row.
pub fn slots(rows: &RecordBatch) -> &[Slot] {
    rows["slot"].as_primitive::<UInt64Type>().values()
}

/// The `tx_index` of each row.
pub fn tx_indexes(rows: &RecordBatch) -> &[u32] {
    rows["tx_index"].as_primitive::<UInt32Type>().values()
}

/// Where the values in `wanted` lie in a sorted list.
pub fn span<T: Ord>(sorted: &[T], wanted: RangeInclusive<T>) -> Range<usize> {
    let start = sorted.partition_point(|value| value < wanted.start());
    start..start + sorted[start..].partition_point(|value| value <= wanted.end())
}

/// The rows of some slots, out of rows that are in chain order.
pub fn in_slots(rows: &RecordBatch, wanted: RangeInclusive<Slot>) -> RecordBatch {
    let span = span(slots(rows), wanted);
    rows.slice(span.start, span.len())
}

/// Where one transaction's rows lie among rows that are in chain order.
pub fn of_transaction(rows: &RecordBatch, (slot, index): Position) -> Range<usize> {
    let block = span(slots(rows), slot..=slot);
    let own = span(&tx_indexes(rows)[block.clone()], index..=index);
    block.start + own.start..block.start + own.end
}

/// Rows of `table`, or their first columns, as one batch in chain order. Each part must be in it.
pub fn merge(table: Table, mut parts: Vec<RecordBatch>) -> Result<RecordBatch, ArrowError> {
    parts.retain(|part| part.num_rows() > 0);
    parts.sort_by_key(|part| slots(part)[0]);
    let schema = parts.first().map_or_else(|| table.schema(), RecordBatch::schema);
    let rows = concat_batches(&schema, &parts)?;
    if parts.windows(2).all(|pair| slots(&pair[0]).last() < slots(&pair[1]).first()) {
        return Ok(rows);
    }
    let column = |name: &&str| SortColumn { values: rows[*name].clone(), options: None };
    let key: Vec<SortColumn> = table.key().iter().map(column).collect();
    let order: UInt32Array = lexsort_to_indices(&key, None)?;
    if order.values().is_sorted() { Ok(rows) } else { take_record_batch(&rows, &order) }
}

/// The first columns of some rows, in the types and under the names of `schema`.
pub fn conform(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let exact = CastOptions { safe: false, ..CastOptions::default() };
    let pairs = rows.columns().iter().zip(schema.fields());
    let columns = pairs.map(|(column, field)| cast_with_options(column, field.data_type(), &exact));
    let options = RecordBatchOptions::new().with_row_count(Some(rows.num_rows()));
    RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)
}
