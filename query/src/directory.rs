//! What is known of tokens from outside history: the config's symbols, and what RPC has said.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringViewArray, UInt32Array, UInt64Array};
use foldhash::{HashMap, HashSet};
use itertools::Itertools;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slotflow_chain::Slot;
use slotflow_chain::addresses::{SOL_DECIMALS, USDC, USDT, WRAPPED_SOL};
use slotflow_chain::tables::{BlockRows, Table};
use slotflow_operators::mints::MintFacts;

/// Past this, the tenth that were asked about longest ago are forgotten.
const MOST_MINTS: usize = 200_000;
/// Past this, a mint waits until it is seen again.
const MOST_WANTED: usize = 20_000;
/// A mint is asked about again if it is seen this long after the last time.
const FRESH: Duration = Duration::from_secs(3600);
const WELL_KNOWN: [(&str, &str, &str, u32); 3] = [
    (WRAPPED_SOL, "Wrapped SOL", "SOL", SOL_DECIMALS),
    (USDC, "USD Coin", "USDC", 6),
    (USDT, "USDT", "USDT", 6),
];

/// What RPC said of a mint.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    facts: MintFacts,
    slot: Slot,
    asked_at: SystemTime,
}

#[derive(Debug, Default)]
struct State {
    answers: HashMap<String, Answer>,
    /// It is `None` while nobody looks mints up.
    wanted: Option<(VecDeque<String>, HashSet<String>)>,
    rows: Option<RecordBatch>,
}

/// See the module's documentation.
#[derive(Debug, Default)]
pub struct Directory {
    /// Symbols by mint.
    listed: BTreeMap<String, String>,
    state: Mutex<State>,
}

impl Directory {
    /// With the config's symbols, by mint, and what was [saved](Directory::answers) before.
    pub fn new(listed: BTreeMap<String, String>, saved: Vec<(String, Answer)>) -> Self {
        Self {
            listed,
            state: Mutex::new(State { answers: saved.into_iter().collect(), ..State::default() }),
        }
    }

    /// The mint that the config lists under this symbol, in any case, or else a well-known one.
    pub fn mint_of(&self, symbol: &str) -> Option<String> {
        let listed = self.listed.iter().map(|(mint, symbol)| (&mint[..], &symbol[..]));
        let mut all = listed.chain(WELL_KNOWN.map(|known| (known.0, known.2)));
        all.find(|(_, own)| own.to_lowercase() == symbol.to_lowercase())
            .map(|(mint, _)| mint.into())
    }

    /// The symbol of such a mint. Anyone can give any symbol on the chain, so those do not count.
    pub fn symbol_of(&self, mint: &str) -> Option<&str> {
        let known = || WELL_KNOWN.iter().find(|known| known.0 == mint).map(|known| known.2);
        self.listed.get(mint).map(String::as_str).or_else(known)
    }

    /// All that RPC has said.
    pub fn answers(&self) -> Vec<(String, Answer)> {
        self.state.lock().answers.clone().into_iter().collect()
    }

    /// Notes the mints of a block, to be looked up.
    pub fn notice(&self, rows: &BlockRows) {
        if self.state.lock().wanted.is_none() {
            return;
        }
        let columns = [
            (Table::Swaps, "base_mint"),
            (Table::TokenChanges, "mint"),
            (Table::TokenBalances, "post_mint"),
        ];
        let mints = columns
            .into_iter()
            .flat_map(|(table, column)| rows[table][column].as_string::<i32>().iter().flatten());
        self.want(mints.dedup());
    }

    fn want<'m>(&self, mints: impl Iterator<Item = &'m str>) {
        let State { answers, wanted, .. } = &mut *self.state.lock();
        let ((queue, queued), fresh_from) =
            (wanted.get_or_insert_default(), SystemTime::now() - FRESH);
        for mint in mints {
            let is_fresh = answers.get(mint).is_some_and(|answer| answer.asked_at > fresh_from);
            if !is_fresh && queued.len() < MOST_WANTED && !queued.contains(mint) {
                queued.insert(mint.into());
                queue.push_back(mint.into());
            }
        }
    }

    /// The next few mints to look up. They stay wanted until they are [learned](Directory::learn).
    pub fn wanted(&self, most: usize) -> Vec<String> {
        self.want(self.listed.keys().map(String::as_str));
        let state = self.state.lock();
        state.wanted.iter().flat_map(|(queue, _)| queue.iter().take(most).cloned()).collect()
    }

    /// Takes what RPC said at a slot of the mints that were last wanted, in their order.
    pub fn learn(&self, slot: Slot, facts: Vec<MintFacts>) {
        let State { answers, wanted, rows } = &mut *self.state.lock();
        let (queue, queued) = wanted.get_or_insert_default();
        for (mint, facts) in queue.drain(..facts.len().min(queue.len())).zip(facts) {
            queued.remove(&mint);
            // A node that is behind does not have a new mint yet, so it is asked when next seen.
            let asked_at = if facts.supply.is_some() {
                SystemTime::now()
            } else {
                SystemTime::now() - FRESH * 59 / 60
            };
            answers.insert(mint, Answer { facts, slot, asked_at });
        }
        if answers.len() > MOST_MINTS {
            let cut =
                answers.values().map(|answer| answer.asked_at).k_smallest(MOST_MINTS / 10).last();
            answers.retain(|_, answer| Some(answer.asked_at) > cut);
        }
        *rows = None;
    }

    /// It as a table, with a row for each mint.
    pub(crate) fn rows(&self) -> RecordBatch {
        let State { answers, rows, .. } = &mut *self.state.lock();
        rows.get_or_insert_with(|| self.build(answers)).clone()
    }

    fn build(&self, answers: &HashMap<String, Answer>) -> RecordBatch {
        let unasked = self.listed.keys().map(String::as_str).chain(WELL_KNOWN.map(|known| known.0));
        let unasked =
            unasked.filter(|mint| !answers.contains_key(*mint)).unique().map(|mint| (mint, None));
        let all = answers
            .iter()
            .map(|(mint, answer)| (&mint[..], Some(answer)))
            .chain(unasked)
            .collect_vec();
        let known = |mint: &str| WELL_KNOWN.iter().find(|known| known.0 == mint);
        let facts =
            || all.iter().map(|(mint, answer)| (known(mint), answer.map(|answer| &answer.facts)));
        let texts = |texts: &mut dyn Iterator<Item = Option<&str>>| -> ArrayRef {
            Arc::new(texts.collect::<StringViewArray>())
        };
        let slots = all
            .iter()
            .map(|(_, answer)| answer.filter(|a| a.facts.supply.is_some()).map(|a| a.slot));
        let columns: [(&str, ArrayRef); 8] = [
            ("mint", texts(&mut all.iter().map(|(mint, _)| Some(*mint)))),
            (
                "listed_as",
                texts(&mut all.iter().map(|(mint, _)| self.listed.get(*mint).map(String::as_str))),
            ),
            (
                "name",
                texts(
                    &mut facts().map(|(known, facts)| {
                        known.map(|k| k.1).or_else(|| facts?.name.as_deref())
                    }),
                ),
            ),
            (
                "symbol",
                texts(
                    &mut facts().map(|(known, facts)| {
                        known.map(|k| k.2).or_else(|| facts?.symbol.as_deref())
                    }),
                ),
            ),
            ("uri", texts(&mut facts().map(|(_, facts)| facts?.uri.as_deref()))),
            (
                "decimals",
                Arc::new(
                    facts()
                        .map(|(known, facts)| known.map(|k| k.3).or_else(|| facts?.decimals))
                        .collect::<UInt32Array>(),
                ),
            ),
            ("supply", Arc::new(facts().map(|(_, facts)| facts?.supply).collect::<UInt64Array>())),
            ("supply_slot", Arc::new(slots.collect::<UInt64Array>())),
        ];
        RecordBatch::try_from_iter_with_nullable(columns.map(|(name, column)| (name, column, true)))
            .expect("the columns are of one length")
    }
}
