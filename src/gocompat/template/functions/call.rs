//! A function's arguments, checked as strictly as Go checks them: a string is not a number, and the
//! `int64` that `add` returns is not the `int` that `repeat` takes.

use std::{rc::Rc, sync::Arc};

use gotmpl::parse::Expr;

use super::patterns::RenderRegexes;
use crate::gocompat::template::{
    error::StepResult,
    heap::{self, Heap},
    limits::BoundedString,
    number,
    print::PLAIN,
    value::{IntType, List, Map, MapEntries, MapType, Value},
};

/// One call of a template function: its arguments, and the render's resources.
pub struct Invocation<'a> {
    pub values: &'a [Value],
    /// The arguments as written. A literal number takes whichever type the function wants.
    pub written: &'a [Expr],
    pub heap: &'a Heap,
    pub patterns: &'a RenderRegexes,
}

impl Invocation<'_> {
    /// The argument at index `at`, of any type. A missing one is nil.
    pub fn any(&self, at: usize) -> &Value {
        self.values.get(at).unwrap_or(&Value::Nil)
    }

    pub fn rest(&self, from: usize) -> &[Value] {
        self.values.get(from..).unwrap_or_default()
    }

    /// The arguments from `from` on, each read by `read`.
    pub fn each<'c, T>(
        &'c self,
        from: usize,
        read: fn(&'c Self, usize) -> StepResult<T>,
    ) -> StepResult<Vec<T>> {
        (from..self.values.len()).map(|at| read(self, at)).collect()
    }

    pub fn mismatch(&self, at: usize, wanted: &str) -> String {
        let got = self.any(at).type_name();
        format!("argument {} must be {wanted}, not {got}", at + 1)
    }

    pub fn str(&self, at: usize) -> StepResult<&str> {
        match self.any(at) {
            Value::String(text) => Ok(text),
            _ => Err(self.mismatch(at, "a string")),
        }
    }

    pub fn bool(&self, at: usize) -> StepResult<bool> {
        match self.any(at) {
            Value::Bool(value) => Ok(*value),
            _ => Err(self.mismatch(at, "a bool")),
        }
    }

    pub fn int(&self, at: usize) -> StepResult<i64> {
        match self.any(at) {
            value @ Value::Int(_, IntType::Int) => Ok(number::to_int(value)),
            value @ Value::Float(float)
                if self.is_literal(at) && float.fract() == 0.0 && float.abs() < 9e18 =>
            {
                Ok(number::to_int(value))
            }
            _ => Err(self.mismatch(at, "an int (the function int makes one)")),
        }
    }

    /// An `int` that may not be negative.
    pub fn size(&self, at: usize) -> StepResult<usize> {
        usize::try_from(self.int(at)?).map_err(|_| format!("argument {} is negative", at + 1))
    }

    /// An `int` that sets a limit. A negative one means no limit.
    pub fn limit(&self, at: usize) -> StepResult<usize> {
        Ok(usize::try_from(self.int(at)?).unwrap_or(usize::MAX))
    }

    pub fn float(&self, at: usize) -> StepResult<f64> {
        match self.any(at) {
            Value::Float(float) => Ok(*float),
            value if self.is_literal(at) => Ok(number::to_float(value)),
            _ => Err(self.mismatch(at, "a float64")),
        }
    }

    fn is_literal(&self, at: usize) -> bool {
        matches!(self.written.get(at), Some(Expr::Number(..)))
    }

    pub fn list(&self, at: usize) -> StepResult<&List> {
        match self.any(at) {
            Value::List(list) => Ok(list),
            _ => Err(self.mismatch(at, "a list")),
        }
    }

    /// A dict that the function will mutate.
    pub fn dict(&self, at: usize) -> StepResult<Rc<Map>> {
        match self.any(at) {
            Value::Map(map) if map.of == MapType::Dict => Ok(Rc::clone(map)),
            _ => Err(self.mismatch(at, "a dict")),
        }
    }

    /// A dict that the function only reads. Nil counts as an empty dict.
    pub fn dict_or_nil(&self, at: usize) -> StepResult<Rc<Map>> {
        match self.any(at) {
            Value::Nil => Ok(heap::new_map(MapType::Dict, MapEntries::new())),
            _ => self.dict(at),
        }
    }

    pub fn string(&self, text: impl AsRef<str>) -> StepResult<Value> {
        self.heap.string(text)
    }

    /// Formats `value` as `%v` does.
    pub fn text_of(&self, value: &Value) -> StepResult<Arc<str>> {
        if let Value::String(text) = value {
            return self.heap.budget.read(text.len()).map(|()| Arc::clone(text));
        }
        let mut text = BoundedString::default();
        PLAIN.write(&mut text, value)?;
        self.heap.budget.work(text.as_str().len())?;
        self.heap.text(text.as_str())
    }

    /// Makes a string value of formatted text, and charges for the formatting, which is much slower
    /// than copying.
    pub fn printed(&self, text: &BoundedString) -> StepResult<Value> {
        self.heap.budget.work(text.as_str().len() / 8)?;
        self.string(text.as_str())
    }
}
