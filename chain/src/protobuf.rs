//! A protobuf reader that borrows from its input and allocates nothing.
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
                Value::Bytes(self.take(len)?)
            }
            0 => Value::Int(self.varint()?),
            1 => self.take(8).map(|_| Value::Fixed)?,
            5 => self.take(4).map(|_| Value::Fixed)?,
            _ => return Err(Corrupt),
        };
        Ok(Some((key >> 3, value)))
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
    fn take(&mut self, len: u64) -> Result<&'a [u8], Corrupt> {
        let len = usize::try_from(len).map_err(|_| Corrupt)?;
        self.0.split_off(..len).ok_or(Corrupt)
    }
}
