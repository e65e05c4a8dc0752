//! What some blocks add to a view's leaves. It does not depend on what came before them.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::compute::{concat_batches, max, min};
use arrow::datatypes::TimestampMillisecondType;
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_operators::groups::{Bytes, State};
use slotflow_query::views::{Failures, Part, Tables, View};

use super::Fault;

type Groups = Vec<(Bytes, State)>;

#[derive(Default)]
pub(crate) struct Partial {
    /// By the position of their leaf.
    pub(super) groups: Vec<(usize, Groups, Failures)>,
    /// The highest block time, in Unix milliseconds.
    pub(super) time: Option<i64>,
    /// The lowest.
    pub(super) earliest: Option<i64>,
}

impl Partial {
    /// There must be at least one.
    pub(super) fn of_blocks(view: &View, blocks: &[&Arc<BlockRows>]) -> Result<Self, Fault> {
        let read = view.reads.iter().map(|(&table, columns)| {
            let each = blocks.iter().map(|rows| rows[table].project(columns));
            let each = each.collect::<Result<Vec<_>, _>>()?;
            Ok((table, concat_batches(&each[0].schema(), &each)?))
        });
        let mut partial = Self::new(view, &read.collect::<Result<_, Fault>>()?)?;
        // What is added to a block comes without the block's time.
        if blocks.iter().any(|rows| !rows.is_whole()) {
            partial.earliest = Some(i64::MIN);
        }
        Ok(partial)
    }

    pub(super) fn new(view: &View, tables: &Tables) -> Result<Self, Fault> {
        let times = tables[&Table::Blocks].column(1).as_primitive::<TimestampMillisecondType>();
        let mut partial = Self { time: max(times), earliest: min(times), ..Self::default() };
        for (position, part) in view.parts.iter().enumerate() {
            if let Part::Leaf { inputs, reducer, .. } = part {
                let mut failures = Failures::default();
                let rows = view.rows_of_blocks(inputs, tables, &mut failures)?;
                partial.groups.push((position, reducer.reduce(&rows)?, failures));
            }
        }
        Ok(partial)
    }

    /// The groups that a view has before any block.
    pub(super) fn first(view: &View) -> Self {
        let total = |(position, part): (usize, &Part)| match part {
            Part::Leaf { reducer, .. } if reducer.is_total() => {
                Some((position, vec![(Bytes::default(), reducer.empty())], Failures::default()))
            }
            _ => None,
        };
        Self {
            groups: view.parts.iter().enumerate().filter_map(total).collect(),
            ..Self::default()
        }
    }
}
