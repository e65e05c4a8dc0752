//! The server's settings: the config file and the command line, checked and with defaults filled in.

mod exports;
mod file;
mod serving;
mod store;
mod views;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use slotflow_api::ExportSettings;
use slotflow_chain::{Filter, base58};
use slotflow_dataflow::views::ViewSetup;
use slotflow_sources::files;
use slotflow_sources::geyser::GeyserSource;
use slotflow_sources::ingest::Source;
use slotflow_sources::rpc::{RpcSettings, RpcSource, Start};

use self::file::{File, Flag, OneOrMore, Setting, StoreChoice};
pub use self::serving::Serving;
use self::serving::variable;
pub use self::store::StoreConfig;

/// Providers allow fewer. The list is stored with every block in the journal and with every commit.
const MOST_ACCOUNTS: usize = 1000;

/// What the command line adds to the file or changes in it.
#[derive(Default)]
pub struct Overrides {
    pub port: Option<u16>,
    pub bind: Option<IpAddr>,
    pub geyser: Vec<String>,
    pub rpc: Vec<String>,
    pub files: Vec<PathBuf>,
    pub idls: Vec<PathBuf>,
    /// For work on the store, which needs no other sources. Their files may be gone by now.
    pub only_rpc: bool,
}

pub struct Config {
    pub port: u16,
    /// The default depends on the command.
    pub bind: Option<IpAddr>,
    pub workers: usize,
    pub sources: Vec<(String, Source)>,
    pub filter: Arc<Filter>,
    pub store: Option<StoreConfig>,
    pub idls: Vec<PathBuf>,
    /// Symbols, by mint.
    pub tokens: BTreeMap<String, String>,
    pub views: ViewSetup,
    pub serving: Serving,
    pub exports: ExportSettings,
}

impl Config {
    pub fn load(path: Option<&Path>, overrides: Overrides) -> anyhow::Result<Self> {
        let Some(path) = path else { return Self::new(File::default(), Path::new(""), overrides) };
        let bytes =
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let folder = path.parent().unwrap_or(path);
        File::parse(&encoding_rs::UTF_8.decode(&bytes).0)
            .and_then(|file| Self::new(file, folder, overrides))
            .with_context(|| path.display().to_string())
    }

    pub fn take_store(&mut self) -> anyhow::Result<StoreConfig> {
        self.store.take().context("the config has `store: none`")
    }

    /// The file's paths are relative to `folder`.
    fn new(mut file: File, folder: &Path, overrides: Overrides) -> anyhow::Result<Self> {
        let (serving, mut sources) = (Serving::take(&mut file)?, Vec::new());
        for (name, entry) in
            file.sources.into_iter().filter(|(_, entry)| entry.rpc.is_some() || !overrides.only_rpc)
        {
            let source = source(entry, folder).with_context(|| format!("sources.{name}"))?;
            sources.push((name, source));
        }
        let numbered = |kind: &str, position: usize| {
            if position == 0 { kind.to_owned() } else { format!("{kind}{}", position + 1) }
        };
        for (position, url) in overrides.geyser.iter().enumerate() {
            let geyser = GeyserSource::new(url, None, None).context("--geyser")?;
            sources.push((numbered("geyser", position), Source::Geyser(geyser.into())));
        }
        for (position, url) in overrides.rpc.iter().enumerate() {
            let rpc = RpcSource::new(url, RpcSettings::default()).context("--rpc")?;
            sources.push((numbered("rpc", position), Source::Rpc(rpc.into())));
        }
        for (position, path) in overrides.files.iter().enumerate() {
            sources.push((numbered("files", position), Source::Files(files::list(path)?)));
        }
        ensure!(
            overrides.only_rpc || !sources.is_empty(),
            "there is nothing to read: add `sources`, or give --geyser, --rpc or --files"
        );

        let (store, keep) = match file.store {
            Some(StoreChoice::None) => None,
            Some(StoreChoice::Some(store)) => Some(store.resolve(folder)?),
            None => Some(store::of_environment(folder)?.resolve(folder)?),
        }
        .unzip();
        let taken = filter(file.filter.unwrap_or_default()).context("filter")?;
        let idls = OneOrMore::values(file.idls).into_iter().map(|path| locate(folder, &path));
        let idls: Vec<PathBuf> = idls.chain(overrides.idls).collect();
        for path in &idls {
            path.metadata().with_context(|| format!("idls: cannot read {}", path.display()))?;
        }
        let (mut keep, given) = (keep.unwrap_or_default(), file.views.unwrap_or_default());
        ensure!(
            store.is_some() || given.is_empty(),
            "`views` need a store, to keep their groups beside"
        );
        let memory = value(file.view_memory).map_or(views::MEMORY, |size| size.0 as usize);
        let views = ViewSetup { fixed: views::all(given, &keep, folder)?, memory };
        views::keep_the_price_of_sol(&views.fixed, &mut keep);
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        let port = overrides
            .port
            .or(value(file.port))
            .map_or_else(|| variable("PORT"), |it| Ok(Some(it)))?;
        Ok(Self {
            port: port.unwrap_or(3000),
            bind: overrides.bind.or(value(file.bind)),
            workers: value(file.workers).map_or(cores, NonZeroUsize::from).get(),
            sources,
            filter: Arc::new(Filter { keep, ..taken }),
            store,
            idls,
            tokens: tokens(file.tokens.unwrap_or_default()).context("tokens")?,
            views,
            serving,
            exports: file.exports.unwrap_or_default().resolve(folder).context("exports")?,
        })
    }
}

fn source(entry: file::Source, folder: &Path) -> anyhow::Result<Source> {
    let has_geyser_keys =
        entry.x_token.is_some() || entry.x_access_token.is_some() || entry.standby.is_some();
    ensure!(
        entry.url.is_some() || !has_geyser_keys,
        "`x_token`, `x_access_token` and `standby` go with `url`"
    );
    let has_range =
        entry.start.is_some() || entry.end.is_some() || entry.wait_for_backfill.is_some();
    ensure!(
        entry.rpc.is_some()
            || !(has_range
                || entry.requests_per_second.is_some()
                || entry.concurrency.is_some()
                || entry.token_lookups.is_some()),
        "`start`, `end`, `requests_per_second`, `concurrency`, `wait_for_backfill` and `token_lookups` go with `rpc`"
    );
    match (value(entry.url), value(entry.rpc), value(entry.files)) {
        (Some(url), None, None) => {
            let (x_token, x_access_token) = (value(entry.x_token), value(entry.x_access_token));
            let mut geyser =
                GeyserSource::new(&url, x_token.as_deref(), x_access_token.as_deref())?;
            geyser.standby = flag(entry.standby).unwrap_or(false);
            Ok(Source::Geyser(geyser.into()))
        }
        (None, Some(url), None) => {
            let (defaults, start, end) =
                (RpcSettings::default(), value(entry.start), value(entry.end));
            ensure!(
                !matches!((start, end), (Some(Start::Slot(start)), Some(end)) if end < start),
                "`end` is below `start`"
            );
            let settings = RpcSettings {
                start,
                end,
                requests_per_second: value(entry.requests_per_second)
                    .unwrap_or(defaults.requests_per_second),
                concurrency: value(entry.concurrency).map_or(defaults.concurrency, Into::into),
                wait_for_backfill: flag(entry.wait_for_backfill)
                    .unwrap_or(defaults.wait_for_backfill),
                token_lookups: flag(entry.token_lookups).unwrap_or(defaults.token_lookups),
            };
            Ok(Source::Rpc(RpcSource::new(&url, settings)?.into()))
        }
        (None, None, Some(path)) => Ok(Source::Files(files::list(&locate(folder, &path))?)),
        _ => bail!("a source needs one of `url`, `rpc` and `files`"),
    }
}

fn filter(entry: file::Filter) -> anyhow::Result<Filter> {
    let has_lists = entry.accounts.is_some() || entry.programs.is_some();
    let listed = [entry.accounts, entry.programs].into_iter().flatten().flatten();
    let accounts = listed.map(|Setting(account)| account.0).collect();
    let successful_only = flag(entry.successful_only).unwrap_or(false);
    let filter = Filter { accounts, successful_only, ..Filter::default() };
    ensure!(
        !(has_lists && filter.accounts.is_empty()),
        "its lists are empty: leave them out to take everything"
    );
    ensure!(filter.accounts.len() <= MOST_ACCOUNTS, "it has more than {MOST_ACCOUNTS} addresses");
    Ok(filter)
}

fn tokens(
    listed: BTreeMap<String, Setting<file::Account>>,
) -> anyhow::Result<BTreeMap<String, String>> {
    let mut symbols = BTreeMap::new();
    for (symbol, Setting(mint)) in listed {
        if let Some(other) = symbols.insert(base58::encode(&mint.0), symbol.clone()) {
            bail!("{other} and {symbol} are the same mint, which can have one symbol");
        }
    }
    Ok(symbols)
}

/// A path of the config file, which is relative to its folder or, after `~`, to the user's.
fn locate(folder: &Path, path: &Path) -> PathBuf {
    let below_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
    below_home.map_or_else(|| folder.join(path), |(rest, home)| home.join(rest))
}

fn flag(setting: Option<Setting<Flag>>) -> Option<bool> {
    value(setting).map(|Flag(flag)| flag)
}

fn value<T>(setting: Option<Setting<T>>) -> Option<T> {
    setting.map(|Setting(value)| value)
}
