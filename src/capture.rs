//! Writing `.geyser` captures, and `slotflow record`.

use std::fs::File;
use std::io::Write;
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use clap::{ArgGroup, Args};
use flate2::write::GzEncoder;
use slotflow_sources::ingest::Source;

use crate::config::{Config, Overrides};
use crate::server::{say, stop_on_signal};

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true)))]
pub struct Options {
    /// Record the first Geyser source of this config file, with its token
    #[arg(group = "source")]
    config: Option<PathBuf>,
    /// Record this Geyser endpoint
    #[arg(long, value_name = "URL", group = "source")]
    geyser: Option<String>,
    /// The capture, which must not exist yet. It is gzipped if its name ends in .gz
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Stop after this many blocks [default: at Ctrl-C]
    #[arg(long)]
    blocks: Option<u64>,
}

pub async fn record(
    Options { config, geyser, out, blocks: wanted }: Options,
) -> anyhow::Result<()> {
    let config = Config::load(
        config.as_deref(),
        Overrides { geyser: geyser.into_iter().collect(), ..Overrides::default() },
    )?;
    let mut sources = config.sources.into_iter();
    let source =
        sources.find_map(
            |(_, source)| if let Source::Geyser(geyser) = source { Some(geyser) } else { None },
        );
    let source = source.context("the config has no Geyser source")?;

    let (stop, mut capture) = (stop_on_signal()?, Writer::create(&out)?);
    let (mut blocks, mut written) = (0, Ok(()));
    let recording = source.record(|update, ends_block| {
        // The notices for the last block come after it, so this goes on until the next one ends.
        if ends_block && Some(blocks) == wanted {
            return ControlFlow::Break(());
        }
        (blocks, written) = (blocks + u64::from(ends_block), capture.write(update));
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let ended = stop.run_until_cancelled(recording).await.unwrap_or(Ok(()));
    written.and(capture.finish())?;
    say(&format!("recorded {blocks} blocks to {}", out.display()));
    ended.map_err(|error| anyhow!(error))
}

enum Output {
    Plain(File),
    Gzipped(Box<GzEncoder<File>>),
}

/// A capture that is being written.
pub struct Writer {
    path: PathBuf,
    output: Output,
}

impl Writer {
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let file = match path == Path::new("-") {
            true => std::io::stdout().as_fd().try_clone_to_owned().map(File::from),
            false => File::create_new(path),
        };
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        let output = match path.extension().is_some_and(|extension| extension == "gz") {
            true => Output::Gzipped(GzEncoder::new(file, flate2::Compression::fast()).into()),
            false => Output::Plain(file),
        };
        Ok(Self { path: path.to_owned(), output })
    }

    pub fn write(&mut self, update: &[u8]) -> anyhow::Result<()> {
        let mut delimited = Vec::with_capacity(update.len() + 4);
        prost::encode_length_delimiter(update.len(), &mut delimited)?;
        delimited.extend_from_slice(update);
        let written = match &mut self.output {
            Output::Plain(file) => file.write_all(&delimited),
            Output::Gzipped(encoder) => encoder.write_all(&delimited),
        };
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    pub fn finish(self) -> anyhow::Result<()> {
        let Output::Gzipped(mut encoder) = self.output else { return Ok(()) };
        encoder.try_finish().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
