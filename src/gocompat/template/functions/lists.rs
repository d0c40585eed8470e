//! Lists. None of these functions changes its argument.

use super::{Function, Invocation, MANY};
use crate::gocompat::template::{
    error::StepResult,
    number::to_int,
    value::{List, ListType, Value},
};

pub const FUNCTIONS: &[Function] = &[
    Function("list tuple", 0..=MANY, |call| collect(call, call.values)),
    Function("first mustFirst", 1..=1, |call| {
        Ok(call.list(0)?.get(0).unwrap_or(Value::Nil))
    }),
    Function("last mustLast", 1..=1, |call| {
        Ok(call.list(0)?.items().last().cloned().unwrap_or(Value::Nil))
    }),
    Function("rest mustRest", 1..=1, |call| {
        all_but(call, call.list(0)?.items().split_first())
    }),
    Function("initial mustInitial", 1..=1, |call| {
        all_but(call, call.list(0)?.items().split_last())
    }),
    Function("append push mustAppend mustPush", 2..=2, |call| {
        call.heap.append(call.list(0)?, call.any(1).clone())
    }),
    Function("prepend mustPrepend", 2..=2, |call| {
        collect(call, call.rest(1).iter().chain(&*call.list(0)?.items()))
    }),
    Function("concat", 0..=MANY, |call| {
        let lists = call.each(0, Invocation::list)?;
        let lists: Vec<_> = lists.into_iter().map(List::items).collect();
        if lists.iter().all(|items| items.is_empty()) {
            return Ok(Value::List(List::nil(ListType::Any)));
        }
        collect(call, lists.iter().flat_map(|items| items.iter()))
    }),
    Function("reverse mustReverse", 1..=1, |call| {
        collect(call, call.list(0)?.items().iter().rev())
    }),
    Function("compact mustCompact", 1..=1, |call| {
        filter(call, |item, _| Ok(item.is_true()))
    }),
    Function("uniq mustUniq", 1..=1, |call| {
        filter(call, |item, kept| Ok(!contains(call, kept, item)?))
    }),
    Function("without mustWithout", 1..=MANY, |call| {
        filter(call, |item, _| Ok(!contains(call, call.rest(1), item)?))
    }),
    Function("has mustHas", 2..=2, |call| {
        Ok(Value::Bool(
            !call.any(1).is_nil() && contains(call, &call.list(1)?.items(), call.any(0))?,
        ))
    }),
    Function("slice mustSlice", 1..=MANY, slice),
    Function("chunk mustChunk", 2..=2, |call| {
        let (size, items) = (call.size(0)?, call.list(1)?.items());
        if size == 0 {
            return Err("the size must be above 0".into());
        }
        let chunks = items.chunks(size).map(|chunk| collect(call, chunk));
        call.heap.try_list(ListType::Lists, chunks)
    }),
];

fn collect<'a>(call: &Invocation, items: impl IntoIterator<Item = &'a Value>) -> StepResult<Value> {
    call.heap.list(ListType::Any, items.into_iter().cloned())
}

fn all_but(call: &Invocation, split: Option<(&Value, &[Value])>) -> StepResult<Value> {
    match split {
        Some((_, others)) => collect(call, others),
        None => Ok(Value::List(List::nil(ListType::Any))),
    }
}

/// The items that pass `test`, which also sees those kept so far.
fn filter(
    call: &Invocation,
    test: impl Fn(&Value, &[Value]) -> StepResult<bool>,
) -> StepResult<Value> {
    let mut kept = Vec::new();
    for item in call.list(0)?.items().iter() {
        call.heap.budget.work(1)?;
        if test(item, &kept)? {
            kept.push(item.clone());
        }
    }
    call.heap.list(ListType::Any, kept)
}

fn contains(call: &Invocation, items: &[Value], wanted: &Value) -> StepResult<bool> {
    for item in items {
        if item.deep_equals(wanted, &call.heap.budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn slice(call: &Invocation) -> StepResult<Value> {
    let list = call.list(0)?;
    if list.len() == 0 {
        return Ok(Value::Nil);
    }
    let position = |at: usize, default: usize| {
        let given = call.values.get(at).map(to_int);
        given.map_or(default, |at| usize::try_from(at).unwrap_or(usize::MAX))
    };
    let (start, end) = (position(1, 0), position(2, list.len()));
    if start > end || end > list.len() {
        return Err(format!(
            "a position is out of range for {} items",
            list.len()
        ));
    }
    Ok(Value::List(List {
        range: list.range.start + start..list.range.start + end,
        ..list.clone()
    }))
}
