//! The latest blocks that a connection has spoken of, which show what fork it is on and how far.

use std::collections::VecDeque;
use std::sync::Arc;

use slotflow_chain::{BlockHeader, Slot};

use super::Ticks;
use super::gate::PATIENCE;

const MOST_HEADERS: usize = 32;

#[derive(Default)]
pub(super) struct Trail {
    /// Each with whether it is on a dead fork.
    headers: VecDeque<(Arc<BlockHeader>, bool)>,
    /// When the latest came.
    heard: Ticks,
}

impl Trail {
    /// Notes a block meta, even of a slot that is settled.
    pub(super) fn follow(
        &mut self,
        header: &Arc<BlockHeader>,
        is_dead: impl Fn(&BlockHeader) -> bool,
        now: Ticks,
    ) {
        let parent = self.headers.iter().find(|(known, _)| known.hash == header.parent_hash);
        let dead = is_dead(header) || parent.is_some_and(|(parent, dead)| *dead || is_dead(parent));
        if self.headers.len() == MOST_HEADERS {
            self.headers.pop_front();
        }
        self.headers.push_back((header.clone(), dead));
        self.heard = now;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    pub(super) fn has_parent_of(&self, child: &BlockHeader) -> bool {
        self.headers.iter().any(|(header, _)| header.hash == child.parent_hash)
    }

    pub(super) fn has_child_of(&self, parent: &BlockHeader) -> bool {
        self.headers.iter().any(|(header, _)| header.parent_hash == parent.hash)
    }

    /// Whether its last two blocks were on a dead fork. Every source has one now and then.
    pub(super) fn is_astray(&self) -> bool {
        self.headers.iter().rev().take(2).filter(|(_, dead)| *dead).count() == 2
    }

    /// Whether it is delivering the lasting chain, as far as can be told.
    pub(super) fn is_following(&self, now: Ticks) -> bool {
        !self.is_empty() && !self.is_astray() && now - self.heard <= PATIENCE
    }

    /// Whether it is delivering the lasting chain, and its latest block is below `slot`.
    pub(super) fn is_following_below(&self, slot: Slot, now: Ticks) -> bool {
        self.headers.back().is_some_and(|(header, _)| header.slot < slot) && self.is_following(now)
    }

    /// Its latest block that `is_lasting`.
    pub(super) fn highest(&self, is_lasting: impl Fn(&BlockHeader) -> bool) -> Option<Slot> {
        self.headers.iter().rfind(|(header, _)| is_lasting(header)).map(|(header, _)| header.slot)
    }
}
