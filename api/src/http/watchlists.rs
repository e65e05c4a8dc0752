//! The routes of watchlists, which need the admin key.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use slotflow_chain::{Address, base58, describe};
use slotflow_operators::live::{Edit, WatchlistError, read_addresses};
use slotflow_query::QueryError;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::admin::admit;
use super::{Failure, collect};
use crate::Services;
use crate::guard::Client;

/// Enough for a million addresses.
const LARGEST_LIST: usize = 64 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object with `add` and `remove`")]
struct Amendment {
    add: Vec<String>,
    remove: Vec<String>,
}

pub(super) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let admitted = warp::ext::get()
        .map(move |client: Client| admit(&services, client).map(|()| services.clone()));
    let list = warp::path!("watchlists").and(warp::get()).and(admitted.clone()).map(list);
    let one = warp::path!("watchlists" / String).and(admitted);
    let show = warp::get().and(one.clone()).map(show);
    let changes = warp::put().or(warp::patch()).unify().or(warp::delete()).unify();
    let edit = changes.and(one).and(warp::method()).and(warp::body::stream()).then(
        async |name, services: Admitted, method, chunks| {
            let services = services?;
            edit(name, services, method, collect(LARGEST_LIST, chunks).await?).await
        },
    );
    list.or(show).unify().or(edit).unify().map(Reply::into_response).boxed()
}

type Admitted = Result<Arc<Services>, Failure>;

/// Lists the watchlists, each with its `size`
#[utoipa::path(get, path = "/watchlists", responses((status = 200, body = Object), Failure))]
fn list(services: Admitted) -> Result<Response, Failure> {
    let lists = services?.watchlists.current();
    let each = lists.all().iter().map(|(name, all)| json!({"name": name, "size": all.len()}));
    Ok(warp::reply::json(&json!({"watchlists": each.collect::<Value>()})).into_response())
}

/// A watchlist's addresses
#[utoipa::path(get, path = "/watchlists/{name}", params(("name" = String, Path)), responses((status = 200, body = Vec<String>), Failure))]
fn show(name: String, services: Admitted) -> Result<Response, Failure> {
    let lists = services?.watchlists.current();
    let all = lists.all().get(&*name).ok_or(WatchlistError::Unknown(name))?;
    Ok(warp::reply::json(&Vec::from_iter(all.iter().map(|it| base58::encode(it)))).into_response())
}

/// With PUT, makes a watchlist of the addresses in the body. PATCH takes `add` and `remove`
#[utoipa::path(method(put, patch, delete), path = "/watchlists/{name}", params(("name" = String, Path)), request_body = Option<String>, responses(
    (status = 200, body = Object), (status = 201, body = Object), Failure,
))]
async fn edit(
    name: String,
    services: Arc<Services>,
    method: Method,
    body: Vec<u8>,
) -> Result<Response, Failure> {
    let work = move || {
        let text = encoding_rs::UTF_8.decode(&body).0;
        let edit = match method {
            // A failed export leaves an empty file, which would silence the list's subscribers.
            Method::PUT if text.trim().is_empty() => {
                return Err(Failure::bad_request("the body is empty: to empty a list, put `[]`"));
            }
            Method::PUT => Edit::Replace(read_addresses(&text)?),
            Method::PATCH => {
                let Amendment { add, remove } = serde_json::from_str(&text)
                    .map_err(|error| Failure::bad_request(error.to_string()))?;
                Edit::Amend {
                    add: read_addresses(&add.join("\n"))?,
                    remove: read_addresses(&remove.join("\n"))?,
                }
            }
            _ => Edit::Delete,
        };
        let save = |addresses: Option<&[Address]>| {
            let Some(disk) = &services.disk else { return Ok(()) };
            let text = addresses
                .map(|all| String::from_iter(all.iter().map(|it| base58::encode(it) + "\n")));
            let saved = slotflow_sinks::watchlists::save(&disk.folder, &name, text.as_deref());
            saved.map_err(|error| WatchlistError::Save(error.into()))
        };
        let [before, size] = services.watchlists.edit(&name, edit, save)?;
        let status = before.map_or(StatusCode::CREATED, |_| StatusCode::OK);
        Ok(warp::reply::with_status(
            warp::reply::json(&json!({"name": name, "size": size})),
            status,
        )
        .into_response())
    };
    tokio::task::spawn_blocking(work).await.map_err(|_| QueryError::Crashed)?
}

impl From<WatchlistError> for Failure {
    fn from(error: WatchlistError) -> Self {
        let status = match error {
            WatchlistError::Name | WatchlistError::Address { .. } => StatusCode::BAD_REQUEST,
            WatchlistError::Unknown(_) => StatusCode::NOT_FOUND,
            WatchlistError::TooMany => StatusCode::UNPROCESSABLE_ENTITY,
            WatchlistError::Save(_) => {
                tracing::warn!("{}", describe(&error));
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error.to_string())
    }
}
