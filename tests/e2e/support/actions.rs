//! A plain model of account history: every instruction in a list, with those whose history it is in.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_sources::simulator::SimulatedBlock;

use super::{Server, reference};

const VOTE: &str = "Vote111111111111111111111111111111111111111";

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn texts(value: &Value) -> Vec<&str> {
    list(value).iter().map(|text| text.as_str().unwrap()).collect()
}

/// `owners` are pairs of a token account and its owner, and `calls` of a program and its accounts.
fn actions(
    shared: &Value,
    signers: &[&str],
    owners: &[[&str; 2]],
    calls: Vec<(&str, Vec<&str>)>,
) -> Vec<Value> {
    let action = |(at, (program, accounts)): (usize, (&str, Vec<&str>))| {
        let owners =
            owners.iter().filter(|[account, _]| accounts.contains(account)).map(|it| it[1]);
        let receivers: BTreeSet<_> = owners.chain([program]).chain(accounts.clone()).collect();
        let signers = signers.iter().filter(|it| accounts.contains(it)).collect_vec();
        json!({"of": shared, "ordinal": at + 1, "program": program, "accounts": accounts, "receivers": receivers, "signers": signers})
    };
    calls.into_iter().enumerate().map(action).collect()
}

/// A record of `get_actions`, in the model's form.
pub fn outline(action: &Value) -> Value {
    let each =
        |values: &Value, name: &str| list(values).iter().map(|it| it[name].clone()).collect_vec();
    let receivers = each(&action["receipts"], "receiver")
        .into_iter()
        .sorted_by_key(|it| it.as_str().map(str::to_owned));
    json!({
        "of": (["block_num", "block_id", "trx_id", "success", "fee"].map(|name| &action[name])),
        "ordinal": action["action_ordinal"], "program": action["act"]["account"], "accounts": action["act"]["accounts"],
        "receivers": receivers.collect_vec(), "signers": each(&action["act"]["authorization"], "actor"),
    })
}

pub fn of_block(block: &SimulatedBlock) -> Vec<Value> {
    let each = reference::Block::from(block).transactions.into_iter().flat_map(|items| {
        let (own, meta) = (&items.transaction, &block.meta);
        let fee: u64 = own["fee"].as_str().unwrap().parse().unwrap();
        let shared =
            json!([meta.slot, meta.blockhash, own["signatures"][0], own["err"].is_null(), fee]);
        let sides = items.token_balances.iter().cartesian_product(["preOwner", "postOwner"]);
        let owners =
            sides.filter_map(|(it, side)| Some([it["account"].as_str()?, it[side].as_str()?]));
        let calls = items
            .instructions
            .iter()
            .map(|it| (it["programId"].as_str().unwrap(), texts(&it["accounts"])));
        let signers = &texts(&own["accountKeys"])[..list(&own["signatures"]).len()];
        actions(&shared, signers, &owners.collect_vec(), calls.collect())
    });
    each.collect()
}

/// From a gzipped answer of `getBlock` that is named for its slot.
pub fn of_file(path: &Path) -> Vec<Value> {
    let mut text = String::new();
    flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap())
        .read_to_string(&mut text)
        .unwrap();
    let answer: Value = serde_json::from_str(&text).unwrap();
    let block = answer.get("result").unwrap_or(&answer);
    let slot: u64 = path.file_prefix().unwrap().to_str().unwrap().parse().unwrap();
    let each = list(&block["transactions"]).iter().flat_map(|entry| {
        let (signed, meta) = (&entry["transaction"], &entry["meta"]);
        let (message, loaded) = (&signed["message"], &meta["loadedAddresses"]);
        let keys =
            [&message["accountKeys"], &loaded["writable"], &loaded["readonly"]].map(texts).concat();
        let key = |index: &Value| keys[index.as_u64().unwrap() as usize];
        let calls = list(&message["instructions"]).iter().enumerate().flat_map(|(top, call)| {
            let groups =
                list(&meta["innerInstructions"]).iter().filter(move |it| it["index"] == top);
            [call].into_iter().chain(groups.flat_map(|group| list(&group["instructions"])))
        });
        let calls = calls.map(|it| {
            (key(&it["programIdIndex"]), list(&it["accounts"]).iter().map(key).collect())
        });
        let (calls, signers) = (calls.collect_vec(), &keys[..list(&signed["signatures"]).len()]);
        if matches!(&calls[..], [(VOTE, _)]) && signers.len() < 3 {
            return Vec::new();
        }
        let balances = ["preTokenBalances", "postTokenBalances"]
            .map(|side| list(&meta[side]))
            .into_iter()
            .flatten();
        let owners =
            balances.filter_map(|it| Some([key(&it["accountIndex"]), it["owner"].as_str()?]));
        let shared = json!([
            slot,
            block["blockhash"],
            signed["signatures"][0],
            meta["err"].is_null(),
            meta["fee"]
        ]);
        actions(&shared, signers, &owners.collect_vec(), calls)
    });
    each.collect()
}

pub fn of_account(all: &[Value], account: &str) -> Vec<Value> {
    all.iter().filter(|it| list(&it["receivers"]).iter().any(|it| it == account)).cloned().collect()
}

/// Accounts from the busiest to the rarest, and some that are there mostly as owners.
pub fn sample(all: &[Value], count: usize) -> Vec<&str> {
    let ranked = |only_owners: bool| {
        let each = all.iter().flat_map(|it| {
            let is_named =
                move |text: &str| it["program"] == text || texts(&it["accounts"]).contains(&text);
            texts(&it["receivers"]).into_iter().filter(move |text| !(only_owners && is_named(text)))
        });
        let ranked =
            each.counts().into_iter().sorted_by_key(|&(text, times)| (!times, text)).collect_vec();
        let rank =
            |step: usize| (ranked.len() as f64).powf(step as f64 / (count - 1) as f64) as usize - 1;
        (0..count).map(|step| ranked[rank(step)].0).collect_vec()
    };
    [ranked(false), ranked(true)].concat().into_iter().unique().collect()
}

impl Server {
    /// The status and the reply of a route below `/v2`.
    pub async fn v2(&self, path: &str) -> (u16, Value) {
        let response = self.fetch(&format!("/v2/{path}")).await;
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// The list `name` of each page of a route, to its end. `between` runs after each page.
    pub async fn pages(
        &self,
        path: &str,
        name: &str,
        mut between: impl AsyncFnMut(),
    ) -> Vec<Value> {
        let (mut records, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = self.get(&format!("/v2/{path}{cursor}")).await;
            records.extend_from_slice(page[name].as_array().unwrap());
            between().await;
            let Some(next) = page["cursor"].as_str() else { return records };
            cursor = format!("&cursor={next}");
        }
    }

    pub async fn actions(&self, parameters: &str) -> Vec<Value> {
        self.pages(&format!("history/get_actions?{parameters}"), "actions", async || {}).await
    }
}
