use super::*;
use crate::{
    api::nfd,
    features::{Features, FeaturesSpec},
};

const NODE: &str = "
flags: {k.flags: {elements: {a: {}}}}
attributes: {k.values: {elements: {a: '1'}}}
instances:
  k.none: {elements: []}
  k.devices:
    elements:
      - attributes: {vendor: x, class: '1'}
      - attributes: {vendor: z, class: '2'}
      - attributes: {vendor: z, class: '3'}
";

/// Each claim to `key`, as `outcome: reason`.
fn claims(rules: &str, policy: &Policy, key: &str) -> Result<Vec<String>, String> {
    let features: Features = serde_saphyr::from_str::<FeaturesSpec>(NODE).unwrap().into();
    let rules: Vec<nfd::Rule> = serde_saphyr::from_str(rules).unwrap();
    let set = RuleSet::compile("object", &rules);
    let contributions = [Contribution::new(&features, None)];
    let explanation = Explanation::new(
        &contributions,
        &[],
        [&set],
        policy,
        desired::NOTHING_PRESENT,
    );
    let items = explanation.finish(Some(key));
    let items = items.map_err(|error| error.to_string())?;
    let claims = items.iter().flat_map(|item| &item.claims);
    Ok(claims
        .map(|claim| format!("{}: {}", claim.outcome.name(), claim.reason))
        .collect())
}

#[test]
fn a_miss_names_the_term_with_what_was_expected_and_found() {
    for (term, reason) in [
        (
            "{feature: k.absent}",
            "k.absent: expected the set, found no such set",
        ),
        (
            "{feature: k.values, matchExpressions: {a: {op: Gt, value: ['3']}, z: {op: DoesNotExist}}}",
            r#"k.values a: expected Gt ["3"], found "1""#,
        ),
        (
            "{feature: k.flags, matchExpressions: {a: {op: IsTrue}, b: {op: Exists}}}",
            "k.flags a: expected IsTrue, found a flag; k.flags b: expected Exists, found nothing",
        ),
        (
            "{feature: k.devices, matchExpressions: {vendor: {op: In, value: [x]}, class: {op: In, value: ['9']}}}",
            r#"k.devices class: expected In ["9"], found "1" on the nearest 1 of 3 instances"#,
        ),
        (
            "{feature: k.devices, matchExpressions: {vendor: {op: In, value: [q]}}}",
            r#"k.devices vendor: expected In ["q"], found "x", "z""#,
        ),
        (
            "{feature: k.none, matchExpressions: {}}",
            "k.none: expected an instance, found none",
        ),
        (
            "{feature: k.flags, matchName: {op: InRegexp, value: [^b]}}",
            r#"k.flags: expected a name InRegexp ["^b"], found "a""#,
        ),
    ] {
        // The alternative that fails is not to blame, since the other holds.
        let any = "[{matchFeatures: [{feature: k.other}]}, {matchFeatures: [{feature: k.flags}]}]";
        let rules =
            format!("[{{name: r, labels: {{hit: x}}, matchAny: {any}, matchFeatures: [{term}]}}]");
        let found = claims(&rules, &Policy::default(), "hit");
        assert_eq!(found, Ok(vec![format!("unmatched: {reason}")]));
    }
}

#[test]
fn a_bad_label_takes_the_earlier_one_with_it_and_a_bad_taint_does_not() {
    let rules = "[{name: good, labels: {a.io/k: x}, taints: [{key: a.io/k, effect: NoSchedule}]},
      {name: bad, labels: {a.io/k: '@k.values.z'}, taints: [{key: a.io/k, effect: NoSchedule, timeAdded: soon}]}]";
    let found = claims(rules, &Policy::default(), "a.io/k").unwrap();
    let outcomes: Vec<_> = found
        .iter()
        .map(|it| it.split_once(':').unwrap().0)
        .collect();
    assert_eq!(outcomes, ["overridden", "dropped", "applied", "dropped"]);
    assert!(found[1].contains("@k.values.z"), "{found:?}");

    let policy = Policy {
        disabled: vec![ItemKind::Taint],
        ..Policy::default()
    };
    let found = claims(rules, &policy, "a.io/k:NoSchedule").unwrap();
    assert!(found[0].contains("--enable-taints"), "{found:?}");
}

#[test]
fn a_template_is_asked_only_about_keys_of_its_shape() {
    let rules = r#"[{name: r, labels: {a.io/fixed: x}, matchFeatures: [{feature: k.absent}],
      labelsTemplate: "{{ range $x := .k.absent }}\n  gpu-{{ .a }}-{{ .b }}.present=true\n{{ end }}"}]"#;
    let ask = |key| claims(rules, &Policy::default(), key);
    let missed = "unmatched: k.absent: expected the set, found no such set";
    assert_eq!(ask("gpu-1-2.present"), Ok(vec![missed.into()]));
    for key in ["gpu-1.present", "cpu-1-2.present", "a.io/gpu-1-2.present"] {
        assert!(ask(key).unwrap_err().ends_with("asks for it"), "{key}");
    }
    assert!(
        ask("fixd")
            .unwrap_err()
            .ends_with("did you mean a.io/fixed?")
    );
}
