//! A transaction that is being matched. Its log is read, and an instruction or event decoded, only if someone
//! needs that, and then once for all.

use slotflow_chain::Transaction;
use slotflow_chain::transaction::Trace;

use crate::address_book::AddressBook;
use crate::decode::events::Events;
use crate::decode::{Decoded, Registry};
use crate::json::Json;

pub(super) struct Subject<'a, 'b> {
    pub(super) transaction: &'b Transaction<'a>,
    pub(super) book: &'b mut AddressBook,
    registry: &'b Registry,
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
    ) -> Self {
        book.open(transaction);
        Self { transaction, book, registry, trace: None, decoded: Vec::new(), events: None }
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
