//! Compares the matcher with a naive model that compiles nothing and takes no short cuts.

use proptest::{
    collection::{btree_map, btree_set, vec},
    option,
    prelude::*,
    sample::select,
    test_runner::RngSeed,
};

use super::*;
use crate::features::Packed;
use crate::features::{FeatureSet, SetState};

/// `None` is an error.
type Truth = Option<bool>;

fn naive_expression(expression: &nfd::Expression, present: bool, value: Option<&str>) -> Truth {
    let (op, operands) = (expression.op.as_str(), expression.value.as_slice());
    if op == "Exists" || op == "DoesNotExist" {
        return operands.is_empty().then_some(present == (op == "Exists"));
    }
    let Some(value) = value else {
        return Some(false);
    };
    let number = |text: &str| text.parse::<i64>().ok();
    Some(match (op, operands) {
        ("In", [_, ..]) => operands.iter().any(|operand| operand == value),
        ("NotIn", [_, ..]) => operands.iter().all(|operand| operand != value),
        ("InRegexp", [_, ..]) => operands.iter().any(|operand| value.contains(operand)),
        ("IsTrue", []) => value == "true",
        ("IsFalse", []) => value == "false",
        ("Gt", [a]) => number(value)? > number(a)?,
        ("Ge", [a]) => number(value)? >= number(a)?,
        ("Lt", [a]) => number(value)? < number(a)?,
        ("Le", [a]) => number(value)? <= number(a)?,
        ("GtLt", [a, b]) if number(a)? < number(b)? => {
            (number(a)? + 1..number(b)?).contains(&number(value)?)
        }
        ("GeLe", [a, b]) if number(a)? < number(b)? => {
            (number(a)?..=number(b)?).contains(&number(value)?)
        }
        _ => return None,
    })
}

/// An error anywhere is an error; otherwise one hit suffices.
fn some(truths: impl IntoIterator<Item = Truth>) -> Truth {
    Some(
        truths
            .into_iter()
            .collect::<Option<Vec<_>>>()?
            .contains(&true),
    )
}

fn naive_term(term: &nfd::Term, set: &FeatureSet) -> Truth {
    let flags = set
        .flag_names()
        .map(String::from)
        .collect::<std::collections::BTreeSet<_>>();
    let attributes = set.attributes.clone().unwrap_or_default().unpack();
    let instances: Vec<_> = set.instances.iter().flatten().map(Packed::unpack).collect();
    if let Some(expressions) = &term.match_expressions {
        let all = |values: &Attributes, with_flags: bool| {
            let each = expressions.iter().map(|(name, expression)| {
                let value = values.get(name).map(String::as_str);
                naive_expression(
                    expression,
                    value.is_some() || with_flags && flags.contains(name),
                    value,
                )
            });
            let each: Vec<_> = each.collect();
            if each.contains(&Some(false)) {
                Some(false)
            } else {
                (!each.contains(&None)).then_some(true)
            }
        };
        let pool =
            (set.flags.is_some() || set.attributes.is_some()).then(|| all(&attributes, true));
        if !some(
            instances
                .iter()
                .map(|instance| all(instance, false))
                .chain(pool),
        )? {
            return Some(false);
        }
    }
    let Some(expression) = &term.match_name else {
        return Some(true);
    };
    let names = flags
        .iter()
        .chain(attributes.keys())
        .chain(instances.iter().flat_map(Attributes::keys));
    some(names.map(|name| naive_expression(expression, true, Some(name))))
}

fn naive_rule(rule: &nfd::Rule, features: &Features) -> Truth {
    let all = |terms: &[nfd::Term]| {
        let term = |term: &nfd::Term| {
            features
                .get(&term.feature)
                .map_or(Some(false), |set| naive_term(term, set))
        };
        terms
            .iter()
            .map(term)
            .find(|truth| *truth != Some(true))
            .unwrap_or(Some(true))
    };
    let mut alternatives = rule.match_any.iter().map(|one| all(&one.match_features));
    let any = if rule.match_any.is_empty() {
        true
    } else if rule.vars_template.is_empty() {
        alternatives
            .find(|truth| *truth != Some(false))
            .unwrap_or(Some(false))?
    } else {
        some(alternatives)?
    };
    if any {
        all(&rule.match_features)
    } else {
        Some(false)
    }
}

fn word() -> impl Strategy<Value = String> {
    select(&["1", "2", "3", "12", "true"][..]).prop_map(String::from)
}

fn set() -> impl Strategy<Value = FeatureSet> {
    let map = || btree_map(word(), word(), 0..5);
    let kinds = (
        option::of(btree_set(word(), 0..4)),
        option::of(map()),
        option::of(vec(map(), 0..4)),
    );
    kinds.prop_map(|(flags, attributes, instances)| FeatureSet {
        flags: flags.map(|it| std::sync::Arc::new(it.iter().collect())),
        attributes: attributes.map(Packed::from),
        instances: instances.map(|all| all.iter().map(Packed::from).collect()),
    })
}

fn expression() -> impl Strategy<Value = nfd::Expression> {
    let parts = (
        select(&nfd::OPERATORS[..]),
        vec(word(), 2),
        option::weighted(0.1, 0..3_usize),
    );
    parts.prop_map(|(op, mut value, any_count)| {
        value.truncate(any_count.unwrap_or(match op {
            "Gt" | "Ge" | "Lt" | "Le" => 1,
            "In" | "NotIn" | "InRegexp" | "GtLt" | "GeLe" => 2,
            _ => 0,
        }));
        nfd::Expression {
            op: op.into(),
            value,
            ..nfd::Expression::default()
        }
    })
}

fn terms() -> impl Strategy<Value = Vec<nfd::Term>> {
    let feature = select(&["k.a", "k.a", "k.b", "k.b", "k.absent"][..]);
    let parts = (
        feature,
        option::weighted(0.8, btree_map(word(), expression(), 0..3)),
        option::weighted(0.3, expression()),
    );
    let term = parts.prop_map(|(feature, match_expressions, match_name)| nfd::Term {
        feature: feature.into(),
        match_expressions,
        match_name,
    });
    vec(term, 0..3)
}

fn rule() -> impl Strategy<Value = nfd::Rule> {
    (terms(), vec(terms(), 0..3), select(&["", "a=b"][..])).prop_map(
        |(match_features, any, template)| nfd::Rule {
            labels: [("hit".into(), String::new())].into(),
            vars_template: template.into(),
            match_features,
            match_any: any
                .into_iter()
                .map(|match_features| nfd::Alternative { match_features })
                .collect(),
            ..nfd::Rule::default()
        },
    )
}

fn features(a: impl Into<SetState>, b: FeatureSet) -> Features {
    [("k.a".into(), a.into()), ("k.b".into(), b.into())]
        .into_iter()
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_matcher_agrees_with_the_model(rule in rule(), a in set(), b in set()) {
        let features = features(a, b);
        let expected = naive_rule(&rule, &features);
        let evaluation = evaluate([&RuleSet::compile("object", &[rule])], &features, false);
        prop_assert_eq!(evaluation.errors.is_empty(), expected.is_some());
        prop_assert_eq!(evaluation.labels.contains_key("hit"), expected == Some(true));
    }

    #[test]
    fn a_set_that_turns_unknown_changes_no_result_without_a_skip(rule in rule(), a in set(), b in set()) {
        let set = RuleSet::compile("object", &[rule]);
        let unknown = SetState::Unknown(String::new());
        let before = evaluate([&set], &features(a, b.clone()), false);
        let after = evaluate([&set], &features(unknown, b), false);
        prop_assert!(after.labels == before.labels || after.holds.iter().any(|hold| holds_label(hold, "hit")));
    }
}
