//! The programs in `examples`, which `tests/run` builds.

use std::path::Path;

use serde_json::Value;
use tokio::process::Command;

use crate::support::script::{Script, bytes, key};
use crate::support::{Folder, Geyser, Server, blocks, eventually};

async fn run(example: &str, folder: &Folder, geyser: &Geyser) -> Server {
    folder.write("config.yaml", format!("port: 0\n{}", geyser.source()));
    let mut command = Command::new(
        Path::new(env!("CARGO_BIN_EXE_slotflow")).with_file_name("examples").join(example),
    );
    command.args(["run", "config.yaml"]).current_dir(folder.path("")).kill_on_drop(true);
    Server::start(command).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_decoder_fills_the_columns_of_its_program() {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, blocks(1, 1, 3));
    let extend = bytes![[2, 0, 0, 0], 1u64.to_le_bytes(), key("added")];
    Script::new().call("tables table admin", extend).call("tables", [9; 4]).add_to(&mut chain[0]);
    let server = run("decoder", &folder, &geyser).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[0].meta.slot).await;
    assert_eq!(
        server.lines("SELECT name, args FROM instructions WHERE protocol = 'lookup_table' ORDER BY ordinal").await,
        [r#"extend {"addresses":["added"],"accounts":{"table":"table","authority":"admin"}}"#, "- -"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_2_a_sink_gets_every_block_through_its_own_failure_and_a_crash() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 4, 20));
    folder.write("swaps", "a file where its folder should be");
    let server = run("sink", &folder, &geyser).await;
    geyser.finalize(&chain).await;
    server.reach("/finalized", chain[3].meta.slot).await;
    let error = async || Some(server.get("/status").await["store"]["error"].as_str()?.to_owned());
    assert!(eventually("the sink to fail", error).await.starts_with("a sink failed: File exists"));
    server.kill().await;

    std::fs::remove_file(folder.path("swaps")).unwrap();
    let server = run("sink", &folder, &geyser).await;
    server.reach("/store/committed", chain[3].meta.slot).await;
    let files = folder
        .path("swaps")
        .read_dir()
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    let rows: Vec<Value> =
        files.collect::<String>().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let total: u64 = rows.iter().map(|row| row["amount_in"].as_u64().unwrap()).sum();
    assert!(rows.len() > 20);
    assert_eq!(
        server.lines("SELECT count(*), sum(amount_in) FROM swaps").await,
        [format!("{} {total}", rows.len())]
    );
}
