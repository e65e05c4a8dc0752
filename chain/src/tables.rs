//! The tables' schemas: the one definition behind SQL, Parquet and ClickHouse.

use std::ops::Index;
use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::DataType::{Binary, Boolean, Int64, UInt8, UInt32, UInt64, Utf8};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

use crate::mentions::Mentions;

/// A table of history.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Table {
    /// One row for each block.
    Blocks,
    /// One row for each transaction. Votes are left out unless they are kept.
    Transactions,
    /// One row for each of their instructions, inner ones too.
    Instructions,
    /// One row for each line that an instruction wrote.
    Logs,
    /// One row for each account whose lamports a transaction changed.
    Balances,
    /// One row for each token account that a transaction listed.
    TokenBalances,
    /// One row for each reward of a block.
    Rewards,
}

impl Table {
    /// Every table.
    pub const ALL: [Self; 7] = [
        Self::Blocks,
        Self::Transactions,
        Self::Instructions,
        Self::Logs,
        Self::Balances,
        Self::TokenBalances,
        Self::Rewards,
    ];

    /// The name in SQL.
    pub fn name(self) -> &'static str {
        match self {
            Self::Blocks => "blocks",
            Self::Transactions => "transactions",
            Self::Instructions => "instructions",
            Self::Logs => "logs",
            Self::Balances => "balances",
            Self::TokenBalances => "token_balances",
            Self::Rewards => "rewards",
        }
    }

    /// The columns that identify a row, and that rows are stored in the order of.
    pub fn key(self) -> &'static [&'static str] {
        match self {
            Self::Blocks => &["slot"],
            Self::Transactions => &["slot", "tx_index"],
            Self::Instructions => &["slot", "tx_index", "ordinal"],
            Self::Logs => &["slot", "tx_index", "log_index"],
            Self::Balances | Self::TokenBalances => &["slot", "tx_index", "account_index"],
            Self::Rewards => &["slot", "reward_index"],
        }
    }

    /// The columns whose every value leads to its row's transaction in the [index](crate::mentions).
    pub fn indexed(self) -> &'static [&'static str] {
        match self {
            Self::Blocks | Self::Rewards => &[],
            Self::Transactions => &["signature", "cosignatures", "fee_payer", "accounts"],
            Self::Instructions => &["signature", "program_id", "accounts"],
            Self::Logs => &["program_id"],
            Self::Balances => &["account"],
            Self::TokenBalances => &["account", "pre_owner", "post_owner", "pre_mint", "post_mint"],
        }
    }

    /// The table and column that say how many rows this one should have.
    pub fn counted_by(self) -> Option<(Self, &'static str)> {
        match self {
            Self::Blocks | Self::Transactions => None,
            Self::Instructions => Some((Self::Transactions, "instruction_count")),
            Self::Logs => Some((Self::Transactions, "log_count")),
            Self::Balances => Some((Self::Transactions, "balance_count")),
            Self::TokenBalances => Some((Self::Transactions, "token_balance_count")),
            Self::Rewards => Some((Self::Blocks, "reward_count")),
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
        // The first name joins to the other tables, and the second is that of the live feed.
        let [tx_index, transaction_index] =
            ["tx_index", "transaction_index"].map(|name| required(name, UInt32));
        match self {
            Self::Blocks => vec![
                required("blockhash", Utf8),
                required("parent_slot", UInt64),
                required("parent_hash", Utf8),
                optional("block_height", UInt64),
                optional("leader", Utf8),
                required("transaction_count", UInt32),
                optional("vote_count", UInt32),
                required("reward_count", UInt32),
            ],
            Self::Transactions => vec![
                tx_index,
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
                required("is_vote", Boolean),
                required("instruction_count", UInt32),
                required("log_count", UInt32),
                required("balance_count", UInt32),
                required("token_balance_count", UInt32),
                list("pre_balances", UInt64),
                optional("return_program_id", Utf8),
                optional("return_data", Binary),
                optional("dropped_logs", Boolean),
                optional("frames", Binary),
                optional("malformed", Utf8),
                optional("raw", Binary),
            ],
            Self::Instructions => vec![
                tx_index,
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
            Self::Logs => vec![
                tx_index,
                transaction_index,
                required("log_index", UInt32),
                required("ordinal", UInt32),
                list("instruction_address", UInt32),
                required("program_id", Utf8),
                required("kind", Utf8),
                required("message", Utf8),
            ],
            Self::Balances => vec![
                tx_index,
                transaction_index,
                required("account_index", UInt32),
                required("account", Utf8),
                required("pre", UInt64),
                required("post", UInt64),
            ],
            Self::TokenBalances => {
                let side = |side: &str| {
                    let columns = [
                        ("mint", Utf8),
                        ("owner", Utf8),
                        ("program_id", Utf8),
                        ("decimals", UInt32),
                        ("amount", UInt64),
                    ];
                    columns.map(|(name, kind)| optional(&format!("{side}_{name}"), kind))
                };
                let account = [required("account_index", UInt32), required("account", Utf8)];
                [&[tx_index, transaction_index][..], &account, &side("pre"), &side("post")].concat()
            }
            Self::Rewards => vec![
                required("reward_index", UInt32),
                required("pubkey", Utf8),
                required("lamports", Int64),
                required("post_balance", UInt64),
                optional("reward_type", Utf8),
                optional("commission", UInt8),
            ],
        }
    }
}

/// The same columns, with all of their text in the type `text`.
pub fn with_text(schema: &Schema, text: DataType) -> SchemaRef {
    fn retype(field: &Field, text: &DataType) -> Field {
        field.clone().with_data_type(match field.data_type() {
            Utf8 | DataType::Utf8View => text.clone(),
            DataType::Dictionary(_, values) if values.is_string() => text.clone(),
            DataType::List(item) => DataType::List(retype(item, text).into()),
            other => other.clone(),
        })
    }
    Arc::new(Schema::new(
        schema.fields().iter().map(|field| retype(field, &text)).collect::<Vec<_>>(),
    ))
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
#[derive(Debug, PartialEq)]
pub struct BlockRows {
    tables: [RecordBatch; Table::ALL.len()],
    mentions: Mentions,
    size: usize,
}

impl BlockRows {
    /// From each table's rows, in the order of [`Table::ALL`].
    pub fn new(tables: [RecordBatch; Table::ALL.len()]) -> Self {
        let mentions = Mentions::of(|table| &tables[table as usize]);
        let size = tables.iter().map(RecordBatch::get_array_memory_size).sum::<usize>();
        Self { size: size + size_of_val(mentions.all()), tables, mentions }
    }

    /// Their part of the index.
    pub fn mentions(&self) -> &Mentions {
        &self.mentions
    }

    /// Whether they are of a block that is new to history, and do not top up an earlier copy.
    pub fn is_whole(&self) -> bool {
        self[Table::Blocks].num_rows() > 0
    }

    /// The memory that they hold, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Index<Table> for BlockRows {
    type Output = RecordBatch;

    fn index(&self, table: Table) -> &RecordBatch {
        &self.tables[table as usize]
    }
}
