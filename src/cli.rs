//! The command line.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use crate::config::{Config, Overrides};
use crate::server::{Mode, Server};
use crate::{Plugins, capture, check, etl, redecode, repair, simulate, sql, verify};

/// A Solana streaming database.
#[derive(Parser)]
#[command(name = "slotflow", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the whole server on a simulated chain, with a store that is deleted at exit
    Demo {
        #[command(flatten)]
        listen: Listen,
        #[command(flatten)]
        chain: simulate::Chain,
    },
    /// Run the server
    #[command(arg_required_else_help = true)]
    Run {
        /// The config file
        config: Option<PathBuf>,
        /// Read this Geyser endpoint
        #[arg(long, value_name = "URL")]
        geyser: Vec<String>,
        /// Follow the tip and fill gaps through this JSON-RPC endpoint
        #[arg(long, value_name = "URL")]
        rpc: Vec<String>,
        /// Read this file or folder of getBlock answers or .geyser captures
        #[arg(long, value_name = "PATH")]
        files: Vec<PathBuf>,
        /// Decode by this IDL file, or by those in this folder
        #[arg(long, value_name = "PATH")]
        idls: Vec<PathBuf>,
        #[command(flatten)]
        listen: Listen,
    },
    /// Stand in for sqd-spray: all interfaces, no store, only subscriptions and metrics
    Relay {
        /// The config file
        config: PathBuf,
    },
    /// Validate a config, and try each of its sources and its store
    Check {
        /// The config file
        config: PathBuf,
    },
    /// Ask a running server a SQL query
    Sql(sql::Options),
    /// Check the store's files, parent links and counts, list its gaps, and compare views with their SQL
    Verify {
        /// The config file [default: the store in ./slotflow-data]
        config: Option<PathBuf>,
    },
    /// Refill the store's gaps, and what is damaged in it, by RPC. The server must be stopped
    Repair {
        /// The config file [default: the store in ./slotflow-data]
        config: Option<PathBuf>,
        /// Fetch from this JSON-RPC endpoint, besides those of the config
        #[arg(long, value_name = "URL")]
        rpc: Vec<String>,
        /// Decode by this IDL file, or by those in this folder
        #[arg(long, value_name = "PATH")]
        idls: Vec<PathBuf>,
        /// Say what would be done, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Decode stored history again, with today's IDLs. The server must be stopped
    Redecode {
        /// The config file. With --idls alone, the store is in ./slotflow-data
        config: Option<PathBuf>,
        /// Decode by this IDL file, or by those in this folder
        #[arg(long, value_name = "PATH")]
        idls: Vec<PathBuf>,
        /// Begin at this slot
        #[arg(long, value_name = "SLOT")]
        from: Option<u64>,
        /// End with this slot
        #[arg(long, value_name = "SLOT")]
        to: Option<u64>,
    },
    /// Copy the Parquet store to a folder, or bring an earlier copy there up to date
    Backup {
        /// The config file [default: the store in ./slotflow-data]
        config: Option<PathBuf>,
        /// Where the copy goes
        #[arg(long, value_name = "FOLDER")]
        to: PathBuf,
    },
    /// Save blocks from RPC as files
    Extract(etl::extract::Options),
    /// Append the blocks, transactions and transfers of blocks from RPC to CSV files
    Stream(etl::stream::Options),
    /// Turn block files into CSV or Parquet tables, or a graph of transfers
    Load(etl::load::Options),
    /// Serve a simulated or recorded chain as Geyser and RPC, or write one to a capture
    Simulate(simulate::Options),
    /// Record a Geyser stream to a capture
    Record(capture::Options),
}

#[derive(Args)]
struct Listen {
    /// Listen on this port [default: 3000]
    #[arg(long)]
    port: Option<u16>,
    /// Listen on this address [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    bind: Option<IpAddr>,
}

pub(crate) fn main(plugins: Plugins) -> ExitCode {
    let Cli { command } = Cli::parse();
    start_logging(matches!(command, Command::Relay { .. }));
    let runtime = tokio::runtime::Runtime::new().map_err(anyhow::Error::from);
    match runtime.and_then(|runtime| runtime.block_on(run(command, plugins))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", slotflow_chain::describe(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command, plugins: Plugins) -> anyhow::Result<()> {
    let (config, mode) = match command {
        Command::Demo { listen, chain } => {
            return simulate::demo(listen.into(), chain, plugins).await;
        }
        Command::Simulate(options) => return simulate::run(options).await,
        Command::Record(options) => return capture::record(options).await,
        Command::Extract(options) => return etl::extract::run(options).await,
        Command::Stream(options) => return etl::stream::run(options).await,
        Command::Load(options) => return etl::load::run(options).await,
        Command::Sql(options) => return sql::run(options).await,
        Command::Verify { config } => {
            return verify::run(for_store(config, Vec::new(), Vec::new())?, plugins).await;
        }
        Command::Repair { config, rpc, idls, dry_run } => {
            return repair::run(for_store(config, rpc, idls)?, dry_run, plugins).await;
        }
        Command::Redecode { config, idls, from, to } => {
            anyhow::ensure!(
                config.is_some() || !idls.is_empty(),
                "give the config or --idls: without the server's IDLs, what they decoded would be lost"
            );
            return redecode::run(for_store(config, Vec::new(), idls)?, from, to, plugins).await;
        }
        Command::Backup { config, to } => {
            return for_store(config, Vec::new(), Vec::new())?.take_store()?.back_up(&to);
        }
        Command::Check { config } => {
            return check::run(Config::load(Some(&config), Overrides::default())?).await;
        }
        Command::Relay { config } => {
            (Config::load(Some(&config), Overrides::default())?, Mode::Relay)
        }
        Command::Run { config, geyser, rpc, files, idls, listen } => (
            Config::load(
                config.as_deref(),
                Overrides { geyser, rpc, files, idls, ..listen.into() },
            )?,
            Mode::Full,
        ),
    };
    Server::start(config, mode, plugins).await?.run().await
}

fn for_store(
    path: Option<PathBuf>,
    rpc: Vec<String>,
    idls: Vec<PathBuf>,
) -> anyhow::Result<Config> {
    Config::load(path.as_deref(), Overrides { rpc, idls, only_rpc: true, ..Overrides::default() })
}

impl From<Listen> for Overrides {
    fn from(Listen { port, bind }: Listen) -> Self {
        Self { port, bind, ..Self::default() }
    }
}

/// The relay logs as spray does: to standard output, as JSON unless that is a terminal.
fn start_logging(as_spray: bool) {
    let filter =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // The key-value store reports each file that it writes.
    let quiet = ["fjall=warn", "lsm_tree=warn"].into_iter().flat_map(str::parse);
    let filter = quiet.fold(filter, EnvFilter::add_directive);
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .log_internal_errors(false);
    if !as_spray && std::env::var("NODE_ENV").is_ok_and(|name| name == "production") {
        logs.json().with_writer(std::io::stderr).init();
    } else if !as_spray {
        logs.with_writer(std::io::stderr).with_ansi(std::io::stderr().is_terminal()).init();
    } else if std::io::stdout().is_terminal() {
        logs.init();
    } else {
        logs.json().init();
    }
}
