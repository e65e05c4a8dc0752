//! Real mainnet blocks, which are not part of the project. `docs/development.md` says which.

use std::collections::BTreeMap;
use std::path::PathBuf;

use prost::Message;
use serde_json::{Value, json};
use slotflow_sinks::clickhouse::ClickHouseStore;
use slotflow_sinks::parquet::ParquetStore;
use slotflow_sources::files;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::subscribe_update::UpdateOneof;
use yellowstone_grpc_proto::prelude::{self as proto, SlotStatus, SubscribeUpdate};

use crate::support::queries::compare_with_reference;
use crate::support::{
    Backend, ClickHouse, Folder, Geyser, Node, Spoiled, assert_rebuilt_blocks, assert_same,
    read_blocks, read_capture,
};

const NEWEST: u64 = 361_774_429;

pub fn data() -> Option<PathBuf> {
    let folder = std::env::var_os("SLOTFLOW_MAINNET_DATA")
        .map(PathBuf::from)
        .filter(|folder| folder.is_dir());
    if folder.is_none() {
        let absent = "SLOTFLOW_MAINNET_DATA does not name a folder, so a test on mainnet blocks checked nothing";
        assert!(std::env::var_os("CI").is_none(), "{absent}");
        // Written directly, because the test runner hides what a passing test prints.
        std::io::Write::write_all(&mut std::io::stderr(), format!("{absent}\n").as_bytes())
            .unwrap();
    }
    folder
}

fn capture(data: &std::path::Path, name: &str) -> Vec<SubscribeUpdate> {
    let updates =
        files::updates(files::open(&data.join(format!("geyser/{name}.geyser.gz"))).unwrap());
    updates.map(|bytes| SubscribeUpdate::decode(bytes.unwrap()).unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_7_all_blocks_load_and_geyser_gives_the_rows_of_the_files_in_both_stores() {
    let Some(data) = data() else { return };
    let mut results = Vec::new();
    for backend in Backend::BOTH {
        let folder = Folder::new();
        let sources = ["blocks", "run-2020", "transactions/v1"]
            .map(|name| format!("  {name}: {{files: '{}'}}\n", data.join(name).display()));
        let server =
            folder.run(&format!("sources:\n{}{}", sources.concat(), backend.store())).await;
        let loaded = async || {
            (server.rows("SELECT slot FROM blocks").await.len() == 5 + 88 + 1).then_some(())
        };
        crate::support::eventually("every block", loaded).await;
        let status = server.reach("/store/blocks_in_journal", 0).await;
        assert_eq!(
            status["gaps"][0],
            json!([55_065_100, 110_129_999]),
            "the skipped slots of 2020 are no gap"
        );
        let sql = "SELECT slot, count(*) AS n FROM transactions WHERE slot > 100000000 AND malformed IS NULL GROUP BY 1 ORDER BY 1";
        let counts: Vec<_> =
            server.rows(sql).await.iter().map(|row| row["n"].as_u64().unwrap()).collect();
        assert_eq!(counts, [762, 1163, 495, 482, 755, 1]);
        assert_eq!(
            server
                .rows("SELECT malformed FROM transactions WHERE malformed IS NOT NULL")
                .await
                .len(),
            0
        );
        assert_eq!(
            server.rows("SELECT program_id FROM instructions WHERE data IS NULL").await.len(),
            0
        );
        results.push(server.all_rows(&format!("slot BETWEEN 285000037 AND {NEWEST}")).await);

        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        geyser.send(capture(&data, "mainnet")).await;
        server.reach("/store/committed", NEWEST).await;
        results.push(server.all_rows("true").await);
    }
    let with = |column: &str| results[0].iter().filter(|row| row.get(column).is_some()).count();
    assert_eq!(["blockhash", "recent_blockhash", "first_of_program"].map(with), [3, 1732, 11_229]);
    for (rows, name) in results[1..].iter().zip([
        "Geyser to Parquet",
        "files to ClickHouse",
        "Geyser to ClickHouse",
    ]) {
        assert_same(rows, &results[0], name);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_transaction_comes_back_from_each_store_as_it_went_in() {
    let Some(data) = data() else { return };
    let folders = ["blocks", "transactions/v1"].map(|name| data.join(name));
    let paths = folders.iter().flat_map(|folder| files::list(folder).unwrap());
    let blocks: Vec<_> = paths.flat_map(|path| read_blocks(&path)).collect();
    assert!(
        blocks
            .iter()
            .all(|block| block.transactions.len() == block.header.transaction_count as usize)
    );
    let clickhouse = ClickHouse::new();
    for store in [Backend::Parquet.store(), clickhouse.store(&clickhouse.url)] {
        let (folder, [many, v1]) =
            (Folder::new(), folders.each_ref().map(|folder| folder.display()));
        let sources = format!("sources: {{a: {{files: '{many}'}}, b: {{files: '{v1}'}}}}\n");
        let mut server = folder.run(&format!("{sources}{store}  keep: {{votes: true}}")).await;
        let loaded =
            async || (server.rows("SELECT slot FROM blocks").await.len() == 6).then_some(());
        crate::support::eventually("every block", loaded).await;
        assert_eq!(
            server.rows("SELECT slot FROM transactions WHERE raw IS NOT NULL").await.len(),
            0
        );
        assert!(server.terminate().await.success());
        let committed = match ParquetStore::inspect(&folder.path("slotflow-data")).unwrap() {
            Some(parquet) => parquet,
            None => ClickHouseStore::inspect(clickhouse.settings()).await.unwrap(),
        };
        assert_rebuilt_blocks(committed, &blocks).await;
        assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn generated_queries_equal_a_plain_matcher() {
    let Some(data) = data() else { return };
    let blocks = read_capture(&data.join("geyser/mainnet.geyser.gz"));
    compare_with_reference(1, 24, &blocks).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_a_real_chain_with_skipped_slots_comes_whole_by_rpc() {
    let Some(data) = data() else { return };
    let run = data.join("run-2020");
    let read = |path: PathBuf| {
        let slot: u64 =
            path.file_name().unwrap().to_str().unwrap().split('.').next().unwrap().parse().unwrap();
        (
            slot,
            serde_json::from_reader::<_, Value>(files::open(&path).unwrap()).unwrap()["result"]
                .take(),
        )
    };
    let answers: BTreeMap<u64, Value> = files::list(&run).unwrap().into_iter().map(read).collect();
    let (node, mut has_lied) = (Node::start(&[]).await, false);
    node.spoil(move |method, slot| {
        // Once, a real block is called skipped, as happens.
        let lies = slot == Some(55_065_020) && !std::mem::replace(&mut has_lied, true);
        Some(match (method, slot.and_then(|slot| answers.get(&slot)).filter(|_| !lies)) {
            ("getSlot", _) => Spoiled::Result(json!(55_065_099)),
            (_, Some(block)) => Spoiled::Result(block.clone()),
            (_, None) => Spoiled::Error(-32007, "skipped"),
        })
    });
    let mut rows = Vec::new();
    for source in
        [node.source("start: 55065000"), format!("  disk: {{files: '{}'}}", run.display())]
    {
        let folder = Folder::new();
        let server = folder.run(&format!("sources:\n{source}")).await;
        server.reach("/finalized", 55_065_099).await;
        assert_eq!(server.reach("/gaps", json!([])).await["first"], 55_065_000);
        rows.push(server.rows("SELECT * FROM blocks LEFT JOIN (SELECT slot, count(*), max(signature) FROM instructions GROUP BY 1) USING (slot) ORDER BY slot").await);
    }
    assert_eq!(rows[0].len(), 88);
    assert_same(&rows[0], &rows[1], "RPC and files");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_real_order_of_notices_finalizes_what_they_say() {
    let Some(data) = data() else { return };
    let (mut updates, mut slots, mut highest) = (Vec::new(), Vec::new(), BTreeMap::new());
    for update in capture(&data, "statuses-2026-02") {
        match update.update_oneof.as_ref().unwrap() {
            // The capture has no transactions, so each block gets as many votes as its meta counts.
            UpdateOneof::BlockMeta(meta) => {
                let vote = |index| proto::SubscribeUpdateTransactionInfo {
                    index,
                    is_vote: true,
                    ..Default::default()
                };
                let block = SimulatedBlock {
                    meta: meta.clone(),
                    transactions: (0..meta.executed_transaction_count).map(vote).collect(),
                };
                updates.extend(block.contents());
                slots.push(meta.slot);
                continue;
            }
            UpdateOneof::Slot(status) => _ = highest.insert(status.status(), status.slot),
            _ => {}
        }
        updates.push(update);
    }
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&geyser.source()).await;
    geyser.send(updates).await;
    for (commitment, status) in [
        ("processed", SlotStatus::SlotProcessed),
        ("confirmed", SlotStatus::SlotConfirmed),
        ("finalized", SlotStatus::SlotFinalized),
    ] {
        let head =
            if commitment == "processed" { *slots.last().unwrap() } else { highest[&status] };
        assert_eq!(server.reach(&format!("/{commitment}"), head).await["gaps"], json!([]));
        let expected: Vec<_> =
            slots.iter().filter(|&&slot| slot <= head).map(|slot| json!({"slot": slot})).collect();
        assert!(expected.len() > 10);
        assert_eq!(
            server.sql(commitment, "SELECT slot FROM blocks ORDER BY slot").await["rows"],
            json!(expected)
        );
    }
}
