//! slotflow with a sink of its own, which writes each finalized block's swaps to `./swaps`.
//!
//! ```sh
//! cargo run --release --example sink -- demo
//! ```

use std::fs::{self, File};
use std::path::PathBuf;

use slotflow::arrow::array::AsArray;
use slotflow::arrow::datatypes::UInt32Type;
use slotflow::arrow::json::LineDelimitedWriter;
use slotflow::{BlockHeader, BlockRows, Plugins, Sink, SinkError, Table};

struct SwapFiles(PathBuf);

impl Sink for SwapFiles {
    fn write(&mut self, header: &BlockHeader, rows: &BlockRows) -> Result<(), SinkError> {
        let swaps = &rows[Table::Swaps];
        let Some(first) = swaps["tx_index"].as_primitive::<UInt32Type>().values().first() else {
            return Ok(());
        };
        // The same rows get the same name, so a block that comes again after a crash doubles nothing.
        let path = self.0.join(format!("{}-{first}.jsonl", header.slot));
        let draft = path.with_extension("tmp");
        fs::create_dir_all(&self.0)?;
        let mut writer = LineDelimitedWriter::new(File::create(&draft)?);
        writer.write(swaps)?;
        writer.finish()?;
        writer.into_inner().sync_all()?;
        fs::rename(draft, path)?;
        Ok(File::open(&self.0)?.sync_all()?)
    }
}

fn main() -> std::process::ExitCode {
    Plugins::default().sink(SwapFiles("swaps".into())).main()
}
