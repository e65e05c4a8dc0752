//! Rows as JSON or CSV, for answers and files alike.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::writer::{JsonFormat, NullableEncoder, make_encoder};
use arrow::json::{Encoder, EncoderFactory, EncoderOptions};

/// Writes rows as a JSON list, or as lines.
pub fn write_json<F: JsonFormat>(
    out: impl Write,
    batches: &[RecordBatch],
) -> Result<(), ArrowError> {
    let builder = arrow::json::WriterBuilder::new().with_explicit_nulls(true);
    let mut writer = builder.with_encoder_factory(Arc::new(SafeNumbers)).build::<_, F>(out);
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    writer.finish()
}

/// Writes the first line of a CSV file.
pub fn write_csv_header(out: impl Write, schema: &SchemaRef) -> Result<(), ArrowError> {
    let names = schema.fields().iter().map(|field| {
        (field.name(), Arc::new(StringArray::from(vec![&**field.name()])) as ArrayRef)
    });
    write_csv(out, &RecordBatch::try_from_iter(names)?)
}

/// Writes the lines that follow it.
pub fn write_csv(out: impl Write, rows: &RecordBatch) -> Result<(), ArrowError> {
    let columns = rows.schema_ref().fields().iter().zip(rows.columns());
    let columns =
        columns.map(|(field, column)| Ok((field.name(), csv_column(field, column)?, true)));
    let rows =
        RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>, ArrowError>>()?)?;
    arrow::csv::WriterBuilder::new().with_header(false).build(out).write(&rows)
}

/// Lists become JSON, and text that a spreadsheet would run as a formula gets an apostrophe.
fn csv_column(field: &FieldRef, column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let texts: StringArray = match column.data_type() {
        nested if nested.is_nested() => {
            let options = EncoderOptions::default().with_explicit_nulls(true);
            let mut encoder = make_encoder(field, column, &options)?;
            let text = |row: usize| {
                let mut text = Vec::new();
                column.is_valid(row).then(|| encoder.encode(row, &mut text))?;
                String::from_utf8(text).ok()
            };
            (0..column.len()).map(text).collect()
        }
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View | DataType::Dictionary(..) => {
            let is_formula = |text: &str| text.starts_with(['=', '+', '-', '@', '\t', '\r']);
            let plain = cast(column, &DataType::Utf8)?;
            let texts = plain.as_string::<i32>();
            if !texts.iter().flatten().any(is_formula) {
                return Ok(plain);
            }
            let guard = |text: &str| format!("{}{text}", if is_formula(text) { "'" } else { "" });
            texts.iter().map(|text| text.map(guard)).collect()
        }
        _ => return Ok(column.clone()),
    };
    Ok(Arc::new(texts))
}

/// Writes a number that JavaScript would round as a string.
#[derive(Debug)]
struct SafeNumbers;

impl EncoderFactory for SafeNumbers {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        static PLAIN: LazyLock<EncoderOptions> = LazyLock::new(EncoderOptions::default);
        let is_wide = matches!(array.data_type(), DataType::Int64 | DataType::UInt64)
            || array.data_type().is_decimal();
        let plain = is_wide.then(|| make_encoder(field, array, &PLAIN)).transpose()?;
        Ok(plain.map(|plain| {
            NullableEncoder::new(Box::new(QuoteIfUnsafe(plain)), array.logical_nulls())
        }))
    }
}

struct QuoteIfUnsafe<'a>(NullableEncoder<'a>);

impl Encoder for QuoteIfUnsafe<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        const LARGEST_SAFE: &[u8] = b"9007199254740991";
        let start = out.len();
        self.0.encode(row, out);
        let unsigned = out[start..].strip_prefix(b"-").unwrap_or(&out[start..]);
        let whole = unsigned.split(|&byte| byte == b'.').next().unwrap_or_default();
        if (whole.len(), whole) > (LARGEST_SAFE.len(), LARGEST_SAFE) {
            out.insert(start, b'"');
            out.push(b'"');
        }
    }
}
