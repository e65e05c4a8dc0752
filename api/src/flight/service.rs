//! Flight's methods.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::sql::{
    ActionCreatePreparedStatementRequest, ActionCreatePreparedStatementResult, Any,
    CommandPreparedStatementQuery, DoPutPreparedStatementResult, ProstMessageExt,
};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use slotflow_query::pull::{NAMES, Parameter, Pull};
use tonic::{Request, Response, Status, Streaming};

use super::call::{Call, Messages, as_json};
use super::{invalid, status};
use crate::Services;

const PREPARE: &str = "CreatePreparedStatement";
const CLOSE: &str = "ClosePreparedStatement";
/// Enough for a row of parameters and its dictionaries.
const MOST_MESSAGES: usize = 16;
const READ_ONLY: &str = "nothing can be written: only a prepared query's parameters can be put";

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Flight(pub(super) Arc<Services>);

fn listed<T: Send + 'static>(items: Vec<T>) -> Reply<Messages<T>> {
    Ok(Response::new(stream::iter(items).map(Ok).boxed()))
}

fn unpacked<T: ProstMessageExt>(bytes: &[u8]) -> Option<T> {
    Any::decode(bytes).ok()?.unpack().ok()?
}

fn as_ipc(schema: &Schema) -> Result<Bytes, Status> {
    Ok(FlightInfo::new().try_with_schema(schema).map_err(invalid)?.schema)
}

#[async_trait::async_trait]
impl FlightService for Flight {
    type HandshakeStream = Messages<HandshakeResponse>;
    type ListFlightsStream = Messages<FlightInfo>;
    type DoGetStream = Messages<FlightData>;
    type DoPutStream = Messages<PutResult>;
    type DoExchangeStream = Messages<FlightData>;
    type DoActionStream = Messages<arrow_flight::Result>;
    type ListActionsStream = Messages<ActionType>;

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Self::HandshakeStream> {
        Err(Status::unimplemented(
            "there is no handshake: send a key as the header `authorization: Bearer KEY`",
        ))
    }

    async fn list_flights(&self, request: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        let (call, mut flights) = (Call::new(&self.0, &request)?, Vec::new());
        for (schema, name) in call.engine.tables() {
            let path = if schema == NAMES.1[0] { vec![name] } else { vec![schema.into(), name] };
            flights.push(call.describe(FlightDescriptor::new_path(path)).await?);
        }
        listed(flights)
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        Call::new(&self.0, &request)?.describe(request.into_inner()).await.map(Response::new)
    }

    async fn poll_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<PollInfo> {
        Ok(self.get_flight_info(request).await?.map(|info| PollInfo::new().with_info(info)))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        Ok(self.get_flight_info(request).await?.map(|info| SchemaResult { schema: info.schema }))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Self::DoGetStream> {
        Call::new(&self.0, &request)?.get(&request.get_ref().ticket).await.map(Response::new)
    }

    /// Binds one row of parameters, by answering with a handle that has them.
    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let command = first.flight_descriptor.as_ref().and_then(|it| unpacked(&it.cmd));
        let CommandPreparedStatementQuery { prepared_statement_handle } =
            command.ok_or_else(|| invalid(READ_ONLY))?;
        let mut pull: Pull = serde_json::from_slice(&prepared_statement_handle).map_err(invalid)?;
        let messages =
            stream::iter([Ok(first)]).chain(messages.take(MOST_MESSAGES)).map_err(Into::into);
        let (mut batches, mut rows) = (FlightRecordBatchStream::new_from_flight_data(messages), 0);
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows();
            match (rows, batch.num_rows()) {
                (2.., _) => return Err(invalid("a query takes one row of parameters")),
                (_, 0) => {}
                _ => {
                    pull.parameters = batch
                        .columns()
                        .iter()
                        .map(Parameter::of)
                        .collect::<Result<_, _>>()
                        .map_err(invalid)?
                }
            }
        }
        let result =
            DoPutPreparedStatementResult { prepared_statement_handle: Some(as_json(&pull).into()) };
        listed(vec![PutResult { app_metadata: result.encode_to_vec().into() }])
    }

    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> Reply<Self::DoExchangeStream> {
        Err(Status::unimplemented(READ_ONLY))
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        let (call, Action { r#type: name, body }) =
            (Call::new(&self.0, &request)?, request.into_inner());
        let sql = match (&name[..], unpacked(&body)) {
            (PREPARE, Some(ActionCreatePreparedStatementRequest { query, .. })) => query,
            (CLOSE, _) => return listed(Vec::new()),
            _ => {
                return Err(Status::unimplemented(format!(
                    "the actions are {PREPARE} and {CLOSE}"
                )));
            }
        };
        let (columns, count) = call.engine.prepare(sql.clone()).await.map_err(status)?;
        // A parameter can have any type.
        let parameters =
            (1..=count).map(|number| Field::new(format!("${number}"), DataType::Null, true));
        let result = ActionCreatePreparedStatementResult {
            prepared_statement_handle: as_json(&Pull { sql, ..Pull::default() }).into(),
            dataset_schema: as_ipc(&columns)?,
            parameter_schema: as_ipc(&Schema::new(parameters.collect::<Vec<_>>()))?,
        };
        listed(vec![arrow_flight::Result::new(result.as_any().encode_to_vec())])
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let action =
            |name: &str| ActionType { r#type: name.into(), description: "As in Flight SQL".into() };
        listed([PREPARE, CLOSE].map(action).into())
    }
}
