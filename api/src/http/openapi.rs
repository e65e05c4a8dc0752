//! `GET /swagger.json`, which is made from the handlers and their types.

use std::collections::BTreeMap;

use serde_json::Value;
use slotflow_chain::Slot;
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::openapi::{ContentBuilder, RefOr, Response as Described, ResponseBuilder};
use utoipa::{IntoParams, IntoResponses, OpenApi, PartialSchema, ToSchema};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::{Failure, admin, candles, reads, status, watchlists};

#[derive(OpenApi)]
#[openapi(
    info(title = "slotflow", description = "A Solana streaming database"),
    security((), ("key" = [])),
    paths(
        reads::sql, reads::views, reads::view, candles::candles, candles::chart_data, candles::token,
        status::status, status::health, status::render, admin::set_view, admin::redecode, admin::suggest,
        watchlists::list, watchlists::show, watchlists::edit,
    ),
)]
struct Routes;

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct Level {
    /// `processed`, `confirmed` (the default) or `finalized`
    commitment: Option<String>,
}

/// The rows, and the slot that they are right for. CSV or Arrow by `Accept`
#[derive(IntoResponses)]
#[response(status = 200)]
#[expect(dead_code, reason = "it only describes")]
pub(super) struct Table {
    slot: Option<Slot>,
    first: Option<Slot>,
    gaps: Vec<[Slot; 2]>,
    cursor: Option<String>,
    rows: Vec<BTreeMap<String, Value>>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes")]
struct Refused {
    error: String,
    message: Option<String>,
    details: Option<Vec<Value>>,
    extensions: Option<Value>,
}

impl IntoResponses for Failure {
    fn responses() -> BTreeMap<String, RefOr<Described>> {
        let content = ContentBuilder::new().schema(Some(Refused::schema())).build();
        let described = ResponseBuilder::new().description("Why it was refused, or failed");
        [("default".into(), described.content("application/json", content).into())].into()
    }
}

pub(super) fn route() -> BoxedFilter<(Response,)> {
    let document = || {
        let mut document = Routes::openapi()
            .merge_from(crate::analytics::described())
            .merge_from(crate::exports::described())
            .merge_from(crate::history::described());
        let bearer =
            SecurityScheme::Http(HttpBuilder::new().scheme(HttpAuthScheme::Bearer).build());
        document.components.get_or_insert_default().add_security_scheme("key", bearer);
        warp::reply::json(&document).into_response()
    };
    warp::path!("swagger.json").and(warp::get()).map(document).boxed()
}
