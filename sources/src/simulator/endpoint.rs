//! A Geyser endpoint over real gRPC, which sends its subscribers whatever it is given, and on the
//! same port a JSON-RPC endpoint for the finalized blocks among that.
//!
//! It has a real server's ways: filters, zstd, pings, and replay of a limited window with the same
//! refusals. It waits for a slow subscriber rather than dropping it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use prost::Message as _;
use serde_json::Value;
use slotflow_chain::Slot;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};
use tower::service_fn;
use yellowstone_grpc_proto::prelude as proto;
use yellowstone_grpc_proto::prelude::subscribe_update::UpdateOneof;

use super::archive::Archive;
use super::subscription;
use crate::geyser::Update;
use crate::geyser::codec::BytesCodec;
use crate::geyser::endpoint::SUBSCRIBE;

const REPLAY_INFO: &str = "/geyser.Geyser/SubscribeReplayInfo";
const QUEUED_UPDATES: usize = 1024;

type Updates = futures::stream::BoxStream<'static, Result<Bytes, Status>>;

/// The ways in which servers differ.
#[derive(Debug, Clone, Copy, Default)]
pub struct Behaviour {
    /// How many slots it can replay. With 0, it refuses to.
    pub replay_slots: Slot,
    /// It goes live whatever is asked.
    pub ignores_replay: bool,
    /// It refuses a filter that names no account.
    pub refuses_unfiltered: bool,
    /// It compresses with zstd.
    pub compresses: bool,
}

/// What one subscriber has sent.
#[derive(Debug, Clone)]
pub struct Session {
    /// Its headers.
    pub metadata: MetadataMap,
    /// Its requests, the subscription first.
    pub requests: Vec<proto::SubscribeRequest>,
}

#[derive(Default)]
struct Feed {
    subscribers: Vec<mpsc::Sender<Bytes>>,
    archive: Archive,
    window: VecDeque<(Slot, Bytes)>,
}

/// See the module's documentation.
#[derive(Clone)]
pub struct Endpoint {
    feed: Arc<Mutex<Feed>>,
    sessions: watch::Sender<Vec<Session>>,
    has_client: watch::Sender<bool>,
    behaviour: Behaviour,
}

impl Endpoint {
    /// An endpoint with nothing published.
    pub fn new(behaviour: Behaviour) -> Self {
        Self {
            feed: Arc::default(),
            sessions: watch::Sender::default(),
            has_client: watch::Sender::default(),
            behaviour,
        }
    }

    /// Serves until it is dropped.
    pub async fn serve(
        self,
        server: Server,
        listener: TcpListener,
    ) -> Result<(), tonic::transport::Error> {
        let service = service_fn(move |request: http::Request<Body>| {
            let endpoint = self.clone();
            async move { Ok::<_, Infallible>(endpoint.route(request).await) }
        });
        server
            .accept_http1(true)
            .serve_with_incoming(service, TcpIncoming::from(listener).with_nodelay(Some(true)))
            .await
    }

    /// Sends an update to every subscriber.
    pub async fn publish(&self, update: &proto::SubscribeUpdate) {
        self.publish_bytes(update.encode_to_vec().into()).await;
    }

    /// Sends bytes as if they were an update.
    pub async fn publish_bytes(&self, update: Bytes) {
        let mut feed = self.feed.lock().await;
        if let Ok(Update::Message(message)) = Update::decode(&update)
            && let Some(slot) = message.slot()
        {
            feed.archive.take(message);
            feed.window.push_back((slot, update.clone()));
            while feed
                .window
                .pop_front_if(|(oldest, _)| {
                    oldest.saturating_add(self.behaviour.replay_slots) <= slot
                })
                .is_some()
            {}
        }
        for subscriber in &feed.subscribers {
            _ = subscriber.send(update.clone()).await;
        }
        feed.subscribers.retain(|subscriber| !subscriber.is_closed());
    }

    /// Pings every subscriber.
    pub async fn ping(&self) {
        self.publish(&super::update(UpdateOneof::Ping(proto::SubscribeUpdatePing {}))).await;
    }

    /// Ends every subscription, and publishes `missed` before anyone can subscribe again.
    pub async fn interrupt(&self, missed: &[proto::SubscribeUpdate]) {
        let subscribers = std::mem::take(&mut self.feed.lock().await.subscribers);
        for update in missed {
            self.publish(update).await;
        }
        drop(subscribers);
    }

    /// The reply to a JSON-RPC request.
    pub async fn answer(&self, request: &Value) -> Value {
        self.has_client.send_replace(true);
        self.feed.lock().await.archive.reply(request)
    }

    /// Waits for the first subscription or call.
    pub async fn first_client(&self) {
        _ = self.has_client.subscribe().wait_for(|has_client| *has_client).await;
    }

    /// The subscriptions that have been accepted.
    pub fn sessions(&self) -> watch::Receiver<Vec<Session>> {
        self.sessions.subscribe()
    }

    async fn route(self, request: http::Request<Body>) -> http::Response<Body> {
        let mut grpc = tonic::server::Grpc::new(BytesCodec);
        if self.behaviour.compresses {
            grpc = grpc.send_compressed(CompressionEncoding::Zstd);
        }
        match request.uri().path() {
            SUBSCRIBE => {
                grpc.streaming(service_fn(|request| self.clone().subscribe(request)), request).await
            }
            REPLAY_INFO => grpc.unary(service_fn(|_| self.clone().replay_info()), request).await,
            path if path.starts_with("/geyser.") => {
                Status::unimplemented("the simulator serves only subscriptions").into_http()
            }
            _ => {
                let body = request.into_body().collect().await.unwrap_or_default().to_bytes();
                let reply = self.answer(&serde_json::from_slice(&body).unwrap_or_default()).await;
                let mut response = http::Response::new(Body::new(reply.to_string()));
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                response
            }
        }
    }

    async fn replay_info(self) -> Result<Response<Bytes>, Status> {
        let first_available = self.feed.lock().await.window.front().map(|(slot, _)| *slot);
        Ok(Response::new(
            proto::SubscribeReplayInfoResponse { first_available }.encode_to_vec().into(),
        ))
    }

    async fn subscribe(
        self,
        request: Request<Streaming<Bytes>>,
    ) -> Result<Response<Updates>, Status> {
        let (metadata, _, requests) = request.into_parts();
        let mut requests = requests
            .filter_map(async |bytes| proto::SubscribeRequest::decode(bytes.ok()?).ok())
            .boxed();
        let first = requests.next().await.ok_or_else(|| Status::invalid_argument("no request"))?;

        if self.behaviour.refuses_unfiltered && subscription::is_unfiltered(&first) {
            return Err(Status::invalid_argument("subscribing to all transactions is not allowed"));
        }
        let mut feed = self.feed.lock().await;
        let from_slot = first.from_slot.filter(|_| !self.behaviour.ignores_replay);
        let replayed: Vec<Bytes> = match (from_slot, feed.window.front()) {
            (None, _) => Vec::new(),
            (Some(_), _) if self.behaviour.replay_slots == 0 => {
                return Err(Status::internal("from_slot is not supported"));
            }
            (Some(from), Some(&(oldest, _))) if from < oldest => {
                let refusal =
                    format!("broadcast from {from} is not available, last available: {oldest}");
                return Err(Status::out_of_range(refusal));
            }
            (Some(from), _) => feed
                .window
                .iter()
                .filter(|entry| entry.0 >= from)
                .map(|entry| entry.1.clone())
                .collect(),
        };
        let (sender, live) = mpsc::channel(QUEUED_UPDATES);
        feed.subscribers.push(sender);
        self.has_client.send_replace(true);
        let (sessions, id) = (self.sessions.clone(), self.sessions.borrow().len());
        sessions.send_modify(|sessions| {
            sessions.push(Session { metadata, requests: vec![first.clone()] })
        });
        tokio::spawn(async move {
            while let Some(request) = requests.next().await {
                sessions.send_modify(|sessions| sessions[id].requests.push(request));
            }
        });
        let updates = futures::stream::iter(replayed).chain(ReceiverStream::new(live));
        let selected = updates
            .flat_map(move |update| futures::stream::iter(subscription::select(&first, &update)));
        Ok(Response::new(selected.map(Ok).boxed()))
    }
}
