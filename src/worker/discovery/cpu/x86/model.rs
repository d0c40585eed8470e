//! Who made the CPU, which one it is, and the hypervisor that it runs under.

use super::{
    CpuModel,
    leaves::{HYPERVISOR, Leaves, bit, signature},
};

/// The makers of CPUs and of hypervisors, each with its signatures.
const VENDORS: [(&str, &[&str]); 18] = [
    ("ACRN", &["ACRNACRNACRN"]),
    ("AMD", &["AuthenticAMD", "AMDisbetter!"]),
    ("Apple", &["Apple VZ"]),
    ("Bhyve", &["bhyve bhyve "]),
    ("Hygon", &["HygonGenuine"]),
    ("Intel", &["GenuineIntel"]),
    ("KVM", &["KVMKVMKVM", "Linux KVM Hv"]),
    ("MSVM", &["Microsoft Hv"]),
    ("NSC", &["Geode by NSC"]),
    ("QEMU", &["TCGTCGTCGTCG"]),
    ("QNX", &["QNXQVMBSQG"]),
    ("RDC", &["Genuine  RDC"]),
    ("SiS", &["SiS SiS SiS ", "RiseRiseRise", "Vortex86 SoC"]),
    ("SRE", &["SRESRESRESRE"]),
    ("Transmeta", &["GenuineTMx86", "TransmetaCPU"]),
    ("VIA", &["CentaurHauls", "VIA VIA VIA "]),
    ("VMware", &["VMwareVMware"]),
    ("XenHVM", &["XenVMMXenVMM"]),
];

pub fn decode(leaves: &Leaves) -> CpuModel {
    let [_, ebx, ecx, edx] = leaves.get(0, 0);
    let [version, _, features, _] = leaves.get(1, 0);
    let (family, id) = (version >> 8 & 0xf, version >> 4 & 0xf);
    let (extended_family, extended_id) = (version >> 20 & 0xff, version >> 16 & 0xf);
    let (family, id) = match family {
        0x6 => (family, extended_id << 4 | id),
        0xf => (family + extended_family, extended_id << 4 | id),
        _ => (family, id),
    };
    CpuModel {
        vendor: vendor(&signature([ebx, edx, ecx])),
        family,
        id,
        hypervisor: bit(features, 31).then(|| hypervisor(leaves)),
    }
}

fn vendor(signature: &[u8]) -> Option<&'static str> {
    VENDORS
        .iter()
        .find(|(_, known)| known.iter().any(|known| known.as_bytes() == signature))
        .map(|&(name, _)| name)
}

fn hypervisor(leaves: &Leaves) -> String {
    let [_, ebx, ecx, edx] = leaves.get(HYPERVISOR, 0);
    let signature = signature([ebx, ecx, edx]);
    match vendor(&signature) {
        Some(name) => name.to_ascii_lowercase(),
        None if signature.is_empty() => "unknown".to_owned(),
        None => label_characters(&signature),
    }
}

/// `text` with one `_` for each run of bytes that a label's value may not hold.
fn label_characters(text: &[u8]) -> String {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    text.chunk_by(|&a, &b| !allowed(a) && !allowed(b))
        .map(|run| match *run {
            [byte] if allowed(byte) => char::from(byte),
            _ => '_',
        })
        .collect()
}
