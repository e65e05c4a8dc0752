//! `slotflow repair`: takes out what `verify` finds damaged, and refills that and the gaps by RPC.

use std::time::Duration;

use anyhow::{Context, ensure};
use slotflow_chain::{Coverage, Slot, SlotSet};
use slotflow_dataflow::history::History;
use slotflow_sinks::{Retention, Store};
use slotflow_sources::SourceMonitor;
use slotflow_sources::ingest::{Ingest, Source};
use slotflow_sources::rpc::RpcSource;

use crate::Plugins;
use crate::config::{Config, StoreConfig};
use crate::idls::Idls;
use crate::server::{say, stop_on_signal};
use crate::storage::{Extensions, Storage};
use crate::verify::{self, count, list, span};

const POLL: Duration = Duration::from_millis(100);

pub async fn run(mut config: Config, is_dry_run: bool, plugins: Plugins) -> anyhow::Result<()> {
    let store = StoreConfig { retention: Retention::default(), ..config.take_store()? };
    let idls = Idls::read_all(std::mem::take(&mut config.idls))?;
    // The lock comes first, so that nothing changes between looking and mending.
    store.inspect().await?;
    let opened = if is_dry_run {
        None
    } else {
        Some(store.clone().open().await.context("stop the server to repair its store")?)
    };
    let findings = verify::examine(&store, &config.filter).await?;
    findings.print();

    let damaged = findings.store.contents.discarded_with(&findings.damaged_slots());
    let coverage = &findings.store.coverage;
    let mut wanted: SlotSet = findings.gaps.clone().into();
    let stored = coverage.slots();
    for (first, last) in damaged.intervals() {
        let mut committed = SlotSet::from(vec![(first, last)]);
        stored
            .missing(first..=last)
            .into_iter()
            .for_each(|(first, last)| committed.remove(first..=last));
        wanted.extend(committed.intervals());
    }
    let label = |verb: &str| if is_dry_run { format!("would {verb} ") } else { verb.into() };
    list(&label("discard"), damaged.intervals().map(span).collect());
    list(
        &label("reindex"),
        findings.damaged_runs.iter().map(|(path, _)| path.display().to_string()).collect(),
    );
    list(&label("fetch"), wanted.intervals().map(span).collect());
    if wanted.first().is_none() && findings.faults() == 0 {
        say("there is nothing to repair");
        return Ok(());
    }
    let Some(mut opened) = opened else { return Ok(()) };

    for (filter, slots) in coverage.parts().iter().map(|part| (&part.filter, &part.slots)) {
        ensure!(
            config.filter.includes(filter)
                || !damaged.intervals().any(|(first, last)| slots.overlaps(first..=last)),
            "nothing was changed: damaged slots hold more than this config keeps, so repair with one that keeps as much"
        );
    }
    let mut sources = Vec::new();
    if let Some((first, last)) = wanted.first().zip(wanted.last()) {
        for (name, source) in config.sources {
            if let Source::Rpc(mut rpc) = source {
                rpc.confine(first..=last);
                sources.push((name, Source::Rpc(rpc)));
            }
        }
        ensure!(
            !sources.is_empty(),
            "there is no RPC source to fetch from: add one to the config, or give --rpc"
        );
        for (name, source) in &sources {
            source
                .check(&config.filter)
                .await
                .map_err(anyhow::Error::msg)
                .with_context(|| format!("source {name}"))?;
        }
        for (name, source) in &sources {
            if let Source::Rpc(rpc) = source {
                let vetted = vet(rpc, coverage, &damaged).await;
                vetted.with_context(|| format!("nothing was changed: source {name}"))?;
            }
        }
    }
    if damaged.first().is_some() {
        opened.store.discard(&damaged).await?;
    }
    if let Store::Parquet(parquet) = &mut opened.store {
        let paths: Vec<_> = findings.damaged_runs.into_iter().map(|(path, _)| path).collect();
        tokio::task::block_in_place(|| parquet.reindex(&paths))?;
    }

    let extensions = Extensions::new(plugins);
    idls.apply(&extensions.decoders);
    let Storage { coverage, history, shortage, keeper, queries: _queries, .. } =
        opened.start(&config.filter, config.workers, config.views, extensions).await?;
    let ingest = Ingest::new(sources, config.filter.clone(), coverage);
    let (monitors, stop) = (ingest.monitors(), stop_on_signal()?);
    let done = async {
        while !monitors.iter().all(has_tried_all) && !stop.is_cancelled() && !keeper.is_finished() {
            tokio::time::sleep(POLL).await;
        }
    };
    ingest
        .run(done, shortage, async move |events: Vec<_>| {
            history.feed(History::select(&events)).await
        })
        .await?;
    keeper.await??;

    let held = store.inspect().await?.coverage.extent(&config.filter);
    let left: Vec<(Slot, Slot)> =
        wanted.intervals().flat_map(|(first, last)| held.covered().missing(first..=last)).collect();
    list("missing", left.iter().copied().map(span).collect());
    ensure!(left.is_empty(), "{} could not be filled", count(left.len() as u64, "gap"));
    say("the store is whole");
    Ok(())
}

/// Damaged rows are better than none, so they go only if their blocks can be had as they were.
async fn vet(rpc: &RpcSource, stored: &Coverage, damaged: &SlotSet) -> anyhow::Result<()> {
    let Some((last, hash)) = stored.last().zip(stored.head_hash()) else { return Ok(()) };
    let theirs = rpc.block_hash(last).await;
    ensure!(
        theirs.as_ref().is_none_or(|theirs| theirs == hash),
        "it has another block in slot {last}: is it of another cluster?"
    );
    if let Some(first) = damaged.first() {
        ensure!(rpc.reaches(first).await, "it does not go back to slot {first}");
        ensure!(theirs.is_some(), "it does not have the store's last block, in slot {last}");
    }
    Ok(())
}

fn has_tried_all(source: &SourceMonitor) -> bool {
    source.status().backfill.is_some_and(|backfill| backfill.caught_up.is_some())
}
