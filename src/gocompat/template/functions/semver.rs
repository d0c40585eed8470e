//! `semver`, `semverCompare` and the methods of a version.

use std::{cmp::Ordering, rc::Rc};

use super::{Function, Invocation, constraint::Constraint};
use crate::gocompat::template::{
    error::StepResult,
    value::{IntType, Value},
    version::SemVer,
};

/// The most memory that one byte of a constraint turns into.
const CONSTRAINT_BYTES: usize = 128;

pub const FUNCTIONS: &[Function] = &[
    Function("semver", 1..=1, |call| {
        make(call, SemVer::parse(call.str(0)?)?)
    }),
    Function("semverCompare", 2..=2, |call| {
        let (constraint, version) = (call.str(0)?, call.str(1)?);
        call.heap
            .budget
            .allocate(constraint.len() * CONSTRAINT_BYTES)?;
        call.heap.budget.read(constraint.len() * version.len())?;
        let allowed = Constraint::parse(constraint)?.allows(&SemVer::parse(version)?);
        Ok(Value::Bool(allowed))
    }),
];

pub const METHODS: &[Function] = &[
    Function("Major", 1..=1, |call| number(call, 0)),
    Function("Minor", 1..=1, |call| number(call, 1)),
    Function("Patch", 1..=1, |call| number(call, 2)),
    Function("Prerelease", 1..=1, |call| {
        call.string(&version(call, 0)?.prerelease)
    }),
    Function("Metadata", 1..=1, |call| {
        call.string(&version(call, 0)?.metadata)
    }),
    Function("Original", 1..=1, |call| {
        call.string(&version(call, 0)?.original)
    }),
    Function("String", 1..=1, |call| {
        call.string(version(call, 0)?.to_string())
    }),
    Function("IncMajor", 1..=1, |call| {
        make(call, version(call, 0)?.next(0)?)
    }),
    Function("IncMinor", 1..=1, |call| {
        make(call, version(call, 0)?.next(1)?)
    }),
    Function("IncPatch", 1..=1, |call| {
        make(call, version(call, 0)?.next(2)?)
    }),
    Function("Compare", 2..=2, |call| Ok(Value::int(order(call)? as i64))),
    Function("Equal", 2..=2, |call| Ok(Value::Bool(order(call)?.is_eq()))),
    Function("LessThan", 2..=2, |call| {
        Ok(Value::Bool(order(call)?.is_lt()))
    }),
    Function("LessThanEqual", 2..=2, |call| {
        Ok(Value::Bool(order(call)?.is_le()))
    }),
    Function("GreaterThan", 2..=2, |call| {
        Ok(Value::Bool(order(call)?.is_gt()))
    }),
    Function("GreaterThanEqual", 2..=2, |call| {
        Ok(Value::Bool(order(call)?.is_ge()))
    }),
];

fn make(call: &Invocation, version: SemVer) -> StepResult<Value> {
    let bytes = 2 * (size_of::<SemVer>() + version.original.len());
    call.heap.budget.allocate(bytes)?;
    Ok(Value::Version(Rc::new(version)))
}

fn version<'a>(call: &'a Invocation, at: usize) -> StepResult<&'a SemVer> {
    match call.any(at) {
        Value::Version(version) => Ok(version),
        other => Err(format!("{} is not a version", other.type_name())),
    }
}

fn number(call: &Invocation, position: usize) -> StepResult<Value> {
    let number = version(call, 0)?.numbers[position];
    Ok(Value::Int(number.into(), IntType::Uint64))
}

fn order(call: &Invocation) -> StepResult<Ordering> {
    Ok(version(call, 0)?.compare(version(call, 1)?))
}
