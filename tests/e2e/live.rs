//! What subscribers are sent.

use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;
use tokio_tungstenite::tungstenite::Message;
use yellowstone_grpc_proto::prelude as proto;

use crate::support::queries::{compare_with_reference, everything};
use crate::support::{Folder, Geyser, assert_same, base58, blocks, reference, simulator};

#[tokio::test(flavor = "multi_thread")]
async fn generated_queries_equal_a_plain_matcher() {
    for seed in 0..3 {
        let mut blocks = blocks(seed, 12, 16);
        let reward =
            |pubkey: &str, reward_type: proto::RewardType, commission: &str| proto::Reward {
                pubkey: pubkey.into(),
                lamports: -7,
                reward_type: reward_type.into(),
                commission: commission.into(),
                ..Default::default()
            };
        blocks[3].meta.rewards.as_mut().unwrap().rewards.extend([
            reward("b", proto::RewardType::Voting, "5"),
            reward("b", proto::RewardType::Rent, ""),
            reward("a", proto::RewardType::Unspecified, ""),
        ]);
        (blocks[4].meta.block_time, blocks[4].meta.block_height) = (None, None);
        compare_with_reference(seed, 120, &blocks).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_and_truncated_logs_equal_a_plain_matcher() {
    let mut block = blocks(5, 1, 3000).remove(0);
    let lines = |info: &proto::SubscribeUpdateTransactionInfo| {
        info.meta.as_ref().unwrap().log_messages.clone()
    };
    block.transactions.retain(|info| lines(info).len() > 64);
    assert!(block.transactions.iter().any(|info| lines(info).contains(&"Log truncated".into())));
    block.transactions.truncate(40);
    compare_with_reference(5, 40, &[renumbered(block)]).await;
}

fn renumbered(mut block: SimulatedBlock) -> SimulatedBlock {
    block.transactions.iter_mut().zip(0..).for_each(|(info, index)| info.index = index);
    block.meta.executed_transaction_count = block.transactions.len() as u64;
    block
}

fn message(info: &mut proto::SubscribeUpdateTransactionInfo) -> &mut proto::Message {
    info.transaction.as_mut().unwrap().message.as_mut().unwrap()
}

/// All that a subscriber to everything is sent for one block.
async fn relayed(block: &SimulatedBlock) -> Vec<Value> {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + "store: none")).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(everything()).await;
    geyser.send(block.contents()).await;
    subscriber.until_block(block.meta.slot).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_restores_missing_stack_heights() {
    let mut block = blocks(2, 1, 60).remove(0);
    let expected = reference::notifications(&everything(), &[(&block).into()]);
    for group in block
        .transactions
        .iter_mut()
        .flat_map(|info| &mut info.meta.as_mut().unwrap().inner_instructions)
    {
        group.instructions.iter_mut().for_each(|call| call.stack_height = None);
    }
    assert!(json!(expected).to_string().contains(",0,0],"), "some call should be three deep");
    assert_same(&relayed(&block).await, &expected, "without heights");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_contradicts_the_instructions_is_flagged_and_left_out() {
    let mut block = blocks(2, 1, 2).remove(0);
    block.transactions[0]
        .meta
        .as_mut()
        .unwrap()
        .log_messages
        .insert(0, format!("Program {} invoke [3]", base58([9; 32])));
    let payload = relayed(&block).await.remove(0);
    assert_eq!(payload["transaction"]["hasDroppedLogMessages"], true);
    assert_eq!(payload["instructions"][0]["hasDroppedLogMessages"], true);
    assert_eq!(payload.get("logs"), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn votes_are_never_delivered_and_keep_their_positions() {
    let mut block = blocks(3, 1, 8).remove(0);
    block.transactions.truncate(3);
    block.transactions[0].is_vote = true;
    let unmarked = &mut block.transactions[1];
    unmarked.meta.as_mut().unwrap().inner_instructions.clear();
    message(unmarked).instructions =
        vec![proto::CompiledInstruction { program_id_index: 1, ..Default::default() }];
    message(unmarked).account_keys[1] =
        bs58::decode("Vote111111111111111111111111111111111111111").into_vec().unwrap();
    let payloads = relayed(&renumbered(block)).await;
    assert_eq!((payloads.len(), &payloads[0]["transactionIndex"]), (2, &json!(2)));
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_5_a_malformed_transaction_is_flagged_counted_and_stops_nothing() {
    type Damage = fn(&mut proto::SubscribeUpdateTransactionInfo);
    let damages: [(Damage, &str); 8] = [
        (|info| info.meta = None, "the status meta is missing"),
        (|info| info.transaction = None, "the message is missing"),
        (|info| message(info).account_keys[0].truncate(31), "an account key has 31 bytes"),
        (
            |info| message(info).instructions[0].program_id_index = 900,
            "program account 900 is out of range",
        ),
        (|info| message(info).instructions[0].accounts = vec![255], "account 255 is out of range"),
        (
            |info| message(info).instructions[0].data = vec![1; 5 << 20],
            "instruction data has 5242880 bytes",
        ),
        (|info| info.meta.as_mut().unwrap().post_balances.clear(), "balances before and 0 after"),
        (
            |info| {
                info.meta
                    .as_mut()
                    .unwrap()
                    .inner_instructions
                    .push(proto::InnerInstructions { index: 77, instructions: vec![] })
            },
            "calling instruction 77 is out of range",
        ),
    ];
    let mut block = blocks(4, 1, 30).remove(0);
    // Legacy ones first: without its meta, a v0 transaction has a second fault, its missing accounts.
    block.transactions.sort_by_key(|info| message(&mut info.clone()).versioned);
    let mut block = renumbered(block);
    for ((damage, _), info) in damages.iter().zip(&mut block.transactions) {
        damage(info);
    }
    block.transactions[10].meta.as_mut().unwrap().err =
        Some(proto::TransactionError { err: vec![200, 0, 0, 0] });

    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&geyser.source()).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(everything()).await;
    geyser.subscribed(1).await;
    geyser.publish_bytes(vec![0x22, 0x7f, 1].into()).await;
    geyser.finalize(std::slice::from_ref(&block)).await;
    let payloads = subscriber.until_block(block.meta.slot).await;
    server.reach("/finalized", block.meta.slot).await;
    let rows = server
        .rows("SELECT malformed, raw IS NOT NULL AS kept FROM transactions ORDER BY tx_index")
        .await;

    assert_eq!(
        (payloads.len(), rows.len()),
        (block.transactions.len() + 1, block.transactions.len())
    );
    for (index, (payload, row)) in payloads.iter().zip(&rows).enumerate() {
        assert_eq!(
            (&payload["malformed"], &row["kept"]),
            (&row["malformed"], &json!(index < damages.len()))
        );
        if let Some((_, cause)) = damages.get(index) {
            assert!(payload["malformed"].as_str().unwrap().contains(cause), "{payload}");
            assert_eq!(payload["signature"], base58(&block.transactions[index].signature));
        }
    }
    assert_eq!(payloads[10]["transaction"]["err"], json!({"Unknown": "0xc8000000"}));
    assert_eq!(server.metric("spray_unparsed_transaction_errors_total").await, Some(1.0));
    assert_eq!(server.metric("spray_mapping_errors_total{source=\"main\"}").await, Some(9.0));
    assert_eq!(server.metric("slotflow_malformed_transactions_total").await, Some(8.0));
}

#[tokio::test(flavor = "multi_thread")]
async fn slots_never_decrease_and_no_lasting_block_loses_a_transaction() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + "store: none")).await;
    let mut subscriber = server.connect().await;
    subscriber.subscribe(json!({"transactions": [{}]})).await;
    let mut simulator = simulator(6, 12, 0.4);
    let steps: Vec<_> = (0..40).map(|_| simulator.step()).collect();
    geyser.send(steps.iter().flat_map(|step| step.updates.clone())).await;
    let payloads = subscriber.until_block(steps[39].block.meta.slot).await;

    assert!(
        payloads.is_sorted_by_key(|payload| (payload["slot"].as_u64(), payload["type"] == "block"))
    );
    for block in steps.iter().map(|step| &step.block) {
        let of_slot = payloads.iter().filter(|payload| payload["slot"] == block.meta.slot);
        let mut indexes: Vec<_> =
            of_slot.map(|payload| payload["transactionIndex"].as_u64()).collect();
        indexes.sort();
        let expected = [None].into_iter().chain((0..block.transactions.len() as u64).map(Some));
        assert_eq!(indexes, expected.collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_6_a_slow_subscriber_is_closed_with_a_reason_and_holds_up_nobody() {
    const PER_BLOCK: usize = 10_000;
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + "store: none")).await;
    let query = json!({"transactions": [{}], "fields": {"transaction": {"accountKeys": true}}});
    let (mut quick, mut paused, mut stuck) =
        (server.connect().await, server.connect().await, server.connect().await);
    quick.subscribe(json!({"transactions": [{}]})).await;
    paused.subscribe(query.clone()).await;
    let id = stuck.subscribe(query).await;

    let mut chain = blocks(7, 5, 1);
    let mut filler = chain[0].transactions[0].clone();
    filler.meta = Some(proto::TransactionStatusMeta::default());
    *message(&mut filler) =
        proto::Message { account_keys: vec![vec![7; 32]; 20], ..Default::default() };
    for (number, block) in chain.iter_mut().enumerate() {
        *block = renumbered(SimulatedBlock {
            transactions: vec![filler.clone(); PER_BLOCK],
            meta: block.meta.clone(),
        });
        let ((), payloads) =
            tokio::join!(geyser.send(block.contents()), quick.until_block(block.meta.slot));
        assert_eq!(payloads.len(), PER_BLOCK + 1);
        if number == 1 {
            assert_eq!(paused.until_block(block.meta.slot).await.len(), 2 * (PER_BLOCK + 1));
        }
    }

    let mut received = 0;
    let last = loop {
        let params = stuck.next().await["params"].take();
        if params["result"].is_null() {
            break params;
        }
        let position = received % (PER_BLOCK + 1);
        assert!(
            params["result"]["transactionIndex"] == position || position == PER_BLOCK,
            "nothing is skipped"
        );
        received += 1;
    };
    let reason = "the subscriber fell more than 25000 transactions behind";
    assert_eq!(last, json!({"subscription": id, "error": reason}));
    let Some(Message::Close(Some(close))) = stuck.frame().await else {
        panic!("it should be closed")
    };
    assert_eq!((u16::from(close.code), close.reason.as_str()), (1008, reason));
}
