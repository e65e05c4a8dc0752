//! JSON that has one of two shapes, read in one pass. An untagged enum would buffer it first.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{BorrowedStrDeserializer, MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Text or a list, or else an object.
pub(super) enum OrObject<P, O> {
    Plain(P),
    Object(O),
}

/// An account, by position or, in jsonParsed, by address.
pub(super) enum Reference<'a> {
    Index(u8),
    Address(&'a str),
}

impl<'de, P: Deserialize<'de>, O: Deserialize<'de>> Deserialize<'de> for OrObject<P, O> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<P, O>(PhantomData<(P, O)>);
        impl<'de, P: Deserialize<'de>, O: Deserialize<'de>> Visitor<'de> for Either<P, O> {
            type Value = OrObject<P, O>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("base58, a list or an object")
            }

            fn visit_borrowed_str<E: de::Error>(self, text: &'de str) -> Result<Self::Value, E> {
                P::deserialize(BorrowedStrDeserializer::new(text)).map(OrObject::Plain)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                P::deserialize(SeqAccessDeserializer::new(items)).map(OrObject::Plain)
            }

            fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Self::Value, A::Error> {
                O::deserialize(MapAccessDeserializer::new(members)).map(OrObject::Object)
            }
        }
        deserializer.deserialize_any(Either(PhantomData))
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Reference<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Reference<'de>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an account's index or address")
            }

            fn visit_u64<E: de::Error>(self, index: u64) -> Result<Self::Value, E> {
                u8::try_from(index)
                    .map(Reference::Index)
                    .map_err(|_| E::custom("account index past 255"))
            }

            fn visit_borrowed_str<E: de::Error>(self, address: &'de str) -> Result<Self::Value, E> {
                Ok(Reference::Address(address))
            }
        }
        deserializer.deserialize_any(Either)
    }
}
