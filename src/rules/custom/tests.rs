use serde_json::json;

use super::*;
use crate::{
    features::{FeatureSet, SetState},
    files::yaml,
};

fn load(text: &str) -> Result<CustomRules, String> {
    let documents = yaml::parse("rules.yaml", text.as_bytes()).unwrap();
    let decoded = documents[0]
        .decode_config(|_| false)
        .map_err(|error| error.to_string())?;
    Ok(decoded.value)
}

fn load_term(fields: &str) -> Result<CustomRules, String> {
    load(&format!(
        "[{{name: mine, labels: {{hit: true}}, matchFeatures: [{{feature: k.values, {fields}}}]}}]"
    ))
}

fn node() -> Features {
    let mut features = Features::default();
    let values = [
        ("count".into(), "4".into()),
        ("release".into(), "6.1.2".into()),
    ];
    features.insert("k.values", FeatureSet::of_attributes(values.into()));
    features
}

#[test]
fn short_forms_mean_their_long_forms() {
    let exists = json!({"op": "Exists"});
    let is = |values: &[&str]| json!({"op": "In", "value": values});
    for (short, long) in [
        (
            "{a: x, b: true, c: 10}",
            json!({"a": is(&["x"]), "b": is(&["true"]), "c": is(&["10"])}),
        ),
        ("{a: [x, 1]}", json!({"a": is(&["x", "1"])})),
        (
            "{a: True, b: n, c: 'off', d: 0300, e: 3.14159265, f: [0300, yes]}",
            json!({
                "a": is(&["true"]), "b": is(&["false"]), "c": is(&["off"]), "d": is(&["192"]),
                "e": is(&["3.14159265"]), "f": is(&["0300", "yes"]),
            }),
        ),
        ("{a: }", json!({"a": exists})),
        ("[a, b=c=d]", json!({"a": exists, "b": is(&["c=d"])})),
        ("[]", json!({})),
        ("{a: {op: In, value: x}}", json!({"a": is(&["x"])})),
        ("{a: {Op: In, VALUE: [x]}}", json!({"a": is(&["x"])})),
    ] {
        let rules = load_term(&format!("matchExpressions: {short}")).unwrap();
        let printed = serde_json::to_value(&rules).unwrap();
        assert_eq!(
            printed[0]["matchFeatures"][0]["matchExpressions"], long,
            "{short}"
        );
        assert_eq!(load(&printed.to_string()), Ok(rules));
    }
    assert_eq!(
        load_term("matchName: x"),
        load_term("matchName: {op: In, value: [x]}")
    );
    assert_eq!(
        load_term("matchName: [x, z]"),
        load_term("matchName: {op: In, value: [x, z]}")
    );
    assert_eq!(load_term("matchName: "), load_term(""));
}

#[test]
fn every_operator_and_type_works_and_no_operator_always_holds() {
    for (expression, expected) in [
        ("missing: {}", true),
        ("count: {op: Ge, value: 4}", true),
        ("count: {op: Le, value: 3}", false),
        ("count: {op: GeLe, value: [1, 4], type: int}", true),
        ("release: {op: Gt, value: 5.15, type: version}", true),
    ] {
        let rules = load_term(&format!("matchExpressions: {{{expression}}}")).unwrap();
        let output = run([&rules], &node());
        assert_eq!(
            (output.labels.contains_key("hit"), output.errors),
            (expected, vec![]),
            "{expression}"
        );
    }
}

#[test]
fn a_bad_operand_fails_the_load_and_names_the_rule() {
    for (expression, cause) in [
        ("{op: Gt, value: x}", "\"x\" is not an integer"),
        ("{op: Near}", "unknown op"),
        ("{op: InRegexp, value: '('}", "invalid regular expression"),
        ("{value: x}", "takes no values"),
        ("[]", "takes at least one value"),
    ] {
        let error = load_term(&format!("matchExpressions: {{a: {expression}}}")).unwrap_err();
        assert!(
            error.contains("rule \"mine\": k.values, element \"a\": ") && error.contains(cause),
            "{error}"
        );
    }
    let error = load_term("matchName: {op: In, value: {a: b}}").unwrap_err();
    assert!(
        error.contains("value must be a scalar or a list"),
        "{error}"
    );
}

#[test]
fn a_bad_template_costs_only_its_rule() {
    let text =
        "[{name: bad, labelsTemplate: '{{', matchFeatures: [feature: k.values]}, {labels: {a: b}}]";
    let output = run([&load(text).unwrap().named("custom.d/mine")], &node());
    assert_eq!(output.labels, [("a".into(), "b".into())].into());
    assert!(
        output.errors[0]
            .to_string()
            .starts_with("custom.d/mine: rule \"bad\": labelsTemplate: ")
    );
}

#[test]
fn later_lists_see_earlier_vars_and_at_values_are_resolved() {
    let first = load("[vars: {v: 1}]").unwrap();
    let second = "
- name: second
  labels: {a: '@k.values.count', b: '@k.values.missing', c: '@rule.matched.v'}
  matchFeatures: [{feature: rule.matched, matchExpressions: [v=1]}]";
    let output = run([&first, &load(second).unwrap()], &node());
    assert_eq!(
        output.labels,
        [("a".into(), "4".into()), ("c".into(), "1".into())].into()
    );
    assert_eq!(output.errors.len(), 1);
    assert!(
        output.errors[0]
            .to_string()
            .starts_with("sources.custom: rule \"second\": label \"b\": ")
    );
}

#[test]
fn rdma_labels_need_a_mellanox_device_and_both_modules() {
    let output = |vendor: &str, modules: SetState| {
        let mut features = Features::default();
        let device = [("vendor".into(), vendor.into())].into();
        features.insert("pci.device", FeatureSet::of_instances(vec![device]));
        features.insert("kernel.loadedmodule", modules);
        run([&CustomRules::built_in()], &features)
    };
    let loaded = |names: &[&str]| {
        FeatureSet::of_flags(names.iter().map(|&name| name.into()).collect()).into()
    };
    let only = |key: &str| Attributes::from([(key.into(), "true".into())]);
    assert_eq!(
        output("15b3", loaded(&["ib_uverbs"])).labels,
        only("rdma.capable")
    );
    assert_eq!(
        output("8086", loaded(&["ib_uverbs", "rdma_ucm"])).labels,
        only("rdma.available")
    );
    let unknown = output("15b3", SetState::Unknown("unreadable".into()));
    assert_eq!(unknown.labels, only("rdma.capable"));
    assert!(unknown.holds[0].scope.describe() == ["label rdma.available"]);
}
