//! JSON-RPC as spray speaks it, and `slotflow relay`.

use futures::SinkExt;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::support::{Folder, Geyser, Server, blocks, eventually};

async fn relay() -> (Folder, Geyser, Server) {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    folder.write("spray.yaml", format!("port: 0\nbind: 127.0.0.1\n{}", geyser.source()));
    let server = Server::start(folder.command(&["relay", "spray.yaml"])).await;
    (folder, geyser, server)
}

#[tokio::test(flavor = "multi_thread")]
async fn bad_requests_get_sprays_codes_and_name_the_fault() {
    let (_folder, _geyser, server) = relay().await;
    let mut client = server.connect().await;
    for (params, fault) in [
        (json!([]), "exactly one query"),
        (json!([{}, {}]), "exactly one query"),
        (json!([{"fromBlock": 1}]), "unknown field `fromBlock`"),
        (json!([{"type": "solana"}]), "unknown field `type`"),
        (json!([{"fields": {"log": {"text": true}}}]), "fields.log.text: unknown field"),
        (json!([{"instructions": [{}, {"a16": []}]}]), "instructions[1].a16: unknown field"),
        (
            json!([{"instructions": [{"programId": "x"}]}]),
            "instructions[0].programId: invalid type",
        ),
        (
            json!([{"instructions": [{"discriminator": ["0x1"]}]}]),
            "instructions[0].discriminator: \"0x1\" is not",
        ),
        (json!([{"logs": [{"kind": ["debug"]}]}]), "logs[0].kind[0]: unknown variant"),
    ] {
        let error = client.call("spraySubscribe", params).await["error"].take();
        assert_eq!((&error["code"], &error["message"]), (&json!(-32602), &json!("Invalid params")));
        assert!(error["data"].as_str().unwrap().contains(fault), "{error}");
    }
    let crowded = json!([{"logs": vec![json!({}); 50], "rewards": vec![json!({}); 51]}]);
    let message = "invalid query: query contains 101 item requests, but only 100 is allowed";
    assert_eq!(
        client.call("spraySubscribe", crowded).await["error"],
        json!({"code": -32602, "message": message})
    );

    let huge = json!({"jsonrpc": "2.0", "id": 1, "method": "x".repeat(263_168)}).to_string();
    for (request, id, code, message) in [
        ("{", Value::Null, -32700, "Parse error"),
        ("[]", Value::Null, -32600, "Invalid request"),
        (r#"{"id": 4, "method": "spraySubscribe"}"#, json!(4), -32600, "Invalid request"),
        (
            r#"{"jsonrpc": "2.0", "id": "a", "method": "nope"}"#,
            json!("a"),
            -32601,
            "Method not found",
        ),
        (&huge, Value::Null, -32007, "Request is too big"),
    ] {
        let reply = client.exchange(request).await;
        assert_eq!(
            [&reply["id"], &reply["error"]["code"], &reply["error"]["message"]],
            [&id, &json!(code), &json!(message)]
        );
    }
    let by_post = json!({"jsonrpc": "2.0", "id": 1, "method": "spraySubscribe", "params": [{}]});
    let reply: Value =
        server.post("/", by_post.to_string()).send().await.unwrap().json().await.unwrap();
    assert_eq!(reply["error"], json!({"code": -32603, "message": "Internal error"}));
    assert!(client.subscribe(json!({})).await < 1 << 53, "the connection still works");
}

#[tokio::test(flavor = "multi_thread")]
async fn subscriptions_belong_to_their_connection_and_are_limited_in_number() {
    let (_folder, geyser, server) = relay().await;
    let (mut owner, mut other) = (server.connect().await, server.connect().await);
    let (ended, kept) =
        (owner.subscribe(json!({"transactions": [{}]})).await, owner.subscribe(json!({})).await);
    assert_eq!(other.call("sprayUnsubscribe", json!([ended])).await["result"], false);
    for (params, result) in [(json!(["x"]), false), (json!([ended]), true), (json!([ended]), false)]
    {
        assert_eq!(owner.call("sprayUnsubscribe", params).await["result"], result);
    }
    geyser.finalize(&blocks(1, 1, 4)).await;
    assert_eq!(owner.next().await["params"]["subscription"], kept);

    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "spraySubscribe", "params": [{}]});
    for _ in 0..5 {
        let replies = other.exchange(json!(vec![&call; 2000])).await;
        assert_eq!(
            replies.as_array().unwrap().iter().filter(|reply| reply["result"].is_u64()).count(),
            2000
        );
    }
    let error = json!({"code": -32006, "message": "Too many subscriptions on the connection", "data": "Exceeded max limit of 10000"});
    assert_eq!(other.exchange(call).await["error"], error);
    assert_eq!(server.metric("spray_active_subscriptions").await, Some(10_001.0));
    drop(other);
    eventually("its subscriptions to end", async || {
        server.metric("spray_active_subscriptions").await.filter(|&n| n == 1.0)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn pings_and_closes_are_answered() {
    let (_folder, _geyser, server) = relay().await;
    let mut client = server.connect().await;
    client.socket.send(Message::Ping("here?".into())).await.unwrap();
    assert_eq!(client.frame().await, Some(Message::Pong("here?".into())));
    client.socket.close(None).await.unwrap();
    assert_eq!(client.frame().await, Some(Message::Close(None)));
    assert_eq!(client.frame().await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_relay_has_sprays_metrics_stores_nothing_and_ends_the_feed_with_null() {
    let (folder, geyser, mut server) = relay().await;
    assert!(serde_json::from_str::<Value>(&server.greeting).is_ok(), "logs are JSON");
    let mut client = server.connect().await;
    let id = client.subscribe(json!({"includeAllBlocks": true})).await;
    let chain = blocks(1, 3, 4);
    geyser.finalize(&chain).await;
    let last = &chain[2].meta;
    client.until_block(last.slot).await;
    for (metric, value) in [
        (
            "spray_transactions_published_total{source=\"main\"}",
            chain.iter().map(|block| block.transactions.len() as u64).sum(),
        ),
        ("spray_blocks_published_total{source=\"main\"}", 3),
        ("spray_mapping_errors_total{source=\"main\"}", 0),
        ("spray_data_source_errors_total{source=\"main\"}", 0),
        ("spray_unparsed_transaction_errors_total", 0),
        ("spray_last_block ", last.slot),
        ("spray_last_block_timestamp_seconds", last.block_time.unwrap().timestamp as u64),
        ("spray_active_subscriptions", 1),
    ] {
        assert_eq!(server.metric(metric).await, Some(value as f64), "{metric}");
    }
    assert_eq!(server.fetch("/status").await.status(), 404);
    assert!(server.terminate().await.success());
    assert_eq!(client.next().await["params"], json!({"subscription": id, "result": null}));
    assert!(!folder.path("slotflow-data").exists());
}
