//! Every subscription, of every kind, and the one entry point that serves them.

use std::hash::Hash;
use std::sync::Arc;

use slotflow_chain::transaction::Malformed;
use slotflow_chain::{ChainEvent, Commitment};

use super::query::Query;
use super::replay::Joint;
use super::router::{Post, Router};
use super::stream::Stream;
use super::watchlists::Watchlists;
use crate::decode::Decoders;

/// What a subscription follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Feed {
    /// The early view, by spray's rules.
    Spray,
    /// The exact view at a commitment.
    Stream(Commitment),
}

/// Matches the chain against subscriptions, each named by a key `K` of the caller's choosing.
pub struct Feeds<K> {
    spray: Router<K>,
    streams: [Stream<K>; Commitment::ALL.len()],
}

impl<K: Copy + Eq + Hash> Feeds<K> {
    /// Feeds without subscriptions.
    pub fn new(decoders: &Decoders, watchlists: &Watchlists) -> Self {
        let router = || Router::new(decoders.clone(), watchlists.clone());
        Self { spray: router(), streams: Commitment::ALL.map(|level| Stream::new(level, router())) }
    }

    /// Starts a subscription under a key that is not in use.
    pub fn subscribe(&mut self, feed: Feed, key: K, query: Arc<Query>) {
        match feed {
            Feed::Spray => self.spray.subscribe(key, query),
            Feed::Stream(commitment) => self.streams[commitment as usize].subscribe(key, query),
        }
    }

    /// Takes over a stream from its replay, unless the feed has moved on. Returns whether it did.
    pub fn join(
        &mut self,
        feed: Feed,
        key: K,
        query: Arc<Query>,
        joint: &Joint,
        post: &mut impl Post<K>,
    ) -> bool {
        matches!(feed, Feed::Stream(level) if self.streams[level as usize].join(key, query, joint, post))
    }

    /// Ends a subscription, if there is one.
    pub fn unsubscribe(&mut self, feed: Feed, key: K) {
        match feed {
            Feed::Spray => self.spray.unsubscribe(key),
            Feed::Stream(commitment) => self.streams[commitment as usize].unsubscribe(key),
        }
    }

    /// How many subscriptions there are.
    pub fn subscriptions(&self) -> usize {
        self.spray.subscriptions() + self.streams.iter().map(Stream::subscriptions).sum::<usize>()
    }

    /// Posts what follows from an event. It fails if that is a transaction, a spray subscription may
    /// have wanted it, and it is malformed; such subscriptions have been told so.
    pub fn event(&mut self, event: &ChainEvent, post: &mut impl Post<K>) -> Result<(), Malformed> {
        self.streams.iter_mut().for_each(|stream| stream.event(event, post));
        match event {
            ChainEvent::Seen { slot, transaction, .. } => {
                return self.spray.transaction(*slot, transaction, None, post);
            }
            ChainEvent::Closed { header, .. } => self.spray.block(header, None, post),
            _ => {}
        }
        Ok(())
    }

    /// Posts what was held back in case more events came. Call it after each run of them.
    pub fn settle(&mut self, post: &mut impl Post<K>) {
        self.streams.iter_mut().for_each(|stream| stream.settle(post));
    }
}
