//! A transaction that is being matched. Its log is read, and an instruction decoded, only if someone
//! needs that, and then once for all.

use slotflow_chain::Transaction;
use slotflow_chain::transaction::Trace;

use crate::address_book::AddressBook;
use crate::decode::{Decoded, Registry};
use crate::json::Json;

pub(super) struct Subject<'a, 'b> {
    pub(super) transaction: &'b Transaction<'a>,
    pub(super) book: &'b mut AddressBook,
    registry: &'b Registry,
    trace: Option<Trace<'a>>,
    decoded: Vec<Option<(Option<Decoded<'b>>, Json)>>,
}

impl<'a, 'b> Subject<'a, 'b> {
    pub(super) fn new(
        transaction: &'b Transaction<'a>,
        book: &'b mut AddressBook,
        registry: &'b Registry,
    ) -> Self {
        book.open(transaction);
        Self { transaction, book, registry, trace: None, decoded: Vec::new() }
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
}
