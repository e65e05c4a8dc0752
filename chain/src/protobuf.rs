//! A protobuf reader that borrows from its input and allocates nothing, and a writer to match.
//!
//! An owned decode of a transaction costs more than matching and rendering it, so the hot path
//! walks the wire format instead. Unknown fields are skipped, as in any protobuf reader.

/// The bytes are not a protobuf message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("protobuf is cut short or corrupt")]
pub struct Corrupt;

/// The value of one field.
#[derive(Debug, Clone, Copy)]
pub enum Value<'a> {
    /// An integer, a bool or an enum.
    Int(u64),
    /// Bytes, a string, a nested message or a packed list.
    Bytes(&'a [u8]),
    /// A fixed-width number, which no field that we read is.
    Fixed,
}

/// The fields of a message, in the order written.
#[derive(Debug, Clone, Copy, Default)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The next field's number and value.
    #[inline(always)]
    pub fn read(&mut self) -> Result<Option<(u64, Value<'a>)>, Corrupt> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        let value = match key & 7 {
            2 => {
                let len = self.varint()?;
                Value::Bytes(self.split(len)?)
            }
            0 => Value::Int(self.varint()?),
            1 => self.split(8).map(|_| Value::Fixed)?,
            5 => self.split(4).map(|_| Value::Fixed)?,
            _ => return Err(Corrupt),
        };
        Ok(Some((key >> 3, value)))
    }

    /// Each value of a field of bytes.
    #[inline(always)]
    pub fn bytes_in(self, field: u64) -> impl Iterator<Item = &'a [u8]> {
        self.filter_map(move |(number, value)| match value {
            Value::Bytes(bytes) if number == field => Some(bytes),
            _ => None,
        })
    }

    /// The next bare integer, as in a packed list or before a delimited message.
    #[inline(always)]
    pub fn varint(&mut self) -> Result<u64, Corrupt> {
        if let [byte @ 0..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok(u64::from(*byte));
        }
        let mut value = 0;
        for (position, &byte) in self.0.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * position);
            if byte < 0x80 {
                self.0 = &self.0[position + 1..];
                return Ok(value);
            }
        }
        Err(Corrupt)
    }

    #[inline(always)]
    fn split(&mut self, len: u64) -> Result<&'a [u8], Corrupt> {
        let len = usize::try_from(len).map_err(|_| Corrupt)?;
        self.0.split_off(..len).ok_or(Corrupt)
    }
}

/// The fields up to the first that is corrupt.
impl<'a> Iterator for Fields<'a> {
    type Item = (u64, Value<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.read().ok().flatten()
    }
}

/// A message being written.
#[derive(Default)]
pub struct Writer(pub Vec<u8>);

impl Writer {
    /// A bare integer.
    #[inline]
    pub fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }

    /// An integer, a bool or an enum.
    #[inline]
    pub fn int(&mut self, field: u64, value: impl Into<u64>) {
        self.varint(field << 3);
        self.varint(value.into());
    }

    /// An integer, if there is one.
    pub fn optional_int(&mut self, field: u64, value: Option<impl Into<u64>>) {
        value.into_iter().for_each(|value| self.int(field, value));
    }

    /// Bytes or a string.
    #[inline]
    pub fn bytes(&mut self, field: u64, bytes: impl AsRef<[u8]>) {
        self.varint(field << 3 | 2);
        self.varint(bytes.as_ref().len() as u64);
        self.0.extend_from_slice(bytes.as_ref());
    }

    /// A packed list.
    pub fn packed(&mut self, field: u64, values: &[u64]) {
        self.nested(field, |list| values.iter().for_each(|&value| list.varint(value)));
    }

    /// Whatever `write` appends, as one field.
    #[inline]
    pub fn nested<T>(&mut self, field: u64, write: impl FnOnce(&mut Self) -> T) -> T {
        self.varint(field << 3 | 2);
        self.0.push(0);
        let start = self.0.len();
        let result = write(self);
        let end = self.0.len();
        // The length is written last, and all of it but the first byte has to be moved in front.
        self.varint((end - start) as u64);
        self.0[start - 1] = self.0.remove(end);
        let extra = self.0.len() - end;
        self.0[start..].rotate_right(extra);
        result
    }
}
