//! Estimates the work of compiling a pattern that ignores case.
//!
//! The compiler folds a class one code point at a time. So `(?i)[ -\x{10FFFF}]` takes a million
//! steps to compile, although the result is tiny.

use std::convert::Infallible;

use regex_syntax::ast::{self, Ast, ClassSetItem, Flag, Flags, parse::Parser};

use super::translate_bounded;

const ALL_CODE_POINTS: usize = char::MAX as usize + 1;

/// At most how many code points are folded when `pattern` is compiled. It is 0 if that would fail.
pub fn folded_code_points(pattern: &str) -> usize {
    let translated = translate_bounded(pattern).unwrap_or_default();
    let Ok(parsed) = Parser::new().parse(&translated) else {
        return 0;
    };
    let Ok(count) = ast::visit(&parsed, FoldCounter::default());
    count
}

#[derive(Default)]
struct FoldCounter {
    /// Whether the flag `i` has been set anywhere so far.
    ignores_case: bool,
    count: usize,
}

impl FoldCounter {
    fn add(&mut self, code_points: usize) {
        if self.ignores_case {
            self.count = self.count.saturating_add(code_points);
        }
    }

    fn read_flags(&mut self, flags: Option<&Flags>) {
        self.ignores_case |=
            flags.and_then(|it| it.flag_state(Flag::CaseInsensitive)) == Some(true);
    }
}

impl ast::Visitor for FoldCounter {
    type Output = usize;
    type Err = Infallible;

    fn finish(self) -> Result<usize, Infallible> {
        Ok(self.count)
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Infallible> {
        match node {
            Ast::Flags(set) => self.read_flags(Some(&set.flags)),
            Ast::Group(group) => self.read_flags(group.flags()),
            Ast::ClassUnicode(_) => self.add(ALL_CODE_POINTS),
            _ => {}
        }
        Ok(())
    }

    /// A class is folded before its own negation, but after that of a class within it.
    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Infallible> {
        self.add(match item {
            ClassSetItem::Range(range) => {
                (range.end.c as usize).saturating_sub(range.start.c as usize)
            }
            ClassSetItem::Unicode(_) => ALL_CODE_POINTS,
            ClassSetItem::Bracketed(class) if class.negated => ALL_CODE_POINTS,
            ClassSetItem::Ascii(class) if class.negated => ALL_CODE_POINTS,
            _ => 0,
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_wide_classes_that_ignore_case_count_for_much() {
        for cheap in [r"[ -\x{10FFFF}]\pL", r"(?i)^[^/]+/\S+[a-z\d]\W$", "(?i)("] {
            assert!(folded_code_points(cheap) < 1000, "{cheap}");
        }
        for class in [
            r"[ -\x{10FFFF}]",
            r"\pL",
            r"[a\pL]",
            r"[a\W]",
            "[a[:^digit:]]",
        ] {
            for pattern in [format!("(?i){class}{{0}}"), format!("x(?i:{class})")] {
                assert!(folded_code_points(&pattern) > 1_000_000, "{pattern}");
            }
        }
    }
}
