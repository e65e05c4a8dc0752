//! `POST /graphql`: runs a request within limits, and gives each error its code.

mod exports;
mod extent;
mod inputs;
mod outputs;
mod resolvers;

use std::sync::Arc;

use async_graphql::{EmptySubscription, Error, ErrorExtensionValues, Request, ServerError, Value};
use http::StatusCode;
use serde_json::json;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use self::exports::Mutation;
use self::resolvers::Query;
use super::session::{Refusal, Session};
use crate::http::{Failure, body};

const LARGEST: usize = 256 << 10;
const PARSE_FAILED: &str = "GRAPHQL_PARSE_FAILED";
const VALIDATION_FAILED: &str = "GRAPHQL_VALIDATION_FAILED";
const BAD_INPUT: &str = "BAD_USER_INPUT";

type Schema = async_graphql::Schema<Query, Mutation, EmptySubscription>;

pub(super) fn route(session: BoxedFilter<(Arc<Session>,)>) -> BoxedFilter<(Response,)> {
    let schema = Schema::new(Query, Mutation, EmptySubscription);
    let asked = warp::path!("graphql").and(warp::post()).and(session).and(body(LARGEST));
    asked
        .then(move |session, body| serve(schema.clone(), session, body))
        .map(Reply::into_response)
        .boxed()
}

/// Runs a GraphQL query. Introspection gives the schema
#[utoipa::path(post, path = "/graphql", operation_id = "graphql", request_body = Object, responses((status = 200, body = Object), (status = 400, body = Object)))]
async fn serve(
    schema: Schema,
    session: Arc<Session>,
    body: Result<Vec<u8>, Failure>,
) -> Result<Response, Failure> {
    let request = match prepare(&encoding_rs::UTF_8.decode(&body?).0, &session) {
        Ok(request) => request,
        Err((code, mut error)) => {
            error.extensions.get_or_insert_default().set("code", code);
            let reply = warp::reply::json(&json!({"errors": [error]}));
            return Ok(warp::reply::with_status(reply, StatusCode::BAD_REQUEST).into_response());
        }
    };
    let has_variables = !request.variables.is_empty();
    let mut response = schema.execute(request.data(session.clone())).await;
    let mut status = StatusCode::OK;
    for error in &mut response.errors {
        let is_of_value = ["Failed to parse", "Expected input type", "Variable "]
            .iter()
            .any(|it| error.message.starts_with(it))
            || (has_variables && error.message.starts_with("Invalid value"));
        let extensions = error.extensions.get_or_insert_default();
        if extensions.get("code").is_none() {
            extensions.set("code", if is_of_value { BAD_INPUT } else { VALIDATION_FAILED });
        }
        if [BAD_INPUT, VALIDATION_FAILED]
            .iter()
            .any(|&code| extensions.get("code") == Some(&code.into()))
        {
            status = StatusCode::BAD_REQUEST;
        }
    }
    // The library leaves a failed field out, and these may not be null.
    if !response.errors.is_empty() {
        response.data = Value::Null;
    }
    let notes = std::mem::take(&mut *session.notes.lock());
    let answered = notes.iter().filter(|note| note.is_answered);
    let answers: serde_json::Value = answered.map(|note| (&note.name, json!(note))).collect();
    let slot = json!(notes.iter().filter_map(|note| note.slot).min());
    for (name, value) in [("slot", slot), ("answers", answers)] {
        response.extensions.insert(name.into(), Value::from_json(value).unwrap_or_default());
    }
    Ok(warp::reply::with_status(warp::reply::json(&response), status).into_response())
}

/// The request, or the code of what is wrong with it, and that.
fn prepare(body: &str, session: &Session) -> Result<Request, (&'static str, Box<ServerError>)> {
    let refuse = |code, why: String| (code, ServerError::new(why, None).into());
    let mut request: Request = serde_json::from_str(body).map_err(|error| {
        refuse("BAD_REQUEST", format!("the body must be JSON with a `query`: {error}"))
    })?;
    session.meter.describe(&request.query);
    let too_large = |why| refuse(VALIDATION_FAILED, why);
    extent::check_text(&request.query, body.len()).map_err(too_large)?;
    let document = request.parsed_query().map_err(|error| (PARSE_FAILED, error.into()))?;
    extent::check(document, session.services.limits.depth).map_err(too_large)?;
    Ok(request)
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let (code, why, details) = match refusal {
            Refusal::Input(name, why) => (BAD_INPUT, format!("{name}: {why}"), json!({})),
            Refusal::Limit(code, why, details) => (code, why, details),
            Refusal::Failed(failure) => ("QUERY_EXECUTION_ERROR", failure.why, json!({})),
        };
        let mut extensions = ErrorExtensionValues::default();
        extensions.set("code", code);
        for (name, value) in details.as_object().into_iter().flatten() {
            extensions.set(name, Value::from_json(value.clone()).unwrap_or_default());
        }
        Self { extensions: Some(extensions), ..Self::new(why) }
    }
}
