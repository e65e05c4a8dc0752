//! What the server says of itself: `health`, `get_filters` and `get_api_usage`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use http::StatusCode;
use parking_lot::Mutex;
use serde_json::{Value, json};
use slotflow_chain::tables::Table;
use slotflow_chain::{Address, Filter, Heads, base58};
use slotflow_sinks::Retention;
use slotflow_sources::SourceStatus;
use warp::Reply;
use warp::reply::Response;

use super::actions::LIMITS;
use super::call::{BRIEFLY, Call, Problem};
use super::search::MOST_SKIPPED;
use super::values::{DAY, HOUR, now, timestamp};
use crate::Services;
use crate::http::{Failure, is_down};

/// For each status and path, the replies.
type Responses = BTreeMap<u16, BTreeMap<String, u64>>;

/// The replies of the last day, by the hour.
#[derive(Default)]
pub(super) struct Usage(Mutex<BTreeMap<i64, Responses>>);

impl Usage {
    pub(super) fn count(&self, path: &str, status: StatusCode) {
        let (mut hours, hour) = (self.0.lock(), now() / HOUR * HOUR);
        hours.retain(|&start, _| start > hour - DAY);
        *hours
            .entry(hour)
            .or_default()
            .entry(status.as_u16())
            .or_default()
            .entry(format!("/v2/{path}"))
            .or_default() += 1;
    }
}

/// The replies under `/v2` in each of the last 24 hours, since this server started
#[utoipa::path(get, path = "/v2/stats/get_api_usage", responses((status = 200, body = Object), Problem))]
pub(super) async fn get_api_usage(call: Call) -> Result<Response, Problem> {
    call.end()?;
    let (hours, mut total) = (call.usage.0.lock().clone(), Responses::new());
    for (status, paths) in hours.values().flatten() {
        for (path, count) in paths {
            *total.entry(*status).or_default().entry(path.clone()).or_default() += count;
        }
    }
    let bucket =
        |(&hour, responses)| json!({"timestamp": timestamp(Some(hour)), "responses": responses});
    let buckets: Value = hours.iter().rev().map(bucket).collect();
    call.reply(json!({"total": {"responses": total}, "buckets": buckets})).await
}

fn filters(Filter { accounts, successful_only, keep }: &Filter) -> Value {
    let actions = |all: &BTreeSet<Address>| -> Value {
        all.iter().map(|it| json!({"contract": base58::encode(it), "action": "*"})).collect()
    };
    let votes = (!keep.votes).then_some(slotflow_chain::addresses::VOTE);
    let dropped = [(Table::Balances, "lamports"), (Table::TokenBalances, "tokens")]
        .into_iter()
        .filter(|it| !keep.has(it.0));
    let narrowest = if keep.accounts.is_empty() { accounts } else { &keep.accounts };
    json!({
        "isWhitelisted": !narrowest.is_empty(),
        "includes": {"actions": actions(narrowest), "deltas": []},
        "excludes": {
            "actions": actions(&keep.dropped_accounts.iter().copied().chain(votes).collect()),
            "deltas": dropped.map(|(_, table)| json!({"contract": "*", "table": table})).collect::<Value>(),
        },
        "source": {"accounts": accounts.iter().map(|it| base58::encode(it)).collect::<Value>(), "successful_only": successful_only},
    })
}

/// Which transactions history takes in and keeps
#[utoipa::path(get, path = "/v2/get_filters", responses((status = 200, body = Object), Problem))]
pub(super) async fn get_filters(call: Call) -> Result<Response, Problem> {
    call.end()?;
    call.reply(filters(&call.services.filter)).await
}

fn report(services: &Services, heads: &Heads, store: Option<Value>) -> Value {
    let entry = |source: &SourceStatus| {
        let status = if is_down(&source) { "Error" } else { "OK" };
        let data = json!({
            "label": source.name, "active": status == "OK", "state": source.state,
            "head_block_num": source.slot, "last_irreversible_block": heads.finalized,
        });
        json!({"service": "Source", "status": status, "cached": false, "query_time_ms": 0, "service_data": data})
    };
    let sources = services.sources.iter().map(|source| entry(&source.status()));
    let Retention { age, size } = services.retention;
    let keep = &services.filter.keep;
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "limits": {"get_actions": LIMITS.1, "get_deltas": LIMITS.1, "get_blocks": LIMITS.1, "skip": MOST_SKIPPED},
        "features": {
            "streaming": {"enable": true, "traces": true, "deltas": true}, "failed_trx": !services.filter.successful_only,
            "tables": Table::ALL.into_iter().filter(|&it| store.is_some() && keep.has(it)).map(Table::name).collect::<Value>(),
        },
        "pruning": {
            "auto_pruning_enabled": age.is_some() || size.is_some(), "max_retained_blocks": null,
            "max_retained_seconds": age.map(|age| age.as_secs()), "max_retained_bytes": size,
        },
        "health": sources.chain(store).collect::<Value>(),
    })
}

/// The state of each source and of the store. Its status is always 200
#[utoipa::path(get, path = "/v2/health", operation_id = "history_health", responses((status = 200, body = Object)))]
pub(super) async fn health(call: Call) -> Result<Response, Problem> {
    let catalog = call.services.engine.as_ref().ok_or_else(Failure::no_store)?.catalog();
    let (heads, store, start) = (catalog.heads(), catalog.store_status(), Instant::now());
    let count =
        tokio::time::timeout(BRIEFLY, call.rows("SELECT count(*) AS n FROM blocks".into())).await;
    let count = count.ok().and_then(Result::ok).and_then(|mut rows| rows.pop()?["n"].as_u64());
    let missing: u64 = heads.gaps.iter().map(|(first, last)| last - first + 1).sum();
    let status = match count.filter(|_| store.error.is_none() && store.journal_error.is_none()) {
        None => "Error",
        Some(_) if missing > 0 => "Warning",
        Some(_) => "OK",
    };
    let (last, time) = (call.lookup.snapshot.extent.last(), call.last_time().await);
    let head = call.services.sources.iter().filter_map(|source| source.status().slot).max();
    let data = json!({
        "kind": store.committed.contents.kind(), "first_indexed_block": heads.first, "last_indexed_block": last,
        "total_indexed_blocks": count, "missing_blocks": missing,
        "missing_pct": format!("{:.2}%", 100.0 * missing as f64 / missing.saturating_add(count.unwrap_or(0)).max(1) as f64),
        "head_offset": head.zip(last).map(|(head, last)| head.saturating_sub(last)),
        "head_block_time": timestamp(time), "time_offset": time.map(|time| now().saturating_sub(time).saturating_mul(1000)),
    });
    let took = start.elapsed().as_millis() as u64;
    let entry = json!({"service": "Store", "status": status, "cached": false, "query_time_ms": took, "service_data": data});
    call.reply(report(&call.services, &heads, Some(entry))).await
}

/// The routes that a server with `store: none` has.
pub(super) fn without_store(path: &str, services: &Services) -> Result<Response, Problem> {
    let reply = match path {
        "health" => report(services, &services.progress.borrow().heads, None),
        "get_filters" => filters(&services.filter),
        _ => return Err(Failure::no_store().into()),
    };
    Ok(warp::reply::json(&reply).into_response())
}
