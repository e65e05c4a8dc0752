//! The first stage of parsing: one pass that reads the accounts and notes where the rest lies.

use super::{Failure, Malformed};
use crate::Address;
use crate::protobuf::Value::{Bytes, Int};
use crate::protobuf::{Corrupt, Fields};

/// An addition to Geyser's format: the JSON of a transaction that could not be converted to it.
pub const SOURCE_TEXT_FIELD: u64 = 1000;

/// The format of a transaction's message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Version {
    /// The original format.
    #[default]
    Legacy,
    /// With address lookup tables.
    V0,
    /// With its budget in the message.
    V1(Budget),
}

impl Version {
    /// `legacy`, `0` or `1`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Legacy => "legacy",
            Self::V0 => "0",
            Self::V1(_) => "1",
        }
    }
}

/// What a v1 message asks of the runtime.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Budget {
    /// In lamports for the whole transaction.
    pub priority_fee: Option<u64>,
    pub compute_unit_limit: Option<u64>,
    pub loaded_accounts_data_size_limit: Option<u64>,
    pub heap_size: Option<u64>,
}

/// The accounts that a v0 message loads from one lookup table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lookup<'a> {
    /// The table's address.
    pub table: &'a Address,
    /// Positions in the table.
    pub writable: &'a [u8],
    /// Positions in the table.
    pub readonly: &'a [u8],
}

/// Before or after a transaction. The numbers are those of the fields that hold the lamports.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Side {
    Pre = 3,
    Post = 4,
}

/// A transaction's accounts and scalar fields.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub struct Outline<'a> {
    /// Never empty.
    pub signatures: Vec<&'a [u8; 64]>,
    /// Static keys, then loaded writable, then loaded readonly. The first pays the fee.
    pub accounts: Vec<&'a Address>,
    static_count: usize,
    readonly_start: usize,
    pub version: Version,
    pub required_signatures: u64,
    pub readonly_signed_accounts: u64,
    pub readonly_unsigned_accounts: u64,
    pub recent_blockhash: &'a [u8],
    pub lookups: Vec<Lookup<'a>>,
    /// Whether the source knew how execution went. If not, the fields below are empty.
    pub has_meta: bool,
    pub failure: Option<Failure<'a>>,
    pub fee: u64,
    pub compute_units: Option<u64>,
    pub cost_units: Option<u64>,
    pub logs_unrecorded: bool,
    pub inner_instructions_unrecorded: bool,
    returned: Fields<'a>,
    // Each spans from the first field of its kind to the last, and may hold others between them.
    pub(super) instructions: Fields<'a>,
    pub(super) inner_instructions: Fields<'a>,
    pub(super) balances: Fields<'a>,
    pub(super) token_balances: Fields<'a>,
    pub(super) logs: Fields<'a>,
}

impl<'a> Outline<'a> {
    /// Reads the bytes of a [`RawTransaction`](super::RawTransaction).
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        // Each field is found from the one before it, so cache misses would come one at a time.
        // Touching every cache line first lets them overlap.
        std::hint::black_box(bytes.iter().step_by(64).fold(0, |mix, byte| mix ^ byte));
        let mut outline = Self { accounts: Vec::with_capacity(64), ..Self::default() };
        let (mut envelope, mut meta, mut message) = (Fields::default(), None, None);
        let mut fields = Fields(bytes);
        while let Some(field) = fields.read()? {
            match field {
                (3, Bytes(bytes)) => envelope = Fields(bytes),
                (4, Bytes(bytes)) => meta = Some(bytes),
                (SOURCE_TEXT_FIELD, _) => return Err(Malformed::SourceText),
                _ => {}
            }
        }
        while let Some(field) = envelope.read()? {
            match field {
                (1, Bytes(bytes)) => outline.signatures.push(sized("a signature", bytes)?),
                (2, Bytes(bytes)) => message = Some(bytes),
                _ => {}
            }
        }
        outline.read_message(message.ok_or(Malformed::Missing("the message"))?)?;
        if let Some(meta) = meta {
            outline.read_meta(meta)?;
        }
        if outline.signatures.is_empty() {
            return Err(Malformed::Missing("the signature"));
        }
        Ok(outline)
    }

    /// The keys written in the message itself.
    pub fn static_accounts(&self) -> std::ops::Range<usize> {
        0..self.static_count
    }

    /// The writable keys that came from lookup tables.
    pub fn loaded_writable(&self) -> std::ops::Range<usize> {
        self.static_count..self.readonly_start
    }

    /// The readonly keys that came from lookup tables.
    pub fn loaded_readonly(&self) -> std::ops::Range<usize> {
        self.readonly_start..self.accounts.len()
    }

    /// The program that last set return data, and the data.
    pub fn return_data(&self) -> Option<(&'a [u8], &'a [u8])> {
        let field = |wanted: u64| self.returned.bytes_in(wanted).next();
        Some((field(1)?, field(2).unwrap_or_default()))
    }

    /// The lines of the log, as the validator wrote them.
    pub fn log_lines(&self) -> impl Iterator<Item = &'a [u8]> {
        self.logs.bytes_in(6)
    }

    /// Visits the lamports of each account in turn.
    #[inline(always)]
    pub fn visit_lamports(&self, side: Side, mut visit: impl FnMut(u64)) -> Result<(), Corrupt> {
        let mut fields = self.balances;
        while let Some((number, value)) = fields.read()? {
            match value {
                Bytes(packed) if number == side as u64 => {
                    let mut packed = Fields(packed);
                    while !packed.0.is_empty() {
                        visit(packed.varint()?);
                    }
                }
                Int(lamports) if number == side as u64 => visit(lamports),
                _ => {}
            }
        }
        Ok(())
    }

    fn read_message(&mut self, message: &'a [u8]) -> Result<(), Malformed> {
        let (mut fields, mut instructions) = (Fields(message), Span::default());
        let (mut versioned, mut budget) = (false, None);
        while let (before, Some(field)) = (fields, fields.read()?) {
            match field {
                (1, Bytes(header)) => {
                    [
                        self.required_signatures,
                        self.readonly_signed_accounts,
                        self.readonly_unsigned_accounts,
                    ] = integers(header)?.map(Option::unwrap_or_default);
                }
                (2, Bytes(key)) => self.accounts.push(sized("an account key", key)?),
                (3, Bytes(hash)) => self.recent_blockhash = sized::<32>("the blockhash", hash)?,
                (4, _) => instructions.cover(before, fields),
                (5, Int(flag)) => versioned = flag != 0,
                (6, Bytes(bytes)) => self.lookups.push(lookup(bytes)?),
                (7, Bytes(config)) => {
                    let [
                        priority_fee,
                        compute_unit_limit,
                        loaded_accounts_data_size_limit,
                        heap_size,
                    ] = integers(config)?;
                    budget = Some(Budget {
                        priority_fee,
                        compute_unit_limit,
                        loaded_accounts_data_size_limit,
                        heap_size,
                    });
                }
                _ => {}
            }
        }
        self.version = match budget {
            Some(budget) => Version::V1(budget),
            None if versioned => Version::V0,
            None => Version::Legacy,
        };
        self.instructions = instructions.fields();
        (self.static_count, self.readonly_start) = (self.accounts.len(), self.accounts.len());
        if self.accounts.is_empty() { Err(Malformed::Missing("the fee payer")) } else { Ok(()) }
    }

    fn read_meta(&mut self, meta: &'a [u8]) -> Result<(), Malformed> {
        let mut fields = Fields(meta);
        let [mut balances, mut inner, mut logs, mut tokens] = [Span::default(); 4];
        while let (before, Some(field)) = (fields, fields.read()?) {
            match field {
                (6, _) => logs.cover(before, fields),
                (7 | 8, _) => tokens.cover(before, fields),
                (5, _) => inner.cover(before, fields),
                (3 | 4, _) => balances.cover(before, fields),
                (1, Bytes(error)) => {
                    self.failure = Some(Failure(first_bytes(error)?.unwrap_or_default()));
                }
                (2, Int(fee)) => self.fee = fee,
                (10, Int(flag)) => self.inner_instructions_unrecorded = flag != 0,
                (11, Int(flag)) => self.logs_unrecorded = flag != 0,
                (12, Bytes(key)) => {
                    self.accounts.insert(self.readonly_start, sized("a loaded address", key)?);
                    self.readonly_start += 1;
                }
                (13, Bytes(key)) => self.accounts.push(sized("a loaded address", key)?),
                (14, Bytes(returned)) => self.returned = Fields(returned),
                (16, Int(units)) => self.compute_units = Some(units),
                (17, Int(units)) => self.cost_units = Some(units),
                _ => {}
            }
        }
        self.has_meta = true;
        self.balances = balances.fields();
        self.inner_instructions = inner.fields();
        self.logs = logs.fields();
        self.token_balances = tokens.fields();
        Ok(())
    }
}

/// The signature of a transaction that may be otherwise unreadable.
pub fn signature_of(transaction: &[u8]) -> Option<&[u8; 64]> {
    first_bytes(transaction).ok()??.try_into().ok()
}

/// Where the fields of one kind lie in a message.
#[derive(Clone, Copy, Default)]
struct Span<'a> {
    from_first: &'a [u8],
    after_last: usize,
}

impl<'a> Span<'a> {
    #[inline(always)]
    fn cover(&mut self, before: Fields<'a>, after: Fields<'a>) {
        if self.from_first.is_empty() {
            self.from_first = before.0;
        }
        self.after_last = after.0.len();
    }

    fn fields(self) -> Fields<'a> {
        Fields(&self.from_first[..self.from_first.len() - self.after_last])
    }
}

fn sized<'a, const N: usize>(
    what: &'static str,
    bytes: &'a [u8],
) -> Result<&'a [u8; N], Malformed> {
    bytes.try_into().map_err(|_| Malformed::Length { what, len: bytes.len() })
}

/// Field 1 of a message.
fn first_bytes(message: &[u8]) -> Result<Option<&[u8]>, Corrupt> {
    let mut fields = Fields(message);
    while let Some(field) = fields.read()? {
        if let (1, Bytes(bytes)) = field {
            return Ok(Some(bytes));
        }
    }
    Ok(None)
}

/// Fields 1 to `N` of a message.
fn integers<const N: usize>(message: &[u8]) -> Result<[Option<u64>; N], Corrupt> {
    let (mut fields, mut values) = (Fields(message), [None; N]);
    while let Some(field) = fields.read()? {
        if let (number @ 1.., Int(value)) = field
            && number <= N as u64
        {
            values[number as usize - 1] = Some(value);
        }
    }
    Ok(values)
}

fn lookup(message: &[u8]) -> Result<Lookup<'_>, Malformed> {
    let mut fields = Fields(message);
    let mut parts: [&[u8]; 3] = [&[]; 3];
    while let Some(field) = fields.read()? {
        if let (number @ 1..=3, Bytes(bytes)) = field {
            parts[number as usize - 1] = bytes;
        }
    }
    let [table, writable, readonly] = parts;
    Ok(Lookup { table: sized("a lookup table's address", table)?, writable, readonly })
}
