//! `/v2/state`: balances, from the views that keep the last one of each account.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::ControlFlow;

use serde::Deserialize;
use serde_json::{Value, json};
use slotflow_chain::Slot;
use slotflow_chain::addresses::SOL_DECIMALS;
use slotflow_chain::rows::Row;
use slotflow_query::lookup::Walk;
use utoipa::IntoParams;
use warp::reply::Response;

use super::Level;
use super::call::{Call, OfAccount, Problem, address};
use super::search::{Order, Slice, bad_cursor};
use super::values::{exact, whole};

pub(super) const BY_OWNER: &str = "latest_token_balances";
pub(super) const BY_MINT: &str = "token_holders";
pub(super) const LAMPORTS: &str = "latest_balances";

/// The default and the most of `limit`.
const TOKENS: (usize, usize) = (50, 100);
const ACTIONS: (usize, usize) = (20, 200);
const HOLDERS: (usize, usize) = (50, 500);
const TOKEN_ACCOUNTS: (usize, usize) = (100, 1000);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfToken {
    /// A mint
    contract: Option<String>,
    /// In its place, a symbol from the config
    symbol: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfKey {
    /// An address
    public_key: String,
    /// Adds `permissions`
    details: Option<bool>,
}

/// The token accounts that have one owner and one mint.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Holding {
    amount: u128,
    /// Whichever of the two they are summed by.
    key: Reverse<String>,
    decimals: Option<u32>,
    slot: Option<Slot>,
}

impl Call {
    /// Visits the rows of a view until `visit` has had enough.
    async fn visit(
        &self,
        (view, filters): (&str, &[(&str, &str)]),
        mut visit: impl FnMut(Row<'_>) -> ControlFlow<()>,
    ) -> Result<(), Problem> {
        for rows in self.lookup.view(view, filters)? {
            if Row::all(&rows?).try_for_each(&mut visit).is_break() {
                break;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// The same, with the open accounts that have the same value in a column added up.
    async fn visit_holdings(
        &self,
        rows: (&str, &[(&str, &str)]),
        column: &str,
        mut visit: impl FnMut(Holding) -> ControlFlow<()>,
    ) -> Result<(), Problem> {
        let mut open: Option<Holding> = None;
        let add = |row: Row<'_>| {
            let Some(key) =
                row.text(column).filter(|_| rows.0 == BY_MINT || row.flag("is_open") == Some(true))
            else {
                return ControlFlow::Continue(());
            };
            open.take_if(|it| it.key.0 != key).map_or(ControlFlow::Continue(()), &mut visit)?;
            let new =
                || Holding { amount: 0, key: Reverse(key.into()), decimals: None, slot: None };
            let sum = open.get_or_insert_with(new);
            sum.amount += u128::from(row.u64("amount").unwrap_or(0));
            (sum.decimals, sum.slot) =
                (sum.decimals.max(row.u32("decimals")), sum.slot.max(row.u64("slot")));
            ControlFlow::Continue(())
        };
        self.visit(rows, add).await?;
        open.into_iter().for_each(|last| _ = visit(last));
        Ok(())
    }

    /// It is refused unless history mentions the address. A view can outlast that.
    async fn must_know(&self, account: &str, has_rows: bool) -> Result<(), Problem> {
        let mut walk = Walk::new([account], (0, 0)..=(Slot::MAX, u32::MAX), true);
        let is_known = has_rows || !self.lookup.leads(&mut walk, 1).await?.is_empty();
        is_known.then_some(()).ok_or_else(|| self.lacks(account))
    }

    /// A page of an owner's tokens in the order of their mints, and the cursor of the next.
    async fn tokens(
        &self,
        owner: &str,
        (limit, skip): (usize, usize),
        after: &str,
    ) -> Result<(Vec<Value>, Option<String>), Problem> {
        let mut all = Vec::new();
        let add = |holding| {
            all.push(holding);
            if all.len() > skip + limit {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        self.visit_holdings((BY_OWNER, &[("owner", owner), ("mint.gt", after)]), "mint", add)
            .await?;
        let token = |Holding { amount, key: Reverse(mint), decimals, slot }: &Holding| {
            json!({
                "symbol": self.directory().symbol_of(mint), "precision": decimals, "amount": whole(*amount, *decimals).map(|it| it.1),
                "contract": mint, "raw_amount": amount.to_string(), "updated_on": slot,
            })
        };
        let cursor = all.get(skip + limit).map(|_| all[skip + limit - 1].key.0.clone());
        Ok((all.iter().skip(skip).take(limit).map(token).collect(), cursor))
    }
}

/// An owner's balance of each token, over its open token accounts
#[utoipa::path(get, path = "/v2/state/get_tokens", params(OfAccount, Slice, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_tokens(mut call: Call) -> Result<Response, Problem> {
    let (account, slice) = (call.take_account()?, call.take_last::<Slice>()?);
    let (tokens, cursor) = call
        .tokens(&account, slice.checked(TOKENS)?, slice.cursor.as_deref().unwrap_or_default())
        .await?;
    call.must_know(&account, !tokens.is_empty()).await?;
    call.reply(json!({"account": account, "cursor": cursor, "tokens": tokens})).await
}

/// An account's lamports, tokens and latest actions
#[utoipa::path(get, path = "/v2/state/get_account", params(OfAccount, Slice, Order, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_account(mut call: Call) -> Result<Response, Problem> {
    let (account, paging) = (call.take_account()?, call.take_paging(ACTIONS).await?);
    call.end()?;
    let (mut lamports, mut slot) = (None, None);
    let note = |row: Row<'_>| {
        (lamports, slot) = (row.u64("lamports"), row.u64("slot"));
        ControlFlow::Break(())
    };
    call.visit((LAMPORTS, &[("account", &account)]), note).await?;
    let (tokens, tokens_cursor) = call.tokens(&account, (TOKENS.1, 0), "").await?;
    let page = call.actions_of(&account, &paging).await?;
    call.must_know(&account, lamports.is_some() || !tokens.is_empty() || !page.records.is_empty())
        .await?;
    let balance =
        lamports.and_then(|it| whole(it.into(), Some(SOL_DECIMALS))).map(|(text, _)| text + " SOL");
    call.reply(json!({
        "account": {"account_name": account, "lamports": lamports.map(exact), "core_liquid_balance": balance, "updated_on": slot},
        "tokens": tokens, "tokens_cursor": tokens_cursor, "links": [],
        "total_actions": page.total.value, "total": page.total, "cursor": page.cursor, "actions": page.records,
    }))
    .await
}

/// The owners of a token, from the one that has most
#[utoipa::path(get, path = "/v2/state/get_top_holders", params(OfToken, Slice, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_top_holders(mut call: Call) -> Result<Response, Problem> {
    let (OfToken { contract, symbol }, slice) = (call.take()?, call.take_last::<Slice>()?);
    let listed = symbol.map(|symbol| {
        call.directory()
            .mint_of(&symbol)
            .ok_or_else(|| Problem::invalid("symbol", "the config's `tokens` does not have it"))
    });
    let mint =
        match (contract.map(|text| address("contract", text)).transpose()?, listed.transpose()?) {
            (Some(mint), Some(listed)) if mint != listed => {
                return Err(Problem::invalid("symbol", "it is that of another mint"));
            }
            (mint, listed) => {
                mint.or(listed).ok_or_else(|| Problem::invalid("contract", "it is required"))?
            }
        };
    let (limit, skip) = slice.checked(HOLDERS)?;
    let place = |text: &String| {
        let (amount, owner) = text.split_once('.')?;
        Some((amount.parse::<u128>().ok()?, Reverse(owner.to_owned())))
    };
    let after = slice.cursor.as_ref().map(|text| place(text).ok_or_else(bad_cursor)).transpose()?;
    let mut top = BinaryHeap::new();
    let add = |holding: Holding| {
        if holding.amount > 0
            && after
                .as_ref()
                .is_none_or(|(amount, key)| (holding.amount, &holding.key) < (*amount, key))
        {
            top.push(Reverse(holding));
        }
        if top.len() > skip + limit + 1 {
            top.pop();
        }
        ControlFlow::Continue(())
    };
    call.visit_holdings((BY_MINT, &[("mint", &mint)]), "owner", add).await?;
    call.must_know(&mint, !top.is_empty()).await?;
    let (all, symbol) = (top.into_sorted_vec(), call.directory().symbol_of(&mint));
    let cursor = all
        .get(skip + limit)
        .map(|_| &all[skip + limit - 1].0)
        .map(|last| format!("{}.{}", last.amount, last.key.0));
    let holders = all.iter().skip(skip).take(limit).map(|Reverse(Holding { amount, key, decimals, slot })| {
        json!({
            "owner": key.0, "amount": whole(*amount, *decimals).map(|it| it.1), "raw_amount": amount.to_string(),
            "symbol": symbol, "updated_on": slot,
        })
    });
    let holders: Value = holders.collect();
    call.reply(json!({"contract": mint, "symbol": symbol, "cursor": cursor, "holders": holders}))
        .await
}

/// The open token accounts that an address owns
#[utoipa::path(method(get, post), path = "/v2/state/get_key_accounts", params(OfKey, Slice, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_key_accounts(mut call: Call) -> Result<Response, Problem> {
    let (OfKey { public_key, details }, slice) = (call.take()?, call.take_last::<Slice>()?);
    let (owner, (limit, skip)) =
        (address("public_key", public_key)?, slice.checked(TOKEN_ACCOUNTS)?);
    let after = slice.cursor.as_deref().unwrap_or(".").split_once('.').ok_or_else(bad_cursor)?;
    let mut all = Vec::new();
    let add = |row: Row<'_>| {
        let [mint, account] = ["mint", "account"].map(|name| row.text(name).unwrap_or_default());
        if row.flag("is_open") == Some(true) && (mint, account) > after {
            all.push((mint.to_owned(), account.to_owned(), row.u64("slot")));
        }
        if all.len() > skip + limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    call.visit((BY_OWNER, &[("owner", &owner), ("mint.gte", after.0)]), add).await?;
    call.must_know(&owner, !all.is_empty()).await?;
    let cursor = all
        .get(skip + limit)
        .map(|_| &all[skip + limit - 1])
        .map(|last| format!("{}.{}", last.0, last.1));
    let page = || all.iter().skip(skip).take(limit);
    let mut reply =
        json!({"cursor": cursor, "account_names": page().map(|it| &it.1[..]).collect::<Value>()});
    if details == Some(true) {
        let permission = |(mint, account, slot): &(String, String, _)| json!({"owner": account, "name": "owner", "contract": mint, "block_num": slot});
        reply["permissions"] = page().map(permission).collect();
    }
    call.reply(reply).await
}
