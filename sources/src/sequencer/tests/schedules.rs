//! Seeded worlds: a chain with forks, up to three endpoints with every fault, perhaps an RPC source,
//! and a stream subscriber at each commitment. What comes out is compared with the chain itself.

use std::collections::{BTreeMap, VecDeque};

use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use slotflow_chain::{Commitment, base58};
use slotflow_operators::live::{Feed, Feeds, Payload, Query};

use super::*;
use crate::Sealing;

const RPC: SourceId = 3;
/// Rare schedules that have found faults.
const HARD_SEEDS: [u64; 3] = [2728, 14_839, 18_184];

/// One block of the lasting chain, and the dead fork that ran beside it.
struct Step {
    winner: Arc<Block>,
    losers: Vec<Arc<Block>>,
}

fn chain(random: &mut ChaCha8Rng) -> Vec<Step> {
    let (mut parent, mut slot) = ("9".to_owned(), 9);
    let step = |_| {
        let (mut losers, mut rival_parent) = (Vec::new(), parent.clone());
        let next = slot + random.random_range(1..4);
        // A loser may be below the winner, in its slot, or above it.
        for rival in (slot + 1..=next + 1).filter(|_| random.random_bool(0.15)).collect::<Vec<_>>()
        {
            let name = format!("{rival}{}", if rival > next { "y" } else { "x" });
            losers.push(block(
                &name,
                &std::mem::replace(&mut rival_parent, name.clone()),
                random.random_range(1..4),
            ));
        }
        let winner = block(&next.to_string(), &parent, random.random_range(0..5));
        (parent, slot) = (next.to_string(), next);
        Step { winner, losers }
    };
    (0..18).map(step).collect()
}

struct Endpoint {
    is_healthy: bool,
    has_ids: bool,
    can_replay: bool,
    sealing: Sealing,
    next_id: u64,
    /// The next step that it will send.
    position: usize,
    /// It sends nothing until this time: it is dead, stalled or lagging.
    silent_until: usize,
    /// While it is on a minority fork, the last block of that.
    minority: Option<String>,
    is_connected: bool,
    queue: VecDeque<Message>,
}

impl Endpoint {
    fn new(random: &mut ChaCha8Rng, is_healthy: bool, filter: &Filter) -> Self {
        let sealing = if !filter.is_everything() && random.random() {
            Sealing::ByOrder
        } else {
            Sealing::ByCount
        };
        Self {
            is_healthy,
            has_ids: random.random_bool(0.7),
            can_replay: sealing == Sealing::ByCount && random.random(),
            sealing,
            next_id: 0,
            position: 0,
            silent_until: if is_healthy { 0 } else { random.random_range(0..4) },
            minority: None,
            is_connected: false,
            queue: VecDeque::new(),
        }
    }

    /// Queues what it has to say once the chain has got to `steps`.
    fn advance(
        &mut self,
        random: &mut ChaCha8Rng,
        steps: &[Step],
        resume: Option<Slot>,
        filter: &Filter,
    ) {
        let now = steps.len() - 1;
        if !self.is_healthy {
            match random.random_range(0..20) {
                0 | 1 => self.silent_until = now + random.random_range(1..8),
                2..5 => self.is_connected = false,
                5 => {
                    self.minority =
                        Some(steps[self.position.min(now)].winner.header.parent_hash.to_string())
                }
                _ => {}
            }
        }
        if now < self.silent_until {
            return;
        }
        let mut joins_midway = false;
        if !std::mem::replace(&mut self.is_connected, true) {
            let replayed = steps.iter().position(|step| {
                self.can_replay && resume.is_some_and(|slot| step.winner.slot() >= slot)
            });
            (self.position, self.next_id) = (replayed.unwrap_or(now), random.random_range(0..3));
            joins_midway = replayed.is_none() && !self.is_healthy;
            (self.queue, self.minority) = ([Message::Connected(self.sealing)].into(), None);
        }
        for step in &steps[self.position..] {
            let mut messages = self.messages(random, step, filter);
            if std::mem::take(&mut joins_midway) {
                messages.drain(..random.random_range(0..=messages.len()));
            }
            self.queue.extend(messages);
        }
        self.position = steps.len();
    }

    fn messages(&mut self, random: &mut ChaCha8Rng, step: &Step, filter: &Filter) -> Vec<Message> {
        let slot = step.winner.slot();
        if let Some(parent) = &mut self.minority {
            let own = block(&format!("{slot}m"), parent, 2);
            *parent = own.header.hash.to_string();
            return self.bank(random, &own, filter).0;
        }
        let mut rival = Vec::new();
        for loser in step.losers.iter().take(random.random_range(0..4)) {
            rival.extend(self.bank(random, loser, filter).0);
        }
        rival.truncate(random.random_range(0..=rival.len() * 2));
        let (own, id) = self.bank(random, &step.winner, filter);
        let mut messages = if self.has_ids {
            interleave(random, rival, own)
        } else {
            // Without ids, a validator runs one bank of a slot at a time, and may not say that it dropped one.
            let announced = step.losers.iter().filter(|_| random.random());
            let endings = announced.flat_map(|loser| notice(loser.slot(), Notice::Dead));
            let rival: Vec<_> = rival.into_iter().chain(endings).collect();
            if step.losers.iter().any(|loser| loser.slot() == slot) {
                [rival, own].concat()
            } else {
                interleave(random, rival, own)
            }
        };
        for (level, chance) in [(Notice::Confirmed, 0.6), (Notice::Finalized, 0.5)] {
            messages.extend(random.random_bool(chance).then_some(Message::Status {
                slot,
                bank: id,
                notice: level,
            }));
        }
        messages
    }

    fn bank(
        &mut self,
        random: &mut ChaCha8Rng,
        block: &Block,
        filter: &Filter,
    ) -> (Vec<Message>, Option<u64>) {
        self.next_id += 1;
        let id = self.has_ids.then_some(self.next_id);
        let mut messages = contents(block, id.unwrap_or(0));
        messages.retain_mut(|message| match message {
            Message::Transaction { transaction, role, .. } if !filter.takes(transaction) => {
                *role = Role::Omitted;
                self.sealing == Sealing::ByCount
            }
            _ => true,
        });
        // Only on servers without ids can the meta overtake.
        let shuffled = messages.len() - usize::from(self.has_ids);
        messages[..shuffled].shuffle(random);
        messages
            .insert(0, Message::Status { slot: block.slot(), bank: id, notice: Notice::Created });
        (messages, id)
    }
}

fn interleave(random: &mut ChaCha8Rng, first: Vec<Message>, second: Vec<Message>) -> Vec<Message> {
    let mut turns: Vec<usize> = [vec![0; first.len()], vec![1; second.len()]].concat();
    turns.shuffle(random);
    let mut streams = [first.into_iter(), second.into_iter()];
    turns.into_iter().filter_map(|turn| streams[turn].next()).collect()
}

/// Applies a stream's messages as the docs tell a client to.
#[derive(Default)]
struct Client {
    held: BTreeMap<Slot, Vec<String>>,
    gaps: Vec<(Slot, Slot)>,
    first: Option<Slot>,
    finalized: Slot,
    /// The messages in short, for when a check fails.
    log: String,
}

impl Client {
    fn take(&mut self, payload: &Value) {
        let number = |key: &str| payload[key].as_u64().unwrap();
        assert!(payload["cursor"].is_string());
        let [kind, slot, first, last] = ["type", "slot", "first", "last"].map(|key| &payload[key]);
        self.log +=
            &format!("{kind} {slot} {first} {last}; ").replace(" null", "").replace('"', "");
        match payload["type"].as_str().unwrap() {
            "transaction" => {
                assert!(
                    number("slot") > self.finalized
                        && self.held.keys().all(|&held| held <= number("slot"))
                );
                self.first.get_or_insert(number("slot"));
                let signature = payload["transaction"]["signatures"][0].as_str().unwrap();
                self.held.entry(number("slot")).or_default().push(signature.into());
            }
            "rollback" => {
                assert!(number("slot") >= self.finalized, "nothing finalized is rolled back");
                self.held.retain(|&slot, _| slot <= number("slot"));
            }
            "gap" => self.gaps.push((number("first"), number("last"))),
            "finalized" => self.finalized = number("slot"),
            _ => {}
        }
    }
}

struct World {
    sequencer: Sequencer,
    model: Model,
    feeds: Feeds<usize>,
    clients: [Client; 3],
}

impl World {
    fn run(&mut self, act: impl FnOnce(&mut Sequencer, &mut Vec<ChainEvent>)) {
        let mut events = Vec::new();
        act(&mut self.sequencer, &mut events);
        let mut post = |client: usize, payload: &Payload, _| {
            self.clients[client].take(&serde_json::from_slice(payload).unwrap())
        };
        for event in &events {
            self.model.take(event);
            self.feeds.event(event, &mut post).unwrap();
        }
        self.feeds.settle(&mut post);
    }

    /// Fetches what is missing, as an RPC source would, and `ahead` slots past the finalized head.
    fn fill(&mut self, steps: &[Step], ahead: Slot) {
        let Heads { gaps: mut wanted, finalized, .. } = self.sequencer.heads();
        wanted.extend(
            self.sequencer.hole().into_iter().chain(finalized.map(|head| (head + 1, head + ahead))),
        );
        for step in steps.iter().filter(|step| is_within(&wanted, step.winner.slot())) {
            self.run(|sequencer, events| {
                sequencer.push(RPC, Message::Finalized((*step.winner).clone()), events)
            });
        }
    }
}

fn is_within(ranges: &[(Slot, Slot)], slot: Slot) -> bool {
    ranges.iter().any(|&(first, last)| (first..=last).contains(&slot))
}

/// Returns how many gaps were left.
fn check(seed: u64) -> usize {
    let random = &mut ChaCha8Rng::seed_from_u64(seed);
    let steps = chain(random);
    let filter = Filter {
        accounts: random.random_bool(0.3).then_some([0; 32]).into_iter().collect(),
        successful_only: false,
        ..Filter::default()
    };
    let (has_healthy, has_rpc) = (random.random_bool(0.3), random.random_bool(0.4));
    let mut endpoints: Vec<_> = (0..random.random_range(1..=3))
        .map(|n| Endpoint::new(random, has_healthy && n == 0, &filter))
        .collect();
    let sequencer = Sequencer::new(RPC + 1, filter.clone().into(), Coverage::default());
    let mut world = World {
        sequencer,
        model: Model::default(),
        feeds: Feeds::new(&Default::default(), &Default::default()),
        clients: Default::default(),
    };
    let query = Arc::new(
        Query::from_json(
            r#"{"transactions": [{}], "fields": {"transaction": {"signatures": true}}}"#,
        )
        .unwrap(),
    );
    for commitment in Commitment::ALL {
        world.feeds.subscribe(Feed::Stream(commitment), commitment as usize, query.clone());
    }

    for now in 1..steps.len() {
        let resume = world.sequencer.resume_slot();
        endpoints
            .iter_mut()
            .for_each(|endpoint| endpoint.advance(random, &steps[..now], resume, &filter));
        let is_owed = |endpoint: &Endpoint| !endpoint.queue.is_empty() && endpoint.is_healthy;
        while endpoints.iter().any(is_owed) || random.random_bool(0.9) {
            let source = random.random_range(0..endpoints.len());
            let queue = &mut endpoints[source].queue;
            let batch = queue.drain(..random.random_range(0..=queue.len().min(8)));
            world.run(|sequencer, events| {
                batch.for_each(|message| sequencer.push(source, message, events))
            });
        }
        if now + 1 == steps.len() && has_healthy {
            let confirmation = notice(steps[now - 1].winner.slot(), Notice::Confirmed).remove(0);
            world.run(|sequencer, events| sequencer.push(0, confirmation, events));
        }
        (0..random.random_range(0..8)).for_each(|_| world.run(Sequencer::tick));
        if has_rpc && random.random() {
            world.fill(&steps[..now], random.random_range(0..3));
        }
    }
    let last = &steps.last().unwrap().winner;
    let ending = [
        vec![Message::Connected(Sealing::ByCount)],
        contents(last, 1),
        notice(last.slot(), Notice::Finalized),
    ];
    world.run(|sequencer, events| {
        ending.concat().into_iter().for_each(|message| sequencer.push(0, message, events))
    });
    world.run(Sequencer::flush);
    if has_rpc {
        world.fill(&steps, 0);
    }

    let Heads { first, finalized, gaps, .. } = world.sequencer.heads();
    let taken = |block: &Block| {
        block.transactions.iter().filter(|raw| filter.takes(raw)).cloned().collect::<Vec<_>>()
    };
    assert_eq!((finalized, world.model.applied.len()), (Some(last.slot()), 0));
    assert!(gaps.is_empty() || !(has_healthy || has_rpc), "one good source leaves no gap");
    assert!(!has_healthy || first <= Some(steps[0].winner.slot()));
    world.model.finalized.sort_by_key(|block| block.slot());
    let stored: Vec<_> = world
        .model
        .finalized
        .iter()
        .map(|block| (block.header.clone(), block.transactions.clone()))
        .collect();
    let lasting = steps
        .iter()
        .map(|step| &step.winner)
        .filter(|block| Some(block.slot()) >= first && !is_within(&gaps, block.slot()));
    assert!(
        stored == lasting.map(|block| (block.header.clone(), taken(block))).collect::<Vec<_>>(),
        "history is the lasting chain"
    );

    for (client, commitment) in world.clients.iter_mut().zip(Commitment::ALL) {
        assert_eq!(client.finalized, last.slot());
        for block in steps.iter().map(|step| &step.winner) {
            let mut expected: Vec<_> = taken(block)
                .iter()
                .map(|raw| base58::encode(signature_of(&raw.bytes).unwrap()))
                .collect();
            let mut held = client.held.remove(&block.slot()).unwrap_or_default();
            let may_lack = is_within(&client.gaps, block.slot())
                || client.first.is_none_or(|first| block.slot() < first);
            expected.sort();
            held.sort();
            assert!(
                held == expected || (held.is_empty() && may_lack),
                "{commitment:?} has slot {} wrong: {}",
                block.slot(),
                client.log
            );
        }
        assert_eq!(client.held, BTreeMap::new(), "{commitment:?} keeps nothing of a dead fork");
    }
    gaps.len()
}

#[test]
fn promises_1_2_and_4_hold_under_any_schedule() {
    let seeds = std::env::var("SLOTFLOW_SEEDS").map_or(2000, |count| count.parse().unwrap());
    let run =
        |seed| std::panic::catch_unwind(|| check(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    assert!(
        (0..seeds).chain(HARD_SEEDS).map(run).sum::<usize>() > 0,
        "some schedules should leave gaps"
    );
}
