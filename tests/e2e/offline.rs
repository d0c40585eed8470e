//! `nodemark features` and `nodemark labels`, with no cluster.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Output, cases, feature, nodemark, run, yaml};

const RULE: &str = "\
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata:
  name: card
spec:
  rules:
    - name: big card
      labels:
        a.io/big: \"true\"
      labelsTemplate: |
        {{ range .v.card }}a.io/{{ .Name }}={{ .Value }}
        {{ end }}
      matchFeatures:
        - feature: v.card
          matchExpressions:
            ports: {op: Ge, value: [\"10\"]}
";
const FEATURES: &str = "attributes: {v.card: {elements: {ports: '16'}}}";

/// Runs `labels` in a folder that has these files.
async fn labels(files: &[(&str, &str)], flags: &str) -> Output {
    let folder = TempDir::new().unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    let mut command = nodemark(&["labels", "-o", "json"]);
    run(command.args(flags.split(' ')).current_dir(&folder)).await
}

async fn try_rule(rule: &str) -> Output {
    let files = [("rule.yaml", rule), ("node.yaml", FEATURES)];
    labels(&files, "--rules rule.yaml --from node.yaml").await
}

/// The labels whose names start with `prefix`.
fn only(prefix: &str, mut labels: Value) -> Value {
    let map = labels.as_object_mut().unwrap();
    map.retain(|key, _| key.starts_with(&feature(prefix)));
    labels
}

#[tokio::test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
async fn a_real_servers_pci_devices_give_nfds_features_and_labels() {
    let cases = cases();
    let recorded = fs::read(cases.join("hosts/pci-server.json")).unwrap();
    let mut recorded: Value = serde_json::from_slice(&recorded).unwrap();
    // The build of NFD that made the recording does not read this element. Upstream's does.
    recorded["pci.device"]["elements"][8]["attributes"]["iommu/intel-iommu/version"] = "1:0".into();
    let on_server = async |command| {
        let mut command = nodemark(&[command, "-o", "json", "--host-root"]);
        run(command.arg(cases.join("hosts/pci-server")))
            .await
            .json()
    };
    let features = on_server("features").await;
    assert_eq!(features["instances"]["pci.device"], recorded["pci.device"]);
    assert_eq!(only("pci-", on_server("labels").await), recorded["labels"]);

    // One of NFD's sample rules reproduces its built-in PCI labels.
    let rule = fs::read_to_string(cases.join("rules/samples/nodefeaturerule-pci.yaml")).unwrap();
    let files = [("rule", rule.as_str()), ("saved", &features.to_string())];
    let by_rule = labels(&files, "--strict --rules rule --from saved").await;
    assert_eq!(by_rule.json(), recorded["labels"]);
}

#[tokio::test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
async fn nfds_sample_rules_derive_the_example_nodes_labels_from_its_features() {
    let cases = cases();
    let samples = cases.join("rules/samples");
    let example = samples.join("example-node.yaml");
    let mut node = yaml(&fs::read_to_string(&example).unwrap());
    let asked = node["spec"]["labels"].take();
    let bare = tempfile::NamedTempFile::new().unwrap();
    fs::write(&bare, node.to_string()).unwrap();

    let with_all_rules = async |flag, source: &Path| {
        let mut command = nodemark(&["labels", "-o", "json", flag]);
        command.arg(source);
        for entry in fs::read_dir(&samples).unwrap() {
            let path = entry.unwrap().path();
            if path != example {
                command.arg("--rules").arg(path);
            }
        }
        run(&mut command).await
    };
    let output = with_all_rules("--from", bare.path()).await;
    assert_eq!(output.stderr, "");
    let found = output.json();
    // The example lacks the features behind its other labels.
    let derived = ["cpu-", "kernel-version.", "system-"];
    for (name, value) in asked.as_object().unwrap() {
        if derived.iter().any(|prefix| name.starts_with(prefix)) {
            assert_eq!(&found[feature(name)], value, "{name}");
        }
    }
    assert_eq!(found[feature("my.backref.feature")], "true");

    let output = with_all_rules("--host-root", &cases.join("hosts/pci-server")).await;
    assert_eq!(output.json()[feature("pci-0b40_8086.present")], "true");
}

#[tokio::test]
async fn a_rule_file_reads_the_same_however_it_was_saved() {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": [yaml(RULE)]});
    for (form, text) in [
        ("clean", RULE.to_owned()),
        ("CRLF", RULE.replace('\n', "\r\n")),
        ("BOM", format!("\u{feff}{RULE}")),
        (
            "documents",
            format!("---\n# None.\n---\nkind: Namespace\n---\n{RULE}---\n"),
        ),
        ("List", list.to_string()),
        ("unquoted", RULE.replace('"', "")),
    ] {
        let expected = json!({"a.io/big": "true", "a.io/ports": "16"});
        assert_eq!(try_rule(&text).await.json(), expected, "{form}");
    }
}

#[tokio::test]
async fn an_error_in_a_rule_file_names_its_line_or_its_rule() {
    let misindented = try_rule(&RULE.replace("      labels:", "     labels:")).await;
    misindented.fails(1, &["rule.yaml:8"]);
    let unnamed = try_rule(&RULE.replace("name: big card", "vars: {}")).await;
    unnamed.fails(1, &["rule.yaml:7", "name"]);

    for (right, wrong, expected_text) in [
        (
            "matchExpressions",
            "matchExpression",
            ["rule.yaml:15", "matchExpressions"],
        ),
        (
            "range .v.card }}a.io/{{ .Name }}={{ .Value }}\n",
            "range 1000000000 -}}\n",
            ["rule \"big card\"", "steps"],
        ),
        ("op: Ge", "op: GeLe", ["rule \"big card\"", "GeLe"]),
        ("a.io/big", "a.io/b g", ["rule \"big card\"", "a.io/b g"]),
    ] {
        let rule = RULE.replace(right, wrong);
        let files = [("rule.yaml", rule.as_str()), ("node.yaml", FEATURES)];
        let output = labels(&files, "--strict --rules rule.yaml --from node.yaml").await;
        output.fails(1, &["--strict"]);
        let warning = output.stderr.lines().next().unwrap();
        assert!(
            expected_text.iter().all(|word| warning.contains(word)),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn labels_picks_one_node_of_several_and_applies_the_masters_filters() {
    let features_for = |node| {
        let metadata =
            format!("{{name: {node}, labels: {{nfd.node.kubernetes.io/node-name: {node}}}}}");
        format!(
            "---\nkind: NodeFeature\nmetadata: {metadata}\nspec: {{labels: {{a.io/node: {node}, b.io/x: x}}}}\n"
        )
    };
    let nodes = features_for("n0") + &features_for("n1");
    let files = [("nodes", nodes.as_str()), ("config", "denyLabelNs: [b.io]")];
    let ambiguous = labels(&files, "--from nodes").await;
    ambiguous.fails(1, &["2 nodes", "--node-name"]);
    let picked = labels(&files, "--from nodes --node-name n1 --master-config config").await;
    assert!(picked.stderr.contains("denyLabelNs"), "{picked:?}");
    assert_eq!(picked.json(), json!({"a.io/node": "n1"}));
}

#[tokio::test]
async fn a_third_partys_labels_are_denied_as_on_the_master() {
    let objects = "
kind: NodeFeature
metadata: {name: n0, labels: {nfd.node.kubernetes.io/node-name: n0}}
spec: {labels: {a.io/own: x}}
---
kind: NodeFeature
metadata: {name: extra, labels: {nfd.node.kubernetes.io/node-name: n0}}
spec: {labels: {a.io/third: x}, features: {attributes: {v.card: {elements: {ports: '16'}}}}}";
    let config = "restrictions: {denyNodeFeatureLabels: true}";
    let files = [("node", objects), ("config", config), ("rule", RULE)];
    let flags = "--from node --master-config config --rules rule";
    let expected = json!({"a.io/own": "x", "a.io/big": "true", "a.io/ports": "16"});
    assert_eq!(labels(&files, flags).await.json(), expected);
    let explained = labels(&files, &format!("{flags} --explain a.io/third"))
        .await
        .json();
    let reason = &explained["items"][0]["claims"][0]["reason"];
    assert_eq!(reason, "restrictions.denyNodeFeatureLabels is set");
}

#[tokio::test]
async fn an_object_of_another_api_group_or_version_is_named_and_promises_no_label() {
    for other in [
        "nfd.openshift.io/v1alpha1",
        "nfd.kubernetes.io/v1alpha1",
        "nfd.k8s-sigs.io/v1",
    ] {
        let advice = [other, "change it to nfd.k8s-sigs.io/v1alpha1"];
        let refused = try_rule(&RULE.replace("nfd.k8s-sigs.io/v1alpha1", other)).await;
        refused.fails(1, &advice);

        let node = format!(
            "{{apiVersion: {other}, kind: NodeFeature, spec: {{features: {{{FEATURES}}}}}}}"
        );
        let files = [("rule.yaml", RULE), ("node.yaml", &node)];
        let warned = labels(&files, "--rules rule.yaml --from node.yaml").await;
        assert!(
            advice.iter().all(|it| warned.stderr.contains(it)),
            "{}",
            warned.stderr
        );
        assert!(warned.stdout.contains("a.io/big"));
    }
}

#[tokio::test]
async fn a_key_that_nfd_has_retired_is_shown_with_its_replacement() {
    let files = [
        (
            "master.yaml",
            "autoDefaultNs: false\nresourceLabels: [a.io/slots]\n",
        ),
        (
            "worker.yaml",
            "sources:\n  custom:\n    - name: stick\n      matchOn: [{usbId: {vendor: ['0403']}}]\n",
        ),
    ];
    let flags = "--config worker.yaml --master-config master.yaml --host-root .";
    let warnings = labels(&files, flags).await.stderr;
    for (key, replacement) in [
        ("autoDefaultNs", "--disable-auto-prefix"),
        ("resourceLabels", "extendedResources"),
        ("matchOn", "matchFeatures"),
    ] {
        let says_both = |line: &str| line.contains(key) && line.contains(replacement);
        assert!(warnings.lines().any(says_both), "{key}: {warnings}");
    }
    assert!(!warnings.contains("nearest"), "{warnings}");
}

#[tokio::test]
async fn node_features_apply_in_the_masters_order_and_another_nodes_name_is_a_warning() {
    let objects = "
kind: NodeFeature
metadata:
  name: n0
  namespace: nfd
  labels: {nfd.node.kubernetes.io/node-name: n0}
  annotations: {nfd.node.kubernetes.io/worker.version: v0.18}
spec: {labels: {a.io/x: worker, a.io/y: worker}}
---
{kind: NodeFeature, metadata: {name: aaa, namespace: nfd}, spec: {labels: {a.io/x: earlier}}}
---
{kind: NodeFeature, metadata: {name: aaa, namespace: acme}, spec: {labels: {a.io/y: later}}}
---
kind: NodeFeature
metadata: {name: zzz, namespace: nfd, labels: {nodemark.io/hand-back: bridge}}
spec: {labels: {a.io/x: ignored}}";
    let output = labels(&[("node", objects)], "--from node --node-name n1").await;
    assert!(output.stderr.contains("about n0, not n1"), "{output:?}");
    let expected = json!({"a.io/x": "worker", "a.io/y": "later"});
    assert_eq!(output.json(), expected);
}
