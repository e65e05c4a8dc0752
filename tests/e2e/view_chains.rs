//! Views equal their SQL, through forks, late blocks and restarts.

use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::support::views::{COMMITMENTS, KEY, Mirror, constructs, generated};
use crate::support::{Backend, Folder, Geyser, Node, Server, Spoiled, eventually, simulator};

/// Some views, each with a subscriber at every commitment.
struct Watched {
    mirror: Mirror,
    views: Vec<(String, String, Vec<u64>)>,
}

impl Watched {
    async fn new(server: &Server, views: &[(String, String)]) -> Self {
        let mut watched = Self { mirror: Mirror::new(server).await, views: Vec::new() };
        for (name, sql) in views {
            let mut ids = Vec::new();
            for commitment in COMMITMENTS {
                ids.push(watched.mirror.follow(name, json!({"commitment": commitment})).await);
            }
            watched.views.push((name.clone(), sql.clone(), ids));
        }
        watched
    }

    /// Waits for each commitment to be at its slot, and checks every view and subscriber there.
    async fn check(&mut self, server: &Server, slots: [Option<u64>; 3]) {
        for (commitment, slot) in COMMITMENTS.into_iter().zip(slots) {
            server.reach(&format!("/{commitment}"), slot).await;
        }
        for (name, sql, ids) in &self.views {
            for ((commitment, slot), &id) in COMMITMENTS.into_iter().zip(slots).zip(ids) {
                let rows = server.assert_view(name, sql, commitment).await;
                self.mirror.reach(id, &json!(slot), &rows).await;
                if commitment == "processed" {
                    assert_eq!(server.listed(name).await["rows"], rows.len(), "{sql}");
                }
            }
        }
    }
}

/// A chain whose first blocks come late, with a fork that lives for a while, and two restarts.
#[tokio::test(flavor = "multi_thread")]
async fn promise_3_each_construct_equals_its_sql_through_forks_late_blocks_and_restarts() {
    let views = &constructs();
    let (folder, geyser, mut simulator) =
        (Folder::new(), Geyser::start().await, simulator(1, 25, 0.0));
    let mut chain = vec![simulator.step().block];
    for _ in 0..8 {
        let parent = &chain.last().unwrap().meta;
        let next = simulator.block(parent.slot + 3, parent);
        chain.push(next);
    }
    let slot = |at: usize| Some(chain[at].meta.slot);
    let node = Node::start(&chain[..2]).await;
    node.spoil(|_, _| Some(Spoiled::Http(429, "retry-after: 1\r\n")));
    let late = node.source(&format!("start: {}, end: {}", chain[0].meta.slot, chain[1].meta.slot));
    let config = format!("{}{late}{KEY}", geyser.source());
    let mut server = folder.run(&config).await;
    let (early, later) = views.split_at(views.len() / 2);
    for (name, sql) in early {
        server.put_view(name, sql).await;
    }
    let mut watched = Watched::new(&server, early).await;
    watched.check(&server, [None; 3]).await;

    geyser.finalize(&chain[2..3]).await;
    let dead = simulator.block(chain[3].meta.slot + 2, &chain[3].meta);
    let dead_child = simulator.block(dead.meta.slot + 9, &dead.meta);
    let confirmed = vec![chain[3].status(SlotStatus::SlotConfirmed)];
    geyser
        .send([chain[3].contents(), confirmed, dead.contents(), dead_child.contents()].concat())
        .await;
    let on_the_fork = [Some(dead_child.meta.slot), slot(3), slot(2)];
    watched.check(&server, on_the_fork).await;

    for (name, sql) in later {
        server.put_view(name, sql).await;
    }
    let mut watched = Watched::new(&server, views).await;
    node.spoil(|_, _| None);
    server.reach("/first", chain[0].meta.slot).await;
    server.reach("/gaps", json!([])).await;
    watched.check(&server, on_the_fork).await;
    geyser
        .send([chain[4].contents(), vec![chain[4].status(SlotStatus::SlotConfirmed)]].concat())
        .await;
    watched.check(&server, [slot(4), slot(4), slot(2)]).await;
    geyser
        .send([vec![chain[4].status(SlotStatus::SlotFinalized)], chain[5].contents()].concat())
        .await;
    watched.check(&server, [slot(5), slot(4), slot(4)]).await;

    assert!(server.terminate().await.success());
    let server = folder.run(&config).await;
    geyser.subscribed(2).await;
    geyser.finalize(&chain[5..7]).await;
    server.reach("/finalized", slot(6)).await;
    server.kill().await;
    let server = folder.run(&config).await;
    geyser.subscribed(3).await;
    let mut watched = Watched::new(&server, views).await;
    geyser.finalize(&chain[7..8]).await;
    geyser.send(chain[8].contents()).await;
    watched.check(&server, [slot(8), slot(7), slot(7)]).await;
    assert_verified(&folder, views.len()).await;
}

/// `slotflow verify` agrees, on these views and the nine that are built in.
async fn assert_verified(folder: &Folder, views: usize) {
    let said = folder.output(&["verify", "config.yaml"]).await;
    assert!(said.contains(&format!("compared {} views", views + 12)), "{said}");
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_generated_views_equal_their_sql_after_each_step_of_generated_chains() {
    for seed in 0..std::env::var("SLOTFLOW_SEEDS").map_or(2, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let backend = if seed % 2 == 0 { Backend::Parquet } else { Backend::ClickHouse };
        through_a_generated_chain(seed, &backend.store()).await;
    }
}

async fn through_a_generated_chain(seed: u64, store: &str) {
    #[derive(Clone, Copy, Debug)]
    enum Step {
        Extend,
        Fork,
        Confirm,
        Finalize,
        Backfill,
        Restart,
    }
    let (mut random, mut simulator) = (ChaCha8Rng::seed_from_u64(seed), simulator(seed, 20, 0.0));
    let mut chain = vec![simulator.step().block];
    let mut slot = chain[0].meta.slot;
    let mut grow = |chain: &mut Vec<SimulatedBlock>, random: &mut ChaCha8Rng| {
        slot += random.random_range(1..4);
        chain.push(simulator.block(slot, &chain[chain.len() - 1].meta));
    };
    (0..3).for_each(|_| grow(&mut chain, &mut random));
    let mut late: Vec<_> = chain[..3].iter().map(|block| block.meta.slot).collect();
    let node = Node::start(&chain[..3]).await;
    let source = node.source(&format!("start: {}, end: {}", late[0], late[2]));
    late.shuffle(&mut random);
    let withhold = |late: Vec<u64>| {
        let refusal = || Spoiled::Error(-32004, "Block not available");
        node.spoil(move |method, slot| {
            (method == "getBlock" && late.contains(&slot?)).then(refusal)
        })
    };
    withhold(late.clone());

    let (folder, views, mut geyser) = (Folder::new(), generated(seed, 6), Geyser::start().await);
    let config = |geyser: &Geyser| format!("{}{source}{store}{KEY}", geyser.source());
    let mut server = folder.run(&config(&geyser)).await;
    for (name, sql) in &views {
        server.put_view(name, sql).await;
    }
    let mut watched = Watched::new(&server, &views).await;
    geyser.finalize(&chain[3..]).await;
    let (mut confirmed, mut finalized) = (3, 3);

    use Step::*;
    let counts = [(Extend, 7), (Fork, 3), (Confirm, 3), (Finalize, 4), (Backfill, 3), (Restart, 2)];
    let mut steps: Vec<_> =
        counts.into_iter().flat_map(|(step, count)| vec![step; count]).collect();
    steps.shuffle(&mut random);
    for step in [Extend, Extend].into_iter().chain(steps) {
        println!("{step:?}");
        let head = chain.len() - 1;
        match step {
            Extend | Fork => {
                if let Fork = step {
                    chain.truncate(random.random_range(confirmed..head.max(confirmed + 1)) + 1);
                }
                grow(&mut chain, &mut random);
                geyser.send(chain[chain.len() - 1].contents()).await;
            }
            Confirm => {
                confirmed = head.min(confirmed + random.random_range(1..3));
                geyser.send(vec![chain[confirmed].status(SlotStatus::SlotConfirmed)]).await;
            }
            Finalize => {
                finalized = head.min(finalized + random.random_range(1..3));
                confirmed = confirmed.max(finalized);
                geyser.send(vec![chain[finalized].status(SlotStatus::SlotFinalized)]).await;
            }
            Backfill => {
                let sql = format!("SELECT slot FROM blocks WHERE slot = {}", late.pop().unwrap());
                withhold(late.clone());
                eventually("a late block", async || server.rows(&sql).await.pop()).await;
            }
            Restart => {
                if random.random() {
                    assert!(server.terminate().await.success());
                }
                server.kill().await;
                geyser = Geyser::start().await;
                server = folder.run(&config(&geyser)).await;
                watched = Watched::new(&server, &views).await;
                let again = chain[finalized + 1..].iter().flat_map(SimulatedBlock::contents);
                let status = chain[confirmed].status(SlotStatus::SlotConfirmed);
                geyser.send(again.chain([status])).await;
            }
        }
        let slots = [chain.len() - 1, confirmed, finalized].map(|at| Some(chain[at].meta.slot));
        watched.check(&server, slots).await;
    }
    assert_verified(&folder, views.len()).await;
}
