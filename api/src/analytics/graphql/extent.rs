//! Limits on the size of a query, once its fragments are spread.

use std::collections::{HashMap, HashSet};

use async_graphql::parser::types::{ExecutableDocument, OperationType, Selection, SelectionSet};

/// The parser recurses over these.
const MOST_BRACKETS: usize = 48;
const MOST_ROOTS: usize = 20;
const MOST_ALIASES: usize = 100;
const LONGEST_ALIAS: usize = 64;
/// Each copy of a field is written for each of a root field's items.
const MOST_COPIES: usize = 4;
/// Each use of a variable copies its value.
const MOST_COPIED_BYTES: usize = 16 << 20;
const MOST_SELECTIONS: usize = 1000;
/// Introspection goes deeper than the limit on depth, and grows with each of these that it nests.
const LISTS_OF_TYPES: [&str; 4] = ["fields", "inputFields", "interfaces", "possibleTypes"];
const MOST_LISTS: usize = 2;

struct Walk<'d> {
    document: &'d ExecutableDocument,
    most_depth: usize,
    roots: usize,
    aliases: usize,
    selections: usize,
    /// The aliases of each field, under the root field that it is in.
    copies: HashMap<&'d str, HashSet<&'d str>>,
}

/// How far down a selection is.
#[derive(Clone, Copy, Default)]
struct Level {
    depth: usize,
    /// Within introspection, how many lists it is in.
    lists: Option<usize>,
    nesting: usize,
}

/// What can be told without parsing it. `size` is that of the whole request.
pub(super) fn check_text(query: &str, size: usize) -> Result<(), String> {
    at_most(
        query.matches('$').count(),
        MOST_COPIED_BYTES / size,
        "uses of variables, for its size",
    )?;
    let (mut rest, mut open) = (query, 0usize);
    while let Some(at) = rest.find(['{', '[', '}', ']', '"', '#']) {
        let (found, after) = rest[at..].split_at(1);
        rest = match found {
            "#" => after.split_once(['\n', '\r']).map_or("", |(_, rest)| rest),
            "\"" => after_string(after),
            _ => {
                open = if "{[".contains(found) { open + 1 } else { open.saturating_sub(1) };
                at_most(open, MOST_BRACKETS, "levels of brackets")?;
                after
            }
        };
    }
    Ok(())
}

/// What follows a string, from what follows its first quote.
fn after_string(text: &str) -> &str {
    let (mut rest, end, escapes) = match text.strip_prefix("\"\"") {
        Some(rest) => (rest, "\"\"\"", &["\\\"\"\""][..]),
        None => (text, "\"", &["\\\"", "\\\\"][..]),
    };
    while let Some(first) = rest.chars().next().filter(|_| !rest.starts_with(end)) {
        let escaped = escapes.iter().find_map(|escape| rest.strip_prefix(escape));
        rest = escaped.unwrap_or(&rest[first.len_utf8()..]);
    }
    rest.strip_prefix(end).unwrap_or_default()
}

pub(super) fn check(document: &ExecutableDocument, most_depth: usize) -> Result<(), String> {
    let mut walk =
        Walk { document, most_depth, roots: 0, aliases: 0, selections: 0, copies: HashMap::new() };
    for (_, operation) in document.operations.iter() {
        walk.roots = 0;
        walk.visit(&operation.node.selection_set.node, Level::default())?;
        // If a second one failed, the reply would lose the id of the job that the first began.
        if operation.node.ty == OperationType::Mutation {
            at_most(walk.roots - typenames(&operation.node.selection_set.node), 1, "mutation")?;
        }
    }
    // Validation goes through the fragments that no operation spreads, too.
    walk = Walk { selections: 0, ..walk };
    document.fragments.values().try_for_each(|fragment| {
        (walk.aliases, walk.most_depth) = (0, usize::MAX);
        walk.visit(&fragment.node.selection_set.node, Level { depth: 1, ..Level::default() })
    })
}

/// Some clients add these by themselves.
fn typenames(selections: &SelectionSet) -> usize {
    let is_typename =
        |it: &Selection| matches!(it, Selection::Field(it) if it.node.name.node == "__typename");
    selections.items.iter().filter(|it| is_typename(&it.node)).count()
}

fn at_most(count: usize, most: usize, what: &str) -> Result<(), String> {
    (count <= most).then_some(()).ok_or_else(|| format!("the query has more than {most} {what}"))
}

impl<'d> Walk<'d> {
    fn visit(&mut self, selections: &'d SelectionSet, mut level: Level) -> Result<(), String> {
        level.nesting += 1;
        at_most(level.nesting, MOST_BRACKETS, "levels of fields and fragments")?;
        for selection in &selections.items {
            self.selections += 1;
            at_most(self.selections, MOST_SELECTIONS, "fields")?;
            match &selection.node {
                Selection::InlineFragment(it) => self.visit(&it.node.selection_set.node, level)?,
                Selection::FragmentSpread(spread) => {
                    let found = self.document.fragments.get(&spread.node.fragment_name.node);
                    found
                        .into_iter()
                        .try_for_each(|it| self.visit(&it.node.selection_set.node, level))?;
                }
                Selection::Field(field) => {
                    let name = field.node.name.node.as_str();
                    let lists = level.lists.or(["__schema", "__type"].contains(&name).then_some(0));
                    let lists =
                        lists.map(|lists| lists + usize::from(LISTS_OF_TYPES.contains(&name)));
                    self.roots += usize::from(level.depth == 0);
                    self.aliases += usize::from(field.node.alias.is_some());
                    at_most(self.roots, MOST_ROOTS, "root fields, aliases included")?;
                    at_most(self.aliases, MOST_ALIASES, "aliases")?;
                    let key = field.node.response_key().node.as_str();
                    at_most(key.len(), LONGEST_ALIAS, "characters in a name")?;
                    if level.depth == 0 {
                        self.copies.clear();
                    } else if self.most_depth < usize::MAX {
                        let keys = self.copies.entry(name).or_default();
                        keys.insert(key);
                        at_most(keys.len(), MOST_COPIES, "aliases of one field")?;
                    }
                    match lists {
                        Some(lists) => {
                            at_most(lists, MOST_LISTS, "levels of depth in lists of types")?
                        }
                        None => at_most(level.depth + 1, self.most_depth, "levels of depth")?,
                    }
                    self.visit(
                        &field.node.selection_set.node,
                        Level { depth: level.depth + 1, lists, ..level },
                    )?;
                }
            }
        }
        Ok(())
    }
}
