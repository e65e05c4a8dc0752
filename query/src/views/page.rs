//! A page of a view's rows, in any order and from a cursor on.

use std::cmp::Ordering;
use std::ops::Range;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{SortOptions, concat_batches, take_record_batch};
use datafusion::common::{DataFusionError, Result, plan_err};
use itertools::Itertools;
use slotflow_operators::groups::{Bytes, Codec};

use super::Condition;
use super::conditions::position;
use super::read::{Chunk, MOST_GROUPS, ViewAt};
use crate::engine::{RESULT_BYTES, RESULT_ROWS};
use crate::{QueryError, types};

/// Which rows of a view to read.
#[derive(Debug, Default)]
pub struct ViewRead {
    /// As [`Condition::parse`] takes them.
    pub filters: Vec<(String, String)>,
    /// Columns to sort by, and whether each is ascending.
    pub order: Vec<(String, bool)>,
    /// The most rows.
    pub limit: Option<usize>,
    /// Only the rows after this, which an earlier read in the same order gave.
    pub cursor: Option<Vec<u8>>,
}

impl ViewAt {
    fn conditions(&self, read: &ViewRead) -> Result<Vec<Condition>> {
        let parse = |(key, text): &(String, String)| Condition::parse(&self.view.schema, key, text);
        read.filters.iter().map(parse).collect()
    }

    /// Whether it has so little to do that handing it to another thread would take longer.
    pub(crate) fn is_quick(&self, read: &ViewRead) -> bool {
        self.conditions(read).is_ok_and(|conditions| self.has_few_groups(&conditions))
    }

    /// A page of rows, and the cursor of the next if there is one.
    pub(crate) async fn read(
        &self,
        read: &ViewRead,
    ) -> Result<(RecordBatch, Option<Vec<u8>>), QueryError> {
        let schema = &self.view.schema;
        let conditions = self.conditions(read)?;
        let asked = |(name, ascends): &(String, bool)| {
            Ok::<_, DataFusionError>((
                position(schema, name)?,
                SortOptions { descending: !ascends, nulls_first: false },
            ))
        };
        let order = if read.order.is_empty() {
            self.view.order.clone()
        } else {
            read.order.iter().map(asked).try_collect()?
        };
        let columns =
            order.iter().map(|&(at, options)| (schema.field(at).data_type().clone(), options));
        let codec = Codec::new(columns.collect()).map_err(DataFusionError::from)?;

        let limit = read.limit.unwrap_or(usize::MAX).min(RESULT_ROWS);
        let (cursor, mut page) = (read.cursor.as_deref().unwrap_or_default(), Page::default());
        let after = cursor.split_last_chunk();
        for output in 0..self.view.outputs.len() {
            let from = match after {
                Some(([own, key @ ..], _)) if order.is_empty() && usize::from(*own) == output => {
                    key
                }
                _ => &[],
            };
            for chunk in self.scan(output, conditions.clone(), from)? {
                let Chunk { rows, keys, copies } = chunk?;
                let sorted_by = order.iter().map(|(at, _)| rows.column(*at).clone()).collect_vec();
                let sorted_by = codec.encode(&sorted_by)?;
                let begins = |(key, row): (&Bytes, u32)| {
                    ([sorted_by.row(row as usize), &[output as u8], key].concat(), row)
                };
                let mut rows_in_order = keys.iter().zip(0..).map(begins).collect_vec();
                rows_in_order.sort_unstable();
                let places = rows_in_order.into_iter().flat_map(|(place, row)| {
                    let Range { start, end } = copies[row as usize];
                    let first = match after.map(|(last, copy)| (place[..].cmp(last), copy)) {
                        Some((Ordering::Less, _)) => end,
                        Some((Ordering::Equal, copy)) => {
                            u64::from_be_bytes(*copy).saturating_add(1)
                        }
                        _ => 0,
                    };
                    (first.max(start)..end)
                        .map(move |copy| ([&place[..], &copy.to_be_bytes()].concat(), row))
                });
                page.add(rows, places.take(limit + 1), limit + 1)?;
                if page.places.len() > limit
                    && (order.is_empty() || read.limit.is_none_or(|asked| asked > limit))
                {
                    break;
                }
                tokio::task::coop::consume_budget().await;
            }
        }
        page.trim(limit + 1)?;
        let has_more = page.places.len() > limit;
        page.trim(limit)?;
        let rows = page.batches.pop().unwrap_or_else(|| RecordBatch::new_empty(schema.clone()));
        if (has_more && read.limit != Some(limit)) || types::size_of(&rows) > RESULT_BYTES {
            return Err(QueryError::TooLarge);
        }
        Ok((rows, page.places.pop().filter(|_| has_more).map(|(place, _)| place)))
    }
}

/// The first rows so far.
#[derive(Default)]
struct Page {
    batches: Vec<RecordBatch>,
    /// Bytes that sort as a row does, and its position among all rows of the batches.
    places: Vec<(Vec<u8>, u32)>,
    rows: u32,
}

impl Page {
    fn add(
        &mut self,
        rows: RecordBatch,
        places: impl Iterator<Item = (Vec<u8>, u32)>,
        most: usize,
    ) -> Result<()> {
        self.places.extend(places.map(|(place, row)| (place, self.rows + row)));
        self.rows += rows.num_rows() as u32;
        self.batches.push(rows);
        if self.places.len().max(self.rows as usize) > 2 * most + MOST_GROUPS {
            self.trim(most)?;
        }
        match self.batches.iter().map(types::size_of).sum::<usize>() {
            size if size > 4 * RESULT_BYTES => {
                plan_err!("the rows are too large: give a lower limit")
            }
            _ => Ok(()),
        }
    }

    /// Leaves one batch, in order.
    fn trim(&mut self, most: usize) -> Result<()> {
        let Some(first) = self.batches.first() else { return Ok(()) };
        if self.places.len() > most {
            self.places.select_nth_unstable(most);
            self.places.truncate(most);
        }
        self.places.sort_unstable();
        let rows =
            self.places.iter_mut().zip(0..).map(|((_, row), new)| std::mem::replace(row, new));
        let taken = UInt32Array::from_iter_values(rows.collect_vec());
        self.batches =
            vec![take_record_batch(&concat_batches(&first.schema(), &self.batches)?, &taken)?];
        self.rows = taken.len() as u32;
        Ok(())
    }
}
