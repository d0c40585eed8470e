//! What a provider offers through DRA.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::Device;
use serde_json::Value;
use tokio::time::Instant;

use crate::devices::holders::PodRef;

/// The attribute that ties a device in a slice to the hardware.
pub const UUID_ATTRIBUTE: &str = "uuid";

pub struct DraOffer {
    /// When the provider began the look at the host that this comes from, in which it also wrote the
    /// CDI spec.
    pub checked_at: Instant,
    /// The devices that DRA owns, in any state.
    pub devices: Vec<DraDevice>,
    pub configs: Arc<dyn ClaimConfigs>,
}

/// A GPU, or a partition of one.
#[derive(Clone, Debug)]
pub struct DraDevice {
    /// Its name, attributes and capacity.
    pub spec: Device,
    pub hardware: HardwareId,
    /// As `vendor/class=device`.
    pub cdi_name: String,
    pub state: DeviceState,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct HardwareId {
    /// The GPU's UUID.
    pub gpu: String,
    /// The GPU's UUID again, or the partition's.
    pub uuid: String,
}

/// Only a device that is `Offered` is in the slice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    Offered,
    /// It is about to be handed out in another way. A claim that was allocated in time is still prepared.
    Leaving,
    /// This pod has it from a device plugin.
    HeldByPlugin(PodRef),
    Cordoned,
    Unhealthy(String),
}

/// What a vendor's opaque configs mean.
#[tonic::async_trait]
pub trait ClaimConfigs: Send + Sync {
    /// The setting that `configs` ask for on `device`, or `None` for the default. They are in the
    /// order of their precedence, the weakest first. An error fails the claim.
    fn setting(
        &self,
        configs: &[OpaqueConfig],
        device: &HardwareId,
    ) -> Result<Option<String>, String>;

    /// Gives the device with this UUID a setting, or with `None` the default.
    async fn apply(&self, uuid: &str, setting: Option<&str>) -> Result<(), String>;
}

/// One config of a claim or of its class that is for a device's request.
#[derive(Clone, Debug)]
pub struct OpaqueConfig {
    pub parameters: Value,
    /// It names the request, and is not just for all of them.
    pub names_request: bool,
}

impl DraOffer {
    /// The devices for the slice.
    pub fn offered(&self) -> Vec<Device> {
        let offered = self
            .devices
            .iter()
            .filter(|it| it.state == DeviceState::Offered);
        offered.map(|it| it.spec.clone()).collect()
    }
}
