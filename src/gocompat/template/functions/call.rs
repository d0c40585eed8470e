//! A function's arguments, checked as strictly as Go checks them: a string is not a number, and the
//! `int64` that `add` returns is not the `int` that `repeat` takes.

use std::{rc::Rc, sync::Arc};

use gotmpl::parse::Expr;

use super::patterns::Patterns;
use crate::gocompat::template::{
    error::Outcome,
    heap::{self, Heap},
    limits::Text,
    number,
    print::PLAIN,
    value::{Entries, IntType, List, Map, MapType, Value},
};

/// One call of a template function: its arguments, and the render's resources.
pub struct Call<'a> {
    pub values: &'a [Value],
    /// The arguments as written. A literal number takes whichever type the function wants.
    pub written: &'a [Expr],
    pub heap: &'a Heap,
    pub patterns: &'a Patterns,
}

impl Call<'_> {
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
        read: fn(&'c Self, usize) -> Outcome<T>,
    ) -> Outcome<Vec<T>> {
        (from..self.values.len()).map(|at| read(self, at)).collect()
    }

    pub fn mismatch(&self, at: usize, wanted: &str) -> String {
        let got = self.any(at).type_name();
        format!("argument {} must be {wanted}, not {got}", at + 1)
    }

    pub fn str(&self, at: usize) -> Outcome<&str> {
        match self.any(at) {
            Value::String(text) => Ok(text),
            _ => Err(self.mismatch(at, "a string")),
        }
    }

    pub fn bool(&self, at: usize) -> Outcome<bool> {
        match self.any(at) {
            Value::Bool(value) => Ok(*value),
            _ => Err(self.mismatch(at, "a bool")),
        }
    }

    pub fn int(&self, at: usize) -> Outcome<i64> {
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
    pub fn size(&self, at: usize) -> Outcome<usize> {
        usize::try_from(self.int(at)?).map_err(|_| format!("argument {} is negative", at + 1))
    }

    /// An `int` that sets a limit. A negative one means no limit.
    pub fn limit(&self, at: usize) -> Outcome<usize> {
        Ok(usize::try_from(self.int(at)?).unwrap_or(usize::MAX))
    }

    pub fn float(&self, at: usize) -> Outcome<f64> {
        match self.any(at) {
            Value::Float(float) => Ok(*float),
            value if self.is_literal(at) => Ok(number::to_float(value)),
            _ => Err(self.mismatch(at, "a float64")),
        }
    }

    fn is_literal(&self, at: usize) -> bool {
        matches!(self.written.get(at), Some(Expr::Number(..)))
    }

    pub fn list(&self, at: usize) -> Outcome<&List> {
        match self.any(at) {
            Value::List(list) => Ok(list),
            _ => Err(self.mismatch(at, "a list")),
        }
    }

    /// A dict that the function will mutate.
    pub fn dict(&self, at: usize) -> Outcome<Rc<Map>> {
        match self.any(at) {
            Value::Map(map) if map.of == MapType::Dict => Ok(Rc::clone(map)),
            _ => Err(self.mismatch(at, "a dict")),
        }
    }

    /// A dict that the function only reads. Nil counts as an empty dict.
    pub fn dict_or_nil(&self, at: usize) -> Outcome<Rc<Map>> {
        match self.any(at) {
            Value::Nil => Ok(heap::new_map(MapType::Dict, Entries::new())),
            _ => self.dict(at),
        }
    }

    pub fn string(&self, text: impl AsRef<str>) -> Outcome<Value> {
        self.heap.string(text)
    }

    /// Formats `value` as `%v` does.
    pub fn text_of(&self, value: &Value) -> Outcome<Arc<str>> {
        if let Value::String(text) = value {
            return self.heap.budget.read(text.len()).map(|()| Arc::clone(text));
        }
        let mut text = Text::default();
        PLAIN.write(&mut text, value)?;
        self.heap.budget.work(text.as_str().len())?;
        self.heap.text(text.as_str())
    }

    /// Makes a string value of formatted text, and charges for the formatting, which is much slower
    /// than copying.
    pub fn printed(&self, text: &Text) -> Outcome<Value> {
        self.heap.budget.work(text.as_str().len() / 8)?;
        self.string(text.as_str())
    }
}
