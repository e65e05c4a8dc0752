//! The call tree: top-level and inner instructions in one depth-first list.

use super::{Malformed, Outline, checked_index};
use crate::protobuf::Fields;
use crate::protobuf::Value::{Bytes, Int};

/// An addition to Geyser's format: a flag on an instruction whose source dropped its bytes.
pub const DATA_UNKNOWN_FIELD: u64 = 1000;

/// The most that the wire format can express. Base58 is quadratic, so more is never rendered.
pub const MAX_INSTRUCTION_DATA: usize = u16::MAX as usize;

/// One call of a program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instruction<'a> {
    /// An index into the transaction's accounts.
    pub program: usize,
    /// Indexes into the transaction's accounts.
    pub accounts: &'a [u8],
    /// Its bytes, unless the source dropped them.
    pub data: Option<&'a [u8]>,
    /// Its stack height: 1 at the top level. While parsing, 0 means not yet known.
    pub depth: u8,
    /// Where its caller is in the list.
    pub parent: Option<u32>,
    /// How many calls its caller made before it.
    pub position: u32,
}

pub(super) fn parse_all<'a>(outline: &Outline<'a>) -> Result<Vec<Instruction<'a>>, Malformed> {
    let mut groups: Vec<(u64, Fields<'a>)> = Vec::new();
    let mut fields = outline.inner_instructions;
    while let Some(field) = fields.read()? {
        let (5, Bytes(group)) = field else { continue };
        let (mut index, mut members) = (0, Fields(group));
        while let Some(member) = members.read()? {
            if let (1, Int(value)) = member {
                index = value;
            }
        }
        groups.push((index, Fields(group)));
    }
    groups.sort_by_key(|(index, _)| *index);

    let accounts = outline.accounts.len();
    let mut groups = groups.into_iter().peekable();
    let (mut instructions, mut top_level) = (Vec::with_capacity(32), 0);
    let mut fields = outline.instructions;
    while let Some(field) = fields.read()? {
        let (4, Bytes(bytes)) = field else { continue };
        instructions.push(Instruction { depth: 1, ..parse(bytes, accounts)? });
        while let Some((_, mut group)) = groups.next_if(|(index, _)| *index == top_level) {
            while let Some(member) = group.read()? {
                if let (2, Bytes(bytes)) = member {
                    instructions.push(parse(bytes, accounts)?);
                }
            }
        }
        top_level += 1;
    }
    match groups.next() {
        None => Ok(instructions),
        Some((index, _)) => {
            Err(Malformed::Index { what: "calling instruction", index, count: top_level as usize })
        }
    }
}

#[inline(always)]
fn parse(message: &[u8], account_count: usize) -> Result<Instruction<'_>, Malformed> {
    let mut fields = Fields(message);
    let (mut program, mut depth, mut data_unknown) = (0, 0, false);
    let (mut accounts, mut data): (&[u8], &[u8]) = (&[], &[]);
    while let Some(field) = fields.read()? {
        match field {
            (1, Int(index)) => program = index,
            (2, Bytes(indexes)) => accounts = indexes,
            (3, Bytes(bytes)) => data = bytes,
            (4, Int(height @ 2..=255)) => depth = height as u8,
            (4, Int(height)) => return Err(Malformed::StackHeight(height)),
            (number, _) => data_unknown |= number == DATA_UNKNOWN_FIELD,
        }
    }
    if data.len() > MAX_INSTRUCTION_DATA {
        return Err(Malformed::Length { what: "instruction data", len: data.len() });
    }
    let highest = accounts.iter().fold(0, |highest, &index| highest.max(index));
    checked_index("account", highest.into(), account_count)?;
    Ok(Instruction {
        program: checked_index("program account", program, account_count)?,
        accounts,
        data: (!data_unknown).then_some(data),
        depth,
        parent: None,
        position: 0,
    })
}

/// Fills in parents and positions from the depths.
pub(super) fn link(instructions: &mut [Instruction<'_>]) -> Result<(), Malformed> {
    for ordinal in 1..instructions.len() {
        let depth = instructions[ordinal].depth;
        let mut earlier = ordinal - 1;
        while let Instruction { parent: Some(parent), depth: above, .. } = instructions[earlier]
            && above > depth
        {
            earlier = parent as usize;
        }
        let neighbour = instructions[earlier];
        let instruction = &mut instructions[ordinal];
        match depth - neighbour.depth {
            0 => {
                (instruction.parent, instruction.position) =
                    (neighbour.parent, neighbour.position + 1)
            }
            1 => instruction.parent = Some(earlier as u32),
            _ => return Err(Malformed::StackHeight(depth.into())),
        }
    }
    Ok(())
}
