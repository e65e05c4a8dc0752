//! The routes under `/exports`.

use std::sync::Arc;

use futures::{StreamExt, stream};
use http::header::CONTENT_DISPOSITION;
use http::{HeaderMap, Method, StatusCode};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tower::ServiceExt;
use tower_http::services::ServeFile;
use utoipa::OpenApi;
use warp::filters::BoxedFilter;
use warp::reply::Response;
use warp::{Filter, Reply};

use super::NO_SUCH_JOB;
use super::links::Signed;
use crate::Services;
use crate::guard::Meter;
use crate::http::{Failure, LARGEST_SQL, Parameters, body, sql_text};

const CHUNK_BYTES: usize = 512 << 10;

#[derive(OpenApi)]
#[openapi(paths(submit, job, download))]
struct Routes;

pub(crate) fn described() -> utoipa::openapi::OpenApi {
    Routes::openapi()
}

pub(crate) fn routes(services: Arc<Services>) -> BoxedFilter<(Response,)> {
    let services = warp::any().map(move || services.clone());
    let submit = warp::path!("exports").and(warp::post()).and(services.clone());
    let submit = submit.and(warp::ext::get()).and(body(LARGEST_SQL)).then(self::submit);
    let job = warp::path!("exports" / String).and(warp::get().or(warp::delete()).unify());
    let job = job.and(services.clone()).and(warp::method()).then(self::job);
    let file = warp::path!("exports" / String / String).and(warp::get().or(warp::head()).unify());
    let file = file.and(services).and(warp::query()).and(warp::method());
    let file = file.and(warp::header::headers_cloned()).then(download);
    submit.or(job).unify().or(file).unify().map(Reply::into_response).boxed()
}

/// Begins an export of `sql`, with any `format`, `columns`, `sampling`, `splits` and `preprocessing`
#[utoipa::path(post, path = "/exports", operation_id = "export", request_body = Object, responses((status = 202, body = Object), Failure))]
async fn submit(
    services: Arc<Services>,
    meter: Arc<Meter>,
    body: Result<Vec<u8>, Failure>,
) -> Result<Response, Failure> {
    let bad = |why: String| Failure::bad_request(format!("the body is no export: {why}"));
    let value: serde_json::Value =
        serde_json::from_str(&sql_text(&body?)?).map_err(|error| bad(error.to_string()))?;
    let request =
        serde_path_to_error::deserialize(value).map_err(|error| bad(error.to_string()))?;
    let job = services.exports()?.submit(request, &meter).await?;
    Ok(warp::reply::with_status(warp::reply::json(&job), StatusCode::ACCEPTED).into_response())
}

/// With GET, how far an export is. DELETE cancels it, or deletes its file
#[utoipa::path(method(get, delete), path = "/exports/{id}", operation_id = "export_job", params(("id" = String, Path)), responses((status = 200, body = Object), Failure))]
async fn job(id: String, services: Arc<Services>, method: Method) -> Result<Response, Failure> {
    let job = match method {
        Method::DELETE => services.exports()?.cancel(&id).await?,
        _ => services.exports()?.job(&id).await?,
    };
    let job = job.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, NO_SUCH_JOB))?;
    Ok(warp::reply::json(&job).into_response())
}

/// An export's file or its manifest, by the signed link that its job gives. It takes `Range`
#[utoipa::path(get, path = "/exports/{id}/{name}", params(("id" = String, Path), ("name" = String, Path), Signed), responses((status = 200), (status = 206), Failure))]
async fn download(
    id: String,
    name: String,
    services: Arc<Services>,
    query: Vec<(String, String)>,
    method: Method,
    headers: HeaderMap,
) -> Result<Response, Failure> {
    let link = Parameters::new(query).take().unwrap_or_default();
    let path = services.exports()?.follow(&id, &name, link).await?;
    let mut request = http::Request::new(());
    (*request.method_mut(), *request.headers_mut()) = (method, headers);
    let file =
        ServeFile::new(path).with_buf_chunk_size(CHUNK_BYTES).ignore_multi_range_requests(true);
    let Ok(response) = file.oneshot(request).await;
    let (head, body) = response.into_parts();
    // warp wants a body that threads could share.
    let mut chunks = Mutex::new(body.into_data_stream());
    let body = warp::reply::stream(stream::poll_fn(move |it| chunks.get_mut().poll_next_unpin(it)));
    let response = Response::from_parts(head, body.into_response().into_body());
    let disposition = format!("attachment; filename=\"{name}\"");
    Ok(warp::reply::with_header(response, CONTENT_DISPOSITION, disposition).into_response())
}
