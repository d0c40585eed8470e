//! `nodemark admin explain` and `nodemark labels --explain`. `plan::random` checks explanations
//! against what is really on Nodes.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Cluster, Host, Master, Object, RawWorker, nodemark, run, until_equal, v1};

const WORKER_CONFIG: &str = "
core: {labelSources: [kernel, custom, local], labelWhiteList: '^[^x]'}
sources:
  custom:
    - {name: mine, labels: {rack: custom}}
    - {name: arm, labels: {arm: 'true'}, matchFeatures: [{feature: system.osrelease, matchExpressions: {ID: alpine}}]}
";

/// Each claim to the one item in `explanation`, as `source=value outcome: reason`.
fn claims(explanation: &Value) -> Vec<String> {
    let claims = explanation["items"][0]["claims"].as_array().unwrap().iter();
    let show = |claim: &Value| {
        let field = |name| claim[name].as_str().unwrap_or_default();
        let line = format!(
            "{}={} {}: {}",
            field("source"),
            field("value"),
            field("outcome"),
            field("reason")
        );
        line.trim_end_matches(": ").to_owned()
    };
    claims.map(show).collect()
}

async fn explain(master: &Master, node: &str, key: &str) -> Value {
    master
        .admin(&["explain", node, key, "-o", "json"])
        .await
        .json()
}

/// Gives a machine labels from each kind of source.
fn write_label_sources(root: &Path) {
    let features_d = |name| format!("{}/{name}", Host::FEATURES_DIR);
    for (path, content) in [
        ("etc/os-release".into(), "ID=debian\n"),
        ("proc/sys/kernel/osrelease".into(), "6.1.0\n"),
        ("worker.yaml".into(), WORKER_CONFIG),
        (features_d("10-old"), "rack=a1\nxenon\n"),
        (features_d("20-new"), "rack=b2\n"),
    ] {
        let path = root.join::<String>(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
}

/// Asserts where the labels of a machine that [`write_label_sources`] has set up come from.
async fn assert_origins(explain: impl AsyncFn(&str) -> Value) {
    let rack = [
        "worker rule \"mine\" (sources.custom)=custom overridden",
        "features.d/10-old=a1 overridden",
        "features.d/20-new=b2 applied",
    ];
    assert_eq!(claims(&explain("rack").await), rack);
    for (key, claim) in [
        ("kernel-version.major", "source kernel=6 applied"),
        (
            "xenon",
            "features.d/10-old= dropped: its name does not match the worker's core.labelWhiteList",
        ),
        (
            "system-os_release.ID",
            "source system= dropped: core.labelSources leaves its source out",
        ),
        (
            "arm",
            r#"worker rule "arm" (sources.custom)= unmatched: system.osrelease ID: expected In ["alpine"], found "debian""#,
        ),
    ] {
        assert_eq!(claims(&explain(key).await), [claim]);
    }
}

#[tokio::test]
async fn labels_explain_works_without_a_cluster() {
    let root = TempDir::new().unwrap();
    write_label_sources(root.path());
    let labels = async |flags: &[&str]| {
        let mut command = nodemark(&[
            "labels",
            "--plugins=none",
            "--host-root=.",
            "--config=worker.yaml",
        ]);
        run(command.args(flags).current_dir(&root)).await
    };
    assert_origins(async |key| labels(&["-o", "json", "--explain", key]).await.json()).await;
    let table = labels(&["--explain"]).await.ok();
    let line = table.lines().find(|line| line.contains("/rack ")).unwrap();
    assert!(
        line.ends_with(
            "features.d/20-new, over worker rule \"mine\" (sources.custom) and features.d/10-old"
        ),
        "{table}"
    );
    labels(&["--explain", "rakc"]).await.fails(
        1,
        &["\"rakc\"", "did you mean feature.node.kubernetes.io/rack?"],
    );
}

#[tokio::test]
async fn explain_shows_the_winning_source_failed_matches_and_foreign_keys() {
    let cluster = Cluster::acquire().await;
    let rules = "[{name: wins, labels: {a.io/zone: '@v.card.zone', b.io/denied: x}},
      {name: big, labels: {a.io/big: 'true'}, matchFeatures: [{feature: v.card, matchExpressions: {ports: {op: Ge, value: ['10']}}}]}]";
    cluster.put(&Object::rules("cards", rules)).await;
    let extra = "{labels: {a.io/zone: object}, features: {attributes: {v.card: {elements: {zone: z1, ports: '8'}}}}}";
    cluster.add_node("node-0").await;
    cluster
        .put(&Object::features("facilities", "extra", "node-0", extra))
        .await;
    let mut master = Master::start(&cluster, &["--deny-label-ns=b.io"]).await;
    let token = cluster.worker_token("node-0").await;
    let mut worker = RawWorker::connect(master.channel().await, "node-0", &token)
        .await
        .unwrap();
    worker
        .report(&[("a.io/zone", "worker"), ("a.io/old", "1")])
        .await;
    cluster.until_label("node-0", "a.io/old", Some("1")).await;
    master.idle().await;

    assert_eq!(
        master.admin(&["explain", "node-0"]).await.ok(),
        r#"KIND   KEY        VALUE  STATE  FROM
label  a.io/old   1      set    worker
label  a.io/zone  z1     set    rule "wins" (cards), over worker and NodeFeature facilities/extra

KIND   NOT SET      WHY
label  a.io/big     rule "big" (cards) unmatched: v.card ports: expected Ge ["10"], found "8"
label  b.io/denied  rule "wins" (cards) dropped: its namespace is in denyLabelNs

Warning: label b.io/denied is dropped: its namespace is in denyLabelNs
"#
    );
    let term = json!({"feature": "v.card", "element": "ports", "expected": "Ge [\"10\"]", "actual": "\"8\""});
    let big = explain(&master, "node-0", "a.io/big").await;
    assert_eq!(big["items"][0]["claims"][0]["terms"], json!([term]));
    master
        .admin(&["explain", "node0"])
        .await
        .fails(1, &["did you mean node-0?"]);
    master
        .admin(&["explain", "node-0", "zome"])
        .await
        .fails(1, &["\"zome\"", "did you mean a.io/zone?"]);

    let state = async |master: &Master, key| {
        let item = &explain(master, "node-0", key).await["items"][0];
        format!(
            "{}: {}",
            item["state"].as_str().unwrap(),
            item["reason"].as_str().unwrap()
        )
    };
    let theirs = "foreign: nodemark does not own it, and so leaves it alone";
    assert_eq!(state(&master, "kubernetes.io/hostname").await, theirs);

    master.admin(&["pause"]).await.ok();
    worker.report(&[]).await;
    let pending_removal = "pending: it is to be removed, since nothing gives it any more";
    assert_eq!(state(&master, "a.io/old").await, pending_removal);

    let mut report = worker.build_report(&RawWorker::attributes([("", ""); 0]), &[]);
    let unknown = Some(v1::set_reading::State::Unknown("it hangs".into()));
    report
        .sets
        .insert("local.label".into(), v1::SetReading { state: unknown });
    worker.send(report).await.unwrap();
    let held = "kept: it stays as it is, since local.label is unknown: it hangs";
    assert_eq!(state(&master, "a.io/old").await, held);

    master.restart().await;
    let silent = "kept: the node is silent, so nothing on it changes".to_owned();
    until_equal("the state", &silent, async || {
        state(&master, "a.io/old").await
    })
    .await;
}

#[tokio::test]
async fn a_worker_reports_label_origins_and_a_changed_origin_patches_no_node() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    write_label_sources(&host.root);
    let mut command = host.command(&master);
    command.args(["--oneshot", "--config"]);
    run(command.arg(host.root.join("worker.yaml"))).await.ok();
    master.idle().await;
    assert_origins(async |key| explain(&master, "n0", key).await).await;

    let audit = cluster.audit().await;
    host.write_features("rack=b2");
    run(&mut command).await.ok();
    master.idle().await;
    let rack = explain(&master, "n0", "rack").await;
    assert_eq!(rack["items"][0]["source"], "features.d/test");
    assert_eq!(audit.nodes().await, [""; 0]);
}
