//! Builds trees of located nodes from the parser's events, within limits.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, Tag};

use super::Flaw;
use crate::gocompat::yaml_scalar;

/// The deepest nesting of lists and maps, counting what aliases bring.
pub const MAX_DEPTH: usize = 64;
/// The most keys and values in one file.
pub const MAX_NODES: usize = 5_000_000;
/// The most that a file's aliases may stand for, in bytes of text plus [`NODE_BYTES`] a node.
pub const MAX_ALIASED_BYTES: usize = 16 << 20;
const NODE_BYTES: usize = 32;

/// Cheap to clone, which is what an alias does.
#[derive(Clone, Debug)]
pub struct Node {
    pub line: usize,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    Text {
        text: Arc<str>,
        /// Written with no quotes and no tag.
        bare: bool,
    },
    List(Arc<[Node]>),
    /// No two keys are the same. Each node has its key's line.
    Map(Arc<[Entry]>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Arc<str>,
    /// Whether the key is written with no quotes and no tag.
    pub bare: bool,
    /// Whether the map has this key written out earlier too. Overriding a merged key is no repeat.
    pub is_repeated: bool,
    pub node: Node,
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// The value of `key`, in any case, if this is a map that has it.
    pub fn get(&self, key: &str) -> Option<&Value> {
        let Value::Map(entries) = &self.value else {
            return None;
        };
        let spellings = entries.iter().filter(|it| it.key.eq_ignore_ascii_case(key));
        Some(&spellings.max_by_key(|it| &it.key)?.node.value)
    }
}

/// The root of each document that is not empty.
pub(super) fn build(text: &str) -> Result<Vec<Node>, Flaw> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    options.block_scalar_eof_without_line_feed = true;
    let mut builder = Builder::default();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) =
            event.map_err(|error| bad_syntax(text, error.marker().line(), error.info()))?;
        builder.accept(event, span.start.line())?;
    }
    builder.roots.retain(|root| !root.is_null());
    Ok(builder.roots)
}

/// Text pasted from a web page has no-break spaces, which nobody can see, and which the parser
/// trips over only further down.
fn bad_syntax(text: &str, line: usize, cause: String) -> Flaw {
    let is_pasted = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|it| it.contains('\u{a0}'))
    };
    let cause = match text.lines().take(line).position(is_pasted) {
        Some(index) => format!("{cause}; line {} has a no-break space", index + 1),
        None => cause,
    };
    Flaw { line, cause }
}

#[derive(Default)]
struct Builder {
    roots: Vec<Node>,
    /// The lists and maps that have begun and not ended, outermost first.
    open: Vec<Open>,
    anchors: HashMap<usize, (Node, Size)>,
    nodes: usize,
    aliased_bytes: usize,
}

struct Open {
    line: usize,
    anchor: usize,
    /// In a map, keys and values take turns.
    children: Vec<Node>,
    size: Size,
}

/// What a node comes to with its aliases written out.
#[derive(Clone, Copy)]
struct Size {
    bytes: usize,
    depth: usize,
}

impl Builder {
    fn accept(&mut self, event: Event<'_>, line: usize) -> Result<(), Flaw> {
        let flaw = |cause| Err(Flaw { line, cause });
        let too_deep = || flaw(format!("nested deeper than the limit of {MAX_DEPTH}"));
        self.nodes += usize::from(event.is_node());
        if self.nodes > MAX_NODES {
            return flaw(format!(
                "more keys and values than the limit of {MAX_NODES}"
            ));
        }
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let size = Size {
                    bytes: NODE_BYTES + text.len(),
                    depth: 0,
                };
                let value = leaf(&text, style, tag.as_deref());
                self.add(Node { line, value }, size, anchor);
            }
            Event::Alias(anchor) => {
                let Some((Node { value, .. }, size)) = self.anchors.get(&anchor).cloned() else {
                    return flaw("an alias is inside the value that it names".to_owned());
                };
                self.aliased_bytes += size.bytes;
                if self.aliased_bytes > MAX_ALIASED_BYTES {
                    let limit = MAX_ALIASED_BYTES >> 20;
                    return flaw(format!("aliases expand past the limit of {limit} MiB"));
                }
                if self.open.len() + size.depth > MAX_DEPTH {
                    return too_deep();
                }
                self.add(Node { line, value }, size, 0);
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                if self.open.len() == MAX_DEPTH {
                    return too_deep();
                }
                self.open.push(Open {
                    line,
                    anchor,
                    children: Vec::new(),
                    size: Size {
                        bytes: NODE_BYTES,
                        depth: 1,
                    },
                });
            }
            Event::SequenceEnd | Event::MappingEnd => {
                if let Some(open) = self.open.pop() {
                    let value = match event {
                        Event::MappingEnd => map(&open.children)?,
                        _ => Value::List(open.children.into()),
                    };
                    let line = open.line;
                    self.add(Node { line, value }, open.size, open.anchor);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// `anchor` is 0 for a node that has none.
    fn add(&mut self, node: Node, size: Size, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), size));
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.size.bytes += size.bytes;
                parent.size.depth = parent.size.depth.max(size.depth + 1);
                parent.children.push(node);
            }
            None => self.roots.push(node),
        }
    }
}

fn leaf(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Value {
    let bare = style == ScalarStyle::Plain && tag.is_none();
    if (bare && yaml_scalar::is_null(text))
        || tag.is_some_and(|it| it.is_yaml_core_schema_tag("null"))
    {
        return Value::Null;
    }
    let text = text.into();
    Value::Text { text, bare }
}

/// As in Go, a later key replaces an earlier one, and a merge counts where it is written.
fn map(children: &[Node]) -> Result<Value, Flaw> {
    let mut entries = Vec::with_capacity(children.len() / 2);
    let mut written = HashSet::with_capacity(children.len() / 2);
    for [Node { line, value: key }, Node { value, .. }] in children.as_chunks().0 {
        let line = *line;
        let flaw = |cause: &str| Flaw {
            line,
            cause: cause.to_owned(),
        };
        match key {
            Value::Text { text, bare: true } if &**text == "<<" => {
                merge(value, &mut entries)
                    .ok_or_else(|| flaw("<< takes a map or a list of maps"))?;
            }
            Value::Text { text, bare } => entries.push(Entry {
                bare: *bare,
                is_repeated: !written.insert(text),
                key: Arc::clone(text),
                node: Node {
                    line,
                    value: value.clone(),
                },
            }),
            Value::Null => return Err(flaw("a key is empty or null; put it in quotes")),
            Value::List(_) | Value::Map(_) => {
                return Err(flaw(
                    "a key is a list or a map; text that starts with { or [ needs quotes",
                ));
            }
        }
    }
    let mut seen = HashSet::with_capacity(entries.len());
    entries.reverse();
    entries.retain(|entry| seen.insert(Arc::clone(&entry.key)));
    Ok(Value::Map(entries.into_iter().rev().collect()))
}

fn merge(source: &Value, entries: &mut Vec<Entry>) -> Option<()> {
    let mut add = |source: &Value| {
        let Value::Map(more) = source else {
            return None;
        };
        entries.extend_from_slice(more);
        Some(())
    };
    match source {
        // The first map in a list wins.
        Value::List(maps) => maps.iter().rev().try_for_each(|map| add(&map.value)),
        _ => add(source),
    }
}
