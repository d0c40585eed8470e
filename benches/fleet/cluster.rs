//! A throw-away etcd and kube-apiserver, with the shipped RBAC and CRDs.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use kube::{Client, Config, config::Kubeconfig};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use crate::{
    ROOT,
    audit::Audit,
    process::{self, Process},
};

const DEADLINE: Duration = Duration::from_mins(1);
pub const MERGE_PATCH: &str = "application/merge-patch+json";

pub struct Cluster {
    pub admin: Api,
    /// A client with the master's account, so that the server authenticates and queues its requests
    /// like the master's.
    pub as_master: Api,
    /// `scripts/cluster`, which ends when its standard input closes.
    script: Child,
    servers: Vec<Process>,
    kubectl: PathBuf,
    folder: TempDir,
}

impl Cluster {
    pub async fn start() -> Result<Self> {
        let root = Path::new(ROOT);
        let tools = process::output(&mut Command::new(root.join("scripts/tools"))).await?;
        let mut places = env::split_paths(tools.trim()).map(|folder| folder.join("kubectl"));
        let kubectl = places.find(|path| path.exists()).context("no kubectl")?;

        let folder = tempfile::Builder::new().prefix("nodemark-").tempdir()?;
        let mut script = Command::new(root.join("scripts/cluster"))
            .args(["--until-eof", "--remove"])
            .arg(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let stdout = script.stdout.take().context("no pipe")?;
        let line = BufReader::new(stdout).lines().next_line().await?;
        ensure!(line.as_deref() == Some("ready"), "scripts/cluster failed");

        let admin = Api::new(&folder.path().join("kubeconfig")).await?;
        let mut cluster = Self {
            as_master: admin.clone(),
            admin,
            servers: Process(script.id().context("scripts/cluster ended")?).children()?,
            script,
            kubectl,
            folder,
        };
        for part in ["deploy/rbac", "deploy/crds"] {
            process::output(cluster.kubectl().args(["apply", "-k"]).arg(root.join(part))).await?;
        }
        let established = ["wait", "--for=condition=Established", "crd", "--all"];
        process::output(cluster.kubectl().args(established)).await?;

        let token = cluster.token("nodemark-master", json!({})).await?;
        let kubeconfig = cluster.path("master.kubeconfig");
        fs::copy(cluster.path("kubeconfig"), &kubeconfig)?;
        let mut edit = process::command(&cluster.kubectl);
        edit.arg("--kubeconfig").arg(&kubeconfig);
        process::output(edit.args(["config", "set-credentials", "admin", "--token", &token]))
            .await?;
        cluster.as_master = Api::new(&kubeconfig).await?;
        Ok(cluster)
    }

    /// The path for a file that is deleted with the cluster.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn token_file(&self, node: &str) -> PathBuf {
        self.path(&format!("{node}.token"))
    }

    pub fn kubectl(&self) -> Command {
        let mut kubectl = process::command(&self.kubectl);
        kubectl.env("KUBECONFIG", self.path("kubeconfig"));
        kubectl.env("KUBECACHEDIR", self.path("kubectl-cache"));
        kubectl
    }

    /// Creates the Node, and a token that is bound to it.
    pub async fn add_node(&self, name: &str, node: &Value) -> Result<()> {
        let path = "/api/v1/nodes?fieldManager=kubelet";
        let _: serde::de::IgnoredAny = self.admin.post(path, node).await?;
        let bound = json!({
            "audiences": ["nodemark"],
            "boundObjectRef": {"apiVersion": "v1", "kind": "Node", "name": name},
        });
        let token = self.token("nodemark-worker", bound).await?;
        Ok(fs::write(self.token_file(name), token)?)
    }

    async fn token(&self, account: &str, mut spec: Value) -> Result<String> {
        spec["expirationSeconds"] = json!(24 * 3600);
        let path = format!("/api/v1/namespaces/nodemark/serviceaccounts/{account}/token");
        let reply: Value = self.admin.post(&path, &json!({"spec": spec})).await?;
        let token = reply["status"]["token"].as_str();
        Ok(token.context("the reply has no token")?.into())
    }

    pub fn audit(&self) -> Result<Audit> {
        Audit::open(&self.path("audit.jsonl"))
    }

    /// The CPU time that etcd and kube-apiserver have used together.
    pub fn cpu_seconds(&self) -> Result<f64> {
        self.servers.iter().map(|it| it.cpu_seconds()).sum()
    }

    pub async fn stop(mut self) {
        // `wait` closes the script's standard input first. It fails only if the script has already
        // ended.
        let _ = self.script.wait().await;
    }
}

/// A client that sends plain requests, with no retries.
#[derive(Clone)]
pub struct Api(pub Client);

impl Api {
    async fn new(kubeconfig: &Path) -> Result<Self> {
        let options = kube::config::KubeConfigOptions::default();
        let file = Kubeconfig::read_from(kubeconfig)?;
        let mut config = Config::from_custom_kubeconfig(file, &options).await?;
        config.default_retry = false;
        config.proxy_url = None;
        Ok(Self(config.try_into()?))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.send("GET", path, "application/json", Vec::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        let body = serde_json::to_vec(body)?;
        self.send("POST", path, "application/json", body).await
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        method: &str,
        path: &str,
        kind: &str,
        body: Vec<u8>,
    ) -> Result<T> {
        let request = http::Request::builder().method(method).uri(path);
        let request = request.header("content-type", kind).body(body.into())?;
        let exchange = async {
            let (head, body) = self.0.send(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            ensure!(
                head.status.is_success(),
                "{}",
                String::from_utf8_lossy(&body)
            );
            Ok(serde_json::from_slice(&body)?)
        };
        let result = timeout(DEADLINE, exchange).await;
        (result.context("no answer").flatten()).with_context(|| format!("{method} {path}"))
    }
}
