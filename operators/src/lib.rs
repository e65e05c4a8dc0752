//! Pure functions over the chain: matching, rendering, decoding and table building.
//!
//! Nothing here does I/O or knows of threads, sockets or stores. The dataflow calls it.

mod address_book;
pub mod decode;
mod effects;
pub mod groups;
mod json;
pub mod live;
pub mod mints;
pub mod rows;
