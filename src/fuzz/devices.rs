//! The targets for what the device providers read.

use super::{assert_printable, parts, scratch::ScratchDir};
use crate::devices::{
    PortScan,
    faults::file::FaultFile,
    kernel_log::KernelLog,
    nvidia::{self, HealthPolicy, Vgpu, parse_mig_minors},
};

pub fn fault_file(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    let file = FaultFile::new(scratch.path().join("faults.json"));
    scratch.write(file.path(), input);
    let Ok(faults) = file.read() else {
        return false;
    };
    let written = serde_json::to_vec(&faults).unwrap();
    assert_eq!(serde_json::from_slice(&written).ok(), Some(faults));
    true
}

pub fn kernel_log(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    scratch.write("dev/kmsg", input);
    let records = KernelLog::new(scratch.path(), nvidia::log::is_from_driver).read(&mut None, None);
    let mut parser = nvidia::log::LogParser::default();
    records
        .unwrap()
        .iter()
        .filter_map(|it| parser.parse(&it.message))
        .count()
        > 0
}

/// Takes a list of Xids and checks, the driver's list of MIG minors, and a GPU's PCI config space.
pub fn gpu_host(input: &[u8]) -> bool {
    let mut parts = parts(input);
    let mut text = || String::from_utf8_lossy(parts.next().unwrap_or_default());
    let (list, minors) = (text(), text());
    let policy = HealthPolicy::parse(|_| Some(list.to_string()));
    policy.warnings().iter().for_each(assert_printable);
    let vgpu = Vgpu::in_config_space(parts.next().unwrap_or_default());
    !parse_mig_minors(&minors).is_empty() && policy.warnings().is_empty() && vgpu.is_some()
}

/// Takes the contents of the sysfs files of one RDMA port.
pub fn rdma_port(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    let names = ["state", "rate", "link_layer", "counters/link_downed"];
    for (name, content) in names.iter().zip(parts(input)) {
        scratch.write(
            format!("sys/class/infiniband/mlx5_0/ports/1/{name}"),
            content,
        );
    }
    let ports = PortScan::read(scratch.path()).ports.unwrap().unwrap();
    let texts = ports.iter().flat_map(|it| [&it.state, &it.link_layer]);
    texts.flatten().for_each(assert_printable);
    (ports.iter()).any(|port| port.is_up() == Some(true) && port.rate.is_some())
}
