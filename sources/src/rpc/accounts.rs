//! Reads accounts, for the supply and the names of tokens.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use slotflow_chain::{Address, Slot, base58, describe};

use super::client::Client;

/// Its calls count against the source's rate limit, and wait out the source's pauses.
#[derive(Clone)]
pub struct Accounts {
    pub(super) source: Arc<Client>,
    /// With pauses of its own, so that a provider which refuses these calls delays no block.
    pub(super) own: Arc<Client>,
}

#[derive(Deserialize)]
struct Reply {
    context: Context,
    value: Vec<Option<Account>>,
}

#[derive(Deserialize)]
struct Context {
    slot: Slot,
}

#[derive(Deserialize)]
struct Account {
    data: (String, String),
}

impl Accounts {
    /// The most that a node gives in one call.
    pub const MOST: usize = 100;

    /// The slot that the node answered for, and each account's data, which is empty if it has none.
    pub async fn read(&self, addresses: &[Address]) -> Result<(Slot, Vec<Vec<u8>>), String> {
        let texts: Vec<String> = addresses.iter().map(|address| base58::encode(address)).collect();
        let params = json!([texts, {"encoding": "base64", "commitment": "confirmed"}]);
        self.own.wait_turn().await;
        self.source.wait_turn().await;
        let reply = self.own.call::<Reply>("getMultipleAccounts", params).await;
        let Reply { context, value } =
            reply.map_err(|error| self.own.secrets.scrub(describe(&error)))?;
        let data = value
            .into_iter()
            .map(|account| BASE64_STANDARD.decode(account.map(|a| a.data.0).unwrap_or_default()));
        let data =
            data.collect::<Result<Vec<_>, _>>().ok().filter(|data| data.len() == addresses.len());
        Ok((context.slot, data.ok_or("the server's answer cannot be read")?))
    }
}
