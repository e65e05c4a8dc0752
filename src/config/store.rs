//! The `store` section: where history is kept, what of it, and for how long.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Deserialize;
use slotflow_chain::tables::Table;
use slotflow_chain::{Address, Keep, base58};
use slotflow_sinks::parquet::ParquetStore;
use slotflow_sinks::{Retention, clickhouse};
use slotflow_sources::rpc::Start;

use super::file::{Account, Flag, Setting};
use super::{MOST_ACCOUNTS, flag, locate, value};

const FOLDER: &str = "slotflow-data";
/// Nearly every transaction calls these, so dropping them would drop nearly everything.
const EVERYWHERE: [&str; 2] =
    ["ComputeBudget111111111111111111111111111111", "11111111111111111111111111111111"];
/// The index, replay and `verify` stand on these.
const ESSENTIAL: [Table; 2] = [Table::Blocks, Table::Transactions];

#[derive(Clone)]
pub struct StoreConfig {
    /// Holds the journal and, without ClickHouse, the Parquet files.
    pub path: PathBuf,
    pub clickhouse: Option<clickhouse::Settings>,
    pub retention: Retention,
    pub min_free: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Store {
    path: Option<Setting<PathBuf>>,
    clickhouse: Option<ClickHouse>,
    keep: Option<Kept>,
    drop: Option<Dropped>,
    retention: Option<Limits>,
    min_free: Option<Setting<Size>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClickHouse {
    url: Setting<String>,
    database: Option<Setting<String>>,
    user: Option<Setting<String>>,
    password: Option<Setting<String>>,
}

type List<T> = Option<Vec<Setting<T>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Kept {
    programs: List<Account>,
    accounts: List<Account>,
    tables: List<TableName>,
    votes: Option<Setting<Flag>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Dropped {
    programs: List<Account>,
    accounts: List<Account>,
    tables: List<TableName>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limits {
    age: Option<Setting<Age>>,
    size: Option<Setting<Size>>,
}

/// For a config that names no store.
pub(super) fn of_environment(folder: &Path) -> anyhow::Result<Store> {
    let read = |name: &str| {
        std::env::var(format!("CLICKHOUSE_{name}")).ok().filter(|it| !it.is_empty()).map(Setting)
    };
    let settings = |url| ClickHouse {
        url,
        database: read("DATABASE"),
        user: read("USER"),
        password: read("PASSWORD"),
    };
    let clickhouse = read("URL").map(settings);
    ensure!(
        clickhouse.is_none() || !matches!(ParquetStore::inspect(&folder.join(FOLDER)), Ok(Some(_))),
        "CLICKHOUSE_URL is set, and {FOLDER} holds a Parquet store: say which is meant, as `store` in a config"
    );
    Ok(Store { clickhouse, ..Store::default() })
}

impl Store {
    pub(super) fn resolve(self, folder: &Path) -> anyhow::Result<(StoreConfig, Keep)> {
        let Limits { age, size } = self.retention.unwrap_or_default();
        let config = StoreConfig {
            path: locate(folder, &value(self.path).unwrap_or(FOLDER.into())),
            clickhouse: self.clickhouse.map(|entry| clickhouse::Settings {
                url: entry.url.0,
                database: value(entry.database).unwrap_or("solana".into()),
                user: value(entry.user),
                password: value(entry.password),
            }),
            retention: Retention {
                age: value(age).map(|age| age.0),
                size: value(size).map(|size| size.0),
            },
            min_free: value(self.min_free).map(|size| size.0),
        };
        ensure!(
            config.retention.size != Some(0),
            "store.retention.size is 0: leave it out to keep everything"
        );
        let (kept, dropped) = (self.keep.unwrap_or_default(), self.drop.unwrap_or_default());
        let has_lists = kept.programs.is_some() || kept.accounts.is_some();
        let tables = |list: Vec<Setting<TableName>>| {
            list.into_iter().map(|name| name.0.0).collect::<BTreeSet<_>>()
        };
        let mut keep = Keep {
            accounts: addresses([kept.programs, kept.accounts]).context("store.keep")?,
            dropped_accounts: addresses([dropped.programs, dropped.accounts])
                .context("store.drop")?,
            dropped_tables: dropped.tables.map(tables).unwrap_or_default(),
            votes: flag(kept.votes).unwrap_or(false),
        };
        ensure!(
            !(has_lists && keep.accounts.is_empty()),
            "store.keep: its lists are empty: leave them out to keep everything"
        );
        ensure!(
            ESSENTIAL.iter().all(|&table| keep.has(table)),
            "store.drop: `blocks` and `transactions` are always kept"
        );
        if let Some(listed) = kept.tables.map(tables) {
            let others = Table::ALL
                .into_iter()
                .filter(|table| !listed.contains(table) && !ESSENTIAL.contains(table));
            keep.dropped_tables.extend(others);
        }
        ensure!(
            keep.has(Table::Instructions) || !keep.has(Table::Logs),
            "store: `logs` needs `instructions`, which says who wrote each line: keep or drop both"
        );
        for text in keep.dropped_accounts.iter().map(|address| base58::encode(address)) {
            ensure!(
                !EVERYWHERE.contains(&&*text),
                "store.drop: transactions are dropped whole, and most of them mention {text}"
            );
        }
        Ok((config, keep))
    }
}

fn addresses(lists: [List<Account>; 2]) -> anyhow::Result<BTreeSet<Address>> {
    let all: BTreeSet<Address> =
        lists.into_iter().flatten().flatten().map(|account| account.0.0).collect();
    ensure!(all.len() <= MOST_ACCOUNTS, "it has more than {MOST_ACCOUNTS} addresses");
    Ok(all)
}

struct TableName(Table);

impl FromStr for TableName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let table = Table::ALL.into_iter().find(|table| table.name().eq_ignore_ascii_case(text));
        table
            .map(Self)
            .ok_or_else(|| format!("expected one of {}", Table::ALL.map(Table::name).join(", ")))
    }
}

pub(super) struct Age(pub(super) Duration);

impl FromStr for Age {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            // What it deletes is gone, and `6m` may have meant months.
            _ if text.ends_with(['m', 'M']) => {
                Err("write `min` for minutes, or give months in days, as 180d")
            }
            Ok(Start::SecondsBack(seconds @ 1..)) => Ok(Self(Duration::from_secs(seconds.into()))),
            _ => Err("expected a time with its unit, such as 12h, 30d or 8w"),
        }
    }
}

pub(super) struct Size(pub(super) u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.replace('_', "");
        let size = text
            .parse::<bytesize::ByteSize>()
            .ok()
            .filter(|_| text == "0" || text.ends_with(char::is_alphabetic));
        size.map(|size| Self(size.as_u64()))
            .ok_or("expected a size with its unit, such as 500GB or 1.5TiB")
    }
}
