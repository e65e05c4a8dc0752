//! Reads the rows of one commit of the ClickHouse store, as Arrow.

use std::fmt;
use std::ops::RangeInclusive;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use clickhouse::Client;
use futures::stream::{self, Stream};
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;

use super::ClickHouseError;
use super::schema::{self, ATTEMPT};

/// The ClickHouse store as of one commit.
#[derive(Clone)]
pub struct Reader {
    pub(super) client: Client,
    pub(super) database: String,
    pub(super) commits: u64,
}

// The client's own output would show the URL and the password.
impl fmt::Debug for Reader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ClickHouse database {} at commit {}", self.database, self.commits)
    }
}

impl Reader {
    /// The rows of `table` in `slots`, with the columns of `columns`, in no order.
    pub fn scan(
        &self,
        table: Table,
        columns: SchemaRef,
        slots: &RangeInclusive<Slot>,
    ) -> Result<impl Stream<Item = Result<RecordBatch, ClickHouseError>> + use<>, ClickHouseError>
    {
        let Self { client, database, commits } = self;
        // A constant at the end keeps the list from being empty when only rows are counted.
        let names: String =
            columns.fields().iter().map(|field| format!("`{}`, ", field.name())).collect();
        let select = format!(
            "SELECT {names}0 FROM `{database}`.{} WHERE slot BETWEEN {} AND {} AND {ATTEMPT} IN ({})",
            schema::attempts_table(table),
            slots.start(),
            slots.end(),
            schema::winners(database, ATTEMPT, *commits),
        );
        let query =
            client.query_raw(&select).with_setting("output_format_arrow_string_as_string", "0");
        let state = (query.fetch_bytes("ArrowStream")?, StreamDecoder::new(), Buffer::default());
        Ok(stream::try_unfold(state, move |(mut cursor, mut decoder, mut buffer)| {
            let columns = columns.clone();
            async move {
                loop {
                    if let Some(batch) = decoder.decode(&mut buffer)? {
                        return Ok(Some((conform(&batch, columns)?, (cursor, decoder, buffer))));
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

fn conform(batch: &RecordBatch, schema: SchemaRef) -> Result<RecordBatch, ArrowError> {
    let pairs = batch.columns().iter().zip(schema.fields());
    let columns =
        pairs.map(|(column, field)| cast(column, field.data_type())).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(schema, columns, &options)
}
