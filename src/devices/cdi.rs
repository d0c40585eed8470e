//! The part of the Container Device Interface's format that we write, and how specs get onto the host.
//!
//! No spec is ever removed: a container that was granted a device needs it for each restart,
//! whether the worker runs or not, and whatever the config has become.

use std::{io, path::PathBuf};

use serde::Serialize;

use crate::files::{root::Root, write::update_file};

const FOLDER: &str = "/var/run/cdi";

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiSpec {
    cdi_version: &'static str,
    kind: String,
    devices: Vec<CdiDevice>,
    /// The edits that a container gets with any of the devices.
    container_edits: Edits,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiDevice {
    pub name: String,
    /// A runtime refuses the whole file if these are empty.
    pub container_edits: Edits,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Edits {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_nodes: Vec<CdiNode>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<Hook>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<CdiMount>,
}

/// It has no device numbers, which change when a module is loaded again. The runtime looks them up.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiNode {
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hook {
    #[serde(rename = "hookName")]
    pub stage: &'static str,
    pub path: String,
    pub args: Vec<String>,
    pub env: &'static [&'static str],
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiMount {
    pub host_path: String,
    pub container_path: String,
    pub options: &'static [&'static str],
}

impl CdiSpec {
    /// Declares the oldest CDI version that has every field used, since a runtime refuses a version
    /// newer than its own.
    pub fn new(vendor: &str, class: &str, devices: Vec<CdiDevice>, common: Edits) -> Self {
        let is_moved = |edits: &Edits| edits.device_nodes.iter().any(|it| it.host_path.is_some());
        let is_numbered = |name: &str| name.starts_with(|c: char| c.is_ascii_digit());
        let needs_0_5 = is_moved(&common)
            || (devices.iter()).any(|it| is_moved(&it.container_edits) || is_numbered(&it.name));
        Self {
            cdi_version: if needs_0_5 { "0.5.0" } else { "0.3.0" },
            kind: format!("{vendor}/{class}"),
            devices,
            container_edits: common,
        }
    }

    pub fn write(&self, host: &Root) -> Result<(), WriteError> {
        let name = format!("{}.json", self.kind.replace('/', "-"));
        write_file(host, &name, || Ok(serde_json::to_vec_pretty(self)?))
    }
}

/// One bad name makes a runtime refuse the whole file.
pub fn is_device_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|c| is_plain(c) || "_-.:".contains(c))
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write the CDI spec {file:?}: {cause}")]
pub struct WriteError {
    pub file: PathBuf,
    pub cause: io::Error,
}

/// Writes a spec into the host's CDI folder. It blocks. Runtimes watch that folder, so the file
/// is replaced in one step, and only if its content differs.
pub fn write_file(
    host: &Root,
    name: &str,
    content: impl FnOnce() -> io::Result<Vec<u8>>,
) -> Result<(), WriteError> {
    let file = host.locate(FOLDER).join(name);
    let written = content().and_then(|content| update_file(&file, &content));
    written.map_err(|cause| WriteError { file, cause })
}
