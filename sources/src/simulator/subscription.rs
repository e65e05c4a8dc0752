//! What a subscriber to the simulator is sent of each update, by Yellowstone's rules for filters.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;
use slotflow_chain::base58;
use yellowstone_grpc_proto::prelude as proto;
use yellowstone_grpc_proto::prelude::subscribe_update::UpdateOneof;

type Filters = HashMap<String, proto::SubscribeRequestFilterTransactions>;

fn is_narrow(filter: &proto::SubscribeRequestFilterTransactions) -> bool {
    !filter.account_include.is_empty() || filter.failed.is_some() || filter.vote.is_some()
}

/// Whether some filter of the request names no account.
pub(super) fn is_unfiltered(request: &proto::SubscribeRequest) -> bool {
    let mut filters = request.transactions.values().chain(request.transactions_status.values());
    filters.any(|filter| filter.account_include.is_empty())
}

/// The messages that an update becomes.
pub(super) fn select(request: &proto::SubscribeRequest, bytes: &Bytes) -> Vec<Bytes> {
    let wants_all = request.transactions_status.is_empty()
        && request.transactions.values().any(|filter| !is_narrow(filter))
        && !(request.slots.is_empty() || request.blocks_meta.is_empty());
    let decoded = (!wants_all).then(|| proto::SubscribeUpdate::decode(&bytes[..]).ok()).flatten();
    let Some(body) = decoded.and_then(|update| update.update_oneof) else {
        return vec![bytes.clone()];
    };
    let named = match &body {
        UpdateOneof::Transaction(proto::SubscribeUpdateTransaction {
            transaction: Some(info),
            slot,
            bank_id,
        }) => {
            let status = UpdateOneof::TransactionStatus(proto::SubscribeUpdateTransactionStatus {
                slot: *slot,
                signature: info.signature.clone(),
                is_vote: info.is_vote,
                index: info.index,
                err: info.meta.as_ref().and_then(|meta| meta.err.clone()),
                bank_id: *bank_id,
            });
            vec![
                (matching(&request.transactions_status, info), status),
                (matching(&request.transactions, info), body),
            ]
        }
        UpdateOneof::Slot(_) => vec![(request.slots.keys().cloned().collect(), body)],
        UpdateOneof::BlockMeta(_) => vec![(request.blocks_meta.keys().cloned().collect(), body)],
        _ => return vec![bytes.clone()],
    };
    let wanted = named.into_iter().filter(|(filters, _)| !filters.is_empty());
    wanted
        .map(|(filters, body)| {
            proto::SubscribeUpdate { filters, ..super::update(body) }.encode_to_vec().into()
        })
        .collect()
}

/// The names of the filters that take a transaction.
fn matching(filters: &Filters, info: &proto::SubscribeUpdateTransactionInfo) -> Vec<String> {
    let own = info
        .transaction
        .iter()
        .flat_map(|signed| &signed.message)
        .flat_map(|message| &message.account_keys);
    let loaded = info.meta.iter().flat_map(|meta| {
        meta.loaded_writable_addresses.iter().chain(&meta.loaded_readonly_addresses)
    });
    let accounts: Vec<String> = own.chain(loaded).map(|key| base58::encode(key)).collect();
    let failed = info.meta.as_ref().is_some_and(|meta| meta.err.is_some());
    let takes = |filter: &proto::SubscribeRequestFilterTransactions| {
        filter.vote.is_none_or(|vote| vote == info.is_vote)
            && filter.failed.is_none_or(|wanted| wanted == failed)
            && (filter.account_include.is_empty()
                || filter.account_include.iter().any(|wanted| accounts.contains(wanted)))
    };
    filters.iter().filter(|(_, filter)| takes(filter)).map(|(name, _)| name.clone()).collect()
}
