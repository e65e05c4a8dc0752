//! `load`: a folder of block files as tables, which appear only once they are whole.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use clap::Args;
use futures::{StreamExt, stream};
use slotflow_chain::describe;
use slotflow_chain::mentions::key_of;
use slotflow_operators::rows::etl::Task;
use slotflow_sinks::files::publish;
use slotflow_sources::files;
use tokio_util::sync::CancellationToken;

use super::output::{Destination, Layout, Output, Record, Rows, lock, suffixed};
use super::{Progress, Tasks, cores, create_folder, graph};
use crate::server::stop_on_signal;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Options {
    #[command(flatten)]
    tasks: Tasks,
    /// The block files, in it or below it
    #[arg(long, value_name = "FOLDER")]
    blocks_dir: PathBuf,
    /// What each table's name begins with, or with --keep_subdirs their folder
    #[arg(long, value_name = "PREFIX")]
    destination_dir: PathBuf,
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    destination_format: Destination,
    /// Write tables of their own for each folder in --blocks_dir
    #[arg(long)]
    keep_subdirs: bool,
    /// Changes nothing, since nothing spills
    #[arg(long = "temp_dir", value_name = "FOLDER")]
    _temp_dir: Option<PathBuf>,
}

impl Options {
    /// The files, by what the names of their tables begin with.
    fn groups(&self) -> anyhow::Result<BTreeMap<PathBuf, Vec<PathBuf>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        // Without the slash that a shell adds.
        let whole: PathBuf = self.destination_dir.components().collect();
        for file in files::list(&self.blocks_dir)? {
            let below = file.strip_prefix(&self.blocks_dir).ok().and_then(Path::parent);
            let folder = below.and_then(|path| path.iter().next()).filter(|_| self.keep_subdirs);
            groups
                .entry(folder.map_or(whole.clone(), |name| whole.join(name)))
                .or_default()
                .push(file);
        }
        Ok(groups)
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn read(layout: &Layout, path: &Path) -> anyhow::Result<Rows> {
    let (mut rows, name, mut added) = (Rows::default(), name_of(path), Ok(()));
    let read = files::read(path, |block| {
        added = layout.add_block(&mut rows, &block, &name);
        added.is_ok()
    });
    added?;
    read.or_else(|error| layout.add_error(&mut rows, &describe(&error), &name))?;
    Ok(rows)
}

/// Text that changes with anything that the tables depend on.
fn job(layout: &Layout, files: &[PathBuf]) -> String {
    let stamp = |path: &PathBuf| {
        let file = path.metadata().ok().filter(|it| it.is_file());
        (name_of(path), file.map(|it| (it.len(), it.modified().ok())))
    };
    format!(
        "{:x}",
        key_of(&format!("{layout:?} {:?}", files.iter().map(stamp).collect::<Vec<_>>()))
    )
}

async fn load(
    layout: &Layout,
    (prefix, files): (&Path, &[PathBuf]),
    progress: &mut Progress,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let hidden = |suffix: &str| {
        let name = OsString::from_iter([
            ".".as_ref(),
            prefix.file_name().unwrap_or_default(),
            suffix.as_ref(),
        ]);
        prefix.parent().unwrap_or(prefix).join(name)
    };
    create_folder(prefix.parent().unwrap_or(prefix))?;
    let (_lock, path, job) =
        (lock(&hidden(".lock"))?, hidden(".progress.json"), job(layout, files));
    let tables = layout.paths(prefix);
    let drafts: Vec<_> = tables.iter().map(|table| suffixed(table, ".tmp")).collect();
    let is_whole = |record: &Record| record.done.contains(files.len() as u64 - 1);
    let can_go_on = |record: &Record| match is_whole(record) {
        true => {
            record.failed == 0
                && tables.iter().zip(&drafts).all(|(table, draft)| table.exists() || draft.exists())
        }
        false => drafts.iter().all(|draft| draft.exists()),
    };
    let record =
        slotflow_sinks::read_json(&path)?.filter(|it: &Record| it.job == job && can_go_on(it));
    let record = record.unwrap_or(Record { job, ..Record::default() });
    let first = record.done.last().map_or(0, |last| last + 1);
    (progress.done, progress.failed) = (progress.done + first, progress.failed + record.failed);

    if !is_whole(&record) {
        let mut output = Output::open(layout, &drafts, record, path)?;
        let start = |path: &PathBuf| {
            let (layout, path) = (layout.clone(), path.clone());
            tokio::task::spawn_blocking(move || read(&layout, &path))
        };
        let all = stream::iter(&files[first as usize..]).map(start).buffered(cores() + 1);
        let mut all = std::pin::pin!(all.zip(stream::iter(first..)).take_until(stop.cancelled()));
        while let Some((rows, number)) = all.next().await {
            let rows = rows??;
            output.write(&rows, Some(number))?;
            progress.count(&name_of(&files[number as usize]), &rows.errors);
        }
        output.mark()?;
        if !is_whole(&output.record) {
            return Ok(());
        }
    }
    if let Some(at) = layout
        .tasks
        .iter()
        .position(|&task| layout.is_graph(task))
        .filter(|&at| drafts[at].exists())
    {
        slotflow_sinks::replace(&suffixed(prefix, "_nodes.csv"), |file| {
            graph::write_nodes(&drafts[at], file)
        })?;
    }
    Ok(drafts.iter().zip(&tables).try_for_each(|(draft, table)| publish(draft, table))?)
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let layout = Layout {
        tasks: options.tasks.chosen(),
        destination: options.destination_format,
        stage: "json_to_blocks",
    };
    let has_edges =
        layout.destination != Destination::Graph || layout.tasks.contains(&Task::Transfers);
    ensure!(has_edges, "a graph is made of transfers: add that to --tasks");
    let (groups, stop) = (options.groups()?, stop_on_signal()?);
    let mut progress = Progress::new(Some(groups.values().map(|files| files.len() as u64).sum()));
    for (prefix, files) in groups.iter().take_while(|_| !stop.is_cancelled()) {
        load(&layout, (prefix, files), &mut progress, &stop).await?;
    }
    progress.finish("files")
}
