//! The two timely graphs, each on threads of its own so that neither can stall the other.
//!
//! The [`live`] graph matches transactions against subscriptions as they arrive. The [`history`]
//! graph turns whole blocks into rows, and feeds the journal, the [`views`] and the store.
//! Neither knows which source spoke, or what protocol its output is sent in.

pub mod history;
pub mod live;
pub mod views;

use timely::WorkerConfig;

/// Workers are woken for each batch, and spinning between batches would only cost CPU.
fn worker_config() -> WorkerConfig {
    WorkerConfig::default().idle_spin(std::time::Duration::ZERO)
}

/// Stops the process if the thread that holds it panics. A graph without one of its workers
/// would go on giving answers that are stale.
struct AbortOnPanic;

impl Drop for AbortOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!("a dataflow worker panicked, so the process is stopping");
            std::process::abort();
        }
    }
}
