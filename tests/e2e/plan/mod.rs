//! `nodemark admin plan`.

mod random;

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, Process, RawWorker, until, until_equal, yaml};

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/default/daemonsets";

/// Writes the objects to one YAML file, and returns its path.
fn rules_file(cluster: &Cluster, objects: &[Object]) -> String {
    let documents: Vec<_> = objects.iter().map(|object| object.0.to_string()).collect();
    cluster.file("rules.yaml", &documents.join("\n---\n"))
}

async fn plan(master: &Master, flags: &[&str]) -> Value {
    master
        .admin(&[&["plan", "-o", "json"], flags].concat())
        .await
        .json()
}

/// Creates a DaemonSet. `pod` is YAML for the scheduling fields of its pod spec.
async fn add_daemon_set(cluster: &Cluster, name: &str, pod: &str) {
    let (labels, mut pod) = (json!({"app": name}), yaml(pod));
    pod["containers"] = json!([{"name": "c", "image": "c"}]);
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    cluster
        .send(
            "POST",
            DAEMON_SETS,
            json!({"metadata": {"name": name}, "spec": spec}),
        )
        .await;
}

#[tokio::test]
async fn a_plan_names_the_affected_nodes_and_daemon_sets_and_writes_nothing() {
    let cluster = Cluster::acquire().await;
    let old = "[{name: r, labels: {a.io/gpu: 'true', a.io/memory: '80', a.io/same: x}}]";
    cluster.put(&Object::rules("gpus", old)).await;
    let tracked = json!({"nfd.node.kubernetes.io/feature-labels": "a.io/gpu"});
    let metadata = json!({"name": "mute", "labels": {"a.io/gpu": "true"}, "annotations": tracked});
    cluster
        .send("POST", "/api/v1/nodes", json!({"metadata": metadata}))
        .await;
    for node in ["n0", "n1"] {
        cluster.add_node(node).await;
    }
    let required = |terms: &str| {
        format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{terms}]}}}}}}"
        )
    };
    let big = "{matchExpressions: [{key: a.io/memory, operator: Gt, values: ['50']}]}";
    let named = "{matchFields: [{key: metadata.name, operator: In, values: [n0]}]}";
    for (name, pod) in [
        ("big", required(&format!("{big}, {named}"))),
        ("driver", "nodeSelector: {a.io/gpu: 'true'}".into()),
        (
            "no-gpu",
            required("{matchExpressions: [{key: a.io/gpu, operator: DoesNotExist}]}"),
        ),
        (
            "safe",
            required("{matchExpressions: [{key: a.io/memory, operator: Exists}]}"),
        ),
    ] {
        add_daemon_set(&cluster, name, &pod).await;
    }
    let master = Master::start(&cluster, &["--enable-taints"]).await;
    cluster.until_label("n0", "a.io/same", Some("x")).await;
    master.idle().await;
    master.admin(&["plan", "--exit-code"]).await.ok();

    let audit = cluster.audit().await;
    let new = "[{name: r, labels: {a.io/memory: '40', a.io/same: x}, taints: [{key: a.io/t, effect: NoExecute}]},
      {name: reserved, labels: {kubernetes.io/x: x}},
      {name: unreached, matchFeatures: [{feature: v.set, matchExpressions: {a: {op: Gt, value: [x]}}}]}]";
    let file = rules_file(&cluster, &[Object::rules("gpus", new)]);
    let output = master.admin(&["plan", "--exit-code", "-f", &file]).await;
    let deletion = master
        .admin(&["plan", "--exit-code", "--delete", "gpus"])
        .await;
    cluster.send("DELETE", DAEMON_SETS, Value::Null).await;
    output.fails(1, &["errors", "--exit-code"]);
    assert_eq!(
        output.stdout,
        r#"ACTION  KIND   KEY               VALUE     NODES  SUCH AS
remove  label  a.io/gpu          true      2      n0, n1
change  label  a.io/memory       80 -> 40  2      n0, n1
add     taint  a.io/t:NoExecute            2      n0, n1

Error: rule "reserved" (gpus), on 2 nodes (n0, n1): label kubernetes.io/x is dropped: its namespace is reserved
Error: rule "unreached" (gpus), on no node: v.set, element "a": "x" is not an integer

Warning: DaemonSet default/big selects by a.io/memory, and would leave 1 node (n1)
Warning: DaemonSet default/driver selects by a.io/gpu, and would leave 2 nodes (n0, n1)
Warning: DaemonSet default/no-gpu selects by a.io/gpu, and would leave no node
Warning: taint a.io/t:NoExecute evicts every pod that does not tolerate it from 2 nodes (n0, n1)
Warning: the brake would hold the removal of label a.io/gpu on 1 of these 2 nodes, to keep the pods of DaemonSet default/driver; `nodemark admin approve a.io/gpu` then lets it go
Warning: the brake would hold taint a.io/t:NoExecute on 1 of these 2 nodes, to keep the pods that do not tolerate the taint; `nodemark admin approve a.io/t:NoExecute` then lets it go
Warning: NodeFeatureRule gpus: rule "unreached": no node has the set v.set
Warning: silent, and so left out of this plan: 1 node (mute)

2 of 3 nodes would change.
"#
    );
    deletion.fails(1, &["nodes would change"]);
    assert_eq!(
        deletion.stdout.matches("remove ").count(),
        3,
        "{deletion:?}"
    );

    master.idle().await;
    for resource in ["nodes", "events", "nodefeaturerules"] {
        assert_eq!(audit.requests(resource).await, [""; 0]);
    }
}

#[tokio::test]
async fn bad_input_is_named_and_a_reader_may_plan_a_large_file() {
    let cluster = Cluster::acquire().await;
    cluster.put(&Object::rules("gpu-rules", "[]")).await;
    cluster.add_node("n0").await;
    let master = Master::start(&cluster, &[]).await;
    let unknown = master.admin(&["plan", "--delete", "gpu-rule"]).await;
    unknown.fails(1, &["\"gpu-rule\"", "did you mean gpu-rules?"]);

    let test = |test: &str| format!("[{{name: r, matchFeatures: [{{feature: a.b, {test}}}]}}]");
    for (name, rules, expected_text) in [
        (
            "o",
            test("matchName: {op: Exist}"),
            ["rules.yaml:1", "did you mean Exists?"],
        ),
        (
            "o",
            test("matchExpression: {}"),
            ["rules.yaml:1", "matchExpressions"],
        ),
        ("o", "[{labels: {}}]".into(), ["rules.yaml:1", "name"]),
        ("Not a name", "[]".into(), ["\"Not a name\"", "lower-case"]),
        (
            "gpu-rules",
            "[]".into(),
            ["gpu-rules", "both applied and deleted"],
        ),
    ] {
        let file = rules_file(&cluster, &[Object::rules(name, &rules)]);
        master
            .admin(&["plan", "--delete=gpu-rules", "-f", &file])
            .await
            .fails(1, &expected_text);
    }
    let other = cluster.file("other.yaml", "kind: Namespace");
    master
        .admin(&["plan", "-f", &other])
        .await
        .fails(1, &["no NodeFeatureRule", "other.yaml"]);

    let (name, account) = ("plan-reader", "--serviceaccount=nodemark:plan-reader");
    let role = json!({"metadata": {"name": name}, "rules": [{"apiGroups": ["nodemark.io"], "resources": ["pool"], "verbs": ["get"]}]});
    cluster
        .send(
            "POST",
            "/apis/rbac.authorization.k8s.io/v1/namespaces/nodemark/roles",
            role,
        )
        .await;
    cluster
        .kubectl(&["-n", "nodemark", "create", "serviceaccount", name])
        .await;
    cluster
        .kubectl(&[
            "-n",
            "nodemark",
            "create",
            "rolebinding",
            name,
            "--role",
            name,
            account,
        ])
        .await;
    let reader = "--service-account=plan-reader";
    until("the reader may explain", async || {
        master.admin(&["explain", "n0", reader]).await.code == 0
    })
    .await;
    let padded = |bytes| {
        let mut object = Object::rules(
            "o",
            "[{name: r, taints: [{key: a.io/t, effect: NoSchedule}]}]",
        );
        object.0["spec"]["rules"][0]["vars"] = json!({"padding": "x".repeat(bytes)});
        rules_file(&cluster, &[object])
    };
    let planned = plan(&master, &[reader, "-f", &padded(300 << 10)]).await;
    assert!(
        planned["warnings"][0]
            .as_str()
            .unwrap()
            .contains("--enable-taints"),
        "{planned}"
    );
    master
        .admin(&["plan", "-f", &padded(2 << 20)])
        .await
        .fails(1, &["2 MiB"]);
}

#[tokio::test]
async fn a_slow_plan_delays_no_write_and_ends_when_its_caller_disconnects() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    until_equal("the Nodes", &json!(1), async || {
        master.status().await["nodes"].take()
    })
    .await;

    // Each object runs until it has used up its budget, and together they take many minutes.
    let slow = |number| {
        let rules = "[{name: r, labelsTemplate: '{{ range 4000000 }}{{ end }}'}]";
        let mut object = Object::rules(&format!("slow-{number}"), rules);
        object.0["spec"]["rules"][0]["matchAny"] = json!(vec![json!({"matchFeatures": []}); 3]);
        object
    };
    let file = rules_file(&cluster, &(0..1000).map(slow).collect::<Vec<_>>());
    let idle = master.process.cpu_ticks();
    let mut caller = Process::start(&mut master.admin_command(&["plan", "-f", &file]));
    until("the plan has run for a second", async || {
        master.process.cpu_ticks() > idle + 100
    })
    .await;
    worker.report(&[("a.io/new", "1")]).await;
    cluster.until_label("n0", "a.io/new", Some("1")).await;
    master.admin(&["explain", "n0", "a.io/new"]).await.ok();
    assert!(caller.is_running(), "{}", caller.log());
    caller.kill().await;
    plan(&master, &[]).await;
}
