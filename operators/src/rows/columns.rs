//! Columns that are filled one block at a time.
//!
//! Each keeps its buffers from block to block and copies out exactly what was filled, because rows
//! stay in memory for a while and a buffer that grew by doubling would be a third empty.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, ArrowPrimitiveType, BinaryArray, BooleanBuilder, ListArray, NullBufferBuilder,
    PrimitiveArray, StringArray,
};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{Field, Float64Type, Int64Type, UInt8Type, UInt32Type, UInt64Type};

pub(super) trait Column: Default {
    /// Takes out the values so far, as one or more of the table's columns.
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>);
}

/// Declares a run of a table's columns, in the order of its schema.
macro_rules! columns {
    ($name:ident { $($column:ident: $kind:ty),* $(,)? }) => {
        #[derive(Default)]
        pub(super) struct $name { $($column: $kind,)* }

        impl crate::rows::columns::Column for $name {
            fn finish_into(&mut self, columns: &mut Vec<arrow::array::ArrayRef>) {
                $(self.$column.finish_into(columns);)*
            }
        }
    };
}
pub(super) use columns;

pub(super) trait Finish: Column {
    fn finish(&mut self) -> Vec<ArrayRef> {
        let mut columns = Vec::new();
        self.finish_into(&mut columns);
        columns
    }
}

impl<T: Column> Finish for T {}

struct Nulls(NullBufferBuilder);

impl Default for Nulls {
    fn default() -> Self {
        Self(NullBufferBuilder::new(0))
    }
}

pub(super) struct Numbers<T: ArrowPrimitiveType>(Vec<T::Native>, Nulls);
pub(super) type U8 = Numbers<UInt8Type>;
pub(super) type U32 = Numbers<UInt32Type>;
pub(super) type U64 = Numbers<UInt64Type>;
pub(super) type I64 = Numbers<Int64Type>;
pub(super) type F64 = Numbers<Float64Type>;

impl<T: ArrowPrimitiveType> Default for Numbers<T> {
    fn default() -> Self {
        Self(Vec::new(), Nulls::default())
    }
}

impl<T: ArrowPrimitiveType> Numbers<T> {
    #[inline(always)]
    pub(super) fn push(&mut self, value: impl Into<Option<T::Native>>) {
        let value = value.into();
        self.0.push(value.unwrap_or_default());
        self.1.0.append(value.is_some());
    }
}

impl<T: ArrowPrimitiveType> Column for Numbers<T> {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        columns.push(Arc::new(PrimitiveArray::<T>::new(self.0.clone().into(), self.1.0.finish())));
        self.0.clear();
    }
}

#[derive(Default)]
pub(super) struct Flags(BooleanBuilder);

impl Flags {
    #[inline(always)]
    pub(super) fn push(&mut self, value: impl Into<Option<bool>>) {
        self.0.append_option(value.into());
    }
}

impl Column for Flags {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        columns.push(Arc::new(self.0.finish()));
    }
}

/// Where each value or list ends.
#[derive(Default)]
struct Ends(Vec<i32>);

impl Ends {
    fn finish(&mut self) -> OffsetBuffer<i32> {
        OffsetBuffer::new([0].into_iter().chain(self.0.drain(..)).collect())
    }
}

#[derive(Default)]
pub(super) struct Bytes {
    values: Vec<u8>,
    ends: Ends,
    nulls: Nulls,
}

impl Bytes {
    #[inline(always)]
    pub(super) fn push(&mut self, value: impl AsRef<[u8]>) {
        self.write(|out| out.extend_from_slice(value.as_ref()));
    }

    #[inline(always)]
    pub(super) fn push_option(&mut self, value: Option<impl AsRef<[u8]>>) {
        self.write_option(value, |value, out| out.extend_from_slice(value.as_ref()));
    }

    /// Adds what `write` appends.
    #[inline(always)]
    pub(super) fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.write_option(Some(()), |(), out| write(out));
    }

    #[inline(always)]
    pub(super) fn write_option<T>(
        &mut self,
        value: Option<T>,
        write: impl FnOnce(T, &mut Vec<u8>),
    ) {
        self.nulls.0.append(value.is_some());
        if let Some(value) = value {
            write(value, &mut self.values);
        }
        self.ends.0.push(self.values.len() as i32);
    }

    fn take(&mut self) -> BinaryArray {
        let values = Buffer::from_vec(self.values.clone());
        self.values.clear();
        BinaryArray::new(self.ends.finish(), values, self.nulls.0.finish())
    }
}

impl Column for Bytes {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        columns.push(Arc::new(self.take()));
    }
}

/// Text that is added as bytes and checked once, for the whole column.
#[derive(Default)]
pub(super) struct Texts(pub(super) Bytes);

impl Column for Texts {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        let bytes = self.0.take();
        let lossy = |_| bytes.iter().map(|text| text.map(String::from_utf8_lossy)).collect();
        columns.push(Arc::new(StringArray::try_from_binary(bytes.clone()).unwrap_or_else(lossy)));
    }
}

#[derive(Default)]
pub(super) struct Lists<T> {
    pub(super) items: T,
    ends: Ends,
}

impl Lists<Texts> {
    #[inline(always)]
    pub(super) fn close_row(&mut self) {
        self.ends.0.push(self.items.0.ends.0.len() as i32);
    }
}

impl<T: ArrowPrimitiveType> Lists<Numbers<T>> {
    #[inline(always)]
    pub(super) fn close_row(&mut self) {
        self.ends.0.push(self.items.0.len() as i32);
    }
}

impl<T: Column> Column for Lists<T> {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        let items = self.items.finish().remove(0);
        let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
        columns.push(Arc::new(ListArray::new(field, self.ends.finish(), items, None)));
    }
}

/// One column under two names.
#[derive(Default)]
pub(super) struct Twice<T>(pub(super) T);

impl<T: Column> Column for Twice<T> {
    fn finish_into(&mut self, columns: &mut Vec<ArrayRef>) {
        self.0.finish_into(columns);
        columns.extend(columns.last().cloned());
    }
}
