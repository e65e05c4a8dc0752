//! `slotflow demo` and `slotflow simulate`.

use serde_json::json;

use crate::support::{Folder, Server, eventually};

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
    assert_ne!(write("a.geyser", "1").await, write("b.geyser", "2").await);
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
