//! Character classes and case mappings as in Go: by general category, and from one character to
//! one. Rust's standard library uses wider properties, and upper-cases `ß` to `SS`.

use std::sync::LazyLock;

use regex_syntax::hir::{Class, ClassUnicodeRange, HirKind};

struct Category(Vec<ClassUnicodeRange>);

impl Category {
    fn new(class: &str) -> Self {
        match regex_syntax::parse(class).map(regex_syntax::hir::Hir::into_kind) {
            Ok(HirKind::Class(Class::Unicode(class))) => Self(class.ranges().to_vec()),
            _ => Self(Vec::new()),
        }
    }

    fn contains(&self, character: char) -> bool {
        let at = self.0.partition_point(|range| range.end() < character);
        self.0
            .get(at)
            .is_some_and(|range| range.start() <= character)
    }
}

macro_rules! categories {
    ($($name:ident = $class:literal;)*) => {$(
        pub fn $name(character: char) -> bool {
            static CATEGORY: LazyLock<Category> = LazyLock::new(|| Category::new($class));
            CATEGORY.contains(character)
        }
    )*};
}

categories! {
    is_letter = r"\pL";
    is_upper = r"\p{Lu}";
    is_lower = r"\p{Ll}";
    is_punctuation = r"\pP";
    is_printable = r"[\pL\pM\pN\pP\pS ]";
}

pub fn upper(character: char) -> char {
    let mut mapped = character.to_uppercase();
    match (mapped.next(), mapped.next()) {
        (Some(single), None) => single,
        _ => character,
    }
}

pub fn lower(character: char) -> char {
    character.to_lowercase().next().unwrap_or(character)
}
