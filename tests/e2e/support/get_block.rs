//! Writes a simulated block as `getBlock` answers in the encodings that the simulator lacks.

use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude as proto;

use super::base58;
use super::reference::Items;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Encoding {
    Json,
    /// With the System transfers and the checked token transfers parsed.
    JsonParsed,
}

pub fn answer(block: &SimulatedBlock, encoding: Encoding) -> Value {
    let meta = &block.meta;
    let rewards = meta.rewards.iter().flat_map(|all| &all.rewards).map(|reward| {
        json!({"pubkey": reward.pubkey, "lamports": reward.lamports, "postBalance": reward.post_balance, "rewardType": "Fee", "commission": null})
    });
    json!({
        "blockhash": meta.blockhash, "previousBlockhash": meta.parent_blockhash, "parentSlot": meta.parent_slot,
        "blockTime": meta.block_time.unwrap().timestamp, "blockHeight": meta.block_height.unwrap().block_height,
        "rewards": rewards.collect::<Vec<_>>(),
        "transactions": block.transactions.iter().map(|info| entry(info, encoding)).collect::<Vec<_>>(),
    })
}

fn entry(info: &proto::SubscribeUpdateTransactionInfo, encoding: Encoding) -> Value {
    let (signed, meta) = (info.transaction.as_ref().unwrap(), info.meta.as_ref().unwrap());
    let (message, Items { transaction: plain, accounts, .. }) =
        (signed.message.as_ref().unwrap(), Items::new(info));
    let instruction = |program: u32, indexes: &[u8], data: &[u8], height: Option<u32>| {
        if encoding != Encoding::JsonParsed {
            return json!({"programIdIndex": program, "accounts": indexes, "data": base58(data), "stackHeight": height});
        }
        let (program, keys) = (
            &accounts[program as usize],
            indexes.iter().map(|&at| &accounts[at as usize]).collect::<Vec<_>>(),
        );
        let number = |at: usize| u64::from_le_bytes(data[at..at + 8].try_into().unwrap());
        let parsed = match (&program[..6], data) {
            ("111111", [2, ..]) => {
                json!({"type": "transfer", "info": {"source": keys[0], "destination": keys[1], "lamports": number(4)}})
            }
            ("Tokenk", [12, .., decimals]) => json!({"type": "transferChecked", "info": {
                "source": keys[0], "mint": keys[1], "destination": keys[2], "authority": keys[3],
                "tokenAmount": {"amount": number(1).to_string(), "decimals": decimals},
            }}),
            ("MemoSq", _) => json!(str::from_utf8(data).unwrap()),
            _ => {
                return json!({"programId": program, "accounts": keys, "data": base58(data), "stackHeight": height});
            }
        };
        json!({"programId": program, "parsed": parsed, "stackHeight": height})
    };
    let tokens = |balances: &[proto::TokenBalance]| -> Vec<Value> {
        let balance = |token: &proto::TokenBalance| {
            let amount = token.ui_token_amount.as_ref().unwrap();
            json!({
                "accountIndex": token.account_index, "mint": token.mint, "owner": token.owner, "programId": token.program_id,
                "uiTokenAmount": {"amount": amount.amount, "decimals": amount.decimals, "uiAmount": amount.ui_amount},
            })
        };
        balances.iter().map(balance).collect()
    };
    let inner = meta.inner_instructions.iter().map(|group| {
        let calls = group.instructions.iter().map(|call| {
            instruction(call.program_id_index, &call.accounts, &call.data, call.stack_height)
        });
        json!({"index": group.index, "instructions": calls.collect::<Vec<_>>()})
    });
    let mut entry = json!({"version": plain["version"], "meta": {
        "err": plain["err"], "fee": meta.fee, "preBalances": meta.pre_balances, "postBalances": meta.post_balances,
        "innerInstructions": inner.collect::<Vec<_>>(), "logMessages": meta.log_messages,
        "preTokenBalances": tokens(&meta.pre_token_balances), "postTokenBalances": tokens(&meta.post_token_balances),
        "computeUnitsConsumed": meta.compute_units_consumed, "costUnits": meta.cost_units,
    }});

    let calls = message
        .instructions
        .iter()
        .map(|call| instruction(call.program_id_index, &call.accounts, &call.data, Some(1)));
    let mut spelled = json!({"recentBlockhash": plain["recentBlockhash"], "instructions": calls.collect::<Vec<_>>()});
    if plain["version"] == 0 {
        spelled["addressTableLookups"] = plain["addressTableLookups"].clone();
    }
    if let Some(config) = message.config {
        spelled["transactionConfig"] = json!({"priorityFee": config.priority_fee, "computeUnitLimit": config.compute_unit_limit});
    }
    if encoding == Encoding::JsonParsed {
        let key = |(at, key): (usize, &String)| {
            let source =
                if at < message.account_keys.len() { "transaction" } else { "lookupTable" };
            let writable = at < accounts.len() - meta.loaded_readonly_addresses.len();
            json!({"pubkey": key, "signer": at == 0, "writable": writable, "source": source})
        };
        spelled["accountKeys"] = accounts.iter().enumerate().map(key).collect();
    } else {
        entry["meta"]["loadedAddresses"] = plain["loadedAddresses"].clone();
        spelled["accountKeys"] = plain["accountKeys"].clone();
        spelled["header"] = json!({"numRequiredSignatures": 1, "numReadonlySignedAccounts": 0, "numReadonlyUnsignedAccounts": 0});
    }
    entry["transaction"] = json!({"signatures": plain["signatures"], "message": spelled});
    entry
}
