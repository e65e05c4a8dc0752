//! Follows lamports and tokens through a transaction, from the balances before it.
//!
//! Every change of a balance gets a transfer. Wrapped SOL is both a token and the lamports behind
//! it: moving the token moves them too, and `wrap` and `unwrap` change only the token. What no
//! instruction gives an amount for is [reconciled](super::reconcile) with the balances after.

use slotflow_chain::Transaction;
use slotflow_chain::addresses::{
    SOL_DECIMALS, STAKE, SYSTEM, TOKEN, TOKEN_2022, WRAPPED_SOL, WRAPPED_SOL_2022,
};
use slotflow_chain::transaction::{Side, TokenAmount};

use super::moves::{self, Move, Owner};
use crate::address_book::{AddressBook, AddressText};
use crate::decode::builtin::visit_members;
use crate::rows::number;

/// The most that a token account has ever had to keep for rent, under each program.
const MOST_RESERVE: [i128; 2] = [2_039_280, 2_074_080];

/// `docs/tables.md` says what each means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Sol,
    Fund,
    Close,
    Stake,
    Direct,
    Token,
    TransferFee,
    FeeWithdrawal,
    Mint,
    Burn,
    Wrap,
    Unwrap,
    Confidential,
    Unexplained,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sol => "sol",
            Self::Fund => "fund",
            Self::Close => "close",
            Self::Stake => "stake",
            Self::Direct => "direct",
            Self::Token => "token",
            Self::TransferFee => "transfer_fee",
            Self::FeeWithdrawal => "fee_withdrawal",
            Self::Mint => "mint",
            Self::Burn => "burn",
            Self::Wrap => "wrap",
            Self::Unwrap => "unwrap",
            Self::Confidential => "confidential",
            Self::Unexplained => "unexplained",
        }
    }

    pub(crate) fn is_lamports(self) -> bool {
        matches!(self, Self::Sol | Self::Fund | Self::Close | Self::Stake | Self::Direct)
    }
}

/// One end of a transfer.
#[derive(Clone, Copy)]
pub(crate) struct Party {
    pub(crate) account: usize,
    /// What it held then, if it was a token account.
    pub(super) holding: Option<usize>,
    /// How many holdings of any account there had been by then.
    earlier: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) ordinal: Option<usize>,
    pub(crate) kind: Kind,
    pub(crate) source: Option<Party>,
    pub(crate) destination: Option<Party>,
    pub(crate) amount: u64,
    /// Its instruction does not give its amount, or gives only a guess.
    pub(super) is_open: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Token {
    pub(crate) mint: Option<AddressText>,
    pub(crate) decimals: Option<u32>,
}

impl Token {
    pub(crate) fn sol() -> Self {
        Self { mint: AddressText::of_text(WRAPPED_SOL.as_bytes()), decimals: Some(SOL_DECIMALS) }
    }

    fn is_native(&self) -> bool {
        let mint = self.mint.as_ref().map(AddressText::bare);
        [WRAPPED_SOL, WRAPPED_SOL_2022].iter().any(|native| mint == Some(native.as_bytes()))
    }

    pub(super) fn learn(&mut self, other: Self) {
        *self = Self { mint: self.mint.or(other.mint), decimals: self.decimals.or(other.decimals) };
    }
}

/// A token account, from when it is opened or handed over until it is closed or handed over.
#[derive(Clone, Copy, Default)]
pub(super) struct Holding {
    pub(super) account: usize,
    pub(super) token: Token,
    pub(super) owner: Option<AddressText>,
    pub(super) balance: Option<i128>,
    /// For wrapped SOL, the lamports that are not tokens.
    pub(super) reserve: Option<i128>,
}

/// One transaction's transfers, in buffers that are used again for the next.
#[derive(Default)]
pub(crate) struct Ledger {
    pub(crate) transfers: Vec<Transfer>,
    pub(super) holdings: Vec<Holding>,
    /// For each account.
    pub(super) current: Vec<Option<usize>>,
    pub(super) lamports: Vec<i128>,
    pub(super) final_lamports: Vec<i128>,
    /// The mints whose decimals an instruction gave.
    pub(super) mints: Vec<Token>,
    /// The instruction that is being followed.
    pub(super) ordinal: Option<usize>,
}

impl Ledger {
    pub(crate) fn follow(&mut self, transaction: &Transaction<'_>, book: &mut AddressBook) {
        self.begin(transaction);
        for ordinal in 0..transaction.instructions.len() {
            self.ordinal = Some(ordinal);
            visit_members(transaction, ordinal, |data, accounts| {
                let found = match *transaction.program(ordinal) {
                    TOKEN | TOKEN_2022 => moves::token(data, accounts),
                    SYSTEM => moves::system(data, accounts),
                    STAKE => moves::stake(data, accounts),
                    _ => None,
                };
                found.into_iter().for_each(|found| self.apply(found, ordinal, transaction, book));
            });
        }
        self.ordinal = None;
        self.reconcile(transaction);
    }

    /// What a transfer moved. Lamports have no mint.
    pub(crate) fn token(&self, transfer: &Transfer) -> Token {
        match transfer.source.or(transfer.destination).and_then(|party| party.holding) {
            Some(holding) if !transfer.kind.is_lamports() => self.holdings[holding].token,
            _ => Token { mint: None, decimals: Some(SOL_DECIMALS) },
        }
    }

    /// What a token account holds, or last held.
    pub(crate) fn token_of(&self, account: usize) -> Token {
        let holding = self.holdings.iter().rfind(|holding| holding.account == account);
        holding.map(|holding| holding.token).unwrap_or_default()
    }

    /// The owner of a token account, if that is known. Any other account is its own.
    pub(crate) fn owner(&self, party: Party, own_text: &AddressText) -> Option<AddressText> {
        // An account is funded before it is opened.
        let is_its = |&at: &usize| self.holdings[at].account == party.account;
        let opened_later = || (party.earlier..self.holdings.len()).find(is_its);
        party.holding.or_else(opened_later).map_or(Some(*own_text), |at| self.holdings[at].owner)
    }

    fn begin(&mut self, transaction: &Transaction<'_>) {
        let Self { transfers, holdings, current, lamports, final_lamports, mints, .. } = self;
        let accounts = transaction.outline.accounts.len();
        transfers.clear();
        holdings.clear();
        mints.clear();
        current.clear();
        current.resize(accounts, None);
        lamports.clear();
        _ = transaction.outline.visit_lamports(Side::Pre, |pre| lamports.push(pre.into()));
        let has_lamports = !lamports.is_empty();
        lamports.resize(accounts, 0);
        final_lamports.clone_from(lamports);
        for balance in &transaction.balances {
            final_lamports[balance.account] = balance.post.into();
        }
        if has_lamports {
            lamports[0] -= i128::from(transaction.outline.fee);
        } else {
            final_lamports.clear();
        }
        for listed in transaction.token_balances.iter().filter(|both| !both.pre.mint.is_empty()) {
            let (account, pre) = (listed.account, &listed.pre);
            let (token, balance) = (token_of(pre), balance_of(pre));
            let owner = AddressText::of_text(pre.owner);
            let is_2022 = pre.mint == WRAPPED_SOL_2022.as_bytes();
            let most = self.lamports[account] - balance.unwrap_or(0);
            let most = most.min(MOST_RESERVE[usize::from(is_2022)]);
            let reserve = token.is_native().then(|| self.reserve(account, most, transaction));
            self.hold(Holding { account, token, owner, balance, reserve });
        }
    }

    /// The rate of rent changes, and is not recorded. Each sight of the account bounds its reserve.
    fn reserve(&self, account: usize, most: i128, transaction: &Transaction<'_>) -> i128 {
        let listed = transaction.token_balances.iter().find(|both| both.account == account);
        let at_end = || Some(self.final_lamports.get(account)? - balance_of(&listed?.post)?);
        at_end().map_or(most, |at_end| at_end.min(most))
    }

    pub(super) fn hold(&mut self, holding: Holding) -> usize {
        self.current[holding.account] = Some(self.holdings.len());
        self.holdings.push(holding);
        self.holdings.len() - 1
    }

    /// The account's holding. The oldest blocks do not list any.
    fn holding(&mut self, account: usize) -> usize {
        self.current[account]
            .unwrap_or_else(|| self.hold(Holding { account, ..Holding::default() }))
    }

    pub(super) fn record(
        &mut self,
        kind: Kind,
        ends: [Option<usize>; 2],
        amount: u64,
        is_open: bool,
    ) {
        let earlier = self.holdings.len();
        let party = |account: usize| Party { account, holding: self.current[account], earlier };
        let [source, destination] = ends.map(|end| end.map(party));
        self.transfers.push(Transfer {
            ordinal: self.ordinal,
            kind,
            source,
            destination,
            amount,
            is_open,
        });
        for (party, change) in [(source, -i128::from(amount)), (destination, amount.into())] {
            let Some(Party { account, holding, .. }) = party else { continue };
            let holding = holding.map(|at| &mut self.holdings[at]).filter(|_| !kind.is_lamports());
            let is_backed = holding.as_ref().is_some_and(|held| held.reserve.is_some());
            if kind.is_lamports() || (is_backed && kind == Kind::Token) {
                self.lamports[account] += change;
            }
            if let Some(Holding { balance: Some(balance), .. }) = holding {
                *balance += change;
            }
        }
    }

    fn all_lamports(&self, account: usize) -> u64 {
        clamp(self.lamports[account])
    }

    fn sync(&mut self, account: usize) {
        let at = self.holding(account);
        let Holding { balance, reserve, .. } = self.holdings[at];
        if let Some((balance, reserve)) = balance.zip(reserve) {
            let amount = clamp(self.lamports[account] - reserve - balance);
            self.record(Kind::Wrap, [None, Some(account)], amount, true);
        }
    }

    fn apply(
        &mut self,
        found: Move<'_>,
        ordinal: usize,
        transaction: &Transaction<'_>,
        book: &mut AddressBook,
    ) {
        let is_2022 = *transaction.program(ordinal) == TOKEN_2022;
        let mut named = |mint: usize, decimals: Option<u8>| Token {
            mint: Some(*book.text(transaction, mint)),
            decimals: decimals.map(Into::into),
        };
        match found {
            Move::Lamports { kind, from, to, amount } => {
                let amount = amount.unwrap_or(self.all_lamports(from));
                self.record(kind, [Some(from), Some(to)], amount, false);
            }
            Move::Tokens { from, to, amount, mint, fee } => {
                let mut token =
                    mint.map(|(mint, decimals)| named(mint, Some(decimals))).unwrap_or_default();
                let ends = [self.holding(from), self.holding(to)];
                ends.iter().for_each(|&at| token.learn(self.holdings[at].token));
                ends.iter().for_each(|&at| self.holdings[at].token = token);
                self.record(Kind::Token, [Some(from), Some(to)], amount, false);
                if is_2022 && from != to {
                    self.record(
                        Kind::TransferFee,
                        [Some(to), None],
                        fee.unwrap_or(0),
                        fee.is_none(),
                    );
                }
                self.cover(ends[0]);
            }
            Move::Credit { kind, account, mint, amount } => {
                let at = self.holding(account);
                self.holdings[at].token.learn(named(mint, None));
                self.record(kind, [None, Some(account)], amount.unwrap_or(0), amount.is_none());
            }
            Move::Debit { kind, account, mint, amount } => {
                let at = self.holding(account);
                self.holdings[at].token.learn(named(mint, None));
                self.record(kind, [Some(account), None], amount, false);
            }
            Move::NewMint { mint, decimals } => self.mints.push(named(mint, Some(decimals))),
            Move::Open { account, mint, owner } => {
                let mut token = named(mint, None);
                let owner = Some(match owner {
                    Owner::Listed(owner) => *book.text(transaction, owner),
                    Owner::Given(owner) => *book.text_of(owner),
                });
                let reserve = token.is_native().then(|| {
                    token.decimals = Some(SOL_DECIMALS);
                    let most = self.lamports[account].min(MOST_RESERVE[usize::from(is_2022)]);
                    self.reserve(account, most, transaction)
                });
                self.hold(Holding { account, token, owner, balance: Some(0), reserve });
                self.sync(account);
            }
            Move::Excess { from, to } => self.record(Kind::Sol, [Some(from), Some(to)], 0, true),
            Move::Sync { account } => self.sync(account),
            Move::Unwrap { from, to, amount } => {
                let at = self.holding(from);
                let amount = amount.unwrap_or(clamp(self.holdings[at].balance.unwrap_or(0)));
                self.record(Kind::Unwrap, [Some(from), None], amount, false);
                self.record(Kind::Sol, [Some(from), Some(to)], amount, false);
                self.cover(at);
            }
            Move::Close { account, to } => {
                if let Some(at) = self.current[account] {
                    match self.holdings[at] {
                        Holding { reserve: Some(_), balance: Some(balance), .. } => {
                            self.record(Kind::Unwrap, [Some(account), None], clamp(balance), false);
                        }
                        Holding { token, .. } if token.is_native() => {}
                        _ => self.settle(at, 0),
                    }
                }
                self.record(
                    Kind::Close,
                    [Some(account), Some(to)],
                    self.all_lamports(account),
                    false,
                );
                self.current[account] = None;
            }
            Move::HandOver { account, owner } => {
                let before = self.holding(account);
                self.hold(Holding { owner: Some(*book.text_of(owner)), ..self.holdings[before] });
            }
        }
    }

    /// Wrapped SOL that was spent must have been wrapped, if from lamports that no instruction sent.
    fn cover(&mut self, holding: usize) {
        if let Holding { reserve: Some(_), balance: Some(..0), .. } = self.holdings[holding] {
            self.settle(holding, 0);
        }
    }
}

pub(super) fn clamp(amount: i128) -> u64 {
    amount.clamp(0, u64::MAX.into()) as u64
}

pub(super) fn token_of(side: &TokenAmount<'_>) -> Token {
    Token { mint: AddressText::of_text(side.mint), decimals: side.decimals }
}

pub(super) fn balance_of(side: &TokenAmount<'_>) -> Option<i128> {
    number(side.amount).map(Into::into)
}
