//! The values that change how the pods run.

use std::fs;

use regex::Regex;
use serde_json::{Value, json};

use super::{
    CUSTOMIZED, EVERYTHING, OPENSHIFT, OPERATOR, chart::CHART, find, items, on_host, pod, render,
};
use crate::support::{ROOT, yaml};

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn each_value_reaches_its_field_and_leaves_the_other_defaults() {
    let objects = render(&[EVERYTHING, OPERATOR, OPENSHIFT, CUSTOMIZED]).await;
    // By kind and name, and then by JSON pointer. POD stands for the pod's spec, and MAIN for its
    // container.
    let expected = yaml(
        "
Deployment/nodemark-master:
  /metadata/annotations: {example.com/of: deployment}
  /spec/revisionHistoryLimit: 0
  /spec/strategy/rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  POD/hostNetwork: true
  POD/dnsPolicy: Default
  POD/dnsConfig/options/0/name: ndots
  POD/securityContext: {fsGroup: 1000680000}
  POD/initContainers/0/name: first
  POD/volumes/2/name: own
  MAIN/volumeMounts/2/mountPath: /own
  MAIN/env/5/name: HOST_IP
  MAIN/args/2: --listen=:7443
  MAIN/ports/0/containerPort: 7443
  MAIN/livenessProbe/failureThreshold: 9
  MAIN/livenessProbe/periodSeconds: 20
  MAIN/securityContext/runAsUser: 1000680000
  MAIN/securityContext/readOnlyRootFilesystem: false
  MAIN/securityContext/capabilities: {drop: [ALL]}
DaemonSet/nodemark-worker:
  /metadata/annotations: {example.com/of: daemonset}
  /spec/updateStrategy: {type: OnDelete}
  POD/dnsPolicy: ClusterFirstWithHostNet
  MAIN/readinessProbe/initialDelaySeconds: 3
  MAIN/securityContext:
    {runAsUser: 0, privileged: true, readOnlyRootFilesystem: true, seLinuxOptions: {type: own_t}}
DaemonSet/nodemark-nvml-helper: {/spec/updateStrategy: {type: OnDelete}, POD/hostNetwork: true}
DaemonSet/nodemark-mps: {POD/hostNetwork: true}
Job/nodemark-prune: {POD/hostNetwork: true, MAIN/securityContext/runAsUser: 1000680000}
ServiceAccount/nodemark-master: {/metadata/annotations: {example.com/of: master}}
ServiceAccount/nodemark-worker: {/metadata/annotations: {example.com/of: worker}}
SecurityContextConstraints/nodemark-worker:
  /allowHostNetwork: true
  /allowHostPorts: true
  /allowedCapabilities: [NET_ADMIN]
  /volumes: [configMap, downwardAPI, emptyDir, hostPath, projected, secret, nfs]
RoleBinding/nodemark-master-host-network: {/subjects/0/name: nodemark-master}",
    );
    for (title, fields) in expected.as_object().unwrap() {
        let (kind, name) = title.split_once('/').unwrap();
        let object = find(&objects, kind, name).expect(title);
        for (pointer, value) in fields.as_object().unwrap() {
            let pointer = pointer.replace("MAIN", "POD/containers/0");
            let pointer = pointer.replace("POD", "/spec/template/spec");
            assert_eq!(object.pointer(&pointer), Some(value), "{title} {pointer}");
        }
    }

    for object in &objects {
        let template = object.pointer("/spec/template/metadata");
        for metadata in template.into_iter().chain([&object["metadata"]]) {
            assert_eq!(metadata["labels"]["cost-center"], "42", "{object}");
            assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "nodemark");
        }
        // A workload's selector cannot be changed, so a common label must stay out of it.
        assert!(!object["spec"]["selector"].to_string().contains("team"));
    }
    let master = find(&objects, "Deployment", "nodemark-master").unwrap();
    let team = &master["spec"]["template"]["metadata"]["labels"]["team"];
    assert_eq!(team, "a", "podLabels come after commonLabels");
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn host_mounts_are_recursively_read_only_wherever_kubernetes_allows_it() {
    let read_only_host_mounts = async |values: &[&str]| {
        let mut found = Vec::new();
        for object in render(values).await {
            let pod = &object["spec"]["template"]["spec"];
            let is_of_host = |mount: &Value| {
                items(&pod["volumes"])
                    .any(|it| it["name"] == mount["name"] && it["hostPath"].is_object())
            };
            let mounts = items(&pod["containers"][0]["volumeMounts"]);
            found.extend(
                mounts
                    .filter(|it| it["readOnly"] == true && is_of_host(it))
                    .cloned(),
            );
        }
        assert!(found.len() > 3);
        found
    };
    let no_gpus = "--set=worker.plugins={volumes},topology.enabled=true,topology.kubeletConfigUri=file:///etc/k/config";
    for values in [&[no_gpus][..], &[EVERYTHING, OPERATOR]] {
        for mount in read_only_host_mounts(values).await {
            let expected = mount["mountPropagation"].is_null().then_some("IfPossible");
            assert_eq!(mount["recursiveReadOnly"], json!(expected), "{mount}");
        }
    }
    for mount in read_only_host_mounts(&[no_gpus, "--kube-version=1.30.9"]).await {
        assert_eq!(mount["recursiveReadOnly"], Value::Null);
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_kubelet_config_file_is_read_from_the_host() {
    let common = "--set=topology.enabled=true,worker.kubeletDir=/data/kubelet";
    for (plugin, given, expected) in [
        ("volumes", "/etc/k/config", "/etc/k/config"),
        ("nvidia", "/etc/k/config", "/etc/k/config"),
        (
            "volumes",
            "/data/kubelet/a/config",
            "/data/kubelet/a/config",
        ),
        // A path in one of the container's mounts is taken as it is.
        ("nvidia", "/host/etc/k/config", "/etc/k/config"),
        ("volumes", "/var/lib/kubelet/config", "/data/kubelet/config"),
    ] {
        let own =
            format!("--set=worker.plugins={{{plugin}}},topology.kubeletConfigUri=file://{given}");
        let objects = render(&[common, &own]).await;
        let worker = pod(&objects, "DaemonSet", "nodemark-worker");
        let read = on_host(worker, "--kubelet-config-uri=file://");
        assert_eq!(read, Some(expected.into()), "{plugin}: {given}");
    }
}

#[test]
fn the_migration_guide_maps_to_values_that_exist() {
    let guide = fs::read_to_string(format!("{ROOT}/docs/migrating-from-nfd.md")).unwrap();
    let values = yaml(&fs::read_to_string(format!("{CHART}/values.yaml")).unwrap());
    let (_, maps) = guide.split_once("\n## Chart values").unwrap();
    let (maps, _) = maps.split_once("\n## ").unwrap();
    let name = Regex::new(r"`([a-z][\w.]*)(`|: )").unwrap();
    let mut checked = 0;
    for ours in maps.lines().filter_map(|row| row.split('|').nth(2)) {
        for name in name.captures_iter(ours) {
            let mut value = &values;
            // What is inside a config or a map of variables is not the chart's.
            for key in name[1].split('.') {
                value = value.get(key).expect(&name[1]);
                if matches!(key, "config" | "env") {
                    break;
                }
            }
            checked += 1;
        }
    }
    assert!(checked > 40, "{checked}");
}
