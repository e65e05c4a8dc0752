//! Choosing what to keep, retention, and a full disk.

use serde_json::{Value, json};
use yellowstone_grpc_proto::prelude as proto;

use crate::replay::replayed;
use crate::support::reference::{self, Items};
use crate::support::{
    Backend, ClickHouse, Folder, Geyser, Node, Server, assert_holds, assert_same, base58, blocks,
    eventually, spaced,
};

const EXCHANGE: &str = "pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA";
const ROUTER: &str = "JUP6LkbZbjS1jKKwapdHNy74zcZ3tLUZoi5QNyVTaV4";

async fn signatures(server: &Server) -> Vec<Value> {
    let rows = server.rows("SELECT signature FROM transactions ORDER BY slot, tx_index").await;
    rows.into_iter().map(|mut row| row["signature"].take()).collect()
}

async fn refusal(server: &Server, sql: &'static str) -> String {
    server.post("/sql", sql).send().await.unwrap().text().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn history_is_narrowed_while_subscribers_get_all_and_widening_tops_it_up() {
    let mut chain = blocks(2, 6, 40);
    // A wallet that only owns a token account of the transaction.
    let owner = base58([7; 32]);
    let has = |info: &proto::SubscribeUpdateTransactionInfo, key: &str| {
        Items::new(info).accounts.iter().any(|own| own == key)
    };
    let gift = chain[1].transactions.iter_mut().find(|info| {
        !has(info, EXCHANGE)
            && !has(info, ROUTER)
            && !info.meta.as_ref().unwrap().post_token_balances.is_empty()
    });
    let gift = gift.unwrap();
    gift.meta.as_mut().unwrap().post_token_balances[0].owner = owner.clone();
    let gift = gift.signature.clone();
    let kept = chain[..4].iter().flat_map(|block| &block.transactions);
    let kept =
        kept.filter(|info| (has(info, EXCHANGE) && !has(info, ROUTER)) || info.signature == gift);
    let kept: Vec<Value> = kept.map(|info| base58(&info.signature).into()).collect();
    let (first, last) = (chain[0].meta.slot, chain[3].meta.slot);
    for backend in Backend::BOTH {
        let (folder, geyser, store) = (Folder::new(), Geyser::start().await, backend.store());
        let narrow = format!(
            "{store}  keep: {{programs: [{EXCHANGE}], accounts: [{owner}]}}\n  drop: {{programs: [{ROUTER}], tables: [logs, rewards]}}\n"
        );
        let server = folder.run(&(geyser.source() + &narrow)).await;
        let mut subscriber = server.connect().await;
        subscriber.subscribe(json!({"transactions": [{}]})).await;
        geyser.finalize(&chain[..2]).await;
        server.reach("/store/committed", chain[1].meta.slot).await;
        geyser.finalize(&chain[2..4]).await;
        let sent = subscriber.until_block(last).await.len();
        assert_eq!(
            sent,
            chain[..4].iter().map(|block| block.transactions.len() + 1).sum::<usize>()
        );
        server.reach("/finalized", last).await;
        assert_same(&signatures(&server).await, &kept, "kept");
        assert!(refusal(&server, "SELECT * FROM logs").await.contains("`logs` is not kept"));
        let payloads = replayed(
            &server,
            json!({"transactions": [{}]}),
            json!({"fromSlot": first, "toSlot": last}),
        )
        .await;
        assert_eq!(
            payloads.iter().filter(|payload| payload["type"] == "transaction").count(),
            sent - 4
        );
        // The tip has every transaction, and a restart leaves only history.
        server.kill().await;
        let server = folder.run(&(geyser.source() + &narrow)).await;
        let range = json!({"fromSlot": first, "toSlot": last});
        let payloads = replayed(&server, json!({"transactions": [{}]}), range.clone()).await;
        assert_eq!(payloads[0]["type"], "partial");
        assert_eq!(
            payloads.iter().filter(|payload| payload["type"] == "transaction").count(),
            kept.len()
        );
        server.kill().await;

        let server = folder.run(&(geyser.source() + &store)).await;
        let payloads = replayed(&server, json!({"transactions": [{}]}), range).await;
        assert_eq!(
            (&payloads[0]["first"], &payloads[0]["last"], &payloads[1]["type"]),
            (&json!(first), &json!(last), &json!("end"))
        );
        server.kill().await;

        let node = Node::start(&chain).await;
        let mut server = folder.run(&format!("sources:\n{}{store}", node.source(""))).await;
        server.reach("/finalized", chain[5].meta.slot).await;
        server.reach("/gaps", json!([])).await;
        assert_holds(&server, &chain).await;
        server.terminate().await;
        assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));
        assert_holds(&folder.run(&(geyser.source() + &store)).await, &chain).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_7_votes_are_counted_and_are_stored_only_if_asked_for() {
    let mut chain = blocks(3, 2, 8);
    for block in &mut chain {
        let info = &mut block.transactions[1];
        let message = info.transaction.as_mut().unwrap().message.as_mut().unwrap();
        message.instructions.truncate(1);
        message.account_keys[message.instructions[0].program_id_index as usize] =
            slotflow_chain::addresses::VOTE.into();
        let meta = info.meta.as_mut().unwrap();
        (info.is_vote, meta.err, meta.inner_instructions, meta.log_messages) =
            (true, None, Vec::new(), Vec::new());
    }
    let (node, others) = (
        Node::start(&chain).await,
        chain.iter().map(|block| block.transactions.len() - 1).sum::<usize>(),
    );
    for (keep, votes) in [("", 0), ("store: {keep: {votes: true}}", 2)] {
        let mut results = Vec::new();
        for is_geyser in [true, false] {
            let (folder, geyser) = (Folder::new(), Geyser::start().await);
            let rpc =
                format!("sources:\n{}", node.source(&format!("start: {}", chain[0].meta.slot)));
            let server = folder.run(&(if is_geyser { geyser.source() } else { rpc } + keep)).await;
            if is_geyser {
                geyser.finalize(&chain).await;
            }
            server.reach("/finalized", chain[1].meta.slot).await;
            let counts = "SELECT count(*) FILTER (WHERE is_vote) AS votes, count(*) AS rows, (SELECT sum(vote_count) FROM blocks) AS counted FROM transactions";
            assert_eq!(
                server.rows(counts).await,
                [json!({"votes": votes, "rows": others + votes, "counted": 2})]
            );
            results.push(server.all_rows("true").await);
        }
        assert_same(&results[0], &results[1], "Geyser and RPC");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_retention_deletes_the_oldest_says_so_and_leaves_the_view_alone() {
    // About eleven hours apart, so that they fill several epochs.
    let chain = spaced(8, 200_000);
    for (backend, limit) in Backend::BOTH
        .into_iter()
        .flat_map(|backend| [(backend, "age: 1d"), (backend, "size: 300kB")])
    {
        let (folder, geyser, clickhouse) =
            (Folder::new(), Geyser::start().await, ClickHouse::new());
        let store = if let Backend::Parquet = backend {
            backend.store()
        } else {
            clickhouse.store(&clickhouse.url)
        };
        let server = folder.run(&(geyser.source() + &store)).await;
        for pair in chain.chunks(4) {
            geyser.finalize(pair).await;
            server.reach("/store/committed", pair[3].meta.slot).await;
        }
        assert_eq!(
            server.get("/status").await["first"],
            chain[0].meta.slot,
            "nothing is deleted by default"
        );
        server.kill().await;

        let config = format!("{}{store}  retention: {{{limit}}}\n", geyser.source());
        let server = folder.run(&config).await;
        let moved = async || {
            server.get("/status").await["first"]
                .as_u64()
                .filter(|&first| first > chain[0].meta.slot)
        };
        let first = eventually("retention", moved).await;
        let kept = &chain[chain.partition_point(|block| block.meta.slot < first)..];
        assert!(
            !kept.is_empty() && (limit != "age: 1d" || kept.len() == 3),
            "{backend:?} {limit} kept {}",
            kept.len()
        );
        match backend {
            Backend::Parquet => {
                let files = async || {
                    (folder.path("slotflow-data/blocks").read_dir().unwrap().count() == kept.len())
                        .then_some(())
                };
                eventually("the files to go", files).await;
            }
            Backend::ClickHouse => {
                assert_eq!(
                    clickhouse.query("SELECT count() FROM DB.blocks").await,
                    kept.len().to_string()
                );
                let rows = async || {
                    (clickhouse.query("SELECT count() < 8 FROM DB.blocks_attempts").await == "1")
                        .then_some(())
                };
                eventually("a partition to go", rows).await;
            }
        }
        server.kill().await;

        // What has expired is not taken in again.
        let server = folder.run(&config).await;
        geyser.subscribed(3).await;
        geyser.finalize(&chain).await;
        let all = kept
            .iter()
            .flat_map(|block| &block.transactions)
            .map(|info| base58(&info.signature).into());
        assert_same(&signatures(&server).await, &all.collect::<Vec<_>>(), "what is left");
        let view = server.rows("SELECT * FROM views.program_activity ORDER BY 1").await;
        assert_same(&view, &reference::program_activity(&chain), "the view");
        for (filter, gaps) in [
            ("true".into(), json!([])),
            (format!("slot >= {first}"), json!([])),
            (format!("slot >= {}", first - 5), json!([[first - 5, first - 1]])),
            ("slot < 9".into(), json!([[0, 8]])),
            ("block_time > '2026-01-01'".into(), json!([[0, first - 1]])),
            ("block_time > '2028-01-01'".into(), json!([])),
        ] {
            let answer =
                server.sql("finalized", &format!("SELECT count(*) FROM logs WHERE {filter}")).await;
            assert_eq!((&answer["first"], &answer["gaps"]), (&json!(first), &gaps), "{filter}");
        }
        assert!(folder.output(&["verify", "config.yaml"]).await.contains("0 faults, 0 gaps"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_retention_leaves_a_gap_that_may_be_recent_to_be_filled() {
    let chain = spaced(6, 200_000);
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let store = backend.store() + "  retention: {age: 1d}\n";
        let mut server = folder.run(&(geyser.source() + &store)).await;
        geyser.finalize(&[&chain[..3], &chain[5..]].concat()).await;
        let gaps = json!([[chain[2].meta.slot + 1, chain[4].meta.slot]]);
        assert_eq!(server.reach("/first", chain[2].meta.slot + 1).await["gaps"], gaps);
        server.terminate().await;
        let server = folder.run(&(geyser.source() + &store)).await;
        assert_eq!(server.get("/status").await["gaps"], gaps);
        geyser.subscribed(2).await;
        geyser.finalize(&chain[3..5]).await;
        server.reach("/gaps", json!([])).await;
        server.reach("/store/blocks_in_journal", 0).await;
        assert_eq!(server.rows("SELECT slot FROM blocks").await.len(), 3);
    }
}

/// Its own test, because it has the free space of `/dev/shm` to itself.
#[tokio::test(flavor = "multi_thread")]
async fn promise_6_on_a_full_disk_writing_stops_delivery_goes_on_and_both_recover() {
    let (folder, geyser, disk) =
        (Folder::new(), Geyser::start().await, tempfile::tempdir_in("/dev/shm").unwrap());
    let (free, _) = slotflow_sinks::Disk { folder: disk.path().into(), reserve: None }
        .free_and_reserve()
        .unwrap();
    let fill = || std::fs::write(disk.path().join("ballast"), vec![1; 32 << 20]).unwrap();
    let empty = || std::fs::remove_file(disk.path().join("ballast")).unwrap();
    let mut chain = blocks(4, 18, 2);
    let node = Node::start(&chain[..3]).await;
    let store = format!(
        "store: {{path: '{}', min_free: {}B}}",
        disk.path().join("store").display(),
        free - (16 << 20)
    );
    let server = folder.run(&format!("{}{}{store}", geyser.source(), node.source(""))).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(json!({"includeAllBlocks": true})).await;
    let is_said = async |is_full: bool| {
        let says = async || {
            (server
                .fetch("/health")
                .await
                .text()
                .await
                .unwrap()
                .contains("the disk is nearly full")
                == is_full)
                .then_some(())
        };
        eventually("health to change", says).await;
    };
    geyser.finalize(&chain[..3]).await;
    server.reach("/finalized", chain[2].meta.slot).await;

    fill();
    is_said(true).await;
    geyser.finalize(&chain[3..6]).await;
    subscriber.until_block(chain[5].meta.slot).await;
    assert_eq!(
        server.reach("/confirmed", chain[5].meta.slot).await["finalized"],
        chain[2].meta.slot
    );
    empty();
    server.reach("/finalized", chain[5].meta.slot).await;
    is_said(false).await;
    assert_holds(&server, &chain[..6]).await;

    // For longer than blocks can wait in memory. The padding is in a field that is not stored.
    fill();
    is_said(true).await;
    node.finalize(&chain[3..]).await;
    for block in &mut chain[6..] {
        let padding = proto::Reward { pubkey: "x".repeat(10 << 20), ..Default::default() };
        block.transactions[0].meta.as_mut().unwrap().rewards = vec![padding];
    }
    geyser.finalize(&chain[6..]).await;
    subscriber.until_block(chain[17].meta.slot).await;
    assert_eq!(
        server.reach("/gaps/0/0", chain[5].meta.slot + 1).await["finalized"],
        chain[5].meta.slot
    );
    empty();
    server.reach("/finalized", chain[17].meta.slot).await;
    server.reach("/gaps", json!([])).await;
    assert_holds(&server, &chain).await;
}
