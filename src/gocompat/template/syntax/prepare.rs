//! Preprocesses a template for `gotmpl`'s parser, which differs from Go's in ways that change
//! labels: it ignores everything after a stray `end`, accepts a missing `end`, and trims more white
//! space. Line numbers are preserved.

use super::literal;
use crate::gocompat::template::{TemplateError, error::StepResult, limits::MAX_ELSE_CHAIN};

/// The characters that Go's template lexer treats as white space.
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];
/// An empty comment, at which the parser's trimming stops.
const BARRIER: &str = "{{/**/}}";

pub fn prepare(source: &str) -> Result<String, TemplateError> {
    let mut scanner = Scanner {
        rest: source,
        out: String::with_capacity(source.len()),
        blocks: Vec::new(),
    };
    let error = |rest: &str, message: &str| {
        let before = &source[..source.len() - rest.len()];
        TemplateError::at(1 + before.matches('\n').count(), message)
    };
    let mut trims_next = false;
    while scanner.text(trims_next) {
        let start = scanner.rest;
        trims_next = scanner.action().map_err(|cause| error(start, &cause))?;
    }
    match scanner.blocks.last() {
        Some(block) => Err(error(
            block.start,
            &format!("this {} has no end", block.keyword),
        )),
        None => Ok(scanner.out),
    }
}

struct Scanner<'a> {
    rest: &'a str,
    out: String,
    blocks: Vec<Block<'a>>,
}

/// An `if`, `range` or the like whose `end` is still to come.
struct Block<'a> {
    keyword: &'a str,
    /// The source from its opening action on.
    start: &'a str,
    /// How many `else if` or `else with` branches it has had so far.
    chain: usize,
    has_else: bool,
}

impl<'a> Scanner<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    fn copy(&mut self, length: usize) {
        let taken = self.take(length);
        self.out.push_str(taken);
    }

    /// Copies text, and tells whether an action follows.
    fn text(&mut self, trims_start: bool) -> bool {
        let text = self.take(self.rest.find("{{").unwrap_or(self.rest.len()));
        let mut kept = text;
        if trims_start {
            kept = kept.trim_start_matches(SPACE);
        }
        self.out.push_str(&text[..text.len() - kept.len()]);
        let mut tail = "";
        if opens_with_trim(self.rest) {
            (kept, tail) = kept.split_at(kept.trim_end_matches(SPACE).len());
        }
        if kept.starts_with(char::is_whitespace) {
            self.out.push_str(BARRIER);
        }
        self.out.push_str(kept);
        if kept.ends_with(char::is_whitespace) {
            self.out.push_str(BARRIER);
        }
        self.out.push_str(tail);
        !self.rest.is_empty()
    }

    /// Copies an action, and tells whether it trims the text that follows.
    fn action(&mut self) -> StepResult<bool> {
        let start = self.rest;
        self.copy(if opens_with_trim(start) { 4 } else { 2 });
        if let Some(comment) = self.rest.strip_prefix("/*") {
            self.copy(comment.find("*/").ok_or("a comment is not closed")? + 4);
            return self
                .close()
                .ok_or_else(|| "a comment must end its action".into());
        }
        self.nest(start)?;

        let mut previous = " ";
        loop {
            if let Some(trims) = self.close() {
                return Ok(trims);
            }
            let first = self.rest.chars().next().ok_or("an action is not closed")?;
            let length = match first {
                '"' | '`' | '\'' => literal::length(self.rest)?,
                _ if is_word(first) || matches!(first, '$' | '.' | '+' | '-') => {
                    operand_length(self.rest)
                }
                ' ' | '\t' | '\r' | '\n' | '|' | ',' | ':' | '=' | '(' | ')' => 1,
                _ => return Err(format!("unexpected {first:?} in an action")),
            };
            let token = self.take(length);
            if !may_touch(previous, token) {
                return Err(format!(
                    "a space must come before {token}; to read a key that has other characters \
                     than letters, digits and _, use index"
                ));
            }
            previous = token;
            match first {
                '"' | '`' => self.out.push_str(&literal::respell(token)?),
                _ if is_number(token) => self.out.push_str(&literal::respell_number(token)?),
                // Go lets a pipeline end in a bar.
                '|' if ends_pipeline(self.rest) => self.out.push(' '),
                _ => self.out.push_str(token),
            }
        }
    }

    /// Copies the end of an action, if that is next, and tells whether it trims.
    fn close(&mut self) -> Option<bool> {
        let marked = self.rest.strip_prefix(SPACE);
        let trims = marked.is_some_and(|rest| rest.starts_with("-}}"));
        (trims || self.rest.starts_with("}}")).then(|| {
            self.copy(if trims { 4 } else { 2 });
            trims
        })
    }

    /// Opens, continues or closes a block, if the action at `start` does.
    fn nest(&mut self, start: &'a str) -> StepResult<()> {
        let (keyword, rest) = first_word(self.rest);
        match keyword {
            "define" if !self.blocks.is_empty() => return Err("define is inside a block".into()),
            "if" | "range" | "with" | "define" | "block" => self.blocks.push(Block {
                keyword,
                start,
                chain: 0,
                has_else: matches!(keyword, "define" | "block"),
            }),
            "end" => {
                self.blocks.pop().ok_or("unexpected end")?;
            }
            "else" => {
                let block = self.blocks.last_mut().filter(|block| !block.has_else);
                let block = block.ok_or("unexpected else")?;
                match first_word(rest).0 {
                    "" => block.has_else = true,
                    word if word == block.keyword && word != "range" => block.chain += 1,
                    word => return Err(format!("else {word} cannot follow {}", block.keyword)),
                }
                if self.blocks.iter().map(|block| block.chain).sum::<usize>() > MAX_ELSE_CHAIN {
                    return Err(format!("more than {MAX_ELSE_CHAIN} else branches in a row"));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fn opens_with_trim(source: &str) -> bool {
    let rest = source.strip_prefix("{{-");
    rest.is_some_and(|rest| rest.starts_with(SPACE))
}

fn ends_pipeline(source: &str) -> bool {
    let rest = source.trim_start_matches(SPACE);
    rest.starts_with(')')
        || rest.starts_with("}}")
        || rest.starts_with("-}}") && source.starts_with(SPACE)
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn is_number(source: &str) -> bool {
    let digits = source.strip_prefix(['+', '-']).unwrap_or(source);
    let digits = digits.strip_prefix('.').unwrap_or(digits);
    digits.starts_with(|c: char| c.is_ascii_digit())
}

/// Whether `next` may follow `previous` with no space between them.
fn may_touch(previous: &str, next: &str) -> bool {
    let separates = |token: &str| token.starts_with(SPACE) || matches!(token, "|" | "," | ":");
    let opens = [
        "=", "(", "if", "range", "with", "define", "block", "template",
    ];
    let is_field = next.len() > 1 && next.starts_with('.') && !is_number(next);
    let has_fields = !(is_number(previous)
        || previous.starts_with(['"', '`', '\''])
        || matches!(previous, "." | "nil" | "true" | "false"));
    separates(previous)
        || separates(next)
        || opens.contains(&previous)
        || next == ")"
        || is_field && has_fields
}

fn first_word(source: &str) -> (&str, &str) {
    let source = source.trim_start_matches(SPACE);
    source.split_at(source.find(|c| !is_word(c)).unwrap_or(source.len()))
}

/// The length of the name, variable, field or number at the start of `source`.
fn operand_length(source: &str) -> usize {
    let is_number = is_number(source);
    let ends_operand = |&(at, character): &(usize, char)| {
        let is_exponent_sign =
            matches!(character, '+' | '-') && source[..at].ends_with(['e', 'E', 'p', 'P']);
        !(is_word(character) || is_number && (character == '.' || is_exponent_sign))
    };
    let end = source.char_indices().skip(1).find(ends_operand);
    end.map_or(source.len(), |(at, _)| at)
}
