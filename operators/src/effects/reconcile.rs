//! Closes the difference between what the instructions moved and what the balances show.
//!
//! That difference is the only sign of a Token-2022 fee on a plain transfer, of withdrawn fees, and
//! of lamports that a program took from an account that it owns.

use slotflow_chain::Transaction;
use slotflow_chain::addresses::{ASSOCIATED_TOKEN, SYSTEM, TOKEN, TOKEN_2022};

use super::ledger::{Holding, Kind, Ledger, Party, Token, Transfer, balance_of, clamp, token_of};
use crate::address_book::AddressText;

const BASIS_POINTS: u128 = 10_000;

impl Ledger {
    pub(super) fn reconcile(&mut self, transaction: &Transaction<'_>) {
        for listed in &transaction.token_balances {
            let (account, post) = (listed.account, &listed.post);
            let holding = match (self.current[account], balance_of(post)) {
                (Some(holding), _) => holding,
                (None, None) => continue,
                (None, Some(_)) => {
                    self.hold(Holding { account, balance: Some(0), ..Holding::default() })
                }
            };
            let held = &mut self.holdings[holding];
            if held.token.decimals.is_none() || held.owner.is_none() {
                held.token.learn(token_of(post));
                held.owner = held.owner.or(AddressText::of_text(post.owner));
            }
            self.settle(holding, balance_of(post).unwrap_or(0));
        }
        self.share_decimals();
        self.settle_excess();
        self.add_direct_moves(transaction);
        let is_stated =
            |kind: Kind| matches!(kind, Kind::Sol | Kind::Token | Kind::Mint | Kind::Burn);
        self.transfers.retain(|transfer| transfer.amount > 0 || is_stated(transfer.kind));
    }

    /// Makes the holding's transfers add up to the balance that it is known to have.
    pub(super) fn settle(&mut self, holding: usize, actual: i128) {
        let Holding { account, balance, .. } = self.holdings[holding];
        let Some(mut surplus) = balance.map(|balance| actual - balance).filter(|&more| more != 0)
        else {
            return;
        };
        let is_own = |party: Option<Party>| party.is_some_and(|party| party.account == account);
        let is_open = |&at: &usize| {
            let transfer = &self.transfers[at];
            transfer.is_open
                && !transfer.kind.is_lamports()
                && (is_own(transfer.source) || is_own(transfer.destination))
        };
        let (fees, credits): (Vec<usize>, Vec<usize>) = (0..self.transfers.len())
            .filter(is_open)
            .partition(|&at| self.transfers[at].kind == Kind::TransferFee);
        for &at in credits.iter().rev() {
            let amount = &mut self.transfers[at].amount;
            let corrected = clamp(i128::from(*amount) + surplus);
            surplus -= i128::from(corrected) - i128::from(*amount);
            *amount = corrected;
        }
        // Each fee follows its transfer.
        let amounts: Vec<u64> = fees.iter().map(|at| self.transfers[at - 1].amount).collect();
        for (at, fee) in fees.into_iter().zip(split_fee(clamp(-surplus), &amounts)) {
            (self.transfers[at].amount, self.transfers[at].is_open) = (fee, false);
            surplus += i128::from(fee);
        }
        let ends = if surplus > 0 { [None, Some(account)] } else { [Some(account), None] };
        self.record(Kind::Unexplained, ends, clamp(surplus.abs()), false);
        self.holdings[holding].balance = Some(actual);
    }

    /// An account that was opened and closed is in no list, but another may have its mint.
    fn share_decimals(&mut self) {
        for at in 0..self.holdings.len() {
            let Token { mint: mint @ Some(_), decimals: None } = self.holdings[at].token else {
                continue;
            };
            let known = self.holdings.iter().map(|held| &held.token).chain(&self.mints);
            self.holdings[at].token.decimals =
                known.filter(|token| token.mint == mint).find_map(|token| token.decimals);
        }
    }

    /// A withdrawal of excess lamports is what its source lacks, or what closing it did not pay.
    fn settle_excess(&mut self) {
        for at in 0..self.transfers.len() {
            let Transfer {
                kind: Kind::Sol,
                is_open: true,
                source: Some(from),
                destination: Some(to),
                ..
            } = self.transfers[at]
            else {
                continue;
            };
            let unpaid = |party: Party| {
                self.final_lamports
                    .get(party.account)
                    .map_or(0, |end| end - self.lamports[party.account])
            };
            let closing = self.transfers[at..].iter().position(|later| {
                later.kind == Kind::Close
                    && later.source.is_some_and(|source| source.account == from.account)
            });
            let payer =
                closing.and_then(|later| self.transfers[at + later].destination).unwrap_or(from);
            let amount = clamp(unpaid(to).min(-unpaid(payer)));
            self.lamports[payer.account] -= i128::from(amount);
            self.lamports[to.account] += i128::from(amount);
            self.transfers[at].amount = amount;
            if let Some(later) = closing {
                let closed = &mut self.transfers[at + later].amount;
                *closed = closed.saturating_sub(amount);
            }
        }
    }

    fn add_direct_moves(&mut self, transaction: &Transaction<'_>) {
        let changes = self.final_lamports.iter().zip(&self.lamports).map(|(end, now)| end - now);
        let (debits, credits): (Vec<_>, Vec<_>) = changes
            .enumerate()
            .filter(|(_, change)| *change != 0)
            .partition(|(_, change)| *change < 0);
        let is_balanced =
            debits.iter().chain(&credits).map(|(_, change)| change).sum::<i128>() == 0;
        // With several on each side, nothing says who paid whom.
        let (payer, payee) = match (&debits[..], &credits[..]) {
            (&[(payer, _)], _) if is_balanced => (Some(payer), None),
            (_, &[(payee, _)]) if is_balanced => (None, Some(payee)),
            _ => (None, None),
        };
        for (account, change) in debits.into_iter().chain(credits) {
            if Some(account) != payer.or(payee) {
                let ends = if change < 0 { [Some(account), payee] } else { [payer, Some(account)] };
                self.ordinal = ends[0].and_then(|source| debitor(transaction, source));
                self.record(Kind::Direct, ends, clamp(change.abs()), false);
            }
        }
    }
}

/// The instruction that took lamports from the account, if only one can have.
fn debitor(transaction: &Transaction<'_>, account: usize) -> Option<usize> {
    let could = |&ordinal: &usize| {
        !matches!(*transaction.program(ordinal), SYSTEM | TOKEN | TOKEN_2022 | ASSOCIATED_TOKEN)
            && transaction.instructions[ordinal]
                .accounts
                .iter()
                .any(|&at| usize::from(at) == account)
    };
    // A caller lists all that it passes on.
    let is_innermost =
        |&ordinal: &usize| !transaction.descendants(ordinal).any(|below| could(&below));
    let mut candidates = (0..transaction.instructions.len()).filter(could).filter(is_innermost);
    candidates.next().filter(|_| candidates.next().is_none())
}

/// Shares a total fee among transfers as a mint would: at one rate, rounded up, and up to a cap.
fn split_fee(total: u64, amounts: &[u64]) -> Vec<u64> {
    let fees = |rate: u128, cap: u128| {
        amounts
            .iter()
            .map(move |&amount| (u128::from(amount) * rate).div_ceil(BASIS_POINTS).min(cap))
    };
    let least_enough = |most: u128, sum: &dyn Fn(u128) -> u128| {
        let (mut low, mut high) = (0, most);
        while low < high {
            let middle = low.midpoint(high);
            (low, high) =
                if sum(middle) < total.into() { (middle + 1, high) } else { (low, middle) };
        }
        low
    };
    let rate = least_enough(BASIS_POINTS, &|rate| fees(rate, u128::MAX).sum());
    let cap = least_enough(total.into(), &|cap| fees(rate, cap).sum());
    let mut left = total;
    let take = |fee: u128| {
        let fee = left.min(fee as u64);
        left -= fee;
        fee
    };
    fees(rate, cap).map(take).collect()
}
