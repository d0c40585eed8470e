//! The kubelet's messages, and how ours become them.

use prost::Message;

use crate::devices::resource::{self, Grant};

pub use self::generated::*;

/// From `proto/kubelet/v1beta1`.
#[allow(
    clippy::pedantic,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
mod generated {
    tonic::include_proto!("v1beta1");
}

pub const VERSION: &str = "v1beta1";
pub const HEALTHY: &str = "Healthy";
pub const OPTIONS: DevicePluginOptions = DevicePluginOptions {
    pre_start_required: false,
    get_preferred_allocation_available: true,
};
/// The kubelet ends a stream that sends it a larger message.
const MAX_LIST_BYTES: usize = 4 << 20;

/// As many of `devices` as the kubelet takes.
pub fn list(devices: &[resource::Device]) -> ListAndWatchResponse {
    let mut bytes = 0;
    let fits = |device: &Device| {
        let length = device.encoded_len();
        bytes += 1 + prost::length_delimiter_len(length) + length;
        bytes <= MAX_LIST_BYTES
    };
    ListAndWatchResponse {
        devices: devices.iter().map(Device::from).take_while(fits).collect(),
    }
}

impl From<&resource::Device> for Device {
    fn from(device: &resource::Device) -> Self {
        Self {
            id: device.id.clone(),
            health: if device.healthy { HEALTHY } else { "Unhealthy" }.into(),
            topology: device.numa_node.map(|node| TopologyInfo {
                nodes: vec![NumaNode { id: node.into() }],
            }),
        }
    }
}

impl From<Grant> for ContainerAllocateResponse {
    fn from(grant: Grant) -> Self {
        let mounts = grant.mounts.into_iter().map(|mount| Mount {
            container_path: mount.container_path,
            host_path: mount.host_path,
            read_only: mount.read_only,
        });
        let devices = grant.nodes.into_iter().map(|node| DeviceSpec {
            container_path: node.container_path,
            host_path: node.host_path,
            permissions: node.permissions.into(),
        });
        let cdi_devices = grant.cdi_devices.into_iter();
        Self {
            envs: grant.variables,
            mounts: mounts.collect(),
            devices: devices.collect(),
            annotations: grant.annotations,
            cdi_devices: cdi_devices.map(|name| CdiDevice { name }).collect(),
        }
    }
}
