//! `POST /sql`, `GET /views` and `GET /views/NAME`.

use std::net::SocketAddr;
use std::sync::Arc;

use http::header::ACCEPT;
use http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};
use serde_json::json;
use slotflow_chain::Commitment;
use slotflow_query::{Answer, Engine, QueryError, ViewRead};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::admin::is_admin;
use super::encode::Format;
use super::limit::Running;
use super::{Failure, body};
use crate::Services;

const LARGEST_SQL: usize = 1 << 20;
const SMALL_ANSWER: usize = 256 << 10;

/// What every read has.
struct Read {
    services: Arc<Services>,
    running: Arc<Running>,
    peer: SocketAddr,
    headers: HeaderMap,
    parameters: Vec<(String, String)>,
}

pub(super) fn routes(services: &Arc<Services>) -> BoxedFilter<(Response,)> {
    let (services, running) = (services.clone(), Arc::new(Running::default()));
    let read = warp::ext::get().and(warp::header::headers_cloned()).and(warp::query()).map(
        move |peer, headers, parameters| Read {
            services: services.clone(),
            running: running.clone(),
            peer,
            headers,
            parameters,
        },
    );
    let sql =
        warp::path!("sql").and(warp::post()).and(read.clone()).and(body(LARGEST_SQL)).then(sql);
    let views = warp::path!("views").and(warp::get()).and(read.clone()).map(views);
    let view = warp::path!("views" / String).and(warp::get()).and(read).then(view);
    sql.or(views).unify().or(view).unify().map(Reply::into_response).boxed()
}

async fn sql(mut read: Read, body: Result<Vec<u8>, Failure>) -> Result<Response, Failure> {
    let (commitment, body) = (read.commitment()?, body?);
    if let Some((name, _)) = read.parameters.first() {
        return Err(Failure::bad_request(format!(
            "unknown parameter {name:?}: there is only `commitment`"
        )));
    }
    let (sql, _, is_garbled) = encoding_rs::UTF_8.decode(&body);
    if is_garbled {
        return Err(Failure::bad_request("the SQL is not UTF-8"));
    }
    read.answer(read.engine()?.sql(sql.into_owned(), commitment)).await
}

fn views(read: Read) -> Result<Response, Failure> {
    let views = read.services.engine.iter().flat_map(|_| Engine::VIEWS);
    let views: Vec<_> = views.map(|(name, sql)| json!({"name": name, "sql": sql})).collect();
    Ok(warp::reply::json(&json!({"views": views})).into_response())
}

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
    fn engine(&self) -> Result<&Arc<Engine>, Failure> {
        let why = "this server has `store: none`, so it builds no tables or views";
        self.services.engine.as_ref().ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, why))
    }

    /// Takes the `commitment` parameter.
    fn commitment(&mut self) -> Result<Commitment, Failure> {
        let given = self.parameters.extract_if(.., |(name, _)| name == "commitment").last();
        let Some((_, level)) = given else { return Ok(Commitment::default()) };
        Commitment::deserialize(StrDeserializer::<Error>::new(&level))
            .map_err(|error| Failure::bad_request(format!("commitment: {error}")))
    }

    async fn answer(
        &self,
        query: impl Future<Output = Result<Answer, QueryError>>,
    ) -> Result<Response, Failure> {
        let is_limited = self.services.rate_limit && !is_admin(&self.services, &self.headers);
        let _turn = is_limited.then(|| self.running.admit(self.peer.ip())).transpose()?;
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
