//! The answer to `getBlock`, with or without its JSON-RPC envelope.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use slotflow_chain::transaction::SOURCE_TEXT_FIELD;
use slotflow_chain::{Block, BlockHeader, Omitted, RawTransaction, Reward, Slot, base58};

use super::json_transaction::Converted;
use slotflow_chain::protobuf::Writer;

/// More slots in a row than a cluster has ever skipped.
const LONGEST_SKIP: Slot = 100_000;

/// Why some text is not a block.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum GetBlockError {
    #[error("it is not a getBlock answer")]
    Json(#[from] serde_json::Error),
    #[error("it holds an RPC error, not a block: {0}")]
    Rpc(serde_json::Value),
    #[error("it is not a getBlock answer: `{0}` is missing or null")]
    Missing(&'static str),
    #[error("it lacks whole transactions: fetch it with \"transactionDetails\": \"full\"")]
    NotFull,
    #[error(
        "a getBlock answer does not hold its own slot, so the file's name must: \
         its parent is {parent}, so it may be {}.json", parent + 1
    )]
    Slot { parent: Slot },
}

/// An envelope or a block. Both in one struct reads either in one pass.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object")]
struct Answer<T> {
    result: Option<Box<Answer<T>>>,
    error: Option<serde_json::Value>,
    blockhash: Option<String>,
    previous_blockhash: Option<String>,
    parent_slot: Option<Slot>,
    block_time: Option<i64>,
    block_height: Option<u64>,
    rewards: Option<Vec<Reward>>,
    transactions: Option<Vec<T>>,
}

impl<T> Answer<T> {
    /// The block itself, and its hash.
    fn unwrapped(mut self) -> Result<(Self, String), GetBlockError> {
        if let Some(error) = self.error {
            return Err(GetBlockError::Rpc(error));
        }
        let mut block = self.result.take().map_or(self, |block| *block);
        let hash = block.blockhash.take().ok_or(GetBlockError::Missing("blockhash"))?;
        Ok((block, hash))
    }
}

/// Reads only the slot of a block's parent.
pub(crate) fn parent(text: &str) -> Result<Slot, GetBlockError> {
    let answer: Answer<IgnoredAny> = serde_json::from_str(text)?;
    answer.unwrapped()?.0.parent_slot.ok_or(GetBlockError::Missing("parentSlot"))
}

/// Reads a block whose slot is one of `slots`.
pub(crate) fn parse(text: &str, slots: &[Slot]) -> Result<Block, GetBlockError> {
    if let Ok(answer) = serde_json::from_str(text) {
        return assemble(answer, slots, |Converted(bytes), _| Ok(bytes));
    }
    // A malformed transaction is kept as its text, which takes a second pass over each.
    assemble(serde_json::from_str(text)?, slots, |entry: &RawValue, (slot, index)| {
        serde_json::from_str(entry.get()).map(|Converted(bytes)| bytes).or_else(|error| {
            let kept = keep_unconverted(entry.get())?;
            tracing::warn!(slot, index, "malformed transaction: {error}");
            Ok(kept)
        })
    })
}

fn assemble<T>(
    answer: Answer<T>,
    slots: &[Slot],
    convert: impl Fn(T, (Slot, u32)) -> Result<Vec<u8>, GetBlockError>,
) -> Result<Block, GetBlockError> {
    let (block, hash) = answer.unwrapped()?;
    let parent = block.parent_slot.ok_or(GetBlockError::Missing("parentSlot"))?;
    let parent_hash =
        block.previous_blockhash.ok_or(GetBlockError::Missing("previousBlockhash"))?;
    let entries = block.transactions.ok_or(GetBlockError::NotFull)?;

    let is_genesis = hash == parent_hash;
    let follows = |&&slot: &&Slot| {
        if is_genesis { slot == 0 } else { (1..=LONGEST_SKIP).contains(&slot.wrapping_sub(parent)) }
    };
    let [&slot] = slots.iter().filter(follows).collect::<Vec<_>>()[..] else {
        return Err(GetBlockError::Slot { parent: parent.min(Slot::MAX - 1) });
    };

    let mut transactions = Vec::new();
    for (entry, index) in entries.into_iter().zip(0..) {
        transactions.push(RawTransaction { index, bytes: convert(entry, (slot, index))?.into() });
    }
    let header = BlockHeader {
        slot,
        hash: hash.into(),
        parent_slot: parent,
        parent_hash: parent_hash.into(),
        height: block.block_height,
        time: block.block_time,
        transaction_count: transactions.len() as u32,
        rewards: block.rewards.unwrap_or_default(),
    };
    Ok(Block {
        header: Arc::new(header),
        transactions,
        omitted: Omitted { votes: Some(0), ..Omitted::default() },
    })
}

/// Wraps the JSON of a transaction that cannot be converted, so that it is stored and flagged.
fn keep_unconverted(text: &str) -> Result<Vec<u8>, GetBlockError> {
    let entry: serde_json::Value = serde_json::from_str(text).unwrap_or_default();
    if entry["transaction"].get("accountKeys").is_some() {
        return Err(GetBlockError::NotFull);
    }
    let mut out = Writer::default();
    let signature = entry["transaction"]["signatures"][0].as_str().filter(|text| text.len() <= 88);
    if let Some(signature) = signature.and_then(base58::decode) {
        out.bytes(1, signature);
    }
    out.bytes(SOURCE_TEXT_FIELD, text);
    Ok(out.0)
}
