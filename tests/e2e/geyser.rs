//! The Geyser source, over real gRPC.

use serde_json::json;
use slotflow_sources::simulator::Behaviour;
use tonic::transport::{self, Identity, ServerTlsConfig};

use crate::support::{Folder, Geyser, Server, assert_holds, blocks, eventually, updates};

#[tokio::test(flavor = "multi_thread")]
async fn tls_tokens_zstd_large_messages_and_pings() {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(identity.cert.pem(), identity.signing_key.serialize_pem()));
    let geyser = Geyser::serve(
        Behaviour { compresses: true, ..Behaviour::default() },
        transport::Server::builder().tls_config(tls).unwrap(),
    )
    .await;
    let folder = Folder::new();
    folder.write("roots.pem", identity.cert.pem());
    let source = format!(
        "url: 'https://localhost:{}', x_token: '${{TOKEN}}', x_access_token: 12$34",
        geyser.port
    );
    folder.write("config.yaml", format!("port: 0\nsources:\n  main: {{{source}}}"));
    let mut command = folder.command(&["run", "config.yaml"]);
    command.env("SSL_CERT_FILE", "roots.pem").env("TOKEN", "se: cr#t");
    let server = Server::start(command).await;

    let mut chain = blocks(1, 1, 4);
    chain[0].transactions[0].meta.as_mut().unwrap().log_messages.push("x".repeat(40 << 20));
    geyser.finalize(&chain).await;
    geyser.ping().await;
    server.reach("/finalized", chain[0].meta.slot).await;
    let answered = async || {
        geyser.sessions().borrow().first().filter(|session| session.requests.len() == 2).cloned()
    };
    let session = eventually("a reply to the ping", answered).await;
    assert!(session.requests[1].ping.is_some());
    let header = |name| session.metadata.get(name).unwrap().to_str().unwrap();
    assert_eq!([header("x-token"), header("x-access-token")], ["se: cr#t", "12$34"]);
    assert!(header("grpc-accept-encoding").contains("zstd"));

    // The same endpoint, to a client that trusts someone else.
    folder.write(
        "roots.pem",
        rcgen::generate_simple_self_signed(["other".into()]).unwrap().cert.pem(),
    );
    server.kill().await;
    let mut command = folder.command(&["run", "config.yaml"]);
    command.env("SSL_CERT_FILE", "roots.pem").env("TOKEN", "se: cr#t");
    let server = Server::start(command).await;
    let refused = async || {
        server.get("/status").await["sources"][0]["last_error"].as_str().map(str::to_owned)
    };
    assert!(eventually("a refusal", refused).await.contains("certificate"));
    assert!(!server.log().contains("cr#t"));
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_4_a_reconnect_replays_what_was_missed_and_doubles_nothing() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&geyser.source()).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(json!({"transactions": [{}]})).await;
    let chain = blocks(2, 5, 10);
    geyser.finalize(&chain[..2]).await;
    server.reach("/finalized", chain[1].meta.slot).await;
    let rest = updates(&chain[2..]);
    geyser.send(rest[..3].to_vec()).await;
    geyser.interrupt(&rest[3..]).await;

    let payloads = subscriber.until_block(chain[4].meta.slot).await;
    assert_eq!(
        payloads.len(),
        chain.iter().map(|block| block.transactions.len() + 1).sum::<usize>()
    );
    assert_eq!(server.reach("/finalized", chain[4].meta.slot).await["gaps"], json!([]));
    assert_eq!(geyser.sessions().borrow()[1].requests[0].from_slot, Some(chain[1].meta.slot + 1));
    assert_eq!(server.metric("spray_data_source_errors_total").await, Some(1.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_what_cannot_be_replayed_is_listed_as_a_gap() {
    for replay_slots in [0, 8] {
        let geyser = Geyser::behaving(Behaviour { replay_slots, ..Behaviour::default() }).await;
        let folder = Folder::new();
        let server = folder.run(&geyser.source()).await;
        let chain = blocks(3, 22, 2);
        geyser.finalize(&chain[..2]).await;
        server.reach("/finalized", chain[1].meta.slot).await;
        geyser.interrupt(&updates(&chain[2..20])).await;
        geyser.subscribed(2).await;
        geyser.finalize(&chain[20..]).await;

        let from_slot = geyser.sessions().borrow()[1].requests[0].from_slot;
        assert_eq!(from_slot.is_some(), replay_slots > 0);
        let resumed = chain
            .iter()
            .find(|block| block.meta.slot >= from_slot.unwrap_or(chain[20].meta.slot))
            .unwrap();
        let gaps = json!([[chain[1].meta.slot + 1, resumed.meta.parent_slot]]);
        assert_eq!(server.reach("/finalized", chain[21].meta.slot).await["gaps"], gaps);
        assert_eq!(server.sql("finalized", "SELECT count(*) FROM blocks").await["gaps"], gaps);
        let above = format!("SELECT count(*) FROM blocks WHERE slot >= {}", resumed.meta.slot);
        assert_eq!(server.sql("finalized", &above).await["gaps"], json!([]));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_several_endpoints_the_first_copy_wins_and_a_dead_one_costs_nothing() {
    let (folder, first, second) = (Folder::new(), Geyser::start().await, Geyser::start().await);
    // Bound and not listening, so connections to it are refused.
    let dead = tokio::net::TcpSocket::new_v4().unwrap();
    dead.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let others = [("second", second.port), ("dead", dead.local_addr().unwrap().port())];
    let others = others
        .map(|(name, port)| format!("  {name}: {{url: 'http://127.0.0.1:{port}/key-in-url'}}\n"));
    let server = folder.run(&(first.source() + &others.concat())).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(json!({"transactions": [{}]})).await;
    let chain = blocks(4, 6, 10);
    tokio::join!(first.finalize(&chain[..4]), second.finalize(&chain));

    let payloads = subscriber.until_block(chain[5].meta.slot).await;
    let transactions: usize = chain.iter().map(|block| block.transactions.len()).sum();
    assert_eq!(payloads.len(), transactions + chain.len());
    let status = server.reach("/finalized", chain[5].meta.slot).await;
    assert_eq!(
        server.rows("SELECT count(*) AS n FROM transactions").await,
        [json!({"n": transactions})]
    );
    let [dead, first, second] = [0, 1, 2].map(|position| &status["sources"][position]);
    assert_eq!(
        (&dead["state"], &dead["lag"], &second["lag"]),
        (&json!("connecting"), &json!(null), &json!(0))
    );
    server.reach("/sources/1/lag", chain[5].meta.slot - chain[3].meta.slot).await;
    let share = |source: &serde_json::Value| source["first_arrival_share"].as_f64().unwrap();
    assert!(share(second) > 0.0 && (share(first) + share(second) - 1.0).abs() < 1e-9, "{status}");
    assert_eq!(server.get("/health").await["problems"], json!(["source dead is not delivering"]));
    assert!(!(status.to_string() + &server.log()).contains("key-in-url"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_from_one_that_stalls_while_pinging_and_then_stands_down() {
    let (folder, main, spare) = (Folder::new(), Geyser::start().await, Geyser::start().await);
    let standby = format!("  spare: {{url: 'http://127.0.0.1:{}', standby: true}}\n", spare.port);
    let server = folder.run(&(main.source() + &standby)).await;
    let chain = blocks(5, 300, 1);
    main.finalize(&chain[..2]).await;
    server.reach("/finalized", chain[1].meta.slot).await;
    server.reach("/sources/1/state", "standby").await;

    let took_over = async || {
        main.ping().await;
        spare.sessions().borrow().last().map(|session| session.requests[0].from_slot)
    };
    spare.interrupt(&updates(&chain[..5])).await;
    let is_resumed = |from_slot: &Option<u64>| *from_slot == Some(chain[1].meta.slot + 1);
    eventually("the standby", async || took_over().await.filter(is_resumed)).await;
    server.reach("/sources/0/state", "stalled").await;
    assert_eq!(server.reach("/finalized", chain[4].meta.slot).await["gaps"], json!([]));

    let mut sent = 5;
    while server.get("/status").await["sources"][1]["state"] != "standby" {
        tokio::join!(main.finalize(&chain[sent..=sent]), spare.finalize(&chain[sent..=sent]));
        sent += 1;
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    server.reach("/finalized", chain[sent - 1].meta.slot).await;
    assert_holds(&server, &chain[..sent]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endpoint_on_a_minority_fork_with_the_same_bank_ids_changes_nothing() {
    let (folder, main, astray) = (Folder::new(), Geyser::start().await, Geyser::start().await);
    let server = folder
        .run(&format!("{}  other: {{url: 'http://127.0.0.1:{}'}}", main.source(), astray.port))
        .await;
    let (chain, mut minority) = (blocks(6, 8, 4), blocks(7, 10, 4));
    minority[0].meta.parent_blockhash = chain[0].meta.parent_blockhash.clone();
    astray.send(minority.iter().flat_map(|block| block.contents())).await;
    server.reach("/processed", minority[9].meta.slot).await;
    main.finalize(&chain).await;
    assert_eq!(
        server.reach("/finalized", chain[7].meta.slot).await["processed"],
        chain[7].meta.slot
    );
    assert_holds(&server, &chain).await;
}
