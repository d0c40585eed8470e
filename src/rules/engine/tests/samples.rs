use std::{env, fs, path::Path};

use super::*;
use crate::files::yaml;

#[test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
fn published_rules_load_and_evaluate_without_error() {
    let cases = env::var_os("NODEMARK_CASES").expect("NODEMARK_CASES is not set");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(cases)
        .join("rules/samples");
    let (mut sets, mut nodes) = (Vec::new(), vec![Features::default()]);
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        for document in yaml::read(&path).unwrap() {
            if document.kind() == Some("NodeFeature") {
                let object = document.decode::<nfd::NodeFeature>().unwrap().value;
                nodes.push(object.spec.features.into());
            } else {
                let object = document.decode::<nfd::NodeFeatureRule>().unwrap().value;
                sets.push(RuleSet::compile(
                    &path.to_string_lossy(),
                    &object.spec.rules,
                ));
            }
        }
    }
    sets.sort_by(|a, b| a.name().cmp(b.name()));
    assert_eq!(
        sets.iter().flat_map(RuleSet::problems).collect::<Vec<_>>(),
        []
    );

    let mut labels = Attributes::new();
    for features in &nodes {
        let evaluation = evaluate(&sets, features, false);
        assert_eq!((evaluation.errors, evaluation.holds), (vec![], vec![]));
        labels.extend(evaluation.labels);
    }
    assert_eq!(labels["cpu-hardware_multithreading"], "false", "{labels:?}");
}
