//! Transactions, as shared bytes and borrowed views of them.
//!
//! Every source gives a transaction as the bytes of Geyser's `SubscribeUpdateTransactionInfo`, so
//! there is one parser and the same block gives the same rows wherever it came from. Parsing has
//! three stages, and a reader pays only for those that it reaches:
//!
//! 1. [`Outline`]: the accounts, which is enough to tell that nobody wants the transaction.
//! 2. [`Transaction`]: the call tree and the balances. Every account index in it is in range.
//! 3. [`Trace`]: the log, laid against the call tree.

mod failure;
mod instruction;
mod outline;
mod signed;
mod token_balance;
mod trace;

use bytes::Bytes;

pub use failure::Failure;
pub use instruction::{DATA_UNKNOWN_FIELD, Instruction, MAX_INSTRUCTION_DATA};
pub use outline::{Budget, Lookup, Outline, SOURCE_TEXT_FIELD, Side, Version, signature_of};
pub use signed::{Call, Signed};
pub use token_balance::{TokenAmount, TokenBalance};
pub use trace::{Log, LogKind, Outcome, Trace};

use crate::addresses::VOTE;
use crate::protobuf::{Corrupt, Fields, Value};
use crate::{Address, base58};

/// A transaction that has not been parsed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RawTransaction {
    /// Its position in the whole block.
    pub index: u32,
    /// A `SubscribeUpdateTransactionInfo` message.
    pub bytes: Bytes,
}

impl RawTransaction {
    /// Whether its source marked it as a vote.
    pub fn is_marked_vote(&self) -> bool {
        Fields(&self.bytes).any(|field| matches!(field, (2, Value::Int(1..))))
    }
}

/// Why a transaction cannot be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Malformed {
    #[error(transparent)]
    Protobuf(#[from] Corrupt),
    #[error("its JSON is not that of a transaction")]
    SourceText,
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("{what} has {len} bytes")]
    Length { what: &'static str, len: usize },
    #[error("{what} {index} is out of range: there are {count}")]
    Index { what: &'static str, index: u64, count: usize },
    #[error("stack height {0} does not follow from the instruction before it")]
    StackHeight(u64),
    #[error("{pre} balances before and {post} after, for {accounts} accounts")]
    Balances { pre: usize, post: usize, accounts: usize },
}

impl Malformed {
    /// The message can be read, but not how its execution went.
    pub const NO_META: Self = Self::Missing("the status meta");
}

/// An account whose lamports changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Balance {
    /// An index into the transaction's accounts.
    pub account: usize,
    /// Lamports before.
    pub pre: u64,
    /// Lamports after.
    pub post: u64,
}

/// A parsed transaction.
#[derive(Debug)]
pub struct Transaction<'a> {
    /// The accounts and the scalar fields.
    pub outline: Outline<'a>,
    /// The call tree, depth first.
    pub instructions: Vec<Instruction<'a>>,
    /// The changed balances, in account order.
    pub balances: Vec<Balance>,
    /// The listed token accounts, changed or not.
    pub token_balances: Vec<TokenBalance<'a>>,
    /// Whether its source gave the call tree, which otherwise comes from the log.
    pub has_stack_heights: bool,
}

impl<'a> Transaction<'a> {
    /// Parses the bytes of a [`RawTransaction`].
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        Self::from_outline(Outline::parse(bytes)?)
    }

    /// Finishes parsing.
    pub fn from_outline(outline: Outline<'a>) -> Result<Self, Malformed> {
        let instructions = instruction::parse_all(&outline)?;
        let mut transaction = Self {
            has_stack_heights: instructions.iter().all(|instruction| instruction.depth > 0),
            instructions,
            balances: changed_balances(&outline)?,
            token_balances: token_balance::parse_all(&outline)?,
            outline,
        };
        // Blocks from before 2023 have no stack heights, and only the log shows who called whom.
        if !transaction.has_stack_heights {
            let programs: Vec<String> =
                transaction.outline.accounts.iter().map(|key| base58::encode(*key)).collect();
            let trace = Trace::new(&transaction, |account| programs[account].as_bytes());
            for (instruction, outcome) in transaction.instructions.iter_mut().zip(trace.outcomes) {
                instruction.depth = outcome.depth;
            }
        }
        instruction::link(&mut transaction.instructions)?;
        Ok(transaction)
    }

    /// The account at `index`.
    #[inline]
    pub fn account(&self, index: impl Into<usize>) -> &'a Address {
        self.outline.accounts[index.into()]
    }

    /// Whether its only top-level instruction is addressed to the vote program.
    pub fn is_vote(&self) -> bool {
        let mut top_level = self.instructions.iter().filter(|call| call.parent.is_none());
        top_level.next().is_some_and(|call| *self.account(call.program) == VOTE)
            && top_level.next().is_none()
    }

    /// The program that the instruction at `ordinal` calls.
    #[inline]
    pub fn program(&self, ordinal: usize) -> &'a Address {
        self.account(self.instructions[ordinal].program)
    }

    /// The ordinals of all that the instruction at `ordinal` called, directly or not.
    pub fn descendants(&self, ordinal: usize) -> std::ops::Range<usize> {
        let (depth, later) = (self.instructions[ordinal].depth, &self.instructions[ordinal + 1..]);
        ordinal + 1..ordinal + 1 + later.iter().take_while(|call| call.depth > depth).count()
    }

    /// Visits the path of the instruction at `ordinal` in the call tree, from the top level down.
    pub fn visit_path(&self, ordinal: usize, visit: &mut impl FnMut(u32)) {
        let instruction = &self.instructions[ordinal];
        if let Some(parent) = instruction.parent {
            self.visit_path(parent as usize, visit);
        }
        visit(instruction.position);
    }
}

fn changed_balances(outline: &Outline<'_>) -> Result<Vec<Balance>, Malformed> {
    let accounts = outline.accounts.len();
    let mut balances: Vec<Balance> = Vec::with_capacity(accounts);
    outline.visit_lamports(Side::Pre, |pre| {
        balances.push(Balance { account: balances.len(), pre, post: pre });
    })?;
    let mut post_count = 0;
    outline.visit_lamports(Side::Post, |post| {
        if let Some(balance) = balances.get_mut(post_count) {
            balance.post = post;
        }
        post_count += 1;
    })?;
    if balances.len() != post_count || post_count > accounts {
        return Err(Malformed::Balances { pre: balances.len(), post: post_count, accounts });
    }
    balances.retain(|balance| balance.pre != balance.post);
    Ok(balances)
}

fn checked_index(what: &'static str, index: u64, count: usize) -> Result<usize, Malformed> {
    if index < count as u64 {
        Ok(index as usize)
    } else {
        Err(Malformed::Index { what, index, count })
    }
}
