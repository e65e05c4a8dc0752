//! A query that only picks rows of one table can be read in parts. A part names its slots and the
//! history that they are in, so the server keeps nothing for it, and any replica can give it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, Result};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, Volatility, lit};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use slotflow_chain::mentions::key_of;
use slotflow_chain::rows::Row;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, SlotSet};

use crate::scan::TableAt;
use crate::{Engine, QueryError, Snapshot};

const MOST_PARTS: u64 = 8;
const SLOTS_IN_A_PART: u64 = 1000;

/// See the module's documentation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    slots: RangeInclusive<Slot>,
    /// Those of them that have no rows, because they are gaps or were deleted.
    missing: Vec<(Slot, Slot)>,
    pub(super) head: Slot,
    /// Of the head's hash, and of how the table was decoded.
    digest: u64,
}

/// The scan of a plan that only picks rows of one table, and would pick the same at any time.
pub(crate) fn only_scan(plan: &LogicalPlan) -> Option<(&TableScan, Table)> {
    let varies = |expr: &Expr| {
        Ok(match expr {
            Expr::ScalarFunction(call) => call.func.signature().volatility != Volatility::Immutable,
            Expr::Exists(_)
            | Expr::InSubquery(_)
            | Expr::ScalarSubquery(_)
            | Expr::SetComparison(_) => true,
            _ => false,
        })
    };
    match plan {
        _ if plan.expressions().iter().any(|expr| expr.exists(varies).unwrap_or(true)) => None,
        LogicalPlan::TableScan(scan) => Some((scan, TableAt::of(scan)?.table)),
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            only_scan(plan.inputs()[0])
        }
        _ => None,
    }
}

/// The slots that are neither gaps nor deleted.
pub(crate) fn held(snapshot: &Snapshot) -> SlotSet {
    let mut held = snapshot.extent.covered().clone();
    if let Some(last) = snapshot.extent.first().and_then(|first| first.checked_sub(1)) {
        held.remove(0..=last);
    }
    held
}

/// The same plan, in which each table has only some slots.
pub(crate) fn confined(plan: LogicalPlan, slots: &SlotSet) -> Result<LogicalPlan> {
    let confine = |node: LogicalPlan| {
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        if TableAt::of(scan).is_none() {
            return Ok(Transformed::no(node));
        }
        let slot = Expr::Column(Column::new(Some(scan.table_name.clone()), "slot"));
        let outside = |(first, last): (Slot, Slot)| {
            slot.clone().lt(lit(first)).or(slot.clone().gt(lit(last)))
        };
        let from = slots
            .first()
            .map_or(Some(lit(false)), |first| (first > 0).then(|| slot.clone().gt_eq(lit(first))));
        let to =
            slots.last().filter(|&last| last < Slot::MAX).map(|last| slot.clone().lt_eq(lit(last)));
        let holes = slots.holes().into_iter().map(outside);
        let Some(filter) = holes.chain(from).chain(to).tree_reduce(Expr::and) else {
            return Ok(Transformed::no(node));
        };
        LogicalPlanBuilder::from(node).filter(filter)?.build().map(Transformed::yes)
    };
    Ok(plan.transform_up_with_subqueries(confine)?.data)
}

impl Engine {
    async fn digest(
        &self,
        snapshot: &Arc<Snapshot>,
        table: Table,
        head: Slot,
    ) -> Result<u64, QueryError> {
        let rows = self
            .run_internal(
                format!("SELECT blockhash FROM blocks WHERE slot = {head}"),
                snapshot.clone(),
            )
            .await?;
        let hash = rows.iter().flat_map(Row::all).find_map(|row| row.text("blockhash"));
        let decoders = self.catalog().decoders.current().version;
        let decoding =
            table.is_decoded().then(|| (decoders, snapshot.committed.contents.decoding(decoders)));
        Ok(key_of(&format!("{hash:?} {decoding:?}")))
    }

    /// At least one, unless there are no blocks.
    pub(super) async fn parts(
        &self,
        snapshot: &Arc<Snapshot>,
        table: Table,
        wanted: &RangeInclusive<Slot>,
    ) -> Result<Vec<Part>, QueryError> {
        let Some((first, head)) = snapshot.extent.first().zip(snapshot.extent.last()) else {
            return Ok(Vec::new());
        };
        let first = first.max(*wanted.start()).min(head);
        let last = head.min(*wanted.end()).max(first);
        let (size, digest) = (
            ((last - first) / MOST_PARTS + 1).max(SLOTS_IN_A_PART),
            self.digest(snapshot, table, head).await?,
        );
        let part = |start: Slot| {
            let slots = start..=last.min(start.saturating_add(size - 1));
            Part { missing: held(snapshot).missing(slots.clone()), slots, head, digest }
        };
        Ok((first..=last).step_by(size as usize).map(part).collect())
    }

    /// The plan of a part, if its rows would still go with those of the others.
    pub(super) async fn confined(
        &self,
        plan: LogicalPlan,
        snapshot: &Arc<Snapshot>,
        part: &Part,
    ) -> Result<LogicalPlan, QueryError> {
        let (Part { slots, .. }, (_, table)) = (part, only_scan(&plan).ok_or(QueryError::Moved)?);
        if snapshot.extent.last() < Some(part.head) {
            return Err(QueryError::Behind(part.head));
        } else if held(snapshot).missing(slots.clone()) != part.missing
            || self.digest(snapshot, table, part.head).await? != part.digest
        {
            return Err(QueryError::Moved);
        }
        Ok(confined(plan, &vec![slots.clone().into_inner()].into())?)
    }
}
