//! Dict functions. Dicts are references, so `set`, `unset` and `merge` affect every alias.

use std::collections::BTreeSet;

use super::{Function, Invocation, MANY};
use crate::gocompat::template::{
    error::StepResult,
    heap::Heap,
    limits::deeper,
    value::{ListType, Map, MapType, Value},
};

pub const FUNCTIONS: &[Function] = &[
    Function("dict", 0..=MANY, |call| {
        let dict = call.heap.map(MapType::Dict)?;
        for pair in call.values.chunks(2) {
            let value = pair.get(1).cloned().unwrap_or_else(Value::empty_string);
            call.heap.insert(&dict, call.text_of(&pair[0])?, value)?;
        }
        Ok(Value::Map(dict))
    }),
    Function("get", 2..=2, |call| {
        let value = call.dict_or_nil(0)?.get(call.str(1)?);
        Ok(value.unwrap_or_else(Value::empty_string))
    }),
    Function("hasKey", 2..=2, |call| {
        Ok(Value::Bool(
            call.dict_or_nil(0)?.get(call.str(1)?).is_some(),
        ))
    }),
    Function("set", 3..=3, |call| {
        let (dict, key) = (call.dict(0)?, call.heap.text(call.str(1)?)?);
        call.heap.insert(&dict, key, call.any(2).clone())?;
        Ok(Value::Map(dict))
    }),
    Function("unset", 2..=2, |call| {
        let dict = call.dict(0)?;
        dict.entries.borrow_mut().remove(call.str(1)?);
        Ok(Value::Map(dict))
    }),
    Function("keys", 0..=MANY, |call| {
        let mut keys = Vec::new();
        for dict in call.each(0, Invocation::dict_or_nil)? {
            let entries = call.heap.snapshot(&dict)?.into_iter();
            keys.extend(entries.map(|(key, _)| Value::String(key)));
        }
        call.heap.list(ListType::Strings, keys)
    }),
    Function("values", 1..=1, |call| {
        let dict = call.dict_or_nil(0)?;
        let entries = dict.entries.borrow();
        call.heap.list(ListType::Any, entries.values().cloned())
    }),
    Function("pluck", 1..=MANY, |call| {
        let (key, dicts) = (call.str(0)?, call.each(1, Invocation::dict_or_nil)?);
        call.heap.budget.read(key.len() * dicts.len())?;
        let values = dicts.iter().filter_map(|dict| dict.get(key));
        call.heap.list(ListType::Any, values)
    }),
    Function("pick", 1..=MANY, |call| select(call, true)),
    Function("omit", 1..=MANY, |call| select(call, false)),
    Function("dig", 3..=MANY, dig),
    Function("merge mustMerge", 1..=MANY, |call| merge_all(call, false)),
    Function("mergeOverwrite mustMergeOverwrite", 1..=MANY, |call| {
        merge_all(call, true)
    }),
    Function("deepCopy mustDeepCopy", 1..=1, |call| match call.any(0) {
        Value::Nil => Err("cannot copy nil".into()),
        value => copy(call.heap, value, 0),
    }),
];

/// A new dict with the keys that are named, or with those that are not.
fn select(call: &Invocation, keeps_named: bool) -> StepResult<Value> {
    let names: BTreeSet<&str> = call.each(1, Invocation::str)?.into_iter().collect();
    let selected = call.heap.map(MapType::Dict)?;
    for (key, value) in call.dict_or_nil(0)?.entries.borrow().iter() {
        call.heap.budget.read(key.len())?;
        if names.contains(&**key) == keeps_named {
            call.heap.insert(&selected, key.clone(), value.clone())?;
        }
    }
    Ok(Value::Map(selected))
}

/// The arguments are keys, a default and a dict.
fn dig(call: &Invocation) -> StepResult<Value> {
    let default = call.values.len() - 2;
    let keys: StepResult<Vec<_>> = (0..default).map(|at| call.str(at)).collect();
    let mut value = Value::Map(call.dict(default + 1)?);
    for key in keys? {
        let found = match &value {
            Value::Map(map) if map.of == MapType::Dict => map.get(key),
            other => return Err(format!("cannot look for {key:?} in {}", other.type_name())),
        };
        match found {
            Some(found) => value = found,
            None => return Ok(call.any(default).clone()),
        }
    }
    Ok(value)
}

fn merge_all(call: &Invocation, overwrites: bool) -> StepResult<Value> {
    let target = match call.any(0) {
        Value::Nil => call.heap.map(MapType::Dict)?,
        _ => call.dict(0)?,
    };
    for source in call.each(1, Invocation::dict_or_nil)? {
        merge(call.heap, &target, &source, overwrites, 0)?;
    }
    if call.any(0).is_nil() && target.entries.borrow().is_empty() {
        // Go gives a nil map, which no value here stands for.
        return Err("merging nothing into nil is not supported".into());
    }
    Ok(Value::Map(target))
}

/// Merges `source` into `target`, recursing where both have a map under the same key. Any other
/// value replaces the target's if that is empty, or if `overwrites` is set.
fn merge(
    heap: &Heap,
    target: &Map,
    source: &Map,
    overwrites: bool,
    depth: usize,
) -> StepResult<()> {
    for (key, new) in heap.snapshot(source)? {
        heap.budget.read(key.len())?;
        let old = target.get(&key).unwrap_or(Value::Nil);
        let replaces = match (&old, &new) {
            (_, Value::Nil) => overwrites,
            (Value::Map(inner), Value::Map(more)) if inner.of == MapType::Dict => {
                merge(heap, inner, more, overwrites, deeper(depth)?)?;
                !old.is_true()
            }
            (Value::Map(_) | Value::Version(_), Value::Map(_) | Value::Version(_)) => {
                let (new, old) = (new.type_name(), old.type_name());
                return Err(format!("merging {new} into {old} is not supported"));
            }
            _ => overwrites || !old.is_true(),
        };
        if replaces {
            heap.insert(target, key, new)?;
        }
    }
    Ok(())
}

fn copy(heap: &Heap, value: &Value, depth: usize) -> StepResult<Value> {
    match value {
        Value::List(list) if !list.is_nil => {
            let items = list.items();
            let copies = items.iter().map(|item| copy(heap, item, deeper(depth)?));
            heap.try_list(list.of, copies)
        }
        Value::Map(map) => {
            let new = heap.map(map.of)?;
            for (key, item) in map.entries.borrow().iter() {
                heap.insert(&new, key.clone(), copy(heap, item, deeper(depth)?)?)?;
            }
            Ok(Value::Map(new))
        }
        Value::Version(_) => Err("copying a version is not supported".into()),
        other => Ok(other.clone()),
    }
}
