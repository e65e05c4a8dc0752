//! The types of columns while a query runs, and outside it.
//!
//! Queries see text as views, which point into a file's dictionary where plain text would copy out
//! of it for every row. `program_id` stays a dictionary, so that it is compared and grouped as a
//! number. Everything else has plain text, which is what clients can read.

use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use slotflow_chain::tables::{Table, with_text};

/// A table's columns, as queries see them.
pub(crate) fn schema(table: Table) -> SchemaRef {
    static SCHEMAS: LazyLock<[SchemaRef; Table::ALL.len()]> = LazyLock::new(|| {
        let few = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        Table::ALL.map(|table| {
            let views = with_text(&table.schema(), DataType::Utf8View);
            let fields = views.fields().iter().map(|field| match field.name().as_str() {
                "program_id" => Field::clone(field).with_data_type(few.clone()),
                _ => Field::clone(field),
            });
            Arc::new(Schema::new(fields.collect::<Vec<_>>()))
        })
    });
    SCHEMAS[table as usize].clone()
}

/// The same columns with plain text.
pub(crate) fn plain(schema: &Schema) -> SchemaRef {
    with_text(schema, DataType::Utf8)
}

/// The type of the values, however they are held.
pub(crate) fn of_values(kind: &DataType) -> &DataType {
    if let DataType::Dictionary(_, values) = kind { values } else { kind }
}

/// The memory that these rows take, leaving out any that they only share.
pub(crate) fn size_of(rows: &RecordBatch) -> usize {
    rows.columns().iter().filter_map(|column| column.to_data().get_slice_memory_size().ok()).sum()
}
