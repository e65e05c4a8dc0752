//! One dialect for both stores: what ClickHouse is given to compute must equal DataFusion's answer.

use serde_json::Value;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::{
    Backend, ClickHouse, Folder, Geyser, Server, assert_same, base58, blocks, eventually,
};

/// A query follows `= ` if ClickHouse must return no more rows than the answer has.
const QUERIES: &str = include_str!("dialect.sql");

/// Numbers that are sums of floats depend on the order of adding.
fn rounded(value: Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => {
            format!("{:.9e}", number.as_f64().unwrap()).into()
        }
        Value::Object(row) => row.into_iter().map(|(name, value)| (name, rounded(value))).collect(),
        other => other,
    }
}

async fn ask(server: &Server, commitment: &str, sql: &str) -> Vec<Value> {
    let response =
        server.post(&format!("/sql?commitment={commitment}"), sql.to_owned()).send().await.unwrap();
    let (status, mut answer) = (response.status(), response.json::<Value>().await.unwrap());
    match answer["rows"].take() {
        Value::Array(rows) => rows.into_iter().map(rounded).collect(),
        _ => {
            assert!(
                sql.contains("/* fails */") && status == 400,
                "{sql}: {answer}\n{}",
                server.log()
            );
            Vec::new()
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_7_both_stores_give_the_same_answers_and_clickhouse_does_its_own_work() {
    let mut chain = blocks(11, 14, 24);
    for (number, block) in chain.iter_mut().enumerate() {
        let time = block.meta.block_time.as_mut().unwrap();
        time.timestamp += number as i64 * 40_000 - 100_000;
        block.meta.block_time.take_if(|_| number % 6 == 3);
        let meta = block.transactions[0].meta.as_mut().unwrap();
        (meta.fee, meta.compute_units_consumed) = (u64::MAX - number as u64, None);
        block.transactions[1].meta = block.transactions[1].meta.take().filter(|_| number % 2 == 0);
        block.meta.rewards.as_mut().unwrap().rewards[0].lamports =
            [i64::MIN, -7, i64::MAX][number % 3];
    }
    let info = &chain[4].transactions[3];
    let payer =
        base58(&info.transaction.as_ref().unwrap().message.as_ref().unwrap().account_keys[0]);
    let mut servers = Vec::new();
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        geyser.finalize(&chain[..11]).await;
        geyser
            .send(chain[11..].iter().flat_map(|block| {
                [block.contents(), vec![block.status(SlotStatus::SlotConfirmed)]].concat()
            }))
            .await;
        server.reach("/store/committed", chain[10].meta.slot).await;
        servers.push((server, folder, geyser));
    }
    let [(parquet, ..), (clickhouse, ..)] = &servers[..] else { unreachable!() };
    let fetched = async || {
        clickhouse.metric("slotflow_clickhouse_rows_fetched_total").await.unwrap_or(0.0) as usize
    };
    let mut slow = Vec::new();
    for query in QUERIES.split(";\n").map(str::trim).filter(|query| !query.is_empty()) {
        let sql = query
            .trim_start_matches("= ")
            .replace("$SIGNATURE", &base58(&info.signature))
            .replace("$PAYER", &payer);
        // With recent blocks to add to the stored ones, and without.
        for commitment in ["confirmed", "finalized"] {
            let before = fetched().await;
            let (expected, actual) =
                (ask(parquet, commitment, &sql).await, ask(clickhouse, commitment, &sql).await);
            assert_same(&actual, &expected, &sql);
            assert!(!expected.is_empty() || sql.contains("/* "), "{sql} checks nothing");
            slow.extend(
                (query.starts_with("= ") && fetched().await - before > expected.len())
                    .then(|| sql.clone()),
            );
        }
    }
    assert!(slow.is_empty(), "ClickHouse returned more than the answer to {slow:#?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_is_cancelled_in_clickhouse_when_its_client_leaves() {
    let (folder, geyser, clickhouse) = (Folder::new(), Geyser::start().await, ClickHouse::new());
    let (server, chain) = (
        folder.run(&(geyser.source() + &clickhouse.store(&clickhouse.url))).await,
        blocks(1, 1, 4),
    );
    geyser.finalize(&chain).await;
    server.reach("/store/committed", chain[0].meta.slot).await;
    clickhouse.query("RENAME TABLE DB.logs_attempts TO DB.aside").await;
    let endless = "SELECT number + 500000000 AS slot, (SELECT any(attempt) FROM DB.aside) AS attempt FROM system.numbers WHERE NOT sleepEachRow(0.00001)";
    clickhouse.query(&format!("CREATE VIEW DB.logs_attempts AS {endless}")).await;
    let running = "SELECT count() FROM system.processes WHERE query LIKE '%DB%logs_attempts%' AND query NOT LIKE '%processes%'";
    let is_running = async |count: &str| {
        eventually("the query", async || (clickhouse.query(running).await == count).then_some(()))
            .await
    };
    let query = tokio::spawn(server.post("/sql", "SELECT max(slot) FROM logs").send());
    is_running("1").await;
    query.abort();
    let elapsed = format!("{running} AND elapsed > 20");
    eventually("its end", async || {
        assert_eq!(clickhouse.query(&elapsed).await, "0", "it ran on towards its time limit");
        (clickhouse.query(running).await == "0").then_some(())
    })
    .await;
}
