//! JSON as Go's `encoding/json` reads and writes it.

use serde::de::IgnoredAny;
use serde_json::Value as Json;

use super::{Function, Invocation};
use crate::gocompat::template::{
    error::StepResult,
    heap::{Heap, MAP_BYTES},
    limits::{BoundedString, deeper},
    number,
    value::{ListType, MapType, Value},
};

pub const FUNCTIONS: &[Function] = &[
    Function("toJson", 1..=1, |call| {
        Ok(write(call, Style::Compact)?.unwrap_or_else(Value::empty_string))
    }),
    Function("toPrettyJson", 1..=1, |call| {
        Ok(write(call, Style::Pretty)?.unwrap_or_else(Value::empty_string))
    }),
    Function("mustToJson", 1..=1, |call| must_write(call, Style::Compact)),
    Function("mustToPrettyJson", 1..=1, |call| {
        must_write(call, Style::Pretty)
    }),
    Function("toRawJson mustToRawJson", 1..=1, |call| {
        must_write(call, Style::Raw)
    }),
    Function("fromJson", 1..=1, |call| {
        // Invalid JSON gives nil, as in Sprig. Valid JSON that we cannot decode is an error,
        // because Go might decode it.
        match serde_json::from_str::<IgnoredAny>(call.str(0)?) {
            Ok(_) => read(call),
            Err(_) => Ok(Value::Nil),
        }
    }),
    Function("mustFromJson", 1..=1, read),
];

fn read(call: &Invocation) -> StepResult<Value> {
    let text = call.str(0)?;
    // Charge for the parser's own tree before it is built.
    let tree = text.len() * size_of::<Json>() + text.matches('{').count() * MAP_BYTES;
    call.heap.budget.allocate(tree)?;
    let json = serde_json::from_str(text).map_err(|error| error.to_string())?;
    convert(call.heap, &json)
}

fn convert(heap: &Heap, json: &Json) -> StepResult<Value> {
    match json {
        Json::Null => Ok(Value::Nil),
        Json::Bool(value) => Ok(Value::Bool(*value)),
        Json::Number(number) => Ok(number.as_f64().map_or(Value::Nil, Value::Float)),
        Json::String(text) => heap.string(text),
        Json::Array(items) => {
            heap.try_list(ListType::Any, items.iter().map(|item| convert(heap, item)))
        }
        Json::Object(entries) => {
            let dict = heap.map(MapType::Dict)?;
            for (key, item) in entries {
                heap.insert(&dict, heap.text(key)?, convert(heap, item)?)?;
            }
            Ok(Value::Map(dict))
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Compact,
    Pretty,
    /// Compact, with `<`, `>` and `&` as they are.
    Raw,
}

fn must_write(call: &Invocation, style: Style) -> StepResult<Value> {
    write(call, style)?.ok_or_else(|| "JSON has no NaN or infinity".into())
}

/// Returns `None` if the value contains a number that JSON cannot express.
fn write(call: &Invocation, style: Style) -> StepResult<Option<Value>> {
    let mut writer = JsonWriter {
        out: BoundedString::default(),
        style,
        is_valid: true,
    };
    writer.value(call.any(0), 0)?;
    let text = call.printed(&writer.out)?;
    Ok(writer.is_valid.then_some(text))
}

struct JsonWriter {
    out: BoundedString,
    style: Style,
    is_valid: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> StepResult<()> {
        match value {
            Value::Nil => self.out.push("null"),
            Value::List(list) if list.is_nil => self.out.push("null"),
            Value::Bool(value) => self.out.push(&value.to_string()),
            Value::Int(number, _) => self.out.push(&number.to_string()),
            Value::Float(number) => self.float(*number),
            Value::String(text) => self.string(text),
            Value::Version(version) => self.string(&version.to_string()),
            Value::List(list) => {
                let items = list.items();
                self.members(["[", "]"], items.iter().map(|item| (None, item)), depth)
            }
            Value::Map(map) => {
                let entries = map.entries.borrow();
                let members = entries.iter().map(|(key, item)| (Some(&**key), item));
                self.members(["{", "}"], members, depth)
            }
        }
    }

    fn members<'a>(
        &mut self,
        [open, close]: [&str; 2],
        members: impl Iterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
    ) -> StepResult<()> {
        self.out.push(open)?;
        let mut is_empty = true;
        for (key, item) in members {
            self.out.push(if is_empty { "" } else { "," })?;
            is_empty = false;
            self.newline(depth + 1)?;
            if let Some(key) = key {
                self.string(key)?;
                self.out.push(if self.style == Style::Pretty {
                    ": "
                } else {
                    ":"
                })?;
            }
            self.value(item, deeper(depth)?)?;
        }
        if !is_empty {
            self.newline(depth)?;
        }
        self.out.push(close)
    }

    fn newline(&mut self, depth: usize) -> StepResult<()> {
        if self.style == Style::Pretty {
            self.out.push("\n")?;
            self.out.repeat("  ", depth)?;
        }
        Ok(())
    }

    fn float(&mut self, number: f64) -> StepResult<()> {
        if !number.is_finite() {
            self.is_valid = false;
            return Ok(());
        }
        let (digits, exponent) = number::digits(number, None);
        self.out
            .push(if number.is_sign_negative() { "-" } else { "" })?;
        self.out.push(&match exponent {
            -6..21 => number::with_point(&digits, exponent),
            _ => number::with_exponent(&digits, exponent).replace("e-0", "e-"),
        })
    }

    fn string(&mut self, text: &str) -> StepResult<()> {
        for character in Json::from(text).to_string().chars() {
            let is_markup = matches!(character, '<' | '>' | '&') && self.style != Style::Raw;
            if is_markup || matches!(character, '\u{2028}' | '\u{2029}') {
                self.out.push(&format!("\\u{:04x}", u32::from(character)))?;
            } else {
                self.out.push(character.encode_utf8(&mut [0; 4]))?;
            }
        }
        Ok(())
    }
}
