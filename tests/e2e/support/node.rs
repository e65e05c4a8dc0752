//! A JSON-RPC node whose answers a test can spoil.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use slotflow_sources::simulator::{Behaviour, Endpoint, SimulatedBlock};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use yellowstone_grpc_proto::prelude::SlotStatus;

/// What to send in place of the right answer.
pub enum Spoiled {
    /// A status, and header lines.
    Http(u16, &'static str),
    Error(i64, &'static str),
    Result(Value),
}

type Spoiler = Box<dyn FnMut(&str, Option<u64>) -> Option<Spoiled> + Send>;

#[derive(Clone)]
pub struct Node {
    pub url: String,
    archive: Endpoint,
    spoiler: Arc<Mutex<Spoiler>>,
    calls: Arc<Mutex<Vec<(Instant, Value)>>>,
}

impl Node {
    /// Its URL has a key in it, as a provider's does.
    pub async fn start(blocks: &[SimulatedBlock]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let node = Self {
            url: format!(
                "http://{}/v2/hush-path?api-key=hush-query",
                listener.local_addr().unwrap()
            ),
            archive: Endpoint::new(Behaviour::default()),
            spoiler: Arc::new(Mutex::new(Box::new(|_, _| None))),
            calls: Arc::default(),
        };
        node.finalize(blocks).await;
        let server = node.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(server.clone().serve(BufReader::new(socket)));
            }
        });
        node
    }

    pub async fn finalize(&self, blocks: &[SimulatedBlock]) {
        for block in blocks {
            for update in
                block.contents().into_iter().chain([block.status(SlotStatus::SlotFinalized)])
            {
                self.archive.publish(&update).await;
            }
        }
    }

    /// `spoiler` is given each call's method and slot.
    pub fn spoil(
        &self,
        spoiler: impl FnMut(&str, Option<u64>) -> Option<Spoiled> + Send + 'static,
    ) {
        *self.spoiler.lock().unwrap() = Box::new(spoiler);
    }

    /// An entry under `sources`, with more of its keys.
    pub fn source(&self, more: &str) -> String {
        format!("  node: {{rpc: '{}', {more}}}\n", self.url)
    }

    /// When each call came, and what it was.
    pub fn calls(&self) -> Vec<(Instant, Value)> {
        self.calls.lock().unwrap().clone()
    }

    async fn serve(self, mut socket: BufReader<TcpStream>) -> Option<()> {
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                socket.read_line(&mut head).await.ok().filter(|&len| len > 0)?;
            }
            assert!(head.starts_with("POST /v2/hush-path?api-key=hush-query "), "{head}");
            let mut body = vec![
                0;
                head.lines()
                    .find_map(|line| line.strip_prefix("content-length: "))?
                    .parse()
                    .ok()?
            ];
            socket.read_exact(&mut body).await.ok()?;
            let call: Value = serde_json::from_slice(&body).unwrap();
            self.calls.lock().unwrap().push((Instant::now(), call.clone()));
            let spoiled =
                self.spoiler.lock().unwrap()(call["method"].as_str()?, call["params"][0].as_u64());
            let (status, headers, reply) = match spoiled {
                None => (200, "", self.archive.answer(&call).await),
                Some(Spoiled::Http(status, headers)) => (status, headers, json!("no")),
                Some(Spoiled::Error(code, message)) => {
                    (200, "", json!({"id": 1, "error": {"code": code, "message": message}}))
                }
                Some(Spoiled::Result(result)) => (200, "", json!({"id": 1, "result": result})),
            };
            let body = super::gzip(reply.to_string());
            let head = format!(
                "HTTP/1.1 {status} -\r\n{headers}content-encoding: gzip\r\ncontent-length: {}\r\n\r\n",
                body.len()
            );
            socket.write_all(&[head.as_bytes(), &body].concat()).await.ok()?;
        }
    }
}
