//! Cursors lose and repeat nothing, in either direction, while blocks arrive.

use std::cmp::Ordering;

use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use crate::support::records::{
    ROW, assert_node, field, groups, january, key, number, records, select,
};
use crate::support::{Backend, Folder, Geyser, Server, assert_same};

const INFO: &str = "pageInfo { hasNextPage hasPreviousPage startCursor endCursor }";

fn compare(a: &Value, b: &Value) -> Ordering {
    match a.as_str().filter(|text| text.len() > 20 || text.parse::<u64>().is_err()) {
        Some(text) => text.cmp(b.as_str().unwrap()),
        None => number(a).total_cmp(&number(b)),
    }
}

/// Every node, from the start or from the end. `between` runs after each page.
async fn walk(
    server: &Server,
    (root, arguments, fields): (&str, &Value, &str),
    (size, is_backwards): (usize, bool),
    mut between: impl AsyncFnMut(),
) -> Vec<Value> {
    let [count, from, end, more, behind] = match is_backwards {
        true => ["last", "before", "startCursor", "hasPreviousPage", "hasNextPage"],
        false => ["first", "after", "endCursor", "hasNextPage", "hasPreviousPage"],
    };
    let (mut arguments, mut pages, mut cursor) = (arguments.clone(), Vec::new(), Value::Null);
    loop {
        arguments["pagination"] = json!({count: size, from: cursor});
        let (mut page, _) =
            server.listing(root, &arguments, &format!("nodes {{ {fields} }} {INFO}")).await;
        assert_eq!(page["pageInfo"][behind], !pages.is_empty());
        pages.insert(
            if is_backwards { 0 } else { pages.len() },
            page["nodes"].as_array().unwrap().clone(),
        );
        if page["pageInfo"][more] == false {
            return pages.concat();
        }
        cursor = page["pageInfo"][end].take();
        between().await;
    }
}

async fn add(geyser: &Geyser, server: &Server, block: Option<&SimulatedBlock>) {
    if let Some(block) = block {
        geyser.finalize(std::slice::from_ref(block)).await;
        server.settle(block).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn records_page_both_ways_under_every_sort_while_blocks_arrive() {
    let sorts = [
        "DATE",
        "SLOT",
        "FEE",
        "COMPUTE_UNITS",
        "ACCOUNTS_COUNT",
        "PROTOCOL",
        "PROGRAM_ID",
        "INSTRUCTION_TYPE",
    ];
    let each = Backend::BOTH.map(async |backend| {
        let ((_, chain), geyser, folder) = (january(5, 20), Geyser::start().await, Folder::new());
        let server = folder.run(&format!("{}{}", geyser.source(), backend.store())).await;
        geyser.finalize(&chain[..4]).await;
        server.reach("/store/committed", chain[3].meta.slot).await;
        let filters = json!({"protocols": ["pump_fun", "jupiter", "whirlpool", "system"]});
        for (turn, (sort, is_backwards)) in
            sorts.into_iter().cartesian_product([false, true]).enumerate()
        {
            let (held, is_ascending) = (4 + turn, turn % 3 == 0);
            let direction = if is_ascending { "ASC" } else { "DESC" };
            let arguments =
                json!({"filters": filters, "sort": {"field": sort, "direction": direction}});
            let mut next = chain.get(held);
            let arrive = async || add(&geyser, &server, next.take()).await;
            let actual =
                walk(&server, ("transactions", &arguments, ROW), (7 * held, is_backwards), arrive)
                    .await;

            let records = records(&server, &chain).await;
            let order = [&*field(sort), "slot", "signature", "ordinal"];
            let by_order = |a: &&Value, b: &&Value| {
                order.iter().fold(Ordering::Equal, |it, name| it.then(compare(&a[name], &b[name])))
            };
            let mut expected =
                select(&records, &filters).into_iter().sorted_by(by_order).collect_vec();
            if !is_ascending {
                expected.reverse();
            }
            // Of the block that came after the first page, those past that page are there too.
            let is_new = |record: &Value| number(&record["slot"]) as u64 == chain[held].meta.slot;
            let mut old = expected.iter().positions(|record| !is_new(record));
            let edge =
                if is_backwards { old.nth_back(7 * held - 1) } else { old.nth(7 * held - 1) }
                    .unwrap();
            let is_seen =
                |(at, record): &(usize, &Value)| !is_new(record) || (*at < edge) == is_backwards;
            let node = |record: &Value| {
                ROW.split_whitespace().map(|name| (name, record[name].clone())).collect()
            };
            let expected = expected
                .into_iter()
                .enumerate()
                .filter(is_seen)
                .map(|(_, it)| node(it))
                .collect_vec();
            assert_same(&actual, &expected, &format!("{backend:?} {arguments} {is_backwards}"));
        }

        let fetched =
            async || server.metric("slotflow_clickhouse_rows_fetched_total").await.unwrap_or(0.0);
        let (before, few) = (
            fetched().await,
            json!({"filters": {"instructionTypes": ["transfer"]}, "pagination": {"first": 3}}),
        );
        server.listing("transactions", &few, "nodes { slot }").await;
        assert!(fetched().await - before < 10.0);

        let (all, fields) =
            (records(&server, &chain).await, "signature errorMessage logMessages rawData");
        let failed =
            walk(&server, ("failedTransactions", &json!({}), fields), (400, false), async || {})
                .await;
        assert_eq!(failed.len(), select(&all, &json!({"success": false})).len());
        for node in &failed {
            let is_it = |it: &&Value| {
                it["signature"] == node["signature"] && it["rawData"] == node["rawData"]
            };
            let record = all.iter().find(is_it).unwrap();
            assert_eq!(node["logMessages"], record["logMessages"]);
            let is_cut = record["logMessages"].as_str().unwrap().contains("Log truncated");
            assert!(is_cut || node["errorMessage"] == record["errorMessage"], "{node}");
        }
    });
    futures::future::join_all(each).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_page_by_a_metric_as_of_their_first_page_also_across_a_restart() {
    let ((_, chain), geyser, folder) = (january(6, 40), Geyser::start().await, Folder::new());
    let config = format!("{}cache: false", geyser.source());
    let mut server = folder.run(&config).await;
    geyser.finalize(&chain[..3]).await;
    server.settle(&chain[2]).await;
    let (by, mut coming) = (["PROTOCOL", "INSTRUCTION_TYPE"], chain[3..39].iter());
    let ask = |sort: &str, metric: &str| json!({"groupBy": by, "metrics": [metric], "sort": {"field": sort, "direction": "DESC"}});
    for (metric, is_backwards) in ["COUNT", "AVG_FEE", "SUM_FEE", "P95_FEE", "P99_FEE"]
        .into_iter()
        .cartesian_product([false, true])
    {
        let all = records(&server, &chain).await;
        let expected = groups(&all.iter().collect_vec(), &by, &[metric]);
        let fields = format!("protocol instructionType {}", field(metric));
        let arrive = async || add(&geyser, &server, coming.next()).await;
        let nodes = walk(
            &server,
            ("transactions", &ask(metric, metric), &fields),
            (7, is_backwards),
            arrive,
        )
        .await;
        assert_eq!(
            nodes.iter().map(|node| key(node, &by)).sorted().collect_vec(),
            expected.keys().cloned().collect_vec()
        );
        assert!(nodes.is_sorted_by(|a, b| compare(&a[field(metric)], &b[field(metric)]).is_ge()));
        nodes.iter().for_each(|node| assert_node(node, &expected[&key(node, &by)], metric));
    }

    let (mut arguments, selection) =
        (ask("COUNT", "COUNT"), "edges { cursor node { protocol instructionType count } }");
    let (whole, source) = server.listing("transactions", &arguments, selection).await;
    server.terminate().await;
    let server = folder.run(&config).await;
    geyser.subscribed(2).await;
    geyser.finalize(&chain[39 - coming.len()..]).await;
    server.settle(&chain[39]).await;
    arguments["pagination"] = json!({"after": whole["edges"][4]["cursor"]});
    let (rest, later) = server.listing("transactions", &arguments, selection).await;
    let nodes = |page: &Value| {
        page["edges"].as_array().unwrap().iter().map(|it| it["node"].clone()).collect_vec()
    };
    assert_eq!((&nodes(&rest)[..], &later["slot"]), (&nodes(&whole)[5..], &source["slot"]));

    let nodes = walk(
        &server,
        ("transactions", &ask("INSTRUCTION_TYPE", "COUNT"), "protocol instructionType"),
        (3, false),
        async || {},
    )
    .await;
    let keys = nodes
        .iter()
        .map(|it| (it["instructionType"].as_str(), it["protocol"].as_str()))
        .collect_vec();
    assert!(keys.is_sorted_by(|a, b| a > b));
    assert_eq!(
        keys.len(),
        groups(&records(&server, &chain).await.iter().collect_vec(), &by, &[]).len()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_of_groups_is_refused_once_its_answer_cannot_be_had_again() {
    let ((_, chain), geyser, folder) = (january(7, 3), Geyser::start().await, Folder::new());
    let mut server = folder.run(&geyser.source()).await;
    geyser.finalize(&[chain[0].clone(), chain[2].clone()]).await;
    server.settle(&chain[2]).await;
    let query = "query ($after: String) { transactions(groupBy: [INSTRUCTION_TYPE], metrics: [COUNT],
        sort: {field: COUNT, direction: DESC}, pagination: {first: 2, after: $after}) { pageInfo { endCursor } } }";
    let (_, page) = server.graphql(query, json!({})).await;
    let next = json!({"after": page["data"]["transactions"]["pageInfo"]["endCursor"]});
    geyser.finalize(&chain[1..2]).await;
    server.reach("/gaps", json!([])).await;
    server.settle(&chain[2]).await;
    assert_eq!(server.graphql(query, next.clone()).await.1["errors"], Value::Null, "it is kept");

    server.terminate().await;
    let (_, refusal) = folder.run(&geyser.source()).await.graphql(query, next).await;
    assert!(refusal["errors"].to_string().contains("history has changed"), "{refusal}");
}
