//! An instruction as an action, Hyperion's flat record.

use std::borrow::Cow;

use itertools::Itertools;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use slotflow_chain::Slot;
use slotflow_chain::receivers::{OWNER_COLUMNS, Owners};
use slotflow_chain::rows::Row;
use slotflow_chain::tables::Table;
use slotflow_query::Directory;
use slotflow_query::lookup::{Columns, Stored};
use utoipa::ToSchema;

use super::values::{exact, raw, timestamp, whole};

const SEQUENCES_IN_TRANSACTION: u128 = 10_000;
pub(super) const SEQUENCES_IN_SLOT: u128 = 1_000_000 * SEQUENCES_IN_TRANSACTION;
const DISCRIMINATOR: usize = 8;
/// With `noBinary`, text that is longer than the first is cut to the second.
const CUT: (usize, usize) = (256, 32);

pub(super) const INSTRUCTIONS: &[&str] =
    &["path", "program_id", "accounts", "data", "compute_units", "protocol", "name", "args"];
pub(super) const TRANSFERS: &[&str] =
    &["ordinal", "kind", "source_owner", "destination_owner", "mint", "amount", "decimals"];
pub(super) const TRANSACTIONS: &[&str] = &[
    "signature",
    "cosignatures",
    "cosigners",
    "fee_payer",
    "success",
    "error",
    "fee",
    "compute_units",
    "malformed",
];
/// All that an action is made of.
pub(super) const SHOWN: Columns = &[
    (Table::Instructions, INSTRUCTIONS),
    (Table::TokenBalances, &OWNER_COLUMNS),
    (Table::Transfers, TRANSFERS),
    (Table::Transactions, TRANSACTIONS),
    (Table::Blocks, &[]),
];

#[derive(Serialize, ToSchema)]
pub(super) struct Action<'a> {
    #[serde(rename = "@timestamp")]
    at: Option<String>,
    timestamp: Option<String>,
    block_num: Slot,
    block_id: Option<&'a str>,
    trx_id: Option<&'a str>,
    pub(super) act: Act<'a>,
    receipts: Vec<Receipt<'a>>,
    /// Only in `get_transaction`
    #[serde(skip_serializing_if = "Option::is_none")]
    notified: Option<Vec<&'a str>>,
    /// Digits that rise along the chain, with gaps
    global_sequence: String,
    producer: Option<&'a str>,
    action_ordinal: usize,
    creator_action_ordinal: usize,
    /// The instruction's, with those of its calls
    compute_units: Option<u64>,
    /// The transaction's compute units, on its first action
    #[serde(skip_serializing_if = "Option::is_none")]
    cpu_usage_us: Option<u64>,
    /// On the first action
    #[serde(skip_serializing_if = "Option::is_none")]
    signatures: Option<Vec<&'a str>>,
    /// The transaction's, on each of its actions
    #[schema(value_type = Option<u64>)]
    fee: Option<Value>,
    success: Option<bool>,
    #[schema(value_type = Option<Value>)]
    error: Option<&'a RawValue>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Act<'a> {
    /// The program
    account: &'a str,
    name: Cow<'a, str>,
    protocol: Option<&'a str>,
    authorization: Vec<Authorization<'a>>,
    accounts: Vec<&'a str>,
    /// The decoded arguments, or else hex
    #[schema(value_type = Value)]
    data: Cow<'a, RawValue>,
}

#[derive(Serialize, ToSchema)]
struct Authorization<'a> {
    actor: &'a str,
    permission: &'static str,
}

#[derive(Serialize, ToSchema)]
struct Receipt<'a> {
    receiver: &'a str,
    global_sequence: String,
}

/// A transaction whose instructions are written as actions.
pub(super) struct Actions<'a> {
    stored: Stored<'a>,
    owners: Owners<'a>,
    directory: &'a Directory,
}

/// The decoded name, or else the hex of the first bytes.
pub(super) fn name_of(instruction: Row<'_>) -> Cow<'_, str> {
    let data = || instruction.bytes("data").unwrap_or_default();
    instruction
        .text("name")
        .map_or_else(|| hex::encode(&data()[..data().len().min(DISCRIMINATOR)]).into(), Into::into)
}

pub(super) fn json_in<'a>(row: Row<'a>, column: &str) -> Option<&'a RawValue> {
    serde_json::from_str(row.text(column)?).ok()
}

pub(super) fn signatures(transaction: Row<'_>) -> Vec<&str> {
    transaction.text("signature").into_iter().chain(transaction.texts("cosignatures")).collect()
}

impl<'a> Actions<'a> {
    pub(super) fn new(stored: Stored<'a>, directory: &'a Directory) -> Self {
        Self { stored, owners: stored.owners(), directory }
    }

    pub(super) fn instructions(
        &self,
    ) -> impl DoubleEndedIterator<Item = Row<'a>> + Clone + use<'a> {
        self.stored.rows(Table::Instructions)
    }

    pub(super) fn visit_receivers(&self, instruction: Row<'a>, visit: impl FnMut(&'a str)) {
        self.owners.visit(
            instruction.text("program_id").unwrap_or_default(),
            instruction.texts("accounts"),
            visit,
        );
    }

    /// The System and token transfers that an instruction made. A batch can make several.
    pub(super) fn transfers(
        &self,
        instruction: Row<'a>,
    ) -> impl Iterator<Item = Map<String, Value>> {
        let is_own = move |row: &Row<'_>| {
            row.u32("ordinal") == instruction.u32("ordinal")
                && matches!(row.text("kind"), Some("sol" | "token"))
        };
        self.stored.rows(Table::Transfers).filter(is_own).map(|row| {
            let (mint, amount, decimals) =
                (row.text("mint"), row.u64("amount").unwrap_or(0), row.u32("decimals"));
            let is_sol = row.text("kind") == Some("sol");
            let symbol = if is_sol {
                Some("SOL")
            } else {
                mint.and_then(|mint| self.directory.symbol_of(mint))
            };
            let (text, float) = whole(amount.into(), decimals).unzip();
            let memo = self
                .instructions()
                .find(|it| it.text("protocol") == Some("memo"))
                .and_then(|it| it.bytes("data"));
            let members = [
                ("from", json!(row.text("source_owner"))),
                ("to", json!(row.text("destination_owner"))),
                ("amount", json!(float)),
                ("symbol", json!(symbol)),
                (
                    "quantity",
                    json!(text.zip(symbol.or(mint)).map(|(text, unit)| format!("{text} {unit}"))),
                ),
                ("memo", json!(String::from_utf8_lossy(memo.unwrap_or_default()))),
                ("mint", json!(mint)),
                ("raw_amount", json!(amount.to_string())),
                ("decimals", json!(decimals)),
            ];
            members.into_iter().map(|(name, value)| (name.into(), value)).collect()
        })
    }

    fn data(&self, instruction: Row<'a>) -> Cow<'a, RawValue> {
        let (args, transfers) =
            (json_in(instruction, "args"), self.transfers(instruction).collect_vec());
        let is_token_transfer =
            matches!(instruction.text("protocol"), Some("spl_token" | "token_2022"))
                && name_of(instruction).starts_with("transfer");
        if transfers.is_empty() && !(is_token_transfer && args.is_some()) {
            let in_hex = || Cow::Owned(raw(&instruction.bytes("data").map(hex::encode)));
            return args.map_or_else(in_hex, Cow::Borrowed);
        }
        let mut data: Map<_, _> =
            args.and_then(|args| serde_json::from_str(args.get()).ok()).unwrap_or_default();
        // A transfer's `amount` is in whole tokens, so one that moved nothing must not give base units there.
        if let Some(amount) = data.shift_remove("amount") {
            data.insert(
                "raw_amount".into(),
                amount.as_str().map_or(amount.to_string(), Into::into).into(),
            );
        }
        match transfers.len() {
            ..=1 => data.extend(transfers.into_iter().flatten()),
            _ => _ = data.insert("transfers".into(), transfers.into()),
        }
        Cow::Owned(raw(&data))
    }

    pub(super) fn action(&self, instruction: Row<'a>) -> Action<'a> {
        let (heading, own, (slot, index)) =
            (self.stored.heading(), self.stored.own(), self.stored.position);
        let (ordinal, depth) =
            (instruction.u32("ordinal").unwrap_or(0) as usize, instruction.u32s("path").len());
        let earlier =
            self.instructions().take(ordinal).positions(|it| it.u32s("path").len() < depth);
        let sequence =
            u128::from(slot) * SEQUENCES_IN_SLOT + u128::from(index) * SEQUENCES_IN_TRANSACTION;
        let global_sequence = (sequence + ordinal as u128 + 1).to_string();
        let mut receivers = Vec::new();
        self.visit_receivers(instruction, |it| {
            receivers.extend((!receivers.contains(&it)).then_some(it))
        });
        let accounts = instruction.texts("accounts").collect_vec();
        let signers = own
            .into_iter()
            .flat_map(|own| own.text("fee_payer").into_iter().chain(own.texts("cosigners")));
        let signers = signers.filter(|signer| accounts.contains(signer));
        let (first, time) = (own.filter(|_| ordinal == 0), timestamp(heading.time));
        let receipt = |receiver| Receipt { receiver, global_sequence: global_sequence.clone() };
        Action {
            at: time.clone(),
            timestamp: time,
            block_num: slot,
            block_id: heading.hash.as_deref(),
            trx_id: own.and_then(|own| own.text("signature")),
            act: Act {
                account: instruction.text("program_id").unwrap_or_default(),
                name: name_of(instruction),
                protocol: instruction.text("protocol"),
                authorization: signers
                    .map(|actor| Authorization { actor, permission: "signer" })
                    .collect(),
                accounts,
                data: self.data(instruction),
            },
            receipts: receivers.into_iter().map(receipt).collect(),
            notified: None,
            global_sequence,
            producer: heading.leader.as_deref(),
            action_ordinal: ordinal + 1,
            creator_action_ordinal: earlier.last().map_or(0, |caller| caller + 1),
            compute_units: instruction.u64("compute_units"),
            cpu_usage_us: first.and_then(|own| own.u64("compute_units")),
            signatures: first.map(signatures),
            fee: own.and_then(|own| own.u64("fee")).map(exact),
            success: own.and_then(|own| own.flag("success")),
            error: own.and_then(|own| json_in(own, "error")),
        }
    }
}

impl Action<'_> {
    pub(super) fn with_notified(self) -> Self {
        Self { notified: Some(self.receipts.iter().map(|it| it.receiver).collect()), ..self }
    }

    pub(super) fn cut_long_text(&mut self) {
        fn cut(value: &mut Value) {
            match value {
                Value::String(text) if text.chars().count() > CUT.0 => {
                    *text = text.chars().take(CUT.1).chain("...".chars()).collect();
                }
                Value::Array(items) => items.iter_mut().for_each(cut),
                Value::Object(members) => members.values_mut().for_each(cut),
                _ => {}
            }
        }
        if let Ok(mut data) = serde_json::from_str(self.act.data.get()) {
            cut(&mut data);
            self.act.data = Cow::Owned(raw(&data));
        }
    }

    /// The short form. It says whether it is irreversible if it is given the finalized slot.
    pub(super) fn simple(&self, lib: Option<Option<Slot>>) -> Value {
        let mut simple = json!({
            "block": self.block_num, "timestamp": self.timestamp, "transaction_id": self.trx_id,
            "contract": self.act.account, "action": self.act.name,
            "actors": self.act.authorization.iter().map(|it| format!("{}@{}", it.actor, it.permission)).join(","),
            "notified": self.receipts.iter().map(|it| it.receiver).join(","),
            "data": self.act.data, "success": self.success,
        });
        lib.into_iter()
            .for_each(|lib| simple["irreversible"] = (Some(self.block_num) <= lib).into());
        simple
    }
}
