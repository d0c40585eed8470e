//! Applies seeded random rules to a seeded random fleet, and checks that each plan matches what
//! then happens.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{plan, rules_file};
use crate::support::{Cluster, Master, Object, RawWorker, feature, until_equal, v1};

const SEED: u64 = 8;
const ROUNDS: usize = 10;
const NODES: usize = 8;
const TRACKING: &str = "nfd.node.kubernetes.io/";
const KEYS: [&str; 5] = ["k0", "k1", "a.io/k2", "a.io/k3", "kubernetes.io/k4"];

/// What a Node has: the value for each kind and key.
type NodeItems = BTreeMap<(String, String), String>;

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn pairs(rng: &mut Rng, keys: &[&str], values: &[&str], most: usize) -> BTreeMap<String, String> {
    let pairs = (0..rng.usize(..=most)).map(|_| (pick(rng, keys).into(), pick(rng, values).into()));
    pairs.collect()
}

fn term(rng: &mut Rng) -> Value {
    let test = match rng.u8(..4) {
        0 => json!({"op": "Exists"}),
        1 => json!({"op": "DoesNotExist"}),
        2 => json!({"op": "In", "value": ["1", "x"]}),
        _ => json!({"op": "Gt", "value": ["1"]}),
    };
    match rng.u8(..6) {
        0 => json!({"feature": "rule.matched", "matchExpressions": {"k0": test}}),
        1 => json!({"feature": "v.set", "matchName": {"op": "InRegexp", "value": ["^[ab]"]}}),
        2 => json!({"feature": "v.flaky"}),
        _ => json!({"feature": "v.set", "matchExpressions": {pick(rng, &["a", "b", "c"]): test}}),
    }
}

fn rule(rng: &mut Rng) -> Value {
    let terms = |rng: &mut Rng| (0..rng.usize(..=2)).map(|_| term(rng)).collect::<Vec<_>>();
    let mut rule = json!({
        "name": format!("r{}", rng.u8(..)),
        "labels": pairs(rng, &KEYS, &["1", "2", "@v.set.a"], 3),
        "annotations": pairs(rng, &KEYS, &["1", "2"], 1),
        "extendedResources": pairs(rng, &KEYS, &["1", "1Ki", "@v.set.b"], 1),
        "matchFeatures": terms(rng),
    });
    if rng.bool() {
        let effect = pick(rng, &["NoSchedule", "NoExecute"]);
        rule["taints"] = json!([{"key": pick(rng, &KEYS[1..4]), "value": pick(rng, &["", "1"]), "effect": effect}]);
    }
    if rng.u8(..3) == 0 {
        rule["matchAny"] = json!([{"matchFeatures": terms(rng)}, {"matchFeatures": terms(rng)}]);
    }
    if rng.u8(..3) == 0 {
        rule["labelsTemplate"] = "{{ range .v.set }}t-{{ .Name }}={{ .Value }}\n{{ end }}".into();
    }
    rule
}

/// Creates Nodes that have foreign labels and a worker each. Some report a set as unknown.
async fn fleet(cluster: &Cluster, master: &Master, rng: &mut Rng) -> Vec<RawWorker> {
    let mut workers = Vec::new();
    for index in 0..NODES {
        let name = format!("n{index}");
        let mut worker = RawWorker::new(cluster, master, &name).await;
        let theirs = pairs(rng, &KEYS[2..4], &["1", "theirs"], 1);
        cluster
            .patch_node(&name, json!({"metadata": {"labels": theirs}}))
            .await;
        let labels = RawWorker::attributes(pairs(rng, &KEYS, &["1", "worker"], 2));
        // Several nodes get the same set, as machines of one type do.
        let set = RawWorker::attributes(pairs(
            &mut Rng::with_seed(rng.u64(..4)),
            &["a", "b", "c"],
            &["1", "2", "x"],
            6,
        ));
        let mut report = worker.build_report(&labels, &[("v.set", &set)]);
        if index % 4 == 3 {
            let state = Some(v1::set_reading::State::Unknown("it hangs".into()));
            report
                .sets
                .insert("v.flaky".into(), v1::SetReading { state });
        }
        worker.upload(vec![labels, set]).await.unwrap();
        let answer = worker.send(report).await.unwrap();
        assert_eq!(answer, v1::ack::Result::Accepted(v1::Accepted {}));
        workers.push(worker);
    }
    workers
}

/// What each Node has, read from the API server.
async fn node_items(cluster: &Cluster) -> Vec<NodeItems> {
    let mut nodes = Vec::new();
    for index in 0..NODES {
        let node = cluster.node_state(&format!("n{index}")).await;
        let mut items = NodeItems::new();
        for (kind, part) in [
            ("label", "labels"),
            ("annotation", "annotations"),
            ("resource", "capacity"),
        ] {
            for (key, value) in node[part].as_object().unwrap() {
                items.insert((kind.into(), key.clone()), value.as_str().unwrap().into());
            }
        }
        for taint in node["taints"].as_array().unwrap() {
            let (key, rest) = taint.as_str().unwrap().split_once('=').unwrap();
            let (value, effect) = rest.split_once(':').unwrap();
            items.insert(("taint".into(), format!("{key}:{effect}")), value.into());
        }
        nodes.push(items);
    }
    nodes
}

/// The differences, in the shape of a plan's `changes`.
fn differences(before: &[NodeItems], after: &[NodeItems]) -> BTreeSet<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (index, (before, after)) in before.iter().zip(after).enumerate() {
        for item in before.keys().chain(after.keys()).collect::<BTreeSet<_>>() {
            let (old, new) = (before.get(item), after.get(item));
            if old != new && !item.1.starts_with(TRACKING) && !item.1.starts_with("nodemark.io/") {
                groups
                    .entry((item, old, new))
                    .or_default()
                    .push(format!("n{index}"));
            }
        }
    }
    let mut changes = BTreeSet::new();
    for (((kind, key), before, after), names) in groups {
        let action = before.map_or("add", |_| after.map_or("remove", |_| "change"));
        let nodes = json!({"count": names.len(), "names": names[..names.len().min(5)]});
        let change = json!({"action": action, "kind": kind, "key": key, "before": before, "after": after, "nodes": nodes});
        changes.insert(canonical(&change));
    }
    changes
}

fn canonical(change: &Value) -> String {
    let fields = ["action", "kind", "key", "before", "after"].map(|name| change[name].to_string());
    format!(
        "{} {} {}",
        fields.join(" "),
        change["nodes"]["count"],
        change["nodes"]["names"]
    )
}

/// What the Node's tracking annotations list.
fn owned(node: &NodeItems) -> NodeItems {
    let mut owned = NodeItems::new();
    for (kind, list) in [
        ("label", "feature-labels"),
        ("annotation", "feature-annotations"),
        ("resource", "extended-resources"),
        ("taint", "taints"),
    ] {
        let list = node.get(&("annotation".into(), format!("{TRACKING}{list}")));
        for entry in list.iter().flat_map(|list| list.split(',')) {
            let key = match entry.split_once(':') {
                Some((pair, effect)) => format!("{}:{effect}", pair.split('=').next().unwrap()),
                None if entry.contains('/') => entry.into(),
                None => feature(entry),
            };
            let item = (kind.to_owned(), key);
            owned.insert(item.clone(), node[&item].clone());
        }
    }
    owned
}

/// Asserts that `explain` accounts for all that nodemark owns on the Node, and returns the states
/// that it showed.
async fn assert_accounted_for(master: &Master, name: &str, node: &NodeItems) -> BTreeSet<String> {
    let explanation = master.admin(&["explain", name, "-o", "json"]).await.json();
    let (mut ours, mut states) = (NodeItems::new(), BTreeSet::new());
    for item in explanation["items"].as_array().unwrap() {
        let field = |name: &str| item[name].as_str().unwrap().to_owned();
        let claims = item["claims"].as_array().unwrap().iter();
        let applied: Vec<_> = claims
            .filter(|claim| claim["outcome"] == "applied")
            .collect();
        match field("state").as_str() {
            "set" => assert!(
                applied.len() == 1
                    && applied[0]["source"] == item["source"]
                    && item["value"] == item["wanted"],
                "{item}"
            ),
            "kept" | "foreign" => assert_ne!(field("reason"), "", "{item}"),
            state => assert!(state == "absent" && applied.is_empty(), "{item}"),
        }
        if ["set", "kept"].contains(&field("state").as_str()) {
            ours.insert((field("kind"), field("key")), field("value"));
        }
        states.insert(field("state"));
    }
    assert_eq!(ours, owned(node), "{name}");
    states
}

#[tokio::test]
async fn plans_match_what_is_applied_and_explain_accounts_for_every_owned_key() {
    let (cluster, mut rng) = (Cluster::acquire().await, Rng::with_seed(SEED));
    let master = Master::start(&cluster, &["--enable-taints", "--max-removals=100%"]).await;
    master.admin(&["pause"]).await.ok();
    let _workers = fleet(&cluster, &master, &mut rng).await;
    // Once the master has seen one more Node, its watch has caught up with the labels above.
    cluster.add_node("last").await;
    until_equal("the Nodes", &json!(NODES + 1), async || {
        master.status().await["nodes"].take()
    })
    .await;
    let (mut existing, mut seen) = (BTreeMap::<String, Object>::new(), BTreeSet::new());

    for round in 0..ROUNDS {
        let rules = |rng: &mut Rng| {
            let mut rules = (0..rng.usize(1..4)).map(|_| rule(rng)).collect::<Vec<_>>();
            // This term keeps the rules off Node `last`, which has no features.
            for rule in &mut rules {
                rule["matchFeatures"]
                    .as_array_mut()
                    .unwrap()
                    .push(json!({"feature": "v.set"}));
            }
            json!(rules).to_string()
        };
        let name = format!("o{}", rng.u8(..3));
        let deleted = existing
            .remove(&format!("o{}", rng.u8(..5)))
            .filter(|old| old.0["metadata"]["name"] != *name);
        // Once this marker rule shows in a plan, the master has seen every earlier change.
        let marker = format!(
            "[{{name: r, labels: {{round: '{round}'}}, matchFeatures: [{{feature: v.set}}]}}]"
        );
        let applied = [
            Object::rules(&name, &rules(&mut rng)),
            Object::rules("zz", &marker),
        ];
        existing.insert(name, applied[0].clone());

        let before = node_items(&cluster).await;
        let mut flags = vec!["-f".into(), rules_file(&cluster, &applied)];
        flags.extend(
            deleted
                .iter()
                .map(|old| format!("--delete={}", old.0["metadata"]["name"].as_str().unwrap())),
        );
        let planned = plan(
            &master,
            &flags.iter().map(String::as_str).collect::<Vec<_>>(),
        )
        .await;

        if let Some(old) = &deleted {
            cluster.remove(old).await;
        }
        for object in &applied {
            cluster.put(object).await;
        }
        until_equal("the plan of what waits", &planned, async || {
            plan(&master, &[]).await
        })
        .await;
        master.admin(&["resume"]).await.ok();
        master.idle().await;
        master.admin(&["pause"]).await.ok();

        let after = node_items(&cluster).await;
        let changes = planned["changes"].as_array().unwrap();
        let predicted: BTreeSet<_> = changes.iter().map(canonical).collect();
        assert_eq!(predicted, differences(&before, &after), "round {round}");
        seen.extend(changes.iter().flat_map(|change| {
            ["action", "kind"].map(|name| change[name].as_str().unwrap().to_owned())
        }));
        for index in (round % 2..NODES).step_by(2) {
            seen.extend(assert_accounted_for(&master, &format!("n{index}"), &after[index]).await);
        }
    }
    let all = "absent add annotation change foreign kept label remove resource set taint";
    assert_eq!(
        Vec::from_iter(seen).join(" "),
        all,
        "the seed tries too little"
    );
}
