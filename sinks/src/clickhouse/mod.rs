//! History in ClickHouse.
//!
//! ClickHouse has no transaction across tables, so every row carries the id of the attempt that
//! wrote it, and an attempt counts only once a numbered row in `commits` accepts it. The public
//! table names are views over those attempts. A failed attempt is never resumed or cleaned up: the
//! next one has a new id. The first row for a number wins, and a deduplication token makes the
//! server drop later ones, so a commit whose outcome is unknown cannot land beside its retry.

mod deletion;
mod mentions;
mod reader;
mod record;
mod rewrite;
mod schema;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use arrow::array::{RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::error::ArrowError;
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use clickhouse::Client;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use slotflow_chain::rows::slots;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, describe};
use tokio::task::block_in_place;
use tokio::time::timeout;

pub use self::reader::{Budget, Reader};
use self::record::{Record, Row, fresh_attempt};
use self::schema::{ATTEMPT, COMMITS, DECODING, MARK};
use crate::store::Blocks;
use crate::{Batch, Committed, Contents, DiskError, FORMAT, durable};

const OPEN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a start waits for ClickHouse when it could go on without.
const BRIEF_TIMEOUT: Duration = Duration::from_secs(5);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);
const MOST_TOKENS: u32 = 4;
/// A copy of the latest commit, beside the journal, to start from while ClickHouse is away.
const NOTE: &str = "clickhouse.json";

/// How to reach ClickHouse.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Settings {
    /// Of its HTTP interface.
    pub url: String,
    /// Created if it does not exist.
    pub database: String,
    pub user: Option<String>,
    pub password: Option<String>,
}

/// Why ClickHouse cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ClickHouseError {
    #[error("a request to ClickHouse failed")]
    Request(#[from] clickhouse::error::Error),
    #[error("ClickHouse did not answer in time")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error("cannot convert rows for ClickHouse")]
    Arrow(#[from] ArrowError),
    #[error("give ClickHouse's user and password as `user` and `password`, not in its URL")]
    UserInUrl,
    #[error("a row of `commits` cannot be read")]
    Commit(#[from] serde_json::Error),
    #[error("the ClickHouse database's name may have only letters, digits, `_` and `-`")]
    DatabaseName,
    #[error(
        "ClickHouse already has a table `{0}` that slotflow did not make: choose another database"
    )]
    Foreign(String),
    #[error("the ClickHouse table `{table}` is in format {format}, which needs a newer slotflow")]
    Newer { table: String, format: u32 },
    #[error("ClickHouse dropped commit {0}: it has seen that number before, and its row is gone")]
    Dropped(u64),
    #[error("ClickHouse has lost commits that it had: restart slotflow, which will list the gap")]
    WentBack,
    #[error("there is no store in the ClickHouse database {0}")]
    NoStore(String),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

impl ClickHouseError {
    /// The number of the exception, if the server raised one.
    pub fn code(&self) -> Option<u32> {
        let Self::Request(clickhouse::error::Error::BadResponse(text)) = self else { return None };
        text.split_once("Code: ")?.1.split('.').next()?.trim().parse().ok()
    }
}

#[derive(Serialize, Deserialize)]
struct Note {
    database: String,
    record: Record,
}

/// See the module's documentation.
pub struct ClickHouseStore {
    client: Client,
    database: String,
    /// Where the note is kept.
    note: Option<PathBuf>,
    /// The latest commit that this process has read.
    record: Record,
    /// The id for the next attempt, if the one before it is known to have committed.
    next_attempt: Option<u64>,
    /// Whether the tables have been found, or made, since the start.
    is_prepared: bool,
    maintained: Option<Instant>,
    pin: Arc<()>,
    /// The pins of earlier readers, each with the lowest slot that they see.
    pins: Vec<(Weak<()>, Slot)>,
}

impl ClickHouseStore {
    /// Connects, and creates whatever is missing. A store that was opened from `folder` before also
    /// opens while ClickHouse cannot be reached.
    pub async fn open(settings: Settings, folder: &Path) -> Result<Self, ClickHouseError> {
        let path = folder.join(NOTE);
        let note =
            durable::read_json::<Note>(&path)?.filter(|note| note.database == settings.database);
        let mut store = Self { note: Some(path), ..Self::new(settings)? };
        let patience = if note.is_some() { BRIEF_TIMEOUT } else { OPEN_TIMEOUT };
        match (
            timeout(patience, store.catch_up()).await.unwrap_or_else(|late| Err(late.into())),
            note,
        ) {
            (Ok(_), _) => {}
            (
                Err(error @ (ClickHouseError::Request(_) | ClickHouseError::Timeout(_))),
                Some(note),
            ) if error.code().is_none() => {
                tracing::warn!("starting without ClickHouse: {}", describe(&error));
                (store.record, store.is_prepared) = (note.record, false);
            }
            (Err(error), _) => return Err(error),
        }
        Ok(store)
    }

    /// Sees whether the store could be opened, and changes nothing.
    pub async fn check(settings: Settings) -> Result<(), ClickHouseError> {
        timeout(OPEN_TIMEOUT, Self::new(settings)?.missing()).await?.map(drop)
    }

    /// The store as it is now. It changes nothing.
    pub async fn inspect(settings: Settings) -> Result<Committed, ClickHouseError> {
        let mut store = Self::new(settings)?;
        if !timeout(OPEN_TIMEOUT, store.missing()).await??.is_empty() {
            return Err(ClickHouseError::NoStore(store.database));
        }
        store.is_prepared = true;
        timeout(OPEN_TIMEOUT, store.catch_up()).await??;
        Ok(store.committed())
    }

    fn new(settings: Settings) -> Result<Self, ClickHouseError> {
        let Settings { url, database, user, password } = settings;
        if database.is_empty()
            || !database.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        {
            return Err(ClickHouseError::DatabaseName);
        }
        if url.split('/').nth(2).is_some_and(|host| host.contains('@')) {
            return Err(ClickHouseError::UserInUrl);
        }
        // An asynchronous insert could be reordered against the commit that names it.
        let mut client = Client::default().with_url(url).with_setting("async_insert", "0");
        // Arrow has its own compression.
        client = client.with_compression(clickhouse::Compression::None).with_validation(false);
        client = client.with_setting("use_query_cache", "0");
        client = user.into_iter().fold(client, Client::with_user);
        client = password.into_iter().fold(client, Client::with_password);
        Ok(Self {
            client,
            database,
            note: None,
            record: Record::default(),
            next_attempt: None,
            is_prepared: false,
            maintained: None,
            pin: Arc::default(),
            pins: Vec::new(),
        })
    }

    fn reader(&self) -> Reader {
        let (client, database) = (self.client.clone(), self.database.clone());
        let (condition, decoded) = (self.record.condition(), self.record.decodings.condition());
        let lineage = self.record.lineage();
        Reader { client, database, condition, decoded, lineage, _pin: self.pin.clone() }
    }

    pub(crate) fn committed(&self) -> Committed {
        let contents = Contents::ClickHouse(Arc::new(self.reader()));
        Committed { commits: self.record.number, coverage: self.record.coverage.clone(), contents }
    }

    pub(crate) async fn commit(&mut self, batch: &Batch) -> Result<(), ClickHouseError> {
        let commit = async {
            // An earlier attempt that seemed to fail may have landed, and then the batch is stale.
            if self.catch_up().await? {
                return Ok(());
            }
            let mut record = self.record.clone();
            record.coverage.merge(&batch.coverage());
            record.decoders.extend(batch.blocks().iter().map(|(_, rows)| rows.decoding));
            let rows = |table| crate::store::rows(batch.blocks(), table).collect();
            self.attempt(record, rows, batch.blocks()).await
        };
        timeout(COMMIT_TIMEOUT, commit).await?
    }

    /// Inserts each table's rows and the index of some blocks, and then commits `changed`, which was
    /// the latest record.
    async fn attempt<'r>(
        &mut self,
        changed: Record,
        rows: impl Fn(Table) -> Vec<&'r RecordBatch>,
        indexed: &Blocks,
    ) -> Result<(), ClickHouseError> {
        let attempt = self.next_attempt.take().unwrap_or_else(fresh_attempt);
        let record = changed.next(attempt);
        let inserts = Table::ALL.map(|table| self.insert(table, rows(table), &record));
        futures::try_join!(try_join_all(inserts), self.insert_mentions(indexed, attempt))?;

        // A server that dies in mid-insert can remember the token and not have the row.
        for token in 0..MOST_TOKENS {
            let table = format!("`{}`.{COMMITS}", self.database);
            let mut insert = (self.client.insert_unescaped::<Row>(&table).await?)
                .with_setting("insert_deduplicate", "1")
                .with_setting("insert_deduplication_token", format!("{}.{token}", record.number));
            insert.write(&record.to_row()?).await?;
            insert.end().await?;
            if self.catch_up().await? {
                self.next_attempt = (self.record.attempt == attempt).then_some(attempt + 1);
                return Ok(());
            }
        }
        Err(ClickHouseError::Dropped(record.number))
    }

    /// The statements that create what the store lacks.
    async fn missing(&self) -> Result<Vec<String>, ClickHouseError> {
        let Self { client, database, .. } = self;
        let tables = client.query("SELECT name, comment FROM system.tables WHERE database = ?");
        let existing: Vec<(String, String)> = tables.bind(database).fetch_all().await?;
        let mut missing = Vec::new();
        for (table, create) in schema::objects(database) {
            let comment =
                existing.iter().find(|(name, _)| *name == table).map(|(_, comment)| comment);
            match comment.map(|comment| comment.strip_prefix(MARK)?.parse().ok()) {
                None => missing.push(create),
                Some(Some(..=FORMAT)) => {}
                Some(Some(format)) => return Err(ClickHouseError::Newer { table, format }),
                Some(None) => return Err(ClickHouseError::Foreign(table)),
            }
        }
        let create_database = format!("CREATE DATABASE IF NOT EXISTS `{database}`");
        Ok(existing.is_empty().then_some(create_database).into_iter().chain(missing).collect())
    }

    /// Reads the latest commit, and says whether it is new to this process.
    async fn catch_up(&mut self) -> Result<bool, ClickHouseError> {
        if !self.is_prepared {
            for statement in self.missing().await? {
                self.client.query_raw(&statement).execute().await?;
            }
        }
        let latest = format!("SELECT ?fields {}", schema::from_latest(&self.database));
        let latest = self.client.query(&latest).fetch_optional().await?;
        let record = latest.map(Record::from_row).transpose()?.unwrap_or_default();
        if record.number < self.record.number {
            return Err(ClickHouseError::WentBack);
        }
        let is_new = record.number > self.record.number;
        if let Some(path) = self.note.as_ref().filter(|_| is_new || !self.is_prepared) {
            let note = Note { database: self.database.clone(), record: record.clone() };
            block_in_place(|| durable::write_json(path, &note))?;
        }
        self.repin(record.coverage.kept_from());
        (self.record, self.is_prepared) = (record, true);
        Ok(is_new)
    }

    async fn insert(
        &self,
        table: Table,
        mut rows: Vec<&RecordBatch>,
        record: &Record,
    ) -> Result<(), ClickHouseError> {
        rows.retain(|rows| rows.num_rows() > 0);
        if rows.is_empty() {
            return Ok(());
        }
        let mut fields = table.schema().fields().to_vec();
        fields.push(Field::new(ATTEMPT, DataType::UInt64, false).into());
        fields.extend(
            table.is_decoded().then(|| Field::new(DECODING, DataType::UInt32, false).into()),
        );
        let schema = Arc::new(Schema::new(fields));
        let stamped = rows.into_iter().map(|rows| {
            let mut columns = rows.columns().to_vec();
            columns.push(Arc::new(UInt64Array::from_value(record.attempt, rows.num_rows())));
            if table.is_decoded() {
                let decodings = slots(rows).iter().map(|&slot| record.decodings.at(slot));
                columns.push(Arc::new(UInt32Array::from_iter_values(decodings)));
            }
            RecordBatch::try_new(schema.clone(), columns)
        });
        let body = block_in_place(|| arrow_stream(&schema, stamped))?;
        self.send(&schema::attempts_table(table), body).await
    }

    async fn send(&self, table: &str, body: Vec<u8>) -> Result<(), ClickHouseError> {
        let database = &self.database;
        // Files from across the years can put a batch in more than the default 100 partitions.
        let mut insert = self
            .client
            .insert_formatted_with(format!("INSERT INTO `{database}`.{table} FORMAT ArrowStream"))
            .with_setting("max_partitions_per_insert_block", "0");
        insert.send(body.into()).await?;
        Ok(insert.end().await?)
    }
}

fn arrow_stream(
    schema: &Schema,
    mut batches: impl Iterator<Item = Result<RecordBatch, ArrowError>>,
) -> Result<Vec<u8>, ArrowError> {
    let options =
        IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME))?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), schema, options)?;
    batches.try_for_each(|batch| writer.write(&batch?))?;
    writer.into_inner()
}
