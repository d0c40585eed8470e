//! A broken rule or object harms no other, and is reported in one Event on that object.

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, ROOT, until, yaml};

const NODES: [&str; 2] = ["n0", "n1"];

/// The longest valid label namespace. 1,100 keys in it do not fit in a Node's annotations.
fn longest_namespace() -> String {
    "a.".repeat(126) + "a"
}

/// Creates Nodes whose features differ, so that the same broken rule gives a different error on
/// each.
async fn fleet(cluster: &Cluster) {
    for node in NODES {
        cluster.add_node(node).await;
        let spec = format!("features: {{attributes: {{v.card: {{elements: {{id: {node}}}}}}}}}");
        cluster
            .put(&Object::features("default", node, node, &spec))
            .await;
    }
}

/// Waits until the master has sent its pending Events, and returns them all as `KIND NAME:
/// MESSAGE`.
async fn master_events(cluster: &Cluster, master: &Master) -> Vec<String> {
    master.idle().await;
    // Events are sent in order, so the Event about this marker object comes last.
    let name = format!("last-{}", fastrand::u32(..));
    let last = Object::group("default", &name, "[{name: r, varsTemplate: '{{'}]");
    cluster.put(&last).await;
    let mut lines = Vec::new();
    until("the Events are sent", async || {
        let path = "/api/v1/events?fieldSelector=source%3Dnodemark-master";
        let events = cluster.get(path).await;
        let line = |event: &Value| {
            let (object, message) = (&event["involvedObject"], &event["message"]);
            let [kind, name, message] =
                [&object["kind"], &object["name"], message].map(|text| text.as_str().unwrap());
            format!("{kind} {name}: {message}")
        };
        lines = events["items"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect();
        lines.iter().any(|line| line.contains(&name))
    })
    .await;
    lines.retain(|line| !line.starts_with("NodeFeatureGroup last-"));
    lines
}

/// Asserts that for each expected prefix exactly one line has that prefix and its cause, and that
/// there are no other lines.
#[track_caller]
fn assert_one_event_each(lines: &[String], expected: &[(String, &str)]) {
    for (prefix, cause) in expected {
        let is_it = |line: &&String| line.starts_with(prefix) && line.contains(cause);
        let count = lines.iter().filter(is_it).count();
        assert_eq!(count, 1, "{prefix} … {cause}: {lines:#?}");
    }
    assert_eq!(lines.len(), expected.len(), "{lines:#?}");
}

#[tokio::test]
async fn a_broken_rule_harms_no_other_and_gets_one_event_that_names_it_and_the_cause() {
    let test = |expression| {
        let term = format!("{{feature: v.card, matchExpressions: {{id: {expression}}}}}");
        format!("labels: {{a.io/void: x}}, matchFeatures: [{term}]")
    };
    let print =
        |template: &str| format!("labelsTemplate: '{template}', matchFeatures: [feature: v.card]");
    let flood = format!(
        r#"{{{{ range 1100 }}}}{}/x{{{{ . }}}}=x{{{{ "\n" }}}}{{{{ end }}}}"#,
        longest_namespace()
    );
    let mistakes = [
        ("regex", test("{op: InRegexp, value: ['(']}"), "("),
        ("operands", test("{op: Gt}"), "Gt"),
        ("not a number", test("{op: Gt, value: ['1']}"), "integer"),
        ("syntax", print("{{ range }}"), "labelsTemplate"),
        ("function", print("{{ nonesuch 1 }}"), "nonesuch"),
        ("lacking", print("{{ now }}"), "now"),
        ("no value", print("a.io/void"), "not key=value"),
        ("flood", print(&flood), "too much"),
        ("label", "labels: {'a b': x}".into(), "a b"),
        (
            "lookup",
            "labels: {a.io/void: '@v.card.colour'}".into(),
            "colour",
        ),
        (
            "reserved",
            "annotations: {kubernetes.io/x: x}".into(),
            "reserved",
        ),
        (
            "quantity",
            "extendedResources: {a.io/x: '@v.card.id'}".into(),
            "quantity",
        ),
        (
            "effect",
            "taints: [{key: a.io/x, effect: Never}]".into(),
            "effect",
        ),
    ];
    let mut rules = vec!["{name: first, labels: {a.io/first: x, denied.io/x: x}}".to_owned()];
    rules.extend(
        mistakes
            .iter()
            .map(|(name, fields, _)| format!("{{name: {name}, {fields}}}")),
    );
    rules.push("{name: last, labels: {a.io/last: x}, extendedResources: {a.io/last: '1'}}".into());

    let cluster = Cluster::acquire().await;
    fleet(&cluster).await;
    let mut master =
        Master::start(&cluster, &["--enable-taints", "--deny-label-ns=denied.io"]).await;
    let group = "
- {name: broken, matchFeatures: [{feature: v.card, matchName: {op: Lt, value: ['1']}}]}
- {name: sound}";
    let group = Object::group("vendor", "group", group);
    for object in [
        &Object::rules("mixed", &format!("[{}]", rules.join(", "))),
        &Object::rules("sound", "[{name: r, labels: {a.io/sound: x}}]"),
        &group,
    ] {
        cluster.put(object).await;
    }
    for node in NODES {
        let labels = "{a.io/first: x, a.io/last: x, a.io/sound: x}";
        cluster.until_node_has(node, "labels", labels).await;
        cluster
            .until_node_has(node, "capacity", "a.io/last: '1'")
            .await;
    }
    until("the group lists both nodes", async || {
        cluster.get(&group.path()).await["status"] == yaml("nodes: [name: n0, name: n1]")
    })
    .await;

    let mut expected: Vec<_> = (mistakes.iter())
        .map(|(name, _, cause)| (format!("NodeFeatureRule mixed: rule \"{name}\": "), *cause))
        .collect();
    expected.push((
        "NodeFeatureGroup group: rule \"broken\": ".into(),
        "integer",
    ));
    assert_one_event_each(&master_events(&cluster, &master).await, &expected);
    master.restart().await;
    assert_one_event_each(&master_events(&cluster, &master).await, &expected);
    assert_eq!(master.status().await["failed"], 0);
}

#[tokio::test]
async fn a_node_feature_with_bad_labels_harms_no_other_and_gets_one_event() {
    let cluster = Cluster::acquire().await;
    fleet(&cluster).await;
    let master = Master::start(&cluster, &[]).await;
    let mut flood = Object::features("default", "flood", "n0", "{}");
    let labels = (0..1100).map(|index| (format!("{}/x{index}", longest_namespace()), json!("x")));
    flood.0["spec"]["labels"] = Value::Object(labels.collect());
    let mixed = "labels: {a.io/good: x, a.io/bad: 'a b', a.io/worse: 'a b c'}";
    for object in [flood, Object::features("vendor", "mixed", "n0", mixed)] {
        cluster.put(&object).await;
    }
    cluster.until_node_has("n0", "labels", "a.io/good: x").await;
    let expected = [
        ("NodeFeature flood: ".into(), "too much"),
        (
            "NodeFeature mixed: label a.io/bad ".into(),
            "the value must",
        ),
    ];
    assert_one_event_each(&master_events(&cluster, &master).await, &expected);
}

#[tokio::test]
async fn an_object_that_cannot_be_read_stops_no_watch_and_gets_one_event() {
    let cluster = Cluster::acquire().await;
    fleet(&cluster).await;
    let master = Master::start(&cluster, &[]).await;
    let card = |value| {
        Object::features(
            "default",
            "card",
            "n0",
            &format!("labels: {{a.io/card: {value}}}"),
        )
    };
    cluster.put(&card("x")).await;
    cluster
        .put(&Object::rules("odd", "[{name: r, labels: {a.io/odd: x}}]"))
        .await;
    cluster
        .until_node_has("n0", "labels", "{a.io/card: x, a.io/odd: x}")
        .await;
    cluster.until_node_has("n1", "labels", "a.io/odd: x").await;

    // Only a CRD that is laxer than ours lets such objects in.
    let lax = "
name: v1alpha1
served: true
storage: true
schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}";
    let unreadable = [
        ("nodefeatures", card("[x]")),
        (
            "nodefeaturerules",
            Object::rules("odd", "[{name: r, labels: 7}]"),
        ),
    ];
    for (plural, object) in &unreadable {
        let definition = format!(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{plural}.nfd.k8s-sigs.io"
        );
        let patch = json!({"spec": {"versions": [yaml(lax)]}});
        cluster.send("PATCH", &definition, patch).await;
        until("the lax schema is in force", async || {
            let mut probe = object.0.clone();
            probe["metadata"]["name"] = "probe".into();
            let dry_run = object.collection() + "?dryRun=All";
            cluster.request("POST", &dry_run, &probe).await.0 == 201
        })
        .await;
        cluster.put(object).await;
    }
    let valid = Object::rules("sound", "[{name: r, labels: {a.io/sound: x}}]");
    cluster.put(&valid).await;
    cluster.until_label("n1", "a.io/sound", Some("x")).await;
    until("the master has seen the NodeFeature", async || {
        master.node("n0").await["warnings"]
            .to_string()
            .contains("default/card")
    })
    .await;
    let warnings = master.idle().await["warnings"].to_string();
    assert!(warnings.contains("odd cannot be read"), "{warnings}");
    cluster
        .until_node_has("n1", "labels", "{a.io/odd: x, a.io/sound: x}")
        .await;
    let kept = "{a.io/card: x, a.io/odd: x, a.io/sound: x}";
    cluster.until_node_has("n0", "labels", kept).await;
    let expected = [
        (
            "NodeFeature card: the object cannot be read".into(),
            "a string",
        ),
        (
            "NodeFeatureRule odd: the object cannot be read".into(),
            "a map",
        ),
    ];
    assert_one_event_each(&master_events(&cluster, &master).await, &expected);
    let crds = format!("{ROOT}/deploy/crds");
    cluster.kubectl(&["apply", "-k", &crds]).await;
}
