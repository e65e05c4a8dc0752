//! The journal and the two stores.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::{Backend, ClickHouse, Folder, Geyser, assert_holds, blocks, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_rows_are_there_once_through_commits_sigterm_and_kill() {
    let chain = blocks(1, 9, 12);
    let slot = |count: usize| chain[count - 1].meta.slot;
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let config = geyser.source() + &backend.store();
        let mut server = folder.run(&config).await;
        geyser.finalize(&chain[..3]).await;
        server.reach("/store/committed", slot(3)).await;
        geyser.finalize(&chain[3..5]).await;
        geyser.send(chain[5].contents()).await;
        server.reach("/processed", slot(6)).await;
        assert_holds(&server, &chain[..5]).await;
        assert!(server.terminate().await.success());
        assert_eq!(
            folder.path("slotflow-data/journal").read_dir().unwrap().count(),
            1,
            "only the lock is left"
        );

        let server = folder.run(&config).await;
        assert_eq!(server.get("/status").await["store"]["committed"], slot(5), "SIGTERM committed");
        geyser.subscribed(2).await;
        // A server may repeat itself.
        geyser.finalize(&chain[3..7]).await;
        server.reach("/finalized", slot(7)).await;
        server.kill().await;

        let server = folder.run(&config).await;
        assert_eq!(server.get("/status").await["finalized"], slot(7), "the journal survived");
        assert_holds(&server, &chain[..7]).await;
        geyser.subscribed(3).await;
        geyser.finalize(&chain[7..]).await;
        assert_eq!(server.reach("/store/committed", slot(9)).await["gaps"], json!([]));
        assert_holds(&server, &chain).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_is_refused_if_it_is_in_use_newer_or_has_lost_its_manifest() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let mut server = folder.run(&geyser.source()).await;
    let chain = blocks(1, 1, 2);
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[0].meta.slot).await;
    assert!(
        folder
            .refusal(&["run", "config.yaml"])
            .await
            .contains("another slotflow is using slotflow-data")
    );
    server.terminate().await;

    folder.write("slotflow-data/blocks/0000000002.parquet", "left by a crash");
    folder.run(&geyser.source()).await.terminate().await;
    assert!(!folder.path("slotflow-data/blocks/0000000002.parquet").exists());

    folder.write("slotflow-data/manifest.json", r#"{"format": 99}"#);
    assert!(
        folder
            .refusal(&["run", "config.yaml"])
            .await
            .contains("is in format 99, which needs a newer slotflow")
    );
    std::fs::remove_file(folder.path("slotflow-data/manifest.json")).unwrap();
    assert!(
        folder
            .refusal(&["run", "config.yaml"])
            .await
            .contains("has Parquet files and no manifest.json")
    );
    assert!(folder.path("slotflow-data/blocks/0000000001.parquet").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clickhouse_table_that_is_not_ours_is_left_alone() {
    let (folder, geyser, clickhouse) = (Folder::new(), Geyser::start().await, ClickHouse::new());
    clickhouse.query("CREATE DATABASE DB").await;
    clickhouse.query("CREATE TABLE DB.instructions (x UInt8) ENGINE = Memory").await;
    folder.write(
        "config.yaml",
        format!("port: 0\n{}{}", geyser.source(), clickhouse.store(&clickhouse.url)),
    );
    assert!(
        folder
            .refusal(&["run", "config.yaml"])
            .await
            .contains("a table `instructions` that slotflow did not make")
    );
    assert_eq!(clickhouse.query("SHOW TABLES FROM DB").await, "instructions");
}

const HEALTHY: u8 = 0;
const CUT_BEFORE_COMMIT: u8 = 1;
const LOSE_COMMIT_REPLY: u8 = 2;

/// A proxy to ClickHouse that breaks the connection around the statement that commits.
async fn faulty_proxy(target: &str, fault: Arc<AtomicU8>) -> String {
    let (listener, target) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), target.replace("http://", ""));
    let url = format!("http://{}", listener.local_addr().unwrap());
    let relay = async |mut client: TcpStream,
                       target: String,
                       fault: Arc<AtomicU8>|
           -> std::io::Result<()> {
        let mut server = TcpStream::connect(target).await?;
        let (mut request, mut reply, mut is_commit) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
        loop {
            tokio::select! {
                len = client.read(&mut request) => {
                    let request = &request[..len?];
                    is_commit |= String::from_utf8_lossy(request).contains("insert_deduplication_token");
                    if request.is_empty() || (is_commit && fault.load(Ordering::SeqCst) == CUT_BEFORE_COMMIT) {
                        return Ok(());
                    }
                    server.write_all(request).await?;
                }
                len = server.read(&mut reply) => {
                    let reply = &reply[..len?];
                    if reply.is_empty() || (is_commit && fault.load(Ordering::SeqCst) == LOSE_COMMIT_REPLY) {
                        return Ok(());
                    }
                    client.write_all(reply).await?;
                    is_commit = false;
                }
            }
        }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, target.clone(), fault.clone()));
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_clickhouse_shows_no_half_batch_and_no_double_when_commits_fail() {
    let (folder, geyser, clickhouse) = (Folder::new(), Geyser::start().await, ClickHouse::new());
    let fault = Arc::new(AtomicU8::new(CUT_BEFORE_COMMIT));
    let proxy = faulty_proxy(&clickhouse.url, fault.clone()).await;
    let server = folder.run(&(geyser.source() + &clickhouse.store(&proxy))).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(json!({"includeAllBlocks": true})).await;
    let chain = blocks(2, 6, 8);

    geyser.finalize(&chain[..2]).await;
    eventually("a failed commit", async || {
        server.get("/status").await["store"]["error"].is_string().then_some(())
    })
    .await;
    assert_ne!(clickhouse.query("SELECT count() FROM DB.instructions_attempts").await, "0");
    assert_eq!(clickhouse.query("SELECT count() FROM DB.instructions").await, "0");
    geyser.finalize(&chain[2..4]).await;
    subscriber.until_block(chain[3].meta.slot).await;
    server.reach("/finalized", chain[3].meta.slot).await;
    assert_holds(&server, &chain[..4]).await;

    fault.store(LOSE_COMMIT_REPLY, Ordering::SeqCst);
    server.reach("/store/committed", chain[3].meta.slot).await;
    fault.store(HEALTHY, Ordering::SeqCst);
    geyser.finalize(&chain[4..]).await;
    assert_eq!(
        server.reach("/store/committed", chain[5].meta.slot).await["store"]["error"],
        Value::Null
    );
    assert_holds(&server, &chain).await;

    // A commit that was stuck on the way lands after its number has been taken.
    let abandoned = "SELECT attempt FROM DB.blocks_attempts WHERE attempt NOT IN (SELECT attempt FROM DB.commits) LIMIT 1";
    let late = format!(
        "INSERT INTO DB.commits (number, attempt, starts, ends) SELECT max(number), {0}, [{0}], [{0} + 1] FROM DB.commits",
        clickhouse.query(abandoned).await
    );
    clickhouse.query(&late).await;
    let transactions: usize = chain.iter().map(|block| block.transactions.len()).sum();
    let direct =
        clickhouse.query("SELECT count(), uniqExact(signature) FROM DB.transactions").await;
    assert_eq!(direct, format!("{transactions}\t{transactions}"));
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_of_two_servers_on_one_database_the_one_behind_stops() {
    let (store, chain) = (Backend::ClickHouse.store(), blocks(3, 4, 2));
    let (folders, geysers) =
        ([Folder::new(), Folder::new()], [Geyser::start().await, Geyser::start().await]);
    let ahead = folders[0].run(&(geysers[0].source() + &store)).await;
    let mut behind = folders[1].run(&(geysers[1].source() + &store)).await;
    geysers[0].finalize(&chain).await;
    ahead.reach("/store/committed", chain[3].meta.slot).await;
    geysers[1].finalize(&chain[..2]).await;
    assert_eq!(behind.exit().await.code(), Some(1));
    assert!(behind.log().contains("another slotflow is writing to this store"));
    assert_holds(&ahead, &chain).await;
}
