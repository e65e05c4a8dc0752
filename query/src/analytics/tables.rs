//! The schema `analytics`, which has records as SQL sees them.

use std::sync::Arc;

use datafusion::catalog::{MemorySchemaProvider, SchemaProvider};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::ViewTable;
use datafusion::execution::SessionState;
use futures::executor::block_on;
use slotflow_chain::tables::Table;

use crate::planner::{CATALOG, TABLES, VIEWS, session};
use crate::scan::TableAt;

const ANALYTICS: &str = "analytics";
/// `transactions`, for as long as these are planned.
const KEYED: &str = "keyed_transactions";
const COLUMNS: &str = "i.signature, i.slot, to_unixtime(i.block_time) AS block_time, i.program_id,
    i.protocol AS protocol_name, i.instruction_type, CAST(i.success AS TINYINT UNSIGNED) AS success,
    i.transaction_fee AS fee, i.transaction_compute_units AS compute_units,
    i.account_count AS accounts_count, CAST(i.block_time AS DATE) AS date,
    date_part('hour', i.block_time) AS hour, i.tx_index, i.ordinal, i.is_top_level";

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
        "SELECT {COLUMNS}, encode(i.data, 'hex') AS raw_data, i.transaction_error AS error_message,
           t.failure_log AS log_messages
         FROM instructions i LEFT JOIN {KEYED} t ON i.slot = t.slot AND i.tx_index = t.tx_index
         {records} AND NOT i.success"
    );
    let all = format!("SELECT {COLUMNS} FROM instructions i {records}");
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
