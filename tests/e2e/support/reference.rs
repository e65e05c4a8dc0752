//! A plain model of subscriptions: prost's types, strings and JSON, with no index and no sharing.
//!
//! It shares no parsing, matching, rendering or base58 with the server.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};
use slotflow_chain::transaction::Failure;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude as proto;

use super::base58;

/// A transaction's items, with every field.
pub struct Items {
    pub transaction: Value,
    pub accounts: Vec<String>,
    pub instructions: Vec<Value>,
    /// The data of each instruction, in hex.
    pub data: Vec<String>,
    pub balances: Vec<Value>,
    pub token_balances: Vec<Value>,
    pub logs: Vec<Value>,
}

pub struct Block {
    pub meta: proto::SubscribeUpdateBlockMeta,
    pub transactions: Vec<Items>,
}

impl From<&SimulatedBlock> for Block {
    fn from(block: &SimulatedBlock) -> Self {
        let transactions =
            block.transactions.iter().filter(|info| !info.is_vote).map(Items::new).collect();
        Self { meta: block.meta.clone(), transactions }
    }
}

fn texts(keys: &[Vec<u8>]) -> Vec<String> {
    keys.iter().map(base58).collect()
}

impl Items {
    pub fn new(info: &proto::SubscribeUpdateTransactionInfo) -> Self {
        let (signed, meta) = (info.transaction.as_ref().unwrap(), info.meta.as_ref().unwrap());
        let (message, index) = (signed.message.as_ref().unwrap(), info.index);
        let (writable, readonly) =
            (texts(&meta.loaded_writable_addresses), texts(&meta.loaded_readonly_addresses));
        let accounts = [texts(&message.account_keys), writable.clone(), readonly.clone()].concat();
        let failure = meta.err.as_ref().map(|error| Failure(&error.err));
        let err: Value =
            failure.map_or(Value::Null, |failure| serde_json::from_str(&failure.json()).unwrap());

        let (mut instructions, mut data) = (Vec::new(), Vec::new());
        for (top, call) in message.instructions.iter().enumerate() {
            let groups = meta.inner_instructions.iter().filter(|group| group.index as usize == top);
            let inner = groups.flat_map(|group| &group.instructions);
            let inner = inner.map(|call| {
                (call.program_id_index, &call.accounts, &call.data, call.stack_height.unwrap())
            });
            let mut path = Vec::new();
            for (program, indexes, bytes, height) in
                [(call.program_id_index, &call.accounts, &call.data, 1)].into_iter().chain(inner)
            {
                let position = if height == 1 {
                    top
                } else {
                    path.get(height as usize - 1).map_or(0, |last| last + 1)
                };
                path.truncate(height as usize - 1);
                path.push(position);
                let prefix = |len: usize| {
                    bytes.get(..len).map(|prefix| format!("0x{}", hex::encode(prefix)))
                };
                data.push(format!("0x{}", hex::encode(bytes)));
                instructions.push(json!({
                    "transactionIndex": index, "instructionAddress": path, "programId": accounts[program as usize],
                    "accounts": indexes.iter().map(|&at| &accounts[at as usize]).collect::<Vec<_>>(),
                    "data": base58(bytes), "d1": prefix(1), "d2": prefix(2), "d4": prefix(4), "d8": prefix(8),
                    "error": null, "computeUnitsConsumed": null, "isCommitted": err.is_null(),
                    "hasDroppedLogMessages": err["InstructionError"][0].as_u64().is_none_or(|failed| top as u64 <= failed),
                }));
            }
        }
        let (logs, truncated) = read_log(&meta.log_messages, &mut instructions);
        let failed = json!([err["InstructionError"][0]]);
        for call in instructions
            .iter_mut()
            .filter(|call| call["instructionAddress"] == failed && call["error"].is_null())
        {
            call["error"] = failure.unwrap().instruction_message().into();
        }

        let mut balances = BTreeMap::new();
        for (account, (pre, post)) in
            accounts.iter().zip(meta.pre_balances.iter().zip(&meta.post_balances))
        {
            if pre != post {
                let balance = json!({"transactionIndex": index, "account": account, "pre": pre.to_string(), "post": post.to_string()});
                balances.insert(account, balance);
            }
        }
        let mut token_balances = BTreeMap::new();
        for (side, list) in [("pre", &meta.pre_token_balances), ("post", &meta.post_token_balances)]
        {
            for token in list {
                let (account, amount) = (
                    &accounts[token.account_index as usize],
                    token.ui_token_amount.as_ref().unwrap(),
                );
                let item = token_balances
                    .entry(account)
                    .or_insert(json!({"transactionIndex": index, "account": account}));
                for (name, text) in [
                    ("Mint", &token.mint),
                    ("Owner", &token.owner),
                    ("ProgramId", &token.program_id),
                    ("Amount", &amount.amount),
                ] {
                    item[format!("{side}{name}")] =
                        json!(Some(text).filter(|text| !text.is_empty()));
                }
                item[format!("{side}Decimals")] = amount.decimals.into();
            }
        }

        let header = message.header.unwrap();
        let lookups = message.address_table_lookups.iter().map(|lookup| {
            json!({"accountKey": base58(&lookup.account_key), "readonlyIndexes": lookup.readonly_indexes, "writableIndexes": lookup.writable_indexes})
        });
        let transaction = json!({
            "transactionIndex": index,
            "version": if message.config.is_some() { json!(1) } else if message.versioned { json!(0) } else { json!("legacy") },
            "accountKeys": texts(&message.account_keys), "addressTableLookups": lookups.collect::<Vec<_>>(),
            "numRequiredSignatures": header.num_required_signatures,
            "numReadonlySignedAccounts": header.num_readonly_signed_accounts,
            "numReadonlyUnsignedAccounts": header.num_readonly_unsigned_accounts,
            "recentBlockhash": base58(&message.recent_blockhash), "signatures": texts(&signed.signatures),
            "err": err, "fee": meta.fee.to_string(),
            "computeUnitsConsumed": meta.compute_units_consumed.map(|units| units.to_string()),
            "loadedAddresses": {"writable": writable, "readonly": readonly},
            "feePayer": accounts[0], "hasDroppedLogMessages": truncated,
        });
        let (balances, token_balances) =
            (balances.into_values().collect(), token_balances.into_values().collect());
        Self { transaction, accounts, instructions, data, balances, token_balances, logs }
    }
}

/// Returns the log items, and whether the log was cut short. An instruction that ran starts out
/// flagged, and is cleared when its last line is read.
fn read_log(lines: &[String], instructions: &mut [Value]) -> (Vec<Value>, bool) {
    let (mut logs, mut open, mut next) = (Vec::new(), Vec::<usize>::new(), 0);
    for (index, line) in lines.iter().enumerate() {
        let (kind, message) = match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["Log", "truncated"] => return (logs, true),
            ["Program", "log:", ..] => ("log", &line["Program log: ".len()..]),
            ["Program", "data:", ..] => ("data", &line["Program data: ".len()..]),
            ["Program", program, "invoke", _] => {
                next += instructions[next..]
                    .iter()
                    .position(|call| call["programId"] == program)
                    .unwrap()
                    + 1;
                open.push(next - 1);
                continue;
            }
            ["Program", _, "consumed", rest] => {
                instructions[*open.last().unwrap()]["computeUnitsConsumed"] =
                    rest.split(' ').next().into();
                continue;
            }
            ["Program", _, "success" | "failed:", ref error @ ..] => {
                let call = &mut instructions[open.pop().unwrap()];
                call["error"] = error.first().copied().into();
                call["hasDroppedLogMessages"] = false.into();
                continue;
            }
            _ => ("other", &line[..]),
        };
        let call = &instructions[*open.last().unwrap()];
        logs.push(json!({
            "transactionIndex": call["transactionIndex"], "logIndex": index, "kind": kind, "message": message,
            "instructionAddress": call["instructionAddress"], "programId": call["programId"],
        }));
    }
    (logs, false)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Whether a filter lets any of `values` through.
fn allows(filter: &Value, values: &[Value]) -> bool {
    filter.is_null() || list(filter).iter().any(|wanted| values.contains(wanted))
}

/// Whether each filter in `names` allows the item's field of the same name.
fn fields_match(request: &Value, item: &Value, names: &str) -> bool {
    names.split(' ').all(|name| allows(&request[name], &[item[name].clone()]))
}

fn project(item: &Value, fields: &Value) -> Value {
    let selected = fields.as_object().into_iter().flatten().filter(|(_, on)| **on == true);
    selected.map(|(name, _)| (name.clone(), item[name].clone())).collect::<Map<_, _>>().into()
}

fn transaction_payload(query: &Value, slot: u64, items: &Items) -> Option<Value> {
    let kinds = [
        ("instructions", "instruction", "transactionInstructions", &items.instructions),
        ("balances", "balance", "transactionBalances", &items.balances),
        ("tokenBalances", "tokenBalance", "transactionTokenBalances", &items.token_balances),
        ("logs", "log", "", &items.logs),
    ];
    let (mut picked, mut with_transaction) = (BTreeSet::<(&str, usize)>::new(), false);
    let path = |item: &Value| list(&item["instructionAddress"]).to_vec();

    for request in list(&query["transactions"]) {
        let accounts: Vec<Value> = items.accounts.iter().map(|account| json!(account)).collect();
        if fields_match(request, &items.transaction, "feePayer")
            && allows(&request["mentionsAccount"], &accounts)
        {
            with_transaction = true;
            for (key, _, _, all) in kinds.iter().filter(|kind| request[kind.0] == true) {
                picked.extend((0..all.len()).map(|at| (*key, at)));
            }
        }
    }
    for (key, _, _, all) in kinds {
        for (request, (at, item)) in list(&query[key])
            .iter()
            .flat_map(|request| std::iter::repeat(request).zip(all.iter().enumerate()))
        {
            let matches = match key {
                "instructions" => {
                    let accounts = list(&item["accounts"]);
                    let has_prefix =
                        |prefix: &Value| items.data[at].starts_with(prefix.as_str().unwrap());
                    fields_match(request, item, "programId d1 d2 d4 d8")
                        && (request["discriminator"].is_null()
                            || list(&request["discriminator"]).iter().any(has_prefix))
                        && (0..16).all(|n| {
                            allows(
                                &request[format!("a{n}")],
                                accounts.get(n..=n).unwrap_or_default(),
                            )
                        })
                        && allows(&request["mentionsAccount"], accounts)
                        && (request["isCommitted"].is_null()
                            || request["isCommitted"] == item["isCommitted"])
                }
                "logs" => fields_match(request, item, "programId kind"),
                _ => fields_match(
                    request,
                    item,
                    "account preMint postMint preOwner postOwner preProgramId postProgramId",
                ),
            };
            if !matches {
                continue;
            }
            picked.insert((key, at));
            with_transaction |= request["transaction"] == true;
            for (other_key, _, whole, others) in kinds {
                for (other_at, other) in others.iter().enumerate() {
                    let is_call = other_key == "instructions";
                    if request[whole] == true
                        || (is_call
                            && request["innerInstructions"] == true
                            && path(other).starts_with(&path(item)))
                        || (is_call
                            && request["parentInstructions"] == true
                            && path(item).starts_with(&path(other)))
                        || (is_call && request["instruction"] == true && path(other) == path(item))
                        || (other_key == "logs"
                            && request["logs"] == true
                            && path(other) == path(item))
                    {
                        picked.insert((other_key, other_at));
                    }
                }
            }
        }
    }

    let mut payload = json!({"type": "transaction", "slot": slot, "transactionIndex": items.transaction["transactionIndex"]});
    if with_transaction {
        payload["transaction"] = project(&items.transaction, &query["fields"]["transaction"]);
    }
    for (key, kind, _, all) in kinds {
        let chosen = picked
            .range((key, 0)..(key, usize::MAX))
            .map(|&(_, at)| project(&all[at], &query["fields"][kind]));
        if let chosen @ [_, ..] = &chosen.collect::<Vec<_>>()[..] {
            payload[key] = json!(chosen);
        }
    }
    (with_transaction || !picked.is_empty()).then_some(payload)
}

fn block_payload(query: &Value, meta: &proto::SubscribeUpdateBlockMeta) -> Value {
    let header = json!({
        "number": meta.slot, "hash": meta.blockhash, "parentNumber": meta.parent_slot, "parentHash": meta.parent_blockhash,
        "height": meta.block_height.map(|height| height.block_height),
        "timestamp": meta.block_time.map_or(0, |time| time.timestamp),
    });
    let mut payload = json!({"type": "block", "slot": meta.slot});
    let header = project(&header, &query["fields"]["block"]);
    if header != json!({}) {
        payload["header"] = header;
    }
    let rewards = meta.rewards.iter().flat_map(|rewards| &rewards.rewards).map(|reward| {
        json!({
            "pubkey": reward.pubkey, "lamports": reward.lamports.to_string(), "postBalance": reward.post_balance.to_string(),
            "rewardType": (reward.reward_type != 0).then(|| reward.reward_type().as_str_name()),
            "commission": reward.commission.parse::<u8>().ok(),
        })
    });
    let mut rewards: Vec<_> = rewards
        .filter(|reward| {
            list(&query["rewards"]).iter().any(|request| fields_match(request, reward, "pubkey"))
        })
        .collect();
    rewards.sort_by_key(|reward| {
        ["pubkey", "rewardType"].map(|key| reward[key].as_str().map(str::to_owned))
    });
    if !rewards.is_empty() {
        payload["rewards"] =
            rewards.iter().map(|reward| project(reward, &query["fields"]["reward"])).collect();
    }
    payload
}

/// All that a subscription to `query` is sent, if the blocks arrive in order.
pub fn notifications(query: &Value, blocks: &[Block]) -> Vec<Value> {
    let (mut payloads, mut last_block) = (Vec::new(), 0);
    for Block { meta, transactions } in blocks {
        let before = payloads.len();
        payloads.extend(
            transactions.iter().filter_map(|items| transaction_payload(query, meta.slot, items)),
        );
        let block = block_payload(query, meta);
        if query["includeAllBlocks"] == true
            || payloads.len() > before
            || !block["rewards"].is_null()
            || meta.slot >= last_block + 5
        {
            last_block = meta.slot;
            payloads.push(block);
        }
    }
    payloads
}

/// What `program_activity` holds after these blocks.
pub fn program_activity<'a>(blocks: impl IntoIterator<Item = &'a SimulatedBlock>) -> Vec<Value> {
    let mut counts: BTreeMap<String, [u64; 3]> = BTreeMap::new();
    for items in blocks.into_iter().flat_map(|block| Block::from(block).transactions) {
        let mut seen = BTreeSet::new();
        for program in items.instructions.iter().map(|call| call["programId"].as_str().unwrap()) {
            let (counts, is_first) =
                (counts.entry(program.into()).or_default(), seen.insert(program));
            counts[0] += 1;
            counts[1] += u64::from(is_first);
            counts[2] += u64::from(is_first && !items.transaction["err"].is_null());
        }
    }
    let row = |(program, [instructions, transactions, failed]): (String, [u64; 3])| json!({"program_id": program, "instructions": instructions, "transactions": transactions, "failed": failed});
    counts.into_iter().map(row).collect()
}
