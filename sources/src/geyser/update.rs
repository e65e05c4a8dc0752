//! Reads a `SubscribeUpdate`. A transaction is only located, and the rest is decoded by prost.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message as _;
use slotflow_chain::protobuf::{Corrupt, Fields, Value};
use slotflow_chain::{BlockHeader, RawTransaction, Reward, RewardKind, Slot};
use yellowstone_grpc_proto::prelude as proto;

use super::request::TAKEN;
use crate::{Message, Notice, Role};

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
        let (mut fields, mut body, mut is_taken) = (Fields(update), None, false);
        while let Some(field) = fields.read()? {
            match field {
                (1, Value::Bytes(filter)) => is_taken |= filter == TAKEN.as_bytes(),
                (number @ (3 | 4 | 6 | 7 | 10), Value::Bytes(bytes)) => {
                    body = Some((number, bytes))
                }
                _ => {}
            }
        }
        Ok(match body {
            Some((4, body)) => Self::Message(transaction(update, body)?),
            Some((10, body)) if !is_taken => Self::Message(omitted(body)?),
            Some((7, body)) => Self::Message(block_meta(body)?),
            Some((3, body)) => status(body)?.map_or(Self::Other, Self::Message),
            Some((6, _)) => Self::Ping,
            _ => Self::Other,
        })
    }
}

/// The status of a transaction that will not itself be sent.
fn omitted(body: &[u8]) -> Result<Message, UpdateError> {
    let status = proto::SubscribeUpdateTransactionStatus::decode(body)?;
    let proto::SubscribeUpdateTransactionStatus { slot, bank_id: bank, signature, .. } = status;
    let fault = "a transaction index past 2^32";
    let index = u32::try_from(status.index).map_err(|_| UpdateError::Invalid { slot, fault })?;
    let bytes = proto::SubscribeUpdateTransactionInfo { signature, ..Default::default() }
        .encode_to_vec()
        .into();
    let role = if status.is_vote { Role::OmittedVote } else { Role::Omitted };
    Ok(Message::Transaction { slot, bank, transaction: RawTransaction { index, bytes }, role })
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
    Ok(Message::Transaction {
        slot,
        bank,
        transaction,
        role: if is_vote { Role::Vote } else { Role::Content },
    })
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
