//! A page of the records that some transactions have, from any place on the chain.
//!
//! It first finds how many records each transaction has, from the index alone if it can, and then
//! reads only the transactions of the page.

use std::time::{Duration, Instant};

use http::StatusCode;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use slotflow_chain::Slot;
use slotflow_chain::mentions::{EVERY, Position};
use slotflow_query::lookup::{Columns, Stored, Walk};
use utoipa::{IntoParams, ToSchema};

use super::call::{Call, Problem};

pub(super) const MOST_SKIPPED: usize = 10_000;
const TRACKED: usize = 10_000;
/// Unless `track` is given, counting ends once it has taken this long and read this many
/// transactions. A block counts as 50 of those.
const COUNTING: (Duration, usize) = (Duration::from_millis(200), 5000);
const COST_OF_A_BLOCK: usize = 50;
/// Rounds of reading grow up to this, for as long as they are quicker than that.
const LARGEST_ROUND: (usize, Duration) = (8192, Duration::from_millis(40));

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Slice {
    limit: Option<usize>,
    /// At most 10,000. It counts only without a cursor
    skip: Option<usize>,
    /// That of the page before
    pub(super) cursor: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Order {
    /// `desc` (the default) or `asc`; or -1 or 1
    sort: Option<String>,
    /// How far to count `total`: a number, by default 10,000, or `true` or `false`
    track: Option<String>,
}

/// Which records to give.
pub(super) struct Paging {
    pub(super) limit: usize,
    pub(super) skip: usize,
    pub(super) descending: bool,
    pub(super) cursor: Option<Cursor>,
    pub(super) track: Option<usize>,
}

/// Where a page ended.
pub(super) struct Cursor {
    pub(super) position: Position,
    /// How many of that transaction's records have been given.
    taken: usize,
    /// The highest block that pages have had records of, and its hash.
    highest: (Slot, String),
}

#[derive(Serialize, ToSchema)]
pub(super) struct Total {
    pub(super) value: usize,
    /// `eq`, or `gte` if there may be more
    relation: &'static str,
}

pub(super) struct Page {
    pub(super) records: Vec<Box<RawValue>>,
    pub(super) total: Total,
    pub(super) cursor: Option<String>,
}

/// How to find the transactions that may have records.
#[derive(Default)]
pub(super) struct Search {
    /// They mention one of these, if there are any.
    pub(super) texts: Option<Vec<String>>,
    /// Each record is an instruction that one of those receives.
    pub(super) is_received: bool,
    /// And each such instruction is a record.
    pub(super) is_all_received: bool,
    /// What tells which records a transaction has, and what shows them too.
    pub(super) sifted: Columns,
    pub(super) shown: Columns,
}

/// Is given each of a transaction's records, as the means to write it.
pub(super) type Emit<'e> = &'e mut dyn FnMut(&dyn Fn() -> Box<RawValue>);

impl Slice {
    /// Its limit, which has a default and a most, and its skip.
    pub(super) fn checked(
        &self,
        (default, most): (usize, usize),
    ) -> Result<(usize, usize), Problem> {
        // A cursor is already past what the first page skipped.
        let skip = self.skip.filter(|_| self.cursor.is_none());
        match (self.limit.unwrap_or(default), skip.unwrap_or(0)) {
            (limit, _) if !(1..=most).contains(&limit) => {
                Err(Problem::invalid("limit", format!("it must be from 1 to {most}")))
            }
            (_, skip) if skip > MOST_SKIPPED => Err(Problem::invalid(
                "skip",
                format!("it can be at most {MOST_SKIPPED}: page with `cursor`"),
            )),
            both => Ok(both),
        }
    }
}

pub(super) fn is_descending(name: &str, order: &str) -> Result<bool, Problem> {
    match order {
        "desc" | "-1" => Ok(true),
        "asc" | "1" => Ok(false),
        _ => Err(Problem::invalid(name, "expected `asc` or `desc`")),
    }
}

pub(super) fn bad_cursor() -> Problem {
    Problem::invalid("cursor", "it must be one that an earlier page gave, in the same order")
}

impl Cursor {
    fn read(text: &str, descending: bool) -> Option<Self> {
        let [way, slot, index, taken, highest, hash] = text.split('.').collect_array()?;
        (way == if descending { "desc" } else { "asc" }).then_some(())?;
        let (position, taken) =
            ((slot.parse().ok()?, index.parse().ok()?), taken.parse::<u16>().ok()?.into());
        Some(Self { position, taken, highest: (highest.parse().ok()?, hash.into()) })
    }
}

impl Paging {
    /// The cursor of a page whose first and last blocks are these, each a slot and a hash.
    pub(super) fn next(
        &self,
        [first, last]: [(Slot, &str); 2],
        index: u32,
        taken: usize,
    ) -> String {
        let earlier = self.cursor.as_ref().map(|it| (it.highest.0, &it.highest.1[..]));
        let (highest, hash) = earlier.into_iter().fold(first.max(last), Ord::max);
        let way = if self.descending { "desc" } else { "asc" };
        format!("{way}.{}.{index}.{taken}.{highest}.{hash}", last.0)
    }
}

impl Call {
    /// `limits` are the default and the most.
    pub(super) async fn take_paging(&mut self, limits: (usize, usize)) -> Result<Paging, Problem> {
        let (slice, Order { sort, track }) = (self.take::<Slice>()?, self.take()?);
        let ((limit, skip), descending) =
            (slice.checked(limits)?, is_descending("sort", sort.as_deref().unwrap_or("desc"))?);
        let cursor = slice
            .cursor
            .map(|text| Cursor::read(&text, descending).ok_or_else(bad_cursor))
            .transpose()?;
        let track =
            match track.as_deref() {
                None => cursor.as_ref().map(|_| 0),
                Some("false") => Some(0),
                Some("true") => Some(usize::MAX),
                Some(number) => Some(number.parse().map_err(|_| {
                    Problem::invalid("track", "expected a number, `true` or `false`")
                })?),
            };
        if let Some(Cursor { highest: (slot, hash), .. }) = &cursor
            && Some(*slot) >= self.lookup.snapshot.extent.first()
            && self.lookup.headings(&[*slot]).await?.get(slot).and_then(|it| it.hash.as_deref())
                != Some(hash)
        {
            let why = format!(
                "earlier pages have a block of slot {slot} that is not on the chain at this commitment: \
                 its fork may have died, so begin again"
            );
            return Err(Problem::new(StatusCode::CONFLICT, why));
        }
        Ok(Paging { limit, skip, descending, cursor, track })
    }

    /// `records` gives those of a transaction, in chain order.
    pub(super) async fn page(
        &self,
        search: &Search,
        paging: &Paging,
        records: &(dyn Fn(Stored<'_>, Emit<'_>) + Sync),
    ) -> Result<Page, Problem> {
        let (lookup, &Paging { limit, skip, descending, .. }) = (&self.lookup, paging);
        let (mut first, mut last) = ((*self.slots.start(), 0), (*self.slots.end(), u32::MAX));
        match &paging.cursor {
            Some(cursor) if descending => last = last.min(cursor.position),
            Some(cursor) => first = first.max(cursor.position),
            None => {}
        }
        let taken_of = |position| {
            paging.cursor.as_ref().filter(|it| it.position == position).map_or(0, |it| it.taken)
        };
        let texts =
            search.texts.as_ref().map_or(vec![EVERY], |all| all.iter().map(|it| &it[..]).collect());
        let mut walk = Walk::new(texts, first..=last, descending);
        let is_counted =
            search.is_received && lookup.by_instructions(&mut walk) && search.is_all_received;

        let (end, start) = (skip + limit, Instant::now());
        let goal = paging.track.unwrap_or(TRACKED).max(end);
        // The transactions of the page, each with the number of its first record.
        let (mut chosen, mut seen, mut cost, mut is_over) = (Vec::new(), 0, 0, false);
        let mut size =
            if is_counted { goal.saturating_add(1) } else { (end + 1).min(LARGEST_ROUND.0) };
        while seen <= goal {
            if seen >= end
                && paging.track.is_none()
                && start.elapsed() > COUNTING.0
                && cost > COUNTING.1
            {
                break;
            }
            let round = Instant::now();
            let mut leads = lookup.leads(&mut walk, size.min(8 * LARGEST_ROUND.0)).await?;
            if leads.is_empty() {
                is_over = true;
                break;
            }
            if !is_counted {
                let read = lookup.read(leads.iter().map(|lead| lead.0), search.sifted).await?;
                for (position, count) in &mut leads {
                    *count = 0;
                    records(read.at(*position), &mut |_| *count += 1);
                }
                cost += leads.len()
                    + COST_OF_A_BLOCK * leads.iter().map(|lead| lead.0.0).dedup().count();
                size = (if round.elapsed() < LARGEST_ROUND.1 { 2 * size } else { size })
                    .min(LARGEST_ROUND.0);
            }
            for (position, count) in leads {
                let count = (count as usize).saturating_sub(taken_of(position));
                chosen.extend(
                    (count > 0 && seen < end && seen + count > skip).then_some((position, seen)),
                );
                seen += count;
            }
            tokio::task::coop::consume_budget().await;
        }

        let (read, mut page) =
            (lookup.read(chosen.iter().map(|it| it.0), search.shown).await?, Vec::new());
        for &(position, number) in &chosen {
            let mut own = Vec::new();
            records(read.at(position), &mut |write| own.push(write()));
            if descending {
                own.reverse();
            }
            let own = own.into_iter().skip(taken_of(position)).take(end - number);
            page.extend(own.skip(skip.saturating_sub(number)));
        }
        let block = |position: Position| {
            (position.0, read.at(position).heading().hash.as_deref().unwrap_or_default())
        };
        let ends = chosen.first().zip(chosen.last()).filter(|_| seen > end || !is_over);
        let cursor = ends.map(|(first, &(last, number))| {
            paging.next([block(first.0), block(last)], last.1, taken_of(last) + end - number)
        });
        let total = Total { value: seen.min(goal), relation: if is_over { "eq" } else { "gte" } };
        Ok(Page { records: page, total, cursor })
    }
}
