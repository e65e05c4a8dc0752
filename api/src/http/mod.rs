//! The HTTP routes.

mod admin;
mod candles;
mod encode;
mod failure;
mod openapi;
mod parameters;
mod reads;
mod status;
mod watchlists;

use std::sync::Arc;

use bytes::Buf;
use futures::{Stream, TryStreamExt};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

pub(crate) use self::candles::candle_read;
pub(crate) use self::encode::Format;
pub(crate) use self::encode::{rows_as_json, write_rows};
pub(crate) use self::failure::Failure;
pub(crate) use self::parameters::Parameters;
pub(crate) use self::reads::{LARGEST_SQL, sql_text};
pub(crate) use self::status::is_down;
use crate::websocket::rpc::{LARGEST_REQUEST, Session};
use crate::{Services, analytics, exports, history};

pub(crate) fn all(services: &Arc<Services>) -> BoxedFilter<(Response,)> {
    let json_rpc = warp::path::end().and(warp::post()).and(body(LARGEST_REQUEST)).map(
        |request: Result<Vec<u8>, Failure>| {
            let reply =
                request.map(|request| Session::reply_over_http(&request).unwrap_or_default());
            reply
                .map(|reply| warp::reply::with_header(reply, CONTENT_TYPE, "application/json"))
                .into_response()
        },
    );
    let mut routes = status::metrics(services.clone()).or(json_rpc).unify().boxed();
    let mut hint = "there is GET /metrics, and a WebSocket on any path";
    if !services.relay_only {
        routes = routes
            .or(status::routes(services.clone()))
            .unify()
            .or(reads::routes(services))
            .unify()
            .or(analytics::routes(services.clone()))
            .unify()
            .or(history::routes(services.clone()))
            .unify()
            .boxed()
            .or(watchlists::routes(services.clone()))
            .unify()
            .or(exports::routes(services.clone()))
            .unify()
            .or(admin::routes(services.clone()))
            .unify()
            .or(openapi::route())
            .unify()
            .boxed();
        hint = "GET /swagger.json lists them, and there is a WebSocket on any path";
    }
    let unknown = warp::any().map(move || {
        Failure::new(StatusCode::NOT_FOUND, format!("no such route: {hint}")).into_response()
    });
    routes.or(unknown).unify().boxed()
}

/// The request's body, unless it is over `limit`. warp's own limit refuses chunked bodies.
pub(crate) fn body(limit: usize) -> BoxedFilter<(Result<Vec<u8>, Failure>,)> {
    warp::body::stream().then(move |chunks| collect(limit, chunks)).boxed()
}

async fn collect(
    limit: usize,
    chunks: impl Stream<Item = Result<impl Buf, warp::Error>>,
) -> Result<Vec<u8>, Failure> {
    let chunks =
        chunks.map_err(|error| Failure::bad_request(format!("cannot read the body: {error}")));
    let append = async |mut body: Vec<u8>, mut chunk| {
        if body.len() + Buf::remaining(&chunk) > limit {
            return Err(Failure::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is over {limit} bytes"),
            ));
        }
        bytes::BufMut::put(&mut body, &mut chunk);
        Ok(body)
    };
    chunks.try_fold(Vec::new(), append).await
}
