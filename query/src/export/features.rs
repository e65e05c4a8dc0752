//! The columns that are written: those chosen, with what was fitted to the training split applied.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, RecordBatch, StringArray, UInt8Array};
use arrow::compute::{cast, filter_record_batch, is_not_null};
use arrow::datatypes::DataType::{Boolean, Float64, Utf8};
use arrow::datatypes::Float64Type;
use itertools::Itertools;
use serde::Serialize;

use super::source::Source;
use super::splits::{NAMES, TRAIN};
use super::{ExportError, Request, refuse};

/// That one-hot encoding makes, in all.
const MOST_COLUMNS: usize = 1000;
const SPLIT: &str = "split";

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Features {
    #[serde(skip)]
    columns: Vec<String>,
    normalize: BTreeMap<String, Option<Span>>,
    one_hot_encode: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Debug, Clone, Copy, Serialize)]
struct Span {
    min: f64,
    max: f64,
}

impl Features {
    pub(super) fn new(request: &Request, source: &Source) -> Result<Self, ExportError> {
        let columns = request.columns.clone().unwrap_or_else(|| source.names().cloned().collect());
        if columns.is_empty() {
            return refuse("`columns` is empty");
        }
        columns.iter().try_for_each(|name| source.field("columns", name).map(drop))?;
        let asked = request.preprocessing.clone().unwrap_or_default();
        for (name, step) in (asked.normalize.iter().map(|name| (name, "normalize")))
            .chain(asked.one_hot_encode.iter().map(|name| (name, "oneHotEncode")))
        {
            let kind = source.field(step, name)?.data_type();
            let is_number = kind.is_numeric() || *kind == Boolean;
            if !columns.contains(name) {
                return refuse(format!("{step}: {name:?} is not among `columns`"));
            } else if kind.is_nested() || kind.is_binary() || (step == "normalize" && !is_number) {
                return refuse(format!("{step}: {name:?} is of the type {kind}"));
            } else if asked.normalize.contains(name) && asked.one_hot_encode.contains(name) {
                return refuse(format!("{name:?} cannot be both normalized and one-hot encoded"));
            }
        }
        Ok(Self {
            columns: columns.into_iter().unique().collect(),
            normalize: asked.normalize.into_iter().map(|name| (name, None)).collect(),
            one_hot_encode: asked.one_hot_encode.into_iter().map(|it| (it, [].into())).collect(),
        })
    }

    pub(super) fn needs_fitting(&self) -> bool {
        !(self.normalize.is_empty() && self.one_hot_encode.is_empty())
    }

    /// Takes account of those of some rows that are for training. Without splits, all are.
    pub(super) fn fit(
        &mut self,
        rows: &RecordBatch,
        splits: Option<&[Option<u8>]>,
    ) -> Result<(), ExportError> {
        let is_taken = |row: &usize| splits.is_none_or(|splits| splits[*row] == Some(TRAIN));
        let taken = (0..rows.num_rows()).filter(is_taken).collect_vec();
        for (name, span) in &mut self.normalize {
            let numbers = cast(&rows[name], &Float64)?;
            let numbers = numbers.as_primitive::<Float64Type>();
            let known = taken.iter().filter(|&&row| numbers.is_valid(row));
            for number in known.map(|&row| numbers.value(row)).filter(|it| it.is_finite()) {
                let Span { min, max } = span.unwrap_or(Span { min: number, max: number });
                *span = Some(Span { min: min.min(number), max: max.max(number) });
            }
        }
        for (name, values) in &mut self.one_hot_encode {
            let texts = cast(&rows[name], &Utf8)?;
            let known = taken.iter().filter(|&&row| texts.is_valid(row));
            for text in known.map(|&row| texts.as_string::<i32>().value(row)) {
                if !values.contains(text) {
                    values.insert(text.into());
                }
            }
        }
        if self.one_hot_encode.values().map(BTreeSet::len).sum::<usize>() > MOST_COLUMNS {
            return refuse(format!("oneHotEncode would make over {MOST_COLUMNS} columns"));
        }
        Ok(())
    }

    /// The rows as they are written.
    pub(super) fn apply(
        &self,
        rows: &RecordBatch,
        splits: Option<&[Option<u8>]>,
    ) -> Result<RecordBatch, ExportError> {
        let mut columns: Vec<(String, ArrayRef)> = Vec::new();
        for name in &self.columns {
            match (self.normalize.get(name), self.one_hot_encode.get(name)) {
                (Some(span), _) => columns.push((name.clone(), normalized(name, rows, *span)?)),
                (_, Some(values)) => columns.extend(one_hot(name, rows, values)?),
                _ => columns.push((name.clone(), rows[name].clone())),
            }
        }
        let names = splits.map(|splits| {
            StringArray::from_iter(splits.iter().map(|it| it.map(|it| NAMES[usize::from(it)])))
        });
        let is_kept = names.as_ref().map(|names| is_not_null(names)).transpose()?;
        columns.extend(names.map(|names| (SPLIT.into(), Arc::new(names) as ArrayRef)));
        if let Some(name) = columns.iter().map(|(name, _)| name).duplicates().next() {
            return refuse(format!("two columns would be called {name:?}: rename one"));
        } else if columns.is_empty() {
            return refuse("there are no columns: the training split has no value to encode");
        }
        let columns = columns.into_iter().map(|(name, column)| (name, column, true));
        let rows = RecordBatch::try_from_iter_with_nullable(columns)?;
        Ok(is_kept.map_or(Ok(rows.clone()), |is_kept| filter_record_batch(&rows, &is_kept))?)
    }
}

/// The training split's least is 0 and its greatest 1. The other splits can go beyond.
fn normalized(name: &str, rows: &RecordBatch, span: Option<Span>) -> Result<ArrayRef, ExportError> {
    let numbers = cast(&rows[name], &Float64)?;
    let Some(Span { min, max }) = span else {
        return match numbers.null_count() == numbers.len() {
            true => Ok(numbers),
            false => refuse(format!("normalize: the training split has no value of {name:?}")),
        };
    };
    let width = if max > min { max - min } else { 1.0 };
    let scaled: Float64Array = numbers.as_primitive::<Float64Type>().unary(|it| (it - min) / width);
    Ok(Arc::new(scaled))
}

/// A value that the training split lacks is 0 in all of them.
fn one_hot(
    name: &str,
    rows: &RecordBatch,
    values: &BTreeSet<String>,
) -> Result<Vec<(String, ArrayRef)>, ExportError> {
    let (texts, values) = (cast(&rows[name], &Utf8)?, values.iter().map(|it| &**it).collect_vec());
    let mut flags = vec![vec![0; rows.num_rows()]; values.len()];
    for (row, text) in texts.as_string::<i32>().iter().enumerate() {
        if let Some(position) = text.and_then(|text| values.binary_search(&text).ok()) {
            flags[position][row] = 1;
        }
    }
    let column = |(value, flags): (&str, Vec<u8>)| {
        (format!("{name}_{value}"), Arc::new(UInt8Array::from(flags)) as ArrayRef)
    };
    Ok(values.into_iter().zip(flags).map(column).collect())
}
