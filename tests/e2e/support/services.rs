//! The server's peers: a Geyser endpoint and ClickHouse.

use std::ops::Deref;

use slotflow_sources::simulator::{Behaviour, Endpoint, SimulatedBlock};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tonic::transport::Server;
use yellowstone_grpc_proto::prelude::SubscribeUpdate;

use super::PATIENCE;

pub struct Geyser {
    endpoint: Endpoint,
    pub port: u16,
}

impl Deref for Geyser {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Geyser {
    pub async fn start() -> Self {
        Self::behaving(Behaviour { replay_slots: 1000, ..Behaviour::default() }).await
    }

    pub async fn behaving(behaviour: Behaviour) -> Self {
        Self::serve(behaviour, Server::builder()).await
    }

    pub async fn serve(behaviour: Behaviour, server: Server) -> Self {
        let endpoint = Endpoint::new(behaviour);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(endpoint.clone().serve(server, listener));
        Self { endpoint, port }
    }

    /// The config for reading it.
    pub fn source(&self) -> String {
        format!("sources:\n  main:\n    url: http://127.0.0.1:{}\n", self.port)
    }

    /// Waits until it has accepted this many subscriptions in all.
    pub async fn subscribed(&self, count: usize) {
        timeout(PATIENCE, self.sessions().wait_for(|sessions| sessions.len() >= count))
            .await
            .unwrap()
            .unwrap();
    }

    pub async fn send(&self, updates: impl IntoIterator<Item = SubscribeUpdate>) {
        self.subscribed(1).await;
        for update in updates {
            self.publish(&update).await;
        }
    }

    /// Sends each block in order, and finalizes it.
    pub async fn finalize(&self, blocks: &[SimulatedBlock]) {
        self.send(super::updates(blocks)).await;
    }
}

/// A database of its own in the ClickHouse that `tests/run` starts.
pub struct ClickHouse {
    pub url: String,
    pub database: String,
}

impl ClickHouse {
    pub fn new() -> Self {
        let url = std::env::var("SLOTFLOW_TEST_CLICKHOUSE")
            .expect("this test needs ClickHouse: run it with tests/run");
        Self { url, database: format!("test_{}", rand::random::<u64>()) }
    }

    /// The config for storing in it, by way of `url`.
    pub fn store(&self, url: &str) -> String {
        format!("store:\n  clickhouse: {{url: '{url}', database: {}}}\n", self.database)
    }

    /// Runs a statement in which `DB` is the database.
    pub async fn query(&self, sql: &str) -> String {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let response =
            client.post(&self.url).body(sql.replace("DB", &self.database)).send().await.unwrap();
        assert!(response.status().is_success(), "{}", response.text().await.unwrap());
        response.text().await.unwrap().trim().to_owned()
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Backend {
    Parquet,
    ClickHouse,
}

impl Backend {
    pub const BOTH: [Self; 2] = [Self::Parquet, Self::ClickHouse];

    /// The config for a new, empty store.
    pub fn store(self) -> String {
        match self {
            Self::Parquet => String::new(),
            Self::ClickHouse => {
                let clickhouse = ClickHouse::new();
                clickhouse.store(&clickhouse.url)
            }
        }
    }
}
