//! An inverted index from what a transaction contains to the queries that could match it.
//!
//! Each request is filed under the values of its most selective filter. The index holds hashes and
//! may offer a query that does not match, which is then evaluated like any other. It never misses
//! one that does.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use foldhash::HashMap;
use slotflow_chain::transaction::Outline;

use super::filter::{Account, Filter, Name, Text};
use super::query::{InstructionRequest, Query};
use super::select::texts_of;
use super::subject::Subject;
use crate::decode::path::letters;

/// A longer discriminator is filed under this many of its bytes.
const LONGEST_PREFIX: usize = 8;
/// A request with more pairs of program and discriminator is filed under its programs.
const MOST_CALL_KEYS: usize = 256;

#[derive(Hash)]
enum Key<'a> {
    /// The request has no filter that can be indexed.
    Anything,
    Account(Account),
    Owner(Account),
    Watchlist(&'a [u8]),
    TokenText(&'a [u8]),
    Protocol(&'a [u8]),
    Call {
        program: Option<Account>,
        prefix: &'a [u8],
    },
}

/// A way of making keys that needs more of a transaction than its accounts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Probe {
    Owner,
    Watchlist,
    TokenText,
    Protocol,
    Call { with_program: bool, prefix_len: usize },
}

impl Key<'_> {
    fn probe(&self) -> Option<Probe> {
        match self {
            Self::Anything | Self::Account(_) => None,
            Self::Owner(_) => Some(Probe::Owner),
            Self::Watchlist(_) => Some(Probe::Watchlist),
            Self::TokenText(_) => Some(Probe::TokenText),
            Self::Protocol(_) => Some(Probe::Protocol),
            Self::Call { program, prefix } => {
                Some(Probe::Call { with_program: program.is_some(), prefix_len: prefix.len() })
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    hasher: foldhash::fast::RandomState,
    queries: HashMap<u64, Vec<usize>>,
    /// The probes that some key needs, and how many keys need each.
    probes: BTreeMap<Probe, usize>,
}

impl Index {
    pub(super) fn insert(&mut self, id: usize, query: &Query) {
        for key in keys(query) {
            self.queries.entry(self.hasher.hash_one(&key)).or_default().push(id);
            if let Some(probe) = key.probe() {
                *self.probes.entry(probe).or_default() += 1;
            }
        }
    }

    pub(super) fn remove(&mut self, id: usize, query: &Query) {
        for key in keys(query) {
            let hash = self.hasher.hash_one(&key);
            if let Some(ids) = self.queries.get_mut(&hash) {
                ids.retain(|&other| other != id);
                if ids.is_empty() {
                    self.queries.remove(&hash);
                }
            }
            if let Some(count) = key.probe().and_then(|probe| self.probes.get_mut(&probe)) {
                *count -= 1;
            }
        }
        self.probes.retain(|_, count| *count > 0);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queries.is_empty()
    }

    /// Whether a transaction's accounts are enough to find every candidate.
    pub(super) fn needs_only_accounts(&self) -> bool {
        self.probes.is_empty()
    }

    /// Adds the queries that are filed under the transaction's accounts, or under nothing.
    pub(super) fn find_by_accounts(&self, outline: &Outline<'_>, found: &mut Vec<usize>) {
        self.find(&Key::Anything, found);
        for &address in &outline.accounts {
            self.find(&Key::Account(address.into()), found);
        }
    }

    /// Adds the queries that are filed under anything else in the transaction.
    pub(super) fn find_by_contents(&self, subject: &mut Subject<'_, '_>, found: &mut Vec<usize>) {
        let transaction = subject.transaction;
        for &probe in self.probes.keys() {
            match probe {
                Probe::Owner => {
                    for (_, owner) in subject.owners() {
                        self.find(&Key::Owner(owner.into()), found);
                    }
                }
                Probe::Watchlist => {
                    for (_, name) in subject.watched() {
                        self.find(&Key::Watchlist(name.as_bytes()), found);
                    }
                }
                Probe::TokenText => {
                    for text in transaction.token_balances.iter().flat_map(texts_of) {
                        self.find(&Key::TokenText(text), found);
                    }
                }
                Probe::Protocol => {
                    let mut name = Vec::new();
                    for protocol in
                        (0..transaction.instructions.len()).filter_map(|at| subject.protocol(at))
                    {
                        name.splice(.., letters(protocol));
                        self.find(&Key::Protocol(&name), found);
                    }
                }
                Probe::Call { with_program, prefix_len } => {
                    for call in &transaction.instructions {
                        let program =
                            with_program.then(|| transaction.account(call.program).into());
                        if let Some(prefix) = call.data.unwrap_or_default().get(..prefix_len) {
                            self.find(&Key::Call { program, prefix }, found);
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn find(&self, key: &Key<'_>, found: &mut Vec<usize>) {
        if let Some(ids) = self.queries.get(&self.hasher.hash_one(key)) {
            found.extend(ids);
        }
    }
}

fn keys(query: &Query) -> impl Iterator<Item = Key<'_>> {
    let transactions = query.transactions.iter().map(|request| {
        account_keys(&request.fee_payer)
            .or_else(|| account_keys(&request.mentions_account))
            .or_else(|| receiver_keys(&request.account, &request.watchlist))
    });
    let token_balances = query.token_balances.iter().map(|request| {
        account_keys(&request.account).or_else(|| {
            let texts = request.texts().into_iter().find_map(Filter::values)?;
            Some(texts.iter().map(|text| Key::TokenText(&text.0)).collect())
        })
    });
    transactions
        .chain(query.instructions.iter().map(instruction_keys))
        .chain(query.balances.iter().map(|request| account_keys(&request.account)))
        .chain(token_balances)
        .chain(query.logs.iter().map(|request| account_keys(&request.program_id)))
        .chain(
            query.events.iter().map(|request| program_keys(&request.program_id, &request.protocol)),
        )
        .flat_map(|keys| keys.unwrap_or_else(|| vec![Key::Anything]))
}

fn account_keys(filter: &Filter<Account>) -> Option<Vec<Key<'_>>> {
    Some(filter.values()?.iter().copied().map(Key::Account).collect())
}

fn receiver_keys<'q>(accounts: &Filter<Account>, lists: &'q Filter<Text>) -> Option<Vec<Key<'q>>> {
    match accounts.values() {
        Some(all) => Some(all.iter().flat_map(|&it| [Key::Account(it), Key::Owner(it)]).collect()),
        None => Some(lists.values()?.iter().map(|name| Key::Watchlist(&name.0)).collect()),
    }
}

fn instruction_keys(request: &InstructionRequest) -> Option<Vec<Key<'_>>> {
    let mut by_account = request.positions().into_iter().chain([&request.mentions_account]);
    by_account
        .find_map(account_keys)
        .or_else(|| receiver_keys(&request.account, &request.watchlist))
        .or_else(|| call_keys(request))
        .or_else(|| program_keys(&request.program_id, &request.protocol))
}

fn program_keys<'q>(
    programs: &'q Filter<Account>,
    protocols: &'q Filter<Name>,
) -> Option<Vec<Key<'q>>> {
    account_keys(programs)
        .or_else(|| Some(protocols.values()?.iter().map(|name| Key::Protocol(&name.0)).collect()))
}

fn call_keys(request: &InstructionRequest) -> Option<Vec<Key<'_>>> {
    let prefixes = (request.d8.prefixes())
        .or_else(|| request.d4.prefixes())
        .or_else(|| request.d2.prefixes())
        .or_else(|| request.d1.prefixes())
        .or_else(|| request.discriminator.prefixes())?;
    let programs = match request.program_id.values() {
        Some(programs) if programs.len() * prefixes.len() > MOST_CALL_KEYS => return None,
        Some(programs) => programs.iter().copied().map(Some).collect(),
        None => vec![None],
    };
    let pairs = programs.iter().flat_map(|&program| {
        prefixes.iter().map(move |prefix| Key::Call {
            program,
            prefix: &prefix[..prefix.len().min(LONGEST_PREFIX)],
        })
    });
    Some(pairs.collect())
}
