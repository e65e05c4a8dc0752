//! Finds values in the JSON of `args` by a dotted path, for SQL and for subscriptions.
//!
//! Names are compared without regard to case or underscores, since IDLs spell them both ways. A
//! number picks an item of a list, and any other step goes through every item.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Whether two names differ at most in case and underscores.
pub fn is_same_name(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// What is left of a name when those are taken away.
pub(crate) fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(|&byte| byte != b'_').map(|byte| byte.to_ascii_lowercase())
}

/// The JSON of a value that is not null.
#[derive(Debug, Clone, Copy)]
pub struct Found<'j>(&'j str);

impl<'j> Found<'j> {
    /// A string's contents, or the JSON of anything else.
    pub fn text(self) -> Cow<'j, str> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(plain) if !plain.contains('\\') => plain.into(),
            Some(_) => serde_json::from_str::<String>(self.0).unwrap_or_default().into(),
            None => self.0.into(),
        }
    }

    /// It as a number or a boolean, whether or not it is in quotes.
    pub fn parse<T: std::str::FromStr>(self) -> Option<T> {
        self.0.trim_matches('"').parse().ok()
    }

    /// Its items, if it is a list.
    pub fn items(self) -> Option<impl Iterator<Item = Self>> {
        self.0.starts_with('[').then_some(())?;
        let items: Vec<&RawValue> = serde_json::from_str(self.0).ok()?;
        Some(items.into_iter().map(|item| Self(item.get())))
    }
}

/// The first value at `path`.
pub fn first<'j>(json: &'j str, path: &str) -> Option<Found<'j>> {
    find(json, path, &mut |_| true)
}

/// The first value at `path` that `accepts` does.
pub fn find<'j>(
    json: &'j str,
    path: &str,
    accepts: &mut impl FnMut(Found<'j>) -> bool,
) -> Option<Found<'j>> {
    let value = Found(json);
    if path.is_empty() {
        return (json != "null" && accepts(value)).then_some(value);
    }
    let (step, rest) = path.split_once('.').unwrap_or((path, ""));
    match (value.items(), step.parse()) {
        (Some(mut items), Ok(position)) => find(items.nth(position)?.0, rest, accepts),
        (Some(mut items), Err(_)) => {
            // Lists within lists are left out, so that the path bounds the depth.
            items.find_map(|item| find(member(item.0, step)?, rest, accepts))
        }
        (None, _) => find(member(json, step)?, rest, accepts),
    }
}

fn member<'j>(object: &'j str, name: &str) -> Option<&'j str> {
    let mut found = None;
    // Leaving the rest of the object unread is an error to the parser.
    _ = Member { name, found: &mut found }
        .deserialize(&mut serde_json::Deserializer::from_str(object));
    found.map(RawValue::get)
}

struct Member<'m, 'j> {
    name: &'m str,
    found: &'m mut Option<&'j RawValue>,
}

#[derive(Deserialize)]
struct Name<'j>(#[serde(borrow)] Cow<'j, str>);

impl<'j> DeserializeSeed<'j> for Member<'_, 'j> {
    type Value = ();

    fn deserialize<D: Deserializer<'j>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'j> Visitor<'j> for Member<'_, 'j> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'j>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(Name(name)) = members.next_key()? {
            if is_same_name(&name, self.name) {
                *self.found = Some(members.next_value()?);
                break;
            }
            members.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
