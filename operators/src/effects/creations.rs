//! The pools that a transaction created, and the tokens that it created or named.

use slotflow_chain::addresses::{TOKEN, TOKEN_2022};
use slotflow_chain::base58;

use super::{Call, Context, Token, is_quote};
use crate::address_book::AddressText;
use crate::decode::builtin::Role;
use crate::decode::path;
use crate::mints::trimmed;

pub(crate) struct NewPool {
    pub(crate) pool: usize,
    pub(crate) creator: usize,
    pub(crate) base: AddressText,
    pub(crate) quote: AddressText,
}

/// All that one transaction did to one token. Accounts are indexes into the transaction's.
#[derive(Default)]
pub(crate) struct TokenChange {
    pub(crate) ordinal: usize,
    pub(crate) mint: Option<usize>,
    pub(crate) metadata: Option<usize>,
    /// The program that the mint was initialised under, if it was.
    pub(crate) token_program: Option<usize>,
    /// The protocol that made it along with its pool, and for whom.
    pub(crate) launch: Option<(&'static str, usize)>,
    pub(crate) decimals: Option<u32>,
    /// Its name, symbol and URI.
    pub(crate) naming: [Option<String>; 3],
}

pub(crate) fn pool(context: &mut Context<'_>, call: &Call<'_>) -> Option<NewPool> {
    let (creator, pool) = (call.first(Role::Creator)?, call.first(Role::Pool)?);
    let first = context.text(call.first(Role::Mint)?);
    let second = match call.all(Role::Mint).nth(1) {
        Some(mint) => context.text(mint),
        // Only the event says if a curve is not quoted in SOL.
        None => {
            let said = context
                .event(call, "CreateEvent", 0)
                .and_then(|args| path::first(args, "quote_mint"));
            let said = said
                .map(path::Found::text)
                .filter(|text| base58::decode_address(&**text) != Some([0; 32]));
            said.map_or(Token::sol().mint, |text| AddressText::of_text(text.as_bytes()))?
        }
    };
    let (base, quote) =
        if is_quote(first.bare(), second.bare()) { (second, first) } else { (first, second) };
    Some(NewPool { pool, creator, base, quote })
}

/// Adds what the call does to a token to the changes of its transaction so far.
pub(crate) fn add_token_change(
    context: &mut Context<'_>,
    call: &Call<'_>,
    changes: &mut Vec<TokenChange>,
) {
    let (mint, metadata) = (call.first(Role::Token), call.first(Role::Metadata));
    if mint.or(metadata).is_none() {
        return;
    }
    let instruction = &context.transaction.instructions[call.ordinal];
    let args = call.meaning.args(context.transaction, call.data, context.book, context.json);
    let text = |field: &str| path::first(args, field).map(path::Found::text);
    let naming = ["name", "symbol", "uri"].map(|field| {
        let updated = || {
            text("value").filter(|_| text("field").is_some_and(|f| path::is_same_name(&f, field)))
        };
        text(field)
            .or_else(|| text(&format!("data.{field}")))
            .or_else(updated)
            .map(|text| trimmed(&text))
    });
    let decimals = path::first(args, "decimals").and_then(path::Found::parse);
    if decimals.is_none() && naming.iter().all(Option::is_none) {
        return;
    }

    let is_same = |change: &TokenChange| {
        (mint.is_some() && change.mint == mint)
            || (metadata.is_some() && change.metadata == metadata)
    };
    let position = changes.iter().position(is_same).unwrap_or_else(|| {
        changes.push(TokenChange { ordinal: call.ordinal, ..TokenChange::default() });
        changes.len() - 1
    });
    let change = &mut changes[position];
    let is_token_program = matches!(*context.transaction.program(call.ordinal), TOKEN | TOKEN_2022);
    if is_token_program && decimals.is_some() {
        change.token_program = Some(instruction.program);
    }
    let launch = call.first(Role::Creator).map(|creator| (&*call.program.idl.name, creator));
    (change.mint, change.metadata) = (change.mint.or(mint), change.metadata.or(metadata));
    (change.launch, change.decimals) = (change.launch.or(launch), decimals.or(change.decimals));
    for (earlier, later) in change.naming.iter_mut().zip(naming) {
        *earlier = later.or(earlier.take());
    }
}
