//! `tokens` and `pools`, from the chain, the config and RPC.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::script::{Script, anchor, borsh, bytes, key, text};
use crate::support::{Backend, Folder, Geyser, Node, Spoiled, blocks, eventually};

fn naming(name: &str, symbol: &str) -> Vec<u8> {
    bytes![borsh(name), borsh(symbol), borsh("https://uri")]
}

fn new_mint(decimals: u8) -> Vec<u8> {
    bytes![[20, decimals], key("admin"), [0]]
}

#[tokio::test(flavor = "multi_thread")]
async fn new_tokens_and_pools_are_one_query_and_the_config_keeps_its_symbols() {
    let mut chain = blocks(1, 3, 0);
    let launch = (Script::new().call(
        "pump fake x curve vault x x meta dev",
        bytes![anchor("global:create"), naming("Fake", "BONK"), key("dev")],
    ))
    .call(">token fake", new_mint(6))
    .call(">metaplex meta fake x dev x", bytes![[33], naming("Fake", "BONK"), [0; 9]]);
    launch.add_to(&mut chain[0]);
    launch.clone().failed().add_to(&mut chain[0]);
    (Script::new().call("token bonk", new_mint(5)))
        .call("metaplex bonkmeta bonk x x x", bytes![[33], naming("Bonk\0\0", "OTHER")])
        .add_to(&mut chain[0]);
    (Script::new().call("token22 own", new_mint(2)))
        .call(
            "token22 own x own x",
            bytes![hex::decode("d2e11ea258b84d8d").unwrap(), naming("Own", "OWN")],
        )
        .call("orca config USDC own lp pool", bytes![anchor("global:initialize_pool"), [0; 19]])
        .add_to(&mut chain[1]);
    (Script::new().call(
        "token22 own x",
        bytes![hex::decode("dde9312db5cadcc8").unwrap(), [1], borsh("=NEW")],
    ))
    .call("metaplex meta dev", bytes![[15, 1], naming("Renamed", "BONK")])
    .call("raydium token old x va vb a b payer", bytes![[16], [0; 16]])
    .amount(">token a va payer", &[3], 1)
    .amount(">token vb b x", &[3], 1)
    .holds("va USDC x", 0, 1)
    .holds("vb seen x", 1, 0)
    .add_to(&mut chain[2]);
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let listed = format!("tokens: {{BONK: {}, UNSEEN: {}}}", text("bonk"), text("unseen"));
        let server = folder.run(&(geyser.source() + &backend.store() + &listed)).await;
        geyser.finalize(&chain[..2]).await;
        server.reach("/store/committed", chain[1].meta.slot).await;
        geyser.finalize(&chain[2..]).await;
        server.reach("/finalized", chain[2].meta.slot).await;
        let age = format!("slot - {} AS age", chain[0].meta.slot);
        let tokens = format!(
            "SELECT mint, {age}, creator, launchpad, token_program, decimals, name, symbol, is_listed FROM tokens ORDER BY symbol, name"
        );
        let second = chain[1].meta.slot - chain[0].meta.slot;
        assert_eq!(
            server.lines(&tokens).await,
            [
                &format!("own {second} payer - token22 2 Own =NEW false"),
                "bonk 0 payer - token 5 Bonk BONK true",
                "fake 0 dev pump_fun token 6 Renamed BONK false",
                "unseen - - - - - - UNSEEN true",
                "USDC - - - - 6 USD Coin USDC false",
                "seen - - - - 6 - - false",
            ]
        );
        let pools = format!(
            "SELECT pool, {age}, protocol, creator, base_mint, quote_mint FROM pools ORDER BY slot"
        );
        assert_eq!(
            server.lines(&pools).await,
            [
                "curve 0 pump_fun dev fake SOL",
                &format!("pool {second} whirlpool lp own USDC"),
                "old - raydium_amm_v4 - seen USDC"
            ]
        );
        let new = "SELECT count(*) FROM tokens WHERE block_time > (SELECT max(block_time) FROM blocks) - INTERVAL '1 minute'";
        assert_eq!(server.lines(new).await, ["3"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rpc_gives_supply_and_names_which_outlast_a_restart() {
    let mut chain = blocks(1, 1, 0);
    Script::new()
        .call("app", [])
        .holds("a classic x", 1, 1)
        .holds("b extended x", 1, 1)
        .holds("c gone x", 1, 1)
        .add_to(&mut chain[0]);
    let mint = |supply: u64| bytes![[0; 36], supply.to_le_bytes(), [6], [0; 37]];
    let named = |name: &str| bytes![[0; 64], naming(name, "SYM")];
    let extensions = bytes![
        [0; 84],
        [18, 0, 64, 0],
        [0; 64],
        [19, 0],
        (named("Extended").len() as u16).to_le_bytes(),
        named("Extended")
    ];
    let account = |data: Vec<u8>| json!({"data": [BASE64_STANDARD.encode(data), "base64"]});
    let none = || Value::Null;
    let accounts = [
        account(mint(u64::MAX)),
        account(bytes![[4], named("Classic\0\0")]),
        account(bytes![mint(7), extensions]),
        none(),
        none(),
        none(),
    ];
    let (folder, node) = (Folder::new(), Node::start(&chain).await);
    let mut has_refused = false;
    node.spoil(move |method, _| {
        (method == "getMultipleAccounts").then(|| match std::mem::replace(&mut has_refused, true) {
            false => Spoiled::Http(403, ""),
            true => Spoiled::Result(json!({"context": {"slot": 99}, "value": accounts})),
        })
    });
    let config = |more: &str| {
        format!("sources:\n{}", node.source(&format!("start: {}, {more}", chain[0].meta.slot)))
    };
    let mut server = folder.run(&config("")).await;
    let sql = "SELECT mint, name, symbol, supply, supply_slot FROM tokens ORDER BY name";
    let expected = [
        "classic Classic SYM 18446744073709551615 99",
        "extended Extended SYM 7 99",
        "gone - - - -",
    ];
    eventually("the answers", async || (server.lines(sql).await == expected).then_some(())).await;
    assert!(server.log().contains("cannot look up tokens") && !server.log().contains("hush"));
    assert!(server.terminate().await.success());
    let asked: Vec<_> = node
        .calls()
        .into_iter()
        .filter(|(_, call)| call["method"] == "getMultipleAccounts")
        .collect();
    assert_eq!((asked.len(), &asked[1].1["params"][0][2]), (2, &json!(text("extended"))));
    assert_eq!(folder.run(&config("token_lookups: false")).await.lines(sql).await, expected);
}
