//! A result that is memoised for one node must never be wrong for another.

use super::*;
use crate::{
    features::{FeatureSet, SetState},
    rules::engine::{
        meter::Meter, rule::CompiledRule, scope::FeatureScope, templated_map::TemplatedMap,
    },
};

const ECHO: &str =
    "[{name: r, labelsTemplate: '{{ range .k.values }}{{ .Name }}={{ .Value }}{{ end }}',
  matchFeatures: [{feature: k.values, matchName: {op: Exists}}]}]";

fn with_value(value: &str) -> Features {
    let mut features = Features::default();
    let set = FeatureSet::of_attributes([("a".into(), value.into())].into());
    features.insert("k.values", set);
    features
}

#[test]
fn sets_that_come_and_go_each_get_their_own_result() {
    let set = compile("object", ECHO);
    for value in 0..50 {
        let fleet = vec![with_value(&value.to_string()); 3];
        for node in &fleet {
            assert_eq!(
                shown(&evaluate([&set], node, false).labels),
                format!("a={value}")
            );
        }
    }
    let mut node = with_value("first");
    let others = vec![node.clone(); 2];
    evaluate([&set], &node, false);
    drop(others);
    node.merge(&with_value("merged"));
    let _others = vec![node.clone(); 2];
    assert_eq!(shown(&evaluate([&set], &node, false).labels), "a=merged");

    assert!(
        evaluate([&set], &Features::default(), false)
            .holds
            .is_empty()
    );
    node.insert("k.values", SetState::Unknown("gone".into()));
    assert_eq!(evaluate([&set], &node, false).holds.len(), 1);
}

#[test]
fn a_shared_result_and_its_cost_stay_memoised_among_nodes_whose_sets_are_unique() {
    let written: Vec<nfd::Rule> = serde_saphyr::from_str(ECHO).unwrap();
    let mut rule = CompiledRule::compile(&written[0], &Meter::for_rule()).unwrap();
    let run = |rule: &CompiledRule, node: &Features| {
        let (result, cost) = rule.run(&FeatureScope::new(node), None);
        (shown(&result.unwrap().unwrap().labels), cost)
    };
    let shared = with_value("shared");
    let first = run(&rule, &shared);
    // From now on the rule gives another label, unless its result is memoised.
    rule.labels = TemplatedMap::compile("labelsTemplate", "evaluated=again", &Attributes::new());
    for node in 0..2000 {
        assert_eq!(
            run(&rule, &with_value(&node.to_string())).0,
            "evaluated=again"
        );
        if node % 50 == 0 {
            assert_eq!(run(&rule, &shared), first);
        }
    }
}
