//! Which of two mints is the quote. It is the same for a pair on every DEX.

use slotflow_chain::addresses::{USDC, USDT, WRAPPED_SOL};

/// From the most to the least like money.
const QUOTES: [&str; 5] = [
    USDC,
    USDT,
    "USD1ttGY1N17NEEHLmELoaybftRBUSErhqYiQzvEmuB",
    "2b1kV6DkPAnxd5ixfnxCpjxmKwqjjaYmCZfHsFu24GXo",
    WRAPPED_SOL,
];

/// Whether `mint` is the quote against `other`.
pub(crate) fn is_quote(mint: &[u8], other: &[u8]) -> bool {
    let rank = |mint: &[u8]| QUOTES.iter().position(|quote| quote.as_bytes() == mint);
    (rank(mint).unwrap_or(QUOTES.len()), mint) < (rank(other).unwrap_or(QUOTES.len()), other)
}
