//! The routes under `/api/v1`.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::graphql::{pump_in_january, serve};
use crate::support::records::{assert_node, groups, metric, number, select};
use crate::support::script::line;
use crate::support::{Backend, ClickHouse, Server};

const PUMP: &str = "protocol_name=pump_fun&date_from=2025-01-01&date_to=2025-01-31";

async fn query(server: &Server, sql: &str) -> (u16, Value) {
    let response =
        server.post("/api/v1/query", json!({"query": sql}).to_string()).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn each_route_gives_the_plain_models_figures_as_numbers() {
    let (server, records, _running) = serve("", &[]).await;
    let get = async |path: &str| server.get(&format!("/api/v1/{path}")).await;
    let (all, pump) = (records.iter().collect_vec(), select(&records, &pump_in_january()));
    let whole = |value: &Value| json!(number(value) as u64);
    let of = |taken: &[&Value], name: &str| {
        Some(metric(taken, name))
            .filter(Value::is_f64)
            .unwrap_or_else(|| whole(&metric(taken, name)))
    };
    let row = |record: &Value| {
        let numbers =
            ["slot", "blockTime", "fee", "computeUnits"].map(|it| (it, whole(&record[it])));
        let others = [
            "signature",
            "programId",
            "protocolName",
            "instructionType",
            "success",
            "accountsCount",
            "date",
            "hour",
        ];
        numbers.into_iter().chain(others.map(|it| (it, record[it].clone()))).collect::<Value>()
    };

    let place = |it: &&&Value| {
        (it["slot"].to_string(), it["signature"].to_string(), it["ordinal"].as_u64())
    };
    let newest =
        pump.iter().sorted_by_key(place).rev().skip(3).take(20).map(|it| row(it)).collect_vec();
    let page = get(&format!("transactions?{PUMP}&limit=20&offset=3&signature=")).await;
    assert_node(
        &page,
        &json!({"data": newest, "count": 20, "limit": 20, "offset": 3, "source": "store"}),
        "rows",
    );
    let signature = records[0]["signature"].as_str().unwrap();
    assert_eq!(get(&format!("transactions/{signature}")).await["data"], row(&records[0]));
    let missing = server.fetch("/api/v1/transactions/nothing").await;
    assert_eq!(
        (missing.status().as_u16(), missing.json().await.unwrap()),
        (404, json!({"error": "Transaction not found"}))
    );

    let stats = get(&format!("analytics/protocols?{PUMP}")).await;
    let expected = json!({
        "protocolName": "pump_fun", "totalTransactions": of(&pump, "TRANSACTION_COUNT"), "totalFees": of(&pump, "SUM_FEE"),
        "averageComputeUnits": of(&pump, "AVG_COMPUTE_UNITS"), "uniquePrograms": 1, "dateTo": "2025-01-31",
    });
    assert_node(&stats["data"], &expected, "protocols");
    assert_eq!(stats["source"], "rollup");
    assert_eq!(
        line(&get("analytics/protocols?protocol_name=none").await["data"]),
        "none 0 0 0 0 0 0 - -"
    );
    let fees = [
        ("minFee", "MIN"),
        ("maxFee", "MAX"),
        ("avgFee", "AVG"),
        ("medianFee", "P50"),
        ("p99Fee", "P99"),
        ("totalFees", "SUM"),
    ];
    let expected =
        fees.into_iter().map(|(field, name)| (field, of(&all, &format!("{name}_FEE")))).collect();
    assert_node(&get("analytics/fees").await["data"], &expected, "fees");

    let days = groups(&pump, &["DATE"], &["COUNT"]).into_values();
    let days: Value =
        days.map(|it| json!({"timestamp": it["date"], "value": whole(&it["count"])})).collect();
    assert_eq!(get(&format!("analytics/time-series?{PUMP}&granularity=day")).await["data"], days);
    let hours = get("analytics/time-series?date_from=2025-01-20&date_to=2025-01-20").await;
    let second =
        select(&records, &json!({"slotRange": {"min": 500_000_001, "max": 500_000_001}})).len();
    assert_eq!(hours["data"][1], json!({"timestamp": "2025-01-20T10:00:00Z", "value": second}));

    let counts = all.iter().counts_by(|it| it["protocol"].as_str().unwrap());
    let busiest =
        counts.iter().sorted_by_key(|(name, count)| (usize::MAX - **count, **name)).take(10);
    let expected = json!({
        "totalTransactions": of(&all, "TRANSACTION_COUNT"),
        "totalFailedTransactions": of(&select(&records, &json!({"success": false})), "TRANSACTION_COUNT"),
        "dateRange": {"from": "2025-01-20", "to": all[all.len() - 1]["date"]},
        "protocols": busiest.map(|(name, count)| json!({"name": name, "count": count})).collect_vec(),
    });
    assert_eq!(get("stats").await["data"], expected);

    for (path, name) in [
        ("transactions?limit=1001", "limit"),
        ("transactions?limit=0", "limit"),
        ("transactions?offset=-1", "offset"),
        ("transactions?date_from=2025-1-1", "date_from"),
        ("transactions?protocol=pump_fun", "protocol"),
        ("stats?commitment=sure", "commitment"),
        ("analytics/protocols", "protocol_name"),
        ("analytics/time-series?date_from=2025-01-01", "date_to"),
        ("analytics/fees?date_from=2025-01-02&date_to=2025-01-01", "date_to"),
        (&format!("analytics/time-series?{PUMP}&granularity=year"), "granularity"),
    ] {
        let response = server.fetch(&format!("/api/v1/{path}")).await;
        let (status, reply): (_, Value) =
            (response.status().as_u16(), response.json().await.unwrap());
        assert_eq!(
            (status, &reply["error"], &reply["details"][0]["path"]),
            (400, &json!("Validation error"), &json!([name])),
            "{path}"
        );
    }

    let described = server.get("/swagger.json").await;
    let text = described.to_string();
    for reference in
        text.split(r##""$ref":"#"##).skip(1).map(|rest| rest.split('"').next().unwrap())
    {
        assert!(described.pointer(reference).is_some(), "{reference}");
    }
    let fields = &described["components"]["schemas"]["Row"]["properties"];
    assert!(
        fields.as_object().unwrap().keys().sorted().eq(newest[0]
            .as_object()
            .unwrap()
            .keys()
            .sorted())
    );
    for (path, _) in
        described["paths"].as_object().unwrap().iter().filter(|it| it.1.get("get").is_some())
    {
        assert!(
            !server.fetch(path).await.text().await.unwrap().contains("no such route"),
            "{path}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn clickhouses_spellings_give_what_clickhouse_does() {
    for backend in Backend::BOTH {
        let (server, records, _running) = serve(&backend.store(), &[]).await;
        server.reach("/store/blocks_in_journal", 0).await;
        let peer = ClickHouse::new();
        peer.query("CREATE DATABASE DB").await;
        let columns = "signature String, slot UInt64, blockTime UInt64, protocol String, instructionType String, \
            success UInt8, fee UInt64, accountsCount UInt16, date Date, hour UInt8, block_time ALIAS blockTime, \
            protocol_name ALIAS protocol, instruction_type ALIAS instructionType, accounts_count ALIAS accountsCount";
        peer.query(&format!(
            "CREATE TABLE DB.transactions ({columns}) ENGINE = MergeTree ORDER BY slot"
        ))
        .await;
        peer.exchange(
            "INSERT INTO DB.transactions FORMAT JSONEachRow\n",
            records.iter().join("\n").into(),
        )
        .await;
        let (time, few) =
            ("toDateTime(block_time)", "FROM transactions GROUP BY 1 ORDER BY 1 LIMIT 50");
        let by_time = [
            "toDate",
            "toStartOfWeek",
            "toStartOfMonth",
            "toHour",
            "toDayOfWeek",
            "toDayOfMonth",
            "toMonth",
            "toYear",
        ];
        let truncated = ["toStartOfMinute", "toStartOfHour", "toStartOfDay"];
        let mut queries =
            by_time.map(|name| format!("SELECT {name}({time}) AS Day, count() {few}")).to_vec();
        queries.push(format!("SELECT toStartOfMonth(date) AS a, max(toDayOfWeek(date)) AS b, min(toStartOfWeek(toDate(date))) AS c {few}"));
        queries.extend(truncated.map(|name| {
            format!("SELECT toUnixTimestamp({name}({time})) AS t, uniq(signature) AS n {few}")
        }));
        queries.extend([
            "protocol_name, countIf(success = 0) / count() AS failedShare, uniqExact(slot, hour) AS n, sumIf(fee, fee = 1) AS none",
            "protocol_name, round(avgIf(fee, success), 2) AS a, minIf(fee, NOT success OR true) AS b, maxIf(fee, success = true) AS c",
            "date, round(quantile(0.9)(fee)) AS a, toFloat64(median(accounts_count)) AS b, argMax(slot, slot) AS c, argMin(hour, slot) AS d",
            "if(success, 'ok', 'failed') AS outcome, intDiv(sum(fee), 1000) AS a, toString(max(slot)) AS b, uniqIf(slot, hour > 4) AS c",
        ].map(|list| format!("SELECT {list} {few}")));
        queries.extend([
            "date >= '2025-01-22' AND date <= '2025-01-24' AND instruction_type = 'Create'",
            "date BETWEEN '2025-01-22' AND toDate('2025-01-24') AND success",
            "date > '2025-01-22' AND date < '2025-01-25' AND date < yesterday() AND date < today() - 7",
            "block_time > 1737367200 AND block_time <= toUnixTimestamp(toDateTime('2025-01-23 08:00:00'))",
            "date IN ('2025-01-21', '2025-02-01') AND block_time >= 1737439200",
        ].map(|condition| format!("SELECT count() FROM transactions WHERE {condition} LIMIT 1")));
        for sql in queries {
            let settings = "SETTINGS session_timezone = 'UTC', output_format_json_quote_64bit_integers = 0 FORMAT JSON";
            let theirs = peer
                .query(&format!("{} {settings}", sql.replace("transactions", "DB.transactions")))
                .await;
            let (theirs, (_, own)) =
                (serde_json::from_str::<Value>(&theirs).unwrap(), query(&server, &sql).await);
            let plain = |rows: &Value| rows.to_string().replace(".0,", ",").replace(".0}", "}");
            assert_eq!(
                plain(&own["data"]),
                plain(&theirs["data"]),
                "{backend:?}: {sql}: {own:.300}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_route_reads_only_and_within_a_limit() {
    let (server, records, _running) = serve("", &[]).await;
    let sql = "-- why\nSELECT  error_message, raw_data, log_messages /* all */\nFROM failed_transactions WHERE error_message LIKE '%it''s  --%' OR accounts_count = 55 LIMIT 5;";
    let wide = records.iter().find(|it| it["accountsCount"] == 55).unwrap();
    let row = json!({"error_message": wide["errorMessage"], "raw_data": "09", "log_messages": wide["logMessages"]});
    let echo = "SELECT error_message, raw_data, log_messages FROM failed_transactions WHERE error_message LIKE '%it''s  --%' OR accounts_count = 55 LIMIT 5;";
    assert_node(
        &query(&server, sql).await.1,
        &json!({"data": [row], "count": 1, "query": echo}),
        sql,
    );
    let counts = "SELECT (SELECT count() FROM transactions) a, (SELECT count() FROM blocks) b, (SELECT max(slot) > 0 FROM public.transactions) c LIMIT 1";
    assert_eq!(
        line(&query(&server, counts).await.1["data"][0]),
        format!("{} 40 true", records.len())
    );
    assert_eq!(
        server.lines("SELECT count(*) FROM analytics.transactions").await,
        [records.len().to_string()]
    );
    let plan =
        server.lines("EXPLAIN SELECT count(*) FROM analytics.failed_transactions").await.concat();
    assert!(!plan.contains("Join"), "{plan}");

    for (sql, words) in [
        ("SELECT 1", "LIMIT"),
        ("SELECT * FROM (SELECT 1 LIMIT 1) LIMIT 10001", "LIMIT"),
        ("SELECT 1 LIMIT 1; SELECT 2 LIMIT 1", "one statement"),
        ("DROP TABLE transactions", "one statement"),
        ("SELECT 1 INTO other LIMIT 1", "not supported"),
        ("SELECT * FROM file('/etc/passwd') LIMIT 1", "table functions"),
        ("SELECT * FROM system.tables LIMIT 1", "not found"),
        ("SELECT count() FROM transactions PREWHERE slot = 1 LIMIT 1", "PREWHERE"),
        ("SELECT count() FROM transactions SAMPLE 0.1 LIMIT 1", "SAMPLE"),
        ("SELECT countIf(success) OVER () FROM transactions LIMIT 1", "countif"),
    ] {
        let (status, reply) = query(&server, sql).await;
        assert_eq!((status, &reply["error"]), (400, &json!("Invalid query")), "{sql}: {reply}");
        assert!(reply["message"].as_str().unwrap().contains(words), "{sql}: {reply}");
    }
    assert_eq!(
        server
            .post("/sql", "SELECT 1 FROM blocks PREWHERE slot = 1")
            .send()
            .await
            .unwrap()
            .status(),
        400
    );
    assert_eq!(query(&server, "").await.1["details"][0]["path"], json!(["query"]));

    for (sql, text) in
        [("SELECT '=1+1' AS a, 2 AS b LIMIT 1", "a,b\n'=1+1,2\n"), ("SELECT 1 LIMIT 0", "")]
    {
        let response = server
            .post("/api/v1/query", json!({"query": sql, "format": "csv"}).to_string())
            .send()
            .await
            .unwrap();
        assert_eq!(
            response.headers()["content-disposition"],
            "attachment; filename=\"query-results.csv\""
        );
        assert_eq!(response.text().await.unwrap(), text);
    }
}
