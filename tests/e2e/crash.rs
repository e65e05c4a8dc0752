//! Promise 2 under `kill -9`, of the server and of ClickHouse.

use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::sleep;

use crate::support::{
    Backend, Folder, Geyser, Node, OwnClickHouse, assert_holds, assert_same, blocks, eventually,
};

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_a_server_killed_at_random_ends_with_the_rows_of_an_undisturbed_one() {
    let chain = blocks(7, 60, 10);
    for backend in Backend::BOTH {
        let (mut random, store) = (ChaCha8Rng::seed_from_u64(7), backend.store());
        let (folder, node) = (Folder::new(), Node::start(&chain[..1]).await);
        let source =
            node.source(&format!("start: {}, requests_per_second: 1000", chain[0].meta.slot));
        let config = format!("sources:\n{source}{store}");
        let mut promised = None;
        for more in chain[1..].chunks(3) {
            node.finalize(more).await;
            let server = folder.run(&config).await;
            let status = server.get("/status").await;
            assert!(
                status["finalized"].as_u64() >= promised,
                "{backend:?} lost what was finalized"
            );
            // A stop commits at once, so half of the kills fall within a commit.
            let is_stopping = random.random_bool(0.5);
            if is_stopping {
                server.reach("/finalized", more[more.len() - 1].meta.slot).await;
            }
            promised = server.get("/status").await["finalized"].as_u64();
            if is_stopping {
                server.signal().await;
            }
            sleep(Duration::from_millis(random.random_range(0..300))).await;
            server.kill().await;
        }
        let server = folder.run(&config).await;
        server.reach("/store/committed", chain[59].meta.slot).await;
        server.reach("/gaps", json!([])).await;
        server.reach("/store/blocks_in_journal", 0).await;
        assert_holds(&server, &chain).await;
        assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));

        let calm = Folder::new();
        let undisturbed = calm.run(&format!("sources:\n{source}{}", backend.store())).await;
        undisturbed.ready().await;
        assert_same(
            &server.all_rows("true").await,
            &undisturbed.all_rows("true").await,
            "every row",
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_clickhouse_killed_at_random_loses_and_doubles_nothing_and_delivery_goes_on() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(8, 30, 10));
    let (mut own, mut random) = (OwnClickHouse::start().await, ChaCha8Rng::seed_from_u64(8));
    let config = geyser.source() + &own.database.store(&own.database.url);
    let mut server = folder.run(&config).await;
    let whole = "SELECT (SELECT count() FROM DB.instructions) - (SELECT sum(instruction_count) FROM DB.transactions), \
        (SELECT count() - uniqExact(slot, tx_index, log_index) FROM DB.logs)";
    for (round, blocks) in chain.chunks(6).enumerate() {
        let mut subscriber = server.connect().await;
        subscriber.subscribe(json!({"includeAllBlocks": true})).await;
        let rows = async |own: &OwnClickHouse| {
            own.database.query("SELECT count() FROM DB.blocks_attempts").await
        };
        let before = rows(&own).await;
        geyser.finalize(&blocks[..3]).await;
        eventually("a commit to begin", async || (rows(&own).await != before).then_some(())).await;
        sleep(Duration::from_millis(random.random_range(0..40))).await;
        own.kill().await;

        geyser.finalize(&blocks[3..5]).await;
        subscriber.until_block(blocks[4].meta.slot).await;
        server.reach("/finalized", blocks[4].meta.slot).await;
        if round == 2 {
            server.kill().await;
            server = folder.run(&config).await;
            geyser.subscribed(2).await;
            assert_eq!(
                server.get("/status").await["finalized"],
                blocks[4].meta.slot,
                "it starts without ClickHouse"
            );
            eventually("health to say so", async || {
                let problems = server.fetch("/health").await.text().await.unwrap();
                problems.contains("the store cannot be written").then_some(())
            })
            .await;
            assert_eq!(
                server.post("/sql", "SELECT count(*) FROM logs").send().await.unwrap().status(),
                503
            );
        }
        geyser.finalize(&blocks[5..]).await;
        own.restart().await;
        let store = eventually("the journal to be committed", async || {
            assert_eq!(own.database.query(whole).await, "0\t0");
            Some(server.get("/status").await["store"].take())
                .filter(|it| it["committed"] == blocks[5].meta.slot)
        })
        .await;
        assert_eq!(store["error"], json!(null), "the outage is over");
        // As if it had died between noting the next commit's token and adding its row.
        let token =
            format!("insert_deduplication_token = '{}.0'", store["commits"].as_u64().unwrap() + 1);
        own.database
            .query(&format!(
                "INSERT INTO DB.commits (number) SETTINGS async_insert = 0, {token} VALUES (0)"
            ))
            .await;
    }
    assert_holds(&server, &chain).await;
    let is_healthy = async || (server.get("/health").await["status"] == "healthy").then_some(());
    eventually("it to be healthy", is_healthy).await;
    let transactions: usize = chain.iter().map(|block| block.transactions.len()).sum();
    assert_eq!(
        own.database.query("SELECT count() FROM DB.transactions").await,
        transactions.to_string()
    );
}
