//! The latest changes of a view, or of the tables, for subscribers to take at their own pace.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Int8Array, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use datafusion::common::Result;
use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::Mutex;
use slotflow_chain::rows::conform;
use slotflow_chain::tables::BlockRows;
use slotflow_chain::{Commitment, Slot};
use slotflow_operators::groups::Codec;
use tokio::sync::{OnceCell, watch};
use tokio::task::block_in_place;

use super::conditions::select;
use super::steps::carried;
use super::{Failures, Followed, Follower, Layer, View};
use crate::{Engine, QueryError};

const MOST_DELTAS: usize = 1024;

/// What changed.
pub enum Changes {
    /// Layers that come, with 1, or go, with -1.
    Groups(Vec<(Arc<Layer>, i64)>),
    /// The same for a block.
    Block(Arc<BlockRows>, i64),
    /// The view has no answer now, for this reason.
    Failure(String),
}

/// One step at one commitment.
pub struct Delta {
    commitment: Commitment,
    slot: Option<Slot>,
    changes: Changes,
    /// Worked out by the first subscriber that needs them.
    rows: OnceCell<(RecordBatch, Int8Array)>,
}

#[derive(Default)]
struct Ring {
    deltas: VecDeque<Arc<Delta>>,
    first: u64,
    bytes: usize,
    /// Until it is, there is no cursor to go on from, and so nothing is kept once it is announced.
    is_followed: bool,
}

/// See the module's documentation. Deltas are numbered from 0, and the oldest are dropped.
pub struct Feed {
    /// Tells its numbers from those of any other feed, in this process or another.
    pub id: u64,
    most_bytes: usize,
    ring: Mutex<Ring>,
    /// How many deltas readers may take, or `None` once it has ended.
    announced: watch::Sender<Option<u64>>,
}

impl Delta {
    /// Changes that bring a commitment to `slot`.
    pub fn new(commitment: Commitment, slot: Option<Slot>, changes: Changes) -> Self {
        Self { commitment, slot, changes, rows: OnceCell::new() }
    }

    fn bytes(&self) -> usize {
        match &self.changes {
            Changes::Groups(layers) => layers.iter().map(|(layer, _)| layer.bytes()).sum(),
            Changes::Block(rows, _) => rows.size(),
            Changes::Failure(_) => 0,
        }
    }
}

impl Feed {
    /// One that keeps changes up to this size.
    pub fn new(most_bytes: usize) -> Arc<Self> {
        let announced = watch::Sender::new(Some(0));
        Arc::new(Self { id: rand::random(), most_bytes, ring: Mutex::default(), announced })
    }

    /// Adds a delta, which nobody can take until it is announced.
    pub fn push(&self, delta: Delta) {
        let announced = self.announced.borrow().unwrap_or(0);
        let ring = &mut *self.ring.lock();
        ring.bytes += delta.bytes();
        ring.deltas.push_back(delta.into());
        while ring.deltas.len() > MOST_DELTAS
            || (!ring.is_followed && ring.first < announced)
            || (ring.bytes > self.most_bytes && ring.deltas.len() > Commitment::ALL.len())
        {
            ring.bytes -= ring.deltas.pop_front().map_or(0, |oldest| oldest.bytes());
            ring.first += 1;
        }
    }

    /// Drops all deltas, and counts one more that was never kept.
    pub fn skip(&self) {
        let ring = &mut *self.ring.lock();
        (ring.first, ring.bytes) = (ring.first + ring.deltas.len() as u64 + 1, 0);
        ring.deltas.clear();
    }

    /// Has it keep its deltas from now on.
    pub(crate) fn follow(&self) {
        self.ring.lock().is_followed = true;
    }

    /// How many deltas there have been.
    pub fn count(&self) -> u64 {
        let ring = self.ring.lock();
        ring.first + ring.deltas.len() as u64
    }

    /// Roughly the memory that it holds.
    pub fn bytes(&self) -> usize {
        self.ring.lock().bytes / Commitment::ALL.len()
    }

    /// Lets readers take the first `count` deltas, unless it has ended.
    pub fn announce(&self, count: u64) {
        self.announced.send_if_modified(|announced| {
            announced.as_mut().is_some_and(|before| std::mem::replace(before, count) != count)
        });
    }

    /// Says that there will be no more.
    pub fn end(&self) {
        self.announced.send_replace(None);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.announced.borrow().is_some()
    }
}

impl Follower {
    /// Goes on from a delta, if it is of this feed and has not been dropped.
    pub fn resume(&mut self, feed: u64, next: u64) -> bool {
        let (first, announced) = (self.feed.ring.lock().first, *self.feed.announced.borrow());
        self.next = next;
        feed == self.feed.id && announced.is_some_and(|count| (first..=count).contains(&next))
    }

    /// Waits for the next step at its commitment. `None` says that the feed has ended or has dropped
    /// that, so that the follower must begin again.
    pub async fn step(&mut self) -> Option<Arc<Delta>> {
        let mut announced = self.feed.announced.subscribe();
        loop {
            let is_due = |count: &Option<u64>| count.is_none_or(|count| count > self.next);
            let is_open = announced.wait_for(is_due).await.is_ok_and(|count| count.is_some());
            let ring = self.feed.ring.lock();
            let at = self.next.checked_sub(ring.first).filter(|_| is_open)?;
            let delta = ring.deltas.get(at as usize)?;
            self.next += 1;
            if delta.commitment == self.commitment {
                return Some(delta.clone());
            }
        }
    }

    /// The same, with the step's slot and its changes, as rows and a 1 or a -1 for each.
    pub async fn next(
        &mut self,
        engine: &Engine,
    ) -> Result<Option<(Option<Slot>, RecordBatch, Int8Array)>, QueryError> {
        let Some(delta) = self.step().await else { return Ok(None) };
        let (rows, diffs) = match (&delta.changes, &self.followed) {
            (Changes::Block(rows, sign), &Followed::Table(table)) => {
                (rows[table].clone(), Int8Array::from_value(*sign as i8, rows[table].num_rows()))
            }
            (Changes::Groups(layers), Followed::View(view)) => {
                // A view's expressions can be slow and deep, so they are not for the threads that deliver.
                let work_out = async || {
                    let (view, layers) = (view.clone(), layers.clone());
                    engine
                        .spawn(async move { Ok(block_in_place(|| net_rows(&view, &layers))?) })
                        .await
                };
                delta.rows.get_or_try_init(work_out).await?.clone()
            }
            (Changes::Failure(why), _) => return Err(QueryError::ViewFailed(why.clone())),
            _ => return Ok(None),
        };
        let (rows, diffs) = select(&self.conditions, &rows, &diffs)?;
        Ok(Some((delta.slot, rows, diffs)))
    }
}

/// The rows that go, and then those that come. One that does both is left out.
fn net_rows(view: &View, layers: &[(Arc<Layer>, i64)]) -> Result<(RecordBatch, Int8Array)> {
    let (mut batches, mut copies) = (Vec::new(), Vec::new());
    for (output, part) in view.outputs.iter().filter_map(|output| Some((output, output.part()?))) {
        let each = layers
            .iter()
            .flat_map(|(layer, sign)| layer.of_part(part).iter().flat_map(|it| it.sides(*sign)));
        let rows = view.changed_rows(output, &each.collect_vec(), &mut Failures::default())?;
        copies.extend_from_slice(carried(&rows));
        batches.push(conform(&rows, &view.schema)?);
    }
    let rows = concat_batches(&view.schema, &batches)?;
    let codec =
        Codec::ascending(view.schema.fields().iter().map(|field| field.data_type().clone()))?;
    let (encoded, mut net) =
        (codec.encode(rows.columns())?, HashMap::<&[u8], (u32, i64)>::default());
    for (row, copies) in copies.into_iter().enumerate() {
        net.entry(encoded.row(row)).or_insert((row as u32, 0)).1 += copies;
    }
    let each = net.into_values().sorted_by_key(|&(row, copies)| (copies > 0, row));
    let each = each.flat_map(|(row, copies)| {
        std::iter::repeat_n((row, copies.signum() as i8), copies.unsigned_abs() as usize)
    });
    let (taken, diffs): (Vec<_>, Vec<_>) = each.unzip();
    Ok((take_record_batch(&rows, &UInt32Array::from(taken))?, diffs.into()))
}
