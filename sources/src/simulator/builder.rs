//! Turns a call tree into what a validator would report: keys, inner instructions, logs, balances.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use slotflow_chain::addresses::{WRAPPED_SOL, address};
use slotflow_chain::transaction::Failure;
use slotflow_chain::{Address, base58};
use yellowstone_grpc_proto::prelude as proto;

const LOG_LIMIT: usize = 10_000;
const SIGNATURE_FEE: u64 = 5000;
pub(super) const TOKEN_ACCOUNT_RENT: u64 = 2_039_280;

/// One call of a program, and the calls that it makes.
#[derive(Clone, Default)]
pub(super) struct Call {
    pub(super) program: Address,
    pub(super) accounts: Vec<Address>,
    pub(super) data: Vec<u8>,
    pub(super) lines: Vec<String>,
    /// What it consumes itself. Built-in programs report nothing.
    pub(super) units: Option<u64>,
    pub(super) calls: Vec<Call>,
    /// The error that it fails with, after its calls succeed.
    pub(super) error: Option<u32>,
}

/// A token account and how the transaction would change it.
pub(super) struct Holding {
    pub(super) account: Address,
    pub(super) mint: Address,
    pub(super) owner: Address,
    pub(super) program: Address,
    pub(super) decimals: u32,
    pub(super) pre: Option<u64>,
    pub(super) post: u64,
}

/// All that a transaction does.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) payer: Address,
    pub(super) calls: Vec<Call>,
    pub(super) holdings: Vec<Holding>,
    /// Lamports that the payer sends.
    pub(super) payments: Vec<(Address, u64)>,
    /// Lamports that a program takes from its own accounts and gives to the payer.
    pub(super) receipts: Vec<(Address, u64)>,
    pub(super) priority_fee: u64,
    /// `None` for legacy.
    pub(super) version: Option<u8>,
}

impl Plan {
    pub(super) fn build(
        self,
        index: u64,
        random: &mut ChaCha8Rng,
    ) -> proto::SubscribeUpdateTransactionInfo {
        let mut keys = vec![self.payer];
        keys.extend(self.calls.iter().map(|call| call.program));
        let least_static = keys.len();
        self.calls.iter().for_each(|call| call.collect_keys(&mut keys));
        keys.extend(self.holdings.iter().map(|holding| holding.account));
        let mut seen = foldhash::HashSet::default();
        keys.retain(|key| seen.insert(*key));
        let static_count = match self.version {
            Some(0) => (least_static + 6).min(keys.len()),
            _ => keys.len(),
        };
        let (own, loaded) = keys.split_at(static_count);
        let (writable, readonly) = loaded.split_at(loaded.len() / 2);

        let mut run =
            Run { keys: &keys, logs: Vec::new(), log_size: 0, inner: Vec::new(), units: 0 };
        let (mut instructions, mut inner_instructions, mut error) = (Vec::new(), Vec::new(), None);
        for (call, position) in self.calls.iter().zip(0..) {
            let proto::InnerInstruction { program_id_index, accounts, data, .. } =
                run.compile(call, 1);
            instructions.push(proto::CompiledInstruction { program_id_index, accounts, data });
            if error.is_none() {
                error = run.execute(call, 1).map(|code| (position, code));
                let calls = std::mem::take(&mut run.inner);
                let group = proto::InnerInstructions { index: position, instructions: calls };
                inner_instructions
                    .extend(Some(group).filter(|group| !group.instructions.is_empty()));
            }
        }

        let fee = SIGNATURE_FEE + self.priority_fee;
        let mut pre_balances: Vec<u64> =
            keys.iter().map(|key| TOKEN_ACCOUNT_RENT << (key[0] % 16)).collect();
        pre_balances[0] = fee
            + self.payments.iter().map(|payment| payment.1).sum::<u64>()
            + random.random_range(0..1 << 36);
        let mut changes = vec![0; keys.len()];
        for Holding { account, mint, pre, post, .. } in &self.holdings {
            let (at, is_sol) =
                (usize::from(run.index(account)), *mint == const { address(WRAPPED_SOL) });
            let wrapped = |amount: u64| if is_sol { amount } else { 0 };
            pre_balances[at] = pre.map_or(0, |pre| TOKEN_ACCOUNT_RENT + wrapped(pre));
            changes[at] = wrapped(*post) as i64 - wrapped(pre.unwrap_or(0)) as i64;
        }
        for (account, lamports) in &self.receipts {
            let at = usize::from(run.index(account));
            pre_balances[at] += lamports;
            changes[at] -= *lamports as i64;
            changes[0] += *lamports as i64;
        }
        for (recipient, lamports) in &self.payments {
            changes[usize::from(run.index(recipient))] += *lamports as i64;
            changes[0] -= *lamports as i64;
        }
        let after = |(pre, change): (&u64, i64)| pre.strict_add_signed(error.map_or(change, |_| 0));
        let mut post_balances: Vec<u64> = pre_balances.iter().zip(changes).map(after).collect();
        post_balances[0] -= fee;
        let token_balances = |amount: &dyn Fn(&Holding) -> Option<u64>| {
            let balance = |holding: &Holding| {
                Some(holding.report(run.index(&holding.account), amount(holding)?))
            };
            let mut balances: Vec<_> = self.holdings.iter().filter_map(balance).collect();
            balances.sort_by_key(|balance| balance.account_index);
            balances
        };
        let as_bytes = |keys: &[Address]| keys.iter().map(|key| key.to_vec()).collect();
        let meta = proto::TransactionStatusMeta {
            err: error.map(|(position, code)| proto::TransactionError {
                err: Failure::encode(
                    &serde_json::json!({"InstructionError": [position, {"Custom": code}]}),
                ),
            }),
            fee,
            pre_balances,
            post_balances,
            inner_instructions,
            pre_token_balances: token_balances(&|holding| holding.pre),
            post_token_balances: token_balances(&|holding| {
                error.map_or(Some(holding.post), |_| holding.pre)
            }),
            loaded_writable_addresses: as_bytes(writable),
            loaded_readonly_addresses: as_bytes(readonly),
            return_data_none: true,
            compute_units_consumed: Some(run.units),
            cost_units: Some(run.units + 720 + 300 * keys.len() as u64),
            log_messages: run.logs,
            ..Default::default()
        };
        let lookup = proto::MessageAddressTableLookup {
            account_key: random.random::<Address>().to_vec(),
            writable_indexes: writable.iter().map(|key| key[1]).collect(),
            readonly_indexes: readonly.iter().map(|key| key[1]).collect(),
        };
        let message = proto::Message {
            header: Some(proto::MessageHeader { num_required_signatures: 1, ..Default::default() }),
            account_keys: as_bytes(own),
            recent_blockhash: random.random::<Address>().to_vec(),
            instructions,
            versioned: self.version.is_some(),
            address_table_lookups: (!loaded.is_empty()).then_some(lookup).into_iter().collect(),
            config: (self.version == Some(1)).then(|| proto::TransactionConfig {
                priority_fee: Some(self.priority_fee),
                compute_unit_limit: Some(1_400_000),
                ..Default::default()
            }),
        };
        let signature = random.random::<[u8; 64]>().to_vec();
        let transaction =
            proto::Transaction { signatures: vec![signature.clone()], message: Some(message) };
        proto::SubscribeUpdateTransactionInfo {
            signature,
            is_vote: false,
            transaction: Some(transaction),
            meta: Some(meta),
            index,
        }
    }
}

impl Call {
    fn collect_keys(&self, keys: &mut Vec<Address>) {
        keys.extend(&self.accounts);
        keys.push(self.program);
        self.calls.iter().for_each(|call| call.collect_keys(keys));
    }
}

impl Holding {
    fn report(&self, account: u8, amount: u64) -> proto::TokenBalance {
        let ui_amount = amount as f64 / 10f64.powi(self.decimals as i32);
        proto::TokenBalance {
            account_index: account.into(),
            mint: base58::encode(&self.mint),
            ui_token_amount: Some(proto::UiTokenAmount {
                ui_amount,
                decimals: self.decimals,
                amount: amount.to_string(),
                ui_amount_string: ui_amount.to_string(),
            }),
            owner: base58::encode(&self.owner),
            program_id: base58::encode(&self.program),
        }
    }
}

/// The state of the runtime during one transaction.
struct Run<'a> {
    keys: &'a [Address],
    logs: Vec<String>,
    log_size: usize,
    inner: Vec<proto::InnerInstruction>,
    units: u64,
}

impl Run<'_> {
    fn index(&self, key: &Address) -> u8 {
        self.keys.iter().position(|listed| listed == key).expect("every key is collected") as u8
    }

    fn compile(&self, call: &Call, depth: u32) -> proto::InnerInstruction {
        proto::InnerInstruction {
            program_id_index: self.index(&call.program).into(),
            accounts: call.accounts.iter().map(|account| self.index(account)).collect(),
            data: call.data.clone(),
            stack_height: Some(depth),
        }
    }

    /// Returns the error that the call failed with.
    fn execute(&mut self, call: &Call, depth: u32) -> Option<u32> {
        let (program, units_before) = (base58::encode(&call.program), self.units);
        self.log(format!("Program {program} invoke [{depth}]"));
        call.lines.iter().for_each(|line| self.log(line.clone()));
        let inner_error = call.calls.iter().find_map(|inner| {
            self.inner.push(self.compile(inner, depth + 1));
            self.execute(inner, depth + 1)
        });
        self.units += call.units.unwrap_or(150);
        if call.units.is_some() {
            let (used, budget) = (self.units - units_before, 1_400_000 - units_before);
            self.log(format!("Program {program} consumed {used} of {budget} compute units"));
        }
        let error = inner_error.or(call.error);
        self.log(match error {
            None => format!("Program {program} success"),
            Some(code) => format!("Program {program} failed: custom program error: {code:#x}"),
        });
        error
    }

    fn log(&mut self, line: String) {
        if self.log_size < LOG_LIMIT {
            self.log_size += line.len();
            self.logs.push(if self.log_size < LOG_LIMIT { line } else { "Log truncated".into() });
        }
    }
}
