//! Promise 5, in process: no damage to a transaction's bytes can panic a worker or break the JSON.

use std::sync::Arc;

use prost::Message;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, BlockHeader, ChainEvent, RawTransaction};
use slotflow_operators::decode::Decoders;
use slotflow_operators::live::{Feed, Feeds, Payload, Query};
use slotflow_operators::rows::{RowBuilder, rebuild};

use crate::support::blocks;
use crate::support::queries::everything;

#[test]
fn promise_5_damaged_bytes_give_a_row_and_a_valid_payload() {
    let mut originals = blocks(1, 1, 60).remove(0).transactions;
    // Without stack heights, the call tree depends on the log, which gives the damage more to reach.
    for group in originals
        .iter_mut()
        .step_by(2)
        .flat_map(|info| &mut info.meta.as_mut().unwrap().inner_instructions)
    {
        group.instructions.iter_mut().for_each(|call| call.stack_height = None);
    }
    let registry = Decoders::default().current();
    let (mut feeds, mut builder) =
        (Feeds::new(&Default::default(), &Default::default()), RowBuilder::default());
    feeds.subscribe(
        Feed::Spray,
        (),
        Arc::new(Query::from_json(&everything().to_string()).unwrap()),
    );
    let header = Arc::new(BlockHeader {
        slot: 1,
        hash: "b".into(),
        parent_slot: 0,
        parent_hash: "a".into(),
        height: None,
        time: Some(i64::MAX),
        transaction_count: 1,
        rewards: Vec::new(),
    });
    let mut malformed = 0;
    let seeds = std::env::var("SLOTFLOW_SEEDS").map_or(2000, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut bytes = originals[seed as usize % originals.len()].encode_to_vec();
        for _ in 0..random.random_range(1..6) {
            let position = random.random_range(0..bytes.len());
            bytes[position] =
                [0, 1, 2, b'3', b' ', b'"', 0xff, random.random()][random.random_range(0..8)];
        }
        let transaction = RawTransaction { index: 0, bytes: bytes.into() };
        let block = Block {
            header: header.clone(),
            transactions: vec![transaction.clone()],
            omitted: Default::default(),
        };
        let mut payloads = Vec::new();
        let mut post = |(), payload: &Payload, _| {
            payloads.push(serde_json::from_slice::<serde_json::Value>(payload).is_ok())
        };
        let outcome = feeds.event(&ChainEvent::Seen { slot: 1, transaction, source: 0 }, &mut post);
        let rows = builder.build(&block, &registry);
        let causes = &rows[Table::Transactions]["malformed"];
        assert_eq!(
            (payloads, causes.len(), causes.is_valid(0)),
            (vec![true], 1, outcome.is_err()),
            "seed {seed}"
        );
        // What is stored gives the same rows again, and so the same payloads.
        let tables = Table::RAW.map(|table| rows[table].clone());
        let again = builder.build(
            &rebuild(&tables).unwrap_or_else(|why| panic!("seed {seed}: {why}"))[0],
            &registry,
        );
        for table in Table::ALL
            .into_iter()
            .filter(|table| !matches!(table, Table::Blocks | Table::Transactions))
        {
            assert_eq!(again[table], rows[table], "seed {seed}");
        }
        malformed += u64::from(outcome.is_err());
    }
    assert!(
        malformed > seeds / 20 && malformed < seeds,
        "some damage should be fatal, and some not"
    );
}
