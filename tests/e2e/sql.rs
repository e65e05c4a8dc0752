//! `POST /sql` and `GET /views`.

use arrow::ipc::reader::StreamReader;
use serde_json::{Value, json};

use crate::support::{Folder, Geyser, Server, blocks, reference};

async fn loaded() -> (Folder, Geyser, Server) {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, blocks(1, 2, 10));
    let server = folder.run(&geyser.source()).await;
    chain.iter_mut().for_each(|block| block.transactions[0].meta.as_mut().unwrap().fee = u64::MAX);
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[1].meta.slot).await;
    (folder, geyser, server)
}

#[tokio::test(flavor = "multi_thread")]
async fn big_integers_keep_their_digits_and_sums_do_not_wrap() {
    let (_folder, _geyser, server) = loaded().await;
    let twice = (u128::from(u64::MAX) * 2).to_string();
    let sql = "SELECT max(fee) AS fee, sum(fee) AS total, sum(tx_index) AS small FROM transactions WHERE tx_index = 0";
    assert_eq!(
        server.rows(sql).await,
        [json!({"fee": u64::MAX.to_string(), "total": twice, "small": 0})]
    );
    let sql = "SELECT sum(fee) OVER (ORDER BY slot) AS total FROM transactions WHERE tx_index = 0 ORDER BY slot DESC LIMIT 1";
    assert_eq!(server.rows(sql).await, [json!({"total": twice})]);
    let sql = "SELECT tx_index - fee AS less, fee + fee AS more FROM transactions WHERE tx_index = 0 LIMIT 1";
    assert_eq!(server.rows(sql).await, [json!({"less": format!("-{}", u64::MAX), "more": twice})]);
    let sql = "SELECT slot / 7 AS whole, -7 / slot AS none, sum(fee * 9000000000000000000) OVER () AS huge FROM transactions WHERE tx_index = 0 LIMIT 1";
    let huge = (u128::from(u64::MAX) * 18_000_000_000_000_000_000).to_string();
    assert_eq!(server.rows(sql).await, [json!({"whole": 71_428_571, "none": 0, "huge": huge})]);
    let sql = "SELECT [9007199254740991, 9007199254740992, -9007199254740992, NULL] AS edge";
    assert_eq!(
        server.rows(sql).await,
        [json!({"edge": [9007199254740991u64, "9007199254740992", "-9007199254740992", null]})]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn columns_that_share_a_name_are_both_returned() {
    let (_folder, _geyser, server) = loaded().await;
    let rows = server
        .rows("SELECT a.slot, b.slot FROM blocks a JOIN blocks b ON a.slot = b.parent_slot")
        .await;
    assert_eq!(rows, [json!({"a.slot": 500_000_000, "b.slot": 500_000_001})]);
}

#[tokio::test(flavor = "multi_thread")]
async fn csv_and_arrow_by_accept() {
    let (_folder, _geyser, server) = loaded().await;
    let ask = async |sql: &'static str, accept| {
        server.post("/sql", sql).header("accept", accept).send().await.unwrap()
    };
    let csv =
        ask("\u{feff}SELECT '=1+1' AS text, -1 AS number, ['a', 'b'] AS list;\r\n", "text/csv")
            .await;
    assert_eq!(csv.headers()["slotflow-slot"], "500000001");
    assert_eq!(csv.text().await.unwrap(), "text,number,list\n'=1+1,-1,\"[\"\"a\"\",\"\"b\"\"]\"\n");
    assert_eq!(
        ask("SELECT slot FROM blocks WHERE false", "text/csv").await.text().await.unwrap(),
        "slot\n"
    );
    let arrow = ask("SELECT * FROM blocks", "application/vnd.apache.arrow.stream")
        .await
        .bytes()
        .await
        .unwrap();
    assert_eq!(
        StreamReader::try_new(&arrow[..], None)
            .unwrap()
            .map(|batch| batch.unwrap().num_rows())
            .sum::<usize>(),
        2
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_queries_are_refused_with_the_cause() {
    let (folder, _geyser, server) = loaded().await;
    for (path, sql, status, cause) in [
        ("/sql", "SELECT slot\nFORM blocks".into(), 400, "Line: 2, Column: 6"),
        ("/sql", "SELECT slott FROM blocks".into(), 400, "slott"),
        (
            "/sql",
            "SELECT 1 / (transaction_count - transaction_count) FROM blocks".into(),
            400,
            "Divide by zero",
        ),
        ("/sql", "SELECT regexp_like(blockhash, '(') FROM blocks".into(), 400, "regex"),
        ("/sql", String::new(), 400, "No SQL statements"),
        ("/sql", "SELECT * FROM 'config.yaml'".into(), 400, "not found"),
        ("/sql", "COPY (SELECT 1) TO 'out.csv'".into(), 400, "not supported"),
        (
            "/sql",
            "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 'config.yaml'".into(),
            400,
            "not supported",
        ),
        ("/sql", "SET datafusion.execution.batch_size = 1".into(), 400, "not supported"),
        ("/sql", "SELECT * FROM generate_series(0, 100000)".into(), 422, "more than 100000 rows"),
        (
            "/sql",
            format!("SELECT {}1{}", "(".repeat(2000), ")".repeat(2000)),
            400,
            "RecursionLimitExceeded",
        ),
        ("/sql", format!("SELECT 1{}", "+1".repeat(400_000)), 400, "over 5000 names and operators"),
        ("/sql", "SELECT rpad(signature, 4000000000, 'x') FROM instructions".into(), 422, "memory"),
        ("/sql", "SELECT repeat('ab', 9000000000)".into(), 422, "memory"),
        ("/sql", format!("SELECT {}signature{} FROM transactions", "replace(".repeat(9), ", 'a', repeat('a', 99))".repeat(9)), 422, "memory"),
        ("/sql", "WITH RECURSIVE t AS (SELECT 'ab' AS s UNION ALL SELECT s || s FROM t) SELECT max(length(s)) FROM t".into(), 422, "memory"),
        ("/sql", "SELECT 9223372036854775807 + 1".into(), 400, "9223372036854775808"),
        ("/sql", "EXPLAIN ANALYZE SELECT * FROM blocks".into(), 400, "not supported"),
        ("/sql", " ".repeat((1 << 20) + 1), 413, "over 1048576 bytes"),
        (
            "/sql?commitment=final",
            "SELECT 1".into(),
            400,
            "expected one of `processed`, `confirmed`, `finalized`",
        ),
        ("/sql?comitment=finalized", "SELECT 1".into(), 400, "unknown parameter \"comitment\""),
    ] {
        let response = server.post(path, sql).send().await.unwrap();
        let (actual, error) =
            (response.status(), response.json::<Value>().await.unwrap()["error"].take());
        assert!(
            actual == status && error.as_str().unwrap().contains(cause),
            "{cause}: {actual} {error}"
        );
    }
    assert!(!folder.path("out.csv").exists());
    assert_eq!(server.rows("SELECT * FROM generate_series(1, 100000)").await.len(), 100_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_view_can_be_listed_filtered_sorted_and_joined() {
    let (_folder, _geyser, server) = loaded().await;
    let mut expected = reference::program_activity(&blocks(1, 2, 10));
    let listed = server.listed("program_activity").await;
    assert_eq!(listed["name"], "program_activity");
    assert_eq!(
        server.rows(&format!("{} ORDER BY 1", listed["sql"].as_str().unwrap())).await,
        expected
    );
    assert_eq!(server.rows("SELECT * FROM views.program_activity ORDER BY 1").await, expected);

    let one = format!(
        "/views/program_activity?program_id={}",
        expected[1]["program_id"].as_str().unwrap()
    );
    assert_eq!(server.get(&one).await["rows"], json!([expected[1]]));
    expected.sort_by_key(|row| std::cmp::Reverse(row["instructions"].as_u64()));
    assert_eq!(
        server.get("/views/program_activity?order=-instructions,program_id&limit=3").await["rows"],
        json!(expected[..3])
    );
    assert_eq!(server.fetch("/views/program_activity?nope=1").await.status(), 400);
    assert_eq!(server.fetch("/views/nope").await.status(), 404);
}
