//! The JSON object that a decoder fills.

use serde::Serialize;
use serde_json::Value;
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
        write(self.json, &serde_json::to_value(value).unwrap_or_default());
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

fn write(json: &mut Json, value: &Value) {
    match value {
        Value::Array(items) => json.list(items, write),
        Value::Object(members) => json.object(|json| {
            for (name, value) in members {
                json.raw(",").text(name.as_bytes());
                write(json.raw(":"), value);
            }
        }),
        _ => match value.as_number().and_then(|number| number.as_i128()) {
            Some(integer) => json.exact(integer),
            None => _ = json.raw(&value.to_string()),
        },
    }
}
