//! Seeded queries whose filters are drawn from the data, so that most of them match something.

use rand::rngs::ChaCha8Rng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use super::reference::{self, Block, Items};
use super::{Folder, Geyser, assert_same};

const FIELDS: [(&str, &str); 7] = [
    ("block", "number hash parentNumber parentHash height timestamp"),
    (
        "transaction",
        "transactionIndex version accountKeys addressTableLookups numRequiredSignatures numReadonlySignedAccounts \
        numReadonlyUnsignedAccounts recentBlockhash signatures err fee computeUnitsConsumed loadedAddresses feePayer hasDroppedLogMessages",
    ),
    (
        "instruction",
        "transactionIndex instructionAddress programId accounts data d1 d2 d4 d8 error computeUnitsConsumed isCommitted \
        hasDroppedLogMessages",
    ),
    ("balance", "transactionIndex account pre post"),
    (
        "tokenBalance",
        "transactionIndex account preMint postMint preOwner postOwner preProgramId postProgramId preDecimals postDecimals \
        preAmount postAmount",
    ),
    ("log", "transactionIndex logIndex instructionAddress programId kind message"),
    ("reward", "pubkey lamports postBalance rewardType commission"),
];

/// Each kind of request, with its filters and its relations.
const REQUESTS: [(&str, &str, &str); 6] = [
    ("transactions", "feePayer mentionsAccount", "instructions balances tokenBalances logs"),
    (
        "instructions",
        "programId programId discriminator d1 d2 d4 d8 a0 aN mentionsAccount isCommitted",
        "transaction transactionInstructions transactionBalances transactionTokenBalances innerInstructions parentInstructions logs",
    ),
    ("balances", "account", "transaction transactionInstructions"),
    (
        "tokenBalances",
        "account preMint postMint preOwner postOwner preProgramId postProgramId",
        "transaction transactionInstructions transactionBalances transactionTokenBalances",
    ),
    ("logs", "programId kind", "transaction instruction"),
    ("rewards", "pubkey", ""),
];

/// Every field of everything.
pub fn everything() -> Value {
    let all = |names: &str| names.split_whitespace().map(|name| (name, true)).collect::<Value>();
    let fields: Value = FIELDS.iter().map(|(kind, names)| (*kind, all(names))).collect();
    json!({"fields": fields, "transactions": [all(REQUESTS[0].2)], "rewards": [{}]})
}

struct Generator<'a> {
    random: ChaCha8Rng,
    blocks: &'a [Block],
}

pub fn generated(seed: u64, count: usize, blocks: &[Block]) -> Vec<Value> {
    let mut generator = Generator { random: ChaCha8Rng::seed_from_u64(seed), blocks };
    (0..count).map(|_| generator.query()).collect()
}

impl Generator<'_> {
    fn query(&mut self) -> Value {
        let mut query = json!({"includeAllBlocks": self.random.random_bool(0.2), "fields": {}});
        for (kind, names) in FIELDS {
            // Some queries have the same fields, so that they can share payloads.
            let share = *[0.0, 0.3, 1.0].choose(&mut self.random).unwrap();
            query["fields"][kind] = names
                .split_whitespace()
                .map(|name| (name, self.random.random_bool(share)))
                .collect();
        }
        for _ in 0..self.random.random_range(1..4) {
            let (kind, filters, relations) =
                REQUESTS[[0, 1, 1, 1, 2, 3, 3, 4, 5][self.random.random_range(0..9)]];
            let mut requests = query[kind].as_array().cloned().unwrap_or_default();
            requests.push(self.request(kind, filters, relations));
            query[kind] = requests.into();
        }
        query
    }

    fn request(&mut self, kind: &str, filters: &str, relations: &str) -> Value {
        let mut request: Value = relations
            .split_whitespace()
            .map(|name| (name, self.random.random_bool(0.25)))
            .collect();
        let samples: Vec<Value> =
            (0..self.random.random_range(1..4)).map(|_| self.sample(kind)).collect();
        let mut filters: Vec<&str> = filters.split(' ').collect();
        filters.shuffle(&mut self.random);
        let count = [0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3][self.random.random_range(0..13)];
        for name in filters.into_iter().take(count) {
            let name = if name == "aN" {
                format!("a{}", self.random.random_range(1..16))
            } else {
                name.to_owned()
            };
            let mut values: Vec<Value> = samples
                .iter()
                .map(|sample| sample[&name].clone())
                .filter(Value::is_string)
                .collect();
            request[&name] = match self.random.random_range(0..30) {
                _ if name == "isCommitted" => self.random.random::<bool>().into(),
                0 => Value::Null,
                1 => json!([]),
                2..5 if name != "kind" && name != "discriminator" => {
                    values.extend([json!("not an address"), json!("0x123"), json!("")]);
                    values.into()
                }
                _ => values.into(),
            };
        }
        request
    }

    /// An item, with a value that it matches under the name of each filter.
    fn sample(&mut self, kind: &str) -> Value {
        let random = &mut self.random;
        let block =
            self.blocks.iter().filter(|block| !block.transactions.is_empty()).collect::<Vec<_>>();
        let block = block.choose(random).unwrap();
        let items: &Items = block.transactions.choose(random).unwrap();
        let mut pick = |all: &[Value]| all.choose(random).cloned().unwrap_or_default();
        match kind {
            "transactions" => {
                json!({"feePayer": items.accounts[0], "mentionsAccount": items.accounts.choose(random)})
            }
            "balances" => pick(&items.balances),
            "tokenBalances" => pick(&items.token_balances),
            "logs" => pick(&items.logs),
            "rewards" => {
                json!({"pubkey": block.meta.rewards.iter().flat_map(|all| all.rewards.first()).next().map(|r| &r.pubkey)})
            }
            _ => {
                let at = random.random_range(0..items.instructions.len());
                let (mut call, data) = (items.instructions[at].clone(), &items.data[at]);
                let accounts = call["accounts"].as_array().unwrap().clone();
                call["discriminator"] =
                    data[..data.len().min(2 + 2 * random.random_range(0..12))].into();
                call["mentionsAccount"] = json!(accounts.choose(random));
                accounts
                    .into_iter()
                    .enumerate()
                    .for_each(|(n, account)| call[format!("a{n}")] = account);
                call
            }
        }
    }
}

/// Subscribes with `count` generated queries, plays the blocks, and compares all that is sent.
pub async fn compare_with_reference(seed: u64, count: usize, blocks: &[SimulatedBlock]) {
    let mut blocks = blocks.to_vec();
    // An empty block far enough ahead that everyone is told of it.
    let mut last =
        SimulatedBlock { transactions: Vec::new(), meta: blocks.last().unwrap().meta.clone() };
    (last.meta.slot, last.meta.executed_transaction_count) = (last.meta.slot + 5, 0);
    blocks.push(last.clone());
    let model: Vec<Block> = blocks.iter().map(Block::from).collect();
    let mut generator = Generator { random: ChaCha8Rng::seed_from_u64(seed), blocks: &model };
    let mut queries: Vec<Value> = (0..count).map(|_| generator.query()).collect();
    queries.extend([everything(), queries[0].clone()]);

    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + "store: none")).await;
    let (mut subscriber, mut ids) = (server.connect().await, Vec::new());
    for query in &queries {
        // One that comes and goes must leave nothing behind, and take nothing with it.
        let passing = subscriber
            .subscribe(if ids.len() % 2 == 0 { generator.query() } else { query.clone() })
            .await;
        ids.push(subscriber.subscribe(query.clone()).await);
        assert_eq!(subscriber.call("sprayUnsubscribe", json!([passing])).await["result"], true);
    }
    let feed = geyser.send(blocks.iter().flat_map(SimulatedBlock::contents));
    let ((), received) =
        tokio::join!(feed, subscriber.all_until_block(queries.len(), last.meta.slot));

    assert_eq!(received.len(), queries.len());
    for (query, id) in queries.iter().zip(&ids) {
        assert_same(
            &received[id],
            &reference::notifications(query, &model),
            &format!("seed {seed}, query {query}"),
        );
    }
    let matched = received
        .values()
        .filter(|payloads| payloads.iter().any(|payload| payload["type"] == "transaction"));
    assert!(matched.count() > count / 2, "most queries should match something");
}
