//! The listener. Its own accept loop lets one port serve every protocol, keeps the peer's address,
//! and gives the WebSocket writer the bare socket.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use crate::guard::Guard;
use crate::{Services, flight, http as routes, websocket};

/// How long clients get to take their last messages at shutdown.
const FAREWELL: Duration = Duration::from_secs(2);
/// The pause after a failed accept, which mostly means that file handles have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const UPKEEP: Duration = Duration::from_secs(5);

/// The bounds of the buckets of the histograms whose names end so.
pub const BUCKETS: [(&str, &[f64]); 4] = [
    ("_size_bytes", &[1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10]),
    ("_seconds", &[0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 90.0]),
    ("_score", &[1.0, 10.0, 50.0, 100.0, 200.0, 500.0, 1000.0]),
    ("_rows", &[1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8]),
];

/// Serves until `stop` is cancelled, and then tells subscribers that the feed has ended.
pub async fn serve(listener: TcpListener, services: Services, stop: CancellationToken) {
    let (services, sockets) = (Arc::new(services), TaskTracker::new());
    let routes = warp::service(routes::all(&services));
    let guard = Arc::new(Guard::new(services.clone()));
    if let Some(exports) = services.exports.clone() {
        sockets.spawn(exports.keep(stop.clone()));
    }
    tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
        // Until this is called, a histogram keeps every value.
        loop {
            tokio::time::sleep(UPKEEP).await;
            services.metrics.run_upkeep();
        }
    }));
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        _ = socket.set_nodelay(true);
        let (routes, guard, sockets, stop) =
            (routes.clone(), guard.clone(), sockets.clone(), stop.clone());
        let service = service_fn(move |request: http::Request<Incoming>| {
            let (routes, guard, sockets, stop) =
                (routes.clone(), guard.clone(), sockets.clone(), stop.clone());
            let (services, is_flight) = (guard.services.clone(), flight::is_asked_for(&request));
            let handle = async move |mut request| match websocket::accept(&mut request) {
                Some((response, upgrade)) => {
                    sockets.spawn(counted(websocket::run(upgrade, services, stop)));
                    response
                }
                None => routes.oneshot(request).await.unwrap_or_else(|never| match never {}),
            };
            async move {
                Ok::<_, Infallible>(match is_flight && !guard.services.relay_only {
                    true => flight::answer(guard, request, peer.ip()).await.map(Either::Left),
                    false => guard.pass(request, peer.ip(), handle).await.map(Either::Right),
                })
            }
        });
        tokio::spawn(counted(async move {
            let mut builder = Builder::new(TokioExecutor::new());
            builder.http1().timer(TokioTimer::new());
            if let Err(error) =
                builder.serve_connection_with_upgrades(TokioIo::new(socket), service).await
            {
                tracing::debug!(%peer, "connection failed: {error}");
            }
        }));
    }
    sockets.close();
    _ = tokio::time::timeout(FAREWELL, sockets.wait()).await;
}

async fn counted(connection: impl Future<Output = ()>) {
    let connections = metrics::gauge!("active_connections");
    connections.increment(1);
    connection.await;
    connections.decrement(1);
}
