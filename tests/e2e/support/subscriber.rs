//! A WebSocket client.

use std::collections::HashMap;

use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use super::PATIENCE;

pub struct Subscriber {
    pub socket: WebSocketStream<MaybeTlsStream<TcpStream>>,
}

impl Subscriber {
    pub async fn connect(address: &str) -> Self {
        Self {
            socket: tokio_tungstenite::connect_async(format!("ws://{address}/any/path"))
                .await
                .unwrap()
                .0,
        }
    }

    pub async fn frame(&mut self) -> Option<Message> {
        timeout(PATIENCE, self.socket.next()).await.expect("nothing came").map(Result::unwrap)
    }

    pub async fn next(&mut self) -> Value {
        serde_json::from_str(self.frame().await.unwrap().to_text().unwrap()).unwrap()
    }

    /// Sends text, and returns the next message.
    pub async fn exchange(&mut self, text: impl ToString) -> Value {
        self.socket.send(Message::text(text.to_string())).await.unwrap();
        self.next().await
    }

    pub async fn call(&mut self, method: &str, params: Value) -> Value {
        self.exchange(json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).await
    }

    pub async fn subscribe(&mut self, query: Value) -> u64 {
        let reply = self.call("spraySubscribe", json!([query])).await;
        reply["result"].as_u64().unwrap_or_else(|| panic!("{reply}"))
    }

    /// The payloads up to and including the notice of the block in `slot`.
    pub async fn until_block(&mut self, slot: u64) -> Vec<Value> {
        let mut payloads: Vec<Value> = Vec::new();
        while payloads.last().is_none_or(|last| last["type"] != "block" || last["slot"] != slot) {
            payloads.push(self.next().await["params"]["result"].take());
        }
        payloads
    }

    /// Each subscription's payloads, until `count` of them have had notice of the block in `slot`.
    pub async fn all_until_block(&mut self, count: usize, slot: u64) -> HashMap<u64, Vec<Value>> {
        let (mut payloads, mut done) = (HashMap::<u64, Vec<Value>>::new(), 0);
        while done < count {
            let mut message = self.next().await;
            assert_eq!(
                (&message["jsonrpc"], &message["method"]),
                (&json!("2.0"), &json!("sprayNotification"))
            );
            let payload = message["params"]["result"].take();
            done += usize::from(payload["type"] == "block" && payload["slot"] == slot);
            payloads
                .entry(message["params"]["subscription"].as_u64().unwrap())
                .or_default()
                .push(payload);
        }
        payloads
    }
}
