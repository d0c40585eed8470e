//! A result that is memoised for one node must never be wrong for another.

use tokio_util::sync::CancellationToken;

use super::*;
use crate::features::{FeatureSet, SetState};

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
fn a_shared_set_is_evaluated_once_and_cancellation_stops_the_rest() {
    let cancel = CancellationToken::new();
    let rules: Vec<nfd::Rule> = serde_saphyr::from_str(ECHO).unwrap();
    let set = RuleSet::compile_on_leash("object", &rules, &cancel);
    let fleet = vec![with_value("1"); 3];
    evaluate([&set], &fleet[0], false);
    cancel.cancel();
    assert_eq!(shown(&evaluate([&set], &fleet[1], false).labels), "a=1");
    let other = evaluate([&set], &with_value("1"), false);
    assert_eq!(other.errors[0].cause, "the evaluation was cancelled");
}

#[test]
fn a_shared_result_stays_memoised_among_nodes_whose_sets_are_unique() {
    let cancel = CancellationToken::new();
    let rules: Vec<nfd::Rule> = serde_saphyr::from_str(ECHO).unwrap();
    let set = RuleSet::compile_on_leash("object", &rules, &cancel);
    let shared = with_value("shared");
    evaluate([&set], &shared, false);
    // From now on the rule fails, unless its result is memoised.
    cancel.cancel();
    for node in 0..2000 {
        evaluate([&set], &with_value(&node.to_string()), false);
        if node % 50 == 0 {
            assert_eq!(shown(&evaluate([&set], &shared, false).labels), "a=shared");
        }
    }
}
