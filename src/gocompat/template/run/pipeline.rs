//! Evaluates pipelines: fields, variables, literals and calls.

use gotmpl::parse::{Expr, Number, PipeNode, SmolStr};

use super::Renderer;
use crate::gocompat::template::{
    error::StepResult,
    functions::{self, Function, Invocation},
    value::Value,
};

/// The arguments of one command in a pipeline.
#[derive(Default)]
struct CommandArguments<'a> {
    written: &'a [Expr],
    /// The result of the previous stage, which is passed as the last argument.
    piped: Option<Value>,
}

impl CommandArguments<'_> {
    fn ensure_empty(&self) -> StepResult<()> {
        if self.written.is_empty() && self.piped.is_none() {
            return Ok(());
        }
        Err("arguments are given to something that is not a function".into())
    }
}

impl<'a> Renderer<'a> {
    pub(super) fn pipeline(&mut self, pipe: &'a PipeNode, dot: &Value) -> StepResult<Value> {
        let mut piped = None;
        for command in &pipe.commands {
            self.line = command.pos.line;
            let (first, written) = match command.args.split_first() {
                Some((Expr::Nil(_), _)) | None => return Err("nil is not a command".into()),
                Some(words) => words,
            };
            piped = Some(self.command(first, CommandArguments { written, piped }, dot)?);
        }
        let value = piped.unwrap_or(Value::Nil);
        for name in &pipe.decl {
            if pipe.is_assign {
                *self.variable(name)? = value.clone();
            } else {
                self.variables.push((name, value.clone()));
            }
        }
        Ok(value)
    }

    fn operand(&mut self, operand: &'a Expr, dot: &Value) -> StepResult<Value> {
        self.command(operand, CommandArguments::default(), dot)
    }

    fn command(
        &mut self,
        first: &'a Expr,
        arguments: CommandArguments<'a>,
        dot: &Value,
    ) -> StepResult<Value> {
        self.heap.budget.work(1)?;
        let (receiver, fields): (Value, &[SmolStr]) = match first {
            Expr::Identifier(_, name) => return self.function(name, arguments, dot),
            Expr::Field(_, fields) => (dot.clone(), fields),
            Expr::Variable(_, name, fields) => (self.variable(name)?.clone(), fields),
            Expr::Chain(_, inner, fields) => (self.operand(inner, dot)?, fields),
            Expr::Pipe(_, pipe) => (self.pipeline(pipe, dot)?, &[]),
            Expr::Dot(_) => (dot.clone(), &[]),
            literal => (constant(literal)?, &[]),
        };
        self.fields(receiver, fields, arguments, dot)
    }

    fn fields(
        &mut self,
        mut receiver: Value,
        fields: &[SmolStr],
        arguments: CommandArguments<'a>,
        dot: &Value,
    ) -> StepResult<Value> {
        let Some((last, before)) = fields.split_last() else {
            return arguments.ensure_empty().map(|()| receiver);
        };
        for name in before {
            receiver = self.field(receiver, name, CommandArguments::default(), dot)?;
        }
        self.field(receiver, last, arguments, dot)
    }

    fn field(
        &mut self,
        receiver: Value,
        name: &str,
        arguments: CommandArguments<'a>,
        dot: &Value,
    ) -> StepResult<Value> {
        self.heap.budget.read(name.len())?;
        match (&receiver, functions::method(&receiver, name)) {
            (_, Some(method)) => self.call(method, vec![receiver], arguments, dot),
            (Value::Map(map), _) => {
                arguments.ensure_empty()?;
                map.get(name)
                    .ok_or_else(|| format!("map has no entry for key {name:?}"))
            }
            (other, _) => Err(format!("{} has no field {name}", other.type_name())),
        }
    }

    fn function(
        &mut self,
        name: &str,
        arguments: CommandArguments<'a>,
        dot: &Value,
    ) -> StepResult<Value> {
        if let ("and" | "or", Some((last, before))) = (name, arguments.written.split_last()) {
            // These two evaluate no more arguments than it takes to decide.
            let decides = |value: &Value| value.is_true() == (name == "or");
            for operand in before {
                let value = self.operand(operand, dot)?;
                if decides(&value) {
                    return Ok(value);
                }
            }
            let value = self.operand(last, dot)?;
            return Ok(arguments
                .piped
                .filter(|_| !decides(&value))
                .unwrap_or(value));
        }
        let function = functions::find(name);
        let function = function.ok_or_else(|| format!("function {name:?} is not defined"))?;
        self.call(function, Vec::new(), arguments, dot)
    }

    /// `values` holds the receiver, if `function` is a method.
    fn call(
        &mut self,
        function: &Function,
        mut values: Vec<Value>,
        arguments: CommandArguments<'a>,
        dot: &Value,
    ) -> StepResult<Value> {
        let line = self.line;
        for operand in arguments.written {
            values.push(self.operand(operand, dot)?);
        }
        values.extend(arguments.piped);
        self.line = line;
        function.call(&Invocation {
            values: &values,
            written: arguments.written,
            heap: self.heap,
            patterns: &self.patterns,
        })
    }
}

fn constant(literal: &Expr) -> StepResult<Value> {
    Ok(match literal {
        Expr::String(_, text) => Value::String(text.clone()),
        Expr::Bool(_, value) => Value::Bool(*value),
        Expr::Number(_, Number::Int(number)) => Value::int(*number),
        Expr::Number(_, Number::Float(number)) => Value::Float(*number),
        Expr::Number(..) => return Err("a number is too large".into()),
        _ => Value::Nil,
    })
}
