//! Pure functions over the chain: matching, rendering and table building.
//!
//! Nothing here does I/O or knows of threads, sockets or stores. The dataflow calls it.

pub mod activity;
mod address_book;
pub mod live;
pub mod rows;
