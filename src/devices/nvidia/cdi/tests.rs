use std::{
    env::consts::ARCH,
    fs,
    os::unix::fs::{MetadataExt, symlink},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::{
    devices::nvidia::inventory::{Gpu, Mig, MigDevice},
    files::yaml,
};

const VERSION: &str = "550.54.15";

struct FakeDriverHost {
    root: TempDir,
    inventory: Inventory,
    config: Value,
    disabled_hooks: &'static str,
}

impl FakeDriverHost {
    /// Two GPUs, with the driver and its device nodes in `driver_root`.
    fn new(driver_root: &str) -> Self {
        let gpu = |index| Gpu {
            index,
            uuid: format!("GPU-{index}"),
            minor: Some(index + 4),
            bus_id: format!("0000:0{index}:00.0"),
            ..Gpu::default()
        };
        let machine = Self {
            root: TempDir::new().unwrap(),
            inventory: Inventory {
                driver_version: VERSION.into(),
                gpus: vec![gpu(0), gpu(1)],
                ..Inventory::default()
            },
            config: json!({"flags": {
                "nvidiaDriverRoot": driver_root,
                "plugin": {"deviceListStrategy": "cdi-cri", "containerDriverRoot": "/nowhere"},
            }}),
            disabled_hooks: "",
        };
        machine.add("/usr/bin/nvidia-ctk, /run/lock, /var/run -> /run");
        for entry in [
            "/dev/nvidiactl",
            "/dev/nvidia-uvm",
            "/usr/bin/nvidia-smi",
            "/lib64 -> /usr/lib64",
            "/usr/lib64/libc.so.6",
            "/usr/lib64/libcuda.so.535.1",
            "/usr/lib64/libcuda.so.$V",
            "/usr/lib64/libnvidia-nvvm.so.$V",
            "/usr/lib64/libnvidia-nvvm.so.4 -> /usr/lib64/libnvidia-nvvm.so.$V",
        ] {
            machine.add(&format!("{driver_root}{entry}"));
        }
        machine
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(&path[1..])
    }

    /// Empty files and links, with commas between them.
    fn add(&self, entries: &str) {
        for entry in entries.replace("$V", VERSION).split(", ") {
            let (path, target) = entry.split_once(" -> ").unwrap_or((entry, ""));
            let path = self.path(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match target {
                "" => fs::write(path, "").unwrap(),
                target => symlink(target, path).unwrap(),
            }
        }
    }

    fn write(&self) -> Result<SpecGaps, CdiError> {
        let documents = yaml::parse("config", self.config.to_string().as_bytes()).unwrap();
        let config: NvidiaConfig = documents[0].decode().unwrap().value;
        let (facts, hooks) = (HostFacts::default(), self.disabled_hooks);
        let inputs = SpecInputs {
            host_root: self.root.path(),
            inventory: &self.inventory,
            config: &config,
            facts: &facts,
            needs_claim_spec: config.serves_dra(),
        };
        write_with(inputs, hooks)
    }

    fn file(&self, class: &str) -> PathBuf {
        self.path(&format!(
            "/run/cdi/k8s.device-plugin.nvidia.com-{class}.json"
        ))
    }

    fn spec(&self, class: &str) -> Value {
        serde_json::from_slice(&fs::read(self.file(class)).unwrap()).unwrap()
    }

    /// The spec of the GPUs, after a write that has no warnings.
    #[track_caller]
    fn gpus(&self) -> Value {
        assert_eq!(self.write().unwrap().warnings, [""; 0]);
        self.spec("gpu")
    }
}

/// Each entry of a list as one line: its values for `keys`, with `$V` for the version.
fn lines(list: &Value, keys: &[&str]) -> Vec<String> {
    let line = |entry: &Value| {
        let values = keys.iter().map(|&key| &entry[key]);
        let words = values.flat_map(|value| {
            value
                .as_array()
                .map_or(vec![value], |it| it.iter().collect())
        });
        words
            .filter_map(Value::as_str)
            .collect::<Vec<_>>()
            .join(" ")
            .replace(VERSION, "$V")
    };
    list.as_array().into_iter().flatten().map(line).collect()
}

fn nodes(owner: &Value) -> Vec<String> {
    lines(
        &owner["containerEdits"]["deviceNodes"],
        &["path", "hostPath"],
    )
}

fn mounts(owner: &Value) -> Vec<String> {
    lines(
        &owner["containerEdits"]["mounts"],
        &["containerPath", "hostPath"],
    )
}

fn hooks(owner: &Value) -> Vec<String> {
    lines(&owner["containerEdits"]["hooks"], &["args"])
}

#[test]
fn a_gpu_comes_with_its_nodes_the_driver_and_the_hooks() {
    let machine = FakeDriverHost::new("");
    machine.add("/run/nvidia-persistenced/socket, /lib/firmware/nvidia/$V/gsp_ga10x.bin");
    machine.add("/sys/bus/pci/devices/0000:01:00.0/drm/card1/dev, /dev/dri/card1");
    machine.add("/sys/bus/pci/devices/0000:01:00.0/drm/controlD65/dev");
    machine.add("/dev/dri/by-path/pci-0000:01:00.0-card -> ../card1");
    machine.add("/usr/share/vulkan/icd.d/nvidia_icd.json");
    let spec = machine.gpus();

    assert_eq!(
        lines(&json!([spec]), &["cdiVersion", "kind"]),
        ["0.3.0 k8s.device-plugin.nvidia.com/gpu"]
    );
    assert_eq!(lines(&spec["devices"], &["name"]), ["GPU-0", "GPU-1"]);
    assert_eq!(
        spec["devices"][0]["containerEdits"],
        json!({"deviceNodes": [{"path": "/dev/nvidia4"}]})
    );
    assert_eq!(
        nodes(&spec["devices"][1]),
        ["/dev/nvidia5", "/dev/dri/card1"]
    );
    assert_eq!(
        hooks(&spec["devices"][1]),
        ["nvidia-ctk hook create-symlinks --link ../card1::/dev/dri/by-path/pci-0000:01:00.0-card"]
    );
    assert_eq!(nodes(&spec), ["/dev/nvidiactl", "/dev/nvidia-uvm"]);
    assert_eq!(
        spec["containerEdits"]["env"][0],
        "NVIDIA_VISIBLE_DEVICES=void"
    );
    assert_eq!(
        mounts(&spec),
        [
            "/etc/vulkan/icd.d/nvidia_icd.json /usr/share/vulkan/icd.d/nvidia_icd.json",
            "/lib/firmware/nvidia/$V/gsp_ga10x.bin /lib/firmware/nvidia/$V/gsp_ga10x.bin",
            "/usr/bin/nvidia-smi /usr/bin/nvidia-smi",
            "/usr/lib64/libcuda.so.$V /usr/lib64/libcuda.so.$V",
            "/usr/lib64/libnvidia-nvvm.so.$V /usr/lib64/libnvidia-nvvm.so.$V",
            "/run/nvidia-persistenced/socket /run/nvidia-persistenced/socket",
        ]
    );
    assert_eq!(
        hooks(&spec),
        [
            "nvidia-ctk hook create-symlinks --link libcuda.so.1::/usr/lib64/libcuda.so \
             --link libcuda.so.$V::/usr/lib64/libcuda.so.1 \
             --link libnvidia-nvvm.so.$V::/usr/lib64/libnvidia-nvvm.so.4",
            "nvidia-ctk hook enable-cuda-compat --host-driver-version=$V",
            "nvidia-ctk hook update-ldcache --folder /usr/lib64",
            "nvidia-ctk hook disable-device-node-modification",
            "nvidia-ctk hook update-application-profile",
        ]
    );
}

#[test]
fn a_driver_in_a_container_is_named_by_its_paths_on_the_host() {
    let mut machine = FakeDriverHost::new("/run/nvidia/driver");
    machine.add("/opt/toolkit/nvidia-cdi-hook");
    machine.config["flags"]["plugin"]["nvidiaCTKPath"] = json!("/opt/toolkit/nvidia-cdi-hook");
    let spec = machine.gpus();
    assert_eq!(spec["cdiVersion"], "0.5.0");
    assert_eq!(
        nodes(&spec["devices"][0]),
        ["/dev/nvidia4 /run/nvidia/driver/dev/nvidia4"]
    );
    assert_eq!(
        mounts(&spec)[0],
        "/usr/bin/nvidia-smi /run/nvidia/driver/usr/bin/nvidia-smi"
    );
    assert_eq!(
        hooks(&spec)[2],
        "nvidia-cdi-hook update-ldcache --folder /usr/lib64"
    );

    // The same, if the worker sees it only through a mount of its own.
    let mounted = machine.path("/driver-root");
    fs::rename(machine.path("/run/nvidia/driver"), &mounted).unwrap();
    machine.config["flags"]["plugin"]["containerDriverRoot"] = json!(mounted);
    assert_eq!(machine.gpus(), spec);
}

#[test]
fn without_the_hook_libraries_are_mounted_where_the_loader_looks() {
    let mut machine = FakeDriverHost::new("");
    fs::remove_file(machine.path("/usr/bin/nvidia-ctk")).unwrap();
    assert!(machine.write().unwrap().warnings[0].contains("has no \"/usr/bin/nvidia-ctk\""));
    let spec = machine.spec("gpu");
    assert_eq!(hooks(&spec), [""; 0]);
    for folder in ["/usr/lib64", &format!("/usr/lib/{ARCH}-linux-gnu")] {
        assert!(mounts(&spec).contains(&format!("{folder}/libcuda.so.1 /usr/lib64/libcuda.so.$V")));
    }

    machine.add("/usr/bin/nvidia-ctk");
    machine.disabled_hooks = "all";
    assert_eq!(machine.gpus(), spec);
    machine.disabled_hooks = "enable-cuda-compat, update-application-profile";
    assert_eq!(hooks(&machine.gpus()).len(), 3);
}

#[test]
fn a_mig_device_gets_its_capabilities_and_a_bad_one_spoils_no_other() {
    let mut machine = FakeDriverHost::new("");
    let mig = |index, uuid: &str| MigDevice {
        index,
        uuid: uuid.into(),
        gpu_instance: index + 1,
        ..MigDevice::default()
    };
    let devices = vec![mig(0, "MIG-a"), mig(1, "MIG-GPU-1/2/0"), mig(2, "MIG-c")];
    machine.inventory.gpus[1].mig = Mig::Enabled(devices);
    machine.add("/proc/driver/nvidia-caps/mig-minors");
    let minors =
        "gpu5/gi1/access 12\ngpu5/gi1/ci0/access 13\ngpu5/gi2/access 21\ngpu5/gi2/ci0/access 22\n";
    fs::write(machine.path("/proc/driver/nvidia-caps/mig-minors"), minors).unwrap();

    let warnings = machine.write().unwrap().warnings;
    assert!(warnings[0].starts_with("GPU 1:1 ") && warnings[1].starts_with("GPU 1:2 "));
    let spec = machine.spec("gpu");
    assert_eq!(
        lines(&spec["devices"], &["name"]),
        ["GPU-0", "GPU-1", "MIG-a"]
    );
    assert_eq!(
        nodes(&spec["devices"][2]),
        [
            "/dev/nvidia5",
            "/dev/nvidia-caps/nvidia-cap12",
            "/dev/nvidia-caps/nvidia-cap13"
        ]
    );

    machine.config["flags"]["plugin"]["deviceIDStrategy"] = json!("index");
    machine.write().unwrap();
    let spec = machine.spec("gpu");
    assert_eq!(lines(&spec["devices"], &["name"]), ["0", "1", "1:0", "1:1"]);
    assert_eq!(spec["cdiVersion"], "0.5.0");
}

#[test]
fn every_class_that_a_grant_can_name_has_a_spec() {
    let mut machine = FakeDriverHost::new("");
    for key in ["gdsEnabled", "mofedEnabled", "gdrcopyEnabled"] {
        machine.config["flags"][key] = json!(true);
    }
    machine.config["imex"] = json!({"channelIDs": [0]});
    machine
        .add("/dev/nvidia-fs0, /etc/cufile.json, /dev/infiniband/uverbs0, /dev/infiniband/umad0");
    assert_eq!(
        machine.write().unwrap().warnings,
        ["gdrcopy is enabled, but the host has no device nodes for it"]
    );

    let device = |class| machine.spec(class)["devices"][0].take();
    assert_eq!(nodes(&device("gds")), ["/dev/nvidia-fs0"]);
    assert_eq!(
        mounts(&device("gds")),
        ["/etc/cufile.json /etc/cufile.json"]
    );
    assert_eq!(nodes(&device("mofed")), ["/dev/infiniband/uverbs0"]);
    assert_eq!(
        device("gdrcopy"),
        json!({"name": "all", "containerEdits": {"env": ["NVIDIA_GDRCOPY=enabled"]}})
    );
    assert_eq!(
        nodes(&device("imex-channel")),
        ["/dev/nvidia-caps-imex-channels/channel0"]
    );
}

#[test]
fn a_driver_in_an_unusual_folder_is_found_through_the_loader_cache() {
    let mut machine = FakeDriverHost::new("");
    machine.inventory.driver_version = "600.1".into();
    for (folder, class) in [("/opt/lib32", 1), ("/opt/lib", 2)] {
        machine.add(&format!(
            "{folder}/libcuda.so.1 -> libcuda.so.600.1, /etc/ld.so.cache"
        ));
        let library = machine.path(&format!("{folder}/libcuda.so.600.1"));
        fs::write(library, [0x7f, b'E', b'L', b'F', class]).unwrap();
    }
    let cache = b"glibc-ld.so.cache1.1\xff\0/opt/lib32/libcuda.so.1\0/opt/lib/libcuda.so.1\0";
    fs::write(machine.path("/etc/ld.so.cache"), cache).unwrap();
    assert_eq!(
        hooks(&machine.gpus())[2],
        "nvidia-ctk hook update-ldcache --folder /opt/lib"
    );
}

#[test]
fn a_spec_is_written_only_if_it_differs_and_outlives_its_driver() {
    let mut machine = FakeDriverHost::new("");
    let (spec, file) = (machine.gpus(), machine.file("gpu"));
    let inode = || file.metadata().unwrap().ino();
    let first = inode();
    machine.gpus();
    assert_eq!(inode(), first);

    fs::write(&file, "{").unwrap();
    assert_eq!(machine.gpus(), spec);
    fs::remove_dir_all(machine.path("/run/cdi")).unwrap();
    assert_eq!(machine.gpus(), spec);
    assert_eq!(fs::read_dir(machine.path("/run/cdi")).unwrap().count(), 1);

    machine.inventory.driver_version = "600.1".into();
    assert!(
        machine
            .write()
            .unwrap_err()
            .to_string()
            .contains("driver 600.1")
    );
    assert_eq!(machine.spec("gpu"), spec);
}

#[test]
fn nothing_is_written_without_a_cdi_strategy() {
    let mut machine = FakeDriverHost::new("");
    machine.config["flags"]["plugin"]["deviceListStrategy"] = json!("envvar");
    assert_eq!(machine.write().unwrap().warnings, [""; 0]);
    assert!(!machine.path("/run/cdi").exists());
}

#[test]
fn what_keeps_cuda_from_running_is_named() {
    let machine = FakeDriverHost::new("");
    fs::remove_file(machine.path("/dev/nvidia-uvm")).unwrap();
    machine.add("/dev/nvidia5");
    let unusable = machine.write().unwrap().unusable;
    assert!(unusable["GPU-1"].starts_with("the host has no /dev/nvidia-uvm; run nvidia-modprobe"));

    fs::remove_dir_all(machine.path("/run/cdi")).unwrap();
    machine.add("/run/cdi");
    assert!(
        machine
            .write()
            .unwrap_err()
            .to_string()
            .contains("cannot write the CDI spec")
    );
}
