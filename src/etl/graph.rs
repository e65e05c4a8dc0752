//! Transfers as a graph of accounts, in the files of Neo4j's bulk import.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, RecordBatch, StringArray};
use arrow::datatypes::{Int64Type, UInt64Type};
use arrow::error::ArrowError;
use slotflow_chain::base58;

/// The edges are read once for every so many bytes of them, which bounds the accounts in memory.
const BYTES_FOR_A_PASS: u64 = 4 << 30;

/// Rows of `transfers` as edges. `value` is text, since Neo4j's integers are signed.
pub(super) fn edges(transfers: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let (values, scales) = (
        transfers["value"].as_primitive::<UInt64Type>(),
        transfers["scale"].as_primitive::<Int64Type>(),
    );
    let amounts = values
        .iter()
        .zip(scales)
        .map(|(value, scale)| Some(value? as f64 / 10f64.powi(scale? as i32)));
    let own = |name: &str| transfers[name].clone();
    let columns: [(_, ArrayRef); 9] = [
        (":START_ID", own("source")),
        (":END_ID", own("destination")),
        (":TYPE", Arc::new(StringArray::new_repeated("TRANSFER", transfers.num_rows()))),
        ("mint", own("mint")),
        ("value", own("value")),
        ("scale:int", own("scale")),
        ("transaction", own("transaction")),
        ("time:long", own("time")),
        ("amount:double", Arc::new(Float64Array::from_iter(amounts))),
    ];
    RecordBatch::try_from_iter(columns)
}

/// Writes each account at an end of some edge once.
pub(super) fn write_nodes(edges: &Path, nodes: &mut File) -> io::Result<()> {
    let (passes, mut nodes) =
        (edges.metadata()?.len() / BYTES_FOR_A_PASS + 1, BufWriter::new(nodes));
    writeln!(nodes, "address:ID,:LABEL")?;
    for pass in 0..passes {
        let mut seen = HashSet::new();
        for line in BufReader::new(File::open(edges)?).lines().skip(1) {
            for text in line?.split(',').take(2) {
                let address = base58::decode_address(text).ok_or(io::ErrorKind::InvalidData)?;
                if u64::from(u16::from_le_bytes([address[15], address[16]])) % passes == pass
                    && seen.insert(address)
                {
                    writeln!(nodes, "{text},Account")?;
                }
            }
        }
    }
    nodes.flush()
}
