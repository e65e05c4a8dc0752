//! The routes that need the admin key.

use std::sync::Arc;

use http::StatusCode;
use serde_json::json;
use slotflow_dataflow::views::ControlError;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::reads::{LARGEST_SQL, describe, sql_text};
use super::{Failure, body};
use crate::Services;
use crate::guard::Client;

pub(super) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let asked = warp::any().map(move || services.clone()).and(warp::ext::get());
    let redecode =
        warp::path!("admin" / "redecode").and(warp::post()).and(asked.clone()).and(warp::query());
    let redecode = redecode.map(self::redecode);
    let suggest = warp::path!("admin" / "suggest-materialized-views").and(warp::get());
    let suggest = suggest.and(asked.clone()).map(self::suggest);
    let sql = warp::put().and(body(LARGEST_SQL)).map(Some).or(warp::delete().map(|| None)).unify();
    let view = warp::path!("views" / String).and(asked).and(sql).then(set_view);
    redecode.or(suggest).unify().or(view).unify().map(Reply::into_response).boxed()
}

/// With PUT, adds or replaces a view from the SQL in the body. With DELETE, drops it
#[utoipa::path(method(put, delete), path = "/views/{name}", params(("name" = String, Path)), request_body = Option<String>, responses(
    (status = 200, body = Object), (status = 201, body = Object), Failure,
))]
async fn set_view(
    name: String,
    services: Arc<Services>,
    client: Client,
    body: Option<Result<Vec<u8>, Failure>>,
) -> Result<Response, Failure> {
    admit(&services, client)?;
    let sql = body.map(|body| sql_text(&body?)).transpose()?;
    let both = services.views.as_ref().zip(services.engine.as_ref());
    let (views, engine) = both.ok_or_else(Failure::no_store)?;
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
    let view = warp::reply::json(&view.unwrap_or(json!({"name": name, "status": "dropped"})));
    Ok(warp::reply::with_status(view, if was_there { StatusCode::OK } else { StatusCode::CREATED })
        .into_response())
}

/// The costliest aggregates that the store has answered, each with the SQL of a view that would
///
/// It changes nothing, so it is open on a server that has no admin key.
#[utoipa::path(get, path = "/admin/suggest-materialized-views", responses((status = 200, body = Object), Failure))]
fn suggest(services: Arc<Services>, client: Client) -> Result<Response, Failure> {
    services.access.admin_key.iter().try_for_each(|_| admit(&services, client))?;
    let reply = json!({
        "message": "The costliest aggregates that no rollup could answer, since this server started.",
        "note": "PUT a suggestion's `sql` to /views/NAME, and the planner uses it once it is live.",
        "suggestions": services.analytics.as_ref().ok_or_else(Failure::no_store)?.suggestions(),
    });
    Ok(warp::reply::json(&reply).into_response())
}

pub(super) fn admit(services: &Services, client: Client) -> Result<(), Failure> {
    if services.access.admin_key.is_none() {
        return Err(Failure::new(
            StatusCode::FORBIDDEN,
            "this route is off: the config has no `admin_key`",
        ));
    }
    let why = "this route needs the admin key, as `Authorization: Bearer KEY`";
    client.is_admin.then_some(()).ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, why))
}

/// Decodes stored history again
#[utoipa::path(post, path = "/admin/redecode", responses((status = 202, body = Object), Failure), params(
    ("from" = Option<u64>, Query), ("to" = Option<u64>, Query),
))]
fn redecode(
    services: Arc<Services>,
    client: Client,
    parameters: Vec<(String, String)>,
) -> Result<Response, Failure> {
    admit(&services, client)?;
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
    let redecoding = services.redecoding.as_ref().ok_or_else(Failure::no_store)?;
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
