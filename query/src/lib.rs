//! The catalog of all that can be read, and SQL over it.
//!
//! The dataflow writes to the [`Catalog`]. A reader takes a [`Snapshot`] of it, which joins the
//! store, the blocks that the store does not hold yet, and the views, at one slot of one fork.
//! Nothing here knows of HTTP or of any wire format.

pub mod analytics;
mod arguments;
pub mod audit;
mod catalog;
mod derived;
mod dialect;
mod directory;
mod engine;
mod error;
pub mod export;
mod few_groups;
mod growth;
mod history;
pub mod lookup;
mod planner;
pub mod pull;
mod pushdown;
mod redecode;
mod scan;
mod types;
mod unstored;
mod view_reads;
pub mod views;
mod wide_sum;

pub use catalog::{Catalog, Change, OtherWriter, Snapshot, StoreStatus};
pub use datafusion::common::DataFusionError as PlanError;
pub use directory::Directory;
pub use engine::{Answer, Engine, Running};
pub use error::QueryError;
pub use history::MOST_ADDRESSES;
pub use redecode::Redecoded;
pub use unstored::Unstored;
