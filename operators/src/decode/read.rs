//! Follows a layout through some bytes, and writes what it finds as JSON.
//!
//! Nothing is allocated by a length in the data. Depth, steps and output are limited in proportion
//! to the data, so neither the chain nor an IDL can exhaust the stack, time or memory. Where reading
//! stops, all that is open is closed, so the output is always whole JSON.

use arrow::datatypes::i256;

use super::layout::{Absence, Count, Encoding, Field, Layout, Number, Type};
use super::{Args, Fit};

const DEEPEST: usize = 48;
/// Bytes of output, and values read: so many to begin with, and so many for each byte of data.
const ALLOWANCE: usize = 4096;
const ALLOWANCE_FOR_A_BYTE: usize = 96;

type Outcome<T = ()> = Result<T, Fit>;

struct Reader<'r, 'a> {
    data: &'r [u8],
    types: &'r [Type],
    args: &'r mut Args<'a>,
    depth: usize,
    steps_left: usize,
    output_limit: usize,
}

impl Layout {
    /// Writes the fields and the accounts of data that it [matches](Layout::matches).
    pub(super) fn read(&self, data: &[u8], args: &mut Args<'_>) -> Fit {
        let allowance = ALLOWANCE + ALLOWANCE_FOR_A_BYTE * data.len();
        let mut reader = Reader {
            data: &data[self.start..],
            types: &self.types,
            depth: 0,
            steps_left: allowance,
            output_limit: args.json.0.len() + allowance,
            args,
        };
        let fit = match reader.members(&self.fields) {
            Err(fit) => fit,
            Ok(()) if self.is_partial => Fit::Partial,
            Ok(()) if reader.data.is_empty() => Fit::Whole,
            Ok(()) => Fit::Longer,
        };
        if !self.accounts.is_empty() {
            args.write_accounts(|args| self.name_accounts(args));
        }
        fit
    }

    fn name_accounts(&self, args: &mut Args<'_>) {
        let mut optional_given = usize::MAX;
        if args.accounts.len() < self.accounts.len() {
            let needed = self.accounts.iter().filter(|account| !account.may_be_left_out).count();
            optional_given = args.accounts.len().saturating_sub(needed);
        }
        let given = self.accounts.iter().filter(|account| {
            let is_given = !account.may_be_left_out || optional_given > 0;
            optional_given -= usize::from(is_given && account.may_be_left_out);
            is_given
        });
        for (account, &index) in given.zip(args.accounts) {
            let Some(key) = &account.key else { continue };
            args.json.raw(key);
            if account.may_be_none && args.program == usize::from(index) {
                args.json.raw("null");
            } else {
                args.account(index);
            }
        }
    }
}

impl<'r> Reader<'r, '_> {
    #[inline(always)]
    fn take(&mut self, len: usize) -> Outcome<&'r [u8]> {
        self.data.split_off(..len).ok_or(Fit::Shorter)
    }

    #[inline(always)]
    fn written(&self) -> usize {
        self.args.json.0.len()
    }

    /// The bits of a number of up to 128, without regard to its sign.
    #[inline(always)]
    fn bits(&mut self, number: Number) -> Outcome<u128> {
        if number.encoding == Encoding::Short {
            let len = self.data.iter().take(2).take_while(|&&byte| byte >= 0x80).count() + 1;
            let digits = self.take(len)?.iter().rev();
            return Ok(digits.fold(0, |value, &byte| value << 7 | u128::from(byte & 0x7f)));
        }
        let append = |value: u128, &byte: &u8| value << 8 | u128::from(byte);
        Ok(match self.take(number.bytes)? {
            bytes if number.is_big_endian => bytes.iter().fold(0, append),
            &[a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]).into(),
            bytes => bytes.iter().rev().fold(0, append),
        })
    }

    fn count(&mut self, count: Count) -> Outcome<Option<usize>> {
        Ok(match count {
            Count::Fixed(count) => Some(count),
            Count::Prefixed(number) => Some(self.bits(number)?.try_into().unwrap_or(usize::MAX)),
            Count::Rest => None,
        })
    }

    fn flag(&mut self, number: Number) -> Outcome<bool> {
        match self.bits(number)? {
            bit @ (0 | 1) => Ok(bit == 1),
            _ => Err(Fit::Invalid),
        }
    }

    #[inline(always)]
    fn number(&mut self, number: Number) -> Outcome {
        if number.bytes > 16 {
            let digits = wide_digits(self.take(number.bytes)?, number.encoding == Encoding::Signed);
            self.args.json.text(digits.as_bytes());
            return Ok(());
        }
        let (bits, json) = (self.bits(number)?, &mut *self.args.json);
        let spare = 128 - 8 * number.bytes;
        match (number.encoding, number.bytes) {
            (Encoding::Float, 4) => {
                _ = serde_json::to_writer(&mut json.0, &f32::from_bits(bits as u32))
            }
            (Encoding::Float, _) => {
                _ = serde_json::to_writer(&mut json.0, &f64::from_bits(bits as u64))
            }
            (Encoding::Signed, _) => json.exact((bits << spare) as i128 >> spare),
            _ if bits > i128::MAX as u128 => json.decimal(bits),
            _ => json.exact(bits as i128),
        }
        Ok(())
    }

    fn members(&mut self, fields: &'r [Field]) -> Outcome {
        for field in fields {
            if field.is_addition && self.data.is_empty() {
                break;
            }
            match &field.key {
                Some(key) => self.element(key, &field.kind)?,
                None => self.skip(&field.kind)?,
            }
        }
        Ok(())
    }

    /// Writes a member or an item after `lead`, or nothing if none of it can be read.
    #[inline(always)]
    fn element(&mut self, lead: &str, kind: &'r Type) -> Outcome {
        let start = self.written();
        self.args.json.raw(lead);
        let outcome = self.value(kind);
        if outcome.is_err()
            && matches!(&self.args.json.0[start + lead.len()..], b"" | b"{}" | b"[]")
        {
            self.args.json.0.truncate(start);
        }
        outcome
    }

    fn skip(&mut self, kind: &'r Type) -> Outcome {
        let start = self.written();
        let outcome = self.value(kind);
        self.args.json.0.truncate(start);
        outcome
    }

    fn enclosed(&mut self, ends: [u8; 2], contents: impl FnOnce(&mut Self) -> Outcome) -> Outcome {
        let start = self.written();
        let outcome = contents(self);
        self.args.json.close(start, ends);
        outcome
    }

    fn value(&mut self, kind: &'r Type) -> Outcome {
        if self.steps_left == 0 || self.depth == DEEPEST || self.written() > self.output_limit {
            return Err(Fit::Invalid);
        }
        self.steps_left -= 1;
        match kind {
            Type::Number(number) => self.number(*number)?,
            Type::Bool(number) => {
                let flag = self.flag(*number)?;
                self.args.json.bool(flag);
            }
            Type::Address => {
                let address = self.take(32)?.try_into().expect("32 bytes");
                self.args.json.address(self.args.book.text_of(address));
            }
            Type::Text => self.args.json.text(std::mem::take(&mut self.data)),
            Type::Bytes => self.args.json.hex(std::mem::take(&mut self.data)),
            _ => {
                self.depth += 1;
                let outcome = self.compound(kind);
                self.depth -= 1;
                outcome?;
            }
        }
        Ok(())
    }

    fn compound(&mut self, kind: &'r Type) -> Outcome {
        match kind {
            Type::Sized(count, inner) => {
                let len = self.count(*count)?.unwrap_or(self.data.len());
                let mut own = self.take(len)?;
                if let (Count::Fixed(_), Type::Text) = (count, &**inner) {
                    own = &own[..own.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 1)];
                }
                let rest = std::mem::replace(&mut self.data, own);
                let outcome = self.value(inner);
                self.data = rest;
                outcome
            }
            Type::Padded(before, inner, after) => {
                self.take(*before)?;
                self.value(inner)?;
                self.take(*after).map(drop)
            }
            Type::Option(absence, inner) => self.option(absence, inner),
            Type::List(count, item) => {
                let count = self.count(*count)?;
                self.enclosed(*b"[]", |reader| {
                    for _ in 0..count.unwrap_or(usize::MAX) {
                        if count.is_none() && reader.data.is_empty() {
                            break;
                        }
                        reader.element(",", item)?;
                    }
                    Ok(())
                })
            }
            Type::Tuple(items) => self.enclosed(*b"[]", |reader| {
                items.iter().try_for_each(|item| reader.element(",", item))
            }),
            Type::Struct(fields) => self.enclosed(*b"{}", |reader| reader.members(fields)),
            Type::Enum(number, variants) => {
                let number = self.bits(*number)?;
                let variant = variants.iter().find(|variant| number == variant.number.into());
                let variant = variant.ok_or(Fit::Invalid)?;
                let Some(contents) = &variant.contents else {
                    self.args.json.raw(&variant.name);
                    return Ok(());
                };
                self.enclosed(*b"{}", |reader| {
                    let start = reader.args.json.raw(",").raw(&variant.name).raw(":").0.len();
                    let outcome = reader.value(contents);
                    if reader.written() == start {
                        reader.args.json.raw("null");
                    }
                    outcome
                })
            }
            Type::Defined(index) => self.value(&self.types[*index]),
            _ => Err(Fit::Invalid),
        }
    }

    fn option(&mut self, absence: &Absence, inner: &'r Type) -> Outcome {
        let is_present = match absence {
            Absence::Flag(number) => self.flag(*number)?,
            Absence::FlagAndPadding(number) => {
                self.flag(*number)? || self.skip(inner).map(|()| false)?
            }
            Absence::End => !self.data.is_empty(),
            Absence::Zero(zero) => {
                let before = self.data;
                self.skip(inner)?;
                let own = &before[..before.len() - self.data.len()];
                let is_zero =
                    if zero.is_empty() { own.iter().all(|&byte| byte == 0) } else { own == zero };
                if !is_zero {
                    self.data = before;
                }
                !is_zero
            }
        };
        if is_present {
            return self.value(inner);
        }
        self.args.json.raw("null");
        Ok(())
    }
}

/// The decimal digits of a little-endian integer of 256 bits.
#[cold]
fn wide_digits(bytes: &[u8], is_signed: bool) -> String {
    let value = i256::from_le_bytes(bytes.try_into().expect("32 bytes"));
    if is_signed || !value.is_negative() {
        return value.to_string();
    }
    // A tenth of it fits the signed type.
    let tenth: i256 = ((value >> 1u8) & i256::MAX) / i256::from(5);
    format!("{tenth}{}", value.wrapping_sub(tenth.wrapping_mul(10.into())))
}
