//! The analytics API: GraphQL, and REST under `/api/v1`. Both turn a request into questions for the
//! one planner, through a [`Session`].

mod graphql;
mod pages;
mod rest;
mod session;

use std::sync::Arc;

use chrono::{DateTime, NaiveDate};
use utoipa::OpenApi;
use warp::Filter;
use warp::filters::BoxedFilter;
use warp::reply::Response;

use self::session::Session;
use crate::Services;

#[derive(OpenApi)]
#[openapi(paths(
    graphql::serve,
    rest::transactions,
    rest::transaction,
    rest::protocols,
    rest::time_series,
    rest::fees,
    rest::stats,
    rest::sql::query,
))]
struct Routes;

pub(crate) fn described() -> utoipa::openapi::OpenApi {
    Routes::openapi()
}

pub(crate) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let session = warp::ext::get().map(move |meter| Session::new(services.clone(), meter)).boxed();
    let rest = rest::routes(session.clone());
    graphql::route(session).or(warp::path!("api" / "v1" / ..).and(rest)).unify().boxed()
}

/// The days since 1970, from `YYYY-MM-DD`.
fn parse_day(text: &str) -> Result<i32, String> {
    let date = NaiveDate::parse_from_str(text, "%Y-%m-%d").ok().filter(|_| text.len() == 10);
    date.map(|date| date.to_epoch_days())
        .ok_or_else(|| format!("{text:?} is not a date as YYYY-MM-DD"))
}

fn day_text(day: i32) -> String {
    NaiveDate::from_epoch_days(day).unwrap_or_default().to_string()
}

fn day_of(second: u64) -> i32 {
    (second / 86_400) as i32
}

fn time_text(second: u64) -> String {
    format!("{:?}", DateTime::from_timestamp_secs(second as i64).unwrap_or_default())
}
