//! Account history under `/v2`: Hyperion's API, for Solana.
//!
//! Each request runs on the query threads, and reads one snapshot through a [`Call`].

mod abi;
mod action;
mod actions;
mod blocks;
mod call;
mod creations;
mod deltas;
mod fields;
mod memo;
mod search;
mod service;
mod state;
mod stats;
mod transaction;
mod values;

use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Method, StatusCode};
use serde::Deserialize;
use slotflow_chain::Commitment;
use utoipa::{IntoParams, OpenApi};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use self::call::{Call, Problem};
use self::service::Usage;
use crate::Services;
use crate::guard::Meter;
use crate::http::{Parameters, body};

const LARGEST_BODY: usize = 4096;

/// A path below `/v2`, the commitment that it has by default, the views that it reads, and its work.
struct Route(&'static str, Commitment, &'static [&'static str], Handler);

type Handler = fn(Call) -> BoxFuture<'static, Result<Response, Problem>>;

/// Declares each route once, for serving and for OpenAPI.
macro_rules! routes {
    ($($folder:literal $file:ident::$name:ident at $level:ident $(reads $views:expr)?,)*) => {
        const ROUTES: &[Route] = &[$(Route(
            concat!($folder, stringify!($name)),
            Commitment::$level,
            routes!(@views $($views)?),
            |call| $file::$name(call).boxed(),
        )),*];

        #[derive(OpenApi)]
        #[openapi(paths($($file::$name),*))]
        struct Described;
    };
    (@views) => { &[] };
    (@views $views:expr) => { &$views };
}

routes! {
    "history/" actions::get_actions at Confirmed,
    "history/" transaction::get_transaction at Processed,
    "history/" transaction::check_transaction at Processed,
    "history/" deltas::get_deltas at Confirmed,
    "history/" deltas::get_table_state at Confirmed,
    "history/" creations::get_created_accounts at Confirmed,
    "history/" creations::get_creator at Confirmed,
    "history/" blocks::get_block at Confirmed,
    "history/" blocks::get_blocks at Confirmed,
    "history/" blocks::get_schedule at Confirmed,
    "history/" abi::get_abi_snapshot at Confirmed,
    "state/" state::get_tokens at Confirmed reads [state::BY_OWNER],
    "state/" state::get_account at Confirmed reads [state::BY_OWNER, state::LAMPORTS],
    "state/" state::get_top_holders at Confirmed reads [state::BY_MINT],
    "state/" state::get_key_accounts at Confirmed reads [state::BY_OWNER],
    "stats/" stats::get_action_usage at Confirmed,
    "stats/" stats::get_resource_usage at Confirmed,
    "stats/" stats::get_missed_blocks at Confirmed,
    "stats/" stats::get_trx_count at Confirmed,
    "stats/" service::get_api_usage at Confirmed,
    "" service::health at Confirmed,
    "" service::get_filters at Confirmed,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Level {
    /// `processed`, `confirmed` or `finalized`
    #[param(value_type = Option<String>)]
    commitment: Option<Commitment>,
    /// Changes nothing, since no reply is cached
    #[serde(rename = "ignoreCache")]
    _ignore_cache: Option<String>,
}

pub(crate) fn described() -> utoipa::openapi::OpenApi {
    Described::openapi()
}

pub(crate) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let usage = Arc::new(Usage::default());
    let request = warp::path("v2").and(warp::path::tail()).and(warp::method()).and(warp::query());
    let request = request.and(warp::ext::optional()).and(body(LARGEST_BODY));
    let serve = move |path: warp::path::Tail, method, pairs, meter: Option<Arc<Meter>>, body| {
        let (services, usage) = (services.clone(), usage.clone());
        async move {
            let route = ROUTES.iter().find(|route| route.0 == path.as_str().trim_end_matches('/'));
            let work = async {
                let why = "no such route: GET /swagger.json lists them";
                let route = route.ok_or_else(|| Problem::not_found(why))?;
                let parameters = parameters(route, method, pairs, body?)?;
                meter.iter().for_each(|meter| meter.describe(&format!("{:?}", parameters.0)));
                answer(route, parameters, services, usage.clone()).await
            };
            let response = work.await.into_response();
            route.iter().for_each(|route| usage.count(route.0, response.status()));
            response
        }
    };
    request.then(serve).boxed()
}

fn parameters(
    route: &Route,
    method: Method,
    mut pairs: Vec<(String, String)>,
    body: Vec<u8>,
) -> Result<Parameters, Problem> {
    match method {
        Method::GET | Method::HEAD => {}
        Method::POST if route.0.ends_with("get_key_accounts") => {
            let given: serde_json::Map<_, _> = serde_json::from_slice(&body)
                .map_err(|error| Problem::invalid("the body", error))?;
            let text =
                |value: serde_json::Value| value.as_str().map_or(value.to_string(), Into::into);
            pairs.extend(given.into_iter().map(|(name, value)| (name, text(value))));
        }
        _ => return Err(Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes GET")),
    }
    pairs.iter_mut().for_each(|(_, value)| *value = value.trim().into());
    Ok(Parameters::new(pairs))
}

async fn answer(
    &Route(path, level, views, handler): &Route,
    mut parameters: Parameters,
    services: Arc<Services>,
    usage: Arc<Usage>,
) -> Result<Response, Problem> {
    let (start, commitment) =
        (Instant::now(), parameters.take::<Level>()?.commitment.unwrap_or(level));
    let Some(engine) = services.engine.clone() else {
        return service::without_store(path, &services);
    };
    let call = move |lookup| Call::new(lookup, services, usage, parameters, commitment, start);
    engine.look_up(commitment, views, move |lookup| handler(call(lookup))).await?
}
