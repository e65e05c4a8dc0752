//! Following accounts, one by one or by watchlist.

use itertools::Itertools;
use reqwest::Method;
use serde_json::{Value, json};

use crate::replay::replayed;
use crate::stream::until_finalized;
use crate::support::actions::{list, of_account, of_block, sample};
use crate::support::script::text;
use crate::support::views::KEY;
use crate::support::{Backend, Folder, Geyser, Server, assert_same, base58, blocks};

async fn edit(
    server: &Server,
    method: Method,
    name: &str,
    body: impl Into<reqwest::Body>,
) -> (u16, Value) {
    let request = server.request(method, &format!("/watchlists/{name}")).bearer_auth("secret");
    let response = request.body(body).send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

fn query(kind: &str, mut request: Value) -> Value {
    request[if kind == "instructions" { "transaction" } else { "instructions" }] = true.into();
    let fields = json!({"transaction": {"signatures": true}, "instruction": {"programId": true, "accounts": true}});
    json!({"fields": fields, kind: [request]})
}

/// Each instruction that was sent, as its transaction, program and accounts.
fn sent(payloads: &[Value]) -> Vec<Value> {
    let each = payloads.iter().flat_map(|payload| {
        let signature = &payload["transaction"]["signatures"][0];
        list(&payload["instructions"])
            .iter()
            .map(move |it| json!([signature, it["programId"], it["accounts"]]))
    });
    each.collect()
}

fn received(all: &[Value], accounts: &[&str]) -> Vec<Value> {
    let is_theirs = |it: &&Value| {
        accounts.iter().any(|account| list(&it["receivers"]).contains(&json!(account)))
    };
    all.iter()
        .filter(is_theirs)
        .map(|it| json!([it["of"][2], it["program"], it["accounts"]]))
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wallets_past_and_then_its_stream_are_its_whole_history() {
    let chain = blocks(1, 6, 40);
    let all = chain.iter().flat_map(of_block).collect_vec();
    let last = chain[5].meta.slot;
    for backend in Backend::BOTH {
        let (folder, geyser) = (Folder::new(), Geyser::start().await);
        let server = folder.run(&(geyser.source() + &backend.store())).await;
        geyser.finalize(&chain[..2]).await;
        server.reach("/finalized", chain[1].meta.slot).await;
        let mut pasts = Vec::new();
        for account in sample(&all, 4) {
            let past = server
                .get(&format!("/v2/history/get_actions?account={account}&limit=1000&sort=asc"))
                .await;
            pasts.push((account, past));
        }
        geyser.finalize(&chain[2..4]).await;
        server.reach("/store/committed", chain[3].meta.slot).await;
        let mut followers = Vec::new();
        for (account, past) in pasts {
            let (mut subscriber, from) =
                (server.connect().await, past["last_indexed_block"].as_u64().unwrap() + 1);
            let params =
                json!([query("instructions", json!({"account": [account]})), {"fromSlot": from}]);
            assert!(subscriber.call("streamSubscribe", params).await["result"].is_u64());
            followers.push((account, past, subscriber));
        }
        geyser.finalize(&chain[4..]).await;
        for (account, past, mut subscriber) in followers {
            let past = list(&past["actions"])
                .iter()
                .map(|it| json!([it["trx_id"], it["act"]["account"], it["act"]["accounts"]]));
            let whole =
                past.chain(sent(&until_finalized(&mut subscriber, last).await)).collect_vec();
            assert_same(&whole, &received(&all, &[account]), account);

            let span = json!({"fromSlot": chain[0].meta.slot, "toSlot": last});
            let whole =
                replayed(&server, query("transactions", json!({"account": [account]})), span).await;
            let signatures = sent(&whole).iter().map(|it| it[0].clone()).collect_vec();
            assert!(of_account(&all, account).iter().all(|it| signatures.contains(&it["of"][2])));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_watchlist_is_edited_under_its_subscribers_and_outlasts_a_restart() {
    let (chain, folder, geyser) = (blocks(2, 4, 40), Folder::new(), Geyser::start().await);
    let (all, config) = (chain.iter().flat_map(of_block).collect_vec(), geyser.source() + KEY);
    let accounts = sample(&all, 8);
    let (early, late) = (&accounts[2..9], &accounts[7..]);
    let mut server = folder.run(&config).await;
    let strangers = (0..100_000u32)
        .map(|it| base58(ring::digest::digest(&ring::digest::SHA256, &it.to_le_bytes())));
    let body = strangers.chain(early.iter().map(|&it| it.into())).join("\n");
    let made = edit(&server, Method::PUT, "clients", body).await;
    assert_eq!(made, (201, json!({"name": "clients", "size": 100_007})));

    let (mut subscriber, watching) =
        (server.connect().await, query("instructions", json!({"watchlist": ["clients"]})));
    assert!(subscriber.call("streamSubscribe", json!([watching])).await["result"].is_u64());
    let change = json!({"add": late, "remove": early}).to_string();
    for (blocks, watched, edit_after) in
        [(&chain[..2], early, Some(change)), (&chain[2..], late, None)]
    {
        geyser.finalize(blocks).await;
        let payloads = until_finalized(&mut subscriber, blocks[1].meta.slot).await;
        let expected = received(&blocks.iter().flat_map(of_block).collect_vec(), watched);
        assert!(expected.len() > 10);
        assert_same(&sent(&payloads), &expected, "live");
        if let Some(change) = edit_after {
            assert_eq!(
                edit(&server, Method::PATCH, "clients", change).await.1["size"],
                100_000 + late.len()
            );
        }
    }

    assert_eq!(edit(&server, Method::PUT, "few", json!(early).to_string()).await.0, 201);
    assert!(server.terminate().await.success());
    let server = folder.run(&config).await;
    for (name, watched) in [("clients", late), ("few", early)] {
        let span = json!({"fromSlot": chain[0].meta.slot, "toSlot": chain[3].meta.slot});
        let payloads =
            replayed(&server, query("instructions", json!({"watchlist": [name]})), span).await;
        assert_same(&sent(&payloads), &received(&all, watched), name);
    }
    assert_eq!(edit(&server, Method::DELETE, "clients", "").await.0, 200);
    let refusal = server.connect().await.call("streamSubscribe", json!([watching])).await;
    assert_eq!(refusal["error"]["data"], "there is no watchlist named \"clients\"");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_watchlist_is_read_as_users_save_it_or_refused_whole() {
    let (folder, geyser) = (Folder::new(), Geyser::start().await);
    let server = folder.run(&(geyser.source() + KEY)).await;
    let [a, b] = ["alice", "bob"].map(text);
    let utf16 =
        format!("\u{feff}{a}\r\n{b}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect_vec();
    let texts = [
        format!("\u{feff}\"{b}\",\r\n\"{a}\",\r\n\r\n"),
        format!("{a}\u{a0}\r{b}\t{a}"),
        json!([a, b]).to_string(),
    ];
    for body in texts.map(String::into_bytes).into_iter().chain([utf16]) {
        assert_eq!(edit(&server, Method::PUT, "two", body).await.1["size"], 2);
    }
    for (method, name, body, status, reason) in [
        (Method::PUT, "two", format!("{a}\n\n{b}!"), 400, "line 3"),
        (Method::PUT, "two", "\n".into(), 400, "the body is empty"),
        (Method::PUT, "..%2Ftwo", a.clone(), 400, "name is 1 to 63"),
        (Method::PATCH, "two", json!({"delete": [a]}).to_string(), 400, "unknown field `delete`"),
        (Method::PATCH, "three", "{}".into(), 404, "no watchlist named"),
    ] {
        let (actual, reply) = edit(&server, method, name, body).await;
        assert!(actual == status && reply.to_string().contains(reason), "{actual} {reply}");
    }
    assert_eq!(edit(&server, Method::GET, "two", "").await.1, json!([a, b]));
    for method in [Method::GET, Method::PUT, Method::DELETE] {
        assert_eq!(server.request(method, "/watchlists/two").send().await.unwrap().status(), 401);
    }
}
