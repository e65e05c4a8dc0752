//! Whose history an instruction is in: its program's, its accounts', and that of the owners of the
//! token accounts among those, before or after the transaction.

use std::ops::Range;

use arrow::array::RecordBatch;

use crate::rows::Cells;

/// The columns of `token_balances` that say so.
pub const OWNER_COLUMNS: [&str; 3] = ["account", "pre_owner", "post_owner"];

/// The owners of one transaction's token accounts.
#[derive(Default)]
pub struct Owners<'a>(Vec<(Head, &'a str, &'a str)>);

/// The first bytes of an account's text, which nearly always tell it from the others.
type Head = Option<[u8; 8]>;

fn head(text: &str) -> Head {
    text.as_bytes().first_chunk().copied()
}

impl<'a> Owners<'a> {
    /// From some rows of `token_balances`.
    pub fn new(token_balances: &'a RecordBatch, rows: Range<usize>) -> Self {
        let mut owners = Vec::with_capacity(rows.len());
        let [accounts, pre, post] = OWNER_COLUMNS.map(|name| Cells(&token_balances[name]));
        for row in rows {
            let (account, pre) = (accounts.text(row).unwrap_or_default(), pre.text(row));
            let both = pre.into_iter().chain(post.text(row).filter(|&post| Some(post) != pre));
            owners.extend(both.map(|owner| (head(account), account, owner)));
        }
        Self(owners)
    }

    /// Visits the receivers of an instruction, some of them more than once.
    #[inline]
    pub fn visit(
        &self,
        program: &'a str,
        accounts: impl Iterator<Item = &'a str>,
        mut visit: impl FnMut(&'a str),
    ) {
        visit(program);
        for account in accounts {
            visit(account);
            let own = head(account);
            let listed = self.0.iter().filter(|listed| listed.0 == own && listed.1 == account);
            listed.for_each(|listed| visit(listed.2));
        }
    }
}
