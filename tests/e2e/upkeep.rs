//! `slotflow verify`, `repair`, `backup` and `sql`.

use serde_json::json;
use slotflow_sources::simulator::SimulatedBlock;

use crate::support::views::sell_sol;
use crate::support::{
    Backend, ClickHouse, Folder, Geyser, Node, OwnClickHouse, Spoiled, assert_holds, assert_same,
    base58, blocks, eventually, spaced,
};

/// Stores each batch in a commit of its own, and stops.
async fn store(folder: &Folder, store: &str, batches: &[&[SimulatedBlock]]) -> String {
    let geyser = Geyser::start().await;
    for (number, batch) in batches.iter().enumerate() {
        let mut server = folder.run(&(geyser.source() + store)).await;
        geyser.subscribed(number + 1).await;
        geyser.finalize(batch).await;
        server.reach("/finalized", batch[batch.len() - 1].meta.slot).await;
        assert!(server.terminate().await.success());
    }
    geyser.source() + store
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_repair_fills_gaps_and_a_dry_run_changes_nothing() {
    let chain = blocks(1, 8, 6);
    let (node, gap) = (
        Node::start(&chain).await,
        format!("slots {} to {}", chain[2].meta.slot + 1, chain[4].meta.slot),
    );
    for backend in Backend::BOTH {
        let folder = Folder::new();
        let config = store(&folder, &backend.store(), &[&chain[..3], &chain[5..]]).await;
        let found = folder.output(&["verify", "config.yaml"]).await;
        assert!(
            found.contains(&format!("gap     {gap}")) && found.contains("checked 6 blocks"),
            "{found}"
        );
        let planned = folder.output(&["repair", "config.yaml", "--dry-run"]).await;
        assert!(planned.contains(&format!("would fetch {gap}")), "{planned}");
        assert_eq!(folder.output(&["verify", "config.yaml"]).await, found);
        assert!(folder.refusal(&["repair", "config.yaml"]).await.contains("no RPC source"));

        let repair = ["repair", "config.yaml", "--rpc", &node.url];
        let server = folder.run(&config).await;
        assert!(folder.refusal(&repair).await.contains("stop the server"));
        server.kill().await;
        let absent = chain[3].meta.slot;
        node.spoil(move |_, slot| {
            (slot == Some(absent)).then_some(Spoiled::Error(-32009, "missing"))
        });
        assert!(folder.refusal(&repair).await.contains("1 gap could not be filled"));
        node.spoil(|_, _| None);
        assert!(folder.output(&repair).await.contains("the store is whole"));
        assert!(folder.output(&repair).await.contains("nothing to repair"));
        assert_holds(&folder.run(&config).await, &chain).await;
    }
}

async fn assert_found_and_mended(
    folder: &Folder,
    config: &str,
    chain: &[SimulatedBlock],
    faults: &[&str],
) {
    let output = folder.command(&["verify", "config.yaml"]).output().await.unwrap();
    let found = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.code() == Some(1) && faults.iter().all(|fault| found.contains(fault)),
        "{found}"
    );
    let node = Node::start(chain).await;
    let repair = ["repair", "config.yaml", "--rpc", &node.url];
    node.spoil(|method, _| {
        (method == "getFirstAvailableBlock").then_some(Spoiled::Result(json!(600_000_000)))
    });
    assert!(folder.refusal(&repair).await.contains("does not go back"));
    node.spoil(|_, _| None);
    let mut foreign = chain.to_vec();
    foreign.last_mut().unwrap().meta.blockhash = "other".into();
    let foreign = Node::start(&foreign).await;
    assert!(
        folder
            .refusal(&["repair", "config.yaml", "--rpc", &foreign.url])
            .await
            .contains("another cluster")
    );
    let store = if config.contains("store:") { "" } else { "store:\n" };
    folder.write("narrow.yaml", format!("{config}{store}  drop: {{tables: [logs]}}"));
    assert!(
        folder
            .refusal(&["repair", "narrow.yaml", "--rpc", &node.url])
            .await
            .contains("more than this config keeps")
    );
    let first = chain[0].meta.slot;
    node.spoil(move |method, slot| {
        (method == "getBlock" && slot == Some(first)).then_some(Spoiled::Error(-32009, "missing"))
    });
    assert!(folder.refusal(&repair).await.contains("could not be filled"));
    let mut server = folder.run(config).await;
    assert_eq!(server.get("/status").await["gaps"][0][0], first);
    let stored = server.rows("SELECT slot FROM instructions").await.len();
    assert_eq!(server.get("/v2/history/get_actions").await["total"]["value"], stored);
    assert_eq!(server.actions("sort=asc&limit=50").await.len(), stored, "half repaired");
    server.terminate().await;
    node.spoil(|_, _| None);
    folder.output(&repair).await;
    assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));
    let server = folder.run(config).await;
    assert_holds(&server, chain).await;
    for block in chain {
        let sql = format!(
            "SELECT slot FROM transactions WHERE signature = '{}'",
            base58(&block.transactions[0].signature)
        );
        assert_eq!(server.rows(&sql).await, [json!({"slot": block.meta.slot})]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_files_are_found_and_replaced() {
    let (folder, chain) = (Folder::new(), blocks(2, 8, 6));
    let config = store(&folder, "", &chain.chunks(2).collect::<Vec<_>>()).await;
    for name in ["logs/0000000001.parquet", "index/0000000002.run"] {
        let path = format!("slotflow-data/{name}");
        let mut bytes = std::fs::read(folder.path(&path)).unwrap();
        bytes[100] ^= 1;
        folder.write(&path, bytes);
    }
    std::fs::remove_file(folder.path("slotflow-data/balances/0000000004.parquet")).unwrap();
    let faults = [
        "logs/0000000001.parquet: its checksum is wrong",
        "index/0000000002.run: its",
        "balances/0000000004.parquet: No such",
    ];
    assert_found_and_mended(&folder, &config, &chain, &faults).await;
    assert!(folder.path("slotflow-data/damaged/blocks/0000000001.parquet").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_were_changed_in_clickhouse_are_found_and_replaced() {
    let (folder, chain, clickhouse) = (Folder::new(), spaced(9, 3), ClickHouse::new());
    let config = store(&folder, &clickhouse.store(&clickhouse.url), &[&chain]).await;
    let slot = |number: usize| chain[number].meta.slot;
    for change in [
        format!("ALTER TABLE DB.logs_attempts DELETE WHERE slot = {}", slot(0)),
        format!(
            "ALTER TABLE DB.transactions_attempts DELETE WHERE slot = {} AND tx_index = 1",
            slot(2)
        ),
        format!(
            "ALTER TABLE DB.blocks_attempts UPDATE parent_hash = 'other' WHERE slot = {}",
            slot(4)
        ),
        format!(
            "INSERT INTO DB.balances_attempts SELECT * FROM DB.balances_attempts WHERE slot = {}",
            slot(6)
        ),
        format!("ALTER TABLE DB.blocks_attempts DELETE WHERE slot = {}", slot(8)),
        format!("ALTER TABLE DB.mentions_attempts DELETE WHERE slot = {}", slot(1)),
    ] {
        clickhouse.query(&format!("{change} SETTINGS mutations_sync = 2, async_insert = 0")).await;
    }
    let faults = [
        "`logs` has 0 rows",
        "`transactions` has",
        "is not a child of",
        "the index has 0 of its",
        "`balances` has",
        "no block accounts for them",
    ];
    assert_found_and_mended(&folder, &config, &chain, &faults).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_running_parquet_store_is_backed_up_and_restored() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(4, 9, 6));
    let server = folder.run(&geyser.source()).await;
    for batch in chain[..6].chunks(3) {
        geyser.finalize(batch).await;
        server.reach("/store/committed", batch[2].meta.slot).await;
        let said = folder.output(&["backup", "--to", "copy"]).await;
        assert!(said.contains(&format!("to {}", batch[2].meta.slot)), "{said}");
        if batch[0] == chain[0] {
            folder.write("copy/logs/0000000001.parquet", "damaged, for the next backup to mend");
        }
    }
    folder.write("papers/thesis.txt", "mine");
    for target in ["papers", "slotflow-data"] {
        assert!(
            folder.refusal(&["backup", "--to", target]).await.contains("choose another folder")
        );
    }
    server.kill().await;
    std::fs::remove_dir_all(folder.path("slotflow-data")).unwrap();
    std::fs::rename(folder.path("copy"), folder.path("slotflow-data")).unwrap();
    let server = folder.run(&geyser.source()).await;
    geyser.subscribed(2).await;
    geyser.finalize(&chain[6..]).await;
    server.reach("/finalized", chain[8].meta.slot).await;
    assert_holds(&server, &chain).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clickhouse_store_is_backed_up_and_restored() {
    let (folder, own, chain) = (Folder::new(), OwnClickHouse::start().await, blocks(5, 9, 6));
    let config = own.database.store(&own.database.url);
    store(&folder, &config, &[&chain[..3]]).await;
    own.database.query("BACKUP DATABASE DB TO File('copy')").await;
    store(&folder, &config, &[&chain[3..6]]).await;
    own.database.query("DROP DATABASE DB SYNC").await;
    own.database.query("RESTORE DATABASE DB FROM File('copy')").await;
    let config = store(&folder, &config, &[&chain[3..]]).await;
    assert_holds(&folder.run(&config).await, &chain).await;
    assert_eq!(own.database.query("SELECT count() FROM DB.blocks").await, "9");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_sql_command_prints_a_table_csv_or_json() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(6, 1, 2));
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[0].meta.slot).await;
    let sql = "-- one block\nSELECT slot, NULL AS nothing, chr(27) AS escape FROM blocks";
    let ask = async |format: &str| {
        folder.output(&["sql", sql, "--url", &server.address, "--format", format]).await
    };
    assert_eq!(
        ask("table").await.lines().nth(3).unwrap(),
        "| 500000000 | NULL    | \u{fffd}      |"
    );
    assert_eq!(ask("csv").await, "slot,nothing,escape\n500000000,,\u{1b}\n");
    let answer: serde_json::Value = serde_json::from_str(&ask("json").await).unwrap();
    assert_same(answer["rows"].as_array().unwrap(), &server.rows(sql).await, "JSON");
    assert!(
        folder
            .refusal(&["sql", "SELECT slott FROM blocks", "--url", &server.address])
            .await
            .contains("slott")
    );
    let address = server.address.clone();
    server.kill().await;
    assert!(
        folder
            .refusal(&["sql", "SELECT 1", "--url", &address])
            .await
            .contains("cannot reach a server")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_finds_a_view_that_differs_from_its_sql_and_none_where_sql_leaves_a_choice() {
    let open = [
        "ties: SELECT signature, success FROM transactions ORDER BY success LIMIT 2",
        "ranks: SELECT signature FROM transactions QUALIFY row_number() OVER (PARTITION BY success ORDER BY slot) = 1",
        "firsts: SELECT first_value(signature ORDER BY slot) AS a, last_value(signature ORDER BY slot) AS b FROM transactions",
        "floats: SELECT post_mint, sum((CAST(post_amount AS DOUBLE) - pre_amount) / 1e6) AS net FROM token_balances GROUP BY 1",
        "near: SELECT slot, approx_distinct(fee_payer) AS n FROM transactions GROUP BY 1 ORDER BY median(compute_units) LIMIT 2",
    ];
    let (views, own, other) =
        (format!("views:\n  {}", open.join("\n  ")), Folder::new(), Folder::new());
    store(&own, &views, &[&spaced(3, 1)]).await;
    let said = own.output(&["verify", "config.yaml"]).await;
    assert!(said.contains("compared 17 views"), "{said}");

    let mut chain = spaced(3, 1);
    sell_sol(&mut chain[1], 2_000_000_000, 300_000_000);
    store(&other, &views, &[&chain]).await;
    std::fs::remove_dir_all(own.path("slotflow-data/views")).unwrap();
    std::fs::rename(other.path("slotflow-data/views"), own.path("slotflow-data/views")).unwrap();
    let output = own.command(&["verify", "config.yaml"]).output().await.unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    let fault = "FAULT   view sol_usd: it has 1 row that its SQL does not give, and lacks 0 rows";
    assert!(said.contains(fault) && output.status.code() == Some(1), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_has_what_views_count_of_blocks_that_retention_has_deleted() {
    let (folder, chain) = (Folder::new(), spaced(3, 100_000));
    let keys = "store: {retention: {age: 1h}}\nviews: {all: SELECT count(*) AS n FROM blocks}";
    store(&folder, keys, &[&chain[..1], &chain[1..2]]).await;
    let geyser = Geyser::start().await;
    let server = folder.run(&(geyser.source() + keys)).await;
    geyser.finalize(&chain[2..]).await;
    server.reach("/finalized", chain[2].meta.slot).await;
    let first = format!("SELECT slot FROM blocks WHERE slot = {}", chain[0].meta.slot);
    eventually("retention", async || server.rows(&first).await.is_empty().then_some(())).await;
    for _ in 0..2 {
        folder.output(&["backup", "--to", "copy"]).await;
    }
    server.kill().await;
    std::fs::remove_dir_all(folder.path("slotflow-data")).unwrap();
    std::fs::rename(folder.path("copy"), folder.path("slotflow-data")).unwrap();
    let server = folder.run(&(Geyser::start().await.source() + keys)).await;
    assert_eq!(server.get("/views/all").await["rows"], json!([{"n": 3}]));
    assert!(folder.output(&["verify", "config.yaml"]).await.contains("views are not compared"));
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_a_view_that_was_stopped_while_retention_went_on_has_no_hole() {
    let (folder, chain) = (Folder::new(), spaced(3, 100_000));
    let keys = "store: {retention: {age: 1h}}
views: {all: 'SELECT min(slot) AS first FROM (SELECT slot, count(*) AS n FROM blocks GROUP BY 1)'}";
    store(&folder, keys, &[&chain[..1]]).await;
    let narrow = format!("{keys}\nview_memory: 1B");
    let config = store(&folder, &narrow, &[&chain[1..2], &chain[2..]]).await;
    let server = folder.run(&config).await;
    assert_eq!(server.listed("all").await["status"], "stopped");
    let left = async || server.rows("SELECT slot FROM blocks").await.len();
    eventually("retention", async || (left().await == 1).then_some(())).await;
    server.kill().await;
    let server = folder.run(&(Geyser::start().await.source() + keys)).await;
    assert_eq!(server.get("/views/all").await["rows"], json!([{"first": chain[2].meta.slot}]));
}
