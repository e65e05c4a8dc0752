//! The JavaScript client, in Node and in Chromium, over connections that are cut or freeze.

use std::process::Stdio;

use itertools::Itertools;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::stream::apply;
use crate::support::{Folder, Geyser, PATIENCE, Server, assert_same, reference, simulator};

fn port_of(server: &Server) -> String {
    format!("{}\n", server.address.rsplit(':').next().unwrap())
}

async fn follows_through_cuts_forks_and_a_restart(place: &str) {
    let (folder, geyser, mut simulator) =
        (Folder::new(), Geyser::start().await, simulator(6, 20, 0.5));
    let steps: Vec<_> = (0..24).map(|_| simulator.step()).collect();
    let chain = steps.iter().map(|step| step.block.clone()).collect_vec();
    let fields = json!({"transaction": {"signatures": true}, "block": {"hash": true}});
    let query = json!({"fields": fields, "transactions": [{}], "includeAllBlocks": true});
    let plan = json!({"query": query, "first": chain[0].meta.slot, "last": chain[23].meta.slot});

    let mut server = folder.run(&geyser.source()).await;
    let mut command = Command::new("node");
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/client/drive.mjs"));
    command.args([place, &plan.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let mut line = async || timeout(PATIENCE, output.next_line()).await.unwrap().unwrap().unwrap();
    input.write_all(port_of(&server).as_bytes()).await.unwrap();
    assert_eq!(line().await, "subscribed");

    for (number, step) in steps.iter().enumerate() {
        if let Some(sibling) = &step.abandoned {
            geyser.send(sibling.contents()).await;
            server.reach("/processed", sibling.meta.slot).await;
        }
        geyser.send(step.block.contents()).await;
        geyser.send([step.block.status(SlotStatus::SlotFinalized)]).await;
        server.reach("/finalized", step.block.meta.slot).await;
        if number == 15 {
            assert!(server.terminate().await.success());
            server = folder.run(&geyser.source()).await;
            input.write_all(port_of(&server).as_bytes()).await.unwrap();
            geyser.subscribed(2).await;
        }
    }

    let results: Value = serde_json::from_str(&line().await).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let expected = reference::notifications(&query, &chain.iter().map(Into::into).collect_vec());
    for stream in list(&results["streams"]) {
        assert_same(&apply(&list(&stream["held"])), &expected, "what it holds");
        assert_same(&list(&stream["final"]), &list(&stream["held"]), "what it was told is final");
        let [added, undone] = ["added", "undone"].map(|name| stream[name].as_u64().unwrap());
        assert_eq!(added - undone, expected.len() as u64);
    }
    let [cut, frozen] = [0, 1].map(|at| &results["streams"][at]);
    assert!(
        cut["undone"].as_u64() > Some(0) && list(&cut["retries"]).len() > 2,
        "{}",
        cut["retries"]
    );
    assert!(list(&frozen["retries"]).contains(&json!("it was silent")));
    let rows =
        list(&results["view"]).into_iter().sorted_by_key(|row| row["program_id"].to_string());
    assert_same(&rows.collect_vec(), &reference::program_activity(&chain), "the view");

    let causes =
        ["unknown field `instruction`", "not on this chain", "past `toSlot`", "cannot subscribe"];
    for (refusal, cause) in list(&results["refusals"]).iter().zip(causes) {
        let refusal = refusal.as_str().unwrap();
        assert!(refusal.starts_with("SubscriptionError") && refusal.contains(cause), "{refusal}");
    }
    assert_eq!(results["refusals"][4], "it ended");
}

#[tokio::test(flavor = "multi_thread")]
async fn in_node() {
    follows_through_cuts_forks_and_a_restart("node").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_browser() {
    follows_through_cuts_forks_and_a_restart("browser").await;
}
