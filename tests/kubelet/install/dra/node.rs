//! The chart with DRA on, and pods that find out for themselves whether they have a GPU alone.

use std::fs;

use serde_json::{Value, json};

use crate::{
    fake_nvml::{FakeNvml, Machine},
    install::Installation,
    support::NODE,
};

/// On the node. The driver is here too, since the lab shares this folder with its pods.
const SHARED: &str = "/home/kubernetes";
/// For each GPU in the container, keeps a file `GPU.CLAIM` open, and then looks whether any other process
/// on the node has one open for another claim. So of two pods that overlap, the later one finds out.
const SCRIPT: &str = r#"trap exit TERM
fd=3
for gpu in $(cd /dev; ls -d nvidia[0-9] 2>/dev/null); do
    eval "exec $fd>/locks/$gpu.$1"
    if ls -l /proc/[0-9]*/fd/[3-9] 2>/dev/null | grep "/locks/$gpu\." | grep -qv "\.$1\$"; then
        echo "$0 $gpu" >> /locks/clashes
    fi
    echo "$0 $gpu" >> /locks/starts
    fd=$((fd + 1))
done
sleep 99999 3>&- 4>&- & wait"#;

pub struct DraNode {
    pub installation: Installation,
    pub nvml: FakeNvml,
}

/// How a pod asks for GPUs.
#[derive(Clone, Copy)]
pub enum Ask<'a> {
    Plugin,
    /// A claim of its own, from the template of this name.
    Template(&'a str),
    /// The claim of this name, which other pods use too.
    Shared(&'a str),
    /// It takes this device node behind Kubernetes' back.
    HostPath(&'a str),
}

impl DraNode {
    /// Installs the chart with the named config `dra`. The default one has the device plugin.
    pub async fn install(machine: Machine, values: &[&str]) -> Self {
        let installation = Installation::new("nodemark").await;
        let lab = &installation.lab;
        // The first install only creates the host's device nodes.
        FakeNvml::install(&lab.root, machine.clone());
        let nvml = FakeNvml::install(&lab.root.join(&SHARED[1..]), machine);
        lab.write(&format!("{}/locks/starts", &SHARED[1..]), "");
        let config = |dra| {
            let plugin = json!({"deviceListStrategy": "cdi-cri"});
            json!({"flags": {"dra": dra, "migStrategy": "mixed", "nvidiaDriverRoot": SHARED, "nvidiaDevRoot": "/", "plugin": plugin}})
        };
        let file = json!({
            "nvidia": {"dra": {"enabled": true}, "config": config(false), "namedConfigs": {"dra": config(true)}, "env": {"CDI_DISABLE_HOOKS": "all"}},
            "master": {"replicas": 1},
            // The real /proc has no driver.
            "worker": {
                "extraVolumes": [{"name": "driver", "hostPath": {"path": format!("{SHARED}/proc/driver")}}],
                "extraVolumeMounts": [{"name": "driver", "mountPath": "/host/proc/driver"}],
            },
        });
        let file = lab.file("values.json", &file.to_string());
        let install = [
            "install",
            "nodemark",
            ".",
            "--create-namespace",
            "--values",
            &file,
        ];
        installation.helm(&[&install, values].concat()).await;
        installation.until_rolled_out().await;
        Self { installation, nvml }
    }

    pub async fn set_config(&self, name: &str) {
        let label = format!("nvidia.com/device-plugin.config={name}");
        self.installation
            .kubectl(&["label", "--overwrite", "node", NODE, &label])
            .await;
    }

    /// Creates a ResourceClaim and a ResourceClaimTemplate, each with this one request.
    pub async fn define_claim(&self, name: &str, request: Value) {
        let spec = json!({"devices": {"requests": [{"name": "gpus", "exactly": request}]}});
        for (kind, spec) in [
            ("ResourceClaimTemplate", json!({"spec": spec})),
            ("ResourceClaim", spec),
        ] {
            let object = json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            self.installation.lab.apply(&object.to_string()).await;
        }
    }

    pub async fn create_pod(&self, name: &str, ask: Ask<'_>) {
        let user = if let Ask::Shared(claim) = ask {
            claim
        } else {
            name
        };
        let mut mounts = vec![("locks", format!("{SHARED}/locks"), "/locks")];
        let claimed = json!({"claims": [{"name": "gpus"}]});
        let (resources, claims) = match ask {
            Ask::Plugin => (json!({"limits": {"nvidia.com/gpu": 1}}), json!([])),
            Ask::Template(it) => (
                claimed,
                json!([{"name": "gpus", "resourceClaimTemplateName": it}]),
            ),
            Ask::Shared(it) => (claimed, json!([{"name": "gpus", "resourceClaimName": it}])),
            Ask::HostPath(path) => {
                mounts.push(("gpu", path.into(), path));
                (json!({}), json!([]))
            }
        };
        let (volumes, mounts): (Vec<_>, Vec<_>) = (mounts.into_iter())
            .map(|(name, host, path)| {
                (
                    json!({"name": name, "hostPath": {"path": host}}),
                    json!({"name": name, "mountPath": path}),
                )
            })
            .unzip();
        let container = json!({"name": "main", "image": "lab/busybox:1", "command": ["sh", "-c", SCRIPT, name, user],
            "resources": resources, "volumeMounts": mounts});
        let spec = json!({"hostNetwork": true, "hostPID": true, "terminationGracePeriodSeconds": 1, "tolerations": [{"operator": "Exists"}],
            "containers": [container], "volumes": volumes, "resourceClaims": claims});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.installation.lab.apply(&pod.to_string()).await;
    }

    /// Starts a pod, and returns its own device nodes, as in `nvidia0 nvidia1`.
    pub async fn run_pod(&self, name: &str, ask: Ask<'_>) -> String {
        self.create_pod(name, ask).await;
        self.until_running(name).await
    }

    pub async fn until_running(&self, name: &str) -> String {
        let is_running = async || {
            let pod = self
                .installation
                .lab
                .get(&format!("/api/v1/namespaces/default/pods/{name}"))
                .await;
            pod["status"]["phase"] == "Running"
        };
        self.installation
            .until(&format!("pod {name} runs"), is_running)
            .await;
        let list = "cd /dev; cat nvidiactl && echo $(ls -d nvidia[0-9] nvidia-caps/* 2>/dev/null)";
        self.installation
            .lab
            .kubectl(&["exec", name, "--", "sh", "-c", list])
            .await
            .trim()
            .into()
    }

    /// The lines of `starts` or of `clashes`, each a pod and a GPU.
    pub fn recorded(&self, file: &str) -> Vec<String> {
        let path = self
            .installation
            .lab
            .root
            .join(&SHARED[1..])
            .join("locks")
            .join(file);
        fs::read_to_string(path)
            .unwrap_or_default()
            .lines()
            .map(Into::into)
            .collect()
    }

    pub async fn slices(&self) -> Vec<Value> {
        let list = self
            .installation
            .lab
            .get("/apis/resource.k8s.io/v1/resourceslices")
            .await["items"]
            .take();
        serde_json::from_value(list).unwrap()
    }

    pub async fn published(&self) -> Vec<String> {
        let slices = self.slices().await;
        let devices = slices
            .iter()
            .flat_map(|it| it["spec"]["devices"].as_array().unwrap());
        devices
            .map(|it| it["name"].as_str().unwrap().into())
            .collect()
    }

    pub async fn until_published(&self, count: usize) {
        let is_published = async || self.published().await.len() == count;
        self.installation
            .until(&format!("{count} devices are published"), is_published)
            .await;
    }
}
