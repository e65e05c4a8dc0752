//! What history should hold, by the plain model.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use super::reference::{self, Block};
use super::{Server, assert_same};

/// Checks the tables and the view against the plain model.
pub async fn assert_holds(server: &Server, chain: &[SimulatedBlock]) {
    let number = |text: &Value| json!(text.as_str().map(|text| text.parse::<u64>().unwrap()));
    let (mut blocks, mut transactions, mut instructions) = (Vec::new(), Vec::new(), Vec::new());
    let [mut logs, mut balances, mut token_balances, mut rewards] = [const { Vec::new() }; 4];
    for Block { meta, transactions: all } in chain.iter().map(Block::from) {
        rewards.extend(meta.rewards.iter().flat_map(|all| &all.rewards).map(|reward| {
            json!({"slot": meta.slot, "pubkey": reward.pubkey, "lamports": reward.lamports, "post_balance": reward.post_balance, "reward_type": "Fee", "commission": null})
        }));
        blocks.push(json!({
            "slot": meta.slot, "time": meta.block_time.unwrap().timestamp, "blockhash": meta.blockhash,
            "parent_slot": meta.parent_slot, "parent_hash": meta.parent_blockhash,
            "block_height": meta.block_height.unwrap().block_height, "leader": meta.rewards.unwrap().rewards[0].pubkey,
            "transaction_count": all.len(), "vote_count": 0,
        }));
        for items in all {
            let plain = &items.transaction;
            let (index, signature) = (&plain["transactionIndex"], &plain["signatures"][0]);
            for (rows, live) in [
                (&mut logs, &items.logs),
                (&mut balances, &items.balances),
                (&mut token_balances, &items.token_balances),
            ] {
                rows.extend(live.iter().map(|item| as_row(meta.slot, item)));
            }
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
        ("blocks", "slot", blocks),
        ("transactions", "slot, tx_index", transactions),
        ("instructions", "slot, tx_index, ordinal", instructions),
        ("logs", "slot, tx_index, log_index", logs),
        ("balances", "slot, tx_index, account", balances),
        ("token_balances", "slot, tx_index, account", token_balances),
        ("rewards", "slot, reward_index", rewards),
    ] {
        let names: BTreeSet<&String> =
            expected.iter().flat_map(|row| row.as_object().unwrap().keys()).collect();
        let columns = names.into_iter().map(|name| match name.as_str() {
            "time" => "to_unixtime(block_time) AS time",
            name => name,
        });
        let sql = format!(
            "SELECT {} FROM {table} ORDER BY {order}",
            columns.collect::<Vec<_>>().join(", ")
        );
        // The model leaves out what is null.
        let known = |rows: Vec<Value>| -> Vec<Value> {
            let known = |row: Value| {
                row.as_object()
                    .unwrap()
                    .clone()
                    .into_iter()
                    .filter(|(_, value)| !value.is_null())
                    .collect()
            };
            rows.into_iter().map(known).collect()
        };
        assert_same(&known(server.rows(&sql).await), &known(expected), table);
    }
    let view = server.get("/views/program_activity?commitment=finalized").await;
    assert_same(view["rows"].as_array().unwrap(), &reference::program_activity(chain), "the view");
}

/// An item of the live feed as a row: in snake case, and with numbers as numbers.
fn as_row(slot: u64, item: &Value) -> Value {
    let column = |(name, value): (&String, &Value)| {
        let snake = name
            .chars()
            .map(|c| if c.is_uppercase() { format!("_{}", c.to_lowercase()) } else { c.into() });
        let is_amount = matches!(&name[..], "pre" | "post" | "preAmount" | "postAmount");
        let number =
            value.as_str().filter(|_| is_amount).and_then(|digits| digits.parse::<u64>().ok());
        (
            snake.collect::<String>(),
            number.filter(|&number| number < 1 << 53).map_or(value.clone(), Value::from),
        )
    };
    [("slot".into(), slot.into())]
        .into_iter()
        .chain(item.as_object().unwrap().iter().map(column))
        .collect()
}
