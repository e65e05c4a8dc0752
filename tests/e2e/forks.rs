//! The maintained view and SQL, through forks.

use serde_json::json;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::{Folder, Geyser, Server, assert_same, reference, simulator};

/// Checks the view against a plain count, and against SQL that does not use its helper column.
async fn assert_reflects(server: &Server, commitment: &str, blocks: &[&SimulatedBlock]) {
    let slot = blocks.last().map(|block| block.meta.slot);
    server.reach(&format!("/{commitment}"), slot).await;
    let sql = "SELECT program_id, count(*) AS instructions, count(DISTINCT signature) AS transactions, \
        count(DISTINCT signature) FILTER (WHERE NOT success) AS failed FROM instructions GROUP BY 1 ORDER BY 1";
    let view = server.get(&format!("/views/program_activity?commitment={commitment}")).await;
    for answer in [view, server.sql(commitment, sql).await] {
        assert_eq!(answer["slot"], json!(slot));
        assert_same(
            answer["rows"].as_array().unwrap(),
            &reference::program_activity(blocks.iter().copied()),
            commitment,
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_an_abandoned_block_is_retracted() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&geyser.source()).await;
    assert_reflects(&server, "processed", &[]).await;
    let mut simulator = simulator(1, 20, 0.0);
    let root = simulator.step().block;
    let slot = root.meta.slot;
    let dead = simulator.block(slot + 1, &root.meta);
    let dead_child = simulator.block(slot + 3, &dead.meta);
    let winner = simulator.block(slot + 2, &root.meta);

    geyser
        .send(
            [
                root.contents(),
                vec![root.status(SlotStatus::SlotConfirmed)],
                dead.contents(),
                dead_child.contents(),
            ]
            .concat(),
        )
        .await;
    assert_reflects(&server, "processed", &[&root, &dead, &dead_child]).await;
    assert_reflects(&server, "confirmed", &[&root]).await;
    assert_reflects(&server, "finalized", &[]).await;
    assert_eq!(
        server.get("/views/program_activity").await["slot"],
        slot,
        "confirmed is the default"
    );

    geyser.finalize(std::slice::from_ref(&winner)).await;
    for commitment in ["finalized", "confirmed", "processed"] {
        assert_reflects(&server, commitment, &[&root, &winner]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_7_the_view_is_right_after_every_block_on_any_number_of_workers() {
    for workers in [1, 3] {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&format!("{}workers: {workers}", geyser.source())).await;
        let (mut simulator, mut chain) = (simulator(2, 6, 0.5), Vec::new());
        for _ in 0..12 {
            let step = simulator.step();
            geyser.send(step.updates).await;
            chain.push(step.block);
            let chain: Vec<_> = chain.iter().collect();
            assert_reflects(&server, "confirmed", &chain).await;
            assert_reflects(&server, "processed", &chain).await;
            assert_reflects(&server, "finalized", &chain[..chain.len().saturating_sub(2)]).await;
        }
    }
}
