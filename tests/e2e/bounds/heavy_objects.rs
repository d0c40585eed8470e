//! Promise: no object, however it is made, stops labelling, probes, the Lease or `pause`.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    Cluster, LEASE, Master, Object, RawWorker, feature, until, until_equal, until_within,
};

const MEMORY_CAP: u64 = 256 << 20;
const RUNAWAY: &str = "{{ range 2000000000 }}{{ end }}";

fn numbered(count: usize, fields: impl Fn(usize) -> Value) -> Value {
    let rule = |number| {
        let mut rule = fields(number);
        rule["name"] = format!("r{number}").into();
        rule
    };
    (0..count).map(rule).collect()
}

fn rendering(template: &str) -> Value {
    json!({"varsTemplate": template, "matchAny": [{"matchFeatures": []}]})
}

fn one_label_rules(count: usize) -> Value {
    numbered(count, |it| json!({"labels": {format!("l{it}"): "x"}}))
}

fn rule_object(name: &str, rules: Value) -> Object {
    let mut object = Object::rules(name, "[]");
    object.0["spec"]["rules"] = rules;
    object
}

fn group(name: &str, rules: Value) -> Object {
    let mut object = Object::group("default", name, "[]");
    object.0["spec"]["featureGroupRules"] = rules;
    object
}

/// One rule with `count` regular expressions that are short as written and large once compiled.
fn regexes(count: usize) -> Value {
    let patterns: Vec<_> = (0..count).map(|it| format!(r"\pL{{50}}{it}")).collect();
    let term = json!({"feature": "a.b", "matchName": {"op": "InRegexp", "value": patterns}});
    numbered(1, |_| json!({"matchFeatures": [term]}))
}

/// Objects that are over their budget, each with a part of the reason.
fn heavy_objects() -> Vec<(Object, &'static str)> {
    let large_var = |it| format!("v{it}={{{{ repeat 900000 `x` }}}}");
    let vars = numbered(400, |it| rendering(&large_var(it)));
    let runaway = numbered(200, |_| rendering(RUNAWAY));
    let pattern = format!("(?i){}", r"[ -\x{10FFFF}]{0}".repeat(900));
    let term = json!({"feature": "a.b", "matchName": {"op": "InRegexp", "value": [pattern]}});
    let case_folding = numbered(1, |_| json!({"matchFeatures": [term]}));
    vec![
        (group("case-folding", case_folding), "compiles to"),
        (group("regex-group", regexes(450)), "compiles to"),
        (rule_object("regexes", regexes(450)), "compiles to"),
        (group("vars-group", vars.clone()), "gives a node more"),
        (rule_object("vars", vars), "gives a node more"),
        (rule_object("many", one_label_rules(20_000)), "5000 rules"),
        (group("runaway-one", runaway.clone()), "steps"),
        (group("runaway-two", runaway.clone()), "steps"),
        (rule_object("runaway", runaway), "steps"),
    ]
}

/// The messages of the `RuleError` Events about `object`.
async fn rule_errors(cluster: &Cluster, object: &Object) -> Vec<String> {
    let uid = cluster.get(&object.path()).await["metadata"]["uid"].take();
    let events = cluster.events("RuleError").await.into_iter();
    let own = events.filter(|event| event["involvedObject"]["uid"] == uid);
    own.map(|event| event["message"].to_string()).collect()
}

async fn until_refused(cluster: &Cluster, object: &Object, reason: &str) {
    until(&format!("{} is refused", object.path()), async || {
        !rule_errors(cluster, object).await.is_empty()
    })
    .await;
    let errors = rule_errors(cluster, object).await;
    let is_expected = |it: &String| it.contains("the object is refused") && it.contains(reason);
    assert!(errors.len() == 1 && is_expected(&errors[0]), "{errors:?}");
}

/// Checks that `pause` returns, a report becomes a label, probes pass and the Lease is renewed.
async fn assert_works(cluster: &Cluster, master: &Master, worker: &mut RawWorker, step: &str) {
    let before = cluster.get(LEASE).await["spec"].take();
    worker.report(&[("step", step)]).await;
    master.admin(&["pause"]).await.ok();
    assert_eq!(master.http("/readyz").await.0, 200);
    master.admin(&["resume"]).await.ok();
    (cluster.until_label("n0", &feature("step"), Some(step))).await;
    until("the Lease is renewed", async || {
        let now = cluster.get(LEASE).await["spec"].take();
        assert_eq!(now["acquireTime"], before["acquireTime"]);
        now["renewTime"] != before["renewTime"]
    })
    .await;
}

async fn add_workers(cluster: &Cluster, master: &Master) -> Vec<RawWorker> {
    let mut workers = Vec::new();
    for name in ["n0", "n1", "n2"] {
        let mut worker = RawWorker::new(cluster, master, name).await;
        worker.report(&[]).await;
        workers.push(worker);
    }
    workers
}

async fn start_capped(cluster: &Cluster) -> Master {
    let master = Master::start(cluster, &[]).await;
    let process = &master.process;
    process.cap_memory(MEMORY_CAP - process.peak_memory());
    master
}

#[tokio::test]
async fn each_heavy_object_in_turn_is_refused_and_the_master_goes_on() {
    let cluster = Cluster::acquire().await;
    let master = start_capped(&cluster).await;
    let mut workers = add_workers(&cluster, &master).await;
    for (step, (object, reason)) in heavy_objects().iter().enumerate() {
        cluster.put(object).await;
        assert_works(&cluster, &master, &mut workers[0], &step.to_string()).await;
        until_refused(&cluster, object, reason).await;
        cluster.remove(object).await;
    }
    assert!(master.process.peak_memory() < MEMORY_CAP);
}

#[tokio::test]
async fn with_all_heavy_objects_at_once_leader_and_standby_go_on() {
    let cluster = Cluster::acquire().await;
    let mut leader = start_capped(&cluster).await;
    let mut workers = add_workers(&cluster, &leader).await;
    let objects = heavy_objects();
    for (object, _) in &objects {
        cluster.put(object).await;
    }
    let light = Object::group("default", "light", "[name: all]");
    cluster.put(&light).await;
    assert_works(&cluster, &leader, &mut workers[0], "first").await;
    for (object, reason) in &objects {
        until_refused(&cluster, object, reason).await;
    }
    until("the light group lists every node", async || {
        cluster.get(&light.path()).await["status"]["nodes"][2]["name"] == "n2"
    })
    .await;
    until_equal("the broken rules", &json!(objects.len()), async || {
        leader.status().await["brokenRules"].take()
    })
    .await;

    // This one finds them all in its first list.
    let standby = start_capped(&cluster).await;
    assert!(leader.process.peak_memory() < MEMORY_CAP);
    leader.process.terminate();
    assert_eq!(leader.process.exit_code().await, Some(0));
    standby.process.until_logged(r#""ready""#).await;
    workers[0].reconnect(standby.channel().await).await;
    assert_works(&cluster, &standby, &mut workers[0], "second").await;
    for (object, reason) in &objects {
        until_refused(&cluster, object, reason).await;
    }
    assert!(standby.process.peak_memory() < MEMORY_CAP);
}

#[tokio::test]
async fn objects_that_each_fit_are_refused_once_they_are_too_much_together() {
    let cluster = Cluster::acquire().await;
    let master = start_capped(&cluster).await;
    let mut workers = add_workers(&cluster, &master).await;
    let (mut rules, mut groups) = (Vec::new(), Vec::new());
    for number in 10..50 {
        rules.push(rule_object(&format!("o{number}"), regexes(2)));
        let mut group = group(&format!("g{number}"), regexes(1));
        group.0["metadata"]["namespace"] = format!("tenant-{}", number % 10).into();
        groups.push(group);
    }
    for object in groups.iter().chain(&rules) {
        cluster.put(object).await;
    }
    for objects in [&groups, &rules] {
        until_refused(&cluster, objects.last().unwrap(), "leave too little").await;
        assert_eq!(rule_errors(&cluster, &objects[0]).await, [""; 0]);
    }
    cluster
        .put(&rule_object("light", one_label_rules(14)))
        .await;
    cluster.until_label("n0", &feature("l13"), Some("x")).await;
    assert_works(&cluster, &master, &mut workers[0], "first").await;
    assert!(master.process.peak_memory() < MEMORY_CAP);
}

#[tokio::test]
async fn a_refused_object_holds_its_labels_and_runs_again_once_there_is_room() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    cluster.add_node("n0").await;
    let with_padding = |name, label: &str, count| {
        let mut rules = numbered(count, |_| json!({}));
        rules[0]["labels"] = json!({label: "x"});
        rule_object(name, rules)
    };
    cluster.put(&with_padding("a", "first", 4000)).await;
    cluster.put(&with_padding("b", "before", 1)).await;
    (cluster.until_label("n0", &feature("before"), Some("x"))).await;

    let grown = with_padding("b", "after", 4000);
    cluster.put(&grown).await;
    until_refused(&cluster, &grown, "leave too little").await;
    master.restart().await;
    master.idle().await;
    let labels = cluster.labels("n0").await;
    assert!(labels.contains_key(&feature("before")) && !labels.contains_key(&feature("after")));

    cluster.remove(&with_padding("a", "first", 1)).await;
    (cluster.until_label("n0", &feature("after"), Some("x"))).await;
    cluster.until_label("n0", &feature("before"), None).await;
}

#[tokio::test]
async fn a_plan_names_the_objects_that_would_be_refused() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let _workers = add_workers(&cluster, &master).await;
    for (object, reason) in heavy_objects() {
        if object.0["kind"] == "NodeFeatureRule" {
            let file = cluster.file("heavy.yaml", &object.0.to_string());
            let plan = master.admin(&["plan", "-f", &file]).await.ok();
            let name = object.0["metadata"]["name"].as_str().unwrap();
            let error = format!("Error: NodeFeatureRule {name}, on 3 nodes");
            assert!(plan.contains(&error) && plan.contains(reason), "{plan}");
        }
    }
}

#[tokio::test]
async fn past_its_share_of_memory_a_namespace_waits_for_room_and_others_go_on() {
    let cluster = Cluster::acquire().await;
    let master = start_capped(&cluster).await;
    let mut workers = add_workers(&cluster, &master).await;
    let lists_every_node =
        async |group: &Object| cluster.get(&group.path()).await["status"]["nodes"][2].is_object();
    let rules = json!([{"name": "x".repeat((1 << 20) - 4096)}]);
    let fitting: Vec<_> = (0..64)
        .map(|number| group(&format!("g{number}"), rules.clone()))
        .collect();
    let extra = group("extra", rules);
    for group in fitting.iter().chain([&extra]) {
        cluster.put(group).await;
    }
    until("a group is refused", async || {
        !cluster.events("InvalidObject").await.is_empty()
    })
    .await;
    let reason = "in its namespace would take more than 64 MiB";
    let [event] = &cluster.events("InvalidObject").await[..] else {
        panic!("more than one group was refused");
    };
    assert_eq!(event["involvedObject"]["name"], "extra");
    assert!(event["message"].to_string().contains(reason), "{event}");
    let status = master.status().await;
    assert!(status["warnings"].to_string().contains(reason), "{status}");

    let elsewhere = Object::group("other", "light", "[name: all]");
    cluster.put(&elsewhere).await;
    until("a group in another namespace is computed", async || {
        lists_every_node(&elsewhere).await
    })
    .await;
    assert_works(&cluster, &master, &mut workers[0], "full").await;
    assert!(!lists_every_node(&extra).await);

    for group in &fitting {
        cluster.remove(group).await;
    }
    until_within(Duration::from_mins(1), "the group has room", async || {
        lists_every_node(&extra).await
    })
    .await;
    assert!(master.process.peak_memory() < MEMORY_CAP);
}
