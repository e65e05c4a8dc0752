//! Live subscriptions: the query format, matching, and the JSON that subscribers receive.
//!
//! Work is shared at three levels, so that cost follows the matches and not the subscribers. An
//! inverted index finds the few queries that could match. Equal queries are evaluated once. Queries
//! that select the same items and fields of a transaction share one rendered payload.

mod addresses;
mod arguments;
mod cursor;
mod feeds;
mod filter;
mod index;
mod query;
mod recent;
mod render;
mod replay;
mod router;
mod select;
mod sightings;
mod stream;
mod subject;
mod watchlists;

pub use arguments::compare;
pub use cursor::Cursor;
pub use feeds::{Feed, Feeds};
pub use query::{MAX_REQUESTS, Query, QueryError};
pub use recent::Recent;
pub use replay::{Joint, OffChain, Replay, Span};
pub use router::{Payload, Post};
pub use sightings::{Sighting, Sightings};
pub use watchlists::{Edit, Lists, WatchlistError, Watchlists, read_addresses};
