//! `get_abi_snapshot`: the IDL that decoded a program.

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use slotflow_chain::{Slot, base58, describe};
use utoipa::IntoParams;
use warp::reply::Response;

use super::Level;
use super::call::{Call, Problem, address};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// A program
    contract: String,
    /// A slot. By default it is for the next block
    block: Option<Slot>,
    /// Gives the IDL itself
    fetch: Option<bool>,
}

/// The IDL that decoded a program in a slot
#[utoipa::path(get, path = "/v2/history/get_abi_snapshot", params(Asked, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_abi_snapshot(mut call: Call) -> Result<Response, Problem> {
    let Asked { contract, block, fetch } = call.take_last()?;
    let (program, registry) = (address("contract", contract)?, call.services.decoders.current());
    let extent = &call.lookup.snapshot.extent;
    if let Some(slot) =
        block.filter(|&slot| Some(slot) < extent.first() || !extent.covered().contains(slot))
    {
        return Err(call.lacks(format!("slot {slot}")));
    }
    let used = |slot: Slot| {
        let files =
            call.services.used_idls.as_ref().map(|used| used.at(&program, slot)).transpose();
        files.map(Option::unwrap_or_default).map_err(|error| {
            tracing::warn!("{}", describe(&error));
            Problem::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the store's copy of the IDL cannot be read",
            )
        })
    };
    let stored = call.lookup.stored_slots();
    let files = match block.filter(|&slot| stored.contains(slot)) {
        Some(slot) => used(slot)?,
        // Blocks that the store does not hold yet go into it under today's IDLs.
        None => {
            let (earlier, next) =
                (used(Slot::MAX)?, stored.last().map_or(0, |last| last.saturating_add(1)));
            let since = |text: &str| earlier.iter().find(|it| it.1 == text).map_or(next, |it| it.0);
            let current = registry.files.iter().filter(|file| file.0 == program);
            current.map(|(_, _, text)| (since(text), text.to_string())).collect()
        }
    };
    let since = files.iter().map(|file| file.0).max().max(extent.first());
    let mut idls: Vec<Value> =
        files.iter().flat_map(|(_, text)| serde_json::from_str(text)).collect();
    if idls.is_empty()
        && let Some((name, calls)) =
            base58::decode_address(&program).and_then(|it| registry.built_in(&it))
    {
        let calls: Value = calls.iter().map(|name| json!({"name": name})).collect();
        idls.push(json!({"address": program, "metadata": {"name": name, "built_in": true}, "instructions": calls}));
    }
    let reply = match &idls[..] {
        [] => json!({"present": false, "error": format!("no IDL decoded {program} there")}),
        [first, others @ ..] if fetch == Some(true) => {
            json!({"block_num": since, "present": true, "abi": first, "other_versions": others})
        }
        _ => json!({"block_num": since, "present": true}),
    };
    call.reply(reply).await
}
