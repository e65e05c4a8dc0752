//! `slotflow simulate` and `slotflow demo`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use clap::Args;
use prost::Message;
use slotflow_sources::simulator::{Endpoint, SLOTS_PER_SECOND, Settings, Simulator};
use tokio::time::{Instant, sleep_until};

use crate::config::{Config, Overrides, StoreConfig};
use crate::server::{Mode, Server, listen, say, stop_on_signal};

/// As Yellowstone's default.
const REPLAY_SLOTS: u64 = 150;
const PING_EVERY_SLOTS: u64 = 10 * SLOTS_PER_SECOND;
/// A block is sent in this many parts, as it would be while it executes.
const PARTS: u32 = 20;

#[derive(Args)]
pub struct Chain {
    /// The same seed gives the same chain
    #[arg(long, default_value_t = Settings::default().seed)]
    seed: u64,
    /// The average number of transactions in a block
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(..=50_000))]
    transactions: u32,
    /// The percentage of blocks that have a sibling, which dies
    #[arg(long, value_name = "PERCENT", default_value_t = 5, value_parser = clap::value_parser!(u8).range(..=100))]
    forks: u8,
}

#[derive(Args)]
pub struct Options {
    /// Listen on this port of 127.0.0.1
    #[arg(long, default_value_t = 10000)]
    port: u16,
    /// Write a .geyser capture instead of serving
    #[arg(long, value_name = "FILE", conflicts_with = "port")]
    out: Option<PathBuf>,
    /// How many blocks the capture has
    #[arg(long, default_value_t = 100, requires = "out")]
    blocks: u64,
    #[command(flatten)]
    chain: Chain,
}

impl From<Chain> for Settings {
    fn from(Chain { seed, transactions, forks }: Chain) -> Self {
        Self {
            seed,
            transactions: transactions as usize,
            fork_chance: f64::from(forks) / 100.0,
            ..Self::default()
        }
    }
}

pub async fn run(Options { port, out, blocks, chain }: Options) -> anyhow::Result<()> {
    if let Some(path) = out {
        return write_capture(&path, blocks, chain.into())
            .with_context(|| format!("cannot write {}", path.display()));
    }
    let stop = stop_on_signal()?;
    say(&format!(
        "serving a simulated chain as Geyser on http://{}",
        serve(port, chain.into()).await?
    ));
    stop.cancelled().await;
    Ok(())
}

pub async fn demo(overrides: Overrides, chain: Chain) -> anyhow::Result<()> {
    let geyser = vec![format!("http://{}", serve(0, chain.into()).await?)];
    let folder = tempfile::Builder::new().prefix("slotflow-demo-").tempdir()?;
    let store = Some(StoreConfig { path: folder.path().into(), clickhouse: None });
    let config = Config { store, ..Config::load(None, Overrides { geyser, ..overrides })? };
    let server = Server::start(config, Mode::Full).await?;
    let address = server.address;
    say(&format!(
        r#"
A simulated chain, with forks, is streaming in over gRPC. In another terminal, try:

  curl http://{address}/status
  curl 'http://{address}/views/program_activity?order=-transactions&limit=5'
  curl http://{address}/sql -d 'SELECT fee_payer, sum(fee) AS fees FROM transactions GROUP BY 1 ORDER BY 2 DESC LIMIT 5'

or send this to ws://{address} for a live feed:

  {{"jsonrpc":"2.0","id":1,"method":"spraySubscribe","params":[{{"fields":{{"transaction":{{"signatures":true,"fee":true}}}},"transactions":[{{}}]}}]}}

Ctrl-C stops it and deletes its store."#
    ));
    server.run().await
}

fn write_capture(path: &Path, blocks: u64, settings: Settings) -> std::io::Result<()> {
    let (mut simulator, mut file) =
        (Simulator::new(Settings { finality: 0, ..settings }), BufWriter::new(File::create(path)?));
    for update in (0..blocks).flat_map(|_| simulator.step().updates) {
        file.write_all(&update.encode_length_delimited_to_vec())?;
    }
    file.flush()
}

/// Serves a chain in real time, from now, and returns where.
async fn serve(port: u16, settings: Settings) -> anyhow::Result<SocketAddr> {
    let listener = listen((Ipv4Addr::LOCALHOST, port).into()).await?;
    let (address, endpoint) = (listener.local_addr()?, Endpoint::new(REPLAY_SLOTS, false));
    tokio::spawn(endpoint.clone().serve(tonic::transport::Server::builder(), listener));
    let first_time = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64;
    let (start, first_slot) = (Instant::now(), settings.first_slot);
    let mut simulator = Simulator::new(Settings { first_time, ..settings });
    tokio::spawn(async move {
        let slot_time = Duration::from_secs(1) / SLOTS_PER_SECOND as u32;
        for number in 1.. {
            let step = simulator.step();
            let begins = start + slot_time * (step.block.meta.slot - first_slot) as u32;
            for (updates, part) in
                step.updates.chunks(step.updates.len().div_ceil(PARTS as usize)).zip(0..)
            {
                sleep_until(begins + slot_time * part / PARTS).await;
                for update in updates {
                    endpoint.publish(update).await;
                }
            }
            if number % PING_EVERY_SLOTS == 0 {
                endpoint.ping().await;
            }
        }
    });
    Ok(address)
}
