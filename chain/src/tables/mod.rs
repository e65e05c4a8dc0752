//! The tables' schemas: the one definition behind SQL, Parquet and ClickHouse.

mod columns;

use std::ops::Index;
use std::sync::{Arc, LazyLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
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
    /// One row for each event that a program emitted, if it can be decoded.
    Events,
    /// One row for each movement of SOL or of a token, in a successful transaction.
    Transfers,
    /// One row for each trade against one pool, in a successful transaction.
    Swaps,
    /// One row for each token that a transaction created or named.
    TokenChanges,
    /// One row for each pool that was created.
    PoolCreations,
}

impl Table {
    /// Those that an IDL can change.
    pub const OF_IDLS: [Self; 2] = [Self::Instructions, Self::Events];

    /// Every table.
    pub const ALL: [Self; 12] = [
        Self::Blocks,
        Self::Transactions,
        Self::Instructions,
        Self::Logs,
        Self::Balances,
        Self::TokenBalances,
        Self::Rewards,
        Self::Events,
        Self::Transfers,
        Self::Swaps,
        Self::TokenChanges,
        Self::PoolCreations,
    ];

    /// The tables that blocks are rebuilt from. They come first in [`Table::ALL`].
    pub const RAW: [Self; 7] = *Self::ALL.first_chunk().expect("there are more");

    /// The tables that have decoded columns, with the raw tables that those are made from.
    pub const DECODED: [(Self, &[Self]); 6] = {
        const EFFECTS: &[Table] =
            &[Table::Instructions, Table::Logs, Table::Balances, Table::TokenBalances];
        [
            (Self::Instructions, &[Self::Instructions]),
            (Self::Events, &[Self::Instructions, Self::Logs]),
            (Self::Transfers, EFFECTS),
            (Self::Swaps, EFFECTS),
            (Self::TokenChanges, EFFECTS),
            (Self::PoolCreations, EFFECTS),
        ]
    };

    /// Whether it is one of [`Table::DECODED`].
    pub fn is_decoded(self) -> bool {
        Self::DECODED.iter().any(|(table, _)| *table == self)
    }

    /// How many of its columns are not decoded. They come first.
    pub fn raw_columns(self) -> usize {
        match self {
            Self::Instructions => self.schema().index_of("protocol").expect("it is a column"),
            _ if self.is_decoded() => 0,
            _ => self.schema().fields().len(),
        }
    }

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
            Self::Events => "events",
            Self::Transfers => "transfers",
            Self::Swaps => "swaps",
            Self::TokenChanges => "token_changes",
            Self::PoolCreations => "pool_creations",
        }
    }

    /// The columns that identify a row, and that rows are stored in the order of.
    pub fn key(self) -> &'static [&'static str] {
        match self {
            Self::Blocks => &["slot"],
            Self::Transactions => &["slot", "tx_index"],
            Self::Instructions | Self::TokenChanges | Self::PoolCreations => {
                &["slot", "tx_index", "ordinal"]
            }
            Self::Logs => &["slot", "tx_index", "log_index"],
            Self::Balances | Self::TokenBalances => &["slot", "tx_index", "account_index"],
            Self::Rewards => &["slot", "reward_index"],
            Self::Events => &["slot", "tx_index", "event_index"],
            Self::Transfers => &["slot", "tx_index", "transfer_index"],
            Self::Swaps => &["slot", "tx_index", "swap_index"],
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
            Self::Events => &["signature", "program_id"],
            Self::Transfers => {
                &["signature", "source", "destination", "source_owner", "destination_owner", "mint"]
            }
            Self::Swaps => {
                &["signature", "pool", "trader", "fee_payer", "mint_in", "mint_out", "base_mint"]
            }
            Self::TokenChanges => &["signature", "mint", "creator"],
            Self::PoolCreations => &["signature", "pool", "creator"],
        }
    }

    /// The table and column that say how many rows this one should have.
    pub fn counted_by(self) -> Option<(Self, &'static str)> {
        match self {
            Self::Instructions => Some((Self::Transactions, "instruction_count")),
            Self::Logs => Some((Self::Transactions, "log_count")),
            Self::Balances => Some((Self::Transactions, "balance_count")),
            Self::TokenBalances => Some((Self::Transactions, "token_balance_count")),
            Self::Rewards => Some((Self::Blocks, "reward_count")),
            _ => None,
        }
    }

    /// The columns.
    pub fn schema(self) -> SchemaRef {
        static SCHEMAS: LazyLock<[SchemaRef; Table::ALL.len()]> =
            LazyLock::new(|| Table::ALL.map(|table| Arc::new(Schema::new(table.columns()))));
        SCHEMAS[self as usize].clone()
    }
}

/// The bit of `instructions.firsts` that is set in its transaction's first record of all, or of its
/// program, its type or both, and of those perhaps only the top-level ones.
pub const fn first_bit(of_program: bool, of_type: bool, of_top_level: bool) -> u8 {
    1 << (of_program as u8 + 2 * of_type as u8 + 4 * of_top_level as u8)
}

/// The same columns, with all of their text in the type `text`.
pub fn with_text(schema: &Schema, text: DataType) -> SchemaRef {
    fn retype(field: &Field, text: &DataType) -> Field {
        field.clone().with_data_type(match field.data_type() {
            DataType::Utf8 | DataType::Utf8View => text.clone(),
            DataType::Dictionary(_, values) if values.is_string() => text.clone(),
            DataType::List(item) => DataType::List(retype(item, text).into()),
            other => other.clone(),
        })
    }
    Arc::new(Schema::new(
        schema.fields().iter().map(|field| retype(field, &text)).collect::<Vec<_>>(),
    ))
}

/// The rows of one block, for every table.
#[derive(Debug, PartialEq)]
pub struct BlockRows {
    tables: [RecordBatch; Table::ALL.len()],
    mentions: Mentions,
    size: usize,
    /// Which set of decoders made them.
    pub decoding: u64,
}

impl BlockRows {
    /// From each table's rows, in the order of [`Table::ALL`].
    pub fn new(tables: [RecordBatch; Table::ALL.len()], decoding: u64) -> Self {
        let mentions = Mentions::of(|table| &tables[table as usize]);
        let size = tables.iter().map(RecordBatch::get_array_memory_size).sum::<usize>();
        Self { size: size + size_of_val(mentions.all()), tables, mentions, decoding }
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
