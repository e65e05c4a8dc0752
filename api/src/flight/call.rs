//! One call: what its descriptor or ticket asks for, and the description or the rows of that.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::sql::{Any, Command};
use arrow_flight::{FlightData, FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use itertools::Itertools;
use prost::Message;
use serde_json::{Value, json};
use slotflow_chain::Commitment;
use slotflow_query::pull::{Batches, Pull};
use slotflow_query::{Answer, Engine};
use tonic::{Request, Status};

use super::tail::Tail;
use super::{invalid, status};
use crate::Services;
use crate::guard::Meter;
use crate::http::Failure;

const COMMITMENT: &str = "slotflow-commitment";
/// The longest that a query over HTTP can run.
const PAID_AT_ONCE: Duration = Duration::from_secs(30);

pub(super) type Messages<T> = BoxStream<'static, Result<T, Status>>;

pub(super) struct Call {
    pub(super) engine: Arc<Engine>,
    pub(super) commitment: Commitment,
    meter: Option<Arc<Meter>>,
}

enum Asked {
    Query(Pull),
    Tail(Tail),
    /// One of Flight SQL's about the catalog or the server.
    Metadata(Command),
}

/// The query for all of a table or a view, by the parts of its name.
pub(super) fn all_of<'n>(path: impl IntoIterator<Item = &'n str>) -> String {
    let quoted = path
        .into_iter()
        .flat_map(|part| part.split('.'))
        .map(|name| format!("\"{}\"", name.replace('"', "\"\"")));
    format!("SELECT * FROM {}", quoted.format("."))
}

pub(super) fn as_json(pull: &Pull) -> Vec<u8> {
    serde_json::to_vec(pull).expect("its keys are text")
}

/// An answer's columns, with what it is right for.
fn labelled(Answer { slot, first, gaps, schema, .. }: &Answer) -> Schema {
    let labels = [("slot", json!(slot)), ("first", json!(first)), ("gaps", json!(gaps))];
    let labels = labels.map(|(name, value)| (format!("slotflow-{name}"), value.to_string()));
    Schema::clone(schema).with_metadata(std::collections::HashMap::from(labels))
}

fn encoded(
    schema: SchemaRef,
    rows: impl Stream<Item = Result<RecordBatch, Status>> + Send + 'static,
) -> Messages<FlightData> {
    let encoder = FlightDataEncoderBuilder::new().with_schema(schema.clone());
    let rows = rows.map(move |rows| Ok(rows?.with_schema(schema.clone())?));
    encoder.build(rows).map_err(Into::into).boxed()
}

/// The same rows, no faster than the client's budget pays for the work.
fn metered(rows: Batches, meter: Option<Arc<Meter>>) -> Batches {
    let next = async |(mut rows, meter, mut unpaid): (Batches, Option<Arc<Meter>>, Duration)| {
        if let Some(meter) = meter.as_ref().filter(|_| unpaid > PAID_AT_ONCE) {
            meter.pay_again(std::mem::take(&mut unpaid)).await;
        }
        let start = Instant::now();
        Some((rows.next().await?, (rows, meter, unpaid + start.elapsed())))
    };
    stream::unfold((rows, meter, Duration::ZERO), next).boxed()
}

impl Call {
    pub(super) fn new<T>(services: &Services, request: &Request<T>) -> Result<Self, Status> {
        let engine = services.engine.clone().ok_or_else(|| status(Failure::no_store()))?;
        let given =
            request.metadata().get(COMMITMENT).map(|text| json!(text.to_str().unwrap_or_default()));
        let commitment = given
            .map(serde_json::from_value)
            .transpose()
            .map_err(|why| invalid(format!("{COMMITMENT}: {why}")))?;
        Ok(Self {
            engine,
            commitment: commitment.unwrap_or_default(),
            meter: request.extensions().get().cloned(),
        })
    }

    fn query(&self, sql: String) -> Asked {
        Asked::Query(Pull { sql, commitment: self.commitment, ..Pull::default() })
    }

    /// A command or a ticket is one of Flight SQL's, JSON, or else SQL.
    fn read(&self, bytes: &[u8]) -> Result<Asked, Status> {
        let command = Any::decode(bytes).ok().and_then(|any| Command::try_from(any).ok());
        match command.filter(|command| !matches!(command, Command::Unknown(_))) {
            Some(Command::CommandStatementQuery(statement)) => Ok(self.query(statement.query)),
            Some(Command::CommandPreparedStatementQuery(prepared)) => {
                let pull =
                    serde_json::from_slice(&prepared.prepared_statement_handle).map_err(invalid)?;
                Ok(Asked::Query(Pull { commitment: self.commitment, ..pull }))
            }
            Some(other) => Ok(Asked::Metadata(other)),
            None if bytes.trim_ascii_start().starts_with(b"{") => {
                let mut given: Value = serde_json::from_slice(bytes).map_err(invalid)?;
                given["commitment"] =
                    given.get("commitment").cloned().unwrap_or(json!(self.commitment));
                match given.get("tail") {
                    Some(_) => serde_json::from_value(given).map(Asked::Tail).map_err(invalid),
                    None => serde_json::from_value(given).map(Asked::Query).map_err(invalid),
                }
            }
            None => Ok(self.query(str::from_utf8(bytes).map_err(invalid)?.into())),
        }
    }

    pub(super) async fn describe(
        &self,
        descriptor: FlightDescriptor,
    ) -> Result<FlightInfo, Status> {
        let asked = match descriptor.r#type() {
            DescriptorType::Path => self.query(all_of(descriptor.path.iter().map(|it| &it[..]))),
            _ => self.read(&descriptor.cmd)?,
        };
        let same = vec![descriptor.cmd.to_vec()];
        let (schema, tickets) = match asked {
            Asked::Metadata(command) => {
                (Schema::clone(self.metadata(command).await?.schema_ref()), same)
            }
            Asked::Tail(tail) => (Schema::clone(&tail.open(&self.engine)?.1), same),
            Asked::Query(pull) => {
                let (answer, parts) = self.engine.split(pull.clone()).await.map_err(status)?;
                // Without parts it is read whole, and only then is its slot known.
                let schema = if parts.is_empty() {
                    Schema::clone(&answer.schema)
                } else {
                    labelled(&answer)
                };
                let parts = parts.into_iter().map(Some).pad_using(1, |_| None);
                (schema, parts.map(|part| as_json(&Pull { part, ..pull.clone() })).collect())
            }
        };
        let endpoints = tickets
            .into_iter()
            .map(|ticket| FlightEndpoint::new().with_ticket(Ticket::new(ticket)));
        let info =
            FlightInfo::new().with_descriptor(descriptor).with_endpoints(endpoints.collect());
        info.try_with_schema(&schema).map_err(invalid)
    }

    pub(super) async fn get(self, ticket: &[u8]) -> Result<Messages<FlightData>, Status> {
        let messages = match self.read(ticket)? {
            Asked::Tail(tail) => tail.follow(self.engine)?,
            Asked::Metadata(command) => {
                let rows = self.metadata(command).await?;
                encoded(rows.schema(), stream::iter([Ok(rows)]))
            }
            Asked::Query(pull) => {
                self.meter.iter().for_each(|meter| meter.describe(&pull.sql));
                let (answer, rows) = self.engine.pull(pull).await.map_err(status)?;
                encoded(labelled(&answer).into(), metered(rows, self.meter.clone()).map_err(status))
            }
        };
        let running = self.meter.as_ref().map(Meter::linger);
        Ok(messages.inspect(move |_| _ = running.is_some()).boxed())
    }
}
