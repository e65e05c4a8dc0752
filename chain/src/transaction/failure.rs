//! Why a transaction failed, between Geyser's bincode and the RPC's JSON.
//!
//! The bytes are the truth, and an error newer than this program still means failure. Two cases
//! are beyond Solana's own crate: `BorshIoError` as old validators gave it, with a message, and an
//! unknown error read from JSON, which is kept as that JSON behind a tag of ours.

use serde_json::{Value, json};
use solana_transaction_error::TransactionError;

const INSTRUCTION_ERROR: u32 = 8;
const BORSH_IO_ERROR: u32 = 44;
const JSON_TAG: [u8; 4] = [0xff; 4];

/// A `TransactionError` in bincode.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Failure<'a>(pub &'a [u8]);

impl Failure<'_> {
    /// The bytes for an error as the RPC prints it.
    pub fn encode(error: &Value) -> Vec<u8> {
        let details = &error["InstructionError"];
        let encoded = if let Some(message) = details[1]["BorshIoError"].as_str() {
            let index = details[0].as_u64().and_then(|index| u8::try_from(index).ok());
            index.map(|index| {
                bincode::serialize(&(INSTRUCTION_ERROR, index, BORSH_IO_ERROR, message))
            })
        } else if let Some(digits) =
            error["Unknown"].as_str().and_then(|hex| hex.strip_prefix("0x"))
        {
            hex::decode(digits).ok().map(Ok)
        } else {
            let known = serde_json::from_value::<TransactionError>(error.clone()).ok();
            known.map(|error| bincode::serialize(&error))
        };
        encoded
            .and_then(Result::ok)
            .unwrap_or_else(|| [&JSON_TAG, error.to_string().as_bytes()].concat())
    }

    /// The error as the RPC prints it, if it is one that we know.
    pub fn known_json(self) -> Option<String> {
        if let Some(text) = self.0.strip_prefix(&JSON_TAG) {
            return Some(serde_json::from_slice::<Value>(text).ok()?.to_string());
        }
        if let Ok((INSTRUCTION_ERROR, index, BORSH_IO_ERROR, message)) =
            bincode::deserialize::<(u32, u8, u32, &str)>(self.0)
        {
            return Some(
                json!({"InstructionError": [index, {"BorshIoError": message}]}).to_string(),
            );
        }
        serde_json::to_string(&bincode::deserialize::<TransactionError>(self.0).ok()?).ok()
    }

    /// The error as the RPC prints it, or else its bytes, as `{"Unknown":"0x…"}`.
    pub fn json(self) -> String {
        let unknown = || json!({"Unknown": format!("0x{}", hex::encode(self.0))}).to_string();
        self.known_json().unwrap_or_else(unknown)
    }

    /// Which top-level instruction failed, if one did.
    pub fn instruction(self) -> Option<usize> {
        let (tag, index) = bincode::deserialize::<(u32, u8)>(self.0).ok()?;
        (tag == INSTRUCTION_ERROR).then_some(index.into())
    }

    /// What that instruction failed with, in the validator's words.
    pub fn instruction_message(self) -> Option<String> {
        match bincode::deserialize(self.0).ok()? {
            TransactionError::InstructionError(_, error) => Some(error.to_string()),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_survives_the_round_trip() {
        for (text, bytes) in [
            (r#""AccountInUse""#, Some("00000000")),
            (r#"{"InstructionError":[2,{"Custom":6001}]}"#, Some("08000000021900000071170000")),
            (r#"{"DuplicateInstruction":1}"#, Some("1e00000001")),
            (r#"{"InsufficientFundsForRent":{"account_index":4}}"#, Some("1f00000004")),
            (r#"{"InstructionError":[1,"BorshIoError"]}"#, Some("08000000012c000000")),
            (
                r#"{"InstructionError":[1,{"BorshIoError":"no"}]}"#,
                Some("08000000012c00000002000000000000006e6f"),
            ),
            (r#"{"Unknown":"0xc800000007"}"#, Some("c800000007")),
            (r#"{"InventedNextYear":[1,"x"]}"#, None),
        ] {
            let encoded = Failure::encode(&serde_json::from_str(text).unwrap());
            assert!(bytes.is_none_or(|bytes| bytes == hex::encode(&encoded)), "{text}");
            assert_eq!(Failure(&encoded).json(), text);
        }
    }

    #[test]
    fn an_unknown_error_keeps_its_bytes() {
        assert_eq!(Failure(&[200, 0, 0, 0, 7]).json(), r#"{"Unknown":"0xc800000007"}"#);
        assert_eq!(Failure(&[]).json(), r#"{"Unknown":"0x"}"#);
    }
}
