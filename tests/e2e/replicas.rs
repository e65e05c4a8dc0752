//! Servers that share a Redis, and what `/health` says of it and of ClickHouse.

use serde_json::{Value, json};

use crate::access::{IDLE, LIMITED, header, tiers};
use crate::idls::{order, shop, shop_file};
use crate::support::script::text;
use crate::support::{Backend, Folder, Geyser, OwnClickHouse, Redis, Server, blocks, eventually};

async fn health(server: &Server, service: &str, state: &str) -> Value {
    let check = async || {
        let health: Value = server.fetch("/health").await.json().await.unwrap();
        Some(health).filter(|it| it["services"][service] == state)
    };
    eventually(&format!("{service} to be {state}"), check).await
}

/// The status, what is left of the limit, and whether it was cached.
async fn ask(server: &Server) -> String {
    let response = server.fetch("/api/v1/analytics/fees").await;
    let start = format!(
        "{} {}",
        response.status().as_u16(),
        header(&response, "x-ratelimit-remaining").unwrap()
    );
    format!("{start} {}", response.json::<Value>().await.unwrap()["cached"])
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_share_the_cache_and_the_limits_and_go_on_without_redis() {
    let (mut redis, geyser, other_geyser) =
        (Redis::start().await, Geyser::start().await, Geyser::start().await);
    let (folders, port) = ([(); 3].map(|()| Folder::new()), redis.port.to_string());
    let limit = tiers("5");
    let by_variables =
        [("REDIS_HOST", "127.0.0.1"), ("REDIS_PORT", &port), ("REDIS_PASSWORD", "p@ss")];
    let by_variables = [&limit[..], &by_variables].concat();
    let a = folders[0]
        .run_with(&format!("{}{LIMITED}{}", geyser.source(), redis.config()), &limit)
        .await;
    let b = folders[1].run_with(&format!("{}{LIMITED}", geyser.source()), &by_variables).await;
    let stranger =
        folders[2].run_with(&format!("{}{LIMITED}", other_geyser.source()), &by_variables).await;
    let (chain, other_chain) = (blocks(1, 3, 10), blocks(2, 3, 10));
    geyser.subscribed(2).await;
    geyser.finalize(&chain[..1]).await;
    other_geyser.finalize(&other_chain[..1]).await;
    for server in [&a, &b, &stranger] {
        server.settle(&chain[0]).await;
    }
    assert_eq!(health(&a, "redis", "up").await["status"], "healthy");
    // The stranger has another block in the same slot.
    assert_eq!(
        [ask(&a).await, ask(&b).await, ask(&stranger).await],
        ["200 4 false", "200 3 true", "200 2 false"]
    );
    assert_eq!(
        [ask(&a).await, ask(&a).await, ask(&b).await],
        ["200 1 true", "200 0 true", "429 0 null"]
    );

    redis.process.kill().await.unwrap();
    assert_eq!(
        [ask(&a).await, ask(&a).await, ask(&a).await],
        ["200 1 true", "200 0 true", "429 0 null"]
    );
    let degraded = health(&a, "redis", "down").await;
    assert_eq!(
        (&degraded["status"], &degraded["problems"]),
        (&json!("degraded"), &json!(["redis is down"]))
    );
    geyser.finalize(&chain[1..]).await;
    b.settle(&chain[2]).await;
    assert_eq!(ask(&b).await, "200 3 false");

    let _redis = Redis::on(redis.port).await;
    for server in [&a, &b] {
        health(server, "redis", "up").await;
    }
    assert_eq!([ask(&a).await, ask(&b).await], ["200 4 false", "200 3 true"]);
    assert!(
        !a.log().contains("p@ss")
            && a.metric("redis_operations_total{operation=\"set\"}").await == Some(2.0)
    );
}

#[tokio::test]
async fn the_environment_does_not_turn_a_parquet_store_into_another() {
    let folder = Folder::new();
    folder.run(IDLE).await.terminate().await;
    let mut command = folder.command(&["run", "config.yaml"]);
    let output = command.env("CLICKHOUSE_URL", "http://127.0.0.1:1").output().await.unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("holds a Parquet store"));
}

#[tokio::test]
async fn check_tries_redis_and_names_no_password() {
    let (redis, folder) = (Redis::start().await, Folder::new());
    for (url, verdict) in [
        (redis.config(), "ok      redis"),
        (redis.config().replace("p%40ss", "wrong"), "FAILED  redis"),
    ] {
        folder.write("config.yaml", format!("{IDLE}{url}"));
        let said = String::from_utf8(
            folder.command(&["check", "config.yaml"]).output().await.unwrap().stdout,
        )
        .unwrap();
        assert!(said.contains(verdict) && !said.contains("wrong"), "{said}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rollups_answer_while_clickhouse_is_down() {
    let (mut clickhouse, geyser, folder) =
        (OwnClickHouse::start().await, Geyser::start().await, Folder::new());
    let (server, chain) = (
        folder.run_with(&geyser.source(), &[("CLICKHOUSE_URL", &clickhouse.database.url)]).await,
        blocks(1, 2, 10),
    );
    geyser.finalize(&chain).await;
    server.reach("/store/committed", chain[1].meta.slot).await;
    health(&server, "clickhouse", "up").await;
    clickhouse.kill().await;
    health(&server, "clickhouse", "down").await;
    assert_eq!(server.get("/api/v1/stats").await["source"], "rollup");
    let failed = server.fetch("/api/v1/transactions").await;
    assert_eq!(failed.status(), 500);
    assert_eq!(
        failed.json::<Value>().await.unwrap(),
        json!({"error": "Internal server error", "message": "cannot read history"})
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_whose_history_was_decoded_otherwise_share_no_answer() {
    for backend in Backend::BOTH {
        let (redis, mut chain, mut answers) = (Redis::start().await, blocks(1, 1, 3), Vec::new());
        order("alice", true, &[]).add_to(&mut chain[0]);
        for first_idl in ["idl/notes.txt".into(), shop_file(), shop_file()] {
            let (folder, geyser) = (Folder::new(), Geyser::start().await);
            let config = geyser.source() + &backend.store() + &redis.config() + "idls: idl";
            folder.write(&first_idl, shop().to_string());
            let mut server = folder.run(&config).await;
            geyser.finalize(&chain).await;
            server.reach("/store/committed", chain[0].meta.slot).await;
            server.terminate().await;
            folder.write(&shop_file(), shop().to_string());
            let server = folder.run(&config).await;
            health(&server, "redis", "up").await;
            let reply = server.get("/api/v1/transactions?limit=100").await;
            answers.push((reply["cached"] == true, reply.to_string().contains(&text("shop"))));
        }
        assert_eq!(answers, [(false, false), (false, true), (true, true)], "{backend:?}");
    }
}
