//! The tables that are decoded from a transaction, and are not needed to rebuild it.

use super::Subject;
use super::columns::{F64, Flags, Lists, Texts, U32, U64, columns};
use crate::decode::{Decoded, Program};
use crate::effects::creations::{self, TokenChange};
use crate::effects::swaps::{self, Leg};
use crate::effects::{Call, Party, is_quote};
use crate::json::Json;

columns!(Decoding { protocol: Texts, name: Texts, args: Texts, decoded: Texts });

impl Decoding {
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        program: Option<&Program>,
        decoded: Option<Decoded<'_>>,
        args: &Json,
    ) {
        self.protocol.0.push_option(program.map(|program| &program.protocol));
        self.name.0.push_option(decoded.map(|decoded| decoded.name));
        self.args.0.push_option(decoded.map(|_| &args.0).filter(|args| !args.is_empty()));
        self.decoded.0.push_option(decoded.map(|decoded| decoded.fit.name()));
    }
}

columns!(Events {
    tx_index: U32,
    event_index: U32,
    ordinal: U32,
    signature: Texts,
    success: Flags,
    program_id: Texts,
    decoding: Decoding,
});

impl Events {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        let Subject { index, transaction, signature, programs, events, book, json, .. } = subject;
        let mut count = 0;
        for event @ (ordinal, _) in events.all() {
            let program = programs[ordinal];
            let decoded = program.and_then(|program| program.event(transaction, event, book, json));
            if decoded.is_none() {
                continue;
            }
            self.tx_index.push(*index);
            self.event_index.push(count);
            self.ordinal.push(ordinal as u32);
            self.signature.0.push(*signature);
            let outline = &transaction.outline;
            self.success.push(outline.has_meta.then_some(outline.failure.is_none()));
            self.program_id.0.push(book.traced(transaction.instructions[ordinal].program));
            self.decoding.push(program, decoded, json);
            count += 1;
        }
    }
}

columns!(Transfers {
    tx_index: U32,
    transfer_index: U32,
    ordinal: U32,
    signature: Texts,
    kind: Texts,
    source: Texts,
    destination: Texts,
    source_owner: Texts,
    destination_owner: Texts,
    mint: Texts,
    amount: U64,
    decimals: U32,
});

impl Transfers {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        let Subject { index, transaction, signature, ledger, book, .. } = subject;
        let mut push_party = |party: Option<Party>, account: &mut Texts, owner: &mut Texts| {
            let named = party.map(|party| (party, book.text(transaction, party.account)));
            account.0.push_option(named.map(|(_, text)| text));
            owner.0.push_option(named.and_then(|(party, text)| ledger.owner(party, text)));
        };
        for (transfer, position) in ledger.transfers.iter().zip(0u32..) {
            self.tx_index.push(*index);
            self.transfer_index.push(position);
            self.ordinal.push(transfer.ordinal.map(|ordinal| ordinal as u32));
            self.signature.0.push(*signature);
            self.kind.0.push(transfer.kind.name());
            push_party(transfer.source, &mut self.source, &mut self.source_owner);
            push_party(transfer.destination, &mut self.destination, &mut self.destination_owner);
            let token = ledger.token(transfer);
            self.mint.0.push_option(token.mint);
            self.amount.push(transfer.amount);
            self.decimals.push(token.decimals);
        }
    }
}

columns!(Amount { mint: Texts, amount: U64, decimals: U32 });

impl Amount {
    fn push(&mut self, leg: &Leg) {
        self.mint.0.push_option(leg.token.mint);
        self.amount.push(leg.amount);
        self.decimals.push(leg.token.decimals);
    }
}

columns!(Origin { signature: Texts, program_id: Texts, protocol: Texts });

impl Origin {
    fn push(&mut self, subject: &mut Subject<'_, '_>, call: &Call<'_>) {
        self.signature.0.push(subject.signature);
        self.program_id
            .0
            .push(subject.account(subject.transaction.instructions[call.ordinal].program));
        self.protocol.0.push(&call.program.idl.name);
    }
}

columns!(Swaps {
    tx_index: U32,
    swap_index: U32,
    ordinal: U32,
    path: Lists<U32>,
    origin: Origin,
    pool: Texts,
    trader: Texts,
    fee_payer: Texts,
    router: Texts,
    given: Amount,
    taken: Amount,
    base: Amount,
    quote: Amount,
    side: Texts,
    price: F64,
    fee: U64,
    fee_apart: U64,
    fee_mint: Texts,
    incomplete: Texts,
});

impl Swaps {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        let (transaction, mut count) = (subject.transaction, 0);
        for call in subject.calls {
            for swap in swaps::read(&mut subject.context(), call) {
                self.tx_index.push(subject.index);
                self.swap_index.push(count);
                self.ordinal.push(call.ordinal as u32);
                transaction.visit_path(call.ordinal, &mut |step| self.path.items.push(step));
                self.path.close_row();
                self.origin.push(subject, call);
                self.pool.0.push_option(swap.pool);
                self.trader.0.push(subject.account(swap.trader));
                self.fee_payer.0.push(subject.account(0));
                let caller = transaction.instructions[call.ordinal].parent;
                let router = caller.map(|at| transaction.instructions[at as usize].program);
                self.router.0.push_option(router.map(|program| subject.account(program)));
                self.push_amounts(
                    &swap.given,
                    &swap.taken,
                    swap.given.amount.or(swap.taken.amount).is_some(),
                );
                self.fee.push(swap.fee.as_ref().map(|fee| fee.total));
                self.fee_apart.push(swap.fee.as_ref().map(|fee| fee.apart));
                self.fee_mint.0.push_option(swap.fee.and_then(|fee| fee.mint));
                let lacks_mint = swap.given.token.mint.and(swap.taken.token.mint).is_none();
                self.incomplete.0.push_option(
                    swap.incomplete.or(lacks_mint.then_some("a mint is not recorded")),
                );
                count += 1;
            }
        }
    }

    /// Without a direction, there is still a base and a quote.
    fn push_amounts(&mut self, given: &Leg, taken: &Leg, has_direction: bool) {
        let mints = given.token.mint.zip(taken.token.mint);
        let is_buy = mints.map(|(given, taken)| is_quote(given.bare(), taken.bare()));
        let unknown = &Leg::default();
        let [base, quote] = is_buy
            .map_or([unknown; 2], |is_buy| if is_buy { [taken, given] } else { [given, taken] });
        self.given.push(if has_direction { given } else { unknown });
        self.taken.push(if has_direction { taken } else { unknown });
        self.base.push(base);
        self.quote.push(quote);
        let side =
            is_buy.filter(|_| has_direction).map(|is_buy| if is_buy { "buy" } else { "sell" });
        self.side.0.push_option(side);
        let whole = |leg: &Leg| {
            let amount = leg.amount.filter(|&amount| amount > 0)?;
            Some(amount as f64 / 10f64.powi(leg.token.decimals?.min(u8::MAX.into()) as i32))
        };
        self.price.push(whole(quote).zip(whole(base)).map(|(quote, base)| quote / base));
    }
}

columns!(TokenChanges {
    tx_index: U32,
    ordinal: U32,
    signature: Texts,
    mint: Texts,
    metadata: Texts,
    is_new: Flags,
    creator: Texts,
    launchpad: Texts,
    token_program: Texts,
    decimals: U32,
    name: Texts,
    symbol: Texts,
    uri: Texts,
});

impl TokenChanges {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        let mut changes: Vec<TokenChange> = Vec::new();
        for call in subject.calls {
            creations::add_token_change(&mut subject.context(), call, &mut changes);
        }
        for change in changes {
            self.tx_index.push(subject.index);
            self.ordinal.push(change.ordinal as u32);
            self.signature.0.push(subject.signature);
            let (launchpad, launcher) = change.launch.unzip();
            let is_new = change.token_program.or(launcher).is_some();
            for (column, account) in [
                (&mut self.mint, change.mint),
                (&mut self.metadata, change.metadata),
                (&mut self.creator, is_new.then_some(launcher.unwrap_or(0))),
                (&mut self.token_program, change.token_program),
            ] {
                column.0.push_option(account.map(|account| subject.account(account)));
            }
            self.is_new.push(is_new);
            self.launchpad.0.push_option(launchpad);
            self.decimals.push(change.decimals);
            for (column, text) in
                [&mut self.name, &mut self.symbol, &mut self.uri].into_iter().zip(change.naming)
            {
                column.0.push_option(text);
            }
        }
    }
}

columns!(PoolCreations {
    tx_index: U32,
    ordinal: U32,
    origin: Origin,
    pool: Texts,
    creator: Texts,
    base_mint: Texts,
    quote_mint: Texts,
});

impl PoolCreations {
    pub(super) fn push(&mut self, subject: &mut Subject<'_, '_>) {
        for call in subject.calls {
            let Some(new) = creations::pool(&mut subject.context(), call) else { continue };
            self.tx_index.push(subject.index);
            self.ordinal.push(call.ordinal as u32);
            self.origin.push(subject, call);
            self.pool.0.push(subject.account(new.pool));
            self.creator.0.push(subject.account(new.creator));
            self.base_mint.0.push(new.base);
            self.quote_mint.0.push(new.quote);
        }
    }
}
