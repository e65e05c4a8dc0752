//! One program's layouts, from any number of versions of its IDL.

use std::cmp::Reverse;
use std::sync::Arc;

use heck::ToSnakeCase;
use serde_json::Value;
use slotflow_chain::mentions::key_of;
use slotflow_chain::{Address, base58};

use super::layout::{Layout, Type, member};
use super::{Args, Decoded, Decoder, Fit, anchor, codama};

/// Why an IDL cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum IdlError {
    #[error("it is not JSON")]
    Json(#[from] serde_json::Error),
    #[error("it is neither an Anchor nor a Codama IDL: it has no list of `instructions`")]
    NotAnIdl,
    #[error("{0:?} is not a program's address")]
    Address(String),
    #[error("{place}: {what}")]
    Shape { place: String, what: String },
}

impl IdlError {
    pub(super) fn shape(what: impl Into<String>) -> Self {
        Self::Shape { place: "in the IDL".into(), what: what.into() }
    }

    /// Says which instruction, event or type it is about.
    pub(super) fn within(self, node: &Value) -> Self {
        match (self, node["name"].as_str()) {
            (Self::Shape { what, .. }, Some(name)) => {
                Self::Shape { place: format!("in `{name}`"), what }
            }
            (other, _) => other,
        }
    }
}

/// A compiled IDL.
#[derive(Debug, Clone, Default)]
pub struct Idl {
    /// The program's name, in snake case.
    pub name: String,
    /// Its address, which older Anchor IDLs leave out.
    pub program: Option<Address>,
    version: Vec<u64>,
    /// Of the file.
    pub(super) digest: u64,
    pub(super) text: Arc<str>,
    pub(super) instructions: Vec<Layout>,
    pub(super) events: Vec<Layout>,
}

impl Idl {
    /// Compiles the programs of an Anchor or a Codama IDL.
    pub fn parse(text: &str) -> Result<Vec<Self>, IdlError> {
        let root: Value = serde_json::from_str(text)?;
        let idls = match root["kind"].as_str() {
            Some("rootNode" | "programNode") => codama::compile(&root)?,
            _ if root["instructions"].is_array() => vec![anchor::compile(&root)?],
            _ => return Err(IdlError::NotAnIdl),
        };
        let (digest, text) = (key_of(text), Arc::<str>::from(text));
        Ok(idls.into_iter().map(|idl| Self { digest, text: text.clone(), ..idl }).collect())
    }

    pub(super) fn new(name: &str, address: &str, version: &str) -> Result<Self, IdlError> {
        let decoded = || base58::decode_address(address).ok_or(IdlError::Address(address.into()));
        Ok(Self {
            name: name.to_snake_case(),
            program: (!address.is_empty()).then(decoded).transpose()?,
            version: version.split(['.', '-']).map_while(|part| part.parse().ok()).collect(),
            ..Self::default()
        })
    }

    /// Gives the layouts the types that they refer to.
    pub(super) fn finish(mut self, types: Arc<[Type]>) -> Self {
        for layout in self.instructions.iter_mut().chain(&mut self.events) {
            layout.types = types.clone();
        }
        // The named accounts have that member.
        let keys = self.instructions.iter_mut().flat_map(|layout| &mut layout.fields);
        for key in keys.flat_map(|field| &mut field.key).filter(|key| **key == member("accounts")) {
            *key = member("accounts_arg");
        }
        self.order();
        self
    }

    /// The versions of one program as one IDL, in which the newest is tried first.
    pub(super) fn merge(mut versions: Vec<Self>) -> Option<Self> {
        versions.sort_by_key(|idl| (Reverse(idl.version.clone()), Reverse(idl.instructions.len())));
        let mut merged = versions.into_iter().reduce(|mut merged, older| {
            merged.instructions.extend(older.instructions);
            merged.events.extend(older.events);
            merged
        })?;
        merged.order();
        Some(merged)
    }

    /// A tag may begin another, and then the longer is meant.
    fn order(&mut self) {
        for layouts in [&mut self.instructions, &mut self.events] {
            layouts.sort_by_key(|layout| Reverse(layout.tag.len()));
        }
    }
}

impl Decoder for Idl {
    fn program(&self) -> Address {
        self.program.unwrap_or_default()
    }

    fn protocol(&self) -> &str {
        &self.name
    }

    fn instruction(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>> {
        read_best(&self.instructions, data, args)
    }

    fn event(&self, data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'_>> {
        read_best(&self.events, data, args)
    }
}

/// Reads by the version that fits the data best, and among equals, the accounts.
fn read_best<'l>(layouts: &'l [Layout], data: &[u8], args: &mut Args<'_>) -> Option<Decoded<'l>> {
    let (start, mut best) = (args.json.0.len(), None);
    for layout in layouts.iter().filter(|layout| layout.matches(data)) {
        let fit = layout.read(data, args);
        let lacks_accounts = !layout.has_accounts_in(args.accounts.len());
        if fit <= Fit::Partial && !lacks_accounts {
            return Some(Decoded { name: &layout.name, fit });
        }
        let rank = (Reverse(layout.tag.len()), fit, lacks_accounts);
        if best.is_none_or(|(best, _)| rank < best) {
            best = Some((rank, layout));
        }
        args.json.0.truncate(start);
    }
    best.map(|(_, layout)| Decoded { name: &layout.name, fit: layout.read(data, args) })
}

/// The items of a list that may be left out.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn name_of(node: &Value) -> Result<&str, IdlError> {
    node["name"].as_str().ok_or_else(|| IdlError::shape("something has no `name`"))
}

pub(super) fn size_of(value: &Value) -> Result<usize, IdlError> {
    let size = value.as_u64().or_else(|| value.as_str()?.parse().ok());
    size.map(|size| size as usize).ok_or_else(|| IdlError::shape(format!("{value} is not a size")))
}
