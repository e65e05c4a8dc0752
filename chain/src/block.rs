//! Blocks and their rewards.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Filter, RawTransaction, Slot};

/// A block's hash, as base58 text.
pub type BlockHash = Arc<str>;

/// All that is known of a block apart from its transactions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockHeader {
    /// The block's slot.
    pub slot: Slot,
    /// The block's hash.
    pub hash: BlockHash,
    /// The parent's slot. The slots between the two were skipped on this fork.
    pub parent_slot: Slot,
    /// The parent's hash.
    pub parent_hash: BlockHash,
    /// The number of blocks below this one.
    pub height: Option<u64>,
    /// Unix seconds.
    pub time: Option<i64>,
    /// How many transactions the block has, votes included.
    pub transaction_count: u32,
    /// What the block paid and charged.
    pub rewards: Vec<Reward>,
}

impl BlockHeader {
    /// The slots that this block accounts for: its own, and those that it proves skipped.
    pub fn covers(&self) -> RangeInclusive<Slot> {
        self.parent_slot.saturating_add(1).min(self.slot)..=self.slot
    }

    /// Who produced the block, known from who was paid its fees.
    pub fn leader(&self) -> Option<&str> {
        let fee = self.rewards.iter().find(|reward| reward.kind == Some(RewardKind::Fee))?;
        Some(&fee.pubkey)
    }
}

/// A block that is known to be whole.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Block {
    /// Its header.
    pub header: Arc<BlockHeader>,
    /// Its transactions in order, less known votes and those that the filter leaves out.
    pub transactions: Vec<RawTransaction>,
    /// What was left out of them.
    pub omitted: Omitted,
}

/// What a block lacks, on purpose.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Omitted {
    /// How many votes, if they could be counted.
    pub votes: Option<u32>,
    /// All that this does not take.
    pub filter: Arc<Filter>,
    /// History has this block under these narrower filters, and needs only what they left out.
    pub already_stored: Vec<Arc<Filter>>,
}

impl Block {
    /// The block's slot.
    pub fn slot(&self) -> Slot {
        self.header.slot
    }

    /// The size of its transactions, in bytes.
    pub fn size(&self) -> usize {
        self.transactions.iter().map(|transaction| transaction.bytes.len()).sum()
    }
}

/// Lamports that a block credited to or debited from an account.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reward {
    /// The account, as base58 text.
    pub pubkey: String,
    /// The change.
    pub lamports: i64,
    /// The balance after it.
    pub post_balance: u64,
    /// What it was for.
    #[serde(rename = "rewardType")]
    pub kind: Option<RewardKind>,
    /// The vote account's commission, in percent.
    pub commission: Option<u8>,
}

/// What a reward was for. The names are those of Solana's RPC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum RewardKind {
    #[serde(alias = "fee")]
    Fee,
    #[serde(alias = "rent")]
    Rent,
    #[serde(alias = "staking")]
    Staking,
    #[serde(alias = "voting")]
    Voting,
    DeactivatedStake,
    #[serde(rename = "VATDebit")]
    VatDebit,
    /// A kind newer than this program.
    #[serde(other)]
    Unknown,
}

impl RewardKind {
    /// The kind that [`RewardKind::name`] gives this name.
    pub fn named(name: &str) -> Self {
        let name = serde::de::value::StrDeserializer::<serde::de::value::Error>::new(name);
        Self::deserialize(name).unwrap_or(Self::Unknown)
    }

    /// The name that users see.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fee => "Fee",
            Self::Rent => "Rent",
            Self::Staking => "Staking",
            Self::Voting => "Voting",
            Self::DeactivatedStake => "DeactivatedStake",
            Self::VatDebit => "VATDebit",
            Self::Unknown => "Unknown",
        }
    }
}
