//! The `Match` operator: holds the subscriptions, and addresses a payload to each that matches.

use std::sync::Arc;

use metrics::{Counter, counter, gauge};
use slotflow_chain::ChainEvent;
use slotflow_operators::decode::Decoders;
use slotflow_operators::live::{Feeds, Payload, Post, Recent, Watchlists};
use tokio::sync::watch;

use super::{Change, ConnectionId, Input, Outgoing, Outlet, Receipt, Subscription};

/// What `Match` hands to `Deliver`.
#[derive(Clone)]
pub(super) enum Routed {
    Connect(ConnectionId, Arc<dyn Outlet>),
    Send(ConnectionId, Outgoing),
    Flush(ConnectionId, Receipt),
    Disconnect(ConnectionId),
}

struct SourceCounters {
    transactions: Counter,
    blocks: Counter,
    malformed: Counter,
}

pub(super) struct Matcher {
    feeds: Feeds<(ConnectionId, Subscription)>,
    sources: Vec<SourceCounters>,
    recent: Recent,
    tip: watch::Sender<Arc<Recent>>,
}

fn post_to(routed: &mut Vec<Routed>) -> impl Post<(ConnectionId, Subscription)> {
    |(connection, subscription): (ConnectionId, Subscription), payload: &Payload, cause: u64| {
        let outgoing =
            Outgoing { subscription: Some(subscription), payload: payload.clone(), cause };
        routed.push(Routed::Send(connection, outgoing));
    }
}

impl Matcher {
    pub(super) fn new(
        sources: Vec<String>,
        decoders: &Decoders,
        watchlists: &Watchlists,
        tip: watch::Sender<Arc<Recent>>,
    ) -> Self {
        // Registered now, so that they show as zero before anything has happened.
        counter!("spray_unparsed_transaction_errors_total").increment(0);
        for name in
            ["spray_active_subscriptions", "spray_last_block", "spray_last_block_timestamp_seconds"]
        {
            gauge!(name).set(0.0);
        }
        let counters = |source: String| SourceCounters {
            transactions: counter!("spray_transactions_published_total", "source" => source.clone()),
            blocks: counter!("spray_blocks_published_total", "source" => source.clone()),
            malformed: counter!("spray_mapping_errors_total", "source" => source),
        };
        let sources = sources.into_iter().map(counters).collect();
        Self { feeds: Feeds::new(decoders, watchlists), sources, recent: Recent::default(), tip }
    }

    pub(super) fn take(&mut self, input: Input, routed: &mut Vec<Routed>) {
        match input {
            Input::Chain(events) => self.events(events, routed),
            Input::Connect(connection, outlet) => routed.push(Routed::Connect(connection, outlet)),
            Input::Disconnect(connection) => routed.push(Routed::Disconnect(connection)),
            Input::Request { connection, changes, reply } => {
                for change in changes {
                    match change {
                        Change::Subscribe(id, query) => {
                            self.feeds.subscribe(id.feed, (connection, id), query)
                        }
                        Change::Unsubscribe(id) => {
                            self.feeds.unsubscribe(id.feed, (connection, id))
                        }
                    }
                }
                gauge!("spray_active_subscriptions").set(self.feeds.subscriptions() as f64);
                let reply = reply.map(|payload| Outgoing { subscription: None, payload, cause: 0 });
                routed.extend(reply.map(|reply| Routed::Send(connection, reply)));
            }
            Input::Flush(connection, receipt) => routed.push(Routed::Flush(connection, receipt)),
            Input::Join { key, query, joint, receipt } => {
                if self.feeds.join(key.1.feed, key, query, &joint, &mut post_to(routed)) {
                    gauge!("spray_active_subscriptions").set(self.feeds.subscriptions() as f64);
                    _ = receipt.try_send(());
                }
            }
            Input::Stop => {}
        }
    }

    fn events(&mut self, events: Vec<ChainEvent>, routed: &mut Vec<Routed>) {
        let (mut post, mut has_moved) = (post_to(routed), false);
        for event in events {
            has_moved |= self.recent.event(&event);
            match (self.feeds.event(&event, &mut post), event) {
                (Ok(()), ChainEvent::Seen { source, .. }) => {
                    self.sources[source].transactions.increment(1)
                }
                (Err(why), ChainEvent::Seen { slot, transaction, source }) => {
                    self.sources[source].malformed.increment(1);
                    tracing::warn!(slot, index = transaction.index, "malformed transaction: {why}");
                }
                (_, ChainEvent::Closed { header, source }) => {
                    self.sources[source].blocks.increment(1);
                    gauge!("spray_last_block").set(header.slot as f64);
                    gauge!("spray_last_block_timestamp_seconds")
                        .set(header.time.unwrap_or(0) as f64);
                }
                _ => {}
            }
        }
        self.feeds.settle(&mut post);
        if has_moved {
            self.tip.send_replace(Arc::new(self.recent.clone()));
        }
    }
}
