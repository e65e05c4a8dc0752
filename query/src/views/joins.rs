//! Lowers a join: within each block if it is of tables, and to a part if it is of aggregates.

use datafusion::common::{NullEquality, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Join, JoinType};
use itertools::Itertools;
use slotflow_operators::groups::Codec;

use super::branch::Pairing;
use super::compile::{Compiler, Relation, columns_of, refuse, types_of};
use super::{Origin, Part};

impl Compiler<'_> {
    pub(super) fn join(&mut self, join: &Join) -> Result<Relation> {
        let keeps_left = match (join.join_type, &join.filter) {
            _ if join.on.is_empty() => return refuse("a join without an equality"),
            (JoinType::Inner, _) => false,
            (JoinType::Left, None) => true,
            (JoinType::Left, _) => return refuse("a left join on more than equalities"),
            (other, _) => return refuse(format!("a join of the kind {other}")),
        };
        let (left_keys, right_keys): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
        let (schemas, keys) = ([join.left.schema(), join.right.schema()], join.on.len());
        let (left, mut right) = (self.relation(&join.left)?, self.relation(&join.right)?);
        let are_known = conjunction(right_keys.iter().cloned().map(Expr::is_not_null));
        if let Some(known) =
            are_known.filter(|_| join.null_equality == NullEquality::NullEqualsNothing)
        {
            right = right.filter(self.physical(&known, schemas[1])?);
        }
        let key = Codec::ascending(types_of(&left_keys, schemas[0])?)?;
        let left = self.project(left, &[left_keys, columns_of(schemas[0])].concat(), schemas[0])?;
        let right =
            self.project(right, &[right_keys, columns_of(schemas[1])].concat(), schemas[1])?;

        let all = || left.branches.iter().chain(&right.branches);
        let is_place = |at: usize| {
            all().map(|it| it.copies[at]).all_equal_value().is_ok_and(|it| it.is_some())
        };
        let rows = if all().all(|branch| branch.part().is_some()) {
            let [left_row, right_row] = schemas.map(|it| {
                Codec::ascending(types_of(&columns_of(it), it)?).map_err(Into::into) as Result<_>
            });
            let (sides, rows) = ([left.branches, right.branches], [left_row?, right_row?]);
            let part = self.add(Part::Join { sides, key, rows, keeps_left })?;
            Relation::of(Origin::Part(part), vec![None; join.schema.fields().len()], None)
        } else if all().all(|branch| branch.part().is_none()) && (0..keys).any(is_place) {
            let cutoff = match (left.cutoff()?, right.cutoff()?) {
                (cutoff, None) => cutoff,
                (None, cutoff) if !keeps_left => cutoff,
                (left, right) if left == right && !keeps_left => left,
                _ => {
                    return refuse(
                        "a window on the right of a left join, or a join of different windows",
                    );
                }
            };
            let widths = schemas.map(|schema| schema.fields().len());
            let shared = |side: &Relation, at: usize| {
                side.branches.iter().map(|it| it.copies[keys + at]).all_equal_value().ok()?
            };
            let copies = (0..widths[0])
                .map(|at| shared(&left, at))
                .chain((0..widths[1]).map(|at| shared(&right, at)))
                .collect();
            self.joins_tables = true;
            let pairing =
                Pairing { sides: [left.branches, right.branches], key, widths, keeps_left };
            Relation::of(Origin::Pairs(pairing.into()), copies, cutoff)
        } else {
            return refuse(
                "a join that would keep all history: join two tables on `slot` or `signature`, or two aggregates",
            );
        };
        match &join.filter {
            Some(filter) => Ok(rows.filter(self.physical(filter, &join.schema)?)),
            None => Ok(rows),
        }
    }
}
