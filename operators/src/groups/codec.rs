//! Rows as bytes that sort as the rows do. Each column's bytes follow those of the one before.

use std::ops::Deref;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use arrow::row::{RowConverter, Rows, SortField};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

/// The encoding of some columns, which may be none.
#[derive(Debug, Clone)]
pub struct Codec {
    converter: Arc<RowConverter>,
    columns: Vec<(DataType, SortOptions)>,
}

/// Rows as bytes.
pub struct Encoded(Option<Rows>);

/// The bytes of one row. Most are short enough to need no allocation.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Row(SmallVec<u8, 32>);

impl From<&[u8]> for Row {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Row {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Row {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::from)
    }
}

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
