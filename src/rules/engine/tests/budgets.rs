//! No object, and no number of objects, can cost more than the budget.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::*;
use crate::rules::{
    budget::{Cost, CostKind, OverBudget},
    engine::run::Pass,
};

/// Uses up all the steps that one render may take.
const RUNAWAY: &str = "{{ range 2000000000 }}{{ end }}";

/// `count` rules, each with the label `l-NUMBER` and the fields that `more` gives for its number.
fn rules(count: usize, more: impl Fn(usize) -> Value) -> Vec<nfd::Rule> {
    let rule = |number| {
        let mut rule = more(number);
        rule["name"] = format!("r{number}").into();
        rule["labels"] = json!({format!("l-{number}"): "x"});
        serde_json::from_value(rule).unwrap()
    };
    (0..count).map(rule).collect()
}

fn matching_name(pattern: &str) -> Value {
    let test = json!({"op": "InRegexp", "value": [pattern]});
    json!({"matchFeatures": [{"feature": "k.flags", "matchName": test}]})
}

/// A template is rendered only for terms that match, even if there are none in an alternative.
fn rendering(template: &str) -> Value {
    json!({"varsTemplate": template, "matchAny": [{"matchFeatures": []}]})
}

fn printing_vars(bytes: usize) -> impl Fn(usize) -> Value {
    move |number| rendering(&format!("v{number}={{{{ repeat {bytes} `x` }}}}"))
}

#[test]
fn an_object_over_any_limit_gives_nothing_holds_its_keys_and_harms_no_other() {
    let light = compile("light", "[{name: r, labels: {light: x}}]");
    for (written, cause) in [
        (rules(20_000, |_| json!({})), "more than 5000 rules"),
        (
            rules(450, |it| matching_name(&format!(r"a|\pL{{50}}{it}"))),
            "compiles to more than 24 MiB",
        ),
        (
            rules(200, |_| rendering(RUNAWAY)),
            "more than 10000000 steps",
        ),
        (
            rules(200, printing_vars(900_000)),
            "gives a node more than 2 MiB",
        ),
    ] {
        let heavy = RuleSet::compile("heavy", &written);
        let evaluation = evaluate([&heavy, &light], &node(), false);
        assert_eq!(shown(&evaluation.labels), "light=x");
        let ([error], [hold]) = (&evaluation.errors[..], &evaluation.holds[..]) else {
            panic!("{:?}", evaluation.errors);
        };
        assert!(
            error
                .to_string()
                .starts_with("heavy: the object is refused")
        );
        assert!(error.cause.contains(cause), "{error}");
        assert!(holds_label(hold, "l-0") && holds_label(hold, "l-199"));
        assert!(!holds_label(hold, "light"));
    }
    let largest = RuleSet::compile("largest", &rules(5000, |_| json!({})));
    assert_eq!(evaluate([&largest], &node(), false).labels.len(), 5000);
}

#[test]
fn a_thousand_ordinary_rules_fit_together() {
    let ordinary = rules(10, |_| {
        let mut rule = matching_name("^(a|b|AVX512[A-Z]+|0x10de)$");
        rule["labelsTemplate"] = "{{ range .k.flags }}flag-{{ .Name }}=true\n{{ end }}".into();
        rule
    });
    let mut budget = SharedBudget::new(Limits::RULES);
    let fit =
        |it: usize| RuleSet::pending(&it.to_string(), None).fit(&mut budget, "", || &ordinary);
    let sets: Vec<_> = (0..100).filter_map(fit).collect();
    let evaluation = evaluate(&sets, &node(), false);
    assert_eq!((sets.len(), evaluation.errors), (100, Vec::new()));
    assert_eq!(evaluation.labels.len(), 12);
}

#[test]
fn of_objects_that_are_too_much_together_the_newer_is_refused_though_it_runs_first() {
    let object = |name, second| {
        let pending = RuleSet::pending(name, Timestamp::from_second(second).ok());
        let budget = &mut SharedBudget::new(Limits::RULES);
        (pending.fit(budget, "", || rules(2, printing_vars(900_000)))).unwrap()
    };
    let (newer, older) = (object("a", 2), object("b", 1));
    assert_eq!(evaluate([&newer], &node(), false).over_budget, []);
    assert_eq!(
        evaluate([&newer, &older], &node(), false).over_budget,
        [("a".into(), OverBudget::InSum(CostKind::Output))]
    );
}

#[test]
fn ten_times_the_rules_take_ten_times_the_steps_when_each_reads_the_one_before() {
    let cost = |count| -> Cost {
        let chain = rules(count, |number| {
            let test = json!({format!("l-{}", number.wrapping_sub(1)): {"op": "Exists"}});
            let term = json!({"feature": "rule.matched", "matchExpressions": test});
            json!({"matchFeatures": Vec::from_iter((number > 0).then_some(term))})
        });
        let (set, features) = (RuleSet::compile("chain", &chain), node());
        let mut pass = Pass::new(&features, false);
        let cost = pass.add(&set, Limits::RULES.for_one());
        assert_eq!(pass.steps.len(), count);
        cost
    };
    let (few, many) = (cost(300).steps, cost(3000).steps);
    assert!(many <= 10 * few + 100, "{few} {many}");
}

#[test]
fn a_group_over_its_budget_decides_nothing_and_leaves_other_namespaces_theirs() {
    let group = RuleSet::compile("group", &rules(1, printing_vars(400_000)));
    let mut budget = SharedBudget::new(Limits::GROUPS);
    let run = |namespace| membership(&group, &node(), &mut budget, namespace).matched;
    assert_eq!(
        ["a", "a", "b"].map(run),
        [GroupMatch::Yes, GroupMatch::Unknown, GroupMatch::Yes]
    );
}
