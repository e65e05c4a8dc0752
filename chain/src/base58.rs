//! Base58 for input of any length.
//!
//! Base58 text is most of what a subscriber is sent, and the textbook algorithm divides the whole
//! number once for each digit. Here the input is cut into 24-bit digits, and each is multiplied by
//! its place value, precomputed in base 58^5. The products are independent, so they fill vector
//! registers, and one pass of carries finishes the job. Input too long for the table is folded in
//! by Horner's rule. The vector width is chosen at run time.

use std::sync::LazyLock;

use crate::Address;

const ALPHABET: &[u8; 58] = b"123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz";
const LIMB_DIGITS: usize = 5;
const LIMB: u64 = 58u64.pow(LIMB_DIGITS as u32);
const LANES: usize = 8;
/// The most 24-bit digits that are converted by the table alone.
const TABLE_DIGITS: usize = 192;
/// The digits in one step of Horner's rule. Its multiplier has 40 limbs, and 42 products of two
/// limbs fit in 64 bits.
const STEP_DIGITS: usize = 48;

/// Eight adjacent limbs of each place value that reaches them.
struct Columns {
    first_place: usize,
    limbs: Vec<[u32; LANES]>,
}

struct Table {
    columns: Vec<Columns>,
    step: Vec<u32>,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let places: Vec<Vec<u32>> = std::iter::successors(Some(vec![1]), |place: &Vec<u32>| {
        Some(carry(place.iter().map(|&limb| u64::from(limb) << 24).chain([0])))
    })
    .take(TABLE_DIGITS)
    .collect();
    let columns = (0..limb_count(TABLE_DIGITS * 3)).step_by(LANES).map(|start| {
        let first_place = places.partition_point(|place| place.len() <= start);
        let lanes = |place: &Vec<u32>| {
            std::array::from_fn(|lane| place.get(start + lane).copied().unwrap_or(0))
        };
        Columns { first_place, limbs: places[first_place..].iter().map(lanes).collect() }
    });
    Table { columns: columns.collect(), step: places[STEP_DIGITS].clone() }
});

/// The text of every two-digit number, first character in the low byte.
static PAIRS: [u16; 58 * 58] = {
    let mut pairs = [0; 58 * 58];
    let mut n = 0;
    while n < pairs.len() {
        pairs[n] = u16::from_le_bytes([ALPHABET[n / 58], ALPHABET[n % 58]]);
        n += 1;
    }
    pairs
};

/// The text of `bytes`.
pub fn encode(bytes: &[u8]) -> String {
    let mut text = Vec::new();
    encode_into(bytes, &mut text);
    String::from_utf8(text).expect("the alphabet is ASCII")
}

/// Appends the text of `bytes` to `out`.
#[allow(unsafe_code)]
pub fn encode_into(bytes: &[u8], out: &mut Vec<u8>) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi2")]
        fn encode_avx2(bytes: &[u8], out: &mut Vec<u8>) {
            encode_portable(bytes, out);
        }
        // SAFETY: the processor has both features, as checked above.
        return unsafe { encode_avx2(bytes, out) };
    }
    encode_portable(bytes, out);
}

#[inline(always)]
fn encode_portable(bytes: &[u8], out: &mut Vec<u8>) {
    // Constant lengths let the compiler unroll the two commonest cases.
    match bytes.len() {
        32 => encode_short::<11, 64>(&bytes[..32], out),
        64 => encode_short::<22, 96>(&bytes[..64], out),
        0..=48 => encode_short::<16, 80>(bytes, out),
        len if len <= TABLE_DIGITS * 3 => encode_short::<TABLE_DIGITS, 800>(bytes, out),
        _ => encode_long(bytes, out),
    }
}

#[inline(always)]
fn encode_short<const DIGITS: usize, const TEXT: usize>(bytes: &[u8], out: &mut Vec<u8>) {
    let mut digits = [0; DIGITS];
    let digits = split_digits(bytes, &mut digits);
    let mut text = [ALPHABET[0]; TEXT];
    let (mut start, mut carried, mut limbs) = (TEXT, 0, limb_count(bytes.len()));
    for columns in &TABLE.columns[..limbs.div_ceil(LANES)] {
        for sum in column_sums(columns, digits).into_iter().take(limbs) {
            let value = sum + carried;
            carried = value / LIMB;
            start -= LIMB_DIGITS;
            text[start..start + LIMB_DIGITS].copy_from_slice(&limb_text((value % LIMB) as u32));
        }
        limbs = limbs.saturating_sub(LANES);
    }
    append(bytes, &text[start..], out);
}

#[inline(always)]
fn encode_long(bytes: &[u8], out: &mut Vec<u8>) {
    let mut limbs: Vec<u32> = Vec::new();
    for chunk in bytes.rchunks(STEP_DIGITS * 3).rev() {
        let mut sums = vec![0u64; limbs.len() + TABLE.step.len() + LANES];
        let mut digits = [0; STEP_DIGITS];
        let digits = split_digits(chunk, &mut digits);
        let groups = TABLE.columns.iter().take(limb_count(chunk.len()).div_ceil(LANES));
        for (columns, sums) in groups.zip(sums.as_chunks_mut().0) {
            *sums = column_sums(columns, digits);
        }
        for (shift, &factor) in TABLE.step.iter().enumerate() {
            for (sum, &limb) in sums[shift..].iter_mut().zip(&limbs) {
                *sum += u64::from(limb) * u64::from(factor);
            }
        }
        limbs = carry(sums.into_iter());
    }
    let mut text = vec![ALPHABET[0]; bytes.len()];
    text.extend(limbs.iter().rev().flat_map(|&limb| limb_text(limb)));
    append(bytes, &text, out);
}

/// Enough limbs for any number of `len` bytes: one holds 3.66 bytes.
const fn limb_count(len: usize) -> usize {
    (len * 280).div_ceil(1024)
}

/// Cuts a big-endian number into 24-bit digits, least significant first.
#[inline(always)]
fn split_digits<'a>(bytes: &[u8], digits: &'a mut [u32]) -> &'a [u32] {
    let (head, triples) = bytes.as_rchunks::<3>();
    for (digit, &[high, middle, low]) in digits.iter_mut().zip(triples.iter().rev()) {
        *digit = u32::from_be_bytes([0, high, middle, low]);
    }
    if !head.is_empty() {
        digits[triples.len()] = head.iter().fold(0, |digit, &byte| digit << 8 | u32::from(byte));
    }
    &digits[..bytes.len().div_ceil(3)]
}

#[inline(always)]
fn column_sums(columns: &Columns, digits: &[u32]) -> [u64; LANES] {
    let mut sums = [0; LANES];
    let digits = digits.get(columns.first_place..).unwrap_or_default();
    for (&digit, limbs) in digits.iter().zip(&columns.limbs) {
        for lane in 0..LANES {
            sums[lane] += u64::from(digit) * u64::from(limbs[lane]);
        }
    }
    sums
}

/// Turns oversized limbs into proper ones, without leading zeros.
fn carry(sums: impl Iterator<Item = u64>) -> Vec<u32> {
    let mut carried = 0;
    let reduce = |sum: u64| {
        let value = sum + carried;
        carried = value / LIMB;
        (value % LIMB) as u32
    };
    let mut limbs: Vec<u32> = sums.map(reduce).collect();
    limbs.truncate(limbs.iter().rposition(|&limb| limb != 0).map_or(0, |last| last + 1));
    limbs
}

#[inline(always)]
fn limb_text(limb: u32) -> [u8; LIMB_DIGITS] {
    const PAIR: u32 = 58 * 58;
    let pair = |value: u32| PAIRS[(value % PAIR) as usize].to_le_bytes();
    let ([_, a], [b, c], [d, e]) = (pair(limb / PAIR / PAIR), pair(limb / PAIR), pair(limb));
    [a, b, c, d, e]
}

/// Appends `padded`, keeping one leading zero digit for each leading zero byte.
#[inline(always)]
fn append(bytes: &[u8], padded: &[u8], out: &mut Vec<u8>) {
    let zero_bytes = bytes.iter().take_while(|&&byte| byte == 0).count();
    let zero_digits = padded.iter().take_while(|&&digit| digit == ALPHABET[0]).count();
    out.extend_from_slice(&padded[zero_digits - zero_bytes..]);
}

/// The bytes that `text` stands for, if it is base58. Time is quadratic in the length.
pub fn decode(text: &str) -> Option<Vec<u8>> {
    const VALUES: [Option<u8>; 256] = {
        let mut values = [None; 256];
        let mut value = 0;
        while value < ALPHABET.len() {
            values[ALPHABET[value] as usize] = Some(value as u8);
            value += 1;
        }
        values
    };
    let mut words: Vec<u64> = Vec::with_capacity(text.len() / 10 + 1);
    for chunk in text.as_bytes().chunks(10) {
        let scale = u128::from(58u64.pow(chunk.len() as u32));
        let mut carried = chunk.iter().try_fold(0, |value: u64, &digit| {
            Some(value * 58 + u64::from(VALUES[usize::from(digit)]?))
        })?;
        for word in &mut words {
            let wide = u128::from(*word) * scale + u128::from(carried);
            (*word, carried) = (wide as u64, (wide >> 64) as u64);
        }
        words.extend((carried != 0).then_some(carried));
    }
    let mut bytes = vec![0; text.bytes().take_while(|&digit| digit == ALPHABET[0]).count()];
    bytes.extend(words.iter().rev().flat_map(|word| word.to_be_bytes()).skip_while(|&b| b == 0));
    Some(bytes)
}

/// The address that `text` stands for, if it is one.
pub fn decode_address(text: impl AsRef<[u8]>) -> Option<Address> {
    let mut address = [0; 32];
    five8::decode_32(text, &mut address).ok().map(|()| address)
}

/// The signature that `text` stands for, if it is one.
pub fn decode_signature(text: &str) -> Option<[u8; 64]> {
    let mut signature = [0; 64];
    five8::decode_64(text, &mut signature).ok().map(|()| signature)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::ChaCha8Rng};

    use super::*;

    fn check(bytes: &[u8]) {
        let expected = bs58::encode(bytes).into_string();
        assert_eq!(encode(bytes), expected, "{} bytes", bytes.len());
        let mut portable = Vec::new();
        encode_portable(bytes, &mut portable);
        assert_eq!(portable, expected.as_bytes());
        assert_eq!(decode(&expected).as_deref(), Some(bytes));
    }

    #[test]
    fn agrees_with_the_textbook_algorithm() {
        let mut random = ChaCha8Rng::seed_from_u64(58);
        for len in (0..150).chain(570..582).chain([719, 720, 721, 1232, 3000]) {
            let mut bytes = vec![0xff; len];
            check(&bytes);
            random.fill_bytes(&mut bytes);
            check(&bytes);
            for zeros in [1.min(len), len / 2, len] {
                bytes[..zeros].fill(0);
                check(&bytes);
            }
        }
    }

    #[test]
    fn refuses_other_text() {
        assert_eq!(decode("abc0"), None);
        assert_eq!(decode("é"), None);
        assert_eq!(decode_address("abc"), None);
        assert_eq!(decode_address("1".repeat(32)), Some([0; 32]));
    }
}
