//! The ClickHouse tables, derived from the Arrow schemas.

use arrow::datatypes::{DataType, Field};
use slotflow_chain::Slot;
use slotflow_chain::tables::Table;

use crate::FORMAT;

pub(super) const COMMITS: &str = "commits";
/// The index of signatures and accounts. Bloom filters cost in proportion to history.
pub(super) const MENTIONS: &str = "mentions_attempts";
pub(super) const ATTEMPT: &str = "attempt";
pub(super) const DECODING: &str = "decoding";
/// Followed by the format, this is the comment that marks a table as ours.
pub(super) const MARK: &str = "slotflow format ";
/// An epoch, which is about a day. Retention frees disk a partition at a time.
pub(super) const SLOTS_PER_PARTITION: Slot = 432_000;
/// A copy of the narrow columns, in which one program's rows are together. It adds a tenth to the table.
const RECORDS: &str = ", PROJECTION records (SELECT slot, tx_index, block_time, program_id, protocol, \
    instruction_type, success, firsts, is_top_level, account_count, transaction_fee, \
    transaction_compute_units, transaction_error, attempt, decoding ORDER BY program_id, slot)";

/// The table behind a public name. It also holds the rows of attempts that were never committed.
pub(super) fn attempts_table(table: Table) -> String {
    format!("{}_attempts", table.name())
}

/// Every table that has rows of blocks.
pub(super) fn all_attempts() -> Vec<String> {
    Table::ALL.map(attempts_table).into_iter().chain([MENTIONS.into()]).collect()
}

/// Follows a list of columns, to select the first row of the highest commit number.
pub(super) fn from_latest(database: &str) -> String {
    format!(
        "FROM `{database}`.{COMMITS} WHERE number = (SELECT max(number) FROM `{database}`.{COMMITS}) \
         ORDER BY committed_at, {ATTEMPT} LIMIT 1"
    )
}

/// From `AND` on, that a row is of the decoding that counts in its slot. These are two SQL lists.
pub(super) fn current_decoding(edges: &str, numbers: &str) -> String {
    // Below the first edge nothing is found, and the item at 0 is 0.
    format!("{numbers}[indexOf({edges}, roundDown(slot, arrayConcat([0], {edges})))]")
}

/// Each table and view that the store needs, by name, with the statement that creates it.
pub(super) fn objects(database: &str) -> Vec<(String, String)> {
    let comment = format!("COMMENT '{MARK}{FORMAT}'");
    let durable = "fsync_after_insert = 1, fsync_part_directory = 1";
    let commits = format!(
        "CREATE TABLE IF NOT EXISTS `{database}`.{COMMITS} (number UInt64, {ATTEMPT} UInt64, \
         starts Array(UInt64), ends Array(UInt64), kept_from UInt64, coverage String CODEC(ZSTD(1)), \
         decoded_from Array(UInt64), decodings Array(UInt32), decoders Array(UInt64), \
         committed_at DateTime64(9, 'UTC') DEFAULT now64(9)) ENGINE = MergeTree ORDER BY number \
         SETTINGS index_granularity = 64, non_replicated_deduplication_window = 10000, {durable} {comment}"
    );
    let mentions = format!(
        "CREATE TABLE IF NOT EXISTS `{database}`.{MENTIONS} (key UInt64 CODEC(Delta, ZSTD(1)), \
         slot UInt64 CODEC(Delta, ZSTD(1)), tx_index UInt32 CODEC(ZSTD(1)), received UInt32 CODEC(ZSTD(1)), \
         {ATTEMPT} UInt64 CODEC(ZSTD(1))) ENGINE = MergeTree PARTITION BY intDiv(slot, {SLOTS_PER_PARTITION}) \
         ORDER BY (key, slot, tx_index) SETTINGS {durable} {comment}"
    );
    let mut objects = vec![(COMMITS.to_owned(), commits), (MENTIONS.to_owned(), mentions)];
    for table in Table::ALL {
        let (name, attempts, key) = (table.name(), attempts_table(table), table.key().join(", "));
        let columns: String = table.schema().fields().iter().map(|field| column(field)).collect();
        let indexes: String = table.indexed().iter().map(|name| index(name)).collect();
        let [decoding, hidden, is_current] = match table.is_decoded() {
            true => [
                format!("{DECODING} UInt32 CODEC(LZ4), "),
                format!(", {DECODING}"),
                format!(
                    " AND {DECODING} = {}",
                    current_decoding("assumeNotNull(latest).4", "assumeNotNull(latest).5")
                ),
            ],
            false => Default::default(),
        };
        let records = if table == Table::Instructions { RECORDS } else { "" };
        let storage = format!(
            "CREATE TABLE IF NOT EXISTS `{database}`.{attempts} ({columns}{ATTEMPT} UInt64 CODEC(LZ4), \
             {decoding}{indexes}INDEX by_time block_time TYPE minmax GRANULARITY 1{records}) \
             ENGINE = MergeTree PARTITION BY intDiv(slot, {SLOTS_PER_PARTITION}) ORDER BY ({key}) \
             SETTINGS {durable} {comment}"
        );
        // A table that is named directly is pinned before the subquery runs, and could lack the rows
        // of the commit that this finds. Through `merge` it is pinned after.
        let view = format!(
            "CREATE VIEW IF NOT EXISTS `{database}`.{name} AS (\
             WITH (SELECT (any(starts), arraySort(arrayConcat(any(starts), any(ends))), any(kept_from), \
             any(decoded_from), any(decodings)) \
             FROM (SELECT starts, ends, kept_from, decoded_from, decodings {})) AS latest \
             SELECT * EXCEPT ({ATTEMPT}{hidden}) FROM merge('{database}', '^{attempts}$') \
             WHERE has(assumeNotNull(latest).1, roundDown({ATTEMPT}, arrayConcat([0], assumeNotNull(latest).2))) \
             AND slot >= assumeNotNull(latest).3{is_current}) {comment}",
            from_latest(database)
        );
        objects.extend([(attempts, storage), (name.to_owned(), view)]);
    }
    objects
}

/// Few enough values that each part can list them.
fn is_repetitive(name: &str) -> bool {
    name.ends_with("program_id")
        || matches!(name, "kind" | "version" | "reward_type" | "leader")
        || matches!(name, "protocol" | "name" | "decoded" | "router" | "side" | "incomplete")
        || name == "instruction_type"
}

pub(super) fn column_type(field: &Field) -> String {
    let mut kind = type_name(field.data_type());
    if field.is_nullable() {
        kind = format!("Nullable({kind})");
    }
    if is_repetitive(field.name()) { format!("LowCardinality({kind})") } else { kind }
}

fn column(field: &Field) -> String {
    let (name, kind) = (field.name().as_str(), column_type(field));
    // Runs of one value cost next to nothing either way, and LZ4 is the quickest to read.
    let codec = match name {
        "slot" | "block_time" => "LZ4",
        "tx_index" | "transaction_index" | "parent_slot" | "block_height" => "Delta, ZSTD(1)",
        _ => "ZSTD(1)",
    };
    format!("`{name}` {kind} CODEC({codec}), ")
}

fn index(column: &str) -> String {
    let kind = if is_repetitive(column) { "set(512)" } else { "bloom_filter(0.002)" };
    format!("INDEX by_{column} `{column}` TYPE {kind} GRANULARITY 1, ")
}

fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Boolean => "Bool".into(),
        DataType::Utf8 | DataType::Utf8View | DataType::Binary => "String".into(),
        DataType::Timestamp(..) => "DateTime64(3, 'UTC')".into(),
        DataType::List(item) => format!("Array({})", type_name(item.data_type())),
        // The two systems name their numbers alike.
        number => number.to_string(),
    }
}
