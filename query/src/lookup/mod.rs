//! Reads for an API that asks several things of one snapshot: transactions by way of the index,
//! rows of views, and SQL. The first two need no planning.

mod transactions;
mod walk;

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use itertools::Itertools;
use slotflow_chain::rows::Row;
use slotflow_chain::{Commitment, Slot, SlotSet};

pub(crate) use self::transactions::Headings;
pub use self::transactions::{Columns, Heading, Stored, Transactions};
pub use self::walk::Walk;
use crate::engine::TIME_LIMIT;
use crate::views::Condition;
use crate::{Directory, Engine, QueryError, Running, Snapshot};

/// See the module's documentation.
pub struct Lookup {
    engine: Arc<Engine>,
    /// What it reads.
    pub snapshot: Arc<Snapshot>,
}

impl Engine {
    /// Runs `work` within the limits of a query, on a snapshot in which `views` are filled.
    pub fn look_up<T: Send + 'static, F: Future<Output = T> + Send>(
        self: &Arc<Self>,
        commitment: Commitment,
        views: &'static [&'static str],
        work: impl FnOnce(Lookup) -> F + Send + 'static,
    ) -> Running<T> {
        let engine = self.clone();
        self.limited(async move {
            let snapshot = engine.filled(views, commitment).await.into();
            Ok(work(Lookup { engine, snapshot }).await)
        })
    }
}

impl Lookup {
    /// What is known of tokens from outside history.
    pub fn directory(&self) -> &Directory {
        &self.snapshot.directory
    }

    /// The slots that the store itself accounts for.
    pub fn stored_slots(&self) -> SlotSet {
        self.snapshot.committed.coverage.slots()
    }

    /// Runs a query.
    pub fn sql(&self, sql: String) -> Running<Vec<RecordBatch>> {
        self.engine.rows_within(TIME_LIMIT, sql, self.snapshot.clone())
    }

    /// The rows of a view that meet some filters, in the order of its groups, as they are asked for.
    pub fn view(
        &self,
        name: &str,
        filters: &[(&str, &str)],
    ) -> Result<impl Iterator<Item = Result<RecordBatch, QueryError>> + Send + use<>, QueryError>
    {
        let at = self.snapshot.view(name)?;
        let parse = |(key, text): &(&str, &str)| Condition::parse(&at.view.schema, key, text);
        let rows = at.batches(0, filters.iter().map(parse).try_collect()?)?;
        Ok(rows.map(|rows| Ok(rows?)))
    }

    /// The slots that are not known to be before the first of these Unix seconds, or after the last.
    pub async fn slots_between(
        &self,
        first: Option<i64>,
        last: Option<i64>,
    ) -> Result<RangeInclusive<Slot>, QueryError> {
        let nearest = async |time: Option<i64>, side: &str, way: &str| {
            let Some(time) = time else { return Ok(None) };
            let sql = format!(
                "SELECT slot FROM blocks WHERE block_time {side} to_timestamp_seconds({time}) \
                 ORDER BY slot {way} LIMIT 1"
            );
            let rows = self.sql(sql).await?;
            Ok::<_, QueryError>(rows.iter().flat_map(Row::all).find_map(|row| row.u64("slot")))
        };
        let first = nearest(first, "<", "DESC").await?.map_or(0, |slot| slot.saturating_add(1));
        Ok(match nearest(last, ">", "ASC").await?.map(|slot| slot.checked_sub(1)) {
            None => first..=Slot::MAX,
            Some(last) => last.map_or(RangeInclusive::new(1, 0), |last| first..=last),
        })
    }
}
