//! The RPC source, alone and beside Geyser.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};
use slotflow_sources::simulator::Behaviour;

use crate::support::{
    Folder, Geyser, Node, Server, Spoiled, assert_holds, blocks, eventually, updates,
};

async fn health(server: &Server) -> (u16, Value) {
    let response = server.fetch("/health").await;
    (response.status().as_u16(), response.json().await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn alone_it_backfills_is_ready_only_then_and_follows_the_tip() {
    let (folder, chain) = (Folder::new(), blocks(1, 40, 2));
    let node = Node::start(&chain[..35]).await;
    let held = chain[20].meta.slot;
    node.spoil(move |method, slot| {
        (method == "getBlock" && slot == Some(held))
            .then_some(Spoiled::Http(503, "retry-after: 0\r\n"))
    });
    let server = folder
        .run(&format!("sources:\n{}", node.source(&format!("start: {}", chain[3].meta.slot))))
        .await;
    server.reach("/finalized", chain[19].meta.slot).await;
    let (code, report) = health(&server).await;
    assert_eq!(
        (code, &report["problems"]),
        (503, &json!(["the first backfill has not caught up"]))
    );

    node.spoil(|_, _| None);
    server.ready().await;
    assert_holds(&server, &chain[3..35]).await;
    assert!(
        server.log().contains("backfilling 32 slots: about 32 calls, 96 MB and 1 s"),
        "{}",
        server.log()
    );
    node.finalize(&chain[35..]).await;
    let status = server.reach("/finalized", chain[39].meta.slot).await;
    assert_holds(&server, &chain[3..]).await;
    assert_eq!(health(&server).await.1["status"], "healthy");
    assert!(status["sources"][0]["bytes"].as_u64() > Some(100_000));
    let options = node
        .calls()
        .into_iter()
        .find(|(_, call)| call["method"] == "getBlock")
        .unwrap()
        .1["params"][1]
        .take();
    assert_eq!(
        (&options["maxSupportedTransactionVersion"], &options["commitment"]),
        (&json!(1), &json!("finalized"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn start_can_be_a_time_back_and_end_is_kept_to() {
    let chain = blocks(2, 120, 1);
    let node = Node::start(&chain).await;
    let time = |block: &slotflow_sources::simulator::SimulatedBlock| {
        block.meta.block_time.unwrap().timestamp
    };
    let first = chain.iter().position(|block| time(block) >= time(&chain[119]) - 10).unwrap();
    for (start, expected) in [("10s", &chain[first..=100]), ("7d", &chain[..=100])] {
        let folder = Folder::new();
        let keys =
            format!("start: {start}, end: {}, requests_per_second: 1000", chain[100].meta.slot);
        let server = folder.run(&format!("sources:\n{}", node.source(&keys))).await;
        server.ready().await;
        assert_holds(&server, expected).await;
        assert_eq!(server.get("/status").await["gaps"], json!([]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_no_error_is_taken_for_a_skip() {
    let (folder, chain) = (Folder::new(), blocks(3, 16, 1));
    let (node, first) = (Node::start(&chain).await, chain[0].meta.slot);
    let mut attempts = HashMap::<u64, u32>::new();
    let slots: Vec<u64> = chain.iter().map(|block| block.meta.slot).collect();
    let (unreadable, lost) = (slots[12], slots[14]);
    node.spoil(move |method, slot| {
        let position = slots.iter().position(|&own| method == "getBlock" && Some(own) == slot)?;
        let attempt = *attempts.entry(slot?).and_modify(|count| *count += 1).or_insert(1);
        let once = [-32004, -32014, -32005, -32016, -32019, -32007, -32009, -32429];
        match (position, attempt) {
            (1..=8, 1) => Some(Spoiled::Error(once[position - 1], "not now")),
            (9, 1) => Some(Spoiled::Result(Value::Null)),
            (10, 1) => Some(Spoiled::Result(json!({"blockhash": "half an answer"}))),
            (12, _) => Some(Spoiled::Error(-32015, "version 2 is not supported by key hush-query")),
            (13, _) => Some(Spoiled::Http(500, "")),
            (14, _) => Some(Spoiled::Error(-32007, "skipped")),
            _ => None,
        }
    });
    let server = folder
        .run(&format!("sources:\n{}", node.source(&format!("start: {}", first - 1000))))
        .await;
    let gaps = json!([[first - 1000, first - 1], [unreadable, lost]]);
    server.reach("/gaps", gaps.clone()).await;
    server.ready().await;
    let (_, report) = health(&server).await;
    assert_eq!((&report["status"], &report["gaps"]), (&json!("degraded"), &gaps));
    assert_eq!(server.sql("finalized", "SELECT count(*) FROM blocks").await["gaps"], gaps);
    let pruned = node
        .calls()
        .iter()
        .filter(|(_, call)| call["params"][0].as_u64().is_some_and(|slot| slot < first))
        .count();
    assert!(pruned < 100, "{pruned} calls for what the node has pruned");
    let said = server.log()
        + &server.get("/status").await.to_string()
        + &server.fetch("/metrics").await.text().await.unwrap();
    assert!(
        said.contains("-32015: version 2 is not supported by key [hidden]")
            && !said.contains("hush"),
        "{said}"
    );

    node.spoil(|_, _| None);
    server.reach("/gaps", json!([[first - 1000, first - 1]])).await;
    assert_holds(&server, &chain).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rate_limit_and_retry_after_are_honoured() {
    let (folder, chain) = (Folder::new(), blocks(4, 20, 1));
    let node = Node::start(&chain).await;
    let mut calls = 0;
    node.spoil(move |method, _| {
        calls += usize::from(method == "getBlock");
        (method == "getBlock" && calls == 3).then_some(Spoiled::Http(429, "retry-after: 2\r\n"))
    });
    let keys = format!("start: {}, requests_per_second: 10, concurrency: 1", chain[0].meta.slot);
    let started = tokio::time::Instant::now();
    let server = folder.run(&format!("sources:\n{}", node.source(&keys))).await;
    server.ready().await;
    assert_holds(&server, &chain).await;
    // Both are lower bounds, which a slow machine cannot break.
    let calls = node.calls();
    let times: Vec<_> = calls.iter().map(|(time, _)| *time).collect();
    let blocks: Vec<_> = calls.iter().filter(|(_, call)| call["method"] == "getBlock").collect();
    let refused = blocks[2].0;
    assert!(blocks[3].0 - refused >= Duration::from_secs(2));
    // A lookup of tokens waits too, unless it was already on its way.
    assert!(times.iter().all(|time| time.duration_since(refused).as_secs() != 1));
    assert!(
        times
            .iter()
            .zip(0..)
            .all(|(&time, count)| time - started >= Duration::from_millis(100) * count)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_a_gap_is_kept_across_restarts_and_filled_once_there_is_an_rpc_source() {
    for behaviour in [
        Behaviour::default(),
        Behaviour { replay_slots: 100, ignores_replay: true, ..Behaviour::default() },
    ] {
        let (folder, geyser, chain) =
            (Folder::new(), Geyser::behaving(behaviour).await, blocks(5, 12, 3));
        let mut server = folder.run(&geyser.source()).await;
        geyser.finalize(&chain[..2]).await;
        server.reach("/finalized", chain[1].meta.slot).await;
        geyser.interrupt(&updates(&chain[2..6])).await;
        geyser.subscribed(2).await;
        geyser.finalize(&chain[6..8]).await;
        server.reach("/finalized", chain[7].meta.slot).await;
        server.terminate().await;

        let mut server = folder.run(&geyser.source()).await;
        let (first, last) = (chain[1].meta.slot + 1, chain[5].meta.slot);
        assert_eq!(server.get("/status").await["gaps"], json!([[first, last]]));
        assert_eq!(health(&server).await.1["gaps"], json!([[first, last]]));
        assert_eq!(server.metric("slotflow_gap_slots").await, Some((last - first + 1) as f64));
        geyser.subscribed(3).await;
        server.terminate().await;

        // This start leaves a new hole, which is filled too.
        let node = Node::start(&chain[..10]).await;
        let server = folder.run(&(geyser.source() + &node.source(""))).await;
        geyser.subscribed(4).await;
        geyser.finalize(&chain[10..]).await;
        server.reach("/finalized", chain[11].meta.slot).await;
        server.reach("/gaps", json!([])).await;
        assert_holds(&server, &chain).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_backfill_shows_its_progress_and_the_live_feed_does_not_wait() {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, blocks(6, 3, 2));
    let (node, tip) = (Node::start(&chain[..1]).await, chain[0].meta.slot);
    node.spoil(move |method, slot| {
        (method == "getBlock" && slot < Some(tip)).then_some(Spoiled::Error(-32009, "skipped"))
    });
    let keys = format!("start: {}, wait_for_backfill: false", tip - 1_000_000);
    let server = folder.run(&(geyser.source() + &node.source(&keys))).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain.pop().unwrap().meta.slot).await;
    let progressed = async || {
        Some(server.get("/status").await["sources"][1]["backfill"].take())
            .filter(|backfill| backfill["slots_done"].as_u64() > Some(0))
    };
    let backfill = eventually("some progress", progressed).await;
    assert!(
        backfill["slots_left"].as_u64() > Some(900_000)
            && backfill["eta_seconds"].as_u64() > Some(10_000),
        "{backfill}"
    );
    assert!(
        server.log().contains("slots: about 1000000 calls, 3000 GB and 5 h"),
        "{}",
        server.log()
    );
    assert_eq!(health(&server).await.0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_what_was_asked_for_above_the_head_is_a_gap_unless_it_is_proven_skipped() {
    let chain = blocks(7, 200, 1);
    let skip = chain
        .windows(2)
        .position(|pair| {
            pair[1].meta.slot > pair[0].meta.slot + 1 && pair[0].meta.slot > chain[4].meta.slot
        })
        .unwrap();
    let (first, last) = (chain[skip - 4].meta.slot, chain[skip].meta.slot);
    let (folder, node) = (Folder::new(), Node::start(&chain).await);
    node.spoil(move |method, slot| {
        (method == "getBlock" && [Some(last - 1), Some(last)].contains(&slot))
            .then_some(Spoiled::Error(-32009, "skipped"))
    });
    let server = folder
        .run(&format!("sources:\n{}", node.source(&format!("start: {first}, end: {}", last + 1))))
        .await;
    server.reach("/gaps", json!([[last - 1, last]])).await;
    node.spoil(|_, _| None);
    server.reach("/sources/0/state", "finished").await;
    assert_eq!(server.reach("/finalized", last).await["gaps"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn it_takes_over_from_a_geyser_source_that_talks_and_finalizes_nothing() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(8, 8, 1));
    let node = Node::start(&chain[..2]).await;
    let server = folder.run(&(geyser.source() + &node.source(""))).await;
    geyser.finalize(&chain[..2]).await;
    server.reach("/finalized", chain[1].meta.slot).await;
    node.finalize(&chain[2..]).await;
    let mut minority = crate::support::simulator(9, 1, 0.0);
    let fork = minority.block(chain[7].meta.slot + 1, &chain[0].meta);
    let took_over = async || {
        geyser.send(fork.contents()).await;
        Some(server.get("/status").await).filter(|status| status["finalized"] == chain[7].meta.slot)
    };
    eventually("RPC to take over", took_over).await;
    assert_holds(&server, &chain).await;
    server.reach("/sources/0/state", "stalled").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_rpc_source_does_not_keep_a_server_with_no_gaps_from_being_ready() {
    let (folder, geyser, node) = (Folder::new(), Geyser::start().await, Node::start(&[]).await);
    node.spoil(|_, _| Some(Spoiled::Http(403, "")));
    let server = folder.run(&(geyser.source() + &node.source(""))).await;
    eventually("a refusal", async || {
        server.get("/status").await["sources"][1]["last_error"].is_string().then_some(())
    })
    .await;
    geyser.finalize(&blocks(9, 2, 1)).await;
    server.ready().await;
    assert_eq!(health(&server).await.1["problems"], json!(["source node is not delivering"]));
}
