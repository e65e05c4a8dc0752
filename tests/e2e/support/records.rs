//! A plain model of the analytics API, which goes through every record for every question.

use std::collections::{BTreeMap, HashMap};

use chrono::{DateTime, Days};
use itertools::Itertools;
use serde_json::{Value, json};
use slotflow_chain::transaction::Failure;
use slotflow_sources::simulator::{Settings, SimulatedBlock, Simulator};
use yellowstone_grpc_proto::prelude as proto;

use super::script::Script;
use super::{Server, base58, eventually};

pub const NO_ROLLUPS: &str = "views: {records_by_day: false, records_by_hour: false}\n";
pub const ROW: &str = "signature slot blockTime programId protocolName instructionType success fee \
    computeUnits accountsCount date hour dayOfWeek week month";

/// Blocks ten hours apart from 20 January 2025, with failures like those of the documented examples.
pub fn january(seed: u64, count: usize) -> (Simulator, Vec<SimulatedBlock>) {
    let (first_time, slot_millis) = (1_737_331_200, 36_000_000);
    let settings = Settings {
        seed,
        transactions: 30,
        fork_chance: 0.0,
        first_time,
        slot_millis,
        ..Settings::default()
    };
    let mut simulator = Simulator::new(settings);
    let mut chain: Vec<_> = (0..count).map(|_| simulator.step().block).collect();
    let sell = Script::new().call("pump a b", super::script::anchor("global:sell"));
    let short = sell.amount(">token a b payer", &[3], 5).says("Error: insufficient funds").raises();
    let accounts = (0..55).map(|number| format!("account{number}")).join(" ");
    let wide =
        Script::new().call(&format!("jupiter {accounts}"), [9]).says("it's 100% \\ wide").raises();
    short.add_to(&mut chain[1]);
    wide.add_to(&mut chain[1]);
    (simulator, chain)
}

/// Each record with the fields of a node. Only protocols and names are taken from the server.
pub async fn records(server: &Server, chain: &[SimulatedBlock]) -> Vec<Value> {
    let sql = "SELECT slot, tx_index, ordinal, protocol, name FROM instructions";
    let decoded = server.sql("processed", sql).await["rows"].take();
    let place = |row: &Value| ["slot", "tx_index", "ordinal"].map(|it| row[it].as_u64().unwrap());
    let decoded: HashMap<_, _> =
        decoded.as_array().unwrap().iter().map(|row| (place(row), row)).collect();
    let mut all = Vec::new();
    for (block, info) in
        chain.iter().flat_map(|it| it.transactions.iter().map(move |info| (it, info)))
    {
        let (meta, message) = (
            info.meta.as_ref().unwrap(),
            info.transaction.as_ref().unwrap().message.as_ref().unwrap(),
        );
        let keys = [
            &message.account_keys[..],
            &meta.loaded_writable_addresses,
            &meta.loaded_readonly_addresses,
        ]
        .concat();
        let calls = message.instructions.iter().zip(0..).flat_map(|(top, index)| {
            let inner = meta.inner_instructions.iter().filter(move |it| it.index == index);
            let inner = inner
                .flat_map(|it| &it.instructions)
                .map(|it| (it.program_id_index, &it.accounts, &it.data, false));
            [(top.program_id_index, &top.accounts, &top.data, true)].into_iter().chain(inner)
        });
        let time = DateTime::from_timestamp_secs(block.meta.block_time.unwrap().timestamp).unwrap();
        let [hour, weekday] =
            ["%H", "%u"].map(|it| time.format(it).to_string().parse::<u64>().unwrap());
        for ((program, accounts, data, is_top), ordinal) in calls.zip(0..) {
            let Some(names) = decoded.get(&[block.meta.slot, info.index, ordinal]) else {
                continue;
            };
            if names["protocol"].is_null() || hex::encode(data).starts_with("e445a52e51cb9a1d") {
                continue;
            }
            let words = names["name"].as_str().unwrap_or("unknown").split('_');
            let kind: String = words.map(|word| word[..1].to_uppercase() + &word[1..]).collect();
            all.push(json!({
                "signature": base58(&info.signature), "slot": block.meta.slot.to_string(),
                "blockTime": time.timestamp().to_string(), "programId": base58(&keys[program as usize]),
                "protocolName": names["protocol"], "instructionType": kind, "success": meta.err.is_none(),
                "fee": meta.fee.to_string(), "computeUnits": meta.compute_units_consumed.unwrap_or(0).to_string(),
                "accountsCount": accounts.len(), "date": time.date_naive().to_string(), "hour": hour,
                "dayOfWeek": weekday, "week": (time.date_naive() - Days::new(weekday % 7)).to_string(),
                "month": time.format("%Y-%m-01").to_string(), "protocol": names["protocol"],
                "errorMessage": error(meta), "logMessages": meta.log_messages.join("\n"),
                "rawData": hex::encode(data), "isTop": is_top, "ordinal": ordinal,
            }));
        }
    }
    all
}

/// Where the log was cut short, only how it begins.
fn error(meta: &proto::TransactionStatusMeta) -> Option<String> {
    let (failure, mut last_lines) = (Failure(&meta.err.as_ref()?.err), Vec::<String>::new());
    for line in &meta.log_messages {
        if let Some(said) = line.strip_prefix("Program log: ") {
            *last_lines.last_mut()? = format!(": {said}");
        } else if line.contains(" invoke [") {
            last_lines.push(String::new());
        } else if line.ends_with(" success") {
            last_lines.pop();
        } else if let Some((_, why)) = line.split_once(" failed: ") {
            return Some(format!("{}: {why}{}", failure.json(), last_lines.last()?));
        }
    }
    Some(
        failure.json()
            + &failure.instruction_message().map(|why| format!(": {why}")).unwrap_or_default(),
    )
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| value.as_str().unwrap().parse().unwrap())
}

/// The records that meet GraphQL's filters. A pattern can have `%` and not `_`.
pub fn select<'r>(records: &'r [Value], filters: &Value) -> Vec<&'r Value> {
    let meets = |record: &Value, name: &str, given: &Value| {
        let plain = |text: &Value| text.as_str().unwrap().replace('_', "").to_lowercase();
        let listed = |is: &dyn Fn(&Value) -> bool| {
            given == &json!([]) || given.as_array().unwrap().iter().any(is)
        };
        let within = |field: &str| {
            let end = |name: &str| given.get(name).map(number);
            end("min").is_none_or(|it| it <= number(&record[field]))
                && end("max").is_none_or(|it| number(&record[field]) <= it)
        };
        let has = |field: &str| {
            let mut parts = given.as_str().unwrap().split('%');
            parts
                .try_fold(record[field].as_str().unwrap(), |text, part| {
                    Some(text.split_once(part)?.1)
                })
                .is_some()
        };
        match name {
            "protocols" => listed(&|it| {
                *it == record["protocol"]
                    || (it == "jupiter" && plain(&record["protocol"]).starts_with("jupiter"))
            }),
            "instructionTypes" => listed(&|it| plain(it) == plain(&record["instructionType"])),
            "programIds" => listed(&|it| *it == record["programId"]),
            "signatures" => listed(&|it| *it == record["signature"]),
            "dateRange" => {
                (given["start"].as_str()..=given["end"].as_str()).contains(&record["date"].as_str())
            }
            "slotRange" => within("slot"),
            "feeRange" => within("fee"),
            "computeRange" => within("computeUnits"),
            "accountsCount" => within("accountsCount"),
            "success" => *given == record["success"],
            "topLevelOnly" => given == false || record["isTop"] == true,
            "errorPattern" => record["success"] == false && has("errorMessage"),
            "logMessage" => has("logMessages"),
            _ => panic!("{name}"),
        }
    };
    let filters = filters.as_object().unwrap();
    records
        .iter()
        .filter(|record| filters.iter().all(|(name, given)| meets(record, name, given)))
        .collect()
}

/// The node's field for the name of a dimension or a metric.
pub fn field(name: &str) -> String {
    let word = |(at, word): (usize, &str)| {
        if at == 0 { word.to_lowercase() } else { word[..1].to_owned() + &word[1..].to_lowercase() }
    };
    name.split('_').enumerate().map(word).collect()
}

/// Null if it has no value.
pub fn metric(records: &[&Value], name: &str) -> Value {
    let transactions = records.iter().copied().unique_by(|it| &it["signature"]).collect_vec();
    let Some((function, measure)) = name.split_once('_').filter(|_| name != "TRANSACTION_COUNT")
    else {
        return json!(if name == "COUNT" { records.len() } else { transactions.len() }.to_string());
    };
    let taken = if measure == "ACCOUNTS_COUNT" { records } else { &transactions };
    let values = taken.iter().map(|it| number(&it[field(measure)]) as u64).sorted().collect_vec();
    let sum: u64 = values.iter().sum();
    match function {
        "SUM" => json!(sum.to_string()),
        _ if values.is_empty() => Value::Null,
        "MIN" => json!(values[0].to_string()),
        "MAX" => json!(values[values.len() - 1].to_string()),
        "AVG" => json!(sum as f64 / values.len() as f64),
        _ => {
            let rank = function[1..].parse::<f64>().unwrap() / 100.0 * (values.len() - 1) as f64;
            let [below, above] = [rank.floor(), rank.ceil()].map(|at| values[at as usize] as f64);
            json!(below + (above - below) * rank.fract())
        }
    }
}

/// By the text of their keys, each with its dimensions and then its metrics.
pub fn groups(records: &[&Value], by: &[&str], metrics: &[&str]) -> BTreeMap<String, Value> {
    let mut all = records.iter().copied().into_group_map_by(|record| key(record, by));
    all.extend((by.is_empty() && records.is_empty()).then(Default::default));
    let node = |own: &[&Value]| {
        let keys = by.iter().map(|name| (field(name), own[0][field(name)].clone()));
        keys.chain(metrics.iter().map(|name| (field(name), metric(own, name)))).collect()
    };
    all.into_iter().map(|(key, own)| (key, node(&own))).collect()
}

pub fn key(node: &Value, by: &[&str]) -> String {
    by.iter().map(|name| &node[field(name)]).join(",")
}

/// Percentiles need only be within 1%.
#[track_caller]
pub fn assert_node(actual: &Value, expected: &Value, context: &str) {
    for (name, expected) in expected.as_object().unwrap() {
        let tolerance = if name.starts_with(['p', 'm']) { 0.01 } else { 1e-12 };
        let is_near =
            || (number(&actual[name]) - number(expected)).abs() <= tolerance * number(expected);
        let is_same = actual[name] == *expected || (expected.is_f64() && is_near());
        assert!(is_same, "{context}: {name} should be {expected} in {actual}");
    }
}

impl Server {
    /// The status and the reply.
    pub async fn graphql(&self, query: &str, variables: Value) -> (u16, Value) {
        let body = json!({"query": query, "variables": variables}).to_string();
        let response = self.post("/graphql", body).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// What `transactions` or `failedTransactions` gives for these arguments, and where that came from.
    pub async fn listing(&self, root: &str, arguments: &Value, selection: &str) -> (Value, Value) {
        let query = format!(
            "query ($filters: TransactionFilters! = {{}}, $groupBy: [GroupByDimension!], $metrics: [AggregationMetric!],
               $sort: SortInput, $pagination: PaginationInput, $commitment: Commitment) {{
             {root}(filters: $filters, groupBy: $groupBy, metrics: $metrics, sort: $sort, pagination: $pagination,
               commitment: $commitment) {{ {selection} }} }}"
        );
        let (_, mut reply) = self.graphql(&query, arguments.clone()).await;
        assert!(reply.get("errors").is_none(), "{arguments}: {reply}");
        (reply["data"][root].take(), reply["extensions"]["answers"][root].take())
    }

    /// Waits for it to have finalized a block, with all of its views live.
    pub async fn settle(&self, block: &SimulatedBlock) {
        self.reach("/finalized", block.meta.slot).await;
        let are_live = async || {
            let views = self.get("/views").await;
            views["views"].as_array().unwrap().iter().all(|it| it["status"] == "live").then_some(())
        };
        eventually("the views to be live", are_live).await;
    }
}
