//! Changes of balances: `get_deltas` and `get_table_state`.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use slotflow_chain::Slot;
use slotflow_chain::addresses::{SOL_DECIMALS, SYSTEM_TEXT};
use slotflow_chain::rows::Row;
use slotflow_chain::tables::Table;
use slotflow_query::lookup::{Columns, Stored};
use utoipa::{IntoParams, ToSchema};
use warp::reply::Response;

use super::Level;
use super::actions::LIMITS;
use super::call::{Call, Envelope, Period, Problem, address};
use super::fields::{Field, Kind, Known};
use super::search::{Emit, Order, Page, Search, Slice, Total};
use super::values::{exact, raw, timestamp};

const LAMPORTS: &str = "lamports";
const TOKENS: &str = "tokens";
const ROWS_OF_STATE: usize = 25;

pub(super) const BALANCES: &[&str] = &["account", "pre", "post"];
pub(super) const TOKEN_BALANCES: &[&str] = &[
    "account",
    "pre_mint",
    "pre_owner",
    "pre_decimals",
    "pre_amount",
    "post_mint",
    "post_owner",
    "post_decimals",
    "post_amount",
];
const SHOWN: Columns = &[
    (Table::TokenBalances, TOKEN_BALANCES),
    (Table::Balances, BALANCES),
    (Table::Transactions, &["signature", "fee_payer"]),
    (Table::Blocks, &[]),
];

const KNOWN: &Known = &[
    ("trx_id", Kind::Signature),
    ("primary_key", Kind::Mentioned),
    ("scope", Kind::Mentioned),
    ("payer", Kind::Mentioned),
    ("code", Kind::Mentioned),
    ("block_id", Kind::Blockhash),
    ("block_num", Kind::Other),
    ("timestamp", Kind::Other),
    ("table", Kind::Other),
    ("present", Kind::Other),
    ("data.pre", Kind::Other),
    ("data.post", Kind::Other),
    ("data.change", Kind::Other),
    ("data.decimals", Kind::Other),
];

#[derive(Serialize, ToSchema)]
pub(super) struct Delta<'a> {
    timestamp: Option<String>,
    block_num: Slot,
    block_id: Option<&'a str>,
    trx_id: Option<&'a str>,
    /// The mint, or the System program
    code: Option<&'a str>,
    /// The owner
    scope: Option<&'a str>,
    /// `lamports` or `tokens`
    table: &'static str,
    /// The account
    primary_key: Option<&'a str>,
    /// Who paid the transaction's fee
    payer: Option<&'a str>,
    /// 0 if the account was closed or handed over
    present: u8,
    data: Amounts,
    #[serde(skip)]
    has_changed: bool,
}

/// In base units. From 2^53 on they are strings
#[derive(Serialize, ToSchema)]
struct Amounts {
    pre: Value,
    post: Value,
    change: Value,
    decimals: Option<u32>,
}

#[derive(Serialize, ToSchema)]
struct Deltas {
    total: Total,
    /// For the next page, if there may be one
    cursor: Option<String>,
    #[schema(value_type = Vec<Delta>)]
    deltas: Vec<Box<RawValue>>,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "it only describes")]
struct Filters {
    code: Option<String>,
    scope: Option<String>,
    table: Option<String>,
    payer: Option<String>,
    present: Option<u8>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfTable {
    /// A mint, or the System program
    code: String,
    /// `tokens`, or `lamports`
    table: String,
    /// By default the last
    block_num: Option<Slot>,
    /// The `next_key` of the page before
    after_key: Option<String>,
}

/// A transaction's lamport balances, and then its token balances, changed or not.
fn balances(stored: Stored<'_>) -> impl Iterator<Item = Delta<'_>> {
    let (heading, own) = (stored.heading(), stored.own());
    let time = timestamp(heading.time);
    let delta = move |table, [pre, post]: [Option<u64>; 2], decimals| {
        let (has_changed, present) = (pre != post, post.is_some().into());
        let [pre, post] = [pre, post].map(|amount| i128::from(amount.unwrap_or(0)));
        Delta {
            timestamp: time.clone(),
            block_num: stored.position.0,
            block_id: heading.hash.as_deref(),
            trx_id: own.and_then(|own| own.text("signature")),
            code: None,
            scope: None,
            table,
            primary_key: None,
            payer: own.and_then(|own| own.text("fee_payer")),
            present,
            data: Amounts {
                pre: exact(pre),
                post: exact(post),
                change: exact(post - pre),
                decimals,
            },
            has_changed,
        }
    };
    let mut all = Vec::new();
    for row in stored.rows(Table::Balances) {
        let (account, amounts) =
            (row.text("account"), [row.u64("pre"), row.u64("post").filter(|&post| post > 0)]);
        all.push(Delta {
            code: Some(SYSTEM_TEXT),
            scope: account,
            primary_key: account,
            ..delta(LAMPORTS, amounts, Some(SOL_DECIMALS))
        });
    }
    for row in stored.rows(Table::TokenBalances) {
        let [before, after] = [["pre_mint", "pre_owner"], ["post_mint", "post_owner"]]
            .map(|names| names.map(|it| row.text(it)));
        let [pre, post] = ["pre_amount", "post_amount"].map(|name| row.u64(name));
        // An account that changes hands leaves one owner's history and enters another's.
        let sides = match before == after {
            true => vec![(after, [pre, post], "post_decimals")],
            false => {
                vec![(before, [pre, None], "pre_decimals"), (after, [None, post], "post_decimals")]
            }
        };
        for ([code, scope], amounts, decimals) in
            sides.into_iter().filter(|side| side.0[0].is_some())
        {
            all.push(Delta {
                code,
                scope,
                primary_key: row.text("account"),
                ..delta(TOKENS, amounts, row.u32(decimals))
            });
        }
    }
    all.into_iter()
}

pub(super) fn deltas(stored: Stored<'_>) -> impl Iterator<Item = Delta<'_>> {
    balances(stored).filter(|delta| delta.has_changed)
}

fn table_named(name: &str) -> Result<Table, Problem> {
    match name {
        LAMPORTS => Ok(Table::Balances),
        TOKENS => Ok(Table::TokenBalances),
        _ => Err(Problem::invalid("table", "expected `lamports` or `tokens`")),
    }
}

/// Changes of lamport and token balances
///
/// Any other parameter filters the field at that dotted path, such as `primary_key` or `data.change`.
#[utoipa::path(get, path = "/v2/history/get_deltas", params(Filters, Period, Slice, Order, Level), responses((status = 200, body = Envelope<Deltas>), Problem))]
pub(super) async fn get_deltas(mut call: Call) -> Result<Response, Problem> {
    for (name, value) in &mut call.parameters.0 {
        match (&name[..], value.parse::<bool>(), value.parse::<usize>()) {
            ("present", Ok(flag), _) => *value = u8::from(flag).to_string(),
            // Here Hyperion lowers a limit that is too high.
            ("limit", _, Ok(limit)) => *value = limit.min(LIMITS.1).to_string(),
            _ => {}
        }
    }
    let paging = call.take_paging(LIMITS).await?;
    call.take_period().await?;
    let fields = call.take_fields(KNOWN).await?;
    for name in fields.iter().filter(|it| it.path == "table").filter_map(Field::values).flatten() {
        call.needs(table_named(&name)?)?;
    }
    // Lamports change in transactions that do not mention the System program.
    let is_mentioned = |texts: &Vec<String>| texts.iter().all(|text| text != SYSTEM_TEXT);
    let texts = fields.iter().filter_map(Field::indexed).find(is_mentioned);
    let records = |stored: Stored<'_>, emit: Emit<'_>| {
        let is_wanted = |delta: &Delta<'_>| {
            let json = fields.first().map(|_| raw(delta));
            json.is_none_or(|json| fields.iter().all(|field| field.holds(json.get())))
        };
        deltas(stored).filter(is_wanted).for_each(|delta| emit(&|| raw(&delta)));
    };
    let search = Search { texts, sifted: SHOWN, shown: SHOWN, ..Search::default() };
    let Page { records: deltas, total, cursor } = call.page(&search, &paging, &records).await?;
    call.reply(Deltas { total, cursor, deltas }).await
}

/// The last balance of each account as of a slot, in the order of the accounts
#[utoipa::path(get, path = "/v2/history/get_table_state", params(OfTable, Level), responses((status = 200, body = Object), Problem))]
pub(super) async fn get_table_state(mut call: Call) -> Result<Response, Problem> {
    let OfTable { code, table: name, block_num, after_key } = call.take_last()?;
    let (code, table) = (address("code", code)?, table_named(&name)?);
    let after =
        after_key.clone().map(|key| address("after_key", key)).transpose()?.unwrap_or_default();
    let of_code = match table {
        Table::TokenBalances => format!("(pre_mint = '{code}' OR post_mint = '{code}')"),
        _ if code == SYSTEM_TEXT => "true".into(),
        _ => return Err(Problem::invalid("code", format!("that of `lamports` is {SYSTEM_TEXT}"))),
    };
    call.needs(table)?;
    let last = call.lookup.snapshot.extent.last();
    if let Some(slot) = block_num
        .filter(|&slot| Some(slot) > last || Some(slot) < call.lookup.snapshot.extent.first())
    {
        return Err(call.lacks(format!("slot {slot}")));
    }
    call.narrow(0..=block_num.unwrap_or(Slot::MAX));
    let sql = format!(
        "SELECT account, CAST(max(slot * {} + tx_index) AS TEXT) AS place FROM {} \
         WHERE {of_code} AND account > '{after}' AND {} GROUP BY 1 ORDER BY 1 LIMIT {}",
        1u64 << 32,
        table.name(),
        call.in_slots(),
        ROWS_OF_STATE + 1,
    );
    let rows = call.lookup.sql(sql).await?;
    let latest = rows.iter().flat_map(Row::all).filter_map(|row| {
        let place: u128 = row.text("place")?.parse().ok()?;
        Some((row.text("account")?, ((place >> 32) as Slot, place as u32)))
    });
    let mut latest = latest.collect_vec();
    let next_key = latest.get(ROWS_OF_STATE).map(|_| latest[ROWS_OF_STATE - 1].0);
    latest.truncate(ROWS_OF_STATE);
    let positions = latest.iter().map(|it| it.1).unique().collect_vec();
    let read = call.lookup.read(positions.into_iter(), SHOWN).await?;
    let results = latest.iter().filter_map(|&(account, position)| {
        let is_it = |it: &Delta<'_>| {
            (it.table, it.code, it.primary_key) == (&name, Some(&code), Some(account))
        };
        balances(read.at(position)).filter(is_it).last()
    });
    let (results, block_num) = (results.collect_vec(), block_num.or(last));
    let reply = json!({"code": code, "table": name, "block_num": block_num, "after_key": after_key, "next_key": next_key, "results": results});
    call.reply(reply).await
}
