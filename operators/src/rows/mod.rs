//! Turns a block into rows of the tables, and rows back into the block.
//!
//! A malformed transaction gets a row that holds its bytes and the cause, and stops nothing.

mod columns;
mod decoded;
pub mod etl;
mod frames;
mod parts;
mod rebuild;
mod records;
mod transactions;

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMillisecondArray, UInt8Array,
    UInt32Array, UInt64Array,
};
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::transaction::Trace;
use slotflow_chain::{
    Block, BlockHeader, Filter, Omitted, RawTransaction, Reward, Transaction, base58,
};

use self::columns::Finish;
pub(crate) use self::frames::number;
use self::parts::{Balances, Instructions, Logs, TokenBalances};
pub use self::rebuild::{Damaged, rebuild};
use self::transactions::Transactions;
use crate::address_book::AddressBook;
use crate::decode::events::Events;
use crate::decode::{Program, Registry};
use crate::effects::{Call, Context, Ledger};
use crate::json::Json;

/// Up to the year 2286, which both stores can hold. Anything else is not a block time.
const BLOCK_TIMES: std::ops::Range<i64> = 0..10_000_000_000;

/// A transaction on its way into the tables.
struct Subject<'a, 'b> {
    index: u32,
    transaction: &'b Transaction<'a>,
    signature: &'b [u8],
    trace: Trace<'a>,
    book: &'b mut AddressBook,
    /// That of each instruction, if it can be decoded.
    programs: &'b [Option<&'b Program>],
    events: &'b Events,
    /// These two are empty unless it succeeded.
    ledger: &'b Ledger,
    calls: &'b [Call<'a>],
    json: &'b mut Json,
}

impl Subject<'_, '_> {
    #[inline(always)]
    fn account(&mut self, account: usize) -> &[u8] {
        self.book.text(self.transaction, account).bare()
    }

    fn context(&mut self) -> Context<'_> {
        let Self { transaction, ledger, events, book, json, .. } = self;
        Context { transaction, ledger, events, book, json }
    }
}

/// Builds rows, reusing its caches from block to block.
#[derive(Default)]
pub struct RowBuilder {
    book: AddressBook,
    signature: Vec<u8>,
    gathered: Events,
    ledger: Ledger,
    json: Json,
    transactions: Transactions,
    instructions: Instructions,
    logs: Logs,
    balances: Balances,
    token_balances: TokenBalances,
    events: decoded::Events,
    transfers: decoded::Transfers,
    swaps: decoded::Swaps,
    token_changes: decoded::TokenChanges,
    pool_creations: decoded::PoolCreations,
}

impl RowBuilder {
    /// The rows of `block` that history keeps and does not have yet.
    pub fn build(&mut self, block: &Block, registry: &Registry) -> BlockRows {
        let Block { header, omitted, .. } = block;
        let mut votes = omitted.votes;
        for raw in &block.transactions {
            match Transaction::parse(&raw.bytes) {
                Ok(transaction) => {
                    votes = votes.map(|votes| votes + u32::from(transaction.is_vote()));
                    self.push(raw, &transaction, omitted, registry);
                }
                Err(_) if omitted.already_stored.iter().any(|earlier| earlier.takes(raw)) => {}
                Err(why) => self.transactions.push_malformed(raw, why),
            }
        }
        let is_new = |table: Table| {
            let has = |filter: &Arc<Filter>| filter.keep.has(table);
            has(&omitted.filter) && !omitted.already_stored.iter().any(has)
        };
        let rewards = if is_new(Table::Rewards) { &header.rewards[..] } else { &[] };
        let tables = Table::ALL.map(|table| {
            let rows = match table {
                Table::Blocks => {
                    let row = batch(table, header, block_columns(header, votes));
                    return row.slice(0, is_new(table).into());
                }
                Table::Transactions => self.transactions.finish(),
                Table::Instructions => self.instructions.finish(),
                Table::Logs => self.logs.finish(),
                Table::Balances => self.balances.finish(),
                Table::TokenBalances => self.token_balances.finish(),
                Table::Rewards => reward_columns(rewards),
                Table::Events => self.events.finish(),
                Table::Transfers => self.transfers.finish(),
                Table::Swaps => self.swaps.finish(),
                Table::TokenChanges => self.token_changes.finish(),
                Table::PoolCreations => self.pool_creations.finish(),
            };
            batch(table, header, rows)
        });
        BlockRows::new(tables, registry.version)
    }

    fn push(
        &mut self,
        raw: &RawTransaction,
        transaction: &Transaction<'_>,
        omitted: &Omitted,
        registry: &Registry,
    ) {
        let keep = &omitted.filter.keep;
        if !keep.takes(transaction) {
            return;
        }
        let took = |earlier: &&Arc<Filter>| earlier.takes(raw) && earlier.keep.takes(transaction);
        let earlier: Vec<_> = omitted.already_stored.iter().filter(took).collect();
        let is_new =
            |table: Table| keep.has(table) && !earlier.iter().any(|other| other.keep.has(table));

        self.book.open(transaction);
        self.signature.clear();
        base58::encode_into(transaction.outline.signatures[0], &mut self.signature);
        let trace = self.book.trace(transaction);
        let ordinals = 0..transaction.instructions.len();
        let programs: Vec<_> =
            ordinals.map(|at| registry.program(transaction.program(at))).collect();
        let mut calls = Vec::new();
        self.ledger.transfers.clear();
        if transaction.outline.has_meta && transaction.outline.failure.is_none() {
            calls = Call::all_in(transaction, &programs);
            if is_new(Table::Transfers) || is_new(Table::Swaps) {
                self.ledger.follow(transaction, &mut self.book);
            }
        }
        if [Table::Events, Table::Swaps, Table::PoolCreations].into_iter().any(is_new) {
            self.gathered.gather(transaction, &trace, &programs);
        }
        let subject = &mut Subject {
            index: raw.index,
            transaction,
            signature: &self.signature,
            trace,
            book: &mut self.book,
            programs: &programs,
            events: &self.gathered,
            ledger: &self.ledger,
            calls: &calls,
            json: &mut self.json,
        };
        for table in Table::ALL.into_iter().filter(|&table| is_new(table)) {
            match table {
                Table::Transactions => self.transactions.push(raw, subject),
                Table::Instructions => self.instructions.push(subject),
                Table::Logs => self.logs.push(subject),
                Table::Balances => self.balances.push(subject),
                Table::TokenBalances => self.token_balances.push(subject),
                Table::Events => self.events.push(subject),
                Table::Transfers => self.transfers.push(subject),
                Table::Swaps => self.swaps.push(subject),
                Table::TokenChanges => self.token_changes.push(subject),
                Table::PoolCreations => self.pool_creations.push(subject),
                Table::Blocks | Table::Rewards => {}
            }
        }
    }
}

/// The block without the transactions that history does not keep. It gives the same rows.
pub fn kept_part(block: &Arc<Block>) -> Arc<Block> {
    let keep = &block.omitted.filter.keep;
    if keep.takes_any_account() {
        return block.clone();
    }
    let mut part = Block::clone(block);
    part.transactions.retain(|raw| {
        let parsed = Transaction::parse(&raw.bytes).ok();
        parsed.is_none_or(|transaction| transaction.is_vote() || keep.takes(&transaction))
    });
    Arc::new(part)
}

fn batch(table: Table, header: &BlockHeader, own_columns: Vec<ArrayRef>) -> RecordBatch {
    let rows = own_columns[0].len();
    let time = match header.time.filter(|seconds| BLOCK_TIMES.contains(seconds)) {
        Some(seconds) => TimestampMillisecondArray::from_value(seconds * 1000, rows),
        None => TimestampMillisecondArray::new_null(rows),
    };
    let slot = UInt64Array::from_value(header.slot, rows);
    let mut columns: Vec<ArrayRef> = vec![Arc::new(slot), Arc::new(time.with_timezone("UTC"))];
    columns.extend(own_columns);
    RecordBatch::try_new(table.schema(), columns).expect("the columns follow the schema")
}

fn block_columns(header: &BlockHeader, votes: Option<u32>) -> Vec<ArrayRef> {
    vec![
        Arc::new(StringArray::from(vec![&*header.hash])),
        Arc::new(UInt64Array::from(vec![header.parent_slot])),
        Arc::new(StringArray::from(vec![&*header.parent_hash])),
        Arc::new(UInt64Array::from(vec![header.height])),
        Arc::new(StringArray::from(vec![header.leader()])),
        Arc::new(UInt32Array::from(vec![header.transaction_count])),
        Arc::new(UInt32Array::from(vec![votes])),
        Arc::new(UInt32Array::from(vec![header.rewards.len() as u32])),
    ]
}

fn reward_columns(rewards: &[Reward]) -> Vec<ArrayRef> {
    let all = || rewards.iter();
    vec![
        Arc::new(UInt32Array::from_iter_values(0..rewards.len() as u32)),
        Arc::new(StringArray::from_iter_values(all().map(|reward| &reward.pubkey))),
        Arc::new(Int64Array::from_iter_values(all().map(|reward| reward.lamports))),
        Arc::new(UInt64Array::from_iter_values(all().map(|reward| reward.post_balance))),
        Arc::new(StringArray::from_iter(all().map(|reward| Some(reward.kind?.name())))),
        Arc::new(UInt8Array::from_iter(all().map(|reward| reward.commission))),
    ]
}
