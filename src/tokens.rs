//! Asks an RPC source for the supply and the names of the tokens that go by, and saves the answers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotflow_chain::{base58, describe};
use slotflow_operators::mints::{MintFacts, metadata_address};
use slotflow_query::Directory;
use slotflow_sinks::{read_json, write_json};
use slotflow_sources::rpc::Accounts;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

const FILE: &str = "tokens.json";
/// Providers charge for each call.
const BETWEEN_CALLS: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(600);
const SAVE_EVERY: Duration = Duration::from_secs(300);

/// The config's symbols, by mint, with the answers that were saved in the store's folder.
pub fn directory(listed: BTreeMap<String, String>, folder: &Path) -> Arc<Directory> {
    let saved =
        read_json(&folder.join(FILE)).inspect_err(|error| tracing::warn!("{}", describe(error)));
    Directory::new(listed, saved.ok().flatten().unwrap_or_default()).into()
}

/// Has the directory note mints from now on, and gives the work of looking them up until `stop`.
pub fn look_up(
    directory: Arc<Directory>,
    accounts: Accounts,
    folder: PathBuf,
    stop: CancellationToken,
) -> impl Future<Output = ()> {
    directory.wanted(0);
    async move {
        let (mut pause, mut unsaved_since) = (BETWEEN_CALLS, None);
        while !stop.is_cancelled() {
            match stop.run_until_cancelled(ask(&directory, &accounts)).await {
                Some(Ok(has_learned)) => {
                    unsaved_since = unsaved_since.or(has_learned.then(Instant::now));
                    pause = BETWEEN_CALLS;
                }
                Some(Err(why)) => {
                    pause = LONGEST_RETRY.min(pause * 2);
                    tracing::warn!("cannot look up tokens: {why}");
                }
                None => {}
            }
            stop.run_until_cancelled(tokio::time::sleep(pause)).await;
            if unsaved_since
                .take_if(|since| stop.is_cancelled() || since.elapsed() > SAVE_EVERY)
                .is_some()
                && let Err(error) =
                    block_in_place(|| write_json(&folder.join(FILE), &directory.answers()))
            {
                tracing::warn!("{}", describe(&error));
            }
        }
    }
}

async fn ask(directory: &Directory, accounts: &Accounts) -> Result<bool, String> {
    let wanted = directory.wanted(Accounts::MOST / 2);
    if wanted.is_empty() {
        return Ok(false);
    }
    let mints = wanted.iter().map(|text| base58::decode_address(text).unwrap_or_default());
    let addresses: Vec<_> = mints.flat_map(|mint| [mint, metadata_address(&mint)]).collect();
    let (slot, data) = accounts.read(&addresses).await?;
    let facts = data.as_chunks().0.iter().map(|[mint, metadata]| MintFacts::read(mint, metadata));
    directory.learn(slot, facts.collect());
    Ok(true)
}
