//! Each table's columns.

use arrow::datatypes::DataType::{Binary, Boolean, Float64, Int64, UInt8, UInt32, UInt64, Utf8};
use arrow::datatypes::{DataType, Field, TimeUnit};

use super::Table;

impl Table {
    pub(super) fn columns(self) -> Vec<Field> {
        // Parquet has no timestamp in seconds.
        let time = DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into()));
        [vec![required("slot", UInt64), optional("block_time", time)], self.own_columns()].concat()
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
                list("cosigners", Utf8),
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
                optional("failure_log", Utf8),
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
                required("is_top_level", Boolean),
                required("account_count", UInt32),
                required("transaction_fee", UInt64),
                required("transaction_compute_units", UInt64),
                optional("transaction_error", Utf8),
                optional("protocol", Utf8),
                optional("name", Utf8),
                optional("args", Utf8),
                optional("decoded", Utf8),
                optional("instruction_type", Utf8),
                required("firsts", UInt8),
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
            Self::Events => vec![
                tx_index,
                required("event_index", UInt32),
                required("ordinal", UInt32),
                required("signature", Utf8),
                optional("success", Boolean),
                required("program_id", Utf8),
                required("protocol", Utf8),
                required("name", Utf8),
                optional("args", Utf8),
                required("decoded", Utf8),
            ],
            Self::Transfers => vec![
                tx_index,
                required("transfer_index", UInt32),
                optional("ordinal", UInt32),
                required("signature", Utf8),
                required("kind", Utf8),
                optional("source", Utf8),
                optional("destination", Utf8),
                optional("source_owner", Utf8),
                optional("destination_owner", Utf8),
                optional("mint", Utf8),
                required("amount", UInt64),
                optional("decimals", UInt32),
            ],
            Self::Swaps => vec![
                tx_index,
                required("swap_index", UInt32),
                required("ordinal", UInt32),
                list("path", UInt32),
                required("signature", Utf8),
                required("program_id", Utf8),
                required("protocol", Utf8),
                optional("pool", Utf8),
                required("trader", Utf8),
                required("fee_payer", Utf8),
                optional("router", Utf8),
                optional("mint_in", Utf8),
                optional("amount_in", UInt64),
                optional("decimals_in", UInt32),
                optional("mint_out", Utf8),
                optional("amount_out", UInt64),
                optional("decimals_out", UInt32),
                optional("base_mint", Utf8),
                optional("base_amount", UInt64),
                optional("base_decimals", UInt32),
                optional("quote_mint", Utf8),
                optional("quote_amount", UInt64),
                optional("quote_decimals", UInt32),
                optional("side", Utf8),
                optional("price", Float64),
                optional("fee", UInt64),
                optional("fee_apart", UInt64),
                optional("fee_mint", Utf8),
                optional("incomplete", Utf8),
            ],
            Self::TokenChanges => vec![
                tx_index,
                required("ordinal", UInt32),
                required("signature", Utf8),
                optional("mint", Utf8),
                optional("metadata", Utf8),
                required("is_new", Boolean),
                optional("creator", Utf8),
                optional("launchpad", Utf8),
                optional("token_program", Utf8),
                optional("decimals", UInt32),
                optional("name", Utf8),
                optional("symbol", Utf8),
                optional("uri", Utf8),
            ],
            Self::PoolCreations => vec![
                tx_index,
                required("ordinal", UInt32),
                required("signature", Utf8),
                required("program_id", Utf8),
                required("protocol", Utf8),
                required("pool", Utf8),
                required("creator", Utf8),
                required("base_mint", Utf8),
                required("quote_mint", Utf8),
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
