//! Which decoders each program has, and the means to change that while the server runs.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;
use parking_lot::RwLock;
use slotflow_chain::mentions::key_of;
use slotflow_chain::{Address, Transaction, base58};

use super::builtin::{self, BuiltIn};
use super::path::is_same_name;
use super::{Args, Decoded, Decoder, Fit, Idl, events};
use crate::address_book::AddressBook;
use crate::json::Json;

/// The name of the instruction by which a program emits an event.
const EVENT_CALL: &str = "event";

/// One program's decoders. The first that knows an instruction has it.
pub(crate) struct Program {
    pub(crate) protocol: String,
    decoders: Vec<Arc<dyn Decoder>>,
    /// Swaps and creations are read by this alone, so that no IDL changes them.
    pub(crate) builtin: Option<&'static BuiltIn>,
    pub(crate) may_emit: bool,
}

/// Every program that can be decoded. It never changes.
pub struct Registry {
    programs: HashMap<Address, Program>,
    /// The same in every process that has the same decoders.
    pub version: u64,
    /// The IDLs that it was given, each as a program, a digest and a text.
    pub files: Vec<(String, u64, Arc<str>)>,
}

impl Registry {
    fn new(custom: &[Arc<dyn Decoder>], idls: Vec<Idl>) -> Self {
        let each = idls.iter().map(|idl| (idl.program, &*idl.name, idl.digest));
        let each = each.chain(custom.iter().map(|it| (Some(it.program()), it.protocol(), 0)));
        let version = key_of(&format!("{:?}", each.collect::<Vec<_>>()));
        let file = |idl: &Idl| Some((base58::encode(&idl.program?), idl.digest, idl.text.clone()));
        let files = idls.iter().filter_map(file).collect();
        let mut programs = HashMap::<Address, Program>::default();
        let mut add =
            |decoder: Arc<dyn Decoder>, builtin: Option<&'static BuiltIn>, emits: bool| {
                let program = programs.entry(decoder.program()).or_insert_with(|| {
                    let protocol = decoder.protocol().into();
                    Program { protocol, decoders: Vec::new(), builtin, may_emit: false }
                });
                program.decoders.insert(0, decoder);
                program.may_emit |= emits;
            };
        for builtin in builtin::all() {
            add(builtin.clone(), Some(builtin), !builtin.idl.events.is_empty());
        }
        let mut versions = BTreeMap::<_, Vec<Idl>>::new();
        for idl in idls.into_iter().filter(|idl| idl.program.is_some()) {
            versions.entry(idl.program).or_default().push(idl);
        }
        for idl in versions.into_values().filter_map(Idl::merge) {
            let emits = !idl.events.is_empty();
            add(Arc::new(idl), None, emits);
        }
        custom.iter().for_each(|decoder| add(decoder.clone(), None, true));
        Self { programs, version, files }
    }

    /// The programs with this `protocol`, in which case and underscores do not count.
    pub fn programs_of(&self, protocol: &str) -> Vec<String> {
        let named = self.programs.iter().filter(|(_, it)| is_same_name(&it.protocol, protocol));
        named.map(|(address, _)| base58::encode(address)).collect()
    }

    /// The `protocol` of a program that is built in, and the names of its instructions.
    pub fn built_in(&self, address: &Address) -> Option<(&str, Vec<&str>)> {
        let idl = &self.program(address)?.builtin?.idl;
        Some((&idl.name, idl.instructions.iter().map(|it| &it.name[..]).sorted().dedup().collect()))
    }

    #[inline]
    pub(crate) fn program(&self, address: &Address) -> Option<&Program> {
        self.programs.get(address)
    }
}

impl Program {
    /// Decodes the instruction at `ordinal`. `json` then holds its `args`, or nothing.
    pub(crate) fn instruction(
        &self,
        transaction: &Transaction<'_>,
        ordinal: usize,
        book: &mut AddressBook,
        json: &mut Json,
    ) -> Option<Decoded<'_>> {
        let call = &transaction.instructions[ordinal];
        if events::carried(transaction, ordinal).is_some() {
            json.0.clear();
            return Some(Decoded { name: EVENT_CALL, fit: Fit::Whole });
        }
        let (program, accounts) = (call.program, call.accounts);
        let args = Args { json, book, transaction, program, accounts };
        self.first(args, |decoder, args| decoder.instruction(call.data?, args))
    }

    /// Does the same for an event of that instruction.
    pub(crate) fn event(
        &self,
        transaction: &Transaction<'_>,
        (ordinal, data): (usize, &[u8]),
        book: &mut AddressBook,
        json: &mut Json,
    ) -> Option<Decoded<'_>> {
        let program = transaction.instructions[ordinal].program;
        let args = Args { json, book, transaction, program, accounts: &[] };
        self.first(args, |decoder, args| decoder.event(data, args))
    }

    fn first<'p>(
        &'p self,
        mut args: Args<'_>,
        decode: impl Fn(&'p dyn Decoder, &mut Args<'_>) -> Option<Decoded<'p>>,
    ) -> Option<Decoded<'p>> {
        let decoded = self.decoders.iter().find_map(|decoder| {
            args.json.0.clear();
            catch_unwind(AssertUnwindSafe(|| decode(&**decoder, &mut args))).ok()?
        });
        match decoded {
            Some(Decoded { fit: Fit::Partial, .. }) if args.json.0.is_empty() => {}
            Some(_) => args.json.close(0, *b"{}"),
            None => args.json.0.clear(),
        }
        decoded
    }
}

/// The registry that is in use. Its copies all see a change.
#[derive(Clone)]
pub struct Decoders {
    custom: Arc<[Arc<dyn Decoder>]>,
    current: Arc<RwLock<Arc<Registry>>>,
}

impl Decoders {
    /// The built-in programs, and these.
    pub fn new(custom: Vec<Arc<dyn Decoder>>) -> Self {
        let registry = Registry::new(&custom, Vec::new());
        Self { custom: custom.into(), current: Arc::new(RwLock::new(registry.into())) }
    }

    /// Uses these IDLs from now on, in place of any before them.
    pub fn set_idls(&self, idls: Vec<Idl>) {
        let registry = Registry::new(&self.custom, idls);
        *self.current.write() = registry.into();
    }

    /// The registry as it is now.
    pub fn current(&self) -> Arc<Registry> {
        self.current.read().clone()
    }
}

impl Default for Decoders {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl std::fmt::Debug for Decoders {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Decoders")
    }
}
