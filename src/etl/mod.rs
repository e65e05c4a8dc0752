//! Block ETL: `extract`, `stream` and `load`, with the flags and files of solana-etl's commands.

pub mod extract;
mod graph;
pub mod load;
mod output;
pub mod stream;

use std::num::{NonZeroU32, NonZeroU64, ParseIntError};
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::{Args, ValueEnum};
use slotflow_chain::Slot;
use slotflow_operators::rows::etl::Task;
use slotflow_sources::rpc::Archive;

const PUBLIC_ENDPOINT: &str = "https://api.mainnet-beta.solana.com";
/// By default: what the public endpoint allows, and for any other.
const REQUESTS_PER_SECOND: [u32; 2] = [4, 50];
const BETWEEN_REPORTS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum TaskName {
    Blocks,
    Transactions,
    Transfers,
    All,
}

#[derive(Args)]
struct Tasks {
    /// The tables to write
    #[arg(long, required = true, num_args = 1.., value_delimiter = ',', ignore_case = true)]
    tasks: Vec<TaskName>,
}

#[derive(Args)]
#[command(rename_all = "snake_case")]
struct Slots {
    /// A JSON-RPC node
    #[arg(long, value_name = "URL", default_value = PUBLIC_ENDPOINT)]
    endpoint: String,
    /// The first slot [default: the finalized tip, or where an earlier run without one stopped]
    #[arg(long, value_name = "SLOT", value_parser = integer::<Slot>)]
    start: Option<Slot>,
    /// The last slot, which can be below the first [default: none, so it follows the chain]
    #[arg(long, value_name = "SLOT", value_parser = integer::<Slot>)]
    end: Option<Slot>,
    /// The most calls in a second [default: 50, and 4 for the public endpoint]
    #[arg(long, value_name = "N")]
    requests_per_second: Option<NonZeroU32>,
}

/// Counts the blocks of a run, and says how far it is.
struct Progress {
    total: Option<u64>,
    done: u64,
    failed: u64,
    start: Instant,
    reported: Instant,
}

/// As in Python, it can have underscores.
fn integer<T: FromStr<Err = ParseIntError>>(text: &str) -> Result<T, ParseIntError> {
    text.replace('_', "").parse()
}

fn bucket(slot: Slot, size: NonZeroU64) -> Slot {
    slot - slot % size
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

impl Tasks {
    fn chosen(&self) -> Vec<Task> {
        let names = [TaskName::Blocks, TaskName::Transactions, TaskName::Transfers];
        let has = |name| self.tasks.contains(&name) || self.tasks.contains(&TaskName::All);
        Task::ALL.into_iter().zip(names).filter(|it| has(it.1)).map(|it| it.0).collect()
    }
}

impl Slots {
    /// The node, the slots in order, and their progress. A start at the tip is noted in `folder`.
    async fn open(
        &self,
        folder: &Path,
    ) -> anyhow::Result<(Archive, impl Iterator<Item = Slot> + use<>, Progress)> {
        let usual = REQUESTS_PER_SECOND[usize::from(self.endpoint != PUBLIC_ENDPOINT)];
        let archive =
            Archive::new(&self.endpoint, self.requests_per_second.map_or(usual, Into::into))
                .context("--endpoint")?;
        let tip = archive.tip().await.context("--endpoint")?;
        create_folder(folder)?;
        let note = folder.join(".start.json");
        let start = match self.start {
            Some(start) => start,
            None => {
                let start = slotflow_sinks::read_json(&note)?.unwrap_or(tip);
                slotflow_sinks::write_json(&note, &start).map(|()| start)?
            }
        };
        let end = self.end.unwrap_or(Slot::MAX);
        let slots = (0..=start.abs_diff(end))
            .map(move |step| if end < start { start - step } else { start + step });
        Ok((
            archive,
            slots,
            Progress::new(self.end.map(|end| start.abs_diff(end).saturating_add(1))),
        ))
    }
}

fn create_folder(folder: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))
}

impl Progress {
    fn new(total: Option<u64>) -> Self {
        Self { total, done: 0, failed: 0, start: Instant::now(), reported: Instant::now() }
    }

    /// Counts a slot or a file, with what went wrong in it.
    fn count(&mut self, name: &str, errors: &[String]) {
        errors.iter().for_each(|error| eprintln!("{name}: {error}"));
        self.done += 1;
        self.failed += u64::from(!errors.is_empty());
        if self.reported.elapsed() >= BETWEEN_REPORTS {
            let total = self.total.map(|total| format!(" of {total}")).unwrap_or_default();
            eprintln!(
                "{}{total} done in {} s, now at {name}",
                self.done,
                self.start.elapsed().as_secs()
            );
            self.reported = Instant::now();
        }
    }

    /// Gives the summary, which is an error unless all went well. `unit` is what was counted.
    fn finish(self, unit: &str) -> anyhow::Result<()> {
        let Self { total, done, failed, start, .. } = self;
        let summary = format!(
            "{done} {unit} in {:.1} s, {failed} with errors",
            start.elapsed().as_secs_f64()
        );
        anyhow::ensure!(
            total.is_none_or(|total| done == total),
            "stopped after {summary}: the same command goes on from there"
        );
        anyhow::ensure!(
            failed == 0,
            "{summary}: the same command tries again any that could not be had"
        );
        eprintln!("{summary}");
        Ok(())
    }
}
