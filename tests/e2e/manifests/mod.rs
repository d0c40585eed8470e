//! What the chart renders. `tests/kubelet/install` runs the rendered workloads.

pub mod chart;
mod dra;
mod lifecycle;
mod monitoring;
mod ownership;
mod pods;
mod traffic;

use std::fs;

use chart::{CHART, tool};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Cluster, Output, ROOT, nodemark, run, yaml};

const EVERYTHING: &str = "--values=../../../tests/e2e/manifests/everything.yaml";
const CUSTOMIZED: &str = "--values=../../../tests/e2e/manifests/customized.yaml";
const OPERATOR: &str = "--values=values-gpu-operator.yaml";
const OPENSHIFT: &str = "--values=values-openshift.yaml";
const DRA: &str = "--set=nvidia.dra.enabled=true";
const SHADOW: &str = "--set=shadow=true,pruneOnUninstall=false,fpga.webhook.enabled=false";
/// Sets of values that together take every branch of the templates.
const PROFILES: [&[&str]; 7] = [
    &[],
    &[EVERYTHING, OPERATOR, OPENSHIFT, DRA],
    &[EVERYTHING, OPERATOR, SHADOW, DRA],
    &["--set=worker.plugins={volumes,fpga},maxRemovals=1000000,master.tolerateAllTaints=false"],
    &["--set=nvidia.existingConfigMap=mine,nvidia.mps.enabled=true"],
    &[EVERYTHING, OPERATOR, OPENSHIFT, CUSTOMIZED],
    &[
        "--set=worker.plugins={volumes},worker.customConfigMaps={a},topology.enabled=true,topology.kubeletConfigUri=file:///etc/k/config,master.hostUsers=false,master.updateStrategy.type=Recreate,viewerRole=false",
    ],
];

async fn helm(verb: &str, values: &[&str]) -> Output {
    let fixed = [verb, ".", "--namespace=nodemark", "--kube-version=1.34.2"];
    run(tool("helm", &fixed).args(values).current_dir(CHART)).await
}

async fn render(values: &[&str]) -> Vec<Value> {
    serde_saphyr::from_multiple(&helm("template", values).await.ok()).unwrap()
}

fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> Option<&'a Value> {
    (objects.iter()).find(|it| it["kind"] == kind && it["metadata"]["name"] == name)
}

fn pod<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    &find(objects, kind, name).unwrap()["spec"]["template"]["spec"]
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Where on the host the path is that follows `flag` in the arguments of a pod's container.
fn on_host(pod: &Value, flag: &str) -> Option<PathBuf> {
    let container = &pod["containers"][0];
    let path = items(&container["args"]).find_map(|it| it.as_str()?.strip_prefix(flag))?;
    items(&container["volumeMounts"]).find_map(|mount| {
        let rest = Path::new(path).strip_prefix(mount["mountPath"].as_str()?);
        let volume = items(&pod["volumes"]).find(|it| it["name"] == mount["name"])?;
        Some(Path::new(volume["hostPath"]["path"].as_str()?).join(rest.ok()?))
    })
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_kustomize_base_is_what_the_chart_renders() {
    let script = format!("{ROOT}/scripts/manifests");
    run(&mut tool(&script, &["--check"])).await.ok();

    let base = format!("{ROOT}/deploy/base");
    let base = run(&mut tool("kubectl", &["kustomize", &base])).await.ok();
    let mut base: Vec<Value> = serde_saphyr::from_multiple(&base).unwrap();
    let policy = fs::read_to_string(format!("{ROOT}/deploy/deletion-policy.yaml")).unwrap();
    base.extend(serde_saphyr::from_multiple::<Value>(&policy).unwrap());
    let rendered = render(&[]).await;
    assert_eq!(base.len(), rendered.len());
    for object in &rendered {
        assert!(base.contains(object), "the base lacks {object}");
    }
}

#[test]
fn the_chart_has_the_crates_version() {
    let chart = yaml(&fs::read_to_string(format!("{CHART}/Chart.yaml")).unwrap());
    assert_eq!(chart["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(chart["appVersion"], env!("CARGO_PKG_VERSION"));
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn every_profile_lints_renders_the_same_each_time_and_passes_the_api_server() {
    let cluster = Cluster::acquire().await;
    for values in PROFILES {
        helm("lint", &[values, &["--strict"]].concat()).await.ok();
        let mut objects = render(values).await;
        assert_eq!(objects, render(values).await);
        // The objects in which the master keeps state are not part of the release, so an upgrade
        // does not reset them.
        for (kind, name) in [
            ("Secret", "nodemark-ca"),
            ("ConfigMap", "nodemark-ca"),
            ("ConfigMap", "nodemark-state"),
        ] {
            assert_eq!(find(&objects, kind, name), None);
        }

        let foreign = ["PodMonitor", "PrometheusRule", "SecurityContextConstraints"];
        objects.retain(|object| !foreign.contains(&object["kind"].as_str().unwrap()));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let file = cluster.file("release.json", &list.to_string());
        let strict = ["--validate=strict", "--warnings-as-errors"];
        let apply = ["apply", "--dry-run=server", "-f", &file];
        cluster.kubectl(&[&apply[..], &strict].concat()).await;
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_binary_accepts_every_flag_and_variable_that_the_chart_sets() {
    for values in PROFILES {
        for object in render(values).await {
            for container in items(&object["spec"]["template"]["spec"]["containers"]) {
                let arguments = items(&container["args"]).map(|it| it.as_str().unwrap());
                // Arguments are checked in order, so a bad one is refused before `--help` is
                // reached.
                let help = run(nodemark(&[]).args(arguments).arg("--help")).await.ok();
                let names = items(&container["env"]).map(|it| it["name"].as_str().unwrap());
                for name in names.filter(|name| name.starts_with("NODEMARK_")) {
                    let known = help.contains(&format!("{name}]"));
                    assert!(known, "{} does not read {name}", container["name"]);
                }
            }
        }
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn the_master_and_the_prune_job_meet_the_restricted_standard() {
    let cluster = Cluster::acquire().await;
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    let namespace = json!({"metadata": {"name": "restricted", "labels": labels}});
    cluster.send("POST", "/api/v1/namespaces", namespace).await;
    let mut objects = render(&[EVERYTHING, "--namespace=restricted"]).await;
    objects.retain(|object| object["kind"] == "Deployment" || object["kind"] == "Job");
    assert_eq!(objects.len(), 2);
    for object in objects {
        // OpenShift chooses the UID.
        assert!(!object.to_string().contains("runAsUser"));
        let file = cluster.file("object.json", &object.to_string());
        let create = ["create", "--dry-run=server", "--warnings-as-errors"];
        cluster
            .kubectl(&[&create[..], &["-f", &file]].concat())
            .await;
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_shadow_has_read_only_rbac_and_cannot_register_device_plugins() {
    let objects = render(&[EVERYTHING, SHADOW, DRA]).await;
    let roles = objects.iter().filter(|it| it["kind"] == "ClusterRole");
    let reads = |verb: &Value| verb == "get" || verb == "list" || verb == "watch";
    let written: Vec<_> = (roles.flat_map(|role| items(&role["rules"])))
        .filter(|rule| !items(&rule["verbs"]).all(reads))
        .flat_map(|rule| items(&rule["resources"]))
        .collect();
    assert_eq!(written, ["events", "tokenreviews", "subjectaccessreviews"]);

    let worker = pod(&objects, "DaemonSet", "nodemark-worker");
    let writable: Vec<_> = items(&worker["containers"][0]["volumeMounts"])
        .filter(|mount| mount["readOnly"] != true)
        .map(|mount| &mount["name"])
        .collect();
    // The second is an emptyDir.
    assert_eq!(writable, ["state", "nodemark-custom"]);
    for pod in [worker, pod(&objects, "Deployment", "nodemark-master")] {
        assert!(items(&pod["containers"][0]["args"]).any(|it| it == "--shadow"));
    }
    assert_eq!(find(&objects, "DaemonSet", "nodemark-mps"), None);
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn pods_get_the_right_tolerations_affinities_and_selectors() {
    let objects = render(&[EVERYTHING, "--set=master.tolerateAllTaints=false"]).await;
    let master = pod(&objects, "Deployment", "nodemark-master");
    let keys: Vec<_> = items(&master["tolerations"]).map(|it| &it["key"]).collect();
    assert_eq!(keys, ["example.com/own", "example.com/starting"]);

    // The first toleration that matches a taint decides how long the pod stays.
    let objects = render(&[EVERYTHING, OPERATOR]).await;
    let master = pod(&objects, "Deployment", "nodemark-master");
    let prune = pod(&objects, "Job", "nodemark-prune");
    let ours = yaml(
        "
- {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
- {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 60}
- {operator: Exists}",
    );
    assert_eq!(prune["tolerations"], ours);
    assert_eq!(master["tolerations"][0]["key"], "example.com/own");
    assert!(items(&master["tolerations"]).skip(1).eq(items(&ours)));
    for pod in [master, prune] {
        let terms =
            &pod["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        let weights: Vec<_> = items(terms).map(|term| &term["weight"]).collect();
        assert_eq!(weights, [7, 100], "the user's term, and the chart's");
    }

    // A canary selector applies to all three DaemonSets. The GPU Operator can evict the two that
    // load NVML, but not the worker.
    let worker = pod(&objects, "DaemonSet", "nodemark-worker");
    let mut selector = json!({"kubernetes.io/os": "linux", "pool": "canary"});
    assert_eq!(worker["nodeSelector"], selector);
    for (name, label) in [
        ("nodemark-nvml-helper", "nvidia.com/gpu.deploy.client"),
        ("nodemark-mps", "nvidia.com/mps.capable"),
    ] {
        selector[label] = "true".into();
        let pod = pod(&objects, "DaemonSet", name);
        assert_eq!(pod["nodeSelector"], selector);
        assert!(pod["affinity"].is_object() && pod["affinity"] == worker["affinity"]);
        assert_eq!(pod["tolerations"], json!([{"operator": "Exists"}]));
    }
    // Without mount propagation, a pod would keep the old driver mounted and never see the new one.
    for pod in [worker, pod(&objects, "DaemonSet", "nodemark-nvml-helper")] {
        let mut mounts = items(&pod["containers"][0]["volumeMounts"]);
        let host = mounts.find(|mount| mount["name"] == "host").unwrap();
        assert_eq!(host["mountPropagation"], "HostToContainer");
    }
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn device_plugins_register_in_the_fixed_folder_whatever_the_kubelet_dir_is() {
    let objects = render(&[EVERYTHING]).await;
    let worker = pod(&objects, "DaemonSet", "nodemark-worker");
    let expected = ["/var/lib/k0s/kubelet", "/var/lib/kubelet/device-plugins"];
    assert_eq!(
        ["--kubelet-dir=", "--device-plugin-dir="].map(|flag| on_host(worker, flag)),
        expected.map(|path| Some(path.into()))
    );
}

#[tokio::test]
#[cfg_attr(no_chart, ignore = "needs helm and promtool")]
async fn a_bad_value_is_refused_by_name() {
    for (value, named) in [
        ("paralelism=3", "paralelism"),
        ("master.tolerations[0].kye=a", "kye"),
        // Kubernetes would drop these unknown fields, and a canary would then run on every node.
        ("worker.affinity.nodeAfinity.a=b", "nodeAfinity"),
        ("worker.affinity.nodeAffinity.required.a=b", "required"),
        ("parallelism=0", "parallelism"),
        ("maxRemovals=110%", "maxRemovals"),
        ("startupTaint=a/b:NoSchedule", "startupTaint"),
        ("image.repository=nodemark:v1", "repository"),
        ("worker.plugins={gpu}", "plugins"),
        (
            "worker.config.sources.pci.deviceClassWhitelist[0]=192",
            "deviceClassWhitelist",
        ),
        // This is what `shadow:` with no value gives. It must not count as false.
        ("shadow=null", "shadow"),
        ("shadow=true,pruneOnUninstall=true", "pruneOnUninstall"),
        ("shadow=true,fpga.webhook.enabled=true", "fpga.webhook"),
        ("fpga.mode=afx", "mode"),
        ("master.config.enableTaints=often", "enableTaints"),
        ("worker.config.core.labelSources=all", "labelSources"),
        ("nvidia.config.flags.migStrategy=both", "migStrategy"),
        (
            "nvidia.namedConfigs.a.sharing.timeSlicing.resources[0].replicas=many",
            "replicas",
        ),
        ("topology.config.excludeList.node=memory", "excludeList"),
        ("nvidia.config.flags.dra=true", "nvidia.dra.enabled"),
        (
            "nvidia.namedConfigs.a=flags: {dra: true}",
            "nvidia.dra.enabled",
        ),
        ("instance=Foo_bar", "instance"),
        ("nvidia.defaultConfig=absent", "namedConfigs"),
        (
            "nvidia.mps.enabled=true,worker.plugins={volumes}",
            "worker.plugins",
        ),
        ("master.config.nfdApiParallelism=3", "set parallelism"),
        ("master.extraArgs={--instance=a}", "set instance"),
        ("master.livenessProbe.failureTreshold=3", "failureTreshold"),
        ("master.securityContext.runAsUsr=3", "runAsUsr"),
        ("master.port=8443", "must all differ"),
        (
            "master.hostNetwork=true,master.hostUsers=false",
            "hostUsers",
        ),
        (
            "master.hostNetwork=true,worker.hostNetwork=true,worker.port=18081",
            "must all differ",
        ),
        ("worker.updateStrategy.rollingUpdate.maxSurge=1", "maxSurge"),
        ("worker.customConfigMaps={../a}", "customConfigMaps"),
        // These two are among NFD's defaults, and would keep every worker from starting.
        ("worker.securityContext.runAsNonRoot=true", "runAsNonRoot"),
        (
            "worker.securityContext.allowPrivilegeEscalation=false",
            "allowPrivilegeEscalation",
        ),
        (
            "prometheusRule.enabled=true,prometheusRule.alerts.Paused.for=1m",
            "names Paused",
        ),
        (
            "prometheusRule.enabled=true,prometheusRule.alerts.NodemarkNoLeader.threshold=1",
            "no threshold",
        ),
    ] {
        let refusal = helm("template", &["--set", value]).await;
        assert!(
            refusal.code != 0 && refusal.stderr.contains(named),
            "{value}: {refusal:?}"
        );
    }
}
