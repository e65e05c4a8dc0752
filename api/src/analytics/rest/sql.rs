//! `POST /api/v1/query`.

use http::header::CONTENT_DISPOSITION;
use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use slotflow_chain::Slot;
use slotflow_query::analytics::without_comments;
use slotflow_query::{Answer, QueryError};
use utoipa::ToSchema;
use warp::Reply;
use warp::reply::Response;

use super::call::{Call, Level, Problem, required, with_status, within};
use crate::analytics::session::Refusal;
use crate::http::{Failure, Format, write_rows};

pub(super) const LARGEST: usize = 1 << 20;
const LONGEST_QUERY: usize = 100_000;

#[derive(Deserialize, ToSchema)]
struct Request {
    /// One SELECT, which ends with a LIMIT of at most 10,000
    #[schema(required)]
    query: Option<String>,
    #[schema(inline)]
    format: Option<Form>,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Form {
    Json,
    Csv,
}

#[derive(Serialize, ToSchema)]
struct Selected<'s> {
    #[schema(value_type = Vec<Object>)]
    data: &'s RawValue,
    count: usize,
    /// Without its comments
    query: String,
    slot: Option<Slot>,
    first: Option<Slot>,
    #[schema(value_type = Vec<[Slot; 2]>)]
    gaps: &'s [(Slot, Slot)],
}

/// Runs one SQL query, in which ClickHouse's common spellings work
#[utoipa::path(post, path = "/api/v1/query", params(Level), request_body = Request, responses(
    (status = 200, content((Selected = "application/json"), (String = "text/csv"))), Failure,
))]
pub(super) async fn query(
    mut call: Call,
    body: Result<Vec<u8>, Failure>,
) -> Result<Response, Problem> {
    let (asker, body) = (call.asker()?, body.map_err(Refusal::from)?);
    let text = encoding_rs::UTF_8.decode(&body).0;
    let Request { query, format } =
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))?;
    let sql = required("query", &query)?.clone();
    within("query", sql.chars().count(), 1, LONGEST_QUERY)?;
    asker.session.meter.describe(&sql);
    let engine = asker.session.services.engine.as_ref();
    let engine = engine.ok_or(Refusal::Failed(Failure::no_store()))?;
    let reply = async {
        let answer = engine.analytics_sql(sql.clone(), asker.commitment).await?;
        let write = move || encode(&answer, &sql, format == Some(Form::Csv));
        tokio::task::spawn_blocking(write).await.unwrap_or(Err(QueryError::Crashed))
    };
    Ok(reply.await.unwrap_or_else(|error| {
        let Failure { status, why } = error.into();
        let error = if status == StatusCode::BAD_REQUEST {
            "Invalid query"
        } else {
            "Query execution failed"
        };
        let status =
            if status.is_server_error() { StatusCode::INTERNAL_SERVER_ERROR } else { status };
        with_status(status, json!({"error": error, "message": why}))
    }))
}

fn encode(answer: &Answer, sql: &str, is_csv: bool) -> Result<Response, QueryError> {
    let Answer { slot, first, ref gaps, ref batches, .. } = *answer;
    let count = batches.iter().map(|rows| rows.num_rows()).sum();
    if is_csv {
        let mut response = Format::Csv.encode(answer)?;
        if count == 0 {
            *response.body_mut() = Default::default();
        }
        let name = HeaderValue::from_static("attachment; filename=\"query-results.csv\"");
        response.headers_mut().insert(CONTENT_DISPOSITION, name);
        return Ok(response);
    }
    let rows = write_rows(Vec::new(), batches)?;
    let data = serde_json::from_slice(&rows).map_err(|_| QueryError::Crashed)?;
    Ok(warp::reply::json(&Selected {
        data,
        count,
        query: without_comments(sql),
        slot,
        first,
        gaps,
    })
    .into_response())
}
