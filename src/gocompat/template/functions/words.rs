//! Case, word breaks and abbreviation.

use super::{Function, Invocation, strings::cut};
use crate::gocompat::template::{
    error::StepResult,
    limits::BoundedString,
    unicode::{self, is_lower, is_upper, lower, upper},
    value::Value,
};

pub const FUNCTIONS: &[Function] = &[
    Function("upper", 1..=1, |call| convert(call, |_, c| Some(upper(c)))),
    Function("lower", 1..=1, |call| convert(call, |_, c| Some(lower(c)))),
    Function("title", 1..=1, |call| {
        convert(call, |before, c| {
            let is_separator = before.is_whitespace()
                || before.is_ascii() && !before.is_ascii_alphanumeric() && before != '_';
            Some(if is_separator { upper(c) } else { c })
        })
    }),
    Function("untitle", 1..=1, |call| {
        convert(call, |before, c| {
            Some(if before.is_whitespace() { lower(c) } else { c })
        })
    }),
    Function("swapcase", 1..=1, |call| {
        convert(call, |_, c| match (is_upper(c), is_lower(c)) {
            (true, _) => Some(lower(c)),
            (_, true) => Some(upper(c)),
            _ => Some(c),
        })
    }),
    // These two treat each byte as a character, as Sprig's do.
    Function("nospace", 1..=1, |call| {
        let text = input(call, 0)?;
        let characters = || text.bytes().map(char::from);
        if !characters().any(char::is_whitespace) {
            return call.string(text);
        }
        call.string(
            characters()
                .filter(|c| !c.is_whitespace())
                .collect::<String>(),
        )
    }),
    Function("initials", 1..=1, |call| {
        let characters = input(call, 0)?.bytes().map(char::from);
        call.string(by_character(characters, |before, c| {
            (before.is_whitespace() && !c.is_whitespace()).then_some(c)
        }))
    }),
    Function("camelcase", 1..=1, |call| {
        call.string(camel(input(call, 0)?))
    }),
    Function("snakecase", 1..=1, |call| {
        call.string(joined(input(call, 0)?, '_'))
    }),
    Function("kebabcase", 1..=1, |call| {
        call.string(joined(input(call, 0)?, '-'))
    }),
    Function("wrap", 2..=2, |call| {
        wrap(call, input(call, 1)?, "\n", false)
    }),
    Function("wrapWith", 3..=3, |call| {
        let newline = Some(call.str(1)?).filter(|newline| !newline.is_empty());
        wrap(call, input(call, 2)?, newline.unwrap_or("\n"), true)
    }),
    Function("abbrev", 2..=2, |call| {
        call.string(abbreviate(call.str(1)?, 0, at_least_zero(call, 0)?)?)
    }),
    Function("abbrevboth", 3..=3, |call| {
        let (start, width) = (at_least_zero(call, 0)?, at_least_zero(call, 1)?);
        call.string(abbreviate(call.str(2)?, start, width)?)
    }),
];

/// A string argument that is processed one character at a time, which is charged to the budget.
fn input<'a>(call: &'a Invocation, at: usize) -> StepResult<&'a str> {
    let text = call.str(at)?;
    call.heap.budget.work(text.len() / 2)?;
    Ok(text)
}

fn at_least_zero(call: &Invocation, at: usize) -> StepResult<usize> {
    Ok(usize::try_from(call.int(at)?).unwrap_or(0))
}

/// Converts a character, given the one before it (a space at the start). `None` deletes it.
type Conversion = fn(char, char) -> Option<char>;

fn convert(call: &Invocation, conversion: Conversion) -> StepResult<Value> {
    call.string(by_character(input(call, 0)?.chars(), conversion))
}

fn by_character(characters: impl Iterator<Item = char>, conversion: Conversion) -> String {
    let mut before = ' ';
    characters
        .filter_map(|c| conversion(std::mem::replace(&mut before, c), c))
        .collect()
}

fn is_connector(character: char) -> bool {
    character == '-' || character == '_' || character.is_whitespace()
}

/// Sprig's `camelcase`. It removes the connector before each word, capitalises the word's first
/// letter, and lower-cases any capitals that directly follow an initial capital.
fn camel(text: &str) -> String {
    let words = text.trim_start_matches(is_connector);
    let mut out = text[..text.len() - words.len()].to_owned();
    if words.is_empty() {
        // Sprig repeats the last character of a text that has no word.
        out.extend(text.chars().next_back());
    }
    let mut connector = None;
    let mut in_capitals = false;
    for (at, character) in words.char_indices() {
        if is_connector(character) {
            out.extend(connector.replace(character));
        } else if connector.take().is_some() || at == 0 {
            in_capitals = is_upper(character);
            out.push(upper(character));
        } else {
            in_capitals &= is_upper(character);
            out.push(if in_capitals {
                lower(character)
            } else {
                character
            });
        }
    }
    out.extend(connector);
    out
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Connector,
    Punctuation,
    Capital,
    Letter,
    Number,
    Other,
}

fn class(character: char) -> Class {
    match character {
        _ if is_connector(character) => Class::Connector,
        '\u{3400}'..='\u{4d85}' | '\u{4e00}'..='\u{9fcc}' | '\u{20000}'..='\u{2b81d}' => {
            Class::Other
        }
        _ if unicode::is_punctuation(character) => Class::Punctuation,
        _ if is_upper(character) => Class::Capital,
        _ if unicode::is_letter(character) => Class::Letter,
        _ if character.is_numeric() => Class::Number,
        _ => Class::Other,
    }
}

/// Splits `HTTPServer2x` into `HTTP`, `Server`, `2` and `x`, each with its first letter's class.
fn words(mut text: &str) -> Vec<(Class, &str)> {
    let mut words = Vec::new();
    while let Some(first) = text.chars().next() {
        let after = |from: usize, belongs: &dyn Fn(char) -> bool| {
            text.len() - text[from..].trim_start_matches(belongs).len()
        };
        let kind = class(first);
        let end = match kind {
            Class::Punctuation => after(0, &unicode::is_punctuation),
            Class::Capital => {
                let capitals = after(0, &is_upper);
                let letters = after(capitals, &|c| class(c) == Class::Letter);
                match text[..capitals].char_indices().next_back() {
                    // The last of several capitals starts the next word.
                    Some((last @ 1.., _)) if letters > capitals => last,
                    _ => letters,
                }
            }
            _ => after(0, &|c| class(c) == kind),
        };
        words.push((kind, &text[..end]));
        text = &text[end..];
    }
    words
}

/// Lower case, with `connector` between words. A number stays with the letters that follow it,
/// or else with the word before: `Bld4Floor3rd` is `bld4_floor_3rd`.
fn joined(text: &str, connector: char) -> String {
    let words = words(text);
    let mut out = String::new();
    let mut before = Class::Connector;
    let mut follows_number = false;
    for (at, &(kind, word)) in words.iter().enumerate() {
        let continues_number = follows_number && matches!(kind, Class::Letter | Class::Number);
        let is_break = match (before, kind) {
            (Class::Connector | Class::Punctuation, _)
            | (_, Class::Connector | Class::Punctuation) => false,
            _ if continues_number => false,
            (_, Class::Number) => matches!(words.get(at + 1), Some((Class::Letter, _))),
            _ => true,
        };
        out.extend(is_break.then_some(connector));
        out.extend(word.chars().map(|character| match kind {
            Class::Connector => connector,
            Class::Capital => lower(character),
            _ => character,
        }));
        follows_number = continues_number || kind == Class::Number;
        before = kind;
    }
    out
}

fn wrap(call: &Invocation, mut rest: &str, newline: &str, splits_words: bool) -> StepResult<Value> {
    let width = at_least_zero(call, 0)?.max(1);
    let mut out = BoundedString::default();
    while rest.len() > width {
        if let Some(trimmed) = rest.strip_prefix(' ') {
            rest = trimmed;
            continue;
        }
        let last_space = rest.as_bytes()[..=width].iter().rposition(|&b| b == b' ');
        let (end, next) = match last_space {
            Some(space) => (space, space + 1),
            None if splits_words => (width, width),
            None => match rest.find(' ') {
                Some(space) => (space, space + 1),
                None => break,
            },
        };
        out.push(cut(rest, 0, end)?)?;
        out.push(newline)?;
        rest = &rest[next..];
    }
    out.push(rest)?;
    call.string(out.as_str())
}

/// At most `width` bytes, dots included, that show the text from about `start` on.
fn abbreviate(text: &str, start: usize, width: usize) -> StepResult<String> {
    if text.len() <= width || width < 4 || start > 0 && width < 7 {
        return Ok(text.to_owned());
    }
    let shown = width - 3;
    let start = start.min(text.len() - shown);
    Ok(if start <= 4 {
        format!("{}...", cut(text, 0, shown)?)
    } else if start + shown < text.len() {
        format!("...{}...", cut(text, start, start + shown - 3)?)
    } else {
        format!("...{}", cut(text, start, text.len())?)
    })
}
