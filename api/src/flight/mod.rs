//! Arrow Flight and Flight SQL, on the port of HTTP and behind the same guard.
//!
//! Tickets and prepared statements hold all that they need, so the server remembers none.

mod call;
mod catalog;
mod service;
mod tail;

use std::net::IpAddr;
use std::sync::Arc;

use arrow_flight::flight_service_server::FlightServiceServer;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::guard::Guard;
use crate::http::Failure;

const PATH: &str = "/arrow.flight.protocol.FlightService/";
const LONGEST_REASON: usize = 1500;

pub(crate) fn is_asked_for<B>(request: &Request<B>) -> bool {
    request.uri().path().starts_with(PATH) && !crate::websocket::is_asked_for(request)
}

pub(crate) async fn answer(
    guard: Arc<Guard>,
    request: Request<Incoming>,
    peer: IpAddr,
) -> Response<Body> {
    let (service, mut answered) =
        (FlightServiceServer::new(service::Flight(guard.services.clone())), None);
    let place = &mut answered;
    let handle = async move |request| {
        *place = service.oneshot(request).await.ok();
        Default::default()
    };
    let (verdict, body) = guard.pass(request, peer, handle).await.into_parts();
    let mut response = match answered.filter(|_| verdict.status.is_success()) {
        Some(response) => response,
        // gRPC's clients show no body, so the guard's refusal becomes a status.
        None => {
            let body = body.collect().await.map(|it| it.to_bytes()).unwrap_or_default();
            let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
            let why = refusal["message"].as_str().or(refusal["error"].as_str()).unwrap_or_default();
            status(Failure::new(verdict.status, why)).into_http()
        }
    };
    let own = verdict.headers.iter().filter(|(name, _)| name.as_str().starts_with("x-"));
    response.headers_mut().extend(own.map(|(name, value)| (name.clone(), value.clone())));
    response
}

fn status(failure: impl Into<Failure>) -> Status {
    let Failure { status, why } = failure.into();
    let code = match status {
        StatusCode::BAD_REQUEST => Code::InvalidArgument,
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::CONFLICT => Code::Aborted,
        StatusCode::UNPROCESSABLE_ENTITY | StatusCode::TOO_MANY_REQUESTS => Code::ResourceExhausted,
        StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
        _ => Code::Internal,
    };
    // It travels in a header, which clients keep short.
    Status::new(code, &why[..why.floor_char_boundary(LONGEST_REASON)])
}

fn invalid(why: impl ToString) -> Status {
    status(Failure::bad_request(why.to_string()))
}
