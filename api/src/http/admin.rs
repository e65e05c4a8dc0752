//! The routes that change things, which need the admin key: `POST /admin/redecode`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, StatusCode};
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::Failure;
use crate::Services;

pub(super) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let route = warp::path!("admin" / "redecode").and(warp::post());
    let route = route.and(warp::header::headers_cloned()).and(warp::query());
    route
        .map(move |headers, parameters| redecode(&services, &headers, parameters).into_response())
        .boxed()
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
