//! What was stored in each format still opens, whole. `tests/stores` has a small store of each.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message;
use serde_json::json;
use slotflow_sinks::FORMAT;

use crate::support::views::KEY;
use crate::support::{
    ClickHouse, Folder, Geyser, assert_holds, base58, blocks, gzip, read_capture, updates,
};

/// It has each kind of accumulator, and keys of several types.
const KEPT_VIEW: &str = "SELECT success, block_time, accounts, count(DISTINCT fee_payer) AS payers,
  sum(fee) AS fees, avg(CAST(fee AS DOUBLE)) AS mean, median(CAST(fee AS DOUBLE)) AS middle, max(signature) AS last
  FROM transactions GROUP BY 1, 2, 3 ORDER BY last LIMIT 5";

fn kept(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/stores/{format}"))
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    assert!(Command::new("cp").arg("-R").args([from, to]).status().unwrap().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_of_each_format_opens_whole() {
    for format in 1..=FORMAT {
        let (chain, clickhouse) =
            (read_capture(&kept(format).join("chain.geyser.gz")), ClickHouse::new());
        let tables = fs::read_to_string(kept(format).join("clickhouse/tables.sql")).unwrap();
        for statement in tables.lines() {
            clickhouse.query(statement).await;
        }
        for file in kept(format)
            .join("clickhouse/rows")
            .read_dir()
            .unwrap()
            .map(|file| file.unwrap().path())
        {
            let insert =
                format!("INSERT INTO DB.{} FORMAT Native\n", file.file_stem().unwrap().display());
            clickhouse.exchange(&insert, fs::read(file).unwrap()).await;
        }
        for (name, store) in
            [("parquet", String::new()), ("clickhouse/folder", clickhouse.store(&clickhouse.url))]
        {
            let (folder, geyser) = (Folder::new(), Geyser::start().await);
            copy(&kept(format).join(name), &folder.path("slotflow-data"));
            let unpacked = Command::new("tar")
                .args(["xzf", "views.tar.gz"])
                .current_dir(folder.path("slotflow-data"))
                .status();
            assert!(unpacked.unwrap().success());
            let server = folder.run(&(geyser.source() + &store)).await;
            assert!(!server.assert_view("kept_near", KEPT_VIEW, "finalized").await.is_empty());
            assert_holds(&server, &chain).await;
            server.reach("/store/committed", chain[2].meta.slot).await;
            assert_holds(&server, &chain).await;
            let lookup = format!(
                "SELECT slot FROM transactions WHERE signature = '{}'",
                base58(&chain[0].transactions[0].signature)
            );
            assert_eq!(server.rows(&lookup).await, [json!({"slot": chain[0].meta.slot})]);
            let said = folder.output(&["verify", "config.yaml"]).await;
            assert!(
                said.contains("0 faults, 0 gaps") && said.contains("compared 13 views"),
                "{said}"
            );

            // Each view has gone on from its groups, and has read only the block in the journal.
            for view in server.get("/views").await["views"].as_array().unwrap() {
                server.get(&format!("/views/{}", view["name"].as_str().unwrap())).await;
            }
            let filled = server.metric("slotflow_view_slots_filled_total").await;
            assert_eq!(filled, Some(13.0 * (chain[2].meta.slot - chain[1].meta.slot) as f64));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_newer_journal_or_clickhouse_store_is_refused() {
    let (folder, geyser, clickhouse) = (Folder::new(), Geyser::start().await, ClickHouse::new());
    folder.run(&(geyser.source() + &clickhouse.store(&clickhouse.url))).await.kill().await;
    clickhouse.query("ALTER TABLE DB.commits MODIFY COMMENT 'slotflow format 99'").await;
    for command in ["run", "verify"] {
        assert!(
            folder
                .refusal(&[command, "config.yaml"])
                .await
                .contains("`commits` is in format 99, which needs a newer")
        );
    }
    folder.write("slotflow-data/journal/0000000009.segment", b"slotflow\x63\0\0\0");
    assert!(
        folder
            .refusal(&["run", "config.yaml"])
            .await
            .contains("segment is in format 99, which needs a newer")
    );
}

/// Two blocks are committed, and the third is only in the journal.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "writes the store of the current format, once, when the format is new"]
async fn write_the_store_of_this_format() {
    let (target, chain, clickhouse) = (kept(FORMAT), blocks(1, 3, 3), ClickHouse::new());
    assert!(!target.exists(), "a kept store never changes");
    for (name, store) in
        [("parquet", String::new()), ("clickhouse/folder", clickhouse.store(&clickhouse.url))]
    {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let config = geyser.source() + &store + KEY;
        let mut server = folder.run(&config).await;
        server.put_view("kept_near", KEPT_VIEW).await;
        geyser.finalize(&chain[..2]).await;
        server.reach("/finalized", chain[1].meta.slot).await;
        assert!(server.terminate().await.success());
        let server = folder.run(&config).await;
        geyser.subscribed(2).await;
        geyser.finalize(&chain[2..]).await;
        server.reach("/finalized", chain[2].meta.slot).await;
        server.kill().await;
        let archive = Command::new("tar")
            .args(["czf", "views.tar.gz", "views"])
            .current_dir(folder.path("slotflow-data"))
            .status();
        assert!(archive.unwrap().success());
        fs::remove_dir_all(folder.path("slotflow-data/views")).unwrap();
        copy(&folder.path("slotflow-data"), &target.join(name));
    }
    let capture: Vec<u8> =
        updates(&chain).iter().flat_map(Message::encode_length_delimited_to_vec).collect();
    fs::write(target.join("chain.geyser.gz"), gzip(capture)).unwrap();
    let own = "FROM system.tables WHERE database = 'DB'";
    let tables = clickhouse
        .query(&format!("SELECT create_table_query {own} ORDER BY engine, name FORMAT RawBLOB"))
        .await;
    let tables = format!(
        "CREATE DATABASE DB{}\n",
        tables.replace(&clickhouse.database, "DB").replace("CREATE ", "\nCREATE ")
    );
    fs::write(target.join("clickhouse/tables.sql"), tables).unwrap();
    fs::create_dir(target.join("clickhouse/rows")).unwrap();
    for table in
        clickhouse.query(&format!("SELECT name {own} AND engine = 'MergeTree'")).await.lines()
    {
        let rows = clickhouse
            .exchange(&format!("SELECT * FROM DB.{table} FORMAT Native"), Vec::new())
            .await;
        fs::write(target.join(format!("clickhouse/rows/{table}.native")), rows).unwrap();
    }
}
