//! The server's peers: a Geyser endpoint, ClickHouse and Redis.

use std::ops::Deref;
use std::process::Stdio;

use slotflow_sinks::clickhouse::Settings;
use slotflow_sources::simulator::{Behaviour, Endpoint, SimulatedBlock};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tonic::transport::Server;
use yellowstone_grpc_proto::prelude::SubscribeUpdate;

use super::{Folder, PATIENCE, eventually};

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
        String::from_utf8(self.exchange(sql, Vec::new()).await).unwrap().trim().to_owned()
    }

    /// The same, with data after it, and with any bytes as the answer.
    pub async fn exchange(&self, sql: &str, data: Vec<u8>) -> Vec<u8> {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let body = [sql.replace("DB", &self.database).into_bytes(), data].concat();
        let response = client.post(&self.url).body(body).send().await.unwrap();
        assert!(response.status().is_success(), "{}", response.text().await.unwrap());
        response.bytes().await.unwrap().into()
    }

    pub fn settings(&self) -> Settings {
        Settings {
            url: self.url.clone(),
            database: self.database.clone(),
            user: None,
            password: None,
        }
    }
}

/// Below the ports that the system hands out, so that it is not taken while its server is down.
fn lasting_port() -> u16 {
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| rand::random_range(20_000..32_000)).find(is_free).unwrap()
}

/// A Redis that one test has to itself. Its password is `p@ss`.
pub struct Redis {
    pub port: u16,
    pub process: Child,
}

impl Redis {
    pub async fn start() -> Self {
        Self::on(lasting_port()).await
    }

    pub async fn on(port: u16) -> Self {
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--requirepass", "p@ss", "--port"]);
        let process =
            command.arg(port.to_string()).stdout(Stdio::null()).kill_on_drop(true).spawn();
        let process = process.expect("this test needs redis-server");
        eventually("Redis to start", async || TcpStream::connect(("127.0.0.1", port)).await.ok())
            .await;
        Self { port, process }
    }

    pub fn config(&self) -> String {
        format!("redis: redis://:p%40ss@127.0.0.1:{}\n", self.port)
    }
}

/// A ClickHouse server that one test has to itself, and may kill.
pub struct OwnClickHouse {
    pub database: ClickHouse,
    ports: [u16; 2],
    process: Option<Child>,
    folder: Folder,
}

impl OwnClickHouse {
    pub async fn start() -> Self {
        let ports = [(); 2].map(|()| lasting_port());
        let (folder, url) = (Folder::new(), format!("http://127.0.0.1:{}", ports[0]));
        let backups = format!(
            "<backups><allowed_path>{}</allowed_path></backups>",
            folder.path("backups").display()
        );
        folder.write("config.xml", format!("<clickhouse>{backups}</clickhouse>"));
        let mut own = Self {
            database: ClickHouse { url, database: "solana".into() },
            ports,
            process: None,
            folder,
        };
        own.restart().await;
        own
    }

    pub async fn restart(&mut self) {
        let mut command =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tools/clickhouse-server"));
        command
            .arg("--path")
            .arg(self.folder.path("data"))
            .arg("--config")
            .arg(self.folder.path("config.xml"));
        command.args([
            "--http-port",
            &self.ports[0].to_string(),
            "--tcp-port",
            &self.ports[1].to_string(),
        ]);
        self.process = Some(command.stdin(Stdio::null()).kill_on_drop(true).spawn().unwrap());
        eventually("ClickHouse to start", async || {
            TcpStream::connect(("127.0.0.1", self.ports[0])).await.ok()
        })
        .await;
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Backend {
    Parquet,
    ClickHouse,
}

impl Backend {
    pub const BOTH: [Self; 2] = [Self::Parquet, Self::ClickHouse];

    /// The config for a new, empty store. More of its keys can follow.
    pub fn store(self) -> String {
        match self {
            Self::Parquet => "store:\n  path: slotflow-data\n".into(),
            Self::ClickHouse => {
                let clickhouse = ClickHouse::new();
                clickhouse.store(&clickhouse.url)
            }
        }
    }
}
