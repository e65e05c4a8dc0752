//! `slotflow redecode`: has a stopped server's store decoded again, as a running one does when asked.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use slotflow_chain::Slot;
use slotflow_dataflow::history::{Progress, Stage};
use slotflow_sinks::Retention;

use crate::Plugins;
use crate::config::{Config, StoreConfig};
use crate::idls::Idls;
use crate::server::{say, stop_on_signal};
use crate::storage::{Extensions, Storage};
use crate::verify::count;

const POLL: Duration = Duration::from_millis(100);

pub async fn run(
    mut config: Config,
    first: Option<Slot>,
    last: Option<Slot>,
    plugins: Plugins,
) -> anyhow::Result<()> {
    ensure!(last.is_none() || first <= last, "--to is below --from");
    let store = StoreConfig { retention: Retention::default(), ..config.take_store()? };
    store.inspect().await?;
    let idls = Idls::read_all(config.idls)?;
    let opened =
        store.open().await.context("stop the server, or ask it with POST /admin/redecode")?;
    let extensions = Extensions::new(plugins);
    idls.apply(&extensions.decoders);
    let Storage { history, redecoding, keeper, queries: _queries, .. } =
        opened.start(&config.filter, config.workers, config.views, extensions).await?;

    redecoding.request(first, last);
    let stop = stop_on_signal()?;
    let is_running =
        |progress: &Progress| matches!(progress.state, Stage::Waiting | Stage::Running);
    while let Some(progress) = redecoding.progress().filter(is_running)
        && !stop.is_cancelled()
        && !keeper.is_finished()
    {
        if std::io::stderr().is_terminal() {
            _ = write!(std::io::stderr(), "{}\r", count(progress.blocks, "block"));
        }
        tokio::time::sleep(POLL).await;
    }
    drop(history);
    keeper.await??;

    let progress = redecoding.progress().context("it was asked for")?;
    if progress.state != Stage::Done {
        let why = progress.error.unwrap_or("it was stopped".into());
        bail!("{why}: go on with --from {}", progress.reached.or(first).unwrap_or(0));
    }
    let files = count(idls.outcomes().count() as u64, "IDL file");
    say(&format!("decoded {} again, with {files}", count(progress.blocks, "block")));
    for table in progress.unchanged_tables {
        say(&format!(
            "`{}` is as it was wherever a table that it is made from was not kept",
            table.name()
        ));
    }
    Ok(())
}
