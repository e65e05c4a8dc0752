//! What the `GET` routes under `/api/v1` reply with.

use serde::{Serialize, Serializer};
use slotflow_query::analytics::{Dimension, Figure, Group, Key, Metric, Record};
use utoipa::ToSchema;

use crate::analytics::session::{Note, figure};
use crate::analytics::{day_of, day_text};

const LARGEST_SAFE: u128 = (1 << 53) - 1;

/// A number, or from 2^53 on its digits as a string
#[derive(ToSchema)]
#[schema(value_type = f64)]
pub(super) struct Number(Figure);

#[derive(Serialize, ToSchema)]
pub(super) struct Data<T> {
    pub(super) data: T,
    #[serde(flatten)]
    pub(super) note: Note,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Listed {
    pub(super) data: Vec<Row>,
    /// Of the rows in `data`
    pub(super) count: usize,
    pub(super) limit: usize,
    pub(super) offset: usize,
    #[serde(flatten)]
    pub(super) note: Note,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Row {
    pub(super) signature: String,
    pub(super) slot: u64,
    pub(super) block_time: Option<i64>,
    pub(super) program_id: String,
    pub(super) protocol_name: String,
    pub(super) instruction_type: String,
    pub(super) success: Option<bool>,
    pub(super) fee: Number,
    pub(super) compute_units: Number,
    pub(super) accounts_count: u32,
    pub(super) date: Option<String>,
    pub(super) hour: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ProtocolStats {
    pub(super) protocol_name: String,
    pub(super) total_transactions: Number,
    pub(super) total_fees: Number,
    pub(super) total_compute_units: Number,
    pub(super) average_fee: Number,
    pub(super) average_compute_units: Number,
    pub(super) unique_programs: usize,
    pub(super) date_from: Option<String>,
    pub(super) date_to: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Point {
    pub(super) timestamp: String,
    pub(super) value: Number,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Fees {
    pub(super) min_fee: Number,
    pub(super) max_fee: Number,
    pub(super) avg_fee: Number,
    pub(super) median_fee: Number,
    pub(super) p95_fee: Number,
    pub(super) p99_fee: Number,
    pub(super) total_fees: Number,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Overview {
    pub(super) total_transactions: Number,
    pub(super) total_failed_transactions: Number,
    pub(super) date_range: Dates,
    /// The ten with the most records
    pub(super) protocols: Vec<Counted>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Dates {
    pub(super) from: String,
    pub(super) to: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Counted {
    #[schema(value_type = String)]
    pub(super) name: Key,
    pub(super) count: Number,
}

impl Number {
    pub(super) fn of(group: &Group, metric: Metric) -> Self {
        Self(figure(group, metric))
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Figure::Whole(whole @ ..=LARGEST_SAFE) => serializer.serialize_u64(whole as u64),
            Figure::Whole(whole) => serializer.collect_str(&whole),
            Figure::Real(real) => serializer.serialize_f64(real),
        }
    }
}

impl From<&Record> for Row {
    fn from(record: &Record) -> Self {
        let at = |dimension: Dimension| dimension.at(record.time?);
        Self {
            signature: record.signature.clone(),
            slot: record.slot,
            block_time: record.time,
            program_id: record.program_id.clone(),
            protocol_name: record.protocol.clone(),
            instruction_type: record.instruction_type.clone(),
            success: record.success,
            fee: Number(Figure::Whole(record.transaction_fee.into())),
            compute_units: Number(Figure::Whole(record.transaction_compute_units.into())),
            accounts_count: record.account_count,
            date: at(Dimension::Date).map(day_of).map(day_text),
            hour: at(Dimension::Hour),
        }
    }
}
