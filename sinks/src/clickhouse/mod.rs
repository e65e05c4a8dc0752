//! History in ClickHouse.
//!
//! ClickHouse has no transaction across tables, so every row carries the random id of the attempt
//! that wrote it, and an attempt counts only once a numbered row in `commits` names it. The public
//! table names are views over those attempts. A failed attempt is never resumed or cleaned up: the
//! next one has a new id. The first row for a number wins, and a deduplication token makes the
//! server drop later ones, so a commit whose outcome is unknown cannot land beside its retry.

mod reader;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::error::ArrowError;
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use clickhouse::Client;
use slotflow_chain::Coverage;
use slotflow_chain::tables::Table;

pub use self::reader::Reader;
use self::schema::{ATTEMPT, COMMITS, MARK};
use crate::{Batch, Committed, Contents, FORMAT};

const OPEN_TIMEOUT: Duration = Duration::from_secs(20);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(60);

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
}

#[derive(clickhouse::Row, serde::Deserialize)]
struct Commit {
    number: u64,
    json: String,
}

/// See the module's documentation.
#[derive(Debug)]
pub struct ClickHouseStore {
    reader: Reader,
    coverage: Coverage,
}

impl ClickHouseStore {
    /// Connects, and creates whatever is missing.
    pub async fn open(settings: Settings) -> Result<Self, ClickHouseError> {
        let mut store = Self::new(settings)?;
        let open = async {
            for statement in store.missing().await? {
                store.reader.client.query_raw(&statement).execute().await?;
            }
            store.catch_up().await
        };
        tokio::time::timeout(OPEN_TIMEOUT, open).await??;
        Ok(store)
    }

    /// Sees whether the store could be opened, and changes nothing.
    pub async fn check(settings: Settings) -> Result<(), ClickHouseError> {
        tokio::time::timeout(OPEN_TIMEOUT, Self::new(settings)?.missing()).await?.map(drop)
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
        client = user.into_iter().fold(client, Client::with_user);
        client = password.into_iter().fold(client, Client::with_password);
        Ok(Self { reader: Reader { client, database, commits: 0 }, coverage: Coverage::default() })
    }

    pub(crate) fn committed(&self) -> Committed {
        let contents = Contents::ClickHouse(Arc::new(self.reader.clone()));
        Committed { commits: self.reader.commits, coverage: self.coverage.clone(), contents }
    }

    pub(crate) async fn commit(&mut self, batch: &Batch) -> Result<(), ClickHouseError> {
        tokio::time::timeout(COMMIT_TIMEOUT, self.attempt(batch)).await?
    }

    async fn attempt(&mut self, batch: &Batch) -> Result<(), ClickHouseError> {
        // An earlier attempt that seemed to fail may have landed, and then the batch is stale.
        if self.catch_up().await? {
            return Ok(());
        }
        let (attempt, number): (u64, u64) = (rand::random(), self.reader.commits + 1);
        for table in Table::ALL {
            self.insert(table, batch, attempt).await?;
        }
        let Reader { client, database, .. } = &self.reader;
        let coverage = serde_json::to_string(&batch.coverage())?;
        let insert = format!(
            "INSERT INTO `{database}`.{COMMITS} (number, {ATTEMPT}, coverage) VALUES ({number}, {attempt}, ?)"
        );
        let insert = client.query(&insert).bind(coverage).with_setting("insert_deduplicate", "1");
        insert.with_setting("insert_deduplication_token", number.to_string()).execute().await?;
        if self.catch_up().await? { Ok(()) } else { Err(ClickHouseError::Dropped(number)) }
    }

    /// The statements that create what the store lacks.
    async fn missing(&self) -> Result<Vec<String>, ClickHouseError> {
        let Reader { client, database, .. } = &self.reader;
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

    /// Reads the commits that are new to this process, and says whether there were any.
    async fn catch_up(&mut self) -> Result<bool, ClickHouseError> {
        let Reader { client, database, commits } = &mut self.reader;
        let newer = format!(
            "SELECT number, argMin(coverage, (committed_at, {ATTEMPT})) AS json FROM `{database}`.{COMMITS} \
             WHERE number > {commits} GROUP BY number ORDER BY number"
        );
        let newer: Vec<Commit> = client.query_raw(&newer).fetch_all().await?;
        let any = !newer.is_empty();
        for Commit { number, json } in newer {
            self.coverage.merge(&serde_json::from_str(&json)?);
            *commits = number;
        }
        Ok(any)
    }

    async fn insert(
        &self,
        table: Table,
        batch: &Batch,
        attempt: u64,
    ) -> Result<(), ClickHouseError> {
        let Reader { client, database, .. } = &self.reader;
        let mut fields = table.schema().fields().to_vec();
        fields.push(Field::new(ATTEMPT, DataType::UInt64, false).into());
        let schema = Arc::new(Schema::new(fields));
        let body = tokio::task::block_in_place(|| {
            let options = IpcWriteOptions::default()
                .try_with_compression(Some(CompressionType::LZ4_FRAME))?;
            let mut writer = StreamWriter::try_new_with_options(Vec::new(), &schema, options)?;
            for (_, rows) in batch.rows(table) {
                let mut columns = rows.columns().to_vec();
                columns.push(Arc::new(UInt64Array::from_value(attempt, rows.num_rows())));
                writer.write(&RecordBatch::try_new(schema.clone(), columns)?)?;
            }
            writer.into_inner()
        })?;
        let statement = format!(
            "INSERT INTO `{database}`.{} FORMAT ArrowStream",
            schema::attempts_table(table)
        );
        // Files from across the years can put a batch in more than the default 100 partitions.
        let mut insert = client
            .insert_formatted_with(statement)
            .with_setting("max_partitions_per_insert_block", "0");
        insert.send(body.into()).await?;
        Ok(insert.end().await?)
    }
}
