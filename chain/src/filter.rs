//! Which transactions are taken in at all.

use std::collections::BTreeSet;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::transaction::Outline;
use crate::{Address, RawTransaction, base58};

/// A narrowing of the chain that a Geyser provider can apply. The default takes everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// A transaction must mention one of these, unless there are none.
    #[serde(serialize_with = "write_accounts", deserialize_with = "read_accounts")]
    pub accounts: BTreeSet<Address>,
    /// Failed transactions are left out.
    pub successful_only: bool,
}

impl Filter {
    /// Whether it leaves nothing out.
    pub fn is_everything(&self) -> bool {
        self.accounts.is_empty() && !self.successful_only
    }

    /// Whether it takes all that `other` takes.
    pub fn includes(&self, other: &Self) -> bool {
        let accounts = self.accounts.is_empty()
            || (!other.accounts.is_empty() && self.accounts.is_superset(&other.accounts));
        accounts && (other.successful_only || !self.successful_only)
    }

    /// Whether it takes the transaction. One that cannot be read is taken.
    #[inline]
    pub fn takes(&self, transaction: &RawTransaction) -> bool {
        let passes = |outline: Outline<'_>| {
            let is_listed = |account: &&Address| self.accounts.contains(*account);
            !(self.successful_only && outline.failure.is_some())
                && (self.accounts.is_empty() || outline.accounts.iter().any(is_listed))
        };
        self.is_everything() || Outline::parse(&transaction.bytes).ok().is_none_or(passes)
    }
}

fn write_accounts<S: Serializer>(accounts: &BTreeSet<Address>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(accounts.iter().map(|account| base58::encode(account)))
}

fn read_accounts<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<Address>, D::Error> {
    let address = |text: String| {
        base58::decode_address(&text).ok_or_else(|| D::Error::custom("not an address"))
    };
    Vec::<String>::deserialize(input)?.into_iter().map(address).collect()
}
