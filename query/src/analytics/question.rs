//! What the analytics API can ask about records, and what it gets.

use std::collections::BTreeSet;

use chrono::{DateTime, Datelike};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use slotflow_chain::Slot;
use slotflow_chain::tables::first_bit;

use crate::Snapshot;
use crate::scan::Bounds;

const USUAL_BYTES: usize = 500;
pub(super) const HOUR: i64 = 3600;
pub(super) const DAY: i64 = 24 * HOUR;
/// The percentiles that a [`Spread`] has.
pub(super) const PERCENTS: [u8; 3] = [50, 95, 99];

/// The least and the greatest that a value may be.
pub type Span = (u64, u64);

/// See the module's documentation.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub struct Question {
    pub filters: Filters,
    pub shape: Shape,
}

/// A record must meet all of these. An empty set takes any.
#[derive(Debug, Clone, Default, Serialize)]
#[allow(missing_docs)]
pub struct Filters {
    pub protocols: BTreeSet<String>,
    pub programs: BTreeSet<String>,
    /// As [`plain_type`] gives them.
    pub types: BTreeSet<String>,
    pub signatures: BTreeSet<String>,
    /// The first and the last, counted from 1970.
    pub days: Option<(i32, i32)>,
    pub slots: Option<Span>,
    pub fees: Option<Span>,
    pub compute_units: Option<Span>,
    pub accounts: Option<Span>,
    pub success: Option<bool>,
    pub top_level_only: bool,
    /// A part of the text, in which `%` and `_` are wildcards.
    pub error_pattern: Option<String>,
    pub log_pattern: Option<String>,
}

/// What to give of the records.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs)]
pub enum Shape {
    Groups(Grouping),
    Rows(Rows),
}

/// All the groups.
#[derive(Debug, Clone, Default, Serialize)]
#[allow(missing_docs)]
pub struct Grouping {
    pub by: Vec<Dimension>,
    /// A group's other figures are not worked out.
    pub metrics: BTreeSet<Metric>,
    pub with_error: bool,
}

/// Some records, by a column and then by their places.
#[derive(Debug, Clone, Default, Serialize)]
#[allow(missing_docs)]
pub struct Rows {
    pub by: Option<Column>,
    pub is_ascending: bool,
    /// They follow the one and precede the other, in that order.
    pub between: [Option<Place>; 2],
    pub skip: usize,
    pub take: usize,
    pub with_data: bool,
    pub with_logs: bool,
}

/// What records can be sorted by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[allow(missing_docs)]
pub enum Column {
    Number(Measure),
    Protocol,
    Program,
    Type,
}

/// Where a record is in an order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Place(pub(super) Key, pub(super) Slot, pub(super) String, pub(super) [u32; 2]);

/// What records can be grouped by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[allow(missing_docs)]
pub enum Dimension {
    Protocol,
    ProgramId,
    InstructionType,
    /// From 0 to 23.
    Hour,
    /// Monday is 1.
    DayOfWeek,
    /// This and the rest are the Unix second at which they begin.
    CalendarHour,
    Date,
    Week,
    Month,
}

/// A number that each record has. The first two are of its transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[allow(missing_docs)]
pub enum Measure {
    Fee,
    ComputeUnits,
    AccountsCount,
}

/// A figure of a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[allow(missing_docs)]
pub enum Metric {
    Count,
    TransactionCount,
    Sum(Measure),
    Avg(Measure),
    Min(Measure),
    Max(Measure),
    /// 50, 95 or 99.
    Percentile(u8, Measure),
}

/// The value of a dimension or a column.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum Key {
    Null,
    Number(u64),
    Text(String),
}

/// One instruction of a known program.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Record {
    pub slot: Slot,
    pub tx_index: u32,
    pub ordinal: u32,
    pub signature: String,
    /// In Unix seconds.
    pub time: Option<i64>,
    pub program_id: String,
    pub protocol: String,
    pub instruction_type: String,
    pub success: Option<bool>,
    pub transaction_fee: u64,
    pub transaction_compute_units: u64,
    pub account_count: u32,
    pub transaction_error: Option<String>,
    /// In hex.
    pub data: Option<String>,
    pub failure_log: Option<String>,
}

/// The records that have the same keys.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Group {
    /// One for each dimension.
    pub keys: Vec<Key>,
    /// The first of its transactions' errors in the order of text.
    pub error: Option<Box<str>>,
    /// How many it has.
    pub records: u64,
    pub(super) transactions: u64,
    /// One for each measure.
    pub(super) spreads: [Spread; 3],
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Spread {
    pub(super) sum: u128,
    pub(super) least: Option<u64>,
    pub(super) most: Option<u64>,
    pub(super) percentiles: [Option<f64>; PERCENTS.len()],
}

/// The value of a metric.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Figure {
    Whole(u128),
    Real(f64),
}

/// An instruction type without its case and underscores.
pub fn plain_type(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

impl Filters {
    /// Without the slots that retention has deleted, which rollups still have.
    pub fn stored_in(&self, snapshot: &Snapshot) -> Self {
        let (first, last) = self.slots.unwrap_or((0, Slot::MAX));
        let kept_from = Some(snapshot.committed.coverage.kept_from()).filter(|&slot| slot > first);
        Self { slots: kept_from.map(|first| (first, last)).or(self.slots), ..self.clone() }
    }

    pub(super) fn bounds(&self) -> Bounds {
        let (first, last) = self.slots.unwrap_or((0, Slot::MAX));
        let seconds =
            |(first, last): (i32, i32)| i64::from(first) * DAY..=(i64::from(last) + 1) * DAY - 1;
        let times = self.days.map_or(i64::MIN..=i64::MAX, seconds);
        Bounds {
            slots: first..=last,
            has_first_slot: self.slots.is_some(),
            times,
            keys: Vec::new(),
        }
    }
}

impl Grouping {
    /// Of all records together.
    pub fn total(metrics: impl IntoIterator<Item = Metric>) -> Self {
        Self { metrics: metrics.into_iter().collect(), ..Self::default() }
    }

    pub(super) fn has(&self, dimension: Dimension) -> bool {
        self.by.contains(&dimension)
    }

    pub(super) fn needs_hours(&self) -> bool {
        self.has(Dimension::Hour) || self.has(Dimension::CalendarHour)
    }

    pub(super) fn counts_transactions(&self) -> bool {
        self.metrics.iter().any(|metric| match *metric {
            Metric::Sum(measure) | Metric::Avg(measure) => measure != Measure::AccountsCount,
            Metric::Count | Metric::Min(_) | Metric::Max(_) => false,
            Metric::TransactionCount | Metric::Percentile(..) => true,
        })
    }

    /// The bit of `firsts` that just one of a transaction's records has in each group, if there is
    /// one. `programs` are the protocols and the programs of all the records, if they are known.
    pub(super) fn first_bit(
        &self,
        filters: &Filters,
        programs: Option<&[[String; 2]]>,
    ) -> Option<u8> {
        let (by_protocol, by_program) =
            (self.has(Dimension::Protocol), self.has(Dimension::ProgramId));
        let is_narrowed = !(filters.protocols.is_empty() && filters.programs.is_empty());
        let is_of_one_program = by_program
            || filters.programs.len() == 1
            || programs.is_some_and(|all| {
                all.len() < 2 || (by_protocol && all.iter().map(|[it, _]| it).all_unique())
            });
        let of_program = by_protocol || by_program || is_narrowed;
        let by_type = self.has(Dimension::InstructionType);
        (filters.accounts.is_none()
            && (is_of_one_program || !of_program)
            && (by_type || filters.types.len() < 2))
            .then(|| {
                first_bit(of_program, by_type || !filters.types.is_empty(), filters.top_level_only)
            })
    }
}

impl Dimension {
    /// Its value at a Unix second, if it is one of time.
    pub fn at(self, time: i64) -> Option<u64> {
        let date = DateTime::from_timestamp(time, 0)?;
        let days_back = |days: u32| (time / DAY - i64::from(days)) * DAY;
        let value = match self {
            Self::Protocol | Self::ProgramId | Self::InstructionType => return None,
            Self::Hour => time % DAY / HOUR,
            Self::DayOfWeek => date.weekday().number_from_monday().into(),
            Self::CalendarHour => time / HOUR * HOUR,
            Self::Date => days_back(0),
            Self::Week => days_back(date.weekday().num_days_from_sunday()),
            Self::Month => days_back(date.day0()),
        };
        Some(value.max(0) as u64)
    }

    /// Its value for records with this protocol, program and type, at this time.
    pub(super) fn key(self, texts: [Option<&str>; 3], time: Option<i64>) -> Key {
        match texts.get(self as usize) {
            Some(text) => text.map_or(Key::Null, |text| Key::Text(text.into())),
            None => time.and_then(|time| self.at(time)).map_or(Key::Null, Key::Number),
        }
    }
}

impl Record {
    /// Roughly its size, in memory or as text.
    pub fn bytes(&self) -> usize {
        let texts = [&self.transaction_error, &self.data, &self.failure_log];
        USUAL_BYTES + texts.into_iter().flatten().map(String::len).sum::<usize>()
    }

    /// Where it is in the order of a column.
    pub fn place(&self, by: Option<Column>) -> Place {
        let key = by.map_or(Key::Null, |column| match column {
            Column::Number(Measure::Fee) => Key::Number(self.transaction_fee),
            Column::Number(Measure::ComputeUnits) => Key::Number(self.transaction_compute_units),
            Column::Number(Measure::AccountsCount) => Key::Number(self.account_count.into()),
            Column::Protocol => Key::Text(self.protocol.clone()),
            Column::Program => Key::Text(self.program_id.clone()),
            Column::Type => Key::Text(self.instruction_type.clone()),
        });
        Place(key, self.slot, self.signature.clone(), [self.tx_index, self.ordinal])
    }
}

impl Group {
    /// Roughly its size, in memory or as text.
    pub fn bytes(&self) -> usize {
        USUAL_BYTES + self.error.as_deref().map_or(0, str::len)
    }

    /// The value of a metric that was asked for. Without records, only counts and sums have one.
    pub fn figure(&self, metric: Metric) -> Option<Figure> {
        let of = |measure: Measure| &self.spreads[measure as usize];
        Some(match metric {
            Metric::Count => Figure::Whole(self.records.into()),
            Metric::TransactionCount => Figure::Whole(self.transactions.into()),
            Metric::Sum(measure) => Figure::Whole(of(measure).sum),
            Metric::Min(measure) => Figure::Whole(of(measure).least?.into()),
            Metric::Max(measure) => Figure::Whole(of(measure).most?.into()),
            Metric::Avg(measure) => {
                let is_of_records = measure == Measure::AccountsCount;
                let count = if is_of_records { self.records } else { self.transactions };
                (count > 0).then(|| Figure::Real(of(measure).sum as f64 / count as f64))?
            }
            Metric::Percentile(percent, measure) => {
                let position = PERCENTS.iter().position(|&own| own == percent)?;
                Figure::Real(of(measure).percentiles[position]?)
            }
        })
    }
}

impl Figure {
    /// As a float, which may round it.
    pub fn real(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Real(real) => real,
        }
    }
}

/// As in `P95_COMPUTE_UNITS`.
impl std::fmt::Display for Metric {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (function, measure) = match *self {
            Self::Count => return formatter.write_str("COUNT"),
            Self::TransactionCount => return formatter.write_str("TRANSACTION_COUNT"),
            Self::Sum(measure) => ("SUM".into(), measure),
            Self::Avg(measure) => ("AVG".into(), measure),
            Self::Min(measure) => ("MIN".into(), measure),
            Self::Max(measure) => ("MAX".into(), measure),
            Self::Percentile(percent, measure) => (format!("P{percent}"), measure),
        };
        write!(
            formatter,
            "{function}_{}",
            ["FEE", "COMPUTE_UNITS", "ACCOUNTS_COUNT"][measure as usize]
        )
    }
}
