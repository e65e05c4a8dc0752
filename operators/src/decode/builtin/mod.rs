//! The programs that are decoded without an IDL, and what their instructions mean for the tables.

mod notation;

use std::sync::{Arc, LazyLock};

use slotflow_chain::addresses::{TOKEN, TOKEN_2022};
use slotflow_chain::{Address, Transaction};

use super::layout::Layout;
use super::{Args, Decoded, Decoder, Fit, Idl};
use crate::address_book::AddressBook;
use crate::json::{Json, key};

const SOURCES: [&str; 7] = [
    include_str!("native.txt"),
    include_str!("token.txt"),
    include_str!("jupiter.txt"),
    include_str!("pump.txt"),
    include_str!("raydium.txt"),
    include_str!("orca.txt"),
    include_str!("meteora.txt"),
];

/// The tag of a token instruction that holds others.
const BATCH: u8 = 255;

/// What an account is to a swap or a creation. Those of one role are in the instruction's order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Pool,
    /// Two for each pool. Where the program has a base and a quote, the base comes first.
    Vault,
    /// A quote vault that also keeps the fees which others pay apart, so only the event says how
    /// much was traded.
    Keeper,
    /// Marks a swap.
    Trader,
    /// The trader's account that is paid, where a vault may pay more to another.
    Receiver,
    /// Marks a swap whose pools have no fixed places, and are found from its transfers.
    Routed,
    /// Marks the creation of a pool.
    Creator,
    /// One of a new pool's mints.
    Mint,
    /// A mint that is created or named.
    Token,
    /// The account that holds a mint's name.
    Metadata,
}

/// Which side of a swap its fee is taken from.
#[derive(Debug, Clone, Copy)]
pub(crate) enum FeeSide {
    Input,
    Quote,
    /// The input if this field of the event is true, or else the output.
    InputIf(&'static str),
    /// The input if these two differ, or else the output. Against a flag, any amount but 0 is true.
    InputIfDiffer(&'static str, &'static str),
}

/// The event of a swap, and its fields that the transfers cannot replace.
#[derive(Debug, Clone)]
pub(crate) struct TradeEvent {
    pub(crate) name: &'static str,
    /// The fees that are part of the amounts. One written `fee?flag` counts if the flag is true.
    pub(crate) within: Vec<&'static str>,
    /// The fees that are paid apart from the trade.
    pub(crate) apart: Vec<&'static str>,
    pub(crate) side: FeeSide,
    /// What went in or out of a pool that holds SOL as its own lamports.
    pub(crate) lamports: Option<&'static str>,
    /// What went in or out of a [`Role::Keeper`].
    pub(crate) quote: Option<&'static str>,
    /// An event which says that this one leaves out part of the trade.
    pub(crate) unless: Option<&'static str>,
}

/// An instruction whose accounts have roles.
pub(crate) struct Meaning {
    pub(crate) layout: Layout,
    /// With positions among the instruction's accounts.
    roles: Vec<(Role, usize)>,
}

impl Meaning {
    /// Those of the instruction's `accounts` that have the role.
    pub(crate) fn accounts(&self, role: Role, accounts: &[u8]) -> impl Iterator<Item = usize> {
        let positions = self.roles.iter().filter(move |(has, _)| *has == role);
        positions.filter_map(|(_, position)| Some(usize::from(*accounts.get(*position)?)))
    }

    /// The arguments of an instruction that has this meaning.
    pub(crate) fn args<'j>(
        &self,
        transaction: &Transaction<'_>,
        data: &[u8],
        book: &mut AddressBook,
        json: &'j mut Json,
    ) -> &'j str {
        written(transaction, book, json, |args| _ = self.layout.read(data, args))
    }
}

#[derive(Default)]
pub(crate) struct BuiltIn {
    pub(crate) idl: Idl,
    meanings: Vec<Meaning>,
    /// From the one that says most.
    pub(crate) trades: Vec<TradeEvent>,
    /// Its swaps move tokens through another program.
    pub(crate) is_nested: bool,
}

pub(crate) fn all() -> &'static [Arc<BuiltIn>] {
    static ALL: LazyLock<Vec<Arc<BuiltIn>>> =
        LazyLock::new(|| SOURCES.into_iter().flat_map(notation::parse).map(Arc::new).collect());
    &ALL
}

/// Whether the program's swaps are rows of `swaps`.
pub fn is_dex(program: &Address) -> bool {
    let swaps = |meaning: &Meaning| meaning.roles.iter().any(|(role, _)| *role == Role::Trader);
    all().iter().any(|own| own.program() == *program && own.meanings.iter().any(swaps))
}

impl BuiltIn {
    /// What an instruction with this data and so many accounts means, if anything.
    #[inline]
    pub(crate) fn meaning(&self, data: &[u8], accounts: usize) -> Option<&Meaning> {
        let has_roles = |meaning: &Meaning| meaning.roles.iter().all(|(_, at)| *at < accounts);
        self.meanings.iter().find(|meaning| meaning.layout.matches(data) && has_roles(meaning))
    }

    /// The arguments of the `nth` of `events` that has this name.
    pub(crate) fn event_args<'e, 'j>(
        &self,
        (name, nth): (&str, usize),
        events: impl Iterator<Item = &'e [u8]>,
        transaction: &Transaction<'_>,
        book: &mut AddressBook,
        json: &'j mut Json,
    ) -> Option<&'j str> {
        let layout = self.idl.events.iter().find(|layout| layout.name == name)?;
        let data = events.filter(|data| layout.matches(data)).nth(nth)?;
        Some(written(transaction, book, json, |args| _ = self.idl.event(data, args)))
    }

    fn batch(&self, data: &[u8], args: &mut Args<'_>) -> Fit {
        let (mut rest, accounts) = ((data, args.accounts), args.accounts);
        let (list, mut fit) = (key!(args.json, "instructions").0.len(), Fit::Whole);
        while let Some(member) = next_in_batch(&mut rest) {
            let start = args.json.raw(",").0.len();
            args.accounts = member.1;
            let decoded = self.idl.instruction(member.0, args);
            // A member's own `name` is a token's.
            key!(args.json, "instruction").or_null(decoded.map(|d| d.name.as_bytes()), Json::text);
            args.json.close(start, *b"{}");
            fit = fit.max(decoded.map_or(Fit::Invalid, |decoded| decoded.fit));
        }
        args.json.close(list, *b"[]");
        args.accounts = accounts;
        if rest.0.is_empty() { fit } else { Fit::Shorter }
    }
}

fn written<'j>(
    transaction: &Transaction<'_>,
    book: &mut AddressBook,
    json: &'j mut Json,
    write: impl FnOnce(&mut Args<'_>),
) -> &'j str {
    json.0.clear();
    write(&mut Args { json, book, transaction, program: 0, accounts: &[] });
    json.close(0, *b"{}");
    json.as_str()
}

/// Gives the data and accounts of an instruction, or of each member if it is a batch.
#[inline]
pub(crate) fn visit_members<'t>(
    transaction: &Transaction<'t>,
    ordinal: usize,
    mut visit: impl FnMut(&'t [u8], &'t [u8]),
) {
    let call = &transaction.instructions[ordinal];
    match call.data {
        Some([BATCH, members @ ..])
            if [TOKEN, TOKEN_2022].contains(transaction.program(ordinal)) =>
        {
            let mut rest = (members, call.accounts);
            while let Some((data, accounts)) = next_in_batch(&mut rest) {
                visit(data, accounts);
            }
        }
        Some(data) => visit(data, call.accounts),
        None => {}
    }
}

/// Takes a member's data and accounts off those of a batch.
fn next_in_batch<'d, 'a>(rest: &mut (&'d [u8], &'a [u8])) -> Option<(&'d [u8], &'a [u8])> {
    let (&[accounts, len], data) = rest.0.split_first_chunk()?;
    let (data, accounts) =
        (data.split_at_checked(len.into())?, rest.1.split_at_checked(accounts.into())?);
    *rest = (data.1, accounts.1);
    Some((data.0, accounts.0))
}

impl Decoder for BuiltIn {
    fn program(&self) -> Address {
        self.idl.program()
    }

    fn protocol(&self) -> &str {
        &self.idl.name
    }

    fn instruction(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>> {
        match data {
            [BATCH, members @ ..] if [TOKEN, TOKEN_2022].contains(&self.program()) => {
                Some(Decoded { name: "batch", fit: self.batch(members, args) })
            }
            _ => self.idl.instruction(data, args),
        }
    }

    fn event(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>> {
        self.idl.event(data, args)
    }
}
