//! Paging through `get_actions` gives just the records of a naive scan, also while the chain moves.

use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_sources::files;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::mainnet::data;
use crate::support::actions::{list, of_account, of_block, of_file, outline, sample};
use crate::support::{
    Backend, Folder, Geyser, Server, assert_same, blocks, eventually, read_capture, simulator,
};

fn in_order(mut actions: Vec<Value>, sort: &str) -> Vec<Value> {
    if sort == "desc" {
        actions.reverse();
    }
    actions
}

fn outlines(actions: &[Value]) -> Vec<Value> {
    actions.iter().map(outline).collect()
}

async fn assert_accounts(server: &Server, all: &[Value], commitment: &str) {
    for (turn, account) in sample(all, 7).into_iter().enumerate() {
        let sort = ["asc", "desc"][turn % 2];
        let expected = in_order(of_account(all, account), sort);
        let limit = (expected.len() / 4 + 1).min(1000);
        let asked = format!("account={account}&commitment={commitment}&sort={sort}&limit={limit}");
        let actions = server.actions(&asked).await;
        assert_same(&outlines(&actions), &expected, &asked);
        let sequences = in_order(actions, sort).into_iter();
        let sequences =
            sequences.map(|it| it["global_sequence"].as_str().unwrap().parse::<u128>().unwrap());
        assert!(sequences.is_sorted_by(|a, b| a < b));

        if expected.len() > 300 {
            continue;
        }
        let skip = expected.len() / 2;
        let page =
            server.get(&format!("/v2/history/get_actions?{asked}&skip={skip}&track=true")).await;
        assert_eq!(page["total"], json!({"value": expected.len(), "relation": "eq"}), "{asked}");
        let end = expected.len().min(skip + limit);
        assert_same(&outlines(list(&page["actions"])), &expected[skip..end], "after a skip");

        let rest = server.actions(&format!("{asked}&skip={skip}")).await;
        assert_same(&outlines(&rest), &expected[skip..], "all pages after a skip");

        let program = &expected[skip]["program"];
        let of_program =
            expected.iter().filter(|it| it["program"] == *program).cloned().collect_vec();
        let filtered =
            server.actions(&format!("{asked}&filter={}:*", program.as_str().unwrap())).await;
        assert_same(&outlines(&filtered), &of_program, "of one program");
    }
}

/// `chain` has eight blocks, and `spare` the transactions of the one that dies.
async fn assert_while_the_chain_moves(
    backend: Backend,
    chain: &[SimulatedBlock],
    spare: &SimulatedBlock,
) {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + &backend.store())).await;
    let model = |blocks: &[SimulatedBlock]| blocks.iter().flat_map(of_block).collect_vec();
    for batch in chain[..2].chunks(1) {
        geyser.finalize(batch).await;
        server.reach("/store/committed", batch[0].meta.slot).await;
    }
    let all = model(chain);
    let busy = sample(&all, 7)[1];
    let limit = of_account(&model(&chain[..2]), busy).len() / 5;
    let path = format!("history/get_actions?account={busy}&limit={limit}");

    // Backwards, pages are of what there was at first. Forwards, they take in what comes.
    for (sort, coming, end) in [("desc", 2..4, 2), ("asc", 4..6, 6)] {
        let mut coming = chain[coming].chunks(1);
        let arrive = async || {
            if let Some(block) = coming.next() {
                geyser.finalize(block).await;
                server.reach("/finalized", block[0].meta.slot).await;
            }
        };
        let actions = server.pages(&format!("{path}&sort={sort}"), "actions", arrive).await;
        let expected = in_order(of_account(&model(&chain[..end]), busy), sort);
        assert_same(&outlines(&actions), &expected, &format!("{backend:?} {sort}"));
    }

    let mut dead = spare.clone();
    let executed_transaction_count = dead.meta.executed_transaction_count;
    dead.meta = simulator(9, 1, 0.0).block(chain[6].meta.slot, &chain[5].meta).meta;
    dead.meta.executed_transaction_count = executed_transaction_count;
    dead.meta.bank_id = u64::MAX;
    geyser.send(dead.contents()).await;
    server.reach("/processed", dead.meta.slot).await;
    assert_accounts(&server, &model(&[&chain[..6], &[dead.clone()]].concat()), "processed").await;
    let cursor_at = async |commitment: &str| {
        let path = format!("{path}&commitment={commitment}");
        let cursor = server.v2(&path).await.1["cursor"].take();
        format!("{path}&cursor={}", cursor.as_str().unwrap())
    };
    let (on_the_fork, below_it) = (cursor_at("processed").await, cursor_at("confirmed").await);
    let before = server.v2(&below_it).await.1["actions"].take();

    geyser
        .send(
            [
                chain[6].contents(),
                chain[7].contents(),
                vec![chain[7].status(SlotStatus::SlotConfirmed)],
            ]
            .concat(),
        )
        .await;
    server.reach("/confirmed", chain[7].meta.slot).await;
    let (status, refusal) = server.v2(&on_the_fork).await;
    assert_eq!(status, 409, "{refusal}");
    assert_same(list(&server.v2(&below_it).await.1["actions"]), list(&before), "below the fork");
    assert_accounts(&server, &all, "processed").await;
    let finalized =
        server.actions(&format!("account={busy}&commitment=finalized&sort=asc&limit=1000")).await;
    assert_same(&outlines(&finalized), &of_account(&model(&chain[..6]), busy), "finalized");
    assert_same(&outlines(&server.actions("sort=asc&limit=1000").await), &all, "of no one account");
}

#[tokio::test(flavor = "multi_thread")]
async fn generated_accounts_page_while_blocks_arrive_and_a_fork_dies() {
    let (chain, spare) = (blocks(1, 8, 10), blocks(2, 1, 10));
    for backend in Backend::BOTH {
        assert_while_the_chain_moves(backend, &chain, &spare[0]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn mainnet_accounts_page_while_blocks_arrive_and_a_fork_dies() {
    let Some(data) = data() else { return };
    // The real blocks are far apart, so some of their transactions are dealt out to a chain.
    let real = read_capture(&data.join("geyser/mainnet.geyser.gz"))
        .into_iter()
        .flat_map(|it| it.transactions);
    let mut chain = blocks(1, 9, 1);
    chain.iter_mut().for_each(|block| block.transactions.clear());
    for (number, mut transaction) in real.filter(|it| !it.is_vote).step_by(6).enumerate() {
        let block = &mut chain[number % 9];
        transaction.index = block.transactions.len() as u64;
        block.meta.executed_transaction_count = transaction.index + 1;
        block.transactions.push(transaction);
    }
    for backend in Backend::BOTH {
        assert_while_the_chain_moves(backend, &chain[..8], &chain[8]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn mainnet_accounts_have_the_records_of_a_scan_of_the_files() {
    let Some(data) = data() else { return };
    // The two oldest are jsonParsed, in which a naive scan finds no accounts for some instructions.
    let paths = files::list(&data.join("blocks")).unwrap().split_off(2);
    // The newest is base64, so its capture is scanned.
    let newest = read_capture(&data.join("geyser/mainnet.geyser.gz")).pop().unwrap();
    let all = [of_file(&paths[0]), of_file(&paths[1]), of_block(&newest)].concat();
    for backend in Backend::BOTH {
        let folder = Folder::new();
        let sources = paths
            .iter()
            .enumerate()
            .map(|(at, path)| format!("  s{at}: {{files: '{}'}}\n", path.display()));
        let server =
            folder.run(&format!("sources:\n{}{}", sources.format(""), backend.store())).await;
        let loaded = async || {
            (server.rows("SELECT slot FROM blocks").await.len() == paths.len()).then_some(())
        };
        eventually("every block", loaded).await;
        server.reach("/store/blocks_in_journal", 0).await;
        assert_accounts(&server, &all, "finalized").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn many_accounts_at_once_page_over_blocks_that_are_far_apart() {
    let chain = crate::support::spaced(12, 130);
    let all = chain.iter().flat_map(of_block).collect_vec();
    let accounts = &sample(&all, 8)[3..];
    let is_theirs = |it: &&Value| {
        accounts.iter().any(|account| list(&it["receivers"]).contains(&json!(account)))
    };
    let expected = all.iter().filter(is_theirs).cloned().collect_vec();
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        geyser.finalize(&chain).await;
        server.reach("/store/committed", chain[11].meta.slot).await;
        for sort in ["asc", "desc"] {
            let actions = server
                .actions(&format!("notified={}&sort={sort}&limit=70", accounts.join(",")))
                .await;
            assert_same(&outlines(&actions), &in_order(expected.clone(), sort), sort);
        }
    }
}
