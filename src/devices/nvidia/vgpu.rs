//! Recognizes a virtual GPU by its PCI config space, where the hypervisor leaves its driver's
//! version.

use std::iter::successors;

use serde::{Deserialize, Serialize};

const STATUS: usize = 0x06;
const HAS_CAPABILITIES: u8 = 0x10;
const FIRST_CAPABILITY: usize = 0x34;
const VENDOR_CAPABILITY: u8 = 0x09;
/// A chain that is longer has a loop.
const MAX_LINKS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Vgpu {
    Absent,
    /// With the hypervisor's driver, if it is named.
    Present(Option<HostDriver>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostDriver {
    pub version: String,
    pub branch: String,
}

impl Vgpu {
    /// `None` for a device that is not one.
    pub fn in_config_space(space: &[u8]) -> Option<Self> {
        let records = vendor_capability(space)?.get(3..)?.strip_prefix(b"VF")?;
        Some(Self::Present(host_driver(records)))
    }
}

/// Each capability begins with its ID and the place of the next; a vendor's then has its length.
fn vendor_capability(space: &[u8]) -> Option<&[u8]> {
    if space.get(STATUS)? & HAS_CAPABILITIES == 0 {
        return None;
    }
    let follow = |link: Option<&u8>| space.get(usize::from(*link.filter(|&&at| at != 0)?)..);
    let capability = successors(follow(space.get(FIRST_CAPABILITY)), |it| follow(it.get(1)))
        .take(MAX_LINKS)
        .take_while(|it| it.first() != Some(&0xff))
        .find(|it| it.first() == Some(&VENDOR_CAPABILITY))?;
    capability.get(..usize::from(*capability.get(2)?))
}

/// Each record begins with its ID and its length. Record 0 has two texts of ten bytes.
fn host_driver(records: &[u8]) -> Option<HostDriver> {
    let record = successors(Some(records), |it| it.get(usize::from(*it.get(1)?)..))
        .take(MAX_LINKS)
        .find(|it| it.first() == Some(&0))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim_matches('\0').to_owned();
    Some(HostDriver {
        version: text(record.get(2..12)?),
        branch: text(record.get(12..22)?),
    })
}
