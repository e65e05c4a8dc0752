//! `viewSubscribe`: a view's rows, and then what each slot changes in them.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use slotflow_chain::Commitment;
use slotflow_dataflow::live::{Outgoing, Outlet};
use slotflow_query::views::CandleRead;
use slotflow_query::{Engine, QueryError};

use super::candles;
use super::outbox::Outbox;
use super::rpc::{NOTIFICATION_RESULT, NOTIFICATION_TAIL};
use crate::follow::{Following, Step, as_texts, with_diffs};
use crate::http::write_rows;

pub(super) const NOTIFICATION_HEAD: &str =
    r#"{"jsonrpc":"2.0","method":"viewNotification","params":{"subscription":"#;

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
    following: Following,
    chart: Option<CandleRead>,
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
        if chart.is_some() && (name != candles::VIEW || !filter.is_empty() || after.is_some()) {
            return Err("options: `chart` is for `candles`, without `filter` or `after`".into());
        }
        let following = Following::new(engine, name, commitment, filter, after)?;
        let chart =
            chart.map(|given| candles::newest(engine, as_texts(given).into_iter().collect()));
        let chart = chart.transpose().map_err(|why| format!("options: chart: {why}"))?;
        Ok(Self { following, chart })
    }

    /// Sends notifications until something fails.
    pub(super) async fn serve(
        self,
        id: u64,
        engine: Arc<Engine>,
        outbox: Arc<Outbox>,
    ) -> Result<(), QueryError> {
        let send = |payload: &[u8]| {
            let head = format!("{NOTIFICATION_HEAD}{id}{NOTIFICATION_RESULT}");
            let payload = [head.as_bytes(), payload, NOTIFICATION_TAIL.as_bytes()].concat().into();
            outbox.deliver(&mut vec![Outgoing { subscription: None, payload, cause: id }]);
        };
        match &self.chart {
            Some(read) => candles::follow(read, self.following.commitment, &engine, send).await,
            None => {
                self.following.run(&engine, |step| ready(payload(step).map(|it| send(&it)))).await
            }
        }
    }
}

fn payload((head, rows): Step) -> Result<Vec<u8>, QueryError> {
    let mut payload = head.to_string().into_bytes();
    if let Some((rows, diffs)) = rows {
        let rows = diffs.map_or(Ok(rows.clone()), |diffs| with_diffs(&rows, diffs))?;
        payload.splice(payload.len() - 1.., *br#","rows":"#);
        payload = write_rows(payload, &[rows])?;
        payload.push(b'}');
    }
    Ok(payload)
}
