//! The server's settings: the config file and the command line, checked and with defaults filled in.

mod file;

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use slotflow_sinks::clickhouse;
use slotflow_sources::files;
use slotflow_sources::geyser::GeyserSource;
use slotflow_sources::ingest::Source;

use self::file::{File, Setting, StoreChoice};

/// What the command line adds to the file or changes in it.
#[derive(Default)]
pub struct Overrides {
    pub port: Option<u16>,
    pub bind: Option<IpAddr>,
    pub geyser: Vec<String>,
    pub files: Vec<PathBuf>,
}

pub struct Config {
    pub port: u16,
    /// The default depends on the command.
    pub bind: Option<IpAddr>,
    pub workers: usize,
    pub sources: Vec<(String, Source)>,
    pub store: Option<StoreConfig>,
    pub admin_key: Option<String>,
    pub rate_limit: bool,
}

pub struct StoreConfig {
    /// Holds the journal and, without ClickHouse, the Parquet files.
    pub path: PathBuf,
    pub clickhouse: Option<clickhouse::Settings>,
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

    /// The file's paths are relative to `folder`.
    fn new(file: File, folder: &Path, overrides: Overrides) -> anyhow::Result<Self> {
        let mut sources = Vec::new();
        for (name, entry) in file.sources {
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
        for (position, path) in overrides.files.iter().enumerate() {
            sources.push((numbered("files", position), Source::Files(files::list(path)?)));
        }
        ensure!(
            !sources.is_empty(),
            "there is nothing to read: add `sources`, or give --geyser or --files"
        );

        let store = match file.store.unwrap_or(StoreChoice::Some(file::Store::default())) {
            StoreChoice::None => None,
            StoreChoice::Some(store) => Some(StoreConfig {
                path: folder.join(value(store.path).unwrap_or("slotflow-data".into())),
                clickhouse: store.clickhouse.map(|entry| clickhouse::Settings {
                    url: entry.url.0,
                    database: value(entry.database).unwrap_or("solana".into()),
                    user: value(entry.user),
                    password: value(entry.password),
                }),
            }),
        };
        let admin_key = value(file.admin_key);
        ensure!(admin_key.as_deref() != Some(""), "admin_key is empty");
        let cores = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Ok(Self {
            port: overrides.port.or(value(file.port)).unwrap_or(3000),
            bind: overrides.bind.or(value(file.bind)),
            workers: value(file.workers).map_or(cores, NonZeroUsize::from).get(),
            sources,
            store,
            admin_key,
            rate_limit: file.rate_limit.unwrap_or(true),
        })
    }
}

fn source(entry: file::Source, folder: &Path) -> anyhow::Result<Source> {
    let (x_token, x_access_token) = (value(entry.x_token), value(entry.x_access_token));
    match (value(entry.url), value(entry.files)) {
        (Some(url), None) => Ok(Source::Geyser(
            GeyserSource::new(&url, x_token.as_deref(), x_access_token.as_deref())?.into(),
        )),
        (None, Some(path)) => {
            ensure!(
                x_token.or(x_access_token).is_none(),
                "a token goes with `url`, not with `files`"
            );
            Ok(Source::Files(files::list(&folder.join(path))?))
        }
        _ => bail!("a source needs either `url` or `files`"),
    }
}

fn value<T>(setting: Option<Setting<T>>) -> Option<T> {
    setting.map(|Setting(value)| value)
}
