//! Pages of candles, in either order and with their gaps filled.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, RecordBatch, TimestampSecondArray, UInt64Array};
use datafusion::common::{DataFusionError, Result};

use super::folding::{Candle, Folds, Reader};
use crate::engine::RESULT_ROWS;
use crate::{QueryError, Snapshot};

pub(crate) const CANDLE_VIEWS: [&str; 3] = ["candles", "sol_usd", "pool_volumes"];

/// Whose trades, by address.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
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

impl Snapshot {
    /// A page of candles, and the time that the next page begins or, descending, ends at.
    pub(crate) async fn candles(
        &self,
        read: &CandleRead,
        folds: &Folds,
    ) -> Result<(RecordBatch, Option<i64>), QueryError> {
        if read.limit > RESULT_ROWS {
            return Err(QueryError::TooLarge);
        }
        let mut reader = Reader::new(self, read, folds).await?;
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
    pub(super) fn floor(&self, time: i64) -> i64 {
        time - (time - self.origin).rem_euclid(self.interval)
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
