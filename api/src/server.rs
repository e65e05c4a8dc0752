//! The listener. Its own accept loop lets one port serve every protocol, keeps the peer's address,
//! and gives the WebSocket writer the bare socket.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use crate::{Services, http as routes, websocket};

/// How long clients get to take their last messages at shutdown.
const FAREWELL: Duration = Duration::from_secs(2);
/// The pause after a failed accept, which mostly means that file handles have run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop` is cancelled, and then tells subscribers that the feed has ended.
pub async fn serve(listener: TcpListener, services: Services, stop: CancellationToken) {
    let (services, sockets) = (Arc::new(services), TaskTracker::new());
    let routes = warp::service(routes::all(&services));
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
        let (routes, services, sockets, stop) =
            (routes.clone(), services.clone(), sockets.clone(), stop.clone());
        let service = service_fn(move |mut request: http::Request<Incoming>| {
            let upgraded = websocket::accept(&mut request).map(|(response, upgrade)| {
                sockets.spawn(websocket::run(upgrade, services.clone(), stop.clone()));
                response
            });
            request.extensions_mut().insert(peer);
            let routes = routes.clone();
            async move {
                match upgraded {
                    Some(response) => Ok::<_, Infallible>(response),
                    None => routes.oneshot(request).await,
                }
            }
        });
        tokio::spawn(async move {
            let mut builder = Builder::new(TokioExecutor::new());
            builder.http1().timer(TokioTimer::new());
            if let Err(error) =
                builder.serve_connection_with_upgrades(TokioIo::new(socket), service).await
            {
                tracing::debug!(%peer, "connection failed: {error}");
            }
        });
    }
    sockets.close();
    _ = tokio::time::timeout(FAREWELL, sockets.wait()).await;
}
