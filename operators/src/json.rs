//! A JSON writer for the hot path.
//!
//! Every member and item is written with a comma before it, so that a key is one constant string.
//! Closing an object or a list turns its first comma into the opening bracket.

use slotflow_chain::base58;

use crate::address_book::AddressText;

/// Writes `,"name":`.
macro_rules! key {
    ($json:expr, $name:literal) => {
        $json.raw(concat!(",\"", $name, "\":"))
    };
}
pub(crate) use key;

/// Writes each member whose field is selected: `field "name" => what writes its value`.
macro_rules! members {
    ($json:expr, $fields:expr; $($field:ident $name:literal => $value:expr,)*) => {{
        $(if $fields.$field {
            key!($json, $name);
            $value;
        })*
    }};
}
pub(crate) use members;

#[derive(Default)]
pub(crate) struct Json(pub(crate) Vec<u8>);

impl Json {
    pub(crate) fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0).unwrap_or_default()
    }

    #[inline(always)]
    pub(crate) fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    pub(crate) fn object(&mut self, members: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        members(self);
        self.close(start, *b"{}");
    }

    /// Writes a list whose items write their own commas.
    #[inline(always)]
    pub(crate) fn bracket(&mut self, items: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        items(self);
        self.close(start, *b"[]");
    }

    #[inline(always)]
    pub(crate) fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) {
        self.bracket(|json| items.into_iter().for_each(|item| write(json.raw(","), item)));
    }

    /// Encloses the members or items that were written from `start` on.
    #[inline(always)]
    pub(crate) fn close(&mut self, start: usize, [open, close]: [u8; 2]) {
        match self.0.get_mut(start) {
            Some(comma) => *comma = open,
            None => self.0.push(open),
        }
        self.0.push(close);
    }

    #[inline(always)]
    pub(crate) fn or_null<T>(&mut self, value: Option<T>, write: impl FnOnce(&mut Self, T)) {
        match value {
            Some(value) => write(self, value),
            None => _ = self.raw("null"),
        }
    }

    #[inline(always)]
    pub(crate) fn bool(&mut self, value: bool) {
        if value {
            self.raw("true")
        } else {
            self.raw("false")
        };
    }

    #[inline(always)]
    pub(crate) fn int(&mut self, value: impl itoa::Integer) {
        match itoa::Buffer::new().format(value).as_bytes() {
            &[digit] => self.0.push(digit),
            digits => self.0.extend_from_slice(digits),
        }
    }

    /// An integer in a string, because it can pass 2^53.
    #[inline(always)]
    pub(crate) fn decimal(&mut self, value: impl itoa::Integer) {
        self.raw("\"").int(value);
        self.raw("\"");
    }

    /// A number, or a string where JavaScript would lose digits of it.
    #[inline(always)]
    pub(crate) fn exact(&mut self, value: i128) {
        match i64::try_from(value) {
            Ok(small) if small.unsigned_abs() < 1 << 53 => self.int(small),
            _ => self.decimal(value),
        }
    }

    #[inline(always)]
    pub(crate) fn base58(&mut self, bytes: &[u8]) {
        base58::encode_into(bytes, &mut self.raw("\"").0);
        self.raw("\"");
    }

    pub(crate) fn hex(&mut self, bytes: &[u8]) {
        let start = self.raw("\"0x").0.len();
        self.0.resize(start + bytes.len() * 2, 0);
        hex::encode_to_slice(bytes, &mut self.0[start..]).expect("two digits for each byte");
        self.raw("\"");
    }

    #[inline(always)]
    pub(crate) fn address(&mut self, text: &AddressText) {
        let end = self.0.len() + usize::from(text.len) - 1;
        self.0.extend_from_slice(&text.item[1..]);
        self.0.truncate(end);
    }

    /// An address with its comma.
    #[inline(always)]
    pub(crate) fn address_item(&mut self, text: &AddressText) {
        let end = self.0.len() + usize::from(text.len);
        self.0.extend_from_slice(&text.item);
        self.0.truncate(end);
    }

    /// Text from the chain, which may hold anything.
    #[inline]
    pub(crate) fn text(&mut self, text: &[u8]) {
        if is_plain(text) {
            self.raw("\"").0.extend_from_slice(text);
            self.raw("\"");
        } else {
            let text = String::from_utf8_lossy(text);
            serde_json::to_writer(&mut self.0, &text).expect("a vector takes every write");
        }
    }
}

/// Whether `text` is ASCII that needs no escape. Whole chunks are checked, which vectorizes.
#[inline(always)]
fn is_plain(text: &[u8]) -> bool {
    let plain = |bytes: &[u8]| {
        bytes
            .iter()
            .fold(true, |all, &byte| all & (byte as i8 >= 0x20) & (byte != b'"') & (byte != b'\\'))
    };
    match text.last_chunk::<16>() {
        Some(last) => {
            text.as_chunks::<16>().0.iter().fold(plain(last), |all, chunk| all & plain(chunk))
        }
        None => plain(text),
    }
}
