//! Views: what their SQL compiles to, and reading them. The dataflow keeps them current.
//!
//! A view is a list of [`Part`]s, each of which has groups, and some [`Branch`]es that make its rows
//! from those. A leaf is fed by blocks, and every other part by the parts before it.

mod branch;
mod candles;
mod check;
mod compile;
mod conditions;
mod cutoff;
mod define;
mod feed;
mod folding;
mod functions;
mod groups;
mod joins;
mod page;
mod provider;
mod ranks;
mod read;
mod steps;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
use serde::{Deserialize, Serialize};
use slotflow_chain::tables::Table;
use slotflow_chain::{Commitment, Slot};
use slotflow_operators::groups::{Codec, Reducer};

pub use self::branch::{Branch, Origin, Tables, Update};
pub(crate) use self::candles::CANDLE_VIEWS;
pub use self::candles::{CandleRead, Gaps, Market};
pub use self::check::Finding;
pub use self::conditions::{Comparison, Condition};
pub use self::cutoff::Cutoff;
pub use self::define::{Defined, DefinitionError, built_in, define};
pub use self::feed::{Changes, Delta, Feed};
pub(crate) use self::folding::Folds;
pub(crate) use self::groups::after;
pub use self::groups::{Change, Groups, Layer, keys_of};
pub use self::page::ViewRead;
pub(crate) use self::provider::{Listing, ViewTable};
pub(crate) use self::read::ViewAt;
pub use self::steps::Failures;

/// Each view by its name.
pub type Views = BTreeMap<String, Arc<Published>>;

/// See the module's documentation.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct View {
    pub name: String,
    pub sql: String,
    /// Groups that were made under another identity are not this view's.
    pub identity: String,
    pub schema: SchemaRef,
    /// Their positions are the first byte of their groups' keys.
    pub parts: Vec<Part>,
    pub outputs: Vec<Branch>,
    /// The columns that its leaves read, in ascending order.
    pub reads: BTreeMap<Table, Vec<usize>>,
    /// Whether it joins tables, and so needs all of a block's tables at once.
    pub joins_tables: bool,
    /// Its `ORDER BY`, as far as that is in its columns.
    pub(crate) order: Vec<(usize, SortOptions)>,
    /// What it was compiled from.
    plan: LogicalPlan,
}

/// Something that has groups.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Part {
    /// Only ever adds. With a cutoff, its keys begin with a time, and leave when that is too old.
    Leaf { inputs: Vec<Branch>, reducer: Reducer, cutoff: Option<Cutoff> },
    /// The groups of a leaf with a cutoff, merged over their times.
    Window { leaf: usize, reducer: Reducer },
    /// Over rows that come and go.
    Merge { inputs: Vec<Branch>, reducer: Reducer },
    /// Each side gives the key and then its row. A result has the two rows as its key and state.
    Join { sides: [Vec<Branch>; 2], key: Codec, rows: [Codec; 2], keeps_left: bool },
}

/// What is known of a view as a whole, as of some block.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Totals {
    /// The highest block time, in Unix milliseconds.
    pub time: Option<i64>,
    /// How many rows it has.
    pub rows: i64,
    /// The rows that its leaves and its outputs could not work out.
    pub failures: Failures,
    /// The same for each leaf with a cutoff, until the time of the newest has left the window.
    pub window_failures: BTreeMap<usize, (i64, Failures)>,
    /// The same for the parts between, which are worked out again at each start.
    #[serde(skip)]
    pub inner_failures: Failures,
    /// How often, in this run, blocks have come that were older than `time`.
    #[serde(skip)]
    pub revisions: u64,
}

impl Totals {
    /// Why its SQL has no answer, if it has none.
    pub fn error(&self) -> Option<String> {
        let in_windows = self.window_failures.values().map(|(_, failures)| failures);
        let mut all = [&self.failures, &self.inner_failures].into_iter().chain(in_windows);
        let Failures { rows, cause } = all.find(|each| each.rows > 0)?;
        Some(format!("{cause} (in {rows} of the rows that it is made from)"))
    }
}

/// Whether a view can be read.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Status {
    Filling {
        slots_done: Slot,
        slots_left: Slot,
    },
    Live,
    /// It has yet to work out so many blocks that queries have.
    Behind {
        blocks: u64,
    },
    Stopped(String),
}

impl Status {
    /// Whether it has no answer yet, and is on its way to one.
    pub fn is_catching_up(&self) -> bool {
        matches!(self, Self::Filling { .. } | Self::Behind { .. })
    }
}

/// A view at all three commitments.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Published {
    pub view: Arc<View>,
    pub status: Status,
    /// Those that are finalized, once it has been live.
    pub groups: Option<Groups>,
    pub finalized: Totals,
    /// What each recent block changed, and the totals after it.
    pub recent: Vec<(Arc<Layer>, Totals)>,
    /// Roughly, in bytes.
    pub memory: usize,
    pub feed: Arc<Feed>,
    /// How many of the feed's deltas it reflects.
    pub deltas: u64,
    /// History is changing under it, and it will then fill again.
    pub is_doubted: bool,
}

impl std::fmt::Debug for Published {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.view.name)
    }
}

impl Published {
    /// One that has nothing to read.
    pub fn empty(view: Arc<View>, status: Status, feed: Arc<Feed>) -> Self {
        let (finalized, recent, memory, deltas, is_doubted) = Default::default();
        Self { view, status, groups: None, finalized, recent, memory, feed, deltas, is_doubted }
    }

    /// Its totals with so many of the recent blocks.
    pub fn totals(&self, recent: usize) -> &Totals {
        self.recent.iter().take(recent).next_back().map_or(&self.finalized, |(_, totals)| totals)
    }
}

/// What a subscriber can follow.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Followed {
    View(Arc<View>),
    Table(Table),
}

/// Where a subscriber is in a feed.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Follower {
    pub followed: Followed,
    pub feed: Arc<Feed>,
    pub commitment: Commitment,
    pub conditions: Vec<Condition>,
    /// The number of the next delta.
    pub next: u64,
}
