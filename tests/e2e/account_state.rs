//! `/v2/state`, `/v2/stats`, and what the server says of itself under `/v2`.

use itertools::Itertools;
use serde_json::{Value, json};
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::account_routes::{emptied, serve, story};
use crate::support::script::{Script, text};
use crate::support::{Backend, Folder, Geyser, blocks, reference, simulator};

#[tokio::test(flavor = "multi_thread")]
async fn balances_are_summed_by_owner_and_a_dead_fork_leaves_none() {
    let chain = story();
    let (first, last) = (chain[0].meta.slot, chain[3].meta.slot);
    for backend in Backend::BOTH {
        let (server, geyser, _folder) = &serve(backend, &chain).await;
        let tokens = async |owner: &str| {
            let path = format!("state/get_tokens?account=${owner}&limit=1&commitment=processed");
            server
                .lists(&path, "tokens", "contract symbol amount raw_amount")
                .await
                .into_iter()
                .sorted()
                .join(", ")
        };
        let holders = async || {
            let path = "state/get_top_holders?contract=$coin&limit=1&commitment=processed";
            server.lists(path, "holders", "owner amount").await.join(", ")
        };
        let mut simulator = simulator(1, 1, 0.0);
        let [mut dead, winner] =
            [1, 2].map(|step| emptied(simulator.block(last + step, &chain[3].meta)));
        Script::new()
            .call("app a1", [])
            .holds("a1 coin alice", 2_500_000, 9_000_000)
            .add_to(&mut dead);
        geyser.send(dead.contents()).await;
        server.reach("/processed", last + 1).await;
        assert_eq!(holders().await, "alice 9.5, carol 6.0");
        geyser
            .send([winner.contents(), vec![winner.status(SlotStatus::SlotConfirmed)]].concat())
            .await;
        server.reach("/confirmed", last + 2).await;

        assert_eq!(holders().await, "carol 6.0, alice 3.0");
        assert_eq!(tokens("alice").await, "USDC USDC 4.0 4000000, coin - 3.0 3000000");
        assert_eq!(tokens("bob").await, "", "one account was closed, and one handed over");
        let fields =
            "account.core_liquid_balance total_actions first_indexed_block last_indexed_block";
        assert_eq!(
            server.shows("state/get_account?account=$alice", fields).await,
            format!("1.500000000 SOL 7 {first} {}", last + 2)
        );
        let owned = ["a1", "a2", "a3"].map(text).into_iter().sorted().collect_vec();
        let path = format!("state/get_key_accounts?public_key={}&limit=2", text("alice"));
        let posted = server
            .post("/v2/state/get_key_accounts", json!({"public_key": text("alice")}).to_string());
        let posted: Value = posted.send().await.unwrap().json().await.unwrap();
        let paged = server.pages(&path, "account_names", async || {}).await;
        assert_eq!(posted["account_names"], json!(paged));
        assert_eq!(paged.iter().map(|it| it.as_str().unwrap()).sorted().collect_vec(), owned);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn statistics_equal_plain_counts() {
    let chain = blocks(4, 60, 5);
    let all =
        chain.iter().flat_map(|block| reference::Block::from(block).transactions).collect_vec();
    let calls = all.iter().flat_map(|it| &it.instructions).collect_vec();
    let signers = all
        .iter()
        .flat_map(|it| &it.accounts[..it.transaction["signatures"].as_array().unwrap().len()]);
    let signers = signers.unique().count();
    let transfers =
        calls.iter().filter(|it| it["programId"] == text("token") && it["d1"] == "0x0c");
    let units = transfers
        .filter_map(|it| it["computeUnitsConsumed"].as_str()?.parse::<u64>().ok())
        .collect_vec();
    let skipped: u64 = chain.iter().map(|it| it.meta.slot - it.meta.parent_slot - 1).sum();
    assert!(skipped > 0 && units.len() > 10);
    let day_after = chain[59].meta.block_time.unwrap().timestamp + 86_400;
    let day_after = chrono::DateTime::from_timestamp_secs(day_after).unwrap().naive_utc();
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        geyser.finalize(&chain).await;
        server.reach("/store/committed", chain[59].meta.slot).await;
        let usage =
            format!("stats/get_action_usage?period=3d&unique_actors=true&end_date={day_after:?}");
        assert_eq!(
            server.shows(&usage, "action_count tx_count unique_actors").await,
            format!("{} {} {signers}", calls.len(), all.len())
        );
        let resources = format!(
            "stats/get_resource_usage?code=spl_token&action=transferChecked&end_date={day_after:?}"
        );
        assert_eq!(
            server.shows(&resources, "cpu.stats.count cpu.stats.max cpu.stats.sum").await,
            format!(
                "{} {} {}",
                units.len(),
                units.iter().max().unwrap(),
                units.iter().sum::<u64>()
            )
        );
        assert_eq!(
            server.shows("stats/get_missed_blocks", "stats.total").await,
            skipped.to_string()
        );
        let counted =
            server.get("/v2/stats/get_trx_count?group_by=producer&validate_actions=true").await;
        let groups = counted["grouped_stats"].as_object().unwrap().values();
        let total: u64 = groups.map(|it| it["trx_count"].as_u64().unwrap()).sum();
        assert_eq!(
            json!([
                total,
                counted["total_trx_count"],
                counted["block_count"],
                counted["validation"]["is_valid"]
            ]),
            json!([all.len(), all.len(), 60, true])
        );
        let health = "health.0.status health.1.status health.1.service_data.total_indexed_blocks health.1.service_data.missing_pct";
        assert_eq!(server.shows("health", health).await, "OK OK 60 0.00%");
        let responses = server.get("/v2/stats/get_api_usage").await["total"]["responses"].take();
        assert_eq!(responses["200"]["/v2/stats/get_trx_count"], 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn replies_say_what_history_lacks() {
    let (chain, folder, geyser) = (story(), Folder::new(), Geyser::start().await);
    let keep =
        format!("store: {{keep: {{programs: ['{}'], tables: [instructions]}}}}", text("token"));
    let server = folder.run(&(geyser.source() + &keep)).await;
    geyser.finalize(&[chain[0].clone(), chain[2].clone()]).await;
    server.reach("/finalized", chain[2].meta.slot).await;
    let (missing, fields) =
        ((chain[0].meta.slot + 1, chain[1].meta.slot), "partial gaps.0.0 gaps.0.1 total.value");
    assert_eq!(
        server.shows("history/get_actions", fields).await,
        format!("true {} {} 3", missing.0, missing.1)
    );
    assert_eq!(
        server.shows(&format!("history/get_actions?after={}", missing.1 + 1), fields).await,
        "true - - 3"
    );
    assert_eq!(
        server.shows("health", "health.1.status health.1.service_data.missing_blocks").await,
        "Warning 5"
    );
    assert_eq!(
        server.shows("get_filters", "isWhitelisted includes.actions.0.contract").await,
        "true token"
    );
    for path in ["history/get_deltas?table=tokens", "history/get_actions?transfer.symbol=SOL"] {
        let (status, reply) = server.v2(path).await;
        assert!(
            status == 404 && reply["message"].as_str().unwrap().contains("is not kept"),
            "{reply}"
        );
    }

    let folder = Folder::new();
    let server = folder.run(&(geyser.source() + "store: none")).await;
    assert_eq!(server.shows("health", "health.0.service health.1").await, "Source -");
    assert_eq!(server.v2("history/get_actions").await.0, 404);
}
