//! The Geyser source, over real gRPC.

use serde_json::json;
use slotflow_sources::simulator::{Endpoint, SimulatedBlock};
use tonic::transport::{self, Identity, ServerTlsConfig};
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::{Folder, Geyser, Server, blocks, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn tls_tokens_zstd_large_messages_and_pings() {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(identity.cert.pem(), identity.signing_key.serialize_pem()));
    let geyser = Geyser::serve(
        Endpoint::new(0, true),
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

fn finalized(blocks: &[SimulatedBlock]) -> Vec<yellowstone_grpc_proto::prelude::SubscribeUpdate> {
    blocks
        .iter()
        .flat_map(|block| {
            [block.contents(), vec![block.status(SlotStatus::SlotFinalized)]].concat()
        })
        .collect()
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
    let rest = finalized(&chain[2..]);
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
        let geyser =
            Geyser::serve(Endpoint::new(replay_slots, false), transport::Server::builder()).await;
        let folder = Folder::new();
        let server = folder.run(&geyser.source()).await;
        let chain = blocks(3, 22, 2);
        geyser.finalize(&chain[..2]).await;
        server.reach("/finalized", chain[1].meta.slot).await;
        geyser.interrupt(&finalized(&chain[2..20])).await;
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
    assert_eq!(status["sources"][0]["state"], "connecting");
    assert!(!(status.to_string() + &server.log()).contains("key-in-url"));
}
