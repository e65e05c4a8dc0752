//! The part of a scan that is in ClickHouse, filtered there as far as the filters can be translated.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::common::DFSchema;
use futures::stream::{self, StreamExt, TryStreamExt};
use itertools::Itertools;
use slotflow_sinks::clickhouse::{Budget, Reader};

use super::{Parts, Scan, external};
use crate::pushdown::Translator;

pub(super) fn add(scan: &Scan, reader: &Arc<Reader>, parts: &mut Parts) {
    let (mut sql, is_exact) = scan.select(reader);
    let top = scan.top.as_ref().filter(|_| is_exact);
    sql.extend(top.and_then(|top| scan.translator()?.first_rows(&top.order, top.rows)));
    fetch(reader, sql, scan.columns.clone(), scan.reading.budget, parts);
}

/// Adds the result of a query.
pub(crate) fn fetch(
    reader: &Arc<Reader>,
    sql: String,
    columns: SchemaRef,
    budget: Option<Budget>,
    parts: &mut Parts,
) {
    let reader = reader.clone();
    parts.add_stream(move || {
        let rows =
            stream::iter([reader.clone().select(&sql, columns.clone(), budget)]).try_flatten();
        let fetched = metrics::counter!("slotflow_clickhouse_rows_fetched_total");
        rows.inspect_ok(move |rows| fetched.increment(rows.num_rows() as u64))
            .map_err(external)
            .boxed()
    });
}

impl Scan {
    fn translator(&self) -> Option<Translator> {
        let schema = crate::types::schema(self.table);
        let names = schema.fields().iter().map(|field| format!("`{}`", field.name())).collect();
        Some(Translator::new(Arc::new(DFSchema::try_from(schema).ok()?), names))
    }

    /// The query for its rows, and whether that has all of its filters.
    pub(crate) fn select(&self, reader: &Reader) -> (String, bool) {
        let translator = self.translator();
        let filters = self
            .filters
            .iter()
            .filter_map(|filter| translator.as_ref()?.expr(filter))
            .collect_vec();
        let conditions =
            filters.iter().format_with("", |filter, write| write(&format_args!(" AND {filter}")));
        let sql = format!("SELECT {} {}{conditions}", self.select_list(), reader.from(self.table));
        (sql, filters.len() == self.filters.len())
    }

    /// A constant keeps the list from being empty when rows are only counted.
    pub(crate) fn select_list(&self) -> String {
        let names = self.columns.fields().iter().map(|field| format!("`{}`", field.name()));
        names.pad_using(1, |_| "0 AS nothing".into()).join(", ")
    }
}
