//! Filters on any field of a record, by its dotted path.

use std::cmp::Ordering;

use slotflow_chain::Slot;
use slotflow_operators::decode::path::{self, Found};
use slotflow_operators::live::compare;

use super::call::{Call, Problem, address, blockhash, signature};

/// In all the filters of a request.
const MOST_TERMS: usize = 100;
const LONGEST_PATH: usize = 32;

/// What a field holds, if its values are checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// An address that the record's transaction mentions.
    Mentioned,
    Address,
    Signature,
    Blockhash,
    Other,
}

/// The fields of a record. Those that are likelier to be rare come first. A path that ends with a
/// dot stands for all below it.
pub(super) type Known = [(&'static str, Kind)];

/// A value, or a range of numbers.
struct Term {
    ends: [String; 2],
    is_negated: bool,
}

pub(super) struct Field {
    pub(super) path: String,
    kind: Kind,
    pub(super) text: String,
    terms: Vec<Term>,
    needs_all: bool,
}

impl Term {
    fn new(text: &str) -> Self {
        let (text, is_negated) = text.strip_prefix('!').map_or((text, false), |rest| (rest, true));
        let is_number = |text: &&str| text.parse::<f64>().is_ok_and(f64::is_finite);
        let mut ranges = text.match_indices('-').map(|(at, _)| [&text[..at], &text[at + 1..]]);
        let ends = ranges.find(|ends| ends.iter().all(is_number)).unwrap_or([text; 2]);
        Self { ends: ends.map(Into::into), is_negated }
    }

    fn has(&self, found: Found<'_>) -> bool {
        if let Some(mut items) = found.items() {
            return items.any(|item| self.has(item));
        }
        let (text, [low, high]) = (found.text(), &self.ends);
        compare(&text, low).is_some_and(Ordering::is_ge)
            && compare(&text, high).is_some_and(Ordering::is_le)
    }
}

impl Field {
    fn new(path: String, kind: Kind, text: String) -> Result<Self, Problem> {
        let needs_all = !text.contains(',');
        let words = text.split(if needs_all { ' ' } else { ',' }).map(str::trim);
        let terms: Vec<_> = words.filter(|word| !word.is_empty()).map(Term::new).collect();
        let check = match kind {
            Kind::Mentioned | Kind::Address => address,
            Kind::Signature => signature,
            Kind::Blockhash => blockhash,
            Kind::Other => |_: &str, text| Ok(text),
        };
        terms.iter().try_for_each(|term| check(&path, term.ends[0].clone()).map(drop))?;
        match terms.is_empty() {
            true => Err(Problem::invalid(&path, "it has no value")),
            false => Ok(Self { path, kind, text, terms, needs_all }),
        }
    }

    /// Whether a record's JSON meets it. What is negated must never be there.
    pub(super) fn holds(&self, record: &str) -> bool {
        let has =
            |term: &Term| path::find(record, &self.path, &mut |found| term.has(found)).is_some();
        let is_phrase =
            || path::find(record, &self.path, &mut |found| found.text() == self.text).is_some();
        let mut wanted = self.wanted().peekable();
        let is_wanted = if self.needs_all || wanted.peek().is_none() {
            wanted.all(has)
        } else {
            wanted.any(has)
        };
        (is_wanted && !self.terms.iter().any(|term| term.is_negated && has(term)))
            || (self.terms.len() > 1 && is_phrase())
    }

    fn wanted(&self) -> impl Iterator<Item = &Term> {
        self.terms.iter().filter(|term| !term.is_negated)
    }

    /// The values of which a record must have one, if it names any.
    pub(super) fn values(&self) -> Option<Vec<String>> {
        Some(Vec::from_iter(self.wanted().map(|term| term.ends[0].clone())))
            .filter(|all| !all.is_empty())
    }

    /// The same, if the index knows them.
    pub(super) fn indexed(&self) -> Option<Vec<String>> {
        self.values().filter(|_| matches!(self.kind, Kind::Mentioned | Kind::Signature))
    }

    /// The least and the greatest whole number that it allows.
    fn span(&self) -> Option<(u128, u128)> {
        let ends =
            self.wanted().map(|term| term.ends[0].parse().ok().zip(term.ends[1].parse().ok()));
        let ends: Vec<(u128, u128)> = ends.collect::<Option<_>>()?;
        ends.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
    }
}

/// The entry of `known` that has a path.
pub(super) fn find(known: &Known, path: &str) -> Option<usize> {
    let is_it =
        |(own, _): &(&str, Kind)| path == *own || (own.ends_with('.') && path.starts_with(own));
    known.iter().position(is_it).filter(|_| path.split('.').count() <= LONGEST_PATH)
}

impl Call {
    /// Takes all that is left as filters, in the order of `known`, and narrows its slots by them.
    pub(super) async fn take_fields(&mut self, known: &Known) -> Result<Vec<Field>, Problem> {
        let mut fields = Vec::new();
        for (path, text) in std::mem::take(&mut self.parameters.0) {
            let place = find(known, &path).ok_or_else(|| Problem::unknown(&path))?;
            fields.push((place, Field::new(path, known[place].1, text)?));
        }
        if fields.iter().map(|(_, field)| field.terms.len()).sum::<usize>() > MOST_TERMS {
            return Err(Problem::invalid(
                "filters",
                format!("they can have {MOST_TERMS} values in all"),
            ));
        }
        fields.sort_by_key(|(place, _)| *place);
        for (_, field) in &fields {
            let per_slot = super::action::SEQUENCES_IN_SLOT;
            let span = match (&field.path[..], field.values()) {
                ("block_num", _) => field.span(),
                ("global_sequence", _) => {
                    field.span().map(|(first, last)| (first / per_slot, last / per_slot))
                }
                ("block_id", Some(hashes)) => {
                    let hashes = hashes.join("', '");
                    let rows = self
                        .lookup
                        .sql(format!("SELECT slot FROM blocks WHERE blockhash IN ('{hashes}')"))
                        .await?;
                    let slots = rows
                        .iter()
                        .flat_map(slotflow_chain::rows::slots)
                        .map(|&slot| u128::from(slot));
                    Some(slots.fold((u128::MAX, 0), |(first, last), slot| {
                        (slot.min(first), slot.max(last))
                    }))
                }
                _ => None,
            };
            let slot = |number: u128| number.try_into().unwrap_or(Slot::MAX);
            span.into_iter().for_each(|(first, last)| self.narrow(slot(first)..=slot(last)));
        }
        Ok(fields.into_iter().map(|(_, field)| field).collect())
    }
}
