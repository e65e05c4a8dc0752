//! The real binary, driven from outside, against real gRPC, WebSocket and ClickHouse.
//!
//! These are one test binary because each would otherwise link everything. `tests/run` starts the
//! services that they need. "Promise N" refers to the list in `docs/architecture.md`.

mod commands;
mod config;
mod damage;
mod files;
mod filter;
mod forks;
mod geyser;
mod history;
mod live;
mod mainnet;
mod protocol;
mod rpc;
mod sql;
mod stream;
mod support;
