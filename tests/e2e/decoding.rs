//! What each kind of IDL, and the built-in programs, make of some bytes. In process.

use std::collections::BTreeMap;
use std::sync::Arc;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use slotflow::{Address, Args, Decoded, Decoder, Fit, Table};
use slotflow_operators::decode::{Decoders, Idl};

use crate::support::script::{Script, anchor, borsh, bytes, key, text};

fn decoders(idls: &[Value]) -> Decoders {
    let decoders = Decoders::default();
    decoders.set_idls(idls.iter().flat_map(|idl| Idl::parse(&idl.to_string()).unwrap()).collect());
    decoders
}

/// An Anchor IDL whose one instruction has the tag 1 and the one argument `x`.
fn taking(kind: Value, types: Value) -> Decoders {
    let instruction = json!({"name": "run", "discriminator": [1], "accounts": [], "args": [{"name": "x", "type": kind}]});
    decoders(&[
        json!({"address": text("app"), "metadata": {"name": "app"}, "instructions": [instruction], "types": types}),
    ])
}

fn decode(decoders: &Decoders, words: &str, data: Vec<u8>) -> String {
    Script::new()
        .call(words, data)
        .rows_by(decoders, Table::Instructions, "name decoded args")
        .remove(0)
}

#[test]
fn every_anchor_type_is_read() {
    let types = json!([
        {"name": "Side", "type": {"kind": "enum", "variants": [
            {"name": "Bid"}, {"name": "Ask", "fields": [{"name": "atLeast", "type": "u8"}]}, {"name": "Both", "fields": ["u8", "bool"]}]}},
        {"name": "Flag", "type": {"kind": "struct", "fields": ["bool"]}},
        {"name": "Slot", "type": {"kind": "type", "alias": "u16"}},
        {"name": "Ring", "generics": [{"kind": "type", "name": "T"}, {"kind": "const", "name": "N", "type": "usize"}],
         "type": {"kind": "struct", "fields": [{"name": "items", "type": {"array": [{"generic": "T"}, {"generic": "N"}]}}]}},
    ]);
    let named = |name: &str| json!({"defined": {"name": name}});
    let ring = json!({"defined": {"name": "Ring", "generics": [{"kind": "type", "type": "i8"}, {"kind": "const", "value": "2"}]}});
    for (kind, data, expected) in [
        (json!("u64"), bytes![((1u64 << 53) - 1).to_le_bytes()], "9007199254740991"),
        (json!("u64"), bytes![(1u64 << 53).to_le_bytes()], r#""9007199254740992""#),
        (json!("i64"), bytes![i64::MIN.to_le_bytes()], r#""-9223372036854775808""#),
        (json!("i32"), bytes![(-7i32).to_le_bytes()], "-7"),
        (json!("u128"), vec![255; 16], r#""340282366920938463463374607431768211455""#),
        (
            json!("u256"),
            vec![255; 32],
            r#""115792089237316195423570985008687907853269984665640564039457584007913129639935""#,
        ),
        (json!("i256"), vec![255; 32], r#""-1""#),
        (json!("f32"), bytes![0.1f32.to_le_bytes()], "0.1"),
        (json!("f64"), bytes![f64::NAN.to_le_bytes()], "null"),
        (json!("pubkey"), key("alice").into(), r#""alice""#),
        (json!("string"), borsh("a\"é\n"), r#""a\"é\n""#),
        (json!("bytes"), borsh("ab"), r#""0x6162""#),
        (json!({"vec": {"option": "u8"}}), vec![2, 0, 0, 0, 0, 1, 9], "[null,9]"),
        (
            json!({"array": [{"coption": "u16"}, 2]}),
            vec![0, 0, 0, 0, 7, 7, 1, 0, 0, 0, 5, 0],
            "[null,5]",
        ),
        (
            json!({"vec": named("Side")}),
            vec![3, 0, 0, 0, 0, 1, 4, 2, 5, 1],
            r#"["Bid",{"Ask":{"at_least":4}},{"Both":[5,true]}]"#,
        ),
        (named("Flag"), vec![1], "true"),
        (named("Slot"), vec![1, 1], "257"),
        (ring, vec![1, 255], r#"{"items":[1,-1]}"#),
    ] {
        assert_eq!(
            decode(&taking(kind, types.clone()), "app", bytes![[1], data]),
            format!(r#"run whole {{"x":{expected}}}"#)
        );
    }
}

#[test]
fn an_older_anchor_idl_gets_its_discriminators_from_its_names() {
    let accounts = json!([
        {"name": "payerAccount"}, {"name": "common", "accounts": [{"name": "poolState"}]}, {"name": "referrer", "isOptional": true}]);
    let instruction = |name: &str| json!({"name": name, "accounts": accounts, "args": [{"name": "accounts", "type": {"defined": "Params"}}]});
    let decoders = decoders(&[json!({
        "name": "myApp", "version": "0.1.0", "metadata": {"address": text("app")},
        "instructions": (["swapV2", "setXY", "openWithToken2022"].map(instruction)),
        "types": [{"name": "Params", "type": {"kind": "struct", "fields": [{"name": "newOwner", "type": "publicKey"}]}}],
        "events": [{"name": "Paid", "fields": [{"name": "amountIn", "type": "u8", "index": false}]}],
    })]);
    for name in ["swap_v2", "set_x_y", "open_with_token_2022"] {
        assert_eq!(
            decode(
                &decoders,
                "app alice pool app extra",
                bytes![anchor(&format!("global:{name}")), key("bob")]
            ),
            name.to_owned()
                + r#" whole {"accounts_arg":{"new_owner":"bob"},"accounts":{"payer_account":"alice","common_pool_state":"pool","referrer":null}}"#
        );
    }
    let script = Script::new().call("app", []).logs(&bytes![anchor("event:Paid"), [3]]);
    assert_eq!(
        script.rows_by(&decoders, Table::Events, "protocol name args"),
        [r#"my_app Paid {"amount_in":3}"#]
    );
}

#[test]
fn a_codama_idl_is_read() {
    let number = |format: &str| json!({"kind": "numberTypeNode", "format": format, "endian": "le"});
    let tag = |name: &str, value: u8| json!({"name": name, "type": number("u8"), "defaultValueStrategy": "omitted", "defaultValue": {"kind": "numberValueNode", "number": value}});
    let at = |name: &str, offset: u8| json!({"kind": "fieldDiscriminatorNode", "name": name, "offset": offset});
    let words = json!({"kind": "stringTypeNode", "encoding": "utf8"});
    let arguments = json!([
        tag("kind", 4), tag("subKind", 2),
        {"name": "port", "type": {"kind": "numberTypeNode", "format": "u16", "endian": "be"}},
        {"name": "count", "type": number("shortU16")},
        {"name": "ticker", "type": {"kind": "fixedSizeTypeNode", "size": 4, "type": words}},
        {"name": "delegate", "type": {"kind": "zeroableOptionTypeNode", "item": {"kind": "publicKeyTypeNode"}}},
        {"name": "prices", "type": {"kind": "mapTypeNode", "key": number("u8"), "value": {"kind": "definedTypeLinkNode", "name": "mode"},
            "count": {"kind": "prefixedCountNode", "prefix": number("u8")}}},
        {"name": "note", "type": {"kind": "remainderOptionTypeNode", "item": words}},
    ]);
    let constant = json!({"kind": "constantValueNode", "type": {"kind": "bytesTypeNode"}, "value": {"kind": "bytesValueNode", "data": "aabb", "encoding": "base16"}});
    let decoders = decoders(&[json!({"kind": "rootNode", "program": {
        "kind": "programNode", "name": "app", "publicKey": text("app"),
        "definedTypes": [{"name": "mode", "type": {"kind": "enumTypeNode", "size": number("u8"), "variants": [{"name": "fastPath", "discriminator": 9}]}}],
        "instructions": [
            {"name": "setPrices", "arguments": arguments, "discriminators": [at("kind", 0), at("subKind", 1)], "optionalAccountStrategy": "omitted",
             "accounts": [{"name": "market"}, {"name": "oracle", "isOptional": true}, {"name": "admin"}]},
            {"name": "ping", "arguments": [], "discriminators": [{"kind": "sizeDiscriminatorNode", "size": 0}]},
        ],
        "events": [{"name": "priced", "discriminators": [{"kind": "constantDiscriminatorNode", "constant": constant, "offset": 0}],
            "data": {"kind": "hiddenPrefixTypeNode", "prefix": [constant], "type": {"kind": "structTypeNode", "fields": [{"name": "at", "type": number("u8")}]}}}],
    }})]);
    assert_eq!(
        decode(
            &decoders,
            "app m a",
            bytes![[4, 2, 1, 0, 0x80, 1], b"AB\0\0", [0; 32], [1, 7, 9], b"hi"]
        ),
        r#"set_prices whole {"port":256,"count":128,"ticker":"AB","delegate":null,"prices":[[7,"FastPath"]],"note":"hi","accounts":{"market":"m","admin":"a"}}"#
    );
    assert_eq!(decode(&decoders, "app", vec![]), "ping whole {}");
    assert_eq!(decode(&decoders, "app", vec![4, 3]), "- - -");
    let script = Script::new().call("app", []).logs(&[0xaa, 0xbb, 5]);
    assert_eq!(script.rows_by(&decoders, Table::Events, "name args"), [r#"Priced {"at":5}"#]);
}

#[test]
fn the_version_that_fits_is_used_and_what_fits_none_is_read_as_far_as_it_goes() {
    let version = |version: &str, args: &[(&str, Value)]| {
        let args: Vec<_> =
            args.iter().map(|(name, kind)| json!({"name": name, "type": kind})).collect();
        json!({"address": text("app"), "metadata": {"name": "app", "version": version}, "instructions": [{"name": "run", "discriminator": [1], "args": args}]})
    };
    let newer = version(
        "0.10.0",
        &[("a", json!("u8")), ("list", json!({"vec": "u16"})), ("on", json!("bool"))],
    );
    let (alone, both) = (
        decoders(std::slice::from_ref(&newer)),
        decoders(&[version("0.9.0", &[("old", json!("u8"))]), newer]),
    );
    for (decoders, data, expected) in [
        (&both, vec![1, 5], r#"whole {"old":5}"#),
        (&both, vec![1, 5, 0, 0, 0, 0, 1], r#"whole {"a":5,"list":[],"on":true}"#),
        (&both, vec![1, 5, 0, 0, 0, 0, 1, 9], r#"longer {"a":5,"list":[],"on":true}"#),
        (&alone, vec![1, 5], r#"shorter {"a":5}"#),
        (&alone, vec![1, 5, 2, 0, 0, 0, 7, 0, 7], r#"shorter {"a":5,"list":[7]}"#),
        (&alone, vec![1, 5, 0, 0, 0, 0, 2], r#"invalid {"a":5,"list":[]}"#),
    ] {
        assert_eq!(decode(decoders, "app", data), format!("run {expected}"));
    }
}

#[test]
fn hostile_lengths_and_types_stop_early_with_whole_json() {
    let named = |name: &str| json!({"defined": {"name": name}});
    let holding = |name: &str, fields: Value| json!({"name": name, "type": {"kind": "struct", "fields": fields}});
    let types = json!([
        holding("Nothing", json!([])),
        holding("Itself", json!([{"name": "a", "type": named("Itself")}])),
        holding("Chain", json!([{"name": "next", "type": {"option": named("Chain")}}])),
        holding("Forks", json!([{"name": "a", "type": {"coption": {"array": [named("Forks"), 9]}}}])),
        {"name": "Loop", "type": {"kind": "type", "alias": named("Loop")}},
    ]);
    for (kind, data, fit) in [
        (json!({"vec": "u64"}), vec![255; 13], "shorter"),
        (json!("string"), vec![255; 13], "shorter"),
        (json!({"vec": named("Nothing")}), vec![255; 4], "invalid"),
        (json!({"array": [{"array": [named("Nothing"), u64::MAX]}, u64::MAX]}), vec![], "invalid"),
        (named("Itself"), vec![], "invalid"),
        (named("Loop"), vec![], "invalid"),
        (named("Chain"), vec![1; 60_000], "invalid"),
        (named("Forks"), vec![0; 60_000], "invalid"),
        (named("Undefined"), vec![0], "invalid"),
    ] {
        let row = decode(&taking(kind.clone(), types.clone()), "app", bytes![[1], data]);
        let args =
            row.strip_prefix(&format!("run {fit} ")).unwrap_or_else(|| panic!("{kind}: {row}"));
        assert!(args.len() < 6000 && serde_json::from_str::<Value>(args).is_ok(), "{kind}: {args}");
    }
    let grown = json!({"defined": {"name": "G", "generics": [{"kind": "type", "type": {"vec": {"generic": "T"}}}]}});
    let endless = json!({"address": text("app"), "instructions": [{"name": "run", "args": [{"name": "x", "type": grown}]}],
        "types": [{"name": "G", "generics": [{"kind": "type", "name": "T"}], "type": {"kind": "struct", "fields": [grown]}}]});
    assert_eq!(
        Idl::parse(&endless.to_string()).unwrap_err().to_string(),
        "in `G`: the generic type `G` grows without end"
    );
    let sized =
        |len| json!({"defined": {"name": "G", "generics": [{"kind": "const", "value": len}]}});
    let uses: Vec<_> = (0..1000).map(|len| json!({"name": "x", "type": sized(len)})).collect();
    let wide = json!({"address": text("app"), "instructions": [{"name": "run", "args": uses}],
        "types": [holding("G", json!(vec!["u8"; 1000]))]});
    assert!(Idl::parse(&wide.to_string()).unwrap_err().to_string().contains("500000 parts"));
}

#[test]
fn an_event_that_is_logged_and_carried_is_one_event_and_none_can_be_forged() {
    let decoders = decoders(&[
        json!({"address": text("app"), "instructions": [], "events": [{"name": "Tick", "discriminator": [7]}],
        "types": [{"name": "Tick", "type": {"kind": "struct", "fields": [{"name": "n", "type": "u8"}]}}]}),
    ]);
    let script =
        (Script::new().call("app", [0]).logs(&[7, 1]).logs(&[7, 1]).logs(&[7, 2]).logs(&[8]))
            .emits(">app", &[7, 1])
            .emits(">app", &[7, 1])
            .emits(">app", &[7, 3])
            .call(">other", [0])
            .logs(&[7, 4])
            .emits(">>app", &[7, 5])
            .emits("app", &[7, 6]);
    let events = |script: &Script| {
        script.rows_by(&decoders, Table::Events, "event_index ordinal success args")
    };
    assert_eq!(
        events(&script),
        [
            r#"0 0 true {"n":1}"#,
            r#"1 0 true {"n":1}"#,
            r#"2 0 true {"n":2}"#,
            r#"3 0 true {"n":3}"#
        ]
    );
    assert_eq!(
        events(&script.clone().truncated_after(2).failed()),
        [r#"0 0 false {"n":1}"#, r#"1 0 false {"n":1}"#, r#"2 0 false {"n":3}"#]
    );
    assert_eq!(
        script.rows_by(&decoders, Table::Instructions, "name"),
        ["-", "event", "event", "event", "-", "-", "-"]
    );
}

#[test]
fn built_in_programs_need_no_idl() {
    let five = 5u64.to_le_bytes();
    for (words, data, expected) in [
        (
            "system a b",
            bytes![[2, 0, 0, 0], five],
            r#"transfer whole {"lamports":5,"accounts":{"source":"a","destination":"b"}}"#,
        ),
        (
            "token22 a m b o",
            bytes![[26, 1], five, [6], five],
            r#"transfer_checked_with_fee whole {"amount":5,"decimals":6,"fee":5,"accounts":{"source":"a","mint":"m","destination":"b","authority":"o"}}"#,
        ),
        (
            "token a b o a",
            bytes![[255, 3, 9, 3], five, [1, 1, 17]],
            r#"batch whole {"instructions":[{"amount":5,"accounts":{"source":"a","destination":"b","authority":"o"},"instruction":"transfer"},{"accounts":{"account":"a"},"instruction":"sync_native"}]}"#,
        ),
        ("token a", vec![255, 1, 9, 3], r#"batch shorter {"instructions":[]}"#),
        (
            "staking s c a",
            vec![5, 0, 0, 0],
            r#"deactivate whole {"accounts":{"stake":"s","authority":"a"}}"#,
        ),
        ("orca", anchor("global:open_position"), "open_position partial -"),
        ("orca", vec![0; 8], "- - -"),
    ] {
        assert_eq!(decode(&Decoders::default(), words, data), expected);
    }
}

#[test]
fn a_decoder_that_panics_affects_only_its_instruction() {
    struct Brittle;
    impl Decoder for Brittle {
        fn program(&self) -> Address {
            key("app")
        }

        fn protocol(&self) -> &str {
            "brittle"
        }

        fn instruction(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>> {
            args.field("big", [u64::MAX]);
            args.field("wide", (u128::MAX, -5i128, BTreeMap::from([(u64::MAX, 1)])));
            args.field("unfit", BTreeMap::from([([1], 1)]));
            args.field("first", data[0]);
            Some(Decoded { name: "run", fit: Fit::Whole })
        }
    }
    let script = Script::new().call("app", []).call("app", [4]);
    assert_eq!(
        script.rows_by(
            &Decoders::new(vec![Arc::new(Brittle)]),
            Table::Instructions,
            "protocol name args"
        ),
        [
            "brittle - -",
            r#"brittle run {"big":["18446744073709551615"],"wide":["340282366920938463463374607431768211455",-5,{"18446744073709551615":1}],"unfit":null,"first":4}"#
        ]
    );
}

#[test]
fn promise_5_any_calls_of_built_in_programs_give_whole_json_and_no_panic() {
    let names = [
        "buy",
        "sell",
        "sell_v2",
        "swap",
        "create",
        "two_hop_swap",
        "swap_router_base_in",
        "create_pool",
    ];
    let (decoders, mut named) = (Decoders::default(), 0);
    for seed in 0..std::env::var("SLOTFLOW_SEEDS").map_or(400, |count| count.parse().unwrap()) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let amounts = [0, 1, i64::MAX, -1];
        let mut script = Script::new().holds("a SOL o", amounts[seed as usize % 4], 7).holds(
            "b m o",
            5,
            amounts[seed as usize / 4 % 4],
        );
        for position in 0..12 {
            let program = [
                "token", "token22", "token22", "system", "staking", "pump", "orca", "clmm",
                "raydium", "metaplex",
            ][random.random_range(0..10)];
            let accounts = (0..random.random_range(0..24))
                .map(|_| ["a", "b", "c", "SOL", "payer"][random.random_range(0..5)]);
            let accounts = accounts.collect::<Vec<_>>().join(" ");
            let mut data = match program {
                "pump" | "orca" | "clmm" => {
                    anchor(&format!("global:{}", names[random.random_range(0..names.len())]))
                }
                _ => vec![
                    [0, 1, 2, 3, 6, 7, 9, 12, 12, 16, 17, 18, 26, 33, 45, 255]
                        [random.random_range(0..16)],
                ],
            };
            data.extend(
                (0..random.random_range(0..70))
                    .map(|_| [0, 0, 0, 1, 2, 255][random.random_range(0..6)]),
            );
            script = script.call(
                &format!("{}{program} {accounts}", if position % 4 == 0 { "" } else { ">" }),
                data,
            );
        }
        for args in script
            .rows_by(&decoders, Table::Instructions, "args")
            .iter()
            .filter(|args| *args != "-")
        {
            assert!(serde_json::from_str::<Value>(args).is_ok(), "seed {seed}: {args}");
            named += 1;
        }
    }
    assert!(named > 1000);
}
