//! The simulator's JSON-RPC: the finalized blocks of whatever its endpoint has published.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};
use slotflow_chain::{Block, ChainEvent, Slot};

use super::get_block;
use crate::Message;
use crate::sequencer::Sequencer;

/// About a minute and 600 MB of the default chain.
const MOST_BLOCKS: usize = 300;

/// A code and a message.
type Refusal = (i64, String);

pub(super) struct Archive {
    sequencer: Sequencer,
    blocks: BTreeMap<Slot, Arc<Block>>,
}

impl Default for Archive {
    fn default() -> Self {
        Self { sequencer: Sequencer::for_recording(), blocks: BTreeMap::new() }
    }
}

impl Archive {
    pub(super) fn take(&mut self, message: Message) {
        let mut events = Vec::new();
        self.sequencer.push(0, message, &mut events);
        self.keep(events);
    }

    pub(super) fn reply(&mut self, request: &Value) -> Value {
        // Nothing that is missing from a recording will come later.
        let mut events = Vec::new();
        self.sequencer.stop_waiting(&mut events);
        self.keep(events);
        match self.answer(request["method"].as_str().unwrap_or_default(), &request["params"]) {
            Ok(result) => json!({"jsonrpc": "2.0", "id": request["id"], "result": result}),
            Err((code, message)) => {
                json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": code, "message": message}})
            }
        }
    }

    fn keep(&mut self, events: Vec<ChainEvent>) {
        for event in events {
            if let ChainEvent::Finalize(block) | ChainEvent::Backfill(block) = event {
                self.blocks.insert(block.slot(), block);
                if self.blocks.len() > MOST_BLOCKS {
                    self.blocks.pop_first();
                }
            }
        }
    }

    fn answer(&self, method: &str, params: &Value) -> Result<Value, Refusal> {
        let slot = || params[0].as_u64().ok_or((-32602, "Invalid params: expected a slot".into()));
        let ends = self.blocks.keys().next().zip(self.blocks.keys().next_back());
        let (&first, &last) =
            ends.ok_or((-32005, "Node is behind: nothing is finalized yet".into()))?;
        let block = || match (slot()?, self.blocks.get(&slot()?)) {
            (_, Some(block)) => Ok(block),
            (slot, _) if slot < first => {
                Err((-32001, format!("Block {slot} cleaned up. First available block: {first}")))
            }
            (slot, _) if slot > last => {
                Err((-32004, format!("Block not available for slot {slot}")))
            }
            (slot, _) => Err((-32007, format!("Slot {slot} was skipped, or is missing"))),
        };
        match method {
            "getSlot" => Ok(last.into()),
            "getFirstAvailableBlock" => Ok(first.into()),
            "getBlocks" => {
                let end = params[1].as_u64().unwrap_or(last);
                Ok(self
                    .blocks
                    .range(slot()?..)
                    .map(|(&slot, _)| slot)
                    .take_while(|&slot| slot <= end)
                    .collect())
            }
            "getBlockTime" => Ok(block()?.header.time.into()),
            "getBlock" if params[1]["encoding"] == "base64" => Ok(get_block::answer(block()?)),
            "getBlock" => {
                Err((-32602, "Invalid params: the simulator has only the base64 encoding".into()))
            }
            _ => Err((-32601, "Method not found".into())),
        }
    }
}
