//! The ClickHouse tables, derived from the Arrow schemas.

use arrow::datatypes::{DataType, Field};
use slotflow_chain::tables::Table;

use crate::FORMAT;

pub(super) const COMMITS: &str = "commits";
pub(super) const ATTEMPT: &str = "attempt";
/// Followed by the format, this is the comment that marks a table as ours.
pub(super) const MARK: &str = "slotflow format ";
/// About eleven days.
const SLOTS_PER_PARTITION: u64 = 5_000_000;

/// The table behind a public name. It also holds the rows of attempts that were never committed.
pub(super) fn attempts_table(table: Table) -> String {
    format!("{}_attempts", table.name())
}

/// The first row for each commit number, up to the number `limit`.
pub(super) fn winners(database: &str, column: &str, limit: u64) -> String {
    format!(
        "SELECT argMin({column}, (committed_at, {ATTEMPT})) FROM `{database}`.{COMMITS} \
         WHERE number <= {limit} GROUP BY number"
    )
}

/// Each table and view that the store needs, by name, with the statement that creates it.
pub(super) fn objects(database: &str) -> Vec<(String, String)> {
    let comment = format!("COMMENT '{MARK}{FORMAT}'");
    let durable = "fsync_after_insert = 1, fsync_part_directory = 1";
    let commits = format!(
        "CREATE TABLE IF NOT EXISTS `{database}`.{COMMITS} (number UInt64, {ATTEMPT} UInt64, \
         coverage String CODEC(ZSTD(1)), committed_at DateTime64(9, 'UTC') DEFAULT now64(9)) \
         ENGINE = MergeTree ORDER BY number \
         SETTINGS non_replicated_deduplication_window = 10000, {durable} {comment}"
    );
    let mut objects = vec![(COMMITS.to_owned(), commits)];
    for table in Table::ALL {
        let (name, attempts, key) = (table.name(), attempts_table(table), table.key().join(", "));
        let columns: String = table.schema().fields().iter().map(|field| column(field)).collect();
        let storage = format!(
            "CREATE TABLE IF NOT EXISTS `{database}`.{attempts} ({columns}{ATTEMPT} UInt64 CODEC(ZSTD(1))) \
             ENGINE = MergeTree PARTITION BY intDiv(slot, {SLOTS_PER_PARTITION}) ORDER BY ({key}) \
             SETTINGS {durable} {comment}"
        );
        let view = format!(
            "CREATE VIEW IF NOT EXISTS `{database}`.{name} AS (SELECT * EXCEPT ({ATTEMPT}) \
             FROM `{database}`.{attempts} WHERE {ATTEMPT} IN ({})) {comment}",
            winners(database, ATTEMPT, u64::MAX)
        );
        objects.extend([(attempts, storage), (name.to_owned(), view)]);
    }
    objects
}

fn column(field: &Field) -> String {
    let (name, kind) = (field.name(), type_name(field.data_type()));
    let kind = match name.as_str() {
        "program_id" => format!("LowCardinality({kind})"),
        _ if field.is_nullable() => format!("Nullable({kind})"),
        _ => kind,
    };
    format!("`{name}` {kind} CODEC(ZSTD(1)), ")
}

fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Boolean => "Bool".into(),
        DataType::Utf8 | DataType::Binary => "String".into(),
        DataType::Timestamp(..) => "DateTime64(3, 'UTC')".into(),
        DataType::List(item) => format!("Array({})", type_name(item.data_type())),
        // The two systems name their integers alike.
        integer => integer.to_string(),
    }
}
