//! Questions about the fleet, the history of its labels, and the checks before a rollout.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, Output, RawWorker, feature, nodemark, run, until};

const POOL: &str = "node.kubernetes.io/instance-type";

/// Twelve nodes of one pool, each with a NodeFeature. `n03` lacks a NIC, and `n07` has another kernel.
async fn add_fleet(cluster: &Cluster) {
    for number in 0..12 {
        let node = format!("n{number:02}");
        cluster.add_node(&node).await;
        cluster
            .patch_node(
                &node,
                json!({"metadata": {"labels": {POOL: "p5", "rack": format!("r{}", number % 2)}}}),
            )
            .await;
        let nic = json!({"attributes": {"class": "0207", "vendor": "15b3", "device": "1021"}});
        let features = json!({
            "attributes": {"kernel.version": {"elements": {"full": if number == 7 { "6.8.0" } else { "6.1.0" }}}},
            "instances": {"pci.device": {"elements": vec![nic; if number == 3 { 7 } else { 8 }]}},
        });
        cluster
            .put(&Object::nfd_report(
                "nfd",
                &node,
                &format!("features: {features}"),
            ))
            .await;
    }
}

/// The count of nodes in each group of a query.
async fn groups(master: &Master, arguments: &[&str]) -> BTreeMap<String, u64> {
    let reply = master
        .admin(&[&["query", "-o", "json"], arguments].concat())
        .await
        .json();
    let group = |it: &Value| {
        (
            it["value"].as_str().unwrap().into(),
            it["nodes"]["count"].as_u64().unwrap(),
        )
    };
    reply["groups"]
        .as_array()
        .unwrap()
        .iter()
        .map(group)
        .collect()
}

#[tokio::test]
async fn outliers_and_queries_agree_with_the_export_and_write_nothing() {
    let cluster = Cluster::acquire().await;
    add_fleet(&cluster).await;
    let master = Master::start(&cluster, &[]).await;
    master.idle().await;
    let audit = cluster.audit().await;

    let table = master.admin(&["outliers"]).await.ok();
    let lines: Vec<_> = table
        .lines()
        .skip(1)
        .map(|it| it.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let expected = [
        "p5 1 of 12 MISSING pci.device class 0207: 7, not 8 n03",
        "p5 1 of 12 kernel.version.full: 6.8.0, not 6.1.0 n07",
    ];
    assert_eq!(lines, expected);
    assert!(
        master
            .admin(&["outliers", "-l", "rack=r0"])
            .await
            .ok()
            .starts_with("None of the 6 nodes")
    );

    let export = master.admin(&["export", "-o", "json"]).await.json();
    let (mut kernels, mut nics) = (BTreeMap::new(), BTreeMap::new());
    for features in export["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["spec"]["features"])
    {
        let kernel = features["attributes"]["kernel.version"]["elements"]["full"]
            .as_str()
            .unwrap();
        *kernels.entry(kernel.to_owned()).or_default() += 1;
        *nics
            .entry(
                features["instances"]["pci.device"]["elements"]
                    .as_array()
                    .unwrap()
                    .len()
                    .to_string(),
            )
            .or_default() += 1;
    }
    assert_eq!((kernels.len(), nics.len()), (2, 2));
    assert_eq!(groups(&master, &["kernel.version.full"]).await, kernels);
    assert_eq!(
        groups(&master, &["pci.device", "--where", "vendor=15b3"]).await,
        nics
    );
    assert_eq!(
        groups(&master, &["node.label.rack", "-l", "rack=r1"]).await,
        [("r1".into(), 6)].into()
    );
    master
        .admin(&["query", "kernel.versoin"])
        .await
        .fails(1, &["kernel.version"]);

    let rule = "[{name: r, labels: {new: 'true'}, matchFeatures: [{feature: kernel.version, matchExpressions: {full: {op: In, value: [6.8.0]}}}]}]";
    let rule = cluster.file("rule.yaml", &format!("{{apiVersion: nfd.k8s-sigs.io/v1alpha1, kind: NodeFeatureRule, metadata: {{name: r}}, spec: {{rules: {rule}}}}}"));
    for format in ["text", "json"] {
        let file = cluster.file("fleet", &master.admin(&["export", "-o", format]).await.ok());
        for (node, is_new) in [("n07", true), ("n08", false)] {
            let labels = run(&mut nodemark(&[
                "labels",
                "--strict",
                "--from",
                &file,
                "--rules",
                &rule,
                "--node-name",
                node,
            ]))
            .await;
            assert_eq!(labels.ok().contains(&feature("new")), is_new);
        }
    }
    let with_selector = async |selector| master.admin(&["outliers", "-l", selector]).await;
    let misspelt = with_selector("node.kubernetes.io/instance-typ=a").await;
    misspelt.fails(1, &["did you mean node.kubernetes.io/instance-type?"]);
    with_selector("node.kubernetes.io/instance-type=none")
        .await
        .ok();
    master.until_metric("nodes_lacking_hardware", 1).await;
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn history_names_each_cause_and_what_changed_outlives_the_leader() {
    let cluster = Cluster::acquire().await;
    add_fleet(&cluster).await;
    let mut leader = Master::start(&cluster, &[]).await;
    let standby = Master::launch(
        &cluster,
        &cluster.kubeconfig_of("nodemark-master").await,
        &[],
    )
    .await;
    standby.until_ready().await;
    let key = feature("tier");
    for value in ["a", "b"] {
        cluster
            .put(&Object::rules(
                "tiers",
                &format!("[{{name: r, labels: {{tier: {value}}}}}]"),
            ))
            .await;
        cluster.until_label("n00", &key, Some(value)).await;
        leader.idle().await;
    }
    let edit = json!({"metadata": {"labels": {&key: "c"}}});
    cluster
        .send("PATCH", "/api/v1/nodes/n00?fieldManager=meddler", edit)
        .await;
    cluster.until_label("n00", &key, Some("b")).await;
    let summary = "generation 2 has changed 12 nodes: set feature.node.kubernetes.io/tier";
    until("the edit has its Event", async || {
        cluster
            .events("NodesChanged")
            .await
            .iter()
            .any(|it| it["message"] == summary)
    })
    .await;
    cluster.put(&Object::rules("tiers", "[{name: r}]")).await;
    cluster.until_label("n00", &key, None).await;
    leader.idle().await;

    let history = async |master: &Master| {
        let reply = master
            .admin(&["history", "n00", "tier", "-o", "json"])
            .await
            .json();
        let line = |it: &Value| {
            (
                format!("{} {}", it["before"], it["after"]).replace('"', ""),
                it["cause"].as_str().unwrap().to_owned(),
            )
        };
        reply["changes"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect::<(Vec<_>, Vec<_>)>()
    };
    let (changes, causes) = history(&leader).await;
    assert_eq!(changes, ["null a", "a b", "b c", "c b", "b null"]);
    let rule = |generation| format!("rule \"r\" (tiers, generation {generation})");
    let removal = format!("no longer given by {}", rule(3));
    assert_eq!(
        causes,
        [
            rule(1),
            rule(2),
            "field manager \"meddler\"".into(),
            rule(2),
            removal.clone()
        ]
    );
    assert!(
        leader
            .admin(&["explain", "n00", "tier"])
            .await
            .ok()
            .contains(&removal)
    );
    leader.process.until_logged("tier: a -> b, rule").await;
    leader.admin(&["history", "n0O"]).await.fails(1, &["n00"]);

    leader.process.terminate();
    leader.process.exit_code().await;
    standby.until_metric("leader", 1).await;
    standby.idle().await;
    assert_eq!(history(&standby).await.0, changes);
}

#[tokio::test]
async fn a_rule_reads_the_nodes_own_labels_and_cannot_feed_itself() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    RawWorker::new(&cluster, &master, "n")
        .await
        .report(&[])
        .await;
    let rule = |gives: &str, reads: &str, op| json!({"name": gives, "labels": {gives: "true"}, "matchFeatures": [{"feature": "node.label", "matchExpressions": {reads: {"op": op}}}]});
    let rules = [
        rule("a.io/in-pool", "a.io/pool", "Exists"),
        rule("a.io/not", "a.io/not", "DoesNotExist"),
        rule("a.io/pool", "a.io/pool", "Exists"),
        rule("a.io/last", "a.io/pool", "Exists"),
    ];
    cluster
        .put(&Object::rules("own", &json!(rules[..2]).to_string()))
        .await;
    cluster.until_label("n", "a.io/not", Some("true")).await;
    let forged = "{labels: {a.io/forger: here}, features: {attributes: {node.label: {elements: {a.io/pool: x}}}}}";
    cluster
        .put(&Object::features("default", "forged", "n", forged))
        .await;
    cluster.until_label("n", "a.io/forger", Some("here")).await;
    for (pool, expected) in [
        (json!("x"), Some("true")),
        (Value::Null, None),
        (json!("x"), Some("true")),
    ] {
        cluster
            .patch_node("n", json!({"metadata": {"labels": {"a.io/pool": pool}}}))
            .await;
        cluster.until_label("n", "a.io/in-pool", expected).await;
    }
    assert!(
        master
            .admin(&["explain", "n", "a.io/in-pool"])
            .await
            .ok()
            .contains("applied")
    );

    // Overwriting the label would take it out of the set, so the third rule leaves it alone.
    cluster
        .put(&Object::rules("own", &json!(rules).to_string()))
        .await;
    cluster.until_label("n", "a.io/last", Some("true")).await;
    master.idle().await;
    let labels = cluster.labels("n").await;
    assert_eq!(
        [&labels["a.io/pool"], &labels["a.io/in-pool"]],
        ["x", "true"]
    );
    let history = master
        .admin(&["history", "n", "a.io/not", "-o", "json"])
        .await
        .json();
    assert_eq!(history["changes"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn the_startup_taint_waits_for_its_selector() {
    let cluster = Cluster::acquire().await;
    let selector = format!("--startup-selector={}=true", feature("fit"));
    let master = Master::start(&cluster, &["--startup-taint=a.io/starting", &selector]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    cluster
        .patch_node(
            "n",
            json!({"spec": {"taints": [{"key": "a.io/starting", "effect": "NoSchedule"}]}}),
        )
        .await;
    let is_tainted = async || {
        cluster.node("n").await["spec"]
            .to_string()
            .contains("a.io/starting")
    };
    worker.report(&[("fit", "false")]).await;
    master
        .until_prints(
            &["node", "n"],
            "they must match feature.node.kubernetes.io/fit=true",
        )
        .await;
    master.idle().await;
    assert!(is_tainted().await);
    worker.report(&[("fit", "true")]).await;
    until("the taint has gone", async || !is_tainted().await).await;
}

#[tokio::test]
async fn plan_previews_a_master_config() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    RawWorker::new(&cluster, &master, "n")
        .await
        .report(&[("a.io/x", "1"), ("b.io/x", "1")])
        .await;
    cluster.until_label("n", "a.io/x", Some("1")).await;
    let plan = async |config| {
        master
            .admin(&[
                "plan",
                "-o",
                "json",
                "--master-config",
                &cluster.file("master.yaml", config),
            ])
            .await
    };
    let changes = plan("denyLabelNs: [a.io]").await.json()["changes"].take();
    assert_eq!(
        json!([changes[0]["action"], changes[0]["key"], changes[1]]),
        json!(["remove", "a.io/x", null])
    );
    assert_eq!(plan("{}").await.json()["changes"], json!([]));
    plan("denyLabelsNs: [a.io]")
        .await
        .fails(1, &["master.yaml:1", "denyLabelNs"]);
    assert_eq!(cluster.labels("n").await["a.io/x"], "1");
}

#[tokio::test]
async fn check_passes_the_examples_and_names_the_line_of_each_kind_of_mistake() {
    let examples = [
        "config/master.yaml",
        "config/worker.yaml",
        "config/nvidia.yaml",
        "config/topology.yaml",
        "deploy/helm/nodemark/values.yaml",
        "tests/e2e/manifests/customized.yaml",
        "tests/e2e/manifests/everything.yaml",
    ];
    run(nodemark(&["check"])
        .args(examples)
        .current_dir(crate::support::ROOT))
    .await
    .ok();

    let rule = |rule| {
        format!(
            "apiVersion: nfd.k8s-sigs.io/v1alpha1\nkind: NodeFeatureRule\nmetadata: {{name: a}}\nspec:\n  rules: [{rule}]"
        )
    };
    for (text, expected) in [
        (rule("{name: r, lables: {a: b}}"), ["file:5", "labels"]),
        (
            rule("{name: r, matchFeatures: [{feature: cpu.cpuidd}]}"),
            ["file:5", "cpu.cpuid"],
        ),
        (
            rule("{name: r, labels: {a: no spaces}, matchFeatures: [{feature: fake.flag}]}"),
            ["file:5", "the value must be"],
        ),
        (
            rule("{name: r}").replace("Rule", "Rules"),
            ["file:1", "NodeFeatureRule?"],
        ),
        (
            rule("{name: r, matchFeatures: [{feature: cpu.cpuid, matchName: {op: Is}}]}")
                .replace("Rule", "Group")
                .replace("rules", "featureGroupRules"),
            ["file:5", "Is"],
        ),
        (
            "enableTaints: true\nmaxRemovals: all".into(),
            ["file:2", "maxRemovals"],
        ),
        (
            "core:\n  sleepIntervall: 1s".into(),
            ["file:2", "sleepInterval"],
        ),
        (
            "version: v1\nflags: {migStrategy: both}".into(),
            ["file:2", "mixed"],
        ),
        ("a=1\nb=no spaces".into(), ["file:2", "cannot be a label"]),
        (
            "- name: r\n  matchFeature: []".into(),
            ["file:2", "matchFeatures"],
        ),
        (
            "apiVersion: nfd.k8s-sigs.io/v1alpha1\nkind: NodeFeature\nspec: {labels: {a b: c}}"
                .into(),
            ["file:1", "label a b is dropped"],
        ),
        ("colour: red".into(), ["file", "--kind"]),
    ] {
        assert_check_finds(&text, expected).await;
    }
}

#[tokio::test]
async fn check_names_the_line_of_each_kind_of_mistake_in_the_charts_values() {
    for (text, expected) in [
        (
            "shadow: true\nmaster:\n  config: {enableTaints: often}",
            ["file:3", "enableTaints"],
        ),
        (
            "nvidia:\n  namedConfigs: {a: {flags: {drra: true}}}",
            ["namedConfigs.a", "drra"],
        ),
        (
            "shadow: true\nmaster: {replica: 2}",
            ["file:2", "master.replicas"],
        ),
        ("shadow: true\nmaxQps: '10'", ["file:2", "must be integer"]),
        (
            "shadow: true\nmaster: {grpcPort: 70000}",
            ["file:2", "at most 65535"],
        ),
        ("shadow: true\nlogLevel: loud", ["file:2", "debug"]),
        (
            "shadow: true\nimage: {digest: latest}",
            ["file:2", "sha256"],
        ),
        (
            "shadow: true\nimagePullSecrets: [{nam: a}]",
            ["file:2", "imagePullSecrets[0].name"],
        ),
        (
            "shadow: true\nmaster: {replicas: null}",
            ["file:2", "needs a value"],
        ),
        (
            "shadow: true\nmaster: {livenessProbe: {periodSecond: 5}}",
            ["file:2", "periodSeconds"],
        ),
        (
            "shadow: true\nimage: {repository: 'a/b:v1'}",
            ["file:2", "must not match"],
        ),
        (
            "shadow: true\nmaster: {config: {noPublish: 'true'}}",
            ["file:2", "must be boolean"],
        ),
    ] {
        assert_check_finds(text, expected).await;
    }
}

#[tokio::test]
async fn check_passes_a_valid_config_that_nvidias_plugin_reads_differently_and_says_so() {
    let config = "{sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2, rename: half}]}}}";
    for text in [
        config.into(),
        format!("nvidia: {{namedConfigs: {{a: {config}}}}}"),
    ] {
        let output = check(&text).await;
        assert!(
            output.code == 0 && output.stdout.contains("note: "),
            "{text}: {output:?}"
        );
    }
    let ignored = "flags: {dra: true, labelsOnly: true}";
    assert_check_finds(ignored, ["file", "flags.dra is ignored"]).await;
}

/// Runs `nodemark check` on a file that has `text`.
async fn check(text: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), text).unwrap();
    run(nodemark(&["check", "file"]).current_dir(folder.path())).await
}

async fn assert_check_finds(text: &str, expected: [&str; 2]) {
    let output = check(text).await;
    assert!(
        output.code == 1 && expected.iter().all(|it| output.stdout.contains(it)),
        "{text}: {output:?}"
    );
}
