//! Explains why a term is false, using the same tests that evaluated it.

use std::{collections::BTreeSet, fmt};

use super::{CompiledExpression, CompiledTerm, Element, Meter, NamedExpression, find_element};
use crate::{
    api::nfd,
    features::{FeatureSet, Packed},
    text,
};

/// How many values of a list are shown, and how much of each.
const SHOWN_VALUES: usize = 8;
const SHOWN_BYTES: usize = 80;

/// One test that made a term false.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedTerm {
    pub feature: String,
    /// Empty if the test is about the set as a whole.
    pub element: String,
    pub expected: String,
    pub actual: String,
}

impl fmt::Display for FailedTerm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            feature,
            element,
            expected,
            actual,
        } = self;
        let space = if element.is_empty() { "" } else { " " };
        write!(
            f,
            "{feature}{space}{element}: expected {expected}, found {actual}"
        )
    }
}

impl CompiledTerm {
    /// Why the term is false on `set`, which is `None` if the node lacks the set. Once `meter`
    /// is exhausted, it gives no reason.
    pub fn failures(&self, set: Option<&FeatureSet>, meter: &Meter) -> Vec<FailedTerm> {
        let Some(set) = set else {
            return vec![self.failure("", "the set".into(), "no such set".into())];
        };
        let instances = set.instances.as_ref().map_or(0, Vec::len);
        if (meter.work(set.element_count() + instances * self.name_count())).is_err() {
            return Vec::new();
        }
        if let Some(expressions) = &self.expressions
            && !matches!(
                self.elements_satisfy(expressions, set, None, meter),
                Ok(true)
            )
            && !matches!(
                self.instances_satisfy(expressions, set, None, meter),
                Ok(true)
            )
        {
            let mut failures = self.element_failures(expressions, set, meter);
            let instances = set.instances.as_deref().unwrap_or_default();
            failures.extend(self.instance_failures(expressions, instances, meter));
            if failures.is_empty() {
                failures.push(self.failure("", "an instance".into(), "none".into()));
            }
            return failures;
        }
        let flags = set.flag_names();
        let maps = set.attributes.iter().chain(set.instances.iter().flatten());
        let names = flags.chain(maps.flat_map(Packed::keys));
        let actual = match list_distinct(names.map(quote)) {
            names if names.is_empty() => "no names".into(),
            names => names,
        };
        let test = self.written.match_name.as_ref().map(describe);
        vec![self.failure("", format!("a name {}", test.unwrap_or_default()), actual)]
    }

    fn element_failures(
        &self,
        expressions: &[NamedExpression],
        set: &FeatureSet,
        meter: &Meter,
    ) -> Vec<FailedTerm> {
        if set.flags.is_none() && set.attributes.is_none() {
            return Vec::new();
        }
        (expressions.iter())
            .filter(|(name, expression)| is_false(expression, find_element(set, name), meter))
            .map(|(name, _)| self.failed_test(name, show(find_element(set, name))))
            .collect()
    }

    /// Describes only the instances that fail the fewest tests. Among a hundred PCI devices, those
    /// are most likely the ones that the rule was meant for.
    fn instance_failures(
        &self,
        expressions: &[NamedExpression],
        instances: &[Packed],
        meter: &Meter,
    ) -> Vec<FailedTerm> {
        let fails = |instance: &Packed, (name, expression): &NamedExpression| {
            is_false(expression, instance.get(name).into(), meter)
        };
        let misses = |instance: &Packed| {
            let tests = expressions.iter();
            tests.filter(|test| fails(instance, test)).count()
        };
        let fewest = instances.iter().map(misses).min();
        let nearest: Vec<_> = (instances.iter())
            .filter(|instance| Some(misses(instance)) == fewest)
            .collect();
        let failure = |test: &NamedExpression| {
            let failing: Vec<_> = nearest.iter().filter(|one| fails(one, test)).collect();
            let values = list_distinct(failing.iter().map(|one| show(one.get(&test.0).into())));
            let actual = match (failing.len(), instances.len()) {
                (0, _) => return None,
                (some, all) if some == all => values,
                (some, all) => format!("{values} on the nearest {some} of {all} instances"),
            };
            Some(self.failed_test(&test.0, actual))
        };
        expressions.iter().filter_map(failure).collect()
    }

    fn failed_test(&self, element: &str, actual: String) -> FailedTerm {
        let tests = self.written.match_expressions.as_ref();
        let expected = tests.and_then(|tests| tests.get(element)).map(describe);
        self.failure(element, expected.unwrap_or_default(), actual)
    }

    fn failure(&self, element: &str, expected: String, actual: String) -> FailedTerm {
        FailedTerm {
            feature: text::shorten(&self.feature, 253),
            element: text::shorten(element, 253),
            expected,
            actual,
        }
    }
}

fn is_false(expression: &CompiledExpression, element: Element<'_>, meter: &Meter) -> bool {
    expression.matches(element, meter) == Ok(false)
}

fn show(element: Element<'_>) -> String {
    match element {
        Element::Missing => "nothing".into(),
        Element::Flag => "a flag".into(),
        Element::Value(value) => quote(value),
    }
}

/// Formats an expression, as in `In ["a", "b"]`.
fn describe(written: &nfd::Expression) -> String {
    let values: Vec<_> = written.value.iter().map(|value| quote(value)).collect();
    match values.as_slice() {
        [] => written.op.clone(),
        _ => format!("{} [{}]", written.op, list(&values)),
    }
}

fn quote(value: &str) -> String {
    format!("\"{}\"", text::shorten(value, SHOWN_BYTES))
}

/// Lists `values` in order, without duplicates.
fn list_distinct(values: impl Iterator<Item = String>) -> String {
    list(&Vec::from_iter(values.collect::<BTreeSet<_>>()))
}

fn list(values: &[String]) -> String {
    match values.split_at_checked(SHOWN_VALUES) {
        Some((shown, more @ [_, ..])) => format!("{} and {} more", shown.join(", "), more.len()),
        _ => values.join(", "),
    }
}
