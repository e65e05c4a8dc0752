//! `stream`: blocks from RPC, appended to CSV files as they come.

use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use futures::{StreamExt, stream};
use slotflow_chain::{Slot, SlotSet};

use super::output::{Destination, Layout, Output, Record, Rows, lock};
use super::{Slots, Tasks, bucket, cores, integer};
use crate::server::stop_on_signal;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Options {
    /// Where the files go
    output_loc: PathBuf,
    #[command(flatten)]
    tasks: Tasks,
    #[command(flatten)]
    slots: Slots,
    /// How many slots share a file
    #[arg(long, value_name = "N", default_value = "10000", value_parser = integer::<NonZeroU64>)]
    slots_per_file: NonZeroU64,
}

impl Options {
    fn record_of(&self, bucket: Slot) -> PathBuf {
        self.output_loc.join(format!(".{bucket}.progress.json"))
    }

    fn open(&self, layout: &Layout, bucket: Slot) -> anyhow::Result<Output> {
        let (path, tables) =
            (self.record_of(bucket), layout.paths(&self.output_loc.join(bucket.to_string())));
        let record = slotflow_sinks::read_json(&path)?;
        if let Some(table) = tables.iter().find(|table| record.is_none() && table.exists()) {
            anyhow::bail!(
                "{} is not from this command, so it is not known which slots it has: move it away",
                table.display()
            );
        }
        Output::open(layout, &tables, record.unwrap_or_default(), path)
    }

    /// A folder has one layout, or else a slot could be in two files, or in one table and not another.
    fn claim_folder(&self, layout: &Layout) -> anyhow::Result<()> {
        let names: Vec<_> = layout.tasks.iter().map(|task| task.name()).collect();
        let (path, own) = (
            self.output_loc.join(".layout.json"),
            format!("--tasks {} --slots_per_file {}", names.join(" "), self.slots_per_file),
        );
        let earlier = slotflow_sinks::read_json(&path)?.unwrap_or(own.clone());
        ensure!(
            earlier == own,
            "the folder was written with `{earlier}`: give that, or another folder"
        );
        Ok(slotflow_sinks::write_json(&path, &own)?)
    }
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let layout = Layout {
        tasks: options.tasks.chosen(),
        destination: Destination::Csv,
        stage: "process_block",
    };
    let (archive, slots, mut progress) = options.slots.open(&options.output_loc).await?;
    let _lock = lock(&options.output_loc.join(".lock"))?;
    options.claim_folder(&layout)?;

    let mut earlier: Option<(Slot, SlotSet)> = None;
    let with_is_done = slots.map(|slot| -> anyhow::Result<_> {
        let own = bucket(slot, options.slots_per_file);
        if earlier.as_ref().is_none_or(|it| it.0 != own) {
            let record: Option<Record> = slotflow_sinks::read_json(&options.record_of(own))?;
            earlier = Some((own, record.unwrap_or_default().done));
        }
        Ok((slot, earlier.iter().any(|it| it.1.contains(slot))))
    });
    // Unless an earlier run dealt with it, its rows and whether this one has.
    let fetch = async |next: anyhow::Result<(Slot, bool)>| -> anyhow::Result<_> {
        let ((slot, is_done), mut rows, layout) = (next?, Rows::default(), layout.clone());
        if is_done {
            return Ok((slot, None));
        }
        let (answer, name) = (archive.block(slot).await, slot.to_string());
        let build = move || {
            match &answer {
                Ok(block) => block.iter().try_for_each(|it| layout.add_block(&mut rows, it, &name)),
                Err(error) => layout.add_error(&mut rows, &error.to_string(), &name),
            }
            .map(|()| (rows, answer.is_ok()))
        };
        Ok((slot, Some(tokio::task::spawn_blocking(build).await??)))
    };
    let fetched = stream::iter(with_is_done).map(&fetch).buffered(cores().max(8));
    let mut fetched = std::pin::pin!(fetched.take_until(stop_on_signal()?.cancelled_owned()));
    let mut open: Option<(Slot, Output)> = None;
    while let Some((slot, fetched)) = fetched.next().await.transpose()? {
        // Files that are finished are the user's to move or edit.
        let Some((rows, is_done)) = fetched else {
            progress.count(&slot.to_string(), &[]);
            continue;
        };
        let own = bucket(slot, options.slots_per_file);
        open.take_if(|it| it.0 != own).map(|(_, mut output)| output.mark()).transpose()?;
        let (_, output) = match &mut open {
            Some(open) => open,
            None => open.insert((own, options.open(&layout, own)?)),
        };
        output.write(&rows, is_done.then_some(slot))?;
        progress.count(&slot.to_string(), &rows.errors);
    }
    open.map(|(_, mut output)| output.mark()).transpose()?;
    progress.finish("slots")
}
