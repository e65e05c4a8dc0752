//! Runs a question's SQL, and reads its rows.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use slotflow_chain::Slot;
use slotflow_sinks::Contents;

use super::question::PERCENTS;
use super::rollups::Survey;
use super::{Filters, Group, Grouping, Metric, Record, Rows, sql};
use crate::engine::QUERY_SECONDS;
use crate::{Engine, QueryError, Snapshot};

/// The means to ask about some records.
pub(super) struct Store<'s> {
    pub(super) engine: &'s Engine,
    pub(super) snapshot: &'s Arc<Snapshot>,
    pub(super) filters: &'s Filters,
    pub(super) survey: Option<&'s Survey>,
    pub(super) time_limit: Duration,
    /// For the metrics.
    pub(super) purpose: &'static str,
}

#[derive(Deserialize)]
struct InSlot {
    slot: Slot,
}

#[derive(Deserialize)]
struct Logged {
    slot: Slot,
    tx_index: u32,
    failure_log: Option<String>,
}

/// A row, whose sums can have more digits than `serde_json`'s numbers.
#[derive(Deserialize)]
struct Columns(HashMap<String, Box<RawValue>>);

impl Columns {
    fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, QueryError> {
        let value = self.0.get(name).map(|text| serde_json::from_str(text.get()));
        value.transpose().map_err(|_| QueryError::Overflow)
    }
}

impl Store<'_> {
    async fn select<T: DeserializeOwned>(&self, sql: String) -> Result<Vec<T>, QueryError> {
        let start = Instant::now();
        let batches = self.engine.rows_within(self.time_limit, sql, self.snapshot.clone()).await;
        metrics::histogram!(QUERY_SECONDS, "query_type" => self.purpose).record(start.elapsed());
        let mut json = arrow::json::ArrayWriter::new(Vec::new());
        batches?.iter().try_for_each(|batch| json.write(batch))?;
        json.finish()?;
        serde_json::from_slice(&json.into_inner()).map_err(|_| QueryError::Crashed)
    }

    pub(super) async fn groups(&self, grouping: &Grouping) -> Result<Vec<Group>, QueryError> {
        let group = |row: &Columns| {
            let texts: Vec<Option<String>> =
                sql::TEXTS.iter().map(|name| row.get(name)).collect::<Result<_, _>>()?;
            let (texts, time) = ([0, 1, 2].map(|at| texts[at].as_deref()), row.get("time")?);
            let mut group = Group {
                keys: grouping.by.iter().map(|by| by.key(texts, time)).collect(),
                error: row.get("error")?,
                records: row.get("records")?.unwrap_or(0),
                transactions: row.get("transactions")?.unwrap_or(0),
                spreads: Default::default(),
            };
            for metric in grouping.metrics.iter().map(|&metric| sql::part_of(metric)) {
                let (name, spreads) = (&metric.to_string(), &mut group.spreads);
                match metric {
                    Metric::Sum(it) => spreads[it as usize].sum = row.get(name)?.unwrap_or(0),
                    Metric::Min(it) => spreads[it as usize].least = row.get(name)?,
                    Metric::Max(it) => spreads[it as usize].most = row.get(name)?,
                    Metric::Percentile(percent, it) => {
                        let position = PERCENTS.partition_point(|&own| own < percent);
                        spreads[it as usize].percentiles[position] = row.get(name)?;
                    }
                    _ => {}
                }
            }
            Ok(group)
        };
        let rows = self.select(sql::groups(self.filters, grouping, self.survey)).await?;
        rows.iter().map(group).collect()
    }

    pub(super) async fn rows(&self, rows: &Rows) -> Result<Vec<Record>, QueryError> {
        // Sorting reads every column of far more rows than it gives, but for Parquet's by slot.
        let is_parquet = matches!(self.snapshot.committed.contents, Contents::Parquet(_));
        let mut slots = None;
        if self.filters.signatures.is_empty() && !(is_parquet && rows.by.is_none()) {
            let found = self.select::<InSlot>(sql::slots(self.filters, rows, self.survey)).await?;
            let of_cursors = rows.between.iter().flatten().map(|place| place.1);
            slots = Some(found.iter().map(|row| row.slot).chain(of_cursors).collect());
        }
        let mut records: Vec<Record> =
            self.select(sql::rows(self.filters, rows, self.survey, slots)).await?;
        if rows.with_logs {
            let logs = self.select::<Logged>(sql::logs(&records)).await?.into_iter();
            let logs: HashMap<_, _> =
                logs.map(|it| ((it.slot, it.tx_index), it.failure_log)).collect();
            for record in &mut records {
                record.failure_log = logs.get(&(record.slot, record.tx_index)).cloned().flatten();
            }
        }
        Ok(records)
    }
}
