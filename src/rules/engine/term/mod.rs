//! A condition on one feature set.

mod failure;

use std::{collections::BTreeSet, fmt};

pub use self::failure::FailedTerm;
use super::{
    expression::{CompiledExpression, Element, ExpressionError},
    meter::{Exhausted, Meter},
};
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

impl From<Exhausted> for TermError<'_> {
    fn from(exhausted: Exhausted) -> Self {
        Self {
            feature: "",
            element: None,
            error: exhausted.into(),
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
    pub fn compile(written: &nfd::Term, meter: &Meter) -> Self {
        let test = |written| CompiledExpression::compile(written, meter);
        let compile = |(name, written): (&String, _)| (name.clone(), test(written));
        let expressions = written.match_expressions.as_ref();
        Self {
            feature: written.feature.clone(),
            set: written.feature.to_lowercase(),
            expressions: expressions.map(|map| map.iter().map(compile).collect()),
            name: written.match_name.as_ref().map(test),
            written: written.clone(),
        }
    }

    /// Whether the term tests every name in its set. That is slow: `kernel.config` has thousands.
    pub fn scans_all_names(&self) -> bool {
        (self.name.as_ref()).is_some_and(|name| name.listed().is_none())
    }

    /// The names of the only elements that the term reads. `None` if it has a `matchName`.
    pub fn named_elements(&self) -> Option<impl Iterator<Item = &str>> {
        let names = self.expressions.iter().flatten().map(|(name, _)| &**name);
        self.name.is_none().then_some(names)
    }

    /// How many names [`Self::may_read`] compares with a pattern, at most.
    pub fn name_count(&self) -> usize {
        let listed = self.name.as_ref().and_then(CompiledExpression::listed);
        1 + self.expressions.as_ref().map_or(0, Vec::len) + listed.map_or(0, BTreeSet::len)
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
        meter: &Meter,
    ) -> Result<bool, TermError<'_>> {
        meter.work(self.name_count())?;
        if let Some(expressions) = &self.expressions {
            let elements = self.elements_satisfy(expressions, set, items.as_deref_mut(), meter)?;
            let instances =
                self.instances_satisfy(expressions, set, items.as_deref_mut(), meter)?;
            if !elements && !instances {
                return Ok(false);
            }
        }
        self.name.as_ref().map_or(Ok(true), |expression| {
            names_satisfy(expression, set, items, meter).map_err(|error| self.error(None, error))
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
        meter: &Meter,
    ) -> Result<bool, TermError<'a>> {
        if set.flags.is_none() && set.attributes.is_none() {
            return Ok(false);
        }
        let matches = self.all(expressions, |name, expression| {
            expression.matches(find_element(set, name), meter)
        })?;
        if matches && let Some(items) = items {
            for (name, expression) in expressions {
                let hit = |element: &Element<'_>| expression.matches(*element, meter) == Ok(true);
                let [flag, attribute] = find_by_kind(set, name).map(|kind| kind.filter(hit));
                items.extend(flag.map(|_| item(name, None, meter)).transpose()?);
                let value = set.attribute(name).unwrap_or_default();
                items.extend(
                    attribute
                        .map(|_| item(name, Some(value), meter))
                        .transpose()?,
                );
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
        meter: &Meter,
    ) -> Result<bool, TermError<'a>> {
        // An error on any instance fails the rule, even if an earlier instance matched.
        let exhaustive = items.is_some() || expressions.iter().any(|(_, e)| e.can_fail());
        let mut found = false;
        for instance in set.instances.iter().flatten() {
            meter.work(1)?;
            if self.all(expressions, |name, e| {
                e.matches(instance.get(name).into(), meter)
            })? {
                found = true;
                if let Some(items) = &mut items {
                    items.push(instance_item(instance, meter)?);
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
fn item(name: &str, value: Option<&str>, meter: &Meter) -> Result<Attributes, Exhausted> {
    meter.copy_matched([(name, value.unwrap_or_default())])?;
    let mut item = Attributes::from([("Name".into(), name.into())]);
    item.extend(value.map(|value| ("Value".into(), value.into())));
    Ok(item)
}

/// An instance, as a template sees it.
fn instance_item(instance: &Packed, meter: &Meter) -> Result<Attributes, Exhausted> {
    meter.copy_matched(instance.iter())?;
    Ok(instance.unpack())
}

/// Tests `matchName`: whether the name of any flag, attribute or instance attribute passes.
fn names_satisfy<'a>(
    expression: &'a CompiledExpression,
    set: &FeatureSet,
    items: MatchedItems<'_>,
    meter: &Meter,
) -> Result<bool, &'a ExpressionError> {
    let exhaustive = items.is_some() || expression.can_fail();
    let matches = |name: &str| expression.matches(Element::Value(name), meter);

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
        meter.work(1)?;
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
        for (name, value) in hits {
            items.push(item(name, value, meter)?);
        }
        for instance in instances {
            items.push(instance_item(instance, meter)?);
        }
    }
    Ok(found)
}

/// The flags and attributes whose names may pass. If the expression lists names, they are looked up
/// directly, to avoid scanning the thousands in `kernel.config`.
fn candidates<'a>(
    expression: &'a CompiledExpression,
    set: &'a FeatureSet,
) -> Box<dyn Iterator<Item = (&'a str, Option<&'a str>)> + 'a> {
    let flag = |name| (name, None);
    let attribute = |(name, value)| (name, Some(value));
    if let Some(names) = expression.listed() {
        let flags = names
            .iter()
            .map(String::as_str)
            .filter(|name| set.flags.as_ref().is_some_and(|it| it.contains(name)));
        let values = names
            .iter()
            .filter_map(|name| Some((name.as_str(), set.attribute(name)?)));
        Box::new(flags.map(flag).chain(values.map(attribute)))
    } else {
        let flags = set.flag_names();
        let values = set.attributes.iter().flat_map(Packed::iter);
        Box::new(flags.map(flag).chain(values.map(attribute)))
    }
}
