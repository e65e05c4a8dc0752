//! Views to test with, and the means to compare them with their SQL.

use std::collections::HashMap;

use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use super::script::{Script, bytes};
use super::{Server, Subscriber};

pub const KEY: &str = "admin_key: secret\n";
pub const COMMITMENTS: [&str; 3] = ["processed", "confirmed", "finalized"];

fn statements() -> impl Iterator<Item = &'static str> {
    let text = include_str!("../views.sql");
    text[text.find("\nSELECT").unwrap()..].split(';').map(str::trim).filter(|sql| !sql.is_empty())
}

/// The reason that each is refused for, and its SQL.
pub fn refused() -> impl Iterator<Item = (&'static str, &'static str)> {
    statements().filter_map(|sql| sql.strip_prefix('!')?.split_once('!'))
}

/// Names and SQL. The name of one that need only be near ends in `_near`.
pub fn constructs() -> Vec<(String, String)> {
    let each = statements().filter(|sql| !sql.starts_with('!')).enumerate().map(|(number, sql)| {
        let name = format!("v{number:02}{}", if sql.starts_with('~') { "_near" } else { "" });
        let refer = |sql: String, back: usize| {
            sql.replace(&format!("${back}"), &format!("views.v{:02}", number - back))
        };
        (name, (1..=number.min(9)).fold(sql.trim_start_matches('~').to_owned(), refer))
    });
    each.collect()
}

/// Aggregates over a filter or a window, some of them under a top-k or another aggregate.
pub fn generated(seed: u64, count: usize) -> Vec<(String, String)> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let tables = [
        ("transactions", ["fee_payer", "version", "success"], ["fee", "compute_units"]),
        ("transfers", ["kind", "mint", "destination_owner"], ["amount", "decimals"]),
        ("swaps", ["pool", "router", "side"], ["quote_amount", "fee"]),
    ];
    let one = |number: usize| {
        let (table, keys, values) = tables.choose(&mut random).unwrap();
        let (key, value) = (keys.choose(&mut random).unwrap(), values.choose(&mut random).unwrap());
        let calls = [
            "count(#)",
            "count(DISTINCT #)",
            "sum(#)",
            "min(#)",
            "max(#)",
            "sum(#) FILTER (WHERE tx_index % 2 = 0)",
        ];
        let call = calls.choose(&mut random).unwrap().replace('#', value);
        let filters = ["true", "slot % 3 <> 0", "block_time > now() - INTERVAL '1 second'"];
        let filter = filters.choose(&mut random).unwrap();
        let inner =
            format!("SELECT {key} AS k, {call} AS v FROM {table} WHERE {filter} GROUP BY 1");
        let sql = match random.random_range(0..5) {
            0 => format!(
                "{inner} ORDER BY v {}, k LIMIT 3",
                ["ASC", "DESC"].choose(&mut random).unwrap()
            ),
            1 => format!("SELECT count(*) AS n, max(v) AS most, sum(v) AS total FROM ({inner})"),
            2 => format!("{inner} HAVING {call} > 2"),
            3 => format!(
                "SELECT a.k, v, n FROM ({inner}) a JOIN (SELECT {key} AS k, count(*) AS n FROM {table} GROUP BY 1) b USING (k)"
            ),
            _ => inner,
        };
        (format!("w{number:02}"), sql)
    };
    (0..count).map(one).collect()
}

impl Server {
    /// Puts a view, or without SQL deletes it. Gives the status and the reply.
    pub async fn set_view(&self, name: &str, sql: Option<&str>) -> (u16, Value) {
        let method = if sql.is_some() { reqwest::Method::PUT } else { reqwest::Method::DELETE };
        let request = self.request(method, &format!("/views/{name}")).bearer_auth("secret");
        let response = request.body(sql.unwrap_or("").to_owned()).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    pub async fn put_view(&self, name: &str, sql: &str) {
        let (status, reply) = self.set_view(name, Some(sql)).await;
        assert_eq!(status, 201, "{sql}: {reply}");
    }

    /// A view's entry in the list.
    pub async fn listed(&self, name: &str) -> Value {
        let views = self.get("/views").await;
        views["views"].as_array().unwrap().iter().find(|view| view["name"] == name).cloned().into()
    }

    /// Checks a view against its SQL, in which `now()` is the newest block's time. Returns its rows.
    pub async fn assert_view(&self, name: &str, sql: &str, commitment: &str) -> Vec<Value> {
        let view = self.get(&format!("/views/{name}?commitment={commitment}")).await;
        let batch = self
            .sql(commitment, &sql.replace("now()", "(SELECT max(block_time) FROM blocks)"))
            .await;
        assert_eq!(view["slot"], batch["slot"], "{sql}: {view}");
        let [actual, expected] =
            [view, batch].map(|answer| sorted(answer["rows"].as_array().unwrap().clone()));
        let tolerance =
            if name.ends_with("_near") || name.starts_with("records_") { 0.01 } else { 1e-12 };
        let is_near = |(a, b): (&Value, &Value)| {
            a == b
                || a.as_f64()
                    .zip(b.as_f64())
                    .is_some_and(|(x, y)| b.is_f64() && (x - y).abs() <= tolerance * y.abs())
        };
        for (a, b) in actual.iter().zip(&expected) {
            let values = a.as_object().unwrap().values().zip(b.as_object().unwrap().values());
            assert!(values.into_iter().all(is_near), "{commitment}: {sql}\n{a}\nshould be\n{b}");
        }
        assert_eq!(actual.len(), expected.len(), "{commitment}: {sql}");
        actual
    }
}

pub fn sorted(mut rows: Vec<Value>) -> Vec<Value> {
    rows.sort_by_cached_key(Value::to_string);
    rows
}

/// What a subscriber holds of some views.
pub struct Mirror {
    pub client: Subscriber,
    /// For each subscription, its rows and its latest payload.
    held: HashMap<u64, (Vec<Value>, Value)>,
}

impl Mirror {
    pub async fn new(server: &Server) -> Self {
        Self { client: server.connect().await, held: HashMap::new() }
    }

    pub async fn follow(&mut self, name: &str, options: Value) -> u64 {
        let mut message = self.client.call("viewSubscribe", json!([name, options])).await;
        while message.get("id").is_none() {
            self.take(message);
            message = self.client.next().await;
        }
        message["result"].as_u64().unwrap_or_else(|| panic!("{message}"))
    }

    fn take(&mut self, mut message: Value) {
        let payload = message["params"]["result"].take();
        let (rows, latest) =
            self.held.entry(message["params"]["subscription"].as_u64().unwrap()).or_default();
        if payload["type"] == "snapshot" {
            rows.clear();
        }
        for mut row in payload["rows"].as_array().unwrap_or_else(|| panic!("{message}")).clone() {
            match row
                .as_object_mut()
                .unwrap()
                .shift_remove("diff")
                .map(|diff| diff.as_i64().unwrap())
            {
                None | Some(1) => rows.push(row),
                Some(diff) => {
                    assert_eq!(diff, -1);
                    rows.swap_remove(
                        rows.iter().position(|held| *held == row).expect("it was sent"),
                    );
                }
            }
        }
        *latest = payload;
    }

    /// Reads until a subscription has these rows at this slot. Returns its latest payload.
    pub async fn reach(&mut self, id: u64, slot: &Value, rows: &[Value]) -> Value {
        loop {
            match self.held.get(&id) {
                Some((held, latest)) if latest["slot"] == *slot && sorted(held.clone()) == rows => {
                    return latest.clone();
                }
                _ => {}
            }
            let message = self.client.next().await;
            self.take(message);
        }
    }
}

/// Adds a sale of SOL for USDC, which the simulator has none of.
pub fn sell_sol(block: &mut SimulatedBlock, lamports: u64, micro_dollars: u64) {
    let call = "raydium token dollars authority va vb a b alice";
    (Script::new().call(call, bytes![[16], [0; 16]]))
        .amount(">token a va alice", &[3], lamports)
        .amount(">token vb b authority", &[3], micro_dollars)
        .holds("va SOL authority", 0, lamports as i64)
        .holds("vb USDC authority", micro_dollars as i64, 0)
        .add_to(block);
}
