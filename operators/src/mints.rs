//! What the accounts of a mint say of it, as an RPC node gives them.

use curve25519_dalek::edwards::CompressedEdwardsY;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use slotflow_chain::Address;
use slotflow_chain::addresses::TOKEN_METADATA;

/// Token-2022's extensions follow the size of a token account, and a byte for the account's kind.
const EXTENSIONS_AT: usize = 166;
const METADATA_EXTENSION: u16 = 19;
/// Both kinds of metadata have an authority and the mint before the name.
const BEFORE_NAME: usize = 64;

/// What is known of a mint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct MintFacts {
    pub supply: Option<u64>,
    pub decimals: Option<u32>,
    pub name: Option<String>,
    pub symbol: Option<String>,
    pub uri: Option<String>,
}

impl MintFacts {
    /// From the data of the mint and of its [metadata account](metadata_address), or their absence.
    pub fn read(mint: &[u8], metadata: &[u8]) -> Self {
        let named = own_metadata(mint).or(metadata.get(1..));
        let mut rest = named.and_then(|data| data.get(BEFORE_NAME..)).unwrap_or_default();
        let mut text = || {
            let (len, after) = std::mem::take(&mut rest).split_first_chunk()?;
            let (text, after) = after.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            rest = after;
            Some(trimmed(&String::from_utf8_lossy(text)))
        };
        Self {
            supply: mint.get(36..).and_then(<[u8]>::first_chunk).copied().map(u64::from_le_bytes),
            decimals: mint.get(44).copied().map(Into::into),
            name: text(),
            symbol: text(),
            uri: text(),
        }
    }
}

fn own_metadata(mint: &[u8]) -> Option<&[u8]> {
    let mut rest = mint.get(EXTENSIONS_AT..)?;
    loop {
        let (&[a, b, c, d], after) = rest.split_first_chunk()?;
        let (own, after) = after.split_at_checked(u16::from_le_bytes([c, d]).into())?;
        if u16::from_le_bytes([a, b]) == METADATA_EXTENSION {
            return Some(own);
        }
        rest = after;
    }
}

/// Metaplex pads its text with zeros.
pub(crate) fn trimmed(text: &str) -> String {
    text.trim_end_matches('\0').into()
}

/// The account in which Metaplex keeps a mint's name.
pub fn metadata_address(mint: &Address) -> Address {
    let candidate = |bump: u8| {
        let seeds: [&[u8]; 6] = [
            b"metadata",
            &TOKEN_METADATA,
            mint,
            &[bump],
            &TOKEN_METADATA,
            b"ProgramDerivedAddress",
        ];
        Address::try_from(digest(&SHA256, &seeds.concat()).as_ref()).expect("32 bytes")
    };
    let has_no_key = |address: &Address| CompressedEdwardsY(*address).decompress().is_none();
    (0..=u8::MAX).rev().map(candidate).find(has_no_key).expect("half of all hashes will do")
}

#[cfg(test)]
mod tests {
    use slotflow_chain::addresses::{USDC, address};

    use super::*;

    #[test]
    fn the_metadata_account_is_where_metaplex_puts_it() {
        let found = metadata_address(&address(USDC));
        assert_eq!(found, address("5x38Kp4hvdomTCnCrAny4UtMUt5rQBdB6px2K1Ui45Wq"));
    }
}
