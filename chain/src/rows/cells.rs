//! Reads rows a value at a time. A null is `None`, and a value of another type is a panic.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{
    ArrowPrimitiveType, TimestampMillisecondType, UInt8Type, UInt32Type, UInt64Type,
};

/// A column, for those who read many of its rows.
#[derive(Clone, Copy)]
pub struct Cells<'a>(pub &'a ArrayRef);

/// A row, for those who read a few of its columns by name.
#[derive(Clone, Copy)]
pub struct Row<'a>(pub &'a RecordBatch, pub usize);

#[allow(missing_docs)]
impl<'a> Cells<'a> {
    #[inline]
    pub fn number<T: ArrowPrimitiveType>(self, row: usize) -> Option<T::Native> {
        let column = self.0.as_primitive::<T>();
        column.is_valid(row).then(|| column.value(row))
    }

    #[inline]
    pub fn u8(self, row: usize) -> Option<u8> {
        self.number::<UInt8Type>(row)
    }

    #[inline]
    pub fn u32(self, row: usize) -> Option<u32> {
        self.number::<UInt32Type>(row)
    }

    #[inline]
    pub fn u64(self, row: usize) -> Option<u64> {
        self.number::<UInt64Type>(row)
    }

    /// A block's time, since 1970.
    pub fn seconds(self, row: usize) -> Option<i64> {
        Some(self.number::<TimestampMillisecondType>(row)? / 1000)
    }

    #[inline]
    pub fn flag(self, row: usize) -> Option<bool> {
        let column = self.0.as_boolean();
        column.is_valid(row).then(|| column.value(row))
    }

    #[inline]
    pub fn text(self, row: usize) -> Option<&'a str> {
        let column = self.0.as_string::<i32>();
        column.is_valid(row).then(|| column.value(row))
    }

    #[inline]
    pub fn bytes(self, row: usize) -> Option<&'a [u8]> {
        let column = self.0.as_binary::<i32>();
        column.is_valid(row).then(|| column.value(row))
    }

    #[inline]
    fn list(self, row: usize) -> (&'a ArrayRef, Range<usize>) {
        let lists = self.0.as_list::<i32>();
        let ends = lists.value_offsets();
        (lists.values(), ends[row] as usize..ends[row + 1] as usize)
    }

    #[inline]
    pub fn texts(self, row: usize) -> impl Iterator<Item = &'a str> + Clone {
        let (items, range) = self.list(row);
        let items = items.as_string::<i32>();
        range.map(|item| items.value(item))
    }

    #[inline]
    pub fn numbers<T: ArrowPrimitiveType>(self, row: usize) -> &'a [T::Native] {
        let (items, range) = self.list(row);
        &items.as_primitive::<T>().values()[range]
    }
}

/// Gives [`Row`] the methods of [`Cells`].
macro_rules! by_name {
    ($($method:ident: $type:ty),* $(,)?) => {
        #[allow(missing_docs)]
        impl<'a> Row<'a> {
            $(pub fn $method(self, column: &str) -> $type {
                Cells(&self.0[column]).$method(self.1)
            })*
        }
    };
}

by_name! {
    u32: Option<u32>,
    u64: Option<u64>,
    seconds: Option<i64>,
    flag: Option<bool>,
    text: Option<&'a str>,
    bytes: Option<&'a [u8]>,
    texts: impl Iterator<Item = &'a str> + Clone + use<'a>,
}

impl<'a> Row<'a> {
    /// Every row of a batch.
    pub fn all(rows: &'a RecordBatch) -> impl Iterator<Item = Self> {
        (0..rows.num_rows()).map(move |at| Self(rows, at))
    }

    /// A list of small numbers.
    pub fn u32s(self, column: &str) -> &'a [u32] {
        Cells(&self.0[column]).numbers::<UInt32Type>(self.1)
    }
}
