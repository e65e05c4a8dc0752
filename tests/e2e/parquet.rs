//! The Parquet store: compaction, the index, and other programs' view of it.

use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use slotflow_chain::tables::Table;
use slotflow_sinks::{Contents, Disk, Retention};

use crate::support::reference::Items;
use crate::support::{
    Folder, Geyser, Server, Writer, assert_holds, assert_rebuilt, assert_same, base58, blocks,
    eventually, spaced,
};

fn files(folder: &Folder, table: &str) -> usize {
    folder.path("slotflow-data").join(table).read_dir().unwrap().count()
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_a_reader_from_before_a_compaction_reads_on_and_the_folder_shows_each_row_once() {
    let (folder, mut chain) = (Folder::new(), blocks(1, 48, 5));
    let mut writer = Writer::new(&folder);
    // Backfills land within and between what is stored.
    chain.shuffle(&mut ChaCha8Rng::seed_from_u64(1));
    for batch in chain.chunks(4) {
        writer.commit(batch).await;
    }
    chain.sort_by_key(|block| block.meta.slot);
    let (before, disk) =
        (writer.store.committed(), Disk { folder: folder.path(""), reserve: Some(0) });
    eventually("compaction", async || {
        writer.store.maintain(&Retention::default(), &disk).await.unwrap();
        let Contents::Parquet(now) = writer.store.committed().contents else { unreachable!() };
        (now.segments.len() == 1).then_some(())
    })
    .await;
    let visible = folder.path("slotflow-data/logs").read_dir().unwrap();
    assert_eq!(
        visible
            .filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "parquet")
            .count(),
        1
    );
    assert_rebuilt(writer.store.committed(), &chain).await;
    assert_rebuilt(before, &chain).await;
    eventually("the old files to go", async || {
        let counts = Table::ALL.map(|table| files(&folder, table.name()));
        (counts[..10] == [1; 10] && counts[10..].iter().all(|&count| count <= 1)).then_some(())
    })
    .await;
}

async fn bytes_read(server: &Server, sql: &str) -> (Vec<Value>, f64) {
    let read = async || server.metric("slotflow_parquet_bytes_read_total").await.unwrap_or(0.0);
    let before = read().await;
    (server.rows(sql).await, read().await - before)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_index_and_pruning_give_the_rows_of_a_scan_and_read_a_fraction() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(2, 84, 110));
    let mut writer = Writer::new(&folder);
    for batch in chain[..80].chunks(10) {
        writer.commit(batch).await;
    }
    drop(writer);
    let server = folder.run(&geyser.source()).await;
    let count = chain[..80].iter().map(|block| block.transactions.len()).sum::<usize>();
    eventually("compaction", async || {
        assert_eq!(
            server.rows("SELECT count(fee) AS n FROM transactions").await,
            [json!({"n": count})]
        );
        (files(&folder, "blocks") == 1 && files(&folder, "index") == 1).then_some(())
    })
    .await;
    geyser.finalize(&chain[80..82]).await;
    server.reach("/store/committed", chain[81].meta.slot).await;
    geyser.finalize(&chain[82..]).await;
    server.reach("/finalized", chain[83].meta.slot).await;

    let sample = |block: usize| {
        let swap = chain[block]
            .transactions
            .iter()
            .map(Items::new)
            .find(|items| !items.token_balances.is_empty())
            .unwrap();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        (
            text(&swap.transaction["signatures"][0]),
            text(&swap.transaction["feePayer"]),
            text(&swap.token_balances[0]["postMint"]),
        )
    };
    let (busiest, rare) = ("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA", base58([9; 32]));
    let (slot, time) = (chain[30].meta.slot, chain[30].meta.block_time.unwrap().timestamp);
    let mut cases = vec![
        (
            "instructions",
            format!("array_has(accounts, '{busiest}')"),
            "slot DESC, tx_index DESC, ordinal DESC LIMIT 300",
            true,
        ),
        (
            "instructions",
            format!("program_id = '{busiest}' AND NOT success"),
            "slot, ordinal DESC, tx_index LIMIT 50 OFFSET 7",
            true,
        ),
        (
            "instructions",
            "compute_units > 50000".into(),
            "slot DESC, tx_index, ordinal LIMIT 150",
            true,
        ),
        (
            "instructions",
            format!("slot BETWEEN {slot} AND {slot} + 1"),
            "slot, tx_index, ordinal",
            true,
        ),
        (
            "instructions",
            format!("block_time = to_timestamp({time}) AND ordinal = 3"),
            "slot, tx_index",
            true,
        ),
        ("instructions", format!("program_id = '{rare}'"), "slot", true),
        (
            "instructions",
            format!("program_id = '{busiest}' AND ordinal = 9"),
            "tx_index, slot",
            false,
        ),
    ];
    for (signature, wallet, mint) in [3, 81, 83].map(sample) {
        cases.extend([
            ("instructions", format!("signature = '{signature}'"), "ordinal", true),
            ("transactions", format!("signature IN ('{signature}', '{rare}')"), "slot", true),
            (
                "transactions",
                format!("fee_payer = '{wallet}' AND '{busiest}' = ANY(accounts)"),
                "slot DESC, tx_index LIMIT 9",
                false,
            ),
            (
                "balances",
                format!("account = '{wallet}'"),
                "slot DESC, tx_index DESC LIMIT 100",
                false,
            ),
            (
                "token_balances",
                format!("post_owner = '{wallet}' OR post_mint = '{mint}'"),
                "slot, tx_index, account_index",
                false,
            ),
            (
                "logs JOIN transactions USING (slot, tx_index)",
                format!("signature = '{signature}'"),
                "log_index",
                true,
            ),
        ]);
    }
    for (table, filter, order, is_cheap) in cases {
        // Nothing is known of a row that may pass at random.
        let hidden =
            format!("SELECT * FROM {table} WHERE ({filter}) OR random() > 2 ORDER BY {order}");
        let sql = format!("SELECT * FROM {table} WHERE {filter} ORDER BY {order}");
        let ((expected, all), (actual, read)) =
            (bytes_read(&server, &hidden).await, bytes_read(&server, &sql).await);
        assert_same(&actual, &expected, &sql);
        assert!(!expected.is_empty() || filter.starts_with("program_id"), "{sql} checks nothing");
        assert!(!is_cheap || read < all / 2.0, "{sql} read {read} bytes of {all}");
    }
    assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));
}

#[tokio::test(flavor = "multi_thread")]
async fn duckdb_and_pandas_read_the_files() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(3, 6, 20));
    let server = folder.run(&geyser.source()).await;
    for batch in chain.chunks(3) {
        geyser.finalize(batch).await;
        server.reach("/store/committed", batch[2].meta.slot).await;
    }
    assert_holds(&server, &chain).await;
    let python = std::env::var("SLOTFLOW_TEST_PYTHON")
        .expect("this test needs DuckDB: run it with tests/run");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/read-store");
    let output = tokio::process::Command::new(python)
        .arg(script)
        .arg(folder.path("slotflow-data"))
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let read: Value = serde_json::from_slice(&output.stdout).unwrap();
    for table in Table::ALL {
        let sql = format!(
            "SELECT * EXCLUDE (block_time), to_unixtime(block_time) AS time FROM {} ORDER BY {}",
            table.name(),
            table.key().join(", ")
        );
        let expected = server.rows(&sql).await;
        for reader in ["duckdb", "pandas"] {
            // A table that has no rows has no files.
            assert_same(
                read[reader][table.name()].as_array().unwrap_or(&Vec::new()),
                &expected,
                &format!("{reader} {}", table.name()),
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backfill_is_not_merged_with_the_tip_across_their_gap() {
    let (folder, chain) = (Folder::new(), spaced(24, 100));
    let (mut writer, disk) =
        (Writer::new(&folder), Disk { folder: folder.path(""), reserve: Some(0) });
    for block in chain[..9].iter().chain(&chain[22..]) {
        writer.commit(std::slice::from_ref(block)).await;
    }
    let spans = eventually("compaction", async || {
        writer.store.maintain(&Retention::default(), &disk).await.unwrap();
        let Contents::Parquet(now) = writer.store.committed().contents else { unreachable!() };
        (now.segments.len() < 11)
            .then(|| Vec::from_iter(now.segments.iter().map(|segment| segment.last_slot)))
    });
    assert_eq!(spans.await, [8, 22, 23].map(|block| chain[block].meta.slot));
}
