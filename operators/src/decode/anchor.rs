//! Compiles Anchor's IDLs. Those from before 0.30 differ in their spelling, and leave the
//! discriminators to be worked out from the names.

use std::collections::HashMap;

use heck::{ToSnakeCase, ToUpperCamelCase};
use serde_json::Value;

use super::idl::{Idl, IdlError, items, name_of, size_of};
use super::layout::{Absence, Account, Count, Field, Layout, Number, Type, Variant, discriminator};

/// A generic type can use itself with ever longer arguments.
const MOST_TYPES: usize = 20_000;
const LONGEST_TYPE_ARGUMENTS: usize = 2000;
/// Each use of a generic type is compiled anew, so a small file can ask for very many parts.
const MOST_PARTS: usize = 500_000;

/// What the parameters of a generic type stand for.
type Generics<'a> = HashMap<&'a str, Value>;

struct Compiler<'a> {
    definitions: HashMap<&'a str, &'a Value>,
    /// Each use of a defined type with different arguments, by its index among the compiled types.
    uses: Vec<(&'a Value, Vec<Value>)>,
    indexes: HashMap<String, usize>,
    parts: usize,
}

pub(super) fn compile(root: &Value) -> Result<Idl, IdlError> {
    let text = |key: &str| root[key].as_str().or(root["metadata"][key].as_str()).unwrap_or("");
    let mut idl = Idl::new(text("name"), text("address"), text("version"))?;
    let defined = items(&root["accounts"]).chain(items(&root["types"]));
    let defined = defined.filter(|node| node["type"].is_object());
    let mut compiler = Compiler {
        definitions: defined.filter_map(|node| Some((node["name"].as_str()?, node))).collect(),
        uses: Vec::new(),
        indexes: HashMap::new(),
        parts: 0,
    };
    for node in items(&root["instructions"]) {
        idl.instructions.extend(compiler.instruction(node).map_err(|error| error.within(node))?);
    }
    for node in items(&root["events"]) {
        idl.events.push(compiler.event(node).map_err(|error| error.within(node))?);
    }
    let mut types = Vec::new();
    while let Some((node, arguments)) = compiler.uses.get(types.len()).cloned() {
        types.push(compiler.definition(node, arguments).map_err(|error| error.within(node))?);
    }
    Ok(idl.finish(types.into()))
}

impl Compiler<'_> {
    fn instruction(&mut self, node: &Value) -> Result<Vec<Layout>, IdlError> {
        let (name, mut accounts) = (name_of(node)?, Vec::new());
        add_accounts(&node["accounts"], "", &mut accounts)?;
        let fields = self.fields(&node["args"], &Generics::new())?;
        let hashed = |name: String| (discriminator(&format!("global:{name}")), name);
        let tagged = match given_tag(node)? {
            Some(tag) => vec![(tag, name.to_snake_case())],
            None => rust_names(name).into_iter().map(hashed).collect(),
        };
        let layout = |(tag, name)| Layout {
            fields: fields.clone(),
            accounts: accounts.clone(),
            ..Layout::tagged(name, tag)
        };
        Ok(tagged.into_iter().map(layout).collect())
    }

    fn event(&mut self, node: &Value) -> Result<Layout, IdlError> {
        let name = name_of(node)?;
        let tag = given_tag(node)?.unwrap_or_else(|| discriminator(&format!("event:{name}")));
        let defined = self.definitions.get(name).map(|&definition| &definition["type"]["fields"]);
        let listed = node.get("fields").or(defined);
        let fields = match listed.map(|list| self.contents(list, &Generics::new())).transpose()? {
            Some(Some(Type::Struct(fields))) => fields,
            Some(Some(other)) => vec![Field::new("value", other)],
            _ => Vec::new(),
        };
        let layout = Layout::tagged(name.to_upper_camel_case(), tag);
        Ok(Layout { fields, is_partial: listed.is_none(), ..layout })
    }

    fn definition(&mut self, node: &Value, arguments: Vec<Value>) -> Result<Type, IdlError> {
        let parameters = items(&node["generics"]).filter_map(|p| p.as_str().or(p["name"].as_str()));
        let (generics, body) = (&parameters.zip(arguments).collect(), &node["type"]);
        Ok(match body["kind"].as_str() {
            _ if node["serialization"].is_object() => Type::Unknown,
            Some("struct") => {
                self.contents(&body["fields"], generics)?.unwrap_or(Type::Struct(Vec::new()))
            }
            Some("enum") => {
                let variant = |(node, number): (&Value, u64)| {
                    self.count_part()?;
                    let contents = self.contents(&node["fields"], generics)?;
                    Ok(Variant::new(number, name_of(node)?, contents))
                };
                let variants = items(&body["variants"]).zip(0..).map(variant);
                Type::Enum(Number::U8, variants.collect::<Result<_, IdlError>>()?)
            }
            Some("type") => self.kind(&body["alias"], generics)?,
            Some("alias") => self.kind(&body["value"], generics)?,
            _ => Type::Unknown,
        })
    }

    /// The fields of a struct or a variant, which have names or do not.
    fn contents(
        &mut self,
        list: &Value,
        generics: &Generics<'_>,
    ) -> Result<Option<Type>, IdlError> {
        Ok(match items(list).next() {
            None => None,
            Some(first) if first["name"].is_string() => {
                Some(Type::Struct(self.fields(list, generics)?))
            }
            Some(_) => Some(Type::tuple(self.kinds(list, generics)?)),
        })
    }

    fn fields(&mut self, list: &Value, generics: &Generics<'_>) -> Result<Vec<Field>, IdlError> {
        let field = |node| Ok(Field::new(name_of(node)?, self.kind(&node["type"], generics)?));
        items(list).map(field).collect()
    }

    fn kinds(&mut self, list: &Value, generics: &Generics<'_>) -> Result<Vec<Type>, IdlError> {
        items(list).map(|node| self.kind(node, generics)).collect()
    }

    fn kind(&mut self, node: &Value, generics: &Generics<'_>) -> Result<Type, IdlError> {
        self.count_part()?;
        if let Some(name) = node.as_str() {
            return Ok(match name {
                "bool" => Type::Bool(Number::U8),
                "pubkey" | "publicKey" => Type::Address,
                "string" => Type::Text.counted(),
                "bytes" => Type::Bytes.counted(),
                _ => Number::named(name).map_or(Type::Unknown, Type::Number),
            });
        }
        let Some((shape, inner)) = node.as_object().and_then(|node| node.iter().next()) else {
            return Err(IdlError::shape(format!("{node} is not a type")));
        };
        Ok(match shape.as_str() {
            "vec" | "hashSet" | "bTreeSet" => {
                Type::List(Count::Prefixed(Number::U32), self.kind(inner, generics)?.into())
            }
            "hashMap" | "bTreeMap" => Type::Tuple(self.kinds(inner, generics)?).counted(),
            "tuple" => Type::Tuple(self.kinds(inner, generics)?),
            "option" => self.kind(inner, generics)?.optional(),
            "coption" => Type::Option(
                Absence::FlagAndPadding(Number::U32),
                self.kind(inner, generics)?.into(),
            ),
            "array" | "genericLenArray" => {
                let parameter = inner[1].as_str().or(inner[1]["generic"].as_str());
                let len = parameter.and_then(|name| generics.get(name)).unwrap_or(&inner[1]);
                Type::List(Count::Fixed(size_of(len)?), self.kind(&inner[0], generics)?.into())
            }
            "generic" => match inner.as_str().and_then(|name| generics.get(name)) {
                Some(argument) => self.kind(argument, &Generics::new())?,
                None => Type::Unknown,
            },
            "defined" | "definedWithTypeArgs" => self.defined(inner, generics)?,
            _ => Type::Unknown,
        })
    }

    fn count_part(&mut self) -> Result<(), IdlError> {
        self.parts += 1;
        match self.parts {
            ..=MOST_PARTS => Ok(()),
            _ => Err(IdlError::shape(format!("the types have more than {MOST_PARTS} parts"))),
        }
    }

    fn defined(&mut self, link: &Value, generics: &Generics<'_>) -> Result<Type, IdlError> {
        let name = link.as_str().map_or_else(|| name_of(link), Ok)?;
        let Some(&definition) = self.definitions.get(name) else {
            return Ok(Number::named(name).map_or(Type::Unknown, Type::Number));
        };
        let given = items(&link["generics"]).chain(items(&link["args"]));
        let given = given.map(|node| node.get("type").or(node.get("value")).unwrap_or(node));
        let arguments: Vec<Value> = given.map(|node| substitute(node, generics)).collect();
        let key = format!("{name}{}", Value::from(arguments.clone()));
        if key.len() > LONGEST_TYPE_ARGUMENTS || self.uses.len() == MOST_TYPES {
            return Err(IdlError::shape(format!("the generic type `{name}` grows without end")));
        }
        Ok(Type::Defined(*self.indexes.entry(key).or_insert_with(|| {
            self.uses.push((definition, arguments));
            self.uses.len() - 1
        })))
    }
}

fn substitute(node: &Value, generics: &Generics<'_>) -> Value {
    match (node, node["generic"].as_str().and_then(|name| generics.get(name))) {
        (_, Some(argument)) => argument.clone(),
        (Value::Array(items), _) => items.iter().map(|item| substitute(item, generics)).collect(),
        (Value::Object(members), _) => {
            members.iter().map(|(key, value)| (key, substitute(value, generics))).collect()
        }
        _ => node.clone(),
    }
}

fn given_tag(node: &Value) -> Result<Option<Vec<u8>>, IdlError> {
    // Shank writes Anchor's older format, with a number of its own.
    if let Some(number) = node["discriminant"]["value"].as_u64() {
        let kind = node["discriminant"]["type"].as_str().and_then(Number::named);
        return Ok(Some(
            number.to_le_bytes().into_iter().take(kind.map_or(1, |k| k.bytes)).collect(),
        ));
    }
    serde_json::from_value(node["discriminator"].clone())
        .map_err(|_| IdlError::shape("its `discriminator` is not a list of bytes"))
}

/// What a function with this name in camel case may have been called. `token2022` does not say
/// whether it had an underscore, nor `setXY` whether it had one or two.
fn rust_names(camel: &str) -> Vec<String> {
    let split_before = |starts_word: fn(char, char) -> bool| {
        let pairs = ['_'].into_iter().chain(camel.chars()).zip(camel.chars());
        let letter = |(before, letter): (char, char)| {
            let gap = (before != '_' && starts_word(before, letter)).then_some('_');
            gap.into_iter().chain(letter.to_lowercase())
        };
        pairs.flat_map(letter).collect::<String>()
    };
    let mut names = vec![
        camel.to_snake_case(),
        split_before(|_, letter| letter.is_uppercase()),
        split_before(|before, letter| {
            letter.is_uppercase() || (letter.is_ascii_digit() && !before.is_ascii_digit())
        }),
    ];
    names.dedup();
    names
}

fn add_accounts(list: &Value, group: &str, accounts: &mut Vec<Account>) -> Result<(), IdlError> {
    for node in items(list) {
        let name = format!("{group}{}", name_of(node)?);
        match node.get("accounts") {
            Some(members) => add_accounts(members, &format!("{name}_"), accounts)?,
            None => accounts.push(Account {
                may_be_none: node["optional"] == true || node["isOptional"] == true,
                ..Account::new(&name)
            }),
        }
    }
    Ok(())
}
