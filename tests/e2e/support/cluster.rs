//! Gives each test exclusive use of a real cluster, from a small pool. A master watches every Node,
//! so two tests cannot share a cluster.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use data_encoding::BASE64URL_NOPAD;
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
static PERMITS: Semaphore = Semaphore::const_new(MAX_CLUSTERS as usize);

/// An etcd and a kube-apiserver, run by `scripts/cluster`. The script stops them and removes their
/// folder when its standard input closes, which happens at the latest when this process ends.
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
    /// A folder for the test's own files.
    pub scratch: TempDir,
    _permit: SemaphorePermit<'static>,
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.reusable && !std::thread::panicking() {
            IDLE.lock().extend(self.servers.take());
        }
    }
}

impl Cluster {
    /// Waits for a free cluster. It starts a new one, or deletes what the last test left in a used
    /// one.
    pub async fn acquire() -> Self {
        let permit = PERMITS.acquire().await.unwrap();
        let used = IDLE.lock().pop();
        let (is_new, servers) = (used.is_none(), used.unwrap_or_else(Servers::start));
        let cluster = Self {
            admin: client(&servers.dir.join("kubeconfig")),
            dir: servers.dir.clone(),
            servers: Some(servers),
            reusable: true,
            scratch: TempDir::new().unwrap(),
            _permit: permit,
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

    /// Wraps a cluster that the caller runs in `dir`, for a test that needs the whole machine. No
    /// other test gets a cluster until this one is dropped.
    pub async fn adopt(dir: PathBuf) -> Self {
        let cluster = Self {
            _permit: PERMITS.acquire_many(MAX_CLUSTERS.into()).await.unwrap(),
            admin: client(&dir.join("kubeconfig")),
            // A worker wakes up for each new file in a folder above its own, so avoid the busy
            // /tmp.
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

    /// Keeps this cluster from going back to the pool. A test calls this if it changes more than
    /// [`Self::acquire`] resets.
    pub fn discard_after_test(&mut self) {
        self.reusable = false;
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// Writes a file in the scratch folder atomically, and returns its path.
    pub fn file(&self, name: &str, content: &str) -> String {
        let (temporary, path) = (
            self.scratch.path().join(".draft"),
            self.scratch.path().join(name),
        );
        std::fs::write(&temporary, content).unwrap();
        std::fs::rename(temporary, &path).unwrap();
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

    /// Sends a request as the cluster's admin, and returns the status code and the body. A PATCH is
    /// a merge patch.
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

    /// Like [`Self::request`], but asserts that the request succeeds.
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

    /// Mints a token for a service account in namespace `nodemark`. `spec` is a `TokenRequest`'s
    /// spec.
    pub async fn token(&self, account: &str, spec: Value) -> String {
        let path = format!("/api/v1/namespaces/nodemark/serviceaccounts/{account}/token");
        self.send("POST", &path, json!({"spec": spec})).await["status"]["token"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Mints a worker's token as the kubelet would project it: bound to a pod that is on `node`.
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

    /// Signs `token` again so that it expires in `seconds`. The API server mints no token that
    /// lasts less than 600 s.
    pub fn with_lifetime(&self, token: &str, seconds: i64) -> String {
        let parts: Vec<_> = token.split('.').collect();
        let mut claims: Value =
            serde_json::from_slice(&BASE64URL_NOPAD.decode(parts[1].as_bytes()).unwrap()).unwrap();
        claims["exp"] = (jiff::Timestamp::now().as_second() + seconds).into();
        let signed = format!(
            "{}.{}",
            parts[0],
            BASE64URL_NOPAD.encode(claims.to_string().as_bytes())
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
        format!("{signed}.{}", BASE64URL_NOPAD.encode(&signature))
    }

    /// Writes a kubeconfig for a service account in namespace `nodemark`, and returns its path.
    pub async fn kubeconfig_of(&self, account: &str) -> String {
        let mut config =
            serde_json::to_value(Kubeconfig::read_from(self.kubeconfig()).unwrap()).unwrap();
        config["users"][0]["user"] =
            json!({"token": self.token(account, json!({"audiences": []})).await});
        self.file(&format!("{account}.kubeconfig"), &config.to_string())
    }

    /// Starts recording the master's requests to the API server.
    pub async fn audit(&self) -> Audit<'_> {
        Audit {
            cluster: self,
            from: self.audit_log().await.len(),
        }
    }

    /// Reads the audit log, after sending a marker request and waiting until that is logged.
    async fn audit_log(&self) -> String {
        let marker = format!("mark-{:016x}", fastrand::u64(..));
        self.request("GET", &format!("/api/v1/namespaces/{marker}"), &Value::Null)
            .await;
        let read = || whole_lines(&self.dir.join("audit.jsonl"));
        until("the audit log has caught up", async || {
            read().contains(&marker)
        })
        .await;
        read()
    }
}

pub fn client(kubeconfig: &Path) -> Client {
    Client::try_from(Kubeconfig::read_from(kubeconfig).unwrap()).unwrap()
}

/// The part of the audit log that was written after [`Cluster::audit`] was called.
pub struct Audit<'a> {
    cluster: &'a Cluster,
    from: usize,
}

impl Audit<'_> {
    /// The master's requests for `resource`, except lists and watches, each as `VERB
    /// NAME[/SUBRESOURCE] CODE`.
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

    /// The master's requests for Nodes. See [`Self::requests`].
    pub async fn nodes(&self) -> Vec<String> {
        self.requests("nodes").await
    }
}
