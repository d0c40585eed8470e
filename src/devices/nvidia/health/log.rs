//! What NVIDIA's drivers write to the kernel log.
//!
//! A message counts only if it begins as the driver's do, since others can quote text that a
//! program has chosen. So can an Xid, in the name of its process, which has at most 15 bytes.

use super::xid::FELL_OFF_THE_BUS;

/// Far above the highest that NVIDIA has assigned. Each Xid is a series of a metric.
const MAX_XID: u64 = 999;
/// The NVLink errors whose message says `Fatal` or `Nonfatal`.
const XIDS_WITH_SEVERITY: std::ops::RangeInclusive<u64> = 144..=150;

/// A PCI address without its function, which Xids leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PciSlot([u32; 3]);

impl PciSlot {
    /// Reads `0000:07:00` or `0000:07:00.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text
            .split([':', '.'])
            .map(|it| u32::from_str_radix(it, 16).ok());
        Some(Self([numbers.next()??, numbers.next()??, numbers.next()??]))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum DriverMessage {
    Xid(LoggedXid),
    /// An error of an NVSwitch.
    Sxid(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub struct LoggedXid {
    pub slot: PciSlot,
    pub xid: u64,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    /// The driver calls this NVLink error `Nonfatal`.
    pub is_nonfatal: bool,
    /// The new recovery action, which Xid 154 names.
    pub recovery_action: Option<u32>,
}

/// A quick test for the messages that [`LogParser`] may have a use for.
pub fn is_from_driver(message: &str) -> bool {
    message.starts_with("NVRM: ") || message.starts_with("nvidia-nvswitch")
}

/// Whether an NVSwitch's error ends the work of every GPU on its fabric.
pub fn is_fatal_sxid(sxid: u64) -> bool {
    matches!(sxid, 10003 | 12020 | 22003 | 22011 | 23001..=23017)
}

#[derive(Default)]
pub struct LogParser {
    /// The GPU that a message of several lines has begun to describe.
    subject: Option<PciSlot>,
}

impl LogParser {
    pub fn parse(&mut self, message: &str) -> Option<DriverMessage> {
        if message.starts_with("nvidia-nvswitch") {
            let (_, rest) = message.split_once("SXid (")?.1.split_once("): ")?;
            return rest
                .split(',')
                .next()?
                .parse()
                .ok()
                .map(DriverMessage::Sxid);
        }
        if message.starts_with("NVRM: Xid ") {
            return xid(message).map(DriverMessage::Xid);
        }
        let text = message.strip_prefix("NVRM: ")?;
        let address = ["The NVIDIA GPU ", "GPU at ", "GPU "]
            .iter()
            .find_map(|it| text.strip_prefix(it));
        if let Some(address) = address {
            self.subject = PciSlot::parse(address.trim_start_matches("PCI:"));
        }
        let slot = self
            .subject
            .take_if(|_| text.contains("fallen off the bus"))?;
        Some(DriverMessage::Xid(LoggedXid {
            slot,
            xid: FELL_OFF_THE_BUS,
            gpu_instance: None,
            compute_instance: None,
            is_nonfatal: false,
            recovery_action: None,
        }))
    }
}

fn xid(message: &str) -> Option<LoggedXid> {
    let (place, rest) = message.strip_prefix("NVRM: Xid (")?.split_once("): ")?;
    let mut words = place.split(' ');
    let slot = PciSlot::parse(words.next()?.trim_start_matches("PCI:"))?;
    let instance = |name| {
        words
            .clone()
            .find_map(|word| word.strip_prefix(name)?.parse().ok())
    };
    let xid = rest
        .split([',', ' '])
        .next()?
        .parse()
        .ok()
        .filter(|&xid| xid <= MAX_XID)?;
    let action = || {
        let (_, change) = message.split_once("GPU recovery action changed from ")?;
        u32::from_str_radix(change.split_once(" to 0x")?.1.split(' ').next()?, 16).ok()
    };
    Some(LoggedXid {
        slot,
        xid,
        gpu_instance: instance("GPU-I:"),
        compute_instance: instance("GPU-CI:"),
        is_nonfatal: XIDS_WITH_SEVERITY.contains(&xid)
            && message.contains(" Nonfatal ")
            && !message.contains(" Fatal "),
        recovery_action: action(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One short line for each message that means something.
    fn parsed(log: &str) -> Vec<String> {
        let mut parser = LogParser::default();
        let messages = log.lines().map(str::trim).filter(|it| is_from_driver(it));
        let show = |message| match message {
            DriverMessage::Sxid(sxid) => format!("switch {sxid}"),
            DriverMessage::Xid(it) => {
                let numbers = [it.gpu_instance, it.compute_instance, it.recovery_action];
                let numbers = numbers.map(|it| it.map_or("-".into(), |it| it.to_string()));
                let [domain, bus, _] = it.slot.0;
                format!(
                    "{domain:x}:{bus:x} {} {} {}",
                    it.xid,
                    numbers.join(""),
                    it.is_nonfatal
                )
            }
        };
        messages
            .filter_map(|it| parser.parse(it))
            .map(show)
            .collect()
    }

    #[test]
    fn each_form_that_the_drivers_write_is_read() {
        let log = r"NVRM: GPU at PCI:0000:91:00: GPU-b6c3b2be
            NVRM: Xid (PCI:0000:91:00): 119, pid=7, name=python, Timeout after 6s of waiting
            NVRM: Xid (0000:03:00): 14, Channel 00000001
            NVRM: Xid (PCI:0000:3b:00 GPU-I:05 GPU-CI:01): 95, pid=9, Uncontained: SM
            NVRM: Xid (PCI:0018:01:00): 149, NETIR_INT  Fatal   XC0 i0 Link -1
            NVRM: Xid (PCI:0018:01:00): 145, RLW_CTRL Nonfatal XC0 i0 Link 00
            NVRM: Xid (PCI:0018:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)
            NVRM: GPU 0000:0A:00.0: GPU has fallen off the bus.
            NVRM: The NVIDIA GPU 0000:0b:00.0\x0aNVRM: (PCI ID: 10de:2330) installed in this system has\x0aNVRM: fallen off the bus and is not responding to commands.
            NVRM: The NVIDIA GPU 0000:0c:00.0
            NVRM: (PCI ID: 10de:2330) installed in this system has
            NVRM: fallen off the bus and is not responding to commands.
            nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 12028, Non-fatal, Link 32 egress error";
        let expected = [
            "0:91 119 --- false",
            "0:3 14 --- false",
            "0:3b 95 51- false",
            "18:1 149 --- false",
            "18:1 145 --- true",
            "18:1 154 --4 false",
            "0:a 79 --- false",
            "0:b 79 --- false",
            "0:c 79 --- false",
            "switch 12028",
        ];
        assert_eq!(parsed(log), expected);
    }

    #[test]
    fn text_that_a_program_chooses_raises_no_fault_and_hides_none() {
        let log = "audit: name=NVRM: Xid (PCI:0000:07:00): 79, GPU has fallen off the bus
            NVRM: Xid (PCI:0000:07:00): 99999999999999999999, x
            NVRM: Xid (PCI::::): 79, x
            NVRM: fallen off the bus
            NVRM: Xid (PCI:0000:07:00): 149, name=a Nonfatal b, NETIR Fatal XC0
            NVRM: Xid (PCI:0000:07:00): 74, name=a Nonfatal b, NVLink: fatal error";
        assert_eq!(parsed(log), ["0:7 149 --- false", "0:7 74 --- false"]);
    }
}
