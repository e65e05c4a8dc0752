//! Gives each row to training, validation or the test.

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use serde::Serialize;

use super::sample::{fraction, hashes};
use super::source::Source;
use super::{ExportError, SplitBy, Splits, refuse};

/// In the order of time. A split is a position in this.
pub(super) const NAMES: [&str; 3] = ["train", "val", "test"];
pub(super) const TRAIN: u8 = 0;
/// How far from 1 the sum of the shares can be, as when each is written 0.333.
const SLACK: f64 = 0.002;
const ROUNDING: f64 = 1e-9;

#[derive(Clone)]
pub(super) struct Splitter {
    by: SplitBy,
    column: String,
    seed: u64,
    embargo: i64,
    /// The shares of training, and of that with validation.
    ends: [f64; 2],
    /// How many rows there are in all, which a split by time must be told.
    pub(super) total: u64,
    seen: u64,
    current: usize,
    latest: Option<i64>,
    pub(super) tallies: [Tally; 3],
}

/// What a split has been given.
#[derive(Debug, Clone, Default, Serialize)]
pub(super) struct Tally {
    pub(super) rows: u64,
    /// Its first time and its last, if it is by time.
    times: Option<[i64; 2]>,
}

fn ends(asked: &Splits) -> Result<[f64; 2], ExportError> {
    let mut shares = [asked.train, asked.test, asked.val];
    let rest = 1.0 - shares.iter().flatten().sum::<f64>();
    if let Some(share) = shares.iter_mut().find(|share| share.is_none()) {
        *share = Some(rest).filter(|&rest| rest > ROUNDING);
    }
    let shares @ [train, test, val] = shares.map(Option::unwrap_or_default);
    let sum = train + val + test;
    if (sum - 1.0).abs() > SLACK || shares.iter().any(|&share| share < 0.0) || train == 0.0 {
        return refuse(
            "splits: the shares must add up to 1, with none below 0 and some for `train`",
        );
    }
    Ok([train / sum, (train + val) / sum])
}

impl Splitter {
    /// For a split by time, this puts the source in the order of time.
    pub(super) fn new(asked: &Splits, seed: u32, source: &mut Source) -> Result<Self, ExportError> {
        let column = match (asked.by, &asked.column) {
            (SplitBy::Time, column) => source.order_by_time(column.as_deref())?,
            (SplitBy::Hash, _) if asked.embargo > 0 => {
                return refuse("splits: an `embargo` goes with a split by time");
            }
            (SplitBy::Hash, Some(name)) => source.field("splits.column", name)?.name().clone(),
            (SplitBy::Hash, None) => return refuse("splits: a split by hash needs a `column`"),
        };
        Ok(Self {
            by: asked.by,
            column,
            // A sample by the same column has only low hashes under its own seed.
            seed: !u64::from(seed),
            embargo: asked.embargo.into(),
            ends: ends(asked)?,
            total: 0,
            seen: 0,
            current: 0,
            latest: None,
            tallies: Default::default(),
        })
    }

    pub(super) fn needs_total(&self) -> bool {
        self.by == SplitBy::Time
    }

    /// The split of each of the next rows. One that is under embargo has none.
    pub(super) fn assign(&mut self, rows: &RecordBatch) -> Result<Vec<Option<u8>>, ExportError> {
        if self.by == SplitBy::Time {
            let times = self.times(rows)?;
            return Ok(times.into_iter().map(|time| self.place(time)).collect());
        }
        let hashes = hashes(rows, std::slice::from_ref(&self.column), self.seed)?;
        let place = |hash: u64| {
            let split = self.ends.iter().filter(|&&end| fraction(hash) >= end).count();
            self.tallies[split].rows += 1;
            Some(split as u8)
        };
        Ok(hashes.into_iter().map(place).collect())
    }

    fn times(&self, rows: &RecordBatch) -> Result<Vec<i64>, ExportError> {
        let (mut times, exact) =
            (rows[&self.column].clone(), CastOptions { safe: false, ..Default::default() });
        if times.null_count() > 0 {
            return refuse("some rows have no time: leave them out, or split by another `column`");
        } else if times.data_type().is_temporal() {
            times =
                cast_with_options(&times, &DataType::Timestamp(TimeUnit::Second, None), &exact)?;
        }
        let times = cast_with_options(&times, &DataType::Int64, &exact)?;
        Ok(times.as_primitive::<Int64Type>().values().to_vec())
    }

    fn place(&mut self, time: i64) -> Option<u8> {
        // Rows of one time are never parted.
        if Some(time) > self.latest {
            let is_past =
                |end: &&f64| self.seen >= ((**end * self.total as f64).round() as u64).max(1);
            (self.current, self.latest) = (self.ends.iter().filter(is_past).count(), Some(time));
        }
        self.seen += 1;
        let (time, before) = (self.latest?, &self.tallies[..self.current]);
        let closed = before.iter().filter_map(|tally| Some(tally.times?[1])).max();
        if closed.is_some_and(|end| time <= end.saturating_add(self.embargo)) {
            return None;
        }
        let tally = &mut self.tallies[self.current];
        tally.rows += 1;
        tally.times.get_or_insert([time; 2])[1] = time;
        Some(self.current as u8)
    }
}
