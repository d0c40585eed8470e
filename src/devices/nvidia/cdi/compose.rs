//! Makes specs of what was found. Nothing here touches the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    env::consts::ARCH,
};

use super::{
    VENDOR,
    driver::{DriverFiles, DriverLibrary, stem},
    nodes::{DriverNodes, ExtraFiles, units},
};
use crate::devices::{
    cdi::{CdiDevice, CdiMount, CdiNode, CdiSpec, Edits, Hook, is_device_name},
    nvidia::{
        config::{IdStrategy, NvidiaConfig},
        facts::{IMEX_NODE, under},
        inventory::Inventory,
    },
};

const FILE: &[&str] = &["ro", "nosuid", "nodev", "rbind", "rprivate"];
const SOCKET: &[&str] = &["nosuid", "nodev", "rbind", "rprivate", "noexec"];

pub struct SpecBuilder<'a> {
    pub config: &'a NvidiaConfig,
    /// Whether hooks may be run at all.
    pub has_hook: bool,
    pub disabled_hooks: Vec<&'a str>,
}

impl SpecBuilder<'_> {
    /// Builds the spec of the GPUs. Returns `None` if it would have no device, since runtimes
    /// refuse such a spec.
    pub fn gpus(
        &self,
        (vendor, names): (&str, IdStrategy),
        inventory: &Inventory,
        driver: &DriverFiles,
        nodes: &DriverNodes,
        warnings: &mut Vec<String>,
    ) -> Option<CdiSpec> {
        let mut devices = Vec::new();
        for unit in inventory.gpus.iter().flat_map(units) {
            let name = unit.runtime_id(names);
            let mut leave_out = |reason| {
                warnings.push(format!(
                    "GPU {} is not in the CDI spec: {reason}",
                    unit.index()
                ));
            };
            match nodes.devices.get(unit.uuid()) {
                None => leave_out("the driver does not say which device nodes it has"),
                Some(_) if !is_device_name(&name) => {
                    leave_out(
                        "its UUID is not a valid CDI device name; set deviceIDStrategy to index",
                    );
                }
                Some(own) => devices.push(CdiDevice {
                    name,
                    container_edits: Edits {
                        device_nodes: self.nodes(&own.paths),
                        hooks: Vec::from_iter(self.make_links(&own.links)),
                        ..Edits::default()
                    },
                }),
            }
        }
        (!devices.is_empty())
            .then(|| CdiSpec::new(vendor, "gpu", devices, self.common(driver, nodes)))
    }

    /// A CDI device must have some edit. The variable provides one on a host that lacks the nodes,
    /// so pods still start.
    pub fn extra(&self, extra: &ExtraFiles) -> CdiSpec {
        let edits = Edits {
            env: vec![format!("{}=enabled", extra.kind.variable())],
            device_nodes: self.nodes(&extra.nodes),
            mounts: self.mounts(&extra.files, FILE),
            ..Edits::default()
        };
        single_device_spec(extra.kind.cdi_class(), "all", edits)
    }

    pub fn imex(&self) -> CdiSpec {
        let edits = Edits {
            device_nodes: self.nodes(&[IMEX_NODE.into()]),
            ..Edits::default()
        };
        single_device_spec("imex-channel", "0", edits)
    }

    fn common(&self, driver: &DriverFiles, nodes: &DriverNodes) -> Edits {
        let mut files = driver.files.clone();
        let mut folders = BTreeSet::new();
        for library in &driver.libraries {
            let path = format!("{}/{}", library.folder, library.name);
            if self.has_hook {
                files.insert(path.clone(), path);
                folders.insert(if library.folder.is_empty() {
                    "/"
                } else {
                    &library.folder
                });
                continue;
            }
            // With nothing to make links or a loader cache, a library is mounted under each of its
            // names, in the folders that glibc searches anyway: Red Hat's and Debian's.
            for name in aliases(library).iter().chain([&library.name]) {
                for folder in ["/usr/lib64", &format!("/usr/lib/{ARCH}-linux-gnu")] {
                    files.insert(format!("{folder}/{name}"), path.clone());
                }
            }
        }
        let version = format!("--host-driver-version={}", driver.version);
        let hooks = [
            self.make_links(&links(driver)),
            self.hook("enable-cuda-compat", [version]),
            self.hook(
                "update-ldcache",
                flagged("--folder", folders.iter().copied()),
            ),
            self.hook("disable-device-node-modification", []),
            self.hook("update-application-profile", []),
        ];
        // Without this, NVIDIA's runtime would also act on the image's own value, which is usually
        // `all`.
        let mut env = vec!["NVIDIA_VISIBLE_DEVICES=void".into()];
        if self.has_hook {
            folders.retain(|folder| !folder.ends_with("/vdpau"));
            env.push(format!(
                "NVIDIA_CTK_LIBCUDA_DIR={}",
                Vec::from_iter(folders).join(":")
            ));
        }
        let mut mounts = self.mounts(&files, FILE);
        mounts.extend(self.mounts(&driver.sockets, SOCKET));
        Edits {
            env,
            device_nodes: self.nodes(&nodes.control),
            hooks: hooks.into_iter().flatten().collect(),
            mounts,
        }
    }

    fn nodes(&self, paths: &[String]) -> Vec<CdiNode> {
        let node = |path: &String| CdiNode {
            path: path.clone(),
            host_path: Some(under(self.config.dev_root(), path)).filter(|host| host != path),
        };
        paths.iter().map(node).collect()
    }

    fn mounts(
        &self,
        files: &BTreeMap<String, String>,
        options: &'static [&'static str],
    ) -> Vec<CdiMount> {
        let mount = |(container_path, file): (&String, &String)| CdiMount {
            host_path: under(self.config.driver_root(), file),
            container_path: container_path.clone(),
            options,
        };
        files.iter().map(mount).collect()
    }

    fn make_links(&self, links: &BTreeMap<String, String>) -> Option<Hook> {
        let pairs = links
            .iter()
            .map(|(link, target)| format!("{target}::{link}"));
        self.hook("create-symlinks", flagged("--link", pairs))
            .filter(|_| !links.is_empty())
    }

    fn hook(&self, name: &str, arguments: impl IntoIterator<Item = String>) -> Option<Hook> {
        let path = &self.config.flags.plugin.nvidia_ctk_path;
        let program = path.rsplit('/').next()?;
        let command = [
            Some(program),
            (program == "nvidia-ctk").then_some("hook"),
            Some(name),
        ];
        (self.has_hook && !self.disabled_hooks.contains(&name)).then(|| Hook {
            stage: "createContainer",
            path: path.clone(),
            args: command
                .into_iter()
                .flatten()
                .map(Into::into)
                .chain(arguments)
                .collect(),
            env: &["NVIDIA_CTK_DEBUG=false"],
        })
    }
}

fn single_device_spec(class: &str, name: &str, container_edits: Edits) -> CdiSpec {
    let name = name.into();
    CdiSpec::new(
        VENDOR,
        class,
        vec![CdiDevice {
            name,
            container_edits,
        }],
        Edits::default(),
    )
}

fn flagged(
    flag: &str,
    values: impl Iterator<Item = impl Into<String>>,
) -> impl Iterator<Item = String> {
    values.flat_map(|value| [flag.into(), value.into()])
}

/// The host's names for a library, and those that programs count on though a host may lack them.
fn aliases(library: &DriverLibrary) -> BTreeSet<String> {
    let expected: &[_] = match stem(&library.name) {
        "libcuda" => &["libcuda.so", "libcuda.so.1"],
        "libnvidia-ml" => &["libnvidia-ml.so.1"],
        "libnvidia-opticalflow" => &["libnvidia-opticalflow.so"],
        "libnvidia-vulkan-producer" => &["libnvidia-vulkan-producer.so"],
        "libGLX_nvidia" => &["libGLX_indirect.so.0"],
        _ => &[],
    };
    let expected = expected.iter().map(|&name| name.into());
    library.aliases.iter().cloned().chain(expected).collect()
}

/// The target of each link.
fn links(driver: &DriverFiles) -> BTreeMap<String, String> {
    let mut links = BTreeMap::new();
    for library in &driver.libraries {
        let DriverLibrary { folder, name, .. } = library;
        let aliases = aliases(library);
        // `libcuda.so` goes by way of `libcuda.so.1`, as on a host.
        let soname = aliases
            .iter()
            .find(|alias| alias.starts_with(&format!("{}.so.", stem(name))));
        for alias in &aliases {
            let target = soname.filter(|_| alias.strip_suffix(".so").is_some());
            links.insert(format!("{folder}/{alias}"), target.unwrap_or(name).clone());
        }
        if stem(name) == "libnvidia-allocator" {
            let target = format!("../{}", soname.unwrap_or(name));
            links.insert(format!("{folder}/gbm/nvidia-drm_gbm.so"), target);
        }
    }
    for (folder, name) in driver.files.keys().filter_map(|path| path.rsplit_once('/')) {
        if stem(name) == "libglxserver_nvidia" {
            links.insert(format!("{folder}/libglxserver_nvidia.so"), name.into());
        }
    }
    links
}
