//! One entry of a getBlock answer, in any of the RPC's encodings, converted to Geyser's protobuf.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, de};
use serde_json::Value;
use serde_json::value::RawValue;
use slotflow_chain::addresses::VOTE_TEXT;
use slotflow_chain::transaction::{Failure, MAX_INSTRUCTION_DATA};
use slotflow_chain::{Address, Transaction, base58};

use super::either::{OrObject, Reference};
use super::{parsed, wire};
use slotflow_chain::protobuf::Writer;
use slotflow_chain::transaction::{Call, Signed};

/// Few transactions have more.
const USUAL_BYTES: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
enum ConvertError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("{0} is not valid")]
    Invalid(&'static str),
    #[error("an instruction names {0}, which is not among the account keys")]
    UnlistedAccount(String),
}

use ConvertError::Invalid;

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    transaction: OrObject<(String, &'a str), JsonSigned<'a>>,
    #[serde(borrow)]
    meta: Option<Meta<'a>>,
    #[serde(default)]
    version: Value,
}

#[derive(Deserialize)]
struct JsonSigned<'a> {
    #[serde(borrow)]
    signatures: Vec<&'a str>,
    message: Message<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message<'a> {
    header: Option<Header>,
    #[serde(borrow)]
    account_keys: Vec<OrObject<&'a str, Key<'a>>>,
    recent_blockhash: &'a str,
    instructions: Vec<Instruction<'a>>,
    address_table_lookups: Option<Vec<Lookup<'a>>>,
    transaction_config: Option<Config>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    num_required_signatures: u8,
    num_readonly_signed_accounts: u8,
    num_readonly_unsigned_accounts: u8,
}

#[derive(Deserialize)]
struct Key<'a> {
    pubkey: &'a str,
    signer: bool,
    writable: bool,
    source: Option<&'a str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lookup<'a> {
    account_key: &'a str,
    writable_indexes: Vec<u8>,
    readonly_indexes: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    priority_fee: Option<u64>,
    compute_unit_limit: Option<u64>,
    loaded_accounts_data_size_limit: Option<u64>,
    heap_size: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instruction<'a> {
    #[serde(borrow, alias = "programIdIndex")]
    program_id: Reference<'a>,
    #[serde(default)]
    accounts: Vec<Reference<'a>>,
    data: Option<&'a str>,
    parsed: Option<&'a RawValue>,
    stack_height: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Meta<'a> {
    err: Option<Value>,
    fee: u64,
    pre_balances: Vec<u64>,
    post_balances: Vec<u64>,
    #[serde(borrow)]
    inner_instructions: Option<Vec<InnerGroup<'a>>>,
    log_messages: Option<Vec<Line<'a>>>,
    pre_token_balances: Option<Vec<TokenBalance<'a>>>,
    post_token_balances: Option<Vec<TokenBalance<'a>>>,
    loaded_addresses: Option<Loaded<'a>>,
    return_data: Option<ReturnData<'a>>,
    compute_units_consumed: Option<u64>,
    cost_units: Option<u64>,
}

#[derive(Deserialize)]
struct Line<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct InnerGroup<'a> {
    index: u32,
    #[serde(borrow)]
    instructions: Vec<Instruction<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenBalance<'a> {
    account_index: u32,
    mint: &'a str,
    owner: Option<&'a str>,
    program_id: Option<&'a str>,
    ui_token_amount: TokenAmount<'a>,
}

#[derive(Deserialize)]
struct TokenAmount<'a> {
    amount: &'a str,
    decimals: u32,
}

#[derive(Default, Deserialize)]
struct Loaded<'a> {
    #[serde(borrow)]
    writable: Vec<&'a str>,
    readonly: Vec<&'a str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReturnData<'a> {
    program_id: &'a str,
    data: (String, de::IgnoredAny),
}

/// The accounts of a transaction whose message spells them out.
#[derive(Default)]
struct Accounts<'a> {
    all: Vec<&'a str>,
    /// Those from lookup tables, where the message lists them and the meta need not.
    loaded: Option<Loaded<'a>>,
}

/// An entry, as the bytes of a `SubscribeUpdateTransactionInfo`.
pub(super) struct Converted(pub(super) Vec<u8>);

impl<'de> Deserialize<'de> for Converted {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(Entry::deserialize(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

fn convert(entry: Entry<'_>) -> Result<Vec<u8>, ConvertError> {
    if entry.version.as_u64() > Some(1) {
        return Err(Invalid("a version above 1"));
    }
    let (signed, accounts) = match entry.transaction {
        OrObject::Object(json) => from_json(json, &entry.version)?,
        OrObject::Plain((text, encoding)) => {
            let bytes = if encoding == "base58" { data(&text)? } else { base64(&text)? };
            (
                wire::parse(&bytes).ok_or(Invalid("the transaction's wire format"))?,
                Accounts::default(),
            )
        }
    };
    let mut out = Writer(Vec::with_capacity(USUAL_BYTES));
    out.bytes(1, signed.signatures.first().ok_or(Invalid("an empty list of signatures"))?);
    out.nested(3, |out| signed.write(out));
    if let Some(meta) = entry.meta {
        out.nested(4, |out| meta.write(accounts, out))?;
    }
    if Transaction::parse(&out.0).is_ok_and(|transaction| transaction.is_vote()) {
        out.int(2, true);
    }
    // A copy of its own size leaves the buffer, which is in the cache, to the next entry.
    Ok(out.0.as_slice().into())
}

fn from_json<'a>(
    json: JsonSigned<'a>,
    version: &Value,
) -> Result<(Signed, Accounts<'a>), ConvertError> {
    let JsonSigned { signatures, message } = json;
    let mut accounts = Accounts::default();
    let (mut static_count, mut derived_header) = (0, [0u8; 3]);
    for key in message.account_keys {
        let (OrObject::Plain(pubkey) | OrObject::Object(Key { pubkey, .. })) = key;
        accounts.all.push(pubkey);
        match key {
            OrObject::Object(Key { source: Some("lookupTable"), .. }) => continue,
            OrObject::Object(Key { signer, writable, .. }) => {
                let [signers, readonly_signed, readonly_unsigned] = &mut derived_header;
                *signers = signers.saturating_add(signer.into());
                // Readonly keys come last. An earlier one was demoted by the runtime.
                let readonly = if signer { readonly_signed } else { readonly_unsigned };
                *readonly = if writable { 0 } else { readonly.saturating_add(1) };
            }
            OrObject::Plain(_) => {}
        }
        static_count += 1;
    }
    let versioned = version.is_number() || message.address_table_lookups.is_some();
    let lookups = message.address_table_lookups.unwrap_or_default();
    let (own, loaded) = accounts.all.split_at(static_count);
    if !loaded.is_empty() {
        let writable = lookups.iter().map(|lookup| lookup.writable_indexes.len()).sum();
        let (writable, readonly) = loaded.split_at_checked(writable).ok_or(Invalid("a lookup"))?;
        accounts.loaded = Some(Loaded { writable: writable.to_vec(), readonly: readonly.to_vec() });
    }
    let lookup = |lookup: Lookup<'_>| -> Result<_, ConvertError> {
        Ok([
            address(lookup.account_key)?.to_vec(),
            lookup.writable_indexes,
            lookup.readonly_indexes,
        ])
    };
    let top_level = |call: Instruction<'_>| -> Result<_, ConvertError> {
        Ok(Call { stack_height: None, ..call.resolve(&accounts.all)? })
    };
    let config = message.transaction_config.map(|config| {
        [
            config.priority_fee,
            config.compute_unit_limit,
            config.loaded_accounts_data_size_limit,
            config.heap_size,
        ]
    });
    let signed = Signed {
        signatures: signatures.into_iter().map(signature).collect::<Result<_, _>>()?,
        header: message.header.map_or(derived_header, |header| {
            [
                header.num_required_signatures,
                header.num_readonly_signed_accounts,
                header.num_readonly_unsigned_accounts,
            ]
        }),
        keys: own.iter().copied().map(address).collect::<Result<_, _>>()?,
        recent_blockhash: address(message.recent_blockhash)?,
        calls: message.instructions.into_iter().map(top_level).collect::<Result<_, _>>()?,
        versioned,
        lookups: lookups.into_iter().map(lookup).collect::<Result<_, _>>()?,
        config: config.or((*version == 1).then_some([None; 4])),
    };
    Ok((signed, accounts))
}

impl Instruction<'_> {
    fn resolve(self, all: &[&str]) -> Result<Call, ConvertError> {
        let index = |reference: &Reference<'_>| match *reference {
            Reference::Index(index) => Ok(index),
            Reference::Address(address) => (all.iter().position(|&key| key == address))
                .and_then(|position| u8::try_from(position).ok())
                .ok_or_else(|| ConvertError::UnlistedAccount(address.to_owned())),
        };
        // Most instructions are votes, whose fields are of no use.
        let is_vote = matches!(self.program_id, Reference::Address(VOTE_TEXT));
        let read = |text: &RawValue| {
            if is_vote { Ok(Value::Null) } else { serde_json::from_str(text.get()) }
        };
        let fields = self.parsed.map(read).transpose()?;
        let (accounts, data) = match (&fields, &self.program_id) {
            (Some(fields), Reference::Address(program)) => match parsed::rebuild(program, fields) {
                Some((accounts, data)) => {
                    (accounts.into_iter().map(Reference::Address).collect(), Some(data))
                }
                None => (Vec::new(), None),
            },
            _ => (
                self.accounts,
                Some(data(self.data.ok_or(Invalid("an instruction without data"))?)?),
            ),
        };
        Ok(Call {
            program: index(&self.program_id)?,
            accounts: accounts.iter().map(index).collect::<Result<_, _>>()?,
            data,
            stack_height: self.stack_height,
        })
    }
}

impl Meta<'_> {
    fn write(self, accounts: Accounts<'_>, out: &mut Writer) -> Result<(), ConvertError> {
        if let Some(error) = &self.err {
            out.nested(1, |out| out.bytes(1, Failure::encode(error)));
        }
        out.int(2, self.fee);
        out.packed(3, &self.pre_balances);
        out.packed(4, &self.post_balances);
        out.int(10, self.inner_instructions.is_none());
        for group in self.inner_instructions.unwrap_or_default() {
            out.nested(5, |out| {
                out.int(1, group.index);
                let mut calls = group.instructions.into_iter();
                calls
                    .try_for_each(|call| call.resolve(&accounts.all).map(|call| call.write(2, out)))
            })?;
        }
        out.int(11, self.log_messages.is_none());
        self.log_messages.iter().flatten().for_each(|Line(line)| out.bytes(6, &**line));
        for (field, balances) in [(7, self.pre_token_balances), (8, self.post_token_balances)] {
            balances
                .iter()
                .flatten()
                .for_each(|balance| out.nested(field, |out| balance.write(out)));
        }
        let loaded = accounts.loaded.or(self.loaded_addresses).unwrap_or_default();
        for (field, keys) in [(12, loaded.writable), (13, loaded.readonly)] {
            keys.into_iter().try_for_each(|key| address(key).map(|key| out.bytes(field, key)))?;
        }
        if let Some(returned) = self.return_data {
            let (program, data) = (address(returned.program_id)?, base64(&returned.data.0)?);
            out.nested(14, |out| {
                out.bytes(1, program);
                out.bytes(2, data);
            });
        }
        out.optional_int(16, self.compute_units_consumed);
        out.optional_int(17, self.cost_units);
        Ok(())
    }
}

impl TokenBalance<'_> {
    fn write(&self, out: &mut Writer) {
        out.int(1, self.account_index);
        out.bytes(2, self.mint);
        out.nested(3, |out| {
            out.int(2, self.ui_token_amount.decimals);
            out.bytes(3, self.ui_token_amount.amount);
        });
        out.bytes(4, self.owner.unwrap_or_default());
        out.bytes(5, self.program_id.unwrap_or_default());
    }
}

fn address(text: &str) -> Result<Address, ConvertError> {
    base58::decode_address(text).ok_or(Invalid("an address"))
}

fn signature(text: &str) -> Result<Vec<u8>, ConvertError> {
    base58::decode_signature(text).map(Into::into).ok_or(Invalid("a signature"))
}

fn data(text: &str) -> Result<Vec<u8>, ConvertError> {
    let bounded = Some(text).filter(|text| text.len() <= 2 * MAX_INSTRUCTION_DATA);
    bounded.and_then(base58::decode).ok_or(Invalid("some base58"))
}

fn base64(text: &str) -> Result<Vec<u8>, ConvertError> {
    BASE64_STANDARD.decode(text).map_err(|_| Invalid("some base64"))
}
