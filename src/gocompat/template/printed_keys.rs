//! Determines which keys a template can print, by static analysis of its syntax tree.

use std::collections::BTreeSet;

use gotmpl::parse::{BranchNode, Expr, ListNode, Node, PipeNode};

use crate::features::key_pattern::{ANY_TEXT, KeyPattern};

/// If the analysis exceeds any of these limits, it gives up and the keys count as unknown.
const MAX_DEPTH: usize = 64;
const MAX_STEPS: usize = 20_000;
const MAX_OPEN_LINES: usize = 64;
const MAX_KEY_BYTES: usize = 512;
const MAX_LOOP_ROUNDS: usize = 3;
/// Functions that print a line break of their own.
const MULTI_LINE: [&str; 7] = [
    "println",
    "nindent",
    "wrap",
    "wrapWith",
    "toPrettyJson",
    "mustToPrettyJson",
    "b64dec",
];

/// The state of the output line that is being printed.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Line {
    /// Before its `=`, with the pattern of the key so far.
    Key(String),
    Value,
}

/// Every state that the current line can be in, over all branches.
type Lines = BTreeSet<Line>;

/// Patterns for the keys that `body` can print, or `None` if they cannot be determined.
pub fn printable_keys(body: &ListNode) -> Option<BTreeSet<KeyPattern>> {
    let mut walk = KeyAnalysis::default();
    let last = walk.list(body, [Line::Key(String::new())].into(), 0)?;
    walk.text("\n", last)?;
    Some(walk.keys).filter(|keys| !keys.is_empty())
}

/// Walks every branch of a template, and collects the keys of the lines that it prints.
#[derive(Default)]
struct KeyAnalysis {
    keys: BTreeSet<KeyPattern>,
    /// The lines at each `break` and `continue` of the innermost loop.
    jumps: Lines,
    steps: usize,
}

impl KeyAnalysis {
    fn list(&mut self, list: &ListNode, mut lines: Lines, depth: usize) -> Option<Lines> {
        for node in &list.nodes {
            self.steps += lines.len();
            if depth > MAX_DEPTH || self.steps > MAX_STEPS || lines.len() > MAX_OPEN_LINES {
                return None;
            }
            lines = match node {
                Node::Text(text) => self.text(&text.text, lines)?,
                Node::Action(action) => self.action(&action.pipe, lines)?,
                Node::If(branch) | Node::With(branch) => {
                    let taken = self.list(&branch.body, lines.clone(), depth + 1)?;
                    &taken | &self.otherwise(branch, lines, depth)?
                }
                Node::Range(branch) => {
                    let looped = self.repeat(&branch.body, lines.clone(), depth + 1)?;
                    &looped | &self.otherwise(branch, lines, depth)?
                }
                Node::List(list) => self.list(list, lines, depth + 1)?,
                Node::Break(_) | Node::Continue(_) => {
                    self.jumps.append(&mut lines);
                    lines
                }
                Node::Define(_) => lines,
                Node::Template(_) => return None,
            };
        }
        Some(lines)
    }

    fn otherwise(&mut self, branch: &BranchNode, lines: Lines, depth: usize) -> Option<Lines> {
        match &branch.else_body {
            _ if may_break_line(&branch.pipe, depth) => None,
            Some(body) => self.list(body, lines, depth + 1),
            None => Some(lines),
        }
    }

    /// Walks a loop's body until another round would add nothing.
    fn repeat(&mut self, body: &ListNode, mut lines: Lines, depth: usize) -> Option<Lines> {
        let outer_jumps = std::mem::take(&mut self.jumps);
        for _ in 0..MAX_LOOP_ROUNDS {
            let mut after = self.list(body, lines.clone(), depth)?;
            after.append(&mut self.jumps);
            if after.is_subset(&lines) {
                self.jumps = outer_jumps;
                return Some(lines);
            }
            lines.append(&mut after);
        }
        None
    }

    fn action(&mut self, pipe: &PipeNode, lines: Lines) -> Option<Lines> {
        if let ([], [command]) = (pipe.decl.as_slice(), pipe.commands.as_slice())
            && let [Expr::String(_, literal)] = command.args.as_slice()
        {
            self.text(literal, lines)
        } else if may_break_line(pipe, 0) {
            None
        } else if pipe.decl.is_empty() {
            self.text(&ANY_TEXT.to_string(), lines)
        } else {
            Some(lines)
        }
    }

    fn text(&mut self, text: &str, lines: Lines) -> Option<Lines> {
        let feed = |line| text.chars().try_fold(line, |line, it| self.feed(line, it));
        lines.into_iter().map(feed).collect()
    }

    fn feed(&mut self, line: Line, character: char) -> Option<Line> {
        let Line::Key(mut key) = line else {
            let is_over = character == '\n';
            return Some(if is_over {
                Line::Key(String::new())
            } else {
                line
            });
        };
        match character {
            '=' => {
                self.keys.insert(KeyPattern::new(key));
                return Some(Line::Value);
            }
            // The line has no `=` of its own, so an action must print it.
            '\n' => {
                if let Some((start, _)) = key.split_once(ANY_TEXT) {
                    self.keys.insert(KeyPattern::starting_with(start));
                }
                key.clear();
            }
            // Lines are trimmed, and a key with a space inside it is never published.
            _ if character.is_whitespace() && key.trim_matches(ANY_TEXT).is_empty() => {}
            ANY_TEXT if key.ends_with(ANY_TEXT) => {}
            _ => key.push(character),
        }
        (key.len() <= MAX_KEY_BYTES).then_some(Line::Key(key))
    }
}

/// Whether the pipeline's result may contain a line break. Features are assumed to contain none.
fn may_break_line(pipe: &PipeNode, depth: usize) -> bool {
    fn may(expression: &Expr, depth: usize) -> bool {
        match expression {
            _ if depth > MAX_DEPTH => true,
            Expr::String(_, literal) => literal.contains('\n'),
            Expr::Identifier(_, name) => MULTI_LINE.contains(&name.as_str()),
            Expr::Pipe(_, pipe) => may_break_line(pipe, depth + 1),
            Expr::Chain(_, inner, _) => may(inner, depth + 1),
            _ => false,
        }
    }
    let mut arguments = pipe.commands.iter().flat_map(|command| &command.args);
    arguments.any(|argument| may(argument, depth))
}

#[cfg(test)]
mod tests {
    use crate::gocompat::template::Template;

    #[test]
    fn the_keys_follow_every_branch_and_are_any_where_they_cannot_be_told() {
        for (source, keys) in [
            ("a=1\n  b={{ .x }}{{ .y }}", "a b"),
            (
                "{{ range .a.b }}gpu-{{ .id }}.present=true\n{{ end }}",
                "gpu-*.present",
            ),
            (
                "{{ range .a.b -}}\n x-{{ .id }}=1{{ \"\\n\" }}\n{{- end }}",
                "x-*",
            ),
            ("{{ if .a }}x{{ else if .b }}y{{ end }}-z=1", "-z x-z y-z"),
            ("{{ $n := len .a }}count={{ $n }}", "count"),
            (
                "{{ range .a }}a{{ if . }}=1\n{{ continue }}{{ end }}b=2\n{{ end }}",
                "a ab",
            ),
            ("x-{{ .pair }}.y", "x-*"),
            ("{{ printf \"%s=%s\" .a .b }}", "*"),
            ("{{ range .a }}x{{ end }}=1", "*"),
            ("a={{ println .x }}b=1", "*"),
            ("{{ $end := \"\\n\" }}a=1{{ $end }}b=1", "*"),
            ("{{ define \"t\" }}a=1{{ end }}{{ template \"t\" }}", "*"),
            ("no pair", "*"),
        ] {
            let found = Template::compile(source).unwrap().keys();
            let found: Vec<_> = found.iter().map(ToString::to_string).collect();
            assert_eq!(found.join(" "), keys, "{source}");
        }
    }
}
