use std::sync::Arc;

use super::*;
use crate::features::{FeatureSet, SetState};

const UNKNOWN: &str = "{feature: k.unknown}";

fn node_with_unknown_set() -> Features {
    let mut features = node();
    features.insert("k.unknown", SetState::Unknown("permission denied".into()));
    features
}

fn matched(evaluation: &Evaluation) -> String {
    let set = evaluation.features.get("rule.matched").unwrap();
    shown(&set.attributes.as_ref().unwrap().unpack())
}

#[test]
fn later_output_wins_after_each_rule_is_prefixed_and_taints_accumulate() {
    let first = compile(
        "a",
        "
- name: one
  labels: {feature.node.kubernetes.io/a: '1', v.io/b: '1'}
  annotations: {c: '1'}
  taints: [{key: z, effect: NoSchedule}]",
    );
    let second = compile(
        "b",
        "
- name: two
  labels: {a: '2'}
  extendedResources: {d: '@k.values.a'}
  taints: [{key: v.io/a, effect: NoExecute}]",
    );
    let evaluation = evaluate([&first, &second], &node(), true);
    assert_eq!(
        shown(&evaluation.labels),
        "feature.node.kubernetes.io/a=2 v.io/b=1"
    );
    assert_eq!(
        shown(&evaluation.annotations),
        "feature.node.kubernetes.io/c=1"
    );
    assert_eq!(
        shown(&evaluation.resources),
        "feature.node.kubernetes.io/d=@k.values.a"
    );
    let taints = evaluation.taints.iter().map(|taint| &taint.key);
    assert_eq!(taints.collect::<Vec<_>>(), ["z", "v.io/a"]);
}

#[test]
fn labels_and_then_vars_enter_rule_matched_as_written_across_objects() {
    let first = format!(
        "[{{name: r, labels: {{a: '@k.values.a', b: label}}, vars: {{b: var}}, varsTemplate: \"b=printed\\nc=printed\", matchFeatures: [{TRUE}]}}]"
    );
    let second = "[{name: r, labels: {seen: x}, matchFeatures: [{feature: rule.matched, matchExpressions: {b: {op: In, value: [var]}}}]}]";
    let evaluation = evaluate(
        [&compile("a", &first), &compile("b", second)],
        &node(),
        true,
    );
    assert_eq!(matched(&evaluation), "a=@k.values.a b=var c=printed seen=x");
    assert_eq!(evaluation.labels.len(), 3);
}

#[test]
fn rule_matched_is_absent_until_a_rule_has_run_without_error() {
    let probe = "{name: probe, labels: {present: x}, matchFeatures: [feature: rule.matched]}";
    assert!(run(&format!("[{probe}]"), &node()).labels.is_empty());
    for (term, present) in [(FAILS, false), (FALSE, true)] {
        let evaluation = run(
            &format!("[{{name: r, matchFeatures: [{term}]}}, {probe}]"),
            &node(),
        );
        assert_eq!(evaluation.labels.contains_key("present"), present);
    }
}

#[test]
fn a_rule_matched_set_from_a_node_feature_is_added_to_and_no_other_set_is_copied() {
    let mut features = node();
    let given = [("a".into(), "given".into()), ("b".into(), "given".into())];
    features.insert("rule.matched", FeatureSet::of_attributes(given.into()));
    let evaluation = run(
        "[{name: r, vars: {b: var}, matchFeatures: [feature: rule.matched]}]",
        &features,
    );
    assert_eq!(matched(&evaluation), "a=given b=var");
    let readings = [&features, &evaluation.features].map(|all| all.state_of("k.values"));
    assert!(matches!(readings, [SetState::Found(a), SetState::Found(b)] if Arc::ptr_eq(a, b)));
}

#[test]
fn a_broken_rule_harms_no_other_and_is_reported_as_its_problem_is() {
    let set = compile(
        "object",
        r#"
- name: "two\nmistakes"
  labels: {a: x}
  taints: [{key: a, effect: NoSchedule}]
  matchFeatures:
    - {feature: k.values, matchExpressions: {b: {op: Gt, value: ['1']}}}
    - {feature: k.values, matchName: {op: In}}
- {name: unreached, labels: {b: x}, varsTemplate: '{{'}
- {name: fine, labels: {c: x}}"#,
    );
    let problems: Vec<_> = set.problems().collect();
    let evaluation = evaluate([&set], &node(), false);
    assert_eq!(
        (shown(&evaluation.labels), evaluation.taints),
        ("b=x c=x".into(), vec![])
    );
    assert_eq!(
        (problems.len(), &problems[..1]),
        (2, evaluation.errors.as_slice())
    );
    assert_eq!(
        problems[0].to_string(),
        r#"object: rule "two\nmistakes": k.values, matchName: op "In" takes at least one value, not 0"#
    );
}

#[test]
fn a_rule_that_reads_an_unknown_set_is_skipped_and_lists_its_keys() {
    let outputs = "labels: {a: x}, annotations: {v.io/b: x}, extendedResources: {c: '1'}, taints: [{key: v.io/d, effect: NoSchedule}]";
    let set = compile(
        "object",
        &format!("[{{name: r, {outputs}, matchFeatures: [{UNKNOWN}]}}]"),
    );
    let evaluation = evaluate([&set], &node_with_unknown_set(), true);
    assert_eq!((evaluation.labels.len(), evaluation.errors.len()), (0, 0));
    let [hold] = evaluation.holds.as_slice() else {
        panic!("{evaluation:?}");
    };
    assert_eq!(
        hold.reason.to_string(),
        "object: rule \"r\" was skipped: k.unknown could not be read: permission denied"
    );
    let keys = [
        "label feature.node.kubernetes.io/a",
        "annotation v.io/b",
        "resource feature.node.kubernetes.io/c",
        "taint v.io/d:NoSchedule",
    ];
    assert_eq!(hold.scope.describe(), keys);
}

#[test]
fn a_rule_that_is_decided_before_it_reaches_an_unknown_set_is_not_skipped() {
    assert_eq!(
        matches(
            &format!("matchFeatures: [{FALSE}, {UNKNOWN}]"),
            &node_with_unknown_set()
        ),
        Ok(false)
    );
    let any = format!("matchAny: [matchFeatures: [{TRUE}], matchFeatures: [{UNKNOWN}]]");
    assert_eq!(matches(&any, &node_with_unknown_set()), Ok(true));
}

#[test]
fn a_skip_spreads_to_the_rules_that_would_see_its_output() {
    let rules = format!(
        "
- {{name: first, vars: {{v: x}}}}
- {{name: before, labels: {{a: x}}, matchFeatures: [feature: rule.matched]}}
- {{name: looks-up-last, labels: {{b: '@rule.matched.v'}}}}
- {{name: unknown, vars: {{v: z}}, matchFeatures: [{UNKNOWN}]}}
- {{name: after, labels: {{c: x}}, matchFeatures: [{{feature: rule.matched, matchExpressions: {{v: {{op: Exists}}}}}}]}}
- {{name: by-name, matchFeatures: [{{feature: rule.matched, matchName: {{op: InRegexp, value: [q]}}}}]}}
- {{name: apart, labels: {{d: x}}, matchFeatures: [{{feature: rule.matched, matchExpressions: {{a: {{op: Exists}}}}}}]}}"
    );
    let evaluation = run(&rules, &node_with_unknown_set());
    assert_eq!(
        skipped(&evaluation),
        ["looks-up-last", "unknown", "after", "by-name"]
    );
    assert_eq!(shown(&evaluation.labels), "a=x d=x");
}

#[test]
fn a_matching_rule_whose_at_value_is_unknown_is_skipped_alone() {
    let rules = format!(
        "
- {{name: label, labels: {{a: '@k.unknown.e'}}}}
- {{name: resource, extendedResources: {{b: '@k.unknown.e'}}}}
- {{name: printed, labelsTemplate: c=@k.unknown.e, matchFeatures: [{TRUE}]}}
- {{name: miss, labels: {{d: '@k.unknown.e'}}, matchFeatures: [{FALSE}]}}
- {{name: after, labels: {{e: x}}, matchFeatures: [feature: rule.matched]}}"
    );
    let evaluation = run(&rules, &node_with_unknown_set());
    assert_eq!(skipped(&evaluation), ["label", "resource", "printed"]);
    assert!(holds_label(&evaluation.holds[2], "c"));
    assert_eq!(shown(&evaluation.labels), "e=x");
}

#[test]
fn an_at_value_stands_for_an_attribute_and_nothing_else() {
    let features = node_with_unknown_set();
    for (value, expected) in [
        ("@k.values.dotted.name", "3"),
        ("@K.Capitals.a", "1"),
        ("k.values.a", "k.values.a"),
    ] {
        assert_eq!(resolve(value, &features), Ok(expected));
    }
    for value in [
        "@k.values.q",
        "@K.values.a",
        "@k.flags.a",
        "@k.devices.class",
        "@k.absent.a",
    ] {
        assert_eq!(
            resolve(value, &features),
            Err(ResolveError::Missing(value.into()))
        );
    }
    assert!(matches!(
        resolve("@k.values", &features),
        Err(ResolveError::Malformed(_))
    ));
    assert!(matches!(
        resolve("@k.unknown.a", &features),
        Err(ResolveError::Unknown(_))
    ));
}

#[test]
fn a_node_is_in_a_group_if_any_rule_matches_and_unknown_only_if_none_does() {
    for (terms, matched, errors) in [
        ([FALSE, TRUE], GroupMatch::Yes, 0),
        ([UNKNOWN, TRUE], GroupMatch::Yes, 0),
        ([TRUE, FAILS], GroupMatch::Yes, 1),
        ([FALSE, "{feature: rule.matched}"], GroupMatch::Yes, 0),
        ([FALSE, UNKNOWN], GroupMatch::Unknown, 0),
        ([FALSE, FAILS], GroupMatch::No, 1),
    ] {
        let rule = |term| serde_saphyr::from_str(&format!("{{name: r, matchFeatures: [{term}]}}"));
        let group = RuleSet::compile("group", &terms.map(|term| rule(term).unwrap()));
        let budget = &mut SharedBudget::new(Limits::GROUPS);
        let found = membership(&group, &node_with_unknown_set(), budget, "team");
        assert_eq!(
            (found.matched, found.errors.len()),
            (matched, errors),
            "{terms:?}"
        );
    }
}
