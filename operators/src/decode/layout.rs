//! What every kind of IDL is compiled into.

use std::sync::Arc;

use heck::{ToSnakeCase, ToUpperCamelCase};
use ring::digest::{SHA256, digest};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Unsigned,
    Signed,
    Float,
    /// Seven bits to a byte, as in Solana's own messages.
    Short,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Number {
    pub(super) encoding: Encoding,
    pub(super) bytes: usize,
    pub(super) is_big_endian: bool,
}

impl Number {
    pub(super) const U8: Self = Self::unsigned(1);
    pub(super) const U32: Self = Self::unsigned(4);

    pub(super) const fn unsigned(bytes: usize) -> Self {
        Self { encoding: Encoding::Unsigned, bytes, is_big_endian: false }
    }

    /// From a name such as `u64`.
    pub(super) fn named(name: &str) -> Option<Self> {
        let (encoding, bits) = match name.split_at_checked(1)? {
            ("s", "hortU16") => (Encoding::Short, 16),
            ("f", bits @ ("32" | "64")) => (Encoding::Float, bits.parse().ok()?),
            ("u" | "i", "size") => (Encoding::Unsigned, 64),
            ("u", bits) => (Encoding::Unsigned, bits.parse().ok()?),
            ("i", bits) => (Encoding::Signed, bits.parse().ok()?),
            _ => return None,
        };
        matches!(bits, 8 | 16 | 32 | 64 | 128 | 256)
            .then_some(Self { encoding, ..Self::unsigned(bits / 8) })
    }
}

/// How many bytes or items there are.
#[derive(Debug, Clone, Copy)]
pub(super) enum Count {
    Fixed(usize),
    Prefixed(Number),
    Rest,
}

/// How an optional value says that it is absent.
#[derive(Debug, Clone)]
pub(super) enum Absence {
    Flag(Number),
    /// The value's bytes are there even so.
    FlagAndPadding(Number),
    /// The value is these bytes, or all zeros if there are none.
    Zero(Vec<u8>),
    /// The data has ended.
    End,
}

#[derive(Debug, Clone)]
pub(super) enum Type {
    Number(Number),
    Bool(Number),
    Address,
    /// All the bytes that are left, as text.
    Text,
    /// The same, as hex.
    Bytes,
    /// A value that has so many bytes to itself.
    Sized(Count, Box<Type>),
    /// A value with bytes before and after it that mean nothing.
    Padded(usize, Box<Type>, usize),
    Option(Absence, Box<Type>),
    List(Count, Box<Type>),
    Tuple(Vec<Type>),
    Struct(Vec<Field>),
    Enum(Number, Vec<Variant>),
    /// An index into the IDL's types, which may refer to themselves.
    Defined(usize),
    /// The IDL does not say, so reading stops here.
    Unknown,
}

impl Type {
    /// Borsh's string, bytes or list.
    pub(super) fn counted(self) -> Self {
        match self {
            Self::Text | Self::Bytes => Self::Sized(Count::Prefixed(Number::U32), self.into()),
            item => Self::List(Count::Prefixed(Number::U32), item.into()),
        }
    }

    /// Borsh's option.
    pub(super) fn optional(self) -> Self {
        Self::Option(Absence::Flag(Number::U8), self.into())
    }

    /// A tuple, or its item if it has only one.
    pub(super) fn tuple(items: Vec<Self>) -> Self {
        <[Self; 1]>::try_from(items).map_or_else(Self::Tuple, |[only]| only)
    }
}

/// A member's name as it is written: `,"name":`.
pub(super) fn member(name: &str) -> Box<str> {
    format!(",{}:", serde_json::Value::from(name.to_snake_case())).into()
}

#[derive(Debug, Clone)]
pub(super) struct Field {
    /// From [`member`]. Without one, the value is read and not shown.
    pub(super) key: Option<Box<str>>,
    pub(super) kind: Type,
    /// An older version of the program ended just before it.
    pub(super) is_addition: bool,
}

impl Field {
    pub(super) fn new(name: &str, kind: Type) -> Self {
        Self { key: Some(member(name)), kind, is_addition: false }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Variant {
    pub(super) number: u64,
    /// As a JSON string.
    pub(super) name: Box<str>,
    pub(super) contents: Option<Type>,
}

impl Variant {
    pub(super) fn new(number: u64, name: &str, contents: Option<Type>) -> Self {
        let name = serde_json::Value::from(name.to_upper_camel_case()).to_string().into();
        Self { number, name, contents }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Account {
    /// From [`member`]. Without one, it is not shown.
    pub(super) key: Option<Box<str>>,
    /// A caller may leave it out, so that those after it move up.
    pub(super) may_be_left_out: bool,
    /// A caller may pass the program's own address to mean none.
    pub(super) may_be_none: bool,
}

impl Account {
    pub(super) fn new(name: &str) -> Self {
        Self { key: Some(member(name)), may_be_left_out: false, may_be_none: false }
    }
}

/// One instruction or event.
#[derive(Debug, Clone, Default)]
pub(crate) struct Layout {
    pub(crate) name: String,
    /// Its data begins with these bytes.
    pub(super) tag: Vec<u8>,
    /// And has these at these offsets.
    pub(super) marks: Vec<(usize, Vec<u8>)>,
    /// And is of this size.
    pub(super) size: Option<usize>,
    /// Where its fields begin.
    pub(super) start: usize,
    pub(super) fields: Vec<Field>,
    /// It has more fields than are known.
    pub(super) is_partial: bool,
    pub(super) accounts: Vec<Account>,
    pub(super) types: Arc<[Type]>,
}

impl Layout {
    pub(super) fn tagged(name: String, tag: Vec<u8>) -> Self {
        Self { name, start: tag.len(), tag, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn matches(&self, data: &[u8]) -> bool {
        let is_at = |(offset, mark): &(usize, Vec<u8>)| {
            data.get(*offset..).is_some_and(|rest| rest.starts_with(mark))
        };
        // The first byte rules out nearly all without a call.
        (self.tag.is_empty() || self.tag.first() == data.first())
            && data.starts_with(&self.tag)
            && self.size.is_none_or(|size| size == data.len())
            && self.marks.iter().all(is_at)
    }

    /// Whether an instruction with so many accounts has all that this needs.
    pub(super) fn has_accounts_in(&self, count: usize) -> bool {
        self.accounts.len() <= count
            || self.accounts.iter().filter(|account| !account.may_be_left_out).count() <= count
    }
}

/// Anchor's discriminator of a name such as `global:swap` or `event:Traded`.
pub(super) fn discriminator(name: &str) -> Vec<u8> {
    digest(&SHA256, name.as_bytes()).as_ref()[..8].to_vec()
}
