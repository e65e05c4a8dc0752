//! The `Match` operator: holds the subscriptions, and addresses a payload to each that matches.

use std::sync::Arc;

use metrics::{Counter, counter, gauge};
use slotflow_chain::ChainEvent;
use slotflow_operators::live::{Payload, Router};

use super::{Change, ConnectionId, Input, Outgoing, Outlet, SubscriptionId};

/// What `Match` hands to `Deliver`.
#[derive(Clone)]
pub(super) enum Routed {
    Connect(ConnectionId, Arc<dyn Outlet>),
    Send(ConnectionId, Outgoing),
    Disconnect(ConnectionId),
}

struct SourceCounters {
    transactions: Counter,
    blocks: Counter,
    malformed: Counter,
}

pub(super) struct Matcher {
    router: Router<(ConnectionId, SubscriptionId)>,
    sources: Vec<SourceCounters>,
    causes: u64,
}

impl Matcher {
    pub(super) fn new(sources: Vec<String>) -> Self {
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
        Self {
            router: Router::default(),
            sources: sources.into_iter().map(counters).collect(),
            causes: 0,
        }
    }

    pub(super) fn take(&mut self, input: Input, routed: &mut Vec<Routed>) {
        match input {
            Input::Chain(events) => events.into_iter().for_each(|event| self.event(event, routed)),
            Input::Connect(connection, outlet) => routed.push(Routed::Connect(connection, outlet)),
            Input::Disconnect(connection) => routed.push(Routed::Disconnect(connection)),
            Input::Request { connection, changes, reply } => {
                for change in changes {
                    match change {
                        Change::Subscribe(id, query) => {
                            self.router.subscribe((connection, id), query)
                        }
                        Change::Unsubscribe(id) => self.router.unsubscribe((connection, id)),
                    }
                }
                gauge!("spray_active_subscriptions").set(self.router.subscriptions() as f64);
                let reply = reply.map(|payload| Outgoing {
                    subscription: None,
                    payload,
                    cause: self.causes,
                });
                routed.extend(reply.map(|reply| Routed::Send(connection, reply)));
            }
            Input::Stop => {}
        }
    }

    fn event(&mut self, event: ChainEvent, routed: &mut Vec<Routed>) {
        self.causes += 1;
        let cause = self.causes;
        let send = |(connection, id): (ConnectionId, SubscriptionId), payload: &Payload| {
            let outgoing = Outgoing { subscription: Some(id), payload: payload.clone(), cause };
            routed.push(Routed::Send(connection, outgoing));
        };
        match event {
            ChainEvent::Seen { slot, transaction, source } => {
                let counters = &self.sources[source];
                match self.router.transaction(slot, &transaction, send) {
                    Ok(()) => counters.transactions.increment(1),
                    Err(why) => {
                        counters.malformed.increment(1);
                        tracing::warn!(
                            slot,
                            index = transaction.index,
                            "malformed transaction: {why}"
                        );
                    }
                }
            }
            ChainEvent::Closed { header, source } => {
                self.router.block(&header, send);
                self.sources[source].blocks.increment(1);
                gauge!("spray_last_block").set(header.slot as f64);
                gauge!("spray_last_block_timestamp_seconds").set(header.time.unwrap_or(0) as f64);
            }
            _ => {}
        }
    }
}
