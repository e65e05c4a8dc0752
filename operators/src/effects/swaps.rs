//! One mechanism for every DEX: a swap is what its own transfers did to its pool's vaults.
//!
//! Transfers are inner instructions, so a truncated log changes no amount. The event gives only the
//! fee, and the quote of a pool that moves it without a transfer or keeps the fees beside it.

use super::{Call, Context, Kind, Party, Token, Transfer};
use crate::address_book::AddressText;
use crate::decode::builtin::{FeeSide, Role, TradeEvent};
use crate::decode::path;

/// What went one way.
#[derive(Clone, Copy, Default)]
pub(crate) struct Leg {
    pub(crate) token: Token,
    pub(crate) amount: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Swap {
    pub(crate) pool: Option<AddressText>,
    pub(crate) trader: usize,
    pub(crate) given: Leg,
    pub(crate) taken: Leg,
    pub(crate) fee: Option<Fee>,
    /// Why an amount is missing.
    pub(crate) incomplete: Option<&'static str>,
}

pub(crate) struct Fee {
    pub(crate) total: u64,
    pub(crate) apart: u64,
    pub(crate) mint: Option<AddressText>,
}

/// What a swap's event says.
#[derive(Default)]
struct Said {
    lamports: Option<u64>,
    quote: Option<u64>,
    within: Option<u64>,
    apart: Option<u64>,
    /// Otherwise the fee is on the quote.
    is_fee_on_input: Option<bool>,
}

/// One pool that an instruction trades against.
struct Hop<'t> {
    pool: Option<usize>,
    vaults: [Option<usize>; 2],
    transfers: &'t [Transfer],
}

/// The swaps of a call, if it is a swap instruction.
pub(crate) fn read(context: &mut Context<'_>, call: &Call<'_>) -> Vec<Swap> {
    let Some(trader) = call.first(Role::Trader) else { return Vec::new() };
    let transaction = context.transaction;
    let below = transaction.descendants(call.ordinal);
    let is_own = |ordinal: usize| {
        let parent = transaction.instructions[ordinal].parent;
        below.contains(&ordinal) && (call.program.is_nested || parent == Some(call.ordinal as u32))
    };
    let is_own = |transfer: &&Transfer| {
        transfer.kind != Kind::Direct && transfer.ordinal.is_some_and(is_own)
    };
    let transfers: Vec<Transfer> =
        context.ledger.transfers.iter().filter(is_own).copied().collect();

    let mut vaults = call.all(Role::Vault);
    let listed = |pool| Hop {
        pool: Some(pool),
        vaults: [vaults.next(), vaults.next()],
        transfers: &transfers,
    };
    let mut hops: Vec<Hop<'_>> = call.all(Role::Pool).map(listed).collect();
    if call.first(Role::Routed).is_some() {
        hops = hops_by_transfers(&transfers);
    }
    if hops.is_empty() {
        return vec![Swap {
            trader,
            incomplete: Some("its pools are not known"),
            ..Swap::default()
        }];
    }
    let swap = |(nth, hop): (usize, &Hop<'_>)| Swap { trader, ..hop.read(context, call, nth) };
    hops.iter().enumerate().map(swap).collect()
}

/// Each pool takes one transfer and then makes one.
fn hops_by_transfers(mut transfers: &[Transfer]) -> Vec<Hop<'_>> {
    let mut hops = Vec::new();
    loop {
        let mut tokens = transfers.iter().enumerate().filter(|(_, t)| t.kind == Kind::Token);
        let Some(((_, paid), (_, repaid))) = tokens.next().zip(tokens.next()) else { return hops };
        let vaults = [paid.destination, repaid.source].map(|party| Some(party?.account));
        let (own, rest) = transfers.split_at(tokens.next().map_or(transfers.len(), |(at, _)| at));
        hops.push(Hop { pool: None, vaults, transfers: own });
        transfers = rest;
    }
}

fn is(party: Option<Party>, account: Option<usize>) -> bool {
    party.is_some_and(|party| Some(party.account) == account)
}

impl Hop<'_> {
    fn read(&self, context: &mut Context<'_>, call: &Call<'_>, nth: usize) -> Swap {
        let trades = &call.program.trades;
        let mut said =
            trades.iter().find_map(|trade| Some(trade.read(context.event(call, trade.name, nth)?)));
        let mut tokens = self
            .vaults
            .map(|vault| vault.map(|at| context.ledger.token_of(at)).unwrap_or_default());
        let mut changes = self.vaults.map(|vault| self.change(vault));
        let mut incomplete = (changes == [None; 2]).then_some("it has no transfers");

        let is_buy = changes[0] < Some(0);
        let keeps_fees = call.first(Role::Keeper).is_some();
        let is_in_lamports = changes[1].is_none() && trades.iter().any(|t| t.lamports.is_some());
        if is_in_lamports || (keeps_fees && incomplete.is_none()) {
            let stated =
                said.as_ref().and_then(|s| if is_in_lamports { s.lamports } else { s.quote });
            let paid = self.paid_in_sol(true).filter(|_| is_buy && !keeps_fees);
            let quote = stated.map(i128::from).or(paid);
            changes[1] = quote.map(|quote| if is_buy { quote } else { -quote });
            incomplete = incomplete.or(quote.is_none().then_some("its event is missing"));
        } else if incomplete.is_none() {
            changes = changes.map(|change| change.or(Some(0)));
        }
        if is_in_lamports {
            tokens[1] = Token::sol();
        }
        let mut unless = trades.iter().filter_map(|trade| trade.unless);
        if keeps_fees && unless.any(|name| context.event(call, name, 0).is_some()) {
            (changes[1], said, incomplete) =
                (None, None, Some("it went past the end of its curve"));
        }

        let [first, second] = changes.map(|change| change.unwrap_or(0));
        let [input, output] = if first > 0 || second < 0 { [0, 1] } else { [1, 0] };
        if first.signum() * second.signum() > 0 {
            (changes, incomplete) = ([None; 2], Some("both vaults moved the same way"));
        }
        let mut amounts = [input, output].map(|side| u64::try_from(changes[side]?.abs()).ok());
        if trades.iter().all(|trade| trade.apart.is_empty()) {
            // The fee is part of the trade, even where some of it goes on to another account.
            amounts[0] = amounts[0].map(|change| self.given(self.vaults[input]).unwrap_or(change));
            amounts[1] = amounts[1].map(|change| {
                self.taken(self.vaults[output], call.first(Role::Receiver)).unwrap_or(change)
            });
        }

        let fee = said.and_then(|said| {
            // The oldest events of such a pool have no fee, which a buyer pays by transfer.
            let transferred = || u64::try_from(self.paid_in_sol(false)?).ok();
            let apart = said.apart.or_else(|| said.lamports.and_then(|_| transferred()));
            let total = said
                .within
                .or(apart)
                .map(|_| said.within.unwrap_or(0).saturating_add(apart.unwrap_or(0)))?;
            let side =
                said.is_fee_on_input.map_or(1, |on_input| if on_input { input } else { output });
            Some(Fee { total, apart: apart.unwrap_or(0), mint: tokens[side].mint })
        });
        Swap {
            pool: self.pool(context),
            trader: 0,
            given: Leg { token: tokens[input], amount: amounts[0] },
            taken: Leg { token: tokens[output], amount: amounts[1] },
            fee,
            incomplete,
        }
    }

    /// A pool that is not listed is the owner of its vaults.
    fn pool(&self, context: &mut Context<'_>) -> Option<AddressText> {
        if let Some(pool) = self.pool {
            return Some(context.text(pool));
        }
        let vault = self.tokens().next()?.destination?;
        context.ledger.owner(vault, context.book.text(context.transaction, vault.account))
    }

    fn tokens(&self) -> impl Iterator<Item = &Transfer> {
        self.transfers.iter().filter(|transfer| transfer.kind == Kind::Token)
    }

    /// What the vault gained, if any transfer touched it.
    fn change(&self, vault: Option<usize>) -> Option<i128> {
        let own = self
            .transfers
            .iter()
            .filter(|t| matches!(t.kind, Kind::Token | Kind::TransferFee | Kind::Burn));
        let own = own.filter(|t| is(t.source, vault) || is(t.destination, vault));
        let signed = |t: &Transfer| {
            i128::from(t.amount)
                * (i128::from(is(t.destination, vault)) - i128::from(is(t.source, vault)))
        };
        own.map(signed).reduce(|a, b| a + b)
    }

    /// The SOL that was sent to the pool, or else to anyone but the pool.
    fn paid_in_sol(&self, to_pool: bool) -> Option<i128> {
        let sent = self
            .transfers
            .iter()
            .filter(|t| t.kind == Kind::Sol && is(t.destination, self.pool) == to_pool);
        sent.map(|transfer| i128::from(transfer.amount)).reduce(|a, b| a + b)
    }

    /// All that left the account which paid the vault.
    fn given(&self, vault: Option<usize>) -> Option<u64> {
        let main = self.tokens().filter(|t| is(t.destination, vault)).max_by_key(|t| t.amount)?;
        let mut sent =
            self.tokens().filter(|t| is(t.source, main.source.map(|payer| payer.account)));
        sent.try_fold(0u64, |sum, transfer| sum.checked_add(transfer.amount))
    }

    /// What arrived of the vault's payment to the trader. Its other payments are fees.
    fn taken(&self, vault: Option<usize>, receiver: Option<usize>) -> Option<u64> {
        let payments = self.tokens().filter(|t| is(t.source, vault));
        let main = payments.max_by_key(|t| (is(t.destination, receiver), t.amount))?;
        let is_its_fee = |fee: &&Transfer| {
            fee.kind == Kind::TransferFee
                && fee.ordinal == main.ordinal
                && is(fee.source, main.destination.map(|to| to.account))
        };
        main.amount.checked_sub(self.transfers.iter().find(is_its_fee).map_or(0, |fee| fee.amount))
    }
}

impl TradeEvent {
    fn read(&self, args: &str) -> Said {
        let number = |field: &str| path::first(args, field)?.parse::<u64>();
        let flag = |field: &str| path::first(args, field)?.parse::<bool>();
        let fee = |field: &&str| match field.split_once('?') {
            Some((field, condition)) => number(field).filter(|_| flag(condition) == Some(true)),
            None => number(field),
        };
        let sum = |fields: &[&str]| fields.iter().filter_map(fee).reduce(u64::saturating_add);
        Said {
            lamports: self.lamports.and_then(number),
            quote: self.quote.and_then(number),
            within: sum(&self.within),
            apart: sum(&self.apart),
            is_fee_on_input: match self.side {
                FeeSide::Quote => None,
                FeeSide::Input => Some(true),
                FeeSide::InputIf(field) => Some(flag(field) != Some(false)),
                FeeSide::InputIfDiffer(first, second) => Some(match flag(second) {
                    Some(second) => (number(first) > Some(0)) != second,
                    None => number(first) != number(second),
                }),
            },
        }
    }
}
