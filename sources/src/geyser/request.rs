//! What we ask a Geyser server for.
//!
//! A block is proven whole by counting all that it has, so votes are asked for too. Under a filter,
//! the other transactions are counted by their statuses, which are a fiftieth of the size. A status
//! that also matches the filter is named so, and then its transaction is still to come.

use slotflow_chain::{Filter, Slot, base58};
use yellowstone_grpc_proto::prelude as proto;

use crate::Sealing;

/// The name of the filter for what we take.
pub(super) const TAKEN: &str = "slotflow";
const EVERYTHING: &str = "slotflow-all";

pub(super) fn subscription(
    filter: &Filter,
    sealing: Sealing,
    from_slot: Option<Slot>,
) -> proto::SubscribeRequest {
    let taken = proto::SubscribeRequestFilterTransactions {
        account_include: filter.accounts.iter().map(|account| base58::encode(account)).collect(),
        failed: filter.successful_only.then_some(false),
        vote: (!filter.is_everything() && !filter.keep.votes).then_some(false),
        ..Default::default()
    };
    let statuses = [(TAKEN.into(), taken.clone()), (EVERYTHING.into(), Default::default())];
    let needs_statuses = !filter.is_everything() && sealing == Sealing::ByCount;
    let slots =
        proto::SubscribeRequestFilterSlots { interslot_updates: Some(true), ..Default::default() };
    proto::SubscribeRequest {
        transactions: [(TAKEN.into(), taken)].into(),
        transactions_status: statuses.into_iter().filter(|_| needs_statuses).collect(),
        blocks_meta: [(TAKEN.into(), Default::default())].into(),
        slots: [(TAKEN.into(), slots)].into(),
        commitment: Some(proto::CommitmentLevel::Processed.into()),
        from_slot,
        ..Default::default()
    }
}

/// Some proxies cut a client that never speaks. A request with a ping leaves the filters alone.
pub(super) fn pong() -> proto::SubscribeRequest {
    proto::SubscribeRequest {
        ping: Some(proto::SubscribeRequestPing { id: 1 }),
        ..Default::default()
    }
}
