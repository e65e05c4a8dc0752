//! `/v2/history`, on transactions that are written call by call.

use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;
use yellowstone_grpc_proto::prelude::SlotStatus;

use crate::idls::{idls_in_use, order, shop, shop_file};
use crate::support::actions::list;
use crate::support::script::{Script, bytes, key, line, text};
use crate::support::{Backend, Folder, Geyser, Server, base58, simulator, spaced};

const SEND: &[u8] = &[2, 0, 0, 0];

pub fn emptied(mut block: SimulatedBlock) -> SimulatedBlock {
    block.transactions.clear();
    block.meta.executed_transaction_count = 0;
    block
}

/// Four blocks, five slots and two seconds apart.
pub fn story() -> Vec<SimulatedBlock> {
    let create = bytes![[0; 4], 900u64.to_le_bytes(), 165u64.to_le_bytes(), key("token")];
    let pay = |words: &str, amount| Script::new().checked(&format!("token {words}"), amount);
    let scripts = [
        vec![
            Script::new()
                .amount("system payer alice", SEND, 1_500_000_000)
                .call("memo", "Rent for March")
                .lamports("alice", 0, 1_500_000_000),
            Script::new()
                .call("app", [])
                .call(">system payer a2", create)
                .lamports("a2", 0, 900)
                .holds("a2 coin alice", -1, 0),
        ],
        vec![
            pay("b1 coin a1 bob", 2_500_000).holds("b1 coin bob", 9_000_000, 6_500_000).holds(
                "a1 coin alice",
                0,
                2_500_000,
            ),
            pay("b1 coin a1 bob", 7_000_000)
                .holds("b1 coin bob", 6_500_000, 6_500_000)
                .holds("a1 coin alice", 2_500_000, 2_500_000)
                .raises(),
            order("alice", true, &[("tea", 30)]),
        ],
        vec![
            pay("b1 coin a2 bob", 500_000).holds("b1 coin bob", 6_500_000, 6_000_000).holds(
                "a2 coin alice",
                0,
                500_000,
            ),
            pay("b2 USDC a3 bob", 4_000_000)
                .call("token b2 bob bob", [9])
                .holds("b2 USDC bob", 4_000_000, -1)
                .holds("a3 USDC alice", 0, 4_000_000),
        ],
        vec![
            order("bob", false, &[("green tea", 70)]),
            Script::new()
                .call("token b1 bob", bytes![[6, 2, 1], key("carol")])
                .holds("b1 coin bob", 6_000_000, -1)
                .holds("b1 coin carol", -1, 6_000_000),
        ],
    ];
    let each = spaced(4, 5).into_iter().map(emptied).zip(scripts).map(|(mut block, scripts)| {
        scripts.iter().for_each(|script| script.add_to(&mut block));
        block
    });
    each.collect()
}

/// Half of it is in the store, and half only confirmed.
pub async fn serve(backend: Backend, chain: &[SimulatedBlock]) -> (Server, Geyser, Folder) {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    folder.write(&shop_file(), shop().to_string());
    let server = folder.run(&(geyser.source() + &backend.store() + "idls: idl")).await;
    geyser.finalize(&chain[..2]).await;
    server.reach("/store/committed", chain[1].meta.slot).await;
    geyser
        .send(
            [
                chain[2].contents(),
                chain[3].contents(),
                vec![chain[3].status(SlotStatus::SlotConfirmed)],
            ]
            .concat(),
        )
        .await;
    server.reach("/confirmed", chain[3].meta.slot).await;
    (server, geyser, folder)
}

/// With each `$name` as its address.
pub fn spelled(path: &str) -> String {
    let mut pieces = path.split('$');
    let start = pieces.next().unwrap().to_owned();
    pieces.fold(start, |all, piece| {
        let end = piece.find(|letter: char| !letter.is_alphanumeric()).unwrap_or(piece.len());
        all + &text(&piece[..end]) + &piece[end..]
    })
}

/// The values at some dotted paths, as a line.
pub fn shown(record: &Value, paths: &str) -> String {
    let value = |path: &str| record.pointer(&format!("/{}", path.replace('.', "/"))).cloned();
    line(&paths.split(' ').map(|path| (path, value(path))).collect())
}

impl Server {
    pub async fn shows(&self, path: &str, fields: &str) -> String {
        shown(&self.get(&spelled(&format!("/v2/{path}"))).await, fields)
    }

    /// The same of each record in a list, over all pages.
    pub async fn lists(&self, path: &str, name: &str, fields: &str) -> Vec<String> {
        let records = self.pages(&spelled(path), name, async || {}).await;
        records.iter().map(|record| shown(record, fields)).collect()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_filter_of_get_actions() {
    let chain = story();
    let ([first, second, third], signature) =
        ([0, 1, 2].map(|at| chain[at].meta.slot), base58(&chain[2].transactions[1].signature));
    let time = chrono::DateTime::from_timestamp_secs(chain[1].meta.block_time.unwrap().timestamp)
        .unwrap()
        .naive_utc();
    // An action is the number of its block, of its transaction, and its ordinal.
    let cases = [
        ("account=$alice".into(), "001 012 101 111 121 201 211"),
        ("account=$bob&filter=spl_token:*".into(), "101 111 201 211 212 311"),
        ("account=$carol".into(), "311"),
        ("account=$nobody".into(), ""),
        ("filter=*:TransferChecked,$system:create_account".into(), "012 101 111 201 211"),
        ("filter=shop:place_order,spl_token:0x09".into(), "121 212 301"),
        (format!("account=$alice&after={second}&before={third}"), "101 111 121 201 211"),
        (format!("after={time:?}&before={time:?}Z"), "101 111 121"),
        (format!("block_num={first}-{second}&action_ordinal=2"), "002 012"),
        (format!("trx_id={signature}"), "211 212"),
        (format!("block_id={}", chain[3].meta.blockhash), "301 311"),
        ("creator_action_ordinal=1".into(), "012"),
        ("success=false".into(), "111"),
        ("transfer.to=$alice".into(), "001 101 201 211"),
        ("transfer.from=$bob&transfer.mint=!$USDC".into(), "101 201"),
        ("@transfer.amount=1-2.5".into(), "001 101"),
        ("transfer.symbol=SOL,USDC".into(), "001 211"),
        ("transfer.memo=march+rent".into(), "001"),
        ("transfer.memo=marsh".into(), ""),
        ("transfer.memo=marsh+april&match_fuzziness=1&match_operator=or".into(), "001"),
        ("act.data.items.price=50-100".into(), "301"),
        ("act.data.items.sku=green+tea".into(), "301"),
        ("act.data.is_gift=false".into(), "301"),
        ("act.authorization.actor=$payer".into(), "001 012"),
        ("notified=$alice+$bob&success=true".into(), "101 201 211"),
    ];
    let places = chain.iter().enumerate().flat_map(|(number, block)| {
        block
            .transactions
            .iter()
            .map(move |it| (base58(&it.signature), format!("{number}{}", it.index)))
    });
    let places: std::collections::HashMap<_, _> = places.collect();
    let place =
        |it: &Value| format!("{}{}", places[it["trx_id"].as_str().unwrap()], it["action_ordinal"]);
    for backend in Backend::BOTH {
        let (server, ..) = &serve(backend, &chain).await;
        for (parameters, expected) in &cases {
            let parameters: &String = parameters;
            let actions = server.actions(&spelled(&format!("{parameters}&sort=1&limit=2"))).await;
            assert_eq!(actions.iter().map(place).join(" "), *expected, "{backend:?} {parameters}");
        }
        let largest =
            server.actions(&spelled("transfer.to=$alice&sortedBy=transfer.amount:desc")).await;
        assert_eq!(largest.iter().map(place).join(" "), "211 101 001 201");

        let newest = "history/get_actions?account=$alice&limit=1";
        let transfer = "from to amount quantity raw_amount"
            .split(' ')
            .map(|it| format!("actions.0.act.data.{it}"))
            .join(" ");
        assert_eq!(server.shows(newest, &transfer).await, "bob alice 4.0 4.000000 USDC 4000000");
        assert_eq!(
            server.shows(&format!("{newest}&track=3"), "total.value total.relation lib").await,
            "3 gte 0"
        );
        let simple =
            "lib simple_actions.0.irreversible simple_actions.0.action simple_actions.0.notified";
        assert_eq!(
            server.shows(&format!("{newest}&simple=true&checkLib=true"), simple).await,
            format!("{second} false transfer_checked token,b2,bob,USDC,a3,alice")
        );
        let at = format!("history/get_actions?block_num={second}");
        assert_eq!(server.shows(&at, "actions.0.@timestamp").await, format!("{time:?}.000"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deltas_creations_and_blocks() {
    let chain = story();
    let slots = chain.iter().map(|block| block.meta.slot).collect_vec();
    for backend in Backend::BOTH {
        let (server, ..) = &serve(backend, &chain).await;
        let delta = "table code scope primary_key present data.change";
        assert_eq!(
            server.lists("history/get_deltas?scope=$bob&limit=1", "deltas", delta).await,
            [
                "tokens coin bob b1 0 -6000000",
                "tokens USDC bob b2 0 -4000000",
                "tokens coin bob b1 1 -500000",
                "tokens coin bob b1 1 -2500000"
            ]
        );
        let gains =
            "history/get_deltas?code=$system&payer=$payer&data.change=1-2000000000&sort=asc";
        assert_eq!(
            server.lists(gains, "deltas", delta).await,
            ["lamports system alice alice 1 1500000000", "lamports system a2 a2 1 900"]
        );

        for (slot, expected) in [
            (slots[1], "a1 alice 2500000, a2 alice 0, b1 bob 6500000"),
            (slots[3], "a1 alice 2500000, a2 alice 500000, b1 carol 6000000"),
        ] {
            let path = format!("history/get_table_state?code=$coin&table=tokens&block_num={slot}");
            let rows = server.lists(&path, "results", "primary_key scope data.post").await;
            assert_eq!(rows.iter().sorted().join(", "), expected);
        }

        assert_eq!(
            server.lists("history/get_created_accounts?account=$payer", "accounts", "name").await,
            ["a2"]
        );
        for account in ["a2", "alice"] {
            let path = format!("history/get_creator?account=${account}");
            assert_eq!(
                server.shows(&path, "creator block_num").await,
                format!("payer {}", slots[0])
            );
        }

        let (meta, header) =
            (&chain[1].meta, "block_id prev_id producer trx_count schedule_version");
        let leader = &meta.rewards.as_ref().unwrap().rewards[0].pubkey;
        assert_eq!(
            server.shows(&format!("history/get_block?block_num={}", meta.slot), header).await,
            format!(
                "{} {} {leader} 3 {}",
                meta.blockhash,
                meta.parent_blockhash,
                meta.slot / 432_000
            )
        );
        let listed =
            server.lists("history/get_blocks?max_trx_count=2&limit=2", "blocks", "block_num").await;
        assert_eq!(listed, [3, 2, 0].map(|at| slots[at].to_string()));
        let led = server.get("/v2/history/get_schedule").await["producers"].take();
        assert_eq!(list(&led).iter().map(|it| it["blocks"].as_u64().unwrap()).sum::<u64>(), 4);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_is_unknown_or_malformed_is_refused_with_the_reason() {
    let chain = story();
    let (server, ..) = &serve(Backend::Parquet, &chain).await;
    for (path, status, reason) in [
        (&*format!("history/get_block?block_num={}", chain[0].meta.slot + 1), 404, "was skipped"),
        ("history/get_block?block_num=7", 404, "slot 7 is not in history"),
        ("history/get_block", 400, "block_num"),
        ("history/get_creator?account=$bob", 404, "the creation of"),
        ("state/get_account?account=$nobody", 404, "is not in history"),
        ("state/get_tokens?account=$nobody", 404, "is not in history"),
        ("state/get_top_holders?contract=$nobody", 404, "is not in history"),
        ("state/get_tokens?account=eosio", 400, "it has 4 bytes"),
        (
            "history/get_actions?account=0x52908400098527886E0F7030069857D2E4169EE7",
            400,
            "not base58",
        ),
        ("history/get_actions?transfer.to=x'--", 400, "transfer.to"),
        ("history/get_actions?acount=$alice", 400, "acount: this route has no such parameter"),
        ("history/get_actions?filter=pumpf:buy", 400, "no protocol has this name"),
        ("history/get_actions?limit=1001", 400, "from 1 to 1000"),
        ("history/get_actions?skip=10001", 400, "cursor"),
        ("history/get_actions?after=yesterday", 400, "expected a slot, or a time"),
        ("history/get_actions?cursor=asc.1.1.1.1.a", 400, "in the same order"),
        ("history/get_transaction?id=$alice", 400, "should have 64"),
        ("history/get_deltas?table=accounts", 400, "`lamports` or `tokens`"),
        ("stats/get_resource_usage?code=system&action=a'b", 400, "only letters"),
        ("state/get_links", 404, "no such route"),
    ] {
        let (actual, reply) = server.v2(&spelled(path)).await;
        assert_eq!((actual, &reply["statusCode"]), (status, &json!(status)), "{path}: {reply}");
        assert!(reply["message"].as_str().unwrap().contains(reason), "{path}: {reply}");
    }
    let described = server.get("/swagger.json").await;
    assert_eq!(
        described["paths"].as_object().unwrap().keys().filter(|it| it.starts_with("/v2/")).count(),
        22
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_is_found_before_its_block_is_whole_and_is_forked_if_that_dies() {
    for backend in Backend::BOTH {
        let chain = story();
        let (server, geyser, _folder) = &serve(backend, &chain).await;
        let id = base58(&chain[1].transactions[1].signature);
        let fields =
            "executed status commitment fee actions.0.notified.0 error.InstructionError.1.Custom";
        assert_eq!(
            server.shows(&format!("history/get_transaction?id={id}"), fields).await,
            "true failed finalized 5000 token 1"
        );

        let (mut simulator, slot) = (simulator(3, 6, 0.0), chain[3].meta.slot);
        let [dead, unfinished, mut winner] =
            [1, 2, 3].map(|step| simulator.block(slot + step, &chain[3].meta));
        winner.transactions[0] = dead.transactions[0].clone();
        let becomes = async |block: &SimulatedBlock, at: usize, expected: String| {
            let id = base58(&block.transactions[at].signature);
            for route in ["check_transaction", "get_transaction"] {
                let path = format!("history/{route}?id={id}");
                let check = async || {
                    (server.shows(&path, "status commitment block_num").await == expected)
                        .then_some(())
                };
                crate::support::eventually(&expected, check).await;
            }
        };
        becomes(&dead, 1, "unknown - -".into()).await;
        geyser.send([dead.transaction(1)]).await;
        becomes(&dead, 1, format!("{} processed {}", status_of(&dead, 1), slot + 1)).await;
        geyser.send(dead.contents().into_iter().chain([unfinished.transaction(0)])).await;
        server.reach("/processed", slot + 1).await;
        geyser.finalize(std::slice::from_ref(&winner)).await;
        becomes(&dead, 1, format!("forked - {}", slot + 1)).await;
        becomes(&unfinished, 0, format!("forked - {}", slot + 2)).await;
        becomes(&dead, 0, format!("{} finalized {}", status_of(&dead, 0), slot + 3)).await;
    }
}

fn status_of(block: &SimulatedBlock, at: usize) -> &'static str {
    if block.transactions[at].meta.as_ref().unwrap().err.is_some() { "failed" } else { "executed" }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_snapshot_of_an_idl_is_the_one_that_decoded_the_slot_also_after_a_restart() {
    let (chain, folder, geyser) = (story(), Folder::new(), Geyser::start().await);
    folder.write("idl/notes.txt", "");
    let config = geyser.source() + "idls: idl";
    let mut server = folder.run(&config).await;
    let mut later = shop();
    later["version"] = "2.0.0".into();
    for (block, idl) in chain.chunks(1).zip([None, Some(shop()), Some(later)]) {
        if let Some(idl) = idl {
            folder.write(&shop_file(), idl.to_string());
            idls_in_use(&server, 1).await;
            let path = "history/get_abi_snapshot?contract=$shop&fetch=true";
            let check =
                async || (server.shows(path, "abi.version").await == idl["version"]).then_some(());
            crate::support::eventually("the new IDL", check).await;
        }
        geyser.finalize(block).await;
        server.reach("/store/committed", block[0].meta.slot).await;
    }
    server.terminate().await;
    std::fs::remove_file(folder.path(shop_file())).unwrap();
    let server = folder.run(&config).await;
    for (block, expected) in chain.iter().zip(["false -", "true 1.0.0", "true 2.0.0"]) {
        let path =
            format!("history/get_abi_snapshot?contract=$shop&fetch=true&block={}", block.meta.slot);
        assert_eq!(server.shows(&path, "present abi.version").await, expected);
    }
    let built_in = server
        .shows("history/get_abi_snapshot?contract=$token&fetch=true", "abi.metadata.name")
        .await;
    assert_eq!(built_in, "spl_token");
}
