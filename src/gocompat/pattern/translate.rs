//! Rewrites Go's regular expression syntax as the `regex` crate's.
//!
//! Every literal is written out escaped, so that no character which is special only to the crate
//! takes effect. Patterns that Go refuses are refused here too, because a rule that gave no label
//! under NFD must not start to give one.

use std::{collections::HashSet, fmt::Write as _};

/// Go's limit on `n` in `x{n}`.
const MAX_REPEAT: u32 = 1000;

const POSIX_CLASSES: [&str; 14] = [
    "alnum", "alpha", "ascii", "blank", "cntrl", "digit", "graph", "lower", "print", "punct",
    "space", "upper", "word", "xdigit",
];

/// The translation of `pattern`, or what is wrong with it.
pub fn from_go(pattern: &str) -> Result<String, String> {
    let mut translator = Translator {
        rest: pattern,
        out: String::with_capacity(pattern.len()),
        group_names: HashSet::new(),
    };
    translator.run()?;
    Ok(translator.out)
}

struct Translator<'a> {
    rest: &'a str,
    out: String,
    group_names: HashSet<&'a str>,
}

impl<'a> Translator<'a> {
    fn run(&mut self) -> Result<(), String> {
        let mut repeated = false;
        while !self.rest.is_empty() {
            let repeat = self.repeat()?;
            if repeat && repeated {
                return Err("one repetition operator follows another".into());
            }
            if !repeat {
                self.atom()?;
            }
            repeated = repeat;
        }
        Ok(())
    }

    fn next(&mut self) -> Option<char> {
        let mut characters = self.rest.chars();
        let next = characters.next()?;
        self.rest = characters.as_str();
        Some(next)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    /// The text up to `end`, which is consumed too.
    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    fn literal(&mut self, character: char) {
        if character.is_ascii_alphanumeric() {
            self.out.push(character);
        } else {
            let _ = write!(self.out, r"\x{{{:x}}}", u32::from(character));
        }
    }

    /// Copies a repetition operator, if one is next.
    fn repeat(&mut self) -> Result<bool, String> {
        let length = match self.rest.as_bytes().first() {
            Some(b'*' | b'+' | b'?') => 1,
            Some(b'{') => match counted_repeat(self.rest) {
                Some((_, count)) if count > MAX_REPEAT => {
                    return Err(format!("a repeat count is above {MAX_REPEAT}"));
                }
                Some((length, _)) => length,
                None => return Ok(false),
            },
            _ => return Ok(false),
        };
        let (operator, rest) = self.rest.split_at(length);
        self.out.push_str(operator);
        self.rest = rest;
        if self.eat("?") {
            self.out.push('?');
        }
        Ok(true)
    }

    fn atom(&mut self) -> Result<(), String> {
        for (go, translation) in [
            (r"\A", r"\A"),
            (r"\z", r"\z"),
            (r"\b", r"(?-u:\b)"),
            (r"\B", r"(?-u:\B)"),
        ] {
            if self.eat(go) {
                self.out.push_str(translation);
                return Ok(());
            }
        }
        if self.eat(r"\Q") {
            let quoted = self.until(r"\E");
            let quoted = quoted.unwrap_or_else(|| std::mem::take(&mut self.rest));
            quoted.chars().for_each(|character| self.literal(character));
        } else if self.eat("(?") {
            self.group()?;
        } else if self.eat("[") {
            self.class()?;
        } else if self.rest.starts_with(['(', ')', '|', '^', '$', '.']) {
            let operator = self.next();
            self.out.extend(operator);
        } else if !self.escaped_class()? {
            let character = self.character()?;
            self.literal(character);
        }
        Ok(())
    }

    /// Translates a group, after its opening `(?`.
    fn group(&mut self) -> Result<(), String> {
        if ["=", "!", "<=", "<!"].iter().any(|look| self.eat(look)) {
            return Err("look-ahead and look-behind are not supported".into());
        }
        if self.eat("P<") || self.eat("<") {
            let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let name = self
                .until(">")
                .filter(|name| !name.is_empty() && name.chars().all(is_word))
                .ok_or("invalid group name")?;
            // Go lets a name repeat or start with a digit. Such a group keeps just its number.
            if name.starts_with(|c: char| c.is_ascii_digit()) || !self.group_names.insert(name) {
                self.out.push('(');
            } else {
                let _ = write!(self.out, "(?P<{name}>");
            }
            return Ok(());
        }
        let end = self.rest.find(|c| !"imsU-".contains(c));
        let (flags, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        match self.next() {
            Some(')') if flags.is_empty() => {}
            Some(end @ (':' | ')')) => {
                let _ = write!(self.out, "(?{flags}{end}");
            }
            _ => return Err("only the flags i, m, s and U may follow (?".into()),
        }
        Ok(())
    }

    /// Translates a character class, after its opening `[`.
    fn class(&mut self) -> Result<(), String> {
        self.out.push('[');
        if self.eat("^") {
            self.out.push('^');
        }
        // The first member is read before looking for the end, because a leading `]` is a literal.
        loop {
            if self.rest.is_empty() {
                return Err("missing closing ]".into());
            }
            if !self.posix_class()? && !self.escaped_class()? {
                let low = self.character()?;
                self.literal(low);
                if self.rest.len() > 1 && !self.rest.starts_with("-]") && self.eat("-") {
                    self.out.push('-');
                    let high = self.character()?;
                    self.literal(high);
                }
            }
            if self.eat("]") {
                self.out.push(']');
                return Ok(());
            }
        }
    }

    /// Copies a class such as `[:alpha:]`, if one is next.
    fn posix_class(&mut self) -> Result<bool, String> {
        let inside = self.rest.strip_prefix("[:");
        let Some((name, rest)) = inside.and_then(|inside| inside.split_once(":]")) else {
            return Ok(false);
        };
        if !POSIX_CLASSES.contains(&name.strip_prefix('^').unwrap_or(name)) {
            return Err(format!("unknown class [:{name}:]"));
        }
        let _ = write!(self.out, "[:{name}:]");
        self.rest = rest;
        Ok(true)
    }

    /// Translates a class such as `\d` or `\p{Greek}`, if one is next.
    fn escaped_class(&mut self) -> Result<bool, String> {
        for (go, ascii) in [
            (r"\d", "[0-9]"),
            (r"\D", "[^0-9]"),
            (r"\w", "[0-9A-Za-z_]"),
            (r"\W", "[^0-9A-Za-z_]"),
            (r"\s", r"[\t\n\f\r ]"),
            (r"\S", r"[^\t\n\f\r ]"),
        ] {
            if self.eat(go) {
                self.out.push_str(ascii);
                return Ok(true);
            }
        }
        let negated = self.eat(r"\P");
        if !negated && !self.eat(r"\p") {
            return Ok(false);
        }
        let name = if self.eat("{") {
            self.until("}").map(str::to_owned)
        } else {
            self.next().map(String::from)
        };
        let name = name.ok_or(r"\p needs the name of a class")?;
        let letter = if negated == name.starts_with('^') {
            'p'
        } else {
            'P'
        };
        let name = name.strip_prefix('^').unwrap_or(&name);
        let _ = write!(self.out, r"\{letter}{{{name}}}");
        Ok(true)
    }

    /// One character, plain or escaped.
    fn character(&mut self) -> Result<char, String> {
        let escaped = self.eat(r"\");
        let character = self.next().ok_or("it ends with a backslash")?;
        if !escaped || (character.is_ascii() && !character.is_ascii_alphanumeric()) {
            return Ok(character);
        }
        let code = match character {
            'a' => Some(0x07),
            't' => Some(0x09),
            'n' => Some(0x0a),
            'v' => Some(0x0b),
            'f' => Some(0x0c),
            'r' => Some(0x0d),
            'x' => self.hexadecimal(),
            _ => character.to_digit(8).and_then(|first| self.octal(first)),
        };
        code.and_then(char::from_u32)
            .ok_or_else(|| format!(r"invalid escape \{character}"))
    }

    fn hexadecimal(&mut self) -> Option<u32> {
        let digits = if self.eat("{") {
            self.until("}")?
        } else {
            let (digits, rest) = self.rest.split_at_checked(2)?;
            self.rest = rest;
            digits
        };
        u32::from_str_radix(digits, 16)
            .ok()
            .filter(|_| !digits.starts_with('+'))
    }

    fn octal(&mut self, first: u32) -> Option<u32> {
        let digits = self.rest.chars().take(2).map_while(|c| c.to_digit(8));
        let (count, code) = digits.fold((0, first), |(count, code), digit| {
            (count + 1, code * 8 + digit)
        });
        self.rest = &self.rest[count..];
        // A lone `\1` is a back-reference, which RE2 lacks.
        (first == 0 || count > 0).then_some(code)
    }
}

/// The length and the largest count of the `{n}`, `{n,}` or `{n,m}` that starts `text`. Any other
/// `{` is a literal.
fn counted_repeat(text: &str) -> Option<(usize, u32)> {
    let count = |digits: &str| match digits.as_bytes() {
        [] | [b'0', _, ..] => None,
        bytes if bytes.iter().all(u8::is_ascii_digit) => Some(digits.parse().unwrap_or(u32::MAX)),
        _ => None,
    };
    let text = text.strip_prefix('{')?;
    let (inside, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != ',')?);
    let largest = match inside.split_once(',') {
        None => count(inside)?,
        Some((least, "")) => count(least)?,
        Some((least, most)) => count(least)?.max(count(most)?),
    };
    rest.starts_with('}').then_some((inside.len() + 2, largest))
}
