//! `POST /sql`, `GET /views` and `GET /views/NAME`, and what all reads share.

use std::sync::Arc;

use http::HeaderMap;
use http::header::ACCEPT;
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use serde_json::json;
use slotflow_chain::Commitment;
use slotflow_query::views::{Published, Status, ViewRead};
use slotflow_query::{Answer, Engine, QueryError};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::encode::Format;
use super::openapi::{Level, Table};
use super::{Failure, body, candles};
use crate::Services;
use crate::guard::Meter;

pub(crate) const LARGEST_SQL: usize = 1 << 20;
const SMALL_ANSWER: usize = 256 << 10;

/// What every read has.
pub(super) struct Read {
    services: Arc<Services>,
    headers: HeaderMap,
    pub(super) parameters: Vec<(String, String)>,
}

pub(super) fn routes(services: &Arc<Services>) -> BoxedFilter<(Response,)> {
    let services = services.clone();
    let read = warp::header::headers_cloned()
        .and(warp::query())
        .map(move |headers, parameters| Read { services: services.clone(), headers, parameters });
    let sql = warp::path!("sql").and(warp::post()).and(read.clone()).and(warp::ext::get());
    let sql = sql.and(body(LARGEST_SQL)).then(self::sql);
    let views = warp::path!("views").and(warp::get()).and(read.clone()).map(views);
    let view = warp::path!("views" / String).and(warp::get()).and(read.clone()).then(view);
    let get = warp::get().and(read);
    let candles = warp::path!("candles").and(get.clone()).then(candles::candles);
    let chart = warp::path!("chart-data").and(get.clone()).then(candles::chart_data);
    let token = warp::path!("tokens" / String).and(get).then(candles::token);
    let markets = candles.or(chart).unify().or(token).unify().boxed();
    sql.or(views).unify().or(view).unify().or(markets).unify().map(Reply::into_response).boxed()
}

/// Runs one SQL query
#[utoipa::path(post, path = "/sql", params(Level), request_body = String, responses(Table, Failure))]
async fn sql(
    mut read: Read,
    meter: Arc<Meter>,
    body: Result<Vec<u8>, Failure>,
) -> Result<Response, Failure> {
    let (commitment, body) = (read.commitment()?, body?);
    if let Some((name, _)) = read.parameters.first() {
        return Err(Failure::bad_request(format!(
            "unknown parameter {name:?}: there is only `commitment`"
        )));
    }
    let sql = sql_text(&body)?;
    meter.describe(&sql);
    read.answer(read.engine()?.sql(sql, commitment)).await
}

pub(crate) fn sql_text(body: &[u8]) -> Result<String, Failure> {
    let (sql, _, is_garbled) = encoding_rs::UTF_8.decode(body);
    if is_garbled {
        Err(Failure::bad_request("the SQL is not UTF-8"))
    } else {
        Ok(sql.into_owned())
    }
}

/// Lists the views, each with its status
#[utoipa::path(get, path = "/views", responses((status = 200, body = Object)))]
fn views(read: Read) -> Result<Response, Failure> {
    let views =
        read.services.engine.as_ref().map(|engine| engine.catalog().views()).unwrap_or_default();
    let views: Vec<_> = views.values().map(|view| describe(view)).collect();
    Ok(warp::reply::json(&json!({"views": views})).into_response())
}

/// A view's entry in the list, as of `processed`.
pub(super) fn describe(published: &Published) -> serde_json::Value {
    let (Published { view, memory, .. }, totals) = (published, published.totals(usize::MAX));
    let (status, error, lag, progress) = match &published.status {
        &Status::Filling { slots_done, slots_left } => (
            "filling",
            None,
            Some(slots_left),
            slots_done as f64 / (slots_done + slots_left).max(1) as f64,
        ),
        Status::Live => (totals.error().map_or("live", |_| "error"), totals.error(), Some(0), 1.0),
        &Status::Behind { blocks } => ("behind", None, Some(blocks), 1.0),
        Status::Stopped(why) => ("stopped", Some(why.clone()), None, 0.0),
    };
    let columns: Vec<_> = view.schema.fields().iter().map(|field| field.name()).collect();
    json!({
        "name": view.name, "sql": view.sql, "columns": columns, "status": status, "error": error,
        "progress": progress, "rows": totals.rows, "memory": memory, "lag": lag,
    })
}

/// Reads a view
///
/// Any other parameter filters a column, and can end in `.gt`, `.gte`, `.lt` or `.lte`.
#[utoipa::path(get, path = "/views/{name}", responses(Table, Failure), params(
    ("name" = String, Path), ("order" = Option<String>, Query), ("limit" = Option<u32>, Query),
    ("cursor" = Option<String>, Query), Level,
))]
async fn view(name: String, mut read: Read) -> Result<Response, Failure> {
    let (commitment, mut rows) = (read.commitment()?, ViewRead::default());
    for (parameter, value) in std::mem::take(&mut read.parameters) {
        match parameter.as_str() {
            "limit" => {
                rows.limit = Some(
                    value
                        .parse()
                        .map_err(|_| Failure::bad_request("limit must be a whole number"))?,
                )
            }
            "cursor" => {
                let why = "cursor must be one that an earlier page gave";
                rows.cursor = Some(hex::decode(value).map_err(|_| Failure::bad_request(why))?);
            }
            "order" => {
                rows.order.extend(value.split(',').map(|column| match column.strip_prefix('-') {
                    Some(descending) => (descending.to_owned(), false),
                    None => (column.to_owned(), true),
                }))
            }
            _ => rows.filters.push((parameter, value)),
        }
    }
    read.answer(read.engine()?.view(name, rows, commitment)).await
}

impl Read {
    pub(super) fn engine(&self) -> Result<&Arc<Engine>, Failure> {
        self.services.engine.as_ref().ok_or_else(Failure::no_store)
    }

    /// Takes the `commitment` parameter.
    pub(super) fn commitment(&mut self) -> Result<Commitment, Failure> {
        let given = self.parameters.extract_if(.., |(name, _)| name == "commitment").last();
        let Some((_, level)) = given else { return Ok(Commitment::default()) };
        Commitment::deserialize(StrDeserializer::<Error>::new(&level))
            .map_err(|error| Failure::bad_request(format!("commitment: {error}")))
    }

    pub(super) async fn answer(
        &self,
        query: impl Future<Output = Result<Answer, QueryError>>,
    ) -> Result<Response, Failure> {
        let answer = query.await?;
        let format =
            Format::for_accept(self.headers.get(ACCEPT).and_then(|accept| accept.to_str().ok()));
        // Handing a few rows to another thread would take longer than writing them.
        let is_small =
            answer.batches.iter().map(|rows| rows.get_array_memory_size()).sum::<usize>()
                < SMALL_ANSWER;
        let encode = move || format.encode(&answer);
        let encoded =
            if is_small { Ok(encode()) } else { tokio::task::spawn_blocking(encode).await };
        encoded
            .map_err(|_| QueryError::Crashed)?
            .map_err(|error| Failure::bad_request(format!("cannot write the result: {error}")))
    }
}
