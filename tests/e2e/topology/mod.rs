//! NodeResourceTopology tests that need more than the real kubelet in `tests/kubelet`: two NUMA
//! nodes, or a kubelet that misbehaves.

mod kubelet;
mod publishing;
mod scanning;

use serde_json::Value;

use self::kubelet::Kubelet;
use crate::support::{Cluster, Host, Master, Process, until};

const RESOURCE: &str = "noderesourcetopologies";
const OBJECTS: &str = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies";
const NO_INTERVAL: &str = "--topology-interval=0";
const SHORT_INTERVAL: &str = "--topology-interval=100ms";

/// A master, and node `n0` with a fake kubelet.
struct Fixture {
    master: Master,
    kubelet: Kubelet,
    host: Host,
    cluster: Cluster,
}

impl Fixture {
    async fn new() -> Self {
        Self::on(Cluster::acquire().await).await
    }

    async fn on(cluster: Cluster) -> Self {
        let host = Host::new(&cluster, "n0").await;
        Self {
            master: Master::start(&cluster, &[]).await,
            kubelet: Kubelet::start(&host),
            host,
            cluster,
        }
    }

    fn launch(&self, flags: &[&str]) -> Process {
        let mut command = self.host.command(&self.master);
        Process::start((command.args(["--topology", "--http-listen=127.0.0.1:0"])).args(flags))
    }

    /// Starts a worker, and returns once its NodeResourceTopology exists and the master is idle.
    async fn worker(&self, flags: &[&str]) -> Process {
        let worker = self.launch(flags);
        worker.until_logged("\"reported\"").await;
        self.until("there is an object", |it| !it.is_null()).await;
        self.master.idle().await;
        worker
    }

    /// The NodeResourceTopology of this name, or null if there is none.
    async fn object(&self, name: &str) -> Value {
        let path = format!("{OBJECTS}/{name}");
        match self.cluster.request("GET", &path, &Value::Null).await {
            (404, _) => Value::Null,
            (status, object) => Some(object).filter(|_| status == 200).unwrap(),
        }
    }

    async fn until(&self, what: &str, check: impl Fn(&Value) -> bool) {
        until(what, async || check(&self.object("n0").await)).await;
    }

    async fn until_free_cpus(&self, count: &str) {
        self.until(&format!("node-0 has {count} free CPUs"), |object| {
            object["zones"][0]["resources"][0]["available"] == count
        })
        .await;
    }

    async fn warnings(&self) -> String {
        self.master.status().await["warnings"].to_string()
    }

    async fn until_warned(&self, expected_text: &str) {
        let what = format!("the status says {expected_text:?}");
        until(&what, async || {
            self.warnings().await.contains(expected_text)
        })
        .await;
    }

    async fn until_scans(&self, more: usize) {
        let wanted = self.kubelet.lists() + more;
        until("it has scanned", async || self.kubelet.lists() >= wanted).await;
    }
}
