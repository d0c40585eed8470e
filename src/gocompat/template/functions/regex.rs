//! Regular expressions. The pattern comes first, then the text.

use std::{ops::Range, sync::Arc};

use regex::Captures;

use super::{Function, Invocation, patterns::CompiledRegex};
use crate::gocompat::template::{
    error::StepResult,
    limits::BoundedString,
    value::{List, ListType, Value},
};

pub const FUNCTIONS: &[Function] = &[
    Function("regexMatch", 2..=2, |call| {
        // Sprig's `regexMatch` treats an invalid pattern as one that matches nothing.
        match call.patterns.get(call.str(0)?, &call.heap.budget)? {
            Ok(_) => is_match(call),
            Err(_) => call.str(1).map(|_| Value::Bool(false)),
        }
    }),
    Function("mustRegexMatch", 2..=2, is_match),
    Function("regexFind mustRegexFind", 2..=2, |call| {
        let first = find(call, 1)?.pop().unwrap_or_default();
        call.string(&call.str(1)?[first])
    }),
    Function("regexFindAll mustRegexFindAll", 3..=3, |call| {
        let (text, found) = (call.str(1)?, find(call, call.limit(2)?)?);
        if found.is_empty() {
            return Ok(Value::List(List::nil(ListType::Strings)));
        }
        call.heap
            .strings(found.into_iter().map(|range| &text[range]))
    }),
    Function("regexReplaceAll mustRegexReplaceAll", 3..=3, |call| {
        let replacement = call.str(2)?;
        replace(call, |out, groups| {
            call.heap.budget.work(replacement.len())?;
            expand(out, replacement, groups)
        })
    }),
    Function(
        "regexReplaceAllLiteral mustRegexReplaceAllLiteral",
        3..=3,
        |call| {
            let replacement = call.str(2)?;
            replace(call, |out, _| out.push(replacement))
        },
    ),
    Function("regexSplit mustRegexSplit", 3..=3, split),
    Function("regexQuoteMeta", 1..=1, |call| {
        let mut quoted = String::new();
        for character in call.str(0)?.chars() {
            quoted.extend(r"\.+*?()|[]{}^$".contains(character).then_some('\\'));
            quoted.push(character);
        }
        call.string(quoted)
    }),
];

/// Returns the compiled pattern and the text, and charges for the first search.
fn prepare<'a>(call: &'a Invocation) -> StepResult<(Arc<CompiledRegex>, &'a str)> {
    let compiled = call.patterns.get(call.str(0)?, &call.heap.budget)??;
    let text = call.str(1)?;
    compiled.charge(&call.heap.budget, text.len())?;
    Ok((compiled, text))
}

fn is_match(call: &Invocation) -> StepResult<Value> {
    let (compiled, text) = prepare(call)?;
    Ok(Value::Bool(compiled.regex.is_match(text)))
}

fn find(call: &Invocation, limit: usize) -> StepResult<Vec<Range<usize>>> {
    let (compiled, text) = prepare(call)?;
    let mut ranges = Vec::new();
    for found in compiled.regex.find_iter(text).take(limit) {
        // Each search may read to the end of the text, wherever its match turns out to be.
        compiled.charge(&call.heap.budget, text.len() - found.end())?;
        ranges.push(found.range());
    }
    Ok(ranges)
}

fn replace(
    call: &Invocation,
    write: impl Fn(&mut BoundedString, &Captures) -> StepResult<()>,
) -> StepResult<Value> {
    let (compiled, text) = prepare(call)?;
    let mut out = BoundedString::default();
    let mut done = 0;
    for groups in compiled.regex.captures_iter(text) {
        let found = groups.get_match();
        compiled.charge(&call.heap.budget, text.len() - found.end())?;
        out.push(&text[done..found.start()])?;
        write(&mut out, &groups)?;
        done = found.end();
    }
    out.push(&text[done..])?;
    call.string(out.as_str())
}

/// Writes `replacement` with `$1`, `${1}` and `$name` filled in. A name runs as far as it can, so
/// `$1x` is the group `1x`, and a group that does not exist is empty.
fn expand(out: &mut BoundedString, mut replacement: &str, groups: &Captures) -> StepResult<()> {
    while let Some((text, rest)) = replacement.split_once('$') {
        out.push(text)?;
        let Some((name, rest)) = reference(rest) else {
            out.push("$")?;
            replacement = rest.strip_prefix('$').unwrap_or(rest);
            continue;
        };
        let group = match name.parse() {
            Ok(number) if name == "0" || !name.starts_with('0') => groups.get(number),
            _ => groups.name(name),
        };
        out.push(group.map_or("", |group| group.as_str()))?;
        replacement = rest;
    }
    out.push(replacement)
}

/// The name at the start of `text`, bare or in braces, and what follows it.
fn reference(text: &str) -> Option<(&str, &str)> {
    let braced = text.strip_prefix('{');
    let start = braced.unwrap_or(text);
    let rest = start.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    let name = Some(&start[..start.len() - rest.len()]).filter(|name| !name.is_empty())?;
    Some((name, braced.map_or(Some(rest), |_| rest.strip_prefix('}'))?))
}

/// An empty match at either end of the text splits nothing off.
fn split(call: &Invocation) -> StepResult<Value> {
    let (text, limit) = (call.str(1)?, call.limit(2)?);
    let found = find(call, limit)?;
    if limit == 0 {
        return Ok(Value::List(List::nil(ListType::Strings)));
    }
    if text.is_empty() {
        return call.heap.strings((!call.str(0)?.is_empty()).then_some(""));
    }
    let mut parts = Vec::new();
    let mut separator = 0..0;
    for next in found
        .into_iter()
        .filter(|next| next.end > 0)
        .take(limit - 1)
    {
        parts.push(&text[separator.end..next.start]);
        separator = next;
    }
    parts.extend((separator.start < text.len()).then(|| &text[separator.end..]));
    call.heap.strings(parts)
}
