//! Writes a transaction's message as the protobuf that every transaction is held in.

use super::DATA_UNKNOWN_FIELD;
use crate::protobuf::Writer;

/// An instruction, whatever encoding it came in.
#[derive(Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Call {
    pub program: u8,
    pub accounts: Vec<u8>,
    pub data: Option<Vec<u8>>,
    pub stack_height: Option<u32>,
}

impl Call {
    /// Writes it as `field` of a message.
    pub fn write(&self, field: u64, out: &mut Writer) {
        out.nested(field, |out| {
            out.int(1, self.program);
            out.bytes(2, &self.accounts);
            match &self.data {
                Some(data) => out.bytes(3, data),
                None => out.int(DATA_UNKNOWN_FIELD, true),
            }
            out.optional_int(4, self.stack_height);
        });
    }
}

/// A transaction's signatures and message, whatever encoding they came in.
#[derive(Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Signed {
    pub signatures: Vec<Vec<u8>>,
    /// Required signatures, readonly signed accounts, readonly unsigned accounts.
    pub header: [u8; 3],
    pub keys: Vec<[u8; 32]>,
    pub recent_blockhash: [u8; 32],
    pub calls: Vec<Call>,
    pub versioned: bool,
    /// Each table's address, writable indexes and readonly indexes.
    pub lookups: Vec<[Vec<u8>; 3]>,
    /// A v1 message's priority fee, compute limit, loaded data limit and heap size.
    pub config: Option<[Option<u64>; 4]>,
}

impl Signed {
    /// Writes the fields of Geyser's `Transaction`.
    pub fn write(&self, out: &mut Writer) {
        self.signatures.iter().for_each(|signature| out.bytes(1, signature));
        out.nested(2, |out| {
            out.nested(1, |out| {
                (1..).zip(self.header).for_each(|(field, count)| out.int(field, count))
            });
            self.keys.iter().for_each(|key| out.bytes(2, key));
            out.bytes(3, self.recent_blockhash);
            self.calls.iter().for_each(|call| call.write(4, out));
            out.int(5, self.versioned);
            for lookup in &self.lookups {
                out.nested(6, |out| {
                    (1..).zip(lookup).for_each(|(field, part)| out.bytes(field, part))
                });
            }
            if let Some(config) = self.config {
                out.nested(7, |out| {
                    (1..).zip(config).for_each(|(field, value)| out.optional_int(field, value))
                });
            }
        });
    }
}
