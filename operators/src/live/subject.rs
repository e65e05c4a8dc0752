//! A transaction that is being matched. Its log is read, and an instruction or event decoded, only if someone
//! needs that, and then once for all.

use slotflow_chain::transaction::Trace;
use slotflow_chain::{Address, Transaction, base58};

use super::watchlists::Lists;
use crate::address_book::AddressBook;
use crate::decode::events::Events;
use crate::decode::{Decoded, Registry};
use crate::json::Json;

pub(super) struct Subject<'a, 'b> {
    pub(super) transaction: &'b Transaction<'a>,
    pub(super) book: &'b mut AddressBook,
    registry: &'b Registry,
    lists: &'b Lists,
    owners: Option<Vec<(usize, Address)>>,
    watched: Option<Vec<(usize, &'b str)>>,
    trace: Option<Trace<'a>>,
    decoded: Vec<Option<(Option<Decoded<'b>>, Json)>>,
    events: Option<Vec<Event<'b>>>,
}

pub(super) struct Event<'b> {
    /// Of the instruction that emitted it.
    pub(super) ordinal: usize,
    pub(super) decoded: Decoded<'b>,
    pub(super) args: Json,
}

impl<'a, 'b> Subject<'a, 'b> {
    pub(super) fn new(
        transaction: &'b Transaction<'a>,
        book: &'b mut AddressBook,
        registry: &'b Registry,
        lists: &'b Lists,
    ) -> Self {
        book.open(transaction);
        let (owners, watched, trace, decoded, events) = Default::default();
        Self { transaction, book, registry, lists, owners, watched, trace, decoded, events }
    }

    /// Each token account, with its owners before and after.
    pub(super) fn owners(&mut self) -> &[(usize, Address)] {
        self.owners.get_or_insert_with(|| {
            let owners = self.transaction.token_balances.iter().flat_map(|it| {
                let post = Some(it.post.owner).filter(|&post| post != it.pre.owner);
                let texts = post.into_iter().chain([it.pre.owner]);
                texts.filter_map(|text| Some((it.account, base58::decode_address(text)?)))
            });
            owners.collect()
        })
    }

    /// Each account that is on a watchlist or has an owner who is, with that list's name.
    pub(super) fn watched(&mut self) -> &[(usize, &'b str)] {
        if self.watched.is_none() {
            let (accounts, lists) = (&self.transaction.outline.accounts, self.lists);
            let owners = self.owners().iter().map(|(account, owner)| (*account, owner));
            let all = accounts.iter().copied().enumerate().chain(owners);
            let found =
                all.flat_map(|(at, it)| lists.having(it).iter().map(move |name| (at, &**name)));
            self.watched = Some(found.collect());
        }
        self.watched.as_deref().unwrap_or_default()
    }

    pub(super) fn trace(&mut self) -> &Trace<'a> {
        self.trace.get_or_insert_with(|| self.book.trace(self.transaction))
    }

    pub(super) fn protocol(&self, ordinal: usize) -> Option<&'b str> {
        Some(&self.registry.program(self.transaction.program(ordinal))?.protocol)
    }

    /// What an instruction is, and its `args`, which are empty if it has none.
    pub(super) fn decoded(&mut self, ordinal: usize) -> (Option<Decoded<'b>>, &str) {
        let Self { transaction, book, registry, decoded, .. } = self;
        let Some(program) = registry.program(transaction.program(ordinal)) else {
            return (None, "");
        };
        decoded.resize_with(transaction.instructions.len(), || None);
        let (decoded, args) = decoded[ordinal].get_or_insert_with(|| {
            let mut args = Json(Vec::with_capacity(512));
            (program.instruction(transaction, ordinal, book, &mut args), args)
        });
        (*decoded, args.as_str())
    }

    /// The same as the transaction's rows of `events`.
    pub(super) fn events(&mut self) -> &[Event<'b>] {
        let Self { transaction, book, registry, trace, events, .. } = self;
        events.get_or_insert_with(|| {
            let ordinals = 0..transaction.instructions.len();
            let programs: Vec<_> =
                ordinals.map(|at| registry.program(transaction.program(at))).collect();
            let mut found = Events::default();
            found.gather(
                transaction,
                trace.get_or_insert_with(|| book.trace(transaction)),
                &programs,
            );
            let decode = |event @ (ordinal, _): (usize, &[u8])| {
                let mut args = Json::default();
                let decoded = programs[ordinal]?.event(transaction, event, book, &mut args)?;
                Some(Event { ordinal, decoded, args })
            };
            found.all().filter_map(decode).collect()
        })
    }
}
