//! `extract` and `stream`.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::etl::{read, words};
use crate::support::{Folder, Node, Spoiled, assert_same, eventually, spaced};

fn asked_whole(node: &Node) -> Vec<u64> {
    let calls = node
        .calls()
        .into_iter()
        .filter(|(_, call)| call["params"][1]["transactionDetails"] == "full");
    calls.map(|(_, call)| call["params"][0].as_u64().unwrap()).collect()
}

fn without_paths(rows: Vec<Value>) -> Vec<Value> {
    let rows = rows.into_iter().update(|row| row["path"] = Value::Null);
    rows.sorted_by_key(|row| row["signature"].to_string()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_slot_that_the_node_lacks_is_an_error_and_a_second_run_adds_just_that() {
    let (chain, folder) = (spaced(5, 2), Folder::new());
    let (node, lacked) = (Node::start(&chain).await, chain[2].meta.slot);
    let range = format!("--endpoint {} --start 500_000_008 --end 500_000_000", node.url);
    let extract = format!("extract blocks {range} --slots_per_dir 4 --encoding base64");
    let stream = format!("stream new/tables {range} --tasks transactions Blocks");
    node.spoil(move |_, slot| {
        (slot == Some(lacked)).then_some(Spoiled::Error(-32009, "missing at hush-path"))
    });
    for line in [&extract, &stream] {
        let said = folder.refusal(&words(line)).await;
        assert!(
            said.contains(&format!("{lacked}: no later block shows that it was skipped")),
            "{said}"
        );
        assert!(said.contains("9 slots in") && !said.contains("hush"), "{said}");
    }
    node.spoil(|_, _| None);
    let before = asked_whole(&node).len();
    for line in [&extract, &stream, &stream] {
        folder.output(&words(line)).await;
    }
    let with_blocks = asked_whole(&node).split_off(before).into_iter().filter(|slot| slot % 2 == 0);
    assert_eq!(with_blocks.collect_vec(), [lacked; 2]);
    assert!(folder.path("blocks/500000004/500000006.json.gz").exists());

    folder.output(&words("load --tasks transactions --blocks_dir blocks --destination_dir out --destination_format csv")).await;
    let [loaded, streamed, errors] = read(
        &folder,
        [
            "out_transactions.csv",
            "new/tables/500000000_transactions.csv",
            "new/tables/500000000_errors.csv",
        ],
    )
    .await;
    assert_eq!(loaded.len(), chain.iter().map(|block| block.transactions.len()).sum::<usize>());
    assert_same(&without_paths(streamed), &without_paths(loaded), "streamed and loaded");
    std::fs::remove_file(folder.path("new/tables/500000000_blocks.csv")).unwrap();
    folder.output(&words(&stream)).await;
    assert!(!folder.path("new/tables/500000000_blocks.csv").exists(), "it was finished");
    assert!(errors.iter().any(|row| row["name"] == "process_block" && row["block"] == lacked));
    assert!(
        folder
            .refusal(&words(&stream.replace(" Blocks", "")))
            .await
            .contains("--tasks blocks transactions")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_follows_the_tip_and_after_a_kill_has_each_block_once() {
    let (chain, folder) = (spaced(5, 2), Folder::new());
    let node = Node::start(&chain[..2]).await;
    let line = format!("stream out --endpoint {} --tasks blocks", node.url);
    for (known, last) in [(2, 3), (3, 5)] {
        node.finalize(&chain[known..last - 1]).await;
        let mut child = folder.command(&words(&line)).spawn().unwrap();
        let has = async |at: usize| {
            let text =
                async || std::fs::read_to_string(folder.path("out/500000000_blocks.csv")).ok();
            let check =
                async || text().await.filter(|text| text.contains(&chain[at].meta.blockhash));
            eventually("a block's row", check).await
        };
        has(last - 2).await;
        node.finalize(&chain[last - 1..last]).await;
        has(last - 1).await;
        child.kill().await.unwrap();
    }
    let [rows] = read(&folder, ["out/500000000_blocks.csv"]).await;
    assert!(
        rows.iter()
            .map(|row| row["path"].clone())
            .eq(chain[1..].iter().map(|it| json!(it.meta.slot))),
        "{rows:?}"
    );
}
