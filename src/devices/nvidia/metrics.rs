//! The worker's metrics about NVIDIA GPUs.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{
    devices::{dra::DraMetrics, publisher::ListedGpu},
    text::showable,
};

type SeriesLabels = Vec<(&'static str, String)>;

#[derive(Clone, Debug, Default)]
pub struct NvidiaMetrics {
    pub config_error: Gauge,
    pub xids: XidCounter,
    pub dra: DraMetrics,
    healthy: Family<SeriesLabels, Gauge>,
}

#[derive(Clone, Debug, Default)]
pub struct XidCounter(Family<SeriesLabels, Counter>);

impl NvidiaMetrics {
    pub fn register(&self, registry: &mut Registry) {
        let help = "1 while NVIDIA's config is bad, or the named one is missing";
        registry.register("nvidia_config_error", help, self.config_error.clone());
        let help =
            "Xids from NVML and the kernel log, by GPU and number, whether or not they are faults";
        registry.register("gpu_xids", help, self.xids.0.clone());
        let help = "0 while the GPU with this UUID, or one of its MIG devices, is unhealthy";
        registry.register("gpu_healthy", help, self.healthy.clone());
        self.dra.register(registry);
    }

    /// Replaces every GPU's series, so that one that has left the machine has none.
    pub fn set_health(&self, gpus: &[ListedGpu], is_healthy: impl Fn(&ListedGpu) -> bool) {
        self.healthy.clear();
        for gpu in gpus {
            let series = self.healthy.get_or_create(&vec![uuid_label(gpu.uuid)]);
            series.set(is_healthy(gpu).into());
        }
    }
}

impl XidCounter {
    pub fn inc(&self, gpu: &str, xid: u64) {
        let labels = vec![uuid_label(gpu), ("xid", xid.to_string())];
        self.0.get_or_create(&labels).inc();
    }
}

fn uuid_label(uuid: &str) -> (&'static str, String) {
    ("uuid", showable(uuid, 96))
}
