//! What resources and labels need to know of the host, beyond what NVML says.

#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io::Read as _,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    config::{MACHINE_TYPE_FILE, MigStrategy, NvidiaConfig},
    gke::GkeConfig,
    operator,
    vgpu::Vgpu,
};
use crate::{
    files::dir::{Dir, ReadError, optional},
    text::escape,
};

/// The device nodes that every container gets, of those that the host has.
pub const CONTROL_NODES: [&str; 4] = [
    "/dev/nvidiactl",
    "/dev/nvidia-uvm",
    "/dev/nvidia-uvm-tools",
    "/dev/nvidia-modeset",
];
pub const IMEX_NODE: &str = "/dev/nvidia-caps-imex-channels/channel0";
pub const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
/// The part of a device's PCI config space that holds its capabilities.
const PCI_CONFIG_BYTES: usize = 256;

/// A field is `None` if it could not be read, or if the config has no use for it. A read that finds
/// nothing gives an empty value. Only what decides labels, and GKE's config, is serialized.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct HostFacts {
    pub machine_type: Option<String>,
    pub vgpu: Option<Vgpu>,
    /// Those of [`CONTROL_NODES`] that are there.
    #[serde(skip)]
    pub control_nodes: Option<Vec<&'static str>>,
    #[serde(skip)]
    pub has_imex_channel: Option<bool>,
    /// The minor of each node in `/dev/nvidia-caps`, by a name such as `gpu0/gi1/access`.
    #[serde(skip)]
    pub mig_minors: Option<BTreeMap<String, u32>>,
    /// What the GPU Operator would switch on, if it runs here.
    #[serde(skip)]
    pub operator_extras: Option<Extras>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gke: Option<GkeConfig>,
    /// A warning for each read that failed.
    #[serde(skip)]
    pub failures: Vec<String>,
}

/// What containers get besides their GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extras {
    pub gdrcopy: bool,
    pub gds: bool,
    pub mofed: bool,
}

/// One of [`Extras`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExtraKind {
    Gdrcopy,
    Gds,
    Mofed,
}

impl ExtraKind {
    pub fn cdi_class(self) -> &'static str {
        match self {
            Self::Gdrcopy => "gdrcopy",
            Self::Gds => "gds",
            Self::Mofed => "mofed",
        }
    }

    /// The variable that is set to `enabled` in a container that gets it.
    pub fn variable(self) -> String {
        format!("NVIDIA_{}", self.cdi_class().to_uppercase())
    }
}

impl Extras {
    pub fn enabled(self) -> impl Iterator<Item = ExtraKind> {
        let all = [
            (ExtraKind::Gdrcopy, self.gdrcopy),
            (ExtraKind::Gds, self.gds),
            (ExtraKind::Mofed, self.mofed),
        ];
        all.into_iter().filter_map(|(kind, on)| on.then_some(kind))
    }
}

impl HostFacts {
    /// Blocks. Follow it with [`Self::or_last`].
    pub fn read(host_root: &Path, config: &NvidiaConfig) -> Self {
        let host = Dir::root(host_root);
        let mut facts = Self::default();
        // A machine does not lose these two files, though a container may lose the mount. So if one
        // is missing there is no warning, and its last value stays.
        facts.machine_type = facts
            .ok_or_warn(optional(machine_type(&host, config)))
            .flatten();
        facts.vgpu = facts.ok_or_warn(optional(vgpu(&host))).flatten();
        if !config.serves() {
            return facts;
        }
        let has_node = |node: &str| host.has(relative(&under(config.dev_root(), node)));
        if config.passes_nodes() {
            let found = CONTROL_NODES.map(|node| Ok(has_node(node)?.then_some(node)));
            let found = found.into_iter().filter_map(Result::transpose);
            facts.control_nodes = facts.ok_or_warn(found.collect::<Result<_, ReadError>>());
            if config.gke || config.flags.mig_strategy != MigStrategy::None {
                facts.mig_minors = facts.ok_or_warn(mig_minors(&host));
            }
        }
        if config.gke {
            match GkeConfig::read(&host) {
                Ok(gke) => facts.gke = Some(gke),
                Err(failure) => facts.failures.push(failure),
            }
        } else {
            facts.operator_extras = facts.ok_or_warn(operator_extras(&host));
            if config.imex.is_wanted() {
                facts.has_imex_channel = facts.ok_or_warn(has_node(IMEX_NODE));
            }
        }
        facts
    }

    /// These facts, with `last`'s in the place of those that could not be read.
    #[must_use]
    pub fn or_last(self, last: &Self) -> Self {
        Self {
            machine_type: self.machine_type.or_else(|| last.machine_type.clone()),
            vgpu: self.vgpu.or_else(|| last.vgpu.clone()),
            control_nodes: self.control_nodes.or_else(|| last.control_nodes.clone()),
            has_imex_channel: self.has_imex_channel.or(last.has_imex_channel),
            mig_minors: self.mig_minors.or_else(|| last.mig_minors.clone()),
            operator_extras: self.operator_extras.or(last.operator_extras),
            gke: self.gke.or(last.gke),
            failures: self.failures,
        }
    }

    /// What the config says, and for a key that is unset, what the GPU Operator would choose.
    pub fn extras(&self, config: &NvidiaConfig) -> Extras {
        let (flags, unset) = (&config.flags, self.operator_extras.unwrap_or_default());
        Extras {
            gdrcopy: flags.gdrcopy_enabled.unwrap_or(unset.gdrcopy),
            gds: flags.gds_enabled.unwrap_or(unset.gds),
            mofed: flags.mofed_enabled.unwrap_or(unset.mofed),
        }
    }

    /// Whether containers get IMEX channel 0.
    pub fn gives_imex(&self, config: &NvidiaConfig) -> bool {
        config.imex.is_wanted() && self.has_imex_channel == Some(true)
    }

    fn ok_or_warn<T>(&mut self, read: Result<T, ReadError>) -> Option<T> {
        read.map_err(|error| self.failures.push(escape(&error.to_string())))
            .ok()
    }
}

/// The absolute `path`, below the folder `root`.
pub fn under(root: &str, path: &str) -> String {
    format!("{}{path}", root.trim_end_matches('/'))
}

fn relative(path: &str) -> &str {
    path.trim_start_matches('/')
}

fn machine_type(host: &Dir, config: &NvidiaConfig) -> Result<String, ReadError> {
    match config.flags.gfd.machine_type_file.as_str() {
        "" => Ok("unknown".into()),
        MACHINE_TYPE_FILE => host.text(relative(MACHINE_TYPE_FILE)),
        path => Dir::root(Path::new("/")).text(path),
    }
}

fn vgpu(host: &Dir) -> Result<Vgpu, ReadError> {
    let mut found = Vgpu::Absent;
    for (_, device) in host.enter("sys/bus/pci/devices")?.folders()? {
        if optional(device.text("vendor"))?.as_deref() != Some("0x10de") {
            continue;
        }
        let Some(mut file) = optional(device.open("config"))? else {
            continue;
        };
        let mut space = [0; PCI_CONFIG_BYTES];
        let read = file.read_exact(&mut space);
        read.map_err(|cause| cut_short(device.show("config"), cause))?;
        found = Vgpu::in_config_space(&space).unwrap_or(found);
    }
    Ok(found)
}

fn cut_short(path: PathBuf, cause: std::io::Error) -> ReadError {
    if cause.kind() != std::io::ErrorKind::UnexpectedEof {
        return ReadError::new(path, cause);
    }
    let advice =
        "the vgpu labels need the whole PCI config space, and reading that takes CAP_SYS_ADMIN";
    ReadError::new(path, std::io::Error::other(advice))
}

fn mig_minors(host: &Dir) -> Result<BTreeMap<String, u32>, ReadError> {
    let text = optional(host.text(relative(MIG_MINORS)))?.unwrap_or_default();
    Ok(parse_mig_minors(&text))
}

/// `text` is that of [`MIG_MINORS`].
pub fn parse_mig_minors(text: &str) -> BTreeMap<String, u32> {
    let entry = |line: &str| {
        let (name, minor) = line.split_once(' ')?;
        Some((name.to_owned(), minor.trim().parse().ok()?))
    };
    text.lines().filter_map(entry).collect()
}

/// Enables the extras whose kernel modules are loaded, but only under the GPU Operator, which does
/// the same. NVIDIA's plugin alone does not, and MOFED gives a container the InfiniBand devices.
fn operator_extras(host: &Dir) -> Result<Extras, ReadError> {
    if !host.has(operator::DRIVER_READY)? {
        return Ok(Extras::default());
    }
    let modules = optional(host.text("proc/modules"))?.unwrap_or_default();
    let is_loaded = |name| modules.lines().any(|it| it.split(' ').next() == Some(name));
    Ok(Extras {
        gdrcopy: is_loaded("gdrdrv"),
        gds: is_loaded("nvidia_fs"),
        mofed: is_loaded("nvidia_fs"),
    })
}
