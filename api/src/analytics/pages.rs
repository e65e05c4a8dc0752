//! Pages of records and of groups, and their cursors.
//!
//! A record's place in an order never changes, and nor does that of a group among its dimensions, so
//! their cursors hold those. A metric changes with each block, so its cursors also name the answer
//! that they came from, and later pages are of that.

use std::cmp::Ordering;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use slotflow_chain::Slot;
use slotflow_chain::mentions::key_of;
use slotflow_query::analytics::{
    Digest, Figure, Filters, Group, Grouping, Key, Metric, Question, Record, Rows, Shape,
};

use super::session::{Asker, Refusal};

/// Which page.
pub(super) struct Paging {
    pub(super) size: usize,
    /// The cursors that it is after and before.
    pub(super) between: [Option<String>; 2],
    /// It is at the end of what is between them.
    pub(super) is_backwards: bool,
}

pub(super) struct Page<T> {
    /// Each with its cursor.
    pub(super) items: Vec<(T, String)>,
    pub(super) has_previous: bool,
    pub(super) has_next: bool,
}

/// What groups are sorted by. Their dimensions then decide, in the same direction.
#[derive(Debug, Clone, Copy, Serialize)]
pub(super) enum GroupOrder {
    Dimension(usize),
    Metric(Metric),
}

#[derive(Serialize, Deserialize)]
struct GroupPlace(Option<Figure>, Vec<Key>, Option<Pin>);

/// The answer that pages are of: its version and slot, and a sum over its groups' records.
type Pin = ((Digest, Slot), u64);

/// Writes and reads the cursors of one order, and no other's.
struct Cursors(u64);

impl<T> Page<T> {
    pub(super) fn map<U>(self, change: impl Fn(T) -> U) -> Page<U> {
        let items = self.items.into_iter().map(|(item, cursor)| (change(item), cursor)).collect();
        Page { items, has_previous: self.has_previous, has_next: self.has_next }
    }
}

impl Cursors {
    fn of(order: impl std::fmt::Debug) -> Self {
        Self(key_of(&format!("{order:?}")))
    }

    fn write(&self, place: impl Serialize) -> String {
        BASE64_STANDARD.encode(serde_json::to_vec(&(self.0, place)).expect("plain data"))
    }

    fn read<T: DeserializeOwned>(&self, paging: &Paging) -> Result<[Option<T>; 2], Refusal> {
        let read = |cursor: &String| {
            let text = BASE64_STANDARD.decode(cursor).unwrap_or_default();
            let found = serde_json::from_slice::<(u64, T)>(&text).ok().filter(|it| it.0 == self.0);
            let why = "the cursor must be one that a page with the same sort and groupBy gave";
            found.map(|(_, place)| place).ok_or(Refusal::Input("pagination", why.into()))
        };
        let [after, before] = paging.between.each_ref().map(|it| it.as_ref().map(read).transpose());
        Ok([after?, before?])
    }
}

impl Asker<'_> {
    pub(super) async fn page_of_rows(
        &self,
        filters: Filters,
        mut rows: Rows,
        paging: &Paging,
    ) -> Result<Page<Record>, Refusal> {
        let (by, cursors) = (rows.by, Cursors::of(rows.by));
        (rows.between, rows.take) = (cursors.read(paging)?, paging.size + 1);
        if paging.is_backwards {
            rows.is_ascending ^= true;
            rows.between.reverse();
        }
        let outcome =
            self.ask(&Question { filters, shape: Shape::Rows(rows) }, None).await?.outcome;
        self.session.reserve(outcome.rows().iter().map(Record::bytes).sum())?;
        let item = |record: &Record| (record.clone(), cursors.write(record.place(by)));
        let mut items = outcome.rows().iter().take(paging.size).map(item).collect_vec();
        let mut has_more = paging.between.each_ref().map(Option::is_some);
        has_more[usize::from(!paging.is_backwards)] |= outcome.rows().len() > paging.size;
        if paging.is_backwards {
            items.reverse();
        }
        Ok(Page { items, has_previous: has_more[0], has_next: has_more[1] })
    }

    /// Also how many groups there are in all.
    pub(super) async fn page_of_groups(
        &self,
        (filters, mut grouping): (Filters, Grouping),
        (order, is_ascending): (GroupOrder, bool),
        paging: &Paging,
    ) -> Result<(Page<Group>, usize), Refusal> {
        let cursors = Cursors::of((&grouping.by, order));
        let [after, before] = cursors.read::<GroupPlace>(paging)?;
        let metric = if let GroupOrder::Metric(metric) = order { Some(metric) } else { None };
        grouping.metrics.extend(metric);
        let earlier = after.as_ref().or(before.as_ref()).and_then(|place| place.2);
        let question = Question { filters, shape: Shape::Groups(grouping) };
        let reply = self.ask(&question, earlier.map(|pin| pin.0)).await?;
        let of_group = |it: &Group| key_of(&format!("{:?} {}", it.keys, it.records));
        let checksum = || reply.outcome.groups().iter().map(of_group).fold(0, u64::wrapping_add);
        if earlier.is_some_and(|pin| pin.1 != checksum()) {
            let why = "history has changed under the cursor: begin again from the first page";
            return Err(Refusal::Input("pagination", why.into()));
        }

        let compare = |a: (Option<Figure>, &[Key]), b: (Option<Figure>, &[Key])| {
            let first = match order {
                GroupOrder::Dimension(at) => a.1.get(at).cmp(&b.1.get(at)),
                GroupOrder::Metric(_) => a.0.partial_cmp(&b.0).unwrap_or(Ordering::Equal),
            };
            let ascending = first.then_with(|| a.1.cmp(b.1));
            if is_ascending { ascending } else { ascending.reverse() }
        };
        let all = reply.outcome.groups().iter().map(|it| (metric.and_then(|by| it.figure(by)), it));
        let all = all.sorted_by(|a, b| compare((a.0, &a.1.keys), (b.0, &b.1.keys))).collect_vec();
        // Where the group is, since a percentile from the store is not quite that from a rollup.
        let locate = |GroupPlace(figure, keys, _): &GroupPlace, is_past: bool| {
            let is_before = |it: &(_, &Group)| compare((it.0, &it.1.keys), (*figure, keys)).is_lt();
            let found = all.iter().position(|(_, group)| group.keys == *keys);
            found.map_or_else(|| all.partition_point(is_before), |at| at + usize::from(is_past))
        };
        let mut start = after.map_or(0, |place| locate(&place, true));
        let mut end = before.map_or(all.len(), |place| locate(&place, false)).max(start);
        match paging.is_backwards {
            true => start = start.max(end.saturating_sub(paging.size)),
            false => end = end.min(start + paging.size),
        }
        self.session.reserve(all[start..end].iter().map(|(_, group)| group.bytes()).sum())?;
        let pin = earlier.or_else(|| Some(((reply.version, metric.and(reply.slot)?), checksum())));
        if pin.is_some() && earlier.is_none() && end - start < all.len() {
            self.planner()?.0.keep(&question, &reply).await;
        }
        let item = |&(figure, group): &(_, &Group)| {
            (group.clone(), cursors.write(GroupPlace(figure, group.keys.clone(), pin)))
        };
        let items = all[start..end].iter().map(item).collect();
        Ok((Page { items, has_previous: start > 0, has_next: end < all.len() }, all.len()))
    }
}
