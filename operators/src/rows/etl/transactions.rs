//! The row of a transaction: the types of its accounts, and what left and entered them.

use slotflow_chain::Transaction;

use crate::address_book::{AddressBook, AddressText};
use crate::rows::columns::{Flags, I64, Texts, columns};
use crate::rows::frames::{distinct, number};

pub(super) const NAMES: &str = "time signature fee isSuccessful numInstructions programs numAccounts accountsByType \
    lamportsOut lamportsIn numMints mints tokensOut tokensIn blockhash path";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccountType {
    Sysvar,
    Program,
    Token,
    Coin,
}

/// What is worked out of one transaction. Each pair is the sum of its losses, and that of its gains.
#[derive(Default)]
pub(super) struct Summary {
    /// For each account.
    pub(super) types: Vec<AccountType>,
    pub(super) lamports: [i128; 2],
    /// Each with its decimals.
    mints: Vec<(AddressText, u8, [i128; 2])>,
}

columns!(Transactions {
    signature: Texts,
    fee: I64,
    is_successful: Flags,
    instruction_count: I64,
    programs: Texts,
    account_count: I64,
    accounts_by_type: Texts,
    lamports_out: I64,
    lamports_in: I64,
    mint_count: I64,
    mints: Texts,
    tokens_out: Texts,
    tokens_in: Texts,
});

impl AccountType {
    pub(super) const ALL: [(Self, &str); 4] = [
        (Self::Sysvar, "SYSVAR"),
        (Self::Program, "PROGRAM"),
        (Self::Token, "TOKEN"),
        (Self::Coin, "COIN"),
    ];
}

fn add(sums: &mut [i128; 2], change: i128) {
    sums[usize::from(change > 0)] += change;
}

impl Summary {
    pub(super) fn read(&mut self, transaction: &Transaction<'_>, book: &mut AddressBook) {
        let by_name = |account| match book.text(transaction, account).bare().get(..6) {
            Some(start) if start.eq_ignore_ascii_case(b"sysvar") => AccountType::Sysvar,
            _ => AccountType::Coin,
        };
        self.types.clear();
        self.types.extend((0..transaction.outline.accounts.len()).map(by_name));
        self.lamports = [0; 2];
        for balance in &transaction.balances {
            add(&mut self.lamports, i128::from(balance.post) - i128::from(balance.pre));
        }
        self.mints.clear();
        for both in &transaction.token_balances {
            self.types[both.account] = AccountType::Token;
            let [pre, post] =
                [both.pre, both.post].map(|side| i128::from(number(side.amount).unwrap_or(0)));
            // An account can be closed, and opened again for another mint.
            let kept = if both.pre.mint == both.post.mint { pre } else { 0 };
            for (side, change) in [(both.pre, kept - pre), (both.post, post - kept)] {
                let Some(mint) = AddressText::of_text(side.mint) else { continue };
                let at = self.mints.iter().position(|known| known.0 == mint).unwrap_or_else(|| {
                    self.mints.push((
                        mint,
                        side.decimals.unwrap_or(0).try_into().unwrap_or(u8::MAX),
                        [0; 2],
                    ));
                    self.mints.len() - 1
                });
                add(&mut self.mints[at].2, change);
            }
        }
        transaction
            .instructions
            .iter()
            .for_each(|call| self.types[call.program] = AccountType::Program);
    }
}

/// Writes JSON as Python does, with a space after each comma.
fn join<T>(
    out: &mut Vec<u8>,
    &[open, close]: &[u8; 2],
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(open);
    for (position, item) in items.into_iter().enumerate() {
        out.extend_from_slice(if position > 0 { b", " } else { b"" });
        write(out, item);
    }
    out.push(close);
}

fn quoted(out: &mut Vec<u8>, text: impl AsRef<[u8]>, after: &[u8]) {
    [b"\"", text.as_ref(), b"\"", after].iter().for_each(|piece| out.extend_from_slice(piece));
}

/// In whole tokens, with every digit and at least one after the point.
fn whole(out: &mut Vec<u8>, amount: i128, decimals: usize) {
    let digits = format!("{:0width$}", amount.unsigned_abs(), width = decimals + 1);
    let (units, fraction) = digits.split_at(digits.len() - decimals);
    let (sign, fraction) = (if amount < 0 { "-" } else { "" }, fraction.trim_end_matches('0'));
    out.extend_from_slice(format!("{sign}{units}.{fraction:0<1}").as_bytes());
}

impl Transactions {
    pub(super) fn push(
        &mut self,
        transaction: &Transaction<'_>,
        signature: &[u8],
        summary: &Summary,
        book: &mut AddressBook,
    ) {
        let Summary { types, lamports, mints } = summary;
        let mut address =
            |out: &mut Vec<u8>, account: usize| quoted(out, book.text(transaction, account), b"");
        self.signature.0.push(signature);
        self.fee.push(i64::try_from(transaction.outline.fee).ok());
        self.is_successful.push(transaction.outline.failure.is_none());
        self.instruction_count.push(transaction.instructions.len() as i64);
        let programs = distinct(transaction.instructions.iter().map(|call| call.program));
        self.programs.0.write(|out| join(out, b"[]", programs, &mut address));
        self.account_count.push(types.len() as i64);
        self.accounts_by_type.0.write(|out| {
            join(out, b"{}", AccountType::ALL, |out, (kind, name)| {
                quoted(out, name, b": ");
                join(out, b"[]", (0..types.len()).filter(|&at| types[at] == kind), &mut address);
            })
        });
        self.lamports_out.push(i64::try_from(lamports[0]).ok());
        self.lamports_in.push(i64::try_from(lamports[1]).ok());
        self.mint_count.push(mints.len() as i64);
        self.mints.0.write(|out| join(out, b"[]", mints, |out, (mint, ..)| quoted(out, mint, b"")));
        for (side, column) in [&mut self.tokens_out, &mut self.tokens_in].into_iter().enumerate() {
            column.0.write(|out| {
                join(out, b"{}", mints, |out, (mint, decimals, sums)| {
                    quoted(out, mint, b": ");
                    whole(out, sums[side], (*decimals).into());
                })
            });
        }
    }
}
