//! A condition on one feature set.

mod failure;

use std::fmt;

pub use self::failure::FailedTerm;
use super::expression::{CompiledExpression, Element, ExpressionError};
use crate::{
    api::nfd,
    features::{Attributes, FeatureSet, Packed, key_pattern::KeyPattern},
};

/// An expression that failed, and where it is.
#[derive(Clone, Copy, Debug)]
pub struct TermError<'a> {
    feature: &'a str,
    /// `None` for `matchName`.
    element: Option<&'a str>,
    error: &'a ExpressionError,
}

impl fmt::Display for TermError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { feature, error, .. } = self;
        match self.element {
            Some(element) => write!(f, "{feature}, element \"{element}\": {error}"),
            None => write!(f, "{feature}, matchName: {error}"),
        }
    }
}

/// Where to collect the elements that matched. Only templates need them, and collecting them is
/// most of the cost of a term.
type MatchedItems<'a> = Option<&'a mut Vec<Attributes>>;
type NamedExpression = (String, CompiledExpression);

/// A compiled entry of `matchFeatures`.
#[derive(Debug)]
pub struct CompiledTerm {
    /// The feature's name as written in the rule. Templates must use the same spelling.
    pub feature: String,
    /// The name of the set that it reads.
    pub set: String,
    /// The compiled `matchExpressions`, sorted by element name.
    expressions: Option<Vec<NamedExpression>>,
    /// The compiled `matchName`.
    name: Option<CompiledExpression>,
    written: nfd::Term,
}

impl CompiledTerm {
    pub fn compile(written: &nfd::Term) -> Self {
        let compile =
            |(name, written): (&String, _)| (name.clone(), CompiledExpression::compile(written));
        let expressions = written.match_expressions.as_ref();
        Self {
            feature: written.feature.clone(),
            set: written.feature.to_lowercase(),
            expressions: expressions.map(|map| map.iter().map(compile).collect()),
            name: written.match_name.as_ref().map(CompiledExpression::compile),
            written: written.clone(),
        }
    }

    /// Whether the term tests every name in its set. That is slow: `kernel.config` has thousands.
    pub fn scans_all_names(&self) -> bool {
        (self.name.as_ref()).is_some_and(|name| name.listed().is_none())
    }

    /// Whether an element whose name matches `names` could change the term's result or matched
    /// items.
    pub fn may_read(&self, names: &KeyPattern) -> bool {
        let mut tested = self.expressions.iter().flatten().map(|(name, _)| name);
        let by_name = self.name.as_ref().is_some_and(|test| {
            (test.listed()).is_none_or(|listed| listed.iter().any(|name| names.matches(name)))
        });
        by_name || tested.any(|name| names.matches(name))
    }

    /// The first invalid operator or operand.
    pub fn problem(&self) -> Option<TermError<'_>> {
        let mut expressions = self.expressions.iter().flatten();
        expressions
            .find_map(|(name, expression)| Some(self.error(Some(name), expression.problem()?)))
            .or_else(|| Some(self.error(None, self.name.as_ref()?.problem()?)))
    }

    /// Whether `set` satisfies the term. If it does, the matching elements are added to `items`.
    pub fn matches(
        &self,
        set: &FeatureSet,
        mut items: MatchedItems<'_>,
    ) -> Result<bool, TermError<'_>> {
        if let Some(expressions) = &self.expressions {
            let elements = self.elements_satisfy(expressions, set, items.as_deref_mut())?;
            let instances = self.instances_satisfy(expressions, set, items.as_deref_mut())?;
            if !elements && !instances {
                return Ok(false);
            }
        }
        self.name.as_ref().map_or(Ok(true), |expression| {
            names_satisfy(expression, set, items).map_err(|error| self.error(None, error))
        })
    }

    fn error<'a>(&'a self, element: Option<&'a str>, error: &'a ExpressionError) -> TermError<'a> {
        TermError {
            feature: &self.feature,
            element,
            error,
        }
    }

    /// Whether all `expressions` are true. A false one takes precedence over an error in another,
    /// so their order does not matter.
    fn all<'a>(
        &'a self,
        expressions: &'a [NamedExpression],
        matches: impl Fn(&str, &'a CompiledExpression) -> Result<bool, &'a ExpressionError>,
    ) -> Result<bool, TermError<'a>> {
        let mut result = Ok(true);
        for (name, expression) in expressions {
            match matches(name, expression) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) => result = result.and(Err(self.error(Some(name), error))),
            }
        }
        result
    }

    /// Tests the set's flags and attributes, which count as one collection of elements.
    fn elements_satisfy<'a>(
        &'a self,
        expressions: &'a [NamedExpression],
        set: &FeatureSet,
        items: MatchedItems<'_>,
    ) -> Result<bool, TermError<'a>> {
        if set.flags.is_none() && set.attributes.is_none() {
            return Ok(false);
        }
        let matches = self.all(expressions, |name, expression| {
            expression.matches(find_element(set, name))
        })?;
        if matches && let Some(items) = items {
            for (name, expression) in expressions {
                let hit = |element: &Element<'_>| expression.matches(*element) == Ok(true);
                let [flag, attribute] = find_by_kind(set, name).map(|kind| kind.filter(hit));
                items.extend(flag.map(|_| item(name, None)));
                let value = set.attribute(name).unwrap_or_default();
                items.extend(attribute.map(|_| item(name, Some(value))));
            }
        }
        Ok(matches)
    }

    /// Tests whether any one instance satisfies all `expressions`.
    fn instances_satisfy<'a>(
        &'a self,
        expressions: &'a [NamedExpression],
        set: &FeatureSet,
        mut items: MatchedItems<'_>,
    ) -> Result<bool, TermError<'a>> {
        // An error on any instance fails the rule, even if an earlier instance matched.
        let exhaustive = items.is_some() || expressions.iter().any(|(_, e)| e.can_fail());
        let mut found = false;
        for instance in set.instances.iter().flatten() {
            if self.all(expressions, |name, e| e.matches(instance.get(name).into()))? {
                found = true;
                if let Some(items) = &mut items {
                    items.push(instance.unpack());
                } else if !exhaustive {
                    break;
                }
            }
        }
        Ok(found)
    }
}

/// Looks up `name` among both flags and attributes. An attribute takes precedence.
fn find_element<'a>(set: &'a FeatureSet, name: &str) -> Element<'a> {
    match find_by_kind(set, name) {
        [_, Some(value @ Element::Value(_))] => value,
        [flag, _] => flag.unwrap_or(Element::Missing),
    }
}

/// Looks up `name` among the flags, and among the attributes. A kind that `set` lacks gives `None`.
fn find_by_kind<'a>(set: &'a FeatureSet, name: &str) -> [Option<Element<'a>>; 2] {
    let flag = |present| {
        if present {
            Element::Flag
        } else {
            Element::Missing
        }
    };
    [
        set.flags.as_ref().map(|flags| flag(flags.contains(name))),
        set.attributes.as_ref().map(|map| map.get(name).into()),
    ]
}

/// A flag or an attribute, as a template sees it.
fn item(name: &str, value: Option<&str>) -> Attributes {
    let mut item = Attributes::from([("Name".into(), name.into())]);
    item.extend(value.map(|value| ("Value".into(), value.into())));
    item
}

/// Tests `matchName`: whether the name of any flag, attribute or instance attribute passes.
fn names_satisfy<'a>(
    expression: &'a CompiledExpression,
    set: &FeatureSet,
    items: MatchedItems<'_>,
) -> Result<bool, &'a ExpressionError> {
    let exhaustive = items.is_some() || expression.can_fail();
    let matches = |name: &str| expression.matches(Element::Value(name));

    let mut hits = Vec::new();
    for (name, value) in candidates(expression, set) {
        if matches(name)? {
            if !exhaustive {
                return Ok(true);
            }
            hits.push((name, value));
        }
    }
    let mut instances = Vec::new();
    for instance in set.instances.iter().flatten() {
        let mut names = instance.keys();
        if names.try_fold(false, |hit, name| matches(name).map(|this| hit || this))? {
            if !exhaustive {
                return Ok(true);
            }
            instances.push(instance);
        }
    }

    let found = !hits.is_empty() || !instances.is_empty();
    if let Some(items) = items {
        hits.sort_unstable();
        items.extend(hits.into_iter().map(|(name, value)| item(name, value)));
        items.extend(instances.into_iter().map(Packed::unpack));
    }
    Ok(found)
}

/// The flags and attributes whose names may pass. If the expression lists names, they are looked up
/// directly, to avoid scanning the thousands in `kernel.config`.
fn candidates<'a>(
    expression: &'a CompiledExpression,
    set: &'a FeatureSet,
) -> Box<dyn Iterator<Item = (&'a str, Option<&'a str>)> + 'a> {
    let flag = |name: &'a String| (name.as_str(), None);
    let attribute = |(name, value)| (name, Some(value));
    if let Some(names) = expression.listed() {
        let flags = names
            .iter()
            .filter_map(|name| set.flags.as_ref()?.get(name));
        let values = names
            .iter()
            .filter_map(|name| set.attributes.as_ref()?.get_key_value(name));
        Box::new(flags.map(flag).chain(values.map(attribute)))
    } else {
        let flags = set.flags.iter().flatten();
        let values = set.attributes.iter().flat_map(Packed::iter);
        Box::new(flags.map(flag).chain(values.map(attribute)))
    }
}
