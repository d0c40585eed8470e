//! Cutting, joining and testing strings. Positions and lengths are in bytes.

use std::{collections::BTreeSet, sync::Arc};

use super::{Function, Invocation, MANY};
use crate::gocompat::template::{
    error::StepResult,
    limits::{BoundedString, check_text},
    print::{FormatSpec, PLAIN},
    value::{ListType, MapType, Value},
};

pub const FUNCTIONS: &[Function] = &[
    Function("hello", 0..=0, |call| call.string("Hello!")),
    Function("toString", 1..=1, |call| {
        call.text_of(call.any(0)).map(Value::String)
    }),
    Function("contains", 2..=2, |call| {
        Ok(Value::Bool(call.str(1)?.contains(call.str(0)?)))
    }),
    Function("hasPrefix", 2..=2, |call| {
        Ok(Value::Bool(call.str(1)?.starts_with(call.str(0)?)))
    }),
    Function("hasSuffix", 2..=2, |call| {
        Ok(Value::Bool(call.str(1)?.ends_with(call.str(0)?)))
    }),
    Function("trim", 1..=1, |call| call.string(call.str(0)?.trim())),
    Function("trimAll trimall", 2..=2, |call| {
        let (set, text) = (call.str(0)?, call.str(1)?);
        call.heap.budget.work(set.len() + text.len() / 4)?;
        let set: BTreeSet<char> = set.chars().collect();
        call.string(text.trim_matches(|character| set.contains(&character)))
    }),
    Function("trimPrefix", 2..=2, |call| {
        let text = call.str(1)?;
        call.string(text.strip_prefix(call.str(0)?).unwrap_or(text))
    }),
    Function("trimSuffix", 2..=2, |call| {
        let text = call.str(1)?;
        call.string(text.strip_suffix(call.str(0)?).unwrap_or(text))
    }),
    Function("trunc", 2..=2, |call| {
        let (count, text) = (call.int(0)?, call.str(1)?);
        let kept = usize::try_from(count.unsigned_abs()).map_or(text.len(), |n| n.min(text.len()));
        let start = if count < 0 { text.len() - kept } else { 0 };
        call.string(cut(text, start, start + kept)?)
    }),
    Function("substr", 3..=3, |call| {
        let (end, text) = (call.limit(1)?, call.str(2)?);
        call.string(match usize::try_from(call.int(0)?) {
            Ok(start) => cut(text, start, end.min(text.len()))?,
            Err(_) => cut(text, 0, end)?,
        })
    }),
    Function("repeat", 2..=2, |call| {
        let mut text = BoundedString::default();
        text.repeat(call.str(1)?, call.size(0)?)?;
        call.string(text.as_str())
    }),
    Function("replace", 3..=3, |call| {
        call.string(replace(call, call.str(2)?, call.str(0)?, call.str(1)?)?)
    }),
    Function("indent", 2..=2, |call| {
        call.string(indent(call)?.strip_prefix('\n').unwrap_or_default())
    }),
    Function("nindent", 2..=2, |call| call.string(indent(call)?)),
    Function("plural", 3..=3, |call| {
        let (one, many) = (call.str(0)?, call.str(1)?);
        call.string(if call.int(2)? == 1 { one } else { many })
    }),
    Function("cat", 0..=MANY, |call| spaced(call, PLAIN, "")),
    Function("squote", 0..=MANY, |call| spaced(call, PLAIN, "'")),
    Function("quote", 0..=MANY, |call| {
        spaced(call, FormatSpec { verb: 'q', ..PLAIN }, "")
    }),
    Function("splitList", 2..=2, |call| {
        call.heap
            .strings(split(call.str(1)?, call.str(0)?, usize::MAX))
    }),
    Function("split", 2..=2, |call| {
        numbered(call, split(call.str(1)?, call.str(0)?, usize::MAX))
    }),
    Function("splitn", 3..=3, |call| {
        numbered(call, split(call.str(2)?, call.str(0)?, call.limit(1)?))
    }),
    Function("join", 2..=2, |call| {
        let (separator, mut text) = (call.str(0)?, BoundedString::default());
        for (at, part) in texts_of(call, call.any(1))?.iter().enumerate() {
            text.push(if at > 0 { separator } else { "" })?;
            text.push(part)?;
        }
        call.string(text.as_str())
    }),
    Function("toStrings", 1..=1, to_strings),
    Function("sortAlpha", 1..=1, sort),
];

pub fn cut(text: &str, start: usize, end: usize) -> StepResult<&str> {
    text.get(start..end).ok_or_else(|| {
        if start <= end && end <= text.len() {
            "the cut would split a character".into()
        } else {
            format!("a position is out of range for {} bytes", text.len())
        }
    })
}

fn replace(call: &Invocation, text: &str, old: &str, new: &str) -> StepResult<String> {
    let count = text.matches(old).count();
    call.heap.budget.work(count)?;
    check_text((text.len() - count * old.len()).saturating_add(count.saturating_mul(new.len())))?;
    Ok(text.replace(old, new))
}

/// The text with a newline before it, and the indent after each newline.
fn indent(call: &Invocation) -> StepResult<String> {
    let mut newline = BoundedString::default();
    newline.push("\n")?;
    newline.repeat(" ", call.size(0)?)?;
    replace(call, &format!("\n{}", call.str(1)?), "\n", newline.as_str())
}

/// The arguments that are not nil, each between two `mark`s, with spaces between them.
fn spaced(call: &Invocation, format: FormatSpec, mark: &str) -> StepResult<Value> {
    let mut text = BoundedString::default();
    for (at, value) in call.values.iter().filter(|v| !v.is_nil()).enumerate() {
        text.push(if at > 0 { " " } else { "" })?;
        text.push(mark)?;
        format.write(&mut text, &Value::String(call.text_of(value)?))?;
        text.push(mark)?;
    }
    call.printed(&text)
}

/// At most `limit` parts. An empty separator splits after each character.
fn split<'a>(
    text: &'a str,
    separator: &'a str,
    limit: usize,
) -> Box<dyn Iterator<Item = &'a str> + 'a> {
    if !separator.is_empty() {
        return Box::new(text.splitn(limit, separator));
    }
    let starts = text.char_indices().zip(1..=limit);
    Box::new(starts.map(move |((at, character), count)| {
        if count == limit {
            &text[at..]
        } else {
            &text[at..at + character.len_utf8()]
        }
    }))
}

/// A map with the keys `_0`, `_1` and so on.
fn numbered<'a>(call: &Invocation, parts: impl Iterator<Item = &'a str>) -> StepResult<Value> {
    let map = call.heap.map(MapType::Strings)?;
    for (at, part) in parts.enumerate() {
        let key = call.heap.text(&format!("_{at}"))?;
        call.heap.insert(&map, key, call.string(part)?)?;
    }
    Ok(Value::Map(map))
}

/// The items of a list as they print, less the nil ones. Any other value is a list of one.
fn texts_of(call: &Invocation, value: &Value) -> StepResult<Vec<Arc<str>>> {
    let texts = |values: &[Value]| {
        call.heap.budget.work(values.len())?;
        let present = values.iter().filter(|value| !value.is_nil());
        present.map(|value| call.text_of(value)).collect()
    };
    match value {
        Value::List(list) => texts(&list.items()),
        other => texts(std::slice::from_ref(other)),
    }
}

fn to_strings(call: &Invocation) -> StepResult<Value> {
    match call.any(0) {
        Value::List(list) if list.of == ListType::Strings => Ok(call.any(0).clone()),
        other => {
            let texts = texts_of(call, other)?.into_iter();
            call.heap.list(ListType::Strings, texts.map(Value::String))
        }
    }
}

/// As in Sprig, a list that already is one of strings is sorted in place.
fn sort(call: &Invocation) -> StepResult<Value> {
    let sorted = match call.any(0) {
        Value::Nil => call.heap.strings(["<nil>"])?,
        _ => to_strings(call)?,
    };
    if let Value::List(list) = &sorted {
        let mut texts = texts_of(call, &sorted)?;
        let bytes: usize = texts.iter().map(|text| 4 + text.len()).sum();
        call.heap
            .budget
            .read(bytes * texts.len().max(1).ilog2() as usize)?;
        texts.sort_unstable();
        let sorted = texts.into_iter().map(Value::String);
        list.buffer.borrow_mut().splice(list.range.clone(), sorted);
    }
    Ok(sorted)
}
