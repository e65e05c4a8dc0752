//! The sequencer against a plain model, on scripts and on seeded schedules.

mod schedules;

use std::collections::BTreeSet;

use prost::Message as _;
use slotflow_chain::{Block, BlockHeader};
use yellowstone_grpc_proto::prelude as proto;

use super::*;

/// A block named like "12b", with `count` transactions, which pay from two accounts in turn.
fn block(name: &str, parent: &str, count: u32) -> Arc<Block> {
    let slot = |name: &str| name.trim_end_matches(char::is_alphabetic).parse().unwrap();
    let transaction = |index: u32| {
        let signature = format!("{:64}", format!("{name} {index}")).into_bytes();
        let message =
            proto::Message { account_keys: vec![vec![index as u8 % 2; 32]], ..Default::default() };
        let signed =
            proto::Transaction { signatures: vec![signature.clone()], message: Some(message) };
        let info = proto::SubscribeUpdateTransactionInfo {
            signature,
            transaction: Some(signed),
            meta: Some(Default::default()),
            ..Default::default()
        };
        RawTransaction { index, bytes: info.encode_to_vec().into() }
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
    Arc::new(Block {
        header: header.into(),
        transactions: (0..count).map(transaction).collect(),
        omitted: Default::default(),
    })
}

/// A block's transactions and then its meta.
fn contents(block: &Block, bank: u64) -> Vec<Message> {
    let transaction = |transaction: &RawTransaction| Message::Transaction {
        slot: block.slot(),
        bank,
        transaction: transaction.clone(),
        role: Role::Content,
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
                assert!(
                    self.applied.len() >= self.confirmed,
                    "in these chains, what is confirmed lasts"
                );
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
            ChainEvent::Wanted { .. } => {}
        }
    }
}

struct Harness {
    sequencer: Sequencer,
    model: Model,
}

impl Harness {
    fn new() -> Self {
        Self {
            sequencer: Sequencer::new(3, Arc::default(), Coverage::default()),
            model: Model::default(),
        }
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
            ChainEvent::Wanted { first, .. } => format!("wanted:{first}"),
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
        let second = [
            contents(&block("10b", "9", 2), second_id),
            vec![Message::Status { slot: 10, bank: Some(second_id), notice: Notice::Finalized }],
        ];
        assert_eq!(harness.push(0, &second.concat()), "undo:10a apply:10b confirm:10b final:10b");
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

#[test]
fn a_source_that_is_ahead_does_not_take_slots_from_one_that_is_following() {
    let mut harness = Harness::new();
    harness.push(0, &contents(&block("10", "9", 1), 1));
    assert_eq!(harness.push(1, &contents(&block("12", "11", 2), 1)[..1]), "");
    assert_eq!(
        harness.push(0, &contents(&block("11", "10", 1), 2)),
        "11.0 closed:11 12.0 apply:11"
    );
    assert_eq!(harness.push(0, &contents(&block("900000", "12", 2), 3)[..1]), "");
    assert_eq!(harness.push(0, &contents(&block("12", "11", 2), 4)), "12.1 closed:12 apply:12");
    assert_eq!(harness.wait(100), "");
    assert_eq!(
        harness.push(0, &contents(&block("13", "12", 2), 5)[..1]),
        "13.0",
        "a stray slot silences nothing"
    );
}

#[test]
fn a_source_on_a_minority_fork_is_not_streamed() {
    let mut harness = Harness::new();
    harness.push(0, &[contents(&block("10", "9", 0), 1), notice(10, Notice::Finalized)].concat());
    harness.push(
        1,
        &[contents(&block("10x", "9", 0), 1), contents(&block("11x", "10x", 0), 2)].concat(),
    );
    assert_eq!(harness.push(1, &contents(&block("12x", "11x", 1), 3)), "");
    assert_eq!(harness.push(0, &contents(&block("12", "10", 1), 2)), "12.0 closed:12 apply:12");
}

#[test]
fn a_source_that_leaves_transactions_out_or_follows_another_chain_is_reported() {
    let mut harness = Harness::new();
    harness.push(0, &[contents(&block("10", "9", 0), 1), notice(10, Notice::Finalized)].concat());
    harness.push(
        0,
        &[&contents(&block("11", "10", 3), 2)[1..], &notice(11, Notice::Finalized)].concat(),
    );
    harness.wait(100);
    harness.push(1, &[Message::Finalized((*block("11x", "10x", 0)).clone())]);
    let faults: Vec<_> = harness.sequencer.faults().collect();
    assert_eq!(
        faults,
        [(0, Fault::Short { slot: 11, got: 2, of: 3 }), (1, Fault::OtherChain { slot: 11 })]
    );
    assert_eq!(harness.model.finalized.len(), 1);
}

#[test]
fn without_ids_a_bank_that_is_abandoned_silently_is_never_mixed_into_the_next() {
    let (dead, winner) = (contents(&block("10a", "9", 3), 0), block("10b", "9", 3));
    let (own, created) = (contents(&winner, 0), notice(10, Notice::Created));
    for (announced, expected) in [(&created[..], vec![winner]), (&[], Vec::new())] {
        let mut harness = Harness::new();
        harness.push(
            0,
            &[
                announced,
                &dead[..2],
                announced,
                &own[2..],
                &own[..2],
                &notice(10, Notice::Finalized),
            ]
            .concat(),
        );
        harness.push(
            0,
            &[contents(&block("11", "10b", 0), 0), notice(11, Notice::Finalized)].concat(),
        );
        harness.model.finalized.retain(|block| block.slot() == 10);
        let contents = |blocks: &[Arc<Block>]| {
            blocks.iter().map(|block| block.transactions.clone()).collect::<Vec<_>>()
        };
        assert_eq!(contents(&harness.model.finalized), contents(&expected));
    }
}

#[test]
fn a_gap_is_not_filled_from_another_chain() {
    let mut harness = Harness::new();
    let finalized = |name, parent| Message::Finalized((*block(name, parent, 0)).clone());
    harness.push(0, &[finalized("10", "9"), finalized("14", "13")]);
    assert_eq!(
        harness
            .push(1, &[finalized("11x", "10x"), finalized("12x", "11x"), finalized("13x", "12x")]),
        ""
    );
    assert_eq!(harness.push(2, &[finalized("13x", "10")]), "");
    assert_eq!(harness.push(2, &[finalized("13", "10")]), "backfill:13");
}
