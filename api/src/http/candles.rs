//! `GET /candles`, `GET /chart-data` and `GET /tokens/TOKEN`.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Float64Type, TimestampSecondType};
use arrow::temporal_conversions::timestamp_s_to_datetime;
use http::StatusCode;
use serde_json::{Value, json};
use slotflow_chain::base58;
use slotflow_query::views::{CandleRead, Gaps, Market};
use slotflow_query::{Engine, QueryError};
use warp::Reply;
use warp::reply::Response;

use super::Failure;
use super::encode::rows_as_json;
use super::openapi::{Level, Table};
use super::reads::Read;
use crate::time::seconds;

const HOUR: i64 = 3600;
const LONGEST_INTERVAL: i64 = 366 * 24 * HOUR;
const DEFAULT_LIMIT: usize = 1000;
const MOST_POINTS: usize = 100_000;

/// A mint, from its address or from a symbol that the config lists.
fn mint(engine: &Engine, token: &str) -> Option<String> {
    let address = base58::decode_address(token).map(|_| token.to_owned());
    address.or(engine.catalog().directory.mint_of(token))
}

fn known_mint(engine: &Engine, token: &str) -> Result<String, Failure> {
    let why = || format!("{token:?} is not a mint, or a symbol in the config's `tokens`");
    mint(engine, token).ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, why()))
}

fn in_usd(mint: String, interval: i64, limit: usize) -> CandleRead {
    CandleRead {
        market: Market::Token(mint),
        quote: None,
        is_in_usd: true,
        interval,
        origin: 0,
        times: 0..i64::MAX,
        is_descending: false,
        limit,
        gaps: Gaps::Skip,
    }
}

fn interval(text: &str) -> Option<i64> {
    let units = [('s', 1), ('m', 60), ('h', HOUR), ('d', 24 * HOUR)];
    let (count, unit) =
        units.into_iter().find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit)))?;
    count
        .parse::<i64>()
        .ok()?
        .checked_mul(unit)
        .filter(|seconds| (1..=LONGEST_INTERVAL).contains(seconds))
}

/// The candles of a pool or a token
#[utoipa::path(get, path = "/candles", responses(Table, Failure), params(
    ("pool" = Option<String>, Query), ("token" = Option<String>, Query), ("quote" = Option<String>, Query),
    ("interval" = Option<String>, Query), ("from" = Option<String>, Query), ("to" = Option<String>, Query),
    ("order" = Option<String>, Query), ("limit" = Option<u32>, Query), ("cursor" = Option<String>, Query),
    ("fill" = Option<String>, Query), Level,
))]
pub(super) async fn candles(mut read: Read) -> Result<Response, Failure> {
    let (commitment, given) = (read.commitment()?, std::mem::take(&mut read.parameters));
    let wanted = candle_read(read.engine()?, given.into_iter().collect())?;
    read.answer(read.engine()?.candles(wanted, commitment)).await
}

/// From the parameters of `GET /candles`.
pub(crate) fn candle_read(
    engine: &Engine,
    mut given: HashMap<String, String>,
) -> Result<CandleRead, Failure> {
    let mut wanted = in_usd(String::new(), 60, DEFAULT_LIMIT);
    match (given.remove("pool"), given.remove("token")) {
        (Some(pool), None) => (wanted.market, wanted.is_in_usd) = (Market::Pool(pool), false),
        (None, Some(token)) => wanted.market = Market::Token(known_mint(engine, &token)?),
        _ => return Err(Failure::bad_request("give either `pool` or `token`")),
    }
    let cursor = given.remove("cursor").map(|cursor| ("cursor".to_owned(), cursor));
    for (name, value) in given.into_iter().chain(cursor) {
        let expected = |what: &str| Failure::bad_request(format!("`{name}` must be {what}"));
        let time = || seconds(&value.parse::<f64>().map_or(json!(value), Value::from));
        let time = || {
            time().ok_or_else(|| expected("Unix seconds, or a time such as 2026-03-01T12:00:00Z"))
        };
        match (&name[..], &value[..]) {
            ("quote", "usd" | "USD") => wanted.is_in_usd = true,
            ("quote", token) => {
                (wanted.quote, wanted.is_in_usd) = (Some(known_mint(engine, token)?), false)
            }
            ("interval", text) => {
                wanted.interval =
                    interval(text).ok_or_else(|| expected("from 1s to 366d, as in 5m or 4h"))?
            }
            ("from", _) => wanted.times.start = time()?,
            ("to", _) => wanted.times.end = time()?,
            ("cursor", _) if wanted.is_descending => wanted.times.end = time()?,
            ("cursor", _) => wanted.times.start = time()?,
            ("limit", text) => {
                wanted.limit = text.parse().map_err(|_| expected("a whole number"))?
            }
            ("order", order @ ("asc" | "desc")) => wanted.is_descending = order == "desc",
            ("order", _) => return Err(expected("`asc` or `desc`")),
            ("fill", "none") => wanted.gaps = Gaps::Skip,
            ("fill", "null") => wanted.gaps = Gaps::Empty,
            ("fill", "previous") => wanted.gaps = Gaps::Previous,
            ("fill", _) => return Err(expected("`none`, `null` or `previous`")),
            _ => {
                return Err(Failure::bad_request(format!(
                    "unknown parameter {name:?}: there are pool, token, quote, interval, from, to, limit, order, fill, cursor and commitment"
                )));
            }
        }
    }
    Ok(wanted)
}

fn times(rows: &RecordBatch) -> &[i64] {
    rows["time"].as_primitive::<TimestampSecondType>().values()
}

/// A token's prices in USD, as five series
#[utoipa::path(get, path = "/chart-data", responses((status = 200, body = Vec<Vec<Vec<Value>>>), Failure), params(
    ("token_symbol" = String, Query), ("time_unit_in_hours" = u32, Query), Level,
))]
pub(super) async fn chart_data(mut read: Read) -> Result<Response, Failure> {
    let commitment = read.commitment()?;
    let given: HashMap<_, _> =
        read.parameters.iter().map(|(name, value)| (&name[..], &value[..])).collect();
    let hours = match given.get("time_unit_in_hours").map(|text| text.trim().parse::<i64>()) {
        Some(Err(_)) => {
            return Err(Failure::bad_request("`time_unit_in_hours` must be an integer."));
        }
        Some(Ok(..=0)) => {
            return Err(Failure::bad_request("`time_unit_in_hours` must be greater than 0."));
        }
        hours => hours.and_then(Result::ok),
    };
    let Some((hours, token)) =
        hours.zip(given.get("token_symbol").filter(|token| !token.is_empty()))
    else {
        return Err(Failure::bad_request(
            "Both `token_symbol` and `time_unit_in_hours` query params are required.",
        ));
    };
    let shown = if base58::decode_address(token).is_some() {
        token.to_string()
    } else {
        token.to_uppercase()
    };
    let untracked =
        || Failure::new(StatusCode::NOT_FOUND, format!("{shown} is not currently tracked!"));
    let mint = mint(read.engine()?, token).ok_or_else(untracked)?;

    let first = match read.engine()?.candles(in_usd(mint.clone(), HOUR, 1), commitment).await {
        Err(QueryError::NoTrades) => return Err(untracked()),
        answer => answer?
            .batches
            .first()
            .and_then(|rows| times(rows).first().copied())
            .ok_or_else(untracked)?,
    };
    let interval = hours.min(u32::MAX.into()) * HOUR;
    let wanted =
        CandleRead { origin: first, gaps: Gaps::Empty, ..in_usd(mint, interval, MOST_POINTS) };
    let rows = read.engine()?.candles(wanted, commitment).await?.batches.remove(0);
    let trades = rows["trades"].as_primitive::<arrow::datatypes::UInt64Type>().values();
    let points = trades.iter().rposition(|trades| *trades > 0).map_or(0, |last| last + 1);
    let series = |(name, column): (&str, &str)| {
        let point = |(&time, price): (&i64, Option<f64>)| {
            json!([
                timestamp_s_to_datetime(time).map(|time| format!("{time:?}")),
                name,
                price.unwrap_or(0.0)
            ])
        };
        times(&rows)
            .iter()
            .zip(rows[column].as_primitive::<Float64Type>())
            .take(points)
            .map(point)
            .collect::<Value>()
    };
    let all = [
        ("open", "open"),
        ("close", "close"),
        ("high", "high"),
        ("low", "low"),
        ("priceUSD", "close"),
    ];
    Ok(warp::reply::json(&all.map(series)).into_response())
}

/// A token's metadata, price and volume
#[utoipa::path(get, path = "/tokens/{token}", params(("token" = String, Path), Level), responses((status = 200, body = Object), Failure))]
pub(super) async fn token(token: String, mut read: Read) -> Result<Response, Failure> {
    let (commitment, mint) = (read.commitment()?, known_mint(read.engine()?, &token)?);
    // A mint is base58, so it cannot end the string.
    let found = read
        .engine()?
        .sql(format!("SELECT * FROM tokens WHERE mint = '{mint}'"), commitment)
        .await?;
    let mut token = rows_as_json(&found.batches)?.get_mut(0).map(Value::take);
    let token = token
        .as_mut()
        .ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "history has no such token"))?;

    let days = CandleRead { is_descending: true, ..in_usd(mint, 24 * HOUR, MOST_POINTS) };
    let days = match read.engine()?.candles(days, commitment).await {
        Err(QueryError::NoTrades) => Vec::new(),
        answer => rows_as_json(&answer?.batches)?,
    };
    let sum =
        |column: &str| days.iter().filter_map(|day| day[column].as_f64()).fold(0.0, |a, b| a + b);
    token["price_usd"] = days.iter().find_map(|day| day["close"].as_f64()).into();
    (token["volume"], token["volume_usd"]) = (sum("volume").into(), sum("quote_volume").into());
    (token["trades"], token["unpriced_trades"]) =
        ((sum("trades") as u64).into(), (sum("unpriced_trades") as u64).into());
    Ok(warp::reply::json(&json!({"slot": found.slot, "token": token})).into_response())
}
