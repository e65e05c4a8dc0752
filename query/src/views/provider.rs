//! Views as the tables `views.NAME` of SQL.

use std::sync::Arc;

use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{SchemaProvider, Session, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::logical_expr::{
    BinaryExpr, Expr, Operator, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::ExecutionPlan;
use futures::{StreamExt, stream};

use super::read::ViewAt;
use super::{Comparison, Condition, View};
use crate::scan::{Parts, external};
use crate::{Catalog, Snapshot};

/// The views that there are now.
pub(crate) struct Listing(pub(crate) Arc<Catalog>);

/// A view that can be planned with, and once it is bound to a snapshot, read.
pub(crate) struct ViewTable {
    view: Arc<View>,
    at: Option<ViewAt>,
}

impl std::fmt::Debug for Listing {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("views")
    }
}

impl std::fmt::Debug for ViewTable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.view.name)
    }
}

#[async_trait]
impl SchemaProvider for Listing {
    fn table_names(&self) -> Vec<String> {
        self.0.views().keys().cloned().collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let view = self.0.views().get(name).map(|published| published.view.clone());
        Ok(view.map(|view| Arc::new(ViewTable { view, at: None }) as _))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.0.views().contains_key(name)
    }
}

impl ViewTable {
    /// The view that a node of a plan reads, if it reads one.
    pub(crate) fn of(node: &TableScan) -> Option<&Arc<View>> {
        let provider = &node.source.downcast_ref::<DefaultTableSource>()?.table_provider;
        provider.downcast_ref::<Self>().map(|table| &table.view)
    }

    pub(crate) fn bind(view: Arc<View>, node: &mut TableScan, snapshot: &Snapshot) -> Result<()> {
        let at = snapshot.view(&view.name).map_err(external)?;
        if at.view.identity != view.identity {
            return plan_err!("the view {} was replaced during the query", view.name);
        }
        node.source = provider_as_source(Arc::new(Self { view, at: Some(at) }));
        Ok(())
    }

    fn condition(&self, filter: &Expr) -> Option<Condition> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = filter else { return None };
        let comparison = match op {
            Operator::Eq => Comparison::Eq,
            Operator::Gt => Comparison::Gt,
            Operator::GtEq => Comparison::Gte,
            Operator::Lt => Comparison::Lt,
            Operator::LtEq => Comparison::Lte,
            _ => return None,
        };
        let (column, field) = self.view.schema.column_with_name(&left.try_as_col()?.name)?;
        let value = cast(&right.as_literal()?.to_array().ok()?, field.data_type()).ok()?;
        (!field.data_type().is_nested()).then_some(Condition { column, comparison, value })
    }
}

#[async_trait]
impl TableProvider for ViewTable {
    fn schema(&self) -> SchemaRef {
        self.view.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let Some(at) = &self.at else {
            return plan_err!("a view cannot be read in this part of a query");
        };
        let all = || (0..self.view.schema.fields().len()).collect();
        let columns: Vec<_> = projection.map_or_else(all, <[usize]>::to_vec);
        let conditions: Vec<_> =
            filters.iter().filter_map(|filter| self.condition(filter)).collect();
        let mut parts = Parts::new(self.view.schema.project(&columns)?.into());
        for output in 0..self.view.outputs.len() {
            let (at, columns, conditions) = (at.clone(), columns.clone(), conditions.clone());
            parts.add_stream(move || match at.batches(output, conditions.clone()) {
                Ok(chunks) => {
                    let columns = columns.clone();
                    stream::iter(chunks.map(move |chunk| Ok(chunk?.project(&columns)?))).boxed()
                }
                Err(error) => stream::iter([Err(error)]).boxed(),
            });
        }
        parts.into_plan()
    }
}
