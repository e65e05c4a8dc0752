//! `streamSubscribe` from a slot, a time or a cursor.

use serde_json::{Value, json};
use slotflow_sources::simulator::{SimulatedBlock, Step};
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::stream::{apply, until_finalized};
use crate::support::queries::{everything, generated};
use crate::support::{
    Backend, Folder, Geyser, Server, Subscriber, assert_same, blocks, reference, simulator,
};

async fn open(server: &Server, query: Value, options: Value) -> Subscriber {
    let mut subscriber = server.connect().await;
    let reply = subscriber.call("streamSubscribe", json!([query, options])).await;
    assert!(reply["result"].is_u64(), "{reply}");
    subscriber
}

/// The payloads up to and including the end.
pub async fn replayed(server: &Server, query: Value, options: Value) -> Vec<Value> {
    let (mut subscriber, mut payloads) = (open(server, query, options).await, Vec::<Value>::new());
    while payloads.last().is_none_or(|last| last["type"] != "end") {
        let mut message = subscriber.next().await;
        assert!(message["params"]["error"].is_null(), "{message}");
        payloads.push(message["params"]["result"].take());
    }
    payloads
}

fn expected(chain: &[SimulatedBlock]) -> Vec<Value> {
    reference::notifications(&everything(), &chain.iter().map(Into::into).collect::<Vec<_>>())
}

fn updates(steps: &[Step]) -> Vec<yellowstone_grpc_proto::prelude::SubscribeUpdate> {
    steps.iter().flat_map(|step| step.updates.clone()).collect()
}

/// Each payload's type and slots.
fn outline(payloads: &[Value]) -> Vec<String> {
    let line = |payload: &Value| {
        let slots = ["slot", "first", "last"]
            .map(|key| payload[key].as_u64().map(|slot| format!(" {}", slot % 1000)));
        format!(
            "{}{}",
            payload["type"].as_str().unwrap(),
            slots.into_iter().flatten().collect::<String>()
        )
    };
    payloads.iter().filter(|payload| payload["type"] != "finalized").map(line).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_4_history_joins_the_live_feed_with_no_gap_and_no_repeat() {
    for backend in Backend::BOTH {
        let (folder, geyser, mut simulator) =
            (Folder::new(), Geyser::start().await, simulator(4, 4, 0.4));
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        let steps: Vec<_> = (0..90).map(|_| simulator.step()).collect();
        let chain: Vec<_> = steps.iter().map(|step| step.block.clone()).collect();
        let mut live = open(&server, everything(), json!({"commitment": "finalized"})).await;
        geyser.send(updates(&steps[..50])).await;
        server.reach("/store/committed", chain[47].meta.slot).await;

        // They come while blocks do: some in the middle of one, and some on a fork.
        let mut subscribers = Vec::new();
        let rest = updates(&steps[50..80]);
        for (number, part) in rest.chunks(rest.len().div_ceil(12)).enumerate() {
            let (commitment, from) =
                (["processed", "confirmed", "finalized"][number % 3], number * 6);
            let options = json!({"commitment": commitment, "fromSlot": chain[from].meta.slot});
            subscribers.push((commitment, from, open(&server, everything(), options).await));
            geyser.send(part.to_vec()).await;
        }
        let joined = async || {
            (server.metric("spray_active_subscriptions").await == Some(13.0)).then_some(())
        };
        let drain = async |(commitment, from, mut subscriber)| {
            (commitment, from, until_finalized(&mut subscriber, chain[89].meta.slot).await)
        };
        let finish = async {
            crate::support::eventually("all to join the live feed", joined).await;
            geyser.send(updates(&steps[80..]).into_iter().chain(simulator.finalize(0))).await;
        };
        let (results, ()) =
            tokio::join!(futures::future::join_all(subscribers.into_iter().map(drain)), finish);
        let live = until_finalized(&mut live, chain[89].meta.slot).await;
        for (commitment, from, payloads) in results {
            assert_same(
                &apply(&payloads),
                &expected(&chain[from..]),
                &format!("{backend:?} {commitment} {from}"),
            );
            if commitment == "finalized" {
                assert_same(
                    &payloads,
                    &live[live.len() - payloads.len()..],
                    "replayed and live, cursors too",
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_4_any_cursor_resumes_after_a_restart_even_from_a_dead_fork() {
    for backend in Backend::BOTH {
        let (folder, geyser, mut simulator) =
            (Folder::new(), Geyser::start().await, simulator(5, 2, 0.6));
        let config = geyser.source() + &backend.store();
        let server = folder.run(&config).await;
        let steps: Vec<_> = (0..10).map(|_| simulator.step()).collect();
        let chain: Vec<_> = steps.iter().map(|step| step.block.clone()).collect();
        let last = chain[9].meta.slot;
        let mut sessions = Vec::new();
        for commitment in ["processed", "confirmed"] {
            sessions.push((
                commitment,
                open(&server, everything(), json!({"commitment": commitment})).await,
            ));
        }
        for step in &steps {
            // The sibling is whole and is the head for a while, so that cursors name it.
            if let Some(sibling) = &step.abandoned {
                geyser.send(sibling.contents()).await;
                server.reach("/processed", sibling.meta.slot).await;
            }
            geyser
                .send(
                    [step.block.contents(), vec![step.block.status(SlotStatus::SlotConfirmed)]]
                        .concat(),
                )
                .await;
        }
        geyser.send([chain[9].status(SlotStatus::SlotFinalized)]).await;
        server.reach("/finalized", last).await;
        let mut received = Vec::new();
        for (commitment, subscriber) in &mut sessions {
            received.push((*commitment, until_finalized(subscriber, last).await));
        }
        assert!(received[0].1.iter().filter(|payload| payload["type"] == "rollback").count() > 1);
        server.kill().await;

        let server = folder.run(&config).await;
        for (commitment, payloads) in received {
            let stride = if let Backend::Parquet = backend { 1 } else { 5 };
            for held in (1..=payloads.len()).step_by(stride) {
                let cursor = &payloads[held - 1]["cursor"];
                let options = json!({"commitment": commitment, "after": cursor, "toSlot": last});
                let rest = replayed(&server, everything(), options).await;
                assert_same(
                    &apply(&[&payloads[..held], &rest].concat()),
                    &expected(&chain),
                    &cursor.to_string(),
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_range_says_what_it_lacks_and_ends() {
    let mut simulator = simulator(6, 1, 0.0);
    let mut chain = vec![simulator.step().block];
    for offset in [1, 2, 5, 6, 10, 11, 15] {
        chain.push(simulator.block(500_000_000 + offset, &chain.last().unwrap().meta.clone()));
    }
    let start = chain[0].meta.block_time.unwrap().timestamp;
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let config = geyser.source() + &backend.store();
        let mut server = folder.run(&config).await;
        geyser.finalize(&[&chain[..4], &chain[5..]].concat()).await;
        server.reach("/finalized", 500_000_015).await;
        server.terminate().await;
        let server = folder.run(&config).await;
        let slot = |offset: i64| 500_000_000 + offset;
        for (options, expected) in [
            (
                json!({"fromSlot": slot(-3), "toSlot": slot(1)}),
                "gap 997 999, block 0, block 1, end 1",
            ),
            (json!({"fromSlot": slot(-9), "toSlot": slot(-5)}), "gap 991 995, end 995"),
            (json!({"fromSlot": slot(3), "toSlot": slot(4)}), "end 4"),
            (
                json!({"fromSlot": slot(3), "toSlot": slot(13)}),
                "block 5, gap 6 6, block 10, block 11, end 13",
            ),
            (
                json!({"fromTime": start + 2, "toSlot": slot(11)}),
                "gap 6 6, block 10, block 11, end 11",
            ),
            (json!({"fromTime": "2027-01-01T00:00:03Z", "toSlot": slot(15)}), "block 15, end 15"),
            (
                json!({"after": format!("{}.{}.0", slot(6), chain[4].meta.blockhash), "toSlot": slot(10)}),
                "rollback 5, gap 6 6, block 10, end 10",
            ),
        ] {
            let payloads =
                replayed(&server, json!({"includeAllBlocks": true}), options.clone()).await;
            assert_eq!(outline(&payloads).join(", "), expected, "{options}");
        }

        let mut subscriber =
            open(&server, json!({}), json!({"after": format!("{}.Another", slot(2))})).await;
        assert!(
            subscriber.next().await["params"]["error"]
                .as_str()
                .unwrap()
                .contains("not on this chain")
        );
        for (options, cause) in [
            (json!({"after": "nonsense"}), "not the `cursor` of a message"),
            (json!({"fromSlot": 9, "toSlot": 8}), "below `fromSlot`"),
            (json!({"fromTime": start * 1000}), "expected Unix seconds"),
            (json!({"fromSlot": 1, "fromTime": start}), "not both"),
        ] {
            let reply = subscriber.call("streamSubscribe", json!([{}, options])).await;
            assert!(reply["error"]["data"].as_str().unwrap().contains(cause), "{reply}");
        }

        let floor = json!({"fromSlot": slot(10), "after": format!("{}.Dead~9", slot(11)), "toSlot": slot(11)});
        let payloads = replayed(&server, json!({"includeAllBlocks": true}), floor).await;
        assert_eq!(outline(&payloads).join(", "), "rollback 2, block 10, block 11, end 11");

        // A range that is still to come ends only when its last block can no longer be undone.
        let next = simulator.block(500_000_016, &chain[7].meta);
        let mut waiting = open(
            &server,
            json!({}),
            json!({"commitment": "processed", "fromSlot": slot(16), "toSlot": slot(16)}),
        )
        .await;
        geyser.subscribed(2).await;
        geyser.send(next.contents()).await;
        assert_eq!(waiting.next().await["params"]["result"]["type"], "block");
        geyser.send([next.status(SlotStatus::SlotFinalized)]).await;
        for kind in ["finalized", "end"] {
            assert_eq!(waiting.next().await["params"]["result"]["type"], kind);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_6_a_replay_waits_for_its_client_and_can_be_ended() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(9, 40, 60));
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[39].meta.slot).await;
    let mut subscriber = server.connect().await;
    let id =
        subscriber.call("streamSubscribe", json!([everything(), {"fromSlot": 0}])).await["result"]
            .take();
    let mut message = subscriber.call("streamUnsubscribe", json!([id])).await;
    while message["id"].is_null() {
        message = subscriber.next().await;
    }
    assert_eq!(message["result"], true);
    assert_eq!(
        subscriber.call("streamUnsubscribe", json!([id])).await["result"],
        false,
        "nothing follows"
    );

    let mut idle = open(&server, everything(), json!({"fromSlot": chain[0].meta.slot})).await;
    let range = json!({"fromSlot": chain[0].meta.slot, "toSlot": chain[39].meta.slot});
    assert_eq!(
        outline(&replayed(&server, json!({}), range).await).last().unwrap(),
        &format!("end {}", chain[39].meta.slot % 1000)
    );
    assert_same(
        &apply(&until_finalized(&mut idle, chain[39].meta.slot).await),
        &expected(&chain),
        "after a pause",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_4_queries_that_are_replayed_through_the_index_equal_a_plain_matcher() {
    let mut chain = blocks(10, 8, 20);
    let model: Vec<reference::Block> = chain.iter().map(Into::into).collect();
    let range = json!({"fromSlot": chain[0].meta.slot, "toSlot": chain[6].meta.slot});
    chain[7].transactions[2].transaction = None;
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let config = geyser.source() + &backend.store();
        let mut server = folder.run(&config).await;
        geyser.finalize(&chain).await;
        server.reach("/finalized", chain[7].meta.slot).await;
        server.terminate().await;
        let server = folder.run(&config).await;
        for query in generated(10, 60, &model[..7]) {
            let payloads = apply(&replayed(&server, query.clone(), range.clone()).await);
            assert_same(
                &payloads,
                &reference::notifications(&query, &model[..7]),
                &query.to_string(),
            );
        }
        // What cannot be read may concern anyone.
        let nobody = json!({"balances": [{"account": [crate::support::base58([9; 32])]}]});
        let last = json!({"fromSlot": chain[7].meta.slot, "toSlot": chain[7].meta.slot});
        assert!(replayed(&server, nobody, last).await[0]["malformed"].is_string());
    }
}
