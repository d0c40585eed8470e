//! Builds the patch that turns a pod's aliases into real names, and sets the environment variables
//! that the container runtime's hook reads. It does no I/O.
//!
//! The rewrite is idempotent, since the API server may call the webhook again for the same pod.

mod request;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use json_patch::{AddOperation, PatchOperation, RemoveOperation, jsonptr::PointerBuf};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use self::request::{FpgaRequest, RequestError};
use super::mappings::{Aliases, Bitstream};
use crate::{api::fpga::RESOURCE_PREFIX, text::shorten};

/// The limit on FPGAs in all of a pod's containers. Each may add two variables to the patch.
const MAX_FPGAS: usize = 1024;
/// The limit on reserved variables in a pod. Removing each is one more patch operation, and the API
/// server is slow to apply many.
const MAX_VARIABLES: usize = 2 * MAX_FPGAS;
const REGION_VARIABLE: &str = "FPGA_REGION";
const AFU_VARIABLE: &str = "FPGA_AFU";

/// The few fields of a Pod that are read here. The patch leaves all others as they are.
#[derive(Deserialize)]
pub struct Pod {
    spec: PodSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodSpec {
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    #[serde(default)]
    resources: ContainerResources,
    #[serde(default)]
    env: Vec<EnvVar>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerResources {
    limits: BTreeMap<String, Quantity>,
    requests: BTreeMap<String, Quantity>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EnvVar {
    name: String,
    #[serde(default)]
    value: String,
    value_from: Option<IgnoredAny>,
}

impl EnvVar {
    /// Returns whether the hook reads this variable, so that only the webhook may set it.
    fn is_reserved(&self) -> bool {
        self.name.starts_with(REGION_VARIABLE) || self.name.starts_with(AFU_VARIABLE)
    }

    /// Returns the name and the value, unless the value comes from `valueFrom`.
    fn as_plain(&self) -> Option<(&str, &str)> {
        (self.value_from.is_none()).then_some((&self.name, &self.value))
    }
}

impl ContainerResources {
    /// Returns the names of the FPGA resources. One that has both a limit and a request comes
    /// twice.
    fn fpgas(&self) -> impl Iterator<Item = &String> {
        let all = self.limits.keys().chain(self.requests.keys());
        all.filter(|name| name.starts_with(RESOURCE_PREFIX))
    }
}

/// Why a pod is denied.
#[derive(Debug, thiserror::Error)]
#[error("container {container:?}: {cause}")]
pub struct Denial {
    container: String,
    cause: RequestError,
}

/// Returns the patch operations for `pod`, given the aliases of its namespace.
pub fn rewrite(pod: &Pod, aliases: &Aliases) -> Result<Vec<PatchOperation>, Denial> {
    let lists = [
        ("initContainers", &pod.spec.init_containers),
        ("containers", &pod.spec.containers),
    ];
    let containers = lists.into_iter().flat_map(|(field, list)| {
        let numbered = list.iter().flatten().enumerate();
        numbered.map(move |(index, container)| (field, index, container))
    });
    let mut operations = Vec::new();
    if !(containers.clone()).any(|(.., it)| it.resources.fpgas().next().is_some()) {
        return Ok(operations);
    }
    let (mut remaining, mut variables) = (MAX_FPGAS, 0);
    for (field, index, container) in containers {
        let deny = |cause| Denial {
            container: shorten(&container.name, 253),
            cause,
        };
        variables += container.env.iter().filter(|it| it.is_reserved()).count();
        if variables > MAX_VARIABLES {
            return Err(deny(RequestError::TooManyVariables));
        }
        let fpga_request = FpgaRequest::of(container, aliases, &mut remaining).map_err(deny)?;
        let mut patcher = ContainerPatcher {
            container: ["spec", field, &index.to_string()].map(str::to_owned),
            operations: &mut operations,
        };
        patcher.set_resources(&container.resources, &fpga_request);
        patcher.set_variables(&container.env, &fpga_request.bitstreams);
    }
    Ok(operations)
}

/// The names of the variables for a container's FPGA number `n`, which counts from 1.
fn variable_names(n: usize) -> [String; 2] {
    [REGION_VARIABLE, AFU_VARIABLE].map(|prefix| format!("{prefix}_{n}"))
}

/// Adds the patch operations for one container.
struct ContainerPatcher<'a> {
    /// The start of the JSON pointer to the container.
    container: [String; 3],
    operations: &'a mut Vec<PatchOperation>,
}

impl ContainerPatcher<'_> {
    fn set_resources(&mut self, resources: &ContainerResources, fpga_request: &FpgaRequest) {
        if fpga_request.aliases.is_empty() {
            return;
        }
        for (field, written) in [
            ("limits", &resources.limits),
            ("requests", &resources.requests),
        ] {
            if written.is_empty() {
                self.add(&["resources", field], json!({}));
            }
            for alias in fpga_request
                .aliases
                .iter()
                .filter(|&&it| written.contains_key(it))
            {
                self.remove(&["resources", field, alias]);
            }
            for (resource, count) in &fpga_request.counts {
                self.add(&["resources", field, resource], count.to_string().into());
            }
        }
    }

    /// Replaces the reserved variables with those for `bitstreams`. The patch does not touch other
    /// variables, so they keep their order and their sources.
    fn set_variables(&mut self, env: &[EnvVar], bitstreams: &[&Bitstream]) {
        let wanted: Vec<_> = (bitstreams.iter().zip(1..))
            .flat_map(|(it, n)| {
                variable_names(n)
                    .into_iter()
                    .zip([&it.interface_id, &it.afu_id])
            })
            .collect();
        let reserved = env.iter().enumerate().filter(|(_, it)| it.is_reserved());
        let present = reserved.clone().map(|(_, variable)| variable.as_plain());
        if present.eq((wanted.iter()).map(|(name, value)| Some((name.as_str(), value.as_str())))) {
            return;
        }
        for (index, _) in reserved.rev() {
            self.remove(&["env", &index.to_string()]);
        }
        if env.is_empty() {
            self.add(&["env"], json!([]));
        }
        for (name, value) in wanted {
            self.add(&["env", "-"], json!({"name": name, "value": value}));
        }
    }

    fn add(&mut self, below: &[&str], value: Value) {
        let path = self.path(below);
        (self.operations).push(PatchOperation::Add(AddOperation { path, value }));
    }

    fn remove(&mut self, below: &[&str]) {
        let path = self.path(below);
        (self.operations).push(PatchOperation::Remove(RemoveOperation { path }));
    }

    fn path(&self, below: &[&str]) -> PointerBuf {
        let container = self.container.iter().map(String::as_str);
        PointerBuf::from_tokens(container.chain(below.iter().copied()))
    }
}
