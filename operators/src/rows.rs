//! Turns a block into rows of the tables.
//!
//! Votes are counted and left out. A malformed transaction gets a row that holds its bytes and the
//! cause, and stops nothing.

use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, BinaryBuilder, BooleanBuilder, ListArray, RecordBatch, StringArray,
    StringBuilder, TimestampMillisecondArray, UInt8Builder, UInt32Array, UInt32Builder,
    UInt64Array, UInt64Builder,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::Field;
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_chain::transaction::{Budget, Lookup, Malformed, Version, signature_of};
use slotflow_chain::{Block, BlockHeader, RawTransaction, Transaction, base58};

use crate::address_book::AddressBook;

/// Up to the year 2286, which both stores can hold. Anything else is not a block time.
const BLOCK_TIMES: std::ops::Range<i64> = 0..10_000_000_000;

/// Builds rows, reusing its caches from block to block.
#[derive(Default)]
pub struct RowBuilder {
    book: AddressBook,
    scratch: Vec<u8>,
}

impl RowBuilder {
    /// The rows of `block`.
    pub fn build(&mut self, block: &Block) -> BlockRows {
        let (mut transactions, mut instructions) =
            (Transactions::default(), Instructions::default());
        let mut votes = block.omitted.votes;
        for raw in &block.transactions {
            match Transaction::parse(&raw.bytes) {
                Ok(transaction) if transaction.is_vote() => votes = votes.map(|votes| votes + 1),
                Ok(transaction) => {
                    self.book.open(&transaction);
                    let signature = base58::encode(transaction.outline.signatures[0]);
                    transactions.push(self, raw, &signature, Ok(&transaction));
                    instructions.push(&mut self.book, raw.index, &signature, &transaction);
                }
                Err(why) => {
                    let signature = signature_of(&raw.bytes).map(|bytes| base58::encode(bytes));
                    transactions.push(self, raw, &signature.unwrap_or_default(), Err(why));
                }
            }
        }
        let header = &block.header;
        let block_rows = usize::from(!block.omitted.already_stored);
        BlockRows([
            batch(Table::Blocks, header, block_columns(header, votes)).slice(0, block_rows),
            batch(Table::Transactions, header, transactions.finish()),
            batch(Table::Instructions, header, instructions.finish()),
        ])
    }

    fn base58(&mut self, bytes: &[u8]) -> &[u8] {
        self.scratch.clear();
        base58::encode_into(bytes, &mut self.scratch);
        &self.scratch
    }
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
    ]
}

/// Declares a table's own columns, in the order of its schema.
macro_rules! columns {
    ($name:ident { $($column:ident: $builder:ty,)* }) => {
        #[derive(Default)]
        struct $name { $($column: $builder,)* }

        impl $name {
            fn finish(mut self) -> Vec<ArrayRef> {
                vec![$(Arc::new(self.$column.finish()),)*]
            }
        }
    };
}

columns!(Transactions {
    tx_index: UInt32Builder,
    signature: StringBuilder,
    fee_payer: Base58Column,
    success: BooleanBuilder,
    error: StringBuilder,
    fee: UInt64Builder,
    compute_units: UInt64Builder,
    cost_units: UInt64Builder,
    version: StringBuilder,
    cosignatures: Lists<Base58Column>,
    accounts: Lists<Base58Column>,
    loaded_writable_count: UInt32Builder,
    loaded_readonly_count: UInt32Builder,
    lookups: StringBuilder,
    required_signatures: UInt8Builder,
    readonly_signed_accounts: UInt8Builder,
    readonly_unsigned_accounts: UInt8Builder,
    recent_blockhash: Base58Column,
    v1_priority_fee: UInt64Builder,
    v1_compute_unit_limit: UInt64Builder,
    v1_loaded_accounts_data_size_limit: UInt64Builder,
    v1_heap_size: UInt64Builder,
    malformed: StringBuilder,
    raw: BinaryBuilder,
});

impl Transactions {
    fn push(
        &mut self,
        builder: &mut RowBuilder,
        raw: &RawTransaction,
        signature: &str,
        parsed: Result<&Transaction<'_>, Malformed>,
    ) {
        self.tx_index.append_value(raw.index);
        self.signature.append_option(Some(signature).filter(|text| !text.is_empty()));
        let outline = parsed.ok().map(|transaction| &transaction.outline);
        if let Ok(transaction) = parsed {
            for cosignature in &transaction.outline.signatures[1..] {
                self.cosignatures.items.0.append_value(builder.base58(*cosignature));
            }
            for account in 0..transaction.outline.accounts.len() {
                self.accounts.items.0.append_value(builder.book.text(transaction, account).bare());
            }
        }
        self.cosignatures.close_row();
        self.accounts.close_row();
        self.fee_payer.0.append_option(parsed.ok().map(|tx| builder.book.text(tx, 0).bare()));
        self.recent_blockhash.0.append_option(outline.map(|o| builder.base58(o.recent_blockhash)));
        self.version.append_option(outline.map(|o| o.version.name()));
        let lookups = outline.map(|outline| &outline.lookups).filter(|lookups| !lookups.is_empty());
        self.lookups.append_option(lookups.map(|lookups| lookups_json(lookups)));
        let count = |count: Option<u64>| u8::try_from(count?).ok();
        self.required_signatures.append_option(count(outline.map(|o| o.required_signatures)));
        self.readonly_signed_accounts
            .append_option(count(outline.map(|o| o.readonly_signed_accounts)));
        self.readonly_unsigned_accounts
            .append_option(count(outline.map(|o| o.readonly_unsigned_accounts)));

        let budget = match outline.map(|outline| outline.version) {
            Some(Version::V1(budget)) => budget,
            _ => Budget::default(),
        };
        self.v1_priority_fee.append_option(budget.priority_fee);
        self.v1_compute_unit_limit.append_option(budget.compute_unit_limit);
        self.v1_loaded_accounts_data_size_limit
            .append_option(budget.loaded_accounts_data_size_limit);
        self.v1_heap_size.append_option(budget.heap_size);

        let meta = outline.filter(|outline| outline.has_meta);
        self.success.append_option(meta.map(|meta| meta.failure.is_none()));
        self.error.append_option(meta.and_then(|meta| meta.failure).map(|failure| failure.json()));
        self.fee.append_option(meta.map(|meta| meta.fee));
        self.compute_units.append_option(meta.and_then(|meta| meta.compute_units));
        self.cost_units.append_option(meta.and_then(|meta| meta.cost_units));
        self.loaded_writable_count
            .append_option(meta.map(|meta| meta.loaded_writable().len() as u32));
        self.loaded_readonly_count
            .append_option(meta.map(|meta| meta.loaded_readonly().len() as u32));

        let fault = parsed.err().or(meta.is_none().then_some(Malformed::NO_META));
        self.malformed.append_option(fault.map(|why| why.to_string()));
        self.raw.append_option(fault.map(|_| &raw.bytes));
    }
}

fn lookups_json(lookups: &[Lookup<'_>]) -> String {
    #[derive(serde::Serialize)]
    struct Entry<'a> {
        table: String,
        writable: &'a [u8],
        readonly: &'a [u8],
    }
    let entries = lookups.iter().map(|&Lookup { table, writable, readonly }| Entry {
        table: base58::encode(table),
        writable,
        readonly,
    });
    serde_json::to_string(&entries.collect::<Vec<_>>()).expect("plain data")
}

columns!(Instructions {
    tx_index: UInt32Builder,
    ordinal: UInt32Builder,
    path: Lists<UInt32Builder>,
    signature: StringBuilder,
    program_id: Base58Column,
    accounts: Lists<Base58Column>,
    data: BinaryBuilder,
    success: BooleanBuilder,
    error: StringBuilder,
    compute_units: UInt64Builder,
    first_of_program: BooleanBuilder,
});

impl Instructions {
    fn push(
        &mut self,
        book: &mut AddressBook,
        index: u32,
        signature: &str,
        transaction: &Transaction<'_>,
    ) {
        let outline = &transaction.outline;
        let success = outline.has_meta.then_some(outline.failure.is_none());
        let outcomes = book.trace(transaction).outcomes;
        let mut programs = Vec::new();
        for (ordinal, (instruction, outcome)) in
            transaction.instructions.iter().zip(outcomes).enumerate()
        {
            self.tx_index.append_value(index);
            self.ordinal.append_value(ordinal as u32);
            transaction.visit_path(ordinal, &mut |step| self.path.items.append_value(step));
            self.path.close_row();
            self.signature.append_value(signature);
            self.program_id.0.append_value(book.text(transaction, instruction.program).bare());
            for &account in instruction.accounts {
                self.accounts.items.0.append_value(book.text(transaction, account.into()).bare());
            }
            self.accounts.close_row();
            self.data.append_option(instruction.data);
            self.success.append_option(success);
            self.error.append_option(outcome.error.as_deref().map(String::from_utf8_lossy));
            self.compute_units.append_option(outcome.compute_units);

            let program = transaction.account(instruction.program);
            let is_first = !programs.contains(&program);
            programs.extend(is_first.then_some(program));
            self.first_of_program.append_value(is_first);
        }
    }
}

/// Text that is appended as bytes and checked once, for the whole column.
#[derive(Default)]
struct Base58Column(BinaryBuilder);

impl Base58Column {
    fn finish(&mut self) -> StringArray {
        StringArray::try_from_binary(self.0.finish()).expect("base58 is ASCII")
    }
}

trait Items: Default {
    fn count(&self) -> usize;
    fn finish_items(&mut self) -> ArrayRef;
}

impl Items for Base58Column {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn finish_items(&mut self) -> ArrayRef {
        Arc::new(self.finish())
    }
}

impl Items for UInt32Builder {
    fn count(&self) -> usize {
        self.len()
    }

    fn finish_items(&mut self) -> ArrayRef {
        Arc::new(self.finish())
    }
}

/// A column of lists.
#[derive(Default)]
struct Lists<T> {
    items: T,
    ends: Vec<i32>,
}

impl<T: Items> Lists<T> {
    fn close_row(&mut self) {
        self.ends.push(self.items.count() as i32);
    }

    fn finish(&mut self) -> ListArray {
        let items = self.items.finish_items();
        let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        let offsets = OffsetBuffer::new([0].into_iter().chain(self.ends.drain(..)).collect());
        ListArray::new(field, offsets, items, None)
    }
}
