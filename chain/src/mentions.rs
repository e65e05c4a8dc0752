//! What the index of signatures and accounts is made of.
//!
//! There is one index, from the hash of a signature or an address to the transactions that mention
//! it. Hashes can collide, so whoever uses it still compares the rows that it leads to.

use arrow::array::{AsArray, RecordBatch, StringArray};
use twox_hash::XxHash64;

use crate::Slot;
use crate::rows::tx_indexes;
use crate::tables::Table;

/// The hash of a signature's or an address's text.
pub type Key = u64;

/// A transaction's slot, and its index in the block.
pub type Position = (Slot, u32);

/// The columns that are hashed. All other indexed columns repeat what is in these.
const HASHED: [(Table, &[&str]); 4] = [
    (Table::Transactions, &["signature", "cosignatures", "accounts"]),
    (Table::TokenBalances, &["pre_owner", "post_owner", "pre_mint", "post_mint"]),
    (Table::Transfers, &["source_owner", "destination_owner", "mint"]),
    (Table::Swaps, &["mint_in", "mint_out"]),
];

/// A transaction that could not be read in full may concern anyone, and is filed under this text.
pub const MALFORMED: &str = "malformed";

/// The key of some base58 text. Stored indexes depend on it.
pub fn key_of(text: &str) -> Key {
    // 48 bits make a false lead rare among ten billion keys, and take less room.
    XxHash64::oneshot(0, text.as_bytes()) >> 16
}

/// One block's part of the index: keys with the indexes of their transactions, in order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mentions(Box<[(Key, u32)]>);

impl Mentions {
    /// From the rows of one block.
    pub fn of<'a>(rows: impl Fn(Table) -> &'a RecordBatch) -> Self {
        // Wide integers sort faster than pairs.
        let mut packed: Vec<u128> = Vec::new();
        let mut add = |text: &str, index: u32| {
            packed.push(u128::from(key_of(text)) << 32 | u128::from(index))
        };
        for (table, columns) in HASHED {
            let rows = rows(table);
            let indexes = tx_indexes(rows);
            for column in columns.iter().map(|&name| &rows[name]) {
                let Some(lists) = column.as_list_opt::<i32>() else {
                    let texts = column.as_string::<i32>().iter().zip(indexes);
                    texts.for_each(|(text, &index)| text.into_iter().for_each(|t| add(t, index)));
                    continue;
                };
                let texts: &StringArray = lists.values().as_string();
                for (ends, &index) in lists.value_offsets().windows(2).zip(indexes) {
                    (ends[0]..ends[1]).for_each(|item| add(texts.value(item as usize), index));
                }
            }
        }
        let transactions = rows(Table::Transactions);
        let causes =
            transactions["malformed"].as_string::<i32>().iter().zip(tx_indexes(transactions));
        causes.filter(|(cause, _)| cause.is_some()).for_each(|(_, &index)| add(MALFORMED, index));
        packed.sort_unstable();
        packed.dedup();
        Self(packed.into_iter().map(|pair| ((pair >> 32) as Key, pair as u32)).collect())
    }

    /// All of them, in order.
    pub fn all(&self) -> &[(Key, u32)] {
        &self.0
    }

    /// The indexes of the transactions that may mention any of `keys`, in order.
    pub fn find(&self, keys: &[Key]) -> Vec<u32> {
        let of_key = |&key: &Key| {
            let rest = &self.0[self.0.partition_point(|&(other, _)| other < key)..];
            rest.iter().take_while(move |&&(other, _)| other == key).map(|&(_, index)| index)
        };
        let mut indexes: Vec<u32> = keys.iter().flat_map(of_key).collect();
        indexes.sort_unstable();
        indexes.dedup();
        indexes
    }
}
