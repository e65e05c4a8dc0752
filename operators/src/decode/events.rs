//! Gathers the bytes of a transaction's events.
//!
//! A program emits an event as a line of base64 in the log, or by calling itself with it, which
//! survives a truncated log. Many do both, so a call is dropped if its instruction logged the same.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use slotflow_chain::Transaction;
use slotflow_chain::transaction::{LogKind, Trace};

use super::Program;

/// Anchor's mark on an instruction that only carries an event.
const CARRIER: [u8; 8] = 0x1d9a_cb51_2ea5_45e4_u64.to_le_bytes();

/// The event that the instruction at `ordinal` carries. Only a program itself can make that call.
#[inline]
pub(crate) fn carried<'a>(transaction: &Transaction<'a>, ordinal: usize) -> Option<&'a [u8]> {
    let call = &transaction.instructions[ordinal];
    let event = call.data?.strip_prefix(&CARRIER)?;
    (transaction.instructions[call.parent? as usize].program == call.program).then_some(event)
}

struct Event {
    ordinal: usize,
    bytes: Range<usize>,
    is_only_logged: bool,
}

/// One transaction's events, in buffers that are used again for the next.
#[derive(Default)]
pub(crate) struct Events {
    found: Vec<Event>,
    bytes: Vec<u8>,
}

impl Events {
    /// `programs` has that of each instruction.
    pub(crate) fn gather(
        &mut self,
        transaction: &Transaction<'_>,
        trace: &Trace<'_>,
        programs: &[Option<&Program>],
    ) {
        let Self { found, bytes } = self;
        found.clear();
        bytes.clear();
        let may_emit = |ordinal: usize| programs[ordinal].is_some_and(|program| program.may_emit);
        for log in trace.logs.iter().filter(|log| may_emit(log.instruction)) {
            let start = bytes.len();
            let mut add = |word: &[u8]| BASE64_STANDARD.decode_vec(word, bytes).is_ok();
            let is_event = match log.kind {
                LogKind::Data => log.message.split(|&byte| byte == b' ').all(add),
                // Anchor wrote them so before 0.23.
                LogKind::Log => !log.message.contains(&b' ') && add(log.message),
                LogKind::Other => false,
            };
            if is_event {
                let (ordinal, bytes) = (log.instruction, start..bytes.len());
                found.push(Event { ordinal, bytes, is_only_logged: true });
            }
        }
        for (carrier, call) in transaction.instructions.iter().enumerate() {
            let Some(data) = carried(transaction, carrier).filter(|_| may_emit(carrier)) else {
                continue;
            };
            let ordinal = call.parent.unwrap_or_default() as usize;
            let is_twin = |event: &&mut Event| {
                event.is_only_logged
                    && event.ordinal == ordinal
                    && bytes[event.bytes.clone()] == *data
            };
            match found.iter_mut().find(is_twin) {
                Some(twin) => twin.is_only_logged = false,
                None => {
                    let start = bytes.len();
                    bytes.extend_from_slice(data);
                    found.push(Event { ordinal, bytes: start..bytes.len(), is_only_logged: false });
                }
            }
        }
        found.sort_by_key(|event| event.ordinal);
    }

    /// Each with the ordinal of the instruction that emitted it, in the order of those.
    pub(crate) fn all(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.found.iter().map(|event| (event.ordinal, &self.bytes[event.bytes.clone()]))
    }
}
