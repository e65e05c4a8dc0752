//! The sequencer against a plain model, on scripts and on seeded schedules.

use std::collections::BTreeSet;

use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use slotflow_chain::{Block, BlockHeader};

use super::*;

/// A block named like "12b", with `count` transactions.
fn block(name: &str, parent: &str, count: u32) -> Arc<Block> {
    let slot = |name: &str| name.trim_end_matches(char::is_alphabetic).parse().unwrap();
    let transaction = |index: u32| {
        let bytes = [&[0x0a, 64], format!("{:64}", format!("{name} {index}")).as_bytes()].concat();
        RawTransaction { index, bytes: bytes.into() }
    };
    let header = BlockHeader {
        slot: slot(name),
        hash: name.into(),
        parent_slot: slot(parent),
        parent_hash: parent.into(),
        height: None,
        time: None,
        transaction_count: count,
        rewards: Vec::new(),
    };
    Arc::new(Block { header: header.into(), transactions: (0..count).map(transaction).collect() })
}

/// A block's transactions and then its meta.
fn contents(block: &Block, bank: u64) -> Vec<Message> {
    let transaction = |transaction: &RawTransaction| Message::Transaction {
        slot: block.slot(),
        bank,
        transaction: transaction.clone(),
        is_vote: false,
    };
    let meta = Message::BlockMeta { bank, header: block.header.clone() };
    block.transactions.iter().map(transaction).chain([meta]).collect()
}

fn notice(slot: Slot, notice: Notice) -> Vec<Message> {
    vec![Message::Status { slot, bank: None, notice }]
}

/// Checks the rules of the event stream, and keeps what it amounts to.
#[derive(Default)]
struct Model {
    seen: BTreeSet<(Slot, u32)>,
    floor: Slot,
    applied: Vec<Arc<Block>>,
    confirmed: usize,
    finalized: Vec<Arc<Block>>,
}

impl Model {
    fn take(&mut self, event: &ChainEvent) {
        match event {
            ChainEvent::Seen { slot, transaction, .. } => {
                assert!(*slot >= self.floor, "slots never decrease");
                assert!(self.seen.insert((*slot, transaction.index)), "nothing is seen twice");
                self.floor = *slot;
            }
            ChainEvent::Closed { header, .. } => {
                assert!(header.slot >= self.floor, "a slot is closed once");
                self.floor = header.slot + 1;
            }
            ChainEvent::Apply(block) => {
                let root = self.finalized.iter().max_by_key(|block| block.slot());
                if let Some(head) = self.applied.last().or(root) {
                    let is_child = block.header.parent_hash == head.header.hash;
                    assert!(
                        is_child || block.header.parent_slot > head.slot(),
                        "siblings are never applied together"
                    );
                }
                self.applied.push(block.clone());
            }
            ChainEvent::Undo(block) => {
                assert_eq!(self.applied.pop().as_ref(), Some(block));
                self.confirmed = self.confirmed.min(self.applied.len());
            }
            ChainEvent::Confirm(block) => {
                assert_eq!(&self.applied[self.confirmed], block);
                self.confirmed += 1;
            }
            ChainEvent::Finalize(block) => {
                assert_eq!(&self.applied.remove(0), block);
                self.confirmed -= 1;
                self.finalized.push(block.clone());
            }
            ChainEvent::Backfill(block) => self.finalized.push(block.clone()),
        }
    }
}

struct Harness {
    sequencer: Sequencer,
    model: Model,
}

impl Harness {
    fn new() -> Self {
        Self { sequencer: Sequencer::new(3, SlotSet::default()), model: Model::default() }
    }

    /// The events that follow from some messages, in short.
    fn push(&mut self, source: SourceId, messages: &[Message]) -> String {
        self.run(|sequencer, events| {
            messages.iter().for_each(|message| sequencer.push(source, message.clone(), events))
        })
    }

    fn wait(&mut self, ticks: Ticks) -> String {
        self.run(|sequencer, events| (0..ticks).for_each(|_| sequencer.tick(events)))
    }

    fn run(&mut self, act: impl FnOnce(&mut Sequencer, &mut Vec<ChainEvent>)) -> String {
        let mut events = Vec::new();
        act(&mut self.sequencer, &mut events);
        events.iter().for_each(|event| self.model.take(event));
        let words = events.iter().map(|event| match event {
            ChainEvent::Seen { slot, transaction, .. } => format!("{slot}.{}", transaction.index),
            ChainEvent::Closed { header, .. } => format!("closed:{}", header.hash),
            ChainEvent::Apply(block) => format!("apply:{}", block.header.hash),
            ChainEvent::Undo(block) => format!("undo:{}", block.header.hash),
            ChainEvent::Confirm(block) => format!("confirm:{}", block.header.hash),
            ChainEvent::Finalize(block) => format!("final:{}", block.header.hash),
            ChainEvent::Backfill(block) => format!("backfill:{}", block.header.hash),
        });
        words.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn an_early_meta_and_a_later_slot_both_wait_for_the_last_transaction() {
    let (mut harness, first) = (Harness::new(), contents(&block("10", "9", 2), 1));
    assert_eq!(harness.push(0, &first[1..]), "10.1");
    assert_eq!(harness.push(0, &contents(&block("11", "10", 1), 2)[..1]), "");
    assert_eq!(harness.push(0, &first[..1]), "10.0 closed:10 11.0 apply:10");
}

#[test]
fn a_silent_slot_holds_later_ones_until_it_times_out_and_its_rest_is_late() {
    let (mut harness, slow) = (Harness::new(), contents(&block("10", "9", 2), 1));
    assert_eq!(harness.push(0, &slow[..1]), "10.0");
    assert_eq!(harness.wait(100), "", "alone, it is in nobody's way");
    assert_eq!(harness.push(0, &contents(&block("11", "9", 2), 2)[..1]), "");
    assert_eq!(harness.wait(gate::PATIENCE), "");
    assert_eq!(harness.wait(1), "11.0");
    assert_eq!(harness.push(0, &slow[1..]), "apply:10");
}

#[test]
fn a_dead_or_skipped_slot_releases_later_ones_at_once() {
    for (ending, expected) in [
        (notice(10, Notice::Dead), "11.0 closed:11"),
        (notice(11, Notice::Confirmed), "confirm:11 11.0 closed:11"),
    ] {
        let mut harness = Harness::new();
        harness.push(0, &contents(&block("10", "9", 2), 1)[..1]);
        assert_eq!(harness.push(0, &contents(&block("11", "9", 1), 2)), "apply:11");
        assert_eq!(harness.push(0, &ending), expected);
    }
}

#[test]
fn a_block_joined_halfway_gets_its_notice_and_is_never_applied() {
    let mut harness = Harness::new();
    assert_eq!(harness.push(0, &contents(&block("10", "9", 2), 1)[1..]), "10.1");
    assert_eq!(harness.push(0, &notice(10, Notice::Finalized)), "");
    assert_eq!(harness.wait(100), "closed:10");
}

#[test]
fn a_second_bank_is_not_streamed_and_can_still_win() {
    for second_id in [0, 2] {
        let mut harness = Harness::new();
        assert_eq!(
            harness.push(0, &contents(&block("10a", "9", 1), second_id / 2)),
            "10.0 closed:10a apply:10a"
        );
        assert_eq!(harness.push(0, &contents(&block("10b", "9", 2), second_id)), "");
        assert_eq!(
            harness.push(0, &notice(10, Notice::Finalized)),
            "undo:10a apply:10b confirm:10b final:10b"
        );
    }
}

#[test]
fn a_missing_parent_is_waited_for_then_left_as_a_gap_then_filled() {
    let mut harness = Harness::new();
    harness.push(0, &[contents(&block("10", "9", 0), 1), notice(10, Notice::Finalized)].concat());
    assert_eq!(
        harness
            .push(0, &[contents(&block("13", "12", 0), 2), notice(13, Notice::Finalized)].concat()),
        "closed:13"
    );
    assert_eq!(harness.wait(forks::PATIENCE), "apply:13 confirm:13 final:13");
    assert_eq!(harness.sequencer.heads().gaps, [(11, 12)]);
    assert_eq!(harness.push(1, &contents(&block("12x", "10", 1), 1)), "");
    assert_eq!(harness.push(1, &contents(&block("12", "10", 1), 2)), "backfill:12");
    assert_eq!(harness.sequencer.heads().gaps, []);
}

/// What one connection delivers of a forked chain, with its own bank ids and its own disorder.
fn schedule(
    random: &mut ChaCha8Rng,
    steps: &[(Arc<Block>, Option<Arc<Block>>)],
    is_reliable: bool,
) -> Vec<Message> {
    let (has_ids, mut next_id) = (random.random_bool(0.7), random.random_range(1..100));
    let mut messages = vec![Message::Connected];
    for (position, (winner, loser)) in steps.iter().enumerate() {
        let mut bank = |block: &Block, random: &mut ChaCha8Rng| {
            next_id += 1;
            let id = if has_ids { next_id } else { 0 };
            let mut own = contents(block, id);
            own.shuffle(random);
            (own, Some(id).filter(|_| has_ids))
        };
        let (mut step, id) = bank(winner, random);
        if let Some(loser) = loser.as_ref().filter(|_| random.random_bool(0.8)) {
            let (mut rival, _) = bank(loser, random);
            rival.truncate(random.random_range(1..=rival.len() + 2));
            // Without ids, two banks of one slot can only follow each other, with a notice between.
            let can_interleave = has_ids || loser.slot() != winner.slot();
            if !can_interleave {
                rival.extend(notice(loser.slot(), Notice::Dead));
            }
            step.splice(0..0, rival);
            if can_interleave {
                step.shuffle(random);
            }
        }
        for level in [Notice::Confirmed, Notice::Finalized] {
            if position + 1 == steps.len() || random.random_bool(0.6) {
                step.push(Message::Status { slot: winner.slot(), bank: id, notice: level });
            }
        }
        if !is_reliable && random.random_bool(0.2) {
            step.insert(random.random_range(0..step.len()), Message::Connected);
        }
        step.retain(|message| {
            is_reliable
                || !matches!(message, Message::Transaction { .. })
                || random.random_bool(0.9)
        });
        messages.extend(step);
    }
    messages
}

#[test]
fn promises_1_and_2_any_schedule_finalizes_exactly_the_lasting_chain() {
    for seed in 0..1500 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (mut steps, mut parent, mut slot) = (Vec::new(), "9".to_owned(), 9);
        for _ in 0..random.random_range(1..14) {
            let skipped = random.random_range(0..3);
            let rival_slot = slot + 1 + random.random_range(0..=skipped);
            let loser = random
                .random_bool(0.4)
                .then(|| block(&format!("{rival_slot}x"), &parent, random.random_range(1..4)));
            slot += 1 + skipped;
            steps.push((block(&slot.to_string(), &parent, random.random_range(0..4)), loser));
            parent = slot.to_string();
        }
        let mut feeds: Vec<_> = (0..random.random_range(1..=3))
            .map(|source| schedule(&mut random, &steps, source == 0).into_iter())
            .collect();

        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut harness = Harness::new();
            while feeds.iter().any(|feed| feed.len() > 0) {
                let source = random.random_range(0..feeds.len());
                harness.push(
                    source,
                    &feeds[source].by_ref().take(random.random_range(1..8)).collect::<Vec<_>>(),
                );
                harness.wait(random.random_range(0..3));
            }
            harness.run(Sequencer::flush);
            harness.model.finalized.sort_by_key(|block| block.slot());
            assert_eq!(
                harness.model.finalized,
                steps.iter().map(|step| step.0.clone()).collect::<Vec<_>>()
            );
            assert_eq!(
                (harness.model.applied.len(), harness.sequencer.heads().gaps),
                (0, Vec::new())
            );
        }));
        assert!(outcome.is_ok(), "seed {seed}");
    }
}
