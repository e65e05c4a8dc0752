//! Results of any size, as a stream that is worked out no faster than it is read.

mod parameters;
mod parts;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::LogicalPlan;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use slotflow_chain::Commitment;
use slotflow_chain::rows::conform;
use slotflow_chain::tables::Table;
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use self::parameters::Parameter;
pub use self::parts::Part;
pub(crate) use self::parts::{confined, held, only_scan};
use crate::dialect::{check_length, plan_statement};
use crate::engine::{TIME_LIMIT, for_clients};
use crate::planner::{CATALOG, TABLES, VIEWS};
use crate::scan::Bounds;
use crate::{Answer, Engine, QueryError, Running, Snapshot, derived, types};

const BATCHES_AHEAD: usize = 2;
const LARGEST_BATCH: usize = 128 << 20;
/// How long a scan waits for its reader at a time. Any other query holds memory, so this is in all.
const PATIENCE: Duration = Duration::from_secs(300);

/// The catalog of SQL, and its schemas of tables and of views.
pub const NAMES: (&str, [&str; 2]) = (CATALOG, [TABLES, VIEWS]);

/// A query, or a part of one.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Pull {
    pub sql: String,
    #[serde(default)]
    pub parameters: Vec<Parameter>,
    #[serde(default)]
    pub commitment: Commitment,
    pub part: Option<Part>,
}

/// The rows of a pull. Dropping it stops the query.
pub type Batches = BoxStream<'static, Result<RecordBatch, QueryError>>;

fn heading(snapshot: &Snapshot, schema: SchemaRef, bounds: &[Bounds]) -> Answer {
    let (slot, first, gaps) =
        (snapshot.extent.last(), snapshot.extent.first(), snapshot.gaps_within(bounds));
    Answer { slot, first, gaps, schema, batches: Vec::new(), cursor: None }
}

impl Engine {
    /// The schema and the name of all that SQL can read.
    pub fn tables(&self) -> Vec<(&'static str, String)> {
        let keep = &self.catalog().keep;
        let stored = Table::ALL.into_iter().filter(|&table| keep.has(table)).map(Table::name);
        let tables =
            stored.chain(derived::all(keep).map(|it| it.0)).map(|name| (TABLES, name.into()));
        tables.chain(self.catalog().views().keys().map(|name| (VIEWS, name.clone()))).collect()
    }

    /// A query's plan, the same optimized, its columns, and the number of its parameters.
    pub(crate) async fn prepared(
        &self,
        sql: &str,
        values: Option<&[Parameter]>,
    ) -> Result<([LogicalPlan; 2], SchemaRef, usize)> {
        check_length(sql)?;
        let state = self.planner.context.state();
        let mut statement = state.sql_to_statement(sql, &Default::default())?;
        let count = parameters::bind(&mut statement, values)?;
        let plan = plan_statement(&state, statement).await?;
        let optimized = state.optimize(&plan)?;
        let schema = for_clients(plan.schema(), optimized.schema().as_arrow());
        Ok(([plan, optimized], schema.into(), count))
    }

    /// The columns of a query while its parameters are null, and their number.
    pub fn prepare(self: &Arc<Self>, sql: String) -> Running<(SchemaRef, usize)> {
        let engine = self.clone();
        self.limited(async move {
            let (_, schema, count) = engine.prepared(&sql, None).await?;
            Ok((schema, count))
        })
    }

    /// What a query would give but for its rows, and its parts. Without any, it is read whole.
    pub fn split(self: &Arc<Self>, pull: Pull) -> Running<(Answer, Vec<Part>)> {
        let engine = self.clone();
        self.limited(async move {
            let ([plan, optimized], schema, _) =
                engine.prepared(&pull.sql, Some(&pull.parameters)).await?;
            let snapshot = Arc::new(engine.catalog().snapshot(pull.commitment));
            let Some((scan, table)) = only_scan(&plan) else {
                return Ok((heading(&snapshot, schema, &[]), Vec::new()));
            };
            let bounds = Bounds::of(table, &only_scan(&optimized).map_or(scan, |it| it.0).filters);
            let parts = engine.parts(&snapshot, table, &bounds.slots).await?;
            Ok((heading(&snapshot, schema, &[bounds]), parts))
        })
    }

    /// What a query gives but for its rows, and those. Each batch has the time that a query has.
    pub fn pull(self: &Arc<Self>, pull: Pull) -> Running<(Answer, Batches)> {
        let engine = self.clone();
        self.limited(async move {
            let ([mut plan, _], schema, _) =
                engine.prepared(&pull.sql, Some(&pull.parameters)).await?;
            let reading = engine.reading(&plan, pull.commitment, Duration::ZERO).await?;
            let (snapshot, is_scan) = (&reading.snapshot, only_scan(&plan).is_some());
            if let Some(part) = &pull.part {
                plan = engine.confined(plan, snapshot, part).await?;
            }
            let rows = engine.planner.execute(plan, &reading).await?;
            let mut answer = heading(snapshot, schema.clone(), &reading.bounds.lock());
            answer.slot = pull.part.map(|part| part.head).or(answer.slot);

            // The work starts when this is first read, and a failure ends it.
            let (sender, mut batches) = mpsc::channel(BATCHES_AHEAD);
            let outcome = stream::once(engine.spawn(send(rows, schema, sender, is_scan)));
            let failure = outcome.filter_map(async |outcome| outcome.err().map(Err));
            let batches = stream::poll_fn(move |context| batches.poll_recv(context)).map(Ok);
            Ok((answer, stream::select(batches, failure).boxed()))
        })
    }
}

async fn send(
    mut rows: SendableRecordBatchStream,
    schema: SchemaRef,
    sender: mpsc::Sender<RecordBatch>,
    is_scan: bool,
) -> Result<(), QueryError> {
    let mut patience = PATIENCE;
    while let Some(batch) =
        timeout(TIME_LIMIT, rows.try_next()).await.map_err(|_| QueryError::TimedOut)??
    {
        let (batch, start) = (conform(&batch, &schema)?, Instant::now());
        if types::size_of(&batch) > LARGEST_BATCH {
            return Err(QueryError::OutOfMemory);
        }
        timeout(patience, sender.send(batch))
            .await
            .ok()
            .and_then(Result::ok)
            .ok_or(QueryError::TimedOut)?;
        if !is_scan {
            patience = patience.saturating_sub(start.elapsed());
        }
    }
    Ok(())
}
