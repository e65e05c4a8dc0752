//! What a successful transaction did: its transfers, its swaps, and the tokens and pools it made.
//!
//! Transfers come first, from the instructions and the balances. The rest is read from them and
//! from the roles that the built-in descriptions give to accounts.

pub(crate) mod creations;
mod ledger;
mod moves;
mod pair;
mod reconcile;
pub(crate) mod swaps;

use slotflow_chain::Transaction;

pub(crate) use self::ledger::{Kind, Ledger, Party, Token, Transfer};
pub(crate) use self::pair::is_quote;
use crate::address_book::{AddressBook, AddressText};
use crate::decode::Program;
use crate::decode::builtin::{BuiltIn, Meaning, Role, visit_members};
use crate::decode::events::Events;
use crate::json::Json;

/// A transaction, with what has been worked out of it so far.
pub(crate) struct Context<'c> {
    pub(crate) transaction: &'c Transaction<'c>,
    pub(crate) ledger: &'c Ledger,
    pub(crate) events: &'c Events,
    pub(crate) book: &'c mut AddressBook,
    pub(crate) json: &'c mut Json,
}

/// An instruction whose accounts have roles.
#[derive(Clone, Copy)]
pub(crate) struct Call<'c> {
    pub(crate) ordinal: usize,
    pub(crate) data: &'c [u8],
    pub(crate) accounts: &'c [u8],
    pub(crate) program: &'static BuiltIn,
    pub(crate) meaning: &'static Meaning,
}

impl<'c> Call<'c> {
    /// `programs` has that of each instruction.
    pub(crate) fn all_in(
        transaction: &Transaction<'c>,
        programs: &[Option<&Program>],
    ) -> Vec<Self> {
        let mut calls = Vec::new();
        for (ordinal, program) in programs.iter().enumerate() {
            let Some(program) = program.and_then(|program| program.builtin) else { continue };
            visit_members(transaction, ordinal, |data, accounts| {
                let meaning = program.meaning(data, accounts.len());
                calls.extend(meaning.map(|meaning| Self {
                    ordinal,
                    data,
                    accounts,
                    program,
                    meaning,
                }));
            });
        }
        calls
    }

    fn all(&self, role: Role) -> impl Iterator<Item = usize> {
        self.meaning.accounts(role, self.accounts)
    }

    fn first(&self, role: Role) -> Option<usize> {
        self.all(role).next()
    }
}

impl Context<'_> {
    fn text(&mut self, account: usize) -> AddressText {
        *self.book.text(self.transaction, account)
    }

    /// The arguments of the call's `nth` event of this name.
    fn event(&mut self, call: &Call<'_>, name: &str, nth: usize) -> Option<&str> {
        let own = self.events.all().filter(|(ordinal, _)| *ordinal == call.ordinal);
        let own = own.map(|(_, data)| data);
        call.program.event_args((name, nth), own, self.transaction, self.book, self.json)
    }
}
