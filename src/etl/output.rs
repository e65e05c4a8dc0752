//! The tables of some blocks, with a record of how far they are whole, from which a run goes on.

use std::cell::RefCell;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::error::ArrowError;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use slotflow_chain::{Block, BlockHeader, Omitted, Slot, SlotSet};
use slotflow_operators::rows::etl::{EtlBuilder, Task};
use slotflow_sinks::files::{Format, Prepared, TableFile};

use super::graph;

const BETWEEN_MARKS: Duration = Duration::from_secs(5);

thread_local!(static BUILDER: RefCell<EtlBuilder> = RefCell::default());

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Destination {
    Csv,
    Parquet,
    /// Nodes and edges for Neo4j's bulk import, in place of `transfers`
    Graph,
}

/// Which tables are written, and how. `errors` follows those of the tasks.
#[derive(Debug, Clone)]
pub(super) struct Layout {
    pub(super) tasks: Vec<Task>,
    pub(super) destination: Destination,
    /// What `errors` calls a block that cannot be had.
    pub(super) stage: &'static str,
}

/// What a slot or a file comes to.
#[derive(Default)]
pub(super) struct Rows {
    /// Each with the number of its table, and the slot of its block.
    tables: Vec<(usize, Option<Slot>, Prepared)>,
    pub(super) errors: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Record {
    /// What it is a record of.
    pub(super) job: String,
    /// Slots, or the numbers of files.
    pub(super) done: SlotSet,
    pub(super) failed: u64,
    /// The slots of its blocks, since two files can have the same one.
    pub(super) blocks: SlotSet,
    pub(super) marks: Vec<u64>,
}

pub(super) struct Output {
    pub(super) record: Record,
    path: PathBuf,
    tables: Vec<TableFile>,
    marked: Instant,
}

/// `prefix` with more at the end of its last part.
pub(super) fn suffixed(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

impl Layout {
    fn format(&self) -> Format {
        if self.destination == Destination::Parquet { Format::Parquet } else { Format::Csv }
    }

    /// Where each table goes.
    pub(super) fn paths(&self, prefix: &Path) -> Vec<PathBuf> {
        let extension = if self.format() == Format::Csv { ".csv" } else { "" };
        let name = |task: &Task| if self.is_graph(*task) { "edges" } else { task.name() };
        let names = self.tasks.iter().map(name).chain(["errors"]);
        names.map(|name| suffixed(prefix, &format!("_{name}{extension}"))).collect()
    }

    pub(super) fn is_graph(&self, task: Task) -> bool {
        (task, self.destination) == (Task::Transfers, Destination::Graph)
    }

    fn tables(&self, block: &Block, path: &str) -> anyhow::Result<(Vec<RecordBatch>, Vec<String>)> {
        let (tables, unread) =
            BUILDER.with_borrow_mut(|builder| builder.build(block, path, &self.tasks));
        let adapt = |(rows, &task): (RecordBatch, _)| match self.format() {
            _ if self.is_graph(task) => graph::edges(&rows),
            Format::Csv => with_pythons_booleans(&rows),
            Format::Parquet => Ok(rows),
        };
        let unread =
            unread.iter().map(|(index, why)| format!("transaction {index} is left out: {why}"));
        Ok((
            tables.into_iter().zip(&self.tasks).map(adapt).collect::<Result<_, _>>()?,
            unread.collect(),
        ))
    }

    /// Adds the rows of a block to those of its slot or file, whose name is `path`.
    pub(super) fn add_block(
        &self,
        rows: &mut Rows,
        block: &Block,
        path: &str,
    ) -> anyhow::Result<()> {
        let (tables, mut unread) = self.tables(block, path)?;
        let (count, whole) = (block.transactions.len(), block.header.transaction_count);
        if count < whole as usize {
            unread.push(format!(
                "it has only {count} of the {whole} transactions of slot {}",
                block.slot()
            ));
        }
        for (number, table) in tables.into_iter().enumerate() {
            rows.tables.push((number, Some(block.slot()), self.format().prepare(table)?));
        }
        unread
            .into_iter()
            .try_for_each(|why| self.add(rows, ["blocks_to_transactions", path, &why]))
    }

    /// Adds that it cannot be had.
    pub(super) fn add_error(&self, rows: &mut Rows, why: &str, path: &str) -> anyhow::Result<()> {
        self.add(rows, [self.stage, path, why])
    }

    fn add(&self, rows: &mut Rows, error: [&str; 3]) -> anyhow::Result<()> {
        rows.tables.push((self.tasks.len(), None, self.format().prepare(error_row(error)?)?));
        rows.errors.push(error[2].into());
        Ok(())
    }
}

fn error_row(values: [&str; 3]) -> Result<RecordBatch, ArrowError> {
    let columns = values.map(|value| Arc::new(StringArray::from(vec![value])) as ArrayRef);
    RecordBatch::try_from_iter(["name", "block", "message"].into_iter().zip(columns))
}

fn with_pythons_booleans(rows: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let spell = |column: &ArrayRef| match column.as_boolean_opt() {
        Some(flags) => Arc::new(StringArray::from_iter(
            flags.iter().map(|it| Some(if it? { "True" } else { "False" })),
        )),
        None => column.clone(),
    };
    let columns = rows.schema_ref().fields().iter().zip(rows.columns());
    RecordBatch::try_from_iter(columns.map(|(field, column)| (field.name(), spell(column))))
}

/// Keeps other runs away from some tables for as long as it is held.
pub(super) fn lock(path: &Path) -> anyhow::Result<File> {
    let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    ensure!(file.try_lock().is_ok(), "another run is writing there: it holds {}", path.display());
    Ok(file)
}

impl Output {
    /// Opens tables as of a record, which is kept at `path`.
    pub(super) fn open(
        layout: &Layout,
        tables: &[PathBuf],
        record: Record,
        path: PathBuf,
    ) -> anyhow::Result<Self> {
        let empty = Block {
            header: BlockHeader::default().into(),
            transactions: Vec::new(),
            omitted: Omitted::default(),
        };
        let samples = layout.tables(&empty, "")?.0.into_iter().chain([error_row([""; 3])?]);
        let marks = record.marks.iter().copied().chain(std::iter::repeat(0));
        let open = |((path, sample), mark): ((&PathBuf, RecordBatch), _)| {
            TableFile::open(path, layout.format(), sample.schema(), mark)
        };
        slotflow_sinks::write_json(&path, &record)?;
        let tables = tables.iter().zip(samples).zip(marks).map(open).collect::<Result<_, _>>();
        let tables = tables
            .with_context(|| format!("to begin again, delete the tables and {}", path.display()))?;
        Ok(Self { record, path, tables, marked: Instant::now() })
    }

    /// Adds the rows of a slot or file, and its number if it is not to be tried again.
    pub(super) fn write(&mut self, rows: &Rows, done: Option<u64>) -> anyhow::Result<()> {
        for (number, slot, rows) in &rows.tables {
            if slot.is_none_or(|slot| !self.record.blocks.contains(slot)) {
                self.tables[*number].write(rows)?;
            }
        }
        self.record.blocks.extend(rows.tables.iter().filter_map(|it| it.1.zip(it.1)));
        self.record.done.extend(done.map(|number| (number, number)));
        self.record.failed += u64::from(!rows.errors.is_empty());
        if self.marked.elapsed() >= BETWEEN_MARKS { self.mark() } else { Ok(()) }
    }

    /// Makes all that it has been given durable.
    pub(super) fn mark(&mut self) -> anyhow::Result<()> {
        self.record.marks =
            self.tables.iter_mut().map(TableFile::mark).collect::<Result<_, _>>()?;
        self.marked = Instant::now();
        Ok(slotflow_sinks::write_json(&self.path, &self.record)?)
    }
}
