//! slotflow's command line, config and wiring, for its own binary and for yours.
//!
//! A program of your own is all of slotflow, with [`Decoder`]s and [`Sink`]s built in.
//! `examples/` has one of each.

mod capture;
mod check;
mod cli;
mod config;
mod etl;
mod idls;
mod redecode;
mod repair;
mod server;
mod simulate;
mod sql;
mod storage;
mod tokens;
mod verify;
mod verify_views;

use std::process::ExitCode;
use std::sync::Arc;

pub use arrow;
pub use slotflow_chain::addresses::address;
pub use slotflow_chain::tables::{BlockRows, Table};
pub use slotflow_chain::{Address, BlockHeader, base58};
pub use slotflow_operators::decode::{Args, Decoded, Decoder, Fit};
pub use slotflow_sinks::{Sink, SinkError};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// What a program adds to slotflow.
#[derive(Default)]
pub struct Plugins {
    decoders: Vec<Arc<dyn Decoder>>,
    sinks: Vec<Box<dyn Sink>>,
}

impl Plugins {
    /// Adds a decoder.
    pub fn decoder(mut self, decoder: impl Decoder + 'static) -> Self {
        self.decoders.push(Arc::new(decoder));
        self
    }

    /// Adds a sink.
    pub fn sink(mut self, sink: impl Sink + 'static) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    /// Runs the command that the process was started with.
    pub fn main(self) -> ExitCode {
        cli::main(self)
    }
}
