//! `slotflow demo`, `simulate`, `record` and `check`.

use serde_json::json;

use crate::support::{
    Backend, Folder, Geyser, Node, Server, Spoiled, assert_holds, assert_same, blocks, eventually,
};

#[tokio::test(flavor = "multi_thread")]
async fn the_demo_serves_everything_and_leaves_nothing_behind() {
    let folder = Folder::new();
    let mut command =
        folder.command(&["demo", "--port", "0", "--transactions", "10", "--forks", "50"]);
    command.env("TMPDIR", folder.path(""));
    let mut server = Server::start(command).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(json!({"transactions": [{}]})).await;
    while subscriber.next().await["params"]["result"]["type"] != "transaction" {}
    eventually("a finalized block", async || server.get("/status").await["finalized"].as_u64())
        .await;
    assert_ne!(server.rows("SELECT signature FROM transactions LIMIT 1").await.len(), 0);
    assert_ne!(server.get("/views/program_activity").await["rows"], json!([]));
    assert!(server.terminate().await.success());
    assert_eq!(folder.path("").read_dir().unwrap().count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_simulated_chain_follows_from_its_seed_and_can_be_served_or_loaded() {
    let folder = Folder::new();
    let write = async |name: &str, seed: &str| {
        let arguments =
            ["simulate", "--out", name, "--blocks", "5", "--transactions", "5", "--seed", seed];
        assert!(folder.command(&arguments).status().await.unwrap().success());
        std::fs::read(folder.path(name)).unwrap()
    };
    assert_eq!(write("a.geyser", "1").await, write("b.geyser", "1").await);
    assert_ne!(write("c.geyser", "1").await, write("d.geyser", "2").await);
    let server =
        Server::start(folder.command(&["run", "--port", "0", "--files", "a.geyser"])).await;
    eventually("five blocks", async || {
        (server.rows("SELECT slot FROM blocks").await.len() == 5).then_some(())
    })
    .await;

    let simulator =
        Server::start(folder.command(&["simulate", "--port", "0", "--transactions", "5"])).await;
    let server = folder
        .run(&format!("store: none\nsources:\n  a: {{url: 'http://{}'}}", simulator.address))
        .await;
    eventually("a finalized block", async || server.get("/status").await["finalized"].as_u64())
        .await;
    assert_eq!(server.post("/sql", "SELECT 1").send().await.unwrap().status(), 404);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recording_can_be_loaded_or_served_again_as_geyser_and_rpc() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(1, 5, 4));
    folder.write("source.yaml", geyser.source());
    let record = folder
        .command(&["record", "source.yaml", "--out", "a.geyser.gz", "--blocks", "4"])
        .output();
    let (output, ()) = tokio::join!(record, geyser.finalize(&chain));
    assert_eq!(output.unwrap().stdout, b"recorded 4 blocks to a.geyser.gz\n");
    assert!(
        folder
            .refusal(&["record", "source.yaml", "--out", "a.geyser.gz"])
            .await
            .contains("cannot create a.geyser.gz: File exists")
    );

    let replay =
        Server::start(folder.command(&["simulate", "--port", "0", "--replay", "a.geyser.gz"]))
            .await;
    let url = format!("'http://{}'", replay.address);
    let mut rows = Vec::new();
    for source in [
        format!("url: {url}"),
        format!("rpc: {url}, start: 1d"),
        format!("files: '{}'", folder.path("a.geyser.gz").display()),
    ] {
        let folder = Folder::new();
        let server = folder.run(&format!("sources:\n  a: {{{source}}}")).await;
        server.reach("/finalized", chain[3].meta.slot).await;
        assert_holds(&server, &chain[..4]).await;
        rows.push(server.all_rows("true").await);
        assert_same(rows.last().unwrap(), &rows[0], &source);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn check_tries_each_source_and_the_store_and_changes_nothing() {
    let (folder, geyser, chain) = (Folder::new(), Geyser::start().await, blocks(2, 10, 2));
    let (node, first, tip) = (Node::start(&chain).await, chain[0].meta.slot, chain[9].meta.slot);
    for (backend, run) in Backend::BOTH.into_iter().zip(1..) {
        folder.write(
            "config.yaml",
            geyser.source() + &node.source(&format!("start: {first}")) + &backend.store(),
        );
        let feed = async {
            geyser.subscribed(run).await;
            geyser.finalize(&chain[..1]).await;
        };
        let (output, ()) = tokio::join!(folder.command(&["check", "config.yaml"]).output(), feed);
        let (output, calls) = (output.unwrap(), tip - first + 1);
        let said = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success()
                && said.lines().filter(|line| line.starts_with("ok ")).count() == 5,
            "{said}"
        );
        assert!(said.contains(&format!("source main: streaming slot {first}")), "{said}");
        assert!(
            said.contains(&format!(
                "finalized at slot {tip}; all from slot {first} is about {calls} calls"
            )),
            "{said}"
        );
    }
    assert!(!folder.path("slotflow-data").exists());

    node.spoil(|_, _| Some(Spoiled::Error(-32002, "hush-path has expired")));
    folder.write(
        "config.yaml",
        format!("sources:\n{}store: {{path: config.yaml/data}}", node.source("")),
    );
    let output = folder.command(&["check", "config.yaml"]).output().await.unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(said.contains("FAILED  source node: the server answered -32002: [hidden] has expired\nFAILED  store: cannot write"), "{said}");
    assert_eq!(output.status.code(), Some(1));
}
