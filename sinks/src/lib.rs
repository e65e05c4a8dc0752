//! Where finalized blocks are kept: the journal, and a store in Parquet or ClickHouse.
//!
//! A block goes to the journal at once and to the store in a later batch. Nothing here knows of
//! forks, sources or SQL.

pub mod clickhouse;
pub mod copy;
mod durable;
pub mod export;
pub mod files;
pub mod idls;
pub mod journal;
pub mod parquet;
pub mod redis;
mod rewrite;
mod sink;
mod space;
mod store;
pub mod text;
pub mod views;
pub mod watchlists;

pub use durable::{At, DiskError, read_json, replace, write_json};
pub use rewrite::{Next, Rewrite};
pub use sink::{Sink, SinkError};
pub use space::Disk;
pub use store::{Batch, Committed, Contents, Retention, Store, StoreError};

/// The version of all that is stored: the journal, the manifest and the tables.
pub const FORMAT: u32 = 1;
