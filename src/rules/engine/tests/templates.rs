use super::*;

fn print(template: &str, fields: &str) -> Result<String, String> {
    let template = serde_json::to_string(template).unwrap();
    let evaluation = run(
        &format!("[{{name: r, labelsTemplate: {template}, {fields}}}]"),
        &node(),
    );
    match evaluation.errors.first() {
        None => Ok(shown(&evaluation.labels)),
        Some(error) if evaluation.labels.is_empty() => Err(error.cause.clone()),
        Some(_) => panic!("{evaluation:?}"),
    }
}

/// The items that a template sees as `.k.SET`, in order.
fn items(set: &str, terms: &[&str]) -> String {
    let terms = terms
        .iter()
        .map(|fields| format!("{{feature: k.{set}, {fields}}}"));
    let terms = terms.collect::<Vec<_>>().join(", ");
    let template = "items={{range .k.SET}}({{range $k, $v := .}}{{$k}}:{{$v}};{{end}}){{end}}";
    let printed = print(
        &template.replace("SET", set),
        &format!("matchFeatures: [{terms}]"),
    );
    printed
        .unwrap()
        .strip_prefix("items=")
        .unwrap()
        .replace(";)", ")")
}

#[test]
fn a_template_sees_only_what_matched() {
    let b = "matchExpressions: {b: {op: Exists}}";
    assert_eq!(items("flags", &[b]), "(Name:b)");
    assert_eq!(items("values", &[b]), "(Name:b;Value:two)");
    let extra = "matchExpressions: {extra: {op: Exists}}";
    assert_eq!(items("devices", &[extra]), "(class:2;extra:x;vendor:a)");
}

#[test]
fn a_hit_is_listed_once_for_each_kind_that_it_holds_for() {
    for (expressions, expected) in [
        (
            "flag: {op: Exists}, q: {op: DoesNotExist}",
            "(Name:flag)(Name:q)(Name:q;Value:)",
        ),
        ("both: {op: Exists}", "(Name:both)(Name:both;Value:2)"),
        ("both: {op: In, value: ['2']}", "(Name:both;Value:2)"),
        (
            "flag: {op: DoesNotExist}, q: {op: DoesNotExist}",
            "(inner:1)",
        ),
    ] {
        assert_eq!(
            items("mixed", &[&format!("matchExpressions: {{{expressions}}}")]),
            expected
        );
    }
}

#[test]
fn expression_hits_come_before_name_hits_and_terms_concatenate() {
    let both = "matchExpressions: {value: {op: Exists}}, matchName: {op: NotIn, value: [both]}";
    assert_eq!(
        items("mixed", &[both, "matchName: {op: In, value: [flag, both]}"]),
        "(Name:value;Value:1)(Name:flag)(Name:value;Value:1)(inner:1)\
         (Name:both)(Name:both;Value:2)(Name:flag)"
    );
}

#[test]
fn empty_match_expressions_match_and_give_the_template_no_elements() {
    for set in ["flags", "values"] {
        assert_eq!(items(set, &["matchExpressions: {}"]), "");
    }
}

#[test]
fn empty_match_expressions_give_every_instance_in_order_and_no_matcher_gives_none() {
    let all = "(class:1;vendor:z)(class:2;extra:x;vendor:a)";
    assert_eq!(items("devices", &["matchExpressions: {}"]), all);
    assert_eq!(items("devices", &[""]), "");
}

#[test]
fn a_template_spells_the_feature_as_the_term_does() {
    let term = "matchFeatures: [{feature: K.Flags, matchName: {op: Exists}}]";
    assert_eq!(print("n={{len .K.Flags}}", term), Ok("n=2".into()));
    assert!(
        print("n={{len .k.flags}}", term)
            .unwrap_err()
            .starts_with("labelsTemplate: ")
    );
}

#[test]
fn a_template_runs_for_each_true_alternative_and_then_for_match_features() {
    let template = "{{range $set, $_ := .k}}{{$set}}={{len $.k}}\nlast={{$set}}\n{{end}}";
    let any = format!(
        "matchAny: [matchFeatures: [{TRUE}], matchFeatures: [{FALSE}], matchFeatures: [feature: k.values]]"
    );
    assert_eq!(
        print(template, &any),
        Ok("flags=1 last=values values=1".into())
    );
    assert_eq!(
        print(
            template,
            &format!("{any}, matchFeatures: [feature: k.none], labels: {{flags: fixed}}")
        ),
        Ok("flags=fixed last=none none=1 values=1".into())
    );
}

#[test]
fn printed_lines_are_trimmed_and_split_at_the_first_equals_sign() {
    let printed = print(
        "  a=b=c \r\n\n\t\nd=\ne=1\ne=2",
        &format!("matchFeatures: [{TRUE}]"),
    );
    assert_eq!(printed, Ok("a=b=c d= e=2".into()));
}

#[test]
fn a_template_that_fails_voids_the_static_labels_too() {
    let fields = format!("labels: {{a: b}}, matchFeatures: [{TRUE}]");
    let cause = "labelsTemplate: it printed \"bare\", which is not key=value";
    assert_eq!(print("c=d\nbare", &fields), Err(cause.into()));
    for template in ["{{", "a={{env \"HOME\"}}", &"a=b\n".repeat(16_385)] {
        assert!(
            print(template, &fields)
                .unwrap_err()
                .starts_with("labelsTemplate: ")
        );
    }
}

#[test]
fn a_broken_template_is_no_error_on_a_node_that_does_not_match() {
    assert_eq!(
        print("{{", &format!("matchFeatures: [{FALSE}]")),
        Ok(String::new())
    );
}

#[test]
fn a_sprig_function_that_we_lack_is_an_error_and_skips_the_rule_only_where_it_matches() {
    let rule = |term| {
        let template = "'a={{genPrivateKey \"rsa\"}}'";
        let terms = format!("matchAny: [matchFeatures: [{TRUE}]], matchFeatures: [{term}]");
        run(
            &format!("[{{name: r, labels: {{b: c}}, labelsTemplate: {template}, {terms}}}]"),
            &node(),
        )
    };
    let hit = rule(TRUE);
    assert!(hit.labels.is_empty() && hit.errors[0].cause.contains("genPrivateKey"));
    assert!(holds_label(&hit.holds[0], "b"));
    let miss = rule(FALSE);
    assert_eq!((miss.errors, miss.holds), (vec![], vec![]));
}
