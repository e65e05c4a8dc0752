//! Takes rows out of the ClickHouse store: the oldest for retention, and damaged ones for repair.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::Itertools;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, SlotSet};

use super::record::Record;
use super::schema::{SLOTS_PER_PARTITION, all_attempts, attempts_table};
use super::{COMMIT_TIMEOUT, ClickHouseError, ClickHouseStore};
use crate::Retention;

/// Each look costs a few queries, and a commit if anything has expired.
const RETENTION_EVERY: Duration = Duration::from_secs(5);

impl ClickHouseStore {
    /// Applies retention. Rows are hidden by a commit, and dropped once no reader can see them.
    pub(crate) async fn maintain(&mut self, retention: &Retention) -> Result<(), ClickHouseError> {
        let is_idle = *retention == Retention::default() && self.is_prepared;
        if is_idle
            || (self.is_prepared
                && self.maintained.is_some_and(|at| at.elapsed() < RETENTION_EVERY))
        {
            return Ok(());
        }
        let work = async {
            // What it finds must reach the catalog before anything is built on it.
            if !self.catch_up().await? && *retention != Retention::default() {
                self.expire(retention).await?;
                self.maintained = Some(Instant::now());
            }
            Ok(())
        };
        tokio::time::timeout(COMMIT_TIMEOUT, work).await?
    }

    async fn expire(&mut self, retention: &Retention) -> Result<(), ClickHouseError> {
        let tables = all_attempts();
        let sizes = "SELECT toUInt64(partition) AS number, sum(bytes_on_disk) FROM system.parts \
            WHERE active AND database = ? AND table IN ? GROUP BY number ORDER BY number";
        let sizes = self.client.query(sizes).bind(&self.database).bind(&tables[..]);
        let partitions: Vec<(u64, u64)> = sizes.fetch_all().await?;

        self.pins.retain(|(pin, _)| pin.strong_count() > 0);
        let kept_from = self.record.coverage.kept_from();
        let seen_from =
            self.pins.iter().map(|(_, kept_from)| *kept_from).fold(kept_from, Slot::min);
        let lowest = format!(
            "SELECT min(slot) FROM `{}`.{} WHERE slot >= {seen_from}",
            self.database,
            attempts_table(Table::Blocks)
        );
        let lowest: Slot = self.client.query_raw(&lowest).fetch_one().await?;
        let unseen = partitions
            .iter()
            .filter(|(number, _)| seen_from > 0 && *number < lowest / SLOTS_PER_PARTITION);
        for ((number, _), table) in unseen.cartesian_product(&tables).collect_vec() {
            let drop = format!("ALTER TABLE `{}`.{table} DROP PARTITION {number}", self.database);
            self.client
                .query_raw(&drop)
                .with_setting("max_partition_size_to_drop", "0")
                .execute()
                .await?;
        }

        // The partition of the newest block is always kept.
        let newest = self.record.coverage.last().unwrap_or(0) / SLOTS_PER_PARTITION;
        let (mut bytes, mut by_size) = (0, 0);
        for &(number, size) in partitions.iter().rev().filter(|(number, _)| *number <= newest) {
            bytes += size;
            if number < newest && retention.size.is_some_and(|limit| bytes > limit) {
                by_size = (number + 1) * SLOTS_PER_PARTITION;
                break;
            }
        }
        let blocks = self.reader().from(Table::Blocks);
        let is_recent = retention.age.map_or("true".into(), |age| {
            let limit =
                format!("(SELECT max(block_time) {blocks}) - INTERVAL {} SECOND", age.as_secs());
            format!("block_time >= {limit}")
        });
        let first = format!(
            "SELECT slot, toUnixTimestamp64Second(block_time) {blocks} AND slot >= {by_size} AND {is_recent} ORDER BY slot LIMIT 1"
        );
        let first: Option<(Slot, Option<i64>)> =
            self.client.query_raw(&first).fetch_optional().await?;
        let Some((first, time)) = first else { return Ok(()) };
        // A gap that follows the last old block is not known to be old.
        let last_old =
            format!("SELECT slot {blocks} AND slot < {first} ORDER BY slot DESC LIMIT 1");
        let Some(last_old) = self.client.query_raw(&last_old).fetch_optional::<Slot>().await?
        else {
            return Ok(());
        };
        let mut coverage = self.record.coverage.clone();
        coverage.expire_below(last_old + 1);
        coverage.note_time(time.map(|time| (first, time)));
        self.attempt(Record { coverage, ..self.record.clone() }, |_| Vec::new(), &[]).await
    }

    /// The rows go first. If it stops between the two, the slots are still found to be damaged.
    pub(crate) async fn discard(&mut self, slots: &SlotSet) -> Result<(), ClickHouseError> {
        self.catch_up().await?;
        let mut coverage = self.record.coverage.clone();
        for some in
            &slots.intervals().chunks(1000).into_iter().map(Itertools::collect_vec).collect_vec()
        {
            let rows = some
                .iter()
                .map(|(first, last)| format!("slot BETWEEN {first} AND {last}"))
                .join(" OR ");
            for table in all_attempts() {
                let delete = format!("ALTER TABLE `{}`.{table} DELETE WHERE {rows}", self.database);
                self.client
                    .query_raw(&delete)
                    .with_setting("mutations_sync", "2")
                    .execute()
                    .await?;
            }
            some.iter().for_each(|&(first, last)| coverage.discard(first..=last));
        }
        self.attempt(Record { coverage, ..self.record.clone() }, |_| Vec::new(), &[]).await
    }

    /// Gives later readers a pin of their own, if they see less than those before them.
    pub(super) fn repin(&mut self, kept_from: Slot) {
        let before = self.record.coverage.kept_from();
        if kept_from != before {
            self.pins.push((Arc::downgrade(&std::mem::take(&mut self.pin)), before));
        }
    }
}
