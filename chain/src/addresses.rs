//! The programs and mints that the chain's rules are written around.

use crate::Address;

/// The address with this base58 text, for a constant.
pub const fn address(text: &str) -> Address {
    bs58::decode(text.as_bytes()).into_array_const_unwrap()
}

/// The System program.
pub const SYSTEM: Address = address(SYSTEM_TEXT);
/// The same, as rows have it.
pub const SYSTEM_TEXT: &str = "11111111111111111111111111111111";
/// SPL Token.
pub const TOKEN: Address = address("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA");
/// Token-2022.
pub const TOKEN_2022: Address = address("TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb");
/// The associated token account program.
pub const ASSOCIATED_TOKEN: Address = address("ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL");
/// The stake program.
pub const STAKE: Address = address("Stake11111111111111111111111111111111111111");
/// The vote program.
pub const VOTE: Address = address(VOTE_TEXT);
/// The same, in base58.
pub const VOTE_TEXT: &str = "Vote111111111111111111111111111111111111111";
/// Metaplex's token metadata program.
pub const TOKEN_METADATA: Address = address("metaqbxxUerdq28cj1RbAWkYQm3ybzjb6a8bt518x1s");

/// The mint of wrapped SOL.
pub const WRAPPED_SOL: &str = "So11111111111111111111111111111111111111112";
/// The same under Token-2022.
pub const WRAPPED_SOL_2022: &str = "9pan9bMn5HatX4EJdBwg9VgCa7Uz5HL8N1m5D3NdXejP";
/// The mint of USDC.
pub const USDC: &str = "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v";
/// The mint of USDT.
pub const USDT: &str = "Es9vMFrzaCERmJfrF4H2FYD4KCoNkY11McCe8BenwNYB";
/// The decimals of SOL, wrapped or not.
pub const SOL_DECIMALS: u32 = 9;
