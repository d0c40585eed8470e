//! Lends each test a real cluster to itself. A master watches every Node, so two cannot share one.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use http_body_util::BodyExt;
use kube::{Client, config::Kubeconfig};
use parking_lot::Mutex;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::{PrivatePkcs8KeyDer, pem::PemObject};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    process::Command,
    sync::{Semaphore, SemaphorePermit},
};

use super::{LEASE, ROOT, STATE, process::whole_lines, run, until};

const MASTER_USER: &str = "system:serviceaccount:nodemark:nodemark-master";
const MAX_CLUSTERS: u8 = 3;

static IDLE: Mutex<Vec<Servers>> = Mutex::new(Vec::new());
static LEASES: Semaphore = Semaphore::const_new(MAX_CLUSTERS as usize);

/// They end, and clear their folder, when this process does and so closes their input.
struct Servers {
    _script: Child,
    dir: PathBuf,
}

impl Servers {
    fn start() -> Self {
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join(format!("cluster-{:016x}", fastrand::u64(..)));
        let mut command = std::process::Command::new(format!("{ROOT}/scripts/cluster"));
        command
            .args(["--until-eof", "--remove"])
            .arg(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut script = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(script.stdout.take().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(line.trim(), "ready", "scripts/cluster failed");
        Self {
            _script: script,
            dir,
        }
    }
}

/// A cluster with `deploy/rbac` and `deploy/crds` applied, and no Nodes.
pub struct Cluster {
    servers: Option<Servers>,
    reusable: bool,
    admin: Client,
    dir: PathBuf,
    /// For the test's own files.
    pub scratch: TempDir,
    _lease: SemaphorePermit<'static>,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.reusable && !std::thread::panicking() {
            IDLE.lock().extend(self.servers.take());
        }
    }
}

impl Cluster {
    pub async fn lease() -> Self {
        let lease = LEASES.acquire().await.unwrap();
        let used = IDLE.lock().pop();
        let (is_new, servers) = (used.is_none(), used.unwrap_or_else(Servers::start));
        let cluster = Self {
            admin: client(&servers.dir.join("kubeconfig")),
            dir: servers.dir.clone(),
            servers: Some(servers),
            reusable: true,
            scratch: TempDir::new().unwrap(),
            _lease: lease,
        };
        if is_new {
            cluster.install().await;
        } else {
            let kinds = "nodes,events,daemonsets,nodefeatures,nodefeaturerules,nodefeaturegroups,noderesourcetopologies";
            cluster
                .kubectl(&["delete", kinds, "--all", "--all-namespaces", "--wait=false"])
                .await;
            for path in [STATE, LEASE] {
                cluster.request("DELETE", path, &Value::Null).await;
            }
        }
        cluster
    }

    /// The cluster that the caller runs in `dir`, for a test that needs the whole machine: no other
    /// is lent meanwhile.
    pub async fn adopt(dir: PathBuf) -> Self {
        let cluster = Self {
            _lease: LEASES.acquire_many(MAX_CLUSTERS.into()).await.unwrap(),
            admin: client(&dir.join("kubeconfig")),
            // A worker wakes for each new file in a folder above its own, and /tmp is a busy one.
            scratch: TempDir::new_in(&dir).unwrap(),
            dir,
            servers: None,
            reusable: false,
        };
        cluster.install().await;
        cluster
    }

    /// Applies `deploy/rbac` and `deploy/crds`.
    pub async fn install(&self) {
        for part in ["rbac", "crds"] {
            self.kubectl(&["apply", "-k", &format!("{ROOT}/deploy/{part}")])
                .await;
        }
        self.kubectl(&["wait", "--for=condition=Established", "crd", "--all"])
            .await;
    }

    /// Takes `resource` out of the master's role, until the next [`Self::install`].
    pub async fn revoke(&self, resource: &str) {
        let path = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodemark-master";
        let (mut role, mut group) = (self.get(path).await, Value::Null);
        for rule in role["rules"].as_array_mut().unwrap() {
            let mut resources = rule["resources"].as_array_mut().into_iter().flatten();
            if let Some(granted) = resources.find(|it| *it == resource) {
                *granted = "revoked".into();
                group = rule["apiGroups"][0].clone();
            }
        }
        self.send("PUT", path, role).await;
        let name =
            (resource == "customresourcedefinitions").then_some("nodefeaturerules.nfd.k8s-sigs.io");
        let attributes =
            json!({"verb": "list", "group": group, "resource": resource, "name": name});
        let review = json!({"spec": {"user": MASTER_USER, "resourceAttributes": attributes}});
        until("the role is in force", async || {
            let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            self.send("POST", reviews, review.clone()).await["status"]["allowed"] == false
        })
        .await;
    }

    /// For a test that changes more than [`Self::lease`] puts back: nobody gets this cluster after it.
    pub fn spoil(&mut self) {
        self.reusable = false;
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// Writes a file of the test's own, atomically.
    pub fn file(&self, name: &str, content: &str) -> String {
        let (draft, path) = (
            self.scratch.path().join(".draft"),
            self.scratch.path().join(name),
        );
        std::fs::write(&draft, content).unwrap();
        std::fs::rename(draft, &path).unwrap();
        path.to_str().unwrap().into()
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("kubectl");
        command
            .arg("--kubeconfig")
            .arg(self.kubeconfig())
            .arg("--cache-dir")
            .arg(self.dir.join("kubectl"));
        run(command.args(arguments)).await.ok()
    }

    pub async fn apply(&self, manifest: &str) {
        self.kubectl(&["apply", "-f", &self.file("manifest.yaml", manifest)])
            .await;
    }

    /// As the cluster's admin. A PATCH is a merge patch.
    pub async fn request(&self, method: &str, path: &str, body: &Value) -> (u16, Value) {
        let kind = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() {
            Vec::new()
        } else {
            body.to_string().into_bytes()
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", kind);
        let (head, body) = self
            .admin
            .send(request.body(body.into()).unwrap())
            .await
            .unwrap()
            .into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        (
            head.status.as_u16(),
            serde_json::from_slice(&body).unwrap_or_default(),
        )
    }

    /// As [`Self::request`], which must succeed.
    pub async fn send(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, reply) = self.request(method, path, &body).await;
        assert!(status < 300, "{method} {path}: {reply}");
        reply
    }

    pub async fn get(&self, path: &str) -> Value {
        self.send("GET", path, Value::Null).await
    }

    pub async fn add_node(&self, name: &str) {
        let node = json!({"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}});
        self.send("POST", "/api/v1/nodes", node).await;
    }

    pub async fn delete_node(&self, name: &str) {
        self.send("DELETE", &format!("/api/v1/nodes/{name}"), Value::Null)
            .await;
    }

    pub async fn node(&self, name: &str) -> Value {
        self.get(&format!("/api/v1/nodes/{name}")).await
    }

    pub async fn patch_node(&self, name: &str, patch: Value) -> Value {
        self.send("PATCH", &format!("/api/v1/nodes/{name}"), patch)
            .await
    }

    pub async fn labels(&self, node: &str) -> BTreeMap<String, String> {
        serde_json::from_value(self.node(node).await["metadata"]["labels"].take())
            .unwrap_or_default()
    }

    /// Waits until the label has this value, or with `None` is gone.
    pub async fn until_label(&self, node: &str, key: &str, value: Option<&str>) {
        let what = format!("{node} has {key} = {value:?}");
        until(&what, async || {
            self.labels(node).await.get(key).map(String::as_str) == value
        })
        .await;
    }

    pub async fn events(&self, reason: &str) -> Vec<Value> {
        let mut list = self
            .get(&format!("/api/v1/events?fieldSelector=reason%3D{reason}"))
            .await;
        serde_json::from_value(list["items"].take()).unwrap()
    }

    /// A token of an account in namespace `nodemark`. `spec` is that of a `TokenRequest`.
    pub async fn token(&self, account: &str, spec: Value) -> String {
        let path = format!("/api/v1/namespaces/nodemark/serviceaccounts/{account}/token");
        self.send("POST", &path, json!({"spec": spec})).await["status"]["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// A token as the kubelet projects it: bound to a pod, which is on `node`.
    pub async fn worker_token(&self, node: &str) -> String {
        let spec = json!({"nodeName": node, "serviceAccountName": "nodemark-worker", "containers": [{"name": "w", "image": "w"}]});
        let pod = json!({"metadata": {"generateName": "worker-"}, "spec": spec});
        let pod = self
            .send("POST", "/api/v1/namespaces/nodemark/pods", pod)
            .await;
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]});
        self.token(
            "nodemark-worker",
            json!({"audiences": ["nodemark"], "boundObjectRef": bound}),
        )
        .await
    }

    /// `token`, signed again to end this many seconds from now. The API server mints none under 600.
    pub fn with_lifetime(&self, token: &str, seconds: i64) -> String {
        let parts: Vec<_> = token.split('.').collect();
        let mut claims: Value =
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(parts[1]).unwrap()).unwrap();
        claims["exp"] = (jiff::Timestamp::now().as_second() + seconds).into();
        let signed = format!(
            "{}.{}",
            parts[0],
            URL_SAFE_NO_PAD.encode(claims.to_string())
        );
        let key = PrivatePkcs8KeyDer::from_pem_file(self.dir.join("sa.key")).unwrap();
        let key = RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).unwrap();
        let mut signature = vec![0; key.public().modulus_len()];
        key.sign(
            &RSA_PKCS1_SHA256,
            &ring::rand::SystemRandom::new(),
            signed.as_bytes(),
            &mut signature,
        )
        .unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }

    /// A kubeconfig for an account in namespace `nodemark`.
    pub async fn kubeconfig_of(&self, account: &str) -> String {
        let mut config =
            serde_json::to_value(Kubeconfig::read_from(self.kubeconfig()).unwrap()).unwrap();
        config["users"][0]["user"] =
            json!({"token": self.token(account, json!({"audiences": []})).await});
        self.file(&format!("{account}.kubeconfig"), &config.to_string())
    }

    /// Starts a record of what the master asks of the API server.
    pub async fn audit(&self) -> Audit<'_> {
        Audit {
            cluster: self,
            from: self.audit_log().await.len(),
        }
    }

    /// The audit log, up to a request that is made now.
    async fn audit_log(&self) -> String {
        let mark = format!("mark-{:016x}", fastrand::u64(..));
        self.request("GET", &format!("/api/v1/namespaces/{mark}"), &Value::Null)
            .await;
        let read = || whole_lines(&self.dir.join("audit.jsonl"));
        until("the audit log has caught up", async || {
            read().contains(&mark)
        })
        .await;
        read()
    }
}

pub fn client(kubeconfig: &Path) -> Client {
    Client::try_from(Kubeconfig::read_from(kubeconfig).unwrap()).unwrap()
}

pub struct Audit<'a> {
    cluster: &'a Cluster,
    from: usize,
}

impl Audit<'_> {
    /// The master's requests for `resource` but lists and watches, as `VERB NAME[/SUBRESOURCE] CODE`.
    pub async fn requests(&self, resource: &str) -> Vec<String> {
        let log = self.cluster.audit_log().await;
        let entries = log[self.from..]
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap());
        entries
            .filter(|entry| {
                entry["user"]["username"] == MASTER_USER
                    && entry["objectRef"]["resource"] == resource
            })
            .filter(|entry| entry["verb"] != "list" && entry["verb"] != "watch")
            .map(|entry| {
                let object = &entry["objectRef"];
                let path: Vec<_> = [&object["name"], &object["subresource"]]
                    .into_iter()
                    .filter_map(Value::as_str)
                    .collect();
                format!(
                    "{} {} {}",
                    entry["verb"].as_str().unwrap(),
                    path.join("/"),
                    entry["responseStatus"]["code"]
                )
            })
            .collect()
    }

    pub async fn nodes(&self) -> Vec<String> {
        self.requests("nodes").await
    }
}
