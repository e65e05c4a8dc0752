//! `get_actions`.

use std::cmp::Ordering;

use http::StatusCode;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use slotflow_chain::receivers::OWNER_COLUMNS;
use slotflow_chain::rows::Row;
use slotflow_chain::tables::Table;
use slotflow_chain::{Slot, base58};
use slotflow_operators::decode::path::{self, is_same_name};
use slotflow_operators::live::compare;
use slotflow_query::lookup::{Columns, Stored};
use utoipa::{IntoParams, ToSchema};
use warp::reply::Response;

use super::Level;
use super::action::{Action, Actions, SHOWN, name_of};
use super::call::{Call, Envelope, Period, Problem, address};
use super::fields::{self, Field, Kind, Known};
use super::memo::Words;
use super::search::{Emit, MOST_SKIPPED, Order, Page, Paging, Search, Slice, Total, is_descending};
use super::values::raw;

pub(super) const LIMITS: (usize, usize) = (10, 1000);
const MOST_FILTERS: usize = 100;
const OF_TRANSFER: &str = "transfer.";
const MEMO: &str = "memo";
const IN_CHAIN_ORDER: [&str; 4] = ["global_sequence", "block_num", "@timestamp", "timestamp"];

const CALLS: Columns = &[(Table::Instructions, &["program_id", "name", "data"])];
const RECEIVERS: Columns = &[
    (Table::Instructions, &["program_id", "name", "data", "accounts"]),
    (Table::TokenBalances, &OWNER_COLUMNS),
];

const KNOWN: &Known = &[
    ("trx_id", Kind::Signature),
    ("signatures", Kind::Signature),
    ("transfer.from", Kind::Mentioned),
    ("transfer.to", Kind::Mentioned),
    ("act.authorization.actor", Kind::Mentioned),
    ("receipts.receiver", Kind::Mentioned),
    ("act.accounts", Kind::Mentioned),
    ("transfer.mint", Kind::Mentioned),
    ("act.account", Kind::Mentioned),
    ("producer", Kind::Address),
    ("block_id", Kind::Blockhash),
    ("transfer.amount", Kind::Other),
    ("transfer.raw_amount", Kind::Other),
    ("transfer.quantity", Kind::Other),
    ("transfer.decimals", Kind::Other),
    ("transfer.symbol", Kind::Other),
    ("transfer.memo", Kind::Other),
    ("act.name", Kind::Other),
    ("act.protocol", Kind::Other),
    ("act.authorization.permission", Kind::Other),
    ("act.accounts.", Kind::Mentioned),
    ("act.data", Kind::Other),
    ("act.data.", Kind::Other),
    ("receipts.global_sequence", Kind::Other),
    ("@timestamp", Kind::Other),
    ("timestamp", Kind::Other),
    ("block_num", Kind::Other),
    ("global_sequence", Kind::Other),
    ("action_ordinal", Kind::Other),
    ("creator_action_ordinal", Kind::Other),
    ("compute_units", Kind::Other),
    ("cpu_usage_us", Kind::Other),
    ("fee", Kind::Other),
    ("success", Kind::Other),
    ("error", Kind::Other),
    ("error.", Kind::Other),
];

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Asked {
    /// The program, one of the accounts, or the owner of a token account among them
    account: Option<String>,
    /// `program:name`, with commas between several and `*` for any. A program can be a protocol's name
    filter: Option<String>,
    /// `field:asc` or `field:desc`
    #[serde(rename = "sortedBy")]
    sorted_by: Option<String>,
    /// Gives `simple_actions`
    simple: Option<bool>,
    /// Cuts long text in `data`
    #[serde(rename = "noBinary")]
    no_binary: Option<bool>,
    /// Fills `lib`
    #[serde(rename = "checkLib")]
    check_lib: Option<bool>,
    /// Changes nothing
    #[serde(rename = "hot_only")]
    _hot_only: Option<bool>,
    /// How many letters a word of `transfer.memo` may be off by: 0, 1, 2 or `AUTO`
    match_fuzziness: Option<String>,
    /// Whether a memo needs all of the words, `and` (the default), or any, `or`
    match_operator: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Found {
    lib: Slot,
    total: Total,
    /// For the next page, if there may be one
    cursor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Action>>)]
    actions: Option<Vec<Box<RawValue>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Object>>)]
    simple_actions: Option<Vec<Box<RawValue>>>,
}

/// One item of `filter`: programs and a name, either of which may be any.
pub(super) struct Called(pub(super) Option<Vec<String>>, Option<String>);

/// Which instructions are wanted.
#[derive(Default)]
struct Sieve {
    account: Option<String>,
    calls: Vec<Called>,
    fields: Vec<Field>,
    of_transfer: Vec<Field>,
    memos: Vec<Words>,
}

impl Called {
    /// `parameter` is where the text is from.
    pub(super) fn new(
        call: &Call,
        parameter: &str,
        program: &str,
        name: &str,
    ) -> Result<Self, Problem> {
        let programs = match program {
            "*" => None,
            _ if base58::decode_address(program).is_some() => Some(vec![program.into()]),
            _ => Some(call.services.decoders.current().programs_of(program)),
        };
        if programs.as_ref().is_some_and(Vec::is_empty) {
            address(
                &format!("{parameter}: no protocol has this name, and as a program"),
                program.into(),
            )?;
        }
        Ok(Self(programs, (!["*", ""].contains(&name)).then(|| name.into())))
    }

    fn is(&self, instruction: Row<'_>) -> bool {
        let has_name =
            |name: &String| match name.strip_prefix("0x").and_then(|it| hex::decode(it).ok()) {
                Some(prefix) => instruction.bytes("data").unwrap_or_default().starts_with(&prefix),
                None => is_same_name(name, &name_of(instruction)),
            };
        let program = instruction.text("program_id").unwrap_or_default();
        self.0.as_ref().is_none_or(|all| all.iter().any(|it| it == program))
            && self.1.as_ref().is_none_or(has_name)
    }
}

impl Sieve {
    fn has_fields(&self) -> bool {
        !(self.fields.is_empty() && self.of_transfer.is_empty() && self.memos.is_empty())
    }

    fn search(&self) -> Search {
        let indexed = |fields: &[Field]| fields.iter().find_map(Field::indexed);
        let signatures =
            self.fields.first().filter(|it| ["trx_id", "signatures"].contains(&&it.path[..]));
        let programs = self.calls.iter().map(|it| it.0.clone()).collect::<Option<Vec<_>>>();
        let programs = programs.map(|all| all.concat()).filter(|all| !all.is_empty());
        // The likeliest to be rare comes first. A transfer's parties need not receive its instruction.
        let (texts, is_received) = match (
            signatures.and_then(Field::indexed),
            &self.account,
            indexed(&self.of_transfer),
        ) {
            (Some(signatures), ..) => (Some(signatures), false),
            (_, Some(account), _) => (Some(vec![account.clone()]), true),
            (_, _, Some(parties)) => (Some(parties), false),
            _ => (indexed(&self.fields).or(programs), true),
        };
        let sifted = if self.has_fields() {
            SHOWN
        } else if self.account.is_some() {
            RECEIVERS
        } else {
            CALLS
        };
        let is_all_received = !self.has_fields() && self.calls.is_empty();
        Search { texts, is_received, is_all_received, sifted, shown: SHOWN }
    }

    fn takes<'a>(&self, actions: &Actions<'a>, instruction: Row<'a>) -> bool {
        let is_received = |account: &String| {
            let mut is_found = false;
            actions.visit_receivers(instruction, |receiver| is_found |= receiver == account);
            is_found
        };
        let is_wanted = |transfer: Map<String, Value>| {
            let (memo, json) = (transfer[MEMO].as_str().unwrap_or_default(), raw(&transfer));
            self.memos.iter().all(|it| it.are_in(memo))
                && self.of_transfer.iter().all(|it| it.holds(json.get()))
        };
        (self.calls.is_empty() || self.calls.iter().any(|called| called.is(instruction)))
            && self.account.as_ref().is_none_or(is_received)
            && ((self.of_transfer.is_empty() && self.memos.is_empty())
                || actions.transfers(instruction).any(is_wanted))
            && (self.fields.is_empty() || {
                let json = raw(&actions.action(instruction));
                self.fields.iter().all(|field| field.holds(json.get()))
            })
    }
}

impl Call {
    async fn take_sieve(&mut self, asked: &Asked) -> Result<Sieve, Problem> {
        let account = asked.account.clone().map(|text| address("account", text)).transpose()?;
        let items =
            asked.filter.iter().flat_map(|text| text.split(',')).filter(|it| !it.trim().is_empty());
        let called = |item: &str| {
            let (program, name) = item.split_once(':').unwrap_or((item, "*"));
            Called::new(self, "filter", program.trim(), name.trim())
        };
        let mut calls: Vec<_> = items.take(MOST_FILTERS + 1).map(called).try_collect()?;
        if calls.len() > MOST_FILTERS {
            return Err(Problem::invalid("filter", format!("it can have {MOST_FILTERS} items")));
        } else if calls.iter().any(|it| it.0.is_none() && it.1.is_none()) {
            calls.clear();
        }
        self.parameters.0.iter_mut().for_each(|(name, _)| *name = spelled(name).into());
        let mut sieve = Sieve { account, calls, ..Sieve::default() };
        for mut field in self.take_fields(KNOWN).await? {
            match field.path.strip_prefix(OF_TRANSFER) {
                None => sieve.fields.push(field),
                Some(MEMO) => sieve.memos.push(Words::new(
                    &field.text,
                    asked.match_fuzziness.as_deref(),
                    asked.match_operator.as_deref(),
                )?),
                Some(rest) => {
                    field.path = rest.into();
                    sieve.of_transfer.push(field);
                }
            }
        }
        Ok(sieve)
    }

    async fn actions(
        &self,
        sieve: &Sieve,
        paging: &Paging,
        write: &(dyn Fn(Action<'_>) -> Box<RawValue> + Sync),
    ) -> Result<Page, Problem> {
        self.needs(Table::Instructions)?;
        if !(sieve.of_transfer.is_empty() && sieve.memos.is_empty()) {
            self.needs(Table::Transfers)?;
        }
        let records = |stored: Stored<'_>, emit: Emit<'_>| {
            let actions = Actions::new(stored, self.directory());
            for instruction in actions.instructions().filter(|&it| sieve.takes(&actions, it)) {
                emit(&|| write(actions.action(instruction)));
            }
        };
        self.page(&sieve.search(), paging, &records).await
    }

    pub(super) async fn actions_of(&self, account: &str, paging: &Paging) -> Result<Page, Problem> {
        self.actions(&Sieve { account: Some(account.into()), ..Sieve::default() }, paging, &|it| {
            raw(&it)
        })
        .await
    }
}

/// The path of a field that Hyperion has two names for.
fn spelled(name: &str) -> &str {
    match name {
        "notified" => "receipts.receiver",
        _ => name.strip_prefix('@').filter(|rest| rest.starts_with(OF_TRANSFER)).unwrap_or(name),
    }
}

/// Instructions, inner ones too, as flat records
///
/// Any other parameter filters the field at that dotted path, such as `act.data.amount` or `transfer.to`.
#[utoipa::path(get, path = "/v2/history/get_actions", params(Asked, Period, Slice, Order, Level), responses((status = 200, body = Envelope<Found>), Problem))]
pub(super) async fn get_actions(mut call: Call) -> Result<Response, Problem> {
    let (asked, mut sorted_by) = (call.take::<Asked>()?, None);
    if let Some(text) = &asked.sorted_by {
        let (field, order) = text.split_once(':').unwrap_or((text, "desc"));
        let (field, descending) = (spelled(field), is_descending("sortedBy", order)?);
        fields::find(KNOWN, field)
            .ok_or_else(|| Problem::invalid("sortedBy", "an action has no such field"))?;
        call.parameters.0.retain(|(name, _)| name != "sort");
        call.parameters.0.push(("sort".into(), order.into()));
        let path =
            field.strip_prefix(OF_TRANSFER).map_or(field.into(), |rest| format!("act.data.{rest}"));
        sorted_by = (!IN_CHAIN_ORDER.contains(&field)).then_some((path, descending));
    }
    let paging = call.take_paging(LIMITS).await?;
    call.take_period().await?;
    let sieve = call.take_sieve(&asked).await?;
    let (lib, is_simple) =
        (asked.check_lib.filter(|&it| it).map(|_| call.lib()), asked.simple == Some(true));
    let write = |mut action: Action<'_>| {
        if asked.no_binary == Some(true) {
            action.cut_long_text();
        }
        if is_simple { raw(&action.simple(lib)) } else { raw(&action) }
    };
    let Page { records, total, cursor } = match sorted_by {
        None => call.actions(&sieve, &paging, &write).await?,
        Some(order) => sorted(&call, &sieve, paging, order, &write).await?,
    };
    let (actions, simple_actions) =
        if is_simple { (None, Some(records)) } else { (Some(records), None) };
    call.reply(Found { lib: lib.flatten().unwrap_or(0), total, cursor, actions, simple_actions })
        .await
}

/// A page in the order of a field that is not the chain's. Actions without it come last.
async fn sorted(
    call: &Call,
    sieve: &Sieve,
    paging: Paging,
    (field, descending): (String, bool),
    write: &(dyn Fn(Action<'_>) -> Box<RawValue> + Sync),
) -> Result<Page, Problem> {
    if paging.cursor.is_some() {
        return Err(Problem::invalid("cursor", "with this `sortedBy`, page by `skip`"));
    }
    let with_key = |action: Action<'_>| {
        let key = path::first(raw(&action).get(), &field).map(|found| found.text().into_owned());
        raw(&(key, write(action)))
    };
    let all = Paging { limit: MOST_SKIPPED, skip: 0, track: Some(0), ..paging };
    let all = call.actions(sieve, &all, &with_key).await?;
    if all.cursor.is_some() {
        let why =
            format!("`sortedBy` can sort {MOST_SKIPPED} actions by this field: narrow the filters");
        return Err(Problem::new(StatusCode::UNPROCESSABLE_ENTITY, why));
    }
    let pairs = all
        .records
        .iter()
        .flat_map(|pair| serde_json::from_str::<(Option<String>, Box<RawValue>)>(pair.get()));
    let is_number = |text: &str| compare(text, "0").is_some();
    let in_order = pairs.sorted_by(|a, b| match (&a.0, &b.0) {
        (Some(a), Some(b)) => {
            let order = compare(a, b).unwrap_or_else(|| is_number(b).cmp(&is_number(a)));
            if descending { order.reverse() } else { order }
        }
        (a, b) => Ordering::reverse(a.is_some().cmp(&b.is_some())),
    });
    Ok(Page {
        records: in_order.skip(paging.skip).take(paging.limit).map(|pair| pair.1).collect(),
        ..all
    })
}
