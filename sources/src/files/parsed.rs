//! Rebuilds the instructions that the jsonParsed encoding replaced with their fields.
//!
//! Each kind has a layout: its tag, its accounts in order, and its arguments in order. The RPC
//! leaves out accounts and bytes that a program ignores, and those cannot be brought back.

use serde_json::Value;
use slotflow_chain::base58;

use self::Argument::{Authority, Extensions, Fixed, Key, OptionalKey, Seed, Text, U8, U64, Words};

const SYSTEM: &str = "11111111111111111111111111111111";
const TOKEN: &str = "TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA";
const TOKEN_2022: &str = "TokenzQdBNbLqP5VEhdkAS6EPFLC1PHnBqCXEpPxuEb";
const ASSOCIATED_TOKEN: &str = "ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL";
const STAKE: &str = "Stake11111111111111111111111111111111111111";
const MEMO_1: &str = "Memo1UhkJRfHyvLMcVucJwxXeuD728EqVDDwQDxFMNo";
const MEMO: &str = "MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr";
const TOKEN_BATCH: u8 = 255;

/// In the order of their numbers.
const AUTHORITY_TYPES: &str = "mintTokens freezeAccount accountOwner closeAccount transferFeeConfig \
    withheldWithdraw closeMint interestRate permanentDelegate confidentialTransferMint \
    transferHookProgramId confidentialTransferFeeConfig metadataPointer groupPointer \
    groupMemberPointer scaledUiAmount pause permissionedBurn";
const EXTENSION_TYPES: &str = "uninitialized transferFeeConfig transferFeeAmount mintCloseAuthority \
    confidentialTransferMint confidentialTransferAccount defaultAccountState immutableOwner \
    memoTransfer nonTransferable interestBearingConfig cpiGuard permanentDelegate \
    nonTransferableAccount transferHook transferHookAccount confidentialTransferFeeConfig \
    confidentialTransferFeeAmount metadataPointer tokenMetadata groupPointer groupMemberPointer \
    tokenGroup tokenGroupMember confidentialMintBurn scaledUiAmount pausable pausableAccount \
    permissionedBurn";

/// How to write a field, which is named by its path in `info`.
#[derive(Clone, Copy)]
enum Argument {
    U8(&'static str),
    U64(&'static str),
    Key(&'static str),
    OptionalKey(&'static str),
    /// A string after its length.
    Seed(&'static str),
    /// The same, with a shorter length.
    Words(&'static str),
    /// A string to the end.
    Text(&'static str),
    Fixed(&'static [u8]),
    Authority,
    Extensions,
}

/// A tag, the fields that may hold accounts, and the arguments.
type Layout = (&'static [u8], &'static str, &'static [Argument]);

/// The accounts and data of an instruction, if it is one that can be rebuilt.
pub(super) fn rebuild<'a>(program: &str, parsed: &'a Value) -> Option<(Vec<&'a str>, Vec<u8>)> {
    if program == MEMO || program == MEMO_1 {
        return Some((Vec::new(), parsed.as_str()?.into()));
    }
    let (kind, info) = (parsed["type"].as_str()?, &parsed["info"]);
    let (tag, account_fields, arguments) = match program {
        SYSTEM => system(kind, info)?,
        TOKEN | TOKEN_2022 if kind == "batch" => return batch(program, info),
        TOKEN | TOKEN_2022 => token(kind, info)?,
        STAKE => stake(kind, info)?,
        ASSOCIATED_TOKEN => associated_token(kind)?,
        _ => return None,
    };
    let mut accounts = Vec::new();
    for field in account_fields.split(' ').map(|name| &info[name]) {
        accounts.extend(field.as_str());
        accounts.extend(field.as_array().into_iter().flatten().filter_map(Value::as_str));
    }
    let mut data = tag.to_vec();
    arguments.iter().try_for_each(|argument| argument.write(info, &mut data))?;
    Some((accounts, data))
}

#[rustfmt::skip]
fn system(kind: &str, info: &Value) -> Option<Layout> {
    const CREATE: &[Argument] = &[U64("lamports"), U64("space"), Key("owner")];
    Some(match kind {
        "createAccount" => (&[0, 0, 0, 0], "source newAccount", CREATE),
        "assign" => (&[1, 0, 0, 0], "account", &[Key("owner")]),
        "transfer" => (&[2, 0, 0, 0], "source destination", &[U64("lamports")]),
        "createAccountWithSeed" => (
            &[3, 0, 0, 0],
            if info["base"] == info["source"] { "source newAccount" } else { "source newAccount base" },
            &[Key("base"), Seed("seed"), U64("lamports"), U64("space"), Key("owner")],
        ),
        "advanceNonce" => (&[4, 0, 0, 0], "nonceAccount recentBlockhashesSysvar nonceAuthority", &[]),
        "withdrawFromNonce" => (&[5, 0, 0, 0], "nonceAccount destination recentBlockhashesSysvar rentSysvar nonceAuthority", &[U64("lamports")]),
        "initializeNonce" => (&[6, 0, 0, 0], "nonceAccount recentBlockhashesSysvar rentSysvar", &[Key("nonceAuthority")]),
        "authorizeNonce" => (&[7, 0, 0, 0], "nonceAccount nonceAuthority", &[Key("newAuthorized")]),
        "allocate" => (&[8, 0, 0, 0], "account", &[U64("space")]),
        "allocateWithSeed" => (&[9, 0, 0, 0], "account base", &[Key("base"), Seed("seed"), U64("space"), Key("owner")]),
        "assignWithSeed" => (&[10, 0, 0, 0], "account base", &[Key("base"), Seed("seed"), Key("owner")]),
        "transferWithSeed" => (&[11, 0, 0, 0], "source sourceBase destination", &[U64("lamports"), Seed("sourceSeed"), Key("sourceOwner")]),
        "upgradeNonce" => (&[12, 0, 0, 0], "nonceAccount", &[]),
        "createAccountAllowPrefund" if info["lamports"].is_null() => (&[13, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], "newAccount", &[U64("space"), Key("owner")]),
        "createAccountAllowPrefund" => (&[13, 0, 0, 0], "newAccount source", CREATE),
        _ => return None,
    })
}

#[rustfmt::skip]
fn token(kind: &str, info: &Value) -> Option<Layout> {
    const AMOUNT: &[Argument] = &[U64("amount")];
    const CHECKED: &[Argument] = &[U64("tokenAmount/amount"), U8("tokenAmount/decimals")];
    const NEW_MINT: &[Argument] = &[U8("decimals"), Key("mintAuthority"), OptionalKey("freezeAuthority")];
    const MOVE: &str = "source destination authority multisigAuthority signers";
    const MOVE_CHECKED: &str = "source mint destination authority multisigAuthority signers";
    const MINT: &str = "mint account mintAuthority multisigMintAuthority signers";
    const BURN: &str = "account mint authority multisigAuthority signers";
    const FREEZE: &str = "account mint freezeAuthority multisigFreezeAuthority signers";
    Some(match kind {
        "initializeMint" => (&[0], "mint rentSysvar", NEW_MINT),
        "initializeAccount" => (&[1], "account mint owner rentSysvar", &[]),
        "initializeMultisig" => (&[2], "multisig rentSysvar signers", &[U8("m")]),
        "transfer" => (&[3], MOVE, AMOUNT),
        "approve" => (&[4], "source delegate owner multisigOwner signers", AMOUNT),
        "revoke" => (&[5], "source owner multisigOwner signers", &[]),
        "setAuthority" => (&[6], "mint account authority multisigAuthority signers", &[Authority, OptionalKey("newAuthority")]),
        "mintTo" => (&[7], MINT, AMOUNT),
        "burn" => (&[8], BURN, AMOUNT),
        "closeAccount" => (&[9], "account destination owner multisigOwner signers", &[]),
        "freezeAccount" => (&[10], FREEZE, &[]),
        "thawAccount" => (&[11], FREEZE, &[]),
        "transferChecked" => (&[12], MOVE_CHECKED, CHECKED),
        "approveChecked" => (&[13], "source mint delegate owner multisigOwner signers", CHECKED),
        "mintToChecked" => (&[14], MINT, CHECKED),
        "burnChecked" => (&[15], BURN, CHECKED),
        "initializeAccount2" => (&[16], "account mint rentSysvar", &[Key("owner")]),
        "syncNative" => (&[17], "account", &[]),
        "initializeAccount3" => (&[18], "account mint", &[Key("owner")]),
        "initializeMultisig2" => (&[19], "multisig signers", &[U8("m")]),
        "initializeMint2" => (&[20], "mint", NEW_MINT),
        "getAccountDataSize" => (&[21], "mint", &[Extensions]),
        "initializeImmutableOwner" => (&[22], "account", &[]),
        "amountToUiAmount" => (&[23], "mint", AMOUNT),
        "uiAmountToAmount" => (&[24], "mint", &[Text("uiAmount")]),
        "transferCheckedWithFee" => (&[26, 1], MOVE_CHECKED, &[U64("tokenAmount/amount"), U8("tokenAmount/decimals"), U64("feeAmount/amount")]),
        "withdrawWithheldTokensFromMint" => (&[26, 2], "mint feeRecipient withdrawWithheldAuthority multisigWithdrawWithheldAuthority signers", &[]),
        "harvestWithheldTokensToMint" => (&[26, 4], "mint sourceAccounts", &[]),
        "initializeTokenMetadata" => (&[210, 225, 30, 162, 88, 184, 77, 141], "metadata updateAuthority mint mintAuthority", &[Words("name"), Words("symbol"), Words("uri")]),
        "withdrawExcessLamports" => (&[38], MOVE, &[]),
        "unwrapLamports" if info["amount"].is_null() => (&[45, 0], MOVE, &[]),
        "unwrapLamports" => (&[45, 1], MOVE, AMOUNT),
        _ => return None,
    })
}

#[rustfmt::skip]
fn stake(kind: &str, info: &Value) -> Option<Layout> {
    const LAMPORTS: &[Argument] = &[U64("lamports")];
    const MOVE: &str = "source destination stakeAuthority";
    Some(match kind {
        "initialize" => (&[0, 0, 0, 0], "stakeAccount rentSysvar", &[Key("authorized/staker"), Key("authorized/withdrawer"), U64("lockup/unixTimestamp"), U64("lockup/epoch"), Key("lockup/custodian")]),
        "authorize" => (
            &[1, 0, 0, 0],
            "stakeAccount clockSysvar authority custodian",
            if info["authorityType"] == "Staker" { &[Key("newAuthority"), Fixed(&[0; 4])] } else { &[Key("newAuthority"), Fixed(&[1, 0, 0, 0])] },
        ),
        "delegate" => (&[2, 0, 0, 0], "stakeAccount voteAccount clockSysvar stakeHistorySysvar stakeConfigAccount stakeAuthority", &[]),
        "split" => (&[3, 0, 0, 0], "stakeAccount newSplitAccount stakeAuthority", LAMPORTS),
        "withdraw" => (&[4, 0, 0, 0], "stakeAccount destination clockSysvar stakeHistorySysvar withdrawAuthority custodian", LAMPORTS),
        "deactivate" => (&[5, 0, 0, 0], "stakeAccount clockSysvar stakeAuthority", &[]),
        "merge" => (&[7, 0, 0, 0], "destination source clockSysvar stakeHistorySysvar stakeAuthority", &[]),
        "moveStake" => (&[16, 0, 0, 0], MOVE, LAMPORTS),
        "moveLamports" => (&[17, 0, 0, 0], MOVE, LAMPORTS),
        _ => return None,
    })
}

fn associated_token(kind: &str) -> Option<Layout> {
    const CREATE: &str = "source account wallet mint systemProgram tokenProgram rentSysvar";
    const RECOVER: &str =
        "nestedSource nestedMint destination nestedOwner ownerMint wallet tokenProgram";
    Some(match kind {
        // The program reads no data and a zero byte alike, and the RPC does not say which it was.
        "create" => (&[], CREATE, &[]),
        "createIdempotent" => (&[1], CREATE, &[]),
        "recoverNested" => (&[2], RECOVER, &[]),
        _ => return None,
    })
}

/// Each member is its number of accounts, its length and its data.
fn batch<'a>(program: &str, info: &'a Value) -> Option<(Vec<&'a str>, Vec<u8>)> {
    let (mut accounts, mut data) = (Vec::new(), vec![TOKEN_BATCH]);
    for member in info["instructions"].as_array()? {
        let (own_accounts, own_data) = rebuild(program, member)?;
        data.extend([u8::try_from(own_accounts.len()).ok()?, u8::try_from(own_data.len()).ok()?]);
        data.extend(own_data);
        accounts.extend(own_accounts);
    }
    Some((accounts, data))
}

impl Argument {
    fn write(self, info: &Value, data: &mut Vec<u8>) -> Option<()> {
        let field = |path: &str| path.split('/').fold(info, |value, key| &value[key]);
        let number =
            |path: &str| field(path).as_u64().or_else(|| field(path).as_str()?.parse().ok());
        let position = |names: &str, name: &Value| names.split(' ').position(|known| name == known);
        match self {
            U8(path) => data.push(number(path)?.try_into().ok()?),
            U64(path) => data.extend(number(path)?.to_le_bytes()),
            Key(path) => data.extend(base58::decode_address(field(path).as_str()?)?),
            OptionalKey(path) if field(path).is_null() => data.push(0),
            OptionalKey(path) => {
                data.push(1);
                Key(path).write(info, data)?;
            }
            Seed(path) => {
                data.extend((field(path).as_str()?.len() as u64).to_le_bytes());
                Text(path).write(info, data)?;
            }
            Words(path) => {
                data.extend((field(path).as_str()?.len() as u32).to_le_bytes());
                Text(path).write(info, data)?;
            }
            Text(path) => data.extend(field(path).as_str()?.as_bytes()),
            Fixed(bytes) => data.extend(bytes),
            Authority => data.push(position(AUTHORITY_TYPES, field("authorityType"))? as u8),
            Extensions => {
                for name in field("extensionTypes").as_array().into_iter().flatten() {
                    data.extend((position(EXTENSION_TYPES, name)? as u16).to_le_bytes());
                }
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A program, its parsed instruction, and the accounts and the parts of the data.
    type Case<'a> = (&'a str, Value, &'a [&'a str], &'a [&'a [u8]]);

    #[test]
    fn instructions_get_back_their_accounts_and_bytes() {
        let (key, zeros) = (SYSTEM, [0; 32]);
        let amount = |amount: u64| amount.to_le_bytes();
        let transfer = json!({"type": "transfer", "info": {
            "amount": "7", "destination": "to", "multisigAuthority": "all", "signers": ["x", "y"], "source": "from",
        }});
        let cases: [Case<'_>; 8] = [
            (
                SYSTEM,
                json!({"type": "createAccountWithSeed", "info": {
                    "base": key, "lamports": 5, "newAccount": "new", "owner": key, "seed": "ab", "source": "from", "space": 165,
                }}),
                &["from", "new", key],
                &[&[3, 0, 0, 0], &zeros, &amount(2), b"ab", &amount(5), &amount(165), &zeros],
            ),
            (TOKEN, transfer.clone(), &["from", "to", "all", "x", "y"], &[&[3], &amount(7)]),
            (
                TOKEN,
                json!({"type": "setAuthority", "info": {"account": "a", "authority": "b", "authorityType": "closeAccount", "newAuthority": null}}),
                &["a", "b"],
                &[&[6, 3, 0]],
            ),
            (
                TOKEN,
                json!({"type": "initializeMint2", "info": {"decimals": 9, "freezeAuthority": key, "mint": "m", "mintAuthority": key}}),
                &["m"],
                &[&[20, 9], &zeros, &[1], &zeros],
            ),
            (
                TOKEN_2022,
                json!({"type": "getAccountDataSize", "info": {"extensionTypes": ["immutableOwner"], "mint": "m"}}),
                &["m"],
                &[&[21, 7, 0]],
            ),
            (
                TOKEN,
                json!({"type": "batch", "info": {"instructions": [transfer, {"type": "syncNative", "info": {"account": "a"}}]}}),
                &["from", "to", "all", "x", "y", "a"],
                &[&[255, 5, 9, 3], &amount(7), &[1, 1, 17]],
            ),
            (
                ASSOCIATED_TOKEN,
                json!({"type": "createIdempotent", "info": {
                    "account": "a", "mint": "m", "source": "from", "systemProgram": "s", "tokenProgram": "t", "wallet": "w",
                }}),
                &["from", "a", "w", "m", "s", "t"],
                &[&[1]],
            ),
            (MEMO, json!("é"), &[], &[&[0xc3, 0xa9]]),
        ];
        for (program, parsed, accounts, data) in cases {
            assert_eq!(
                rebuild(program, &parsed),
                Some((accounts.to_vec(), data.concat())),
                "{parsed}"
            );
        }
        assert_eq!(rebuild(TOKEN, &json!({"type": "transfer", "info": {"amount": "many"}})), None);
    }
}
