//! Makes untrusted text safe to show in a log or a terminal.

use std::{error::Error, fmt::Write as _};

/// `text` on one line, with control and invisible characters spelled out, as in `\n` or `\u{1b}`.
/// Escaping twice changes nothing more.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// Truncates `text` to at most `limit` bytes, ending in `...` if anything was cut.
pub fn shorten(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!(
        "{}...",
        &text[..text.floor_char_boundary(limit.saturating_sub(3))]
    )
}

/// [`escape`], then [`shorten`].
pub fn showable(text: &str, limit: usize) -> String {
    shorten(&escape(text), limit)
}

/// Lists the first few `names`, as in `a, b, c and 7 more`.
pub fn some_of(names: impl ExactSizeIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 3;
    let more = names.len().saturating_sub(SHOWN);
    let shown: Vec<_> = names.take(SHOWN).map(|name| name.to_string()).collect();
    match more {
        0 => shown.join(", "),
        _ => format!("{} and {more} more", shown.join(", ")),
    }
}

/// An error and its causes on one line, without the causes that an outer message already quotes.
pub fn causes(error: &dyn Error) -> String {
    let mut line = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        if !line.contains(&cause) {
            let _ = write!(line, ": {cause}");
        }
    }
    escape(&line)
}

/// The innermost cause alone, for network errors, whose outer layers say only "transport error".
pub fn root_cause(error: &dyn Error) -> String {
    let root = std::iter::successors(Some(error), |&error| error.source()).last();
    escape(&root.unwrap_or(error).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaped_text_cannot_move_the_cursor_or_forge_a_line() {
        let escaped = escape("a\u{1b}[2J\nb\u{202e}\u{9b} \"é\"");
        assert_eq!(escaped, r#"a\u{1b}[2J\nb\u{202e}\u{9b} "é""#);
        assert_eq!(escape(&escaped), escaped);
    }

    #[test]
    fn shortening_never_splits_a_character() {
        assert_eq!(shorten("ééééé", 8), "éé...");
        assert_eq!(shorten("éééé", 8), "éééé");
    }
}
