//! A cluster for one test, driven as by an admin who has only a kubeconfig.

use std::{collections::BTreeSet, fs, time::Duration};

use kube::{Client, config::Kubeconfig};
use serde_json::Value;

use super::network;
use crate::{
    e2e::{Output, nodemark, run, until_within},
    support::{
        Lab,
        chart::{CHART, tool},
    },
};

/// A rollout starts and stops several pods in a row, at the kubelet's pace.
const WAIT_TIMEOUT: Duration = Duration::from_mins(3);

/// A full lab, and the namespace into which the test installs nodemark.
pub struct Installation {
    pub lab: Lab,
    namespace: &'static str,
}

impl Installation {
    pub async fn new(namespace: &'static str) -> Self {
        let lab = Lab::full();
        let config = Kubeconfig::read_from(lab.cluster_file("kubeconfig")).unwrap();
        network::serve(Client::try_from(config).unwrap(), namespace).await;
        Self { lab, namespace }
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        let namespace = ["--namespace", self.namespace];
        self.lab.kubectl(&[&namespace, arguments].concat()).await
    }

    pub async fn helm(&self, arguments: &[&str]) {
        let mut helm = tool("helm", arguments);
        helm.args(["--namespace", self.namespace])
            .current_dir(CHART)
            .env("KUBECACHEDIR", self.lab.scratch.path())
            .env("KUBECONFIG", self.lab.cluster_file("kubeconfig"));
        run(&mut helm).await.ok();
    }

    pub async fn admin(&self, arguments: &[&str]) -> String {
        let mut admin = nodemark(&["admin", "--namespace", self.namespace]);
        admin.env("KUBECONFIG", self.lab.cluster_file("kubeconfig"));
        run(admin.args(arguments)).await.ok()
    }

    /// Runs `nodemark admin` with a kubeconfig that has this token in place of the admin's.
    pub async fn admin_as(&self, token: &str, arguments: &[&str]) -> Output {
        let config = fs::read_to_string(self.lab.cluster_file("kubeconfig")).unwrap();
        let config = config.replace("token: admin", &format!("token: {}", token.trim()));
        let mut admin = nodemark(&["admin", "--namespace", self.namespace]);
        admin.env("KUBECONFIG", self.lab.file("other.kubeconfig", &config));
        run(admin.args(arguments)).await
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.admin(&["status", "-o", "json"]).await).unwrap()
    }

    pub async fn until(&self, what: &str, mut check: impl AsyncFnMut() -> bool) {
        until_within(WAIT_TIMEOUT, what, async || {
            let holds = check().await;
            if !holds {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            holds
        })
        .await;
    }

    pub async fn labels(&self) -> Value {
        self.lab.node().await["metadata"]["labels"].take()
    }

    async fn list(&self, group: &str, kind: &str) -> Vec<Value> {
        let path = format!("/{group}/namespaces/{}/{kind}", self.namespace);
        serde_json::from_value(self.lab.get(&path).await["items"].take()).unwrap()
    }

    /// The names of a component's pods, including those that are terminating.
    pub async fn pods(&self, component: &str) -> BTreeSet<String> {
        let kind = format!("pods?labelSelector=app.kubernetes.io/component%3D{component}");
        let pods = self.list("api/v1", &kind).await;
        let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().into();
        pods.iter().map(name).collect()
    }

    /// Returns when there are only new pods, all ready, and the leader has the worker's report.
    pub async fn until_rolled_out(&self) {
        self.until("every pod is new and ready", async || {
            let mut wanted = 0;
            for kind in ["deployments", "daemonsets"] {
                for object in self.list("apis/apps/v1", kind).await {
                    let status = &object["status"];
                    let (all, new) = match kind {
                        "deployments" => (&object["spec"]["replicas"], "updatedReplicas"),
                        _ => (&status["desiredNumberScheduled"], "updatedNumberScheduled"),
                    };
                    let count = |value: &Value| value.as_u64().unwrap_or_default();
                    let is_seen = status["observedGeneration"] == object["metadata"]["generation"];
                    if !is_seen || count(&status[new]) != count(all) {
                        return false;
                    }
                    wanted += count(all);
                }
            }
            let pods = self.list("api/v1", "pods").await;
            let is_ready = |pod: &Value| {
                let container = &pod["status"]["containerStatuses"][0];
                assert_eq!(container["restartCount"].as_u64().unwrap_or_default(), 0);
                container["ready"] == true && pod["metadata"]["deletionTimestamp"].is_null()
            };
            let ready = pods.iter().filter(|pod| is_ready(pod)).count();
            ready == pods.len() && ready as u64 == wanted
        })
        .await;
        self.until("the leader has the report", async || {
            let status = self.status().await;
            status["connected"] == 1 && status["silent"] == 0
        })
        .await;
    }

    /// Every request that nodemark's service accounts have made so far.
    fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.lab.cluster_file("audit.jsonl")).unwrap();
        let account = format!(r#""username":"system:serviceaccount:{}:"#, self.namespace);
        let lines = log.split_inclusive('\n');
        (lines.filter(|line| line.ends_with('\n') && line.contains(&account)))
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// Waits until the queue is empty, and returns how many Node patches nodemark has sent.
    pub async fn node_writes(&self) -> usize {
        self.admin(&["status", "--wait"]).await;
        let requests = self.requests().into_iter();
        (requests.filter(|it| it["objectRef"]["resource"] == "nodes" && it["verb"] == "patch"))
            .count()
    }

    /// Asserts that the shipped roles have allowed every request.
    pub fn assert_nothing_forbidden(&self) {
        let mut requests = self.requests();
        assert!(!requests.is_empty());
        requests.retain(|request| request["responseStatus"]["code"] == 403);
        assert_eq!(requests, [] as [Value; 0]);
    }
}

impl Drop for Installation {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = "kubectl get all,events -n $0 -o wide
                kubectl logs -n $0 -l app.kubernetes.io/name=nodemark --prefix --tail 40";
            let shown = std::process::Command::new("sh")
                .args(["-c", script, self.namespace])
                .env("KUBECONFIG", self.lab.cluster_file("kubeconfig"))
                .env("KUBECACHEDIR", self.lab.scratch.path())
                .output();
            eprintln!("{}", String::from_utf8_lossy(&shown.unwrap().stdout));
        }
    }
}
