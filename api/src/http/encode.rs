//! A query's answer as JSON, CSV or Arrow.

use std::io::Write;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamWriter;
use arrow::json::writer::JsonArray;
use http::HeaderValue;
use http::header::CONTENT_TYPE;
use serde_json::json;
use slotflow_query::{Answer, QueryError};
use slotflow_sinks::text;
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
pub(crate) fn write_rows(
    mut body: Vec<u8>,
    batches: &[RecordBatch],
) -> Result<Vec<u8>, ArrowError> {
    text::write_json::<JsonArray>(&mut body, batches).map(|()| body)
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
    let mut body = Vec::new();
    text::write_csv_header(&mut body, &answer.schema)?;
    answer.batches.iter().try_for_each(|rows| text::write_csv(&mut body, rows))?;
    Ok(body)
}
