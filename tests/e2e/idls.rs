//! IDL files as users drop them in, and what they decode, from SQL and from subscriptions.

use prost::Message;
use serde_json::{Value, json};

use crate::support::script::{Script, anchor, borsh, bytes, line, text};
use crate::support::{Backend, Folder, Geyser, Server, blocks, eventually, updates};

/// In Anchor's older format, which has no address.
pub fn shop() -> Value {
    let item = json!([{"name": "sku", "type": "string"}, {"name": "price", "type": "u64"}]);
    json!({
        "name": "shop", "version": "1.0.0",
        "instructions": [{"name": "placeOrder", "accounts": [{"name": "buyer"}], "args": [
            {"name": "isGift", "type": "bool"}, {"name": "items", "type": {"vec": {"defined": "Item"}}}]}],
        "types": [{"name": "Item", "type": {"kind": "struct", "fields": item}}],
        "events": [{"name": "Ordered", "fields": [{"name": "count", "type": "u8"}]}],
    })
}

pub fn shop_file() -> String {
    format!("idl/shop.{}.json", text("shop"))
}

pub fn order(buyer: &str, is_gift: bool, items: &[(&str, u64)]) -> Script {
    let each: Vec<u8> =
        items.iter().flat_map(|(sku, price)| bytes![borsh(sku), price.to_le_bytes()]).collect();
    let data = bytes![
        anchor("global:place_order"),
        [is_gift.into()],
        (items.len() as u32).to_le_bytes(),
        each
    ];
    Script::new()
        .call(&format!("shop {buyer}"), data)
        .logs(&bytes![anchor("event:Ordered"), [items.len() as u8]])
}

pub async fn idls_in_use(server: &Server, count: usize) -> Value {
    let check = async || {
        let idls = server.get("/status").await["idls"].take();
        let in_use = idls.as_array()?.iter().filter(|idl| idl["error"].is_null()).count();
        (in_use == count).then_some(idls)
    };
    eventually("the IDLs to be read", check).await
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idl_is_taken_up_without_a_restart_and_a_bad_file_affects_no_other() {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, blocks(1, 3, 3));
    chain.iter_mut().for_each(|block| order("alice", true, &[]).add_to(block));
    folder.write("idl/README.md", "notes");
    folder.write("idl/.shop.json.swp", "?");
    let server = folder.run(&(geyser.source() + "idls: ./idl")).await;
    geyser.finalize(&chain[..1]).await;
    server.reach("/store/committed", chain[0].meta.slot).await;
    let coverage = format!(
        "SELECT protocol, instructions, undecoded FROM decode_coverage WHERE program_id = '{}'",
        text("shop")
    );
    assert_eq!(server.lines(&coverage).await, ["- 1 1"]);

    folder.write("idl/broken.json", "{\"instructions\": [");
    folder.write("idl/package.json", "{}");
    folder.write("idl/nameless.json", r#"{"name": "other", "instructions": []}"#);
    // As Notepad saves it, beside an older version that gets its address from this one.
    let saved = format!("\u{feff}{:#}", shop()).replace('\n', "\r\n");
    folder.write(
        &shop_file().replace(".json", ".JSON"),
        saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    folder.write("idl/old/shop.json", shop().to_string());
    let idls = idls_in_use(&server, 2).await;
    let errors: Vec<_> = idls
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|idl| Some(format!("{} {}", idl["file"], idl["error"].as_str()?)))
        .collect();
    assert_eq!(
        errors,
        [
            r#""idl/broken.json" it is not JSON: EOF while parsing a list at line 1 column 18"#,
            r#""idl/nameless.json" it does not give its program's address: add an `address` to it, or name it nameless.ADDRESS.json"#,
            r#""idl/package.json" it is neither an Anchor nor a Codama IDL: it has no list of `instructions`"#,
        ]
    );
    assert_eq!(
        server.get("/health").await["problems"][0],
        r#"the IDL "idl/broken.json" cannot be used"#
    );
    folder.write("check.yaml", "sources: {disk: {files: chain.geyser}}\nidls: idl");
    folder.write(
        "chain.geyser",
        updates(&chain)
            .iter()
            .flat_map(Message::encode_length_delimited_to_vec)
            .collect::<Vec<_>>(),
    );
    assert_eq!(folder.refusal(&["check", "check.yaml"]).await, "error: 3 of the checks failed\n");
    geyser.finalize(&chain[1..2]).await;
    server.reach("/finalized", chain[1].meta.slot).await;
    assert_eq!(server.lines(&coverage).await, ["shop 2 1"]);

    // Half saved, they stay in force.
    folder.write("idl/old/shop.json", "{");
    folder.write(&shop_file().replace(".json", ".JSON"), "");
    idls_in_use(&server, 0).await;
    geyser.finalize(&chain[2..]).await;
    server.reach("/finalized", chain[2].meta.slot).await;
    assert_eq!(server.lines(&coverage).await, ["shop 3 1"]);

    folder.write("missing.yaml", geyser.source() + "idls: [./idls]");
    assert!(folder.refusal(&["run", "missing.yaml"]).await.contains("idls: cannot read"));
}

#[tokio::test(flavor = "multi_thread")]
async fn arguments_are_reached_from_sql_and_filtered_on_live_and_in_a_replay() {
    const BIG: u64 = (1 << 60) + 1;
    let mut chain = blocks(2, 2, 5);
    order("alice", false, &[("tea-green", 0), ("cup", 30)]).add_to(&mut chain[1]);
    order("bob", true, &[("tea-black", BIG)]).add_to(&mut chain[1]);
    order("carol", true, &[]).add_to(&mut chain[1]);
    let when = |field: &str, operator: &str, value: Value| json!({"field": field, "operator": operator, "value": value});
    let cases = [
        (json!({"protocol": ["shop"]}), "alice bob carol"),
        (json!({"name": ["PlaceOrder"], "args": [{"field": "isGift", "value": false}]}), "alice"),
        (json!({"args": [when("items.price", "eq", json!(0))]}), "alice"),
        (json!({"args": [when("items.price", "gt", json!(BIG - 1))]}), "bob"),
        (json!({"args": [when("items.price", "gte", json!((BIG + 1).to_string()))]}), ""),
        (json!({"args": [when("items.price", "lt", json!(0.5))]}), "alice"),
        (json!({"args": [when("items.1.price", "lte", json!("30"))]}), "alice"),
        (json!({"args": [when("items.sku", "ne", json!("tea-black"))]}), "alice"),
        (
            json!({"args": [when("items.sku", "starts_with", json!("tea")), when("is_gift", "eq", json!(true))]}),
            "bob",
        ),
        (
            json!({"args": [when("items.sku", "ends_with", json!("green")), when("accounts.buyer", "eq", json!(text("carol")))], "argsJoin": "or"}),
            "alice carol",
        ),
        (json!({"args": [when("items.sku", "contains", json!("-b"))]}), "bob"),
    ];
    for store in [Backend::Parquet.store(), Backend::ClickHouse.store(), "store: none\n".into()] {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        folder.write(&shop_file(), shop().to_string());
        let server = folder.run(&format!("{}{store}idls: [idl]", geyser.source())).await;
        let subscribe = async |request: &Value, options: Value| {
            let fields = json!({"instruction": {"protocol": true, "name": true, "args": true, "decoded": true}});
            let (query, mut client) = (
                json!({"fields": fields, "instructions": [request], "includeAllBlocks": true}),
                server.connect().await,
            );
            let reply = client.call("streamSubscribe", json!([query, options])).await;
            assert!(reply["result"].is_u64(), "{reply}");
            client
        };
        let mut clients = Vec::new();
        for (request, expected) in &cases {
            clients.push((subscribe(request, json!({})).await, expected));
        }
        geyser.finalize(&chain).await;
        let has_store = !store.contains("none");
        server
            .reach(if has_store { "/store/committed" } else { "/finalized" }, chain[1].meta.slot)
            .await;
        for (request, expected) in &cases {
            clients.push((
                subscribe(request, json!({"fromSlot": chain[0].meta.slot})).await,
                expected,
            ));
        }
        for (position, (mut client, expected)) in clients.into_iter().enumerate() {
            let payloads = client.until_block(chain[1].meta.slot).await;
            let calls: Vec<_> =
                payloads.iter().filter_map(|payload| payload["instructions"].get(0)).collect();
            let buyers: Vec<_> = calls.iter().map(|call| line(&call["args"]["accounts"])).collect();
            assert_eq!(buyers.join(" "), *expected, "{}", cases[position % cases.len()].0);
            if *expected == "bob" {
                let args = r#"{"is_gift":true,"items":[{"sku":"tea-black","price":"1152921504606846977"}],"accounts":{"buyer":"bob"}}"#;
                assert_eq!(line(calls[0]), format!("shop place_order {args} whole"));
            }
        }
        for (bad, cause) in [
            (when("a..b", "eq", json!(1)), "names with dots"),
            (when("a", "like", json!(1)), "unknown variant"),
            (when("a", "eq", json!([1])), "a string, a number"),
        ] {
            let reply = server
                .connect()
                .await
                .call("streamSubscribe", json!([{"instructions": [{"args": [bad]}]}]))
                .await;
            assert!(reply["error"]["data"].as_str().unwrap().contains(cause), "{reply}");
        }
        if has_store {
            let sql = "SELECT args->>'accounts.buyer' AS a, arg_bool(args, 'is_gift') AS b, arg_int(args, 'items.price') + 1 AS c,
                arg_float(args, 'items.1.price') AS d, args->'items'->0->>'sku' AS e FROM instructions WHERE protocol = 'shop' ORDER BY 1";
            assert_eq!(
                server.lines(sql).await,
                [
                    "alice false 1 30.0 tea-green",
                    "bob true 1152921504606846978 - tea-black",
                    "carol true - - -"
                ]
            );
            assert_eq!(
                server
                    .lines("SELECT sum(arg_int(args, 'count')) FROM events WHERE name = 'Ordered'")
                    .await,
                ["3"]
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn events_are_subscribed_to_by_their_arguments_live_and_in_a_replay() {
    let mut chain = blocks(2, 2, 40);
    let (one, two) =
        (order("bob", true, &[("tea", 1)]), order("alice", false, &[("a", 0), ("b", 3)]));
    [&one, &two, &two.clone().failed()].iter().for_each(|order| order.add_to(&mut chain[1]));
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    folder.write(&shop_file(), shop().to_string());
    let server = folder.run(&format!("{}idls: [idl]", geyser.source())).await;
    let cases = [
        (json!({}), "true"),
        (json!({"protocol": ["jupiter_v6"]}), "protocol = 'jupiter_v6'"),
        (
            json!({"programId": [text("shop")], "name": ["ordered"], "isCommitted": true,
                "args": [{"field": "count", "operator": "gt", "value": 1}]}),
            "success AND name = 'Ordered' AND arg_int(args, 'count') > 1",
        ),
    ];
    let subscribe = async |request: &Value, options: Value| {
        let fields = json!({"event": {"transactionIndex": true, "eventIndex": true, "programId": true,
            "isCommitted": true, "protocol": true, "name": true, "args": true, "decoded": true}});
        let query = json!({"fields": fields, "events": [request], "includeAllBlocks": true});
        let mut client = server.connect().await;
        assert!(client.call("streamSubscribe", json!([query, options])).await["result"].is_u64());
        client
    };
    let mut clients = Vec::new();
    for (request, condition) in &cases {
        clients.push((subscribe(request, json!({})).await, condition));
    }
    geyser.finalize(&chain).await;
    server.reach("/store/committed", chain[1].meta.slot).await;
    for (request, condition) in &cases {
        clients
            .push((subscribe(request, json!({"fromSlot": chain[0].meta.slot})).await, condition));
    }
    for (mut client, condition) in clients {
        let payloads = client.until_block(chain[1].meta.slot).await;
        let events = payloads.iter().filter_map(|payload| payload["events"].as_array()).flatten();
        let sql = format!(
            "SELECT tx_index, event_index, program_id, success, protocol, name, args, decoded
             FROM events WHERE {condition} ORDER BY slot, tx_index, event_index"
        );
        let mut rows = server.rows(&sql).await;
        rows.iter_mut().for_each(|row| {
            row["args"] = serde_json::from_str(row["args"].as_str().unwrap()).unwrap()
        });
        assert!(!rows.is_empty(), "{condition}");
        assert_eq!(events.map(line).collect::<Vec<_>>(), rows.iter().map(line).collect::<Vec<_>>());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn promise_3_a_view_follows_a_block_that_is_stored_under_a_later_idl() {
    let (folder, geyser, mut chain) = (Folder::new(), Geyser::start().await, blocks(1, 1, 3));
    order("alice", true, &[]).add_to(&mut chain[0]);
    folder.write("idl/README.md", "notes");
    let keys = "idls: ./idl\nviews: {orders: SELECT name FROM events WHERE name = 'Ordered'}";
    let server = folder.run(&(geyser.source() + keys)).await;
    geyser.send(chain[0].contents()).await;
    server.reach("/processed", chain[0].meta.slot).await;
    folder.write(&shop_file(), shop().to_string());
    idls_in_use(&server, 1).await;
    geyser.finalize(&chain).await;
    let rows = async || server.get("/views/orders").await["rows"].take();
    eventually("the event", async || (rows().await == json!([{"name": "Ordered"}])).then_some(()))
        .await;
}
