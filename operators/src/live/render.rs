//! The payloads that subscribers receive. Each is left open, for a stream to add its cursor.

use slotflow_chain::transaction::{Malformed, TokenBalance, Version, signature_of};
use slotflow_chain::{BlockHeader, RawTransaction, Reward, Slot};

use super::query::{BlockFields, Fields, RewardFields};
use super::select::{Picks, Selection};
use super::subject::{Event, Subject};
use crate::json::{Json, key, members};

/// Writes the payload of a transaction.
pub(super) fn transaction(
    json: &mut Json,
    slot: Slot,
    index: u32,
    subject: &mut Subject<'_, '_>,
    fields: &Fields,
    selection: &Selection,
) {
    let transaction = subject.transaction;
    let mut items = Items { subject, fields, index };
    open_transaction(json, slot, index);
    if selection.transaction {
        key!(json, "transaction").object(|json| items.transaction(json));
    }
    let instructions = selection.instructions.positions(transaction.instructions.len());
    section(json, ",\"instructions\":", instructions, |json, at| items.instruction(json, at));

    let balances = &transaction.balances;
    let sorted = items.by_account(&selection.balances, balances.len(), |at| balances[at].account);
    section(json, ",\"balances\":", sorted, |json, at| items.balance(json, at));

    let tokens = &transaction.token_balances;
    let sorted = items.by_account(&selection.token_balances, tokens.len(), |at| tokens[at].account);
    section(json, ",\"tokenBalances\":", sorted, |json, at| items.token_balance(json, &tokens[at]));

    if !selection.logs.is_empty() {
        let logs = selection.logs.positions(items.subject.trace().logs.len());
        section(json, ",\"logs\":", logs, |json, at| items.log(json, at));
    }
    if !selection.events.is_empty() {
        let events = selection.events.positions(items.subject.events().len());
        section(json, ",\"events\":", events, |json, at| items.event(json, at));
    }
}

/// Writes the payload that stands in for a transaction that cannot be read.
pub(super) fn malformed(json: &mut Json, slot: Slot, transaction: &RawTransaction, why: Malformed) {
    open_transaction(json, slot, transaction.index);
    let signature = signature_of(&transaction.bytes);
    key!(json, "signature").or_null(signature, |json, signature| json.base58(signature));
    key!(json, "malformed").text(why.to_string().as_bytes());
}

/// Writes the payload of a block.
pub(super) fn block(
    json: &mut Json,
    header: &BlockHeader,
    fields: BlockFields,
    reward_fields: RewardFields,
    rewards: &[usize],
) {
    json.raw(r#"{"type":"block","slot":"#).int(header.slot);
    if fields != BlockFields::default() {
        key!(json, "header").object(|json| {
            members! { json, fields;
                number "number" => json.int(header.slot),
                hash "hash" => json.text(header.hash.as_bytes()),
                parent_number "parentNumber" => json.int(header.parent_slot),
                parent_hash "parentHash" => json.text(header.parent_hash.as_bytes()),
                height "height" => json.or_null(header.height, Json::int),
                timestamp "timestamp" => json.int(header.time.unwrap_or(0)),
            }
        });
    }
    let mut rewards: Vec<&Reward> = rewards.iter().map(|&at| &header.rewards[at]).collect();
    rewards.sort_by_key(|reward| (&reward.pubkey, reward.kind.map(|kind| kind.name())));
    section(json, ",\"rewards\":", rewards, |json, reward| {
        members! { json, reward_fields;
            pubkey "pubkey" => json.text(reward.pubkey.as_bytes()),
            lamports "lamports" => json.decimal(reward.lamports),
            post_balance "postBalance" => json.decimal(reward.post_balance),
            reward_type "rewardType" => json.or_null(reward.kind.map(|kind| kind.name().as_bytes()), Json::text),
            commission "commission" => json.or_null(reward.commission, Json::int),
        }
    });
}

/// Writes the payload of a rollback, a gap or a finalization.
pub(super) fn announcement(json: &mut Json, kind: &str, slots: &[(&str, Slot)]) {
    json.raw(r#"{"type":"#).text(kind.as_bytes());
    for (name, slot) in slots {
        json.raw(",").text(name.as_bytes());
        json.raw(":").int(*slot);
    }
}

fn open_transaction(json: &mut Json, slot: Slot, index: u32) {
    json.raw(r#"{"type":"transaction","slot":"#).int(slot);
    key!(json, "transactionIndex").int(index);
}

fn arguments(json: &mut Json, args: &str) {
    json.raw(if args.is_empty() { "null" } else { args });
}

/// Writes a list of objects under `key`, or nothing if there are none.
#[inline(always)]
fn section<T>(
    json: &mut Json,
    key: &str,
    items: impl IntoIterator<Item = T>,
    mut members: impl FnMut(&mut Json, T),
) {
    let mut items = items.into_iter().peekable();
    if items.peek().is_some() {
        json.raw(key).list(items, |json, item| json.object(|json| members(json, item)));
    }
}

/// Writes the members of each kind of item.
struct Items<'s, 'a, 'b> {
    subject: &'s mut Subject<'a, 'b>,
    fields: &'s Fields,
    index: u32,
}

impl Items<'_, '_, '_> {
    fn transaction(&mut self, json: &mut Json) {
        let outline = &self.subject.transaction.outline;
        members! { json, self.fields.transaction;
            transaction_index "transactionIndex" => json.int(self.index),
            version "version" => match outline.version {
                Version::Legacy => json.raw("\"legacy\""),
                numbered => json.raw(numbered.name()),
            },
            account_keys "accountKeys" => self.accounts(json, outline.static_accounts()),
            address_table_lookups "addressTableLookups" => json.list(&outline.lookups, |json, lookup| {
                json.object(|json| {
                    key!(json, "accountKey").base58(lookup.table);
                    key!(json, "readonlyIndexes").list(lookup.readonly.iter().copied(), Json::int);
                    key!(json, "writableIndexes").list(lookup.writable.iter().copied(), Json::int);
                });
            }),
            num_required_signatures "numRequiredSignatures" => json.int(outline.required_signatures),
            num_readonly_signed_accounts "numReadonlySignedAccounts" =>
                json.int(outline.readonly_signed_accounts),
            num_readonly_unsigned_accounts "numReadonlyUnsignedAccounts" =>
                json.int(outline.readonly_unsigned_accounts),
            recent_blockhash "recentBlockhash" => json.base58(outline.recent_blockhash),
            signatures "signatures" => json.list(&outline.signatures, |json, bytes| json.base58(*bytes)),
            err "err" => json.or_null(outline.failure, |json, failure| {
                json.raw(&failure.known_json().unwrap_or_else(|| {
                    metrics::counter!("spray_unparsed_transaction_errors_total").increment(1);
                    failure.json()
                }));
            }),
            fee "fee" => json.decimal(outline.fee),
            compute_units_consumed "computeUnitsConsumed" =>
                json.or_null(outline.compute_units, Json::decimal),
            loaded_addresses "loadedAddresses" => json.object(|json| {
                self.accounts(key!(json, "writable"), outline.loaded_writable());
                self.accounts(key!(json, "readonly"), outline.loaded_readonly());
            }),
            fee_payer "feePayer" => self.account(json, 0),
            has_dropped_log_messages "hasDroppedLogMessages" =>
                json.bool(self.subject.trace().dropped_logs),
        }
    }

    fn instruction(&mut self, json: &mut Json, ordinal: usize) {
        let transaction = self.subject.transaction;
        let instruction = &transaction.instructions[ordinal];
        let prefix = |len: usize| instruction.data?.get(..len);
        members! { json, self.fields.instruction;
            transaction_index "transactionIndex" => json.int(self.index),
            instruction_address "instructionAddress" => self.path(json, ordinal),
            program_id "programId" => self.account(json, instruction.program),
            accounts "accounts" =>
                self.accounts(json, instruction.accounts.iter().map(|&index| index.into())),
            data "data" => json.or_null(instruction.data, Json::base58),
            d1 "d1" => json.or_null(prefix(1), Json::hex),
            d2 "d2" => json.or_null(prefix(2), Json::hex),
            d4 "d4" => json.or_null(prefix(4), Json::hex),
            d8 "d8" => json.or_null(prefix(8), Json::hex),
            error "error" => {
                // A failed call fails its transaction, so most logs need not be read for this.
                let outcome = transaction.outline.failure.map(|_| &self.subject.trace().outcomes[ordinal]);
                json.or_null(outcome.and_then(|outcome| outcome.error.as_deref()), Json::text);
            },
            compute_units_consumed "computeUnitsConsumed" =>
                json.or_null(self.subject.trace().outcomes[ordinal].compute_units, Json::decimal),
            is_committed "isCommitted" => json.bool(transaction.outline.failure.is_none()),
            has_dropped_log_messages "hasDroppedLogMessages" =>
                json.bool(self.subject.trace().outcomes[ordinal].dropped_logs),
            protocol "protocol" => json.or_null(self.subject.protocol(ordinal).map(str::as_bytes), Json::text),
            name "name" => json.or_null(self.subject.decoded(ordinal).0.map(|d| d.name.as_bytes()), Json::text),
            args "args" => arguments(json, self.subject.decoded(ordinal).1),
            decoded "decoded" =>
                json.or_null(self.subject.decoded(ordinal).0.map(|d| d.fit.name().as_bytes()), Json::text),
        }
    }

    fn balance(&mut self, json: &mut Json, position: usize) {
        let balance = self.subject.transaction.balances[position];
        members! { json, self.fields.balance;
            transaction_index "transactionIndex" => json.int(self.index),
            account "account" => self.account(json, balance.account),
            pre "pre" => json.decimal(balance.pre),
            post "post" => json.decimal(balance.post),
        }
    }

    fn token_balance(&mut self, json: &mut Json, balance: &TokenBalance<'_>) {
        let TokenBalance { account, pre, post } = balance;
        let text = |json: &mut Json, text: &[u8]| {
            json.or_null(Some(text).filter(|text| !text.is_empty()), Json::text);
        };
        members! { json, self.fields.token_balance;
            transaction_index "transactionIndex" => json.int(self.index),
            account "account" => self.account(json, *account),
            pre_mint "preMint" => text(json, pre.mint),
            post_mint "postMint" => text(json, post.mint),
            pre_program_id "preProgramId" => text(json, pre.program),
            post_program_id "postProgramId" => text(json, post.program),
            pre_owner "preOwner" => text(json, pre.owner),
            post_owner "postOwner" => text(json, post.owner),
            pre_decimals "preDecimals" => json.or_null(pre.decimals, Json::int),
            post_decimals "postDecimals" => json.or_null(post.decimals, Json::int),
            pre_amount "preAmount" => text(json, pre.amount),
            post_amount "postAmount" => text(json, post.amount),
        }
    }

    fn log(&mut self, json: &mut Json, position: usize) {
        let log = self.subject.trace().logs[position];
        let program = self.subject.transaction.instructions[log.instruction].program;
        members! { json, self.fields.log;
            transaction_index "transactionIndex" => json.int(self.index),
            log_index "logIndex" => json.int(log.index),
            instruction_address "instructionAddress" => self.path(json, log.instruction),
            program_id "programId" => self.account(json, program),
            kind "kind" => json.text(log.kind.name().as_bytes()),
            message "message" => json.text(log.message),
        }
    }

    fn event(&mut self, json: &mut Json, position: usize) {
        let Event { ordinal, decoded, .. } = self.subject.events()[position];
        let transaction = self.subject.transaction;
        members! { json, self.fields.event;
            transaction_index "transactionIndex" => json.int(self.index),
            event_index "eventIndex" => json.int(position),
            instruction_address "instructionAddress" => self.path(json, ordinal),
            program_id "programId" => self.account(json, transaction.instructions[ordinal].program),
            is_committed "isCommitted" => json.bool(transaction.outline.failure.is_none()),
            protocol "protocol" => json.or_null(self.subject.protocol(ordinal).map(str::as_bytes), Json::text),
            name "name" => json.text(decoded.name.as_bytes()),
            args "args" => arguments(json, self.subject.events()[position].args.as_str()),
            decoded "decoded" => json.text(decoded.fit.name().as_bytes()),
        }
    }

    fn path(&self, json: &mut Json, ordinal: usize) {
        let transaction = self.subject.transaction;
        json.bracket(|json| transaction.visit_path(ordinal, &mut |step| json.raw(",").int(step)));
    }

    #[inline(always)]
    fn account(&mut self, json: &mut Json, account: usize) {
        json.address(self.subject.book.text(self.subject.transaction, account));
    }

    #[inline(always)]
    fn accounts(&mut self, json: &mut Json, accounts: impl Iterator<Item = usize>) {
        let Subject { transaction, book, .. } = self.subject;
        json.bracket(|json| accounts.for_each(|at| json.address_item(book.text(transaction, at))));
    }

    /// The picked positions, in the order of their accounts' text.
    fn by_account(
        &mut self,
        picks: &Picks,
        len: usize,
        account: impl Fn(usize) -> usize,
    ) -> Vec<usize> {
        let mut positions = Vec::with_capacity(if picks.is_empty() { 0 } else { len });
        positions.extend(picks.positions(len));
        self.subject.book.sort_by_text(self.subject.transaction, &mut positions, |&at| account(at));
        positions
    }
}
