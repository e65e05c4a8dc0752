//! Queries one commit of the ClickHouse store, for Arrow.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::{Field, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use base64::prelude::{BASE64_STANDARD, Engine};
use clickhouse::Client;
use futures::stream::{self, Stream};
use itertools::Itertools;
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;

use super::{ClickHouseError, arrow_stream, schema};

/// Settings that the answers depend on, which a server's profile must not be left to choose.
const SETTINGS: [(&str, &str); 17] = [
    ("readonly", "2"),
    ("cancel_http_readonly_queries_on_client_close", "1"),
    ("output_format_arrow_string_as_string", "0"),
    ("output_format_arrow_low_cardinality_as_dictionary", "0"),
    ("max_query_size", "1073741824"),
    ("max_ast_elements", "5000000"),
    ("max_expanded_ast_elements", "5000000"),
    ("session_timezone", "UTC"),
    ("transform_null_in", "0"),
    ("aggregate_functions_null_for_empty", "0"),
    ("empty_result_for_aggregation_by_empty_set", "0"),
    ("read_overflow_mode", "throw"),
    ("result_overflow_mode", "throw"),
    ("group_by_overflow_mode", "throw"),
    ("sort_overflow_mode", "throw"),
    ("timeout_overflow_mode", "throw"),
    ("use_query_cache", "0"),
];

/// What ClickHouse may spend on a query.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Budget {
    pub time: Duration,
    pub memory: usize,
}

/// The ClickHouse store as of one commit.
#[derive(Clone)]
pub struct Reader {
    pub(super) client: Client,
    pub(super) database: String,
    /// Holds for the rows of this commit.
    pub(super) condition: String,
    /// What the rows of a decoded table must meet too, from `AND` on.
    pub(super) decoded: String,
    /// The only set of decoders that it has had, and otherwise what tells its rows from others.
    pub(crate) lineage: (Option<u64>, String),
    /// While this is held, retention leaves those rows on disk.
    pub(super) _pin: Arc<()>,
}

// The client's own output would show the URL and the password.
impl fmt::Debug for Reader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ClickHouse database {}", self.database)
    }
}

impl Reader {
    /// `FROM … WHERE …` for the rows of `table`. More conditions can follow, after `AND`.
    pub fn from(&self, table: Table) -> String {
        let Self { database, condition, .. } = self;
        let decoded = if table.is_decoded() { &self.decoded[..] } else { "" };
        format!("FROM `{database}`.{} WHERE ({condition}){decoded}", schema::attempts_table(table))
    }

    /// A table expression that holds these rows, which are columns of the tables.
    pub fn literal(columns: &SchemaRef, rows: &[RecordBatch]) -> Result<String, ArrowError> {
        let declare =
            |field: &Arc<Field>| format!("`{}` {}", field.name(), schema::column_type(field));
        let structure = columns.fields().iter().map(declare).join(", ").replace('\'', "\\'");
        let data = BASE64_STANDARD.encode(arrow_stream(columns, rows.iter().cloned().map(Ok))?);
        Ok(format!("format(ArrowStream, '{structure}', base64Decode('{data}'))"))
    }

    /// Whether the server answers.
    pub async fn is_up(&self) -> bool {
        self.client.query("SELECT 1").execute().await.is_ok()
    }

    /// Runs a query whose first columns are `columns`. Dropping the stream cancels it.
    pub fn select(
        self: Arc<Self>,
        sql: &str,
        columns: SchemaRef,
        budget: Option<Budget>,
    ) -> Result<impl Stream<Item = Result<RecordBatch, ClickHouseError>> + use<>, ClickHouseError>
    {
        let mut query = self.client.query_raw(sql);
        query = SETTINGS
            .into_iter()
            .fold(query, |query, (name, value)| query.with_setting(name, value));
        if let Some(Budget { time, memory }) = budget {
            query = query.with_setting("max_execution_time", time.as_secs().to_string());
            query = query.with_setting("max_memory_usage", memory.to_string());
        }
        let state =
            (query.fetch_bytes("ArrowStream")?, StreamDecoder::new(), Buffer::default(), self);
        Ok(stream::try_unfold(state, move |(mut cursor, mut decoder, mut buffer, pinned)| {
            let columns = columns.clone();
            async move {
                loop {
                    let batch = match decoder.decode(&mut buffer) {
                        Ok(batch) => batch,
                        // An error that comes after the first rows is text in the middle of them.
                        Err(error) => {
                            while cursor.next().await?.is_some() {}
                            return Err(error.into());
                        }
                    };
                    if let Some(batch) = batch {
                        return Ok(Some((
                            conform(&batch, &columns)?,
                            (cursor, decoder, buffer, pinned),
                        )));
                    }
                    match cursor.next().await? {
                        Some(bytes) => buffer = bytes.into(),
                        None => return Ok(decoder.finish().map(|()| None)?),
                    }
                }
            }
        }))
    }
}
