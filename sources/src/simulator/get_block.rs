//! Writes a block as Solana's RPC answers `getBlock` in the base64 encoding.

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};
use slotflow_chain::transaction::Failure;
use slotflow_chain::{Block, base58};
use yellowstone_grpc_proto::prelude as proto;

/// The block must hold all of its transactions, votes too.
pub(super) fn answer(block: &Block) -> Value {
    let header = &block.header;
    let infos = block
        .transactions
        .iter()
        .map(|raw| proto::SubscribeUpdateTransactionInfo::decode(&raw.bytes[..]));
    json!({
        "blockhash": header.hash,
        "previousBlockhash": header.parent_hash,
        "parentSlot": header.parent_slot,
        "blockTime": header.time,
        "blockHeight": header.height,
        "rewards": header.rewards,
        "transactions": infos.map(|info| entry(info.unwrap_or_default())).collect::<Value>(),
    })
}

fn entry(info: proto::SubscribeUpdateTransactionInfo) -> Value {
    let proto::Transaction { signatures, message } = info.transaction.unwrap_or_default();
    let message = message.unwrap_or_default();
    let (version, bytes) = match message.config {
        Some(config) => (json!(1), [wire_v1(&message, config), signatures.concat()].concat()),
        None => {
            let version = if message.versioned { json!(0) } else { json!("legacy") };
            (version, [list(&signatures, Vec::clone), wire_legacy_or_v0(&message)].concat())
        }
    };
    json!({"version": version, "transaction": [BASE64_STANDARD.encode(bytes), "base64"], "meta": info.meta.map(meta)})
}

fn meta(meta: proto::TransactionStatusMeta) -> Value {
    let addresses =
        |keys: &[Vec<u8>]| keys.iter().map(|key| base58::encode(key)).collect::<Value>();
    let tokens =
        |balances: &[proto::TokenBalance]| balances.iter().map(token_balance).collect::<Value>();
    let inner = meta.inner_instructions.iter().map(|group| {
        let calls = group.instructions.iter().map(|call| {
            json!({
                "programIdIndex": call.program_id_index, "accounts": call.accounts,
                "data": base58::encode(&call.data), "stackHeight": call.stack_height,
            })
        });
        json!({"index": group.index, "instructions": calls.collect::<Value>()})
    });
    let returned = meta.return_data.as_ref().map(|returned| {
        json!({"programId": base58::encode(&returned.program_id), "data": [BASE64_STANDARD.encode(&returned.data), "base64"]})
    });
    json!({
        "err": meta.err.as_ref().and_then(|error| Failure(&error.err).json().parse::<Value>().ok()),
        "fee": meta.fee,
        "preBalances": meta.pre_balances,
        "postBalances": meta.post_balances,
        "innerInstructions": (!meta.inner_instructions_none).then(|| inner.collect::<Value>()),
        "logMessages": (!meta.log_messages_none).then_some(&meta.log_messages),
        "preTokenBalances": tokens(&meta.pre_token_balances),
        "postTokenBalances": tokens(&meta.post_token_balances),
        "loadedAddresses": {
            "writable": addresses(&meta.loaded_writable_addresses),
            "readonly": addresses(&meta.loaded_readonly_addresses),
        },
        "returnData": returned,
        "computeUnitsConsumed": meta.compute_units_consumed,
        "costUnits": meta.cost_units,
    })
}

fn token_balance(token: &proto::TokenBalance) -> Value {
    let amount = token.ui_token_amount.clone().unwrap_or_default();
    json!({
        "accountIndex": token.account_index, "mint": token.mint, "owner": token.owner, "programId": token.program_id,
        "uiTokenAmount": {
            "amount": amount.amount, "decimals": amount.decimals,
            "uiAmount": amount.ui_amount, "uiAmountString": amount.ui_amount_string,
        },
    })
}

fn header(message: &proto::Message) -> Vec<u8> {
    let header = message.header.unwrap_or_default();
    let counts = [
        header.num_required_signatures,
        header.num_readonly_signed_accounts,
        header.num_readonly_unsigned_accounts,
    ];
    counts.map(|count| count as u8).to_vec()
}

/// Items after their count.
fn list<T>(items: &[T], write: impl Fn(&T) -> Vec<u8>) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::encode_varint(items.len() as u64, &mut out);
    out.extend(items.iter().flat_map(write));
    out
}

fn wire_legacy_or_v0(message: &proto::Message) -> Vec<u8> {
    let bytes = |bytes: &[u8]| list(bytes, |&byte| vec![byte]);
    let calls = list(&message.instructions, |call| {
        [vec![call.program_id_index as u8], bytes(&call.accounts), bytes(&call.data)].concat()
    });
    let legacy = [
        header(message),
        list(&message.account_keys, Vec::clone),
        message.recent_blockhash.clone(),
        calls,
    ]
    .concat();
    let lookups = list(&message.address_table_lookups, |lookup| {
        [
            lookup.account_key.clone(),
            bytes(&lookup.writable_indexes),
            bytes(&lookup.readonly_indexes),
        ]
        .concat()
    });
    if message.versioned { [vec![0x80], legacy, lookups].concat() } else { legacy }
}

fn wire_v1(message: &proto::Message, config: proto::TransactionConfig) -> Vec<u8> {
    let (calls, fee) = (&message.instructions, config.priority_fee);
    let words = [
        fee.map(|fee| fee as u32),
        fee.map(|fee| (fee >> 32) as u32),
        config.compute_unit_limit,
        config.loaded_accounts_data_size_limit,
        config.heap_size,
    ];
    let mask: u32 = words.iter().zip(0..).map(|(word, bit)| u32::from(word.is_some()) << bit).sum();
    let mut out =
        [&[0x81], &header(message)[..], &mask.to_le_bytes(), &message.recent_blockhash].concat();
    out.extend([calls.len() as u8, message.account_keys.len() as u8]);
    out.extend(message.account_keys.concat());
    out.extend(words.into_iter().flatten().flat_map(u32::to_le_bytes));
    for call in calls {
        out.extend([call.program_id_index as u8, call.accounts.len() as u8]);
        out.extend((call.data.len() as u16).to_le_bytes());
    }
    out.extend(calls.iter().flat_map(|call| [&call.accounts[..], &call.data].concat()));
    out
}
