//! What a container gets with its GPUs.

use std::{collections::BTreeSet, sync::Arc};

use super::ResourceMember;
use crate::devices::{
    nvidia::{
        cdi::VENDOR,
        config::{ListStrategy, NvidiaConfig},
        facts::{Extras, HostFacts, IMEX_NODE, under},
        gke::GkeConfig,
    },
    resource::{DeviceNode, Grant, Mount},
};

const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
/// NVIDIA's runtime reads the names of the mounts in this folder as a list of devices.
const DEVICE_LIST: &str = "/var/run/nvidia-container-devices";

/// All that goes into a grant and does not depend on which devices it is for.
pub(super) struct AllocationConfig {
    pub config: Arc<NvidiaConfig>,
    pub gke: Option<GkeConfig>,
    control_nodes: Vec<&'static str>,
    extras: Extras,
    imex: bool,
}

impl AllocationConfig {
    pub fn new(config: &Arc<NvidiaConfig>, facts: &HostFacts) -> Self {
        Self {
            config: Arc::clone(config),
            gke: config.gke.then(|| facts.gke.unwrap_or_default()),
            control_nodes: facts.control_nodes.clone().unwrap_or_default(),
            extras: facts.extras(config),
            imex: !config.gke && facts.gives_imex(config),
        }
    }

    /// For a container that holds `count` IDs of `resource`, which stand for `members`.
    pub fn grant(&self, resource: &str, members: &[&ResourceMember], count: usize) -> Grant {
        let mut grant = Grant::default();
        if self.config.passes_nodes() {
            grant.nodes = self.nodes(members);
        }
        if let Some(gke) = self.gke {
            let memory_bytes = members.first().and_then(|member| member.memory_bytes);
            gke.add_to(&mut grant, count, memory_bytes);
            return grant;
        }
        if self.config.sharing.is_mps() && members.iter().any(|member| member.is_shared) {
            self.add_mps(&mut grant, resource);
        }
        for kind in self.extras.enabled() {
            set(&mut grant, &kind.variable(), "enabled");
        }
        let ids: Vec<_> = members.iter().map(|it| it.runtime_id.as_str()).collect();
        self.add_lists(&mut grant, &ids);
        grant
    }

    fn nodes(&self, members: &[&ResourceMember]) -> Vec<DeviceNode> {
        let own = (members.iter().flat_map(|member| &member.nodes)).map(String::as_str);
        let mut seen = BTreeSet::new();
        (self.control_nodes.iter().copied())
            .chain(own)
            .chain(self.imex.then_some(IMEX_NODE))
            .filter(|&path| seen.insert(path))
            .map(|path| DeviceNode {
                container_path: path.into(),
                host_path: under(self.config.dev_root(), path),
                permissions: if self.gke.is_some() { "mrw" } else { "rw" },
            })
            .collect()
    }

    fn add_mps(&self, grant: &mut Grant, resource: &str) {
        let (root, pipes) = (self.config.mps_root(), format!("/{resource}/pipe"));
        set(grant, "CUDA_MPS_PIPE_DIRECTORY", &under("/mps", &pipes));
        mount(grant, under(root, &pipes), under("/mps", &pipes));
        mount(grant, under(root, "/shm"), "/dev/shm".into());
    }

    fn add_lists(&self, grant: &mut Grant, ids: &[&str]) {
        let plugin = &self.config.flags.plugin;
        let strategies = &plugin.device_list_strategy;
        if strategies.has(ListStrategy::Envvar) {
            set(grant, VISIBLE_DEVICES, &ids.join(","));
            if self.imex {
                set(grant, "NVIDIA_IMEX_CHANNELS", "0");
            }
        }
        if strategies.has(ListStrategy::VolumeMounts) {
            set(grant, VISIBLE_DEVICES, DEVICE_LIST);
            for name in ids.iter().copied().chain(self.imex.then_some("imex/0")) {
                mount(grant, "/dev/null".into(), format!("{DEVICE_LIST}/{name}"));
            }
        }
        if strategies.has(ListStrategy::CdiAnnotations) {
            let (prefix, uuid) = (&plugin.cdi_annotation_prefix, random_uuid());
            let key = format!("{prefix}nvidia-device-plugin_{uuid}");
            grant.annotations.insert(key, self.cdi_names(ids).join(","));
        }
        if strategies.has(ListStrategy::CdiCri) {
            grant.cdi_devices = self.cdi_names(ids);
        }
    }

    fn cdi_names(&self, ids: &[&str]) -> Vec<String> {
        (ids.iter().map(|&id| ("gpu", id)))
            .chain(self.imex.then_some(("imex-channel", "0")))
            .chain(self.extras.enabled().map(|kind| (kind.cdi_class(), "all")))
            .map(|(class, device)| format!("{VENDOR}/{class}={device}"))
            .collect()
    }
}

fn set(grant: &mut Grant, name: &str, value: &str) {
    grant.variables.insert(name.into(), value.into());
}

fn mount(grant: &mut Grant, host_path: String, container_path: String) {
    grant.mounts.push(Mount {
        container_path,
        host_path,
        read_only: false,
    });
}

/// The kubelet merges the annotations of a container's resources, so each needs a key of its own.
fn random_uuid() -> String {
    let digit = |c| match c {
        'x' => fastrand::digit(16),
        other => other,
    };
    "xxxxxxxx-xxxx-4xxx-8xxx-xxxxxxxxxxxx"
        .chars()
        .map(digit)
        .collect()
}
