//! The index of signatures and accounts, as a table in the order of its keys.

use std::ops::RangeInclusive;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::DataType::{UInt32, UInt64};
use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::TryStreamExt;
use futures::future::try_join_all;
use itertools::Itertools;
use slotflow_chain::Slot;
use slotflow_chain::mentions::{EVERY, Key, Lead, Position, key_of};
use slotflow_chain::rows::{Cells, slots, tx_indexes};
use tokio::task::block_in_place;

use super::schema::{ATTEMPT, MENTIONS};
use super::{ClickHouseError, ClickHouseStore, Reader, arrow_stream};
use crate::store::Blocks;

/// Up to this many keys have a query each, which reads in order and stops early.
const FEW_KEYS: usize = 4;
/// More are read together, in this many slots at first, and then in that many times more each time.
const WINDOWS: (Slot, Slot) = (64, 16);

static COLUMNS: LazyLock<SchemaRef> = LazyLock::new(|| {
    let columns = [
        ("slot", UInt64),
        ("tx_index", UInt32),
        ("received", UInt32),
        ("key", UInt64),
        (ATTEMPT, UInt64),
    ];
    Arc::new(Schema::new(columns.map(|(name, kind)| Field::new(name, kind, false)).to_vec()))
});

impl ClickHouseStore {
    pub(super) async fn insert_mentions(
        &self,
        blocks: &Blocks,
        attempt: u64,
    ) -> Result<(), ClickHouseError> {
        if blocks.is_empty() {
            return Ok(());
        }
        let batches = blocks.iter().map(|(entry, rows)| {
            let all = rows.mentions().all();
            let columns: [ArrayRef; 5] = [
                Arc::new(UInt64Array::from_value(entry.header.slot, all.len())),
                Arc::new(UInt32Array::from_iter_values(all.iter().map(|it| it.1))),
                Arc::new(UInt32Array::from_iter_values(all.iter().map(|it| it.2))),
                Arc::new(UInt64Array::from_iter_values(all.iter().map(|it| it.0))),
                Arc::new(UInt64Array::from_value(attempt, all.len())),
            ];
            RecordBatch::try_new(COLUMNS.clone(), columns.into())
        });
        self.send(MENTIONS, block_in_place(|| arrow_stream(&COLUMNS, batches))?).await
    }
}

impl Reader {
    /// Each of some slots that the index has transactions of, with their number.
    pub async fn indexed(
        self: &Arc<Self>,
        slots: &RangeInclusive<Slot>,
    ) -> Result<Vec<RecordBatch>, ClickHouseError> {
        let (Self { database, condition, .. }, key) = (&**self, key_of(EVERY));
        let sql = format!(
            "SELECT slot, toUInt32(uniqExact(tx_index)) FROM `{database}`.{MENTIONS} \
             WHERE ({condition}) AND key = {key} AND slot BETWEEN {} AND {} GROUP BY slot",
            slots.start(),
            slots.end(),
        );
        self.clone().select(&sql, Arc::new(COLUMNS.project(&[0, 1])?), None)?.try_collect().await
    }

    /// The first `most` transactions among some positions that may mention any of `keys`, each with
    /// the most instructions that one of them receives, which must be at least `least`.
    pub async fn leads(
        self: &Arc<Self>,
        keys: &[Key],
        within: RangeInclusive<Position>,
        descending: bool,
        (most, least): (usize, u32),
    ) -> Result<Vec<Lead>, ClickHouseError> {
        let ((mut first, mut last), mut leads) = (within.into_inner(), Vec::new());
        let mut size = if keys.len() > FEW_KEYS { WINDOWS.0 } else { Slot::MAX };
        loop {
            let window = match descending {
                true => first.max((last.0.saturating_sub(size), 0))..=last,
                false => first..=last.min((first.0.saturating_add(size), u32::MAX)),
            };
            let (is_last, limits) = (window == (first..=last), (most - leads.len(), least));
            leads.extend(self.leads_at_once(keys, window.clone(), descending, limits).await?);
            match descending {
                _ if is_last || leads.len() >= most => return Ok(leads),
                true => last = (window.start().0 - 1, u32::MAX),
                false => first = (window.end().0 + 1, 0),
            }
            size = size.saturating_mul(WINDOWS.1);
        }
    }

    async fn leads_at_once(
        self: &Arc<Self>,
        keys: &[Key],
        within: RangeInclusive<Position>,
        descending: bool,
        (most, least): (usize, u32),
    ) -> Result<Vec<Lead>, ClickHouseError> {
        let Self { database, condition, .. } = &**self;
        let (first @ (first_slot, _), last @ (last_slot, _)) = within.into_inner();
        let from = format!(
            "FROM `{database}`.{MENTIONS} WHERE ({condition}) AND slot BETWEEN {first_slot} AND {last_slot} \
             AND (slot, tx_index) BETWEEN {first:?} AND {last:?} AND received >= {least}"
        );
        let way = if descending { "DESC" } else { "ASC" };
        let order = format!("slot {way}, tx_index {way} LIMIT {most}");
        // A block that was topped up can have a transaction twice.
        let of_one = |key: &Key| {
            format!(
                "SELECT DISTINCT ON (slot, tx_index) slot, tx_index, received {from} AND key = {key} ORDER BY key {way}, {order}"
            )
        };
        let queries = match keys.len() {
            ..=FEW_KEYS => keys.iter().map(of_one).collect(),
            _ => vec![format!(
                "SELECT slot, tx_index, max(received) {from} AND key IN {keys:?} GROUP BY 1, 2 ORDER BY {order}"
            )],
        };
        let columns = Arc::new(COLUMNS.project(&[0, 1, 2])?);
        let fetch = async |sql: &String| -> Result<Vec<RecordBatch>, ClickHouseError> {
            self.clone().select(sql, columns.clone(), None)?.try_collect().await
        };
        let answers = try_join_all(queries.iter().map(fetch).collect_vec()).await?;
        let mut leads = Vec::new();
        for rows in answers.iter().flatten() {
            let positions = slots(rows).iter().copied().zip(tx_indexes(rows).iter().copied());
            let received = Cells(&rows["received"]);
            leads.extend(positions.zip((0..rows.num_rows()).flat_map(|row| received.u32(row))));
        }
        leads.sort_unstable_by_key(|&(position, received)| (position, !received));
        leads.dedup_by_key(|lead| lead.0);
        if descending {
            leads.reverse();
        }
        leads.truncate(most);
        Ok(leads)
    }
}
