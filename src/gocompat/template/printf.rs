//! Go's `printf` format strings. As in Go, a mistake in one is printed, as in `%!d(MISSING)`.

use super::{
    error::StepResult,
    limits::BoundedString,
    print::{FormatSpec, PLAIN},
    value::Value,
};

/// The largest width or precision that Go reads.
const MAX_NUMBER: usize = 1_000_000;

pub fn printf(format: &str, arguments: &[Value]) -> StepResult<BoundedString> {
    let mut printer = Printer {
        rest: format,
        arguments,
        next: 0,
        has_index: false,
        has_bad_index: false,
        out: BoundedString::default(),
    };
    while let Some((text, rest)) = printer.rest.split_once('%') {
        printer.out.push(text)?;
        printer.rest = rest;
        printer.directive()?;
    }
    printer.finish()
}

struct Printer<'a> {
    rest: &'a str,
    arguments: &'a [Value],
    next: usize,
    /// Whether any directive chose its argument, as `%[2]d` does.
    has_index: bool,
    has_bad_index: bool,
    out: BoundedString,
}

impl Printer<'_> {
    fn take(&mut self, character: char) -> bool {
        let rest = self.rest.strip_prefix(character);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn directive(&mut self) -> StepResult<()> {
        self.has_bad_index = false;
        let rest = self.rest.trim_start_matches(['+', '-', '#', ' ', '0']);
        let flags = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        let mut format = FormatSpec {
            plus: flags.contains('+'),
            minus: flags.contains('-'),
            sharp: flags.contains('#'),
            space: flags.contains(' '),
            zero: flags.contains('0'),
            ..PLAIN
        };
        if !self.sizes(&mut format)? {
            self.index()?;
        }

        let Some(verb) = self.rest.chars().next() else {
            return self.out.push("%!(NOVERB)");
        };
        self.take(verb);
        format.verb = verb;
        // In `%+v` the plus asks for field names, not for a sign.
        format.plus &= verb != 'v';
        match self.arguments.get(self.next) {
            _ if verb == '%' => self.out.push("%"),
            _ if self.has_bad_index => self.out.push(&format!("%!{verb}(BADINDEX)")),
            None => self.out.push(&format!("%!{verb}(MISSING)")),
            Some(argument) => {
                self.next += 1;
                format.write(&mut self.out, argument)
            }
        }
    }

    /// Parses width and precision. Returns whether they end in an argument index, which then
    /// applies to the verb.
    fn sizes(&mut self, format: &mut FormatSpec) -> StepResult<bool> {
        let mut is_after_index = self.index()?;
        if self.take('*') {
            is_after_index = false;
            match self.star() {
                Some((is_negative, width)) => {
                    format.minus |= is_negative;
                    format.width = width;
                }
                None => self.out.push("%!(BADWIDTH)")?,
            }
        } else if let Some(width) = self.number()? {
            format.width = width;
            self.has_bad_index |= is_after_index;
        }
        if self.rest.len() > 1 && self.take('.') {
            self.has_bad_index |= is_after_index;
            is_after_index = self.index()?;
            if self.take('*') {
                is_after_index = false;
                match self.star() {
                    Some((false, precision)) => format.precision = Some(precision),
                    _ => self.out.push("%!(BADPREC)")?,
                }
            } else {
                format.precision = Some(self.number()?.unwrap_or(0));
            }
        }
        Ok(is_after_index)
    }

    fn number(&mut self) -> StepResult<Option<usize>> {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        match digits.parse() {
            _ if digits.is_empty() => Ok(None),
            Ok(number) if number <= MAX_NUMBER => Ok(Some(number)),
            _ => Err(format!("a number in a format is at most {MAX_NUMBER}")),
        }
    }

    /// Takes an argument as a width or precision: whether it is negative, and its size.
    fn star(&mut self) -> Option<(bool, usize)> {
        let argument = self.arguments.get(self.next)?;
        self.next += 1;
        let Value::Int(number, _) = argument else {
            return None;
        };
        let size = usize::try_from(number.unsigned_abs()).ok()?;
        (size <= MAX_NUMBER).then_some((*number < 0, size))
    }

    /// Reads an index such as `[2]`, and tells whether there was one.
    fn index(&mut self) -> StepResult<bool> {
        if !self.take('[') {
            return Ok(false);
        }
        self.has_index = true;
        let (Some(position), true) = (self.number()?, self.take(']')) else {
            return Err("an index in a format is a number in brackets, as in %[2]s".into());
        };
        if (1..=self.arguments.len()).contains(&position) {
            self.next = position - 1;
        } else {
            self.has_bad_index = true;
        }
        Ok(true)
    }

    fn finish(mut self) -> StepResult<BoundedString> {
        self.out.push(self.rest)?;
        if self.has_index || self.next >= self.arguments.len() {
            return Ok(self.out);
        }
        for (index, argument) in self.arguments[self.next..].iter().enumerate() {
            self.out.push(if index == 0 { "%!(EXTRA " } else { ", " })?;
            if !argument.is_nil() {
                self.out.push(&format!("{}=", argument.type_name()))?;
            }
            PLAIN.write(&mut self.out, argument)?;
        }
        self.out.push(")")?;
        Ok(self.out)
    }
}
