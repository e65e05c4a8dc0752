//! A table as files for other programs, which can be cut back to a mark and written on from there.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;

use crate::durable::{self, At, DiskError};
use crate::text;

/// A row group is held in memory until it has this many bytes.
const ROW_GROUP_BYTES: usize = 32 << 20;

/// How a table is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// One file, with a header. A mark is its length.
    Csv,
    /// A folder of `part.N.parquet`. A mark is their number.
    Parquet,
}

/// Rows on which all the work is done that needs no file, so that any thread can do it.
#[allow(missing_docs)]
pub enum Prepared {
    Text(Vec<u8>),
    Columns(RecordBatch),
}

/// See the module's documentation.
pub struct TableFile {
    path: PathBuf,
    schema: SchemaRef,
    open: Open,
}

enum Open {
    Text(File),
    Parts(u64, Option<Box<ArrowWriter<File>>>),
}

impl Format {
    /// See [`Prepared`].
    pub fn prepare(self, rows: RecordBatch) -> Result<Prepared, ArrowError> {
        let mut bytes = Vec::new();
        match self {
            Self::Csv => text::write_csv(&mut bytes, &rows).map(|()| Prepared::Text(bytes)),
            Self::Parquet => Ok(Prepared::Columns(rows)),
        }
    }
}

fn part(folder: &Path, number: u64) -> PathBuf {
    folder.join(format!("part.{number}.parquet"))
}

pub(crate) fn parquet_writer(
    path: &Path,
    schema: &SchemaRef,
) -> Result<ArrowWriter<File>, DiskError> {
    let properties =
        WriterProperties::builder().set_compression(Compression::ZSTD(Default::default()));
    ArrowWriter::try_new(File::create(path).at(path)?, schema.clone(), Some(properties.build()))
        .at(path)
}

pub(crate) fn write_parquet(
    writer: &mut ArrowWriter<File>,
    rows: &RecordBatch,
) -> Result<(), ParquetError> {
    writer.write(rows)?;
    if writer.memory_size() > ROW_GROUP_BYTES { writer.flush() } else { Ok(()) }
}

/// Deletes a table's parts from a number on, and nothing else that is in its folder.
fn remove_parts(folder: &Path, first: u64) -> Result<(), DiskError> {
    let parts: Vec<_> =
        (first..).map(|number| part(folder, number)).take_while(|it| it.exists()).collect();
    parts.iter().rev().try_for_each(|path| fs::remove_file(path).at(path))
}

impl TableFile {
    /// Opens it at a mark, and drops all that is past that. The mark of a new one is 0.
    pub fn open(
        path: &Path,
        format: Format,
        schema: SchemaRef,
        mark: u64,
    ) -> Result<Self, DiskError> {
        let cut =
            || DiskError::new(path, io::Error::other("some of what was written to it is gone"));
        let open = match format {
            Format::Csv => {
                let mut file = File::options().append(true).create(true).open(path).at(path)?;
                (file.metadata().at(path)?.len() >= mark).then_some(()).ok_or_else(cut)?;
                file.set_len(mark).at(path)?;
                if mark == 0 {
                    text::write_csv_header(&mut file, &schema)
                        .map_err(io::Error::other)
                        .at(path)?;
                }
                Open::Text(file)
            }
            Format::Parquet => {
                fs::create_dir_all(path).at(path)?;
                (0..mark)
                    .all(|number| part(path, number).exists())
                    .then_some(())
                    .ok_or_else(cut)?;
                remove_parts(path, mark)?;
                Open::Parts(mark, None)
            }
        };
        let mut file = Self { path: path.into(), schema, open };
        if mark == 0 && format == Format::Parquet {
            // A table without rows still has its columns.
            file.write(&Prepared::Columns(RecordBatch::new_empty(file.schema.clone())))?;
        }
        Ok(file)
    }

    /// Adds rows that were prepared for its format.
    pub fn write(&mut self, rows: &Prepared) -> Result<(), DiskError> {
        let path = &self.path;
        match (&mut self.open, rows) {
            (Open::Text(file), Prepared::Text(bytes)) => file.write_all(bytes).at(path),
            (Open::Parts(1.., _), Prepared::Columns(rows)) if rows.num_rows() == 0 => Ok(()),
            (Open::Parts(number, writer), Prepared::Columns(rows)) => {
                let writer = match writer {
                    Some(writer) => writer,
                    None => {
                        writer.insert(parquet_writer(&part(path, *number), &self.schema)?.into())
                    }
                };
                write_parquet(writer, rows).at(path)
            }
            _ => Err(io::Error::other("the rows are in another format")).at(path),
        }
    }

    /// Makes all that was written durable, and gives its mark.
    pub fn mark(&mut self) -> Result<u64, DiskError> {
        let path = &self.path;
        match &mut self.open {
            Open::Text(file) => {
                file.sync_all().and_then(|()| file.seek(io::SeekFrom::End(0))).at(path)
            }
            Open::Parts(count, writer) => {
                if let Some(writer) = writer.take() {
                    writer.into_inner().at(path)?.sync_all().at(path)?;
                    durable::sync_folder(path)?;
                    *count += 1;
                }
                Ok(*count)
            }
        }
    }
}

/// Puts a whole table in the place of another, unless it has been moved already.
pub fn publish(draft: &Path, path: &Path) -> Result<(), DiskError> {
    if !draft.exists() && path.exists() {
        return Ok(());
    }
    // A folder cannot be renamed over one that holds anything.
    let aside = path.with_added_extension("old");
    if path.is_dir() {
        remove_parts(&aside, 0)?;
        fs::rename(path, &aside).at(&aside)?;
    }
    fs::rename(draft, path).at(path)?;
    remove_parts(&aside, 0)?;
    // It stays if the user has put other files in it.
    _ = fs::remove_dir(aside);
    Ok(())
}
