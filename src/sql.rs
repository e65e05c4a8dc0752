//! `slotflow sql`: asks a running server.

use std::io::{Read, Write};

use anyhow::{Context, bail};
use arrow::ipc::reader::StreamReader;
use arrow::util::display::FormatOptions;
use bytes::Bytes;
use clap::{Args, ValueEnum};
use http::header::{ACCEPT, AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

#[derive(Args)]
pub struct Options {
    /// The query, or - to read it from standard input
    #[arg(allow_hyphen_values = true)]
    query: String,
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:3000", env = "SLOTFLOW_URL")]
    url: String,
    /// The server's admin_key
    #[arg(long, env = "SLOTFLOW_KEY", hide_env_values = true)]
    key: Option<String>,
    #[arg(long, default_value = "confirmed", value_parser = ["processed", "confirmed", "finalized"])]
    commitment: String,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Format {
    #[default]
    Table,
    Csv,
    Json,
}

pub async fn run(Options { query, url, key, commitment, format }: Options) -> anyhow::Result<()> {
    let mut sql = query.into_bytes();
    if sql == b"-" {
        sql.clear();
        std::io::stdin().read_to_end(&mut sql)?;
    }
    let accept = match format {
        Format::Table => "application/vnd.apache.arrow.stream",
        Format::Csv => "text/csv",
        Format::Json => "application/json",
    };
    let scheme = if url.contains("://") { "" } else { "http://" };
    let target = format!("{scheme}{}/sql?commitment={commitment}", url.trim_end_matches('/'));
    let mut request = http::Request::post(target).header(ACCEPT, accept);
    if let Some(key) = key {
        request = request.header(AUTHORIZATION, format!("Bearer {key}"));
    }
    let request = request.body(Full::new(Bytes::from(sql))).context("--url")?;
    let response = Client::builder(TokioExecutor::new()).build_http().request(request).await;
    let (head, body) =
        response.with_context(|| format!("cannot reach a server at {url}"))?.into_parts();
    let body = body.collect().await?.to_bytes();
    if !head.status.is_success() {
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        bail!(
            "{}",
            reply["error"].as_str().unwrap_or(&format!("the server answered {}", head.status))
        );
    }

    let output = match format {
        Format::Table => table(&body)?.into_bytes(),
        Format::Csv => body.into(),
        Format::Json => [&body[..], b"\n"].concat(),
    };
    match std::io::stdout().write_all(&output) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
        written => written?,
    }
    let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    if let Some((slot, gaps)) = header("slotflow-slot").zip(header("slotflow-gaps")) {
        let missing =
            if gaps == "[]" { String::new() } else { format!(", without the slots {gaps}") };
        eprintln!("{commitment} at slot {slot}{missing}");
    }
    Ok(())
}

fn table(arrow: &[u8]) -> anyhow::Result<String> {
    let reader = StreamReader::try_new(arrow, None)?;
    let (schema, batches) = (reader.schema(), reader.collect::<Result<Vec<_>, _>>()?);
    let batches = [&[arrow::array::RecordBatch::new_empty(schema)][..], &batches].concat();
    let options = FormatOptions::default().with_null("NULL");
    let text =
        arrow::util::pretty::pretty_format_batches_with_options(&batches, &options)?.to_string();
    // A log line from the chain must not be able to drive the terminal.
    Ok(text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}") + "\n")
}
