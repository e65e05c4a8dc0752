//! Which of the transactions that are taken in go into history, and into which tables.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::tables::Table;
use crate::{Address, Transaction, base58, filter::addresses};

/// A narrowing of history that subscribers do not see. The default keeps all but votes.
///
/// Transactions are kept or dropped whole, so that each one that is stored can be rebuilt.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keep {
    /// A transaction must involve one of these, unless there are none.
    #[serde(with = "addresses")]
    pub accounts: BTreeSet<Address>,
    /// It must involve none of these.
    #[serde(with = "addresses")]
    pub dropped_accounts: BTreeSet<Address>,
    /// These tables get no rows.
    pub dropped_tables: BTreeSet<Table>,
    /// Votes are stored, and not only counted, whatever `accounts` has.
    pub votes: bool,
}

impl Keep {
    /// Whether it keeps all that subscribers can be sent.
    pub fn is_complete(&self) -> bool {
        self.takes_any_account() && self.dropped_tables.is_empty()
    }

    /// Whether it keeps a transaction whatever accounts it has.
    pub fn takes_any_account(&self) -> bool {
        self.accounts.is_empty() && self.dropped_accounts.is_empty()
    }

    /// Whether it keeps the table.
    pub fn has(&self, table: Table) -> bool {
        !self.dropped_tables.contains(&table)
    }

    /// Whether it keeps all that `other` keeps.
    pub fn includes(&self, other: &Self) -> bool {
        crate::filter::allows_all_of(&self.accounts, &other.accounts)
            && self.dropped_accounts.is_subset(&other.dropped_accounts)
            && self.dropped_tables.is_subset(&other.dropped_tables)
            && (self.votes || !other.votes)
    }

    /// Whether it keeps the transaction.
    pub fn takes(&self, transaction: &Transaction<'_>) -> bool {
        let is_listed = || self.accounts.is_empty() || involves(transaction, &self.accounts);
        (if transaction.is_vote() { self.votes } else { is_listed() })
            && (self.dropped_accounts.is_empty() || !involves(transaction, &self.dropped_accounts))
    }

    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// A wallet that is sent tokens is only the owner of one of the transaction's accounts.
fn involves(transaction: &Transaction<'_>, listed: &BTreeSet<Address>) -> bool {
    let sides = transaction.token_balances.iter().flat_map(|balance| [balance.pre, balance.post]);
    transaction.outline.accounts.iter().any(|account| listed.contains(*account))
        || sides
            .flat_map(|side| [side.owner, side.mint])
            .filter_map(base58::decode_address)
            .any(|address| listed.contains(&address))
}
