//! The opaque configs of NVIDIA's driver. Of these, time-slicing is supported.

use std::{path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use serde::{Deserialize, de::IgnoredAny};
use tokio::{process::Command, time::timeout};

use crate::{
    devices::{
        dra::{ClaimConfigs, HardwareId, OpaqueConfig},
        nvidia::{cdi, config::NvidiaConfig},
    },
    files::blocking::BlockingTask,
    text::showable,
};

/// The kubelet allows 45 s for a whole claim.
const SMI_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Parameters {
    #[serde(rename = "apiVersion")]
    _version: ApiVersion,
    kind: Kind,
    sharing: Option<Sharing>,
    /// Of a `VfioDeviceConfig`.
    #[serde(rename = "iommu")]
    _iommu: Option<IgnoredAny>,
}

#[derive(Deserialize)]
enum ApiVersion {
    #[serde(rename = "resource.nvidia.com/v1beta1")]
    V1Beta1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Kind {
    #[serde(rename = "GpuConfig")]
    Gpu,
    #[serde(rename = "MigDeviceConfig")]
    Mig,
    #[serde(rename = "VfioDeviceConfig")]
    Vfio,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Sharing {
    strategy: Strategy,
    time_slicing_config: Option<TimeSlicing>,
    mps_config: Option<IgnoredAny>,
}

#[derive(PartialEq, Eq, Deserialize)]
enum Strategy {
    TimeSlicing,
    #[serde(rename = "MPS")]
    Mps,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TimeSlicing {
    interval: Option<Interval>,
}

/// With `nvidia-smi`'s numbers.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum Interval {
    Default = 0,
    Short = 1,
    Medium = 2,
    Long = 3,
}

/// A device's setting is the number of its time slice's length.
pub struct NvidiaClaimConfigs {
    pub host_root: PathBuf,
    pub config: Arc<NvidiaConfig>,
}

#[tonic::async_trait]
impl ClaimConfigs for NvidiaClaimConfigs {
    fn setting(
        &self,
        configs: &[OpaqueConfig],
        device: &HardwareId,
    ) -> Result<Option<String>, String> {
        let kind = if device.uuid == device.gpu {
            Kind::Gpu
        } else {
            Kind::Mig
        };
        let mut sharing = None;
        for config in configs {
            let parameters = Parameters::deserialize(&config.parameters)
                .map_err(|error| showable(&error.to_string(), 512))?;
            match parameters.kind {
                Kind::Vfio => return Err("nodemark does not support VfioDeviceConfig".into()),
                other if other == kind => sharing = parameters.sharing,
                _ if !config.names_request => {}
                Kind::Gpu => {
                    return Err("a GpuConfig names its request, but it is a MIG device".into());
                }
                Kind::Mig => {
                    return Err("a MigDeviceConfig names its request, but it is a whole GPU".into());
                }
            }
        }
        let Some(sharing) = sharing else {
            return Ok(None);
        };
        if sharing.strategy == Strategy::Mps || sharing.mps_config.is_some() {
            return Err("nodemark does not support MPS for a claim; use TimeSlicing, or the device plugin's sharing.mps".into());
        }
        if kind == Kind::Mig && sharing.time_slicing_config.is_some() {
            return Err("a MigDeviceConfig has no timeSlicingConfig".into());
        }
        let interval = sharing.time_slicing_config.and_then(|it| it.interval);
        Ok(interval
            .filter(|&it| it != Interval::Default)
            .map(|it| (it as u8).to_string()))
    }

    /// NVML has no call for this.
    async fn apply(&self, uuid: &str, setting: Option<&str>) -> Result<(), String> {
        let set = async {
            let (host_root, config) = (self.host_root.clone(), self.config.clone());
            let found = BlockingTask::default()
                .run(move || cdi::find_smi(&host_root, &config))
                .await;
            let (program, nvml) = found.ok().flatten().ok_or("the driver has no nvidia-smi")?;
            let mut command = Command::new(program);
            command.args([
                "compute-policy",
                "-i",
                uuid,
                "--set-timeslice",
                setting.unwrap_or("0"),
            ]);
            // The worker's image does not have the driver's libraries.
            command
                .env("LD_PRELOAD", nvml)
                .stdin(Stdio::null())
                .kill_on_drop(true);
            let output = timeout(SMI_DEADLINE, command.output()).await;
            let output =
                output.map_err(|_| format!("nvidia-smi did not end within {SMI_DEADLINE:?}"))?;
            let output = output.map_err(|cause| format!("cannot run nvidia-smi: {cause}"))?;
            if output.status.success() {
                return Ok(());
            }
            let text = [output.stdout, output.stderr].concat();
            Err(format!(
                "nvidia-smi says: {}",
                showable(String::from_utf8_lossy(&text).trim(), 512)
            ))
        };
        set.await
            .map_err(|cause: String| format!("cannot set the time slice of {uuid}: {cause}"))
    }
}
