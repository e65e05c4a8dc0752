//! A query's answer as JSON, CSV or Arrow.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef};
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamWriter;
use arrow::json::writer::{JsonArray, NullableEncoder, make_encoder};
use arrow::json::{Encoder, EncoderFactory, EncoderOptions};
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use serde_json::json;
use slotflow_query::{Answer, QueryError};
use warp::reply::Response;

const CSV: &str = "text/csv";
const ARROW: &str = "application/vnd.apache.arrow.stream";

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Json,
    Csv,
    Arrow,
}

impl Format {
    pub(super) fn for_accept(accept: Option<&str>) -> Self {
        match accept.unwrap_or_default() {
            accept if accept.contains(CSV) => Self::Csv,
            accept if accept.contains(ARROW) => Self::Arrow,
            _ => Self::Json,
        }
    }

    pub(crate) fn encode(self, answer: &Answer) -> Result<Response, ArrowError> {
        let (content_type, body) = match self {
            Self::Json => ("application/json", to_json(answer)?),
            Self::Csv => ("text/csv; charset=utf-8", to_csv(answer)?),
            Self::Arrow => (ARROW, to_arrow(answer)?),
        };
        let mut response = Response::new(body.into());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        if !matches!(self, Self::Json) {
            for (name, value) in [
                ("slotflow-slot", json!(answer.slot)),
                ("slotflow-first", json!(answer.first)),
                ("slotflow-gaps", json!(answer.gaps)),
            ] {
                headers.insert(name, value.to_string().try_into().expect("digits and brackets"));
            }
            if let Some(cursor) = &answer.cursor {
                headers.insert("slotflow-cursor", cursor.try_into().expect("letters and digits"));
            }
        }
        Ok(response)
    }
}

fn to_json(answer: &Answer) -> Result<Vec<u8>, ArrowError> {
    let mut body = Vec::new();
    let (slot, first, gaps) = (json!(answer.slot), json!(answer.first), json!(answer.gaps));
    write!(body, r#"{{"slot":{slot},"first":{first},"gaps":{gaps},"#)?;
    if let Some(cursor) = &answer.cursor {
        write!(body, r#""cursor":"{cursor}","#)?;
    }
    body.extend_from_slice(br#""rows":"#);
    let mut body = write_rows(body, &answer.batches)?;
    body.push(b'}');
    Ok(body)
}

/// Adds a JSON list of the rows to `body`.
pub(crate) fn write_rows(body: Vec<u8>, batches: &[RecordBatch]) -> Result<Vec<u8>, ArrowError> {
    let builder = arrow::json::WriterBuilder::new().with_explicit_nulls(true);
    let mut writer =
        builder.with_encoder_factory(Arc::new(SafeNumbers)).build::<_, JsonArray>(body);
    batches.iter().try_for_each(|batch| writer.write(batch))?;
    writer.finish()?;
    Ok(writer.into_inner())
}

pub(crate) fn rows_as_json(batches: &[RecordBatch]) -> Result<Vec<serde_json::Value>, QueryError> {
    serde_json::from_slice(&write_rows(Vec::new(), batches)?).map_err(|_| QueryError::Crashed)
}

fn to_arrow(answer: &Answer) -> Result<Vec<u8>, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::new(), &answer.schema)?;
    answer.batches.iter().try_for_each(|batch| writer.write(batch))?;
    writer.into_inner()
}

fn to_csv(answer: &Answer) -> Result<Vec<u8>, ArrowError> {
    let mut writer = arrow::csv::Writer::new(Vec::new());
    // The empty batch makes sure of a header.
    for batch in [&RecordBatch::new_empty(answer.schema.clone())].into_iter().chain(&answer.batches)
    {
        let columns = answer.schema.fields().iter().zip(batch.columns());
        let columns =
            columns.map(|(field, column)| Ok((field.name(), csv_column(field, column)?, true)));
        writer.write(&RecordBatch::try_from_iter_with_nullable(
            columns.collect::<Result<Vec<_>, ArrowError>>()?,
        )?)?;
    }
    Ok(writer.into_inner())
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
            let guard = |text: &str| {
                if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
                    format!("'{text}")
                } else {
                    text.into()
                }
            };
            cast(column, &DataType::Utf8)?
                .as_string::<i32>()
                .iter()
                .map(|text| text.map(guard))
                .collect()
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
