//! A live tail of a table or a view: a message for each step, with its cursor as metadata.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Int8Array, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use arrow_flight::FlightData;
use arrow_flight::encode::FlightDataEncoderBuilder;
use futures::{SinkExt, StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::Value;
use slotflow_chain::Commitment;
use slotflow_chain::rows::conform;
use slotflow_query::{Engine, QueryError};
use tonic::Status;

use super::call::Messages;
use super::{invalid, status};
use crate::follow::{Following, Step, with_diffs};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tail {
    tail: String,
    commitment: Commitment,
    #[serde(default)]
    filter: BTreeMap<String, Value>,
    after: Option<String>,
}

/// The message of the columns, and that of the rows if there are any.
async fn encode(schema: &SchemaRef, rows: Option<RecordBatch>) -> Result<Vec<FlightData>, Status> {
    let encoder = FlightDataEncoderBuilder::new()
        .with_schema(schema.clone())
        .with_max_flight_data_size(usize::MAX);
    Ok(encoder.build(stream::iter(rows.map(Ok))).try_collect().await?)
}

async fn message(schema: SchemaRef, (head, rows): Step) -> Result<FlightData, Status> {
    let whole = |(rows, diffs): (RecordBatch, Option<_>)| {
        let rows =
            with_diffs(&rows, diffs.unwrap_or_else(|| Int8Array::from_value(1, rows.num_rows())))?;
        // Text can be held in several ways.
        let outline = |it: &FieldRef| {
            (it.name().clone(), Some(it.data_type().clone()).filter(DataType::is_primitive))
        };
        match rows.schema_ref().fields().iter().map(outline).eq(schema.fields().iter().map(outline))
        {
            true => Ok(conform(&rows, &schema)?),
            false => {
                Err(QueryError::ViewFailed("it was replaced by one with other columns".into()))
            }
        }
    };
    let messages = encode(&schema, rows.map(whole).transpose().map_err(status)?).await?;
    Ok(messages.into_iter().nth(1).unwrap_or_default().with_app_metadata(head.to_string()))
}

impl Tail {
    pub(super) fn open(self, engine: &Engine) -> Result<(Following, SchemaRef), Status> {
        let name = self.tail.trim_start_matches("views.").into();
        let following = Following::new(engine, name, self.commitment, self.filter, self.after)
            .map_err(invalid)?;
        let none = with_diffs(
            &RecordBatch::new_empty(following.columns.clone()),
            Int8Array::from_value(1, 0),
        );
        Ok((following, none.map_err(status)?.schema()))
    }

    pub(super) fn follow(self, engine: Arc<Engine>) -> Result<Messages<FlightData>, Status> {
        let ((following, schema), (sender, steps)) =
            (self.open(&engine)?, futures::channel::mpsc::channel(0));
        let work = async move {
            let send = |step| {
                let mut sender = sender.clone();
                async move { sender.send(Ok(step)).await.map_err(|_| QueryError::Crashed) }
            };
            following.run(&engine, send).await.err().map(|error| Err(status(error)))
        };
        let steps = stream::select(steps, stream::once(work).filter_map(std::future::ready));
        let columns = schema.clone();
        let first = stream::once(async move { Ok(encode(&columns, None).await?.remove(0)) });
        Ok(first.chain(steps.and_then(move |step| message(schema.clone(), step))).boxed())
    }
}
