//! Flight SQL's questions about the catalog and the server.

use arrow::array::RecordBatch;
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{Command, SqlInfo, SqlSupportedTransaction};
use slotflow_query::pull::NAMES;
use tonic::Status;

use super::call::{Call, all_of};
use super::status;

const TYPES: [&str; 2] = ["TABLE", "VIEW"];

impl Call {
    pub(super) async fn metadata(&self, command: Command) -> Result<RecordBatch, Status> {
        let (catalog, schemas) = NAMES;
        let rows = match command {
            Command::CommandGetCatalogs(command) => {
                let mut rows = command.into_builder();
                rows.append(catalog);
                rows.build()
            }
            Command::CommandGetDbSchemas(command) => {
                let mut rows = command.into_builder();
                schemas.iter().for_each(|schema| rows.append(catalog, schema));
                rows.build()
            }
            Command::CommandGetTableTypes(command) => {
                let mut rows = command.into_builder();
                TYPES.iter().for_each(|kind| rows.append(kind));
                rows.build()
            }
            Command::CommandGetTables(command) => {
                let mut rows = command.into_builder();
                for (schema, name) in self.engine.tables() {
                    let (columns, _) =
                        self.engine.prepare(all_of([schema, &name])).await.map_err(status)?;
                    rows.append(
                        catalog,
                        schema,
                        name,
                        TYPES[usize::from(schema == schemas[1])],
                        &columns,
                    )?;
                }
                rows.build()
            }
            Command::CommandGetSqlInfo(command) => {
                let mut facts = SqlInfoDataBuilder::new();
                facts.append(SqlInfo::FlightSqlServerName, "slotflow");
                facts.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
                facts.append(SqlInfo::FlightSqlServerReadOnly, true);
                facts.append(SqlInfo::FlightSqlServerSql, true);
                facts.append(
                    SqlInfo::FlightSqlServerTransaction,
                    SqlSupportedTransaction::None as i32,
                );
                facts.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
                command.into_builder(&facts.build()?).build()
            }
            other => {
                return Err(Status::unimplemented(format!("{} is not served", other.type_url())));
            }
        };
        Ok(rows?)
    }
}
