//! `get_transaction` and `check_transaction`.

use std::sync::Arc;

use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use slotflow_chain::mentions::Position;
use slotflow_chain::rows::Row;
use slotflow_chain::tables::Table;
use slotflow_chain::{Block, BlockHeader, Commitment, Omitted, Slot, base58};
use slotflow_operators::live::Sighting;
use slotflow_operators::rows::RowBuilder;
use slotflow_query::lookup::{Columns, Stored, Transactions, Walk};
use utoipa::IntoParams;
use warp::reply::Response;

use super::action::{self, Actions, json_in, signatures};
use super::call::{Call, Problem, signature};
use super::values::{exact, timestamp};
use super::{Level, deltas};

const WHOLE: Columns = &[
    (Table::Instructions, action::INSTRUCTIONS),
    (Table::TokenBalances, deltas::TOKEN_BALANCES),
    (Table::Logs, &["ordinal", "kind", "message"]),
    (Table::Transfers, action::TRANSFERS),
    (Table::Balances, deltas::BALANCES),
    (Table::Transactions, action::TRANSACTIONS),
    (Table::Blocks, &[]),
];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// The transaction's first signature
    id: String,
    /// Changes nothing
    #[serde(rename = "block_hint")]
    _block_hint: Option<Slot>,
}

enum Fate {
    Found(Transactions, Position),
    Forked(Slot),
    Unknown,
}

impl Call {
    /// Takes the signature, and finds what became of it.
    async fn fate(&mut self, columns: Columns) -> Result<(String, Fate), Problem> {
        let id = signature("id", self.take_last::<Asked>()?.id)?;
        let mut walk = Walk::new([&id[..]], (0, 0)..=(Slot::MAX, u32::MAX), true);
        while let Some((position, _)) = self.lookup.leads(&mut walk, 1).await?.pop() {
            let read = self.lookup.read([position].into_iter(), columns).await?;
            if read.at(position).own().and_then(|own| own.text("signature")) == Some(&id) {
                return Ok((id, Fate::Found(read, position)));
            }
        }
        let (bytes, confirmed) = (base58::decode_signature(&id), self.lookup.snapshot.settled[1]);
        let fate = match bytes.and_then(|bytes| self.services.sightings.find(&bytes, confirmed)) {
            Some(Sighting::Processed(slot, header, transaction))
                if self.commitment == Commitment::Processed =>
            {
                let header = header
                    .unwrap_or_else(|| Arc::new(BlockHeader { slot, ..BlockHeader::default() }));
                let (position, filter) = ((slot, transaction.index), self.services.filter.clone());
                let block = Block {
                    header,
                    transactions: vec![transaction],
                    omitted: Omitted { filter, ..Omitted::default() },
                };
                let rows = RowBuilder::default().build(&block, &self.services.decoders.current());
                let read = Transactions::of_block(&block.header, &rows);
                if read.at(position).own().is_some() {
                    Fate::Found(read, position)
                } else {
                    Fate::Unknown
                }
            }
            Some(Sighting::Forked(slot)) => Fate::Forked(slot),
            _ => Fate::Unknown,
        };
        Ok((id, fate))
    }

    /// What both routes say.
    fn summary(&self, fate: &Fate) -> Value {
        let stored = match fate {
            Fate::Found(read, position) => read.at(*position),
            Fate::Forked(slot) => return json!({"status": "forked", "block_num": slot}),
            Fate::Unknown => return json!({"status": "unknown"}),
        };
        let (own, slot, heading) = (stored.own(), stored.position.0, stored.heading());
        let commitment = match self.lookup.snapshot.settled.map(|head| Some(slot) <= head) {
            [true, _] => Commitment::Finalized,
            [_, true] => Commitment::Confirmed,
            _ => Commitment::Processed,
        };
        let success = own.and_then(|own| own.flag("success"));
        json!({
            "status": if success == Some(false) { "failed" } else { "executed" }, "commitment": commitment,
            "block_num": slot, "block_id": heading.hash, "timestamp": timestamp(heading.time),
            "success": success, "error": own.and_then(|own| json_in(own, "error")), "signatures": own.map(signatures),
        })
    }
}

/// A transaction's actions, logs and changes of balances, from the moment that it is processed
#[utoipa::path(get, path = "/v2/history/get_transaction", params(Asked, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_transaction(mut call: Call) -> Result<Response, Problem> {
    let (id, fate) = call.fate(WHOLE).await?;
    let mut reply = call.summary(&fate);
    let mut add = |name: &str, value: Value| reply[name] = value;
    add("trx_id", id.into());
    add("executed", matches!(fate, Fate::Found(..)).into());
    add("lib", call.lib().unwrap_or(0).into());
    add("cached_lib", false.into());
    if let Fate::Found(read, position) = &fate {
        let stored: Stored<'_> = read.at(*position);
        let (actions, own) = (Actions::new(stored, call.directory()), stored.own());
        let line = |row: Row<'_>| json!({"action_ordinal": row.u32("ordinal").map(|it| it + 1), "kind": row.text("kind"), "message": row.text("message")});
        add("fee", json!(own.and_then(|own| own.u64("fee")).map(exact)));
        add("fee_payer", json!(own.and_then(|own| own.text("fee_payer"))));
        add("cpu_usage_us", json!(own.and_then(|own| own.u64("compute_units"))));
        add("malformed", json!(own.and_then(|own| own.text("malformed"))));
        add(
            "actions",
            json!(
                actions.instructions().map(|it| actions.action(it).with_notified()).collect_vec()
            ),
        );
        add("logs", stored.rows(Table::Logs).map(line).collect());
        add("deltas", json!(deltas::deltas(stored).collect_vec()));
    }
    call.reply(reply).await
}

/// Whether a transaction was executed, failed, is only in a fork that died, or is unknown
#[utoipa::path(get, path = "/v2/history/check_transaction", params(Asked, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn check_transaction(mut call: Call) -> Result<Response, Problem> {
    let (id, fate) = call.fate(action::SHOWN).await?;
    let mut reply = call.summary(&fate);
    reply["id"] = id.into();
    if let Fate::Found(read, position) = &fate {
        let actions = Actions::new(read.at(*position), call.directory());
        reply["root_action"] =
            json!(actions.instructions().next().map(|first| actions.action(first).act));
    }
    call.reply(reply).await
}
