//! What the simulated users do: mostly swaps, some transfers, and a long tail of other programs.
//!
//! Wallets, pools and programs are drawn so that a few are busy and most are rare, and sizes are
//! close to mainnet's: about 5 kB and a dozen instructions for each transaction.

mod trades;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use slotflow_chain::{Address, Slot, base58};
use yellowstone_grpc_proto::prelude as proto;

use super::builder::{Call, Plan, TOKEN_ACCOUNT_RENT};

const SYSTEM: &str = "11111111111111111111111111111111";
const COMPUTE_BUDGET: &str = "ComputeBudget111111111111111111111111111111";
const TOKEN: &str = "TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA";
const ASSOCIATED_TOKEN: &str = "ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL";
const MEMO: &str = "MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr";
const WALLETS: u64 = 2_000_000;
const OTHER_PROGRAMS: u64 = 400;

/// Kinds of made-up address.
#[derive(Clone, Copy)]
enum Kind {
    Wallet,
    Mint,
    Pool,
    Program,
    State,
    Tip,
    Leader,
}

pub(super) struct Traffic {
    seed: u64,
    random: ChaCha8Rng,
    has_dollars: bool,
}

impl Traffic {
    pub(super) fn new(seed: u64, has_dollars: bool) -> Self {
        Self { seed, random: ChaCha8Rng::seed_from_u64(seed), has_dollars }
    }

    pub(super) fn leader(&self, slot: Slot) -> Address {
        self.address(Kind::Leader, slot / 4 % 700)
    }

    pub(super) fn transaction(&mut self, index: u64) -> proto::SubscribeUpdateTransactionInfo {
        let wallet = self.popular(WALLETS);
        let version = [None, None, None, Some(0), Some(0), Some(0), Some(0), Some(1)]
            [self.random.random_range(0..8)];
        let priority_fee = self.popular(2_000_000);
        let mut plan = Plan {
            payer: self.address(Kind::Wallet, wallet),
            version,
            priority_fee,
            ..Plan::default()
        };
        if version != Some(1) {
            plan.calls.push(call(COMPUTE_BUDGET, &[], &[&[2], &1_000_000u32.to_le_bytes()]));
            plan.calls.push(call(COMPUTE_BUDGET, &[], &[&[3], &priority_fee.to_le_bytes()]));
        }
        let mut main = match self.random.random_range(0..100) {
            0..40 => self.swap(&mut plan),
            40..62 => self.route(&mut plan),
            62..76 => {
                let recipient = self.popular(WALLETS);
                self.pay(&mut plan, Kind::Wallet, recipient)
            }
            76..78 => memo(&mut self.random),
            78 if self.random.random_bool(0.1) => self.launch(&mut plan),
            _ => self.other_program(),
        };
        if main.units.is_some() && self.random.random_bool(0.3) {
            let code = self.random.random_range(6000..6010);
            // Half fail in a call that they make, and half after their calls succeed.
            match main.calls.last_mut().filter(|_| self.random.random()) {
                Some(inner) => inner.error = Some(code),
                None => main.error = Some(code),
            }
        }
        plan.calls.push(main);
        if self.random.random_bool(0.3) {
            let account = self.random.random_range(0..8);
            let tip = self.pay(&mut plan, Kind::Tip, account);
            plan.calls.push(tip);
        }
        plan.build(index, &mut self.random)
    }

    fn pay(&mut self, plan: &mut Plan, kind: Kind, number: u64) -> Call {
        let (recipient, lamports) =
            (self.address(kind, number), self.popular(5_000_000_000) + 1000);
        plan.payments.push((recipient, lamports));
        call(SYSTEM, &[plan.payer, recipient], &[&2u32.to_le_bytes(), &lamports.to_le_bytes()])
    }

    fn other_program(&mut self) -> Call {
        let number = self.popular(OTHER_PROGRAMS);
        let size = 8 + self.popular(900) as usize;
        // Its data starts with one of its program's few discriminators.
        let (program, mut data) = (self.address(Kind::Program, number), self.bytes(size..size + 1));
        data[..8].copy_from_slice(&program[self.random.random_range(0..3)..][..8]);
        let mut call = self.program_call(program, "Update", data);
        for _ in 0..self.random.random_range(2..40) {
            let state = self.popular(2000);
            call.accounts.push(self.address(Kind::State, (number + 1) << 32 | state));
        }
        let lines =
            if self.random.random_bool(0.01) { 300 } else { self.random.random_range(0..12) };
        call.lines.extend((0..lines).map(|step| {
            format!("Program log: step {step}: price {}", self.random.random::<u64>())
        }));
        call
    }

    fn program_call(&mut self, program: Address, name: &str, data: Vec<u8>) -> Call {
        let lines = vec![format!("Program log: Instruction: {name}")];
        Call {
            program,
            data,
            lines,
            units: Some(self.random.random_range(2000..60_000)),
            ..Call::default()
        }
    }

    fn bytes(&mut self, len: std::ops::Range<usize>) -> Vec<u8> {
        (0..self.random.random_range(len)).map(|_| self.random.random()).collect()
    }

    /// A number below `count`, with small ones far likelier.
    fn popular(&mut self, count: u64) -> u64 {
        let magnitude = self.random.random_range(0..=count.ilog2() + 1);
        self.random.random_range(0..count.min(1 << magnitude))
    }

    fn address(&self, kind: Kind, number: u64) -> Address {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&self.seed.to_le_bytes());
        key[8..16].copy_from_slice(&number.to_le_bytes());
        key[16] = kind as u8;
        ChaCha8Rng::from_seed(key).random()
    }
}

fn known(text: &str) -> Address {
    base58::decode_address(text).expect("a well-known address")
}

fn call(program: &str, accounts: &[Address], data: &[&[u8]]) -> Call {
    Call {
        program: known(program),
        accounts: accounts.to_vec(),
        data: data.concat(),
        ..Call::default()
    }
}

fn token_call(name: &str, accounts: &[Address], data: &[&[u8]]) -> Call {
    let lines = vec![format!("Program log: Instruction: {name}")];
    Call { lines, units: Some(6200), ..call(TOKEN, accounts, data) }
}

fn open_token_account(owner: Address, account: Address, mint: Address) -> Call {
    let create: &[&[u8]] =
        &[&[0; 4], &TOKEN_ACCOUNT_RENT.to_le_bytes(), &165u64.to_le_bytes(), &known(TOKEN)];
    let calls = vec![
        token_call("GetAccountDataSize", &[mint], &[&[21, 7, 0]]),
        call(SYSTEM, &[owner, account], create),
        token_call("InitializeImmutableOwner", &[account], &[&[22]]),
        token_call("InitializeAccount3", &[account, mint], &[&[18], &owner]),
    ];
    let accounts = [owner, account, owner, mint, known(SYSTEM), known(TOKEN)];
    let lines = vec!["Program log: CreateIdempotent".into()];
    Call { calls, lines, units: Some(9000), ..call(ASSOCIATED_TOKEN, &accounts, &[&[1]]) }
}

/// Memos are where text that needs escaping comes from.
fn memo(random: &mut ChaCha8Rng) -> Call {
    let text = ["gm", "=1+1 <b>\"quoted\"</b>\\", "línea\nnueva 🚀"][random.random_range(0..3)];
    let lines = vec![format!("Program log: Memo (len {}): {text}", text.len())];
    Call { lines, units: Some(7000), ..call(MEMO, &[], &[text.as_bytes()]) }
}
