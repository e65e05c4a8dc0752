//! Takes a share of rows, by hashes, so that the same seed takes the same ones.

use std::hash::Hasher;

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use foldhash::HashMap;
use itertools::Itertools;
use twox_hash::XxHash64;

use super::source::Source;
use super::{ExportError, Sampling, Strategy, refuse};

const MOST_STRATA: usize = 10_000;

pub(super) struct Sampler {
    strategy: Strategy,
    rate: f64,
    seed: u64,
    /// Without any, each row is drawn for itself.
    columns: Vec<String>,
    seen: u64,
    strata: HashMap<u64, Stratum>,
}

#[derive(Default)]
struct Stratum {
    seen: u64,
    taken: u64,
}

/// For each row, of the text of some columns, so that it does not depend on their types.
pub(super) fn hashes(
    rows: &RecordBatch,
    columns: &[String],
    seed: u64,
) -> Result<Vec<u64>, ArrowError> {
    let (options, mut text) = (FormatOptions::new().with_null("\0"), String::new());
    let format = |name: &String| ArrayFormatter::try_new(&rows[name], &options);
    let columns: Vec<_> = columns.iter().map(format).try_collect()?;
    let hash = |row: usize| {
        text.clear();
        for column in &columns {
            column.value(row).write(&mut text)?;
            text.push('\n');
        }
        Ok(XxHash64::oneshot(seed, text.as_bytes()))
    };
    (0..rows.num_rows()).map(hash).collect()
}

/// From 0 up to 1.
pub(super) fn fraction(hash: u64) -> f64 {
    (hash >> 11) as f64 / (1u64 << 53) as f64
}

fn draw(seed: u64, number: u64) -> u64 {
    let mut hasher = XxHash64::with_seed(seed);
    hasher.write(&number.to_le_bytes());
    hasher.finish()
}

impl Sampler {
    pub(super) fn new(asked: &Sampling, seed: u32, source: &Source) -> Result<Self, ExportError> {
        let &Sampling { strategy, rate, ref column } = asked;
        if !(rate > 0.0 && rate <= 1.0) {
            return refuse("sampling.rate must be above 0 and at most 1");
        }
        let columns = match (column, strategy) {
            (Some(name), _) => vec![source.field("sampling.column", name)?.name().clone()],
            (None, Strategy::Random) => source.transaction_key(),
            (None, Strategy::Stratified) => return refuse("a stratified sample needs a `column`"),
        };
        Ok(Self { strategy, rate, seed: seed.into(), columns, seen: 0, strata: HashMap::default() })
    }

    /// Those of the next rows that are in the sample.
    pub(super) fn take(&mut self, rows: &RecordBatch) -> Result<RecordBatch, ExportError> {
        let numbers = self.seen..self.seen + rows.num_rows() as u64;
        self.seen = numbers.end;
        let hashes = match self.columns.is_empty() {
            true => numbers.map(|number| draw(self.seed, number)).collect(),
            false => hashes(rows, &self.columns, self.seed)?,
        };
        let is_taken = |hash: u64| match self.strategy {
            Strategy::Random => fraction(hash) < self.rate,
            Strategy::Stratified => self.strata.entry(hash).or_default().takes(hash, self.rate),
        };
        let taken = BooleanArray::from(hashes.into_iter().map(is_taken).collect_vec());
        if self.strata.len() > MOST_STRATA {
            return refuse(format!("sampling.column has over {MOST_STRATA} values"));
        }
        Ok(filter_record_batch(rows, &taken)?)
    }
}

impl Stratum {
    /// One row is drawn from each run of `1 / rate`, so the share is exact without a count of all.
    fn takes(&mut self, seed: u64, rate: f64) -> bool {
        let [start, end] = [self.taken, self.taken + 1].map(|run| (run as f64 / rate) as u64);
        let is_taken = self.seen >= start + draw(seed, self.taken) % (end - start).max(1);
        self.seen += 1;
        self.taken += u64::from(is_taken);
        is_taken
    }
}
