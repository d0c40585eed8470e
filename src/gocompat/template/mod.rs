//! Go templates with Sprig's functions, as rules use them in `labelsTemplate` and `varsTemplate`.
//!
//! The `gotmpl` crate parses a template, but this module executes it, because results depend on
//! things that the crate's values cannot express: dicts that are mutated in place, and Go's types,
//! which decide what a function accepts and what `index` returns for a missing key. Executing it
//! here also lets every step be charged to a budget. Where we cannot produce the same result as Go,
//! rendering fails rather than produce a different one.

mod error;
mod functions;
mod heap;
mod limits;
mod number;
mod print;
mod printed_keys;
mod printf;
mod run;
mod syntax;
#[cfg(test)]
mod tests;
mod unicode;
mod value;
mod version;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, RandomState},
};

pub use error::TemplateError;
pub use limits::LargeRenderLock;

use crate::{
    features::{Attributes, key_pattern::KeyPattern},
    memo::Memo,
};

/// Roughly the memory that the tree takes for each pipeline, and for each byte of the source.
const PIPELINE_BYTES: usize = 768;
const BYTES_PER_SOURCE_BYTE: usize = 32;

/// What a template sees as `.domain.feature`: the items that matched. A flag has `Name`, an
/// attribute `Name` and `Value`, and an instance all its attributes.
pub type Data = BTreeMap<String, BTreeMap<String, Vec<Attributes>>>;

/// The result of one render, and its cost.
#[derive(Clone, Debug)]
pub struct Rendered {
    pub text: Result<String, TemplateError>,
    pub steps: usize,
}

/// A parsed template, to be rendered any number of times.
#[derive(Debug)]
pub struct Template {
    tree: syntax::Tree,
    /// Earlier errors, by a keyed hash of the data. They are memoised because a runaway template
    /// uses its whole budget before it fails.
    failures: Memo<u64, Rendered>,
    hasher: RandomState,
}

impl Template {
    /// Fails on bad syntax and on any unknown function, even in a branch that is never taken.
    pub fn compile(source: &str) -> Result<Self, TemplateError> {
        Ok(Self {
            tree: syntax::parse(source)?,
            failures: Memo::default(),
            hasher: RandomState::new(),
        })
    }

    /// Patterns for the keys of the `key=value` lines that the template can print. If static
    /// analysis cannot determine them, this is the pattern that matches any key.
    pub fn keys(&self) -> BTreeSet<KeyPattern> {
        let keys = self.tree.get("").and_then(printed_keys::printable_keys);
        keys.unwrap_or_else(|| [KeyPattern::any()].into())
    }

    /// Estimates the memory of the template that `source` compiles to, without compiling it.
    pub fn estimate_compiled_bytes(source: &str) -> usize {
        let pipelines = source.matches("{{").count() + source.matches(['(', '|']).count();
        PIPELINE_BYTES * pipelines + BYTES_PER_SOURCE_BYTE * source.len()
    }

    /// Renders the template. The result and its cost depend only on the template and `data`.
    pub fn render(&self, data: &Data) -> Rendered {
        let key = || self.hasher.hash_one(data);
        if !self.failures.is_empty()
            && let Some(failure) = self.failures.get(&key())
        {
            return failure;
        }
        let rendered = run::render(&self.tree, data);
        if let Err(error) = &rendered.text {
            (self.failures).insert(key(), &rendered, error.to_string().len());
        }
        rendered
    }
}

#[cfg(test)]
mod memo_tests {
    use super::*;

    #[test]
    fn a_template_that_has_failed_is_not_run_on_the_same_data_again() {
        let data = |name: &str| Data::from([(name.into(), BTreeMap::new())]);
        let mut template = Template::compile("{{ fail \"no\" }}").unwrap();
        let error = template.render(&data("a")).text.unwrap_err();
        template.tree = syntax::parse("ran").unwrap();
        assert_eq!(template.render(&data("a")).text, Err(error));
        assert_eq!(template.render(&data("b")).text, Ok("ran".into()));
    }
}
