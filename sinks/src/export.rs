//! The files of an export: the one that it gives, and the rows that wait for a second pass.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::CompressionType;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow::json::writer::LineDelimited;
use flate2::Compression;
use flate2::write::GzEncoder;
use parquet::arrow::ArrowWriter;
use serde::{Deserialize, Serialize};

use crate::durable::{At, DiskError};
use crate::files::{Prepared, parquet_writer, write_parquet};
use crate::text;

/// Past this, gzip takes much longer for a little less.
const GZIP: Compression = Compression::new(2);

/// How an export is written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Format {
    #[default]
    #[serde(alias = "PARQUET")]
    Parquet,
    #[serde(alias = "CSV")]
    Csv,
    #[serde(alias = "JSONL")]
    Jsonl,
}

/// A file in one of those formats.
pub struct ExportFile {
    path: PathBuf,
    open: Open,
}

enum Open {
    Text(File),
    Parquet(Box<ArrowWriter<File>>),
}

/// Rows on disk, to be read again in their order.
pub struct Spool {
    path: PathBuf,
    writer: StreamWriter<BufWriter<File>>,
}

/// A gzip file is any number of these, so each can be made on another thread.
fn gzip_member(
    write: impl FnOnce(&mut Vec<u8>) -> Result<(), ArrowError>,
) -> Result<Prepared, ArrowError> {
    let (mut text, mut member) = (Vec::new(), GzEncoder::new(Vec::new(), GZIP));
    write(&mut text)?;
    member.write_all(&text)?;
    Ok(Prepared::Text(member.finish()?))
}

impl Format {
    /// What its file is called.
    pub fn file_name(self) -> &'static str {
        ["export.parquet", "export.csv.gz", "export.jsonl.gz"][self as usize]
    }

    /// See [`Prepared`].
    pub fn prepare(self, rows: RecordBatch) -> Result<Prepared, ArrowError> {
        match self {
            Self::Parquet => Ok(Prepared::Columns(rows)),
            Self::Csv => gzip_member(|out| text::write_csv(out, &rows)),
            Self::Jsonl => gzip_member(|out| text::write_json::<LineDelimited>(out, &[rows])),
        }
    }
}

impl ExportFile {
    /// One that has its columns and no rows.
    pub fn create(path: &Path, format: Format, schema: &SchemaRef) -> Result<Self, DiskError> {
        if format == Format::Parquet {
            let open = Open::Parquet(parquet_writer(path, schema)?.into());
            return Ok(Self { path: path.into(), open });
        }
        let mut file = Self { path: path.into(), open: Open::Text(File::create(path).at(path)?) };
        let header = gzip_member(|out| match format {
            Format::Csv => text::write_csv_header(out, schema),
            _ => Ok(()),
        });
        file.write(&header.map_err(io::Error::other).at(path)?)?;
        Ok(file)
    }

    /// Adds rows that were prepared for its format.
    pub fn write(&mut self, rows: &Prepared) -> Result<(), DiskError> {
        match (&mut self.open, rows) {
            (Open::Text(file), Prepared::Text(bytes)) => file.write_all(bytes),
            (Open::Parquet(writer), Prepared::Columns(rows)) => {
                write_parquet(writer, rows).map_err(Into::into)
            }
            _ => Err(io::Error::other("the rows are in another format")),
        }
        .at(&self.path)
    }

    /// Ends it, durably.
    pub fn finish(self) -> Result<(), DiskError> {
        let file = match self.open {
            Open::Text(file) => file,
            Open::Parquet(writer) => writer.into_inner().at(&self.path)?,
        };
        file.sync_all().at(&self.path)
    }
}

impl Spool {
    /// An empty one.
    pub fn create(path: &Path, schema: &SchemaRef) -> Result<Self, DiskError> {
        let file = BufWriter::new(File::create(path).at(path)?);
        let writer = IpcWriteOptions::default()
            .try_with_compression(Some(CompressionType::LZ4_FRAME))
            .and_then(|options| StreamWriter::try_new_with_options(file, schema, options));
        Ok(Self { path: path.into(), writer: writer.map_err(io::Error::other).at(path)? })
    }

    /// Adds rows.
    pub fn write(&mut self, rows: &RecordBatch) -> Result<(), DiskError> {
        self.writer.write(rows).map_err(io::Error::other).at(&self.path)
    }

    /// All that it has been given.
    pub fn read(
        &mut self,
    ) -> Result<impl Iterator<Item = Result<RecordBatch, DiskError>> + use<>, DiskError> {
        let path = self.path.clone();
        self.writer.get_mut().flush().at(&path)?;
        let reader = StreamReader::try_new(BufReader::new(File::open(&path).at(&path)?), None);
        let reader = reader.map_err(io::Error::other).at(&path)?;
        Ok(reader.map(move |rows| rows.map_err(io::Error::other).at(&path)))
    }
}
