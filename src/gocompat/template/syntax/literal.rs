//! Go's string and number literals.

use crate::gocompat::template::{error::StepResult, number};

/// The length of the literal at the start of `source`, which starts with a quote of any kind.
pub fn length(source: &str) -> StepResult<usize> {
    let mut bytes = source.bytes().enumerate();
    let mark = bytes.next().map(|(_, mark)| mark);
    let is_raw = mark == Some(b'`');
    while let Some((at, byte)) = bytes.next() {
        match byte {
            _ if Some(byte) == mark => return Ok(at + 1),
            b'\\' if !is_raw => drop(bytes.next()),
            b'\n' if !is_raw => break,
            _ => {}
        }
    }
    Err("a quote is not closed".into())
}

/// Rewrites a string literal so that `gotmpl` reads it as Go does. The crate would treat each `\x`
/// escape as a character where Go reads a byte, and would accept unknown escapes.
pub fn respell(literal: &str) -> StepResult<String> {
    let Some(mut rest) = literal.strip_prefix('"').and_then(|l| l.strip_suffix('"')) else {
        return Ok(literal.replace('\r', ""));
    };
    let mut bytes = Vec::new();
    while let Some((text, escape)) = rest.split_once('\\') {
        bytes.extend(text.bytes());
        rest = unescape(escape, &mut bytes).ok_or_else(|| {
            format!("{literal} has an unknown escape; double the backslash, or use `backquotes`")
        })?;
    }
    bytes.extend(rest.bytes());
    let text = String::from_utf8(bytes).map_err(|_| format!("{literal} is not UTF-8"))?;
    let text = text.replace('\\', r"\\").replace('"', "\\\"");
    Ok(format!("\"{}\"", text.replace('\n', r"\n")))
}

/// Appends the bytes of the escape at the start of `source`, and returns the text after it.
fn unescape<'a>(source: &'a str, bytes: &mut Vec<u8>) -> Option<&'a str> {
    let letter = source.chars().next()?;
    let (start, end, radix) = match letter {
        'x' => (1, 3, 16),
        'u' => (1, 5, 16),
        'U' => (1, 9, 16),
        '0'..='7' => (0, 3, 8),
        _ => {
            bytes.push(b"\x07\x08\t\n\x0b\x0c\r\\\""["abtnvfr\\\"".find(letter)?]);
            return source.get(1..);
        }
    };
    let digits = source.get(start..end).filter(|d| !d.starts_with('+'))?;
    let code = u32::from_str_radix(digits, radix).ok()?;
    if matches!(letter, 'u' | 'U') {
        bytes.extend(char::from_u32(code)?.to_string().bytes());
    } else {
        bytes.push(code.try_into().ok()?);
    }
    source.get(end..)
}

/// Rewrites a number in plain decimal. `gotmpl` would read `08` as 8, and `1x` as two words.
pub fn respell_number(literal: &str) -> StepResult<String> {
    let float =
        || number::parse_float(literal).filter(|_| literal.contains(['.', 'e', 'E', 'p', 'P']));
    number::parse_int(literal)
        .map(|int| int.to_string())
        .or_else(|| float().map(|float| format!("{float:e}")))
        .ok_or_else(|| format!("{literal} is not a number of 64 bits"))
}
