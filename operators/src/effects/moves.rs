//! What the instructions of the System, stake and token programs do to balances.

use slotflow_chain::Address;

use super::Kind;

/// Accounts are indexes into the transaction's.
pub(super) enum Move<'a> {
    /// Without an amount, all that the source has.
    Lamports {
        kind: Kind,
        from: usize,
        to: usize,
        amount: Option<u64>,
    },
    Open {
        account: usize,
        mint: usize,
        owner: Owner<'a>,
    },
    Tokens {
        from: usize,
        to: usize,
        amount: u64,
        mint: Option<(usize, u8)>,
        fee: Option<u64>,
    },
    /// Tokens that come from no account. Without an amount, only the balances say how many.
    Credit {
        kind: Kind,
        account: usize,
        mint: usize,
        amount: Option<u64>,
    },
    /// Tokens that go to no account.
    Debit {
        kind: Kind,
        account: usize,
        mint: usize,
        amount: u64,
    },
    Unwrap {
        from: usize,
        to: usize,
        amount: Option<u64>,
    },
    Close {
        account: usize,
        to: usize,
    },
    /// The lamports above an account's rent. Only the balances say how many.
    Excess {
        from: usize,
        to: usize,
    },
    Sync {
        account: usize,
    },
    HandOver {
        account: usize,
        owner: &'a Address,
    },
    NewMint {
        mint: usize,
        decimals: u8,
    },
}

pub(super) enum Owner<'a> {
    Listed(usize),
    Given(&'a Address),
}

fn amount(data: &[u8]) -> Option<u64> {
    data.first_chunk().copied().map(u64::from_le_bytes)
}

fn lamports(
    kind: Kind,
    accounts: &[u8],
    [from, to]: [usize; 2],
    data: &[u8],
) -> Option<Move<'static>> {
    let (from, to) = ((*accounts.get(from)?).into(), (*accounts.get(to)?).into());
    Some(Move::Lamports { kind, from, to, amount: Some(amount(data)?) })
}

pub(super) fn system(data: &[u8], accounts: &[u8]) -> Option<Move<'static>> {
    match data {
        [2 | 5, 0, 0, 0, rest @ ..] => lamports(Kind::Sol, accounts, [0, 1], rest),
        [11, 0, 0, 0, rest @ ..] => lamports(Kind::Sol, accounts, [0, 2], rest),
        [0, 0, 0, 0, rest @ ..] => lamports(Kind::Fund, accounts, [0, 1], rest),
        [13, 0, 0, 0, rest @ ..] => lamports(Kind::Fund, accounts, [1, 0], rest),
        [3, 0, 0, 0, rest @ ..] => {
            let seed = rest.get(32..)?;
            let after_seed = seed.get(8..)?.get(usize::try_from(amount(seed)?).ok()?..)?;
            lamports(Kind::Fund, accounts, [0, 1], after_seed)
        }
        _ => None,
    }
}

pub(super) fn stake(data: &[u8], accounts: &[u8]) -> Option<Move<'static>> {
    match (data, accounts) {
        ([3 | 4 | 16 | 17, 0, 0, 0, rest @ ..], _) => lamports(Kind::Stake, accounts, [0, 1], rest),
        ([7, 0, 0, 0, ..], &[to, from, ..]) => Some(Move::Lamports {
            kind: Kind::Stake,
            from: from.into(),
            to: to.into(),
            amount: None,
        }),
        _ => None,
    }
}

pub(super) fn token<'a>(data: &'a [u8], accounts: &[u8]) -> Option<Move<'a>> {
    let at = |position: usize| accounts.get(position).map(|&account| usize::from(account));
    let first = at(0)?;
    let debit = |kind, rest| {
        Some(Move::Debit { kind, account: first, mint: at(1)?, amount: amount(rest)? })
    };
    let checked = |rest: &[u8], fee| {
        let mint = Some((at(1)?, *rest.get(8)?));
        Some(Move::Tokens { from: first, to: at(2)?, amount: amount(rest)?, mint, fee })
    };
    Some(match data {
        [3, rest @ ..] => Move::Tokens {
            from: first,
            to: at(1)?,
            amount: amount(rest)?,
            mint: None,
            fee: Some(0),
        },
        [12, rest @ ..] => checked(rest, None)?,
        [26, 1, rest @ ..] => checked(rest, Some(amount(rest.get(9..)?)?))?,
        [1, ..] => Move::Open { account: first, mint: at(1)?, owner: Owner::Listed(at(2)?) },
        [16 | 18, rest @ ..] => {
            Move::Open { account: first, mint: at(1)?, owner: Owner::Given(rest.first_chunk()?) }
        }
        [7 | 14, rest @ ..] => Move::Credit {
            kind: Kind::Mint,
            account: at(1)?,
            mint: first,
            amount: Some(amount(rest)?),
        },
        [26, 2 | 3, ..] => {
            Move::Credit { kind: Kind::FeeWithdrawal, account: at(1)?, mint: first, amount: None }
        }
        [27, 6, rest @ ..] => {
            let amount = Some(amount(rest)?);
            Move::Credit { kind: Kind::Confidential, account: first, mint: at(1)?, amount }
        }
        [27, 5, rest @ ..] => debit(Kind::Confidential, rest)?,
        [8 | 15, rest @ ..] | [46, 1 | 2, rest @ ..] => debit(Kind::Burn, rest)?,
        [9, ..] => Move::Close { account: first, to: at(1)? },
        [38, ..] => Move::Excess { from: first, to: at(1)? },
        [17, ..] => Move::Sync { account: first },
        [45, 0, ..] => Move::Unwrap { from: first, to: at(1)?, amount: None },
        [45, 1, rest @ ..] => Move::Unwrap { from: first, to: at(1)?, amount: Some(amount(rest)?) },
        [6, 2, 1, rest @ ..] => Move::HandOver { account: first, owner: rest.first_chunk()? },
        [0 | 20, decimals, ..] => Move::NewMint { mint: first, decimals: *decimals },
        _ => return None,
    })
}
