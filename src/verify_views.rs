//! The part of `slotflow verify` that compares views with their SQL, on a copy of their groups.

use std::collections::BTreeMap;

use anyhow::Context;
use slotflow_chain::describe;
use slotflow_dataflow::views::ViewControl;
use slotflow_query::views::Finding;
use slotflow_query::{Catalog, QueryError};
use slotflow_sinks::copy;
use slotflow_sinks::journal::Journal;
use tokio::task::block_in_place;

use crate::Plugins;
use crate::config::{Config, StoreConfig};
use crate::idls::Idls;
use crate::server::say;
use crate::storage::{Extensions, QueryThreads};
use crate::verify::{count, list};

/// A running server can compact a file away in the middle of one.
const ROUNDS: usize = 3;

type Findings = BTreeMap<String, Result<Finding, QueryError>>;

/// Returns how many differ.
pub async fn run(store: &StoreConfig, config: &Config, plugins: Plugins) -> anyhow::Result<u64> {
    let (extensions, mut findings) = (Extensions::new(plugins), Findings::new());
    Idls::read_all(config.idls.clone())?.apply(&extensions.decoders);
    for _ in 0..ROUNDS {
        if !compare(store, config, &extensions, &mut findings).await? {
            say(
                "views are not compared with their SQL: they count blocks that retention has deleted",
            );
            return Ok(0);
        }
        if !findings.values().any(is_unread) {
            break;
        }
    }
    let (mut faults, mut notes, mut views, mut rows) = (Vec::new(), Vec::new(), 0, 0);
    for (name, found) in findings {
        match found {
            Ok(Finding { equal, extra, lacking, rounded }) => {
                (views, rows) = (views + 1, rows + equal + extra);
                if extra + lacking > 0 {
                    let (extra, lacking) = (count(extra, "row"), count(lacking, "row"));
                    faults.push(format!(
                        "view {name}: it has {extra} that its SQL does not give, and lacks {lacking}"
                    ));
                }
                if rounded > 0 {
                    let rows = count(rounded, "row");
                    notes.push(format!("view {name}: in {rows} a sum of floats differs, as it can if its terms cancel"));
                }
            }
            Err(error @ (QueryError::OutOfMemory | QueryError::ViewFailed(_))) => {
                notes.push(format!("view {name} is not compared: {}", describe(&error)))
            }
            Err(error) => faults.push(format!("view {name}: {}", describe(&error))),
        }
    }
    let differing = faults.len() as u64;
    list("FAULT", faults);
    list("note", notes);
    let (views, rows) = (count(views, "view"), count(rows, "row"));
    say(&format!("compared {views} of {rows} with their SQL: {}", count(differing, "fault")));
    Ok(differing)
}

fn is_unread(found: &Result<Finding, QueryError>) -> bool {
    matches!(found, Err(QueryError::Store(_) | QueryError::Filling))
}

/// Adds the findings that are lacking. Returns whether history is whole enough for any.
async fn compare(
    store: &StoreConfig,
    config: &Config,
    Extensions { decoders, directory, .. }: &Extensions,
    findings: &mut Findings,
) -> anyhow::Result<bool> {
    let scratch = tempfile::Builder::new().prefix("slotflow-verify-").tempdir()?;
    block_in_place(|| copy::views_and_journal(&store.path, scratch.path()))?;
    let ((_journal, recovered), committed) =
        (Journal::open(scratch.path())?, store.inspect().await?);
    if committed.coverage.kept_from() > 0 {
        return Ok(false);
    }
    let (catalog, _) =
        Catalog::new(committed, recovered, &config.filter, decoders.clone(), directory.clone());
    let threads = QueryThreads::new()?;
    let engine = threads.engine(catalog)?;
    let (control, keeper) =
        ViewControl::start(engine.clone(), scratch.path(), config.views.clone()).await?;
    for name in engine.catalog().views().keys() {
        if findings.get(name).is_none_or(is_unread) {
            findings.insert(name.clone(), engine.check_view(name.clone()).await);
        }
    }
    control.stop();
    block_in_place(|| keeper.join()).ok().context("the views did not stop")?;
    Ok(true)
}
