//! Reads a `SubscribeUpdate`. A transaction is only located, and the rest is decoded by prost.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;
use slotflow_chain::protobuf::{Corrupt, Fields, Value};
use slotflow_chain::{BlockHeader, RawTransaction, Reward, RewardKind, Slot};
use yellowstone_grpc_proto::prelude as proto;

use crate::{Message, Notice};

/// What an update means to us.
#[derive(Debug, PartialEq, Eq)]
pub enum Update {
    /// Something for the sequencer.
    Message(Message),
    /// The server wants to hear from us.
    Ping,
    /// Nothing.
    Other,
}

/// Why an update cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum UpdateError {
    #[error("unreadable Geyser update")]
    Corrupt(#[from] Corrupt),
    #[error("unreadable Geyser update")]
    Decode(#[from] prost::DecodeError),
    #[error("Geyser update for slot {slot} has {fault}")]
    Invalid { slot: Slot, fault: &'static str },
}

impl Update {
    /// Reads the bytes of a `SubscribeUpdate`.
    pub fn decode(update: &Bytes) -> Result<Self, UpdateError> {
        let mut fields = Fields(update);
        while let Some(field) = fields.read()? {
            return Ok(match field {
                (4, Value::Bytes(body)) => Self::Message(transaction(update, body)?),
                (7, Value::Bytes(body)) => Self::Message(block_meta(body)?),
                (3, Value::Bytes(body)) => status(body)?.map_or(Self::Other, Self::Message),
                (6, _) => Self::Ping,
                _ => continue,
            });
        }
        Ok(Self::Other)
    }
}

fn transaction(update: &Bytes, body: &[u8]) -> Result<Message, UpdateError> {
    let (mut fields, mut info, mut slot, mut bank) = (Fields(body), None, 0, 0);
    while let Some(field) = fields.read()? {
        match field {
            (1, Value::Bytes(bytes)) => info = Some(bytes),
            (2, Value::Int(value)) => slot = value,
            (3, Value::Int(value)) => bank = value,
            _ => {}
        }
    }
    let invalid = |fault: &'static str| UpdateError::Invalid { slot, fault };
    let info = info.ok_or_else(|| invalid("no transaction"))?;
    let (mut fields, mut index, mut is_vote) = (Fields(info), 0, false);
    while let Some(field) = fields.read().map_err(|_| invalid("a corrupt transaction"))? {
        match field {
            (2, Value::Int(flag)) => is_vote = flag != 0,
            (5, Value::Int(value)) => index = value,
            _ => {}
        }
    }
    let index = u32::try_from(index).map_err(|_| invalid("a transaction index past 2^32"))?;
    let transaction = RawTransaction { index, bytes: update.slice_ref(info) };
    Ok(Message::Transaction { slot, bank, transaction, is_vote })
}

fn block_meta(body: &[u8]) -> Result<Message, UpdateError> {
    let meta = proto::SubscribeUpdateBlockMeta::decode(body)?;
    let invalid = |fault: &'static str| UpdateError::Invalid { slot: meta.slot, fault };
    if meta.parent_slot >= meta.slot && meta.slot > 0 {
        return Err(invalid("a parent that is not below it"));
    }
    let count = u32::try_from(meta.executed_transaction_count);
    let header = BlockHeader {
        slot: meta.slot,
        transaction_count: count.map_err(|_| invalid("a transaction count past 2^32"))?,
        hash: meta.blockhash.into(),
        parent_slot: meta.parent_slot,
        parent_hash: meta.parent_blockhash.into(),
        height: meta.block_height.map(|height| height.block_height),
        time: meta.block_time.map(|time| time.timestamp),
        rewards: meta.rewards.unwrap_or_default().rewards.into_iter().map(reward).collect(),
    };
    Ok(Message::BlockMeta { bank: meta.bank_id, header: Arc::new(header) })
}

fn reward(reward: proto::Reward) -> Reward {
    let kind = match proto::RewardType::try_from(reward.reward_type) {
        Ok(proto::RewardType::Unspecified) => None,
        Ok(proto::RewardType::Fee) => Some(RewardKind::Fee),
        Ok(proto::RewardType::Rent) => Some(RewardKind::Rent),
        Ok(proto::RewardType::Staking) => Some(RewardKind::Staking),
        Ok(proto::RewardType::Voting) => Some(RewardKind::Voting),
        Ok(proto::RewardType::DeactivatedStake) => Some(RewardKind::DeactivatedStake),
        Ok(proto::RewardType::VatDebit) => Some(RewardKind::VatDebit),
        Err(_) => Some(RewardKind::Unknown),
    };
    let proto::Reward { pubkey, lamports, post_balance, commission, .. } = reward;
    Reward { pubkey, lamports, post_balance, kind, commission: commission.parse().ok() }
}

fn status(body: &[u8]) -> Result<Option<Message>, UpdateError> {
    let update = proto::SubscribeUpdateSlot::decode(body)?;
    let notice = match update.status() {
        proto::SlotStatus::SlotCreatedBank => Notice::Created,
        proto::SlotStatus::SlotDead => Notice::Dead,
        proto::SlotStatus::SlotConfirmed => Notice::Confirmed,
        proto::SlotStatus::SlotFinalized => Notice::Finalized,
        _ => return Ok(None),
    };
    Ok(Some(Message::Status { slot: update.slot, bank: update.bank_id, notice }))
}
