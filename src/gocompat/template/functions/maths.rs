//! Arithmetic, conversion to numbers, and sequences. Integers wrap, as Go's do.

use std::fmt::Write as _;

use super::{Function, Invocation, MANY, decimal::Decimal};
use crate::gocompat::template::{
    error::StepResult,
    limits::BoundedString,
    number::{atoi, to_float, to_int},
    value::{IntType, ListType, Value},
};

/// What one operation on decimals costs, in steps, before their size counts.
const DECIMAL_STEPS: usize = 20;

pub const FUNCTIONS: &[Function] = &[
    Function("int", 1..=1, |call| Ok(Value::int(to_int(call.any(0))))),
    Function("int64", 1..=1, |call| Ok(Value::int64(to_int(call.any(0))))),
    Function("float64", 1..=1, |call| {
        Ok(Value::Float(to_float(call.any(0))))
    }),
    Function("atoi", 1..=1, |call| Ok(Value::int(atoi(call.str(0)?)))),
    Function("toDecimal", 1..=1, |call| {
        let octal = call.text_of(call.any(0))?;
        Ok(Value::int64(i64::from_str_radix(&octal, 8).unwrap_or(0)))
    }),
    Function("add", 0..=MANY, |call| {
        Ok(integers(call, i64::wrapping_add))
    }),
    Function("add1", 1..=1, |call| {
        Ok(Value::int64(to_int(call.any(0)).wrapping_add(1)))
    }),
    Function("sub", 2..=2, |call| Ok(integers(call, i64::wrapping_sub))),
    Function("mul", 1..=MANY, |call| {
        Ok(integers(call, i64::wrapping_mul))
    }),
    Function("div", 2..=2, |call| divide(call, i64::wrapping_div)),
    Function("mod", 2..=2, |call| divide(call, i64::wrapping_rem)),
    Function("max biggest", 1..=MANY, |call| Ok(integers(call, i64::max))),
    Function("min", 1..=MANY, |call| Ok(integers(call, i64::min))),
    Function("addf", 0..=MANY, |call| {
        decimals(call, call.rest(1), Decimal::add)
    }),
    Function("add1f", 1..=1, |call| {
        decimals(call, &[Value::int(1)], Decimal::add)
    }),
    Function("subf", 1..=MANY, |call| {
        decimals(call, call.rest(1), Decimal::subtract)
    }),
    Function("mulf", 1..=MANY, |call| {
        decimals(call, call.rest(1), Decimal::multiply)
    }),
    Function("divf", 1..=MANY, |call| {
        decimals(call, call.rest(1), Decimal::divide)
    }),
    Function("maxf", 1..=MANY, |call| {
        Ok(Value::Float(largest(call, 1.0)))
    }),
    Function("minf", 1..=MANY, |call| {
        Ok(Value::Float(-largest(call, -1.0)))
    }),
    Function("floor", 1..=1, |call| {
        Ok(Value::Float(to_float(call.any(0)).floor()))
    }),
    Function("ceil", 1..=1, |call| {
        Ok(Value::Float(to_float(call.any(0)).ceil()))
    }),
    Function("round", 2..=MANY, round),
    Function("until", 1..=1, |call| {
        let end = call.int(0)?;
        list(call, steps(0, end.into(), end.signum()))
    }),
    Function("untilStep", 3..=3, |call| {
        list(call, steps(call.int(0)?, call.int(1)?.into(), call.int(2)?))
    }),
    Function("seq", 0..=MANY, seq),
    Function("duration", 1..=1, duration),
];

fn integers(call: &Invocation, operation: fn(i64, i64) -> i64) -> Value {
    let result = call.values.iter().map(to_int).reduce(operation);
    Value::int64(result.unwrap_or(0))
}

fn divide(call: &Invocation, operation: fn(i64, i64) -> i64) -> StepResult<Value> {
    if to_int(call.any(1)) == 0 {
        return Err("division by zero".into());
    }
    Ok(integers(call, operation))
}

fn decimals(
    call: &Invocation,
    operands: &[Value],
    operation: fn(Decimal, Decimal) -> StepResult<Decimal>,
) -> StepResult<Value> {
    let mut result = Decimal::new(to_float(call.any(0)))?;
    for operand in operands {
        let operand = Decimal::new(to_float(operand))?;
        let digits = result.size() + operand.size();
        call.heap.budget.work(DECIMAL_STEPS + digits)?;
        result = operation(result, operand)?;
    }
    call.heap.budget.work(DECIMAL_STEPS + result.size())?;
    Ok(Value::Float(result.to_float()))
}

/// Multiplies each argument by `sign`, and returns the largest. In Go, infinity wins over NaN, and
/// NaN over everything else.
fn largest(call: &Invocation, sign: f64) -> f64 {
    let numbers = call.values.iter().map(|value| sign * to_float(value));
    let rank = |number: f64| (number == f64::INFINITY, number.is_nan());
    let largest = numbers.max_by(|&a, &b| rank(a).cmp(&rank(b)).then(a.total_cmp(&b)));
    largest.unwrap_or(0.0)
}

/// Rounds up if the fraction reaches the threshold, and otherwise down. A negative number has a
/// negative fraction, so Sprig rounds it down.
fn round(call: &Invocation) -> StepResult<Value> {
    let threshold = call
        .each(2, Invocation::float)?
        .first()
        .copied()
        .unwrap_or(0.5);
    let places = call.int(1)?;
    let power = 10_f64.powi(i32::try_from(places.clamp(-400, 400)).unwrap_or(0));
    let scaled = power * to_float(call.any(0));
    let rounded = if scaled.fract() >= threshold {
        scaled.ceil()
    } else {
        scaled.floor()
    };
    Ok(Value::Float(rounded / power))
}

/// From `start` up to but not including `end`. Nothing, if `step` leads away from it.
fn steps(start: i64, end: i128, step: i64) -> impl Iterator<Item = i128> {
    let step = i128::from(step);
    std::iter::successors(Some(i128::from(start)), move |at| Some(at + step))
        .take_while(move |at| step != 0 && (end - at).signum() == step.signum())
}

fn list(call: &Invocation, numbers: impl Iterator<Item = i128>) -> StepResult<Value> {
    let items = numbers.map(|number| Value::Int(number, IntType::Int));
    call.heap.list(ListType::Ints, items)
}

fn seq(call: &Invocation) -> StepResult<Value> {
    let (start, step, last) = match call.each(0, Invocation::int)?[..] {
        [last] => (1, None, last),
        [start, last] => (start, None, last),
        [start, step, last] => (start, Some(step), last),
        _ => return call.string(""),
    };
    let direction = if last < start { -1 } else { 1 };
    let end = i128::from(last) + i128::from(direction);
    let mut text = BoundedString::default();
    for number in steps(start, end, step.unwrap_or(direction)) {
        text.push(&format!(" {number}"))?;
    }
    call.heap.budget.work(text.as_str().len())?;
    call.string(text.as_str().trim_start())
}

/// Formats seconds as in `1h0m5s`. Sprig accepts only a string or an `int64`, and treats anything
/// else as 0.
fn duration(call: &Invocation) -> StepResult<Value> {
    let seconds = match call.any(0) {
        Value::String(text) => atoi(text),
        value @ Value::Int(_, IntType::Int64) => to_int(value),
        _ => 0,
    };
    seconds
        .checked_mul(1_000_000_000)
        .ok_or("a duration is at most 292 years")?;
    let mut text = String::from(if seconds < 0 { "-" } else { "" });
    let seconds = seconds.unsigned_abs();
    if seconds >= 3600 {
        let _ = write!(text, "{}h", seconds / 3600);
    }
    if seconds >= 60 {
        let _ = write!(text, "{}m", seconds / 60 % 60);
    }
    call.string(format!("{text}{}s", seconds % 60))
}
