//! The `program_activity` view: each block's part of it, and its shape as a table.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use foldhash::HashMap;

/// The view's name.
pub const NAME: &str = "program_activity";

/// The query that the view always equals.
pub const SQL: &str = "SELECT program_id, count(*) AS instructions, \
    count(*) FILTER (WHERE first_of_program) AS transactions, \
    count(*) FILTER (WHERE first_of_program AND NOT success) AS failed \
    FROM instructions GROUP BY program_id";

/// A program's instructions, the transactions that called it, and those of them that failed.
pub type Counts = (i64, i64, i64);

/// The counts for each program in some rows of `instructions`.
pub fn count(instructions: &RecordBatch) -> Vec<(String, Counts)> {
    let programs = instructions["program_id"].as_string::<i32>();
    let first = instructions["first_of_program"].as_boolean().values();
    let success = instructions["success"].as_boolean();
    let mut counts: HashMap<&str, Counts> = HashMap::default();
    for ((program, first), success) in programs.iter().flatten().zip(first).zip(success) {
        let (instructions, transactions, failed) = counts.entry(program).or_default();
        *instructions += 1;
        *transactions += i64::from(first);
        *failed += i64::from(first && success == Some(false));
    }
    counts.into_iter().map(|(program, counts)| (program.to_owned(), counts)).collect()
}

/// The view's columns.
pub fn schema() -> SchemaRef {
    static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
        let counts = ["instructions", "transactions", "failed"];
        let counts = counts.map(|name| Field::new(name, DataType::Int64, false));
        let program = [Field::new("program_id", DataType::Utf8, false)];
        Arc::new(Schema::new([&program[..], &counts].concat()))
    });
    SCHEMA.clone()
}

/// The view's rows as a table.
pub fn to_batch<'a>(rows: impl Iterator<Item = (&'a String, &'a Counts)> + Clone) -> RecordBatch {
    let column = |pick: fn(&Counts) -> i64| -> ArrayRef {
        Arc::new(Int64Array::from_iter_values(rows.clone().map(|(_, counts)| pick(counts))))
    };
    let programs = Arc::new(StringArray::from_iter_values(rows.clone().map(|row| row.0)));
    let columns = vec![programs, column(|c| c.0), column(|c| c.1), column(|c| c.2)];
    RecordBatch::try_new(schema(), columns).expect("the columns follow the schema")
}

/// The rows of a result of [`SQL`].
pub fn from_batch(batch: &RecordBatch) -> impl Iterator<Item = (String, Counts)> {
    let programs = batch.column(0).as_string::<i32>();
    let [instructions, transactions, failed]: [&Int64Array; 3] =
        [1, 2, 3].map(|column| batch.column(column).as_primitive());
    (0..batch.num_rows()).map(move |row| {
        let counts = (instructions.value(row), transactions.value(row), failed.value(row));
        (programs.value(row).to_owned(), counts)
    })
}
