//! A Geyser endpoint over real gRPC, which sends its subscribers whatever it is given.
//!
//! It has a real server's ways: zstd, pings, and replay of a limited window with the same
//! refusals. It does not filter, and it waits for a slow subscriber rather than dropping it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use prost::Message as _;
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

use crate::geyser::Update;
use crate::geyser::codec::BytesCodec;
use crate::geyser::endpoint::SUBSCRIBE;

const REPLAY_INFO: &str = "/geyser.Geyser/SubscribeReplayInfo";
const QUEUED_UPDATES: usize = 1024;

type Updates = futures::stream::BoxStream<'static, Result<Bytes, Status>>;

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
    window: VecDeque<(Slot, Bytes)>,
}

/// See the module's documentation.
#[derive(Clone)]
pub struct Endpoint {
    feed: Arc<Mutex<Feed>>,
    sessions: watch::Sender<Vec<Session>>,
    replay_slots: Slot,
    compressed: bool,
}

impl Endpoint {
    /// An endpoint that can replay the last `replay_slots` slots, or none if that is 0.
    pub fn new(replay_slots: Slot, compressed: bool) -> Self {
        Self { feed: Arc::default(), sessions: watch::Sender::default(), replay_slots, compressed }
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
            feed.window.push_back((slot, update.clone()));
            while feed
                .window
                .pop_front_if(|(oldest, _)| oldest.saturating_add(self.replay_slots) <= slot)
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

    /// The subscriptions that have been accepted.
    pub fn sessions(&self) -> watch::Receiver<Vec<Session>> {
        self.sessions.subscribe()
    }

    async fn route(self, request: http::Request<Body>) -> http::Response<Body> {
        let mut grpc = tonic::server::Grpc::new(BytesCodec);
        if self.compressed {
            grpc = grpc.send_compressed(CompressionEncoding::Zstd);
        }
        match request.uri().path() {
            SUBSCRIBE => {
                grpc.streaming(service_fn(|request| self.clone().subscribe(request)), request).await
            }
            REPLAY_INFO => grpc.unary(service_fn(|_| self.clone().replay_info()), request).await,
            _ => Status::unimplemented("the simulator serves only subscriptions").into_http(),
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

        let mut feed = self.feed.lock().await;
        let replayed: Vec<Bytes> = match (first.from_slot, feed.window.front()) {
            (None, _) => Vec::new(),
            (Some(_), _) if self.replay_slots == 0 => {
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
        let (sessions, id) = (self.sessions.clone(), self.sessions.borrow().len());
        sessions.send_modify(|sessions| sessions.push(Session { metadata, requests: vec![first] }));
        tokio::spawn(async move {
            while let Some(request) = requests.next().await {
                sessions.send_modify(|sessions| sessions[id].requests.push(request));
            }
        });
        Ok(Response::new(
            futures::stream::iter(replayed).chain(ReceiverStream::new(live)).map(Ok).boxed(),
        ))
    }
}
