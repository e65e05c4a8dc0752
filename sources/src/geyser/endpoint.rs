//! How to reach a Geyser endpoint: TLS, tokens, compression and limits.

use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use slotflow_chain::Slot;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::codec::CompressionEncoding;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{ClientTlsConfig, Endpoint};
use tonic::{Extensions, Request, Streaming};
use yellowstone_grpc_client::{GeyserGrpcBuilder, GeyserGrpcClient};
use yellowstone_grpc_proto::prelude::SubscribeReplayInfoRequest;

use super::Break;
use super::codec::BytesCodec;
use crate::secrets::Secrets;

pub(crate) const SUBSCRIBE: &str = "/geyser.Geyser/Subscribe";
/// A block meta at the start of an epoch lists a reward for every stake account.
const LARGEST_MESSAGE: usize = 256 << 20;
/// Enough for a gigabit across an ocean.
const WINDOW_BYTES: u32 = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Why an endpoint cannot be used. The address is left out, because it can contain a key.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum EndpointError {
    #[error("the URL must look like https://host[:port] or http://host[:port]")]
    Url,
    #[error("{0} has a character that cannot be sent in a header")]
    Token(&'static str),
    #[error("cannot set up TLS")]
    Tls(#[source] Box<dyn std::error::Error + Send + Sync>),
}

/// A Geyser endpoint.
pub struct GeyserSource {
    endpoint: Endpoint,
    tokens: MetadataMap,
    pub(crate) secrets: Secrets,
    /// Connect only while no other Geyser source is delivering.
    pub standby: bool,
}

impl GeyserSource {
    /// Checks the settings, without connecting.
    pub fn new(
        url: &str,
        x_token: Option<&str>,
        x_access_token: Option<&str>,
    ) -> Result<Self, EndpointError> {
        let builder =
            GeyserGrpcClient::build_from_shared(url.to_owned()).map_err(|_| EndpointError::Url)?;
        let builder = match builder.endpoint.uri().scheme_str() {
            Some("http") => builder,
            Some("https") => builder
                .tls_config(ClientTlsConfig::new().with_native_roots())
                .map_err(|error| EndpointError::Tls(error.into()))?,
            _ => return Err(EndpointError::Url),
        };
        let GeyserGrpcBuilder { endpoint, .. } = builder
            .connect_timeout(CONNECT_TIMEOUT)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);

        let mut tokens = MetadataMap::new();
        for (header, key, token) in
            [("x-token", "x_token", x_token), ("x-access-token", "x_access_token", x_access_token)]
        {
            let Some(token) = token else { continue };
            let mut value: AsciiMetadataValue =
                token.parse().map_err(|_| EndpointError::Token(key))?;
            value.set_sensitive(true);
            tokens.insert(header, value);
        }
        let secrets = Secrets::new(endpoint.uri(), x_token.into_iter().chain(x_access_token));
        Ok(Self { endpoint, tokens, secrets, standby: false })
    }

    /// Opens the stream. The client crate would decode every update, so this goes through tonic.
    pub(super) async fn subscribe(
        &self,
        requests: mpsc::Receiver<Bytes>,
    ) -> Result<Streaming<Bytes>, Break> {
        let mut grpc = tonic::client::Grpc::new(self.endpoint.connect().await?)
            .accept_compressed(CompressionEncoding::Zstd)
            .accept_compressed(CompressionEncoding::Gzip)
            .max_decoding_message_size(LARGEST_MESSAGE);
        grpc.ready().await?;
        let request = self.request(ReceiverStream::new(requests));
        let response = grpc.streaming(request, PathAndQuery::from_static(SUBSCRIBE), BytesCodec);
        Ok(response.await?.into_inner())
    }

    /// The oldest slot that the server can replay, if it will say.
    pub(super) async fn first_replayable(&self) -> Option<Slot> {
        let mut builder = GeyserGrpcBuilder::from_shared(self.endpoint.uri().to_string()).ok()?;
        builder.endpoint = self.endpoint.clone();
        let mut client = builder.timeout(CONNECT_TIMEOUT).connect().await.ok()?;
        let reply =
            client.geyser.subscribe_replay_info(self.request(SubscribeReplayInfoRequest {}));
        reply.await.ok()?.into_inner().first_available
    }

    fn request<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.tokens.clone(), Extensions::default(), message)
    }
}
