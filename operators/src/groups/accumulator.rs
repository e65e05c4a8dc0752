//! The aggregate functions of views, and what each remembers of a group.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, Decimal256Array, Float64Array, Int64Array, RecordBatch, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Decimal256Type, Float64Type, i256};
use arrow::error::ArrowError;
use serde::{Deserialize, Serialize};

use super::sketch::Sketch;
use super::{Bytes, Codec, Row, State};

/// What a function works out.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Kind {
    Count,
    /// Of decimals of this scale, or of floats.
    Sum {
        scale: Option<i8>,
        is_mean: bool,
    },
    /// The first few rows in the codec's order. The last column of the first is the result, which
    /// makes `min`, `max`, `first_value` and `last_value`.
    Least {
        codec: Codec,
        most: usize,
    },
    Distinct(Codec),
    Percentile(f64),
}

/// An aggregate function, with the positions of its columns.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct Function {
    pub kind: Kind,
    pub arguments: Range<usize>,
    /// It takes only the rows for which this is true.
    pub filter: Option<usize>,
    pub result: DataType,
}

/// What one function has made of one group.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Accumulator {
    Count(u64),
    /// The two halves of 256 bits, which no number of 128-bit values can overflow.
    Exact {
        count: u64,
        sum: (u128, i128),
        has_overflowed: bool,
    },
    Float {
        count: u64,
        sum: f64,
    },
    Least(Vec<Row>),
    /// `elsewhere` counts the values that are kept apart from the state.
    Distinct {
        elsewhere: u64,
        values: BTreeSet<Row>,
    },
    Percentile(Sketch),
}

impl Accumulator {
    /// How many rows it has counted or kept.
    pub(super) fn count(&self) -> usize {
        match self {
            Self::Count(count) | Self::Exact { count, .. } | Self::Float { count, .. } => {
                *count as usize
            }
            Self::Distinct { elsewhere, values } => *elsewhere as usize + values.len(),
            _ => self.kept().count(),
        }
    }

    /// Whether it holds distinct values.
    pub fn has_values(&self) -> bool {
        matches!(self, Self::Distinct { values, .. } if !values.is_empty())
    }

    /// The rows that a [`Kind::Least`] has kept, in order.
    pub fn kept(&self) -> impl Iterator<Item = &[u8]> {
        (if let Self::Least(rows) = self { &rows[..] } else { &[] }).iter().map(|row| &**row)
    }

    fn add_exact(&mut self, more: u64, value: Option<i256>) {
        if let Self::Exact { count, sum, has_overflowed } = self {
            let total = value.and_then(|value| value.checked_add(i256::from_parts(sum.0, sum.1)));
            (*count, *sum) = (*count + more, total.unwrap_or_default().to_parts());
            *has_overflowed |= total.is_none();
        }
    }

    fn add_float(&mut self, more: u64, value: f64) {
        match self {
            Self::Float { count, sum } => (*count, *sum) = (*count + more, *sum + value),
            Self::Percentile(sketch) => sketch.add(value),
            _ => {}
        }
    }

    /// Returns whether it was kept.
    fn add_row(&mut self, row: &[u8], most: usize) -> bool {
        match self {
            Self::Least(rows) => {
                let position = rows.partition_point(|kept| **kept <= *row);
                if position < most {
                    rows.truncate(most - 1);
                    rows.reserve_exact(usize::from(most == 1));
                    rows.insert(position, row.into());
                }
                position < most
            }
            Self::Distinct { values, .. } => values.insert(row.into()),
            _ => false,
        }
    }
}

impl Function {
    pub(super) fn empty(&self) -> Accumulator {
        match self.kind {
            Kind::Count => Accumulator::Count(0),
            Kind::Sum { scale: None, .. } => Accumulator::Float { count: 0, sum: 0.0 },
            Kind::Sum { .. } => Accumulator::Exact { count: 0, sum: (0, 0), has_overflowed: false },
            Kind::Least { .. } => Accumulator::Least(Vec::new()),
            Kind::Distinct(_) => Accumulator::Distinct { elsewhere: 0, values: BTreeSet::new() },
            Kind::Percentile(_) => Accumulator::Percentile(Sketch::default()),
        }
    }

    /// Adds each row to the accumulator at `position` of the group that has its number.
    pub(super) fn accumulate(
        &self,
        rows: &RecordBatch,
        numbers: &[usize],
        groups: &mut [(Bytes, State)],
        position: usize,
    ) -> Result<(), ArrowError> {
        let filter = self.filter.map(|column| rows.column(column).as_boolean());
        let taken: Vec<usize> = match filter {
            Some(filter) => {
                filter.iter().zip(0..).filter_map(|(is, row)| is?.then_some(row)).collect()
            }
            None => (0..rows.num_rows()).collect(),
        };
        let mut each = |add: &mut dyn FnMut(&mut Accumulator, usize)| {
            taken.iter().for_each(|&row| add(&mut groups[numbers[row]].1[position], row));
        };
        let arguments = &rows.columns()[self.arguments.clone()];
        match (&self.kind, arguments.first().map(|column| column.data_type())) {
            (Kind::Count, _) => each(&mut |own, _| self.merge(own, &Accumulator::Count(1), 1)),
            (Kind::Least { codec, .. } | Kind::Distinct(codec), _) => {
                let (encoded, most) = (codec.encode(arguments)?, self.most());
                each(&mut |own, row| _ = own.add_row(encoded.row(row), most));
            }
            (_, Some(DataType::Decimal128(..))) => {
                let values = arguments[0].as_primitive::<Decimal128Type>().values();
                each(&mut |own, row| own.add_exact(1, Some(i256::from_i128(values[row]))));
            }
            (_, Some(DataType::Decimal256(..))) => {
                let values = arguments[0].as_primitive::<Decimal256Type>().values();
                each(&mut |own, row| own.add_exact(1, Some(values[row])));
            }
            _ => {
                let values = arguments[0].as_primitive::<Float64Type>().values();
                each(&mut |own, row| own.add_float(1, values[row]));
            }
        }
        Ok(())
    }

    fn most(&self) -> usize {
        if let Kind::Least { most, .. } = self.kind { most } else { usize::MAX }
    }

    pub(super) fn merge(&self, own: &mut Accumulator, other: &Accumulator, times: u64) {
        match (own, other) {
            (Accumulator::Count(count), Accumulator::Count(more)) => *count += more * times,
            (own, &Accumulator::Exact { count, sum: (low, high), has_overflowed }) => {
                let sum = i256::from_parts(low, high).checked_mul(i256::from_i128(times.into()));
                own.add_exact(count * times, sum.filter(|_| !has_overflowed));
            }
            (own, Accumulator::Float { count, sum }) => {
                own.add_float(count * times, sum * times as f64)
            }
            (own, Accumulator::Least(rows)) => {
                let mut copies =
                    rows.iter().flat_map(|row| std::iter::repeat_n(row, times as usize));
                _ = copies.all(|row| own.add_row(row, self.most()));
            }
            (
                Accumulator::Distinct { elsewhere, values },
                Accumulator::Distinct { elsewhere: more, values: others },
            ) => {
                *elsewhere += more * times;
                values.extend(others.iter().cloned());
            }
            (Accumulator::Percentile(sketch), Accumulator::Percentile(other)) => {
                sketch.merge(other, times)
            }
            _ => unreachable!("both are of this function"),
        }
    }

    /// The result for each group.
    pub fn finish<'a>(
        &self,
        groups: impl Iterator<Item = &'a Accumulator>,
    ) -> Result<ArrayRef, ArrowError> {
        let column: ArrayRef = match &self.kind {
            Kind::Count | Kind::Distinct(_) => {
                Arc::new(Int64Array::from_iter_values(groups.map(|own| own.count() as i64)))
            }
            Kind::Least { codec, .. } => {
                let nulls: Vec<_> =
                    codec.columns().iter().map(|(kind, _)| new_null_array(kind, 1)).collect();
                let null = codec.encode(&nulls)?;
                let rows = groups.map(|own| own.kept().next().unwrap_or(null.row(0)));
                codec
                    .decode(rows.collect::<Vec<_>>())?
                    .pop()
                    .expect("it has a column for its result")
            }
            &Kind::Sum { scale: Some(scale), is_mean } => self.decimals(groups, scale, is_mean)?,
            kind => {
                let value = |own: &Accumulator| match (own, kind) {
                    (Accumulator::Percentile(sketch), &Kind::Percentile(share)) => {
                        let value = sketch.percentile(share)?;
                        Some(if self.result.is_integer() { value.round() } else { value })
                    }
                    (
                        &Accumulator::Float { count: count @ 1.., sum },
                        &Kind::Sum { is_mean, .. },
                    ) => Some(if is_mean { sum / count as f64 } else { sum }),
                    _ => None,
                };
                Arc::new(groups.map(value).collect::<Float64Array>())
            }
        };
        cast_with_options(
            &column,
            &self.result,
            &CastOptions { safe: false, ..CastOptions::default() },
        )
    }

    fn decimals<'a>(
        &self,
        groups: impl Iterator<Item = &'a Accumulator>,
        scale: i8,
        is_mean: bool,
    ) -> Result<ArrayRef, ArrowError> {
        let finer = match self.result {
            DataType::Decimal128(_, finer) | DataType::Decimal256(_, finer) => finer,
            _ => scale,
        };
        let factor = i256::from_i128(10).wrapping_pow((finer - scale) as u32);
        let value = |own: &Accumulator| {
            let &Accumulator::Exact { count: count @ 1.., sum, has_overflowed } = own else {
                return Ok(None);
            };
            let sum =
                i256::from_parts(sum.0, sum.1).checked_mul(factor).filter(|_| !has_overflowed);
            let sum =
                sum.ok_or(ArrowError::ArithmeticOverflow("a sum has over 76 digits".into()))?;
            Ok(Some(if is_mean { sum / i256::from_i128(count.into()) } else { sum }))
        };
        let values = groups.map(value).collect::<Result<Decimal256Array, ArrowError>>()?;
        let values = values.with_precision_and_scale(76, finer)?;
        values.validate_decimal_precision(76)?;
        Ok(Arc::new(values))
    }
}
