//! The log, laid against the call tree.
//!
//! Only the log says what an inner instruction cost, whether it failed, and which instruction
//! wrote each line. `invoke` opens the next instruction, `success` or `failed` closes it, and other
//! lines belong to the one that is open. Programs cannot forge these lines, because the runtime
//! prefixes all that they write. A log that contradicts the instructions is not used at all.

use std::borrow::Cow;

use serde::Deserialize;

use super::{Instruction, Transaction};
use crate::protobuf::Value;

/// What a line of the log is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogKind {
    /// `Program log: `
    Log,
    /// `Program data: `
    Data,
    /// Anything else that does not shape the call tree.
    Other,
}

impl LogKind {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Log, Self::Data, Self::Other];

    /// What a line has before its message.
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Log => "Program log: ",
            Self::Data => "Program data: ",
            Self::Other => "",
        }
    }

    /// The name that users see.
    pub fn name(self) -> &'static str {
        match self {
            Self::Log => "log",
            Self::Data => "data",
            Self::Other => "other",
        }
    }
}

/// A line that an instruction wrote.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Log<'a> {
    /// Its position in the raw log.
    pub index: usize,
    /// Where its writer is in the list of instructions.
    pub instruction: usize,
    /// What it is.
    pub kind: LogKind,
    /// Its text, without the prefix of its kind.
    pub message: &'a [u8],
}

/// How one instruction went.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outcome<'a> {
    /// Why it failed.
    pub error: Option<Cow<'a, [u8]>>,
    /// What it consumed, its calls included.
    pub compute_units: Option<u64>,
    /// Whether it ran and some of its lines may be missing.
    pub dropped_logs: bool,
    pub(super) depth: u8,
}

/// What the log says of a transaction.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Trace<'a> {
    /// One for each instruction.
    pub outcomes: Vec<Outcome<'a>>,
    /// The lines, in order.
    pub logs: Vec<Log<'a>>,
    /// Whether the log was cut short, unrecorded or unusable.
    pub dropped_logs: bool,
}

impl<'a> Trace<'a> {
    /// Reads the log. `text_of` gives the base58 text of an account that is called as a program.
    pub fn new<'t>(transaction: &Transaction<'a>, text_of: impl Fn(usize) -> &'t [u8]) -> Self {
        let instructions = &transaction.instructions;
        let mut walk = Walk::new(instructions);
        if transaction.outline.logs_unrecorded || walk.read(transaction, text_of).is_none() {
            walk = Walk::new(instructions);
            walk.trace.dropped_logs = true;
        }

        let failure = transaction.outline.failure;
        let top_level = (0..instructions.len()).filter(|&ordinal| instructions[ordinal].depth == 1);
        let mut from_failed = failure.and_then(|f| f.instruction()).map(|n| top_level.skip(n));
        let failed = from_failed.as_mut().and_then(Iterator::next);
        let executed = from_failed.and_then(|mut rest| rest.next()).unwrap_or(instructions.len());

        let Walk { mut trace, open, next, .. } = walk;
        for ordinal in open.into_iter().chain(next..executed) {
            trace.outcomes[ordinal].dropped_logs = true;
        }
        for outcome in trace.outcomes.iter_mut().filter(|outcome| outcome.depth == 0) {
            outcome.depth = 2;
        }
        if let Some(outcome) = failed.map(|ordinal| &mut trace.outcomes[ordinal])
            && outcome.error.is_none()
        {
            let message = failure.and_then(|failure| failure.instruction_message());
            outcome.error = message.map(|text| text.into_bytes().into());
        }
        trace
    }
}

enum Line<'a> {
    Invoke { program: &'a [u8], depth: u64 },
    Consumed { program: &'a [u8], units: u64 },
    Return { program: &'a [u8], error: Option<&'a [u8]> },
    Truncated,
    Message(LogKind, &'a [u8]),
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Self {
        if let Some(message) = line.strip_prefix(LogKind::Log.prefix().as_bytes()) {
            Self::Message(LogKind::Log, message)
        } else if let Some(message) = line.strip_prefix(LogKind::Data.prefix().as_bytes()) {
            Self::Message(LogKind::Data, message)
        } else if line == b"Log truncated" {
            Self::Truncated
        } else {
            Self::parse_frame(line).unwrap_or(Self::Message(LogKind::Other, line))
        }
    }

    fn parse_frame(line: &'a [u8]) -> Option<Self> {
        const SHORTEST_ADDRESS: usize = 32;
        let line = line.strip_prefix(b"Program ")?;
        if !line.get(..SHORTEST_ADDRESS)?.iter().fold(true, |word, &byte| word & (byte != b' ')) {
            return None;
        }
        let extra = line[SHORTEST_ADDRESS..].iter().position(|&byte| byte == b' ')?;
        let (program, rest) = line.split_at(SHORTEST_ADDRESS + extra);
        if rest == b" success" {
            Some(Self::Return { program, error: None })
        } else if let Some(rest) = rest.strip_prefix(b" invoke [") {
            Some(Self::Invoke { program, depth: leading_number(rest)? })
        } else if let Some(rest) = rest.strip_prefix(b" consumed ") {
            Some(Self::Consumed { program, units: leading_number(rest)? })
        } else {
            Some(Self::Return { program, error: Some(rest.strip_prefix(b" failed: ")?) })
        }
    }
}

fn leading_number(text: &[u8]) -> Option<u64> {
    text.first().filter(|byte| byte.is_ascii_digit())?;
    let mut digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.try_fold(0u64, |value, digit| value.checked_mul(10)?.checked_add((digit - b'0').into()))
}

struct Walk<'a, 'i> {
    instructions: &'i [Instruction<'a>],
    trace: Trace<'a>,
    /// The instructions that have been invoked and have not returned.
    open: Vec<usize>,
    /// The first instruction that the log has not reached.
    next: usize,
}

impl<'a, 'i> Walk<'a, 'i> {
    fn new(instructions: &'i [Instruction<'a>]) -> Self {
        let outcome = |call: &Instruction<'_>| Outcome { depth: call.depth, ..Outcome::default() };
        let outcomes = instructions.iter().map(outcome).collect();
        Self {
            instructions,
            trace: Trace { outcomes, ..Trace::default() },
            open: Vec::new(),
            next: 0,
        }
    }

    /// Returns `None` if the log contradicts the instructions.
    fn read<'t>(
        &mut self,
        transaction: &Transaction<'a>,
        text_of: impl Fn(usize) -> &'t [u8],
    ) -> Option<()> {
        let instructions = self.instructions;
        let runs =
            |ordinal: usize, program: &[u8]| text_of(instructions[ordinal].program) == program;
        let (mut fields, mut index) = (transaction.outline.logs, 0);
        while let Some(field) = fields.read().ok()? {
            let (6, Value::Bytes(line)) = field else { continue };
            match Line::parse(line) {
                Line::Message(kind, message) => {
                    if let Some(&instruction) = self.open.last() {
                        self.trace.logs.push(Log { index, instruction, kind, message });
                    }
                }
                Line::Invoke { program, depth } => {
                    self.invoke(u8::try_from(depth).ok()?, |ordinal| runs(ordinal, program))?;
                }
                Line::Consumed { program, units } => {
                    if let Some(&ordinal) = self.open.last() {
                        runs(ordinal, program).then_some(())?;
                        self.trace.outcomes[ordinal].compute_units = Some(units);
                    }
                }
                Line::Return { program, error } => {
                    let ordinal = self.open.pop().filter(|&ordinal| runs(ordinal, program))?;
                    if let Some(error) = error {
                        self.fail(ordinal, error);
                    }
                }
                Line::Truncated => {
                    self.trace.dropped_logs = true;
                    return Some(());
                }
            }
            index += 1;
        }
        self.open.is_empty().then_some(())
    }

    fn invoke(&mut self, depth: u8, is_called: impl Fn(usize) -> bool) -> Option<()> {
        (usize::from(depth) == self.open.len() + 1).then_some(())?;
        loop {
            let recorded = self.instructions.get(self.next)?.depth;
            if (recorded == depth || (recorded == 0 && depth > 1)) && is_called(self.next) {
                self.trace.outcomes[self.next].depth = depth;
                self.open.push(self.next);
                self.next += 1;
                return Some(());
            }
            // Precompiles and loaders run without a line. A skip may not leave the open call.
            (recorded == 0 || recorded >= depth).then_some(())?;
            self.skip(depth.max(2));
        }
    }

    fn fail(&mut self, ordinal: usize, error: &'a [u8]) {
        self.trace.outcomes[ordinal].error = Some(error.into());
        // Nothing runs after a failure, so any calls that are left were made by this instruction.
        let depth = self.trace.outcomes[ordinal].depth.saturating_add(1);
        while self.instructions.get(self.next).is_some_and(|call| call.depth == 0) {
            self.skip(depth);
        }
    }

    fn skip(&mut self, depth_if_unknown: u8) {
        let outcome = &mut self.trace.outcomes[self.next];
        outcome.dropped_logs = true;
        if outcome.depth == 0 {
            outcome.depth = depth_if_unknown;
        }
        self.next += 1;
    }
}
