//! `slotflow verify`: audits the store, and changes nothing. A server may be running on it.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::ensure;
use slotflow_chain::{Filter, Slot, SlotSet, describe};
use slotflow_query::Catalog;
use slotflow_query::audit::{self, Audit, Fault};
use slotflow_sinks::parquet::{Manifest, ParquetStore};
use slotflow_sinks::{Committed, Contents};

use crate::config::{Config, StoreConfig};
use crate::server::say;
use crate::storage::QueryThreads;
use crate::{Plugins, verify_views};

/// How many faults or gaps are shown. The rest are only counted.
const SHOWN: usize = 50;

pub struct Findings {
    audit: Audit,
    /// The runs of the index that are damaged, and how.
    pub damaged_runs: Vec<(PathBuf, String)>,
    pub gaps: Vec<(Slot, Slot)>,
    pub store: Arc<Committed>,
}

pub async fn run(mut config: Config, plugins: Plugins) -> anyhow::Result<()> {
    let store = config.take_store()?;
    let findings = examine(&store, &config.filter).await?;
    findings.print();
    let faults = findings.faults();
    ensure!(
        faults == 0,
        "the store has {}: `slotflow repair` fetches what is damaged again",
        count(faults as u64, "fault")
    );
    ensure!(
        verify_views::run(&store, &config, plugins).await? == 0,
        "to have views filled again, stop the server and delete the folder `views` in the store's"
    );
    Ok(())
}

pub async fn examine(config: &StoreConfig, filter: &Filter) -> anyhow::Result<Findings> {
    let store = Arc::new(config.inspect().await?);
    let (coverage, threads) = (store.coverage.clone(), QueryThreads::new()?);
    let engine = threads.engine(
        Catalog::new(
            Committed::clone(&store),
            Vec::new(),
            filter,
            Default::default(),
            Arc::default(),
        )
        .0,
    )?;
    let gaps = coverage.extent(filter).gaps();
    let mut findings = Findings { audit: Audit::default(), damaged_runs: Vec::new(), gaps, store };
    tokio::task::block_in_place(|| findings.check_files(config))?;

    // Rows in a damaged file cannot be read, and have been found out already.
    let unreadable = findings.store.contents.discarded_with(&findings.damaged_slots());
    for window in audit::windows(&coverage) {
        for (first, last) in unreadable.missing(window) {
            while let Err(error) =
                findings.audit.check(&engine, &findings.store, &(first..=last)).await
            {
                // The server may have compacted a file away.
                let latest = config.inspect().await?;
                ensure!(latest.commits != findings.store.commits, anyhow::Error::from(error));
                findings.store = Arc::new(latest);
            }
        }
    }
    let mut readable = coverage;
    unreadable.intervals().for_each(|(first, last)| readable.remove(None, first..=last));
    let kept_from = config.inspect().await?.coverage.kept_from();
    findings.audit.finish(&readable, kept_from);
    Ok(findings)
}

impl Findings {
    fn check_files(&mut self, config: &StoreConfig) -> anyhow::Result<()> {
        let Contents::Parquet(manifest) = &self.store.contents else { return Ok(()) };
        for file in manifest.files() {
            let Err(error) = file.copy_checked(std::io::sink()) else { continue };
            if error.cause().kind() == ErrorKind::NotFound {
                let latest = ParquetStore::inspect(&config.path)?.map(|store| store.contents);
                let is_listed =
                    |latest: &Manifest| latest.files().any(|other| other.path == file.path);
                if matches!(latest, Some(Contents::Parquet(latest)) if !is_listed(&latest)) {
                    continue;
                }
            }
            // Only a file that is wrong or gone is damage. One that may not be read is not.
            ensure!(
                matches!(error.cause().kind(), ErrorKind::NotFound | ErrorKind::InvalidData),
                describe(&error)
            );
            let what = format!("{}: {}", file.path.display(), error.cause());
            match manifest
                .segments
                .iter()
                .find(|segment| segment.files.values().any(|own| Arc::ptr_eq(own, file)))
            {
                Some(segment) => self
                    .audit
                    .faults
                    .push(Fault { slots: segment.first_slot..=segment.last_slot, what }),
                None => self.damaged_runs.push((file.path.clone(), what)),
            }
        }
        Ok(())
    }

    pub fn damaged_slots(&self) -> SlotSet {
        self.audit
            .faults
            .iter()
            .map(|fault| fault.slots.clone().into_inner())
            .collect::<Vec<_>>()
            .into()
    }

    pub fn faults(&self) -> usize {
        self.audit.faults.len() + self.damaged_runs.len()
    }

    pub fn print(&self) {
        let faults =
            self.audit.faults.iter().map(|Fault { slots, what }| {
                format!("{}: {what}", span(slots.clone().into_inner()))
            });
        list(
            "FAULT",
            faults.chain(self.damaged_runs.iter().map(|(_, what)| what.clone())).collect(),
        );
        list("gap", self.gaps.iter().copied().map(span).collect());
        let coverage = &self.store.coverage;
        let range = coverage
            .first()
            .zip(coverage.last())
            .map_or(String::new(), |slots| format!(" in {}", span(slots)));
        say(&format!(
            "checked {} and {}{range}: {}, {}",
            count(self.audit.blocks, "block"),
            count(self.audit.rows, "row"),
            count(self.faults() as u64, "fault"),
            count(self.gaps.len() as u64, "gap"),
        ));
    }
}

pub fn list(label: &str, lines: Vec<String>) {
    let more = lines.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    lines.into_iter().take(SHOWN).chain(more).for_each(|line| say(&format!("{label:8}{line}")));
}

pub fn span((first, last): (Slot, Slot)) -> String {
    if first == last { format!("slot {first}") } else { format!("slots {first} to {last}") }
}

pub fn count(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}
