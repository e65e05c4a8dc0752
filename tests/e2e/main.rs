//! The real binary, driven from outside, against real gRPC, WebSocket and ClickHouse.
//!
//! These are one test binary because each would otherwise link everything. `tests/run` starts the
//! services that they need. "Promise N" refers to the list in `docs/architecture.md`.

mod access;
mod account_pages;
mod account_routes;
mod account_state;
mod analytics;
mod analytics_pages;
mod analytics_rest;
mod candles;
mod client;
mod commands;
mod config;
mod crash;
mod damage;
mod decoding;
mod dialect;
mod etl;
mod etl_rpc;
mod export_jobs;
mod exports;
mod files;
mod filter;
mod flight;
mod forks;
mod formats;
mod geyser;
mod graphql;
mod history;
mod idls;
mod keep;
mod live;
mod mainnet;
mod mainnet_decoded;
mod parquet;
mod plugins;
mod protocol;
mod redecode;
mod replay;
mod replicas;
mod rpc;
mod sql;
mod stream;
mod support;
mod swaps;
mod tokens;
mod transfers;
mod upkeep;
mod view_chains;
mod views;
mod watchlists;
