//! The tables that hold the parts of a transaction.

use slotflow_chain::transaction::TokenAmount;

use super::Subject;
use super::columns::{Bytes, Flags, Lists, Texts, Twice, U32, U64, columns};
use super::decoded::Decoding;
use super::records::{Records, error_text};

columns!(Instructions {
    tx_index: U32,
    ordinal: U32,
    path: Lists<U32>,
    signature: Texts,
    program_id: Texts,
    accounts: Lists<Texts>,
    data: Bytes,
    success: Flags,
    error: Texts,
    compute_units: U64,
    first_of_program: Flags,
    is_top_level: Flags,
    account_count: U32,
    transaction_fee: U64,
    transaction_compute_units: U64,
    transaction_error: Texts,
    decoding: Decoding,
    records: Records,
});

impl Instructions {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        let transaction = subject.transaction;
        let outline = &transaction.outline;
        let success = outline.has_meta.then_some(outline.failure.is_none());
        let (mut programs, error) = (Vec::new(), error_text(subject));
        for (ordinal, instruction) in transaction.instructions.iter().enumerate() {
            self.tx_index.push(subject.index);
            self.ordinal.push(ordinal as u32);
            transaction.visit_path(ordinal, &mut |step| self.path.items.push(step));
            self.path.close_row();
            self.signature.0.push(subject.signature);
            self.program_id.0.push(subject.account(instruction.program));
            for &account in instruction.accounts {
                self.accounts.items.0.push(subject.account(account.into()));
            }
            self.accounts.close_row();
            self.data.push_option(instruction.data);
            self.success.push(success);
            let outcome = &subject.trace.outcomes[ordinal];
            self.error.0.push_option(outcome.error.as_deref());
            self.compute_units.push(outcome.compute_units);

            let program = transaction.account(instruction.program);
            let is_first = !programs.contains(&program);
            programs.extend(is_first.then_some(program));
            self.first_of_program.push(is_first);
            self.is_top_level.push(instruction.parent.is_none());
            self.account_count.push(instruction.accounts.len() as u32);
            self.transaction_fee.push(outline.fee);
            self.transaction_compute_units.push(outline.compute_units.unwrap_or(0));
            self.transaction_error.0.push_option(error.as_ref());

            let Subject { programs, book, json, .. } = subject;
            let decoded = programs[ordinal]
                .and_then(|program| program.instruction(transaction, ordinal, book, json));
            self.decoding.push(programs[ordinal], decoded, json);
            let name = programs[ordinal].map(|_| decoded.map_or("unknown", |it| it.name));
            self.records.push(transaction, ordinal, name);
        }
    }
}

columns!(Logs {
    tx_index: Twice<U32>,
    log_index: U32,
    ordinal: U32,
    path: Lists<U32>,
    program_id: Texts,
    kind: Texts,
    message: Texts,
});

impl Logs {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        let Subject { index, transaction, trace, book, .. } = subject;
        for log in &trace.logs {
            self.tx_index.0.push(*index);
            self.log_index.push(log.index as u32);
            self.ordinal.push(log.instruction as u32);
            transaction.visit_path(log.instruction, &mut |step| self.path.items.push(step));
            self.path.close_row();
            let program = transaction.instructions[log.instruction].program;
            self.program_id.0.push(book.text(transaction, program).bare());
            self.kind.0.push(log.kind.name());
            self.message.0.push(log.message);
        }
    }
}

columns!(Account {
    tx_index: Twice<U32>,
    account_index: U32,
    account: Texts,
});

impl Account {
    fn push(&mut self, subject: &mut Subject<'_, '_>, account: usize) {
        self.tx_index.0.push(subject.index);
        self.account_index.push(account as u32);
        self.account.0.push(subject.account(account));
    }
}

columns!(Balances { account: Account, pre: U64, post: U64 });

impl Balances {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        for balance in &subject.transaction.balances {
            self.account.push(subject, balance.account);
            self.pre.push(balance.pre);
            self.post.push(balance.post);
        }
    }
}

columns!(TokenSide { mint: Texts, owner: Texts, program_id: Texts, decimals: U32, amount: U64 });

impl TokenSide {
    fn push(&mut self, side: &TokenAmount<'_>) {
        self.mint.0.push_option(Some(side.mint).filter(|text| !text.is_empty()));
        self.owner.0.push_option(Some(side.owner).filter(|text| !text.is_empty()));
        self.program_id.0.push_option(Some(side.program).filter(|text| !text.is_empty()));
        self.decimals.push(side.decimals);
        self.amount.push(super::frames::number(side.amount));
    }
}

columns!(TokenBalances { account: Account, pre: TokenSide, post: TokenSide });

impl TokenBalances {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        for balance in &subject.transaction.token_balances {
            self.account.push(subject, balance.account);
            self.pre.push(&balance.pre);
            self.post.push(&balance.post);
        }
    }
}
