//! The lists of allowed values in a query, in the binary form that they are matched in.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use slotflow_chain::{Address, base58};

use crate::decode::path::letters;

/// A value that can be listed in a filter.
pub(super) trait Listed: Ord + Sized {
    /// Reads one entry. `None` is an entry that is allowed but can never match.
    fn read(text: String) -> Result<Option<Self>, String>;
}

/// Allowed values, sorted. An absent list allows anything and an empty one nothing.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Filter<T>(Option<Vec<T>>);

impl<T> Default for Filter<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Filter<T> {
    pub(super) fn values(&self) -> Option<&[T]> {
        self.0.as_deref()
    }

    #[inline(always)]
    fn allows_if(&self, test: impl FnOnce(&[T]) -> bool) -> bool {
        self.values().is_none_or(test)
    }
}

impl<'de, T: Listed> Deserialize<'de> for Filter<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Some(entries) = Option::<Vec<String>>::deserialize(deserializer)? else {
            return Ok(Self(None));
        };
        let values = entries.into_iter().filter_map(|entry| T::read(entry).transpose());
        let mut values = values.collect::<Result<Vec<T>, _>>().map_err(D::Error::custom)?;
        values.sort_unstable();
        values.dedup();
        Ok(Self(Some(values)))
    }
}

/// An address as whole words, which compare faster than bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Account([u64; 4]);

impl From<&Address> for Account {
    #[inline(always)]
    fn from(address: &Address) -> Self {
        let (words, _) = address.as_chunks();
        Self(std::array::from_fn(|word| u64::from_ne_bytes(words[word])))
    }
}

impl Account {
    pub(super) fn address(self) -> Address {
        let words = self.0.map(u64::to_ne_bytes);
        std::array::from_fn(|at| words.as_flattened()[at])
    }
}

impl Listed for Account {
    fn read(text: String) -> Result<Option<Self>, String> {
        Ok(base58::decode_address(&text).as_ref().map(Self::from))
    }
}

impl Filter<Account> {
    #[inline(always)]
    pub(super) fn allows_any<'a>(&self, addresses: impl IntoIterator<Item = &'a Address>) -> bool {
        self.allows_if(|allowed| {
            addresses.into_iter().any(|address| allowed.binary_search(&address.into()).is_ok())
        })
    }

    #[inline(always)]
    pub(super) fn allows(&self, address: &Address) -> bool {
        self.allows_any([address])
    }
}

/// An address that the chain gives as text.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Text(pub(super) Vec<u8>);

impl Listed for Text {
    fn read(text: String) -> Result<Option<Self>, String> {
        Ok((!text.is_empty()).then(|| Self(text.into_bytes())))
    }
}

impl Filter<Text> {
    #[inline(always)]
    pub(super) fn allows(&self, text: &[u8]) -> bool {
        self.allows_if(|allowed| {
            allowed.binary_search_by(|Text(entry)| entry[..].cmp(text)).is_ok()
        })
    }
}

/// A name, of which case and underscores do not count.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Name(pub(super) Vec<u8>);

impl Listed for Name {
    fn read(text: String) -> Result<Option<Self>, String> {
        Ok(Some(Self(letters(&text).collect())))
    }
}

impl Filter<Name> {
    /// `name` is asked for only if there is a list.
    #[inline(always)]
    pub(super) fn allows<'n>(&self, name: impl FnOnce() -> Option<&'n str>) -> bool {
        self.allows_if(|allowed| {
            name().is_some_and(|name| {
                allowed
                    .binary_search_by(|Name(entry)| entry.iter().copied().cmp(letters(name)))
                    .is_ok()
            })
        })
    }
}

/// The first bytes of an instruction's data: exactly `LEN` of them, or any number if `LEN` is 0.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Prefix<const LEN: usize>(Vec<u8>);

impl<const LEN: usize> Listed for Prefix<LEN> {
    fn read(text: String) -> Result<Option<Self>, String> {
        let bytes = text.strip_prefix("0x").and_then(|digits| hex::decode(digits).ok());
        if LEN == 0 && bytes.is_none() {
            return Err(format!("{text:?} is not 0x followed by an even number of hex digits"));
        }
        Ok(bytes.filter(|bytes| LEN == 0 || bytes.len() == LEN).map(Self))
    }
}

impl<const LEN: usize> Filter<Prefix<LEN>> {
    #[inline(always)]
    pub(super) fn allows(&self, data: &[u8]) -> bool {
        self.allows_if(|allowed| allowed.iter().any(|Prefix(prefix)| data.starts_with(prefix)))
    }

    pub(super) fn prefixes(&self) -> Option<Vec<&[u8]>> {
        Some(self.values()?.iter().map(|Prefix(prefix)| &prefix[..]).collect())
    }
}
