//! Which items of a transaction a query selects.
//!
//! Filters in a request are ANDed and requests are ORed. A match brings in the items that its
//! request's relations name, and those bring in nothing more.

use std::collections::BTreeSet;

use slotflow_chain::Transaction;
use slotflow_chain::transaction::{Instruction, TokenBalance};

use super::filter::{Account, Filter, Text};
use super::query::{InstructionRequest, Query, TokenBalanceRequest};
use super::subject::Subject;

/// Some positions in a list. Few lists pass 64 items, so few of these allocate.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Picks {
    all: bool,
    first: u64,
    rest: Option<BTreeSet<usize>>,
}

impl Picks {
    fn add(&mut self, position: usize) {
        match position {
            ..64 => self.first |= 1 << position,
            _ => _ = self.rest.get_or_insert_default().insert(position),
        }
    }

    fn has(&self, position: usize) -> bool {
        match position {
            _ if self.all => true,
            ..64 => self.first >> position & 1 == 1,
            _ => self.rest.as_ref().is_some_and(|rest| rest.contains(&position)),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.all && self.first == 0 && self.rest.is_none()
    }

    /// The picked positions below `len`.
    pub(super) fn positions(&self, len: usize) -> impl Iterator<Item = usize> {
        (0..if self.is_empty() { 0 } else { len }).filter(|&position| self.has(position))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Selection {
    pub(super) transaction: bool,
    pub(super) instructions: Picks,
    pub(super) balances: Picks,
    pub(super) token_balances: Picks,
    pub(super) logs: Picks,
    pub(super) events: Picks,
}

impl Selection {
    /// What `query` selects, if anything.
    pub(super) fn new(query: &Query, subject: &mut Subject<'_, '_>) -> Option<Self> {
        let mut selection = Self::default();
        selection.add_transaction(query, subject);
        selection.add_instructions(query, subject);
        selection.add_balances(query, subject.transaction);
        selection.add_logs(query, subject);
        selection.add_events(query, subject);
        let Self { instructions, balances, token_balances, logs, events, .. } = &selection;
        let picked =
            [instructions, balances, token_balances, logs, events].iter().any(|p| !p.is_empty());
        (selection.transaction || picked).then_some(selection)
    }

    fn add_transaction(&mut self, query: &Query, subject: &mut Subject<'_, '_>) {
        let accounts = &subject.transaction.outline.accounts;
        for request in &query.transactions {
            if request.fee_payer.allows(accounts[0])
                && request.mentions_account.allows_any(accounts.iter().copied())
                && subject.is_for(&request.account, &request.watchlist, |_| true)
            {
                self.transaction = true;
                self.instructions.all |= request.instructions;
                self.balances.all |= request.balances;
                self.token_balances.all |= request.token_balances;
                self.logs.all |= request.logs;
            }
        }
    }

    fn add_instructions(&mut self, query: &Query, subject: &mut Subject<'_, '_>) {
        let transaction = subject.transaction;
        let instructions = &transaction.instructions;
        for request in &query.instructions {
            for (ordinal, instruction) in instructions.iter().enumerate() {
                let has = |account: usize| {
                    account == instruction.program
                        || instruction.accounts.iter().any(|&own| usize::from(own) == account)
                };
                if !(request.matches(transaction, instruction)
                    && subject.is_for(&request.account, &request.watchlist, has)
                    && request.matches_decoded(subject, ordinal))
                {
                    continue;
                }
                self.instructions.add(ordinal);
                self.transaction |= request.transaction;
                self.instructions.all |= request.transaction_instructions;
                self.balances.all |= request.transaction_balances;
                self.token_balances.all |= request.transaction_token_balances;
                if request.inner_instructions {
                    transaction.descendants(ordinal).for_each(|below| self.instructions.add(below));
                }
                if request.parent_instructions {
                    std::iter::successors(instruction.parent, |&up| {
                        instructions[up as usize].parent
                    })
                    .for_each(|ancestor| self.instructions.add(ancestor as usize));
                }
                if request.logs {
                    let lines = subject.trace().logs.iter().enumerate();
                    lines
                        .filter(|(_, log)| log.instruction == ordinal)
                        .for_each(|(at, _)| self.logs.add(at));
                }
            }
        }
    }

    fn add_balances(&mut self, query: &Query, transaction: &Transaction<'_>) {
        for request in &query.balances {
            for (position, balance) in transaction.balances.iter().enumerate() {
                if request.account.allows(transaction.account(balance.account)) {
                    self.balances.add(position);
                    self.transaction |= request.transaction;
                    self.instructions.all |= request.transaction_instructions;
                }
            }
        }
        for request in &query.token_balances {
            for (position, balance) in transaction.token_balances.iter().enumerate() {
                if request.matches(transaction, balance) {
                    self.token_balances.add(position);
                    self.transaction |= request.transaction;
                    self.instructions.all |= request.transaction_instructions;
                    self.balances.all |= request.transaction_balances;
                    self.token_balances.all |= request.transaction_token_balances;
                }
            }
        }
    }

    fn add_logs(&mut self, query: &Query, subject: &mut Subject<'_, '_>) {
        let transaction = subject.transaction;
        for request in &query.logs {
            for (position, log) in subject.trace().logs.iter().enumerate() {
                let program =
                    transaction.account(transaction.instructions[log.instruction].program);
                if request.program_id.allows(program)
                    && request.kind.as_ref().is_none_or(|kinds| kinds.contains(&log.kind))
                {
                    self.logs.add(position);
                    self.transaction |= request.transaction;
                    if request.instruction {
                        self.instructions.add(log.instruction);
                    }
                }
            }
        }
    }

    fn add_events(&mut self, query: &Query, subject: &mut Subject<'_, '_>) {
        let transaction = subject.transaction;
        let is_committed = transaction.outline.failure.is_none();
        for request in query.events.iter().filter(|r| r.is_committed != Some(!is_committed)) {
            let may_emit = |&ordinal: &usize| {
                request.program_id.allows(transaction.program(ordinal))
                    && request.protocol.allows(|| subject.protocol(ordinal))
            };
            let emitters: Vec<_> = (0..transaction.instructions.len()).filter(may_emit).collect();
            if emitters.is_empty() {
                continue;
            }
            for (position, event) in subject.events().iter().enumerate() {
                if emitters.contains(&event.ordinal)
                    && request.name.allows(|| Some(event.decoded.name))
                    && (request.args.is_empty()
                        || request.args_join.holds(&request.args, event.args.as_str()))
                {
                    self.events.add(position);
                    self.transaction |= request.transaction;
                    if request.instruction {
                        self.instructions.add(event.ordinal);
                    }
                }
            }
        }
    }
}

impl Subject<'_, '_> {
    /// Whether both filters allow one of the accounts that `has` picks, or the owner of one.
    #[inline(always)]
    fn is_for(
        &mut self,
        accounts: &Filter<Account>,
        watchlists: &Filter<Text>,
        has: impl Fn(usize) -> bool,
    ) -> bool {
        let mut own = self.transaction.outline.accounts.iter().enumerate();
        (accounts.values().is_none()
            || own.any(|(at, address)| accounts.allows(address) && has(at))
            || self.owners().iter().any(|(at, owner)| accounts.allows(owner) && has(*at)))
            && (watchlists.values().is_none()
                || self
                    .watched()
                    .iter()
                    .any(|(at, name)| has(*at) && watchlists.allows(name.as_bytes())))
    }
}

impl InstructionRequest {
    #[inline(always)]
    fn matches(&self, transaction: &Transaction<'_>, instruction: &Instruction<'_>) -> bool {
        let data = instruction.data.unwrap_or_default();
        let account = |index: &u8| transaction.account(*index);
        self.program_id.allows(transaction.account(instruction.program))
            && self
                .is_committed
                .is_none_or(|wanted| wanted == transaction.outline.failure.is_none())
            && self.discriminator.allows(data)
            && self.d1.allows(data)
            && self.d2.allows(data)
            && self.d4.allows(data)
            && self.d8.allows(data)
            && self.mentions_account.allows_any(instruction.accounts.iter().map(account))
            && self.positions().iter().enumerate().all(|(position, filter)| {
                filter.allows_any(instruction.accounts.get(position).into_iter().map(account))
            })
    }

    #[inline(always)]
    fn matches_decoded(&self, subject: &mut Subject<'_, '_>, ordinal: usize) -> bool {
        self.protocol.allows(|| subject.protocol(ordinal))
            && self.name.allows(|| Some(subject.decoded(ordinal).0?.name))
            && (self.args.is_empty()
                || self.args_join.holds(&self.args, subject.decoded(ordinal).1))
    }
}

impl TokenBalanceRequest {
    fn matches(&self, transaction: &Transaction<'_>, balance: &TokenBalance<'_>) -> bool {
        self.account.allows(transaction.account(balance.account))
            && self.texts().iter().zip(texts_of(balance)).all(|(filter, text)| filter.allows(text))
    }
}

/// What [`TokenBalanceRequest::texts`] are compared with, in the same order.
pub(super) fn texts_of<'a>(TokenBalance { pre, post, .. }: &TokenBalance<'a>) -> [&'a [u8]; 6] {
    [pre.owner, post.owner, pre.mint, post.mint, pre.program, post.program]
}
