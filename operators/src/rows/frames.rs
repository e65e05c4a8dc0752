//! The `frames` column: all that the tables would otherwise lack to rebuild a transaction.
//!
//! That is mostly the lines of the log that shape the call tree, which are not rows of `logs`. As
//! text they would be a third of the transaction, so the usual three are packed into a few bytes.
//! The column is a protobuf message, in which a program is its place among those that are called.

use slotflow_chain::protobuf::{Fields, Value, Writer};

use super::Subject;

const SUCCESS: u64 = 1;
const INVOKE: u64 = 2;
const CONSUMED: u64 = 3;
const LITERAL: u64 = 4;
const UNRECORDED: u64 = 5;

/// What the source of a transaction did not record.
#[derive(Default, PartialEq)]
pub(super) struct Unrecorded {
    pub(super) logs: bool,
    pub(super) inner_instructions: bool,
    pub(super) stack_heights: bool,
}

/// The number that prints as exactly these digits.
pub(crate) fn number(digits: &[u8]) -> Option<u64> {
    matches!(digits, [b'0'] | [b'1'..=b'9', ..]).then_some(())?;
    digits.iter().try_fold(0u64, |value, &digit| {
        value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    })
}

/// Each of `called` once, in order.
pub(super) fn distinct<T: PartialEq>(called: impl Iterator<Item = T>) -> Vec<T> {
    called.fold(Vec::with_capacity(8), |mut programs, program| {
        if !programs.contains(&program) {
            programs.push(program);
        }
        programs
    })
}

pub(super) fn pack(subject: &Subject<'_, '_>, column: &mut Vec<u8>) {
    let Subject { transaction, trace, book, .. } = subject;
    let mut out = Writer(std::mem::take(column));
    let flags = [
        transaction.outline.logs_unrecorded,
        transaction.outline.inner_instructions_unrecorded,
        !transaction.has_stack_heights,
    ];
    let flags = flags.into_iter().rev().fold(0, |bits, flag| bits << 1 | u64::from(flag));
    out.optional_int(UNRECORDED, Some(flags).filter(|&bits| bits > 0));

    let called = transaction.instructions.iter().map(|call| book.traced(call.program));
    let (programs, mut rows) = (distinct(called), trace.logs.iter().peekable());
    for (index, line) in transaction.outline.log_lines().enumerate() {
        if rows.next_if(|row| row.index == index).is_none()
            && pack_line(line, &programs, &mut out).is_none()
        {
            out.bytes(LITERAL, line);
        }
    }
    *column = out.0;
}

fn pack_line(line: &[u8], programs: &[&[u8]], out: &mut Writer) -> Option<()> {
    let line = line.strip_prefix(b"Program ")?;
    let (rest, program) = programs.iter().zip(0u64..).find_map(|(text, program)| {
        (text.first() == line.first()).then_some(())?;
        Some((line.strip_prefix(*text)?.strip_prefix(b" ")?, program))
    })?;
    if rest == b"success" {
        out.int(SUCCESS, program);
    } else if let Some(&[depth @ b'1'..=b'9', b']']) = rest.strip_prefix(b"invoke [") {
        out.int(INVOKE, program * 10 + u64::from(depth - b'0'));
    } else {
        let figures = rest.strip_prefix(b"consumed ")?.strip_suffix(b" compute units")?;
        let (units, rest) = figures.split_at(figures.iter().position(|&byte| byte == b' ')?);
        out.packed(CONSUMED, &[program, number(units)?, number(rest.strip_prefix(b" of ")?)?]);
    }
    Some(())
}

pub(super) fn unrecorded(frames: &[u8]) -> Unrecorded {
    let Some((UNRECORDED, Value::Int(bits))) = Fields(frames).next() else {
        return Unrecorded::default();
    };
    Unrecorded { logs: bits & 1 > 0, inner_instructions: bits & 2 > 0, stack_heights: bits & 4 > 0 }
}

/// The packed lines, in order.
pub(super) fn lines(frames: &[u8]) -> impl Iterator<Item = (u64, Value<'_>)> {
    Fields(frames).filter(|(field, _)| *field != UNRECORDED)
}

/// Appends the text of one of [`lines`].
pub(super) fn unpack(line: (u64, Value<'_>), programs: &[&str], out: &mut Vec<u8>) -> Option<()> {
    let mut write = |program: u64, rest: &[&str]| {
        let start = ["Program ", programs.get(program as usize)?];
        start.iter().chain(rest).for_each(|part| out.extend_from_slice(part.as_bytes()));
        Some(())
    };
    let [mut first, mut second] = [itoa::Buffer::new(); 2];
    match line {
        (SUCCESS, Value::Int(program)) => write(program, &[" success"]),
        (INVOKE, Value::Int(call)) => {
            write(call / 10, &[" invoke [", first.format(call % 10), "]"])
        }
        (CONSUMED, Value::Bytes(figures)) => {
            let mut figures = Fields(figures);
            let [program, units, budget] = [(); 3].map(|()| figures.varint().ok());
            let (units, budget) = (first.format(units?), second.format(budget?));
            write(program?, &[" consumed ", units, " of ", budget, " compute units"])
        }
        (LITERAL, Value::Bytes(text)) => {
            out.extend_from_slice(text);
            Some(())
        }
        _ => None,
    }
}
