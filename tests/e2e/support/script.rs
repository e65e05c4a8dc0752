//! Transactions that are written call by call, with short names for their accounts.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::Value;
use slotflow_chain::tables::Table;
use slotflow_chain::{Address, Block, BlockHeader, RawTransaction};
use slotflow_operators::decode::Decoders;
use slotflow_operators::rows::RowBuilder;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude as proto;

use super::base58;

const FEE: u64 = 5000;
const KNOWN: [(&str, &str); 19] = [
    ("system", "11111111111111111111111111111111"),
    ("token", "TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA"),
    ("token22", "TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb"),
    ("memo", "MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr"),
    ("staking", "Stake11111111111111111111111111111111111111"),
    ("metaplex", "metaqbxxUerdq28cj1RbAWkYQm3ybzjb6a8bt518x1s"),
    ("tables", "AddressLookupTab1e1111111111111111111111111"),
    ("pump", "6EF8rrecthR5Dkzon8Nwu78hRvfCKubJ14M5uBEwF6P"),
    ("pumpswap", "pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA"),
    ("jupiter", "JUP6LkbZbjS1jKKwapdHNy74zcZ3tLUZoi5QNyVTaV4"),
    ("orca", "whirLbMiicVdio4qvUfM5KAg6Ct8VwpYzGff3uctyCc"),
    ("clmm", "CAMMCzo5YL8w4VFF8KVHrK22GGUsp5VTaW7grrKgrWqK"),
    ("raydium", "675kPX9MHTjS2zt1qfr1NYHuzeLXfQM9H24wFSUt1Mp8"),
    ("damm", "Eo7WjKq67rjJQSZxS6z3YkapzY3eMj6Xy8X5EQVn5UaB"),
    ("cpmm", "CPMMoo8L3F4NbTegBCKVNunggL7H1ZpdTHKxQB5qKP1C"),
    ("dbc", "dbcij3LWUppWqq96dh6gJWwBifmcGfLSB5D4DuSMaqN"),
    ("dollars", "58oQChx4yWmvKdwLLZzBi4ChoCc2fqCUWBkwMihLYQo2"),
    ("SOL", "So11111111111111111111111111111111111111112"),
    ("USDC", "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v"),
];

pub fn key(name: &str) -> Address {
    match KNOWN.iter().find(|known| known.0 == name) {
        Some((_, text)) => slotflow_chain::addresses::address(text),
        None => std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(b'~')),
    }
}

pub fn text(name: &str) -> String {
    base58(key(name))
}

/// Anchor's discriminator of a name such as `global:swap`.
pub fn anchor(name: &str) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, name.as_bytes()).as_ref()[..8].to_vec()
}

pub fn borsh(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

/// Joins byte strings, arrays and vectors.
macro_rules! bytes {
    ($($part:expr),* $(,)?) => { <[&[u8]]>::concat::<u8>(&[$(&$part[..]),*]) };
}
pub(crate) use bytes;

/// A row with its values after each other, `-` for null, and short names for addresses.
pub fn line(row: &Value) -> String {
    let word = |value: &Value| match value {
        Value::Null => "-".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let line = row.as_object().unwrap().values().map(word).collect::<Vec<_>>().join(" ");
    let shorten = |piece: &str| {
        let word = piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let known = KNOWN.iter().find(|known| known.1 == word).map(|known| known.0.to_owned());
        let own = slotflow_chain::base58::decode_address(word).filter(|bytes| bytes[31] == b'~');
        let own = own.map(|bytes| String::from_utf8_lossy(&bytes).trim_end_matches('~').to_owned());
        known.or(own).map_or(piece.into(), |name| name + &piece[word.len()..])
    };
    line.split_inclusive(|c: char| !c.is_ascii_alphanumeric()).map(shorten).collect()
}

#[derive(Clone, Default)]
pub struct Script {
    names: Vec<String>,
    calls: Vec<(proto::InnerInstruction, Vec<String>)>,
    lamports: BTreeMap<usize, (u64, u64)>,
    tokens: [Vec<proto::TokenBalance>; 2],
    lines_kept: Option<usize>,
    has_failed: bool,
    has_raised: bool,
}

impl Script {
    /// `payer` pays the fee.
    pub fn new() -> Self {
        Self::default().lamports("payer", 1_000_000_000, 0)
    }

    fn index(&mut self, name: &str) -> usize {
        self.names.iter().position(|known| known == name).unwrap_or_else(|| {
            self.names.push(name.into());
            self.names.len() - 1
        })
    }

    /// `words` are a `>` for each level below the top, the program, and the accounts.
    pub fn call(mut self, words: &str, data: impl Into<Vec<u8>>) -> Self {
        let names = words.trim_start_matches('>');
        let indexes: Vec<u8> =
            names.split_whitespace().map(|name| self.index(name) as u8).collect();
        let call = proto::InnerInstruction {
            program_id_index: indexes[0].into(),
            accounts: indexes[1..].into(),
            data: data.into(),
            stack_height: Some((1 + words.len() - names.len()) as u32),
        };
        self.calls.push((call, Vec::new()));
        self
    }

    /// A call whose data is a tag and an amount.
    pub fn amount(self, words: &str, tag: &[u8], amount: u64) -> Self {
        self.call(words, bytes![tag, amount.to_le_bytes()])
    }

    /// A token program's `TransferChecked`, of 6 decimals.
    pub fn checked(self, words: &str, amount: u64) -> Self {
        self.call(words, bytes![[12], amount.to_le_bytes(), [6]])
    }

    /// The latest call logs an event.
    pub fn logs(mut self, event: &[u8]) -> Self {
        self.calls
            .last_mut()
            .unwrap()
            .1
            .push(format!("Program data: {}", BASE64_STANDARD.encode(event)));
        self
    }

    /// The latest call logs a line.
    pub fn says(mut self, line: &str) -> Self {
        self.calls.last_mut().unwrap().1.push(format!("Program log: {line}"));
        self
    }

    /// The latest call fails with code 1, and so do its callers.
    pub fn raises(self) -> Self {
        Self { has_failed: true, has_raised: true, ..self }
    }

    /// A program calls itself with an event.
    pub fn emits(self, words: &str, event: &[u8]) -> Self {
        self.call(words, bytes![hex::decode("e445a52e51cb9a1d").unwrap(), event])
    }

    /// The change leaves out the fee.
    pub fn lamports(mut self, name: &str, pre: u64, change: i64) -> Self {
        let index = self.index(name);
        let post = pre.strict_add_signed(change) - if index == 0 { FEE } else { 0 };
        self.lamports.insert(index, (pre, post));
        self
    }

    /// `words` are an account, its mint and its owner. A negative amount is not listed.
    pub fn holds(mut self, words: &str, pre: i64, post: i64) -> Self {
        let [account, mint, owner] = words.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{words}")
        };
        for (side, amount) in [pre, post].into_iter().enumerate().filter(|(_, amount)| *amount >= 0)
        {
            let decimals = if mint == "SOL" { 9 } else { 6 };
            let balance = proto::TokenBalance {
                account_index: self.index(account) as u32,
                mint: text(mint),
                owner: text(owner),
                program_id: text("token"),
                ui_token_amount: Some(proto::UiTokenAmount {
                    amount: amount.to_string(),
                    decimals,
                    ..Default::default()
                }),
            };
            self.tokens[side].push(balance);
        }
        self
    }

    pub fn truncated_after(self, lines: usize) -> Self {
        Self { lines_kept: Some(lines), ..self }
    }

    pub fn failed(self) -> Self {
        Self { has_failed: true, ..self }
    }

    fn log(&self) -> Vec<String> {
        let (mut lines, mut open) = (Vec::new(), Vec::<String>::new());
        for (call, own) in &self.calls {
            let (program, height) =
                (text(&self.names[call.program_id_index as usize]), call.stack_height.unwrap());
            lines.extend(open.drain(height as usize - 1..).rev());
            lines.push(format!("Program {program} invoke [{height}]"));
            lines.extend(own.iter().cloned());
            open.push(format!("Program {program} success"));
        }
        let ending = if self.has_raised { "failed: custom program error: 0x1" } else { "success" };
        lines.extend(open.into_iter().rev().map(|line| line.replace("success", ending)));
        if let Some(kept) = self.lines_kept {
            lines.splice(kept.., ["Log truncated".into()]);
        }
        lines
    }

    pub fn info(&self, index: u64) -> proto::SubscribeUpdateTransactionInfo {
        let (mut instructions, mut groups) = (Vec::new(), Vec::<proto::InnerInstructions>::new());
        for (call, _) in self.calls.iter().cloned() {
            if call.stack_height == Some(1) {
                let proto::InnerInstruction { program_id_index, accounts, data, .. } = call;
                groups.push(proto::InnerInstructions {
                    index: instructions.len() as u32,
                    instructions: Vec::new(),
                });
                instructions.push(proto::CompiledInstruction { program_id_index, accounts, data });
            } else {
                groups.last_mut().unwrap().instructions.push(call);
            }
        }
        let lamports =
            (0..self.names.len()).map(|at| self.lamports.get(&at).copied().unwrap_or_default());
        let (pre_balances, post_balances) = lamports.unzip();
        let [pre_token_balances, post_token_balances] = self.tokens.clone();
        let raised = serde_json::json!({"InstructionError": [instructions.len().saturating_sub(1), {"Custom": 1}]});
        let failure = if self.has_raised { raised } else { "AccountInUse".into() };
        let failure = slotflow_chain::transaction::Failure::encode(&failure);
        let meta = proto::TransactionStatusMeta {
            err: self.has_failed.then_some(proto::TransactionError { err: failure }),
            fee: FEE,
            pre_balances,
            post_balances,
            inner_instructions: groups,
            log_messages: self.log(),
            pre_token_balances,
            post_token_balances,
            ..Default::default()
        };
        let message = proto::Message {
            header: Some(proto::MessageHeader { num_required_signatures: 1, ..Default::default() }),
            account_keys: self.names.iter().map(|name| key(name).into()).collect(),
            recent_blockhash: vec![1; 32],
            instructions,
            ..Default::default()
        };
        let digest = ring::digest::digest(
            &ring::digest::SHA512,
            &bytes![message.encode_to_vec(), index.to_le_bytes()],
        );
        let signature = digest.as_ref().to_vec();
        let transaction = Some(proto::Transaction {
            signatures: vec![signature.clone()],
            message: Some(message),
        });
        proto::SubscribeUpdateTransactionInfo {
            signature,
            is_vote: false,
            transaction,
            meta: Some(meta),
            index,
        }
    }

    /// Adds it to the end of a block.
    pub fn add_to(&self, block: &mut SimulatedBlock) {
        block.transactions.push(self.info(block.meta.executed_transaction_count));
        block.meta.executed_transaction_count += 1;
    }

    /// Some columns of its rows in a table, as [`line`]s.
    pub fn rows(&self, table: Table, columns: &str) -> Vec<String> {
        self.rows_by(&Decoders::default(), table, columns)
    }

    pub fn rows_by(&self, decoders: &Decoders, table: Table, columns: &str) -> Vec<String> {
        let header = BlockHeader {
            slot: 1,
            hash: "b".into(),
            parent_slot: 0,
            parent_hash: "a".into(),
            height: None,
            time: None,
            transaction_count: 1,
            rewards: Vec::new(),
        };
        let transactions =
            vec![RawTransaction { index: 0, bytes: self.info(0).encode_to_vec().into() }];
        let block = Block { header: Arc::new(header), transactions, omitted: Default::default() };
        let rows = RowBuilder::default().build(&block, &decoders.current());
        assert_eq!(rows[Table::Instructions].num_rows(), self.calls.len());
        let columns: Vec<_> =
            columns.split(' ').map(|name| table.schema().index_of(name).unwrap()).collect();
        let builder = arrow::json::WriterBuilder::new().with_explicit_nulls(true);
        let mut writer = builder.build::<_, arrow::json::writer::LineDelimited>(Vec::new());
        writer.write(&rows[table].project(&columns).unwrap()).unwrap();
        let text = String::from_utf8(writer.into_inner()).unwrap();
        text.lines().map(|row| line(&serde_json::from_str(row).unwrap())).collect()
    }
}
