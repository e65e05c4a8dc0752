//! The files source.

use prost::Message;
use serde_json::json;
use yellowstone_grpc_proto::prelude::SubscribeUpdate;

use crate::support::get_block::{Encoding, answer};
use crate::support::{Folder, Geyser, assert_same, blocks, gzip, simulator};

const FROM_FILES: &str = "sources:\n  disk: {files: blocks}\n";

fn capture(updates: impl IntoIterator<Item = SubscribeUpdate>) -> Vec<u8> {
    updates.into_iter().flat_map(|update| update.encode_length_delimited_to_vec()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_7_every_encoding_gives_the_rows_that_geyser_gives() {
    let chain = blocks(1, 4, 30);
    let last = chain[3].meta.slot;
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&geyser.source()).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", last).await;
    let expected = server.all_rows("true").await;
    assert_eq!(server.rows("SELECT DISTINCT version FROM transactions").await.len(), 3);

    for encoding in [Encoding::Json, Encoding::JsonParsed] {
        let folder = Folder::new();
        let [bare, wrapped, gzipped, windows] =
            [0, 1, 2, 3].map(|n| (chain[n].meta.slot, answer(&chain[n], encoding)));
        folder.write(&format!("blocks/{}.json", bare.0), bare.1.to_string());
        let envelope = json!({"jsonrpc": "2.0", "result": wrapped.1, "id": 1});
        folder.write(
            &format!("blocks/2027-01/slot_{} (1).JSON", wrapped.0),
            format!("\u{feff}{envelope:#}\r\n"),
        );
        folder.write(&format!("blocks/{}.json.gz", gzipped.0), gzip(gzipped.1.to_string()));
        let utf16: Vec<u8> =
            format!("\u{feff}{}", windows.1).encode_utf16().flat_map(u16::to_le_bytes).collect();
        folder.write(&format!("blocks/{}.json", windows.0), utf16);
        folder.write("blocks/notes.txt", "not a block");
        let server = folder.run(FROM_FILES).await;
        assert_eq!(server.reach("/finalized", last).await["sources"][0]["errors"], 0);
        assert_same(&server.all_rows("true").await, &expected, &format!("{encoding:?}"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_capture_gives_its_lasting_blocks_and_none_of_its_dead_forks() {
    let mut simulator = simulator(2, 2, 0.3);
    let steps: Vec<_> = (0..90).map(|_| simulator.step()).collect();
    let expected: Vec<_> =
        steps.iter().map(|step| json!({"blockhash": step.block.meta.blockhash})).collect();
    let with_notices = capture(steps.iter().flat_map(|step| step.updates.clone()));
    let without = capture(
        steps
            .iter()
            .flat_map(|step| step.abandoned.iter().chain([&step.block]))
            .flat_map(|block| block.contents()),
    );
    for (name, bytes) in [("blocks/a.geyser.gz", gzip(with_notices)), ("blocks/a.geyser", without)]
    {
        let folder = Folder::new();
        folder.write(name, bytes);
        let server = folder.run(FROM_FILES).await;
        assert_eq!(server.reach("/finalized", steps[89].block.meta.slot).await["gaps"], json!([]));
        assert_same(
            &server.rows("SELECT blockhash FROM blocks ORDER BY slot").await,
            &expected,
            name,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_a_bad_file_leaves_a_gap_that_a_later_run_fills() {
    let (folder, chain) = (Folder::new(), blocks(3, 3, 4));
    let name = |n: usize| format!("blocks/{}.json", chain[n].meta.slot);
    let text = |n: usize| answer(&chain[n], Encoding::Json).to_string();
    (0..3).for_each(|n| {
        folder.write(&name(n), if n == 1 { text(n)[..500].to_owned() } else { text(n) })
    });
    let mut server = folder.run(FROM_FILES).await;
    let status = server.reach("/finalized", chain[2].meta.slot).await;
    assert_eq!(status["gaps"], json!([[chain[0].meta.slot + 1, chain[1].meta.slot]]));
    let error = status["sources"][0]["last_error"].as_str().unwrap();
    assert!(error.contains(&name(1)) && error.contains("line 1 column 500"), "{error}");
    server.terminate().await;

    folder.write(&name(1), text(1));
    let server = folder.run(FROM_FILES).await;
    server.reach("/gaps", json!([])).await;
    assert_eq!(server.rows("SELECT count(*) AS n FROM blocks").await, [json!({"n": 3})]);
    let view = server.get("/views/program_activity").await;
    assert_same(
        view["rows"].as_array().unwrap(),
        &crate::support::reference::program_activity(&chain),
        "the view",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_cannot_be_read_is_named_with_the_cause() {
    let (folder, block) = (Folder::new(), blocks(4, 1, 2).remove(0));
    let (good, slot) = (answer(&block, Encoding::Json), block.meta.slot);
    let changed = |key: &str, value| {
        let mut changed = good.clone();
        changed[key] = value;
        changed.to_string().into_bytes()
    };
    let named = format!("{slot}.json");
    for (name, bytes, cause) in [
        ("block.json", good.to_string().into_bytes(), format!("so it may be {slot}.json")),
        (
            &named,
            br#"{"jsonrpc":"2.0","error":{"code":-32007,"message":"skipped"}}"#.to_vec(),
            "-32007".into(),
        ),
        (
            &named,
            br#"{"jsonrpc":"2.0","result":null}"#.to_vec(),
            "`blockhash` is missing or null".into(),
        ),
        (&named, changed("transactions", json!(null)), "transactionDetails".into()),
        (
            &named,
            changed("transactions", json!([{"transaction": {"accountKeys": []}}])),
            "transactionDetails".into(),
        ),
        (
            &named,
            changed("parentSlot", json!("x")),
            "invalid type: string \"x\", expected u64 at line 1".into(),
        ),
        (&named, gzip(good.to_string())[..100].to_vec(), "stream".into()),
        ("a.geyser", capture(block.contents())[..50].to_vec(), "message 1 is cut short".into()),
        ("a.geyser", capture([block.block_meta()]), "it holds no whole block".into()),
    ] {
        folder.write(name, bytes);
        let said = folder.refusal(&["run", "--port", "0", "--files", name]).await;
        assert!(said.contains(&format!("cannot read {name}")) && said.contains(&cause), "{said}");
    }
    assert!(
        folder
            .refusal(&["run", "--files", "absent"])
            .await
            .contains("cannot read absent: No such file")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_5_odd_transactions_in_a_file_are_kept() {
    let (folder, mut block) = (Folder::new(), blocks(5, 1, 30).remove(0));
    block
        .transactions
        .retain(|info| !info.transaction.as_ref().unwrap().message.as_ref().unwrap().versioned);
    block.transactions.truncate(3);
    let mut file = answer(&block, Encoding::JsonParsed);
    file["transactions"][0]["transaction"]["message"]["recentBlockhash"] = json!("0");
    file["transactions"][1]["meta"] = json!(null);
    let call = &mut file["transactions"][2]["transaction"]["message"]["instructions"][0];
    *call =
        json!({"programId": call["programId"], "parsed": {"type": "somethingElse", "info": {}}});
    folder.write(&format!("blocks/{}.json", block.meta.slot), file.to_string());
    let server = folder.run(FROM_FILES).await;
    server.reach("/finalized", block.meta.slot).await;

    let sql = "SELECT malformed, signature IS NOT NULL AS signed, fee IS NULL AS unknown FROM transactions ORDER BY tx_index";
    let expected = [
        json!({"malformed": "its JSON is not that of a transaction", "signed": true, "unknown": true}),
        json!({"malformed": "the status meta is missing", "signed": true, "unknown": true}),
        json!({"malformed": null, "signed": true, "unknown": false}),
    ];
    assert_eq!(server.rows(sql).await, expected);
    assert_eq!(
        server.rows("SELECT tx_index, ordinal FROM instructions WHERE data IS NULL").await,
        [json!({"tx_index": 2, "ordinal": 0})]
    );
}
