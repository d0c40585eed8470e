//! The test's own calls to the API server, which outlast its restarts.

use std::{cell::Cell, path::Path, time::Duration};

use http_body_util::BodyExt;
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use serde_json::{Value, json};

use super::{checker::MARK, retry};

/// A client that retries nothing by itself.
pub async fn client(kubeconfig: &Path, token: Option<String>) -> Client {
    let (file, options) = (
        Kubeconfig::read_from(kubeconfig).unwrap(),
        KubeConfigOptions::default(),
    );
    let mut config = Config::from_custom_kubeconfig(file, &options)
        .await
        .unwrap();
    config.default_retry = false;
    config.auth_info.token = token.map(Into::into).or(config.auth_info.token);
    Client::try_from(config).unwrap()
}

pub struct Api {
    client: Client,
    marks: Cell<u64>,
}

impl Api {
    pub async fn new(kubeconfig: &Path) -> Self {
        Self {
            client: client(kubeconfig, None).await,
            marks: Cell::default(),
        }
    }

    /// One try, with `None` for no answer. A PATCH is a merge patch.
    async fn attempt(&self, method: &str, uri: &str, body: &Value) -> Option<(u16, Value)> {
        let kind = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = match body {
            Value::Null => Vec::new(),
            body => body.to_string().into_bytes(),
        };
        let request = http::Request::builder().method(method).uri(uri);
        let request = request.header("content-type", kind).body(body.into());
        let call = async {
            let (head, body) = self.client.send(request.unwrap()).await.ok()?.into_parts();
            let body = body.collect().await.ok()?.to_bytes();
            let body = serde_json::from_slice(&body).unwrap_or_default();
            Some((head.status.as_u16(), body))
        };
        let answer = tokio::time::timeout(Duration::from_secs(70), call).await;
        let answer = answer.ok()??;
        assert!(![400, 422].contains(&answer.0), "{uri}: {}", answer.1);
        Some(answer)
    }

    /// Repeats the request until it gets one of `statuses`.
    pub async fn request_until(
        &self,
        method: &str,
        uri: &str,
        body: &Value,
        statuses: &[u16],
    ) -> Value {
        retry(&format!("{method} {uri} gets {statuses:?}"), async || {
            let (status, reply) = self.attempt(method, uri, body).await?;
            statuses.contains(&status).then_some(reply)
        })
        .await
    }

    /// An object that is there already may be from a try whose reply was lost.
    pub async fn create(&self, collection: &str, object: &Value) {
        self.request_until("POST", collection, object, &[201, 409])
            .await;
    }

    pub async fn delete(&self, uri: &str) {
        self.request_until("DELETE", uri, &Value::Null, &[200, 404])
            .await;
    }

    pub async fn create_node(&self, node: &Value) {
        self.create("/api/v1/nodes", node).await;
    }

    pub async fn delete_node(&self, name: &str) {
        self.delete(&format!("/api/v1/nodes/{name}")).await;
    }

    pub async fn until_ready(&self) {
        self.request_until("GET", "/readyz", &Value::Null, &[200])
            .await;
    }

    /// Reads an object and patches it, as a controller does, until no other write comes between.
    pub async fn update(&self, uri: &str, patch: impl Fn(&Value) -> Value) -> Value {
        retry(&format!("{uri} is updated"), async || {
            let object = self.request_until("GET", uri, &Value::Null, &[200]).await;
            let mut patch = patch(&object);
            patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
            let (status, reply) = self.attempt("PATCH", uri, &patch).await?;
            (status == 200).then_some(reply)
        })
        .await
    }

    /// As [`Self::update`] for `NAME` or `NAME/status`, signed so that the checker knows the writer.
    pub async fn update_node(&self, node: &str, patch: impl Fn(&Value) -> Value) -> Value {
        let signed = |node: &Value| {
            let mut patch = patch(node);
            patch["metadata"]["annotations"][MARK] = self.mark();
            patch
        };
        self.update(&format!("/api/v1/nodes/{node}"), signed).await
    }

    /// One try at what a kubelet sends. It changes only the Node's version, as the master sees it.
    pub async fn heartbeat(&self, node: &str) {
        let ready = json!({"type": "Ready", "status": "True", "message": self.mark()});
        let patch = json!({"status": {"conditions": [ready]}});
        let uri = format!("/api/v1/nodes/{node}/status");
        self.attempt("PATCH", &uri, &patch).await;
    }

    fn mark(&self) -> Value {
        self.marks.update(|marks| marks + 1);
        self.marks.get().to_string().into()
    }
}
