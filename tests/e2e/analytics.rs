//! The analytics API gives the figures of a plain model, whichever way it is answered.

use std::collections::BTreeMap;

use itertools::Itertools;
use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::records::{
    NO_ROLLUPS, assert_node, field, groups, january, key, number, records, select,
};
use crate::support::views::KEY;
use crate::support::{Backend, Folder, Geyser, Node, Server, Spoiled, eventually, read_capture};

const DIMENSIONS: [&str; 8] =
    ["PROTOCOL", "PROGRAM_ID", "INSTRUCTION_TYPE", "HOUR", "DATE", "DAY_OF_WEEK", "WEEK", "MONTH"];

fn metrics() -> Vec<String> {
    let each = ["SUM", "AVG", "MIN", "MAX", "P50", "P95", "P99"]
        .into_iter()
        .cartesian_product(["FEE", "COMPUTE_UNITS"]);
    let others = ["COUNT", "TRANSACTION_COUNT", "SUM_ACCOUNTS_COUNT", "AVG_ACCOUNTS_COUNT"];
    each.map(|(function, measure)| format!("{function}_{measure}"))
        .chain(others.map(Into::into))
        .collect()
}

/// A root field, and its arguments.
fn generate(random: &mut ChaCha8Rng, records: &[Value]) -> (&'static str, Value) {
    let [a, b] = [(); 2].map(|()| records.choose(random).unwrap());
    let ends = |name: &str| {
        [&a[name], &b[name]]
            .into_iter()
            .sorted_by(|x, y| number(x).total_cmp(&number(y)))
            .collect_vec()
    };
    let range = |name: &str| json!({"min": ends(name)[0], "max": ends(name)[1]});
    let days = [&a["date"], &b["date"]].into_iter().sorted_by_key(|day| day.as_str()).collect_vec();
    let kind = a["instructionType"].as_str().unwrap().to_uppercase() + "_";
    let is_failed = random.random_bool(0.25);
    let of_failed = if is_failed { 0.3 } else { 0.0 };
    let options = [
        (
            0.5,
            "protocols",
            json!([[a["protocol"]], [a["protocol"], b["protocol"]], ["jupiter"], [], ["none"]]),
        ),
        (0.1, "programIds", json!([[a["programId"]], [a["programId"], b["programId"]]])),
        (0.2, "instructionTypes", json!([[kind], [kind, b["instructionType"]], ["swap"]])),
        (0.05, "signatures", json!([[a["signature"], b["signature"]]])),
        (
            0.5,
            "dateRange",
            json!([{"start": days[0], "end": days[1]}, {"start": "0001-01-01", "end": "9999-12-31"}]),
        ),
        (0.15, "slotRange", json!([range("slot")])),
        (0.2, "feeRange", json!([range("fee"), {"min": 100_000}, {"min": "10000", "max": 99_999}])),
        (0.1, "computeRange", json!([range("computeUnits"), {"max": 2_000_000}])),
        (0.1, "accountsCount", json!([range("accountsCount"), {"min": 3}])),
        (0.2, "success", json!([true, false])),
        (0.25, "topLevelOnly", json!([true])),
        (
            of_failed,
            "errorPattern",
            json!([
                "error: 0x177%Instruction: Buy",
                "insufficient funds",
                "0x1771",
                "it's 1% \\ w"
            ]),
        ),
        (
            of_failed,
            "logMessage",
            json!(["invoke [3]", "Instruction: Route%failed", "'); DROP TABLE x; --"]),
        ),
    ];
    let mut filters = json!({});
    for (chance, name, values) in options {
        if random.random_bool(chance) {
            filters[name] = values.as_array().unwrap().choose(random).unwrap().clone();
        }
    }
    let (dimensions, count) = (random.random_range(0..=2), random.random_range(1..=4));
    let (by, metrics) = (
        DIMENSIONS.sample(random, dimensions).collect_vec(),
        metrics().sample(random, count).cloned().collect_vec(),
    );
    (
        if is_failed { "failedTransactions" } else { "transactions" },
        json!({"filters": filters, "groupBy": by, "metrics": metrics}),
    )
}

/// Checks the groups, and says where they came from.
async fn check(server: &Server, records: &[Value], root: &str, arguments: &Value) -> Value {
    let names = |list: &str| {
        arguments[list]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| it.as_str().unwrap())
            .collect_vec()
    };
    let (by, metrics, mut arguments) = (names("groupBy"), names("metrics"), arguments.clone());
    arguments["pagination"] = json!({"first": 1000});
    let mut taken = select(records, &arguments["filters"]);
    taken.retain(|record| root == "transactions" || record["success"] == false);
    let fields = by.iter().chain(&metrics).map(|name| field(name)).join(" ");
    let (page, source) =
        server.listing(root, &arguments, &format!("totalCount nodes {{ {fields} }}")).await;
    let (expected, context) =
        (groups(&taken, &by, &metrics), format!("{root} {arguments} from {source}"));
    let nodes = page["nodes"].as_array().unwrap();
    assert_eq!(page["totalCount"], expected.len(), "{context}");
    assert_eq!(
        nodes.iter().map(|node| key(node, &by)).unique().count(),
        expected.len().min(1000),
        "{context}"
    );
    nodes.iter().for_each(|node| assert_node(node, &expected[&key(node, &by)], &context));
    source
}

#[tokio::test(flavor = "multi_thread")]
async fn generated_queries_agree_on_rollups_parquet_clickhouse_and_a_plain_model() {
    let ((_, chain), geyser) = (january(7, 40), Geyser::start().await);
    let mut servers = Vec::new();
    for (backend, views) in Backend::BOTH.into_iter().cartesian_product(["", NO_ROLLUPS]) {
        let folder = Folder::new();
        servers.push((
            folder.run(&format!("{}{}{views}", geyser.source(), backend.store())).await,
            folder,
        ));
    }
    geyser.subscribed(servers.len()).await;
    let (stored, recent) = chain.split_at(36);
    geyser.finalize(stored).await;
    geyser
        .send(
            recent.iter().flat_map(|it| {
                [it.contents(), vec![it.status(SlotStatus::SlotConfirmed)]].concat()
            }),
        )
        .await;
    for (server, _) in &servers {
        server.reach("/store/committed", stored[35].meta.slot).await;
        server.reach("/confirmed", recent[3].meta.slot).await;
        server.settle(&stored[35]).await;
    }
    let seed = std::env::var("SLOTFLOW_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (records, mut random) =
        (records(&servers[0].0, &chain).await, ChaCha8Rng::seed_from_u64(seed));
    let mut sources = BTreeMap::<String, usize>::new();
    for _ in 0..120 {
        let (root, arguments) = generate(&mut random, &records);
        let each = servers.iter().map(|(server, _)| check(server, &records, root, &arguments));
        let found = futures::future::join_all(each).await;
        assert!(found[1]["source"] == "store" && found[3]["source"] == "store");
        assert_eq!(found[0]["slot"], recent[3].meta.slot);
        *sources.entry(found[0]["views"].to_string()).or_default() += 1;
    }
    assert!(sources.len() == 3 && sources.values().all(|&count| count >= 8), "{sources:?}");

    let clickhouse = &servers[3].0;
    let before = clickhouse.metric("slotflow_clickhouse_rows_fetched_total").await.unwrap();
    for (by, protocols) in
        DIMENSIONS.into_iter().cartesian_product([json!([]), json!(["pump_fun", "spl_token"])])
    {
        let arguments = json!({"filters": {"protocols": protocols, "feeRange": {"min": 5001}}, "groupBy": [by], "metrics": metrics()});
        check(clickhouse, &records, "transactions", &arguments).await;
    }
    let fetched =
        clickhouse.metric("slotflow_clickhouse_rows_fetched_total").await.unwrap() - before;
    assert!(fetched < 300.0, "ClickHouse should do the grouping, and sent {fetched} rows");
}

#[tokio::test(flavor = "multi_thread")]
async fn real_blocks_agree_with_the_plain_model() {
    let Some(data) = crate::mainnet::data() else { return };
    let path = data.join("geyser/mainnet.geyser.gz");
    let (chain, folder) = (read_capture(&path), Folder::new());
    let server = folder.run(&format!("sources: {{real: {{files: {path:?}}}}}")).await;
    server.reach("/sources/0/state", "finished").await;
    server.settle(chain.iter().max_by_key(|block| block.meta.slot).unwrap()).await;
    let (records, mut random) = (records(&server, &chain).await, ChaCha8Rng::seed_from_u64(2));
    assert!(records.len() > 5000);
    for _ in 0..40 {
        let (root, arguments) = generate(&mut random, &records);
        check(&server, &records, root, &arguments).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_suggested_view_takes_over_its_query() {
    let ((_, chain), geyser, folder) = (january(1, 6), Geyser::start().await, Folder::new());
    let server = folder.run(&format!("{}{KEY}cache: false", geyser.source())).await;
    geyser.finalize(&chain).await;
    server.settle(&chain[5]).await;
    let records = records(&server, &chain).await;
    let asked = [
        (
            "failedTransactions",
            json!({"filters": {"errorPattern": "it's"}, "groupBy": ["PROTOCOL"], "metrics": ["AVG_FEE"]}),
        ),
        (
            "failedTransactions",
            json!({"filters": {"logMessage": "invoke [2]"}, "metrics": ["P95_FEE"]}),
        ),
        (
            "transactions",
            json!({"filters": {"accountsCount": {"min": 4}}, "groupBy": ["DATE"], "metrics": ["COUNT"]}),
        ),
        (
            "transactions",
            json!({"filters": {}, "groupBy": ["HOUR", "INSTRUCTION_TYPE"], "metrics": ["SUM_FEE"]}),
        ),
    ];
    for (root, arguments) in asked.iter().chain(&asked[..1]) {
        assert_eq!(check(&server, &records, root, arguments).await["source"], "store");
    }
    let path = "/admin/suggest-materialized-views";
    assert_eq!(server.fetch(path).await.status(), 401);
    let suggest = async || {
        let request = server.request(reqwest::Method::GET, path).bearer_auth("secret");
        let reply: Value = request.send().await.unwrap().json().await.unwrap();
        reply["suggestions"].as_array().unwrap().clone()
    };
    let suggestions = suggest().await;
    assert_eq!(
        suggestions.iter().map(|it| number(&it["count"]) as u8).sorted().collect_vec(),
        [1, 1, 1, 2]
    );
    assert!(suggestions.is_sorted_by(|a, b| number(&a["totalMs"]) >= number(&b["totalMs"])));
    for suggestion in suggestions {
        server
            .put_view(suggestion["name"].as_str().unwrap(), suggestion["sql"].as_str().unwrap())
            .await;
    }
    server.settle(&chain[5]).await;
    for (root, arguments) in &asked {
        assert_eq!(
            check(&server, &records, root, arguments).await["source"],
            "rollup",
            "{arguments}"
        );
    }
    assert_eq!(suggest().await, [] as [Value; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_a_cached_answer_goes_when_a_block_a_rollback_or_a_backfill_touches_it() {
    let ((mut simulator, chain), geyser, folder) =
        (january(3, 12), Geyser::start().await, Folder::new());
    let node = Node::start(&chain[..2]).await;
    node.spoil(|_, _| Some(Spoiled::Http(429, "retry-after: 1\r\n")));
    let late = node.source(&format!("start: {}, end: {}", chain[0].meta.slot, chain[1].meta.slot));
    let server = folder.run(&format!("{}{late}", geyser.source())).await;
    geyser.finalize(&chain[2..10]).await;
    server.reach("/store/committed", chain[9].meta.slot).await;
    let ask = |filters: Value| json!({"filters": filters, "metrics": ["COUNT", "SUM_FEE"], "commitment": "PROCESSED"});
    let asked = [
        ask(json!({})),
        ask(json!({"dateRange": {"start": "2025-01-20", "end": "2025-01-21"}})),
        ask(json!({"slotRange": {"min": chain[3].meta.slot, "max": chain[5].meta.slot}})),
    ];
    let cached = async |blocks: &[_]| {
        let (records, mut cached) = (records(&server, blocks).await, Vec::new());
        for arguments in &asked {
            cached
                .push(check(&server, &records, "transactions", arguments).await["cached"] == true);
        }
        cached
    };
    assert_eq!(cached(&chain[2..10]).await, [false; 3]);
    assert_eq!(cached(&chain[2..10]).await, [true; 3]);

    let rival = simulator.block(chain[10].meta.slot, &chain[9].meta);
    geyser.send([rival.contents(), vec![rival.status(SlotStatus::SlotProcessed)]].concat()).await;
    server.reach("/processed", rival.meta.slot).await;
    assert_eq!(
        cached(&[&chain[2..10], std::slice::from_ref(&rival)].concat()).await,
        [false, true, true]
    );
    // The same slot, with another block in it.
    geyser
        .send([chain[10].contents(), vec![chain[10].status(SlotStatus::SlotConfirmed)]].concat())
        .await;
    server.reach("/confirmed", chain[10].meta.slot).await;
    assert_eq!(cached(&chain[2..11]).await, [false, true, true]);

    node.spoil(|_, _| None);
    let blocks = async || server.lines("SELECT count(*) FROM blocks").await;
    eventually("the backfill", async || (blocks().await == ["10"]).then_some(())).await;
    assert_eq!(cached(&chain[..11]).await, [false, false, true]);
    assert_eq!(server.metric("cache_invalidations_total").await, Some(4.0));

    let runs = async || server.metric("clickhouse_query_duration_seconds_count").await.unwrap();
    let (before, new) = (runs().await, ask(json!({"accountsCount": {"min": 2}})));
    let at_once = (0..30).map(|_| server.listing("transactions", &new, "totalCount"));
    futures::future::join_all(at_once).await;
    assert_eq!(runs().await, before + 1.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn decoding_again_changes_the_records_and_their_cached_answers() {
    for backend in Backend::BOTH {
        let ((_, mut chain), geyser, folder) =
            (january(4, 3), Geyser::start().await, Folder::new());
        let data = crate::support::script::anchor("global:open_shop");
        crate::support::script::Script::new().call("shop a", data).add_to(&mut chain[0]);
        std::fs::create_dir(folder.path("idl")).unwrap();
        let server =
            folder.run(&format!("{}{}{KEY}idls: idl", geyser.source(), backend.store())).await;
        geyser.finalize(&chain).await;
        server.reach("/store/committed", chain[2].meta.slot).await;
        let idl = json!({"name": "shop", "instructions": [{"name": "openShop", "accounts": [], "args": []}]});
        folder.write(
            &format!("idl/shop.{}.json", crate::support::script::text("shop")),
            idl.to_string(),
        );
        server.reach("/idls/0/programs/0/name", "shop").await;

        let arguments =
            json!({"filters": {"protocols": ["shop"]}, "groupBy": ["INSTRUCTION_TYPE"]});
        let nodes = async || {
            server.listing("transactions", &arguments, "nodes { instructionType count }").await.0["nodes"].take()
        };
        assert_eq!(nodes().await, json!([]));
        server.post("/admin/redecode", "").bearer_auth("secret").send().await.unwrap();
        let is_done = async || {
            nodes().await;
            (server.get("/status").await["redecode"]["state"] == "done").then_some(())
        };
        eventually("decoding to end", is_done).await;
        assert_eq!(
            nodes().await,
            json!([{"instructionType": "OpenShop", "count": "1"}]),
            "{backend:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rollups_keep_what_retention_deletes_and_say_so() {
    let ((_, chain), geyser, folder) = (january(8, 12), Geyser::start().await, Folder::new());
    let store = Backend::ClickHouse.store();
    let server = folder.run(&format!("{}{store}  retention: {{age: 3d}}", geyser.source())).await;
    geyser.finalize(&chain[..4]).await;
    server.settle(&chain[3]).await;
    let early = records(&server, &chain).await;
    geyser.finalize(&chain[4..]).await;
    server.settle(&chain[11]).await;
    let first = async || server.get("/status").await["first"].as_u64();
    let first =
        eventually("retention", async || first().await.filter(|&it| it > chain[3].meta.slot)).await;

    let days = json!({"filters": {"dateRange": {"start": "2025-01-20", "end": "2025-01-20"}}, "metrics": ["COUNT"]});
    let source = check(&server, &early, "transactions", &days).await;
    assert_eq!(
        (&source["first"], &source["gaps"]),
        (&json!(500_000_000), &json!([[0, 499_999_999]]))
    );
    let (page, source) =
        server.listing("transactions", &json!({"pagination": {"first": 1}}), "totalCount").await;
    assert_eq!(
        (&page["totalCount"], &source["first"]),
        (&json!(records(&server, &chain).await.len()), &json!(first))
    );
}
