//! Live subscriptions: the query format, matching, and the JSON that subscribers receive.
//!
//! Work is shared at three levels, so that cost follows the matches and not the subscribers. An
//! inverted index finds the few queries that could match. Equal queries are evaluated once. Queries
//! that select the same items and fields of a transaction share one rendered payload.

mod cursor;
mod feeds;
mod filter;
mod index;
mod json;
mod query;
mod render;
mod router;
mod select;
mod stream;

pub use feeds::{Feed, Feeds};
pub use query::{MAX_REQUESTS, Query, QueryError};
pub use router::{Payload, Post};
