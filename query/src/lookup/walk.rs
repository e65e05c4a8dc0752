//! Goes through the transactions that mention some addresses, from any place on the chain and in
//! either direction, at a cost that does not depend on how much history there is.

use std::ops::RangeInclusive;

use datafusion::common::Result;
use itertools::Itertools;
use slotflow_chain::Filter;
use slotflow_chain::mentions::{Key, Lead, Position, key_of};
use slotflow_chain::tables::Table;
use slotflow_sinks::Contents;

use super::Lookup;
use crate::scan::external;
use crate::{QueryError, Snapshot};

/// See the module's documentation.
#[derive(Debug, Clone)]
pub struct Walk {
    keys: Vec<Key>,
    left: Option<RangeInclusive<Position>>,
    descending: bool,
    /// It goes by the instructions that the addresses receive, and passes transactions with none.
    by_instructions: bool,
}

impl Walk {
    /// Through the transactions among some positions that may mention any of these texts.
    pub fn new<'t>(
        texts: impl IntoIterator<Item = &'t str>,
        within: RangeInclusive<Position>,
        descending: bool,
    ) -> Self {
        let keys = texts.into_iter().map(key_of).collect();
        Self { keys, left: Some(within), descending, by_instructions: false }
    }

    fn weight(&self, lead: &Lead) -> usize {
        if self.by_instructions { lead.1 as usize } else { 1 }
    }

    /// Takes leads until they weigh `most`, and says whether they do.
    fn take<E>(
        &self,
        leads: impl Iterator<Item = Result<Lead, E>>,
        most: usize,
    ) -> Result<(Vec<Lead>, bool), E> {
        let (mut taken, mut weight) = (Vec::new(), 0);
        for lead in leads.filter_ok(|lead| self.weight(lead) > 0) {
            let lead = lead?;
            weight += self.weight(&lead);
            taken.push(lead);
            if weight >= most {
                break;
            }
        }
        Ok((taken, weight >= most))
    }

    /// The part of `left` that comes no later than a position.
    fn until(&self, left: &RangeInclusive<Position>, end: Position) -> RangeInclusive<Position> {
        if self.descending { end..=*left.end() } else { *left.start()..=end }
    }

    /// The part that comes after it.
    fn past(
        &self,
        left: &RangeInclusive<Position>,
        (slot, index): Position,
    ) -> Option<RangeInclusive<Position>> {
        let number = u128::from(slot) << 32 | u128::from(index);
        let next = number.checked_add_signed(if self.descending { -1 } else { 1 })?;
        let next = ((next >> 32).try_into().ok()?, next as u32);
        Some(if self.descending { *left.start()..=next } else { next..=*left.end() })
    }
}

impl Lookup {
    /// Has a walk go by the instructions that its addresses receive, if the index has their true
    /// numbers. It does not where a table was added to blocks that were already stored.
    pub fn by_instructions(&self, walk: &mut Walk) -> bool {
        let Snapshot { keep, committed, unstored, .. } = &*self.snapshot;
        let is_alike = |filter: &Filter| {
            [Table::Instructions, Table::TokenBalances]
                .iter()
                .all(|&it| filter.keep.has(it) == keep.has(it))
        };
        walk.by_instructions = committed.coverage.filters().all(is_alike)
            && unstored.iter().all(|block| is_alike(&block.entry.filter));
        walk.by_instructions
    }

    /// The next `most` transactions of a walk, or those that have its next `most` instructions.
    /// There are none only at its end.
    pub async fn leads(&self, walk: &mut Walk, most: usize) -> Result<Vec<Lead>, QueryError> {
        let Some(left) = walk.left.take().filter(|left| !left.is_empty()) else {
            return Ok(Vec::new());
        };
        let (snapshot, descending) = (&self.snapshot, walk.descending);
        let slots = left.start().0..=left.end().0;
        let held = snapshot.held().filter(|block| slots.contains(&block.header().slot));
        let held = held
            .sorted_by_key(|it| if descending { !it.header().slot } else { it.header().slot })
            .collect_vec();
        let is_first = move |a: &Lead, b: &Lead| (a < b) != descending;
        let once = |a: Lead, b: Lead| if a.0 == b.0 { Ok(a.max(b)) } else { Err((a, b)) };
        // A block that tops up another has its slot.
        let of_slots = held.chunk_by(|a, b| a.header().slot == b.header().slot).map(|copies| {
            let mut leads = Vec::new();
            for block in copies {
                let found = block.rows()?.mentions().find(&walk.keys).into_iter();
                leads.extend(
                    found.map(|(index, received)| ((block.header().slot, index), received)),
                );
            }
            leads.retain(|lead| left.contains(&lead.0));
            leads.sort_unstable();
            if descending {
                leads.reverse();
            }
            Ok::<_, slotflow_sinks::DiskError>(leads.into_iter().coalesce(once))
        });
        let (held, is_enough) = walk.take(of_slots.flatten_ok(), most).map_err(external)?;

        let end = held.last().filter(|_| is_enough);
        let within = end.map_or(left.clone(), |lead| walk.until(&left, lead.0));
        let stored =
            snapshot.stored_leads(&Walk { left: Some(within), ..walk.clone() }, most).await?;
        let both = held.into_iter().merge_by(stored, is_first).coalesce(once);
        let (leads, is_enough) = walk.take(both.map(Ok::<_, QueryError>), most)?;
        walk.left = leads.last().filter(|_| is_enough).and_then(|lead| walk.past(&left, lead.0));
        Ok(leads)
    }
}

impl Snapshot {
    /// The same, of the store alone.
    pub(crate) async fn stored_leads(&self, walk: &Walk, most: usize) -> Result<Vec<Lead>> {
        let is_stored =
            |left: &RangeInclusive<Position>| self.is_stored(&(left.start().0..=left.end().0));
        let Some(left) = walk.left.clone().filter(is_stored) else { return Ok(Vec::new()) };
        match &self.committed.contents {
            Contents::Parquet(manifest) => {
                let leads = manifest.leads(&walk.keys, left, walk.descending).map_err(external)?;
                Ok(walk.take(leads, most).map_err(external)?.0)
            }
            Contents::ClickHouse(reader) => {
                let (limits, stored) =
                    ((most, walk.by_instructions.into()), self.committed.coverage.slots());
                let (first, last) = (stored.first().unwrap_or(0), stored.last().unwrap_or(0));
                let left = (first, 0).max(*left.start())..=(last, u32::MAX).min(*left.end());
                reader.leads(&walk.keys, left, walk.descending, limits).await.map_err(external)
            }
        }
    }
}
