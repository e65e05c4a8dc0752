//! The newest candles of a market, as if they were a view.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};
use slotflow_chain::Commitment;
use slotflow_query::views::CandleRead;
use slotflow_query::{Engine, QueryError};

use crate::follow::{DIFF, RETRY};
use crate::http::{candle_read, rows_as_json};

/// The view that they are folded from.
pub(super) const VIEW: &str = "candles";
const PARAMETERS: [&str; 6] = ["pool", "token", "quote", "interval", "limit", "fill"];
const DEFAULT_LIMIT: &str = "100";
/// They are read and compared again in each slot.
const MOST: usize = 1000;

/// From the option `chart`.
pub(super) fn newest(
    engine: &Engine,
    mut given: HashMap<String, String>,
) -> Result<CandleRead, String> {
    if let Some(name) = given.keys().find(|name| !PARAMETERS.contains(&name.as_str())) {
        return Err(format!("unknown parameter {name:?}: there are {}", PARAMETERS.join(", ")));
    }
    given.entry("limit".into()).or_insert(DEFAULT_LIMIT.into());
    match candle_read(engine, given).map_err(|failure| failure.why)? {
        read if read.limit > MOST => Err(format!("`limit` can be up to {MOST}")),
        read => Ok(CandleRead { is_descending: true, ..read }),
    }
}

/// Sends a snapshot, and then changes whenever there are any, until something fails.
pub(super) async fn follow(
    read: &CandleRead,
    commitment: Commitment,
    engine: &Arc<Engine>,
    send: impl Fn(&[u8]),
) -> Result<(), QueryError> {
    let mut held: Option<Vec<Value>> = None;
    loop {
        let mut follower = engine.follower(VIEW, &[], commitment)?;
        follower.next = engine.catalog().views().get(VIEW).map_or(0, |view| view.deltas);
        let (slot, mut rows) = match engine.candles(read.clone(), commitment).await {
            Ok(answer) => (answer.slot, rows_as_json(&answer.batches)?),
            Err(QueryError::NoTrades) => {
                (engine.catalog().snapshot(commitment).extent.last(), Vec::new())
            }
            Err(QueryError::Filling) => continue,
            Err(error) => return Err(error),
        };
        rows.reverse();
        let (kind, told) = match &held {
            Some(held) => ("changes", [only_in(held, &rows, -1), only_in(&rows, held, 1)].concat()),
            None => ("snapshot", rows.clone()),
        };
        if held.replace(rows).is_none() || !told.is_empty() {
            send(json!({"type": kind, "slot": slot, "rows": told}).to_string().as_bytes());
        }
        if follower.step().await.is_none() {
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Both are in the order of their times.
fn only_in(rows: &[Value], others: &[Value], diff: i8) -> Vec<Value> {
    let is_shared = |row: &Value| {
        let found = others.binary_search_by_key(&row["time"].as_str(), |it| it["time"].as_str());
        found.is_ok_and(|at| others[at] == *row)
    };
    let mut rows: Vec<_> = rows.iter().filter(|row| !is_shared(row)).cloned().collect();
    rows.iter_mut().for_each(|row| row[DIFF] = diff.into());
    rows
}
