//! The config file's shape, and errors that give the line and the nearest valid key.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::net::IpAddr;
use std::num::{NonZeroU8, NonZeroU32};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{anyhow, bail};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use slotflow_chain::{Address, base58};
use slotflow_sources::rpc::Start;

use super::exports::Exports;
use super::serving::Proxy;
use super::store::{Size, Store};

/// A value, in which each `${NAME}` is read from the environment. That happens after the YAML is
/// parsed, so a secret can hold any character, and a comment can hold any name.
pub(super) struct Setting<T>(pub(super) T);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct File {
    pub(super) port: Option<Setting<u16>>,
    pub(super) bind: Option<Setting<IpAddr>>,
    pub(super) workers: Option<Setting<NonZeroU8>>,
    pub(super) sources: BTreeMap<String, Source>,
    pub(super) filter: Option<Filter>,
    pub(super) store: Option<StoreChoice>,
    pub(super) idls: Option<OneOrMore<PathBuf>>,
    pub(super) tokens: Option<BTreeMap<String, Setting<Account>>>,
    pub(super) views: Option<BTreeMap<String, Setting<String>>>,
    pub(super) view_memory: Option<Setting<Size>>,
    pub(super) admin_key: Option<Setting<String>>,
    /// A key with nothing after it must not leave the server open.
    #[serde(deserialize_with = "even_if_null")]
    pub(super) api_keys: Option<OneOrMore<String>>,
    pub(super) trusted_proxies: Option<OneOrMore<Proxy>>,
    pub(super) rate_limit: Option<Setting<Flag>>,
    pub(super) cache: Option<Setting<Flag>>,
    pub(super) redis: Option<Setting<String>>,
    pub(super) exports: Option<Exports>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Source {
    pub(super) url: Option<Setting<String>>,
    pub(super) x_token: Option<Setting<String>>,
    pub(super) x_access_token: Option<Setting<String>>,
    pub(super) standby: Option<Setting<Flag>>,
    pub(super) rpc: Option<Setting<String>>,
    pub(super) start: Option<Setting<Start>>,
    pub(super) end: Option<Setting<u64>>,
    pub(super) requests_per_second: Option<Setting<NonZeroU32>>,
    pub(super) concurrency: Option<Setting<NonZeroU8>>,
    pub(super) wait_for_backfill: Option<Setting<Flag>>,
    pub(super) token_lookups: Option<Setting<Flag>>,
    pub(super) files: Option<Setting<PathBuf>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Filter {
    pub(super) accounts: Option<Vec<Setting<Account>>>,
    pub(super) programs: Option<Vec<Setting<Account>>>,
    pub(super) successful_only: Option<Setting<Flag>>,
}

/// A boolean, which YAML spells in several ways.
pub(super) struct Flag(pub(super) bool);

impl FromStr for Flag {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(Self(true)),
            "false" | "no" | "off" => Ok(Self(false)),
            _ => Err("expected true or false"),
        }
    }
}

pub(super) struct Account(pub(super) Address);

impl FromStr for Account {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        base58::decode_address(text).map(Self).ok_or("it is not a base58 address")
    }
}

/// A list, or one item by itself.
pub(super) struct OneOrMore<T>(Vec<Setting<T>>);

impl<T> OneOrMore<T> {
    pub(super) fn values(list: Option<Self>) -> Vec<T> {
        list.into_iter().flat_map(|list| list.0).map(|Setting(value)| value).collect()
    }
}

fn even_if_null<'de, D: Deserializer<'de>>(list: D) -> Result<Option<OneOrMore<String>>, D::Error> {
    Ok(Option::deserialize(list)?.or(Some(OneOrMore(Vec::new()))))
}

pub(super) enum StoreChoice {
    None,
    Some(Box<Store>),
}

impl File {
    pub(super) fn parse(text: &str) -> anyhow::Result<Self> {
        if let Some(position) = text
            .lines()
            .position(|line| line.split('#').next().is_some_and(|code| code.contains('\u{a0}')))
        {
            bail!(
                "line {}: there is a no-break space, as copied from a web page: type a plain one",
                position + 1
            );
        }
        // A snippet of the file could put a token in the log.
        let options = serde_saphyr::options! { with_snippet: false };
        serde_saphyr::from_str_with_options(text, options).map_err(|error| match &error {
            serde_saphyr::Error::SerdeUnknownField { field, expected, location } => {
                // Without a space after its colon, a key runs on into its value, which may be a token.
                let field = field.split([':', '=', ' ']).next().unwrap_or_default();
                let similarity = |key: &&&str| (strsim::jaro_winkler(key, &field.to_lowercase()) * 1000.0) as u32;
                let nearest = expected.iter().max_by_key(similarity).unwrap_or(&"");
                let (line, keys) = (location.line(), expected.join(", "));
                anyhow!("line {line}: unknown key `{field}`; the nearest is `{nearest}` (valid here: {keys})")
            }
            _ => anyhow!("{}", error.render_with_formatter(&serde_saphyr::UserMessageFormatter)),
        })
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Setting<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // A visitor's error gets the position of the value.
        struct Text<T>(std::marker::PhantomData<T>);
        impl<T: FromStr<Err: Display>> Visitor<'_> for Text<T> {
            type Value = Setting<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("a single value")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                let value = expand(text).map_err(E::custom)?.trim().parse();
                value
                    .map(Setting)
                    .map_err(|error| E::custom(format!("cannot use `{text}`: {error}")))
            }
        }
        deserializer.deserialize_str(Text(std::marker::PhantomData))
    }
}

fn expand(mut text: &str) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        let (name, after) = rest.split_once('}').ok_or("a `${` has no `}`")?;
        let value = std::env::var(name).map_err(|error| format!("${{{name}}}: {error}"))?;
        expanded.extend([before, &value]);
        text = after;
    }
    Ok(expanded + text)
}

impl<'de> Deserialize<'de> for StoreChoice {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // An untagged enum would hide which key of the mapping is wrong.
        struct Choice;
        impl<'de> Visitor<'de> for Choice {
            type Value = StoreChoice;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("`none`, or a mapping with `path` or `clickhouse`")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<StoreChoice, E> {
                let is_none = text.eq_ignore_ascii_case("none");
                is_none
                    .then_some(StoreChoice::None)
                    .ok_or_else(|| E::invalid_type(de::Unexpected::Other("text"), &self))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<StoreChoice, A::Error> {
                Store::deserialize(MapAccessDeserializer::new(map))
                    .map(|store| StoreChoice::Some(store.into()))
            }
        }
        deserializer.deserialize_any(Choice)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for OneOrMore<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(std::marker::PhantomData<T>);
        impl<'de, T: FromStr<Err: Display>> Visitor<'de> for Either<T> {
            type Value = OneOrMore<T>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("text, or a list")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Setting::deserialize(StrDeserializer::new(text)).map(|one| OneOrMore(vec![one]))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(list)).map(OneOrMore)
            }
        }
        deserializer.deserialize_any(Either(std::marker::PhantomData))
    }
}
