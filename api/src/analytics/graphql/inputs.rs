//! GraphQL's scalars and arguments, and the questions that they make.

use async_graphql::{
    Enum, InputObject, InputValueError, InputValueResult, Scalar, ScalarType, Value,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use slotflow_query::analytics::{
    Column, Dimension, Figure, Filters, Grouping, Measure, Metric, Span, plain_type,
};

use super::outputs::AggregationMetric;
use crate::analytics::pages::{GroupOrder, Paging};
use crate::analytics::session::{Refusal, protocols};
use crate::analytics::{day_text, parse_day};

const MOST_VALUES: usize = 1000;
const LONGEST_PATTERN: usize = 1000;
const USUAL_PAGE: usize = 100;
const LARGEST_PAGE: usize = 1000;

#[derive(Clone, Copy)]
pub(super) struct BigInt(pub(super) u128);

/// An integer. It is given as a string of digits, and taken as that or as a number.
#[Scalar]
impl ScalarType for BigInt {
    fn parse(value: Value) -> InputValueResult<Self> {
        let whole = match &value {
            Value::Number(number) => number.as_u64(),
            Value::String(digits) => digits.trim().parse().ok(),
            _ => None,
        };
        let why =
            || InputValueError::custom(format!("{value} is not an integer from 0 to 2^64 - 1"));
        whole.map(|whole| Self(whole.into())).ok_or_else(why)
    }

    fn to_value(&self) -> Value {
        self.0.to_string().into()
    }
}

impl From<Figure> for BigInt {
    fn from(figure: Figure) -> Self {
        Self(if let Figure::Whole(whole) = figure { whole } else { figure.real() as u128 })
    }
}

/// Days since 1970.
#[derive(Clone, Copy)]
pub(super) struct Date(pub(super) i32);

/// YYYY-MM-DD, in UTC.
#[Scalar]
impl ScalarType for Date {
    fn parse(value: Value) -> InputValueResult<Self> {
        let Value::String(text) = &value else { return Err(InputValueError::expected_type(value)) };
        parse_day(text).map(Self).map_err(InputValueError::custom)
    }

    fn to_value(&self) -> Value {
        day_text(self.0).into()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Signature(pub(super) String);
async_graphql::scalar!(Signature, "Signature", "A transaction's first signature, in base58.");

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ProgramId(pub(super) String);
async_graphql::scalar!(ProgramId, "ProgramID", "A program's address, in base58.");

/// By default CONFIRMED. Lower case, as on the other routes, means the same.
#[derive(Clone, Copy, Default, PartialEq, Eq, Enum)]
pub(super) enum Commitment {
    Processed,
    #[default]
    Confirmed,
    Finalized,
    #[graphql(name = "processed")]
    LowerProcessed,
    #[graphql(name = "confirmed")]
    LowerConfirmed,
    #[graphql(name = "finalized")]
    LowerFinalized,
}

impl From<Commitment> for slotflow_chain::Commitment {
    fn from(level: Commitment) -> Self {
        Self::ALL[level as usize % Self::ALL.len()]
    }
}

/// A record must meet all of these. Ranges include their ends, and an empty list takes any.
#[derive(Default, InputObject)]
pub(super) struct TransactionFilters {
    /// `jupiter` is both of its versions.
    pub(super) protocols: Option<Vec<String>>,
    /// Case and underscores do not matter.
    instruction_types: Option<Vec<String>>,
    program_ids: Option<Vec<ProgramId>>,
    signatures: Option<Vec<Signature>>,
    date_range: Option<DateRange>,
    slot_range: Option<SlotRange>,
    fee_range: Option<FeeRange>,
    compute_range: Option<ComputeRange>,
    accounts_count: Option<AccountsCountRange>,
    success: Option<bool>,
    /// Leaves out inner instructions.
    top_level_only: Option<bool>,
    /// For `failedTransactions`, a part of the error, in which % and _ are wildcards.
    error_pattern: Option<String>,
    /// The same for the log.
    log_message: Option<String>,
}

macro_rules! ranges {
    ($($name:ident { $least:ident, $most:ident: $kind:ty })*) => {
        $(#[derive(InputObject)] struct $name { $least: $kind, $most: $kind })*
    };
}

ranges! {
    DateRange { start, end: Date }
    SlotRange { min, max: BigInt }
    FeeRange { min, max: Option<BigInt> }
    ComputeRange { min, max: Option<BigInt> }
    AccountsCountRange { min, max: Option<u32> }
}

#[derive(Clone, Copy, PartialEq, Eq, Enum)]
pub(super) enum GroupByDimension {
    Protocol,
    ProgramId,
    InstructionType,
    /// The hour of the day, over all days.
    Hour,
    Date,
    DayOfWeek,
    Week,
    Month,
}

#[derive(Clone, Copy, PartialEq, Eq, Enum)]
pub(super) enum TimeBucket {
    Hour,
    Day,
    /// It begins on Sunday.
    Week,
    Month,
}

#[derive(Clone, Copy, InputObject)]
pub(super) struct SortInput {
    field: SortField,
    direction: SortDirection,
}

#[derive(Clone, Copy, PartialEq, Eq, Enum)]
enum SortField {
    Date,
    Slot,
    Fee,
    ComputeUnits,
    AccountsCount,
    Protocol,
    ProgramId,
    InstructionType,
    Count,
    AvgFee,
    SumFee,
    #[graphql(name = "P95_FEE")]
    P95Fee,
    #[graphql(name = "P99_FEE")]
    P99Fee,
}

#[derive(Clone, Copy, PartialEq, Eq, Enum)]
enum SortDirection {
    Asc,
    Desc,
}

/// A page has 100 unless `first` or `last` says otherwise, and never more than 1,000.
#[derive(Default, InputObject)]
pub(super) struct PaginationInput {
    first: Option<u32>,
    after: Option<String>,
    last: Option<u32>,
    before: Option<String>,
}

fn listed<T>(name: &'static str, list: Option<Vec<T>>) -> Result<impl Iterator<Item = T>, Refusal> {
    let list = Some(list.unwrap_or_default()).filter(|list| list.len() <= MOST_VALUES);
    list.map(Vec::into_iter)
        .ok_or(Refusal::Input(name, format!("it can have at most {MOST_VALUES} values")))
}

fn ordered<T: Ord>(name: &'static str, ends: Option<(T, T)>) -> Result<Option<(T, T)>, Refusal> {
    match ends {
        Some((least, most)) if most < least => {
            Err(Refusal::Input(name, "it ends before it begins".into()))
        }
        ends => Ok(ends),
    }
}

fn span(name: &'static str, ends: Option<[Option<BigInt>; 2]>) -> Result<Option<Span>, Refusal> {
    let whole = |end: Option<BigInt>, otherwise: u64| end.map_or(otherwise, |end| end.0 as u64);
    let ends = ends.map(|[least, most]| (whole(least, 0), whole(most, u64::MAX)));
    ordered(name, ends.filter(|ends| *ends != (0, u64::MAX)))
}

impl TransactionFilters {
    pub(super) fn resolve(self, is_for_failed: bool) -> Result<Filters, Refusal> {
        let pattern = |name: &'static str, text: Option<String>| match text
            .filter(|it| is_for_failed && !it.is_empty())
        {
            Some(text) if text.len() > LONGEST_PATTERN => {
                Err(Refusal::Input(name, format!("it can have at most {LONGEST_PATTERN} bytes")))
            }
            text => Ok(text),
        };
        let counts =
            self.accounts_count.map(|it| [it.min, it.max].map(|end| Some(BigInt(end?.into()))));
        let mut filters = Filters {
            protocols: protocols(listed("protocols", self.protocols)?),
            programs: listed("programIds", self.program_ids)?
                .map(|it| it.0.trim().into())
                .collect(),
            types: listed("instructionTypes", self.instruction_types)?
                .map(|it| plain_type(it.trim()))
                .collect(),
            signatures: listed("signatures", self.signatures)?
                .map(|it| it.0.trim().into())
                .collect(),
            days: ordered("dateRange", self.date_range.map(|it| (it.start.0, it.end.0)))?,
            slots: span("slotRange", self.slot_range.map(|it| [Some(it.min), Some(it.max)]))?,
            fees: span("feeRange", self.fee_range.map(|it| [it.min, it.max]))?,
            compute_units: span("computeRange", self.compute_range.map(|it| [it.min, it.max]))?,
            accounts: span("accountsCount", counts)?,
            success: if is_for_failed { Some(false) } else { self.success },
            top_level_only: self.top_level_only.unwrap_or(false),
            error_pattern: pattern("errorPattern", self.error_pattern)?,
            log_pattern: pattern("logMessage", self.log_message)?,
        };
        if is_for_failed && self.success == Some(true) {
            // No record is both.
            filters.fees = Some((1, 0));
        }
        Ok(filters)
    }
}

/// Without dimensions or metrics, there is none.
pub(super) fn grouping(
    by: Option<Vec<GroupByDimension>>,
    metrics: Option<Vec<AggregationMetric>>,
) -> Option<Grouping> {
    let dimension = |by: GroupByDimension| match by {
        GroupByDimension::Protocol => Dimension::Protocol,
        GroupByDimension::ProgramId => Dimension::ProgramId,
        GroupByDimension::InstructionType => Dimension::InstructionType,
        GroupByDimension::Hour => Dimension::Hour,
        GroupByDimension::Date => Dimension::Date,
        GroupByDimension::DayOfWeek => Dimension::DayOfWeek,
        GroupByDimension::Week => Dimension::Week,
        GroupByDimension::Month => Dimension::Month,
    };
    let mut grouping = Grouping::total(metrics.into_iter().flatten().map(Metric::from));
    grouping.by = by.into_iter().flatten().map(dimension).unique().collect();
    if grouping.metrics.is_empty() && !grouping.by.is_empty() {
        grouping.metrics.insert(Metric::Count);
    }
    Some(grouping).filter(|it| !it.metrics.is_empty())
}

impl From<TimeBucket> for Dimension {
    fn from(bucket: TimeBucket) -> Self {
        match bucket {
            TimeBucket::Hour => Self::CalendarHour,
            TimeBucket::Day => Self::Date,
            TimeBucket::Week => Self::Week,
            TimeBucket::Month => Self::Month,
        }
    }
}

impl SortInput {
    /// The column that records are sorted by, if that is not their place, and whether it ascends.
    pub(super) fn for_rows(self) -> Result<(Option<Column>, bool), Refusal> {
        let column = match self.field {
            // Block times never go back.
            SortField::Date | SortField::Slot => None,
            SortField::Fee => Some(Column::Number(Measure::Fee)),
            SortField::ComputeUnits => Some(Column::Number(Measure::ComputeUnits)),
            SortField::AccountsCount => Some(Column::Number(Measure::AccountsCount)),
            SortField::Protocol => Some(Column::Protocol),
            SortField::ProgramId => Some(Column::Program),
            SortField::InstructionType => Some(Column::Type),
            _ => return Err(Refusal::Input("sort", "only groups have that: add groupBy".into())),
        };
        Ok((column, self.direction == SortDirection::Asc))
    }

    pub(super) fn for_groups(self, by: &[Dimension]) -> Result<(GroupOrder, bool), Refusal> {
        use Dimension::{Date, DayOfWeek, Hour, Month, Week};
        let any_of = |wanted: &[Dimension]| {
            let found = wanted.iter().find_map(|wanted| by.iter().position(|own| own == wanted));
            found.or(by.is_empty().then_some(0)).map(GroupOrder::Dimension)
        };
        let order = match self.field {
            SortField::Date => any_of(&[Date, Week, Month, DayOfWeek, Hour]),
            SortField::Protocol => any_of(&[Dimension::Protocol]),
            SortField::ProgramId => any_of(&[Dimension::ProgramId]),
            SortField::InstructionType => any_of(&[Dimension::InstructionType]),
            SortField::Count => Some(GroupOrder::Metric(Metric::Count)),
            SortField::AvgFee => Some(GroupOrder::Metric(Metric::Avg(Measure::Fee))),
            SortField::SumFee => Some(GroupOrder::Metric(Metric::Sum(Measure::Fee))),
            SortField::P95Fee => Some(GroupOrder::Metric(Metric::Percentile(95, Measure::Fee))),
            SortField::P99Fee => Some(GroupOrder::Metric(Metric::Percentile(99, Measure::Fee))),
            _ => None,
        };
        let why = "groups are sorted by a metric, or by a dimension that is in groupBy";
        Ok((order.ok_or(Refusal::Input("sort", why.into()))?, self.direction == SortDirection::Asc))
    }
}

impl PaginationInput {
    pub(super) fn has_size(&self) -> bool {
        self.first.or(self.last).is_some()
    }
}

impl From<PaginationInput> for Paging {
    fn from(PaginationInput { first, after, last, before }: PaginationInput) -> Self {
        let between = [after, before].map(|cursor| cursor.filter(|it| !it.is_empty()));
        Self {
            size: first.or(last).map_or(USUAL_PAGE, |size| LARGEST_PAGE.min(size as usize)),
            is_backwards: matches!((first, last), (None, Some(_)))
                || matches!(between, [None, Some(_)]),
            between,
        }
    }
}
