//! What history should hold, by the plain model.

use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use super::reference::{self, Block};
use super::{Server, assert_same};

/// Checks the tables and the view against the plain model.
pub async fn assert_holds(server: &Server, chain: &[SimulatedBlock]) {
    let number = |text: &Value| json!(text.as_str().map(|text| text.parse::<u64>().unwrap()));
    let (mut blocks, mut transactions, mut instructions) = (Vec::new(), Vec::new(), Vec::new());
    for Block { meta, transactions: all } in chain.iter().map(Block::from) {
        blocks.push(json!({
            "slot": meta.slot, "time": meta.block_time.unwrap().timestamp, "blockhash": meta.blockhash,
            "parent_slot": meta.parent_slot, "parent_hash": meta.parent_blockhash,
            "block_height": meta.block_height.unwrap().block_height, "leader": meta.rewards.unwrap().rewards[0].pubkey,
            "transaction_count": all.len(), "vote_count": 0,
        }));
        for items in all {
            let plain = &items.transaction;
            let (index, signature) = (&plain["transactionIndex"], &plain["signatures"][0]);
            transactions.push(json!({
                "slot": meta.slot, "tx_index": index, "signature": signature, "fee_payer": plain["feePayer"],
                "success": plain["err"].is_null(), "error": plain["err"].is_object().then(|| plain["err"].to_string()),
                "fee": number(&plain["fee"]), "compute_units": number(&plain["computeUnitsConsumed"]),
                "version": plain["version"].to_string().replace('"', ""), "accounts": items.accounts,
                "recent_blockhash": plain["recentBlockhash"],
            }));
            instructions.extend(items.instructions.iter().zip(&items.data).enumerate().map(|(ordinal, (call, data))| {
                json!({
                    "slot": meta.slot, "tx_index": index, "ordinal": ordinal, "path": call["instructionAddress"],
                    "signature": signature, "program_id": call["programId"], "accounts": call["accounts"], "data": data[2..],
                    "success": call["isCommitted"], "error": call["error"], "compute_units": number(&call["computeUnitsConsumed"]),
                })
            }));
        }
    }
    for (table, order, expected) in [
        ("blocks", "1", blocks),
        ("transactions", "1, 2", transactions),
        ("instructions", "1, 2, 3", instructions),
    ] {
        let columns = expected[0].as_object().unwrap().keys().map(|name| match name.as_str() {
            "time" => "to_unixtime(block_time) AS time",
            name => name,
        });
        let sql = format!(
            "SELECT {} FROM {table} ORDER BY {order}",
            columns.collect::<Vec<_>>().join(", ")
        );
        assert_same(&server.rows(&sql).await, &expected, table);
    }
    let view = server.get("/views/program_activity?commitment=finalized").await;
    assert_same(view["rows"].as_array().unwrap(), &reference::program_activity(chain), "the view");
}
