//! Writes the protobuf that every transaction is held in, with our two additions to it.

use prost::encoding::encode_varint;
use slotflow_chain::transaction::DATA_UNKNOWN_FIELD;

#[derive(Default)]
pub(super) struct Writer(pub(super) Vec<u8>);

impl Writer {
    pub(super) fn int(&mut self, field: u64, value: impl Into<u64>) {
        encode_varint(field << 3, &mut self.0);
        encode_varint(value.into(), &mut self.0);
    }

    pub(super) fn optional_int(&mut self, field: u64, value: Option<impl Into<u64>>) {
        value.into_iter().for_each(|value| self.int(field, value));
    }

    pub(super) fn bytes(&mut self, field: u64, bytes: impl AsRef<[u8]>) {
        encode_varint(field << 3 | 2, &mut self.0);
        encode_varint(bytes.as_ref().len() as u64, &mut self.0);
        self.0.extend_from_slice(bytes.as_ref());
    }

    pub(super) fn packed(&mut self, field: u64, values: &[u64]) {
        self.nested(field, |list| {
            values.iter().for_each(|&value| encode_varint(value, &mut list.0))
        });
    }

    pub(super) fn nested<T>(&mut self, field: u64, write: impl FnOnce(&mut Self) -> T) -> T {
        let mut inner = Self(Vec::with_capacity(256));
        let result = write(&mut inner);
        self.bytes(field, inner.0);
        result
    }
}

/// An instruction, whatever encoding it came in.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Call {
    pub(super) program: u8,
    pub(super) accounts: Vec<u8>,
    pub(super) data: Option<Vec<u8>>,
    pub(super) stack_height: Option<u32>,
}

impl Call {
    pub(super) fn write(&self, field: u64, out: &mut Writer) {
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
pub(super) struct Signed {
    pub(super) signatures: Vec<Vec<u8>>,
    /// Required signatures, readonly signed accounts, readonly unsigned accounts.
    pub(super) header: [u8; 3],
    pub(super) keys: Vec<[u8; 32]>,
    pub(super) recent_blockhash: [u8; 32],
    pub(super) calls: Vec<Call>,
    pub(super) versioned: bool,
    /// Each table's address, writable indexes and readonly indexes.
    pub(super) lookups: Vec<[Vec<u8>; 3]>,
    /// A v1 message's priority fee, compute limit, loaded data limit and heap size.
    pub(super) config: Option<[Option<u64>; 4]>,
}

impl Signed {
    pub(super) fn write(&self, out: &mut Writer) {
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
