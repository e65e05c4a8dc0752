//! The types that GraphQL gives.

use async_graphql::{Enum, SimpleObject};
use slotflow_query::analytics::Measure::{AccountsCount, ComputeUnits, Fee};
use slotflow_query::analytics::Metric::{
    self, Avg, Count, Max, Min, Percentile, Sum, TransactionCount,
};
use slotflow_query::analytics::{Dimension, Figure, Group, Grouping, Key, Record};

use super::inputs::{BigInt, Date, ProgramId, Signature};
use crate::analytics::day_of;
use crate::analytics::pages::Page;

/// Declares each metric's name, and its field of a node.
macro_rules! metrics {
    ($($name:literal $variant:ident $field:ident: $kind:ident = $metric:expr,)*) => {
        /// COUNT counts records. Fees and compute units take each transaction once in each group.
        #[derive(Clone, Copy, PartialEq, Eq, Enum)]
        pub(super) enum AggregationMetric { $(#[graphql(name = $name)] $variant,)* }

        impl From<AggregationMetric> for Metric {
            fn from(metric: AggregationMetric) -> Self {
                match metric { $(AggregationMetric::$variant => $metric,)* }
            }
        }

        #[derive(Clone, Default, SimpleObject)]
        struct Figures { $($field: Option<$kind>,)* }

        impl Figures {
            fn new(figure: impl Fn(Metric) -> Option<Figure>) -> Self {
                Self { $($field: figure($metric).map(FromFigure::of),)* }
            }
        }
    };
}

metrics! {
    "COUNT" Count count: BigInt = Count,
    "TRANSACTION_COUNT" TransactionCount transaction_count: BigInt = TransactionCount,
    "SUM_FEE" SumFee sum_fee: BigInt = Sum(Fee),
    "AVG_FEE" AvgFee avg_fee: f64 = Avg(Fee),
    "MIN_FEE" MinFee min_fee: BigInt = Min(Fee),
    "MAX_FEE" MaxFee max_fee: BigInt = Max(Fee),
    "P50_FEE" P50Fee p50_fee: f64 = Percentile(50, Fee),
    "P95_FEE" P95Fee p95_fee: f64 = Percentile(95, Fee),
    "P99_FEE" P99Fee p99_fee: f64 = Percentile(99, Fee),
    "SUM_COMPUTE_UNITS" SumComputeUnits sum_compute_units: BigInt = Sum(ComputeUnits),
    "AVG_COMPUTE_UNITS" AvgComputeUnits avg_compute_units: f64 = Avg(ComputeUnits),
    "MIN_COMPUTE_UNITS" MinComputeUnits min_compute_units: BigInt = Min(ComputeUnits),
    "MAX_COMPUTE_UNITS" MaxComputeUnits max_compute_units: BigInt = Max(ComputeUnits),
    "P50_COMPUTE_UNITS" P50ComputeUnits p50_compute_units: f64 = Percentile(50, ComputeUnits),
    "P95_COMPUTE_UNITS" P95ComputeUnits p95_compute_units: f64 = Percentile(95, ComputeUnits),
    "P99_COMPUTE_UNITS" P99ComputeUnits p99_compute_units: f64 = Percentile(99, ComputeUnits),
    "SUM_ACCOUNTS_COUNT" SumAccountsCount sum_accounts_count: BigInt = Sum(AccountsCount),
    "AVG_ACCOUNTS_COUNT" AvgAccountsCount avg_accounts_count: f64 = Avg(AccountsCount),
}

trait FromFigure {
    fn of(figure: Figure) -> Self;
}

impl FromFigure for f64 {
    fn of(figure: Figure) -> Self {
        figure.real()
    }
}

impl FromFigure for BigInt {
    fn of(figure: Figure) -> Self {
        figure.into()
    }
}

/// One instruction of a known program, or a group of them.
#[derive(Clone, Default, SimpleObject)]
pub(super) struct Transaction {
    signature: Option<Signature>,
    slot: Option<BigInt>,
    /// In Unix seconds.
    block_time: Option<BigInt>,
    program_id: Option<ProgramId>,
    protocol_name: Option<String>,
    protocol: Option<String>,
    instruction_type: Option<String>,
    success: Option<bool>,
    /// Of the whole transaction.
    fee: Option<BigInt>,
    /// Of the whole transaction.
    compute_units: Option<BigInt>,
    accounts_count: Option<u32>,
    date: Option<Date>,
    /// From 0 to 23, in UTC.
    hour: Option<u64>,
    /// Monday is 1.
    day_of_week: Option<u64>,
    /// The Sunday that begins it.
    week: Option<Date>,
    month: Option<Date>,
    #[graphql(flatten)]
    figures: Figures,
}

/// The same, in a transaction that failed on chain.
#[derive(Clone, Default, SimpleObject)]
pub(super) struct FailedTransaction {
    #[graphql(flatten)]
    pub(super) transaction: Transaction,
    /// With the failing program's last line of the log. A group has one of its records'.
    error_message: Option<String>,
    log_messages: Option<String>,
    /// The instruction's data, in hex.
    raw_data: Option<String>,
}

#[derive(SimpleObject)]
struct PageInfo {
    has_next_page: bool,
    has_previous_page: bool,
    start_cursor: Option<String>,
    end_cursor: Option<String>,
}

macro_rules! connection {
    ($connection:ident, $edge:ident, $node:ident) => {
        #[derive(SimpleObject)]
        struct $edge {
            node: $node,
            cursor: String,
        }

        #[derive(SimpleObject)]
        pub(super) struct $connection {
            edges: Vec<$edge>,
            nodes: Vec<$node>,
            page_info: PageInfo,
            /// Of records or of groups, on all pages.
            total_count: Option<u64>,
        }

        impl From<(Page<FailedTransaction>, Option<u64>)> for $connection {
            fn from((page, total_count): (Page<FailedTransaction>, Option<u64>)) -> Self {
                let page_info = PageInfo::of(&page);
                let edge =
                    |(node, cursor): (FailedTransaction, _)| $edge { node: node.into(), cursor };
                let edges: Vec<_> = page.items.into_iter().map(edge).collect();
                let nodes = edges.iter().map(|edge| edge.node.clone()).collect();
                Self { edges, nodes, page_info, total_count }
            }
        }
    };
}

connection!(TransactionConnection, TransactionEdge, Transaction);
connection!(FailedTransactionConnection, FailedTransactionEdge, FailedTransaction);

#[derive(SimpleObject)]
pub(super) struct TimeSeriesPoint {
    /// When the bucket begins.
    pub(super) timestamp: String,
    pub(super) value: f64,
    /// The group's values and the metric, joined by colons.
    pub(super) label: Option<String>,
}

#[derive(SimpleObject)]
pub(super) struct ProtocolStats {
    pub(super) protocol_name: String,
    /// Each counts once, however many records it has.
    pub(super) total_transactions: BigInt,
    pub(super) total_fees: BigInt,
    pub(super) total_compute_units: BigInt,
    pub(super) average_fee: f64,
    pub(super) average_compute_units: f64,
    pub(super) unique_programs: usize,
    pub(super) date_from: Option<Date>,
    pub(super) date_to: Option<Date>,
}

#[derive(SimpleObject)]
pub(super) struct QueryComplexity {
    pub(super) score: f64,
    pub(super) base_cost: f64,
    pub(super) group_by_multiplier: f64,
    pub(super) aggregation_cost: f64,
    /// The rows that would be read, of a rollup or of the store.
    pub(super) estimated_rows: BigInt,
    pub(super) recommendations: Option<Vec<&'static str>>,
}

impl PageInfo {
    fn of<T>(page: &Page<T>) -> Self {
        let [start_cursor, end_cursor] =
            [page.items.first(), page.items.last()].map(|item| item.map(|it| it.1.clone()));
        Self {
            has_next_page: page.has_next,
            has_previous_page: page.has_previous,
            start_cursor,
            end_cursor,
        }
    }
}

impl Transaction {
    fn set(&mut self, dimension: Dimension, key: Key) {
        match (dimension, key) {
            (Dimension::Protocol, Key::Text(name)) => {
                (self.protocol, self.protocol_name) = (Some(name.clone()), Some(name));
            }
            (Dimension::ProgramId, Key::Text(id)) => self.program_id = Some(ProgramId(id)),
            (Dimension::InstructionType, Key::Text(name)) => self.instruction_type = Some(name),
            (Dimension::Hour, Key::Number(hour)) => self.hour = Some(hour),
            (Dimension::DayOfWeek, Key::Number(day)) => self.day_of_week = Some(day),
            (Dimension::Date, Key::Number(time)) => self.date = Some(Date(day_of(time))),
            (Dimension::Week, Key::Number(time)) => self.week = Some(Date(day_of(time))),
            (Dimension::Month, Key::Number(time)) => self.month = Some(Date(day_of(time))),
            _ => {}
        }
    }
}

impl From<FailedTransaction> for Transaction {
    fn from(failed: FailedTransaction) -> Self {
        failed.transaction
    }
}

impl From<Record> for FailedTransaction {
    fn from(record: Record) -> Self {
        use Dimension::{Date, DayOfWeek, Hour, Month, Week};
        let mut transaction = Transaction {
            signature: Some(Signature(record.signature)),
            slot: Some(BigInt(record.slot.into())),
            block_time: record.time.map(|time| BigInt(time as u128)),
            program_id: Some(ProgramId(record.program_id)),
            instruction_type: Some(record.instruction_type),
            success: record.success,
            fee: Some(BigInt(record.transaction_fee.into())),
            compute_units: Some(BigInt(record.transaction_compute_units.into())),
            accounts_count: Some(record.account_count),
            ..Transaction::default()
        };
        transaction.set(Dimension::Protocol, Key::Text(record.protocol));
        for by in [Date, Hour, DayOfWeek, Week, Month] {
            transaction
                .set(by, record.time.and_then(|time| by.at(time)).map_or(Key::Null, Key::Number));
        }
        let Record { transaction_error, failure_log, data, .. } = record;
        Self {
            transaction,
            error_message: transaction_error,
            log_messages: failure_log,
            raw_data: data,
        }
    }
}

impl FailedTransaction {
    /// With the metrics that were asked for.
    pub(super) fn of_group(group: Group, grouping: &Grouping) -> Self {
        let figures =
            Figures::new(|it| group.figure(it).filter(|_| grouping.metrics.contains(&it)));
        let mut transaction = Transaction { figures, ..Transaction::default() };
        grouping.by.iter().zip(group.keys).for_each(|(&by, key)| transaction.set(by, key));
        Self { transaction, error_message: group.error.map(Into::into), ..Self::default() }
    }
}
