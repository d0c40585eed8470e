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

use crate::{
    features::{Attributes, key_pattern::KeyPattern},
    memo::Memo,
};

/// What a template sees as `.domain.feature`: the items that matched. A flag has `Name`, an
/// attribute `Name` and `Value`, and an instance all its attributes.
pub type Data = BTreeMap<String, BTreeMap<String, Vec<Attributes>>>;

/// A parsed template, to be rendered any number of times.
#[derive(Debug)]
pub struct Template {
    tree: syntax::Tree,
    /// Earlier errors, by a keyed hash of the data. They are memoised because a runaway template
    /// uses its whole budget before it fails.
    failures: Memo<u64, TemplateError>,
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

    /// Renders the template. The result, whether text or an error, depends only on the template and
    /// `data`.
    pub fn render(&self, data: &Data) -> Result<String, TemplateError> {
        let key = || self.hasher.hash_one(data);
        if !self.failures.is_empty()
            && let Some(error) = self.failures.get(&key())
        {
            return Err(error);
        }
        run::render(&self.tree, data)
            .inspect_err(|error| self.failures.insert(key(), error, error.to_string().len()))
    }
}

#[cfg(test)]
mod memo_tests {
    use super::*;

    #[test]
    fn a_template_that_has_failed_is_not_run_on_the_same_data_again() {
        let data = |name: &str| Data::from([(name.into(), BTreeMap::new())]);
        let mut template = Template::compile("{{ fail \"no\" }}").unwrap();
        let error = template.render(&data("a")).unwrap_err();
        template.tree = syntax::parse("ran").unwrap();
        assert_eq!(template.render(&data("a")), Err(error));
        assert_eq!(template.render(&data("b")), Ok("ran".into()));
    }
}
