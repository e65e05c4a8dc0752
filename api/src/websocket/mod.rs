//! JSON-RPC over WebSocket.
//!
//! tungstenite reads the client's frames. Ours are written by the [`outbox`], which shares payloads
//! between clients and puts many in one write.

mod candles;
mod options;
mod outbox;
mod replay;
mod replays;
pub(crate) mod rpc;
mod views;

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use http::header::{CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, UPGRADE};
use http::{HeaderValue, Request, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::upgrade::downcast;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_util::sync::CancellationToken;
use warp::reply::Response;

use self::outbox::{ControlWriter, Outbox};
use self::replay::Client;
use self::replays::Replays;
use self::rpc::Session;
use crate::Services;

/// A request too big to be answered is still read, up to this size, so that it can be refused.
const LARGEST_MESSAGE: usize = 16 << 20;
/// How long a client that is being closed gets to read the reason.
const LINGER: Duration = Duration::from_secs(300);

pub(crate) fn is_asked_for<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    headers.get(UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
        && headers.contains_key(SEC_WEBSOCKET_KEY)
}

/// If the request asks for a WebSocket, the response that grants it and the connection to come.
pub(crate) fn accept<B>(request: &mut Request<B>) -> Option<(Response, OnUpgrade)> {
    is_asked_for(request).then_some(())?;
    let key = derive_accept_key(request.headers().get(SEC_WEBSOCKET_KEY)?.as_bytes());
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    response.headers_mut().extend([
        (CONNECTION, HeaderValue::from_static("Upgrade")),
        (UPGRADE, HeaderValue::from_static("websocket")),
        (SEC_WEBSOCKET_ACCEPT, key.try_into().expect("it is base64")),
    ]);
    Some((response, hyper::upgrade::on(request)))
}

/// Serves one client until either side closes.
pub(crate) async fn run(upgrade: OnUpgrade, services: Arc<Services>, stop: CancellationToken) {
    let live = services.live.clone();
    let Ok(Ok(parts)) = upgrade.await.map(downcast::<TokioIo<TcpStream>>) else { return };
    let (reader, writer) = parts.io.into_inner().into_split();
    let outbox = Arc::new(Outbox::new(writer));
    let socket =
        tokio::io::join(Cursor::new(parts.read_buf).chain(reader), ControlWriter(outbox.clone()));
    let config = WebSocketConfig::default()
        .read_buffer_size(4096)
        .max_message_size(Some(LARGEST_MESSAGE))
        .max_frame_size(Some(LARGEST_MESSAGE));
    let mut messages = WebSocketStream::from_raw_socket(socket, Role::Server, Some(config)).await;

    let connection = live.connect(outbox.clone()).await;
    let mut session = Session::new(services.clone());
    let mut replays = Replays::new(Client {
        services,
        connection,
        outbox: outbox.clone(),
        turn: Default::default(),
    });
    let payload = |text: String| text.into_bytes().into();
    let read = async {
        loop {
            let message = tokio::select! {
                message = messages.next() => message?,
                (id, error) = replays.next_end() => {
                    live.request(connection, Vec::new(), session.end(id, error).map(payload)).await;
                    continue;
                }
            };
            match message {
                Ok(request @ (Message::Text(_) | Message::Binary(_))) => {
                    let (effects, reply) = session.handle(&request.into_data());
                    replays.stop(effects.ended()).await;
                    live.request(connection, effects.changes, reply.map(payload)).await;
                    effects.replays.into_iter().for_each(|request| replays.start(request));
                    effects.views.into_iter().for_each(|(id, request)| replays.follow(id, request));
                }
                Ok(_) => {}
                Err(Error::Capacity(_)) => {
                    return Some((CloseCode::Size, "the message is too big"));
                }
                Err(_) => return Some((CloseCode::Protocol, "not valid WebSocket")),
            }
        }
    };
    let farewell = tokio::select! {
        biased;
        () = stop.cancelled() => Some((CloseCode::Away, "the server is stopping")),
        overflow = outbox.pump() => overflow.map(|reason| (CloseCode::Policy, reason)),
        fault = read => fault,
    };
    replays.stop_all().await;
    if let Some((code, reason)) = farewell {
        outbox.close(session.last_words(code != CloseCode::Away, reason), code, reason);
    }
    live.request(connection, session.unsubscribe_all(), None).await;
    live.disconnect(connection).await;

    // Closing with input unread would reset the connection, and the client would lose the reason.
    let discard = async { while let Some(Ok(_)) = messages.next().await {} };
    let finish = async {
        if stop.is_cancelled() {
            outbox.drain().await
        } else {
            _ = tokio::join!(outbox.drain(), discard)
        }
    };
    _ = tokio::time::timeout(LINGER, finish).await;
}
