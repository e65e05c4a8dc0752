//! What the tests share: the server under test, its peers, and plain models to compare it with.

pub mod actions;
pub mod exports;
pub mod get_block;
mod node;
pub mod queries;
pub mod records;
pub mod reference;
pub mod script;
mod server;
mod services;
mod stores;
mod subscriber;
mod tables;
pub mod views;

use std::io::Write;
use std::time::{Duration, Instant};

use flate2::write::GzEncoder;
pub use node::{Node, Spoiled};
pub use server::{Folder, Server};
pub use services::{Backend, ClickHouse, Geyser, OwnClickHouse, Redis};
use slotflow_sources::simulator::{Settings, SimulatedBlock, Simulator};
pub use stores::{Writer, assert_rebuilt, assert_rebuilt_blocks, read_blocks, read_capture};
pub use subscriber::Subscriber;
pub use tables::assert_holds;
use yellowstone_grpc_proto::prelude::{SlotStatus, SubscribeUpdate};

/// Only a hang reaches this. No test measures speed.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `check` gives a value.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub fn simulator(seed: u64, transactions: usize, fork_chance: f64) -> Simulator {
    Simulator::new(Settings { seed, transactions, fork_chance, ..Settings::default() })
}

/// A chain without forks.
pub fn blocks(seed: u64, count: usize, transactions: usize) -> Vec<SimulatedBlock> {
    let mut simulator = simulator(seed, transactions, 0.0);
    (0..count).map(|_| simulator.step().block).collect()
}

/// A chain with a block in every `step`th slot.
pub fn spaced(count: usize, step: u64) -> Vec<SimulatedBlock> {
    let mut simulator = simulator(1, 30, 0.0);
    let first = simulator.step().block;
    let next =
        |parent: &SimulatedBlock| Some(simulator.block(parent.meta.slot + step, &parent.meta));
    std::iter::successors(Some(first), next).take(count).collect()
}

/// Each block in order, and the notice that finalizes it.
pub fn updates(blocks: &[SimulatedBlock]) -> Vec<SubscribeUpdate> {
    blocks
        .iter()
        .flat_map(|block| {
            [block.contents(), vec![block.status(SlotStatus::SlotFinalized)]].concat()
        })
        .collect()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn base58(bytes: impl AsRef<[u8]>) -> String {
    bs58::encode(bytes).into_string()
}

/// Compares two long lists, and shows only the first difference.
#[track_caller]
pub fn assert_same(actual: &[serde_json::Value], expected: &[serde_json::Value], context: &str) {
    for (position, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            actual == expected,
            "{context}: item {position} is\n{actual}\nand should be\n{expected}"
        );
    }
    assert_eq!(actual.len(), expected.len(), "{context}: lengths differ");
}
