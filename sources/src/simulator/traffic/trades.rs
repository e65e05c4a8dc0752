//! Swaps, routes and launches, laid out as the real programs lay them out.

use base64::prelude::{BASE64_STANDARD, Engine};
use rand::RngExt;
use slotflow_chain::Address;
use slotflow_chain::addresses::{USDC, WRAPPED_SOL};

use super::super::builder::{Call, Holding, Plan, TOKEN_ACCOUNT_RENT};
use super::{Kind, SYSTEM, TOKEN, Traffic, call, known, open_token_account, token_call};

const POOLS: u64 = 20_000;
const ROUTER: &str = "JUP6LkbZbjS1jKKwapdHNy74zcZ3tLUZoi5QNyVTaV4";
const CURVE: &str = "6EF8rrecthR5Dkzon8Nwu78hRvfCKubJ14M5uBEwF6P";
const PUMP: [&str; 2] = ["66063d1201daebea", "33e685a4017f83ad"];
const SWAP: [&str; 2] = ["f8c69e91e17587c8"; 2];

/// A program, the tags of a buy and a sell, the bytes after two amounts, and the accounts: `P` the
/// pool, `T` the trader, `k` the token program, `.` any other; then for the token and for SOL, `mM`
/// the mints, `uU` the trader's accounts and `vV` the vaults; or by direction, `io` and `IO`.
const EXCHANGES: [(&str, [&str; 2], usize, &str); 6] = [
    ("pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA", PUMP, 0, "PT.mMuUvV..kk...."),
    (CURVE, PUMP, 0, "..mPvuT.k..."),
    ("LBUZKhRxPF3XUpBCjp4YzTKgLccjZhTSDM9YuVaPwxo", SWAP, 0, "P.vViomM..Tkk.."),
    ("675kPX9MHTjS2zt1qfr1NYHuzeLXfQM9H24wFSUt1Mp8", ["10"; 2], 0, "kP.vVioT"),
    ("whirLbMiicVdio4qvUfM5KAg6Ct8VwpYzGff3uctyCc", SWAP, 18, "kTPuvUV...."),
    ("CAMMCzo5YL8w4VFF8KVHrK22GGUsp5VTaW7grrKgrWqK", SWAP, 17, "T.PioIO.k."),
];

/// What goes one way.
#[derive(Clone, Copy)]
struct Side {
    mint: Address,
    decimals: u8,
    amount: u64,
}

impl Traffic {
    pub(super) fn swap(&mut self, plan: &mut Plan) -> Call {
        self.trade(plan).0
    }

    pub(super) fn route(&mut self, plan: &mut Plan) -> Call {
        let data = [tag("e517cb977ae3ad2a"), self.bytes(32..33)].concat();
        let mut route = self.program_call(known(ROUTER), "Route", data);
        route.accounts = vec![known(TOKEN), plan.payer];
        for _ in 0..self.random.random_range(1..=3) {
            let (hop, [given, taken]) = self.trade(plan);
            route.accounts.extend(hop.accounts.iter().chain([&hop.program]));
            let amounts = [given.amount, taken.amount].map(u64::to_le_bytes);
            let event = [
                &tag("40c6cde8260871e2")[..],
                &hop.program,
                &given.mint,
                &amounts[0],
                &taken.mint,
                &amounts[1],
            ];
            let event = emit(ROUTER, &event.concat());
            route.calls.extend([hop, event]);
        }
        route
    }

    /// A new token, on a curve.
    pub(super) fn launch(&mut self, plan: &mut Plan) -> Call {
        let (mint, curve): (Address, Address) = self.random.random();
        let symbol: String = (0..4).map(|_| self.random.random_range('A'..='Z')).collect();
        let texts = [format!("The {symbol} coin"), symbol, "https://example.com/token.json".into()];
        let texts =
            texts.map(|text| [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat());
        let data = [tag("181ec828051c0777"), texts.concat(), plan.payer.into()].concat();
        let mut create = self.program_call(known(CURVE), "Create", data);
        let other = |number| self.address(Kind::State, number);
        create.accounts = vec![
            mint,
            other(0),
            curve,
            token_account(curve, mint),
            other(1),
            other(2),
            other(3),
            plan.payer,
        ];
        create.calls.push(token_call("InitializeMint2", &[mint], &[&[20, 6], &other(0), &[0]]));
        create
    }

    /// Also what was given, and what was taken.
    fn trade(&mut self, plan: &mut Plan) -> (Call, [Side; 2]) {
        let number = self.popular(POOLS);
        let (pool, trader) = (self.address(Kind::Pool, number), plan.payer);
        let (exchange, tags, more_bytes, layout) = EXCHANGES[number as usize % EXCHANGES.len()];
        let (lamports, mint) =
            (self.popular(1 << 36) + 10_000, self.address(Kind::Mint, number / 2));
        // Each token has a price of its own, which its trades stay near.
        let (mint, rate) = match number / 2 {
            2 if self.has_dollars => (known(USDC), 0.15),
            _ => (mint, f64::from(mint[0]).exp2().powf(0.04)),
        };
        let tokens = lamports as f64 * rate * self.random.random_range(0.98..1.02);
        let sol = Side { mint: known(WRAPPED_SOL), decimals: 9, amount: lamports };
        let token = Side { mint, decimals: 6, amount: tokens as u64 };
        // An account that an earlier hop opened may not have enough to sell.
        let is_buy = self.random.random()
            || plan.holdings.iter().any(|held| held.mint == mint && held.pre.is_none());
        let [given, taken] = if is_buy { [sol, token] } else { [token, sol] };

        let limits = [given.amount, taken.amount / 2].map(u64::to_le_bytes).concat();
        let data = [tag(tags[usize::from(!is_buy)]), limits, vec![0; more_bytes]].concat();
        let mut swap = self.program_call(known(exchange), "Swap", data);
        let account = |(letter, position): (char, u64)| match letter {
            'P' => pool,
            'T' => trader,
            'k' => known(TOKEN),
            'm' => token.mint,
            'M' => sol.mint,
            'u' | 'v' => token_account(if letter == 'u' { trader } else { pool }, token.mint),
            'U' | 'V' => token_account(if letter == 'U' { trader } else { pool }, sol.mint),
            'i' | 'I' => token_account(if letter == 'i' { trader } else { pool }, given.mint),
            'o' | 'O' => token_account(if letter == 'o' { trader } else { pool }, taken.mint),
            _ => self.address(
                Kind::State,
                if position < 10 { number * 16 + position } else { position },
            ),
        };
        swap.accounts = layout.chars().zip(0..).map(account).collect();
        for (side, from, to) in [(given, trader, pool), (taken, pool, trader)] {
            if exchange != CURVE || side.mint != sol.mint {
                swap.calls.push(self.send(plan, side, from, to));
            } else if is_buy {
                plan.payments.push((pool, lamports));
                swap.calls.push(call(
                    SYSTEM,
                    &[trader, pool],
                    &[&2u32.to_le_bytes(), &lamports.to_le_bytes()],
                ));
            } else {
                plan.receipts.push((pool, lamports));
            }
        }

        let mut event = self.bytes(120..360);
        if exchange == CURVE {
            let amounts = [lamports, token.amount].map(u64::to_le_bytes).concat();
            event = [
                &tag("bddb7fd34ee661ee")[..],
                &mint,
                &amounts,
                &[is_buy.into()],
                &trader,
                &[0; 40],
            ]
            .concat();
        }
        swap.lines.push(format!("Program data: {}", BASE64_STANDARD.encode(&event)));
        swap.calls.extend((number % 6 < 2).then(|| emit(exchange, &event)));
        (swap, [given, taken])
    }

    /// A transfer between the accounts of two owners. The trader's may have to be opened first.
    fn send(&mut self, plan: &mut Plan, side: Side, from: Address, to: Address) -> Call {
        let Side { mint, decimals, amount } = side;
        let [source, destination] = [from, to].map(|owner| token_account(owner, mint));
        for (account, owner) in [(source, from), (destination, to)] {
            if plan.holdings.iter().any(|holding| holding.account == account) {
                continue;
            }
            let is_new =
                owner == to && to == plan.payer && decimals == 6 && self.random.random_bool(0.4);
            if is_new {
                plan.payments.push((account, TOKEN_ACCOUNT_RENT));
                plan.calls.push(open_token_account(owner, account, mint));
            }
            let pre = (!is_new).then(|| self.random.random_range(1 << 48..1 << 50));
            let (program, decimals) = (known(TOKEN), decimals.into());
            plan.holdings.push(Holding {
                account,
                mint,
                owner,
                program,
                decimals,
                pre,
                post: pre.unwrap_or(0),
            });
        }
        for holding in &mut plan.holdings {
            holding.post += if holding.account == destination { amount } else { 0 };
            holding.post -= if holding.account == source { amount } else { 0 };
        }
        token_call(
            "TransferChecked",
            &[source, mint, destination, from],
            &[&[12], &amount.to_le_bytes(), &[decimals]],
        )
    }
}

fn tag(digits: &str) -> Vec<u8> {
    hex::decode(digits).expect("a constant")
}

/// A program's call of itself, with an event.
fn emit(program: &str, event: &[u8]) -> Call {
    Call {
        units: Some(2000),
        ..call(program, &[known(program)], &[&tag("e445a52e51cb9a1d"), event])
    }
}

fn token_account(owner: Address, mint: Address) -> Address {
    std::array::from_fn(|at| owner[at].wrapping_add(mint[31 - at]))
}
