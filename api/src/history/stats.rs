//! `/v2/stats`: figures of the chain, by SQL.

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;
use utoipa::{IntoParams, ToSchema};
use warp::reply::Response;

use super::Level;
use super::actions::Called;
use super::blocks::{TRX_COUNT, led_by, number_in};
use super::call::{Call, Period, Problem};
use super::values::{DAY, HOUR, SLOTS_IN_EPOCH, now, timestamp};
use crate::time::rounded;

const PERCENTS: [u8; 7] = [1, 5, 25, 50, 75, 95, 99];
const MOST_EVENTS: usize = 100;
const LONGEST_PERIOD: i64 = 366 * DAY;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Ending {
    /// An ISO 8601 time, by default now
    end_date: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Usage {
    /// Hours or days, such as `1h`, `24h` or `1d`
    period: String,
    /// Counts the signers too
    unique_actors: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfAction {
    /// A program, or a protocol's name
    code: String,
    /// An instruction's name, or the hex of its first bytes
    action: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Missed {
    /// Is refused, since blocks do not say whose a skipped slot was
    producer: Option<String>,
    /// The fewest slots in a row
    min_blocks: Option<u32>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Counted {
    start_block: Option<Slot>,
    end_block: Option<Slot>,
    producer: Option<String>,
    #[param(inline)]
    group_by: Option<Grouping>,
    /// Compares the headers' counts with the stored transactions
    validate_actions: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Grouping {
    Producer,
    Hour,
    Day,
}

impl Call {
    async fn row(&self, sql: String) -> Result<Value, Problem> {
        Ok(self.rows(sql).await?.pop().unwrap_or_default())
    }

    /// Narrows it to the seconds before `end_date`, which is rounded down to a unit. Gives those as a
    /// condition of SQL, and their two ends.
    async fn take_ending(
        &mut self,
        seconds: i64,
        unit: i64,
    ) -> Result<(String, [Option<String>; 2]), Problem> {
        let end =
            self.take::<Ending>()?.end_date.map_or(Some(now()), |text| rounded(&text, f64::floor));
        let end = end.ok_or_else(|| {
            Problem::invalid("end_date", "expected a time such as 2026-03-01T12:00:00Z")
        })?;
        let (from, to) = (end / unit * unit - seconds, end / unit * unit);
        self.end()?;
        let slots = self.lookup.slots_between(Some(from), Some(to - 1)).await?;
        self.narrow(slots);
        let within = format!("{} AND block_time IS NOT NULL", self.in_slots());
        Ok((within, [from, to].map(|time| timestamp(Some(time)))))
    }
}

/// The instructions, transactions and signers of a period that ends on the hour
#[utoipa::path(get, path = "/v2/stats/get_action_usage", params(Usage, Ending, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_action_usage(mut call: Call) -> Result<Response, Problem> {
    let Usage { period, unique_actors } = call.take()?;
    let in_units = |(letter, unit): (char, i64)| {
        Some(i64::from(period.strip_suffix(letter)?.parse::<u16>().ok()?) * unit)
    };
    let seconds = [('h', HOUR), ('d', DAY)]
        .into_iter()
        .find_map(in_units)
        .filter(|it| (1..=LONGEST_PERIOD).contains(it));
    let seconds = seconds.ok_or_else(|| {
        Problem::invalid("period", "expected hours or days up to a year, such as 1h or 7d")
    })?;
    let (within, [from, to]) = call.take_ending(seconds, HOUR).await?;
    let rows = format!("FROM transactions WHERE {within} AND NOT is_vote");
    let mut reply = call.row(format!("SELECT coalesce(sum(instruction_count), 0) AS action_count, count(*) AS tx_count {rows}")).await?;
    if unique_actors == Some(true) {
        let signers = format!(
            "SELECT fee_payer AS signer {rows} UNION SELECT unnest(cosigners) {rows} AND required_signatures > 1"
        );
        reply["unique_actors"] =
            call.row(format!("SELECT count(signer) AS n FROM ({signers})")).await?["n"].take();
    }
    (reply["period"], reply["from"], reply["to"]) = (period.into(), from.into(), to.into());
    call.reply(reply).await
}

/// An instruction's compute units, and the fees of the transactions that have it, in the two whole days before
#[utoipa::path(get, path = "/v2/stats/get_resource_usage", params(OfAction, Ending, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_resource_usage(mut call: Call) -> Result<Response, Problem> {
    let OfAction { code, action } = call.take()?;
    let (within, [from, to]) = call.take_ending(2 * DAY, DAY).await?;
    call.needs(Table::Instructions)?;
    let programs = Called::new(&call, "code", &code, &action)?.0;
    let programs =
        programs.map_or("true".into(), |all| format!("program_id IN ('{}')", all.join("', '")));
    let letters = action.replace('_', "").to_lowercase();
    let named = match letters.strip_prefix("0x") {
        _ if action == "*" => "true".into(),
        _ if !letters.bytes().all(|byte| byte.is_ascii_alphanumeric()) => {
            return Err(Problem::invalid("action", "a name has only letters, digits and `_`"));
        }
        Some(prefix) => format!("starts_with(encode(data, 'hex'), '{prefix}')"),
        None => format!(
            "coalesce(lower(replace(name, '_', '')), left(encode(data, 'hex'), 16)) = '{letters}'"
        ),
    };
    let rows = format!("FROM instructions WHERE {within} AND {programs} AND {named}");
    let fees = format!("SELECT max(transaction_fee) AS x {rows} GROUP BY slot, tx_index");
    let mut reply = json!({"from": from, "to": to});
    for (name, values) in [("cpu", format!("SELECT compute_units AS x {rows}")), ("fee", fees)] {
        let percents = PERCENTS
            .iter()
            .map(|it| format!(r#"approx_percentile_cont(y, {it} / 100.0) AS "{it}.0""#))
            .join(", ");
        let sql = format!(
            "SELECT count(x) AS count, min(x) AS min, max(x) AS max, avg(y) AS avg, coalesce(sum(x), 0) AS sum, \
             sum(y * y) AS sum_of_squares, var_pop(y) AS variance, stddev_pop(y) AS std_deviation, {percents} \
             FROM (SELECT x, CAST(x AS DOUBLE) AS y FROM ({values}))"
        );
        let row = call.row(sql).await?;
        let figures = row
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| (name.clone(), value.clone()));
        let (percentiles, stats): (Map<_, _>, Map<_, _>) =
            figures.partition(|(name, _)| name.ends_with(".0"));
        reply[name] = json!({"stats": stats, "percentiles": percentiles});
    }
    call.reply(reply).await
}

/// The latest runs of skipped slots, and how many there were in all
#[utoipa::path(get, path = "/v2/stats/get_missed_blocks", params(Missed, Period, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_missed_blocks(mut call: Call) -> Result<Response, Problem> {
    call.take_period().await?;
    let Missed { producer: None, min_blocks } = call.take_last()? else {
        return Err(Problem::invalid("producer", "blocks do not say whose a skipped slot was"));
    };
    let least = min_blocks.unwrap_or(1).max(1);
    let rows = format!("FROM blocks WHERE {} AND slot > parent_slot + {least}", call.in_slots());
    let mut stats = call
        .row(format!("SELECT coalesce(sum(slot - parent_slot - 1), 0) AS total {rows}"))
        .await?;
    stats["by_producer"] = json!({});
    let sql = format!(
        "SELECT slot, parent_slot, to_unixtime(block_time) AS time {rows} ORDER BY slot DESC LIMIT {MOST_EVENTS}"
    );
    let event = |row: Value| {
        let [slot, parent] = ["slot", "parent_slot"].map(|name| number_in(&row[name]));
        json!({
            "@timestamp": timestamp(row["time"].as_i64()), "last_block": parent, "size": slot - parent - 1,
            "producer": null, "schedule_version": (parent + 1) / SLOTS_IN_EPOCH,
        })
    };
    let events: Value = call.rows(sql).await?.into_iter().map(event).collect();
    call.reply(json!({"stats": stats, "events": events})).await
}

/// The transactions of some blocks, with votes counted apart
#[utoipa::path(get, path = "/v2/stats/get_trx_count", params(Counted, Period, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_trx_count(mut call: Call) -> Result<Response, Problem> {
    call.take_period().await?;
    let Counted { start_block, end_block, producer, group_by, validate_actions } =
        call.take_last()?;
    call.narrow(start_block.unwrap_or(0)..=end_block.unwrap_or(Slot::MAX));
    let rows = format!("FROM blocks WHERE {}{}", call.in_slots(), led_by(producer)?);
    let figures = |count: &str| {
        let if_known = "CASE WHEN count(vote_count) = count(*) THEN coalesce";
        format!(
            "{if_known}(sum({TRX_COUNT}), 0) END AS {count}, {if_known}(sum(vote_count), 0) END AS vote_count, \
             count(*) AS block_count, {if_known}(round(avg({TRX_COUNT}), 2), 0) END AS avg_trx_per_block"
        )
    };
    let sql = format!(
        "SELECT {}, min(slot) AS start_block, max(slot) AS end_block {rows}",
        figures("total_trx_count")
    );
    let mut reply = call.row(sql).await?;
    if let Some(grouping) = group_by {
        let key = match grouping {
            Grouping::Producer => "leader",
            Grouping::Hour => "to_unixtime(date_trunc('hour', block_time))",
            Grouping::Day => "to_unixtime(date_trunc('day', block_time))",
        };
        let groups = call
            .rows(format!(
                "SELECT {key} AS key, {} {rows} GROUP BY 1 ORDER BY 1",
                figures("trx_count")
            ))
            .await?;
        let named = groups.into_iter().filter_map(|mut group| {
            let key = group.as_object_mut()?.shift_remove("key")?;
            Some((
                timestamp(key.as_i64()).unwrap_or_else(|| key.as_str().unwrap_or("unknown").into()),
                group,
            ))
        });
        reply["grouped_stats"] = named.collect();
    }
    if validate_actions == Some(true) {
        let sql = format!(
            "SELECT count(*) AS n FROM transactions WHERE {} AND NOT is_vote AND slot IN (SELECT slot {rows})",
            call.in_slots()
        );
        let [stored, counted] =
            [&call.row(sql).await?["n"], &reply["total_trx_count"]].map(number_in);
        reply["validation"] = json!({
            "total_action_count": stored, "transaction_count_from_blocks": counted,
            "is_valid": stored == counted, "missing_actions": counted.saturating_sub(stored),
        });
    }
    call.reply(reply).await
}
