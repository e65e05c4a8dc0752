//! The addresses by which history's index can find all that a query matches.

use slotflow_chain::base58;

use super::filter::{Account, Filter, Text};
use super::query::Query;
use super::watchlists::Lists;

impl Query {
    /// Addresses of which every transaction that it matches mentions one, if it names any such. Of
    /// its watchlists it names up to `most`.
    pub fn addresses(&self, lists: &Lists, most: usize) -> Option<Vec<String>> {
        let watched = |names: &Filter<Text>| {
            let list = |Text(name): &Text| lists.all().get(str::from_utf8(name).ok()?);
            let members = names.values()?.iter().filter_map(list).flat_map(|list| &**list);
            let texts: Vec<_> = members.take(most + 1).map(|it| base58::encode(it)).collect();
            (texts.len() <= most).then_some(texts)
        };
        // Each request is found by one of its filters, and an account is rarer than a program.
        let transactions = self.transactions.iter().map(|r| {
            accounts([&r.fee_payer, &r.mentions_account, &r.account])
                .or_else(|| watched(&r.watchlist))
        });
        let instructions = self.instructions.iter().map(|r| {
            accounts(r.positions().into_iter().chain([&r.mentions_account, &r.account]))
                .or_else(|| watched(&r.watchlist))
                .or_else(|| accounts([&r.program_id]))
        });
        let balances = self.balances.iter().map(|r| accounts([&r.account]));
        let token_balances = self.token_balances.iter().map(|r| {
            accounts([&r.account])
                .or_else(|| texts([&r.pre_owner, &r.post_owner, &r.pre_mint, &r.post_mint]))
        });
        let logs = self.logs.iter().map(|r| accounts([&r.program_id]));
        let events = self.events.iter().map(|r| accounts([&r.program_id]));
        let each = transactions.chain(instructions).chain(balances).chain(token_balances);
        let mut all = each.chain(logs).chain(events).collect::<Option<Vec<_>>>()?.concat();
        all.sort_unstable();
        all.dedup();
        Some(all)
    }
}

fn accounts<'a>(filters: impl IntoIterator<Item = &'a Filter<Account>>) -> Option<Vec<String>> {
    let listed = filters.into_iter().find_map(Filter::values)?;
    Some(listed.iter().map(|account| base58::encode(&account.address())).collect())
}

fn texts(filters: [&Filter<Text>; 4]) -> Option<Vec<String>> {
    let listed = filters.into_iter().find_map(Filter::values)?;
    Some(listed.iter().map(|Text(text)| String::from_utf8_lossy(text).into()).collect())
}
