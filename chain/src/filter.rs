//! Which transactions are taken in at all.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::transaction::Outline;
use crate::{Address, Keep, RawTransaction};

/// A narrowing of the chain that a Geyser provider can apply. The default takes everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// A transaction must mention one of these, unless there are none.
    #[serde(with = "addresses")]
    pub accounts: BTreeSet<Address>,
    /// Failed transactions are left out.
    pub successful_only: bool,
    /// What history keeps of those that are taken.
    #[serde(default, skip_serializing_if = "Keep::is_default")]
    pub keep: Keep,
}

impl Filter {
    /// Whether it takes in every transaction.
    pub fn is_everything(&self) -> bool {
        self.accounts.is_empty() && !self.successful_only
    }

    /// Whether it takes and keeps all that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        allows_all_of(&self.accounts, &other.accounts)
            && (other.successful_only || !self.successful_only)
            && self.keep.includes(&other.keep)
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

/// Compares two lists of which a transaction must mention one, where an empty list allows all.
pub(crate) fn allows_all_of(list: &BTreeSet<Address>, other: &BTreeSet<Address>) -> bool {
    list.is_empty() || (!other.is_empty() && list.is_superset(other))
}

/// A set of addresses as a list of base58 text.
pub(crate) mod addresses {
    use std::collections::BTreeSet;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::{Address, base58};

    pub fn serialize<S: Serializer>(set: &BTreeSet<Address>, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(set.iter().map(|account| base58::encode(account)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeSet<Address>, D::Error> {
        let address = |text: String| {
            base58::decode_address(text).ok_or_else(|| D::Error::custom("not an address"))
        };
        Vec::<String>::deserialize(input)?.into_iter().map(address).collect()
    }
}
