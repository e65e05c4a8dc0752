//! The routes that change things, which need the admin key: `POST /admin/redecode`, and `PUT` and
//! `DELETE /views/NAME`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use slotflow_dataflow::views::ControlError;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::reads::{LARGEST_SQL, describe, sql_text};
use super::{Failure, body};
use crate::Services;

pub(super) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let asked = warp::any().map(move || services.clone()).and(warp::header::headers_cloned());
    let redecode =
        warp::path!("admin" / "redecode").and(warp::post()).and(asked.clone()).and(warp::query());
    let redecode = redecode.map(|services: Arc<_>, headers, parameters| {
        self::redecode(&services, &headers, parameters)
    });
    let sql = warp::put().and(body(LARGEST_SQL)).map(Some).or(warp::delete().map(|| None)).unify();
    let view = warp::path!("views" / String).and(asked).and(sql).then(set_view);
    redecode.or(view).unify().map(Reply::into_response).boxed()
}

async fn set_view(
    name: String,
    services: Arc<Services>,
    headers: HeaderMap,
    body: Option<Result<Vec<u8>, Failure>>,
) -> Result<Response, Failure> {
    admit(&services, &headers)?;
    let sql = body.map(|body| sql_text(&body?)).transpose()?;
    let Some((views, engine)) = services.views.as_ref().zip(services.engine.as_ref()) else {
        return Err(Failure::new(StatusCode::NOT_FOUND, "this server has `store: none`"));
    };
    let was_there = views.set(name.clone(), sql).await.map_err(|error| match error {
        ControlError::Query(error) => error.into(),
        ControlError::Refused(_) => Failure::bad_request(error.to_string()),
        ControlError::Needed(_) | ControlError::Fixed(_) => {
            Failure::new(StatusCode::CONFLICT, error.to_string())
        }
        _ => {
            tracing::warn!("{}", slotflow_chain::describe(&error));
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string())
        }
    })?;
    let view = engine.catalog().views().get(&name).map(|view| describe(view));
    let view =
        warp::reply::json(&view.unwrap_or(serde_json::json!({"name": name, "status": "dropped"})));
    Ok(warp::reply::with_status(view, if was_there { StatusCode::OK } else { StatusCode::CREATED })
        .into_response())
}

pub(super) fn is_admin(services: &Services, headers: &HeaderMap) -> bool {
    let offered =
        headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    // Comparing keyed hashes takes the same time however much of the key is right.
    let hasher = RandomState::new();
    offered
        .zip(services.admin_key.as_deref())
        .is_some_and(|(a, b)| hasher.hash_one(a) == hasher.hash_one(b))
}

fn admit(services: &Services, headers: &HeaderMap) -> Result<(), Failure> {
    if services.admin_key.is_none() {
        return Err(Failure::new(
            StatusCode::FORBIDDEN,
            "this route is off: the config has no `admin_key`",
        ));
    }
    let why = "this route needs the admin key, as `Authorization: Bearer KEY`";
    is_admin(services, headers)
        .then_some(())
        .ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, why))
}

fn redecode(
    services: &Services,
    headers: &HeaderMap,
    parameters: Vec<(String, String)>,
) -> Result<Response, Failure> {
    admit(services, headers)?;
    let (mut first, mut last) = (None, None);
    for (name, value) in parameters {
        let bound = match &name[..] {
            "from" => &mut first,
            "to" => &mut last,
            _ => {
                return Err(Failure::bad_request(format!(
                    "unknown parameter {name:?}: there are `from` and `to`"
                )));
            }
        };
        *bound = Some(
            value.parse().map_err(|_| Failure::bad_request(format!("`{name}` must be a slot")))?,
        );
    }
    if last.is_some() && last < first {
        return Err(Failure::bad_request("`to` is below `from`"));
    }
    let redecoding = services.redecoding.as_ref();
    let redecoding = redecoding
        .ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "this server has `store: none`"))?;
    // Going on would take out of history what that file had put there.
    let idls = services.idls.borrow();
    if let Some(idl) = idls.as_array().into_iter().flatten().find(|idl| idl["error"].is_string()) {
        let why =
            format!("nothing was changed: the IDL {} cannot be used: see /status", idl["file"]);
        return Err(Failure::new(StatusCode::CONFLICT, why));
    }
    if !redecoding.request(first, last) {
        return Err(Failure::new(
            StatusCode::CONFLICT,
            "history is being decoded already: see /status",
        ));
    }
    Ok(warp::reply::with_status(warp::reply::json(&redecoding.progress()), StatusCode::ACCEPTED)
        .into_response())
}
