//! `viewSubscribe`: a view's rows, and then what each slot changes in them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Int8Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use serde::Deserialize;
use serde_json::{Value, json};
use slotflow_chain::{Commitment, Slot};
use slotflow_dataflow::live::{Outgoing, Outlet};
use slotflow_query::views::{CandleRead, Followed, Follower};
use slotflow_query::{Engine, QueryError};

use super::candles;
use super::outbox::Outbox;
use super::rpc::{NOTIFICATION_RESULT, NOTIFICATION_TAIL};
use crate::http::write_rows;

pub(super) const NOTIFICATION_HEAD: &str =
    r#"{"jsonrpc":"2.0","method":"viewNotification","params":{"subscription":"#;
pub(super) const DIFF: &str = "diff";
pub(super) const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
struct Options {
    commitment: Commitment,
    #[serde(alias = "filters")]
    filter: BTreeMap<String, Value>,
    after: Option<String>,
    chart: Option<BTreeMap<String, Value>>,
}

/// What a subscriber has asked for.
#[derive(Debug)]
pub(super) struct Request {
    name: String,
    commitment: Commitment,
    filters: Vec<(String, String)>,
    after: Option<Cursor>,
    chart: Option<CandleRead>,
}

/// A feed, the number of its next delta, and the slot that the one before brought.
#[derive(Debug, Clone, Copy)]
struct Cursor {
    feed: u64,
    next: u64,
    slot: Slot,
}

impl Cursor {
    fn parse(text: &str) -> Option<Self> {
        let numbers: Option<Vec<u64>> = text.split('-').map(|part| part.parse().ok()).collect();
        let [slot, next, feed] = numbers?.try_into().ok()?;
        Some(Self { feed, next, slot })
    }
}

impl Request {
    /// From a call's `params`. All that can be refused at once is.
    pub(super) fn new(params: &str, engine: &Engine) -> Result<Self, String> {
        let (name, options) = match serde_json::from_str::<Vec<Value>>(params)
            .unwrap_or_default()
            .as_mut_slice()
        {
            [Value::String(name), rest @ ..] if rest.len() <= 1 => {
                (name.clone(), rest.first_mut().map(Value::take))
            }
            _ => {
                return Err("params must be an array of a name and, optionally, its options".into());
            }
        };
        let options: Option<Options> =
            serde_json::from_value(options.into()).map_err(|error| format!("options: {error}"))?;
        let Options { commitment, filter, after, chart } = options.unwrap_or_default();
        let text = |(key, value): (String, Value)| {
            (key, value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        };
        let filters: Vec<_> = filter.into_iter().map(text).collect();
        let after = after
            .map(|text| Cursor::parse(&text).ok_or("options: `after` is not a cursor of a view"))
            .transpose()?;
        let follower =
            engine.follower(&name, &filters, commitment).map_err(|error| error.to_string())?;
        if matches!(follower.followed, Followed::View(view) if view.schema.index_of(DIFF).is_ok()) {
            return Err(format!("a view with a column named `{DIFF}` cannot be subscribed to"));
        }
        if chart.is_some() && (name != candles::VIEW || !filters.is_empty() || after.is_some()) {
            return Err("options: `chart` is for `candles`, without `filter` or `after`".into());
        }
        let chart =
            chart.map(|given| candles::newest(engine, given.into_iter().map(text).collect()));
        let chart = chart.transpose().map_err(|why| format!("options: chart: {why}"))?;
        Ok(Self { name, commitment, filters, after, chart })
    }

    /// Sends notifications until something fails.
    pub(super) async fn serve(
        self,
        id: u64,
        engine: Arc<Engine>,
        outbox: Arc<Outbox>,
    ) -> Result<(), QueryError> {
        let (Self { name, commitment, filters, .. }, mut cursor) = (&self, self.after);
        let send = |payload: &[u8]| {
            let head = format!("{NOTIFICATION_HEAD}{id}{NOTIFICATION_RESULT}");
            let payload = [head.as_bytes(), payload, NOTIFICATION_TAIL.as_bytes()].concat().into();
            outbox.deliver(&mut vec![Outgoing { subscription: None, payload, cause: id }]);
        };
        if let Some(read) = &self.chart {
            return candles::follow(read, *commitment, &engine, send).await;
        }
        loop {
            let mut follower = engine.follower(name, filters, *commitment)?;
            if !cursor.is_some_and(|cursor| follower.resume(cursor.feed, cursor.next)) {
                let (slot, rows);
                (follower, slot, rows) = match engine.snapshot_for(follower, filters.clone()).await
                {
                    Err(QueryError::Filling) => {
                        tokio::time::sleep(RETRY).await;
                        continue;
                    }
                    begun => begun?,
                };
                if let (Followed::Table(_), Some(cursor)) = (&follower.followed, cursor) {
                    let gap = json!({"type": "gap", "first": cursor.slot + 1, "last": slot});
                    send(gap.to_string().as_bytes());
                }
                send(&payload("snapshot", slot, &rows, &follower, &mut cursor)?);
            }
            while let Some((slot, rows, diffs)) = follower.next(&engine).await? {
                send(&payload(
                    "changes",
                    slot,
                    &with_diffs(&rows, diffs)?,
                    &follower,
                    &mut cursor,
                )?);
                tokio::task::yield_now().await;
            }
        }
    }
}

fn with_diffs(rows: &RecordBatch, diffs: Int8Array) -> Result<RecordBatch, QueryError> {
    let fields =
        [&rows.schema().fields()[..], &[Field::new(DIFF, DataType::Int8, false).into()]].concat();
    Ok(RecordBatch::try_new(
        Schema::new(fields).into(),
        [rows.columns(), &[Arc::new(diffs)]].concat(),
    )?)
}

/// Also moves the cursor on.
fn payload(
    kind: &str,
    slot: Option<Slot>,
    rows: &RecordBatch,
    follower: &Follower,
    cursor: &mut Option<Cursor>,
) -> Result<Vec<u8>, QueryError> {
    let Cursor { feed, next, slot: reached } = *cursor.insert(Cursor {
        feed: follower.feed.id,
        next: follower.next,
        slot: slot.unwrap_or(0),
    });
    let head = format!(
        r#"{{"type":"{kind}","slot":{},"cursor":"{reached}-{next}-{feed}","rows":"#,
        json!(slot)
    );
    let mut payload = write_rows(head.into_bytes(), std::slice::from_ref(rows))?;
    payload.push(b'}');
    Ok(payload)
}
