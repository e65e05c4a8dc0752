//! `get_block`, `get_blocks` and `get_schedule`.

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use slotflow_chain::Slot;
use utoipa::IntoParams;
use warp::reply::Response;

use super::Level;
use super::actions::LIMITS;
use super::call::{Call, Period, Problem, address, blockhash};
use super::search::{Order, Slice};
use super::values::{SLOTS_IN_EPOCH, timestamp};

/// A block's transactions that are not votes, in SQL.
pub(super) const TRX_COUNT: &str =
    "(CAST(transaction_count AS BIGINT) - CAST(vote_count AS BIGINT))";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfBlock {
    /// A slot
    block_num: Slot,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filters {
    block_num: Option<Slot>,
    block_id: Option<String>,
    /// The slot's leader
    producer: Option<String>,
    /// Votes are counted apart
    trx_count: Option<u32>,
    min_trx_count: Option<u32>,
    max_trx_count: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfEpoch {
    /// An epoch, by default the last
    version: Option<u32>,
    /// Gives only this leader
    producer: Option<String>,
    /// The same, since an address is its own key
    key: Option<String>,
    /// Only `activated`
    mode: Option<String>,
}

/// From `AND` on, that a block's leader is this one, if one is given.
pub(super) fn led_by(producer: Option<String>) -> Result<String, Problem> {
    let producer = producer.map(|text| address("producer", text)).transpose()?;
    Ok(producer.map(|producer| format!(" AND leader = '{producer}'")).unwrap_or_default())
}

impl Call {
    /// Those of its slots, with `rest` after that condition.
    async fn blocks(&self, rest: &str) -> Result<Vec<Value>, Problem> {
        let sql = format!(
            "SELECT slot, to_unixtime(block_time) AS time, blockhash, parent_slot, parent_hash, block_height, leader, \
             {TRX_COUNT} AS trx_count, vote_count FROM blocks WHERE {}{rest}",
            self.in_slots()
        );
        let blocks = self.rows(sql).await?;
        let slots = blocks.iter().map(|block| number_in(&block["slot"])).join(", ");
        let sql = format!(
            "SELECT slot, sum(compute_units) AS units FROM transactions WHERE slot IN ({slots}) GROUP BY 1"
        );
        let units = if blocks.is_empty() { Vec::new() } else { self.rows(sql).await? };
        let units =
            units.iter().map(|row| (number_in(&row["slot"]), &row["units"])).into_group_map();
        let header = |block: &Value| {
            let slot = number_in(&block["slot"]);
            json!({
                "@timestamp": timestamp(block["time"].as_i64()), "block_num": slot, "block_id": block["blockhash"],
                "prev_id": block["parent_hash"], "prev_block_num": block["parent_slot"], "block_height": block["block_height"],
                "producer": block["leader"], "trx_count": block["trx_count"], "vote_count": block["vote_count"],
                "cpu_usage": units.get(&slot).map_or(&json!(0), |units| units[0]), "net_usage": null,
                "schedule_version": slot / SLOTS_IN_EPOCH,
            })
        };
        Ok(blocks.iter().map(header).collect())
    }
}

/// SQL's answers have a large number in quotes.
pub(super) fn number_in(value: &Value) -> Slot {
    value.as_u64().or_else(|| value.as_str()?.parse().ok()).unwrap_or(0)
}

/// A block's header
#[utoipa::path(get, path = "/v2/history/get_block", params(OfBlock, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_block(mut call: Call) -> Result<Response, Problem> {
    let OfBlock { block_num: slot } = call.take_last()?;
    call.narrow(slot..=slot);
    let extent = &call.lookup.snapshot.extent;
    match call.blocks("").await?.pop() {
        Some(block) => call.reply(block).await,
        None if Some(slot) >= extent.first() && extent.covered().contains(slot) => {
            Err(Problem::not_found(format!("slot {slot} was skipped, and has no block")))
        }
        None => Err(call.lacks(format!("slot {slot}"))),
    }
}

/// Blocks' headers
#[utoipa::path(get, path = "/v2/history/get_blocks", params(Filters, Period, Slice, Order, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_blocks(mut call: Call) -> Result<Response, Problem> {
    let paging = call.take_paging(LIMITS).await?;
    call.take_period().await?;
    let Filters { block_num, block_id, producer, trx_count, min_trx_count, max_trx_count } =
        call.take_last()?;
    block_num.into_iter().for_each(|slot| call.narrow(slot..=slot));
    let mut rest = led_by(producer)?;
    if let Some(hash) = block_id {
        rest += &format!(" AND blockhash = '{}'", blockhash("block_id", hash)?);
    }
    for (operator, count) in [("=", trx_count), (">=", min_trx_count), ("<=", max_trx_count)] {
        rest.extend(count.map(|count| format!(" AND {TRX_COUNT} {operator} {count}")));
    }
    let (past, way) = if paging.descending { ("<", "DESC") } else { (">", "ASC") };
    rest.extend(
        paging.cursor.as_ref().map(|cursor| format!(" AND slot {past} {}", cursor.position.0)),
    );
    let mut blocks = call
        .blocks(&format!(
            "{rest} ORDER BY slot {way} LIMIT {} OFFSET {}",
            paging.limit + 1,
            paging.skip
        ))
        .await?;
    let cursor = blocks.get(paging.limit).map(|_| {
        let ends = [0, paging.limit - 1].map(|at| &blocks[at]);
        paging.next(
            ends.map(|it| {
                (number_in(&it["block_num"]), it["block_id"].as_str().unwrap_or_default())
            }),
            0,
            0,
        )
    });
    blocks.truncate(paging.limit);
    call.reply(json!({"cursor": cursor, "blocks": blocks})).await
}

/// The leaders that history has blocks of in an epoch
#[utoipa::path(get, path = "/v2/history/get_schedule", params(OfEpoch, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_schedule(mut call: Call) -> Result<Response, Problem> {
    let OfEpoch { version, producer, key, mode } = call.take_last()?;
    if mode.is_some_and(|mode| mode != "activated") {
        return Err(Problem::invalid("mode", "blocks show only the schedule that was `activated`"));
    }
    let last = call.lookup.snapshot.extent.last().unwrap_or(0) / SLOTS_IN_EPOCH;
    let epoch = version.map_or(last, u64::from);
    call.narrow(
        epoch * SLOTS_IN_EPOCH..=(epoch * SLOTS_IN_EPOCH).saturating_add(SLOTS_IN_EPOCH - 1),
    );
    let first = call.blocks(" ORDER BY slot LIMIT 1").await?.pop();
    let first = first.ok_or_else(|| call.lacks(format!("epoch {epoch}")))?;
    let sql = format!(
        "SELECT leader AS producer_name, count(*) AS blocks FROM blocks WHERE {} AND leader IS NOT NULL{} GROUP BY 1 ORDER BY 1",
        call.in_slots(),
        led_by(producer)? + &led_by(key)?,
    );
    let producers = call.rows(sql).await?;
    call.reply(json!({"timestamp": first["@timestamp"], "block_num": first["block_num"], "version": epoch, "producers": producers})).await
}
