//! The JSON object that a decoder fills.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use slotflow_chain::Transaction;

use crate::address_book::AddressBook;
use crate::json::{Json, key};

/// The `args` of one instruction or event, while they are written.
pub struct Args<'a> {
    pub(super) json: &'a mut Json,
    pub(super) book: &'a mut AddressBook,
    pub(super) transaction: &'a Transaction<'a>,
    /// An index into the transaction's accounts.
    pub(super) program: usize,
    /// More of those. An event has none.
    pub(super) accounts: &'a [u8],
}

impl Args<'_> {
    /// Adds an argument. An integer past 2^53 becomes a string, and what JSON cannot hold, null.
    pub fn field(&mut self, name: &str, value: impl Serialize) {
        self.member(name);
        let start = self.json.0.len();
        if value
            .serialize(&mut Serializer::with_formatter(&mut self.json.0, Exact::default()))
            .is_err()
        {
            self.json.0.truncate(start);
            self.json.raw("null");
        }
    }

    /// Names the instruction's first accounts, in the member `accounts`.
    pub fn name_accounts(&mut self, names: &[&str]) {
        self.write_accounts(|args| {
            for (name, &account) in names.iter().zip(args.accounts) {
                args.member(name);
                args.account(account);
            }
        });
    }

    pub(super) fn write_accounts(&mut self, members: impl FnOnce(&mut Self)) {
        let start = key!(self.json, "accounts").0.len();
        members(self);
        self.json.close(start, *b"{}");
    }

    #[inline(always)]
    pub(super) fn account(&mut self, account: u8) {
        self.json.address(self.book.text(self.transaction, account.into()));
    }

    fn member(&mut self, name: &str) {
        self.json.raw(",").text(name.as_bytes());
        self.json.raw(":");
    }
}

/// Puts the integers that JavaScript would lose digits of in quotes, unless they are keys and have them.
#[derive(Default)]
struct Exact {
    is_in_string: bool,
}

macro_rules! exact_integers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<W: ?Sized + Write>(&mut self, out: &mut W, value: $type) -> io::Result<()> {
            let is_small = i64::try_from(value).is_ok_and(|small| small.unsigned_abs() < 1 << 53);
            let quote = if is_small || self.is_in_string { "" } else { "\"" };
            write!(out, "{quote}{value}{quote}")
        }
    )*};
}

impl Formatter for Exact {
    exact_integers!(write_i64: i64, write_u64: u64, write_i128: i128, write_u128: u128);

    fn begin_string<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.is_in_string = true;
        out.write_all(b"\"")
    }

    fn end_string<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        self.is_in_string = false;
        out.write_all(b"\"")
    }
}
