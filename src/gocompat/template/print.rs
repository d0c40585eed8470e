//! Formats one value with one of Go's `fmt` verbs.

use std::fmt::Write as _;

use super::{
    error::StepResult,
    limits::{BoundedString, deeper},
    number, unicode,
    value::{IntType, Value},
};

/// More digits than any float has.
const MAX_FLOAT_PRECISION: usize = 1_100;

/// A verb with its flags, such as `%-8.2f`.
#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "Go's flags are independent")]
pub struct FormatSpec {
    pub verb: char,
    pub plus: bool,
    pub minus: bool,
    pub sharp: bool,
    pub space: bool,
    pub zero: bool,
    pub width: usize,
    pub precision: Option<usize>,
}

/// `%v`, which is how a template prints.
pub const PLAIN: FormatSpec = FormatSpec {
    verb: 'v',
    plus: false,
    minus: false,
    sharp: false,
    space: false,
    zero: false,
    width: 0,
    precision: None,
};

impl FormatSpec {
    pub fn write(self, out: &mut BoundedString, value: &Value) -> StepResult<()> {
        match (self.verb, value) {
            ('T', Value::Nil) => self.pad(out, "<nil>"),
            ('T', _) => self.pad(out, self.cut(value.type_name())),
            ('v', Value::String(_)) if self.sharp => Self {
                verb: 'q',
                sharp: false,
                ..self
            }
            .write(out, value),
            ('v', Value::Bool(_) | Value::Int(_, IntType::Int | IntType::Int64)) => {
                self.write_at(out, value, 0)
            }
            ('v', _) if self.sharp => Err(self.unsupported(value)),
            ('p' | 'w', _) => Err(self.unsupported(value)),
            _ => self.write_at(out, value, 0),
        }
    }

    fn write_at(self, out: &mut BoundedString, value: &Value, depth: usize) -> StepResult<()> {
        match (self.verb, value) {
            (_, Value::Nil) if depth > 0 => out.push("<nil>"),
            ('v', Value::Nil) => self.pad(out, "<nil>"),
            (verb, Value::Nil) => out.push(&format!("%!{verb}(<nil>)")),
            ('v' | 't', Value::Bool(value)) => self.pad(out, &value.to_string()),
            ('v' | 'd' | 'b' | 'o' | 'O' | 'x' | 'X', Value::Int(number, _)) => {
                self.integer(out, *number)
            }
            ('c' | 'q' | 'U', Value::Int(number, _)) => self.character(out, *number),
            ('v' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G', Value::Float(number)) if !self.sharp => {
                self.float(out, *number)
            }
            ('b' | 'x' | 'X' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G', Value::Float(_)) => {
                Err(self.unsupported(value))
            }
            ('v' | 's' | 'q' | 'x' | 'X', Value::String(text)) => self.string(out, text),
            ('v' | 's' | 'q' | 'x' | 'X', Value::Version(version)) if self.precision.is_none() => {
                self.string(out, &version.to_string())
            }
            (_, Value::Version(_)) => Err(self.unsupported(value)),
            (_, Value::List(list)) => {
                out.push("[")?;
                for (index, item) in list.items().iter().enumerate() {
                    out.push(if index > 0 { " " } else { "" })?;
                    self.write_at(out, item, deeper(depth)?)?;
                }
                out.push("]")
            }
            (_, Value::Map(map)) => {
                out.push("map[")?;
                for (index, (key, item)) in map.entries.borrow().iter().enumerate() {
                    out.push(if index > 0 { " " } else { "" })?;
                    self.write_at(out, &Value::String(key.clone()), depth)?;
                    out.push(":")?;
                    self.write_at(out, item, deeper(depth)?)?;
                }
                out.push("]")
            }
            (verb, _) => {
                out.push(&format!("%!{verb}({}=", value.type_name()))?;
                let sharp = self.sharp && matches!(value, Value::Float(_));
                let plain = Self {
                    verb: 'v',
                    sharp,
                    ..self
                };
                plain.write(out, value)?;
                out.push(")")
            }
        }
    }

    fn unsupported(self, value: &Value) -> String {
        let sharp = if self.sharp { "#" } else { "" };
        let (verb, name) = (self.verb, value.type_name());
        format!("%{sharp}{verb} of {name} is not supported")
    }

    fn pad(self, out: &mut BoundedString, text: &str) -> StepResult<()> {
        if self.width == 0 {
            return out.push(text);
        }
        let padding = self.width.saturating_sub(text.chars().count());
        if self.minus {
            out.push(text)?;
            out.repeat(" ", padding)
        } else {
            out.repeat(if self.zero { "0" } else { " " }, padding)?;
            out.push(text)
        }
    }

    fn pad_with_spaces(mut self, out: &mut BoundedString, text: &str) -> StepResult<()> {
        self.zero = false;
        self.pad(out, text)
    }

    fn sign(self, is_negative: bool) -> &'static str {
        match (is_negative, self.plus, self.space) {
            (true, ..) => "-",
            (_, true, _) => "+",
            (.., true) => " ",
            _ => "",
        }
    }

    /// `digits` after as many zeros as the `0` flag asks for.
    fn fill(self, sign: &str, digits: &str) -> String {
        let width = if self.zero && !self.minus {
            self.width.saturating_sub(sign.len())
        } else {
            0
        };
        with_zeros(digits, width)
    }

    fn integer(self, out: &mut BoundedString, number: i128) -> StepResult<()> {
        let size = number.unsigned_abs();
        let (digits, prefix) = match self.verb {
            'b' => (format!("{size:b}"), "0b"),
            'o' | 'O' => (format!("{size:o}"), "0"),
            'x' => (format!("{size:x}"), "0x"),
            'X' => (format!("{size:X}"), "0X"),
            _ => (size.to_string(), ""),
        };
        let sign = self.sign(number < 0);
        let digits = match self.precision {
            Some(0) if size == 0 => return self.pad_with_spaces(out, ""),
            Some(precision) => with_zeros(&digits, precision),
            None => self.fill(sign, &digits),
        };
        let is_marked = prefix == "0" && digits.starts_with('0');
        let prefix = if self.sharp && !is_marked { prefix } else { "" };
        let octal = if self.verb == 'O' { "0o" } else { "" };
        self.pad_with_spaces(out, &format!("{sign}{octal}{prefix}{digits}"))
    }

    fn character(self, out: &mut BoundedString, number: i128) -> StepResult<()> {
        let character = u32::try_from(number).ok().and_then(char::from_u32);
        let character = character.unwrap_or(char::REPLACEMENT_CHARACTER).to_string();
        match self.verb {
            'c' => self.pad(out, &character),
            'q' => self.pad(out, &quote(&character, '\'', self.plus)),
            _ if self.sharp || number < 0 => {
                Err(self.unsupported(&Value::Int(number, IntType::Int)))
            }
            _ => {
                let digits = with_zeros(&format!("{number:04X}"), self.precision.unwrap_or(0));
                self.pad_with_spaces(out, &format!("U+{digits}"))
            }
        }
    }

    fn float(self, out: &mut BoundedString, number: f64) -> StepResult<()> {
        let sign = self.sign(number.is_sign_negative() && !number.is_nan());
        if number.is_nan() {
            return self.pad_with_spaces(out, &format!("{sign}NaN"));
        }
        if number.is_infinite() {
            let sign = if sign.is_empty() { "+" } else { sign };
            return self.pad_with_spaces(out, &format!("{sign}Inf"));
        }
        let precision = self.precision.unwrap_or(6);
        if precision > MAX_FLOAT_PRECISION {
            return Err(format!(
                "a float's precision is at most {MAX_FLOAT_PRECISION}"
            ));
        }
        let mut digits = match self.verb {
            'e' | 'E' => number::scientific(number, precision),
            'f' | 'F' => format!("{:.precision$}", number.abs()),
            _ => number::general(number, self.precision),
        };
        if self.verb.is_ascii_uppercase() {
            digits.make_ascii_uppercase();
        }
        self.pad_with_spaces(out, &format!("{sign}{}", self.fill(sign, &digits)))
    }

    fn cut(self, text: &str) -> &str {
        self.precision
            .and_then(|precision| text.char_indices().nth(precision))
            .map_or(text, |(end, _)| &text[..end])
    }

    fn string(self, out: &mut BoundedString, text: &str) -> StepResult<()> {
        let cut = self.cut(text);
        let needs_escape =
            |c: char| matches!(c, '\0'..='\x08' | '\n'..='\x1f' | '`' | '\x7f' | '\u{feff}');
        match self.verb {
            'q' if self.sharp && !cut.contains(needs_escape) => self.pad(out, &format!("`{cut}`")),
            'q' => self.pad(out, &quote(cut, '"', self.plus)),
            'x' | 'X' => {
                let mut hex = String::new();
                let bytes = text.bytes().take(self.precision.unwrap_or(usize::MAX));
                for (index, byte) in bytes.enumerate() {
                    if self.space && index > 0 {
                        hex.push(' ');
                    }
                    if self.sharp && (self.space || index == 0) {
                        hex.push_str("0x");
                    }
                    let _ = write!(hex, "{byte:02x}");
                }
                if self.verb == 'X' {
                    hex.make_ascii_uppercase();
                }
                self.pad(out, &hex)
            }
            _ => self.pad(out, cut),
        }
    }
}

fn with_zeros(digits: &str, width: usize) -> String {
    "0".repeat(width.saturating_sub(digits.len())) + digits
}

/// `text` as a Go literal between two `mark`s.
fn quote(text: &str, mark: char, only_ascii: bool) -> String {
    let mut quoted = String::from(mark);
    for character in text.chars() {
        let code = u32::from(character);
        let _ = match character {
            _ if character == mark || character == '\\' => write!(quoted, "\\{character}"),
            ' '..='~' => quoted.write_char(character),
            '\x07'..='\r' => write!(quoted, "\\{}", char::from(b"abtnvfr"[code as usize - 7])),
            '\0'..='\x7f' => write!(quoted, "\\x{code:02x}"),
            _ if !only_ascii && unicode::is_printable(character) => quoted.write_char(character),
            '\u{80}'..='\u{ffff}' => write!(quoted, "\\u{code:04x}"),
            _ => write!(quoted, "\\U{code:08x}"),
        };
    }
    quoted.push(mark);
    quoted
}
