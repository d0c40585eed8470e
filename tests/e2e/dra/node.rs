//! A GPU node whose worker has DRA on. The API server is real, and the test plays the scheduler and
//! the kubelet, so that it can do what they do only by mistake.

use std::{
    fs,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::PathBuf,
};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio::process::Command;
use tonic::transport::{Channel, Endpoint};

use super::wire::{dra, registration};
use crate::{
    fake_nvml::{FakeNvml, Machine},
    support::{Cluster, Process, nodemark, until, until_equal},
};

pub const DRIVER: &str = "gpu.nvidia.com";
pub const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";
pub const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/nodemark/resourceclaims";
pub const SPEC: &str = "var/run/cdi/dra.nodemark.io-gpu.json";
const REGISTRY: &str = "var/lib/kubelet/plugins_registry";

pub struct DraNode {
    pub cluster: Cluster,
    /// It is new for each test, since slices and claims outlast the test.
    pub name: String,
    pub nvml: FakeNvml,
    pub root: TempDir,
    /// Nothing answers on it.
    master: TcpListener,
}

pub struct DraWorker {
    pub process: Process,
    pub channel: Channel,
}

impl DraNode {
    pub async fn new(machine: Machine) -> Self {
        let root = tempdir().unwrap();
        let node = Self {
            cluster: Cluster::acquire().await,
            name: format!("n{:08x}", fastrand::u32(..)),
            nvml: FakeNvml::install(root.path(), machine),
            root,
            master: TcpListener::bind("127.0.0.1:0").unwrap(),
        };
        fs::create_dir_all(node.path(REGISTRY)).unwrap();
        node.list_claims(&[]);
        node
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    pub fn state_file(&self, name: &str) -> PathBuf {
        self.path(&format!("var/lib/nodemark/{}/nvidia/{name}", self.name))
    }

    /// Installs an `nvidia-smi` that appends its arguments to `smi.log`, or else fails.
    pub fn install_smi(&self, works: bool) {
        let (path, log) = (self.path("usr/bin/nvidia-smi"), self.path("smi.log"));
        let line = if works {
            format!("echo \"$*\" >> {}", log.display())
        } else {
            "echo no driver; exit 9".into()
        };
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, format!("#!/bin/sh\n{line}\n")).unwrap();
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }

    /// Writes the kubelet's checkpoint, in which each claim has one device of NVIDIA's own driver.
    pub fn list_claims(&self, claims: &[(&dra::Claim, &str)]) {
        let entry = |(claim, device): &(&dra::Claim, &str)| {
            let devices =
                json!([{"DeviceName": device, "CDIDeviceIDs": ["k8s.gpu.nvidia.com/claim=x"]}]);
            json!({"ClaimUID": claim.uid, "ClaimName": claim.name, "Namespace": claim.namespace,
                "PodUIDs": {"pod": {}}, "DriverState": {DRIVER: {"Devices": devices}}})
        };
        let entries: Vec<_> = claims.iter().map(entry).collect();
        let data = json!({"apiVersion": "checkpoint.dra.kubelet.k8s.io/v1", "ClaimInfoStateList": entries});
        fs::write(
            self.checkpoint(),
            json!({"Data": data.to_string()}).to_string(),
        )
        .unwrap();
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.path("var/lib/kubelet/dra_manager_state")
    }

    pub fn command(&self) -> Command {
        self.command_for(&self.master.local_addr().unwrap().to_string())
    }

    pub fn command_for(&self, master: &str) -> Command {
        let master = format!("--master={master}");
        let mut command = nodemark(&["worker", &master, "--node-name", &self.name]);
        command
            .args([
                "--log-format=json",
                "--http-listen=127.0.0.1:0",
                "--host-root",
            ])
            .arg(self.root.path());
        command
            .env("KUBECONFIG", self.cluster.kubeconfig())
            .env("NODEMARK_NVIDIA_DRA", "true");
        command
    }

    pub fn registry(&self) -> PathBuf {
        self.path(REGISTRY)
    }

    /// The socket on which a worker listens, if one does.
    pub fn socket(&self) -> Option<PathBuf> {
        let mut paths = fs::read_dir(self.registry())
            .unwrap()
            .map(|it| it.unwrap().path());
        paths.find(|it| {
            it.to_string_lossy().contains("/nodemark-gpu") && UnixStream::connect(it).is_ok()
        })
    }

    pub async fn start(&self) -> DraWorker {
        self.register(Process::start(&mut self.command())).await
    }

    pub async fn register(&self, process: Process) -> DraWorker {
        until("the driver listens", async || self.socket().is_some()).await;
        let address = format!("unix:{}", self.socket().unwrap().display());
        let channel = Endpoint::from_shared(address)
            .unwrap()
            .connect()
            .await
            .unwrap();
        let status = registration::RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        };
        let mut client =
            registration::registration_client::RegistrationClient::new(channel.clone());
        client.notify_registration_status(status).await.unwrap();
        DraWorker { process, channel }
    }

    pub async fn slices(&self) -> Vec<Value> {
        let path = format!("{SLICES}?fieldSelector=spec.nodeName%3D{}", self.name);
        serde_json::from_value(self.cluster.get(&path).await["items"].take()).unwrap()
    }

    pub async fn devices(&self) -> Vec<Value> {
        let slices = self.slices().await;
        slices
            .iter()
            .flat_map(|it| it["spec"]["devices"].as_array().unwrap().clone())
            .collect()
    }

    /// `names` are those of all the devices in the node's slices.
    pub async fn until_published(&self, names: &str) {
        until_equal("the published devices", &names.to_owned(), async || {
            let devices = self.devices().await;
            devices
                .iter()
                .map(|it| it["name"].as_str().unwrap())
                .collect::<Vec<_>>()
                .join(" ")
        })
        .await;
    }

    pub async fn allocate(&self, device: &str) -> dra::Claim {
        self.allocate_with(json!({"device": device}), &[]).await
    }

    /// Creates a claim with the request `gpu`. `result` has the fields of its allocation, and each of
    /// `configs` the parameters of an opaque config.
    pub async fn allocate_with(&self, mut result: Value, configs: &[Value]) -> dra::Claim {
        let spec = json!({"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}});
        let claim = json!({"metadata": {"generateName": "claim-"}, "spec": spec});
        let mut claim = self.cluster.send("POST", CLAIMS, claim).await;
        for (key, value) in [("request", "gpu"), ("driver", DRIVER), ("pool", &self.name)] {
            result
                .as_object_mut()
                .unwrap()
                .entry(key)
                .or_insert(value.into());
        }
        let config =
            |it| json!({"source": "FromClaim", "opaque": {"driver": DRIVER, "parameters": it}});
        let configs: Vec<_> = configs.iter().map(config).collect();
        claim["status"] =
            json!({"allocation": {"devices": {"results": [result], "config": configs}}});
        let [name, uid] =
            ["name", "uid"].map(|key| claim["metadata"][key].as_str().unwrap().to_owned());
        self.cluster
            .send("PUT", &format!("{CLAIMS}/{name}/status"), claim)
            .await;
        dra::Claim {
            namespace: "nodemark".into(),
            uid,
            name,
        }
    }
}

impl DraWorker {
    fn client(&self) -> dra::dra_plugin_client::DraPluginClient<Channel> {
        dra::dra_plugin_client::DraPluginClient::new(self.channel.clone())
    }

    /// For each claim, the UUID in its CDI device, or else the error.
    pub async fn prepare_all(&self, claims: &[dra::Claim]) -> Vec<Result<String, String>> {
        let request = dra::ClaimsRequest {
            claims: claims.into(),
        };
        let results = self
            .client()
            .node_prepare_resources(request)
            .await
            .unwrap()
            .into_inner()
            .claims;
        let result = |claim: &dra::Claim| match &results[&claim.uid] {
            result if !result.error.is_empty() => Err(result.error.clone()),
            result => Ok(result.devices[0].cdi_device_ids[0].replace("dra.nodemark.io/gpu=", "")),
        };
        claims.iter().map(result).collect()
    }

    pub async fn prepare(&self, claim: &dra::Claim) -> Result<String, String> {
        self.prepare_all(std::slice::from_ref(claim))
            .await
            .remove(0)
    }

    pub async fn assert_refuses(&self, claim: &dra::Claim, cause: &str) {
        let error = self.prepare(claim).await.unwrap_err();
        assert!(error.contains(cause), "{error}");
    }

    pub async fn unprepare(&self, claim: &dra::Claim) {
        let request = dra::ClaimsRequest {
            claims: vec![claim.clone()],
        };
        let results = self
            .client()
            .node_unprepare_resources(request)
            .await
            .unwrap()
            .into_inner()
            .claims;
        assert_eq!(results[&claim.uid].error, "");
    }
}
