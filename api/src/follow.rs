//! Following a view or a table: its rows, and then what each slot changes in them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Int8Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde_json::{Value, json};
use slotflow_chain::{Commitment, Slot};
use slotflow_query::views::{Followed, Follower};
use slotflow_query::{Engine, QueryError};

pub(crate) const DIFF: &str = "diff";
pub(crate) const RETRY: Duration = Duration::from_millis(200);

/// What a subscriber has asked for.
#[derive(Debug)]
pub(crate) struct Following {
    name: String,
    pub(crate) commitment: Commitment,
    filters: Vec<(String, String)>,
    after: Option<Cursor>,
    /// Those of its rows.
    pub(crate) columns: SchemaRef,
}

/// One message: all but its rows as JSON, its rows, and unless they are a snapshot their diffs.
pub(crate) type Step = (Value, Option<(RecordBatch, Option<Int8Array>)>);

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

/// Each with its value as text.
pub(crate) fn as_texts(given: BTreeMap<String, Value>) -> Vec<(String, String)> {
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    given.into_iter().map(|(key, value)| (key, text(value))).collect()
}

pub(crate) fn with_diffs(rows: &RecordBatch, diffs: Int8Array) -> Result<RecordBatch, QueryError> {
    let fields =
        [&rows.schema().fields()[..], &[Field::new(DIFF, DataType::Int8, false).into()]].concat();
    Ok(RecordBatch::try_new(
        Schema::new(fields).into(),
        [rows.columns(), &[Arc::new(diffs)]].concat(),
    )?)
}

impl Following {
    /// All that can be refused at once is.
    pub(crate) fn new(
        engine: &Engine,
        name: String,
        commitment: Commitment,
        filter: BTreeMap<String, Value>,
        after: Option<String>,
    ) -> Result<Self, String> {
        let after = after
            .map(|text| Cursor::parse(&text).ok_or("options: `after` is not a cursor of a view"));
        let (after, filters) = (after.transpose()?, as_texts(filter));
        let follower =
            engine.follower(&name, &filters, commitment).map_err(|error| error.to_string())?;
        let columns = match follower.followed {
            Followed::View(view) => view.schema.clone(),
            Followed::Table(table) => table.schema(),
        };
        match columns.index_of(DIFF) {
            Ok(_) => Err(format!("a view with a column named `{DIFF}` cannot be subscribed to")),
            Err(_) => Ok(Self { name, commitment, filters, after, columns }),
        }
    }

    /// Gives `send` each step until something fails.
    pub(crate) async fn run<F: Future<Output = Result<(), QueryError>>>(
        &self,
        engine: &Arc<Engine>,
        send: impl Fn(Step) -> F,
    ) -> Result<(), QueryError> {
        let (Self { name, commitment, filters, .. }, mut cursor) = (self, self.after);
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
                    send((json!({"type": "gap", "first": cursor.slot + 1, "last": slot}), None))
                        .await?;
                }
                send((head("snapshot", slot, &follower, &mut cursor), Some((rows, None)))).await?;
            }
            while let Some((slot, rows, diffs)) = follower.next(engine).await? {
                send((head("changes", slot, &follower, &mut cursor), Some((rows, Some(diffs)))))
                    .await?;
                tokio::task::yield_now().await;
            }
        }
    }
}

/// Also moves the cursor on.
fn head(kind: &str, slot: Option<Slot>, follower: &Follower, cursor: &mut Option<Cursor>) -> Value {
    let (feed, next, reached) = (follower.feed.id, follower.next, slot.unwrap_or(0));
    *cursor = Some(Cursor { feed, next, slot: reached });
    json!({"type": kind, "slot": slot, "cursor": format!("{reached}-{next}-{feed}")})
}
