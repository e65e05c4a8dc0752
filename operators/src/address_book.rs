//! The base58 text of a transaction's accounts, made once each and only when asked for.
//!
//! Most accounts of a transaction were in a recent one too, so a small cache sits behind the
//! transaction's own table. The cache is direct-mapped: a collision costs one encoding.

use slotflow_chain::transaction::Trace;
use slotflow_chain::{Address, Transaction, base58};

const CACHE_ENTRIES: usize = 2048;

/// An address as a JSON list item, `,"…"`, in a buffer whose fixed size makes it quick to copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct AddressText {
    pub(crate) item: [u8; 47],
    pub(crate) len: u8,
}

impl AddressText {
    const UNSET: Self = Self { item: [0; 47], len: 0 };

    fn new(address: &Address, scratch: &mut Vec<u8>) -> Self {
        scratch.clear();
        scratch.extend_from_slice(b",\"");
        base58::encode_into(address, scratch);
        scratch.push(b'"');
        let mut text = Self { len: scratch.len() as u8, ..Self::UNSET };
        text.item[..scratch.len()].copy_from_slice(scratch);
        text
    }

    /// From text that a source gave, if it can be an address.
    #[inline]
    pub(crate) fn of_text(bare: &[u8]) -> Option<Self> {
        let is_plain = bare.iter().fold(true, |all, byte| all & byte.is_ascii_alphanumeric());
        (is_plain && (1..=44).contains(&bare.len())).then(|| {
            let mut text = Self { len: bare.len() as u8 + 3, ..Self::UNSET };
            text.item[..2].copy_from_slice(b",\"");
            text.item[2..2 + bare.len()].copy_from_slice(bare);
            text.item[2 + bare.len()] = b'"';
            text
        })
    }

    /// The text without its quotes.
    pub(crate) fn bare(&self) -> &[u8] {
        &self.item[2..usize::from(self.len) - 1]
    }
}

impl AsRef<[u8]> for AddressText {
    fn as_ref(&self) -> &[u8] {
        self.bare()
    }
}

#[derive(Default)]
pub(crate) struct AddressBook {
    current: Vec<AddressText>,
    cache: Vec<(Address, AddressText)>,
    scratch: Vec<u8>,
}

impl AddressBook {
    /// Turns to a new transaction.
    pub(crate) fn open(&mut self, transaction: &Transaction<'_>) {
        if self.cache.is_empty() {
            self.cache =
                vec![([0; 32], AddressText::new(&[0; 32], &mut self.scratch)); CACHE_ENTRIES];
        }
        self.current.clear();
        self.current.resize(transaction.outline.accounts.len(), AddressText::UNSET);
    }

    #[inline(always)]
    pub(crate) fn text(&mut self, transaction: &Transaction<'_>, account: usize) -> &AddressText {
        if self.current[account].len == 0 {
            self.current[account] = *self.text_of(transaction.account(account));
        }
        &self.current[account]
    }

    /// Sorts items by the text of their accounts.
    pub(crate) fn sort_by_text<T>(
        &mut self,
        transaction: &Transaction<'_>,
        items: &mut [T],
        account_of: impl Fn(&T) -> usize,
    ) {
        for item in &*items {
            self.text(transaction, account_of(item));
        }
        // The closing quote sorts below every digit, so a shorter text still comes first.
        let text = |item: &T| &self.current[account_of(item)].item;
        let head = |item: &T| u64::from_be_bytes(*text(item).first_chunk().expect("47 bytes"));
        items.sort_unstable_by(|a, b| head(a).cmp(&head(b)).then_with(|| text(a).cmp(text(b))));
    }

    pub(crate) fn trace<'a>(&mut self, transaction: &Transaction<'a>) -> Trace<'a> {
        for instruction in &transaction.instructions {
            self.text(transaction, instruction.program);
        }
        Trace::new(transaction, |account| self.traced(account))
    }

    /// The text of an account that is called as a program, after [`AddressBook::trace`].
    pub(crate) fn traced(&self, account: usize) -> &[u8] {
        self.current[account].bare()
    }

    /// The text of any address, once a transaction is open.
    pub(crate) fn text_of(&mut self, address: &Address) -> &AddressText {
        // Vanity addresses share their first or last bytes, and sysvars share a long prefix.
        let mixed =
            address.as_chunks().0.iter().fold(0, |mix, word| mix ^ u64::from_le_bytes(*word));
        let (cached, text) = &mut self.cache[mixed as usize % CACHE_ENTRIES];
        if cached != address {
            (*cached, *text) = (*address, AddressText::new(address, &mut self.scratch));
        }
        text
    }
}
