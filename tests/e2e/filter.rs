//! Narrowing the stream at the provider.

use serde_json::json;
use slotflow_sources::simulator::{Behaviour, SimulatedBlock};
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::reference::Items;
use crate::support::{Backend, Folder, Geyser, Node, Server, assert_holds, assert_same, blocks};

const EXCHANGE: &str = "pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA";
const FILTER: &str =
    "filter: {programs: [pAMMBay6oceH9fJKBRHGP5D4bD4sWpmSwMn52FMfXEA], successful_only: true}\n";

async fn assert_holds_only_matches(server: &Server, chain: &[SimulatedBlock]) {
    let all = chain.iter().flat_map(|block| &block.transactions).map(Items::new);
    let taken = all.filter(|items| {
        items.accounts.iter().any(|account| account == EXCHANGE)
            && items.transaction["err"].is_null()
    });
    let expected: Vec<_> =
        taken.map(|items| json!({"signature": items.transaction["signatures"][0]})).collect();
    assert!(expected.len() > 3);
    assert_same(
        &server.rows("SELECT signature FROM transactions ORDER BY slot, tx_index").await,
        &expected,
        "matches",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn blocks_are_still_proven_whole_and_far_fewer_bytes_come() {
    for refuses_unfiltered in [false, true] {
        let geyser =
            Geyser::behaving(Behaviour { refuses_unfiltered, ..Behaviour::default() }).await;
        let (folder, chain) = (Folder::new(), blocks(1, 6, 40));
        let server = folder.run(&(geyser.source() + FILTER)).await;
        // The subscription begins in the middle of the first block.
        geyser
            .send(
                chain[0]
                    .contents()
                    .into_iter()
                    .skip(3)
                    .chain([chain[0].status(SlotStatus::SlotFinalized)]),
            )
            .await;
        for mut block in chain[1..].iter().cloned() {
            // An old server, whose meta overtakes.
            block.meta.bank_id = 0;
            geyser
                .send(
                    block
                        .contents()
                        .into_iter()
                        .rev()
                        .chain([block.status(SlotStatus::SlotFinalized)]),
                )
                .await;
        }
        let status = server.reach("/finalized", chain[5].meta.slot).await;
        assert_eq!(
            (&status["first"], &status["gaps"]),
            (&json!(chain[0].meta.slot + 1), &json!([]))
        );
        assert_holds_only_matches(&server, &chain[1..]).await;

        let whole: usize = chain
            .iter()
            .flat_map(SimulatedBlock::contents)
            .map(|update| prost::Message::encoded_len(&update))
            .sum();
        let bytes = server.metric("slotflow_source_bytes_total").await.unwrap();
        assert!(bytes > 0.0 && bytes < whole as f64 / 2.0, "{bytes} of {whole}");
        let request = geyser.sessions().borrow()[0].requests[0].clone();
        assert_eq!(request.transactions_status.is_empty(), refuses_unfiltered);
        let votes = if refuses_unfiltered { json!(null) } else { json!(0) };
        assert_eq!(
            server.rows("SELECT DISTINCT vote_count FROM blocks").await,
            [json!({"vote_count": votes})]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_1_widening_the_filter_shows_a_gap_that_rpc_fills_without_doubling() {
    let chain = blocks(2, 6, 30);
    let (first, last) = (chain[0].meta.slot, chain[3].meta.slot);
    for backend in Backend::BOTH {
        let (folder, geyser, store) = (Folder::new(), Geyser::start().await, backend.store());
        let mut server = folder.run(&(geyser.source() + FILTER + &store)).await;
        geyser.finalize(&chain[..4]).await;
        let status = server.reach("/store/committed", last).await;
        let filter = json!({"accounts": [EXCHANGE], "successful_only": true});
        assert_eq!(
            status["store"]["ranges"],
            json!([{"filter": filter, "slots": [[first, last]]}])
        );
        server.terminate().await;

        let mut server = folder.run(&(geyser.source() + &store)).await;
        geyser.subscribed(2).await;
        geyser.finalize(&chain[4..]).await;
        assert_eq!(
            server.reach("/finalized", chain[5].meta.slot).await["gaps"],
            json!([[first, last]])
        );
        assert_eq!(
            server.sql("finalized", "SELECT count(*) FROM transactions").await["gaps"],
            json!([[first, last]])
        );
        server.terminate().await;

        let node = Node::start(&chain).await;
        let server = folder.run(&format!("sources:\n{}{store}", node.source(""))).await;
        server.reach("/gaps", json!([])).await;
        assert_holds(&server, &chain).await;
        server.kill().await;

        // Narrowing it again hides nothing and misses nothing.
        let server = folder.run(&(geyser.source() + FILTER + &store)).await;
        assert_eq!(server.reach("/store/blocks_in_journal", 0).await["gaps"], json!([]));
        assert_holds(&server, &chain).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_7_rpc_blocks_are_narrowed_in_the_same_way() {
    let (folder, chain) = (Folder::new(), blocks(3, 4, 40));
    let node = Node::start(&chain).await;
    let server = folder
        .run(&format!(
            "sources:\n{}{FILTER}",
            node.source(&format!("start: {}", chain[0].meta.slot))
        ))
        .await;
    server.ready().await;
    assert_holds_only_matches(&server, &chain).await;
}
