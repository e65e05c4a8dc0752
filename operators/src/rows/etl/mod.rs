//! A block as the tables of solana-etl. `docs/etl.md` says what each column means.

mod blocks;
mod transactions;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use slotflow_chain::transaction::Malformed;
use slotflow_chain::{Block, Transaction, base58};

use self::blocks::Totals;
use self::transactions::{Summary, Transactions};
use super::columns::{Finish, I64, Texts, U64, columns};
use crate::address_book::AddressBook;
use crate::effects::{Kind, Ledger};

/// A table that can be asked for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Task {
    Blocks,
    Transactions,
    Transfers,
}

columns!(Transfers {
    source: Texts,
    destination: Texts,
    mint: Texts,
    value: U64,
    scale: I64,
    transaction: Texts
});

/// Builds rows, reusing its caches from block to block.
#[derive(Default)]
pub struct EtlBuilder {
    book: AddressBook,
    ledger: Ledger,
    summary: Summary,
    transactions: Transactions,
    transfers: Transfers,
}

impl Task {
    /// Each of them.
    pub const ALL: [Self; 3] = [Self::Blocks, Self::Transactions, Self::Transfers];

    /// That of its table.
    pub fn name(self) -> &'static str {
        ["blocks", "transactions", "transfers"][self as usize]
    }
}

impl Transfers {
    fn push(
        &mut self,
        transaction: &Transaction<'_>,
        signature: &[u8],
        ledger: &Ledger,
        book: &mut AddressBook,
    ) {
        let of_lamports = ledger
            .transfers
            .iter()
            .filter(|it| matches!(it.kind, Kind::Sol | Kind::Fund | Kind::Close));
        for transfer in
            of_lamports.chain(ledger.transfers.iter().filter(|it| it.kind == Kind::Token))
        {
            for (party, column) in
                [(transfer.source, &mut self.source), (transfer.destination, &mut self.destination)]
            {
                column.0.push_option(party.map(|party| book.text(transaction, party.account)));
            }
            let token = ledger.token(transfer);
            match transfer.kind {
                Kind::Token => self.mint.0.push_option(token.mint),
                _ => self.mint.0.push("sol"),
            }
            self.value.push(transfer.amount);
            self.scale.push(token.decimals.map(i64::from));
            self.transaction.0.push(signature);
        }
    }
}

impl EtlBuilder {
    /// The rows of each of `tasks`, and the transactions that are left out because they cannot be
    /// read. `path` is the value of that column.
    pub fn build(
        &mut self,
        block: &Block,
        path: &str,
        tasks: &[Task],
    ) -> (Vec<RecordBatch>, Vec<(u32, Malformed)>) {
        let (mut totals, mut unread, mut signature) =
            (<[Totals<'_>; 2]>::default(), Vec::new(), Vec::new());
        let [has_blocks, has_transactions, has_transfers] =
            Task::ALL.map(|task| tasks.contains(&task));
        for raw in &block.transactions {
            let transaction = match Transaction::parse(&raw.bytes) {
                Ok(transaction) if transaction.outline.has_meta => transaction,
                other => {
                    unread.push((raw.index, other.err().unwrap_or(Malformed::NO_META)));
                    continue;
                }
            };
            let has_failed = transaction.outline.failure.is_some();
            self.book.open(&transaction);
            self.summary.read(&transaction, &mut self.book);
            signature.clear();
            base58::encode_into(transaction.outline.signatures[0], &mut signature);
            if has_blocks {
                totals[usize::from(has_failed)].add(&transaction, &self.summary);
            }
            if has_transactions {
                self.transactions.push(&transaction, &signature, &self.summary, &mut self.book);
            }
            if has_transfers && !has_failed && !transaction.is_vote() {
                self.ledger.follow(&transaction, &mut self.book);
                self.transfers.push(&transaction, &signature, &self.ledger, &mut self.book);
            }
        }
        let table = |task: &Task| {
            let (names, own) = match task {
                Task::Blocks => (blocks::NAMES, blocks::columns(block.transactions.len(), &totals)),
                Task::Transactions => (transactions::NAMES, self.transactions.finish()),
                Task::Transfers => (
                    "time source destination mint value scale transaction blockhash path",
                    self.transfers.finish(),
                ),
            };
            let rows = own[0].len();
            let repeated = |text: &str| Arc::new(StringArray::new_repeated(text, rows)) as ArrayRef;
            let mut own = own.into_iter();
            let column = |name| match name {
                "time" => Arc::new(Int64Array::from(vec![block.header.time; rows])) as ArrayRef,
                "hash" | "blockhash" => repeated(&block.header.hash),
                "path" => repeated(path),
                _ => own.next().expect("there is one for each other name"),
            };
            let names = names.split_whitespace();
            let columns =
                names.clone().zip(names.map(column)).map(|(name, column)| (name, column, true));
            RecordBatch::try_from_iter_with_nullable(columns).expect("they are of one length")
        };
        (tasks.iter().map(table).collect(), unread)
    }
}
