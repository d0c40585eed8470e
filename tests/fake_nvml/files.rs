//! The files in /sys, /proc and /dev through which the kernel shows a machine's GPUs, under a fake
//! host root.

use std::{fmt::Write, fs, os::unix::fs::symlink, path::Path};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use super::{Gpu, Machine};

const PCI: &str = "sys/bus/pci/devices";

/// Replaces a file atomically, since the worker may be reading it.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) {
    let temporary = path.with_extension("draft");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&temporary, content).unwrap();
    fs::rename(temporary, path).unwrap();
}

/// Writes the files of `machine`, and removes those of the GPUs in `before` that it no longer has.
pub fn lay_out(root: &Path, before: &[Gpu], machine: &Machine) {
    fs::create_dir_all(root.join(PCI)).unwrap();
    for gpu in before {
        if machine.gpus.iter().all(|it| it.bus_id != gpu.bus_id) {
            fs::remove_dir_all(root.join(PCI).join(&gpu.bus_id)).unwrap();
            fs::remove_file(root.join(format!("dev/nvidia{}", gpu.slot))).unwrap();
        }
    }
    for name in ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"] {
        device_node(root, name);
    }
    let mut minors = "config 1\nmonitor 2\n".to_owned();
    for gpu in &machine.gpus {
        pci_device(root, gpu);
        device_node(root, &format!("nvidia{}", gpu.slot));
        for instance in 1..=gpu.mig_devices().len() {
            let minor = 3 + 135 * usize::from(gpu.slot) + 9 * instance;
            for (part, minor) in [("", minor), ("/ci0", minor + 1)] {
                writeln!(minors, "gpu{}/gi{instance}{part}/access {minor}", gpu.slot).unwrap();
                device_node(root, &format!("nvidia-caps/nvidia-cap{minor}"));
            }
        }
    }
    replace(&root.join("proc/driver/nvidia-caps/mig-minors"), minors);
}

fn pci_device(root: &Path, gpu: &Gpu) {
    let folder = root.join(PCI).join(&gpu.bus_id);
    // A new device's folder is built elsewhere and renamed, so that it appears complete.
    let temporary = if folder.exists() {
        folder.clone()
    } else {
        root.join("sys/draft")
    };
    for (file, value) in [
        ("class", format!("{:#08x}", gpu.pci_class).as_str()),
        ("vendor", "0x10de"),
        ("device", "0x20b0"),
        ("subsystem_vendor", "0x10de"),
        ("subsystem_device", "0x134f"),
        ("numa_node", &gpu.numa_node.to_string()),
    ] {
        replace(&temporary.join(file), format!("{value}\n"));
    }
    fs::create_dir_all(root.join("sys/bus/pci/drivers").join(gpu.driver)).unwrap();
    symlink(
        format!("../../drivers/{}", gpu.driver),
        temporary.join("draft"),
    )
    .unwrap();
    fs::rename(temporary.join("draft"), temporary.join("driver")).unwrap();
    fs::rename(temporary, folder).unwrap();
}

/// Creates a device node with the numbers of `/dev/null`, so that a container can be given it.
/// Without root, this creates an empty file.
fn device_node(root: &Path, name: &str) {
    let path = root.join("dev").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
    if !path.exists() && mknodat(CWD, &path, kind, mode, makedev(1, 3)).is_err() {
        fs::write(path, "").unwrap();
    }
}
