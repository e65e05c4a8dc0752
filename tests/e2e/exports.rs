//! What is in an export's file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use crate::access::IDLE;
use crate::support::exports::Export;
use crate::support::get_block::{Encoding, answer};
use crate::support::{Backend, Folder, Geyser, Server, assert_same, blocks};

const RECORDS: &str = "SELECT signature, block_time, protocol_name, fee, instruction_type \
    FROM analytics.transactions ORDER BY slot, tx_index, ordinal";

/// A server whose store has some of a chain, and whose journal may have the rest.
async fn serving(store: &str, chain: &[SimulatedBlock]) -> (Server, Geyser, Folder) {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + store)).await;
    for part in chain.chunks(chain.len() * 3 / 4) {
        geyser.finalize(part).await;
        let pointer = if part.len() > chain.len() / 2 { "/store/committed" } else { "/finalized" };
        server.reach(pointer, part[part.len() - 1].meta.slot).await;
    }
    (server, geyser, folder)
}

async fn dataset(server: &Server, config: Value) -> Export {
    let query = "mutation ($config: ExportConfig!) { exportDataset(config: $config) { id } }";
    let (status, reply) = server.graphql(query, json!({"config": config})).await;
    assert_eq!(status, 200, "{reply}");
    server.completed(&reply["data"]["exportDataset"]).await
}

fn texts<'r>(rows: impl IntoIterator<Item = &'r Value>, column: &str) -> Vec<&'r str> {
    rows.into_iter().map(|row| row[column].as_str().unwrap()).collect()
}

fn of_split<'r>(rows: &'r [Value], split: &str) -> Vec<&'r Value> {
    rows.iter().filter(|row| row["split"] == split).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_format_has_the_rows_of_its_query_and_both_stores_give_the_same_bytes() {
    let (chain, mut files) = (blocks(1, 48, 16), Vec::new());
    let scan =
        "SELECT signature, ordinal, program_id, account_count + 1 > 3 AS wide FROM instructions";
    let joined = "SELECT i.signature, ordinal, fee_payer FROM instructions i JOIN transactions t USING (slot, tx_index)";
    let tied = "SELECT slot, fee_payer FROM transactions ORDER BY slot DESC";
    for backend in Backend::BOTH {
        let (server, ..) = &serving(&backend.store(), &chain).await;
        for (sql, order, formats) in [
            (scan, " ORDER BY slot, tx_index, ordinal", &["parquet", "csv", "JSONL"][..]),
            (joined, " ORDER BY 1, 2, 3", &["parquet"]),
            (tied, ", fee_payer", &["jsonl"]),
            (
                "SELECT program_id, count(*) AS n FROM instructions GROUP BY 1",
                " ORDER BY 1",
                &["csv"],
            ),
            ("SELECT program_id FROM views.program_activity", " ORDER BY 1", &["parquet"]),
            ("SELECT signature FROM transactions WHERE slot < 5", "", &["parquet", "csv"]),
        ] {
            let expected = server.rows(&format!("{sql}{order}")).await;
            assert!(sql != scan || expected.len() > 4096, "it takes more than one batch");
            for format in formats {
                let export = server.export(json!({"sql": sql, "format": format})).await;
                assert_same(&export.rows().await, &expected, &format!("{sql} as {format}"));
                assert_eq!(export.job["slot"], chain[47].meta.slot);
                let digest = ring::digest::digest(&ring::digest::SHA256, &export.bytes);
                assert_eq!(export.manifest["sha256"], hex::encode(digest));
                files.push(hex::encode(digest));
            }
        }
        let everything = json!({"sql": "SELECT * FROM transactions", "format": "csv"});
        assert_eq!(
            server.export(everything).await.rows().await.len(),
            chain.iter().map(|it| it.transactions.len()).sum::<usize>()
        );
    }
    assert_eq!(files[..files.len() / 2], files[files.len() / 2..]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_training_set_is_sampled_split_by_time_and_fitted_to_its_training_split() {
    let chain = blocks(2, 84, 12);
    let (server, geyser, _folder) = serving("", &chain[..80]).await;
    let (all, columns) = (
        server.rows(RECORDS).await,
        ["signature", "block_time", "protocol_name", "fee", "instruction_type"],
    );
    let mut config = json!({
        "format": "PARQUET", "filters": {}, "columns": columns, "sampling": {"strategy": "RANDOM", "rate": 0.5},
    });
    let sample = dataset(&server, config.clone()).await.rows().await;
    let taken = BTreeSet::from_iter(texts(&sample, "signature"));
    let whole = all.iter().filter(|row| taken.contains(row["signature"].as_str().unwrap()));
    assert_same(&sample, &whole.cloned().collect_vec(), "whole transactions");
    assert!((0.42..0.58).contains(&(sample.len() as f64 / all.len() as f64)));

    config["splits"] = json!({"train": 0.5, "test": 0.25, "val": 0.25, "embargo": 2});
    config["preprocessing"] =
        json!({"normalize": ["fee", "block_time"], "oneHotEncode": ["instruction_type"]});
    let export = dataset(&server, config.clone()).await;
    let time = |row: &Value| row["block_time"].as_i64().unwrap();
    let [train_end, val_end] =
        [0.5, 0.75].map(|share| time(&sample[(sample.len() as f64 * share).round() as usize - 1]));
    let train = sample.iter().filter(|row| time(row) <= train_end).collect_vec();
    let types = BTreeSet::from_iter(texts(train.iter().copied(), "instruction_type"));
    let span = |column: &str| {
        train.iter().map(|row| row[column].as_f64().unwrap()).minmax().into_option().unwrap()
    };
    let expected = sample.iter().filter_map(|row| {
        let mut new = json!({"signature": row["signature"], "protocol_name": row["protocol_name"]});
        new["split"] = match time(row) {
            time if time <= train_end => "train",
            time if (train_end + 3..=val_end).contains(&time) => "val",
            time if time > val_end + 2 => "test",
            _ => return None,
        }
        .into();
        for column in ["fee", "block_time"] {
            let (min, max) = span(column);
            new[column] = rounded(&json!((row[column].as_f64().unwrap() - min) / (max - min)));
        }
        for name in &types {
            new[format!("instruction_type_{name}")] =
                u8::from(row["instruction_type"] == *name).into();
        }
        Some(new)
    });
    let (expected, mut rows) = (expected.collect_vec(), export.rows().await);
    for (row, column) in (0..rows.len()).cartesian_product(["fee", "block_time"]) {
        rows[row][column] = rounded(&rows[row][column]);
    }
    assert_same(&rows, &expected, "the training set");
    assert!(
        of_split(&rows, "val").len() > 10
            && of_split(&rows, "test")[0]["block_time"].as_f64() > Some(1.0)
    );
    let manifest = &export.manifest;
    assert_eq!(
        manifest["fitted"]["normalize"]["fee"],
        json!({"min": span("fee").0, "max": span("fee").1})
    );
    assert_eq!(manifest["fitted"]["oneHotEncode"]["instruction_type"], json!(types));
    assert_eq!(
        manifest["splits"]["train"],
        json!({"rows": train.len(), "times": [time(&sample[0]), train_end]})
    );
    assert_eq!(manifest["splits"]["embargoed"], sample.len() - rows.len());

    let grouped = json!({"sql": "SELECT fee_payer, count(*) AS n FROM transactions GROUP BY 1", "sampling": {"rate": 0.5}});
    let grouped = server.export(grouped).await;
    geyser.finalize(&chain[80..]).await;
    server.reach("/finalized", chain[83].meta.slot).await;
    for earlier in [&export, &grouped] {
        assert!(server.export(earlier.manifest["request"].clone()).await.bytes == earlier.bytes);
    }
    assert!(dataset(&server, config).await.bytes != export.bytes, "the chain has grown");
    let mut reseeded = manifest["request"].clone();
    reseeded["seed"] = 1.into();
    assert!(server.export(reseeded).await.bytes != export.bytes);
}

fn rounded(number: &Value) -> Value {
    json!((number.as_f64().unwrap() * 1e9).round() / 1e9)
}

#[tokio::test(flavor = "multi_thread")]
async fn strata_keep_their_share_and_a_split_by_hash_keeps_each_wallet_together() {
    let (server, ..) = &serving("", &blocks(3, 40, 25)).await;
    let all = server.rows(RECORDS).await;
    let sampling = json!({"strategy": "STRATIFIED", "rate": 0.3});
    let config = json!({"format": "JSONL", "filters": {}, "columns": ["protocol_name"], "sampling": sampling});
    let sample = dataset(server, config).await.rows().await;
    let taken = texts(&sample, "protocol_name").into_iter().counts();
    for (protocol, count) in texts(&all, "protocol_name").into_iter().counts() {
        let own = taken.get(protocol).copied().unwrap_or(0);
        assert!((own as f64 - count as f64 * 0.3).abs() < 1.31, "{protocol}: {own} of {count}");
    }

    let request = json!({
        "sql": "SELECT fee_payer FROM transactions", "sampling": {"rate": 0.5, "column": "fee_payer"},
        "splits": {"train": 0.6, "by": "hash", "column": "fee_payer"},
    });
    let rows = server.export(request).await.rows().await;
    let [train, val, test] = ["train", "val", "test"]
        .map(|split| BTreeSet::from_iter(texts(of_split(&rows, split), "fee_payer")));
    assert!(train.is_disjoint(&test) && val.is_empty());
    assert!((0.5..0.7).contains(&(train.len() as f64 / (train.len() + test.len()) as f64)));

    // Rows that are equal are still drawn one transaction at a time.
    let alike = json!({"sql": "SELECT 1 AS one FROM transactions", "sampling": {"rate": 0.5}});
    assert!((440..560).contains(&server.export(alike).await.rows().await.len()));
    let sql = format!("SELECT unnest({:?}) AS n", Vec::from_iter(0..1000));
    let nearly_all =
        server.export(json!({"sql": sql, "splits": {"train": 0.999, "column": "n"}})).await;
    assert_eq!(nearly_all.manifest["splits"]["test"], json!({"rows": 1, "times": [999, 999]}));
    let tied = "SELECT 0 AS rank, slot, signature FROM transactions ORDER BY rank LIMIT 30";
    let first =
        server.rows("SELECT signature FROM transactions ORDER BY slot, signature LIMIT 30").await;
    let rows = server
        .export(json!({"sql": tied, "splits": {"train": 0.5, "column": "slot"}}))
        .await
        .rows()
        .await;
    assert_eq!(texts(&rows, "signature"), texts(&first, "signature"));
    let by_fee =
        json!({"sql": "SELECT fee FROM transactions", "splits": {"train": 0.5, "column": "fee"}});
    let rows = server.export(by_fee).await.rows().await;
    let fees = |split| of_split(&rows, split).into_iter().map(|row| row["fee"].as_u64().unwrap());
    assert!(
        fees("train").max().unwrap() < fees("test").min().unwrap() && fees("train").count() >= 500
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dataset_has_every_column_of_records_and_of_failed_ones() {
    let (server, ..) = &serving("", &blocks(4, 8, 20)).await;
    let list = "signature, slot, block_time, program_id, protocol_name, instruction_type, success, fee, \
        compute_units, accounts_count, date, hour, raw_data, error_message, log_messages";
    let sql = format!(
        "SELECT {list} FROM analytics.failed_transactions ORDER BY slot, tx_index, ordinal"
    );
    let mut expected = server.rows(&sql).await;
    for row in &mut expected {
        // 1970 began on a Thursday.
        row["day_of_week"] = ((row["block_time"].as_u64().unwrap() / 86_400 + 3) % 7 + 1).into();
    }
    let columns = list.split(", ").chain(["day_of_week"]).collect_vec();
    let config = json!({"format": "PARQUET", "filters": {"success": false}, "columns": columns});
    assert!(expected.iter().any(|row| row["log_messages"].is_string()));
    assert_same(&dataset(server, config).await.rows().await, &expected, "failed records");
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_an_export_names_its_gaps_and_a_repeat_leaves_out_what_has_come_since() {
    let (folder, chain) = (Folder::new(), blocks(5, 9, 5));
    let file = |block: &SimulatedBlock| {
        let answer = answer(block, Encoding::Json);
        folder.write(&format!("blocks/{}.json", block.meta.slot), answer.to_string());
    };
    chain[..3].iter().chain(&chain[5..]).for_each(file);
    let config = "sources: {all: {files: blocks}}\n";
    let mut server = folder.run(config).await;
    server.reach("/finalized", chain[8].meta.slot).await;
    let gaps = server.get("/status").await["gaps"].take();
    let mut earlier = Vec::new();
    for sql in ["SELECT slot FROM transactions", "SELECT count(*) AS n FROM transactions"] {
        let export = server.export(json!({"sql": sql})).await;
        assert_eq!((&export.job["gaps"], &export.manifest["gaps"]), (&gaps, &gaps));
        earlier.push(export);
    }
    let last = chain[8].meta.slot;
    let narrow = server
        .export(json!({"sql": format!("SELECT count(*) FROM blocks WHERE slot = {last}")}))
        .await;
    assert_eq!(narrow.manifest["request"]["slots"], json!([[last, last]]));
    let whole = json!({"sql": "SELECT slot FROM blocks", "slots": [[chain[0].meta.slot, chain[8].meta.slot]]});
    let refused = server.ended(&server.begin_export(&whole).await).await;
    assert_eq!(
        refused["error"],
        format!("slots: history lacks those from {} to {}", gaps[0][0], gaps[0][1])
    );

    server.terminate().await;
    chain[3..5].iter().for_each(file);
    let server = folder.run(config).await;
    server.reach("/gaps", json!([])).await;
    assert_eq!(server.export(whole).await.job["rowCount"], 9);
    for export in earlier {
        let again = server.export(export.manifest["request"].clone()).await;
        assert!(again.bytes == export.bytes && again.job["gaps"] == gaps);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn text_stays_text_in_a_spreadsheet_and_a_bad_request_names_its_fault() {
    let folder = Folder::new();
    let server = folder.run(IDLE).await;
    let sql =
        r#"SELECT * FROM (VALUES ('=1+1', '@x', -1), ('a,"b"', '+y', 2)) t(memo, "-name", n)"#;
    let request =
        json!({"sql": sql, "format": "csv", "preprocessing": {"oneHotEncode": ["-name"]}});
    let (export, mut text) = (server.export(request).await, String::new());
    flate2::read::MultiGzDecoder::new(&export.bytes[..]).read_to_string(&mut text).unwrap();
    assert_eq!(text, "memo,'-name_+y,'-name_@x,n\n'=1+1,0,1,-1\n\"a,\"\"b\"\"\",1,0,2\n");

    let faults: BTreeMap<String, Value> = serde_json::from_str(
        r#"{
        "sampling.rat: unknown field": {"sampling": {"rat": 1}},
        "above 0 and at most 1": {"sampling": {"rate": 10}},
        "needs a `column`": {"sampling": {"rate": 0.1, "strategy": "stratified"}},
        "format: unknown variant `xlsx`": {"format": "xlsx"},
        "add up to 1": {"splits": {"train": 70, "test": 30}},
        "some for `train`": {"splits": {"test": 1}},
        "try `by: hash`": {"splits": {"train": 0.8, "column": "fee_payer"}},
        "goes with a split by time": {"splits": {"train": 0.8, "by": "hash", "embargo": 5}},
        "there are fee, fee_payer": {"columns": ["Fee"]},
        "is of the type Utf8": {"preprocessing": {"normalize": ["fee_payer"]}},
        "not among `columns`": {"columns": ["fee"], "preprocessing": {"oneHotEncode": ["fee_payer"]}},
        "no column \"block_time\"": {"sql": "SELECT count(*) FROM blocks", "splits": {"train": 0.8}},
        "only as it is now": {"sql": "SELECT * FROM views.program_activity", "slots": []},
        "DDL": {"sql": "DROP TABLE blocks"},
        "nowhere": {"sql": "SELECT * FROM nowhere"}
    }"#,
    )
    .unwrap();
    for (words, mut request) in faults {
        request["sql"] =
            request.get("sql").cloned().unwrap_or("SELECT fee, fee_payer FROM transactions".into());
        let (status, reply) = server.try_export(&request).await;
        assert!(
            status == 400 && reply["error"].as_str().unwrap().contains(&words),
            "{request}: {reply}"
        );
    }
    let clash = json!({"sql": "SELECT 1 AS split", "splits": {"train": 1, "column": "split"}});
    let job = server.ended(&server.begin_export(&clash).await).await;
    assert_eq!(
        (&job["status"], &job["error"]),
        (&json!("FAILED"), &json!("two columns would be called \"split\": rename one"))
    );
    let twice = r#"mutation { a: cancelExport(id: "") { id } b: cancelExport(id: "") { id } }"#;
    assert_eq!(server.graphql(twice, json!({})).await.0, 400);
    let query = r#"mutation { exportDataset(config: {format: CSV, filters: {}, columns: ["1; --"]}) { id } }"#;
    let (status, reply) = server.graphql(query, json!({})).await;
    assert_eq!(
        (status, &reply["errors"][0]["extensions"]["code"]),
        (400, &json!("BAD_USER_INPUT"))
    );
}
