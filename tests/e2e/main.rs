//! The real binary, driven from outside, against real gRPC, WebSocket and ClickHouse.
//!
//! These are one test binary because each would otherwise link everything. `tests/run` starts the
//! services that they need. "Promise N" refers to the list in `docs/architecture.md`.

mod commands;
mod config;
mod crash;
mod damage;
mod dialect;
mod files;
mod filter;
mod forks;
mod formats;
mod geyser;
mod history;
mod keep;
mod live;
mod mainnet;
mod parquet;
mod protocol;
mod replay;
mod rpc;
mod sql;
mod stream;
mod support;
mod upkeep;
