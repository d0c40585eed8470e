//! Defaults, choices and questions about types.

use super::{Function, MANY};
use crate::gocompat::template::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function("default", 1..=MANY, |call| {
        Ok(call.any(usize::from(call.any(1).is_true())).clone())
    }),
    Function("empty", 1..=1, |call| {
        Ok(Value::Bool(!call.any(0).is_true()))
    }),
    Function("coalesce", 0..=MANY, |call| {
        let first = call.values.iter().find(|value| value.is_true());
        Ok(first.cloned().unwrap_or(Value::Nil))
    }),
    Function("all", 0..=MANY, |call| {
        Ok(Value::Bool(call.values.iter().all(Value::is_true)))
    }),
    Function("any", 0..=MANY, |call| {
        Ok(Value::Bool(call.values.iter().any(Value::is_true)))
    }),
    Function("ternary", 3..=3, |call| {
        Ok(call.any(usize::from(!call.bool(2)?)).clone())
    }),
    Function("fail", 1..=1, |call| Err(call.str(0)?.to_owned())),
    Function("typeOf", 1..=1, |call| call.string(call.any(0).type_name())),
    Function("kindOf", 1..=1, |call| call.string(call.any(0).kind_name())),
    Function("typeIs", 2..=2, |call| {
        Ok(Value::Bool(call.str(0)? == call.any(1).type_name()))
    }),
    Function("typeIsLike", 2..=2, |call| {
        let (wanted, name) = (call.str(0)?, call.any(1).type_name());
        Ok(Value::Bool(
            wanted == name || Some(wanted) == name.strip_prefix('*'),
        ))
    }),
    Function("kindIs", 2..=2, |call| {
        Ok(Value::Bool(call.str(0)? == call.any(1).kind_name()))
    }),
    Function("deepEqual", 2..=2, |call| {
        let equal = call.any(0).deep_equals(call.any(1), &call.heap.budget);
        equal.map(Value::Bool)
    }),
];
