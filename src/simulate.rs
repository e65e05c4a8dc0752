//! `slotflow simulate` and `slotflow demo`.

use std::io::BufRead;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use clap::Args;
use prost::Message as _;
use slotflow_sources::Message;
use slotflow_sources::files;
use slotflow_sources::geyser::Update;
use slotflow_sources::simulator::{Behaviour, Endpoint, SLOTS_PER_SECOND, Settings, Simulator};
use tokio::time::{Instant, sleep_until};

use crate::capture::Writer;
use crate::config::{Config, Overrides};
use crate::server::{Mode, Server, listen, say, stop_on_signal};

/// As Yellowstone's default.
const REPLAY_SLOTS: u64 = 150;
const PING_EVERY: Duration = Duration::from_secs(10);
const SLOT_TIME: Duration = Duration::from_millis(1000 / SLOTS_PER_SECOND);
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
    /// Write a .geyser capture instead of serving, with - to standard output
    #[arg(long, value_name = "FILE", conflicts_with = "port")]
    out: Option<PathBuf>,
    /// Serve this capture, once, from when the first subscriber or call comes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["out", "seed", "transactions", "forks"])]
    replay: Option<PathBuf>,
    /// How many blocks the capture has
    #[arg(long, default_value_t = 100, requires = "out")]
    blocks: u64,
    /// The time of its first block, in Unix seconds
    #[arg(long, value_name = "SECONDS", default_value_t = Settings::default().first_time as u32, requires = "out")]
    first_time: u32,
    /// The time from each of its slots to the next
    #[arg(long, value_name = "MILLISECONDS", default_value_t = SLOT_TIME.as_millis() as u32, requires = "out")]
    slot_time: u32,
    #[command(flatten)]
    chain: Chain,
}

impl From<Chain> for Settings {
    fn from(Chain { seed, transactions, forks }: Chain) -> Self {
        Self {
            seed,
            transactions: transactions as usize,
            fork_chance: f64::from(forks) / 100.0,
            has_dollars: true,
            ..Self::default()
        }
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { port, out, blocks, first_time, slot_time, replay, chain } = options;
    if let Some(path) = out {
        let (first_time, slot_millis) = (first_time.into(), slot_time.into());
        let settings = Settings { finality: 0, first_time, slot_millis, ..chain.into() };
        let (mut simulator, mut capture) = (Simulator::new(settings), Writer::create(&path)?);
        (0..blocks)
            .flat_map(|_| simulator.step().updates)
            .try_for_each(|update| capture.write(&update.encode_to_vec()))?;
        return capture.finish();
    }
    let stop = stop_on_signal()?;
    let recording = replay
        .map(|path| files::open(&path).with_context(|| format!("cannot read {}", path.display())))
        .transpose()?;
    let (address, endpoint) = serve(port).await?;
    say(&format!("listening on http://{address}, as Geyser and as RPC"));
    let play = async {
        match recording {
            Some(recording) => play_recording(&endpoint, recording).await?,
            None => play_simulation(endpoint, chain.into()).await,
        }
        std::future::pending().await
    };
    stop.run_until_cancelled(play).await.unwrap_or(Ok(()))
}

pub async fn demo(
    overrides: Overrides,
    chain: Chain,
    plugins: crate::Plugins,
) -> anyhow::Result<()> {
    let (simulator, endpoint) = serve(0).await?;
    tokio::spawn(play_simulation(endpoint, chain.into()));
    let geyser = vec![format!("http://{simulator}")];
    let folder = tempfile::Builder::new().prefix("slotflow-demo-").tempdir()?;
    let mut config = Config::load(None, Overrides { geyser, ..overrides })?;
    // Whatever the environment names is not for a simulated chain.
    config.serving.redis = None;
    for store in config.store.iter_mut() {
        (store.path, store.clickhouse) = (folder.path().into(), None);
    }
    let server = Server::start(config, Mode::Full, plugins).await?;
    let address = server.address;
    say(&format!(
        r#"
A simulated chain, with forks, is streaming in over gRPC. In another terminal, try:

  curl http://{address}/status
  curl 'http://{address}/views/program_activity?order=-transactions&limit=5'
  curl 'http://{address}/candles?token=SOL&interval=5s'
  curl http://{address}/sql -d 'SELECT protocol, side, base_mint, price FROM swaps ORDER BY slot DESC LIMIT 5'

or send this to ws://{address} for a live feed:

  {{"jsonrpc":"2.0","id":1,"method":"spraySubscribe","params":[{{"fields":{{"transaction":{{"signatures":true,"fee":true}}}},"transactions":[{{}}]}}]}}

Ctrl-C stops it and deletes its store."#
    ));
    server.run().await
}

async fn serve(port: u16) -> anyhow::Result<(SocketAddr, Endpoint)> {
    let listener = listen((Ipv4Addr::LOCALHOST, port).into()).await?;
    let endpoint = Endpoint::new(Behaviour { replay_slots: REPLAY_SLOTS, ..Behaviour::default() });
    let (address, pinger) = (listener.local_addr()?, endpoint.clone());
    tokio::spawn(endpoint.clone().serve(tonic::transport::Server::builder(), listener));
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(PING_EVERY).await;
            pinger.ping().await;
        }
    });
    Ok((address, endpoint))
}

/// Plays a chain in real time, from now.
async fn play_simulation(endpoint: Endpoint, settings: Settings) {
    let first_time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    let (start, first_slot) = (Instant::now(), settings.first_slot);
    let mut simulator = Simulator::new(Settings { first_time, ..settings });
    loop {
        let step = simulator.step();
        let begins = start + SLOT_TIME * (step.block.meta.slot - first_slot) as u32;
        for (updates, part) in
            step.updates.chunks(step.updates.len().div_ceil(PARTS as usize)).zip(0..)
        {
            sleep_until(begins + SLOT_TIME * part / PARTS).await;
            for update in updates {
                endpoint.publish(update).await;
            }
        }
    }
}

/// Plays a capture, one block for each slot's time.
async fn play_recording(endpoint: &Endpoint, recording: impl BufRead) -> anyhow::Result<()> {
    endpoint.first_client().await;
    let mut slots = tokio::time::interval(SLOT_TIME);
    for (update, number) in files::updates(recording).zip(1..) {
        let update = update.with_context(|| format!("message {number} of the capture"))?;
        if let Ok(Update::Message(Message::BlockMeta { .. })) = Update::decode(&update) {
            slots.tick().await;
        }
        endpoint.publish_bytes(update).await;
    }
    Ok(())
}
