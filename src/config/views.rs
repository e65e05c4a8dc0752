//! The config's `views`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use slotflow_chain::addresses::address;
use slotflow_chain::{Address, Keep};
use slotflow_operators::decode::is_dex;
use slotflow_query::views::built_in;

use super::{file, locate};

pub(super) const MEMORY: usize = 512_000_000;

/// Busy pools of SOL against USDC, on Raydium and Orca.
const REFERENCE_POOLS: [Address; 4] = [
    address("58oQChx4yWmvKdwLLZzBi4ChoCc2fqCUWBkwMihLYQo2"),
    address("3ucNos4NbumPLZNWztqGHNFFgkHeRMBQAVemeeomsUxv"),
    address("8sLbNZoA1cfnvMJLPfp98ZLAnFSYCFApfJKMbiXNLwxj"),
    address("7qbRF6YsyGuLUVs6Y1q64bdVrfe4ZcUUz1JRdoVNUJnm"),
];

/// The built-in views with the config's own, each of which is SQL, a `.sql` file or `false`.
pub(super) fn all(
    given: BTreeMap<String, file::Setting<String>>,
    keep: &Keep,
    folder: &Path,
) -> anyhow::Result<BTreeMap<String, String>> {
    let mut views = built_in(keep);
    for (name, file::Setting(text)) in given {
        if ["false", "off", "none"].contains(&&*text.to_lowercase()) {
            views.remove(&name);
        } else if text.to_lowercase().ends_with(".sql")
            && !text.to_lowercase().starts_with("select ")
        {
            let path = locate(folder, Path::new(&text));
            let bytes = std::fs::read(&path)
                .with_context(|| format!("views.{name}: cannot read {}", path.display()))?;
            views.insert(
                name,
                encoding_rs::UTF_8
                    .decode(&bytes)
                    .0
                    .replace("\r\n", "\n")
                    .replace('\r', "\n")
                    .trim()
                    .into(),
            );
        } else {
            views.insert(name, text.trim().into());
        }
    }
    Ok(views)
}

/// Someone who keeps only some DEXes still wants their candles in USD.
pub(super) fn keep_the_price_of_sol(views: &BTreeMap<String, String>, keep: &mut Keep) {
    if views.contains_key("sol_usd") && keep.accounts.iter().any(is_dex) {
        keep.accounts.extend(REFERENCE_POOLS);
    }
}
