//! Solana's wire format for legacy, v0 and v1 transactions, as the base64 encoding carries it.

use slotflow_chain::transaction::{Call, Signed};

const V0: u8 = 0x80;
const V1: u8 = 0x81;

/// Reads a whole transaction.
pub(super) fn parse(bytes: &[u8]) -> Option<Signed> {
    let mut input = Input(bytes);
    let signed = if input.skip(V1) { input.v1()? } else { input.legacy_or_v0()? };
    input.0.is_empty().then_some(signed)
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn legacy_or_v0(&mut self) -> Option<Signed> {
        let signatures = self.list(|input| input.bytes(64))?;
        let versioned = self.skip(V0);
        let header = self.array().filter(|header: &[u8; 3]| header[0] < V0)?;
        let (keys, recent_blockhash) = (self.list(Self::array)?, self.array()?);
        let calls = self.list(|input| {
            let (program, accounts) = (input.byte()?, input.byte_list()?);
            Some(Call { program, accounts, data: Some(input.byte_list()?), stack_height: None })
        })?;
        let lookup =
            |input: &mut Self| Some([input.bytes(32)?, input.byte_list()?, input.byte_list()?]);
        let lookups = if versioned { self.list(lookup)? } else { Vec::new() };
        Some(Signed {
            signatures,
            header,
            keys,
            recent_blockhash,
            calls,
            versioned,
            lookups,
            config: None,
        })
    }

    /// SIMD-0385. Each bit of the mask stands for four bytes of config, and signatures come last.
    fn v1(&mut self) -> Option<Signed> {
        let (header, mask, recent_blockhash) = (self.array::<3>()?, self.u32()?, self.array()?);
        let (call_count, key_count) = (self.byte()?, self.byte()?);
        let keys = self.repeat(key_count.into(), Self::array)?;
        let mut words = [None; 32];
        for bit in (0..32).filter(|bit| mask >> bit & 1 == 1) {
            words[bit] = Some(u64::from(self.u32()?));
        }
        let priority_fee = words[0].zip(words[1]).map(|(low, high)| high << 32 | low);
        let shapes = self.repeat(call_count.into(), Self::array::<4>)?.into_iter();
        let calls = shapes.map(|[program, accounts, low, high]| {
            let accounts = self.bytes(accounts.into())?;
            let data = Some(self.bytes(u16::from_le_bytes([low, high]).into())?);
            Some(Call { program, accounts, data, stack_height: None })
        });
        Some(Signed {
            calls: calls.collect::<Option<_>>()?,
            signatures: self.repeat(header[0].into(), |input| input.bytes(64))?,
            header,
            keys,
            recent_blockhash,
            versioned: true,
            lookups: Vec::new(),
            config: Some([priority_fee, words[2], words[3], words[4]]),
        })
    }

    fn skip(&mut self, marker: u8) -> bool {
        self.0.strip_prefix(&[marker]).map(|rest| self.0 = rest).is_some()
    }

    fn bytes(&mut self, len: usize) -> Option<Vec<u8>> {
        self.0.split_off(..len).map(<[u8]>::to_vec)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A "compact u16", which is a varint.
    fn len(&mut self) -> Option<usize> {
        prost::decode_length_delimiter(&mut self.0).ok().filter(|&len| len <= u16::MAX.into())
    }

    fn byte_list(&mut self) -> Option<Vec<u8>> {
        self.len().and_then(|len| self.bytes(len))
    }

    fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.len().and_then(|len| self.repeat(len, item))
    }

    fn repeat<T>(
        &mut self,
        count: usize,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        (0..count).map(|_| item(self)).collect()
    }
}
