//! GraphQL as its clients meet it: the documented examples, the other root fields, and each error.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::records::{
    ROW, assert_node, groups, january, key, metric, number, records, select,
};
use crate::support::{Folder, Geyser, Server, blocks};

pub async fn serve(
    config: &str,
    variables: &[(&str, &str)],
) -> (Server, Vec<Value>, impl Sized + use<>) {
    let ((_, chain), geyser, folder) = (january(2, 40), Geyser::start().await, Folder::new());
    let server = folder.run_with(&format!("{}{config}", geyser.source()), variables).await;
    geyser.finalize(&chain).await;
    server.settle(&chain[39]).await;
    let records = records(&server, &chain).await;
    (server, records, (geyser, folder))
}

pub fn pump_in_january() -> Value {
    json!({"protocols": ["pump_fun"], "dateRange": {"start": "2025-01-01", "end": "2025-01-31"}})
}

#[tokio::test(flavor = "multi_thread")]
async fn graphql_js_introspects_the_schema_and_runs_the_documented_examples() {
    let (server, records, _running) = serve("", &[]).await;
    let client = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/graphql/client.mjs");
    let url = format!("http://{}/graphql", server.address);
    let output = tokio::process::Command::new("node").args([client, &url]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let replies: Value = serde_json::from_slice(&output.stdout).unwrap();
    for line in [
        "scalar ProgramID",
        "  p99ComputeUnits: Float\n",
        "  totalCount: Int\n",
        "  P50_FEE\n",
        "): TransactionConnection!",
    ] {
        assert!(replies["schema"].as_str().unwrap().contains(line), "{line}");
    }
    let reply = |name: &str| {
        let (root, data) = replies[name]["data"].as_object().unwrap().iter().next().unwrap();
        let nodes = data["edges"]
            .as_array()
            .map(|edges| edges.iter().map(|it| it["node"].clone()).collect());
        (
            nodes.unwrap_or(data.clone()),
            replies[name]["extensions"]["answers"][root]["views"].clone(),
        )
    };

    assert_eq!(reply("Job").0, Value::Null);
    for (job, _) in ["Training", "Year"].map(reply) {
        assert_eq!(job["status"], "PENDING");
        assert_eq!(server.ended(&job).await["status"], "COMPLETED");
    }

    let (pump, mut costly) = (select(&records, &pump_in_january()), pump_in_january());
    (costly["protocols"], costly["feeRange"]) =
        (json!(["pump_fun", "pump_amm"]), json!({"min": 100_000}));
    for (name, taken, by, metrics, view) in [
        (
            "Hourly",
            &select(&records, &costly),
            &["PROTOCOL", "HOUR"][..],
            ["COUNT", "AVG_FEE", "P95_COMPUTE_UNITS"],
            "records_by_hour",
        ),
        ("Weekdays", &pump, &["DAY_OF_WEEK"], ["AVG_FEE", "P95_FEE", "COUNT"], "records_by_day"),
    ] {
        let ((nodes, views), expected) = (reply(name), groups(taken, by, &metrics));
        let (nodes, first) =
            (nodes.as_array().unwrap(), crate::support::records::field(metrics[0]));
        assert_eq!((nodes.len(), views), (expected.len(), json!([view])));
        assert!(
            nodes.len() > 6 && nodes.is_sorted_by(|a, b| number(&a[&first]) >= number(&b[&first]))
        );
        nodes.iter().for_each(|node| assert_node(node, &expected[&key(node, by)], name));
    }
    let days = groups(&pump, &["DATE"], &["COUNT", "AVG_FEE"]).into_values();
    let points = days.flat_map(|day| {
        [("COUNT", "count"), ("AVG_FEE", "avgFee")].map(|(name, field)| {
            let timestamp = format!("{}T00:00:00Z", day["date"].as_str().unwrap());
            let value: Value = number(&day[field]).to_string().parse().unwrap();
            json!({"timestamp": timestamp, "value": value, "label": format!("pump_fun:{name}")})
        })
    });
    assert_eq!(reply("Daily"), (points.collect(), json!(["records_by_day"])));
    let error = r#"{"InstructionError":[0,{"Custom":1}]}: custom program error: 0x1: Error: insufficient funds"#;
    assert_eq!(
        reply("Errors").0,
        json!([{"protocolName": "pump_fun", "instructionType": "Sell", "errorMessage": error, "count": "1"}])
    );
    let mut wide = pump_in_january();
    (wide["protocols"], wide["accountsCount"]) = (json!(["jupiter"]), json!({"min": 50}));
    wide["success"] = false.into();
    let wide = groups(&select(&records, &wide), &["INSTRUCTION_TYPE"], &["COUNT"]);
    assert_eq!(reply("Wide").0, json!([wide[r#""Route""#], wide[r#""Unknown""#]]));
    let price = reply("Complexity").0;
    let rows = number(&price["estimatedRows"]);
    assert!(0.0 < rows && rows < pump.len() as f64 && price["recommendations"].is_null());
    assert_eq!(number(&price["score"]), (rows / 10_000.0 * 4.2 * 100.0).round() / 100.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_other_root_fields() {
    let (server, records, _running) = serve("", &[]).await;
    let (both, first) = (json!({"protocols": ["pump_fun", "spl_token"]}), &records[0]);
    let query = format!(
        "query ($both: TransactionFilters!, $signature: Signature!) {{
           both: protocolStats(filters: $both) {{ ...Stats }}
           none: protocolStats(filters: {{dateRange: {{start: \"2020-01-01\", end: \"2020-01-02\"}}}}) {{ ...Stats }}
           signature(signature: $signature) {{ {ROW} count }}
           unknown: signature(signature: \"nothing\") {{ slot }}
           timeSeries(bucketBy: WEEK) {{ timestamp value label }}
           transactions(pagination: {{first: 5000}}) {{ totalCount nodes {{ slot }} pageInfo {{ hasNextPage }} }}
           counted: transactions(groupBy: [MONTH]) {{ nodes {{ month count sumFee signature }} }}
         }}
         fragment Stats on ProtocolStats {{
           protocolName totalTransactions totalFees totalComputeUnits averageFee uniquePrograms dateFrom
         }}"
    );
    let (_, reply) =
        server.graphql(&query, json!({"both": both, "signature": first["signature"]})).await;
    let (data, of) = (&reply["data"], |name: &str| metric(&select(&records, &both), name));
    let expected = json!({
        "protocolName": "pump_fun,spl_token", "totalTransactions": of("TRANSACTION_COUNT"), "totalFees": of("SUM_FEE"),
        "totalComputeUnits": of("SUM_COMPUTE_UNITS"), "averageFee": of("AVG_FEE"), "uniquePrograms": 2, "dateFrom": null,
    });
    assert_node(&data["both"], &expected, &reply.to_string());
    assert_eq!(crate::support::script::line(&data["none"]), "all 0 0 0 0.0 0 2020-01-01");
    assert!(ROW.split_whitespace().all(|name| data["signature"][name] == first[name]));
    assert!(data["signature"]["count"].is_null() && data["unknown"].is_null());
    let weeks = groups(&records.iter().collect_vec(), &["WEEK"], &["COUNT"]);
    assert_eq!(
        data["timeSeries"][0],
        json!({"timestamp": "2025-01-19T00:00:00Z", "value": number(&weeks[r#""2025-01-19""#]["count"]), "label": "COUNT"})
    );
    let page = &data["transactions"];
    assert_eq!(
        (page["nodes"].as_array().unwrap().len(), &page["totalCount"]),
        (1000, &json!(records.len()))
    );
    assert_eq!(page["pageInfo"]["hasNextPage"], true);
    let months = groups(&records.iter().collect_vec(), &["MONTH"], &["COUNT"]);
    assert_eq!(
        data["counted"]["nodes"][0],
        json!({"month": "2025-02-01", "count": months[r#""2025-02-01""#]["count"], "sumFee": null, "signature": null})
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn each_error_has_its_status_and_code() {
    let (mut chain, geyser, folder) = (blocks(1, 120, 30), Geyser::start().await, Folder::new());
    for (block, hours) in chain.iter_mut().zip(0..) {
        block.meta.block_time.as_mut().unwrap().timestamp += hours * 3600;
    }
    let server = folder
        .run_with(&geyser.source(), &[("GRAPHQL_MAX_COMPLEXITY", "6"), ("GRAPHQL_MAX_DEPTH", "3")])
        .await;
    geyser.finalize(&chain).await;
    server.settle(&chain[119]).await;
    let list = |arguments: &str| format!("{{ transactions({arguments}) {{ nodes {{ slot }} }} }}");
    let aliases: String =
        (0..21).map(|at| format!("a{at}: signature(signature: \"x\") {{ slot }} ")).collect();
    let doubling: String = (0..40)
        .map(|at| format!("fragment F{at} on Query {{ ...F{0} ...F{0} }} ", at + 1))
        .collect();
    let (invalid, input) = ("GRAPHQL_VALIDATION_FAILED", "BAD_USER_INPUT");
    for (query, status, code, words) in [
        ("{ transactions {".into(), 400, "GRAPHQL_PARSE_FAILED", "expected"),
        ("{ nothing }".into(), 400, invalid, "Unknown field"),
        ("{ transactions { edges { node { slot } } } }".into(), 400, invalid, "3 levels of depth"),
        (format!("{{ {aliases} }}"), 400, invalid, "20 root fields"),
        (
            format!("{{ __typename }} {doubling} fragment F40 on Query {{ __typename }}"),
            400,
            invalid,
            "more than",
        ),
        (format!("{{ {}: __typename }}", "a".repeat(65)), 400, invalid, "64 characters"),
        (
            "{ timeSeries(bucketBy: DAY) { a: value b: value c: value d: value value } }".into(),
            400,
            invalid,
            "aliases of one",
        ),
        (
            list(&format!("filters: {{signatures: [{}]}}", "$v".repeat(60_000))),
            400,
            invalid,
            "uses of variables",
        ),
        ("{ ...A } fragment A on Query { ...A }".into(), 400, invalid, "more than"),
        (list(&format!("metrics: {}", "[".repeat(100_000))), 400, invalid, "brackets"),
        (
            "{ __schema { types { fields { type { fields { type { fields { name } } } } } } } }"
                .into(),
            400,
            invalid,
            "depth",
        ),
        (
            list(r#"filters: {dateRange: {start: "2025-02-30", end: "2025-03-01"}}"#),
            400,
            input,
            "not a date",
        ),
        (list("filters: {feeRange: {min: -1}}"), 400, input, "not an integer"),
        (list("filters: {slotRange: {min: 2, max: 1}}"), 400, input, "slotRange"),
        (list("pagination: {first: -1}"), 400, input, ""),
        (list(r#"pagination: {first: 1, after: "MTox"}"#), 400, input, "cursor"),
        (list("sort: {field: COUNT, direction: ASC}"), 400, input, "groupBy"),
        (list("filters: {}"), 200, "PAGINATION_REQUIRED", "10000"),
        (
            list("filters: {accountsCount: {min: 1}}, groupBy: [HOUR, DATE]"),
            200,
            "QUERY_COMPLEXITY_TOO_HIGH",
            "Query complexity too high",
        ),
    ] as [(String, _, _, _); _]
    {
        let (found, reply) = server.graphql(&query, json!({})).await;
        let error = &reply["errors"][0];
        assert_eq!(
            (found, error["extensions"]["code"].as_str()),
            (status, Some(code)),
            "{query:.200}: {reply}"
        );
        assert!(reply["data"].is_null());
        assert!(error["message"].as_str().unwrap().contains(words), "{reply}");
    }
    let (status, reply) = server
        .graphql(
            "query ($by: [GroupByDimension!]) { transactions(groupBy: $by) { totalCount } }",
            json!({"by": ["YEAR"]}),
        )
        .await;
    assert_eq!((status, &reply["errors"][0]["extensions"]["code"]), (400, &json!(input)));
    assert_eq!(server.post("/graphql", "[]").send().await.unwrap().status(), 400);

    let suggested = server.get("/admin/suggest-materialized-views").await["suggestions"][0].take();
    assert_eq!(
        (&suggested["refused"], &suggested["filters"]),
        (&json!(1), &json!(["accountsCount"]))
    );

    // These are cheap for what is read, however many records match.
    let brackets = format!(r##"filters: {{protocols: ["{}\"#"]}}"##, "[".repeat(99));
    for arguments in [
        "pagination: {first: 10}, commitment: finalized",
        "groupBy: [DATE, PROTOCOL]",
        "filters: {accountsCount: {min: 60}}",
        &brackets,
    ] {
        let (_, reply) = server.graphql(&list(arguments), json!({})).await;
        assert!(reply.get("errors").is_none(), "{reply}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn more_than_ten_thousand_groups_are_refused_by_rollups_and_by_the_store() {
    let ((_, chain), geyser, folder) = (january(1, 1000), Geyser::start().await, Folder::new());
    let server = folder
        .run(&format!("{}store: {{keep: {{tables: [instructions]}}}}", geyser.source()))
        .await;
    geyser.finalize(&chain).await;
    server.settle(&chain[999]).await;
    for by in ["PROTOCOL", "PROTOCOL, INSTRUCTION_TYPE"] {
        let query = format!("{{ timeSeries(bucketBy: HOUR, groupBy: [{by}]) {{ value }} }}");
        let (_, reply) = server.graphql(&query, json!({})).await;
        assert_eq!(
            reply["errors"][0]["extensions"],
            json!({"code": "TOO_MANY_GROUPS", "estimatedGroups": 10_001})
        );
    }
}
