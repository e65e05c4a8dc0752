//! Reads the notation that the built-in programs are described in.
//!
//! A statement goes on over the indented lines after it, and `#` begins a comment.
//!
//! | Statement | Says |
//! |---|---|
//! | `program NAME ADDRESS` | what follows is of this program |
//! | `extend NAME ADDRESS` | the same, and it has all that the one before it has |
//! | `call NAMES FIELDS @ ACCOUNTS` | instructions, with `,` between their names |
//! | `names NAME …` | instructions of which nothing else is known |
//! | `event NAME FIELDS` | an event |
//! | `type NAME FIELDS`, `enum NAME NUMBER VARIANTS` | a type. A variant is `Name` or `Name:type` |
//! | `trade EVENT KEY=FIELDS …` | a [`TradeEvent`], by the names of its fields. `on` is its side |
//! | `nested` | its swaps move tokens through another program |
//!
//! A name is followed by `=` and its tag in hex, unless that is Anchor's. A field is `name:type`.
//! `|` marks where an older version ended, and `...` that the rest is not known. A type is a number
//! such as `u64`, `bool`, `key`, `text`, `seed` (text with a 64-bit length), `rest` (text to the
//! end), `T?`, `[T]`, `T*` (items to the end) or a name. An account is `_` if it is not worth
//! showing, has `?` if it may be left out, and has its [`Role`]s after `=`.
//!
//! The files are part of the program, so a mistake in one is a panic, which any test meets.

use super::super::Idl;
use super::super::layout::{Account, Count, Field, Layout, Number, Type, Variant, discriminator};
use super::{BuiltIn, FeeSide, Meaning, Role, TradeEvent};

type Word = &'static str;

#[derive(Default)]
struct Parser {
    program: BuiltIn,
    types: Vec<(Word, Type)>,
}

pub(super) fn parse(text: &'static str) -> Vec<BuiltIn> {
    let mut statements: Vec<Vec<Word>> = Vec::new();
    for line in text.lines().filter_map(|line| line.split('#').next()) {
        match statements.last_mut().filter(|_| line.is_empty() || line.starts_with(' ')) {
            Some(statement) => statement.extend(line.split_whitespace()),
            None if line.is_empty() => {}
            None => statements.push(line.split_whitespace().collect()),
        }
    }
    let (mut programs, mut inherited) = (Vec::new(), &[][..]);
    for own in statements.chunk_by(|_, next| !matches!(next[0], "program" | "extend")) {
        let ([head @ .., name, address], body) = (&own[0][..], &own[1..]) else {
            panic!("{:?} does not name a program", own[0]);
        };
        let mut parser = Parser::default();
        parser.program.idl = Idl::new(name, address, "").expect("a program's address");
        let earlier = if head == ["extend"] { inherited } else { &[] };
        earlier.iter().chain(body).for_each(|statement| parser.statement(statement));
        let BuiltIn { idl, .. } = parser.program;
        programs.push(BuiltIn { idl: idl.finish(Default::default()), ..parser.program });
        inherited = body;
    }
    programs
}

impl Parser {
    fn statement(&mut self, words: &[Word]) {
        match *words {
            ["call", names, ref rest @ ..] => {
                names.split(',').for_each(|name| self.call(name, rest))
            }
            ["names", ref names @ ..] => names.iter().for_each(|name| self.call(name, &["..."])),
            ["event", name, ref fields @ ..] => {
                self.program.idl.events.push(self.layout("event", name, fields));
            }
            ["type", name, ref fields @ ..] => {
                self.types.push((name, Type::Struct(self.fields(fields))));
            }
            ["enum", name, number, ref variants @ ..] => {
                let variant = |(word, number): (&Word, u64)| match word.split_once(':') {
                    Some((name, contents)) => Variant::new(number, name, Some(self.kind(contents))),
                    None => Variant::new(number, word, None),
                };
                let variants = variants.iter().zip(0..).map(variant).collect();
                self.types.push((name, Type::Enum(Number::named(number).expect(number), variants)));
            }
            ["trade", name, ref settings @ ..] => self.program.trades.push(trade(name, settings)),
            ["nested"] => self.program.is_nested = true,
            _ => panic!("{words:?} is not a statement"),
        }
    }

    fn call(&mut self, name: Word, words: &[Word]) {
        let mut halves = words.split(|word| *word == "@");
        let mut layout = self.layout("global", name, halves.next().unwrap_or_default());
        let mut roles = Vec::new();
        for (position, word) in halves.flatten().enumerate() {
            let mut parts = word.split('=');
            let name = parts.next().unwrap_or_default();
            let mut account =
                Account { may_be_left_out: name.ends_with('?'), ..Account::new(name) };
            account.key.take_if(|_| name.starts_with('_'));
            layout.accounts.push(account);
            roles.extend(parts.map(|name| (role(name), position)));
        }
        if !roles.is_empty() {
            self.program.meanings.push(Meaning { layout: layout.clone(), roles });
        }
        self.program.idl.instructions.push(layout);
    }

    fn layout(&self, space: &str, name: Word, fields: &[Word]) -> Layout {
        let layout = match name.split_once('=') {
            // No bytes at all, where `=` alone is any.
            Some((name, "none")) => {
                Layout { size: Some(0), ..Layout::tagged(name.into(), Vec::new()) }
            }
            Some((name, tag)) => Layout::tagged(name.into(), hex::decode(tag).expect(tag)),
            None => Layout::tagged(name.into(), discriminator(&format!("{space}:{name}"))),
        };
        Layout { fields: self.fields(fields), is_partial: fields.contains(&"..."), ..layout }
    }

    fn fields(&self, words: &[Word]) -> Vec<Field> {
        let field = |(at, word): (usize, &Word)| {
            let (name, kind) = word.split_once(':').expect(word);
            let is_addition = words[..at].last() == Some(&"|");
            Field { is_addition, ..Field::new(name, self.kind(kind)) }
        };
        words
            .iter()
            .enumerate()
            .filter(|(_, word)| !["|", "..."].contains(word))
            .map(field)
            .collect()
    }

    fn kind(&self, word: Word) -> Type {
        let inner = |start: usize| Box::new(self.kind(&word[start..word.len() - 1]));
        match word {
            _ if word.ends_with('?') => inner(0).optional(),
            _ if word.ends_with('*') => Type::List(Count::Rest, inner(0)),
            _ if word.ends_with(']') => Type::List(Count::Prefixed(Number::U32), inner(1)),
            "bool" => Type::Bool(Number::U8),
            "key" => Type::Address,
            "text" => Type::Text.counted(),
            "seed" => Type::Sized(Count::Prefixed(Number::unsigned(8)), Type::Text.into()),
            "rest" => Type::Text,
            _ => Number::named(word).map(Type::Number).unwrap_or_else(|| {
                self.types.iter().rfind(|(name, _)| *name == word).expect(word).1.clone()
            }),
        }
    }
}

fn role(name: &str) -> Role {
    match name {
        "pool" => Role::Pool,
        "vault" => Role::Vault,
        "keeper" => Role::Keeper,
        "trader" => Role::Trader,
        "receiver" => Role::Receiver,
        "routed" => Role::Routed,
        "creator" => Role::Creator,
        "mint" => Role::Mint,
        "token" => Role::Token,
        "metadata" => Role::Metadata,
        _ => panic!("{name} is not a role"),
    }
}

fn trade(name: Word, settings: &[Word]) -> TradeEvent {
    let fields = |key: &str| -> Vec<Word> {
        let lists = settings.iter().filter_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        lists.flat_map(|list| list.split(',')).collect()
    };
    let side = match fields("on")[..] {
        ["input"] => FeeSide::Input,
        ["quote"] => FeeSide::Quote,
        [flag] => FeeSide::InputIf(flag),
        [before, after] => FeeSide::InputIfDiffer(before, after),
        _ => panic!("{name} does not say which side its fee is on"),
    };
    let [lamports, quote, unless] = ["lamports", "quote", "unless"].map(|key| fields(key).pop());
    let (within, apart) = (fields("within"), fields("apart"));
    TradeEvent { name, within, apart, side, lamports, quote, unless }
}
