//! The replays and the view subscriptions of one connection, from their requests to their ends.

use std::collections::HashMap;
use std::sync::Arc;

use slotflow_chain::{Commitment, describe};
use slotflow_dataflow::live::Subscription;
use slotflow_operators::live::{Query, Span};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::replay::{Client, Failure, Outcome};

/// A subscription that does not simply follow the live feed.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) subscription: Subscription,
    pub(super) commitment: Commitment,
    pub(super) query: Arc<Query>,
    pub(super) span: Span,
    /// Otherwise it begins at the head.
    pub(super) has_start: bool,
}

/// Each is a task.
pub(super) struct Replays {
    client: Arc<Client>,
    tasks: HashMap<u64, AbortOnDropHandle<()>>,
    report: mpsc::UnboundedSender<(u64, Result<Outcome, Failure>)>,
    reports: mpsc::UnboundedReceiver<(u64, Result<Outcome, Failure>)>,
}

impl Replays {
    pub(super) fn new(client: Client) -> Self {
        let (report, reports) = mpsc::unbounded_channel();
        Self { client: Arc::new(client), tasks: HashMap::new(), report, reports }
    }

    pub(super) fn start(&mut self, request: Request) {
        let (id, client, report) =
            (request.subscription.id, self.client.clone(), self.report.clone());
        let task = tokio::spawn(async move { _ = report.send((id, client.replay(request).await)) });
        self.tasks.insert(id, AbortOnDropHandle::new(task));
    }

    pub(super) fn follow(&mut self, id: u64, request: super::views::Request) {
        let (client, report) = (self.client.clone(), self.report.clone());
        let Some(engine) = client.services.engine.clone() else { return };
        let task = tokio::spawn(async move {
            // The reply to its call goes through the live graph, and must come first.
            client.services.live.flush(client.connection).await;
            let served = request.serve(id, engine, client.outbox.clone()).await;
            _ = report.send((id, served.map(|()| Outcome::Over).map_err(Failure::from)));
        });
        self.tasks.insert(id, AbortOnDropHandle::new(task));
    }

    /// The next subscription to end by itself, with the reason if it failed.
    pub(super) async fn next_end(&mut self) -> (u64, Option<String>) {
        loop {
            let (id, outcome) = self.reports.recv().await.expect("it holds a sender");
            self.tasks.remove(&id);
            match outcome {
                Ok(Outcome::Joined) => {}
                Ok(Outcome::Over) => return (id, None),
                Err(failure) => {
                    tracing::warn!("a subscription failed: {}", describe(&failure));
                    return (id, Some(failure.to_string()));
                }
            }
        }
    }

    /// Stops those that have a task. They then neither send nor join the live feed.
    pub(super) async fn stop(&mut self, ids: Vec<u64>) {
        for id in ids {
            if let Some(task) = self.tasks.remove(&id) {
                task.abort();
                _ = task.await;
            }
        }
    }

    pub(super) async fn stop_all(&mut self) {
        self.tasks.values().for_each(AbortOnDropHandle::abort);
        futures::future::join_all(self.tasks.drain().map(|(_, task)| task)).await;
    }
}
