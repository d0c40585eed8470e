//! Builds a tree for each document from the parser's events, and enforces the limits on size and
//! depth.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, Tag};

use super::ParseFailure;
use crate::gocompat::yaml_scalar;

/// The deepest nesting of lists and maps, counting what aliases bring.
pub const MAX_DEPTH: usize = 64;
/// The most keys and values in one file.
pub const MAX_NODES: usize = 5_000_000;
/// The most that a file's aliases may expand to, counted as bytes of text plus [`NODE_BYTES`] for
/// each node.
pub const MAX_ALIASED_BYTES: usize = 16 << 20;
const NODE_BYTES: usize = 32;

/// A value and its line. An alias clones one, which is cheap.
#[derive(Clone, Debug)]
pub struct YamlNode {
    pub line: usize,
    pub value: YamlValue,
}

#[derive(Clone, Debug)]
pub enum YamlValue {
    Null,
    Text {
        text: Arc<str>,
        /// Written with no quotes and no tag.
        bare: bool,
    },
    List(Arc<[YamlNode]>),
    /// No two keys are the same. Each node has its key's line.
    Map(Arc<[MapEntry]>),
}

#[derive(Clone, Debug)]
pub struct MapEntry {
    pub key: Arc<str>,
    /// Whether the key is written with no quotes and no tag.
    pub bare: bool,
    /// Whether the map has this key written out earlier too. Overriding a merged key is no repeat.
    pub is_repeated: bool,
    pub node: YamlNode,
}

impl YamlNode {
    pub fn is_null(&self) -> bool {
        matches!(self.value, YamlValue::Null)
    }

    /// The value of `key`, in any case, if this is a map that has it.
    pub fn get(&self, key: &str) -> Option<&YamlValue> {
        self.child(key).map(|node| &node.value)
    }

    /// As [`Self::get`], with the line.
    pub fn child(&self, key: &str) -> Option<&Self> {
        let YamlValue::Map(entries) = &self.value else {
            return None;
        };
        let spellings = entries.iter().filter(|it| it.key.eq_ignore_ascii_case(key));
        Some(&spellings.max_by_key(|it| &it.key)?.node)
    }
}

/// Parses `text`, and returns the root of each document that is not empty.
pub(super) fn build(text: &str) -> Result<Vec<YamlNode>, ParseFailure> {
    let mut options = Options::default();
    options.set_emit_comments(false);
    options.block_scalar_eof_without_line_feed = true;
    let mut builder = TreeBuilder::default();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) =
            event.map_err(|error| bad_syntax(text, error.marker().line(), error.info()))?;
        builder.accept(event, span.start.line())?;
    }
    builder.roots.retain(|root| !root.is_null());
    Ok(builder.roots)
}

/// Adds a hint to a syntax error if an invisible character may have caused it.
fn bad_syntax(text: &str, line: usize, cause: String) -> ParseFailure {
    // Text pasted from a web page has no-break spaces, and the parser fails only on a later line.
    let has_no_break_space = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|it| it.contains('\u{a0}'))
    };
    if let Some(index) = text.lines().take(line).position(has_no_break_space) {
        let cause = format!("{cause}; line {} has a no-break space", index + 1);
        return ParseFailure { line, cause };
    }
    // The parser fails on the line with the tab, or on the one with text before it. Earlier lines
    // are not checked, since a template may well have tabs.
    let is_indented_with_tab = |line: &str| line.trim_start_matches(' ').starts_with('\t');
    let rest = text.lines().zip(1..).skip(line.saturating_sub(1));
    let mut suspects = rest.filter(|(text, _)| !text.trim().is_empty()).take(2);
    match suspects.find(|(text, _)| is_indented_with_tab(text)) {
        Some((_, line)) => ParseFailure {
            line,
            cause: "YAML does not allow tabs for indentation; use spaces".to_owned(),
        },
        None => ParseFailure { line, cause },
    }
}

#[derive(Default)]
struct TreeBuilder {
    roots: Vec<YamlNode>,
    /// The lists and maps that have begun and not ended, outermost first.
    open: Vec<OpenCollection>,
    anchors: HashMap<usize, (YamlNode, ExpandedSize)>,
    nodes: usize,
    aliased_bytes: usize,
}

/// A list or a map whose end has not been parsed yet.
struct OpenCollection {
    line: usize,
    anchor: usize,
    /// In a map, keys and values alternate.
    children: Vec<YamlNode>,
    size: ExpandedSize,
}

/// The size of a node with its aliases expanded.
#[derive(Clone, Copy)]
struct ExpandedSize {
    bytes: usize,
    depth: usize,
}

impl TreeBuilder {
    fn accept(&mut self, event: Event<'_>, line: usize) -> Result<(), ParseFailure> {
        let invalid = |cause| Err(ParseFailure { line, cause });
        let too_deep = || invalid(format!("nested deeper than the limit of {MAX_DEPTH}"));
        self.nodes += usize::from(event.is_node());
        if self.nodes > MAX_NODES {
            return invalid(format!(
                "more keys and values than the limit of {MAX_NODES}"
            ));
        }
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let size = ExpandedSize {
                    bytes: NODE_BYTES + text.len(),
                    depth: 0,
                };
                let value = leaf(&text, style, tag.as_deref());
                self.add(YamlNode { line, value }, size, anchor);
            }
            Event::Alias(anchor) => {
                let Some((YamlNode { value, .. }, size)) = self.anchors.get(&anchor).cloned()
                else {
                    return invalid("an alias is inside the value that it names".to_owned());
                };
                self.aliased_bytes += size.bytes;
                if self.aliased_bytes > MAX_ALIASED_BYTES {
                    let limit = MAX_ALIASED_BYTES >> 20;
                    return invalid(format!("aliases expand past the limit of {limit} MiB"));
                }
                if self.open.len() + size.depth > MAX_DEPTH {
                    return too_deep();
                }
                self.add(YamlNode { line, value }, size, 0);
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                if self.open.len() == MAX_DEPTH {
                    return too_deep();
                }
                self.open.push(OpenCollection {
                    line,
                    anchor,
                    children: Vec::new(),
                    size: ExpandedSize {
                        bytes: NODE_BYTES,
                        depth: 1,
                    },
                });
            }
            Event::SequenceEnd | Event::MappingEnd => {
                if let Some(open) = self.open.pop() {
                    let value = match event {
                        Event::MappingEnd => map(&open.children)?,
                        _ => YamlValue::List(open.children.into()),
                    };
                    let line = open.line;
                    self.add(YamlNode { line, value }, open.size, open.anchor);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a finished node to its parent. `anchor` is 0 for a node that has none.
    fn add(&mut self, node: YamlNode, size: ExpandedSize, anchor: usize) {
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

fn leaf(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> YamlValue {
    let bare = style == ScalarStyle::Plain && tag.is_none();
    if (bare && yaml_scalar::is_null(text))
        || tag.is_some_and(|it| it.is_yaml_core_schema_tag("null"))
    {
        return YamlValue::Null;
    }
    let text = text.into();
    YamlValue::Text { text, bare }
}

/// Builds a map from alternating keys and values. As in Go, a later key replaces an earlier one,
/// and a merge (`<<`) applies at the point where it is written.
fn map(children: &[YamlNode]) -> Result<YamlValue, ParseFailure> {
    let mut entries = Vec::with_capacity(children.len() / 2);
    let mut written = HashSet::with_capacity(children.len() / 2);
    for [YamlNode { line, value: key }, YamlNode { value, .. }] in children.as_chunks().0 {
        let line = *line;
        let invalid = |cause: &str| ParseFailure {
            line,
            cause: cause.to_owned(),
        };
        match key {
            YamlValue::Text { text, bare: true } if &**text == "<<" => {
                merge(value, &mut entries)
                    .ok_or_else(|| invalid("<< takes a map or a list of maps"))?;
            }
            YamlValue::Text { text, bare } => entries.push(MapEntry {
                bare: *bare,
                is_repeated: !written.insert(text),
                key: Arc::clone(text),
                node: YamlNode {
                    line,
                    value: value.clone(),
                },
            }),
            YamlValue::Null => return Err(invalid("a key is empty or null; put it in quotes")),
            YamlValue::List(_) | YamlValue::Map(_) => {
                return Err(invalid(
                    "a key is a list or a map; text that starts with { or [ needs quotes",
                ));
            }
        }
    }
    let mut seen = HashSet::with_capacity(entries.len());
    entries.reverse();
    entries.retain(|entry| seen.insert(Arc::clone(&entry.key)));
    Ok(YamlValue::Map(entries.into_iter().rev().collect()))
}

/// Adds the entries of a merge key's value. Returns `None` unless that is a map or a list of maps.
fn merge(source: &YamlValue, entries: &mut Vec<MapEntry>) -> Option<()> {
    let mut add = |source: &YamlValue| {
        let YamlValue::Map(more) = source else {
            return None;
        };
        entries.extend_from_slice(more);
        Some(())
    };
    match source {
        // The first map in a list wins.
        YamlValue::List(maps) => maps.iter().rev().try_for_each(|map| add(&map.value)),
        _ => add(source),
    }
}
