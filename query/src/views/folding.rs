//! Folds the seconds of the built-in view `candles` into longer candles, and remembers those that are final.
//!
//! A second in SOL is priced in USD by `sol_usd`, at that second or the latest before it. So longer
//! candles cannot be views of their own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, AsArray, Float64Array, RecordBatch, TimestampMillisecondArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use datafusion::common::{Result, plan_datafusion_err};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use slotflow_chain::SlotSet;
use slotflow_chain::addresses::{USDC, USDT, WRAPPED_SOL};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::read::ViewAt;
use super::{CANDLE_VIEWS, CandleRead, Comparison, Condition, Market, Published};
use crate::{QueryError, Snapshot};

/// The seconds for which a price of SOL holds.
const STALE_AFTER: i64 = 300;
/// A read that runs out of time loses no more work than this.
const ROWS_AT_ONCE: usize = 100_000;
/// About 64 MB.
const MOST_CANDLES: u64 = 400_000;

#[derive(Clone, Copy, Default)]
pub(super) struct Candle {
    /// Each with its place on the chain.
    pub(super) open: Option<(f64, f64)>,
    pub(super) close: Option<(f64, f64)>,
    pub(super) high: Option<f64>,
    pub(super) low: Option<f64>,
    pub(super) volume: f64,
    pub(super) quote_volume: f64,
    pub(super) trades: u64,
    pub(super) unpriced: u64,
}

/// By the times at which they begin.
type Candles = BTreeMap<i64, Candle>;

/// The candles that some finalized seconds make.
#[derive(Default)]
struct Folded {
    seconds: SlotSet,
    candles: Candles,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    market: Market,
    mint: String,
    quote: Option<String>,
    grid: (i64, i64),
    /// The feed of each view that is read, and how often its past has changed.
    revisions: Vec<(u64, u64)>,
}

/// With how many candles it had when it was put back.
type Remembered = (Arc<Mutex<Folded>>, usize);

#[derive(Clone)]
struct ByCandles;

impl Weighter<Key, Remembered> for ByCandles {
    fn weight(&self, _: &Key, (_, candles): &Remembered) -> u64 {
        *candles as u64 + 20
    }
}

/// What has been folded for the markets that were read lately.
pub(crate) struct Folds(Cache<Key, Remembered, ByCandles>);

impl Default for Folds {
    fn default() -> Self {
        Self(Cache::with_weighter(128, MOST_CANDLES, ByCandles))
    }
}

impl Folds {
    /// What is known under a key, unless a later snapshot has added seconds from `settled` on.
    async fn take(&self, key: Option<Key>, settled: i64) -> (Option<Key>, OwnedMutexGuard<Folded>) {
        if let Some(key) = key {
            let (folded, _) = self.0.get(&key).unwrap_or_default();
            let folded = folded.lock_owned().await;
            if folded.seconds.last() < Some(settled as u64) {
                return (Some(key), folded);
            }
        }
        (None, Arc::<Mutex<_>>::default().lock_owned().await)
    }
}

pub(super) struct Reader<'r> {
    read: &'r CandleRead,
    seconds: ViewAt,
    conditions: Vec<Condition>,
    sol: Option<SolPrices>,
    /// The seconds before this one have all their blocks.
    settled: i64,
    folds: &'r Folds,
    key: Option<Key>,
    folded: OwnedMutexGuard<Folded>,
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        if let Some(key) = self.key.take() {
            let folded = OwnedMutexGuard::mutex(&self.folded).clone();
            self.folds.0.insert(key, (folded, self.folded.candles.len()));
        }
    }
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
            let [times, prices] = floats(&chunk?.rows, ["time", "price"])?;
            let each = times.iter().zip(&prices);
            self.prices
                .extend(each.filter_map(|(time, price)| Some((time? as i64 / 1000, price?))));
        }
        Ok(())
    }
}

impl<'r> Reader<'r> {
    pub(super) async fn new(
        snapshot: &Snapshot,
        read: &'r CandleRead,
        folds: &'r Folds,
    ) -> Result<Self, QueryError> {
        let seconds = snapshot.view(CANDLE_VIEWS[0])?;
        let equal =
            |view: &ViewAt, column, value| Condition::parse(&view.view.schema, column, value);
        let mut conditions = Vec::new();
        let mint = match &read.market {
            Market::Token(mint) => mint.clone(),
            Market::Pool(pool) => {
                conditions.push(equal(&seconds, "pool", pool)?);
                let pools = snapshot.view(CANDLE_VIEWS[2])?;
                let mut found = pools.scan(0, vec![equal(&pools, "pool", pool)?], &[])?;
                let rows = found.next().ok_or(QueryError::NoTrades)??.rows;
                let mints = rows.column_by_name("base_mint");
                let mint = mints.and_then(|mints| mints.as_string_opt::<i32>()?.iter().next()?);
                mint.ok_or(QueryError::NoTrades)?.to_owned()
            }
        };
        conditions.push(Condition::parse(&seconds.view.schema, "base_mint", &mint)?);
        conditions.extend(
            read.quote.as_ref().map(|mint| equal(&seconds, "quote_mint", mint)).transpose()?,
        );
        let sol = read.is_in_usd.then(|| snapshot.view(CANDLE_VIEWS[1])).transpose()?;
        let sol = sol.map(|view| SolPrices { view, loaded: 0..0, prices: BTreeMap::new() });

        let views = CANDLE_VIEWS[..1 + usize::from(read.is_in_usd)].iter();
        let views = views.map(|name| &snapshot.views[*name]);
        let settled = views.clone().map(|view| view.finalized.time.unwrap_or(0) / 1000).min();
        let settled = settled.unwrap_or(0);
        let revisions = |view: &Arc<Published>| {
            let now = view.totals(snapshot.recent_count()).revisions;
            (now == view.finalized.revisions).then_some((view.feed.id, now))
        };
        let key = views.map(revisions).collect::<Option<_>>().map(|revisions| Key {
            market: read.market.clone(),
            mint,
            quote: read.quote.clone(),
            grid: (read.interval, read.origin),
            revisions,
        });
        let (key, folded) = folds.take(key, settled).await;
        Ok(Self { read, seconds, conditions, sol, settled, folds, key, folded })
    }

    /// The first candles in `times` that had trades. It must begin and end with candles.
    pub(super) async fn ascending(&mut self, times: Range<i64>, most: usize) -> Result<Candles> {
        let (start, first) = (self.read.floor(times.start), times.start.max(0));
        let settled = self.settled.clamp(first, times.end.max(first));
        let mut is_enough = false;
        while !is_enough && first < settled {
            let missing = self.folded.seconds.missing(first as u64..=settled as u64 - 1);
            let Some(&(next, last)) = missing.first() else { break };
            let whole = self.folded.candles.range(start..self.read.floor(next as i64));
            let lacking = most - whole.take(most).count();
            is_enough = lacking == 0;
            if !is_enough {
                let (candles, reached) =
                    self.fold(next as i64..last as i64 + 1, lacking, ROWS_AT_ONCE).await?;
                self.folded.candles.extend(candles);
                self.folded.seconds.insert(next..=reached as u64 - 1);
            }
        }
        let known = self.folded.candles.range(start..times.end.max(start)).take(most);
        let mut candles: Candles = known.map(|(time, candle)| (*time, *candle)).collect();
        if !is_enough && settled < times.end {
            candles.extend(self.fold(settled..times.end, usize::MAX, usize::MAX).await?.0);
        }
        Ok(candles.into_iter().take(most).collect())
    }

    /// The candles that these seconds add to, and the second that it has stopped before. That is an
    /// early one if it has `most` candles, or has read `most_rows`.
    async fn fold(
        &mut self,
        times: Range<i64>,
        most: usize,
        most_rows: usize,
    ) -> Result<(Candles, i64)> {
        let conditions = [self.conditions.clone(), within(&self.seconds, &times)?].concat();
        let (mut candles, mut count, mut latest) = (Candles::new(), 0, None);
        for chunk in self.seconds.scan(0, conditions, &[])? {
            let rows = chunk?.rows;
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
                let start = self.read.floor(second);
                if (candles.len() == most && !candles.contains_key(&start))
                    || (count >= most_rows && latest < Some(second))
                {
                    return Ok((candles, second));
                }
                (count, latest) = (count + 1, Some(second));
                let so_far = || self.folded.candles.get(&start).copied().unwrap_or_default();
                let candle = candles.entry(start).or_insert_with(so_far);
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
        Ok((candles, times.end))
    }

    /// At least the last `wanted` candles in `times` that count, by reading ever further back.
    pub(super) async fn last(
        &mut self,
        times: Range<i64>,
        wanted: usize,
        counts: fn(&Candle) -> bool,
    ) -> Result<Candles> {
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
