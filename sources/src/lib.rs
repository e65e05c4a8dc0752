//! Where the chain comes from: Geyser, RPC, files and the simulator, and the sequencer that orders them.
//!
//! Each source turns what it reads into [`Message`]s. The [`sequencer`] makes one stream of chain
//! events of them all, and [`ingest`] runs the two together. Nothing here knows who consumes it.

pub mod files;
pub mod geyser;
pub mod ingest;
mod message;
mod outlet;
pub mod rpc;
mod secrets;
pub mod sequencer;
pub mod simulator;
mod status;

pub use message::{Message, Notice, Role, Sealing};
pub use status::{Backfill, SourceMonitor, SourceState, SourceStatus};
