//! `slotflow check`: tries each source, each IDL, the views and the store, and changes nothing.

use std::path::Path;

use anyhow::{Context, ensure};
use slotflow_chain::describe;
use slotflow_operators::decode::Idl;
use slotflow_sinks::clickhouse::ClickHouseStore;
use slotflow_sinks::parquet::ParquetStore;

use crate::config::{Config, StoreConfig};
use crate::idls::Idls;
use crate::server::say;
use crate::storage::QueryThreads;

pub async fn run(config: Config) -> anyhow::Result<()> {
    say("ok      the config is valid");
    let mut failures = 0;
    let mut report = |what: &str, outcome: Result<String, String>| {
        failures += usize::from(outcome.is_err());
        say(&outcome.map_or_else(
            |why| format!("FAILED  {what}: {why}"),
            |found| format!("ok      {what}: {found}"),
        ));
    };
    for (name, source) in &config.sources {
        report(&format!("source {name}"), source.check(&config.filter).await);
    }
    for (file, outcome) in Idls::read(config.idls).outcomes() {
        let names =
            |idls: Vec<Idl>| idls.into_iter().map(|idl| idl.name).collect::<Vec<_>>().join(", ");
        report(&format!("IDL {file}"), outcome.map(names));
    }
    if let Some(settings) = config.store {
        report("store", store(settings).await.map_err(|error| describe(error.as_ref())));
        let threads = QueryThreads::new()?;
        let views = threads.define(config.views.fixed, config.filter.keep.clone()).await?;
        let names = views.map(|views| views.into_keys().collect::<Vec<_>>().join(", "));
        report("views", names.map_err(|error| error.to_string()));
    }
    if let Some(redis) = config.serving.redis {
        report(
            "redis",
            redis.check().await.map(|()| "it can be used".into()).map_err(|it| it.to_string()),
        );
    }
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}

async fn store(StoreConfig { path, clickhouse, .. }: StoreConfig) -> anyhow::Result<String> {
    let absolute = std::path::absolute(&path)?;
    let nearest = absolute.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
    tempfile::tempfile_in(nearest)
        .with_context(|| format!("cannot write in {}", nearest.display()))?;
    match clickhouse {
        Some(settings) => {
            let found = format!("the ClickHouse database {} can be used", settings.database);
            Ok(ClickHouseStore::check(settings).await.map(|()| found)?)
        }
        None => Ok(ParquetStore::inspect(&path)
            .map(|_| format!("Parquet can be kept in {}", path.display()))?),
    }
}
