//! Rows as bytes that sort as the rows do. Each column's bytes follow those of the one before.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use arrow::row::{RowConverter, Rows, SortField};

/// The encoding of some columns, which may be none.
#[derive(Debug, Clone)]
pub struct Codec {
    converter: Arc<RowConverter>,
    columns: Vec<(DataType, SortOptions)>,
}

/// Rows as bytes.
pub struct Encoded(Option<Rows>);

impl Encoded {
    /// The bytes of one.
    #[inline]
    pub fn row(&self, row: usize) -> &[u8] {
        self.0.as_ref().map_or(&[], |rows| rows.row(row).data())
    }
}

impl Codec {
    /// For columns of these types, each in its order.
    pub fn new(columns: Vec<(DataType, SortOptions)>) -> Result<Self, ArrowError> {
        let field =
            |(kind, order): &(DataType, _)| SortField::new_with_options(kind.clone(), *order);
        Ok(Self {
            converter: RowConverter::new(columns.iter().map(field).collect())?.into(),
            columns,
        })
    }

    /// For columns that ascend, with nulls first.
    pub fn ascending(types: impl IntoIterator<Item = DataType>) -> Result<Self, ArrowError> {
        Self::new(types.into_iter().map(|kind| (kind, SortOptions::default())).collect())
    }

    /// The type and the order of each column.
    pub fn columns(&self) -> &[(DataType, SortOptions)] {
        &self.columns
    }

    /// How many columns it has.
    pub fn width(&self) -> usize {
        self.columns.len()
    }

    /// Takes as many of the first `columns` as it has.
    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Encoded, ArrowError> {
        let columns = self.typed(columns)?;
        let rows = (!columns.is_empty()).then(|| self.converter.convert_columns(&columns));
        Ok(Encoded(rows.transpose()?))
    }

    /// The columns of these rows.
    pub fn decode<'r>(
        &self,
        rows: impl IntoIterator<Item = &'r [u8]>,
    ) -> Result<Vec<ArrayRef>, ArrowError> {
        let parser = self.converter.parser();
        self.typed(&self.converter.convert_rows(rows.into_iter().map(|row| parser.parse(row)))?)
    }

    fn typed(&self, columns: &[ArrayRef]) -> Result<Vec<ArrayRef>, ArrowError> {
        columns.iter().zip(&self.columns).map(|(column, (kind, _))| cast(column, kind)).collect()
    }
}
