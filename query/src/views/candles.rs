//! Candles of any interval, folded from the seconds that the built-in view `candles` has.
//!
//! A second in SOL is priced in USD by `sol_usd`, at that second or the latest before it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, RecordBatch, TimestampMillisecondArray,
    TimestampSecondArray, UInt64Array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{DataFusionError, Result, plan_datafusion_err};
use slotflow_chain::addresses::{USDC, USDT, WRAPPED_SOL};

use super::read::ViewAt;
use super::{Comparison, Condition};
use crate::engine::RESULT_ROWS;
use crate::{QueryError, Snapshot};

/// The seconds for which a price of SOL holds.
const STALE_AFTER: i64 = 300;
pub(crate) const CANDLE_VIEWS: [&str; 3] = ["candles", "sol_usd", "pool_volumes"];

/// Whose trades, by address.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Market {
    Pool(String),
    Token(String),
}

/// What to give for an interval without a price.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gaps {
    /// No candle, or if it had trades, one without prices.
    Skip,
    /// A candle without prices.
    Empty,
    /// A candle at the last close.
    Previous,
}

/// Which candles to read. Times are in Unix seconds.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct CandleRead {
    pub market: Market,
    /// Only trades against this mint.
    pub quote: Option<String>,
    pub is_in_usd: bool,
    pub interval: i64,
    /// A time at which a candle begins.
    pub origin: i64,
    /// The candles that overlap it.
    pub times: Range<i64>,
    pub is_descending: bool,
    pub limit: usize,
    pub gaps: Gaps,
}

#[derive(Clone, Copy, Default)]
struct Candle {
    /// Each with its place on the chain.
    open: Option<(f64, f64)>,
    close: Option<(f64, f64)>,
    high: Option<f64>,
    low: Option<f64>,
    volume: f64,
    quote_volume: f64,
    trades: u64,
    unpriced: u64,
}

struct Reader<'r> {
    read: &'r CandleRead,
    seconds: ViewAt,
    conditions: Vec<Condition>,
    sol: Option<SolPrices>,
}

struct SolPrices {
    view: ViewAt,
    loaded: Range<i64>,
    prices: BTreeMap<i64, f64>,
}

fn floats<const N: usize>(rows: &RecordBatch, names: [&str; N]) -> Result<[Float64Array; N]> {
    let column = |name: &&str| {
        let column = rows.column(rows.schema().index_of(name)?);
        Ok(cast(column, &DataType::Float64)?.as_primitive::<Float64Type>().clone())
    };
    let columns = names.iter().map(column).collect::<Result<Vec<_>>>()?;
    Ok(columns.try_into().expect("one for each name"))
}

fn within(view: &ViewAt, times: &Range<i64>) -> Result<Vec<Condition>> {
    let column = view.view.schema.index_of("time")?;
    let bound = |(comparison, time): (Comparison, i64)| {
        let value =
            TimestampMillisecondArray::from(vec![time.saturating_mul(1000)]).with_timezone("UTC");
        Condition { column, comparison, value: Arc::new(value) }
    };
    Ok([(Comparison::Gte, times.start), (Comparison::Lt, times.end)].map(bound).into())
}

impl SolPrices {
    fn at(&mut self, time: i64) -> Result<Option<f64>> {
        if !self.loaded.contains(&time) {
            // Twice as much as before for a token that trades all the time, and little for any other.
            let span = self.loaded.end - self.loaded.start;
            let is_next = (self.loaded.end..self.loaded.end + STALE_AFTER).contains(&time);
            self.loaded = time..time + if is_next { (2 * span).min(1 << 16) } else { 16 };
            self.prices.clear();
            self.load(time - 16..self.loaded.end)?;
            if self.prices.range(..=time).next().is_none() {
                self.load(time - STALE_AFTER..time)?;
            }
        }
        Ok(self.prices.range(time - STALE_AFTER..=time).next_back().map(|(_, price)| *price))
    }

    fn load(&mut self, times: Range<i64>) -> Result<()> {
        for chunk in self.view.scan(0, within(&self.view, &times)?, &[])? {
            let [times, prices] = floats(&chunk?.0, ["time", "price"])?;
            let each = times.iter().zip(&prices);
            self.prices
                .extend(each.filter_map(|(time, price)| Some((time? as i64 / 1000, price?))));
        }
        Ok(())
    }
}

impl Snapshot {
    /// A page of candles, and the time that the next page begins or, descending, ends at.
    pub(crate) async fn candles(
        &self,
        read: &CandleRead,
    ) -> Result<(RecordBatch, Option<i64>), QueryError> {
        if read.limit > RESULT_ROWS {
            return Err(QueryError::TooLarge);
        }
        let mut reader = Reader::new(self, read)?;
        let newest =
            self.views.get(CANDLE_VIEWS[0]).and_then(|it| it.totals(self.recent_count()).time);
        let first =
            reader.ascending(0..i64::MAX, 1).await?.pop_first().ok_or(QueryError::NoTrades)?.0;
        let start = read.floor(read.times.start.max(first));
        let end =
            read.floor(read.times.end.min(newest.unwrap_or(0) / 1000 + 1) - 1) + read.interval;

        let wanted = read.limit + 1;
        let span = read.interval.saturating_mul(wanted as i64);
        let times = match (read.gaps, read.is_descending) {
            (Gaps::Skip, _) => start..end,
            (_, false) => start..end.min(start.saturating_add(span)),
            (_, true) => start.max(end.saturating_sub(span))..end,
        };
        let mut candles = match read.is_descending {
            true => reader.last(times.clone(), wanted, |_| true).await?,
            false => reader.ascending(times.clone(), wanted).await?,
        };
        if read.gaps != Gaps::Skip {
            times
                .clone()
                .step_by(read.interval as usize)
                .for_each(|time| _ = candles.entry(time).or_default());
        }
        if read.gaps == Gaps::Previous {
            let before = reader.last(first..times.start, 1, |it| it.close.is_some()).await?;
            let mut last = before.values().rev().find_map(|candle| candle.close);
            for candle in candles.values_mut() {
                let price = last.map(|(_, price)| price);
                if candle.close.is_none() {
                    (candle.open, candle.close, candle.high, candle.low) =
                        (last, last, price, price);
                }
                last = candle.close;
            }
        }
        let mut page = Vec::from_iter(candles);
        if read.is_descending {
            page.reverse();
        }
        let next = page.get(read.limit).map(|(time, _)| time + i64::from(read.is_descending));
        page.truncate(read.limit);
        Ok((to_rows(&page).map_err(DataFusionError::from)?, next))
    }
}

impl CandleRead {
    fn floor(&self, time: i64) -> i64 {
        time - (time - self.origin).rem_euclid(self.interval)
    }
}

impl<'r> Reader<'r> {
    fn new(snapshot: &Snapshot, read: &'r CandleRead) -> Result<Self, QueryError> {
        let seconds = snapshot.view(CANDLE_VIEWS[0])?;
        let equal =
            |view: &ViewAt, column, value| Condition::parse(&view.view.schema, column, value);
        let mut conditions = Vec::new();
        match &read.market {
            Market::Token(mint) => conditions.push(equal(&seconds, "base_mint", mint)?),
            Market::Pool(pool) => {
                let pools = snapshot.view(CANDLE_VIEWS[2])?;
                let mut found = pools.scan(0, vec![equal(&pools, "pool", pool)?], &[])?;
                let (rows, ..) = found.next().ok_or(QueryError::NoTrades)??;
                let mint = rows
                    .column_by_name("base_mint")
                    .and_then(|mints| mints.as_string_opt::<i32>()?.iter().next()?);
                let mint = mint.ok_or(QueryError::NoTrades)?.to_owned();
                conditions.push(Condition::parse(&seconds.view.schema, "base_mint", &mint)?);
                conditions.push(equal(&seconds, "pool", pool)?);
            }
        }
        conditions.extend(
            read.quote.as_ref().map(|mint| equal(&seconds, "quote_mint", mint)).transpose()?,
        );
        let sol = read.is_in_usd.then(|| snapshot.view(CANDLE_VIEWS[1])).transpose()?;
        let sol = sol.map(|view| SolPrices { view, loaded: 0..0, prices: BTreeMap::new() });
        Ok(Self { read, seconds, conditions, sol })
    }

    /// The first candles in `times` that had trades.
    async fn ascending(&mut self, times: Range<i64>, most: usize) -> Result<BTreeMap<i64, Candle>> {
        let conditions = [self.conditions.clone(), within(&self.seconds, &times)?].concat();
        let mut candles = BTreeMap::<i64, Candle>::new();
        for chunk in self.seconds.scan(0, conditions, &[])? {
            let rows = chunk?.0;
            let [time, open, high, low, close, opened, closed] =
                floats(&rows, ["time", "open", "high", "low", "close", "opened", "closed"])?;
            let [volume, quote_volume, trades] =
                floats(&rows, ["volume", "quote_volume", "trades"])?;
            let quotes =
                rows.column_by_name("quote_mint").and_then(|mints| mints.as_string_opt::<i32>());
            let quotes =
                quotes.ok_or_else(|| plan_datafusion_err!("`candles` has no `quote_mint`"))?;
            for row in 0..rows.num_rows() {
                let second = time.value(row) as i64 / 1000;
                if candles.len() == most && !candles.contains_key(&self.read.floor(second)) {
                    return Ok(candles);
                }
                let candle = candles.entry(self.read.floor(second)).or_default();
                candle.volume += volume.value(row);
                candle.trades += trades.value(row) as u64;
                let rate = match (&mut self.sol, quotes.value(row)) {
                    (None, _) | (_, USDC | USDT) => Some(1.0),
                    (Some(sol), WRAPPED_SOL) => sol.at(second)?,
                    _ => None,
                };
                let Some(rate) = rate else {
                    candle.unpriced += trades.value(row) as u64;
                    continue;
                };
                candle.quote_volume += quote_volume.value(row) * rate;
                if open.is_valid(row) {
                    let [open, high, low, close] =
                        [&open, &high, &low, &close].map(|it| it.value(row) * rate);
                    candle.open = candle
                        .open
                        .filter(|own| own.0 < opened.value(row))
                        .or(Some((opened.value(row), open)));
                    candle.close = candle
                        .close
                        .filter(|own| own.0 > closed.value(row))
                        .or(Some((closed.value(row), close)));
                    candle.high = Some(candle.high.map_or(high, |own| own.max(high)));
                    candle.low = Some(candle.low.map_or(low, |own| own.min(low)));
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(candles)
    }

    /// At least the last `wanted` candles in `times` that count, by reading ever further back.
    async fn last(
        &mut self,
        times: Range<i64>,
        wanted: usize,
        counts: fn(&Candle) -> bool,
    ) -> Result<BTreeMap<i64, Candle>> {
        let (mut candles, mut end) = (BTreeMap::new(), times.end);
        let mut span = self.read.interval.saturating_mul(wanted as i64);
        while end > times.start && candles.values().filter(|it| counts(it)).count() < wanted {
            let start = times.start.max(end.saturating_sub(span));
            candles.append(&mut self.ascending(start..end, usize::MAX).await?);
            (end, span) = (start, span.saturating_mul(2));
        }
        Ok(candles)
    }
}

fn to_rows(page: &[(i64, Candle)]) -> Result<RecordBatch, arrow::error::ArrowError> {
    let float = |pick: fn(&Candle) -> Option<f64>| -> ArrayRef {
        Arc::new(page.iter().map(|(_, candle)| pick(candle)).collect::<Float64Array>())
    };
    let count = |pick: fn(&Candle) -> u64| -> ArrayRef {
        Arc::new(UInt64Array::from_iter_values(page.iter().map(|(_, candle)| pick(candle))))
    };
    let times = TimestampSecondArray::from_iter_values(page.iter().map(|(time, _)| *time));
    let columns = [
        ("time", Arc::new(times.with_timezone("UTC")) as ArrayRef),
        ("open", float(|it| Some(it.open?.1))),
        ("high", float(|it| it.high)),
        ("low", float(|it| it.low)),
        ("close", float(|it| Some(it.close?.1))),
        ("volume", float(|it| Some(it.volume))),
        ("quote_volume", float(|it| Some(it.quote_volume))),
        ("trades", count(|it| it.trades)),
        ("unpriced_trades", count(|it| it.unpriced)),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true)))
}
