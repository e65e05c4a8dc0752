//! `streamSubscribe` at one commitment: the exact view of the chain, with rollbacks and gaps.
//!
//! A client that applies the messages in order holds one fork. At `confirmed` and `finalized` each
//! block is sent whole. At `processed` the lowest open slot above the head is also sent as it
//! arrives, as a guess at the next block. When a block is applied, the guess is either completed or
//! rolled back, so a wrong guess costs a rollback and never a wrong result.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;

use slotflow_chain::transaction::TokenBalance;
use slotflow_chain::{Block, ChainEvent, Commitment, RawTransaction, Slot, Transaction};

use super::cursor::{Position, Progress, Stamp};
use super::query::Query;
use super::replay::Joint;
use super::router::{Post, Router};

/// Past this many open slots the highest is not guessed at. It is still sent when it is applied.
const MOST_OPEN: usize = 64;

pub(super) struct Stream<K> {
    commitment: Commitment,
    router: Router<K>,
    /// Those who came in the middle of a guess. They begin with a whole block.
    joining: Vec<(K, Arc<Query>)>,
    /// The last block that subscribers hold.
    head: Option<Position>,
    /// Subscribers hold more than that, and have not been told yet.
    owes_rollback: bool,
    /// The last slot that they were told is finalized.
    finalized: Option<Slot>,
    open: BTreeMap<Slot, Vec<RawTransaction>>,
    /// The open slot of which everything has been sent, and the position that it was sent at.
    guess: Option<(Slot, Position)>,
}

impl<K: Copy + Eq + Hash> Stream<K> {
    pub(super) fn new(commitment: Commitment, router: Router<K>) -> Self {
        let open = BTreeMap::new();
        Self {
            commitment,
            router,
            joining: Vec::new(),
            head: None,
            owes_rollback: false,
            finalized: None,
            open,
            guess: None,
        }
    }

    pub(super) fn subscribe(&mut self, key: K, query: Arc<Query>) {
        match self.guess {
            Some(_) => self.joining.push((key, query)),
            None => self.router.subscribe(key, query),
        }
    }

    /// Takes over a subscriber that holds just what the others do. Returns whether it did.
    pub(super) fn join(
        &mut self,
        key: K,
        query: Arc<Query>,
        joint: &Joint,
        post: &mut impl Post<K>,
    ) -> bool {
        let is_at = |head: &Position| head.slot == joint.head.slot && head.hash == joint.head.hash;
        if !self.head.as_ref().is_some_and(is_at) || self.finalized != joint.finalized {
            return false;
        }
        if let Some((slot, position)) = &self.guess {
            let mut alone = self.router.sibling();
            alone.subscribe(key, query.clone());
            for transaction in &self.open[slot] {
                _ = alone.transaction(
                    *slot,
                    transaction,
                    Some(Stamp::at(position, Progress::Open)),
                    post,
                );
            }
        }
        self.router.subscribe(key, query);
        true
    }

    pub(super) fn unsubscribe(&mut self, key: K) {
        self.joining.retain(|(other, _)| *other != key);
        self.router.unsubscribe(key);
    }

    pub(super) fn subscriptions(&self) -> usize {
        self.router.subscriptions() + self.joining.len()
    }

    pub(super) fn event(&mut self, event: &ChainEvent, post: &mut impl Post<K>) {
        match (event, self.commitment) {
            (ChainEvent::Seen { slot, transaction, .. }, Commitment::Processed) => {
                self.seen(*slot, transaction, post)
            }
            (ChainEvent::Apply(block), Commitment::Processed)
            | (ChainEvent::Confirm(block), Commitment::Confirmed)
            | (ChainEvent::Finalize(block), Commitment::Finalized) => self.block(block, post),
            (ChainEvent::Undo(block), _)
                if self.head.as_ref().is_some_and(|head| head.slot >= block.slot()) =>
            {
                (self.head, self.owes_rollback) = (Some(Position::before(&block.header)), true);
            }
            _ => {}
        }
        if let ChainEvent::Finalize(block) = event {
            self.pay_rollback(post);
            self.finalized = Some(block.slot());
            self.router.base = self.router.base.and(self.finalized);
            let head = self
                .head
                .as_ref()
                .expect("a block is applied and confirmed before it is finalized");
            let stamp = Stamp::at(
                head,
                if self.guess.is_some() { Progress::Open } else { Progress::Whole },
            );
            self.router.announce("finalized", &[("slot", block.slot())], stamp, post);
        }
    }

    /// Ends a run of events. Several undos make one rollback, and a new guess waits for them all.
    pub(super) fn settle(&mut self, post: &mut impl Post<K>) {
        self.pay_rollback(post);
        if self.guess.is_none()
            && let Some((&slot, transactions)) = self.open.first_key_value()
        {
            let position = self.head.clone().unwrap_or(Position::unknown(slot.saturating_sub(1)));
            for transaction in transactions {
                _ = self.router.transaction(
                    slot,
                    transaction,
                    Some(Stamp::at(&position, Progress::Open)),
                    post,
                );
            }
            self.guess = Some((slot, position));
        }
    }

    fn seen(&mut self, slot: Slot, transaction: &RawTransaction, post: &mut impl Post<K>) {
        let is_above_head = self.head.as_ref().is_none_or(|head| head.slot < slot);
        let has_room = self.open.len() < MOST_OPEN || self.open.contains_key(&slot);
        if self.subscriptions() == 0 || !is_above_head || !has_room {
            return;
        }
        self.open.entry(slot).or_default().push(transaction.clone());
        if let Some((_, position)) = self.guess.as_ref().filter(|(guessed, _)| *guessed == slot) {
            _ = self.router.transaction(
                slot,
                transaction,
                Some(Stamp::at(position, Progress::Open)),
                post,
            );
        }
    }

    fn block(&mut self, block: &Block, post: &mut impl Post<K>) {
        let header = &block.header;
        if self.commitment == Commitment::Processed {
            self.router.base = Some(
                self.router.base.map_or(header.parent_slot, |base| base.min(header.parent_slot)),
            );
        }
        let is_below_gap = |head: &&Position| head.slot < header.parent_slot;
        let mut already_sent = None;
        if let Some((slot, _)) = self.guess {
            let is_next = slot == header.slot
                && !self.owes_rollback
                && self.head.iter().find(is_below_gap).is_none();
            already_sent = is_next.then(|| positions_in(block, &self.open[&slot])).flatten();
            self.owes_rollback |= already_sent.is_none();
        }
        self.pay_rollback(post);
        let before = Position::before(header);
        if let Some(head) = self.head.iter().find(is_below_gap) {
            let slots = [("first", head.slot + 1), ("last", header.parent_slot)];
            self.router.announce("gap", &slots, Stamp::at(&before, Progress::Whole), post);
        }

        send_block(&mut self.router, block, already_sent.as_deref(), post);
        if !self.joining.is_empty() {
            let mut newcomers = self.router.sibling();
            self.joining.iter().for_each(|(key, query)| newcomers.subscribe(*key, query.clone()));
            send_block(&mut newcomers, block, None, post);
        }
        self.end_guess();
        self.open.retain(|&slot, _| slot > header.slot);
        self.head = Some(Position::of(header));
    }

    fn pay_rollback(&mut self, post: &mut impl Post<K>) {
        if !std::mem::take(&mut self.owes_rollback) {
            return;
        }
        // Subscribers who were shown part of a first block are owed a gap if it never comes whole.
        self.head = self.head.take().or(self.guess.take().map(|(_, position)| position));
        if let Some(head) = &self.head {
            self.router.announce(
                "rollback",
                &[("slot", head.slot)],
                Stamp::at(head, Progress::Whole),
                post,
            );
        }
        self.end_guess();
    }

    fn end_guess(&mut self) {
        self.guess = None;
        self.joining.drain(..).for_each(|(key, query)| self.router.subscribe(key, query));
    }
}

/// Which of the block's transactions are among `sent`, unless something was sent that it lacks.
fn positions_in(block: &Block, sent: &[RawTransaction]) -> Option<Vec<bool>> {
    let mut was_sent = vec![false; block.transactions.len()];
    for RawTransaction { index, bytes } in sent {
        let position = block.transactions.binary_search_by_key(index, |own| own.index).ok()?;
        let own = &block.transactions[position].bytes;
        let is_same =
            own.as_ptr() == bytes.as_ptr() || own == bytes || is_same_execution(own, bytes);
        *is_same.then_some(&mut was_sent[position])? = true;
    }
    Some(was_sent)
}

/// Providers differ in what they encode. One signature can also run in two banks of a slot, with
/// different results.
fn is_same_execution(a: &[u8], b: &[u8]) -> bool {
    let (Ok(a), Ok(b)) = (Transaction::parse(a), Transaction::parse(b)) else { return false };
    let amounts = |(a, b): (&TokenBalance<'_>, &TokenBalance<'_>)| {
        (a.pre.amount, a.post.amount) == (b.pre.amount, b.post.amount)
    };
    (&a.outline.signatures, a.outline.failure, &a.balances)
        == (&b.outline.signatures, b.outline.failure, &b.balances)
        && a.instructions == b.instructions
        && a.token_balances.iter().zip(&b.token_balances).all(amounts)
}

pub(super) fn send_block<K: Copy + Eq + Hash>(
    router: &mut Router<K>,
    block: &Block,
    already_sent: Option<&[bool]>,
    post: &mut impl Post<K>,
) {
    if router.subscriptions() == 0 {
        return;
    }
    let (header, sealed) = (&block.header, Some(&*block.header));
    let (before, end) = (Position::before(header), Position::of(header));
    for (position, transaction) in block.transactions.iter().enumerate() {
        let stamp = match already_sent {
            Some(sent) if sent[position] => continue,
            // These are out of order with what came before, so there is no resuming among them.
            Some(_) => Stamp { position: &before, progress: Progress::Open, sealed },
            None => {
                Stamp { position: &end, progress: Progress::Through(transaction.index), sealed }
            }
        };
        _ = router.transaction(header.slot, transaction, Some(stamp), post);
    }
    router.block(header, Some(Stamp { position: &end, progress: Progress::Whole, sealed }), post);
}
