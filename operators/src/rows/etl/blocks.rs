//! The one row of a block: sums over its successful transactions, and over its failed ones.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use foldhash::HashSet;
use slotflow_chain::addresses::VOTE;
use slotflow_chain::{Address, Transaction};

use super::transactions::{AccountType, Summary};

pub(super) const NAMES: &str = "time hash path numTransactions \
    numSuccessful successfulVotes successfulTransactionsMoreThanFee successfulTransactionsOnlyFee successfulFees \
    successfulBalanceChange successfulProgramAccounts successfulCoinAccounts successfulTokenAccounts \
    numErrors errorVotes errorTransactionsMoreThanFee errorTransactionsOnlyFee errorFees \
    errorBalanceChange errorProgramAccounts errorCoinAccounts errorTokenAccounts";

#[derive(Default)]
pub(super) struct Totals<'a> {
    count: i128,
    votes: i128,
    more_than_fee: i128,
    fees: i128,
    lamports_out: i128,
    /// For each type.
    accounts: [HashSet<&'a Address>; AccountType::ALL.len()],
}

impl<'a> Totals<'a> {
    pub(super) fn add(&mut self, transaction: &Transaction<'a>, summary: &Summary) {
        let mut top_level = transaction.instructions.iter().filter(|call| call.parent.is_none());
        let (fee, out) = (i128::from(transaction.outline.fee), summary.lamports[0]);
        self.count += 1;
        self.votes += i128::from(top_level.any(|call| *transaction.account(call.program) == VOTE));
        self.more_than_fee += i128::from(-out > fee);
        self.fees += fee;
        self.lamports_out += out;
        for (address, &kind) in transaction.outline.accounts.iter().zip(&summary.types) {
            self.accounts[kind as usize].insert(address);
        }
    }
}

pub(super) fn columns(transactions: usize, both: &[Totals<'_>; 2]) -> Vec<ArrayRef> {
    let figures = both.iter().flat_map(|it| {
        let types = [AccountType::Program, AccountType::Coin, AccountType::Token];
        let sums = [
            it.count,
            it.votes,
            it.more_than_fee,
            it.count - it.more_than_fee,
            it.fees,
            it.lamports_out,
        ];
        sums.into_iter().chain(types.map(|kind| it.accounts[kind as usize].len() as i128))
    });
    let column =
        |figure: i128| Arc::new(Int64Array::from(vec![i64::try_from(figure).ok()])) as ArrayRef;
    [transactions as i128].into_iter().chain(figures).map(column).collect()
}
