//! Compiles Codama's IDLs, in which a discriminator is an argument with a fixed value.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use heck::{ToSnakeCase, ToUpperCamelCase};
use serde_json::Value;
use slotflow_chain::base58;

use super::idl::{Idl, IdlError, items, name_of, size_of};
use super::layout::{Absence, Account, Count, Field, Layout, Number, Type, Variant};

const LONGEST_CONSTANT: usize = 256;
const MOST_LINKS: usize = 16;

struct Compiler<'a> {
    /// The defined types of all of the IDL's programs.
    definitions: &'a [&'a Value],
    /// Their indexes, by the names of their programs and their own.
    indexes: &'a HashMap<(&'a str, &'a str), usize>,
    program: &'a str,
}

pub(super) fn compile(root: &Value) -> Result<Vec<Idl>, IdlError> {
    let main = root.get("program").unwrap_or(root);
    let programs: Vec<&Value> =
        [main].into_iter().chain(items(&root["additionalPrograms"])).collect();
    let (mut definitions, mut indexes) = (Vec::new(), HashMap::new());
    for program in &programs {
        for node in items(&program["definedTypes"]) {
            indexes.insert((name_of(program)?, name_of(node)?), definitions.len());
            definitions.push(node);
        }
    }
    let (mut types, mut idls) = (Vec::new(), Vec::new());
    for program in programs {
        let text = |key: &str| program[key].as_str().unwrap_or("");
        let mut idl = Idl::new(name_of(program)?, text("publicKey"), text("version"))?;
        let compiler =
            Compiler { definitions: &definitions, indexes: &indexes, program: text("name") };
        for node in items(&program["definedTypes"]) {
            types.push(compiler.kind(&node["type"]).map_err(|error| error.within(node))?);
        }
        for node in items(&program["instructions"]) {
            idl.instructions.push(compiler.instruction(node).map_err(|error| error.within(node))?);
        }
        for node in items(&program["events"]) {
            idl.events.push(compiler.event(node).map_err(|error| error.within(node))?);
        }
        idls.push(idl);
    }
    let types = std::sync::Arc::<[Type]>::from(types);
    Ok(idls.into_iter().map(|idl| idl.finish(types.clone())).collect())
}

impl<'a> Compiler<'a> {
    fn instruction(&self, node: &Value) -> Result<Layout, IdlError> {
        let is_left_out = node["optionalAccountStrategy"] == "omitted";
        let account = |account: &Value| {
            let is_optional = account["isOptional"] == true;
            Ok(Account {
                may_be_left_out: is_optional && is_left_out,
                may_be_none: is_optional && !is_left_out,
                ..Account::new(name_of(account)?)
            })
        };
        Ok(Layout {
            name: name_of(node)?.to_snake_case(),
            accounts: items(&node["accounts"]).map(account).collect::<Result<_, IdlError>>()?,
            ..self.layout(node, &node["arguments"])?
        })
    }

    fn event(&self, node: &Value) -> Result<Layout, IdlError> {
        let (mut data, mut prefix) = (&node["data"], Vec::new());
        if data["kind"] == "hiddenPrefixTypeNode" {
            (prefix, data) = (self.constants(&data["prefix"])?, &data["type"]);
        }
        let mut layout = self.layout(node, &self.follow(data)["fields"])?;
        if !prefix.is_empty() {
            (layout.start, layout.tag) = (prefix.len(), prefix);
        }
        Ok(Layout { name: name_of(node)?.to_upper_camel_case(), ..layout })
    }

    /// The fields in `list`, told from others by the node's discriminators.
    fn layout(&self, node: &Value, list: &Value) -> Result<Layout, IdlError> {
        let mut layout = Layout { fields: self.fields(list)?, ..Layout::default() };
        let mut marks = Vec::new();
        for mark in items(&node["discriminators"]) {
            let offset = mark.get("offset").map_or(Ok(0), size_of)?;
            match mark["kind"].as_str() {
                Some("sizeDiscriminatorNode") => layout.size = Some(size_of(&mark["size"])?),
                Some("constantDiscriminatorNode") => {
                    marks.push((offset, self.constant(&mark["constant"])?));
                }
                _ => {
                    let found = items(list).enumerate().find(|(_, f)| f["name"] == mark["name"]);
                    let (position, field) =
                        found.ok_or(IdlError::shape("its discriminator is none of its fields"))?;
                    layout.fields[position].key = None;
                    marks.push((offset, self.encode(&field["type"], &field["defaultValue"])?));
                }
            }
        }
        marks.sort();
        for (offset, bytes) in marks {
            match offset == layout.tag.len() {
                true => layout.tag.extend(bytes),
                false => layout.marks.push((offset, bytes)),
            }
        }
        Ok(layout)
    }

    fn fields(&self, list: &Value) -> Result<Vec<Field>, IdlError> {
        let field = |node: &Value| {
            let mut field = Field::new(name_of(node)?, self.kind(&node["type"])?);
            field.key.take_if(|_| node["defaultValueStrategy"] == "omitted");
            Ok(field)
        };
        items(list).map(field).collect()
    }

    fn index(&self, link: &Value) -> Option<usize> {
        let program = link["program"]["name"].as_str().unwrap_or(self.program);
        self.indexes.get(&(program, link["name"].as_str()?)).copied()
    }

    /// The type that a link names, or the node itself.
    fn follow<'n>(&self, node: &'n Value) -> &'n Value
    where
        'a: 'n,
    {
        let next = |node: &&'n Value| {
            let index = self.index(node).filter(|_| node["kind"] == "definedTypeLinkNode")?;
            Some(&self.definitions[index]["type"])
        };
        std::iter::successors(Some(node), next).take(MOST_LINKS).last().unwrap_or(node)
    }

    fn kind(&self, node: &Value) -> Result<Type, IdlError> {
        let inner = |key: &str| self.kind(&node[key]).map(Box::new);
        let kind = node["kind"]
            .as_str()
            .ok_or_else(|| IdlError::shape(format!("{node} is not a type")))?;
        Ok(match kind.trim_end_matches("Node").trim_end_matches("Type") {
            "number" => Type::Number(number(node, Number::U8)?),
            "amount" | "solAmount" | "dateTime" | "duration" => *inner("number")?,
            "boolean" => Type::Bool(number(&node["size"], Number::U8)?),
            "publicKey" => Type::Address,
            "string" if node.get("encoding").is_none_or(|name| name == "utf8") => Type::Text,
            "string" | "bytes" => Type::Bytes,
            "fixedSize" => Type::Sized(Count::Fixed(size_of(&node["size"])?), inner("type")?),
            "sizePrefix" => {
                Type::Sized(Count::Prefixed(number(&node["prefix"], Number::U32)?), inner("type")?)
            }
            "option" => {
                let flag = number(&node["prefix"], Number::U8)?;
                let absence =
                    if node["fixed"] == true { Absence::FlagAndPadding } else { Absence::Flag };
                Type::Option(absence(flag), inner("item")?)
            }
            "zeroableOption" => {
                let zero = node.get("zeroValue").map(|zero| self.constant(zero)).transpose()?;
                Type::Option(Absence::Zero(zero.unwrap_or_default()), inner("item")?)
            }
            "remainderOption" => Type::Option(Absence::End, inner("item")?),
            "array" | "set" => Type::List(count(&node["count"])?, inner("item")?),
            "map" => {
                let pair = Type::Tuple(vec![*inner("key")?, *inner("value")?]);
                Type::List(count(&node["count"])?, pair.into())
            }
            "tuple" => Type::tuple(
                items(&node["items"]).map(|item| self.kind(item)).collect::<Result<_, _>>()?,
            ),
            "struct" => Type::Struct(self.fields(&node["fields"])?),
            "enum" => {
                let variant = |(node, position): (&Value, u64)| {
                    let contents = node.get("struct").or(node.get("tuple"));
                    let number = node["discriminator"].as_u64().unwrap_or(position);
                    Ok(Variant::new(
                        number,
                        name_of(node)?,
                        contents.map(|c| self.kind(c)).transpose()?,
                    ))
                };
                let variants = items(&node["variants"]).zip(0..).map(variant);
                Type::Enum(
                    number(&node["size"], Number::U8)?,
                    variants.collect::<Result<_, IdlError>>()?,
                )
            }
            "hiddenPrefix" | "hiddenSuffix" => {
                match ["prefix", "suffix"].map(|side| self.constants(&node[side])) {
                    [Ok(before), Ok(after)] => {
                        Type::Padded(before.len(), inner("type")?, after.len())
                    }
                    _ => Type::Unknown,
                }
            }
            side @ ("preOffset" | "postOffset")
                if node["strategy"] != "absolute" && node["strategy"] != "preOffset" =>
            {
                match (side, size_of(&node["offset"])) {
                    ("preOffset", Ok(len)) => Type::Padded(len, inner("type")?, 0),
                    (_, Ok(len)) => Type::Padded(0, inner("type")?, len),
                    _ => Type::Unknown,
                }
            }
            "definedTypeLink" => self.index(node).map_or(Type::Unknown, Type::Defined),
            _ => Type::Unknown,
        })
    }

    fn constant(&self, node: &Value) -> Result<Vec<u8>, IdlError> {
        self.encode(&node["type"], &node["value"])
    }

    fn constants(&self, list: &Value) -> Result<Vec<u8>, IdlError> {
        Ok(items(list).map(|node| self.constant(node)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// The bytes of a value that a discriminator can have.
    fn encode(&self, kind: &Value, value: &Value) -> Result<Vec<u8>, IdlError> {
        let kind = self.follow(kind);
        let integer = |integer: u64, node: &Value| {
            let number = number(node, Number::U8).ok()?;
            let mut bytes = u128::from(integer).to_le_bytes().get(..number.bytes)?.to_vec();
            if number.is_big_endian {
                bytes.reverse();
            }
            Some(bytes)
        };
        let bytes = || match value["kind"].as_str()? {
            "numberValueNode" => integer(value["number"].as_u64()?, kind),
            "booleanValueNode" => integer(value["boolean"].as_bool()?.into(), &kind["size"]),
            "stringValueNode" => Some(value["string"].as_str()?.into()),
            "publicKeyValueNode" => base58::decode(value["publicKey"].as_str()?),
            "constantValueNode" => self.constant(value).ok(),
            "arrayValueNode" => {
                let each = items(&value["items"]).map(|item| self.encode(&kind["item"], item).ok());
                Some(each.collect::<Option<Vec<_>>>()?.concat())
            }
            "enumValueNode" => {
                let is_named = |(node, _): &(&Value, u64)| node["name"] == value["variant"];
                let (variant, position) = items(&kind["variants"]).zip(0..).find(is_named)?;
                integer(variant["discriminator"].as_u64().unwrap_or(position), &kind["size"])
            }
            "bytesValueNode" => match (value["encoding"].as_str()?, value["data"].as_str()?) {
                ("base16", text) => hex::decode(text).ok(),
                ("base58", text) if text.len() <= LONGEST_CONSTANT => base58::decode(text),
                ("base64", text) => BASE64_STANDARD.decode(text).ok(),
                (_, text) => Some(text.into()),
            },
            _ => None,
        };
        let bytes = bytes().filter(|bytes| bytes.len() <= LONGEST_CONSTANT);
        bytes.ok_or_else(|| IdlError::shape("its discriminator has no value that can be read"))
    }
}

fn number(node: &Value, default: Number) -> Result<Number, IdlError> {
    let Some(format) = node["format"].as_str() else {
        return if node.is_null() { Ok(default) } else { number(&node["type"], default) };
    };
    let number = Number::named(format)
        .ok_or_else(|| IdlError::shape(format!("`{format}` is not a number")))?;
    Ok(Number { is_big_endian: node["endian"] == "be", ..number })
}

fn count(node: &Value) -> Result<Count, IdlError> {
    Ok(match node["kind"].as_str() {
        Some("fixedCountNode") => Count::Fixed(size_of(&node["value"])?),
        Some("remainderCountNode") => Count::Rest,
        _ => Count::Prefixed(number(&node["prefix"], Number::U32)?),
    })
}
