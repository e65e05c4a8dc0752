//! Who created which accounts: `get_created_accounts` and `get_creator`.

use serde_json::{Value, json};
use slotflow_chain::Slot;
use slotflow_chain::rows::Row;
use slotflow_chain::tables::Table;
use slotflow_query::lookup::{Columns, Stored, Walk};
use warp::reply::Response;

use super::call::{Call, OfAccount, Period, Problem};
use super::search::{Emit, Order, Page, Search, Slice};
use super::values::{raw, timestamp};
use super::{Level, deltas};

const LIMITS: (usize, usize) = (100, 1000);
/// An account that was there before history began has any number of transactions without a creation.
const ROUNDS: [usize; 3] = [2, 48, 450];

const CALLS: (Table, &[&str]) =
    (Table::Instructions, &["program_id", "accounts", "data", "success"]);
const CREATED: Columns = &[CALLS, (Table::Transactions, &["signature"]), (Table::Blocks, &[])];
const FUNDED: Columns = &[
    CALLS,
    (Table::Transfers, &["source", "destination", "kind", "mint"]),
    (Table::Balances, deltas::BALANCES),
    (Table::Transactions, &["signature"]),
    (Table::Blocks, &[]),
];

/// When and in which transaction, besides what `record` has.
fn placed(stored: Stored<'_>, mut record: Value) -> Value {
    record["timestamp"] = timestamp(stored.heading().time).into();
    record["block_num"] = stored.position.0.into();
    record["trx_id"] = stored.own().and_then(|own| own.text("signature")).into();
    record
}

/// The accounts whose creation an account paid for
#[utoipa::path(get, path = "/v2/history/get_created_accounts", params(OfAccount, Period, Slice, Order, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_created_accounts(mut call: Call) -> Result<Response, Problem> {
    let (account, paging) = (call.take_account()?, call.take_paging(LIMITS).await?);
    call.take_period().await?;
    call.end().and(call.needs(Table::Instructions))?;
    let records = |stored: Stored<'_>, emit: Emit<'_>| {
        for [_, name] in stored.creations().filter(|[payer, _]| *payer == account) {
            emit(&|| raw(&placed(stored, json!({"name": name}))));
        }
    };
    let texts = Some(vec![account.clone()]);
    let search =
        Search { texts, is_received: true, sifted: &[CALLS], shown: CREATED, ..Search::default() };
    let Page { records, total, cursor } = call.page(&search, &paging, &records).await?;
    call.reply(json!({"total": total, "cursor": cursor, "accounts": records})).await
}

/// Who sent an account lamports when it had none.
fn funder<'a>(stored: Stored<'a>, account: &str) -> Option<&'a str> {
    stored
        .rows(Table::Balances)
        .find(|row| row.text("account") == Some(account) && row.u64("pre") == Some(0))?;
    let is_lamports_to_it = |row: &Row<'_>| {
        row.text("destination") == Some(account)
            && row.text("mint").is_none()
            && row.text("kind") != Some("token")
    };
    stored.rows(Table::Transfers).filter(is_lamports_to_it).find_map(|row| row.text("source"))
}

/// Who paid for an account's first creation in history, or else first sent it lamports when it had none
#[utoipa::path(get, path = "/v2/history/get_creator", params(OfAccount, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_creator(mut call: Call) -> Result<Response, Problem> {
    let account = call.take_account()?;
    call.end().and(call.needs(Table::Instructions))?;
    let mut walk = Walk::new([&account[..]], (0, 0)..=(Slot::MAX, u32::MAX), false);
    call.lookup.by_instructions(&mut walk);
    for most in ROUNDS {
        let leads = call.lookup.leads(&mut walk, most).await?;
        let read = call.lookup.read(leads.iter().map(|lead| lead.0), FUNDED).await?;
        let found = leads.iter().map(|lead| read.at(lead.0)).find_map(|stored| {
            let payer = stored.creations().find(|[_, new]| *new == account).map(|[payer, _]| payer);
            let creator = payer.or_else(|| funder(stored, &account))?;
            Some(placed(stored, json!({"account": account, "creator": creator})))
        });
        if let Some(found) = found {
            return call.reply(found).await;
        }
    }
    Err(call.lacks(format!("the creation of {account}")))
}
