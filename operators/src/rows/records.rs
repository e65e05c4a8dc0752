//! What makes an instruction a record of the analytics API, which can be counted without a join.

use std::ops::Range;

use arrow::array::ArrayRef;
use slotflow_chain::tables::first_bit;
use slotflow_chain::transaction::LogKind;
use slotflow_chain::{Address, Transaction};

use super::Subject;
use super::columns::{Column, Texts, U8};
use crate::decode::events::carried;

/// It is repeated for each of a transaction's instructions.
const LONGEST_ERROR: usize = 512;

/// The columns `instruction_type` and `firsts`.
#[derive(Default)]
pub(super) struct Records {
    instruction_type: Texts,
    firsts: U8,
    /// This transaction's records that were the first of anything.
    earlier: Vec<Record>,
    types: Vec<u8>,
}

struct Record {
    program: Address,
    /// A part of `types`.
    kind: Range<usize>,
    is_top_level: bool,
}

impl Column for Records {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        self.instruction_type.finish_into(columns);
        self.firsts.finish_into(columns);
    }
}

impl Records {
    /// Takes each instruction in turn, with a name if its program is known.
    pub(super) fn push(
        &mut self,
        transaction: &Transaction<'_>,
        ordinal: usize,
        name: Option<&str>,
    ) {
        let Self { earlier, types, .. } = self;
        if ordinal == 0 {
            earlier.clear();
            types.clear();
        }
        let Some(name) = name.filter(|_| carried(transaction, ordinal).is_none()) else {
            self.instruction_type.0.push_option(None::<&str>);
            return self.firsts.push(0);
        };
        let start = types.len();
        for word in name.as_bytes().split(|&byte| byte == b'_').filter_map(<[u8]>::split_first) {
            types.push(word.0.to_ascii_uppercase());
            types.extend_from_slice(word.1);
        }
        let own = Record {
            program: *transaction.program(ordinal),
            kind: start..types.len(),
            is_top_level: transaction.instructions[ordinal].parent.is_none(),
        };
        let mut firsts = bits(true, true, own.is_top_level);
        for other in earlier.iter() {
            let has_type = types[other.kind.clone()] == types[start..];
            firsts &= !bits(other.program == own.program, has_type, other.is_top_level);
        }
        self.instruction_type.0.push(&types[start..]);
        self.firsts.push(firsts);
        earlier.extend((firsts > 0).then_some(own));
    }
}

/// Every bit that asks for no more than these.
fn bits(of_program: bool, of_type: bool, of_top_level: bool) -> u8 {
    let by_program = first_bit(false, false, false) | first_bit(of_program, false, false);
    let by_type = by_program | (by_program * first_bit(false, of_type, false));
    by_type | (by_type * first_bit(false, false, of_top_level))
}

/// Why a transaction failed: its error, and the last words of the program that raised it.
pub(super) fn error_text(Subject { transaction, trace, .. }: &Subject<'_, '_>) -> Option<String> {
    let mut text = transaction.outline.failure?.json();
    // The instructions that fail are a caller, its callee, and so on.
    if let Some(failed) = trace.outcomes.iter().rposition(|outcome| outcome.error.is_some()) {
        let own =
            trace.logs.iter().filter(|it| it.instruction == failed && it.kind != LogKind::Data);
        let lines: Vec<&[u8]> = own.map(|line| line.message).collect();
        // Anchor follows its message with the values that it compared.
        let anchors = lines.iter().rposition(|line| line.starts_with(b"AnchorError"));
        let last = &lines[anchors.unwrap_or(lines.len().saturating_sub(1))..];
        for part in trace.outcomes[failed].error.as_deref().iter().chain(last) {
            text.extend([": ", &String::from_utf8_lossy(part)]);
        }
    }
    text.truncate(text.floor_char_boundary(LONGEST_ERROR));
    Some(text)
}
