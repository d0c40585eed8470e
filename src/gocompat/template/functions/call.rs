//! A function's arguments, read with Go's strictness: a string is no number, and the `int64` that
//! `add` gives is not the `int` that `repeat` wants.

use std::{rc::Rc, sync::Arc};

use gotmpl::parse::Expr;

use super::Patterns;
use crate::gocompat::template::{
    error::Outcome,
    heap::{self, Heap},
    limits::Text,
    number,
    print::PLAIN,
    value::{Entries, IntType, List, Map, MapType, Value},
};

pub struct Call<'a> {
    pub values: &'a [Value],
    /// The arguments as written. A literal number takes whichever type the function wants.
    pub written: &'a [Expr],
    pub heap: &'a Heap,
    pub patterns: &'a Patterns,
}

impl Call<'_> {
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

    /// An `int` that is no limit if it is negative.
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

    /// A dict to change.
    pub fn dict(&self, at: usize) -> Outcome<Rc<Map>> {
        match self.any(at) {
            Value::Map(map) if map.of == MapType::Dict => Ok(Rc::clone(map)),
            _ => Err(self.mismatch(at, "a dict")),
        }
    }

    /// A dict to read, for which nil will do.
    pub fn dict_or_nil(&self, at: usize) -> Outcome<Rc<Map>> {
        match self.any(at) {
            Value::Nil => Ok(heap::new_map(MapType::Dict, Entries::new())),
            _ => self.dict(at),
        }
    }

    pub fn string(&self, text: impl AsRef<str>) -> Outcome<Value> {
        self.heap.string(text)
    }

    /// `value` as it prints.
    pub fn text_of(&self, value: &Value) -> Outcome<Arc<str>> {
        if let Value::String(text) = value {
            return self.heap.budget.read(text.len()).map(|()| Arc::clone(text));
        }
        let mut text = Text::default();
        PLAIN.write(&mut text, value)?;
        self.heap.budget.work(text.as_str().len())?;
        self.heap.text(text.as_str())
    }

    /// Text that was printed from values, which costs far more for each byte than copying.
    pub fn printed(&self, text: &Text) -> Outcome<Value> {
        self.heap.budget.work(text.as_str().len() / 8)?;
        self.string(text.as_str())
    }
}
