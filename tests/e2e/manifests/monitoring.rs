//! The alerts and the dashboard.

use std::{collections::BTreeSet, fs, path::PathBuf};

use regex::Regex;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{
    EVERYTHING,
    chart::{CHART, tool},
    find, items, render,
};
use crate::support::{
    Cluster, Host, Master, Object, Process, ROOT, http_get, run, until_equal, yaml,
};

/// The series of a healthy cluster, in promtool's notation, with one sample a minute. The last
/// value of each is repeated to the end of the test.
const HEALTHY: &[(&str, &str)] = &[
    ("master_leader", "1"),
    ("master_rival_master", "0"),
    ("master_held_changes", "0"),
    ("master_rules_unknown", "0"),
    ("master_startup_taint_nodes", "3"),
    ("master_startup_taint_oldest_seconds", "120"),
    ("master_updates_failed", "0"),
    ("master_workers_silent", "0x55 9x5 0"),
    ("master_paused", "0x30 1x30 0"),
    (QUEUE_WAIT_UNDER_A_MINUTE, "0+10"),
    (r#"master_queue_wait_seconds_bucket{le="177.147"}"#, "0+10"),
    (r#"master_queue_wait_seconds_bucket{le="+Inf"}"#, "0+10"),
    ("master_rule_errors_total", "7"),
    ("master_broken_rules", "0x57 1x2 0"),
    ("master_contested_keys", "0x57 4x2 0"),
    ("master_config_error", "0"),
    (EXPIRY, "2000000"),
    ("master_unhealthy_devices", "0"),
    ("master_unhealthy_rdma_ports", "0"),
    ("master_nodes_lacking_hardware", "1x20 0"),
    ("master_cordoned_gpus", "1x30 0"),
    ("master_shadow_differences", "0"),
    // Rollouts that never end, and machines that are away for repair.
    (r#"master_outage_nodes{state="worker-down"}"#, "500"),
    (r#"master_outage_nodes{state="worker-flapping"}"#, "2"),
    (r#"master_outage_nodes{state="worker-missing"}"#, "40"),
    (r#"master_outage_nodes{state="unreachable"}"#, "7"),
    (OLDEST_DOWN, "90"),
    (OLDEST_FLAPPING, "90"),
    (OLDEST_MISSING, "300"),
    (OLDEST_UNREACHABLE, "0+60"),
    ("worker_connected", "1"),
    ("worker_config_error", "0"),
    ("worker_nvidia_config_error", "0"),
    ("worker_dra_error", "0"),
    ("worker_unknown_sets", "0"),
    ("worker_plugin_registered", "1"),
    ("worker_topology_stale", "0"),
];
const QUEUE_WAIT_UNDER_A_MINUTE: &str = r#"master_queue_wait_seconds_bucket{le="59.049"}"#;
const OLDEST_DOWN: &str = r#"master_outage_oldest_seconds{state="worker-down"}"#;
const OLDEST_FLAPPING: &str = r#"master_outage_oldest_seconds{state="worker-flapping"}"#;
const OLDEST_MISSING: &str = r#"master_outage_oldest_seconds{state="worker-missing"}"#;
const OLDEST_UNREACHABLE: &str = r#"master_outage_oldest_seconds{state="unreachable"}"#;
const EXPIRY: &str = "master_certificate_expiry_timestamp_seconds";

/// Each row has an alert, the series that triggers it, that series' values, and the minute by which
/// the alert fires.
#[rustfmt::skip]
const ALERT_CASES: &[(&str, &str, &str, u32)] = &[
    ("NoLeader", "master_leader", "0", 6),
    ("RivalMaster", "master_rival_master", "1", 3),
    ("ChangesHeld", "master_held_changes", "40", 2),
    ("RulesUnknown", "master_rules_unknown", "1", 6),
    ("StartupTaintStuck", "master_startup_taint_oldest_seconds", "0+60", 18),
    ("UpdatesFailing", "master_updates_failed", "2", 11),
    ("WorkersSilent", "master_workers_silent", "1", 16),
    ("Paused", "master_paused", "1", 61),
    ("QueueSlow", QUEUE_WAIT_UNDER_A_MINUTE, "0+1", 20),
    ("RuleErrors", "master_rule_errors_total", "0 1", 10),
    ("RuleBroken", "master_broken_rules", "1", 6),
    ("KeyContested", "master_contested_keys", "4", 6),
    ("MasterConfigError", "master_config_error", "1", 6),
    ("CertificateExpiring", EXPIRY, "500000", 16),
    ("DevicesUnhealthy", "master_unhealthy_devices", "1", 31),
    ("RdmaPortsUnhealthy", "master_unhealthy_rdma_ports", "1", 31),
    ("NodesLackHardware", "master_nodes_lacking_hardware", "1", 31),
    ("GpusCordoned", "master_cordoned_gpus", "1", 1441),
    ("ShadowDiffers", "master_shadow_differences", "1", 16),
    ("WorkersDown", OLDEST_DOWN, "0+60", 13),
    ("WorkersFlapping", OLDEST_FLAPPING, "0+60", 13),
    ("WorkersMissing", OLDEST_MISSING, "0+60", 13),
    ("WorkersDisconnected", "worker_connected", "0", 16),
    ("WorkerConfigError", "worker_config_error", "1", 6),
    ("WorkerConfigError", "worker_nvidia_config_error", "1", 6),
    ("DraFailing", "worker_dra_error", "1", 11),
    ("SourcesUnknown", "worker_unknown_sets", "1", 31),
    ("PluginNotRegistered", "worker_plugin_registered", "0", 11),
    ("TopologyStale", "worker_topology_stale", "1", 16),
];

fn read(file: &str) -> String {
    fs::read_to_string(format!("{CHART}/files/{file}")).unwrap()
}

fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    let pattern = Regex::new(pattern).unwrap();
    (pattern.captures_iter(text).map(|it| it[1].into())).collect()
}

async fn promtool(arguments: &[&str], input: &Value) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("input.json");
    fs::write(&file, input.to_string()).unwrap();
    run(tool("promtool", arguments).arg(file)).await.ok();
}

/// Builds a promtool test in which `faulty` replaces the healthy series of its name, and exactly
/// `alerts` fire at `minute`.
fn promtool_test(faulty: (&str, &str), minute: u32, alerts: &[&str]) -> Value {
    let mut series = Vec::new();
    for &(name, healthy) in HEALTHY {
        let (metric, labels) = name.split_once('{').unwrap_or((name, "}"));
        let values = if name == faulty.0 { faulty.1 } else { healthy };
        // Pod `b` is a standby for the master's series, and a healthy worker for the worker's.
        let is_standby = name.starts_with("master_") && name != EXPIRY;
        let other = if is_standby { "0" } else { healthy };
        for (pod, values) in [("a", values), ("b", other)] {
            let name = format!(r#"nodemark_{metric}{{pod="{pod}",{labels}"#);
            series.push(json!({"series": name, "values": format!("{values}x{minute}")}));
        }
    }
    let sample = |name| json!({"labels": format!(r#"{{alertname="Nodemark{name}"}}"#), "value": 1});
    let check = json!({
        "expr": r#"count by (alertname) (ALERTS{alertstate="firing"})"#,
        "eval_time": format!("{minute}m"),
        "exp_samples": alerts.iter().map(sample).collect::<Vec<_>>(),
    });
    json!({"interval": "1m", "input_series": series, "promql_expr_test": [check]})
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn each_alert_fires_only_for_its_own_cause_and_is_documented() {
    let rules = read("alerts.yaml");
    let names = captures(r"alert: Nodemark(\w+)", &rules);
    assert_eq!(names, ALERT_CASES.iter().map(|row| row.0.into()).collect());
    let manual = fs::read_to_string(format!("{ROOT}/docs/alerts.md")).unwrap();
    assert_eq!(names, captures(r"(?m)^\| `Nodemark(\w+)`", &manual));

    let objects = render(&[EVERYTHING]).await;
    let shipped = &find(&objects, "PrometheusRule", "nodemark").unwrap()["spec"];
    assert_eq!(*shipped, yaml(&rules));
    promtool(&["check", "rules", "--lint-fatal"], shipped).await;

    let mut cases = vec![promtool_test(("", ""), 60, &[])];
    for &(alert, series, values, minute) in ALERT_CASES {
        cases.push(promtool_test((series, values), minute, &[alert]));
    }
    let file = format!("{CHART}/files/alerts.yaml");
    let tests = json!({"rule_files": [file], "tests": cases});
    promtool(&["test", "rules"], &tests).await;
}

/// Renders the PrometheusRule with these values under `prometheusRule`, and writes it in `folder` as
/// a rule file. Returns that file and its rules.
async fn render_rules(folder: &TempDir, mut values: Value) -> (PathBuf, Vec<Value>) {
    let file = folder.path().join("rules.json");
    values["enabled"] = true.into();
    let objects = render(&[&format!("--set-json=prometheusRule={values}")]).await;
    let spec = &find(&objects, "PrometheusRule", "nodemark").unwrap()["spec"];
    fs::write(&file, spec.to_string()).unwrap();
    let rules = items(&spec["groups"]).flat_map(|group| items(&group["rules"]));
    (file, rules.cloned().collect())
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn every_alert_takes_a_runbook_link_and_a_threshold() {
    // No case reaches these thresholds. A certificate's is the least time that it may have left.
    let cases: Vec<_> = (ALERT_CASES.iter())
        .filter(|row| row.0 != "NoLeader")
        .collect();
    let out_of_reach = cases.iter().map(|row| {
        let threshold = if row.1 == EXPIRY { 1 } else { 1_000_000 };
        (
            format!("Nodemark{}", row.0),
            json!({"threshold": threshold}),
        )
    });
    let url = "https://example.com/{alert}";
    let values = json!({"runbookUrl": url, "alerts": out_of_reach.collect::<Value>()});
    let folder = TempDir::new().unwrap();
    let (file, rules) = render_rules(&folder, values).await;
    for rule in rules {
        let link = url.replace("{alert}", rule["alert"].as_str().unwrap());
        assert_eq!(rule["annotations"]["runbook_url"], link);
    }
    let quiet = cases
        .iter()
        .map(|row| promtool_test((row.1, row.2), row.3, &[]));
    let tests = json!({"rule_files": [file], "tests": quiet.collect::<Value>()});
    promtool(&["test", "rules"], &tests).await;

    let alerts = json!({
        "NodemarkWorkersSilent": {"threshold": 20, "for": "1m", "labels": {"severity": "critical"}},
        "NodemarkWorkersDisconnected": {"threshold": 0.5},
        "NodemarkNoLeader": {"enabled": false},
    });
    let values = json!({"alertLabels": {"team": "gpu"}, "alerts": alerts});
    let (file, rules) = render_rules(&folder, values).await;
    let silent = rules
        .iter()
        .find(|it| it["alert"] == "NodemarkWorkersSilent");
    assert_eq!(
        silent.unwrap()["labels"],
        json!({"severity": "critical", "team": "gpu"})
    );
    let tests = [
        promtool_test(("master_workers_silent", "20"), 2, &[]),
        promtool_test(("master_workers_silent", "21"), 2, &["WorkersSilent"]),
        promtool_test(("worker_connected", "0"), 16, &["WorkersDisconnected"]),
        promtool_test(("master_leader", "0"), 6, &[]),
    ];
    promtool(
        &["test", "rules"],
        &json!({"rule_files": [file], "tests": tests}),
    )
    .await;
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_dashboards_queries_parse() {
    let objects = render(&[EVERYTHING]).await;
    let shipped = &find(&objects, "ConfigMap", "nodemark-dashboard").unwrap()["data"];
    let dashboard: Value =
        serde_json::from_str(shipped["nodemark.json"].as_str().unwrap()).unwrap();
    let rules: Vec<_> = items(&dashboard["panels"])
        .flat_map(|panel| items(&panel["targets"]))
        .map(|target| {
            target["expr"]
                .as_str()
                .unwrap()
                .replace("$__rate_interval", "5m")
        })
        .enumerate()
        .map(|(index, query)| json!({"record": format!("query{index}"), "expr": query}))
        .collect();
    assert!(!rules.is_empty());
    let groups = json!({"groups": [{"name": "dashboard", "rules": rules}]});
    promtool(&["check", "rules"], &groups).await;
}

#[tokio::test]
async fn every_metric_of_the_alerts_and_the_dashboard_is_served() {
    let used = read("alerts.yaml") + &read("dashboard.json");
    let mut used = captures(r"\b(nodemark_\w+)", &used);
    assert!(used.len() > 30);
    // This one needs a GPU, and the tests of their health read it.
    assert!(used.remove("nodemark_worker_gpu_xids_total"));

    // A metric with labels is served only after its first event, so this causes one of each.
    let cluster = Cluster::acquire().await;
    let denied = "[{name: r, labels: {node-role.kubernetes.io/denied: x}}]";
    cluster.put(&Object::rules("denied", denied)).await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.write("dev/vdb", "");
    host.write("dev/disk/by-id/other", "");
    let link = host.root.join("dev/disk/by-id/virtio-vol-aaaaa");
    std::os::unix::fs::symlink("../../vdb", link).unwrap();
    let flags = ["--plugins=volumes", "--http-listen=127.0.0.1:0"];
    let worker = Process::start(host.command(&master).args(flags));
    let port = worker.port("--http-listen").await;
    let with_worker_token = ["status", "--token-file", &host.token_file];
    assert_eq!(master.admin(&with_worker_token).await.code, 1);

    until_equal("no metric is missing", &Vec::new(), async || {
        let pages = master.http("/metrics").await.1 + &http_get(port, "/metrics").await.1;
        let served = captures(r"(?m)^(\w+)", &pages);
        used.difference(&served).cloned().collect::<Vec<_>>()
    })
    .await;
}
