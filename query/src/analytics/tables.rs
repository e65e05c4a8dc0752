//! Records as SQL sees them: in the schema `analytics`, and in exports.

use std::sync::Arc;

use datafusion::catalog::{MemorySchemaProvider, SchemaProvider};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::ViewTable;
use datafusion::execution::SessionState;
use futures::executor::block_on;
use itertools::Itertools;
use slotflow_chain::tables::Table;

use super::Filters;
use crate::planner::{CATALOG, TABLES, VIEWS, session};
use crate::scan::TableAt;

const ANALYTICS: &str = "analytics";
/// `transactions`, for as long as these are planned.
const KEYED: &str = "keyed_transactions";
/// Each column, and its value for the instruction `i`.
const COLUMNS: [(&str, &str); 15] = [
    ("signature", "i.signature"),
    ("slot", "i.slot"),
    ("block_time", "to_unixtime(i.block_time)"),
    ("program_id", "i.program_id"),
    ("protocol_name", "i.protocol"),
    ("instruction_type", "i.instruction_type"),
    ("success", "CAST(i.success AS TINYINT UNSIGNED)"),
    ("fee", "i.transaction_fee"),
    ("compute_units", "i.transaction_compute_units"),
    ("accounts_count", "i.account_count"),
    ("date", "CAST(i.block_time AS DATE)"),
    ("hour", "date_part('hour', i.block_time)"),
    ("tx_index", "i.tx_index"),
    ("ordinal", "i.ordinal"),
    ("is_top_level", "i.is_top_level"),
];
/// The last is of the transaction `t`.
const OF_FAILED: [(&str, &str); 3] = [
    ("raw_data", "encode(i.data, 'hex')"),
    ("error_message", "i.transaction_error"),
    ("log_messages", "t.failure_log"),
];
const DAY_OF_WEEK: (&str, &str) = ("day_of_week", "date_part('isodow', i.block_time)");

fn select_list(columns: impl IntoIterator<Item = (&'static str, &'static str)>) -> String {
    columns.into_iter().map(|(name, value)| format!("{value} AS {name}")).join(", ")
}

/// The SQL for some columns of the records that meet filters, or why there is none.
pub fn dataset(filters: &Filters, names: &[&str]) -> Result<String, String> {
    let all = || COLUMNS.into_iter().chain([DAY_OF_WEEK]).chain(OF_FAILED);
    let find = |name: &&str| {
        all().find(|(own, _)| own == name).ok_or_else(|| {
            format!("there is no column {name:?}: there are {}", all().map(|it| it.0).join(", "))
        })
    };
    if names.is_empty() {
        return Err("it is empty".into());
    }
    let mut columns: Vec<_> = names.iter().unique().map(find).try_collect()?;
    let mut rest = "";
    if columns.contains(&OF_FAILED[2]) {
        // A join has no order or time but those that it selects.
        columns.extend(find(&"block_time").ok().filter(|_| !names.contains(&"block_time")));
        rest = " LEFT JOIN (SELECT slot, tx_index, failure_log FROM transactions WHERE NOT success) t \
            ON i.slot = t.slot AND i.tx_index = t.tx_index ORDER BY i.slot, i.tx_index, i.ordinal";
    }
    let (columns, records) = (select_list(columns), super::sql::records(filters, None));
    Ok(format!("SELECT {columns} FROM (SELECT * FROM {records}) i{rest}"))
}

/// Adds the schema, and returns a session in which its tables come before `tables`, and names keep
/// their case.
pub(crate) fn add_tables(
    state: &SessionState,
    tables: &Arc<MemorySchemaProvider>,
) -> Result<SessionState> {
    let lacking = || internal_datafusion_err!("a part of the catalog is missing");
    let catalog = state.catalog_list().catalog(CATALOG).ok_or_else(lacking)?;
    let (mut own, first) = session(catalog.schema(VIEWS).ok_or_else(lacking)?)?;
    for name in tables.table_names() {
        first.register_table(name.clone(), block_on(tables.table(&name))?.ok_or_else(lacking)?)?;
    }

    let records = "WHERE i.instruction_type IS NOT NULL";
    let failed = format!(
        "SELECT {} FROM instructions i LEFT JOIN {KEYED} t ON i.slot = t.slot AND i.tx_index = t.tx_index
         {records} AND NOT i.success",
        select_list(COLUMNS.into_iter().chain(OF_FAILED))
    );
    let all = format!("SELECT {} FROM instructions i {records}", select_list(COLUMNS));
    let analytics = Arc::new(MemorySchemaProvider::new());
    tables.register_table(
        KEYED.into(),
        Arc::new(TableAt::unbound(Table::Transactions).with_key()?),
    )?;
    for (name, sql) in [("transactions", all), ("failed_transactions", failed)] {
        let table = Arc::new(ViewTable::new(block_on(state.create_logical_plan(&sql))?, None));
        analytics.register_table(name.into(), table.clone())?;
        first.deregister_table(name)?;
        first.register_table(name.into(), table)?;
    }
    tables.deregister_table(KEYED)?;
    catalog.register_schema(ANALYTICS, analytics.clone())?;

    let own_catalog = own.catalog_list().catalog(CATALOG).ok_or_else(lacking)?;
    let search = "search_path";
    own_catalog.register_schema(search, first)?;
    own_catalog.register_schema(TABLES, tables.clone())?;
    own_catalog.register_schema(ANALYTICS, analytics)?;
    let options = own.config_mut().options_mut();
    options.catalog.default_schema = search.into();
    options.sql_parser.enable_ident_normalization = false;
    Ok(own)
}
