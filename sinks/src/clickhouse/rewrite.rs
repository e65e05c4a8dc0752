//! Replaces the rows of the decoded tables.
//!
//! Each of their rows carries the number of the decoding that made it, and a commit says which
//! decoding counts in which slots. So one commit swaps old rows for new, and the old are deleted
//! once no reader can see them.

use std::sync::Arc;

use arrow::array::RecordBatch;
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;

use super::schema::{DECODING, attempts_table};
use super::{COMMIT_TIMEOUT, ClickHouseError, ClickHouseStore};
use crate::{Next, Rewrite};

impl ClickHouseStore {
    pub(crate) async fn next_rewrite(
        &mut self,
        rewrite: &mut Rewrite,
    ) -> Result<Next, ClickHouseError> {
        let last = self.record.coverage.last().map(|last| last.min(rewrite.last));
        if let Some(last) = last.filter(|&last| rewrite.next <= last) {
            return Ok(Next::Rows(self.committed(), rewrite.next..=last));
        }
        if rewrite.decoding.is_none() {
            return Ok(Next::Done);
        }
        if self.pins.iter().any(|(pin, _)| pin.strong_count() > 0) {
            return Ok(Next::Wait);
        }
        for (table, _) in Table::DECODED {
            // This takes what an interrupted run left in other slots too.
            let delete = format!(
                "ALTER TABLE `{}`.{} DELETE WHERE {DECODING} < {}",
                self.database,
                attempts_table(table),
                self.record.decodings.current()
            );
            tokio::time::timeout(COMMIT_TIMEOUT, self.client.query_raw(&delete).execute())
                .await??;
        }
        Ok(Next::Done)
    }

    pub(crate) async fn rewrite(
        &mut self,
        rewrite: &mut Rewrite,
        last: Slot,
        tables: &[(Table, RecordBatch)],
    ) -> Result<(), ClickHouseError> {
        let work = async {
            // The rows were made from less than the store has, and are asked for again.
            if self.catch_up().await? {
                return Ok(());
            }
            let mut record = self.record.clone();
            let decoding = *rewrite.decoding.get_or_insert(record.decodings.highest() + 1);
            record.decodings.set(rewrite.next..=last, decoding);
            let rows = |wanted: Table| {
                tables.iter().filter(|(table, _)| *table == wanted).map(|(_, rows)| rows).collect()
            };
            self.attempt(record, rows, &[]).await?;
            if self.record.decodings.at(last) == decoding {
                rewrite.next = last + 1;
            }
            self.pins.retain(|(pin, _)| pin.strong_count() > 0);
            let before = Arc::downgrade(&std::mem::take(&mut self.pin));
            self.pins.push((before, self.record.coverage.kept_from()));
            Ok(())
        };
        tokio::time::timeout(COMMIT_TIMEOUT, work).await?
    }
}
