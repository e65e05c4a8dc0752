//! The `transactions` table.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use slotflow_chain::transaction::{
    Budget, Lookup, Malformed, Outline, Side, Version, signature_of,
};
use slotflow_chain::{RawTransaction, Transaction, base58};

use super::columns::{Bytes, Flags, Lists, Texts, U8, U32, U64, columns};
use super::{Subject, frames};

/// One item of the `lookups` column.
#[derive(Serialize, Deserialize)]
pub(super) struct LookupEntry<B> {
    pub(super) table: String,
    pub(super) writable: B,
    pub(super) readonly: B,
}

columns!(Transactions {
    tx_index: U32,
    signature: Texts,
    fee_payer: Texts,
    success: Flags,
    error: Texts,
    fee: U64,
    compute_units: U64,
    cost_units: U64,
    version: Texts,
    cosignatures: Lists<Texts>,
    cosigners: Lists<Texts>,
    accounts: Lists<Texts>,
    loaded_writable_count: U32,
    loaded_readonly_count: U32,
    lookups: Texts,
    required_signatures: U8,
    readonly_signed_accounts: U8,
    readonly_unsigned_accounts: U8,
    recent_blockhash: Texts,
    v1_priority_fee: U64,
    v1_compute_unit_limit: U64,
    v1_loaded_accounts_data_size_limit: U64,
    v1_heap_size: U64,
    is_vote: Flags,
    instruction_count: U32,
    log_count: U32,
    balance_count: U32,
    token_balance_count: U32,
    pre_balances: Lists<U64>,
    return_program_id: Texts,
    return_data: Bytes,
    dropped_logs: Flags,
    frames: Bytes,
    failure_log: Texts,
    malformed: Texts,
    raw: Bytes,
});

impl Transactions {
    pub(super) fn push(&mut self, raw: &RawTransaction, subject: &mut Subject<'_, '_>) {
        let transaction = subject.transaction;
        self.signature.0.push(subject.signature);
        self.fee_payer.0.push(subject.account(0));
        for cosignature in &transaction.outline.signatures[1..] {
            self.cosignatures.items.0.write(|out| base58::encode_into(*cosignature, out));
        }
        for account in 0..transaction.outline.accounts.len() {
            self.accounts.items.0.push(subject.account(account));
            if (1..transaction.outline.required_signatures).contains(&(account as u64)) {
                self.cosigners.items.0.push(subject.account(account));
            }
        }
        // Parsing has been through the lamports already, so this cannot fail.
        _ = transaction.outline.visit_lamports(Side::Pre, |pre| self.pre_balances.items.push(pre));
        self.log_count.push(subject.trace.logs.len() as u32);
        self.dropped_logs.push(subject.trace.dropped_logs);
        self.frames.write(|out| frames::pack(subject, out));
        let fault = (!transaction.outline.has_meta).then_some(Malformed::NO_META);
        self.push_rest(raw, Some(transaction), fault);
    }

    pub(super) fn push_malformed(&mut self, raw: &RawTransaction, why: Malformed) {
        let signature = signature_of(&raw.bytes);
        self.signature.0.write_option(signature, |bytes, out| base58::encode_into(bytes, out));
        self.fee_payer.0.push_option(None::<&str>);
        self.log_count.push(0);
        self.dropped_logs.push(None);
        self.frames.push_option(None::<&str>);
        self.push_rest(raw, None, Some(why));
    }

    fn push_rest(
        &mut self,
        raw: &RawTransaction,
        parsed: Option<&Transaction<'_>>,
        fault: Option<Malformed>,
    ) {
        self.tx_index.push(raw.index);
        self.cosignatures.close_row();
        self.cosigners.close_row();
        self.accounts.close_row();
        self.pre_balances.close_row();
        self.is_vote.push(parsed.is_some_and(Transaction::is_vote));
        self.instruction_count.push(parsed.map_or(0, |tx| tx.instructions.len() as u32));
        self.balance_count.push(parsed.map_or(0, |tx| tx.balances.len() as u32));
        self.token_balance_count.push(parsed.map_or(0, |tx| tx.token_balances.len() as u32));

        let outline = parsed.map(|transaction| &transaction.outline);
        self.recent_blockhash
            .0
            .write_option(outline.map(|o| o.recent_blockhash), base58::encode_into);
        self.version.0.push_option(outline.map(|o| o.version.name()));
        let lookups = outline.map(|o| &o.lookups[..]).filter(|lookups| !lookups.is_empty());
        self.lookups.0.write_option(lookups, write_lookups);
        let count = |count: Option<u64>| u8::try_from(count?).ok();
        self.required_signatures.push(count(outline.map(|o| o.required_signatures)));
        self.readonly_signed_accounts.push(count(outline.map(|o| o.readonly_signed_accounts)));
        self.readonly_unsigned_accounts.push(count(outline.map(|o| o.readonly_unsigned_accounts)));

        let budget = match outline.map(|outline| outline.version) {
            Some(Version::V1(budget)) => budget,
            _ => Budget::default(),
        };
        self.v1_priority_fee.push(budget.priority_fee);
        self.v1_compute_unit_limit.push(budget.compute_unit_limit);
        self.v1_loaded_accounts_data_size_limit.push(budget.loaded_accounts_data_size_limit);
        self.v1_heap_size.push(budget.heap_size);

        let meta = outline.filter(|outline| outline.has_meta);
        let failure = meta.and_then(|meta| meta.failure);
        self.success.push(meta.map(|_| failure.is_none()));
        let has_log = |meta: &&Outline<'_>| failure.is_some() && !meta.logs_unrecorded;
        self.failure_log.0.write_option(meta.filter(has_log), |meta, out| {
            Itertools::intersperse(meta.log_lines(), b"\n").for_each(|part| out.extend(part));
        });
        self.error.0.push_option(failure.map(|failure| failure.json()));
        self.fee.push(meta.map(|meta| meta.fee));
        self.compute_units.push(meta.and_then(|meta| meta.compute_units));
        self.cost_units.push(meta.and_then(|meta| meta.cost_units));
        self.loaded_writable_count.push(meta.map(|meta| meta.loaded_writable().len() as u32));
        self.loaded_readonly_count.push(meta.map(|meta| meta.loaded_readonly().len() as u32));
        let (program, data) = meta.and_then(|meta| meta.return_data()).unzip();
        self.return_program_id
            .0
            .write_option(program.filter(|p| p.len() == 32), base58::encode_into);
        self.return_data.push_option(data);

        self.malformed.0.push_option(fault.map(|why| why.to_string()));
        let needs_bytes = fault.is_some() || parsed.is_some_and(|parsed| !fits_columns(parsed));
        self.raw.push_option(needs_bytes.then_some(&raw.bytes));
    }
}

/// Whether the columns can hold all of it. No validator sends one that they cannot.
fn fits_columns(transaction: &Transaction<'_>) -> bool {
    let outline = &transaction.outline;
    let signers = outline.required_signatures | outline.readonly_signed_accounts;
    let mut sides = transaction.token_balances.iter().flat_map(|both| [both.pre, both.post]);
    signers | outline.readonly_unsigned_accounts < 256
        && outline.accounts.len() <= 256
        && !outline.recent_blockhash.is_empty()
        && outline.return_data().is_none_or(|(program, _)| program.len() == 32)
        && sides.all(|side| side.amount.is_empty() || frames::number(side.amount).is_some())
}

fn write_lookups(lookups: &[Lookup<'_>], out: &mut Vec<u8>) {
    let entries = lookups.iter().map(|&Lookup { table, writable, readonly }| LookupEntry {
        table: base58::encode(table),
        writable,
        readonly,
    });
    serde_json::to_writer(out, &entries.collect::<Vec<_>>()).expect("plain data");
}
