//! What the index of signatures and accounts is made of.
//!
//! There is one index, from the hash of a signature or an address to the transactions that mention
//! it, each with the number of its instructions that the address [receives](crate::receivers).
//! Hashes can collide, so whoever uses it still compares the rows that it leads to.

use arrow::array::RecordBatch;
use foldhash::HashMap;
use twox_hash::XxHash64;

use crate::Slot;
use crate::receivers::Owners;
use crate::rows::{Cells, tx_indexes};
use crate::tables::Table;

/// The hash of a signature's or an address's text.
pub type Key = u64;

/// A transaction's slot, and its index in the block.
pub type Position = (Slot, u32);

/// A transaction that a key leads to, and how many of its instructions the key's address receives.
pub type Lead = (Position, u32);

/// The columns that are hashed. All other indexed columns repeat what is in these.
const HASHED: [(Table, &[&str]); 4] = [
    (Table::Transactions, &["signature", "cosignatures", "accounts"]),
    (Table::TokenBalances, &["pre_owner", "post_owner", "pre_mint", "post_mint"]),
    (Table::Transfers, &["source_owner", "destination_owner", "mint"]),
    (Table::Swaps, &["mint_in", "mint_out"]),
];

/// A transaction that could not be read in full may concern anyone, and is filed under this text.
pub const MALFORMED: &str = "malformed";
/// Every transaction is filed under this text, which receives all of its instructions.
pub const EVERY: &str = "every";

/// The key of some base58 text. Stored indexes depend on it.
pub fn key_of(text: &str) -> Key {
    // 48 bits make a false lead rare among ten billion keys, and take less room.
    XxHash64::oneshot(0, text.as_bytes()) >> 16
}

/// One block's part of the index: keys, the indexes of their transactions, and how many instructions
/// of those they receive, in order.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Mentions(Box<[(Key, u32, u32)]>);

impl Mentions {
    /// From the rows of one block.
    pub fn of<'a>(rows: impl Fn(Table) -> &'a RecordBatch) -> Self {
        let cells = |table: Table, name: &str| Cells(&rows(table)[name]);
        let hashed = HASHED.map(|(table, names)| {
            (table, Vec::from_iter(names.iter().map(|name| cells(table, name))))
        });
        let [programs, accounts] =
            ["program_id", "accounts"].map(|name| cells(Table::Instructions, name));
        let malformed = cells(Table::Transactions, "malformed");
        // For each table, the indexes of its rows and how many of those are done.
        let tables = HASHED.map(|(table, _)| table).into_iter().chain([Table::Instructions]);
        let mut left: [(&[u32], usize); Table::ALL.len()] = Default::default();
        tables.for_each(|table| left[table as usize].0 = tx_indexes(rows(table)));

        // Wide integers sort faster than tuples.
        let mut packed: Vec<u128> = Vec::new();
        // For each text, the instructions that it receives and the row of the last.
        let mut counts = HashMap::<&str, (u32, Option<usize>)>::default();
        while let Some(&index) = left.iter().filter_map(|(all, done)| all.get(*done)).min() {
            let spans = left.each_mut().map(|(all, done)| {
                let start = *done;
                *done += all[start..].iter().take_while(|&&own| own == index).count();
                start..*done
            });
            let span = |table: Table| spans[table as usize].clone();
            let mut add = |text: &'a str| _ = counts.entry(text).or_default();
            for (table, columns) in &hashed {
                for column in columns {
                    match column.0.data_type().is_nested() {
                        true => span(*table).flat_map(|row| column.texts(row)).for_each(&mut add),
                        false => span(*table).flat_map(|row| column.text(row)).for_each(&mut add),
                    }
                }
            }
            span(Table::Transactions)
                .flat_map(|row| malformed.text(row))
                .for_each(|_| add(MALFORMED));
            let owners = Owners::new(rows(Table::TokenBalances), span(Table::TokenBalances));
            for row in span(Table::Instructions) {
                owners.visit(programs.text(row).unwrap_or_default(), accounts.texts(row), |text| {
                    let (count, last) = counts.entry(text).or_default();
                    *count += u32::from(last.replace(row) != Some(row));
                });
            }
            counts.insert(EVERY, (span(Table::Instructions).len() as u32, None));
            packed.extend(counts.drain().map(|(text, (count, _))| {
                u128::from(key_of(text)) << 64 | u128::from(index) << 32 | u128::from(count)
            }));
        }
        packed.sort_unstable();
        let unpack = |packed: u128| ((packed >> 64) as Key, (packed >> 32) as u32, packed as u32);
        Self(packed.into_iter().map(unpack).collect())
    }

    /// All of them, in order.
    pub fn all(&self) -> &[(Key, u32, u32)] {
        &self.0
    }

    /// The indexes of the transactions that may mention any of `keys`, in order, each with the most
    /// instructions that one of those receives.
    pub fn find(&self, keys: &[Key]) -> Vec<(u32, u32)> {
        let of_key = |&key: &Key| {
            let rest = &self.0[self.0.partition_point(|entry| entry.0 < key)..];
            rest.iter().take_while(move |entry| entry.0 == key).map(|entry| (entry.1, entry.2))
        };
        let mut found: Vec<_> = keys.iter().flat_map(of_key).collect();
        found.sort_unstable_by_key(|&(index, count)| (index, !count));
        found.dedup_by_key(|(index, _)| *index);
        found
    }
}
