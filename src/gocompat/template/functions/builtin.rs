//! Go's own functions, less `slice`, which Sprig replaces.

use std::{cmp::Ordering, rc::Rc};

use super::{Function, Invocation, MANY};
use crate::gocompat::template::{
    error::StepResult,
    heap,
    limits::BoundedString,
    print::PLAIN,
    printf::printf,
    unicode,
    value::{IntType, List, ListType, MapEntries, MapType, Value},
};

pub const FUNCTIONS: &[Function] = &[
    // These two short-circuit in `Renderer::function`, and get here only if their one argument is piped.
    Function("and or", 1..=MANY, |call| Ok(call.any(0).clone())),
    Function("not", 1..=1, |call| Ok(Value::Bool(!call.any(0).is_true()))),
    Function("eq", 2..=MANY, |call| equals_any(call).map(Value::Bool)),
    Function("ne", 2..=2, |call| Ok(Value::Bool(!equals_any(call)?))),
    Function("lt", 2..=2, |call| Ok(Value::Bool(order(call)?.is_lt()))),
    Function("le", 2..=2, |call| Ok(Value::Bool(order(call)?.is_le()))),
    Function("gt", 2..=2, |call| Ok(Value::Bool(order(call)?.is_gt()))),
    Function("ge", 2..=2, |call| Ok(Value::Bool(order(call)?.is_ge()))),
    Function("len", 1..=1, |call| {
        let length = call.any(0).len().map(Value::count);
        length.ok_or_else(|| call.mismatch(0, "a string, list or map"))
    }),
    Function("index", 1..=MANY, |call| match call.any(0) {
        Value::Nil => Err("cannot index nil".into()),
        first => call
            .rest(1)
            .iter()
            .try_fold(first.clone(), |v, key| index(&v, key)),
    }),
    Function("call", 1..=MANY, |call| Err(call.mismatch(0, "a function"))),
    Function("print", 0..=MANY, |call| call.printed(&print(call.values)?)),
    Function("println", 0..=MANY, |call| {
        let mut text = BoundedString::default();
        for (at, value) in call.values.iter().enumerate() {
            text.push(if at > 0 { " " } else { "" })?;
            PLAIN.write(&mut text, value)?;
        }
        text.push("\n")?;
        call.printed(&text)
    }),
    Function("printf", 1..=MANY, |call| {
        call.printed(&printf(call.str(0)?, call.rest(1))?)
    }),
    Function("html", 0..=MANY, |call| escape(call, gotmpl::html_escape)),
    Function("js", 0..=MANY, |call| escape(call, js_escape)),
    Function("urlquery", 0..=MANY, |call| {
        escape(call, gotmpl::url_encode)
    }),
];

fn incomparable(a: &Value, b: &Value) -> String {
    format!("cannot compare {} with {}", a.type_name(), b.type_name())
}

fn equals_any(call: &Invocation) -> StepResult<bool> {
    for other in call.rest(1) {
        if equals(call.any(0), other)? {
            return Ok(true);
        }
    }
    Ok(false)
}

#[expect(clippy::float_cmp, reason = "`eq` is exact")]
fn equals(a: &Value, b: &Value) -> StepResult<bool> {
    Ok(match (a, b) {
        (Value::Nil, Value::List(list)) | (Value::List(list), Value::Nil) => list.is_nil,
        (Value::Nil, other) | (other, Value::Nil) => other.is_nil(),
        (Value::Bool(a), Value::Bool(b)) => a == b,
        (Value::Int(a, _), Value::Int(b, _)) => a == b,
        (Value::Float(a), Value::Float(b)) => a == b,
        (Value::String(a), Value::String(b)) => a == b,
        (Value::List(a), Value::List(b)) if a.is_nil || b.is_nil => a.is_nil == b.is_nil,
        (Value::Version(a), Value::Version(b)) if a.is_pointer == b.is_pointer => {
            Rc::ptr_eq(a, b) || !a.is_pointer && a == b
        }
        _ => return Err(incomparable(a, b)),
    })
}

fn order(call: &Invocation) -> StepResult<Ordering> {
    match (call.any(0), call.any(1)) {
        (Value::Int(a, _), Value::Int(b, _)) => Ok(a.cmp(b)),
        // Go takes whatever is neither less nor equal for greater, NaN included.
        (Value::Float(a), Value::Float(b)) => Ok(a.partial_cmp(b).unwrap_or(Ordering::Greater)),
        (Value::String(a), Value::String(b)) => Ok(a.cmp(b)),
        (a, b) => Err(incomparable(a, b)),
    }
}

fn index(value: &Value, key: &Value) -> StepResult<Value> {
    let position = |at: i128| usize::try_from(at).unwrap_or(usize::MAX);
    let (found, at) = match (value, key) {
        (Value::Map(map), Value::String(key)) => {
            return Ok(map.get(key).unwrap_or_else(|| missing(map.of)));
        }
        (Value::List(list), Value::Int(at, _)) => (list.get(position(*at)), at),
        (Value::String(text), Value::Int(at, _)) => {
            let byte = text.as_bytes().get(position(*at));
            (byte.map(|&b| Value::Int(b.into(), IntType::Uint8)), at)
        }
        _ => {
            let (value, key) = (value.type_name(), key.type_name());
            return Err(format!("cannot index {value} with {key}"));
        }
    };
    found.ok_or_else(|| format!("{at} is out of range"))
}

/// The value of a missing key: the zero value of the map's element type.
fn missing(of: MapType) -> Value {
    match of {
        MapType::Dict => Value::Nil,
        MapType::Strings | MapType::Item => Value::empty_string(),
        MapType::Features => Value::List(List::nil(ListType::Items)),
        MapType::Domains => Value::Map(heap::new_map(MapType::Features, MapEntries::new())),
    }
}

/// A space goes between two values only if neither is a string.
fn print(values: &[Value]) -> StepResult<BoundedString> {
    let mut text = BoundedString::default();
    let mut follows_string = true;
    for value in values {
        let is_string = matches!(value, Value::String(_));
        text.push(if is_string || follows_string { "" } else { " " })?;
        PLAIN.write(&mut text, value)?;
        follows_string = is_string;
    }
    Ok(text)
}

fn escape(call: &Invocation, escape: fn(&str) -> String) -> StepResult<Value> {
    let printable = |value: &Value| match value {
        Value::Nil => Value::String("<no value>".into()),
        value => value.clone(),
    };
    let text = print(&call.values.iter().map(printable).collect::<Vec<_>>())?;
    call.heap.budget.work(text.as_str().len())?;
    call.string(escape(text.as_str()))
}

/// Like `gotmpl::js_escape`, but also escapes unprintable characters outside ASCII, as Go does.
fn js_escape(text: &str) -> String {
    let escape = |character: char| {
        if character.is_ascii() || unicode::is_printable(character) {
            character.to_string()
        } else {
            format!("\\u{:04X}", u32::from(character))
        }
    };
    gotmpl::js_escape(text).chars().map(escape).collect()
}
