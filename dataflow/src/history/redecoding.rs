//! Decodes stored history again when asked, in steps that the committer takes between its batches.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, describe};
use slotflow_query::{Engine, QueryError};
use slotflow_sinks::idls::UsedIdls;
use slotflow_sinks::{Next, Rewrite, Store, StoreError};
use tokio::task::block_in_place;

use crate::views::{Cause, Order, ViewControl};

/// Where the latest request stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Stage {
    /// The journal is being committed first.
    Waiting,
    Running,
    Done,
    Failed,
}

/// The latest request, and how far it has got.
#[derive(Debug, Clone, Serialize)]
pub struct Progress {
    /// See [`Stage`].
    pub state: Stage,
    /// The first slot that it is for.
    pub first: Option<Slot>,
    /// The last.
    pub last: Option<Slot>,
    /// Queries see the new rows of all that it has done below this slot.
    pub reached: Option<Slot>,
    /// How many blocks it has read.
    pub blocks: u64,
    /// The tables that could not be made again everywhere, for lack of the tables behind them.
    pub unchanged_tables: BTreeSet<Table>,
    /// Why it failed.
    pub error: Option<String>,
}

/// The means to ask for it, and to watch it.
#[derive(Debug, Clone, Default)]
pub struct Redecoding(Arc<Mutex<Option<Progress>>>);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Read(#[from] QueryError),
    #[error(transparent)]
    Write(#[from] StoreError),
}

impl Redecoding {
    /// Asks for these slots, or all. Returns `false` if an earlier request is under way.
    pub fn request(&self, first: Option<Slot>, last: Option<Slot>) -> bool {
        let mut progress = self.0.lock();
        let is_free =
            progress.as_ref().is_none_or(|p| matches!(p.state, Stage::Done | Stage::Failed));
        if is_free {
            let (state, unchanged_tables) = (Stage::Waiting, BTreeSet::new());
            *progress = Some(Progress {
                state,
                first,
                last,
                reached: None,
                blocks: 0,
                unchanged_tables,
                error: None,
            });
        }
        is_free
    }

    /// That of the latest request, if there has been one.
    pub fn progress(&self) -> Option<Progress> {
        self.0.lock().clone()
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|progress| progress.state == Stage::Waiting)
    }

    /// Begins on the request that is waiting. What is stored after this is decoded afresh anyway.
    pub(super) fn begin(&self, store: &Store) -> Option<Rewrite> {
        let stored = store.committed().coverage.last().unwrap_or(0);
        self.0.lock().as_mut().map(|progress| {
            progress.state = Stage::Running;
            Rewrite::new(progress.first.unwrap_or(0)..=progress.last.unwrap_or(stored).min(stored))
        })
    }

    /// Takes one step, and the rewrite too if that ends it. Returns whether there is more to do at once.
    pub(super) async fn step(
        &self,
        rewrite: &mut Option<Rewrite>,
        (store, used_idls): (&mut Store, &UsedIdls),
        engine: &Engine,
        views: &ViewControl,
    ) -> bool {
        let Some(running) = rewrite else { return false };
        let update =
            |change: &mut dyn FnMut(&mut Progress)| self.0.lock().iter_mut().for_each(change);
        let step = async {
            // The catalog has had the step before this one by now.
            update(&mut |progress| progress.reached = Some(running.reached()));
            let next = store.next_rewrite(running).await?;
            if let Next::Rows(source, slots) = &next {
                let (from, registry) = (running.reached(), engine.catalog().decoders.current());
                let mut done = engine.redecode(source.clone(), slots.clone()).await?;
                store.rewrite(running, done.last, &done.tables).await?;
                if running.reached() > from {
                    let slots = vec![(from, running.reached() - 1)].into();
                    block_in_place(|| used_idls.note(&slots, &registry.files))
                        .map_err(StoreError::Disk)?;
                }
                update(&mut |progress| {
                    progress.blocks += done.blocks;
                    progress.unchanged_tables.append(&mut done.left);
                });
            }
            Ok::<_, Failure>(next)
        };
        let mut error = match step.await {
            Ok(Next::Rows(..)) => return true,
            Ok(Next::Wait) => return false,
            outcome => outcome.err().map(|error| describe(&error)),
        };
        error.iter().for_each(|error| tracing::warn!("cannot decode history again: {error}"));
        views.ask(|done| Order::Refill(Cause::Redecoding, done)).await;
        update(&mut |progress| {
            progress.state = if error.is_some() { Stage::Failed } else { Stage::Done };
            progress.error = error.take();
        });
        *rewrite = None;
        false
    }
}
