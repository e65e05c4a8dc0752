//! `streamSubscribe`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::queries::everything;
use crate::support::{
    Folder, Geyser, Server, Subscriber, assert_same, blocks, reference, simulator,
};

async fn follow(server: &Server, query: Value, commitment: &str) -> Subscriber {
    let mut subscriber = server.connect().await;
    assert!(subscriber.call("streamSubscribe", json!([query, {"commitment": commitment}])).await["result"].is_u64());
    subscriber
}

/// The payloads up to and including the one that finalizes `slot`.
pub async fn until_finalized(subscriber: &mut Subscriber, slot: u64) -> Vec<Value> {
    let mut payloads: Vec<Value> = Vec::new();
    while payloads.last().is_none_or(|last| last["type"] != "finalized" || last["slot"] != slot) {
        let mut message = subscriber.next().await;
        assert_eq!(message["method"], "streamNotification");
        payloads.push(message["params"]["result"].take());
    }
    payloads
}

/// What a client holds after applying the payloads, without their stamps, in chain order.
pub fn apply(payloads: &[Value]) -> Vec<Value> {
    let mut held = BTreeMap::new();
    for mut payload in payloads.iter().cloned() {
        let (slot, fields) = (payload["slot"].as_u64().unwrap(), payload.as_object_mut().unwrap());
        assert!(fields.remove("cursor").unwrap().is_string());
        fields.remove("blockTime");
        match payload["type"].as_str().unwrap() {
            "rollback" => held.retain(|&(own, _), _| own <= slot),
            "finalized" | "end" => {}
            _ => assert!(
                held.insert(
                    (slot, payload["transactionIndex"].as_u64().unwrap_or(u64::MAX)),
                    payload
                )
                .is_none()
            ),
        }
    }
    held.into_values().collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_4_a_client_that_applies_the_messages_ends_with_the_finalized_chain() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + "store: none")).await;
    let mut subscribers = Vec::new();
    for commitment in ["processed", "confirmed", "finalized"] {
        subscribers.push((commitment, follow(&server, everything(), commitment).await));
    }
    let mut simulator = simulator(1, 6, 0.5);
    let steps: Vec<_> = (0..30).map(|_| simulator.step()).collect();
    geyser
        .send(steps.iter().flat_map(|step| step.updates.clone()).chain(simulator.finalize(0)))
        .await;

    let expected = reference::notifications(
        &everything(),
        &steps.iter().map(|step| (&step.block).into()).collect::<Vec<_>>(),
    );
    for (commitment, subscriber) in &mut subscribers {
        let payloads = until_finalized(subscriber, steps[29].block.meta.slot).await;
        assert_same(&apply(&payloads), &expected, commitment);
        assert_eq!(
            payloads.iter().any(|payload| payload["type"] == "rollback"),
            *commitment == "processed"
        );
        assert_eq!(
            payloads.iter().filter(|payload| payload["type"] == "finalized").count(),
            steps.len()
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_messages_of_a_fork_and_a_gap() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + "store: none")).await;
    let mut simulator = simulator(2, 1, 0.0);
    let root = simulator.step().block;
    let slot = root.meta.slot;
    let (dead, winner) =
        (simulator.block(slot + 1, &root.meta), simulator.block(slot + 2, &root.meta));
    let missed = simulator.block(slot + 4, &winner.meta);
    let after = simulator.block(slot + 5, &missed.meta);
    let cursor = |block: &SimulatedBlock, rest: &str| {
        format!("{}.{}{rest}", block.meta.slot, block.meta.blockhash)
    };
    let time = |block: &SimulatedBlock| block.meta.block_time.unwrap().timestamp;
    let whole = |block: &SimulatedBlock| {
        let (slot, time) = (block.meta.slot, time(block));
        [
            json!({"type": "transaction", "slot": slot, "transactionIndex": 0, "transaction": {}, "blockTime": time, "cursor": cursor(block, ".0")}),
            json!({"type": "block", "slot": slot, "blockTime": time, "cursor": cursor(block, "")}),
            json!({"type": "finalized", "slot": slot, "cursor": cursor(block, "")}),
        ]
    };
    let mut subscriber = follow(&server, json!({"transactions": [{}]}), "processed").await;
    let mut sealed = follow(&server, json!({"transactions": [{}]}), "finalized").await;
    geyser.finalize(std::slice::from_ref(&root)).await;
    until_finalized(&mut subscriber, slot).await;

    geyser.send([dead.transaction(0)]).await;
    let early = json!({"type": "transaction", "slot": slot + 1, "transactionIndex": 0, "transaction": {}, "cursor": cursor(&root, ".open")});
    assert_eq!(
        subscriber.next().await["params"]["result"],
        early,
        "it does not wait for the block"
    );
    let mut latecomer = follow(&server, json!({"transactions": [{}]}), "processed").await;
    geyser.finalize(std::slice::from_ref(&winner)).await;
    let rollback = json!({"type": "rollback", "slot": slot, "cursor": cursor(&root, "")});
    // Until a block is finalized, its cursors at `processed` say how far back the last such is.
    let processed = |block: &SimulatedBlock, depth: &str| {
        let mut messages = whole(block);
        for message in &mut messages[..2] {
            message["cursor"] = format!("{}{depth}", message["cursor"].as_str().unwrap()).into();
        }
        messages
    };
    assert_eq!(
        until_finalized(&mut subscriber, slot + 2).await,
        [&[rollback][..], &processed(&winner, "~2")].concat()
    );
    assert_eq!(until_finalized(&mut latecomer, slot + 2).await, processed(&winner, "~2"));

    geyser.finalize(std::slice::from_ref(&after)).await;
    let gap =
        json!({"type": "gap", "first": slot + 3, "last": slot + 4, "cursor": cursor(&missed, "")});
    let ending = [&[gap][..], &whole(&after)].concat();
    assert!(until_finalized(&mut subscriber, slot + 5).await.ends_with(&processed(&after, "~3")));
    assert_eq!(
        until_finalized(&mut sealed, slot + 5).await,
        [&whole(&root)[..], &whole(&winner), &ending].concat()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn one_who_joins_in_the_middle_of_a_block_gets_all_of_it_once() {
    let (folder, geyser, block) = (Folder::new(), Geyser::start().await, blocks(3, 1, 8).remove(0));
    let other = Geyser::start().await;
    let sources =
        format!("{}  other: {{url: 'http://127.0.0.1:{}'}}\n", geyser.source(), other.port);
    let server = folder.run(&(sources + "store: none")).await;
    let mut early = follow(&server, everything(), "processed").await;
    // Another provider, whose copy of a transaction has one field less, wins the race for it.
    let mut plainer = block.clone();
    plainer.transactions[1].meta.as_mut().unwrap().cost_units = None;
    other.send([plainer.transaction(1)]).await;
    let first = early.next().await["params"]["result"].take();
    let mut late = follow(&server, everything(), "processed").await;
    geyser
        .send(block.contents().into_iter().chain([block.status(SlotStatus::SlotFinalized)]))
        .await;
    let expected = reference::notifications(&everything(), &[(&block).into()]);
    assert_same(&apply(&until_finalized(&mut late, block.meta.slot).await), &expected, "late");
    let payloads = [vec![first], until_finalized(&mut early, block.meta.slot).await].concat();
    assert_same(&apply(&payloads), &expected, "early");
    assert!(payloads.iter().all(|payload| payload["type"] != "rollback"));
}

#[tokio::test(flavor = "multi_thread")]
async fn options_are_checked_and_unsubscribing_ends_it() {
    let (folder, geyser, block) = (Folder::new(), Geyser::start().await, blocks(4, 1, 1).remove(0));
    let mut server = folder.run(&(geyser.source() + "store: none")).await;
    let mut client = server.connect().await;
    for (options, fault) in [
        (json!({"commitment": "final"}), "unknown variant `final`"),
        (json!({"from": 1}), "unknown field `from`"),
    ] {
        let error = client.call("streamSubscribe", json!([{}, options])).await["error"].take();
        assert!(
            error["code"] == -32602 && error["data"].as_str().unwrap().contains(fault),
            "{error}"
        );
    }
    let ended =
        client.call("streamSubscribe", json!([{}, {"commitment": "processed"}])).await["result"]
            .take();
    let kept = client.call("streamSubscribe", json!([{}])).await["result"].take();
    assert_eq!(client.call("sprayUnsubscribe", json!([ended])).await["result"], false);
    assert_eq!(client.call("streamUnsubscribe", json!([ended])).await["result"], true);
    geyser
        .send(block.contents().into_iter().chain([block.status(SlotStatus::SlotConfirmed)]))
        .await;
    assert_eq!(client.next().await["params"]["subscription"], kept);
    server.terminate().await;
    assert_eq!(
        client.next().await["params"],
        json!({"subscription": kept, "error": "the server is stopping"})
    );
}
