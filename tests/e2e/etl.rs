//! `load`, whose tables DuckDB reads.

use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use crate::account_routes::{emptied, shown};
use crate::mainnet::data;
use crate::support::actions::list;
use crate::support::get_block::{Encoding, answer};
use crate::support::script::{Script, bytes, key};
use crate::support::{Folder, assert_same, base58, blocks, eventually, gzip};

const LOAD: &str = "load --tasks ALL --temp_dir spill --blocks_dir blocks";

/// The rows of some tables in a folder.
pub async fn read<const N: usize>(folder: &Folder, names: [&str; N]) -> [Vec<Value>; N] {
    let python = std::env::var("SLOTFLOW_TEST_PYTHON")
        .expect("this test needs DuckDB: run it with tests/run");
    let mut command = tokio::process::Command::new(python);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/read-table"));
    let output = command.args(names.map(|name| folder.path(name))).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Vec<_>>(&output.stdout).unwrap().try_into().unwrap()
}

pub fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn file_of(block: &SimulatedBlock) -> (String, Vec<u8>) {
    let whole = json!({"jsonrpc": "2.0", "result": answer(block, Encoding::JsonParsed), "id": 1});
    (
        format!("blocks/{}/{}.json.gz", block.meta.slot / 2 * 2, block.meta.slot),
        gzip(whole.to_string()),
    )
}

fn archive(chain: &[SimulatedBlock]) -> Folder {
    let folder = Folder::new();
    chain.iter().map(file_of).for_each(|(name, bytes)| folder.write(&name, bytes));
    folder
}

fn sum<'a>(rows: impl IntoIterator<Item = &'a Value>, column: &str) -> i64 {
    rows.into_iter().map(|row| row[column].as_i64().unwrap()).sum()
}

#[tokio::test(flavor = "multi_thread")]
async fn mainnet_blocks_give_the_figures_of_solana_etl_as_corrected() {
    let Some(data) = data() else { return };
    let (folder, names) = (Folder::new(), ["110130000.json.gz", "110360000.json.gz"]);
    let (mut moved_by_rent, mut paid) = (Vec::new(), Vec::new());
    for name in names {
        let path = data.join("blocks").join(name);
        folder.write(&format!("blocks/{}/{name}", &name[..9]), std::fs::read(&path).unwrap());
        let file: Value =
            serde_json::from_reader(slotflow_sources::files::open(&path).unwrap()).unwrap();
        let successful =
            list(&file["result"]["transactions"]).iter().filter(|it| it["meta"]["err"].is_null());
        let count = |entry: &Value| {
            let text = entry.to_string();
            ["createAccount", "createAccountWithSeed", "closeAccount"]
                .map(|kind| text.matches(&format!(r#""type":"{kind}""#)).count())
        };
        moved_by_rent.push(successful.clone().flat_map(count).sum::<usize>());
        let calls = successful.flat_map(|entry| {
            let inner = list(&entry["meta"]["innerInstructions"])
                .iter()
                .flat_map(|it| list(&it["instructions"]));
            list(&entry["transaction"]["message"]["instructions"]).iter().chain(inner)
        });
        let calls =
            calls.filter(|it| it["program"] == "system" && it["parsed"]["type"] == "transfer");
        paid.push(calls.map(|it| it["parsed"]["info"].clone()).collect_vec());
    }
    folder.output(&words(&format!("{LOAD} --destination_dir out --destination_format CSV"))).await;
    let [blocks, transactions, transfers, errors] = read(
        &folder,
        ["out_blocks.csv", "out_transactions.csv", "out_transfers.csv", "out_errors.csv"],
    )
    .await;
    assert_eq!(errors, Vec::<Value>::new());
    assert_eq!(
        blocks.iter().map(crate::support::script::line).collect_vec(),
        [
            "1638693800 7FRPQq2kvN5NWudpiHstcpQnxEDFeDBJN54sU1TeTF9t 110130000.json.gz 3439 \
             3185 2531 19 3166 16000000 -149885890118570 25 3363 172 254 146 0 254 1420000 -1420000 11 522 64",
            "1638825228 Dts3MwZrz3DdABfEMtCnEPV8mcGiqvdwEW53YcpuVCEF 110360000.json.gz 4435 \
             3718 2883 8 3710 18665000 -165993315 24 2967 80 717 389 0 717 3595000 -3595000 9 861 25",
        ]
    );
    let expected = [
        (
            [4210, 18599, 227, -149885891538570, 149885874118570],
            321,
            (73 + 1, 161289048760401 + 435000000000),
        ),
        (
            [4718, 21985, 92, -169588315, 147328315],
            180,
            (14 + 2, 87012932984 + 1011000000000 + 149534764),
        ),
    ];
    for ((name, by_rent), (sums, of_sol, of_tokens)) in
        names.iter().zip(moved_by_rent).zip(expected)
    {
        let own = transactions.iter().filter(|row| row["path"] == *name);
        let columns = ["numInstructions", "numAccounts", "numMints", "lamportsOut", "lamportsIn"];
        assert_eq!(columns.map(|column| sum(own.clone(), column)), sums);
        let (sol, tokens): (Vec<_>, Vec<_>) = transfers
            .iter()
            .filter(|row| row["path"] == *name)
            .partition(|row| row["mint"] == "sol");
        assert_eq!(
            (sol.len(), (tokens.len(), sum(tokens, "value"))),
            (of_sol + by_rent, of_tokens)
        );
    }
    assert_eq!(paid.iter().map(|all| sum(all, "lamports")).collect_vec(), [18801735953, 151795252]);
    let mut rows = transfers.iter().map(|row| shown(row, "source destination value")).counts();
    for info in paid.concat() {
        let left = rows.get_mut(&shown(&info, "source destination lamports")).unwrap();
        *left = left.checked_sub(1).unwrap();
    }
    let mint =
        transactions.iter().find(|row| row["signature"].as_str().unwrap().starts_with("2XMqtpXp"));
    let figures = shown(mint.unwrap(), "fee numInstructions numAccounts lamportsOut lamportsIn");
    assert_eq!(figures, "10000 21 14 -11981200 11971200");
    let swap = transactions
        .iter()
        .find(|row| row["signature"].as_str().unwrap().starts_with("44DLZ5ez"))
        .unwrap();
    let cell = |name: &str| serde_json::from_str::<Value>(swap[name].as_str().unwrap()).unwrap();
    assert_eq!(
        ["SYSVAR", "PROGRAM", "TOKEN", "COIN"]
            .map(|kind| list(&cell("accountsByType")[kind]).len()),
        [0, 3, 9, 15]
    );
    assert_eq!(cell("tokensOut")["EWS2ATMt5fQk89NWLJYNRmGaNoji8MhFZkUB4DiWCCcz"], -4863.519055);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_format_has_the_same_exact_rows() {
    let mut chain = blocks(1, 4, 5);
    chain[0] = emptied(chain[0].clone());
    let create = bytes![[0; 4], 900u64.to_le_bytes(), 165u64.to_le_bytes(), key("token")];
    let script = (Script::new()
        .call("system payer temp", create)
        .call("token22 temp coin", bytes![[18], key("alice")]))
    .amount("token22 temp temp alice", &[3], u64::MAX)
    .call("token22 temp payer alice", [9])
    .checked("token a coin b alice", 9_007_199_254_740_993)
    .holds("a coin alice", 9_007_199_254_740_993, 0)
    .holds("b coin bob", -1, 9_007_199_254_740_993);
    (0..130).fold(script, |script, _| script.call("app", [])).add_to(&mut chain[0]);
    let folder = archive(&chain);
    folder.write("blocks/notes.txt", "a stray file");
    folder.write("blocks/copies/500000001.json.gz", file_of(&chain[1]).1);
    folder.write("b_transfers/mine.txt", "");
    std::fs::rename(folder.path("blocks/500000002"), folder.path("elsewhere")).unwrap();
    std::os::unix::fs::symlink(folder.path("elsewhere"), folder.path("blocks/500000002")).unwrap();
    for (name, format) in [("a/", "csv"), ("b", "parquet"), ("c", "graph")] {
        folder
            .output(&words(&format!(
                "{LOAD} --destination_dir {name} --destination_format {format}"
            )))
            .await;
    }
    let [from_csv, transactions, transfers, errors, nodes, edges] = read(
        &folder,
        [
            "a_transactions.csv",
            "b_transactions",
            "b_transfers",
            "b_errors",
            "c_nodes.csv",
            "c_edges.csv",
        ],
    )
    .await;
    assert!(folder.path("b_transfers.old/mine.txt").exists());
    assert_same(&from_csv, &transactions, "CSV and Parquet");
    let signatures =
        chain.iter().flat_map(|block| &block.transactions).map(|it| json!(base58(&it.signature)));
    assert!(
        transactions.iter().map(|row| row["signature"].clone()).eq(signatures) && errors.is_empty()
    );
    assert_eq!(
        shown(&transactions[0], "isSuccessful numInstructions mints tokensOut tokensIn"),
        r#"true 135 ["coin"] {"coin": -9007199254.740993} {"coin": 9007199254.740993}"#
    );
    assert_eq!(
        transfers[..4]
            .iter()
            .map(|row| shown(row, "source destination mint value scale"))
            .collect_vec(),
        [
            "payer temp sol 900 9",
            "temp payer sol 900 9",
            "temp temp coin 18446744073709551615 6",
            "a b coin 9007199254740993 6"
        ]
    );
    let text = std::fs::read_to_string(folder.path("a_transactions.csv")).unwrap();
    assert!(
        text.starts_with("time,signature,fee,isSuccessful,numInstructions,programs,")
            && text.contains(",True,135,")
    );

    let ends = |rows: &[Value], names: [&str; 2]| {
        rows.iter().flat_map(|row| names.map(|it| row[it].to_string())).collect_vec()
    };
    let accounts = ends(&edges, [":START_ID", ":END_ID"]);
    assert_eq!(accounts, ends(&transfers, ["source", "destination"]));
    assert!(
        nodes.iter().map(|node| node["address:ID"].to_string()).eq(accounts.into_iter().unique())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_cannot_be_read_is_a_row_of_errors_and_fails_the_run_until_it_is_mended() {
    let chain = blocks(2, 4, 3);
    let (folder, (name, bytes)) = (archive(&chain), file_of(&chain[3]));
    folder.write(&name, &bytes[..bytes.len() / 2]);
    folder.write("blocks/500000002/=1+1.json", "{}");
    let line = format!("{LOAD} --destination_dir out --destination_format csv --keep_subdirs");
    assert!(folder.refusal(&words(&line)).await.contains("2 with errors"));
    let [whole, rest, errors] = read(
        &folder,
        ["out/500000000_blocks.csv", "out/500000002_blocks.csv", "out/500000002_errors.csv"],
    )
    .await;
    assert_eq!((whole.len(), rest.len()), (2, 1));
    assert_eq!(
        errors.iter().map(|row| shown(row, "name block")).collect_vec(),
        ["json_to_blocks '=1+1.json", "json_to_blocks 500000003.json.gz"]
    );
    folder.write(&name, bytes);
    std::fs::remove_file(folder.path("blocks/500000002/=1+1.json")).unwrap();
    folder.output(&words(&line)).await;
    let [rest, errors] =
        read(&folder, ["out/500000002_blocks.csv", "out/500000002_errors.csv"]).await;
    assert_eq!((rest.len(), errors.len()), (2, 0));
}

async fn goes_on_after_a_kill(format: &str, table: &str) {
    let chain = blocks(3, 6, 3);
    let (folder, files) = (archive(&chain), chain.iter().map(file_of).collect_vec());
    let line =
        |name: &str| format!("{LOAD} --destination_dir {name} --destination_format {format}");
    folder.output(&words(&line("whole"))).await;
    // A pipe holds it up: at the second file until a mark is due, and at the fifth for good.
    for at in [1, 4] {
        std::fs::remove_file(folder.path(&files[at].0)).unwrap();
        assert!(
            std::process::Command::new("mkfifo")
                .arg(folder.path(&files[at].0))
                .status()
                .unwrap()
                .success()
        );
    }
    let mut child = folder.command(&words(&line("out"))).spawn().unwrap();
    let record = async || std::fs::read_to_string(folder.path(".out.progress.json")).ok();
    eventually("it to begin", record).await;
    assert!(folder.refusal(&words(&line("out"))).await.contains("another run"));
    tokio::time::sleep(Duration::from_secs(6)).await;
    tokio::fs::write(folder.path(&files[1].0), &files[1].1).await.unwrap();
    eventually("a mark", async || record().await.filter(|text| !text.contains(r#""marks":[]"#)))
        .await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    child.kill().await.unwrap();
    assert!(!folder.path(format!("out_{table}")).exists());

    // Nothing writes to the first pipe again, so this ends only if that file is not read twice.
    let feed = tokio::fs::write(folder.path(&files[4].0), &files[4].1);
    let (again, line) = (format!("out_{table}"), line("out"));
    let arguments = words(&line);
    tokio::join!(folder.output(&arguments), feed).1.unwrap();
    let [resumed, whole] = read(&folder, [&again, &format!("whole_{table}")]).await;
    assert_same(&resumed, &whole, format);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_load_that_is_killed_shows_nothing_and_goes_on_where_it_was() {
    tokio::join!(
        goes_on_after_a_kill("csv", "transactions.csv"),
        goes_on_after_a_kill("parquet", "transactions")
    );
}
