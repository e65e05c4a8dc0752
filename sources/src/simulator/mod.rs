//! A simulated cluster: a seeded chain with forks, and an endpoint to serve it.
//!
//! The same settings always give the same updates. Transactions arrive out of order, a sibling
//! bank runs interleaved with the one that wins, and it dies with or without a notice.

mod archive;
mod builder;
mod endpoint;
mod get_block;
mod subscription;
mod traffic;

use std::collections::VecDeque;

use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use slotflow_chain::{Slot, base58};
use yellowstone_grpc_proto::prelude::subscribe_update::UpdateOneof;
use yellowstone_grpc_proto::prelude::{self as proto, SlotStatus};

pub use self::endpoint::{Behaviour, Endpoint, Session};
use self::traffic::Traffic;

/// Slots in a second, on today's chain.
pub const SLOTS_PER_SECOND: u64 = 5;

/// What kind of chain to simulate.
#[derive(Debug, Clone)]
pub struct Settings {
    /// Decides everything that the other settings do not.
    pub seed: u64,
    /// The slot of the first block.
    pub first_slot: Slot,
    /// Its time, in Unix seconds.
    pub first_time: i64,
    /// By how many milliseconds each slot moves the time on.
    pub slot_millis: u64,
    /// The average number of transactions in a block.
    pub transactions: usize,
    /// The chance that a block has a sibling, which dies.
    pub fork_chance: f64,
    /// How many blocks are built on one before it is finalized.
    pub finality: usize,
    /// Whether two of the busy pools trade SOL for USDC, which gives SOL a price.
    pub has_dollars: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            seed: 1,
            first_slot: 500_000_000,
            first_time: 1_798_761_600,
            slot_millis: 1000 / SLOTS_PER_SECOND,
            transactions: 400,
            fork_chance: 0.05,
            finality: 2,
            has_dollars: false,
        }
    }
}

/// A block as a validator would report it.
#[derive(Debug, Clone, PartialEq)]
pub struct SimulatedBlock {
    /// Its meta.
    pub meta: proto::SubscribeUpdateBlockMeta,
    /// Its transactions, in order.
    pub transactions: Vec<proto::SubscribeUpdateTransactionInfo>,
}

impl SimulatedBlock {
    /// The update for one of its transactions.
    pub fn transaction(&self, index: usize) -> proto::SubscribeUpdate {
        update(UpdateOneof::Transaction(proto::SubscribeUpdateTransaction {
            transaction: Some(self.transactions[index].clone()),
            slot: self.meta.slot,
            bank_id: self.meta.bank_id,
        }))
    }

    /// The update for its meta.
    pub fn block_meta(&self) -> proto::SubscribeUpdate {
        update(UpdateOneof::BlockMeta(self.meta.clone()))
    }

    /// The update for a change of its status.
    pub fn status(&self, status: SlotStatus) -> proto::SubscribeUpdate {
        status_update(&self.meta, status)
    }

    /// Its transactions in order, and then its meta.
    pub fn contents(&self) -> Vec<proto::SubscribeUpdate> {
        (0..self.transactions.len())
            .map(|index| self.transaction(index))
            .chain([self.block_meta()])
            .collect()
    }
}

/// One block of the lasting chain, and all that a subscriber is sent while it is made.
#[derive(Debug, Clone)]
pub struct Step {
    /// The block that will be finalized.
    pub block: SimulatedBlock,
    /// Its sibling, which will not.
    pub abandoned: Option<SimulatedBlock>,
    /// The updates, in order.
    pub updates: Vec<proto::SubscribeUpdate>,
}

/// See the module's documentation.
pub struct Simulator {
    settings: Settings,
    random: ChaCha8Rng,
    traffic: Traffic,
    head: proto::SubscribeUpdateBlockMeta,
    unfinalized: VecDeque<proto::SubscribeUpdateBlockMeta>,
    banks: u64,
}

impl Simulator {
    /// A chain that has no blocks yet.
    pub fn new(settings: Settings) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(settings.seed);
        let head = proto::SubscribeUpdateBlockMeta {
            slot: settings.first_slot.saturating_sub(1),
            blockhash: base58::encode(&random.random::<[u8; 32]>()),
            block_height: Some(proto::BlockHeight { block_height: settings.first_slot / 10 * 9 }),
            ..Default::default()
        };
        let traffic = Traffic::new(random.random(), settings.has_dollars);
        Self { settings, random, traffic, head, unfinalized: VecDeque::new(), banks: 0 }
    }

    /// Makes a block in `slot` on top of `parent`, without adding it to the chain.
    pub fn block(
        &mut self,
        slot: Slot,
        parent: &proto::SubscribeUpdateBlockMeta,
    ) -> SimulatedBlock {
        let average = self.settings.transactions;
        let count = self.random.random_range(average.div_ceil(2)..=average + average / 2) as u64;
        let transactions: Vec<_> =
            (0..count).map(|index| self.traffic.transaction(index)).collect();
        let fees: u64 = transactions.iter().filter_map(|info| Some(info.meta.as_ref()?.fee)).sum();
        let reward = proto::Reward {
            pubkey: base58::encode(&self.traffic.leader(slot)),
            lamports: (fees / 2) as i64,
            post_balance: 1_000_000_000_000 + fees / 2,
            reward_type: proto::RewardType::Fee.into(),
            ..Default::default()
        };
        let elapsed =
            slot.saturating_sub(self.settings.first_slot) * self.settings.slot_millis / 1000;
        self.banks += 1;
        let meta = proto::SubscribeUpdateBlockMeta {
            slot,
            blockhash: base58::encode(&self.random.random::<[u8; 32]>()),
            rewards: Some(proto::Rewards { rewards: vec![reward], num_partitions: None }),
            block_time: Some(proto::UnixTimestamp {
                timestamp: self.settings.first_time + elapsed as i64,
            }),
            block_height: parent
                .block_height
                .map(|below| proto::BlockHeight { block_height: below.block_height + 1 }),
            parent_slot: parent.slot,
            parent_blockhash: parent.blockhash.clone(),
            executed_transaction_count: count,
            entries_count: count.div_ceil(4),
            bank_id: self.banks,
        };
        SimulatedBlock { meta, transactions }
    }

    /// Extends the chain by one block.
    pub fn step(&mut self) -> Step {
        let parent = self.head.clone();
        let is_first = self.banks == 0;
        let forks = !is_first && self.random.random_bool(self.settings.fork_chance);
        let skips = !is_first && self.random.random_bool(0.02);
        let abandoned = forks.then(|| self.block(parent.slot + 1, &parent));
        let block = self.block(parent.slot + 1 + u64::from(forks) + u64::from(skips), &parent);

        let mut updates = self.execution(&block);
        if let Some(sibling) = &abandoned {
            let mut rival = self.execution(sibling);
            if self.random.random_bool(0.5) {
                rival.truncate(rival.len() / 2);
                rival.push(sibling.status(SlotStatus::SlotDead));
            }
            updates = self.interleave(rival, updates);
        }
        self.head = block.meta.clone();
        updates.push(block.status(SlotStatus::SlotConfirmed));
        self.unfinalized.push_back(block.meta.clone());
        updates.extend(self.finalize(self.settings.finality));
        Step { block, abandoned, updates }
    }

    /// The updates that finalize all but the highest `keep` blocks.
    pub fn finalize(&mut self, keep: usize) -> Vec<proto::SubscribeUpdate> {
        let finalized = self.unfinalized.drain(..self.unfinalized.len().saturating_sub(keep));
        finalized.map(|meta| status_update(&meta, SlotStatus::SlotFinalized)).collect()
    }

    /// A bank's updates. Its threads finish transactions slightly out of order.
    fn execution(&mut self, block: &SimulatedBlock) -> Vec<proto::SubscribeUpdate> {
        let mut updates = block.contents();
        updates[..block.transactions.len()]
            .chunks_mut(8)
            .for_each(|run| run.shuffle(&mut self.random));
        updates.insert(0, block.status(SlotStatus::SlotCreatedBank));
        updates.push(block.status(SlotStatus::SlotProcessed));
        updates
    }

    /// Merges two streams, giving the first a head start.
    fn interleave<T>(&mut self, first: Vec<T>, second: Vec<T>) -> Vec<T> {
        let (mut first, mut second) = (first.into_iter(), second.into_iter());
        let head_start = first.len() / 2 + 1;
        let mut merged: Vec<T> = first.by_ref().take(head_start).collect();
        while first.len() + second.len() > 0 {
            merged.extend(if self.random.random() { first.next() } else { second.next() });
        }
        merged
    }
}

fn status_update(
    meta: &proto::SubscribeUpdateBlockMeta,
    status: SlotStatus,
) -> proto::SubscribeUpdate {
    update(UpdateOneof::Slot(proto::SubscribeUpdateSlot {
        slot: meta.slot,
        parent: Some(meta.parent_slot),
        status: status.into(),
        dead_error: None,
        bank_id: (status != SlotStatus::SlotDead).then_some(meta.bank_id),
    }))
}

fn update(body: UpdateOneof) -> proto::SubscribeUpdate {
    proto::SubscribeUpdate { update_oneof: Some(body), ..Default::default() }
}
