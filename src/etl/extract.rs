//! `extract`: each block's answer from RPC, in a file of its own.

use std::io::Write;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures::{StreamExt, stream};
use slotflow_chain::Slot;

use super::{Slots, bucket, cores, create_folder, integer};
use crate::server::stop_on_signal;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Options {
    /// Where the folders of blocks go
    output_loc: PathBuf,
    #[command(flatten)]
    slots: Slots,
    /// How many slots share a folder
    #[arg(long, value_name = "N", default_value = "10000", value_parser = integer::<NonZeroU64>)]
    slots_per_dir: NonZeroU64,
    /// base64 is smaller, and has every instruction's bytes
    #[arg(long, default_value = "jsonParsed", value_parser = ["jsonParsed", "json", "base64"])]
    encoding: String,
}

fn save(folder: &Path, path: &Path, answer: &[u8]) -> anyhow::Result<()> {
    create_folder(folder)?;
    // Runs over the same slots must not share a draft.
    let own = path.with_added_extension(std::process::id().to_string());
    slotflow_sinks::replace(&own, |file| {
        let mut packer = GzEncoder::new(file, Compression::default());
        packer.write_all(answer).and_then(|()| packer.try_finish())
    })?;
    Ok(std::fs::rename(own, path)?)
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (archive, slots, mut progress) = options.slots.open(&options.output_loc).await?;
    let extract = async |slot: Slot| -> anyhow::Result<_> {
        let folder = options.output_loc.join(bucket(slot, options.slots_per_dir).to_string());
        let path = folder.join(format!("{slot}.json.gz"));
        let answer =
            if path.exists() { Ok(None) } else { archive.answer(slot, &options.encoding).await };
        match answer {
            Ok(Some(answer)) => {
                tokio::task::spawn_blocking(move || save(&folder, &path, &answer)).await??
            }
            Ok(None) => {}
            Err(error) => return Ok((slot, vec![error.to_string()])),
        }
        Ok((slot, Vec::new()))
    };
    let done = stream::iter(slots).map(&extract).buffered(cores().max(8));
    let mut done = std::pin::pin!(done.take_until(stop_on_signal()?.cancelled_owned()));
    while let Some((slot, errors)) = done.next().await.transpose()? {
        progress.count(&slot.to_string(), &errors);
    }
    progress.finish("slots")
}
