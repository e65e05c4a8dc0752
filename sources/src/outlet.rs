//! A source's line to the sequencer, and what it may know of the rest.

use std::sync::Arc;

use slotflow_chain::{Filter, SourceId};
use tokio::sync::{mpsc, oneshot, watch};

use crate::ingest::Progress;
use crate::{Message, SourceMonitor};

/// A source that is more slots than this behind another is not keeping up.
const CLOSE_BEHIND: u64 = 16;

/// The consumer has gone, and the source should end.
#[derive(Debug)]
pub(crate) struct Stopped;

pub(crate) struct Batch {
    pub(crate) source: SourceId,
    pub(crate) messages: Vec<Message>,
    /// Dropped once the progress shows these messages.
    pub(crate) _receipt: Option<oneshot::Sender<()>>,
}

pub(crate) struct Outlet {
    pub(crate) source: SourceId,
    pub(crate) batches: mpsc::Sender<Batch>,
    pub(crate) progress: watch::Receiver<Progress>,
    pub(crate) filter: Arc<Filter>,
    pub(crate) must_wait: watch::Receiver<bool>,
    pub(crate) monitor: SourceMonitor,
    /// Every source that follows the tip.
    pub(crate) all: Vec<SourceMonitor>,
    /// The sources that this one stands in for when none of them can be depended on.
    pub(crate) preferred: Vec<SourceMonitor>,
}

impl Outlet {
    pub(crate) async fn send(&self, messages: Vec<Message>) -> Result<(), Stopped> {
        for message in &messages {
            match message {
                Message::BlockMeta { header, .. } => {
                    self.monitor.update(|status| status.slot = Some(header.slot))
                }
                Message::Finalized(block) => {
                    self.monitor.update(|status| status.slot = status.slot.max(Some(block.slot())));
                    self.monitor.progressed();
                }
                _ => {}
            }
        }
        self.batches
            .send(Batch { source: self.source, messages, _receipt: None })
            .await
            .map_err(|_| Stopped)
    }

    /// The sequencer's progress once it has taken all that was sent.
    pub(crate) async fn settled_progress(&self) -> Result<Progress, Stopped> {
        let (receipt, taken) = oneshot::channel();
        let batch = Batch { source: self.source, messages: Vec::new(), _receipt: Some(receipt) };
        self.batches.send(batch).await.map_err(|_| Stopped)?;
        _ = taken.await;
        Ok(self.progress.borrow().clone())
    }

    /// Waits while history has no room. Only what no subscriber is waiting for may do this.
    pub(crate) async fn wait_for_room(&self) {
        _ = self.must_wait.clone().wait_for(|must_wait| !must_wait).await;
    }

    /// Whether no preferred source is keeping up with the chain.
    pub(crate) fn is_needed(&self) -> bool {
        let keeps_up = |source: &SourceMonitor| {
            let tip = self.all.iter().filter_map(|any| any.status().slot).max().unwrap_or(0);
            source.is_dependable()
                && source.status().slot.is_none_or(|slot| tip.saturating_sub(slot) <= CLOSE_BEHIND)
        };
        !self.preferred.iter().any(keeps_up)
    }
}
