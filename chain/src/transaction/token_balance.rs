//! Token balances, with the lists from before and after joined by account.

use super::{Malformed, Outline, checked_index};
use crate::protobuf::Fields;
use crate::protobuf::Value::{Bytes, Int};

/// A token account that a transaction listed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenBalance<'a> {
    /// An index into the transaction's accounts.
    pub account: usize,
    /// All empty if the transaction opened the account.
    pub pre: TokenAmount<'a>,
    /// All empty if the transaction closed the account.
    pub post: TokenAmount<'a>,
}

/// A token account's state. The text is as the source gave it, and empty where it is unknown.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct TokenAmount<'a> {
    pub mint: &'a [u8],
    pub owner: &'a [u8],
    pub program: &'a [u8],
    /// In base units, as decimal digits.
    pub amount: &'a [u8],
    pub decimals: Option<u32>,
}

pub(super) fn parse_all<'a>(outline: &Outline<'a>) -> Result<Vec<TokenBalance<'a>>, Malformed> {
    let mut fields = outline.token_balances;
    let mut balances: Vec<TokenBalance<'a>> = Vec::with_capacity(fields.0.len() / 256);
    while let Some(field) = fields.read()? {
        let (side @ (7 | 8), Bytes(message)) = field else { continue };
        let (account, amount) = parse(message)?;
        let account = checked_index("token account", account, outline.accounts.len())?;
        let position = balances.partition_point(|balance| balance.account < account);
        if balances.get(position).is_none_or(|balance| balance.account != account) {
            let unknown = TokenAmount::default();
            balances.insert(position, TokenBalance { account, pre: unknown, post: unknown });
        }
        let balance = &mut balances[position];
        *(if side == 7 { &mut balance.pre } else { &mut balance.post }) = amount;
    }
    Ok(balances)
}

#[inline(always)]
fn parse(message: &[u8]) -> Result<(u64, TokenAmount<'_>), Malformed> {
    let (mut fields, mut account, mut token) = (Fields(message), 0, TokenAmount::default());
    while let Some(field) = fields.read()? {
        match field {
            (1, Int(index)) => account = index,
            (2, Bytes(mint)) => token.mint = mint,
            (3, Bytes(amount)) => {
                let mut amount = Fields(amount);
                token.decimals = Some(0);
                while let Some(field) = amount.read()? {
                    match field {
                        (2, Int(decimals)) => token.decimals = Some(decimals as u32),
                        (3, Bytes(digits)) => token.amount = digits,
                        _ => {}
                    }
                }
            }
            (4, Bytes(owner)) => token.owner = owner,
            (5, Bytes(program)) => token.program = program,
            _ => {}
        }
    }
    Ok((account, token))
}
