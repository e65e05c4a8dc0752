//! The engine's work for views: compiling them, reading history for them, and reading them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use datafusion::common::DataFusionError;
use itertools::Itertools;
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;
use slotflow_chain::{Commitment, Slot};

use crate::scan::external;
use crate::views::{
    CANDLE_VIEWS, CandleRead, Condition, Defined, Finding, Followed, Follower, Status, Tables,
    View, ViewRead, define,
};
use crate::{Answer, Engine, QueryError, Running, Snapshot};

/// A view has little to fill after a crash, so a read waits this long for it.
const PATIENCE: Duration = Duration::from_secs(15);
const BLOCKS_AT_ONCE: usize = 64;

impl Snapshot {
    /// The end of `slots` that has about as many blocks as are read at once.
    async fn last_few(
        &self,
        slots: RangeInclusive<Slot>,
    ) -> Result<RangeInclusive<Slot>, QueryError> {
        let ((lowest, last), mut span) = (slots.into_inner(), BLOCKS_AT_ONCE as Slot);
        loop {
            let tried = lowest.max(last.saturating_sub(span - 1))..=last;
            let stored = self.read_stored(Table::Blocks, tried.clone(), None, &[0]).await?;
            let held =
                self.held().map(|block| block.header().slot).filter(|slot| tried.contains(slot));
            let blocks = stored.iter().flat_map(slotflow_chain::rows::slots).copied().chain(held);
            match blocks.k_largest(BLOCKS_AT_ONCE + 1).collect_vec()[..] {
                ref found @ [.., beyond] if found.len() > BLOCKS_AT_ONCE => {
                    return Ok(last.min(beyond + 1)..=last);
                }
                ref found if found.len() >= BLOCKS_AT_ONCE / 4 || *tried.start() == lowest => {
                    return Ok(tried);
                }
                _ => span = span.saturating_mul(4),
            }
        }
    }

    fn answer(&self, rows: RecordBatch, cursor: Option<String>) -> Answer {
        let (slot, first, gaps) = (self.extent.last(), self.extent.first(), self.extent.gaps());
        Answer { slot, first, gaps, schema: rows.schema(), batches: vec![rows], cursor }
    }
}

impl Engine {
    /// Compiles a set of views, from their names and SQL.
    pub fn define(&self, views: BTreeMap<String, String>) -> Running<Defined> {
        let keep = self.catalog().keep.clone();
        self.spawn(async move { Ok(define(views, keep).await) })
    }

    /// The columns that a view reads, in the last few blocks of `slots` as they are
    /// finalized now, and the slots that those account for.
    pub fn read_tables(
        &self,
        view: Arc<View>,
        slots: RangeInclusive<Slot>,
    ) -> Running<(RangeInclusive<Slot>, Tables)> {
        let snapshot = self.catalog().snapshot(Commitment::Finalized);
        self.spawn(async move {
            let slots = snapshot.last_few(slots).await?;
            let held = snapshot.held().filter(|block| slots.contains(&block.header().slot));
            let held: Vec<_> = held.map(|block| block.rows()).try_collect().map_err(external)?;
            let mut tables = Tables::new();
            for (&table, columns) in &view.reads {
                let schema = table.schema().project(columns)?.into();
                let stored = snapshot.read_stored(table, slots.clone(), None, columns).await?;
                let stored = stored.iter().map(|rows| conform(rows, &schema));
                let all: Vec<_> = stored
                    .chain(held.iter().map(|rows| rows[table].project(columns)))
                    .try_collect()?;
                tables.insert(table, concat_batches(&schema, &all)?);
            }
            Ok((slots, tables))
        })
    }

    /// A snapshot in which these views are not catching up, unless that takes too long.
    pub(crate) async fn filled(
        &self,
        names: &[impl AsRef<str>],
        commitment: Commitment,
    ) -> Snapshot {
        let (mut changed, deadline) =
            (self.catalog().changed.subscribe(), tokio::time::Instant::now() + PATIENCE);
        loop {
            let snapshot = self.catalog().snapshot(commitment);
            let mut views = names.iter().filter_map(|name| snapshot.views.get(name.as_ref()));
            if !views.any(|view| view.status.is_catching_up())
                || tokio::time::timeout_at(deadline, changed.changed()).await.is_err()
                || tokio::time::Instant::now() >= deadline
            {
                return snapshot;
            }
        }
    }

    /// Reads a view.
    pub fn view(
        self: &Arc<Self>,
        name: String,
        read: ViewRead,
        commitment: Commitment,
    ) -> Running<Answer> {
        let page = async |snapshot: Snapshot, name: String, read: ViewRead| {
            let (rows, cursor) = snapshot.view(&name)?.read(&read).await?;
            Ok(snapshot.answer(rows, cursor.map(hex::encode)))
        };
        let (engine, snapshot) = (self.clone(), self.catalog().snapshot(commitment));
        if snapshot.view(&name).is_ok_and(|view| view.is_quick(&read)) {
            return Box::pin(page(snapshot, name, read));
        }
        self.limited(
            async move { page(engine.filled(&[&name], commitment).await, name, read).await },
        )
    }

    /// Compares a view with its SQL, for as long as that takes. It waits while the view is making headway.
    pub fn check_view(self: &Arc<Self>, name: String) -> Running<Finding> {
        let engine = self.clone();
        self.spawn(async move {
            let mut before = None;
            loop {
                let snapshot = engine.filled(&[&name], Commitment::Finalized).await;
                let status = snapshot.views.get(&name).map(|view| view.status.clone());
                match snapshot.view(&name) {
                    Err(QueryError::Filling) if status != before => before = status,
                    Err(QueryError::ViewFailed(why)) if status != Some(Status::Live) => {
                        return Err(DataFusionError::Execution(why).into());
                    }
                    view => return view?.check(&engine.planner, snapshot).await,
                }
            }
        })
    }

    /// Reads candles.
    pub fn candles(self: &Arc<Self>, read: CandleRead, commitment: Commitment) -> Running<Answer> {
        let engine = self.clone();
        self.limited(async move {
            let snapshot = engine.filled(&CANDLE_VIEWS, commitment).await;
            let (rows, next) = snapshot.candles(&read, &engine.folds).await?;
            Ok(snapshot.answer(rows, next.map(|time| time.to_string())))
        })
    }

    /// The means to follow a view or a table, which must yet be given a place to begin.
    pub fn follower(
        &self,
        name: &str,
        filters: &[(String, String)],
        commitment: Commitment,
    ) -> Result<Follower, QueryError> {
        let catalog = self.catalog();
        let table =
            Table::ALL.into_iter().find(|&table| table.name() == name && catalog.keep.has(table));
        let (followed, feed, schema) = match (table, catalog.views().get(name)) {
            (Some(table), _) => {
                (Followed::Table(table), catalog.table_feed().clone(), table.schema())
            }
            (_, Some(it)) => {
                (Followed::View(it.view.clone()), it.feed.clone(), it.view.schema.clone())
            }
            _ => return Err(QueryError::NoSuchView(name.into())),
        };
        let conditions =
            filters.iter().map(|(key, text)| Condition::parse(&schema, key, text)).try_collect()?;
        feed.follow();
        Ok(Follower { followed, feed, commitment, conditions, next: 0 })
    }

    /// Has a follower begin now, and gives the slot and the rows that it begins from. A table's are none.
    pub fn snapshot_for(
        &self,
        mut follower: Follower,
        filters: Vec<(String, String)>,
    ) -> Running<(Follower, Option<Slot>, RecordBatch)> {
        let snapshot = self.catalog().snapshot(follower.commitment);
        self.spawn(async move {
            let rows;
            (follower.next, rows) = match &follower.followed {
                Followed::Table(table) => {
                    (snapshot.table_deltas, RecordBatch::new_empty(table.schema()))
                }
                Followed::View(view) => {
                    let at = snapshot.view(&view.name)?;
                    let published = snapshot
                        .views
                        .get(&view.name)
                        .filter(|it| it.feed.id == follower.feed.id && it.feed.is_open());
                    let deltas = published.ok_or(QueryError::Filling)?.deltas;
                    (deltas, at.read(&ViewRead { filters, ..ViewRead::default() }).await?.0)
                }
            };
            Ok((follower, snapshot.extent.last(), rows))
        })
    }
}
