//! The tables' schemas: the one definition behind SQL, Parquet and ClickHouse.

use std::ops::Index;
use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::DataType::{Binary, Boolean, UInt8, UInt32, UInt64, Utf8};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

/// A table of history.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Table {
    /// One row for each block.
    Blocks,
    /// One row for each transaction that is not a vote.
    Transactions,
    /// One row for each of their instructions, inner ones too.
    Instructions,
}

impl Table {
    /// Every table.
    pub const ALL: [Self; 3] = [Self::Blocks, Self::Transactions, Self::Instructions];

    /// The name in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocks => "blocks",
            Self::Transactions => "transactions",
            Self::Instructions => "instructions",
        }
    }

    /// The columns that identify a row, and that rows are stored in the order of.
    pub fn key(self) -> &'static [&'static str] {
        match self {
            Self::Blocks => &["slot"],
            Self::Transactions => &["slot", "tx_index"],
            Self::Instructions => &["slot", "tx_index", "ordinal"],
        }
    }

    /// The columns.
    pub fn schema(self) -> SchemaRef {
        static SCHEMAS: LazyLock<[SchemaRef; Table::ALL.len()]> = LazyLock::new(|| {
            Table::ALL.map(|table| {
                // Parquet has no timestamp in seconds.
                let time = DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into()));
                let shared = [required("slot", UInt64), optional("block_time", time)];
                Arc::new(Schema::new([shared.to_vec(), table.own_columns()].concat()))
            })
        });
        SCHEMAS[self as usize].clone()
    }

    fn own_columns(self) -> Vec<Field> {
        match self {
            Self::Blocks => vec![
                required("blockhash", Utf8),
                required("parent_slot", UInt64),
                required("parent_hash", Utf8),
                optional("block_height", UInt64),
                optional("leader", Utf8),
                required("transaction_count", UInt32),
                optional("vote_count", UInt32),
            ],
            Self::Transactions => vec![
                required("tx_index", UInt32),
                optional("signature", Utf8),
                optional("fee_payer", Utf8),
                optional("success", Boolean),
                optional("error", Utf8),
                optional("fee", UInt64),
                optional("compute_units", UInt64),
                optional("cost_units", UInt64),
                optional("version", Utf8),
                list("cosignatures", Utf8),
                list("accounts", Utf8),
                optional("loaded_writable_count", UInt32),
                optional("loaded_readonly_count", UInt32),
                optional("lookups", Utf8),
                optional("required_signatures", UInt8),
                optional("readonly_signed_accounts", UInt8),
                optional("readonly_unsigned_accounts", UInt8),
                optional("recent_blockhash", Utf8),
                optional("v1_priority_fee", UInt64),
                optional("v1_compute_unit_limit", UInt64),
                optional("v1_loaded_accounts_data_size_limit", UInt64),
                optional("v1_heap_size", UInt64),
                optional("malformed", Utf8),
                optional("raw", Binary),
            ],
            Self::Instructions => vec![
                required("tx_index", UInt32),
                required("ordinal", UInt32),
                list("path", UInt32),
                required("signature", Utf8),
                required("program_id", Utf8),
                list("accounts", Utf8),
                optional("data", Binary),
                optional("success", Boolean),
                optional("error", Utf8),
                optional("compute_units", UInt64),
                required("first_of_program", Boolean),
            ],
        }
    }
}

fn required(name: &str, data_type: DataType) -> Field {
    Field::new(name, data_type, false)
}

fn optional(name: &str, data_type: DataType) -> Field {
    Field::new(name, data_type, true)
}

fn list(name: &str, item: DataType) -> Field {
    required(name, DataType::new_list(item, true))
}

/// The rows of one block, for every table.
#[derive(Debug, Clone, PartialEq)]
pub struct BlockRows(pub [RecordBatch; Table::ALL.len()]);

impl BlockRows {
    /// The memory that they hold, in bytes.
    pub fn size(&self) -> usize {
        self.0.iter().map(RecordBatch::get_array_memory_size).sum()
    }
}

impl Index<Table> for BlockRows {
    type Output = RecordBatch;

    fn index(&self, table: Table) -> &RecordBatch {
        &self.0[table as usize]
    }
}
